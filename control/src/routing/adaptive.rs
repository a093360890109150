//! `adaptive`: the least loaded of the shortest paths, on any topology.

use super::escape::Escaping;
use super::ugal::Ugal;
use super::{Built, Graph, shortest, ugal};

pub(super) fn new<'a>(graph: &'a Graph) -> Built<'a> {
    Ok(match (graph.topology.groups, Escaping::on_grid(graph, None)) {
        (Some(groups), _) => match Ugal::new(graph, groups) {
            Some(ugal) => Box::new(ugal),
            None => Box::new(Escaping::on_any_graph(graph, ugal::LANES - 1, true)),
        },
        (_, Some(on_grid)) => Box::new(on_grid),
        _ => shortest::made_safe(graph, true),
    })
}
