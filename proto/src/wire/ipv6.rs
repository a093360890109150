//! IPv6 (RFC 8200), as far as forwarding needs it.

use std::net::Ipv6Addr;

/// The length in bytes of the fixed IPv6 header.
pub(crate) const HEADER_LEN: usize = 40;
pub(super) const NO_NEXT_HEADER: u8 = 59;
/// The smallest MTU of a link that carries IPv6.
pub const MIN_MTU: usize = 1280;

pub(super) const PAYLOAD_LEN: usize = 4;
pub(super) const NEXT_HEADER: usize = 6;
pub(super) const HOP_LIMIT: usize = 7;

pub(super) const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;

/// Returns the MAC to which packets for a multicast `group` go (RFC 2464 section 7).
pub(super) fn multicast_mac(group: Ipv6Addr) -> super::ethernet::Mac {
    let [.., a, b, c, d] = group.octets();
    [0x33, 0x33, a, b, c, d]
}

/// An IPv6 packet whose version and length are right.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    header: &'a [u8; HEADER_LEN],
    payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Parses and checks the packet at the start of `bytes`.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = bytes.split_first_chunk::<HEADER_LEN>()?;
        let payload =
            rest.get(..u16::from_be_bytes([header[PAYLOAD_LEN], header[PAYLOAD_LEN + 1]]).into())?;
        (header[0] >> 4 == 6).then_some(Self { header, payload })
    }

    /// Returns the length in bytes of the header and payload.
    #[inline]
    pub fn total_len(&self) -> usize {
        HEADER_LEN + self.payload.len()
    }

    /// Returns the packet's class: the top three bits of the DSCP.
    #[inline]
    pub fn class(&self) -> u8 {
        self.header[0] >> 1 & 7
    }

    /// Returns the hop limit.
    #[inline]
    pub fn ttl(&self) -> u8 {
        self.header[HOP_LIMIT]
    }

    /// Returns the type of the header after the fixed one.
    #[inline]
    pub fn protocol(&self) -> u8 {
        self.header[NEXT_HEADER]
    }

    /// Returns whether the fixed header is followed by an extension header that routers must find there, or that marks
    /// a fragment.
    #[inline]
    pub(super) fn has_network_extension(&self) -> bool {
        matches!(self.protocol(), HOP_BY_HOP | ROUTING | FRAGMENT)
    }

    /// Returns the source address.
    #[inline]
    pub fn source(&self) -> Ipv6Addr {
        std::array::from_fn::<u8, 16, _>(|i| self.header[8 + i]).into()
    }

    /// Returns the destination address.
    #[inline]
    pub fn destination(&self) -> Ipv6Addr {
        std::array::from_fn::<u8, 16, _>(|i| self.header[24 + i]).into()
    }

    /// Returns the bytes that follow the fixed header, without the frame's padding.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// Returns the protocol and bytes behind all extension headers. Returns `None` if those headers are cut short, or
    /// the packet is a later fragment.
    pub(super) fn upper_layer(&self) -> Option<(u8, &'a [u8])> {
        let (mut protocol, mut rest) = (self.protocol(), self.payload);
        loop {
            let len = match (protocol, rest) {
                (HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS, &[_, units, ..]) => {
                    8 + 8 * usize::from(units)
                }
                (FRAGMENT, &[_, _, 0, offset, ..]) if offset < 8 => 8,
                (HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS | FRAGMENT, _) => return None,
                _ => return Some((protocol, rest)),
            };
            (protocol, rest) = (rest[0], rest.get(len..)?);
        }
    }
}
