//! Faults: what is done to links and routers, what nodes detect of it, and the control daemon's response.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

pub use crate::condition::Condition;
use crate::overlay::Overlay;
use crate::routes::Routes;
use crate::spans::{PortCoding, RouterPort};
use crate::{NodeId, Rate, Time};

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
    /// Returns the link's two ends. Routers sort before hosts, so in a fabric's tables the first is a router.
    pub fn ends(self) -> [NodeId; 2] {
        self.0
    }
}

/// A set of links.
pub type Links = BTreeSet<LinkId>;

/// The link or router that a fault hits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// Both directions of one link.
    Link(LinkId),
    /// All links of a router, including those to its hosts.
    Router(NodeId),
}

impl Target {
    /// Returns whether a fault of this target affects `link`.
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
            Self::Degrade => "degrade",
            Self::PauseStorm => "pause-storm",
            Self::Blackhole => "blackhole",
            Self::Down => "down",
        })
    }
}

/// A node's view of a link's state, ordered from the best to the worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Health {
    /// The link carries packets.
    #[default]
    Up,
    /// The link has fallen silent. Packets take another route, or wait.
    Suspected,
    /// The link is held to be down. Packets that have no other route are dropped.
    Down,
}

/// By how much a link is worse than its table says. The default is no worse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Degradation {
    /// The rate that the link does not exceed.
    pub rate: Option<Rate>,
    /// The least share of packets that the link loses.
    pub loss: f64,
    /// Whether the rate holds only toward the router. That router then stands in the middle of a link between hosts.
    pub is_inbound: bool,
}

impl Degradation {
    /// Returns the worse of each figure of two degradations.
    pub fn worst(self, other: Self) -> Self {
        Self {
            rate: self.rate.into_iter().chain(other.rate).min(),
            loss: self.loss.max(other.loss),
            is_inbound: self.is_inbound || other.is_inbound,
        }
    }
}

/// One change to a fabric.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    /// The link or router that changes.
    pub target: Target,
    /// The condition that the target is put in.
    pub action: Condition,
    /// How much worse the target's links become, under [`Condition::Degrade`].
    pub degradation: Degradation,
    /// The time of the change. A fabric comes up with the faults of time zero, and knows of them.
    pub at: Time,
}

impl Fault {
    /// Returns the fault that puts `target` in the condition `action` at the time `at`.
    pub fn new(target: Target, action: Condition, at: Time) -> Self {
        Self { target, action, degradation: Degradation::default(), at }
    }
}

/// The conditions of all links and routers after the faults so far.
#[derive(Clone, Debug, Default)]
pub struct Conditions(BTreeMap<Target, Condition>);

impl Conditions {
    /// Sets the condition of `target`, and returns its previous condition.
    pub fn set(&mut self, target: Target, condition: Condition) -> Condition {
        self.0.insert(target, condition).unwrap_or(Condition::Up)
    }

    /// Returns the condition that `target` itself was last given.
    pub fn of_target(&self, target: Target) -> Condition {
        self.0.get(&target).copied().unwrap_or(Condition::Up)
    }

    /// Returns the worst of the conditions of `link` and its routers, or `Up` if that is not a failure.
    pub fn of(&self, link: LinkId) -> Condition {
        let [a, b] = link.ends().map(Target::Router);
        let worst =
            self.of_target(Target::Link(link)).max(self.of_target(a)).max(self.of_target(b));
        if worst.has_failed() { worst } else { Condition::Up }
    }

    /// Returns whether `node` pauses all lanes of `link` in a pause storm. A router in a storm does so on all its
    /// links. If the link itself has the storm, its host pauses it, or else both its routers do.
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
    /// The other links that either end suspects.
    pub suspected: Links,
    /// For each set of tables that may have routed packets still in the fabric, the links that those tables avoid. The
    /// installed tables come last. The list is empty if the earlier tables are unknown.
    pub installed: Vec<Links>,
}

/// The control daemon's response to a [`Report`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    /// The links that the routes avoid.
    pub avoided: Links,
    /// The new, proven routes of each router, or `None` if the installed routes stay.
    pub routes: Option<Vec<Routes>>,
    /// Whether the new routes could deadlock with packets of the earlier tables, which must then drain first.
    pub needs_drain: bool,
    /// The number of ordered pairs of hosts on working routers that have no route after this update.
    pub unreachable_pairs: usize,
    /// The new coding table of each port of each router. It is empty if nothing is coded.
    pub coding: Vec<Vec<PortCoding>>,
    /// Both directions of the links that the new decoding paths avoid, in order.
    pub failed_exits: Vec<RouterPort>,
    /// The new disjoint paths and trees of each router. It is empty if the fabric has neither.
    pub overlays: Vec<Overlay>,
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
