//! Where the nodes of a topology are drawn: as a grid, in layers, or in groups on a circle.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::f64::consts::{PI, TAU};

use serde_json::Value;
use xorfabric_dataplane::LinkStats;
use xorfabric_proto::NodeId;

pub(super) type Point = [f64; 2];

/// The positions of a topology's nodes, scaled so that neighbouring routers are about 1 apart.
pub(super) struct Layout {
    pub(super) places: BTreeMap<NodeId, Point>,
    /// The centre and radius of each group.
    pub(super) groups: Vec<(Point, f64)>,
    shape: Shape,
}

enum Shape {
    Grid(Vec<usize>),
    Layers,
    Circle,
}

type Neighbors = BTreeMap<NodeId, Vec<NodeId>>;

fn toward([x, y]: Point, angle: f64, length: f64) -> Point {
    [x + libm::cos(angle) * length, y + libm::sin(angle) * length]
}

fn coordinates(dims: &[usize], mut router: usize) -> Vec<usize> {
    dims.iter()
        .map(|&size| {
            let at = router % size;
            router /= size;
            at
        })
        .collect()
}

impl Layout {
    /// Lays out a `topology`, given as its resolved settings, with these `links`.
    pub(super) fn new(topology: &Value, links: &[LinkStats]) -> Self {
        let mut neighbors = Neighbors::new();
        for link in links {
            neighbors.entry(link.from).or_default().push(link.to);
            neighbors.entry(link.to).or_default();
        }
        let routers: Vec<_> =
            neighbors.keys().copied().filter(|node| node.router().is_some()).collect();
        if routers.is_empty() {
            return Self::ring(neighbors.into_keys().collect());
        }
        let count = |value: &Value| {
            value
                .as_u64()
                .map(|count| count as usize)
                .filter(|count| (1..=routers.len()).contains(count))
        };
        let dims = topology["dims"]
            .as_array()
            .and_then(|dims| dims.iter().map(count).collect::<Option<Vec<_>>>());
        if let Some(dims) = dims.filter(|dims| !dims.is_empty()) {
            return Self::grid(dims, &routers, &neighbors);
        }
        let heights = heights(&neighbors);
        let inner =
            || links.iter().filter(|link| link.from.router().and(link.to.router()).is_some());
        let level = inner().filter(|link| heights.get(&link.from) == heights.get(&link.to)).count();
        match count(&topology["routers_per_group"]) {
            None if 2 * level <= inner().count() => {
                Self::layers(&heights, &neighbors, topology["kind"] == "custom")
            }
            group => Self::circle(group.unwrap_or(1), &routers, &neighbors),
        }
    }

    /// Lays out a torus or mesh. Planes of the first two dimensions lie side by side.
    fn grid(dims: Vec<usize>, routers: &[NodeId], neighbors: &Neighbors) -> Self {
        let [width, height] = [dims[0], *dims.get(1).unwrap_or(&1)];
        let planes = routers.len().div_ceil(width * height);
        let in_row = if dims.len() > 3 {
            dims[2]
        } else {
            (planes as f64 * height as f64 / width as f64).sqrt().ceil() as usize
        }
        .max(1);
        let mut layout =
            Self { places: BTreeMap::new(), groups: Vec::new(), shape: Shape::Grid(dims) };
        for &router in routers {
            let (at, plane) = (router.position(0), router.position(0) / (width * height));
            let place = [
                at % width + plane % in_row * (width + 1),
                at / width % height + plane / in_row * (height + 1),
            ];
            layout.place_with_hosts(
                router,
                place.map(|at| at as f64),
                neighbors,
                [PI / 4.0, PI / 4.0, 0.44],
            );
        }
        layout
    }

    /// Lays out routers on a large circle, on which each `group` of routers has a small circle.
    fn circle(group: usize, routers: &[NodeId], neighbors: &Neighbors) -> Self {
        let (groups, mut layout) = (
            routers.len().div_ceil(group) as f64,
            Self { places: BTreeMap::new(), groups: Vec::new(), shape: Shape::Circle },
        );
        let small = if group > 1 { (group as f64 / TAU).max(0.55) } else { 0.0 };
        let large = (small + 0.7) / libm::sin(PI / groups.max(2.0));
        for (at, &router) in routers.iter().enumerate() {
            let outward = TAU * (at / group) as f64 / groups - PI / 2.0;
            let centre = toward([0.0; 2], outward, large);
            layout.groups.extend((group > 1 && at % group == 0).then_some((centre, small + 0.3)));
            let angle = outward
                + if group > 1 { TAU * ((at % group) as f64 + 0.5) / group as f64 } else { 0.0 };
            layout.place_with_hosts(
                router,
                toward(centre, angle, small),
                neighbors,
                [angle, 1.3, 0.5],
            );
        }
        layout
    }

