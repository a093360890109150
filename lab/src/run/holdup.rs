//! Finds the link that held up the slowest round of a collective, from the packets that were followed.

use std::collections::BTreeMap;

use xorfabric_control::Plan;
use xorfabric_proto::{HostId, NodeId, Time};

use crate::jobs::collective::Slowest;
use crate::journey::{Loss, Split};

/// With fewer followed packets than this between the slowest pair of ranks, those of all pairs count.
const FEW: usize = 8;
/// A loss counts as a delay of this many base RTTs, which is about what it takes to find and repair.
const LOSS_RTTS: u64 = 8;

/// Names the link at which the packets of the `slowest` round lost most time: by queueing, by the link's being slower
/// than the rest of their path, and by being lost.
pub(super) fn blame(slowest: &mut Slowest, plan: &Plan, splits: &[&Split], losses: &[Loss]) {
    let adapters = plan.adapters();
    let is_of = |host: HostId, node: NodeId| {
        node.host().is_some_and(|own| adapters[host.index()].contains(&own))
    };
    let [source, destination] = slowest.ends;
    let mut splits: Vec<_> =
        splits.iter().filter(|own| slowest.during.contains(&own.started)).collect();
    let is_of_pair = |split: &&&Split| {
        split.ends().is_some_and(|[from, to]| is_of(source, from) && is_of(destination, to))
    };
    let has_enough = splits.iter().copied().filter(is_of_pair).count() >= FEW;
    splits.retain(|split| !has_enough || is_of_pair(split));

    let mut lost = BTreeMap::<_, Time>::new();
    for (link, time) in splits.iter().flat_map(|split| split.excess(&plan.tables)) {
        *lost.entry(link).or_default() += time;
    }
    let penalty = plan.tables.adapters[source.index()].paths.to(destination).base_rtt * LOSS_RTTS;
    for loss in losses.iter().filter(|loss| slowest.during.contains(&loss.started)) {
        if !has_enough || is_of(source, loss.source) {
            *lost.entry(loss.link).or_default() += penalty;
        }
    }
    // Where nothing is lost, the sender's own link is the limit.
    let worst = lost.into_iter().max_by_key(|&([from, _], time)| (time, is_of(source, from)));
    if let Some((link, _)) = worst {
        slowest.blame(link, is_of(destination, link[1]));
    }
}
