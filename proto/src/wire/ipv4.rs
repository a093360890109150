//! IPv4 (RFC 791), as far as forwarding needs it.

use std::net::Ipv4Addr;

use super::checksum;

/// The length in bytes of an IPv4 header without options.
pub(crate) const MIN_HEADER_LEN: usize = 20;

/// The smallest MTU of a link that carries IPv4, in bytes.
pub const MIN_MTU: usize = 68;

/// The first byte of a header without options.
pub(super) const PLAIN: u8 = 0x45;
pub(super) const TOTAL_LEN: usize = 2;
pub(super) const IDENTIFICATION: usize = 4;
pub(super) const FRAGMENT: usize = 6;
pub(super) const TTL: usize = 8;
const PROTOCOL: usize = 9;
pub(super) const CHECKSUM: usize = 10;
pub(super) const OFFSET: u16 = 0x1fff;
pub(super) const MORE_FRAGMENTS: u16 = 0x2000;
const DO_NOT_FRAGMENT: u16 = 0x4000;

/// An IPv4 packet whose version, lengths and header checksum are right.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    fixed: &'a [u8; MIN_HEADER_LEN],
    payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Parses and checks the packet at the start of `bytes`, as RFC 1812 section 5.2.2 asks.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let fixed: &[u8; MIN_HEADER_LEN] = bytes.first_chunk()?;
        let header_len = usize::from(fixed[0] & 0xf) * 4;
        // The range also rules out a total length below the header's, or beyond the bytes.
        let payload = bytes.get(header_len..usize::from(word(fixed, TOTAL_LEN)))?;
        // A sum of a known length has no loop.
        let valid = match fixed[0] {
            PLAIN => checksum::sum([fixed]) == 0xffff,
            0x46..=0x4f => checksum::sum([&bytes[..header_len]]) == 0xffff,
            _ => false,
        };
        valid.then_some(Self { fixed, payload })
    }

    /// Returns whether the header has options.
    #[inline]
    pub(crate) fn has_options(&self) -> bool {
        self.fixed[0] != PLAIN
    }

    /// Returns the identification field.
    #[inline]
    pub fn id(&self) -> u16 {
        word(self.fixed, IDENTIFICATION)
    }

    /// Returns whether a router may fragment the packet: DF is not set.
    pub fn may_fragment(&self) -> bool {
        self.fragment_word() & DO_NOT_FRAGMENT == 0
    }

    /// Returns the header's word with the flags and the fragment offset.
    #[inline]
    pub(super) fn fragment_word(&self) -> u16 {
        word(self.fixed, FRAGMENT)
    }

    /// Returns the length in bytes of the header and payload.
    #[inline]
    pub fn total_len(&self) -> usize {
        word(self.fixed, TOTAL_LEN).into()
    }

    /// Returns the packet's class: the top three bits of the DSCP.
    #[inline]
    pub fn class(&self) -> u8 {
        self.fixed[1] >> 5
    }

    /// Returns whether this is any fragment of a larger packet, the first included.
    #[inline]
    pub(crate) fn is_fragment(&self) -> bool {
        self.fragment_word() & (MORE_FRAGMENTS | OFFSET) != 0
    }

    /// Returns the time to live.
    #[inline]
    pub fn ttl(&self) -> u8 {
        self.fixed[TTL]
    }

    /// Returns the protocol of the payload.
    #[inline]
    pub fn protocol(&self) -> u8 {
        self.fixed[PROTOCOL]
    }

    /// Returns the source address.
    #[inline]
    pub fn source(&self) -> Ipv4Addr {
        self.fixed.as_chunks().0[3].into()
    }

    /// Returns the destination address.
    #[inline]
    pub fn destination(&self) -> Ipv4Addr {
        self.fixed.as_chunks().0[4].into()
    }

    /// Returns the bytes that follow the header, without the frame's padding.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// Returns whether the payload starts where the original's did: the packet is no fragment, or the first one.
    pub(super) fn starts_payload(&self) -> bool {
        self.fragment_word() & OFFSET == 0
    }
}

