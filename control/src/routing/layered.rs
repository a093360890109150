//! The routes around faults for an algorithm that has none of its own, such as dimension order.
//!
//! Each lane carries one up*/down* path. A packet that must go up again after it has come down moves
//! to the next lane, and never back, so no cycle can close (after Sancho et al., 2002). With two lanes
//! nearly every pair of a damaged torus keeps a shortest path. No choice is tentative, so a flow stays
//! on one path and in order.

use xorfabric_proto::RouterId;
use xorfabric_proto::routes::{Choice, Choices};

use super::compass::Compass;
use super::graph::UNREACHED;
use super::up_down::UpDown;
use super::{Arrival, Graph, Routing, Style};

pub(crate) struct Layered<'a> {
    graph: &'a Graph<'a>,
    order: UpDown<'a>,
    compass: Option<Compass<'a>>,
    /// For each phase, between any two routers: the hops of the shortest path from that phase on.
    /// Phase 2n goes up on lane n, and phase 2n + 1 goes down on it.
    hops: Vec<Vec<Vec<u16>>>,
}

impl<'a> Layered<'a> {
    pub(crate) fn new(graph: &'a Graph, lanes: usize) -> Self {
        let order = UpDown::new(graph);
        let hops = order.hops_by_phase(lanes);
        Self { graph, order, compass: Compass::new(graph.topology), hops }
    }

    fn phase(&self, at: RouterId, arrival: Arrival) -> usize {
        arrival.lane * 2 + usize::from(self.order.came_down(at, arrival))
    }
}

impl Routing for Layered<'_> {
    fn style(&self) -> Style {
        Style { lanes: self.hops.len() / 2, reroutes: true, ..Style::PLAIN }
    }

    fn kind_of(&self, at: RouterId, arrival: Arrival) -> usize {
        self.phase(at, arrival)
    }

    fn choices(&self, at: RouterId, to: RouterId, arrival: Arrival) -> Choices {
        let hops = |phase: usize, from: RouterId| {
            self.hops.get(phase).map_or(UNREACHED, |all| all[from.index()][to.index()])
        };
        // A packet that has no path from its phase was routed by earlier tables, and starts afresh.
        let phase = Some(self.phase(at, arrival)).filter(|&phase| hops(phase, at) != UNREACHED);
        let phase = phase.unwrap_or(0);
        let closer = |(port, next)| {
            let turns = self.order.goes_down(at, next) != (phase % 2 == 1);
            let next_phase = phase + usize::from(turns);
            (hops(next_phase, next) < hops(phase, at)).then(|| Choice::new(port, next_phase / 2))
        };
        let mut choices: Choices = self.graph.neighbors(at).filter_map(closer).collect();

        // Keeping to dimension order where that is allowed leaves most pairs the paths that they had.
        let is_in_order = |choice: &Choice| {
            (self.compass.iter().flat_map(|compass| compass.first_legs(at, to)))
                .any(|leg| leg.port == choice.port)
        };
        if choices.iter().any(is_in_order) {
            choices.retain(|choice| is_in_order(choice));
        }
        choices
    }
}
