//! The search for link-disjoint paths between two routers, and for the lanes that keep them free of deadlock.
//!
//! Routers are ranked: the further from a host, the higher. A *valley* is a step down that is followed by a step up.
//! As in up*/down* routing, paths without valleys cannot wait for each other in a cycle. So a path moves on to the next
//! lane at each valley, and never back.

use std::collections::VecDeque;

use xorfabric_proto::faults::Links;
use xorfabric_proto::overlay::SourceRoute;
use xorfabric_proto::random::mix;
use xorfabric_proto::wire::coding::Turn;
use xorfabric_proto::{Lane, NodeId, PortId, RouterId};

use crate::topology::Topology;

/// One direction of a link between routers.
#[derive(Clone, Copy)]
struct Arc {
    from: usize,
    to: usize,
    port: PortId,
    /// The index of the other direction.
    back: usize,
    is_up: bool,
}

/// The indices of the arcs of a path, in order.
pub(super) type Path = Vec<usize>;

/// How a search has reached a router.
#[derive(Clone, Copy, Default)]
struct Visit {
    search: u32,
    hops: u32,
    /// Twice the valleys so far, and one more if the last step was down.
    phase: u32,
    tie: u64,
    by: usize,
}

pub(super) struct Search {
    arcs: Vec<Arc>,
    /// For each router, the index of its first arc. A last entry ends those of the last router.
    firsts: Vec<usize>,
    has_failed: Vec<bool>,
    /// Whether one of the paths so far takes each arc.
    is_taken: Vec<bool>,
    visits: Vec<Visit>,
    searches: u32,
    queue: VecDeque<usize>,
}

impl Search {
    /// Returns a search that avoids the `failed` links. The ranks of routers do not depend on those.
    pub(super) fn new(topology: &Topology, failed: &Links) -> Self {
        let heights = heights(topology);
        let rank = |router: usize| (heights[router], std::cmp::Reverse(router));
        let (mut arcs, mut firsts, mut has_failed) = (Vec::new(), Vec::new(), Vec::new());
        for (from, ports) in topology.routers.iter().enumerate() {
            firsts.push(arcs.len());
            for (port, table) in ports.iter().enumerate() {
                let Some(to) = table.peer.router().map(RouterId::index) else { continue };
                let is_up = rank(to) > rank(from);
                arcs.push(Arc { from, to, port: PortId::new(port), back: 0, is_up });
                let ends = [NodeId::from(RouterId::new(from)), table.peer];
                has_failed.push(failed.contains(&ends.into()));
            }
        }
        firsts.push(arcs.len());
        for at in 0..arcs.len() {
            let Arc { from, to, .. } = arcs[at];
            arcs[at].back =
                (firsts[to]..firsts[to + 1]).find(|&own| arcs[own].to == from).unwrap_or(at);
        }
        Self {
            is_taken: vec![false; arcs.len()],
            visits: vec![Visit::default(); topology.routers.len()],
            arcs,
            firsts,
            has_failed,
            searches: 0,
            queue: VecDeque::new(),
        }
    }

    pub(super) fn arc_count(&self) -> usize {
        self.arcs.len()
    }

    /// Returns the number of links from `router` to other routers.
    pub(super) fn degree(&self, router: usize) -> usize {
        self.firsts[router + 1] - self.firsts[router]
    }

    pub(super) fn works(&self, path: &Path) -> bool {
        path.iter().all(|&arc| !self.has_failed[arc])
    }

    /// Returns as many disjoint paths between two routers as there are, up to `most`, the shortest first.
    pub(super) fn between(&mut self, ends: [usize; 2], most: usize) -> Vec<Path> {
        // Each augmenting path adds one to the flow, and may undo a part of the earlier ones.
        let mut count = 0;
        while count < most.min(self.degree(ends[0])).min(self.degree(ends[1]))
            && let Some(path) = self.shortest(ends, true)
        {
            for arc in path {
                let was_undone = std::mem::take(&mut self.is_taken[self.arcs[arc].back]);
                self.is_taken[arc] = !was_undone;
            }
            count += 1;
        }
        let mut paths: Vec<_> = (0..count).map(|_| self.take_from_flow(ends)).collect();
        self.is_taken.fill(false);

        // The flow says that the paths exist. Each is now made as short, and given as few valleys, as the others allow.
        paths.iter().for_each(|path| self.mark(path, true));
        for path in &mut paths {
            self.mark(path, false);
            *path = self.shortest(ends, false).unwrap_or_default();
            self.mark(path, true);
        }
        paths.iter().for_each(|path| self.mark(path, false));
        paths.sort_by_key(Vec::len);
        paths
    }

