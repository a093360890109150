//! The table of a router that stands alone on Ethernet interfaces, and routes by prefix.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::table::{Common, PortTable};
use crate::wire::ethernet::Mac;
use crate::{PortId, Time};

/// All that such a router is told.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IpTable {
    /// Its classes, buffers and INT, as in a fabric without hosts.
    pub common: Common,
    /// Its number in INT, which also makes its choice among equal paths its own.
    pub node_id: u32,
    /// Its ports.
    pub ports: Vec<IpPort>,
    /// The networks that are not attached to a port, each once, with their equal next hops.
    pub routes: Vec<(IpNet, Vec<NextHop>)>,
    /// Neighbours whose MAC is fixed.
    pub neighbors: Vec<(NextHop, Mac)>,
    /// For how long any other neighbour's MAC is trusted.
    pub neighbor_timeout: Time,
}

/// A neighbour: the port that it is on, and its address.
pub type NextHop = (PortId, IpAddr);

/// One port.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IpPort {
    /// Its rate, MTU and headroom. The peer means nothing.
    pub table: PortTable,
    /// Its interface's MAC.
    pub mac: Mac,
    /// Its addresses, each with the length of its network's prefix.
    pub addresses: Vec<IpNet>,
    /// Whether packets leave with their priority in an 802.1Q tag.
    pub priority_tag: bool,
    /// Its part in INT.
    pub int: IntRoles,
}

/// What a port does about INT. A packet is stamped if either of its ports has any role.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IntRoles {
    /// Packets that come in by it are given INT's headers.
    pub source: bool,
    /// It has no other effect. The other roles imply it.
    pub transit: bool,
    /// Packets that leave by it lose their INT, and the router collects it.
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
            && self.common.fabric_mtu <= Common::LARGEST_MTU;
        is_sound.then_some(()).ok_or_else(|| "the router's table contradicts itself".into())
    }
}
