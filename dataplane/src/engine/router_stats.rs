//! The counters of a standalone router.

use std::collections::BTreeSet;

use serde::Serialize;

use super::shard::Shard;
use crate::counters::Counters;
use crate::node::{Collected, Collector, IntStats, NeighborStats, Node, PortStats};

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

/// The counters of one thread of a standalone router.
#[derive(Default)]
pub(super) struct RouterPart {
    pub(super) counters: Counters,
    ports: Vec<PortStats>,
    neighbors: Vec<NeighborStats>,
    collected: Collected,
    elapsed_ns: u64,
}

impl RouterPart {
    pub(super) fn of(shard: &Shard) -> Self {
        let ([Node::IpRouter(router)], env) = (&shard.nodes[..], &shard.env) else {
            return Self::default();
        };
        let (ports, neighbors) = router.stats(env);
        let (counters, collected) = (env.counters.clone(), env.collector.collected());
        Self { counters, ports, neighbors, collected, elapsed_ns: env.now.as_nanos() }
    }
}

impl RouterStats {
    /// Adds up the `parts` of all threads.
    pub(super) fn of(parts: Vec<RouterPart>) -> Self {
        let (mut stats, mut collectors) = (Self::default(), Vec::new());
        for part in parts {
            stats.counters.merge(&part.counters);
            stats.ports.resize_with(part.ports.len(), PortStats::default);
            stats.ports.iter_mut().zip(part.ports).for_each(|(sum, port)| sum.merge(port));
            stats.neighbors.extend(part.neighbors);
            stats.elapsed_ns = stats.elapsed_ns.max(part.elapsed_ns);
            collectors.push(Collector::from(part.collected));
        }
        stats.neighbors.sort_by_key(|neighbor| (neighbor.port, neighbor.address));
        stats.neighbors.dedup_by_key(|neighbor| (neighbor.port, neighbor.address));
        let places: BTreeSet<_> = collectors.iter().flat_map(Collector::places).collect();
        let hop = |(node_id, port)| CollectedHop {
            node_id,
            port,
            stats: Collector::stats(collectors.iter(), (node_id, port)),
        };
        Self { int: places.into_iter().map(hop).collect(), ..stats }
    }
}
