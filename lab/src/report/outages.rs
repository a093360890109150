//! The table of outages.

use std::collections::{BTreeMap, BTreeSet};

use xorfabric_dataplane::{Cause, FabricStats, LinkStats, Outage};
use xorfabric_proto::faults::Health;

use super::table;
use crate::units;

/// The number of latest outages that the table shows. The JSON has them all.
const SHOWN: usize = 20;

/// Returns a report of what failed in a fabric and what that cost, after an empty line. The text is
/// empty if nothing failed.
pub(crate) fn outages(
    title: &str,
    (outages, fabric, links): (&[Outage], &FabricStats, &[LinkStats]),
) -> String {
    let mut text = String::new();
    if !outages.is_empty() {
        let header = [
            title,
            "cause",
            "start",
            "noticed after",
            "length",
            "repaired at",
            "lost",
            "adapters held",
            "refused then",
            "pairs cut off",
        ];
        let hidden = outages.len().saturating_sub(SHOWN);
        text = format!("\n{}", table(2, &header, outages[hidden..].iter().map(row)));
        if hidden > 0 {
            text += &format!("`--json` also has the {hidden} before these.\n");
        }
    }
    if fabric.table_swaps > 0 {
        let times = if fabric.table_swaps == 1 {
            "once".into()
        } else {
            format!("{} times", fabric.table_swaps)
        };
        let held = match fabric.held_ns {
            0 => "without holding the adapters".into(),
            held => format!("for which all adapters were held for {}", units::time(held)),
        };
        text += &format!("New tables were installed {times}, {held}.\n");
    }
    text += &match fabric.unreachable_pairs {
        0 => String::new(),
        pairs if is_partitioned(links) => {
            format!("\nPARTITIONED: {pairs} ordered pairs of hosts have no route.\n")
        }
        pairs if has_multihomed_host(links) => format!(
            "\n{pairs} ordered pairs of hosts have no route. A host forwards nothing between its links.\n"
        ),
        pairs => format!(
            "\n{pairs} ordered pairs of hosts have no route, though links that work still join them.\n"
        ),
    };
    text
}

fn has_multihomed_host(links: &[LinkStats]) -> bool {
    let mut seen = BTreeSet::new();
    links.iter().filter_map(|link| link.from.host()).any(|host| !seen.insert(host))
}

/// Returns whether some hosts on working routers are disconnected from each other by links that are down.
fn is_partitioned(links: &[LinkStats]) -> bool {
    let mut neighbors = BTreeMap::<_, Vec<_>>::new();
    for link in links.iter().filter(|link| link.health != Health::Down) {
        neighbors.entry(link.from).or_default().push(link.to);
    }
    let on_living =
        links.iter().filter(|link| link.from.host().is_some() && neighbors.contains_key(&link.to));
    let hosts: Vec<_> = on_living.map(|link| link.from).collect();
    let (mut pending, mut reached) = (Vec::from_iter(hosts.first().copied()), BTreeSet::new());
    while let Some(node) = pending.pop() {
        reached.insert(node);
        pending.extend(neighbors.remove(&node).into_iter().flatten());
    }
    hosts.iter().any(|host| !reached.contains(host))
}

fn row(outage: &Outage) -> Vec<String> {
    let cause = match outage.cause {
        Cause::Blackhole => "black hole",
        Cause::NoCarrier => "no carrier",
        Cause::Silence => "silence",
        _ => "down",
    };
    let time = |nanos: Option<u64>, otherwise: &str| nanos.map_or(otherwise.into(), units::time);
    // Nobody knows when a link fell silent.
    let detected = outage.detected_ns.filter(|_| outage.cause != Cause::Silence);
    vec![
        outage.target.to_string(),
        cause.into(),
        units::time(outage.start_ns),
        time(detected.map(|at| at - outage.start_ns), "-"),
        time(outage.length_ns, "not over"),
        time(outage.repaired_ns, "-"),
        outage.lost.to_string(),
        units::time(outage.held_ns),
        outage.refused.to_string(),
        outage.unreachable_pairs.to_string(),
    ]
}
