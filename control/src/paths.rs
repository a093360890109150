//! The paths between two nodes, as the tables have them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;
use xorfabric_proto::faults::Links;
use xorfabric_proto::routes::Role;
use xorfabric_proto::spans::{RouterPort, Span};
use xorfabric_proto::table::Tables;
use xorfabric_proto::{NodeId, PortId, RouterId};

use crate::decoding;

/// The paths from one node to another.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Paths {
    /// The number of paths, counted as sequences of nodes. The count saturates at `u64::MAX`.
    pub path_count: u64,
    /// The first paths, up to the number that was asked for. Paths that need no escape lane come first.
    pub paths: Vec<Path>,
    /// The spans of the listed paths that coding can drain, each with its decoding paths.
    pub decoding_paths: Vec<Detours>,
}

/// The decoding paths around one span.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Detours {
    /// The routers that a coded frame passes, from its encoder to its decoder.
    pub span: Vec<NodeId>,
    /// For each decoding path, the routers that it passes from the encoder to the decoder.
    pub paths: Vec<Vec<NodeId>>,
}

/// One path from a node to another.
#[derive(Clone, Debug, Serialize)]
pub struct Path {
    /// The nodes of the path, including both ends.
    pub nodes: Vec<NodeId>,
    /// One step for each link of the path.
    pub steps: Vec<Step>,
}

/// The routing lanes (virtual channels) on which a packet can take one link of a path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Step {
    /// The lanes that a packet may choose freely.
    pub lanes: BTreeSet<u8>,
    /// The lanes that a packet takes only if the others are blocked.
    pub escape_lanes: BTreeSet<u8>,
}

/// A router, the port by which a packet arrived there, and the lanes on which it can have arrived.
type Place = (RouterId, PortId, BTreeSet<u8>);

pub(crate) fn between(
    tables: &Tables,
    failed: &Links,
    [from, to]: [NodeId; 2],
    most: usize,
) -> Paths {
    let mut search = Search { tables, failed, to, counts: HashMap::new() };
    let (mut found, mut path) = (Paths::default(), Path { nodes: vec![from], steps: Vec::new() });
    let (first, port) = match from.host().map(|host| &tables.adapters[host.index()]) {
        Some(link) if failed.contains(&[from, link.peer].into()) => return found,
        Some(link) => {
            path.nodes.push(link.peer);
            path.steps.push(Step { lanes: [0].into(), ..Step::default() });
            (link.peer, link.peer_port)
        }
        None => (from, PortId::new(0)),
    };
    let start = (RouterId::new(first.position(0)), port, [0].into());
    found.path_count = search.count(&start);
    search.list(&start, &mut path, &mut found.paths, most);

    for path in &found.paths {
        for detours in (0..path.steps.len()).flat_map(|step| detours(tables, path, step)) {
            if !found.decoding_paths.contains(&detours) {
                found.decoding_paths.push(detours);
            }
        }
    }
    found
}

/// Returns the decoding paths of each span that starts at one `step` of `path` and that the path's packets can follow.
fn detours(tables: &Tables, path: &Path, step: usize) -> Vec<Detours> {
    let Some(router) = path.nodes[step].router() else { return Vec::new() };
    let nodes = |links: &[RouterPort]| {
        let peer =
            |(router, port): &RouterPort| tables.routers[router.index()].ports[port.index()].peer;
        [router.into()].into_iter().chain(links.iter().map(peer)).collect::<Vec<_>>()
    };
    let (Step { lanes, escape_lanes }, host) =
        (&path.steps[step], path.nodes.last().and_then(|to| to.host()));
    let can_ride = |span: &Span| {
        let is_far = host.is_some_and(|host| span.hosts.contains(host))
            && (lanes | escape_lanes).contains(&span.lane);
        !span.paths.is_empty() && (span.onward.is_empty() || is_far)
    };
    let ports = tables.routers[router.index()].ports.iter().enumerate();
    let ports = ports.filter(|(_, port)| port.peer == path.nodes[step + 1]);
    let spans =
        ports.flat_map(|(index, port)| port.coding.spans.iter().map(move |span| (index, span)));
    let of_span = |(index, span): (usize, &Span)| Detours {
        span: nodes(&decoding::links((router, PortId::new(index)), span)),
        paths: span.paths.iter().map(|path| nodes(&path.exits)).collect(),
    };
    spans.filter(|(_, span)| can_ride(span)).map(of_span).collect()
}

struct Search<'a> {
    tables: &'a Tables,
    failed: &'a Links,
    to: NodeId,
    counts: HashMap<Place, u64>,
}

impl Search<'_> {
    /// Returns each next node, the step to it, and the packet's place there, which is `None` at a host.
    fn onward(&self, (at, port, lanes): &Place) -> Vec<(NodeId, Step, Option<Place>)> {
        let (router, mut steps) = (&self.tables.routers[at.index()], BTreeMap::<_, Step>::new());
        for &lane in lanes {
            let choices = router.routes.choices(self.to, *port, lane.into());
            for choice in choices.iter().filter(|choice| choice.role != Role::Spare) {
                let step = steps.entry(choice.port).or_default();
                let is_escape = choice.role != choices[0].role;
                if is_escape { &mut step.escape_lanes } else { &mut step.lanes }
                    .insert(choice.lane);
            }
        }
        let over = |(port, step): (PortId, Step)| {
            let link = &router.ports[port.index()];
            let place = (link.peer.router())
                .map(|next| (next, link.peer_port, &step.lanes | &step.escape_lanes));
            (!self.failed.contains(&[(*at).into(), link.peer].into()))
                .then_some((link.peer, step, place))
        };
        let mut onward: Vec<_> = steps.into_iter().filter_map(over).collect();
        onward.sort_by_key(|(_, step, _)| step.lanes.is_empty());
        onward
    }

    fn count(&mut self, place: &Place) -> u64 {
        if NodeId::from(place.0) == self.to {
            return 1;
        } else if let Some(&count) = self.counts.get(place) {
            return count;
        }
        // A routing loop that comes back to this place counts as no path.
        self.counts.insert(place.clone(), 0);
        let counts = self
            .onward(place)
            .into_iter()
            .map(|(.., next)| next.map_or(1, |next| self.count(&next)));
        let count = counts.fold(0, u64::saturating_add);
        self.counts.insert(place.clone(), count);
        count
    }

    /// Adds the paths that start as `path` does, up to `most` in all.
    fn list(&mut self, place: &Place, path: &mut Path, all: &mut Vec<Path>, most: usize) {
        if NodeId::from(place.0) == self.to {
            return all.push(path.clone());
        }
        for (node, step, next) in self.onward(place) {
            // No TTL is enough for a longer path.
            if all.len() >= most || path.steps.len() > u8::MAX.into() {
                return;
            }
            path.nodes.push(node);
            path.steps.push(step);
            match next {
                Some(next) if self.count(&next) > 0 => self.list(&next, path, all, most),
                Some(_) => {}
                None => all.push(path.clone()),
            }
            path.nodes.pop();
            path.steps.pop();
        }
    }
}
