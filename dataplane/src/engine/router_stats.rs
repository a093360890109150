//! The counters of a standalone router.

use serde::Serialize;

use super::shard::Shard;
use crate::counters::Counters;
use crate::node::{Collector, IntStats, NeighborStats, Node, PortStats};

/// All counters of a standalone router.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct RouterStats {
    /// The totals of drops, pauses and ICMP.
    pub counters: Counters,
    /// One entry for each port.
    pub ports: Vec<PortStats>,
    /// The neighbours whose MAC is known.
    pub neighbors: Vec<NeighborStats>,
    /// What the router's INT sinks have collected.
    pub int: Vec<CollectedHop>,
    /// The time that the counts cover.
    pub elapsed_ns: u64,
}

/// The INT measurements of one egress port of some router.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct CollectedHop {
    /// The router's number.
    pub node_id: u32,
    /// The port's number.
    pub port: u16,
    /// The port's latency and queue depth.
    #[serde(flatten)]
    pub stats: IntStats,
}

impl RouterStats {
    pub(super) fn of(shard: &Shard) -> Self {
        let ([Node::IpRouter(router)], env) = (&shard.nodes[..], &shard.env) else {
            return Self::default();
        };
        let (ports, neighbors) = router.stats(env);
        let hop = |(node_id, port)| CollectedHop {
            node_id,
            port,
            stats: Collector::stats([&env.collector].into_iter(), (node_id, port)),
        };
        let int = env.collector.places().into_iter().map(hop).collect();
        Self {
            counters: env.counters.clone(),
            ports,
            neighbors,
            int,
            elapsed_ns: env.now.as_nanos(),
        }
    }
}
