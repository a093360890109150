//! Up*/down* (Schroeder et al., 1991), which is safe on one lane of any graph.
//!
//! Routers are ranked by their distance from a root. A path first goes up that order and then down, and never up again,
//! so no cycle can close. Among such paths a packet takes the shortest.

use xorfabric_proto::routes::{Choice, Choices};
use xorfabric_proto::{PortId, RouterId};

use super::graph::UNREACHED;
use super::{Arrival, Built, Graph, Routing, Style};

pub(super) struct UpDown<'a> {
    graph: &'a Graph<'a>,
    /// For each router, the hops from its root.
    level: Vec<u16>,
    /// Between any two routers, the hops of the shortest path that only goes down.
    down: Vec<Vec<u16>>,
    /// Between any two routers, the hops of the shortest path that may first go up.
    any: Vec<Vec<u16>>,
}

pub(super) fn new<'a>(graph: &'a Graph) -> Built<'a> {
    Ok(Box::new(UpDown::new(graph)))
}

/// Returns each router's hops from its root. The root of each connected component is its most central router with
/// hosts. In a fat-tree that is an edge router, from which every shortest path between hosts goes up and then down.
fn levels(graph: &Graph) -> Vec<u16> {
    let remoteness = |router| graph.distances(router).iter().map(|&d| u64::from(d)).sum::<u64>();
    let mut roots: Vec<_> = graph.topology.router_ids().collect();
    roots
        .sort_by_cached_key(|&root| (graph.topology.hosts_on(root).count() == 0, remoteness(root)));
    let mut level = vec![UNREACHED; roots.len()];
    for root in roots {
        if level[root.index()] == UNREACHED {
            level.iter_mut().zip(graph.distances(root)).for_each(|(own, &d)| *own = d.min(*own));
        }
    }
    level
}

impl<'a> UpDown<'a> {
    pub(super) fn new(graph: &'a Graph) -> Self {
        let mut built = Self { graph, level: levels(graph), down: Vec::new(), any: Vec::new() };
        let mut phases = built.hops_by_phase(1);
        built.down = phases.remove(1);
        built.any = phases.remove(0);
        built
    }

    /// Returns the hops between any two routers for each phase of a path that goes up and then down `times` times. The
    /// first phase goes up, and a path may skip any.
    pub(super) fn hops_by_phase(&self, times: usize) -> Vec<Vec<Vec<u16>>> {
        let mut order: Vec<_> = self.graph.topology.router_ids().collect();
        order.sort_by_key(|&router| self.rank(router));
        let mut hops = vec![vec![UNREACHED; order.len()]; order.len()];
        (0..order.len()).for_each(|router| hops[router][router] = 0);
        let mut phases = Vec::new();
        for _ in 0..times {
            order.iter().rev().for_each(|&router| self.extend(&mut hops, router, true));
            phases.push(hops.clone());
            order.iter().for_each(|&router| self.extend(&mut hops, router, false));
            phases.push(hops.clone());
        }
        phases.reverse();
        phases
    }

    /// Shortens the `hops` from `router` by paths through its neighbours: the lower ones if `below`, else the higher.
    fn extend(&self, hops: &mut [Vec<u16>], router: RouterId, below: bool) {
        let mut own = std::mem::take(&mut hops[router.index()]);
        for (_, next) in self.graph.neighbors(router) {
            if self.goes_down(router, next) == below {
                let onward = hops[next.index()].iter().map(|hops| hops.saturating_add(1));
                own.iter_mut().zip(onward).for_each(|(own, onward)| *own = onward.min(*own));
            }
        }
        hops[router.index()] = own;
    }

    fn rank(&self, router: RouterId) -> (u16, RouterId) {
        (self.level[router.index()], router)
    }

    pub(super) fn goes_down(&self, from: RouterId, to: RouterId) -> bool {
        self.rank(from) < self.rank(to)
    }

    pub(super) fn came_down(&self, at: RouterId, arrival: Arrival) -> bool {
        arrival.from.is_some_and(|from| self.goes_down(from, at))
    }

    /// Returns the ports of the shortest allowed paths. A packet that `came_down` and has no such path was routed by
    /// earlier tables, and starts afresh. The proof of a swap sees that turn.
    pub(super) fn ports(
        &self,
        at: RouterId,
        to: RouterId,
        came_down: bool,
    ) -> impl Iterator<Item = PortId> {
        let of = move |hops: &[Vec<u16>], router: RouterId| hops[router.index()][to.index()];
        let stays_down = came_down && of(&self.down, at) != UNREACHED;
        let here = of(if stays_down { &self.down } else { &self.any }, at);
        let is_closer = move |next| match self.goes_down(at, next) {
            true => of(&self.down, next) < here,
            false => !stays_down && of(&self.any, next) < here,
        };
        self.graph.neighbors(at).filter(move |&(_, next)| is_closer(next)).map(|(port, _)| port)
    }
}

impl Routing for UpDown<'_> {
    fn style(&self) -> Style {
        Style { reroutes: true, ..Style::PLAIN }
    }

    fn kind_of(&self, at: RouterId, arrival: Arrival) -> usize {
        self.came_down(at, arrival).into()
    }

    fn choices(&self, at: RouterId, to: RouterId, arrival: Arrival) -> Choices {
        self.ports(at, to, self.came_down(at, arrival)).map(|port| Choice::new(port, 0)).collect()
    }
}
