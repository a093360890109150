//! The one format that every routing algorithm compiles to.
//!
//! A table maps (destination, arrival port, routing lane) to a set of (port, routing lane) choices.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{NodeId, PortId, RouterId};

/// The number of destinations whose row numbers fill a cache line.
const BLOCK: usize = 32;
/// The row number of a destination that does not exist.
const NO_ROW: u16 = u16::MAX;

/// What taking a choice means for a packet. The deadlock proof relies on routers keeping to this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The choice is preferred, but a packet abandons it if the lane stays blocked.
    Tentative,
    /// A packet may wait for this choice indefinitely. Beside tentative choices, it is their escape route.
    Committed,
    /// A tentative way around a fault, for when the links of all other choices have failed.
    Spare,
}

/// One way out of a router: an egress port and a routing lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Choice {
    /// The egress port.
    pub port: PortId,
    /// The routing lane, counted within the packet's class.
    pub lane: u8,
    /// The role, which says when the choice is taken and for how long a packet waits for it.
    pub role: Role,
    /// The factor by which an adaptive router multiplies this choice's load, such as the hops that are left.
    pub weight: u8,
    /// The number of full frames that an adaptive router adds to this choice's load. The router then prefers another
    /// choice unless that one has this much more waiting.
    pub bias: u16,
}

impl Choice {
    /// Returns the committed choice to leave by `port` on routing lane `lane`, however long that takes.
    pub fn new(port: PortId, lane: usize) -> Self {
        Self { port, lane: lane as u8, role: Role::Committed, weight: 1, bias: 0 }
    }

    /// Returns this choice with another `role`.
    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// Returns this choice with another `weight`.
    pub fn with_weight(self, weight: u8) -> Self {
        Self { weight, ..self }
    }
}

/// The choices for one packet.
pub type Choices = SmallVec<[Choice; 8]>;

/// One destination's index into the sets for each kind of arrival, or a single index if the arrival makes no
/// difference.
type Row = SmallVec<[u32; 4]>;

/// The routes of one router. Equal blocks of destinations, equal rows and equal sets are stored once, so a table is
/// small enough to stay in the cache.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routes {
    lanes: usize,
    router_count: usize,
    /// The position in a row for each arrival port and, within the port, each lane.
    kind_of_arrival: Vec<u16>,
    /// For each [`BLOCK`] of destinations, first routers and then hosts, the index of its row numbers in `blocks`.
    block_of_nodes: Vec<u16>,
    blocks: Vec<[u16; BLOCK]>,
    rows: Vec<Row>,
    sets: Vec<Box<[Choice]>>,
}

impl Routes {
    /// Returns the choices for a packet to `destination` that came in by `port` on routing lane `lane`, in the order of
    /// their roles.
    #[inline]
    pub fn choices(&self, destination: NodeId, port: PortId, lane: usize) -> &[Choice] {
        let set = self.set_number(destination, port, lane).and_then(|set| self.sets.get(set));
        set.map_or(&[], |set| set)
    }

    /// Returns a number that two destinations share only if they have the same choices for every arrival.
    #[inline(always)]
    pub fn row_number(&self, destination: NodeId) -> Option<u16> {
        if destination.router().is_some_and(|router| router.index() >= self.router_count) {
            return None;
        }
        let position = destination.position(self.router_count);
        let block = *self.block_of_nodes.get(position / BLOCK)?;
        Some(self.blocks.get(usize::from(block))?[position % BLOCK])
    }

    /// Returns the index in [`Self::sets`] of the set that [`Self::choices`] returns for the same arguments.
    #[inline]
    pub fn set_number(&self, destination: NodeId, port: PortId, lane: usize) -> Option<usize> {
        let set = match &self.rows.get(usize::from(self.row_number(destination)?))?[..] {
            [set] => set,
            row => {
                row.get(usize::from(*self.kind_of_arrival.get(port.index() * self.lanes + lane)?))?
            }
        };
        Some(*set as usize)
    }

