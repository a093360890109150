//! What forwarding needs of a packet, whichever version of IP it has.
//!
//! The functions that change a packet take bytes that start with a parsed header.

use std::net::IpAddr;

use super::{ethernet, ipv4, ipv6};
use crate::random::mix;

/// The length of a UDP header.
pub const UDP_LEN: usize = 8;
/// The protocol number of UDP.
pub const UDP: u8 = 17;
/// The protocol number of TCP.
pub const TCP: u8 = 6;

/// A packet whose header has passed its checks.
#[derive(Clone, Copy, Debug)]
pub enum Packet<'a> {
    /// An IPv4 packet.
    V4(ipv4::Packet<'a>),
    /// An IPv6 packet.
    V6(ipv6::Packet<'a>),
}

macro_rules! of_either {
    ($($(#[$doc:meta])* fn $name:ident() -> $type:ty;)*) => {
        $($(#[$doc])*
        #[inline]
        pub fn $name(&self) -> $type {
            match self {
                Self::V4(packet) => packet.$name().into(),
                Self::V6(packet) => packet.$name().into(),
            }
        })*
    };
}

impl<'a> Packet<'a> {
    /// Parses and checks the packet at the start of `bytes`.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        if is_v6(bytes) {
            ipv6::Packet::parse(bytes).map(Self::V6)
        } else {
            ipv4::Packet::parse(bytes).map(Self::V4)
        }
    }

    /// Parses a packet like [`Self::parse`], but only of one IP version and without IPv4's options. The caller's code
    /// is then compiled for that case alone.
    #[inline(always)]
    pub fn parse_plain<const V6: bool>(bytes: &'a [u8]) -> Option<Self> {
        match V6 {
            true => ipv6::Packet::parse(bytes).map(Self::V6),
            false if bytes.first() == Some(&ipv4::PLAIN) => {
                ipv4::Packet::parse(bytes).map(Self::V4)
            }
            false => None,
        }
    }

    of_either! {
        /// Returns the length in bytes of the header and payload.
        fn total_len() -> usize;
        /// Returns the packet's class: the top three bits of the DSCP.
        fn class() -> u8;
        /// Returns the time to live, or hop limit.
        fn ttl() -> u8;
        /// Returns the IP protocol of the payload.
        fn protocol() -> u8;
        /// Returns the source address.
        fn source() -> IpAddr;
        /// Returns the destination address.
        fn destination() -> IpAddr;
        /// Returns the bytes that follow the header, without the frame's padding.
        fn payload() -> &'a [u8];
    }

    /// Returns whether the payload is a whole message of the layer above, before which another header may be put. A
    /// fragment's payload is not.
    #[inline]
    pub fn is_whole(&self) -> bool {
        match self {
            Self::V4(packet) => !packet.is_fragment(),
            Self::V6(packet) => !packet.has_network_extension(),
        }
    }

    /// Returns the identification of an IPv4 packet, or 0.
    #[inline]
    pub fn id(&self) -> u16 {
        if let Self::V4(packet) = self { packet.id() } else { 0 }
    }

    /// Returns the source and destination ports of a whole TCP or UDP packet.
    #[inline(always)]
    pub fn ports(&self) -> Option<(u16, u16)> {
        let &[a, b, c, d] = self.payload().first_chunk()?;
        (matches!(self.protocol(), TCP | UDP) && self.is_whole())
            .then(|| (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])))
    }

    /// Returns all that [`Self::flow_hash`] depends on as one number, whose lowest 16 bits are free. Returns `None` for
    /// IPv6, which does not fit, and for a payload under four bytes.
    #[inline(always)]
    pub fn flow_key(&self) -> Option<u128> {
        let Self::V4(packet) = self else { return None };
        let addresses =
            [packet.source(), packet.destination()].map(|one| u32::from_ne_bytes(one.octets()));
        let start = u32::from_ne_bytes(*packet.payload().first_chunk()?);
        let rest = u32::from(packet.protocol()) << 24 | u32::from(packet.is_fragment()) << 16;
        let half = |upper, lower| u128::from(u64::from(upper) << 32 | u64::from(lower));
        Some(half(addresses[0], addresses[1]) << 64 | half(start, rest))
    }

    /// Returns a hash that is the same for all packets of a flow. The hash lies among the dynamic ports, because INT
    /// sends it as a source port.
    #[inline(always)]
    pub fn flow_hash(&self) -> u16 {
        self.flow_hash_with(self.protocol(), self.ports())
    }

    /// Returns the [`Self::flow_hash`] that the packet would have with this `protocol` and these `ports`.
    #[inline(always)]
    pub(super) fn flow_hash_with(&self, protocol: u8, ports: Option<(u16, u16)>) -> u16 {
        let addresses = match self {
            Self::V4(p) => {
                mix(0, u64::from(p.source().to_bits()) << 32 | u64::from(p.destination().to_bits()))
            }
            Self::V6(p) => [p.source(), p.destination()]
                .map(|address| address.to_bits())
                .into_iter()
                .fold(0, |state, bits| mix(mix(state, (bits >> 64) as u64), bits as u64)),
        };
        let (source, destination) = ports.unwrap_or_default();
        let ports = u64::from(source) << 24 | u64::from(destination) << 8;
        mix(addresses, ports | u64::from(protocol)) as u16 | 0xc000
    }
}

