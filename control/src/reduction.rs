//! The trees on which routers combine the packets of in-network collectives.
//!
//! A router takes in each packet of a tree at once, and what it sends is charged to no link. So no pause waits for a
//! tree, and any tree is free of deadlock.

use std::collections::BTreeMap;

use petgraph::algo::dijkstra;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;
use xorfabric_proto::faults::Links;
use xorfabric_proto::overlay::{Branch, Group, MAX_SLOTS, Membership};
use xorfabric_proto::random::mix;
use xorfabric_proto::table::{Link, Tables};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::{HostId, PortId, Rate, RouterId, Time};

/// By default a rank may have this many BDPs of its tree outstanding. The margin is for queues and for longer trees.
const WINDOW_BDPS: u64 = 2;
const FEWEST_USUAL_SLOTS: usize = 16;

/// A collective whose packets routers are to combine.
#[derive(Clone, Debug)]
pub struct Reduction {
    /// The number of the collective's traffic.
    pub label: u16,
    /// The adapter of each rank.
    pub ranks: Vec<HostId>,
    /// Whether only rank 0 has data.
    pub is_broadcast: bool,
    /// The IP bytes of a full packet.
    pub packet_len: usize,
    /// The chunks that a router can hold at once, if that is not to follow from the tree.
    pub slots: Option<usize>,
}

/// The routers of a tree, each with its port to its parent and its ports to its children.
struct Tree {
    routers: BTreeMap<usize, (Option<PortId>, Vec<PortId>)>,
    rtt: Time,
}

impl Reduction {
    /// Returns the group for the tree of the whole fabric, or `None` if no tree joins the ranks.
    pub(crate) fn group(&self, tables: &Tables) -> Option<Group> {
        if self.ranks.iter().any(|rank| rank.index() >= tables.adapters.len()) {
            return None;
        }
        let rtt = self.tree(tables, &Links::new(), &[])?.rtt;
        let slowest = self
            .ranks
            .iter()
            .map(|rank| tables.adapters[rank.index()].link.nominal_rate())
            .min()?;
        let bdp = slowest.bytes_in(rtt).get().div_ceil(self.packet_len as u64);
        let usual = ((2 * WINDOW_BDPS * bdp) as usize).clamp(FEWEST_USUAL_SLOTS, MAX_SLOTS);
        Some(Group {
            label: self.label,
            ranks: self.ranks.len() as u16,
            is_broadcast: self.is_broadcast,
            slots: self.slots.unwrap_or(usual),
            rtt,
        })
    }

    pub(crate) fn enrol(&self, group: Group, tables: &mut Tables) {
        for (rank, adapter) in (0..).zip(&self.ranks) {
            tables.adapters[adapter.index()].groups.push(Membership { group, rank });
        }
    }

    /// Returns the quickest tree among those whose slowest link is fastest. `earlier` has the branches of other trees.
    fn tree(&self, tables: &Tables, failed: &Links, earlier: &[Vec<Branch>]) -> Option<Tree> {
        // A tree carries the buffer both ways, so a link is as fast as its slower direction.
        let of_ranks = self.ranks.iter().map(|rank| &tables.adapters[rank.index()]);
        let enough = of_ranks.map(|port| port.link.slower().rate).min()?;
        let mut rates: Vec<_> =
            tables.ports().map(|port| port.link.slower().rate.min(enough)).collect();
        rates.sort_unstable();
        rates.dedup();
        rates.into_iter().rev().find_map(|least| self.tree_from(least, tables, failed, earlier))
    }

