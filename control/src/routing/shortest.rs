//! Shortest-path routing: a packet takes any port that leads one hop closer, on one lane.
//!
//! On a fat-tree or leaf-spine such paths go up and then down, so they cannot deadlock. On a graph with longer cycles
//! they may. `shortest` takes them all the same, and `ecmp` adds an escape lane.

use xorfabric_proto::RouterId;
use xorfabric_proto::faults::Links;
use xorfabric_proto::routes::{Choice, Choices};

use super::escape::Escaping;
use super::{Arrival, Built, Graph, Routing, Style, compile};
use crate::proof;
use crate::topology::Topology;

struct Shortest<'a> {
    graph: &'a Graph<'a>,
    is_adaptive: bool,
}

pub(super) fn new<'a>(graph: &'a Graph) -> Built<'a> {
    Ok(Box::new(Shortest { graph, is_adaptive: false }))
}

pub(super) fn ecmp<'a>(graph: &'a Graph) -> Built<'a> {
    Ok(made_safe(graph, false))
}

/// Returns shortest-path routing, with an escape lane if the topology needs one while it has no faults.
pub(super) fn made_safe<'a>(graph: &'a Graph, is_adaptive: bool) -> Box<dyn Routing + 'a> {
    match is_safe(graph.topology) {
        true => Box::new(Shortest { graph, is_adaptive }),
        false => Box::new(Escaping::on_any_graph(graph, 1, is_adaptive)),
    }
}

/// Returns whether the shortest paths of `topology` without faults are free of deadlock on one lane.
pub(super) fn is_safe(topology: &Topology) -> bool {
    *topology.has_safe_shortest_paths.get_or_init(|| {
        let none = Links::new();
        let graph = &Graph::new(topology, &none);
        let routes = compile(&Shortest { graph, is_adaptive: false }, graph);
        proof::cycle(topology, 1, &[&routes]).is_none()
    })
}

impl Routing for Shortest<'_> {
    fn style(&self) -> Style {
        Style { is_adaptive: self.is_adaptive, reroutes: true, ..Style::PLAIN }
    }

    fn kind_of(&self, _: RouterId, _: Arrival) -> usize {
        0
    }

    fn choices(&self, at: RouterId, to: RouterId, _: Arrival) -> Choices {
        self.graph.closer(at, to).map(|(port, _)| Choice::new(port, 0)).collect()
    }
}
