//! The settings of RCCC, the congestion control that runs at the receivers of `uet`.

use std::ops::RangeInclusive;

use xorfabric_proto::settings::Settings;
use xorfabric_proto::table::Tables;
use xorfabric_proto::{Bytes, Invalid};

use crate::topology::Topology;
use crate::usual::Usual;

/// The values of `rate_control.algorithm` that choose RCCC, each with the algorithm that runs beside it at senders.
pub const RCCC_ALGORITHMS: [(&str, &str); 2] = [("rccc", "none"), ("nscc+rccc", "nscc")];

const USUAL_SHARE: f64 = 0.99;
const SHARES: RangeInclusive<f64> = 0.01..=1.0;
const RATIOS: RangeInclusive<f64> = 1.0..=90.0;
const PACKETS_PER_PULL: u64 = 4;
const SIZES: RangeInclusive<Bytes> = Bytes::new(256)..=Bytes::new(500_000_000);

/// Returns the algorithm that runs at senders under the `chosen` one.
pub(crate) fn sender_algorithm(chosen: &str) -> &str {
    RCCC_ALGORITHMS.iter().find(|(name, _)| *name == chosen).map_or(chosen, |(_, sender)| sender)
}

/// Checks `[rate_control.rccc]`. If RCCC is chosen, fills in its defaults and puts it into the tables.
pub(crate) fn set(
    settings: &mut Settings,
    tables: &mut Tables,
    (topology, usual): (&Topology, &Usual),
    warnings: &mut Vec<String>,
) -> Result<(), Invalid> {
    let written = &mut settings.rate_control;
    let keys = &mut written.rccc;
    let refuse = |key: &str, value: String, remedy: String| {
        Err(Invalid::new(
            format!("rate_control.rccc.{key}"),
            format!("it cannot be {value}"),
            remedy,
        ))
    };
    for (key, size) in [("credit", keys.credit), ("pull", keys.pull)] {
        if let Some(size) = size.filter(|size| !SIZES.contains(size)) {
            return refuse(
                key,
                size.to_string(),
                format!("give {} to {}", SIZES.start(), SIZES.end()),
            );
        }
    }
    for (key, value, range) in
        [("share", keys.share, SHARES), ("oversubscription", keys.oversubscription, RATIOS)]
    {
        if let Some(value) = value.filter(|value| !range.contains(value)) {
            return refuse(
                key,
                value.to_string(),
                format!("give {} to {}", range.start(), range.end()),
            );
        }
    }
    let at_senders = sender_algorithm(&written.algorithm);
    if at_senders == written.algorithm {
        if !keys.is_empty() {
            warnings.push("`[rate_control.rccc]` has no effect without choosing `rccc`".into());
        }
        return Ok(());
    }
    keys.share.get_or_insert(USUAL_SHARE);
    keys.pull.get_or_insert((settings.topology.mtu * PACKETS_PER_PULL).max(*SIZES.start()));
    let ratio = if at_senders == "none" { oversubscription(topology, usual) } else { 1.0 };
    keys.oversubscription.get_or_insert(ratio.clamp(*RATIOS.start(), *RATIOS.end()));
    tables.common.rccc = Some(*keys);
    Ok(())
}

/// Returns the load that hosts at their full rate would put on the links between routers, if it were spread evenly.
/// Most paths of a Clos network or a Dragonfly are as long as the longest, and those of a grid half as long.
fn oversubscription(topology: &Topology, usual: &Usual) -> f64 {
    let [host, link] =
        [usual.host_link, usual.router_link].map(|own| own.nominal_rate().as_bps() as f64);
    let links: usize = topology.router_ids().map(|router| topology.neighbors(router).count()).sum();
    let hops = (usual.routers - 1) as f64 / if topology.grid.is_some() { 2.0 } else { 1.0 };
    topology.hosts.len() as f64 * hops * host / (links.max(1) as f64 * link)
}
