//! The proof that tables cannot deadlock.
//!
//! A packet that came by one channel holds room there while it waits in an egress queue. From a
//! tentative choice it moves on if the lane stays blocked, wherever in the queue it is. So it waits
//! for good only for a committed one, and then for that alone. If the graph of "a packet on this
//! channel may be committed to that one" has no cycle, no set of packets can wait for each other
//! (Dally and Seitz, 1987; Duato, 1995). Only states that some packet can reach are counted.
//!
//! Spare choices are followed as if any link might have failed. A packet that has lost all its
//! committed choices gives up its room instead of waiting. So the proof also holds from a fault
//! until the next tables.

use petgraph::algo::{astar, kosaraju_scc};
use petgraph::graph::{DiGraph, NodeIndex};
use xorfabric_proto::routes::{Choice, Role, Routes};
use xorfabric_proto::{NodeId, PortId, RouterId};

use super::{Channel, Marks};
use crate::topology::Topology;

/// A cycle of waiting, if there can be one while each router may use any of these `tables`.
pub(crate) fn cycle(
    topology: &Topology,
    lanes: usize,
    tables: &[&[Routes]],
) -> Option<Vec<Channel>> {
    let mut walk = Walk::new(topology, lanes, tables);
    for to in topology.router_ids().filter(|&to| topology.hosts_on(to).count() > 0) {
        for at in topology.router_ids() {
            // What a router has set aside during a swap starts afresh, as if it came by port 0.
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
    /// Each table, and which of its sets have been followed.
    tables: Vec<(&'a [Routes], Marks<()>)>,
    /// In the order of router, port and lane.
    channels: Vec<Ingress>,
    /// For each router, the number of its first channel.
    first: Vec<usize>,
    /// For each channel, the other direction of its link on its lane, if that ends at a router.
    reverse: Vec<Option<u32>>,
    /// For each channel, the last destination for which a packet was on it.
    reached_for: Vec<Option<RouterId>>,
    pending: Vec<usize>,
    /// For each channel, `words` with a bit for each port and lane that its packets may wait for.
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
            tables: tables.iter().map(|&routes| (routes, Marks::new(routes))).collect(),
            reverse: reverse.collect(),
            reached_for: vec![None; channels.len()],
            pending: Vec::new(),
            needs: vec![0; channels.len() * words],
            words,
            channels,
            first,
        }
    }

    /// Routes a packet for `to`, which holds room on a channel unless it has just entered.
    fn arrive(&mut self, (at, port, lane): Ingress, to: RouterId, holds: Option<usize>) {
        let way_out = |choice: &Choice| choice.port.index() * self.lanes + usize::from(choice.lane);
        for (routes, followed) in &mut self.tables {
            let routes = &routes[at.index()];
            let Some(set) = routes.set_number(to.into(), port, lane) else { continue };
            let choices = &routes.sets()[set];
            if let Some(channel) = holds {
                for way in choices.iter().filter(|c| c.role == Role::Committed).map(way_out) {
                    self.needs[channel * self.words + way / 64] |= 1 << (way % 64);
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

    /// A shortest cycle through one channel that is on any.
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