/// The header of a packet that a node makes. It has no options, and forbids fragmenting.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    /// The source and destination addresses, which must be of one IP version.
    pub(super) addresses: [IpAddr; 2],
    pub(super) protocol: u8,
    pub(super) class: u8,
    pub(super) ttl: u8,
}

impl Header {
    /// Writes the header of a packet that fills `packet`, and returns the room for the payload.
    pub(super) fn emit<'p>(&self, packet: &'p mut [u8]) -> &'p mut [u8] {
        let Self { protocol, class, ttl, .. } = *self;
        if let [IpAddr::V4(source), IpAddr::V4(destination)] = self.addresses {
            let [a, b] = (packet.len() as u16).to_be_bytes();
            let (header, payload) = packet.split_at_mut(ipv4::MIN_HEADER_LEN);
            let words = [
                [0x45, class << 5, a, b],
                [0, 0, 0x40, 0],
                [ttl, protocol, 0, 0],
                source.octets(),
                destination.octets(),
            ];
            header.copy_from_slice(words.as_flattened());
            ipv4::seal(header);
            return payload;
        }
        let (header, payload) = packet.split_at_mut(ipv6::HEADER_LEN);
        let [a, b] = (payload.len() as u16).to_be_bytes();
        header[..8].copy_from_slice(&[0x60 | class << 1, 0, 0, 0, a, b, protocol, ttl]);
        header[8..].copy_from_slice(self.addresses.map(octets).as_flattened());
        payload
    }
}

/// Returns whether `address` can name a single host to another: it is not multicast, loopback or reserved.
#[inline]
pub fn is_one_host(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => !matches!(v4.to_bits() >> 24, 0 | 127 | 224..),
        IpAddr::V6(v6) => v6.to_bits() > 1 && !v6.is_multicast(),
    }
}

/// Returns whether a router may forward a packet from this `source`: RFC 1812 section 5.3.7, RFC 3927 section 7 and RFC
/// 4291 section 2.5.6.
#[inline(always)]
pub fn may_forward_from(source: IpAddr) -> bool {
    is_one_host(source) && !is_link_local(source)
}

/// Returns whether `address` is link-local, and so valid on one link only.
#[inline]
pub fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_unicast_link_local(),
    }
}

/// Returns the 16 bytes of `address`. An IPv4 address is mapped into IPv6.
pub(super) fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

#[inline]
fn is_v6(packet: &[u8]) -> bool {
    packet.first().is_some_and(|byte| byte >> 4 == 6)
}

/// Returns the EtherType under which `packet` travels.
#[inline]
pub fn ether_type(packet: &[u8]) -> u16 {
    if is_v6(packet) { ethernet::IPV6 } else { ethernet::IPV4 }
}

