//! The address plan, within the benchmark ranges of RFC 2544 and RFC 5180.
//!
//! Hosts count up from 198.18.0.1 and 2001:2::1, and routers from 198.19.0.1 and 2001:2::1:1.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::wire::ethernet::Mac;
use crate::{HostId, NodeId, PortId, RouterId};

const V4: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const V6: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 0);

/// The networks and prefix lengths that hold every address of a fabric: IPv4, then IPv6.
pub const FABRIC: [(IpAddr, u8); 2] = [(IpAddr::V4(V4), 15), (IpAddr::V6(V6), 48)];

/// The offset of the first host's address within the fabric's network. `FIRST_ROUTER` is that of the first router's.
const FIRST_HOST: u32 = 1;
const FIRST_ROUTER: u32 = FIRST_HOST + (1 << 16);

/// Returns the IPv4 address of a host.
#[inline]
pub fn of_host(host: HostId) -> Ipv4Addr {
    Ipv4Addr::from_bits(V4.to_bits() + FIRST_HOST + host.index() as u32)
}

/// Returns the IPv4 address of a host or a router.
#[inline]
pub fn of_node(node: NodeId) -> Ipv4Addr {
    let first = if node.host().is_some() { FIRST_HOST } else { FIRST_ROUTER };
    Ipv4Addr::from_bits(V4.to_bits() + first + node.position(0) as u32)
}

/// Returns the IPv4 and IPv6 addresses of a node. A router's addresses are the gateways of its hosts.
pub fn both(node: NodeId) -> [IpAddr; 2] {
    let offset = of_node(node).to_bits() - V4.to_bits();
    [of_node(node).into(), Ipv6Addr::from_bits(V6.to_bits() + u128::from(offset)).into()]
}

/// Returns the node that would have this address in a fabric that is large enough.
#[inline]
pub fn node_at(address: IpAddr) -> Option<NodeId> {
    let offset = match address {
        IpAddr::V4(address) => address.to_bits().wrapping_sub(V4.to_bits()),
        IpAddr::V6(address) => address.to_bits().wrapping_sub(V6.to_bits()).try_into().ok()?,
    };
    match offset.wrapping_sub(FIRST_HOST) as usize {
        index @ ..0x1_0000 => Some(HostId::new(index).into()),
        index @ ..0x2_0000 => Some(RouterId::new(index & 0xffff).into()),
        _ => None,
    }
}

/// Returns the host with this address, among the first `host_count`.
#[inline]
pub fn host_at(address: Ipv4Addr, host_count: usize) -> Option<HostId> {
    node_at(address.into())?.host().filter(|host| host.index() < host_count)
}

/// Returns the locally administered MAC address of a node's port. A host's only port is 0.
pub fn mac(node: NodeId, port: PortId) -> Mac {
    let [n0, n1] = (node.position(0) as u16).to_be_bytes();
    let [p0, p1] = (port.index() as u16).to_be_bytes();
    [0x02, u8::from(node.router().is_some()), n0, n1, p0, p1]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hosts_of_the_fabric_are_found() {
        assert_eq!(of_host(HostId::new(300)), Ipv4Addr::new(198, 18, 1, 45));
        assert_eq!(host_at(Ipv4Addr::new(198, 18, 1, 45), 301), Some(HostId::new(300)));
        assert_eq!(host_at(Ipv4Addr::new(198, 18, 1, 45), 300), None);
    }

    #[test]
    fn every_address_leads_back_to_its_node() {
        for node in [NodeId::from(HostId::new(16_383)), RouterId::new(0).into()] {
            assert_eq!(both(node).map(node_at), [Some(node); 2]);
        }
        assert_eq!(
            both(RouterId::new(2).into()).map(|address| address.to_string()),
            ["198.19.0.3", "2001:2::1:3"]
        );
        for outside in
            ["198.18.0.0", "198.20.0.1", "10.0.0.1", "2001:2::", "2001:2:0:1::1", "::198.18.0.1"]
        {
            assert_eq!(node_at(outside.parse().unwrap()), None, "{outside}");
        }
    }
}
