//! The names of hosts, routers and ports.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        #[serde(transparent)]
        pub struct $name(u16);

        impl $name {
            /// Returns the id with this index. The limits on a topology keep every index within 16 bits.
            #[inline]
            pub const fn new(index: usize) -> Self {
                debug_assert!(index <= u16::MAX as usize);
                Self(index as u16)
            }

            /// Returns the id's index among the ids of its kind, from 0.
            #[inline]
            pub const fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, concat!($prefix, "{}"), self.0)
            }
        }
    };
}

id!(
    /// The id of a host, and of its adapter.
    HostId, "h"
);
id!(
    /// The id of a router.
    RouterId, "r"
);
id!(
    /// The id of a port within one node.
    PortId, "port "
);

/// The id of a router or a host: either end of a link. It is written `r3` or `h3`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(into = "String", try_from = "String")]
pub struct NodeId {
    is_host: bool,
    index: u16,
}

impl NodeId {
    /// Returns the host's id, if this node is a host.
    #[inline]
    pub fn host(self) -> Option<HostId> {
        self.is_host.then_some(HostId(self.index))
    }

    /// Returns the router's id, if this node is a router.
    #[inline]
    pub fn router(self) -> Option<RouterId> {
        (!self.is_host).then_some(RouterId(self.index))
    }

    /// Returns the node's position in a list of all `router_count` routers followed by all hosts.
    #[inline]
    pub fn position(self, router_count: usize) -> usize {
        usize::from(self.index) + if self.is_host { router_count } else { 0 }
    }
}

impl From<HostId> for NodeId {
    fn from(host: HostId) -> Self {
        Self { is_host: true, index: host.0 }
    }
}

impl From<RouterId> for NodeId {
    fn from(router: RouterId) -> Self {
        Self { is_host: false, index: router.0 }
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_host { 'h' } else { 'r' }, self.index)
    }
}

impl FromStr for NodeId {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let node = name.split_at_checked(1).and_then(|(kind, index)| {
            Some(Self { is_host: kind == "h", index: index.parse().ok()? })
        });
        // Writing the name back rules out other letters, signs and leading zeros.
        node.filter(|node| node.to_string() == name)
            .ok_or_else(|| format!("`{name}` is not a node's name"))
    }
}

impl From<NodeId> for String {
    fn from(node: NodeId) -> Self {
        node.to_string()
    }
}

impl TryFrom<String> for NodeId {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

/// The number of a reliable flow, which no other flow of the run has. It has no part in choosing the flow's path.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct FlowId(pub u32);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_has_exactly_one_spelling() {
        assert_eq!("h12".parse(), Ok(NodeId::from(HostId::new(12))));
        assert_eq!("r0".parse(), Ok(NodeId::from(RouterId::new(0))));
        for name in ["", "h", "x1", "h01", "h+1", "H1", "h65536", "é1", "r1 "] {
            assert!(name.parse::<NodeId>().is_err(), "{name:?}");
        }
    }
}