    /// Returns a tree of shortest paths over links of at `least` this rate. Its root is as near to the furthest rank as
    /// any router. In a tie, that in the fewest `earlier` trees wins.
    fn tree_from(
        &self,
        least: Rate,
        tables: &Tables,
        failed: &Links,
        earlier: &[Vec<Branch>],
    ) -> Option<Tree> {
        let there_and_back =
            |link: &Link| link.paced().base_rtt(TAGGED_LEN + self.packet_len).as_nanos().max(1);
        let mut graph = DiGraph::new();
        tables.routers.iter().for_each(|_| _ = graph.add_node(()));
        for (router, table) in tables.routers.iter().enumerate() {
            for (at, port) in table.ports.iter().enumerate() {
                if let Some(peer) = port.peer.router()
                    && port.link.slower().rate >= least
                    && port.link.mtu >= self.packet_len
                    && !failed.contains(&[RouterId::new(router).into(), port.peer].into())
                {
                    let weight = (there_and_back(&port.link), PortId::new(at), port.peer_port);
                    graph.add_edge(NodeIndex::new(router), NodeIndex::new(peer.index()), weight);
                }
            }
        }
        let distances =
            |from: usize| dijkstra(&graph, NodeIndex::new(from), None, |edge| edge.weight().0);
        let mut leaves = BTreeMap::<_, u64>::new();
        for port in self.ranks.iter().map(|rank| &tables.adapters[rank.index()]) {
            let last_hop = leaves.entry(port.peer.position(0)).or_default();
            *last_hop = there_and_back(&port.link).max(*last_hop);
        }
        let mut rtts = vec![Some(0); tables.routers.len()];
        for (&leaf, last_hop) in &leaves {
            let distances = distances(leaf);
            for (router, rtt) in rtts.iter_mut().enumerate() {
                *rtt = rtt
                    .zip(distances.get(&NodeIndex::new(router)))
                    .map(|(rtt, own)| rtt.max(own + last_hop));
            }
        }
        let salt = mix(mix(0, tables.common.seed), self.label.into());
        let tie =
            |router: usize| (earlier.get(router).map_or(0, Vec::len), mix(salt, router as u64));
        let candidates = rtts
            .iter()
            .enumerate()
            .filter_map(|(router, rtt)| Some(((*rtt)?, tie(router), router)));
        let (rtt, _, root) = candidates.min()?;

        let (distances, mut routers) =
            (distances(root), BTreeMap::from([(root, (None, Vec::new()))]));
        for port in self.ranks.iter().map(|rank| &tables.adapters[rank.index()]) {
            let (mut router, mut child) = (port.peer.position(0), port.peer_port);
            while !routers.contains_key(&router) {
                let here = NodeIndex::new(router);
                let nearer = graph
                    .edges(here)
                    .filter(|edge| distances[&edge.target()] + edge.weight().0 == distances[&here]);
                // A parent that is in the tree already saves a link.
                let up = nearer.min_by_key(|edge| {
                    (!routers.contains_key(&edge.target().index()), tie(edge.target().index()))
                })?;
                routers.insert(router, (Some(up.weight().1), vec![child]));
                (router, child) = (up.target().index(), up.weight().2);
            }
            routers.get_mut(&router)?.1.push(child);
        }
        Some(Tree { routers, rtt: Time::nanos(rtt) })
    }
}

/// Returns each router's branches while the `failed` links are down. A group whose ranks no tree joins has none, and waits.
pub(crate) fn branches(
    reductions: &[(Reduction, Group)],
    tables: &Tables,
    failed: &Links,
) -> Vec<Vec<Branch>> {
    let mut all = vec![Vec::new(); tables.routers.len()];
    for (reduction, group) in reductions {
        reduction.add_branches(*group, tables, failed, &mut all);
    }
    all
}

impl Reduction {
    /// Adds the collective's tree to `all` routers' branches, unless the `failed` links leave it none.
    pub(crate) fn add_branches(
        &self,
        group: Group,
        tables: &Tables,
        failed: &Links,
        all: &mut [Vec<Branch>],
    ) {
        let Some(Tree { routers, .. }) = self.tree(tables, failed, all) else { return };
        let words = routers
            .iter()
            .flat_map(|(&router, (parent, _))| [router, parent.map_or(usize::MAX, PortId::index)]);
        let tree = words.fold(0, |hash, word| mix(mix(hash, 0), word as u64)) as u32;
        for (router, (parent, children)) in routers {
            all[router].push(Branch { group, tree, parent, children });
        }
    }
}
