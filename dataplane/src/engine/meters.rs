//! The counters of links that are cheap to read.

use serde::{Deserialize, Serialize};
use xorfabric_proto::faults::Health;
use xorfabric_proto::{NodeId, Time};

use super::merge::Merge;
use super::shard::Shard;
use crate::counters::Counters;
use crate::node::FlowControl;

/// The counters of a fabric at one moment. Unlike a [`Snapshot`](super::Snapshot), they hardly hold the engine up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Meters {
    /// The time that the counts cover.
    pub elapsed_ns: u64,
    /// The totals of the fabric.
    pub counters: Counters,
    /// One entry for each direction of each link.
    pub links: Vec<LinkMeters>,
}

/// One direction of a link. Counts are as in [`LinkStats`](super::LinkStats).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkMeters {
    /// The sender.
    pub from: NodeId,
    /// The receiver.
    pub to: NodeId,
    /// The state of the link, as the sender sees it.
    pub health: Health,
    /// The number of frames with a packet that were sent.
    pub packets: u64,
    /// The bytes of the frames with a packet.
    pub bytes: u64,
    /// For how long the link has been sending any frame, if it is paced.
    pub busy_ns: Option<u64>,
    /// For how long any lane was paused, or out of credit.
    pub paused_ns: u64,
    /// The bytes that are queued for the link now.
    pub queue_bytes: u64,
    /// The number of coded groups that have started at this link.
    pub groups: u64,
    /// The number of packets that took the link as part of a decoding path.
    pub recovery_packets: u64,
}

impl Meters {
    pub(super) fn of(shard: &Shard) -> Self {
        let env = &shard.env;
        let recovery = shard.common.lanes.recovery();
        let links = shard.ports().map(|(place, port)| LinkMeters {
            from: place.0,
            to: port.peer.0,
            health: port.health(),
            packets: port.link.packets,
            bytes: port.link.bytes,
            busy_ns: port.link.busy_time(env.now).map(Time::as_nanos),
            paused_ns: port.flow.paused_time(env.now).as_nanos(),
            queue_bytes: port.depth.level(),
            groups: shard.coder(place).map_or(0, |(encoder, _)| encoder.groups()),
            recovery_packets: recovery.map_or(0, |lane| port.packets_on(lane)),
        });
        Self {
            elapsed_ns: (env.now - env.origin).as_nanos(),
            counters: env.counters.clone(),
            links: links.collect(),
        }
    }
}

impl Merge for Meters {
    fn merge(&mut self, other: Self) {
        self.elapsed_ns = self.elapsed_ns.max(other.elapsed_ns);
        self.counters.merge(&other.counters);
        self.links.extend(other.links);
        self.links.sort_by_key(|link| link.from);
    }
}
