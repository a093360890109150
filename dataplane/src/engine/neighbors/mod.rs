//! How an agent's router learns the incarnations of the other routers, and copes when one of them restarts.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use xorfabric_proto::random::mix;
use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::hello::RouterIdentity;
use xorfabric_proto::{HostId, PortId, RouterId};

use super::shard::Shard;
use crate::node::{Env, Node, Port};

/// The incarnation of each router as one agent knows it, or 0 where it knows none.
pub(super) struct KnownRouters {
    tables: Arc<Tables>,
    own: RouterId,
    incarnations: Vec<u64>,
}

impl KnownRouters {
    /// Closes the links of the newly built router with this `identity`, and returns a value that knows only that
    /// router.
    pub(super) fn new(shard: &mut Shard, tables: &Arc<Tables>, identity: RouterIdentity) -> Self {
        let mut known_routers = Self {
            tables: tables.clone(),
            own: identity.router,
            incarnations: vec![0; tables.routers.len()],
        };
        known_routers.with_ports(shard, |port, env| port.introduce(env, &tables.common, identity));
        known_routers.incarnations[identity.router.index()] = identity.incarnation;
        known_routers.start_afresh(shard, &vec![true; tables.routers.len()]);
        known_routers
    }

    /// Suspects the links to `router`, whose process may have died.
    pub(super) fn suspect(&self, shard: &mut Shard, router: RouterId) {
        self.with_ports(shard, |port, env| {
            if port.peer.0 == router.into() {
                port.doubt(env);
            }
        });
    }

    fn with_ports(&self, shard: &mut Shard, work: impl Fn(&mut Port, &mut Env)) {
        for port in 0..self.tables.routers[self.own.index()].ports.len() {
            shard.with_port((self.own.into(), PortId::new(port)), &work);
        }
    }

    /// Takes the `incarnations` that the daemon knows, and lets the router open its links.
    pub(super) fn meet(&mut self, shard: &mut Shard, incarnations: &[u64]) {
        let mut is_new = vec![false; self.incarnations.len()];
        for (index, (known, &incarnation)) in
            self.incarnations.iter_mut().zip(incarnations).enumerate()
        {
            if incarnation != 0 && index != self.own.index() {
                is_new[index] = std::mem::replace(known, incarnation) != incarnation;
            }
        }
        self.start_afresh(shard, &is_new);
        self.with_ports(shard, |port, _| port.invite());
    }

    /// Resets all state that is shared with a router that `is_new`. A span's sequence numbers follow from the
    /// incarnations of its ends, so both ends choose the same numbers, far from any that are still in flight.
    fn start_afresh(&self, shard: &mut Shard, is_new: &[bool]) {
        for (end, table) in self.tables.routers.iter().enumerate() {
            for span in table.ports.iter().flat_map(|port| &port.coding.ends).map(|end| end.id) {
                let ends = [span.exit.0.index(), end];
                if ends.contains(&self.own.index())
                    && ends.iter().any(|&end| is_new.get(end) == Some(&true))
                {
                    let first = ends
                        .iter()
                        .filter_map(|&end| self.incarnations.get(end))
                        .copied()
                        .fold(0, mix);
                    shard.with_router(self.own, |router, env| {
                        router.renumber(env, span, first as u32)
                    });
                }
            }
        }
        let are_new = |host: HostId| is_new[self.tables.adapters[host.index()].peer.position(0)];
        shard.with_each_node(|node, env| {
            if let Node::Adapter(adapter) = node {
                adapter.forget(env, are_new);
            }
        });
    }
}