    /// Adds further disjoint paths that are no longer than the last of the `paths`, until there are `most`.
    pub(super) fn add_equals(&mut self, ends: [usize; 2], paths: &mut Vec<Path>, most: usize) {
        let longest = paths.last().map_or(0, Vec::len);
        paths.iter().for_each(|path| self.mark(path, true));
        while paths.len() < most.min(self.degree(ends[0]))
            && let Some(path) = self.shortest(ends, false).filter(|path| path.len() <= longest)
        {
            self.mark(&path, true);
            paths.push(path);
        }
        paths.iter().for_each(|path| self.mark(path, false));
    }

    fn mark(&mut self, path: &Path, is_taken: bool) {
        path.iter().for_each(|&arc| self.is_taken[arc] = is_taken);
    }

    /// Removes and returns one path of the flow.
    fn take_from_flow(&mut self, [mut at, end]: [usize; 2]) -> Path {
        let mut path = Path::new();
        while at != end
            && let Some(arc) =
                (self.firsts[at]..self.firsts[at + 1]).find(|&arc| self.is_taken[arc])
        {
            self.is_taken[arc] = false;
            path.push(arc);
            at = self.arcs[arc].to;
        }
        path
    }

    /// Returns the shortest path over the free links that has the fewest valleys. If `may_undo`, a link is also free
    /// against the direction in which it is taken. Ties fall differently for each pair, which spreads the load.
    fn shortest(&mut self, [start, end]: [usize; 2], may_undo: bool) -> Option<Path> {
        self.searches += 1;
        let (search, salt) = (self.searches, mix(mix(0, start as u64), end as u64));
        self.visits[start] = Visit { search, ..Visit::default() };
        self.queue.clear();
        self.queue.push_back(start);
        while let Some(router) = self.queue.pop_front() {
            let (here, last) = (self.visits[router], self.visits[end]);
            if last.search == search && here.hops >= last.hops {
                break;
            }
            for by in self.firsts[router]..self.firsts[router + 1] {
                let Arc { to, back, is_up, .. } = self.arcs[by];
                let known = self.visits[to];
                let is_new = known.search != search;
                if !is_new && known.hops <= here.hops
                    || self.is_taken[by]
                    || self.has_failed[by]
                    || !may_undo && self.is_taken[back]
                {
                    continue;
                }
                let (phase, tie) = (after(here.phase, is_up), mix(salt, by as u64));
                if is_new || (phase, tie) < (known.phase, known.tie) {
                    self.visits[to] = Visit { search, hops: here.hops + 1, phase, tie, by };
                    self.queue.extend(is_new.then_some(to));
                }
            }
        }
        let arc_to = |router: usize| Some(self.visits[router].by).filter(|_| router != start);
        let last = arc_to(end).filter(|_| self.visits[end].search == search)?;
        let mut path: Path =
            std::iter::successors(Some(last), |&arc| arc_to(self.arcs[arc].from)).collect();
        path.reverse();
        Some(path)
    }

    pub(super) fn reversed(&self, path: &Path) -> Path {
        path.iter().rev().map(|&arc| self.arcs[arc].back).collect()
    }

    /// Returns the number of lanes that `path` takes, which is the same in both directions.
    pub(super) fn lanes(&self, path: &Path) -> usize {
        path.iter().fold(0, |phase, &arc| after(phase, self.arcs[arc].is_up)) as usize / 2 + 1
    }

    /// Returns the turns of `path`, whose lanes count from `first_lane`.
    pub(super) fn source_route(&self, path: &Path, first_lane: usize) -> SourceRoute {
        let turn = |phase: &mut u32, &arc: &usize| {
            *phase = after(*phase, self.arcs[arc].is_up);
            Some(Turn::new(self.arcs[arc].port, Lane::new(first_lane + *phase as usize / 2)))
        };
        path.iter().scan(0, turn).collect()
    }

    /// Returns the router and the egress port of each link of `path`.
    pub(super) fn exits(&self, path: &Path) -> impl Iterator<Item = (usize, PortId)> {
        path.iter().map(|&arc| (self.arcs[arc].from, self.arcs[arc].port))
    }
}

/// Returns the [phase](Visit::phase) after one more step.
fn after(phase: u32, is_up: bool) -> u32 {
    if is_up { phase.next_multiple_of(2) } else { phase | 1 }
}

/// Returns each router's distance from the nearest router that has a host.
fn heights(topology: &Topology) -> Vec<usize> {
    let mut heights = vec![usize::MAX; topology.routers.len()];
    let mut queue: VecDeque<_> =
        topology.hosts.iter().map(|port| (port.peer.position(0), 0)).collect();
    while let Some((router, height)) = queue.pop_front() {
        if heights[router] == usize::MAX {
            heights[router] = height;
            let peers = topology.routers[router].iter().filter_map(|port| port.peer.router());
            queue.extend(peers.map(|peer| (peer.index(), height + 1)));
        }
    }
    heights
}