    /// Returns whether the routes are for a fabric of `router_count` routers, and use at most `lanes` routing lanes.
    pub(crate) fn is_for(&self, router_count: usize, lanes: usize) -> bool {
        self.router_count == router_count && self.lanes <= lanes
    }

    /// Returns every distinct set of choices in the table.
    pub fn sets(&self) -> &[Box<[Choice]>] {
        &self.sets
    }
}

/// Builds [`Routes`], one destination after another.
#[derive(Debug, Default)]
pub struct RoutesBuilder {
    routes: Routes,
    row_of_node: Vec<u16>,
    row_ids: FxHashMap<Row, u16>,
    set_ids: FxHashMap<Choices, u32>,
}

impl RoutesBuilder {
    /// Returns a builder for an algorithm with `lanes` routing lanes, in a fabric of `router_count` routers.
    /// `kind_of_arrival` has a number for each port and, within the port, each lane.
    pub fn new(lanes: usize, router_count: usize, kind_of_arrival: Vec<u16>) -> Self {
        let routes = Routes { lanes, router_count, kind_of_arrival, ..Routes::default() };
        Self { routes, ..Self::default() }
    }

    /// Adds the next destination node, routers first. `kinds` has its choices for each kind of arrival, or a single set
    /// if the choices are the same for all.
    pub fn push(&mut self, kinds: impl IntoIterator<Item = Choices>) {
        let Routes { rows, sets, .. } = &mut self.routes;
        let intern = |mut choices: Choices| {
            choices.sort_by_key(|choice| choice.role);
            *self.set_ids.entry(choices).or_insert_with_key(|choices| {
                sets.push(choices[..].into());
                sets.len() as u32 - 1
            })
        };
        let mut row: Row = kinds.into_iter().map(intern).collect();
        if row.iter().all(|&set| set == row[0]) {
            row.truncate(1);
        }
        self.row_of_node.push(*self.row_ids.entry(row).or_insert_with_key(|row| {
            rows.push(row.clone());
            rows.len() as u16 - 1
        }));
    }

    /// Adds the next node, with the same choices as `router`, which has been added.
    pub fn push_like(&mut self, router: RouterId) {
        self.row_of_node.push(self.row_of_node[router.index()]);
    }

    /// Returns the finished table.
    pub fn finish(mut self) -> Routes {
        let Routes { block_of_nodes, blocks, .. } = &mut self.routes;
        self.row_of_node.resize(self.row_of_node.len().next_multiple_of(BLOCK), NO_ROW);
        let mut block_ids = FxHashMap::default();
        for block in self.row_of_node.as_chunks().0 {
            block_of_nodes.push(*block_ids.entry(block).or_insert_with(|| {
                blocks.push(*block);
                blocks.len() as u16 - 1
            }));
        }
        self.routes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_back_what_was_put_in_and_nothing_else() {
        let via = |port, lane| Choices::from_slice(&[Choice::new(PortId::new(port), lane)]);
        let mut builder = RoutesBuilder::new(2, 1, vec![0, 1, 2, 3]);
        builder.push([via(0, 0), via(0, 1), via(1, 0), Choices::new()]);
        builder.push_like(RouterId::new(0));
        builder.push([via(1, 0)]);
        let routes = builder.finish();
        let at =
            |node: &str, port, lane| routes.choices(node.parse().unwrap(), PortId::new(port), lane);
        assert_eq!(at("h0", 0, 1), &via(0, 1)[..]);
        assert_eq!(at("r0", 1, 0), &via(1, 0)[..]);
        assert_eq!(at("h1", 1, 1), &via(1, 0)[..]);
        assert!(
            at("h0", 1, 1).is_empty()
                && at("h0", 9, 0).is_empty()
                && at("h2", 0, 0).is_empty()
                && at("r1", 0, 0).is_empty()
        );
        assert_eq!((routes.rows.len(), routes.sets.len()), (2, 4));
    }
}