/// Returns the destination address of `packet`, without checking that it is valid IPv4.
#[inline]
pub fn peek_destination(packet: &[u8]) -> Option<Ipv4Addr> {
    packet.get(16..)?.first_chunk().map(|&octets| Ipv4Addr::from(octets))
}

/// Decrements the TTL of a parsed packet, and updates its checksum. The TTL must not be zero.
#[inline(always)]
pub(super) fn decrement_ttl(packet: &mut [u8]) {
    let header = &mut packet[..MIN_HEADER_LEN];
    header[TTL] -= 1;
    // Equation 4 of RFC 1624, for a word that falls by 0x100.
    let sum = u32::from(word(header, CHECKSUM)) + 0x100;
    set_word(header, CHECKSUM, (sum + u32::from(sum >= 0xffff)) as u16);
}

/// Changes the total length of a parsed header, and perhaps its protocol. Returns the old protocol.
#[inline(always)]
pub(super) fn refit(header: &mut [u8], total_len: u16, protocol: Option<u8>) -> u8 {
    let old = header[PROTOCOL];
    // Equation 3 of RFC 1624.
    let change = |old: u16, new: u16| u64::from(!old) + u64::from(new);
    let sum = change(word(header, CHECKSUM), 0)
        + change(word(header, TOTAL_LEN), total_len)
        + protocol.map_or(0, |new| change(old.into(), new.into()));
    set_word(header, TOTAL_LEN, total_len);
    set_word(header, CHECKSUM, !checksum::fold(sum));
    header[PROTOCOL] = protocol.unwrap_or(old);
    old
}

/// Computes and writes the checksum of `header`.
#[inline]
pub(super) fn seal(header: &mut [u8]) {
    set_word(header, CHECKSUM, 0);
    set_word(header, CHECKSUM, !checksum::sum([header]));
}

#[inline]
pub(super) fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

#[inline]
pub(super) fn set_word(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

#[cfg(test)]
pub(crate) mod tests {
    use pnet_packet::ipv4::{self as theirs, Ipv4Packet};
    use proptest::prelude::*;

    use super::*;
    use crate::wire::testing::{damaged, seeded};
    use crate::wire::udp::Datagram;

    pub(crate) fn datagram(source: u32, port: u16, len: usize) -> Vec<u8> {
        let mut packet: Vec<u8> = (0..len).map(|i| i as u8).collect();
        Datagram { source: (source, 7), destination: (!source, port), class: 3, ttl: 64, id: 0 }
            .emit(&mut packet);
        packet
    }

    #[test]
    fn padding_is_not_payload() {
        let mut bytes = datagram(1, 9, 30);
        bytes.resize(46, 0xff);
        let packet = Packet::parse(&bytes).unwrap();
        assert_eq!((packet.total_len(), packet.payload().len()), (30, 10));
        assert_eq!((packet.class(), &packet.payload()[..4]), (3, &[0, 7, 0, 9][..]));
        assert!((0..30).all(|len| Packet::parse(&bytes[..len]).is_none()));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn another_parser_agrees_with_our_checksums(source: u32, len in 28..1500usize) {
            let mut bytes = datagram(source, 9, len);
            for ttl in (0..64).rev() {
                decrement_ttl(&mut bytes);
                let theirs = Ipv4Packet::new(&bytes).unwrap();
                prop_assert_eq!((theirs.get_ttl(), theirs.get_checksum()), (ttl, theirs::checksum(&theirs)));
                prop_assert!(Packet::parse(&bytes).is_some());
            }
        }

        #[test]
        fn a_damaged_header_is_refused(bytes in damaged(datagram(1, 9, 40))) {
            let intact = bytes.len() == 40 && bytes[..20] == datagram(1, 9, 40)[..20];
            prop_assert_eq!(Packet::parse(&bytes).is_some(), intact);
        }
    }
}