/// Decrements the packet's TTL, which must not be zero.
#[inline(always)]
pub fn decrement_ttl(packet: &mut [u8]) {
    if is_v6(packet) { packet[ipv6::HOP_LIMIT] -= 1 } else { ipv4::decrement_ttl(packet) }
}

/// The ECN field (RFC 3168) of a packet that is not ECN-capable.
pub const NOT_ECT: u8 = 0;
/// The ECN field of an ECN-capable packet: ECT(0).
pub const ECT: u8 = 2;
/// The ECN field of a packet that has experienced congestion.
pub const CE: u8 = 3;

/// Returns the ECN field of `packet`.
#[inline]
pub fn ecn(packet: &[u8]) -> u8 {
    packet[1] >> Marks::places(packet).1 & 3
}

/// Sets the ECN field of `packet`, and updates IPv4's checksum.
#[inline]
pub fn set_ecn(packet: &mut [u8], ecn: u8) {
    let (shift, len) = (Marks::places(packet).1, header_len(packet));
    packet[1] = packet[1] & !(3 << shift) | ecn << shift;
    if !is_v6(packet) {
        ipv4::seal(&mut packet[..len]);
    }
}

/// What routers change in a packet: its TTL and its ECN field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    pub(super) ttl: u8,
    pub(super) ecn: u8,
}

impl Marks {
    /// Returns the marks of a packet that has this `ttl`, and is ECN-capable.
    pub fn capable(ttl: u8) -> Self {
        Self { ttl, ecn: ECT }
    }

    /// Returns the marks that `packet` has.
    pub fn of(packet: &[u8]) -> Self {
        let (at, shift) = Self::places(packet);
        Self { ttl: packet[at], ecn: packet[1] >> shift & 3 }
    }

    /// Returns the TTL.
    pub fn ttl(self) -> u8 {
        self.ttl
    }
    /// Returns the marks of a packet that has this `ttl` and is not ECN-capable.
    pub fn new(ttl: u8) -> Self {
        Self { ttl, ecn: 0 }
    }

    /// Returns the marks after `routers` more routers. `congested` says whether any of them would set CE (RFC 3168).
    pub fn after(self, routers: u8, congested: bool) -> Self {
        let ecn = if congested && self.ecn != NOT_ECT { CE } else { self.ecn };
        Self { ttl: self.ttl.saturating_sub(routers), ecn }
    }

    /// Returns the offset of the TTL, and the shift of the ECN field in the second byte.
    fn places(packet: &[u8]) -> (usize, u8) {
        if is_v6(packet) { (ipv6::HOP_LIMIT, 4) } else { (ipv4::TTL, 0) }
    }

    /// Zeroes the TTL, the ECN field and IPv4's checksum in `packet`, and returns the marks. What is left of the packet
    /// is the same at every hop.
    pub fn take(packet: &mut [u8]) -> Self {
        let (at, shift) = Self::places(packet);
        let marks = Self::of(packet);
        packet[at] = 0;
        packet[1] &= !(3 << shift);
        if !is_v6(packet) {
            ipv4::set_word(packet, ipv4::CHECKSUM, 0);
        }
        marks
    }

    /// Writes the marks into a packet that has none. A packet that is too short for its header stays as it is.
    pub fn put(self, packet: &mut [u8]) {
        let len =
            packet.first().map(|_| header_len(packet)).filter(|&len| len >= ipv4::MIN_HEADER_LEN);
        let Some(header) = len.and_then(|len| packet.get_mut(..len)) else { return };
        let (at, shift) = Self::places(header);
        (header[at], header[1]) = (self.ttl, header[1] | self.ecn << shift);
        if !is_v6(header) {
            ipv4::seal(header);
        }
    }
}

/// Returns the offset of the payload.
#[inline]
pub fn header_len(packet: &[u8]) -> usize {
    if is_v6(packet) { ipv6::HEADER_LEN } else { usize::from(packet[0] & 0xf) * 4 }
}

