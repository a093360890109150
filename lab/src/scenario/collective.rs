//! A traffic's `collective`, as it is written, and its checks.

use std::collections::BTreeMap;
use xorfabric_proto::overlay::MAX_SLOTS;

use serde::{Deserialize, Serialize};
use xorfabric_control::{BROADCAST_ALGORITHMS, Plan};
use xorfabric_proto::{Bytes, HostId, Invalid, NodeId, Time};

use crate::import::LARGEST_FLOW;
use crate::jobs::collective::{Algorithm, Collective, Op, Shape};
use crate::workload::MOST_FLOWS;

const USUAL_TREE: &str = "multilevel";
/// By default no slice has less payload than half a BDP, or than this many full packets.
const LEAST_SLICE_PACKETS: u64 = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { op = \"all-reduce\", size = \"8MB\" }")]
#[schemars(rename = "Collective")]
pub(super) struct Written {
    op: Op,
    algorithm: Option<Algorithm>,
    /// The bytes of each rank's whole buffer.
    size: Bytes,
    /// How often the collective runs.
    rounds: Option<usize>,
    /// The time between two rounds.
    #[serde(skip_serializing_if = "Option::is_none")]
    gap: Option<Time>,
    /// The number of flows into which a ring or a tree cuts each message, so that ranks pass it on early.
    #[serde(skip_serializing_if = "Option::is_none")]
    slices: Option<usize>,
    /// The tree of a broadcast: `multilevel`, `two-level`, `binomial` or `flat`.
    #[serde(skip_serializing_if = "Option::is_none")]
    tree: Option<String>,
    /// The packets that each router can hold for an `in-network` collective.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) slots: Option<usize>,
}

impl Written {
    /// Checks this table, which is the value of `key`, and fills in its defaults. The ranks are on these `hosts`, of
    /// which there are at least two.
    pub(super) fn resolve(
        &mut self,
        key: &str,
        hosts: Vec<HostId>,
        plan: &Plan,
        warnings: &mut Vec<String>,
    ) -> Result<Collective, Invalid> {
        let refuse = |inner: &str, cause: String, remedy: &str| {
            Err(Invalid::new(format!("{key}.{inner}"), cause, remedy))
        };
        let usual = match self.op {
            Op::AllToAll => Algorithm::Direct,
            Op::Broadcast => Algorithm::Tree,
            _ => Algorithm::Ring,
        };
        let algorithm = *self.algorithm.get_or_insert(usual);
        let rounds = *self.rounds.get_or_insert(1);
        if !(1..=LARGEST_FLOW / 2).contains(&self.size.get()) {
            let remedy = format!("give 1 to {} bytes", LARGEST_FLOW / 2);
            return refuse("size", format!("it cannot be {}", self.size), &remedy);
        } else if rounds == 0 {
            return refuse("rounds", "it cannot be 0".into(), "give 1 or more");
        } else if matches!(algorithm, Algorithm::Tree | Algorithm::InNetwork) && !self.op.has_tree()
        {
            let name = if algorithm == Algorithm::Tree { "a `tree`" } else { "`in-network`" };
            let cause = format!("only `all-reduce` and `broadcast` have {name}");
            return refuse("algorithm", cause, "give `ring`, `halving-doubling` or `direct`");
        } else if let Some(slots) = self.slots.filter(|slots| !(2..=MAX_SLOTS).contains(slots)) {
            return refuse(
                "slots",
                format!("it cannot be {slots}"),
                &format!("give 2 to {MAX_SLOTS}"),
            );
        } else if algorithm != Algorithm::InNetwork && self.slots.take().is_some() {
            warnings
                .push(format!("{key}.slots has no effect without `algorithm = \"in-network\"`"));
        }
        let has_tree = self.op == Op::Broadcast && algorithm == Algorithm::Tree;
        let tree = self.tree.as_deref().unwrap_or(USUAL_TREE);
        if !BROADCAST_ALGORITHMS.contains(&tree) {
            return Err(Invalid::unknown(
                format!("{key}.tree"),
                "tree",
                tree,
                &BROADCAST_ALGORITHMS,
            ));
        }
        let edges = if has_tree { edges(tree, &hosts, plan)? } else { Vec::new() };
        if has_tree {
            self.tree = Some(tree.into());
        } else if self.tree.take().is_some() {
            warnings.push(format!("{key}.tree has no effect but on a `broadcast` by `tree`"));
        }

        let shape =
            Shape { op: self.op, algorithm, ranks: hosts.len(), size: self.size.get(), edges };
        let slices = match (shape.pipeline(), self.slices) {
            (Some((bytes, _)), Some(slices)) if !(1..=bytes).contains(&(slices as u64)) => {
                let remedy = format!("give 1 to {bytes}, the bytes of a message");
                return refuse("slices", format!("it cannot be {slices}"), &remedy);
            }
            (Some((bytes, most)), _) => {
                let usual = (bytes / least_slice(hosts[0], plan)).clamp(1, most as u64);
                *self.slices.get_or_insert(usual as usize)
            }
            (None, _) => {
                if self.slices.take().is_some() {
                    warnings.push(format!(
                        "{key}.slices has no effect: this algorithm passes no message on as it is"
                    ));
                }
                1
            }
        };
        let flows = shape.message_count() as f64 * slices as f64;
        if flows > MOST_FLOWS {
            let cause =
                format!("one round has {flows:.0} flows, more than the limit of {MOST_FLOWS}");
            return Err(Invalid::new(
                key,
                cause,
                "use fewer ranks or slices, or `halving-doubling`",
            ));
        }
        Ok(Collective::new(shape, hosts, rounds, self.gap.unwrap_or_default(), slices))
    }
}

fn least_slice(host: HostId, plan: &Plan) -> u64 {
    let port = &plan.tables.adapters[host.index()];
    let bdp = port.link.nominal_rate().bytes_in(port.paths.usual.base_rtt).get();
    (bdp / 2).max(LEAST_SLICE_PACKETS * plan.tables.common.host_mtu as u64)
}

/// Returns the senders and receivers, as ranks, of the broadcast `tree` from the first of `hosts` to the others.
fn edges(tree: &str, hosts: &[HostId], plan: &Plan) -> Result<Vec<[usize; 2]>, Invalid> {
    let names: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let ranks: BTreeMap<NodeId, usize> = hosts.iter().map(|&host| host.into()).zip(0..).collect();
    let tree = plan.levels.tree(tree, &names[0], Some(&names.join(",")))?;
    Ok(tree.edges.iter().map(|edge| [ranks[&edge.from], ranks[&edge.to]]).collect())
}
