//! Routing algorithms, and their compilation to tables.
//!
//! Each algorithm is a file that implements [`Routing`]. A user's own is registered in the same [`Routings`].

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
use std::sync::Arc;

use xorfabric_proto::faults::Links;
use xorfabric_proto::mechanism::{Catalog, Config, Keys, NoKeys, with_config};
use xorfabric_proto::routes::{Choice, Choices, Role, Routes, RoutesBuilder};
use xorfabric_proto::{HostId, Invalid, PortId, RouterId};

pub use self::compass::{Compass, Leg};
use self::delays::Delays;
pub use self::graph::Graph;
pub(crate) use self::layered::Layered;
use crate::topology::Topology;

/// A built-in algorithm, or an error that names the kind of topology that it needs.
type Built<'a> = Result<Box<dyn Routing + 'a>, &'static str>;
type Constructor = for<'a> fn(&'a Graph<'a>) -> Built<'a>;
/// Makes an algorithm from its keys, for one set of faults.
pub(crate) type RoutingFactory = dyn for<'a> Fn(&mut Keys, &'a Graph<'a>) -> Result<Box<dyn Routing + 'a>, Invalid>
    + Send
    + Sync;
/// Makes a user's algorithm from its keys. The function is called again for each set of faults, and must return the
/// same [`Style`] for all.
pub type BuildRouting<C> =
    for<'a> fn(&mut C, &'a Graph<'a>) -> Result<Box<dyn Routing + 'a>, Invalid>;

const ALGORITHMS: [(&str, Constructor); 8] = [
    ("dor", dor::new),
    ("ecmp", shortest::ecmp),
    ("adaptive", adaptive::new),
    ("odd-even", odd_even::new),
    ("pfnf", pfnf::new),
    (SAFE_ANYWHERE, up_down::new),
    (CARELESS, shortest::new),
    ("west-first", west_first::new),
];

/// The routing algorithms that a scenario can choose. The default has the built-in ones.
#[derive(Clone, Debug)]
pub struct Routings(pub Catalog<RoutingFactory>);

impl Default for Routings {
    fn default() -> Self {
        let mut catalog = Catalog::<RoutingFactory>::new("routing");
        for (name, construct) in ALGORITHMS {
            let refusal = move |need| {
                Invalid::new("routing.algorithm", format!("`{name}` needs {need}"), "use `auto`")
            };
            catalog.insert::<NoKeys>(
                name,
                Arc::new(move |_, graph| construct(graph).map_err(refusal)),
            );
        }
        Self(catalog)
    }
}

impl Routings {
    /// Adds the algorithm that `build` makes from the keys under `[routing.NAME]`.
    pub fn register<C: Config>(&mut self, name: &'static str, build: BuildRouting<C>) {
        let section = format!("routing.{name}");
        self.0.insert::<C>(
            name,
            Arc::new(move |keys, graph| {
                with_config(keys, |config| build(config, graph))
                    .map_err(|invalid| invalid.under(&section))
            }),
        );
    }

    /// Returns the values of `routing.algorithm`.
    pub fn names(&self) -> Vec<&'static str> {
        [vec!["auto"], self.0.names()].concat()
    }

    /// Makes the algorithm called `name` for `graph`, and fills the defaults that it has used into `keys`.
    pub(crate) fn build<'a>(
        &self,
        name: &str,
        keys: &mut Keys,
        graph: &'a Graph,
    ) -> Result<Box<dyn Routing + 'a>, Invalid> {
        let unknown =
            || Invalid::unknown("routing.algorithm", "routing algorithm", name, &self.names());
        self.0.get(name).ok_or_else(unknown)?(keys, graph)
    }
}

/// The algorithm that replaces tables which fail the deadlock proof after a fault.
pub(crate) const SAFE_ANYWHERE: &str = "up-down";
/// The algorithm whose tables are meant to be able to fail the deadlock proof.
pub(crate) const CARELESS: &str = "shortest";

