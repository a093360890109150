//! The west-first turn model (Glass and Ni, 1992): adaptive on one lane of a 2-D mesh.

use xorfabric_proto::RouterId;
use xorfabric_proto::routes::{Choice, Choices};

use super::compass::Compass;
use super::{Arrival, Built, Graph, Routing, Style};

struct WestFirst<'a>(Compass<'a>);

pub(super) fn new<'a>(graph: &'a Graph) -> Built<'a> {
    let compass = graph.compass().filter(|compass| !compass.wraps() && compass.dimensions() == 2);
    Ok(Box::new(WestFirst(compass.ok_or("a mesh of two dimensions")?)))
}

impl Routing for WestFirst<'_> {
    fn style(&self) -> Style {
        Style { is_adaptive: true, ..Style::PLAIN }
    }

    fn choices(&self, at: RouterId, to: RouterId, _: Arrival) -> Choices {
        let goes_west = self.0.legs(at, to, 0).any(|leg| leg.offset < 0);
        let dimensions = if goes_west { 0..1 } else { 0..2 };
        let legs = dimensions.flat_map(|dimension| self.0.legs(at, to, dimension));
        legs.map(|leg| Choice::new(leg.port, 0)).collect()
    }
}
