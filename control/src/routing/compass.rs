//! Directions on a torus or mesh, as it is without faults.

use xorfabric_proto::{PortId, RouterId};

use crate::topology::{Grid, Topology};

/// The directions of a torus or mesh, as it is without faults.
pub struct Compass<'a> {
    grid: &'a Grid,
    /// For each router and dimension, the router's coordinate and ports.
    axes: Vec<Vec<Axis>>,
}

struct Axis {
    coordinate: usize,
    /// The ports that lead down and up.
    ports: [Option<PortId>; 2],
}

/// A shortest path along one dimension.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Leg {
    /// The dimension along which the leg runs.
    pub dimension: usize,
    /// The port by which the leg starts.
    pub port: PortId,
    /// The number of hops, negative if the leg leads toward lower coordinates.
    pub offset: isize,
    /// The number of hops before the leg takes the wrap-around link, or `None` if it crosses no dateline.
    pub dateline: Option<usize>,
}

impl<'a> Compass<'a> {
    pub(super) fn new(topology: &'a Topology) -> Option<Self> {
        let grid = topology.grid.as_ref()?;
        let axes = topology.router_ids().map(|router| {
            let port = |dimension, up| {
                let next = grid.step(router, dimension, up)?;
                topology.neighbors(router).find(|&(_, peer)| peer == next).map(|(port, _)| port)
            };
            let axis =
                |(d, coordinate)| Axis { coordinate, ports: [port(d, false), port(d, true)] };
            grid.coordinates(router).enumerate().map(axis).collect()
        });
        Some(Self { grid, axes: axes.collect() })
    }

    /// Returns whether the topology is a torus, and not a mesh.
    pub fn wraps(&self) -> bool {
        self.grid.wraps
    }

    /// Returns the number of dimensions.
    pub fn dimensions(&self) -> usize {
        self.grid.dims.len()
    }

    /// Returns the position of `router` along `dimension`.
    pub fn coordinate(&self, router: RouterId, dimension: usize) -> usize {
        self.axes[router.index()][dimension].coordinate
    }

    /// Returns whether `dimension` needs a dateline. A ring of three does not: every route is a single hop, so no
    /// packet waits within the ring.
    fn has_dateline(&self, dimension: usize) -> bool {
        self.grid.wraps && self.grid.dims[dimension] > 3
    }

    /// Returns the number of lanes (virtual channels) that dimension-order routing needs.
    pub fn lanes(&self) -> usize {
        1 + usize::from((0..self.dimensions()).any(|dimension| self.has_dateline(dimension)))
    }

    /// Returns the dimension along which a packet came in by `port`, and whether it was going up.
    pub fn heading(&self, at: RouterId, port: PortId) -> Option<(usize, bool)> {
        self.axes[at.index()].iter().enumerate().find_map(|(dimension, axis)| {
            Some((dimension, axis.ports.iter().position(|&own| own == Some(port))? == 0))
        })
    }

    /// Returns the shortest paths from `at` to `to` along one dimension: none, one, or both directions round a ring.
    pub fn legs(
        &self,
        at: RouterId,
        to: RouterId,
        dimension: usize,
    ) -> impl Iterator<Item = Leg> + Clone {
        let (here, size) = (&self.axes[at.index()][dimension], self.grid.dims[dimension]);
        let direct = self.coordinate(to, dimension) as isize - here.coordinate as isize;
        let round = direct - direct.signum() * size as isize;
        let is_ring = self.grid.is_ring(dimension);
        let leg = |offset: isize, other: isize, wraps: bool| {
            let before_edge = if offset > 0 { size - 1 - here.coordinate } else { here.coordinate };
            let dateline = (wraps && self.has_dateline(dimension)).then_some(before_edge);
            let is_shortest = if is_ring { offset.abs() <= other.abs() } else { !wraps };
            let port =
                here.ports[usize::from(offset > 0)].filter(|_| is_shortest && direct != 0)?;
            Some(Leg { dimension, port, offset, dateline })
        };
        let mut both = [leg(direct, round, false), leg(round, direct, true)];
        if direct < 0 {
            both.reverse();
        }
        both.into_iter().flatten()
    }

    /// Returns the legs of the first dimension in which two routers differ.
    pub fn first_legs(&self, at: RouterId, to: RouterId) -> impl Iterator<Item = Leg> {
        let differs =
            |&dimension: &usize| self.coordinate(at, dimension) != self.coordinate(to, dimension);
        self.legs(at, to, (0..self.dimensions()).find(differs).unwrap_or(0))
    }
}
