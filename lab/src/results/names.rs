//! The names that nodes have in a result. The tables also have nodes that the user has not described: a host's further
//! adapters, and the relays in links between hosts.

use std::collections::BTreeMap;

use xorfabric_control::Plan;
use xorfabric_proto::faults::Target;
use xorfabric_proto::{HostId, NodeId};

pub(crate) struct Names {
    /// The host of each adapter.
    owners: BTreeMap<NodeId, NodeId>,
    /// The two hosts of each relay.
    relays: BTreeMap<NodeId, [NodeId; 2]>,
}

impl Names {
    pub(crate) fn new(plan: &Plan) -> Self {
        let of_host = |(host, own): (usize, Vec<HostId>)| {
            own.into_iter().map(move |adapter| (adapter.into(), HostId::new(host).into()))
        };
        Self {
            owners: plan.adapters().into_iter().enumerate().flat_map(of_host).collect(),
            relays: plan.relays().collect(),
        }
    }

    pub(super) fn is_relay(&self, node: NodeId) -> bool {
        self.relays.contains_key(&node)
    }

    /// Returns the host of `node` if that is an adapter, or else the node itself.
    pub(super) fn of(&self, node: NodeId) -> NodeId {
        self.owners.get(&node).copied().unwrap_or(node)
    }

    /// Returns the name of what a fault has hit. A relay stands for the link between its hosts.
    pub(super) fn of_target(&self, target: Target) -> Target {
        match target {
            Target::Link(link) => Target::Link(self.of_link(link.ends()).into()),
            Target::Router(router) => {
                self.relays.get(&router).map_or(target, |&ends| Target::Link(ends.into()))
            }
        }
    }

    /// Returns the names of a link's `ends`. A relay has the name of the host behind it.
    pub(crate) fn of_link(&self, ends: [NodeId; 2]) -> [NodeId; 2] {
        let [a, b] = ends.map(|end| self.of(end));
        [(a, b), (b, a)].map(|(end, other)| match self.relays.get(&end) {
            Some(&[first, second]) if first == other => second,
            Some(&[first, _]) => first,
            None => end,
        })
    }
}
