//! Finds the link that held up the slowest round of a collective, from the packets that were followed.

use std::collections::BTreeMap;

use xorfabric_control::Plan;
use xorfabric_proto::{NodeId, Time};

use crate::jobs::collective::Slowest;
use crate::journey::{Loss, Split};
use crate::results::names::Names;

/// With fewer followed packets than this between the slowest pair of ranks, the links of all pairs count. A link's mean
/// also counts this many packets that lost nothing, so that a few unlucky ones do not decide.
const FEW: usize = 8;
/// A loss counts as a delay of this many base RTTs, which is about what it takes to find and repair.
const LOSS_RTTS: u64 = 8;

/// What the followed packets say of one link.
#[derive(Default)]
struct Evidence {
    packets: u64,
    lost: Time,
    /// Whether the slowest pair has used the link.
    is_of_pair: bool,
}

impl Evidence {
    fn add(&mut self, lost: Time, is_of_pair: bool) {
        self.packets += 1;
        self.lost += lost;
        self.is_of_pair |= is_of_pair;
    }
}

/// Names the link of the `slowest` pair's paths at which a packet of that round lost most time on average: by queueing,
/// by the link's being slower than the rest of its path, and by being lost.
pub(super) fn blame(slowest: &mut Slowest, plan: &Plan, splits: &[&Split], losses: &[Loss]) {
    let names = Names::new(plan);
    let named = |ends| names.of_link(ends);
    let pair = slowest.ends.map(NodeId::from);

    let mut links = BTreeMap::<_, Evidence>::new();
    let mut of_pair = 0;
    for split in splits.iter().filter(|own| slowest.during.contains(&own.started)) {
        let is_of_pair = split.ends().map(named) == Some(pair);
        of_pair += usize::from(is_of_pair);
        for (link, time) in split.excess(&plan.tables) {
            links.entry(link).or_default().add(time, is_of_pair);
        }
    }
    let penalty = plan.tables.adapters[0].paths.usual.base_rtt * LOSS_RTTS;
    for loss in losses.iter().filter(|loss| slowest.during.contains(&loss.started)) {
        links.entry(loss.link).or_default().add(penalty, named([loss.source; 2])[0] == pair[0]);
    }
    // Where nothing is lost, the sender's own link is the limit.
    let worst = (links.into_iter().filter(|(_, own)| own.is_of_pair || of_pair < FEW))
        .map(|(link, own)| (named(link), own.lost / (own.packets + FEW as u64)))
        .max_by_key(|&([from, _], mean)| (mean, from == pair[0]));
    if let Some((link, _)) = worst {
        slowest.blame(link, link[1] == pair[1]);
    }
}
