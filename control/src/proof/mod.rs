//! Proofs of deadlock freedom and reachability, by following every route through the tables. They read only the tables
//! and the links, so they cover any algorithm.

mod reach;
mod waits;

use std::fmt;

use serde::Serialize;
use xorfabric_proto::NodeId;
use xorfabric_proto::routes::Routes;

pub(crate) use self::reach::reach;
pub(crate) use self::waits::cycle;

/// One direction of one link, on one routing lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Channel {
    /// The node that sends on the channel.
    pub from: NodeId,
    /// The node that receives from the channel.
    pub to: NodeId,
    /// The routing lane (virtual channel).
    pub lane: usize,
}

impl fmt::Display for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {} (lane {})", self.from, self.to, self.lane)
    }
}

/// What the proof has found about a set of tables: deadlock, reachability and path length.
#[derive(Clone, Debug, Default)]
pub struct Proof {
    /// A cycle in the channel dependency graph: each channel can wait for the next, and the last for the first.
    pub cycle: Option<Vec<Channel>>,
    /// The number of ordered pairs of hosts on working routers for which some choice of route does not arrive.
    pub unreachable_pairs: usize,
    /// The largest number of routers on any path.
    pub longest_path: usize,
}

impl Proof {
    /// Keeps the worse of each finding.
    pub(crate) fn include(&mut self, other: &Self) {
        self.cycle = self.cycle.take().or_else(|| other.cycle.clone());
        self.unreachable_pairs = self.unreachable_pairs.max(other.unreachable_pairs);
        self.longest_path = self.longest_path.max(other.longest_path);
    }
}

/// A mark for each set of choices of each router. Each mark is valid for one destination.
struct Marks<T> {
    first: Vec<usize>,
    marks: Vec<Option<(NodeId, T)>>,
}

impl<T: Copy> Marks<T> {
    fn new(routes: &[Routes]) -> Self {
        let mut count = 0;
        let place = |routes: &Routes| {
            count += routes.sets().len();
            count - routes.sets().len()
        };
        let first = routes.iter().map(place).collect();
        Self { first, marks: vec![None; count] }
    }

    fn get(&self, (router, set): (usize, usize), destination: NodeId) -> Option<T> {
        Some(self.marks[self.first[router] + set].filter(|mark| mark.0 == destination)?.1)
    }

    fn set(&mut self, (router, set): (usize, usize), destination: NodeId, mark: T) {
        self.marks[self.first[router] + set] = Some((destination, mark));
    }
}
