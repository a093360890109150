//! The result of a collective: its rounds' times, its bandwidth, and what held the slowest round up.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use xorfabric_proto::{HostId, NodeId, Time};

use crate::spread::Spread;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CollectiveResult {
    pub(crate) ranks: usize,
    /// The number of rounds that were asked for, and the time of each that finished.
    pub(crate) rounds: usize,
    pub(crate) rounds_ns: Vec<u64>,
    /// The times of the rounds that started after the warm-up.
    pub(crate) completion_ns: Spread<u64>,
    /// `size` over the mean time, and that times the operation's bus factor.
    pub(crate) algorithm_bandwidth_bps: Option<f64>,
    pub(crate) bus_bandwidth_bps: Option<f64>,
    pub(crate) slowest: Option<Slowest>,
    /// Whether the run, or the traffic's `stop`, ended a round.
    #[serde(skip)]
    pub(crate) is_cut_off: bool,
}

/// The slowest round that finished, and the pair of ranks whose messages lost most time on its critical path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Slowest {
    /// The round's number, from 0.
    pub(crate) round: usize,
    pub(crate) completion_ns: u64,
    /// The sender of the pair, or its receiver if `link` is the receiver's own.
    pub(crate) rank: usize,
    pub(crate) host: NodeId,
    /// The other rank of the pair.
    pub(crate) peer: usize,
    /// The link at which the round's followed packets lost most time, in their direction.
    pub(crate) link: Option<[NodeId; 2]>,
    /// When the round ran, and the pair's sender and receiver.
    #[serde(skip)]
    pub(crate) during: Range<Time>,
    #[serde(skip)]
    pub(crate) ends: [HostId; 2],
}

impl Slowest {
    /// Names the `link`. If that `leads_to_receiver`, it is the receiver that has held the round up.
    pub(crate) fn blame(&mut self, link: [NodeId; 2], leads_to_receiver: bool) {
        self.link = Some(link);
        if leads_to_receiver {
            std::mem::swap(&mut self.rank, &mut self.peer);
            self.host = self.ends[1].into();
        }
    }
}
