//! Checks that every choice of route arrives, and therefore that no packet can loop for ever.

use std::collections::BTreeSet;

use xorfabric_proto::faults::Links;
use xorfabric_proto::routes::{Role, Routes};
use xorfabric_proto::{NodeId, PortId, RouterId};

use super::{Marks, Proof};
use crate::topology::Topology;

/// Follows `routes` between all hosts while the `dead` links lose everything. The returned proof has no `cycle`, since
/// deadlock is not checked here.
pub(crate) fn reach(topology: &Topology, routes: &[Routes], dead: &Links) -> Proof {
    let is_dead = |router: RouterId, peer: NodeId| dead.contains(&[router.into(), peer].into());
    let of_router = |router: RouterId| {
        topology.routers[router.index()].iter().map(|port| is_dead(router, port.peer)).collect()
    };
    let dead: Vec<Vec<bool>> = topology.router_ids().map(of_router).collect();
    let linked: Vec<Vec<PortId>> = (topology.router_ids())
        .map(|at| topology.hosts_on(at).filter(|port| !dead[at.index()][port.index()]).collect())
        .collect();
    let mut walk = Walk { topology, routes, dead: &dead, marks: Marks::new(routes) };
    let mut proof = Proof::default();

    // A host with several links has an adapter for each, and is reached if any of those is.
    let owners = topology.owners();
    let owner_at = |at: RouterId, port: PortId| {
        owners[topology.routers[at.index()][port.index()].peer.position(0)].index()
    };
    let words = topology.host_count().div_ceil(64);
    // For each host, a bit for every host that reaches it.
    let mut sources_of = vec![vec![0u64; words]; topology.host_count()];
    for to in topology.router_ids().filter(|to| !linked[to.index()].is_empty()) {
        let mut sources = vec![0u64; words];
        for (at, ports) in topology.router_ids().zip(&linked) {
            for &port in ports {
                if let Some(routers) = walk.follow(at, port, 0, to) {
                    let source = owner_at(at, port);
                    sources[source / 64] |= 1 << (source % 64);
                    proof.longest_path = proof.longest_path.max(routers.into());
                }
            }
        }
        for &port in &linked[to.index()] {
            let known = sources_of[owner_at(to, port)].iter_mut();
            known.zip(&sources).for_each(|(known, more)| *known |= more);
        }
    }

    let living = topology.router_ids().filter(|router| dead[router.index()].contains(&false));
    let hosts: BTreeSet<_> =
        living.flat_map(|at| topology.hosts_on(at).map(move |port| owner_at(at, port))).collect();
    for &host in &hosts {
        sources_of[host][host / 64] |= 1 << (host % 64);
        let sources: u32 = sources_of[host].iter().map(|word| word.count_ones()).sum();
        proof.unreachable_pairs += hosts.len() - sources as usize;
    }
    proof
}

struct Walk<'a> {
    topology: &'a Topology,
    routes: &'a [Routes],
    /// For each router and port, whether the link is dead.
    dead: &'a [Vec<bool>],
    /// The cached results of [`Self::follow`].
    marks: Marks<Option<u16>>,
}

impl Walk<'_> {
    /// Returns the most routers that a packet passes from `at` to `to`, or `None` if some choice does not arrive.
    fn follow(&mut self, at: RouterId, port: PortId, lane: usize, to: RouterId) -> Option<u16> {
        if at == to {
            return Some(1);
        }
        let routes = &self.routes[at.index()];
        let place = (at.index(), routes.set_number(to.into(), port, lane)?);
        if let Some(routers) = self.marks.get(place, to.into()) {
            return routers;
        }
        // A packet that comes back here before the result is known is in a routing loop.
        self.marks.set(place, to.into(), None);
        let mut longest = None;
        for choice in routes.sets()[place.1].iter().filter(|choice| choice.role != Role::Spare) {
            let link = &self.topology.routers[at.index()][choice.port.index()];
            let next =
                link.peer.router().filter(|_| !self.dead[at.index()][choice.port.index()])?;
            let onward = self.follow(next, link.peer_port, choice.lane.into(), to)?;
            longest = longest.max(Some(onward.saturating_add(1)));
        }
        self.marks.set(place, to.into(), longest);
        longest
    }
}
