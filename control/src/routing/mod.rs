//! Routing algorithms, and their compilation to tables.
//!
//! To add one, write a file that implements [`Algorithm`], and list it in [`ALGORITHMS`].
//! `docs/adding-routing.md` goes through an example.

mod adaptive;
mod compass;
mod delays;
mod dor;
mod escape;
mod graph;
mod layered;
mod odd_even;
mod pfnf;
mod shortest;
#[cfg(test)]
mod tests;
mod turns;
mod ugal;
mod up_down;
mod west_first;

use std::collections::HashMap;

use xorfabric_proto::faults::Links;
use xorfabric_proto::routes::{Choice, Choices, Role, Routes, RoutesBuilder};
use xorfabric_proto::{HostId, Invalid, PortId, RouterId};

use self::delays::Delays;
pub(crate) use self::graph::Graph;
pub(crate) use self::layered::Layered;
use crate::topology::Topology;

/// An algorithm, or what kind of topology it needs.
type Built<'a> = Result<Box<dyn Algorithm + 'a>, &'static str>;
/// It is called again for each set of faults, and must give the same [`Style`] for all.
type Constructor = for<'a> fn(&'a Graph<'a>) -> Built<'a>;

const ALGORITHMS: &[(&str, Constructor)] = &[
    ("dor", dor::new),
    ("ecmp", shortest::ecmp),
    ("adaptive", adaptive::new),
    ("odd-even", odd_even::new),
    ("pfnf", pfnf::new),
    (SAFE_ANYWHERE, up_down::new),
    (CARELESS, shortest::new),
    ("west-first", west_first::new),
];

/// The values of `routing.algorithm`.
pub fn routing_algorithms() -> Vec<&'static str> {
    ["auto"].into_iter().chain(ALGORITHMS.iter().map(|algorithm| algorithm.0)).collect()
}

/// It stands in for tables that fail the proof after a fault.
pub(crate) const SAFE_ANYWHERE: &str = "up-down";
/// Its tables are meant to be able to fail the proof.
pub(crate) const CARELESS: &str = "shortest";

/// How a packet came to a router.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) port: PortId,
    /// The router before, unless it comes from a host.
    pub(crate) from: Option<RouterId>,
    pub(crate) lane: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Style {
    /// The routing lanes that each class needs. Packets enter the fabric on lane 0.
    pub(crate) lanes: usize,
    /// Whether a router takes the least loaded choice. If not, the flow's hash decides.
    pub(crate) is_adaptive: bool,
    /// Whether its choices keep to the [`Graph`]'s links. If not, [`Layered`] takes over after a
    /// fault, or the tables stay as they are.
    pub(crate) reroutes: bool,
    /// Whether it has tentative choices, under any faults.
    pub(crate) has_escapes: bool,
}

impl Style {
    /// One lane, on which a flow keeps to the choice of its hash, whatever fails.
    pub(crate) const PLAIN: Self =
        Self { lanes: 1, is_adaptive: false, reroutes: false, has_escapes: false };
}

pub(crate) trait Algorithm {
    fn style(&self) -> Style;

    /// Arrivals with the same number get the same choices, and only one of them is asked about.
    fn kind_of(&self, _: RouterId, arrival: Arrival) -> usize {
        arrival.port.index() << 8 | arrival.lane
    }

    /// The ways out of `at` toward `to`, another router.
    fn choices(&self, at: RouterId, to: RouterId, arrival: Arrival) -> Choices;
}

/// The algorithm called `name`.
pub(crate) fn build<'a>(name: &str, graph: &'a Graph) -> Result<Box<dyn Algorithm + 'a>, Invalid> {
    const KEY: &str = "routing.algorithm";
    let Some((_, construct)) = ALGORITHMS.iter().find(|known| known.0 == name) else {
        return Err(Invalid::unknown(KEY, "routing algorithm", name, &routing_algorithms()));
    };
    construct(graph)
        .map_err(|need| Invalid::new(KEY, format!("`{name}` needs {need}"), "use `auto`"))
}

/// What `auto` stands for, where each class can have so many `lanes`.
pub(crate) fn automatic(topology: &Topology, lanes: usize) -> &'static str {
    let candidates: &[_] = match (&topology.grid, topology.groups) {
        (Some(_), _) => &["dor"],
        (_, Some(_)) => &["adaptive"],
        _ if shortest::is_safe(topology) => return "ecmp",
        _ => &[],
    };
    let none = Links::new();
    let graph = Graph::new(topology, &none);
    let fits = |name: &&str| build(name, &graph).is_ok_and(|built| built.style().lanes <= lanes);
    candidates.iter().copied().find(fits).unwrap_or(SAFE_ANYWHERE)
}

/// The routes of each router.
pub(crate) fn compile(algorithm: &dyn Algorithm, graph: &Graph) -> Vec<Routes> {
    compile_for(algorithm, graph, algorithm.style().lanes)
}

/// The same for a fabric with so many routing `lanes`, which may be more than it needs.
pub(crate) fn compile_for(algorithm: &dyn Algorithm, graph: &Graph, lanes: usize) -> Vec<Routes> {
    let delays = algorithm.style().is_adaptive.then(|| Delays::new(graph)).flatten();
    let of_router = |at| compile_router(algorithm, graph, delays.as_ref(), lanes, at);
    graph.topology.router_ids().map(of_router).collect()
}

fn compile_router(
    algorithm: &dyn Algorithm,
    graph: &Graph,
    delays: Option<&Delays>,
    lanes: usize,
    at: RouterId,
) -> Routes {
    let (topology, style) = (graph.topology, algorithm.style());
    let (mut kinds, mut numbers, mut kind_of_arrival) = (Vec::new(), HashMap::new(), Vec::new());
    for (index, port) in topology.routers[at.index()].iter().enumerate() {
        for lane in 0..lanes {
            let from = port.peer.router();
            let arrival =
                Arrival { port: PortId::new(index), from, lane: from.map_or(0, |_| lane) };
            kind_of_arrival.push(*numbers.entry(algorithm.kind_of(at, arrival)).or_insert_with(
                || {
                    kinds.push(arrival);
                    kinds.len() as u16 - 1
                },
            ));
        }
    }

    let mut routes = RoutesBuilder::new(lanes, topology.routers.len(), kind_of_arrival);
    for to in topology.router_ids() {
        match to == at {
            true => routes.push([Choices::new()]),
            false => routes.push(kinds.iter().map(|&kind| {
                let mut choices = settled(algorithm.choices(at, to, kind), style);
                delays.inspect(|delays| delays.add_biases(at, to, &mut choices));
                choices
            })),
        }
    }
    for (index, host) in topology.hosts.iter().enumerate() {
        let link = [host.peer, HostId::new(index).into()].into();
        match host.peer.router().filter(|&to| to != at) {
            _ if graph.avoided.contains(&link) => routes.push([Choices::new()]),
            Some(to) => routes.push_like(to),
            None => routes.push([Choices::from_slice(&[Choice::new(host.peer_port, 0)])]),
        }
    }
    routes.finish()
}

/// A packet without an escape does wait for good, and its table must say so to the proof.
fn settled(mut choices: Choices, style: Style) -> Choices {
    if !style.has_escapes {
        choices.retain(|choice| choice.role != Role::Spare);
    }
    if !style.has_escapes || choices.iter().all(|choice| choice.role != Role::Committed) {
        let tentative = choices.iter_mut().filter(|choice| choice.role == Role::Tentative);
        tentative.for_each(|choice| choice.role = Role::Committed);
    }
    choices
}
