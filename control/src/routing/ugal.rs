//! Adaptive routing on a Dragonfly, after UGAL-L (Kim, Dally, Scott and Abts, 2008).
//!
//! In its own group a packet weighs the minimal path against those through any other group, each by queue × distance.
//! It carries no intermediate destination, so the router with the global link decides again.
//!
//! A path takes some of five stages, in their order: local on lane 0, global on lane 0, local on 1, global on 1, and
//! local on 2. That rules out cycles, and leaves paths around most faults.

use xorfabric_proto::RouterId;
use xorfabric_proto::routes::{Choice, Choices};

use super::graph::UNREACHED;
use super::{Arrival, Graph, Routing, Style};
use crate::topology::Groups;

pub(super) const LANES: usize = 3;
const STAGES: usize = 2 * LANES - 1;
/// The distance of a global link, where a local one is 1. So no detour is as short as a minimal path.
const GLOBAL: u8 = 3;
const NO_PATH: u8 = u8::MAX;

pub(super) struct Ugal<'a> {
    graph: &'a Graph<'a>,
    groups: Groups,
    /// For each stage and beyond the last, between any two routers: the least distance from that stage on.
    distances: Vec<Vec<Vec<u8>>>,
    /// Between any two routers, the least distance from the first global stage on, over paths that do take that stage.
    leaving: Vec<Vec<u8>>,
}

impl<'a> Ugal<'a> {
    /// Returns UGAL for `graph`, or `None` if faults have left some routers joined only by paths that need more stages.
    pub(super) fn new(graph: &'a Graph, groups: Groups) -> Option<Self> {
        let routers = || graph.topology.router_ids();
        let only_itself = |at| routers().map(|to| if to == at { 0 } else { NO_PATH }).collect();
        let distances = vec![routers().map(only_itself).collect()];
        let mut ugal = Self { graph, groups, distances, leaving: Vec::new() };
        for stage in (0..STAGES).rev() {
            let mut least: Vec<_> = routers().map(|at| ugal.taking(stage, at)).collect();
            if stage == 1 {
                ugal.leaving = least.clone();
            }
            let skipping = ugal.distances[0].iter().flatten();
            least
                .iter_mut()
                .flatten()
                .zip(skipping)
                .for_each(|(own, &other)| *own = other.min(*own));
            ugal.distances.insert(0, least);
        }
        let is_enough = |at: RouterId| {
            let mut both = ugal.distances[0][at.index()].iter().zip(graph.distances(at));
            both.all(|(&staged, &any)| staged != NO_PATH || any == UNREACHED)
        };
        (graph.is_whole() || routers().all(is_enough)).then_some(ugal)
    }

    /// Returns the distance from `at` to each router, over paths that start with a link of `stage`. `self.distances[0]`
    /// must hold the distances of the next stage.
    fn taking(&self, stage: usize, at: RouterId) -> Vec<u8> {
        let mut least = vec![NO_PATH; self.graph.topology.routers.len()];
        for (_, next) in
            self.graph.neighbors(at).filter(|hop| self.stage(stage, at, hop.1) == stage)
        {
            let onward = self.distances[0][next.index()]
                .iter()
                .map(|rest| rest.saturating_add(length(stage)));
            least.iter_mut().zip(onward).for_each(|(own, onward)| *own = onward.min(*own));
        }
        least
    }

    /// Returns the first stage from `earliest` on that can use the link between two routers.
    fn stage(&self, earliest: usize, from: RouterId, to: RouterId) -> usize {
        let is_global = self.groups.of(from) != self.groups.of(to);
        earliest + usize::from((earliest % 2 == 1) != is_global)
    }

    fn next_stage(&self, at: RouterId, arrival: Arrival) -> usize {
        arrival.from.map_or(0, |from| (self.stage(arrival.lane * 2, from, at) + 1).min(STAGES))
    }
}

fn length(stage: usize) -> u8 {
    if stage % 2 == 1 { GLOBAL } else { 1 }
}

impl Routing for Ugal<'_> {
    fn style(&self) -> Style {
        // Where faults leave too few stages, shortest paths with escapes take the place of UGAL.
        Style { lanes: LANES, is_adaptive: true, reroutes: true, has_escapes: true }
    }

    fn kind_of(&self, at: RouterId, arrival: Arrival) -> usize {
        self.next_stage(at, arrival)
    }

    fn choices(&self, at: RouterId, to: RouterId, arrival: Arrival) -> Choices {
        let distance = |stage: usize, from: RouterId| {
            self.distances.get(stage).map_or(NO_PATH, |all| all[from.index()][to.index()])
        };
        // A packet that has no path from its stage was routed by earlier tables, and starts afresh.
        let first = Some(self.next_stage(at, arrival))
            .filter(|&stage| distance(stage, at) != NO_PATH)
            .unwrap_or(0);
        let hops = |weigh: &dyn Fn(usize, RouterId) -> Option<u8>| -> Choices {
            let choice = |(port, next)| {
                let stage = self.stage(first, at, next);
                let weight = weigh(stage, next)?.saturating_add(length(stage));
                (weight != NO_PATH).then(|| Choice::new(port, stage / 2).with_weight(weight))
            };
            self.graph.neighbors(at).filter_map(choice).collect()
        };
        // Within its source group, a packet goes to a global link and takes it.
        let mut choices = hops(&|stage, next| match stage {
            _ if self.groups.of(at) == self.groups.of(to) => None,
            0 => Some(self.leaving[next.index()][to.index()]),
            1 => Some(distance(2, next)),
            _ => None,
        });
        if choices.is_empty() {
            choices = hops(&|stage, next| Some(distance(stage + 1, next)));
            choices.retain(|choice| choice.weight == distance(first, at));
        }
        choices
    }
}
