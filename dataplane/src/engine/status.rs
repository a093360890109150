//! The results that the fault manager reads from shards.

use serde::{Deserialize, Serialize};
use xorfabric_proto::faults::Health;
use xorfabric_proto::{Time, nanos};

use super::merge::Merge;
use super::shard::{Place, Shard};
use crate::counters::Counters;
use crate::node::{Logic, Mismatch, Node};

/// The link states and the counters of shards.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Status {
    /// The time on the clock of the shard that is furthest ahead.
    #[serde(with = "nanos")]
    pub now: Time,
    /// When a link state first changed since the last status, if one did.
    #[serde(skip)]
    pub changed_at: Option<Time>,
    /// Whether an agent has joined since the last status whose tables may differ from those of the rest.
    #[serde(skip)]
    pub has_unknown_tables: bool,
    /// The ports, in the order of their places.
    pub ports: Vec<PortStatus>,
    /// The totals, without the kernel's drops.
    pub counters: Counters,
}

/// The state of one port.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct PortStatus {
    /// The node and the port.
    pub place: Place,
    /// The state of the link, as this end sees it.
    pub health: Health,
    /// The packets that faults have cost at this end.
    pub lost: u64,
    /// Why the link stays closed, if the peer is not what the tables say.
    pub mismatch: Option<Mismatch>,
}

impl Status {
    /// Returns the status of `shard`, and re-arms its link-state notification.
    pub(super) fn take(shard: &mut Shard) -> Self {
        let ports = shard.ports().map(|(place, port)| PortStatus {
            place,
            health: port.health(),
            lost: port.lost,
            mismatch: port.mismatch(),
        });
        let ports = ports.collect();
        let env = &mut shard.env;
        Self {
            now: env.now,
            changed_at: env.take_link_change(),
            has_unknown_tables: false,
            ports,
            counters: env.counters.clone(),
        }
    }

    /// Returns the port at `place`, if a shard has reported it.
    pub fn port(&self, place: Place) -> Option<&PortStatus> {
        self.ports.get(self.ports.binary_search_by_key(&place, |port| port.place).ok()?)
    }
}

impl Merge for Status {
    fn merge(&mut self, other: Self) {
        self.now = self.now.max(other.now);
        self.changed_at = self.changed_at.into_iter().chain(other.changed_at).min();
        self.ports.extend(other.ports);
        self.ports.sort_by_key(|port| port.place);
        self.counters.merge(&other.counters);
    }
}

/// Whether shards hold packets. Shards are not asked at one instant, so a fabric is empty only if two checks in a row
/// find no packet, and the same value of `carried`.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Occupancy {
    pub(super) has_packets: bool,
    /// The number of frames with a packet that all links have carried.
    pub(super) carried: u64,
}

impl Occupancy {
    pub(super) fn of(shard: &Shard, has_packets: bool) -> Self {
        Self { has_packets, carried: shard.ports().map(|(_, port)| port.link.packets).sum() }
    }

    /// Makes the routers flush their coding state, and returns whether they or the links hold a packet that a swap
    /// of tables must wait for.
    pub(super) fn before_swap(shard: &mut Shard) -> Self {
        if shard.common.parity.is_some() {
            return Self::of_routes(shard);
        }
        let mut has_packets = false;
        shard.with_each_node(|node, env| {
            if let Node::Router(router) = node {
                has_packets |= !router.drain_for_swap(env);
            }
            has_packets |= node.ports().iter().any(|port| port.link.last_packet_arrival > env.now);
        });
        Self::of(shard, has_packets)
    }

    /// As [`Self::before_swap`], but leaves out the pieces of parity, whose paths no swap changes.
    fn of_routes(shard: &mut Shard) -> Self {
        let mut all = Self::default();
        shard.with_each_node(|node, env| {
            if let Node::Router(router) = node {
                let (has_packets, carried) = router.routed_packets(env);
                all.merge(Self { has_packets, carried });
            }
        });
        all
    }
}

impl Merge for Occupancy {
    fn merge(&mut self, other: Self) {
        self.has_packets |= other.has_packets;
        self.carried = self.carried.saturating_add(other.carried);
    }
}

/// The answers to a list of questions. A merged answer is yes if any shard answers yes.
#[derive(Default, Serialize, Deserialize)]
pub struct Answers(pub(super) Vec<bool>);

impl Merge for Answers {
    fn merge(&mut self, other: Self) {
        self.0.resize(self.0.len().max(other.0.len()), false);
        self.0.iter_mut().zip(other.0).for_each(|(any, own)| *any |= own);
    }
}
