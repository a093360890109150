//! Which nodes each thread of a simulation runs.
//!
//! All threads wait for the slowest, while a link between two costs only a copy of each frame's headers. So balance
//! counts most. Routers at the same distance from hosts have about the same work, and each thread gets its share of
//! every such tier. Routers with neighbouring numbers stay together, as in a pod or a group.

use std::collections::VecDeque;

use xorfabric_proto::NodeId;
use xorfabric_proto::table::Tables;

/// The share of a simulation's work that its adapters and their hosts do.
const ADAPTERS_SHARE: f64 = 0.35;

/// Returns the number of links from each router to the nearest router with a host.
fn tiers(tables: &Tables) -> Vec<usize> {
    let mut tiers = vec![usize::MAX; tables.routers.len()];
    let with_host = tables.adapters.iter().filter_map(|port| port.peer.router());
    let mut waiting: VecDeque<_> = with_host.map(|router| (router.index(), 0)).collect();
    while let Some((router, tier)) = waiting.pop_front() {
        if tier < tiers[router] {
            tiers[router] = tier;
            let peers = tables.routers[router].ports.iter().filter_map(|port| port.peer.router());
            waiting.extend(peers.map(|peer| (peer.index(), tier + 1)));
        }
    }
    tiers
}

/// Returns the nodes of each of so many `threads`, in order. An adapter goes with its router, unless the first thread
/// `has_all_adapters`.
pub(crate) fn place(tables: &Tables, threads: usize, has_all_adapters: bool) -> Vec<Vec<NodeId>> {
    let taken = if has_all_adapters { ADAPTERS_SHARE.min(1.0 / threads as f64) } else { 0.0 };
    let tiers = tiers(tables);
    let mut routers = Vec::from_iter(0..tables.routers.len());
    routers.sort_by_key(|&router| tiers[router]);
    let ports = |&router: &usize| tables.routers[router].ports.len().max(1) as f64;
    let mut thread_of = vec![0; routers.len()];
    for tier in routers.chunk_by(|&a, &b| tiers[a] == tiers[b]) {
        let (all, mut before) = (tier.iter().map(ports).sum::<f64>(), 0.0);
        for router in tier {
            let middle = (before + ports(router) / 2.0) / all;
            thread_of[*router] = ((taken + (1.0 - taken) * middle) * threads as f64) as usize;
            before += ports(router);
        }
    }
    let mut shards = vec![Vec::new(); threads];
    for (node, ports) in tables.nodes() {
        let router = node.router().or_else(|| ports[0].peer.router().filter(|_| !has_all_adapters));
        shards[router.map_or(0, |router| thread_of[router.index()])].push(node);
    }
    shards.retain(|nodes| !nodes.is_empty());
    shards
}
