//! Keeps adaptive routers off the slower of two shortest paths, until the quicker one's queue outweighs
//! the difference in delay.
//!
//! A router's queues say nothing of a long link. Without this, some packets of every flow would take it, and restoring
//! the order would give its delay to all of them.

use xorfabric_proto::routes::Choices;
use xorfabric_proto::table::Link;
use xorfabric_proto::{PortId, RouterId, Time};

use super::Graph;

pub(super) struct Delays<'a> {
    graph: &'a Graph<'a>,
    /// For each destination and each router, the idle delay of the quickest path with the fewest hops.
    quickest: Vec<Vec<Time>>,
}

fn crossing(link: &Link) -> Time {
    link.paced().longest_crossing(link.mtu)
}

impl<'a> Delays<'a> {
    /// Returns `None` if all links between routers take equally long.
    pub(super) fn new(graph: &'a Graph) -> Option<Self> {
        let topology = graph.topology;
        let between_routers =
            topology.routers.iter().flatten().filter(|port| port.peer.router().is_some());
        let mut crossings = between_routers.map(|port| crossing(&port.link));
        let first = crossings.next()?;
        if crossings.all(|other| other == first) {
            return None;
        }
        let mut delays = Self { graph, quickest: Vec::new() };
        for to in topology.router_ids() {
            let mut nearest_first: Vec<_> = topology.router_ids().collect();
            nearest_first.sort_by_key(|at| graph.distances(to)[at.index()]);
            delays.quickest.push(vec![Time::ZERO; nearest_first.len()]);
            for at in nearest_first {
                let least = delays.onward(at, to).map(|(_, delay)| delay).min();
                delays.quickest[to.index()][at.index()] = least.unwrap_or_default();
            }
        }
        Some(delays)
    }

    fn link(&self, at: RouterId, port: PortId) -> &Link {
        &self.graph.topology.routers[at.index()][port.index()].link
    }

    /// Returns each port that leads closer to `to`, with the least delay through that port.
    fn onward(&self, at: RouterId, to: RouterId) -> impl Iterator<Item = (PortId, Time)> {
        self.graph.closer(at, to).map(move |(port, next)| {
            (port, crossing(self.link(at, port)) + self.quickest[to.index()][next.index()])
        })
    }

    /// Adds each choice's extra delay to its bias, counted in frames that the quickest choice would send in that time.
    pub(super) fn add_biases(&self, at: RouterId, to: RouterId, choices: &mut Choices) {
        let Some((best, least)) = self.onward(at, to).min_by_key(|&(_, delay)| delay) else {
            return;
        };
        let link = self.link(at, best).paced();
        let frame_time = link.frame_time(link.mtu).as_nanos().max(1);
        for (port, delay) in self.onward(at, to) {
            let frames = u16::try_from((delay - least).as_nanos() / frame_time).unwrap_or(u16::MAX);
            for choice in choices.iter_mut().filter(|choice| choice.port == port) {
                choice.bias = choice.bias.saturating_add(frames);
            }
        }
    }
}
