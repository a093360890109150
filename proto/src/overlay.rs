//! The ways through a fabric that are not its routes: the disjoint paths of parity, and the trees on which routers
//! combine a collective's packets.

use serde::{Deserialize, Serialize};

use crate::wire::coding::Turn;
use crate::{HostId, PortId, Time};

/// The most paths over which a segment is spread.
pub const MAX_DISJOINT: usize = 32;
/// The most slots that a router keeps for one tree.
pub const MAX_SLOTS: usize = 1 << 15;

/// One router's part of the paths and trees. The daemon replaces it after a fault.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overlay {
    /// The paths that start at this router.
    pub paths: DisjointPaths,
    /// The trees that pass this router.
    pub branches: Vec<Branch>,
}

impl Overlay {
    /// Returns whether all that this names exists at a router with `port_count` ports, whose classes have `lanes` lanes.
    pub(crate) fn fits(&self, port_count: usize, lanes: usize) -> bool {
        let path_fits = |path: &SourceRoute| {
            path.first().is_none_or(|first| first.port.index() < port_count)
                && path.iter().all(|turn| turn.lane.index() < lanes)
        };
        let branch_fits = |branch: &Branch| {
            branch.children.iter().chain(&branch.parent).all(|port| port.index() < port_count)
                && branch.group.fits()
        };
        self.paths.sets.iter().flatten().all(path_fits) && self.branches.iter().all(branch_fits)
    }
}

/// How a packet leaves each router of a path but the last. Each turn has a routing lane, counted within the class.
pub type SourceRoute = Vec<Turn>;

/// The paths from one router to each other router that has hosts. Those to one router share no link.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DisjointPaths {
    /// For each host, the index of its router's paths in `sets`.
    pub set_of_host: Vec<u16>,
    /// The paths to each router. One that has failed, and has not been replaced, is empty.
    pub sets: Vec<Vec<SourceRoute>>,
}

impl DisjointPaths {
    /// Returns the paths to the router of `host`.
    #[inline]
    pub fn to(&self, host: HostId) -> &[SourceRoute] {
        let set =
            self.set_of_host.get(host.index()).and_then(|&set| self.sets.get(usize::from(set)));
        set.map_or(&[], |set| set)
    }
}

/// What all ranks and routers know of one in-network collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    /// The number of the collective's traffic.
    pub label: u16,
    /// The number of ranks.
    pub ranks: u16,
    /// Whether only rank 0 has data. The other ranks then send headers alone.
    pub is_broadcast: bool,
    /// The chunks that a router can hold at once. A rank has at most half as many outstanding.
    pub slots: usize,
    /// The time from sending a chunk until its sum is back, on an idle tree.
    pub rtt: Time,
}

impl Group {
    /// Returns the most chunks that a rank may have sent without having their sums.
    pub fn window(&self) -> u64 {
        self.slots as u64 / 2
    }

    pub(crate) fn fits(&self) -> bool {
        (2..=MAX_SLOTS).contains(&self.slots) && self.rtt > Time::ZERO
    }
}

/// One router's place in the tree of a group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    /// The group whose packets are combined.
    pub group: Group,
    /// A hash of the whole tree. A partial sum from another tree may have other ranks in it.
    pub tree: u32,
    /// The port towards the root, or `None` at the root.
    pub parent: Option<PortId>,
    /// The ports to ranks, and to routers that lead to ranks.
    pub children: Vec<PortId>,
}

/// An adapter's place in a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// The group.
    pub group: Group,
    /// The adapter's rank.
    pub rank: u16,
}
