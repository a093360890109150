//! What an adapter knows of the paths to other hosts. The defaults of its timers follow from these paths.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{HostId, Time};

/// The shortest paths between two hosts, while no link has failed.
///
/// No time in a profile is less than that of the longest path over the topology's usual links. So the hosts of a
/// uniform fabric all have the same settings, and an unusual link changes only the pairs that use it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathProfile {
    /// The base RTT of the quickest path: a full frame there, and the shortest frame back.
    pub base_rtt: Time,
    /// The one-way delay of the slowest path while it is idle.
    pub idle_delay: Time,
    /// The one-way delay of the slowest path behind a full buffer at every hop.
    pub loaded_delay: Time,
    /// Whether any of the paths has a link that loses frames, or whose MTU is below the hosts'.
    pub is_lossy: bool,
}

/// Consecutive hosts to which the paths are alike.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathRange {
    /// The numbers of the hosts.
    pub hosts: Range<usize>,
    /// The profile of the paths to each host in the range.
    pub profile: PathProfile,
}

/// The paths from one adapter to all hosts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathTable {
    /// The profile of every host that is in no range.
    pub usual: PathProfile,
    /// The hosts with another profile, in the order of their numbers.
    pub exceptions: Vec<PathRange>,
}

impl PathTable {
    /// Returns the profile of the paths to `host`.
    pub fn to(&self, host: HostId) -> PathProfile {
        let at = self.exceptions.partition_point(|range| range.hosts.end <= host.index());
        let range = self.exceptions.get(at).filter(|range| range.hosts.contains(&host.index()));
        range.map_or(self.usual, |range| range.profile)
    }

    /// Returns the distinct base RTTs, shortest first.
    pub fn base_rtts(&self) -> Vec<Time> {
        let exceptions = self.exceptions.iter().map(|range| range.profile.base_rtt);
        let mut all: Vec<_> = exceptions.chain([self.usual.base_rtt]).collect();
        all.sort_unstable();
        all.dedup();
        all
    }
}
