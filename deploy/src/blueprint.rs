//! What to build in each namespace, worked out before anything is.

use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::path::Path;

use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::ethernet::Mac;
use xorfabric_proto::{HostId, NodeId, PortId, address};

/// The name of a host's only interface.
pub const HOST_INTERFACE: &str = "eth0";

/// Returns the name of the interface by which a router reaches `peer`.
pub fn router_interface(peer: NodeId) -> String {
    peer.to_string()
}

/// Returns whether hosts get IPv6 addresses, which takes a kernel with IPv6 and a large enough MTU.
pub fn has_ipv6(tables: &Tables) -> bool {
    tables.common.carries_ipv6() && Path::new("/proc/sys/net/ipv6").exists()
}

/// Returns whether the hosts' TCP must ask for ECN, without which routers cannot mark its packets.
///
/// Under a rate control that goes by marks, the adapter already takes part in ECN for its host and slows it down. If
/// TCP did so too, each mark would cut the rate twice.
pub fn needs_tcp_ecn(tables: &Tables) -> bool {
    let rate_control = tables.common.rate_control.as_ref();
    tables.ports().any(|port| port.marking.is_some())
        && !rate_control.is_some_and(|table| table.signal.needs_marks())
}

#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub(crate) node: NodeId,
    pub(crate) name: String,
    /// The interface's index, which is unique in the fabric. The kernel announces a veth's carrier up to a second late
    /// if both ends have the same index, and drops what is sent until then.
    pub(crate) index: u32,
    pub(crate) mtu: u32,
    /// The MAC address, for hosts only. A router's interface keeps a random address, so that its kernel takes the
    /// fabric's frames for someone else's and spends no time on them.
    pub(crate) mac: Option<Mac>,
}

/// How a host is addressed. Its only routes lead to the fabric's own ranges.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HostAddress {
    /// The host's addresses for each version of IP.
    pub(crate) versions: Vec<Version>,
    pub(crate) gateway_mac: Mac,
    pub(crate) ttl: u8,
    /// Whether the host leaves checksums and segmentation to its adapter.
    pub(crate) offload: bool,
    /// Whether the host's TCP asks for ECN.
    pub(crate) tcp_ecn: bool,
}

impl HostAddress {
    pub(crate) fn of(tables: &Tables, host: HostId, has_ipv6: bool) -> Self {
        let port = &tables.adapters[host.index()];
        let version = |i: usize| Version {
            own: address::both(host.into())[i],
            gateway: address::both(port.peer)[i],
            network: address::FABRIC[i],
        };
        Self {
            versions: (0..=usize::from(has_ipv6)).map(version).collect(),
            gateway_mac: address::mac(port.peer, port.peer_port),
            ttl: tables.common.host_ttl,
            offload: tables.common.offload,
            tcp_ecn: needs_tcp_ecn(tables),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Version {
    pub(crate) own: IpAddr,
    pub(crate) gateway: IpAddr,
    pub(crate) network: (IpAddr, u8),
}

/// All that is done in one namespace.
#[derive(Debug, Default)]
pub(crate) struct Blueprint {
    /// The veths that are made from this namespace: the end that stays, and the end that moves to its own node.
    pub(crate) veths: Vec<[Interface; 2]>,
    /// The indices of all interfaces of the namespace, wherever they are made.
    pub(crate) interfaces: Vec<u32>,
    pub(crate) host: Option<HostAddress>,
}

/// Returns a blueprint for each node, routers first.
pub(crate) fn draw(tables: &Tables, between_routers: bool) -> Vec<Blueprint> {
    let (common, routers) = (&tables.common, tables.routers.len());
    let mut blueprints: Vec<_> = tables.nodes().map(|_| Blueprint::default()).collect();
    let has_ipv6 = has_ipv6(tables);
    // The loopback interface has index 1.
    let mut index = 1;
    for (node, ports) in tables.nodes() {
        // Routers sort before hosts, so each link is made once, and from a router.
        for peer in ports.iter().map(|port| port.peer).filter(|&peer| node < peer) {
            let mtu = match peer.host() {
                Some(_) => common.host_mtu,
                None if between_routers => common.fabric_mtu,
                None => continue,
            };
            let veth = [(node, peer), (peer, node)].map(|(node, peer)| {
                index += 1;
                blueprints[node.position(routers)].interfaces.push(index);
                let name =
                    node.host().map_or_else(|| router_interface(peer), |_| HOST_INTERFACE.into());
                let mac = node.host().map(|_| address::mac(node, PortId::new(0)));
                Interface { node, name, index, mtu: mtu as u32, mac }
            });
            blueprints[node.position(routers)].veths.push(veth);
        }
        blueprints[node.position(routers)].host =
            node.host().map(|host| HostAddress::of(tables, host, has_ipv6));
    }
    blueprints
}
