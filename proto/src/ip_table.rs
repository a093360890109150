//! The table of a standalone router, which runs on Ethernet interfaces and routes by prefix.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::table::{Common, PortTable};
use crate::wire::ethernet::Mac;
use crate::{PortId, Time};

/// The whole configuration of a standalone router.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IpTable {
    /// The router's classes, buffers and INT settings, as in a fabric without hosts.
    pub common: Common,
    /// The router's node id in INT. It also salts the router's ECMP hash.
    pub node_id: u32,
    /// The router's ports.
    pub ports: Vec<IpPort>,
    /// The networks that are not attached to a port, each once, with their equal-cost next hops.
    pub routes: Vec<(IpNet, Vec<NextHop>)>,
    /// Neighbours whose MAC is fixed.
    pub neighbors: Vec<(NextHop, Mac)>,
    /// How long a learned MAC address of a neighbour is trusted.
    pub neighbor_timeout: Time,
    /// The number of threads, among which the receive queues of each port are dealt out.
    pub threads: usize,
}

/// A neighbour: the port that it is on, and its address.
pub type NextHop = (PortId, IpAddr);

/// One port of a standalone router.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IpPort {
    /// The port's rate, MTU and headroom. The peer fields are unused.
    pub table: PortTable,
    /// The MAC address of the port's interface.
    pub mac: Mac,
    /// The port's IP addresses, each with the length of its network's prefix.
    pub addresses: Vec<IpNet>,
    /// Whether packets leave with their priority in an 802.1Q tag.
    pub priority_tag: bool,
    /// Whether the priority in an arriving packet's 802.1Q tag is its class, in place of its DSCP.
    pub trusts_tag: bool,
    /// The port's roles in INT.
    pub int: IntRoles,
}

/// What can change about an interface while a router runs on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkState {
    /// Whether the interface is up, and has a carrier.
    pub has_carrier: bool,
    /// The interface's MTU in bytes.
    pub mtu: usize,
    /// The interface's MAC address.
    pub mac: Mac,
}

/// The INT roles of a port. The router adds its hop to a packet if the ingress or the egress port has any role.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IntRoles {
    /// Whether packets that arrive by the port are encapsulated in INT headers.
    pub source: bool,
    /// Whether the port is an INT transit hop, which only adds the router's hop. The other roles imply this one.
    pub transit: bool,
    /// Whether packets that leave by the port are decapsulated, and the router collects their INT.
    pub sink: bool,
}

impl IpTable {
    /// Checks that every port that the table names exists, so that the router can index by them.
    pub fn verify(&self) -> Result<(), String> {
        let gateways = self.routes.iter().flat_map(|route| &route.1);
        let mut hops = gateways.chain(self.neighbors.iter().map(|neighbor| &neighbor.0));
        let is_sound = hops.all(|(port, _)| port.index() < self.ports.len())
            && self.routes.iter().all(|route| !route.1.is_empty())
            && self.ports.iter().all(|port| port.table.link.mtu <= self.common.fabric_mtu)
            && self.threads > 0
            && self.common.fabric_mtu <= Common::LARGEST_MTU;
        is_sound.then_some(()).ok_or_else(|| "the router's table contradicts itself".into())
    }
}