    /// Lays out `hosts` that are joined only to each other.
    fn ring(hosts: Vec<NodeId>) -> Self {
        let count = hosts.len() as f64;
        let radius = 0.7 / libm::sin(PI / count.max(2.0));
        let place = |at: u32| toward([0.0; 2], TAU * f64::from(at) / count - PI / 2.0, radius);
        let places = hosts.into_iter().zip((0..).map(place)).collect();
        Self { places, groups: Vec::new(), shape: Shape::Circle }
    }

    /// Places `router`, and fans its hosts out around `angle`, over `spread`, at `distance`.
    fn place_with_hosts(
        &mut self,
        router: NodeId,
        place: Point,
        neighbors: &Neighbors,
        [angle, spread, distance]: [f64; 3],
    ) {
        self.places.insert(router, place);
        let hosts: Vec<_> =
            neighbors[&router].iter().filter(|node| node.host().is_some()).collect();
        for (at, &&host) in hosts.iter().enumerate() {
            let turn = spread * 1.5 * ((at as f64 + 0.5) / hosts.len() as f64 - 0.5);
            self.places.entry(host).or_insert(toward(place, angle + turn, distance));
        }
    }

    /// Lays out nodes in layers. Hosts are at the bottom, each below its router. Routers are in the order of their
    /// numbers or, if `follow` is true, in the order of their neighbours in the layer above.
    fn layers(heights: &BTreeMap<NodeId, usize>, neighbors: &Neighbors, follow: bool) -> Self {
        let top = heights.values().copied().max().unwrap_or(0);
        let layer = |height| {
            neighbors
                .keys()
                .copied()
                .filter(move |node| *heights.get(node).unwrap_or(&top) == height)
        };
        let width = (1..=top)
            .map(|height| layer(height).count())
            .chain([layer(0).count().div_ceil(8).max(layer(0).count().min(16) * 2 / 3)])
            .max()
            .unwrap_or(1) as f64;
        let mut places = BTreeMap::<_, Point>::new();
        for height in (0..=top).rev() {
            let above = |node: &NodeId| {
                neighbors[node]
                    .iter()
                    .filter_map(|peer| Some(places.get(peer)?[0]))
                    .fold(f64::MAX, f64::min)
            };
            let mut nodes: Vec<_> = layer(height)
                .map(|node| (if follow || height == 0 { above(&node) } else { 0.0 }, node))
                .collect();
            nodes.sort_by(|a, b| a.0.total_cmp(&b.0));
            let (count, rise) = (nodes.len() as f64, (width / 2.0 / top.max(1) as f64).max(1.2));
            let y = if height == 0 { -0.4 } else { -(height as f64) } * rise;
            places.extend(
                nodes
                    .into_iter()
                    .zip(0..)
                    .map(|((_, node), at)| (node, [(f64::from(at) + 0.5) / count * width, y])),
            );
        }
        Self { places, groups: Vec::new(), shape: Shape::Layers }
    }

    /// Returns the point at which the half of a link that starts at `from` ends. Links of a grid that wrap around or
    /// join two planes are drawn only as their two halves.
    pub(super) fn middle(&self, from: NodeId, to: NodeId) -> Point {
        let [a, b] = [self.places[&from], self.places[&to]];
        let middle = [0, 1].map(|at| (a[at] + b[at]) / 2.0);
        match &self.shape {
            Shape::Grid(dims) if from.router().and(to.router()).is_some() => {
                let [here, there] = [from, to].map(|node| coordinates(dims, node.position(0)));
                let Some(dim) = (0..dims.len()).find(|&dim| here[dim] != there[dim]) else {
                    return middle;
                };
                let is_on = if dims[dim] == 2 {
                    there[dim] > here[dim]
                } else {
                    there[dim] == (here[dim] + 1) % dims[dim]
                };
                let angle = [0.0, PI / 2.0]
                    .get(dim)
                    .copied()
                    .unwrap_or(-PI / 4.0 + (dim as f64 - 2.0) * 0.35);
                toward(a, angle + if is_on { 0.0 } else { PI }, 0.5)
            }
            Shape::Layers if a[1] == b[1] => [middle[0], middle[1] - (a[0] - b[0]).abs() / 8.0],
            _ => middle,
        }
    }

    /// Returns a note for the legend, if the layout needs explaining.
    pub(super) fn remark(&self) -> Option<&'static str> {
        let Shape::Grid(dims) = &self.shape else { return None };
        (dims.len() > 2).then_some("slanted arrows lead to other planes")
    }
}

/// Returns the number of hops from each node to the nearest host.
fn heights(neighbors: &Neighbors) -> BTreeMap<NodeId, usize> {
    let hosts: BTreeSet<_> =
        neighbors.keys().copied().filter(|node| node.host().is_some()).collect();
    let (mut heights, mut next) =
        (BTreeMap::from_iter(hosts.iter().map(|&host| (host, 0))), VecDeque::from_iter(hosts));
    while let Some(node) = next.pop_front() {
        for &peer in &neighbors[&node] {
            if !heights.contains_key(&peer) {
                heights.insert(peer, heights[&node] + 1);
                next.push_back(peer);
            }
        }
    }
    heights
}