/// The version of an IP header, and its length in bytes.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    is_v6: bool,
    pub(super) len: usize,
}

impl Shape {
    /// Calls `work` with the shape of the header that starts with the `first` byte. `work` is compiled once for each
    /// usual shape, where it has no loops and few bounds to check.
    #[inline(always)]
    pub(super) fn with<R>(first: u8, work: impl FnOnce(Self) -> R) -> R {
        match first {
            ipv4::PLAIN => work(Self { is_v6: false, len: ipv4::MIN_HEADER_LEN }),
            0x60..=0x6f => work(Self { is_v6: true, len: ipv6::HEADER_LEN }),
            _ => Self::with_options(first, work),
        }
    }

    #[cold]
    #[inline(never)]
    fn with_options<R>(first: u8, work: impl FnOnce(Self) -> R) -> R {
        work(Self { is_v6: false, len: header_len(&[first]) })
    }

    /// Sets the total length in `header`, and the protocol of its payload if there is a `protocol`. Returns the old
    /// protocol.
    #[inline(always)]
    pub(super) fn refit(self, header: &mut [u8], total_len: usize, protocol: Option<u8>) -> u8 {
        if !self.is_v6 {
            return ipv4::refit(header, total_len as u16, protocol);
        }
        ipv4::set_word(header, ipv6::PAYLOAD_LEN, (total_len - ipv6::HEADER_LEN) as u16);
        let old = header[ipv6::NEXT_HEADER];
        header[ipv6::NEXT_HEADER] = protocol.unwrap_or(old);
        old
    }
}

/// Writes the header of a datagram that fills `udp`, without a checksum.
#[inline(always)]
pub(super) fn emit_udp(udp: &mut [u8], source: u16, destination: u16) {
    let header = u64::from(source) << 48 | u64::from(destination) << 32 | (udp.len() as u64) << 16;
    udp[..UDP_LEN].copy_from_slice(&header.to_be_bytes());
}

#[cfg(test)]
pub(crate) mod tests {
    use pnet_packet::ipv6::Ipv6Packet;

    use super::*;

    /// Returns a packet of `len` bytes and class 3 between two hosts, whose payload starts with `start`.
    pub(crate) fn packet(v6: bool, protocol: u8, start: &[u8], len: usize) -> Vec<u8> {
        let addresses = if v6 { ["2001:2::1", "2001:2::2"] } else { ["198.18.0.1", "198.18.0.2"] };
        let mut packet: Vec<u8> = (0..len).map(|i| i as u8).collect();
        let header = Header {
            addresses: addresses.map(|text| text.parse().unwrap()),
            protocol,
            class: 3,
            ttl: 64,
        };
        header.emit(&mut packet)[..start.len()].copy_from_slice(start);
        packet
    }

    #[test]
    fn both_versions_read_alike() {
        for v6 in [false, true] {
            let mut bytes = packet(v6, UDP, &[0, 7, 0, 9], 60);
            decrement_ttl(&mut bytes);
            bytes.extend([0xff; 4]);
            let packet = Packet::parse(&bytes).unwrap();
            assert_eq!(
                (packet.total_len(), packet.class(), packet.ttl(), packet.ports()),
                (60, 3, 63, Some((7, 9)))
            );
            assert_eq!(packet.source().is_ipv6(), v6);
            assert!((0..60).all(|len| Packet::parse(&bytes[..len]).is_none()));
        }
    }

    #[test]
    fn another_parser_reads_our_ipv6() {
        let bytes = packet(true, TCP, &[], 100);
        let theirs = Ipv6Packet::new(&bytes).unwrap();
        assert_eq!(
            (theirs.get_version(), theirs.get_traffic_class(), theirs.get_payload_length()),
            (6, 3 << 5, 60)
        );
        assert_eq!(
            (theirs.get_next_header().0, theirs.get_destination().to_string()),
            (TCP, "2001:2::2".into())
        );
    }
}
