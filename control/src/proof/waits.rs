//! The proof that tables cannot deadlock.
//!
//! A packet that came by one channel holds room there while it waits in an egress queue. From a tentative choice it
//! moves on if the lane stays blocked, wherever in the queue it is. So it waits indefinitely only for a committed
//! choice, and then for that choice alone. The channel dependency graph has an edge wherever a packet on one channel
//! may be committed to another. If that graph has no cycle, no set of packets can wait for each other (Dally and Seitz,
//! 1987; Duato, 1995). Only states that some packet can reach are counted.
//!
//! Spare choices are followed as if any link might have failed. A packet that has lost all its committed choices gives
//! up its room instead of waiting. So the proof also holds from a fault until the next tables.

use petgraph::algo::{astar, kosaraju_scc};
use petgraph::graph::{DiGraph, NodeIndex};
use xorfabric_proto::routes::{Choice, Role, Routes};
use xorfabric_proto::{NodeId, PortId, RouterId};

use super::{Channel, Marks};
use crate::topology::Topology;

/// Returns a cycle of the channel dependency graph, if there is one while each router may use any of these `tables`.
pub(crate) fn cycle(
    topology: &Topology,
    lanes: usize,
    tables: &[&[Routes]],
) -> Option<Vec<Channel>> {
    let mut walk = Walk::new(topology, lanes, tables);
    for to in topology.router_ids().filter(|&to| topology.hosts_on(to).count() > 0) {
        for at in topology.router_ids() {
            // A packet that a router has set aside during a swap is routed afresh, as if it came by port 0.
            for port in topology.hosts_on(at).chain([PortId::new(0)]) {
                walk.arrive((at, port, 0), to, None);
            }
        }
        while let Some(channel) = walk.pending.pop() {
            walk.arrive(walk.channels[channel], to, Some(channel));
        }
    }
    walk.cycle()
}

/// A channel, by the router at which it ends and the port and lane there.
type Ingress = (RouterId, PortId, usize);

struct Walk<'a> {
    topology: &'a Topology,
    lanes: usize,
    /// Each table, which of its sets have been followed, and the set that each channel has met last.
    tables: Vec<(&'a [Routes], Marks<()>, Vec<usize>)>,
    /// All channels, ordered by router, port and lane.
    channels: Vec<Ingress>,
    /// For each router, the number of its first channel.
    first: Vec<usize>,
    /// For each channel, the other direction of its link on its lane, if that ends at a router.
    reverse: Vec<Option<u32>>,
    /// For each channel, the last destination for which a packet was on it.
    reached_for: Vec<Option<RouterId>>,
    pending: Vec<usize>,
    /// For each channel, a bitmap of `words` words with a bit for each port and lane that its packets may wait for.
    needs: Vec<u64>,
    words: usize,
}

impl<'a> Walk<'a> {
    fn new(topology: &'a Topology, lanes: usize, tables: &[&'a [Routes]]) -> Self {
        let (mut channels, mut first) = (Vec::new(), Vec::new());
        for (at, ports) in topology.router_ids().zip(&topology.routers) {
            first.push(channels.len());
            channels
                .extend((0..ports.len() * lanes).map(|i| (at, PortId::new(i / lanes), i % lanes)));
        }
        let reverse = channels.iter().map(|&(at, port, lane): &Ingress| {
            let link = &topology.routers[at.index()][port.index()];
            Some(
                (first[link.peer.router()?.index()] + link.peer_port.index() * lanes + lane) as u32,
            )
        });
        let words = (topology.routers.iter().map(Vec::len).max().unwrap_or(0) * lanes).div_ceil(64);
        Self {
            topology,
            lanes,
            tables: tables
                .iter()
                .map(|&routes| (routes, Marks::new(routes), vec![usize::MAX; channels.len()]))
                .collect(),
            reverse: reverse.collect(),
            reached_for: vec![None; channels.len()],
            pending: Vec::new(),
            needs: vec![0; channels.len() * words],
            words,
            channels,
            first,
        }
    }

    /// Routes a packet for `to`. `holds` is the channel whose buffer the packet occupies, or `None` if
    /// it has just entered.
    fn arrive(&mut self, (at, port, lane): Ingress, to: RouterId, holds: Option<usize>) {
        let way_out = |choice: &Choice| choice.port.index() * self.lanes + usize::from(choice.lane);
        for (routes, followed, latest) in &mut self.tables {
            let routes = &routes[at.index()];
            let Some(set) = routes.set_number(to.into(), port, lane) else { continue };
            let choices = &routes.sets()[set];
            if let Some(channel) = holds {
                // A channel mostly meets the same choices for one destination after another.
                if std::mem::replace(&mut latest[channel], set) != set {
                    for way in choices.iter().filter(|c| c.role == Role::Committed).map(way_out) {
                        self.needs[channel * self.words + way / 64] |= 1 << (way % 64);
                    }
                }
            }
            if followed.get((at.index(), set), to.into()).is_none() {
                followed.set((at.index(), set), to.into(), ());
                let onward = choices.iter().map(|choice| self.first[at.index()] + way_out(choice));
                for next in onward.filter_map(|way| self.reverse[way]).map(|next| next as usize) {
                    if self.reached_for[next].replace(to) != Some(to) {
                        self.pending.push(next);
                    }
                }
            }
        }
    }

    /// Returns a shortest cycle through the first channel that is on any cycle.
    fn cycle(&self) -> Option<Vec<Channel>> {
        let edges = self.needs.iter().enumerate().filter(|(_, bits)| **bits != 0).flat_map(
            |(index, bits)| {
                let channel = index / self.words;
                let first = self.first[self.channels[channel].0.index()] + index % self.words * 64;
                let needed = (0..64).filter(move |bit| bits >> bit & 1 == 1);
                needed.filter_map(move |bit| Some((channel as u32, self.reverse[first + bit]?)))
            },
        );
        let graph = DiGraph::<(), ()>::from_edges(edges);
        let knots = kosaraju_scc(&graph).into_iter().filter(|component| component.len() > 1);
        let start: NodeIndex = knots.flatten().min()?;
        let (_, path) = astar(&graph, start, |end| graph.contains_edge(end, start), |_| 1, |_| 0)?;
        let named = |node: NodeIndex| {
            let (at, port, lane) = self.channels[node.index()];
            let from: NodeId = self.topology.routers[at.index()][port.index()].peer;
            Channel { from, to: at.into(), lane }
        };
        Some(path.into_iter().map(named).collect())
    }
}
