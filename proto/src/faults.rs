//! Faults: what is done to links and routers, what nodes notice of it, and the daemon's answer.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

pub use crate::condition::Condition;
use crate::routes::Routes;
use crate::spans::{PortCoding, RouterPort};
use crate::{NodeId, Time};

/// A link, known by its ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "[NodeId; 2]")]
pub struct LinkId([NodeId; 2]);

impl From<[NodeId; 2]> for LinkId {
    fn from([a, b]: [NodeId; 2]) -> Self {
        Self([a.min(b), a.max(b)])
    }
}

impl LinkId {
    /// Its ends. The first is always a router.
    pub fn ends(self) -> [NodeId; 2] {
        self.0
    }
}

/// A set of links.
pub type Links = BTreeSet<LinkId>;

/// What a fault hits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// Both directions of one link.
    Link(LinkId),
    /// All links of a router, its hosts' too.
    Router(NodeId),
}

impl Target {
    /// Whether it covers `link`.
    pub fn covers(self, link: LinkId) -> bool {
        match self {
            Self::Link(own) => own == link,
            Self::Router(router) => link.ends().contains(&router),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Link(LinkId([a, b])) => write!(f, "{a} - {b}"),
            Self::Router(router) => router.fmt(f),
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Up => "up",
            Self::PauseStorm => "pause-storm",
            Self::Blackhole => "blackhole",
            Self::Down => "down",
        })
    }
}

/// What a node believes of a link, from the best to the worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Health {
    /// It carries packets.
    #[default]
    Up,
    /// It has fallen silent. Packets take another route, or wait.
    Suspected,
    /// Packets that have no other route are dropped.
    Down,
}

/// One change to a fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    /// What changes.
    pub target: Target,
    /// What it becomes.
    pub action: Condition,
    /// When. A fabric comes up with the faults of time zero, and knows of them.
    pub at: Time,
}

impl Fault {
    /// A fault from its three parts.
    pub fn new(target: Target, action: Condition, at: Time) -> Self {
        Self { target, action, at }
    }
}

/// The outcome of the faults so far.
#[derive(Clone, Debug, Default)]
pub struct Conditions(BTreeMap<Target, Condition>);

impl Conditions {
    /// Sets the condition of `target`, and gives the one before.
    pub fn set(&mut self, target: Target, condition: Condition) -> Condition {
        self.0.insert(target, condition).unwrap_or(Condition::Up)
    }

    /// The condition that `target` itself was last given.
    pub fn of_target(&self, target: Target) -> Condition {
        self.0.get(&target).copied().unwrap_or(Condition::Up)
    }

    /// A link is as bad as the worst of itself and its routers. One that has not failed is up.
    pub fn of(&self, link: LinkId) -> Condition {
        let [a, b] = link.ends().map(Target::Router);
        let worst =
            self.of_target(Target::Link(link)).max(self.of_target(a)).max(self.of_target(b));
        if worst.has_failed() { worst } else { Condition::Up }
    }

    /// Whether `node` blocks all lanes of `link`. A router in a storm does so on all its links. If it is
    /// the link that has the storm, its host does, or else both its routers.
    pub fn storms(&self, node: NodeId, link: LinkId) -> bool {
        let has_storm = |target| self.of_target(target) == Condition::PauseStorm;
        let is_spared = node.router().is_some() && link.ends()[1].host().is_some();
        has_storm(Target::Router(node)) || has_storm(Target::Link(link)) && !is_spared
    }
}

/// What an engine tells the daemon when the health of a link has changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The links that either end holds to be down.
    pub down: Links,
    /// The others that either end suspects.
    pub suspected: Links,
    /// What the tables avoid by which packets that are still inside may have been routed. The
    /// installed ones come last. It is empty if nobody knows.
    pub installed: Vec<Links>,
}

/// The daemon's answer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    /// The links that the routes avoid.
    pub avoided: Links,
    /// Proven routes for each router, unless the installed ones stay.
    pub routes: Option<Vec<Routes>>,
    /// Whether they could deadlock with packets of the earlier tables, which must then leave first.
    pub needs_drain: bool,
    /// Ordered pairs of hosts on living routers that are then cut off from each other.
    pub unreachable_pairs: usize,
    /// For each router and each of its ports, what coding now has to go by. Empty if nothing is coded.
    pub coding: Vec<Vec<PortCoding>>,
    /// Both directions of the links that its decoding paths avoid, in order.
    pub failed_exits: Vec<RouterPort>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_up_only_when_it_and_both_its_routers_are() {
        let [a, b] = ["r1", "r0"].map(|name| name.parse().unwrap());
        let (link, mut conditions) = (LinkId::from([a, b]), Conditions::default());
        let mut after = |target, condition| {
            conditions.set(target, condition);
            conditions.of(link)
        };
        assert_eq!(after(Target::Link([b, a].into()), Condition::Blackhole), Condition::Blackhole);
        assert_eq!(after(Target::Router(a), Condition::Down), Condition::Down);
        assert_eq!(after(Target::Link(link), Condition::Up), Condition::Down);
        assert_eq!(after(Target::Router(a), Condition::Up), Condition::Up);
    }
}