/// How a packet came to a router.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Arrival {
    /// The ingress port.
    pub port: PortId,
    /// The previous router, or `None` if the packet comes from a host.
    pub from: Option<RouterId>,
    /// The routing lane on which the packet came.
    pub lane: usize,
}

/// What a routing algorithm needs of the routers. Start from [`Self::PLAIN`], and set what differs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Style {
    /// The routing lanes (virtual channels) that each class needs. Packets enter the fabric on lane 0.
    pub lanes: usize,
    /// Whether a router takes the least loaded choice. If not, the flow's hash decides, as in ECMP.
    pub is_adaptive: bool,
    /// Whether the algorithm keeps to the links of its [`Graph`], and so routes around faults by itself.
    pub reroutes: bool,
    /// Whether any choice is tentative or spare, under any faults. If not, all count as committed.
    pub has_escapes: bool,
}

impl Style {
    /// The simplest style: one lane, on which a flow keeps to the choice of its hash, whatever fails.
    pub const PLAIN: Self =
        Self { lanes: 1, is_adaptive: false, reroutes: false, has_escapes: false };
}

/// A routing algorithm. The control daemon compiles its choices to tables, and proves the tables free of deadlock.
pub trait Routing {
    /// Returns what the algorithm needs of the routers.
    fn style(&self) -> Style;

    /// Returns a number that is the same for all arrivals at the router `_at` that get the same choices. `choices` is
    /// called for only one of those arrivals, so large tables are built much faster.
    fn kind_of(&self, _at: RouterId, arrival: Arrival) -> usize {
        arrival.port.index() << 8 | arrival.lane
    }

    /// Returns the ports and lanes by which a packet may leave the router `at` toward `to`, another router.
    fn choices(&self, at: RouterId, to: RouterId, arrival: Arrival) -> Choices;
}

/// Returns the algorithm that `auto` stands for, if each class can have `lanes` lanes.
pub(crate) fn automatic(topology: &Topology, lanes: usize) -> &'static str {
    let candidates: &[_] = match (&topology.grid, topology.groups) {
        (Some(_), _) => &["dor"],
        (_, Some(_)) => &["adaptive"],
        _ if shortest::is_safe(topology) => return "ecmp",
        _ => &[],
    };
    let none = Links::new();
    let graph = Graph::new(topology, &none);
    let fits = |name: &&str| {
        Routings::default()
            .build(name, &mut Keys::new(), &graph)
            .is_ok_and(|built| built.style().lanes <= lanes)
    };
    candidates.iter().copied().find(fits).unwrap_or(SAFE_ANYWHERE)
}

/// Compiles `algorithm` and returns the routes of each router.
pub(crate) fn compile(algorithm: &dyn Routing, graph: &Graph) -> Vec<Routes> {
    compile_for(algorithm, graph, algorithm.style().lanes)
}

/// Returns the routes of each router for a fabric with `lanes` routing lanes, which may be more than `algorithm` needs.
pub(crate) fn compile_for(algorithm: &dyn Routing, graph: &Graph, lanes: usize) -> Vec<Routes> {
    let delays = algorithm.style().is_adaptive.then(|| Delays::new(graph)).flatten();
    let of_router = |at| compile_router(algorithm, graph, delays.as_ref(), lanes, at);
    graph.topology.router_ids().map(of_router).collect()
}

fn compile_router(
    algorithm: &dyn Routing,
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
                let exists = |choice: &Choice| {
    let port = topology.routers[at.index()].get(choice.port.index());
    usize::from(choice.lane) < lanes && port.is_some_and(|port| port.peer.router().is_some())
};
assert!(choices.iter().all(exists), "the routing algorithm chose a lane beyond its style's, or a port of {at} that leads to no router");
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

/// Returns `choices` with the roles that the proof must see. A packet without an escape waits indefinitely, so its
/// tentative choices become committed. A style without escapes also loses its spare choices.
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
