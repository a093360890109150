//! Has the planner build a tree for each collective whose packets routers combine.

use xorfabric_control::{Plan, Reduction};
use xorfabric_proto::Invalid;

use super::settings::Scenario;
use super::stream::Stream;
use super::supply::Supply;
use crate::jobs::collective::Op;

/// Adds the trees of the `streams` to `plan`, and fills in each collective's `slots`.
pub(super) fn add_trees(
    scenario: &mut Scenario,
    streams: &[Stream],
    plan: &mut Plan,
    warnings: &mut Vec<String>,
) -> Result<(), Invalid> {
    for ((label, stream), traffic) in (0..).zip(streams).zip(&mut scenario.traffic) {
        let Some(Supply::Collective(collective, _)) = stream.flows().map(|flows| &flows.supply)
        else {
            continue;
        };
        if !collective.shape.is_in_network() {
            continue;
        }
        let given =
            [("adapter", traffic.adapter.is_some()), ("transport", !traffic.uses("reliable"))];
        for (key, _) in given.into_iter().filter(|(_, is_given)| *is_given) {
            warnings.push(format!(
                "traffic[{label}].{key} has no effect on an `in-network` collective"
            ));
        }
        let Some(written) = &mut traffic.collective else { continue };
        let reduction = Reduction {
            label,
            ranks: collective.hosts.clone(),
            is_broadcast: collective.shape.op == Op::Broadcast,
            packet_len: stream.size,
            slots: written.slots,
        };
        let Some(group) = plan.add_reduction(reduction) else {
            let cause = format!(
                "no tree joins the ranks over links that carry packets of {} bytes",
                stream.size
            );
            let remedy = "choose ranks whose first adapters are connected, or a smaller `size` for the traffic";
            return Err(Invalid::new(
                format!("traffic[{label}].collective.algorithm"),
                cause,
                remedy,
            ));
        };
        written.slots = Some(group.slots);
    }
    Ok(())
}
