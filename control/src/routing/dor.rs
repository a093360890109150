//! Dimension-order routing, with Dally and Seitz's datelines.
//!
//! A packet corrects one dimension after another, the shorter way round. It enters each on lane 0
//! and moves to lane 1 on the link that wraps around, which breaks the ring's cycle.

use xorfabric_proto::RouterId;
use xorfabric_proto::routes::{Choice, Choices};

use super::compass::{Compass, Leg};
use super::{Arrival, Built, Graph, Routing, Style};

struct Dor<'a>(Compass<'a>);

pub(super) fn new<'a>(graph: &'a Graph) -> Built<'a> {
    Ok(Box::new(Dor(Compass::new(graph.topology).ok_or("a torus or a mesh")?)))
}

impl Dor<'_> {
    /// Returns the dimension in which a packet has crossed the dateline, if it is still travelling
    /// along that dimension.
    fn crossed(&self, at: RouterId, arrival: Arrival) -> Option<usize> {
        Some(self.0.heading(at, arrival.port).filter(|_| arrival.lane == 1)?.0)
    }
}

impl Routing for Dor<'_> {
    fn style(&self) -> Style {
        Style { lanes: self.0.lanes(), ..Style::PLAIN }
    }

    fn kind_of(&self, at: RouterId, arrival: Arrival) -> usize {
        self.crossed(at, arrival).unwrap_or(usize::MAX)
    }

    fn choices(&self, at: RouterId, to: RouterId, arrival: Arrival) -> Choices {
        let crossed = self.crossed(at, arrival);
        let lane =
            |leg: Leg| usize::from(leg.dateline == Some(0) || crossed == Some(leg.dimension));
        self.0.first_legs(at, to).map(|leg| Choice::new(leg.port, lane(leg))).collect()
    }
}
