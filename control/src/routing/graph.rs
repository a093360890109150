//! The graph of a topology without its failed links.

use std::cell::OnceCell;
use std::collections::VecDeque;

use xorfabric_proto::faults::Links;
use xorfabric_proto::{PortId, RouterId};

use super::compass::Compass;
use crate::topology::Topology;

/// The distance to a router that cannot be reached.
pub(crate) const UNREACHED: u16 = u16::MAX;

/// The routers of a topology and the links between them that work.
pub struct Graph<'a> {
    pub(crate) topology: &'a Topology,
    pub(crate) avoided: &'a Links,
    neighbors: Vec<Vec<(PortId, RouterId)>>,
    distances: OnceCell<Vec<Vec<u16>>>,
}

impl<'a> Graph<'a> {
    pub(crate) fn new(topology: &'a Topology, avoided: &'a Links) -> Self {
        let living = |router: RouterId| {
            let is_kept = |to: RouterId| !avoided.contains(&[router.into(), to.into()].into());
            topology.neighbors(router).filter(|&(_, next)| is_kept(next)).collect()
        };
        let neighbors = topology.router_ids().map(living).collect();
        Self { topology, avoided, neighbors, distances: OnceCell::new() }
    }

    /// Returns all routers, in the order of their numbers.
    pub fn routers(&self) -> impl Iterator<Item = RouterId> {
        self.topology.router_ids()
    }

    /// Returns the directions of a torus or mesh, or `None` for any other topology.
    pub fn compass(&self) -> Option<Compass<'a>> {
        Compass::new(self.topology)
    }

    /// Returns whether all links between routers work.
    pub fn is_whole(&self) -> bool {
        self.avoided.iter().all(|link| link.ends()[1].host().is_some())
    }

    /// Returns the routers next to `router`, each with the port that leads to it.
    pub fn neighbors(&self, router: RouterId) -> impl Iterator<Item = (PortId, RouterId)> {
        self.neighbors[router.index()].iter().copied()
    }

    /// Returns the number of hops from `router` to each router.
    pub fn distances(&self, router: RouterId) -> &[u16] {
        let all = || self.topology.router_ids().map(|from| self.search(from)).collect();
        &self.distances.get_or_init(all)[router.index()]
    }

    /// Returns the neighbours of `at` that are one hop closer to `to`.
    pub fn closer(&self, at: RouterId, to: RouterId) -> impl Iterator<Item = (PortId, RouterId)> {
        let here = self.distances(at)[to.index()];
        self.neighbors(at).filter(move |&(_, next)| self.distances(next)[to.index()] < here)
    }

    fn search(&self, from: RouterId) -> Vec<u16> {
        let mut distances = vec![UNREACHED; self.neighbors.len()];
        distances[from.index()] = 0;
        let mut frontier = VecDeque::from([from]);
        while let Some(router) = frontier.pop_front() {
            for (_, next) in self.neighbors(router) {
                if distances[next.index()] == UNREACHED {
                    distances[next.index()] = distances[router.index()] + 1;
                    frontier.push_back(next);
                }
            }
        }
        distances
    }
}
