//! Ethernet II, with or without one 802.1Q tag.
//!
//! Between nodes, a frame on a lane has a priority tag (VLAN 0); a control frame has none.

use crate::Lane;

/// A MAC address.
pub type Mac = [u8; 6];

/// The broadcast MAC address.
pub(crate) const BROADCAST: Mac = [0xff; 6];

/// The length in bytes of the destination and source addresses.
pub const ADDRESSES_LEN: usize = 12;
/// The length in bytes of an Ethernet header without a tag.
pub const UNTAGGED_LEN: usize = 14;
/// The length in bytes of an Ethernet header with an 802.1Q tag.
pub const TAGGED_LEN: usize = 18;
/// The length in bytes of an 802.1Q tag.
pub const TAG_LEN: usize = TAGGED_LEN - UNTAGGED_LEN;
/// The length in bytes of the shortest frame, without its check sequence.
pub const MIN_FRAME: usize = 60;
/// The bytes of the check sequence, preamble, start delimiter and gap between frames.
const FRAMING: usize = 4 + 7 + 1 + 12;

/// The EtherType of IPv4.
pub const IPV4: u16 = 0x0800;
/// The EtherType of IPv6.
pub const IPV6: u16 = 0x86dd;
/// The EtherType of ARP.
pub const ARP: u16 = 0x0806;
/// The EtherType that starts an 802.1Q tag.
pub const VLAN: u16 = 0x8100;
/// The EtherType of pause frames.
pub(crate) const MAC_CONTROL: u16 = 0x8808;
/// The EtherType of our own frames: the first of IEEE 802's local experimental ones.
pub const XORFABRIC: u16 = 0x88B5;

/// Returns the byte times for which a frame of `len` bytes occupies a link.
#[inline]
pub fn wire_len(len: usize) -> u64 {
    (len.max(MIN_FRAME) + FRAMING) as u64
}

/// Returns whether `mac` is a multicast address, or the broadcast address.
#[inline]
pub fn is_group(mac: Mac) -> bool {
    mac[0] & 1 != 0
}

/// Returns the VLAN id of a frame whose [`Header`] has a lane. The id is 0 if the tag only gives a priority.
pub fn vlan(frame: &[u8]) -> u16 {
    u16::from_be_bytes([frame[UNTAGGED_LEN], frame[UNTAGGED_LEN + 1]]) & 0xfff
}

/// The part of an Ethernet header that follows the addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The tag's priority, if there is a tag.
    pub lane: Option<Lane>,
    /// The EtherType of the payload.
    pub ether_type: u16,
}

impl Header {
    /// Parses the header of `frame`. If this succeeds, the frame is known to hold the whole header.
    #[inline]
    pub fn parse(frame: &[u8]) -> Option<Self> {
        match *frame.get(ADDRESSES_LEN..)? {
            [0x81, 0x00, tag, _, a, b, ..] => Some(Self {
                lane: Some(Lane::new(usize::from(tag >> 5))),
                ether_type: u16::from_be_bytes([a, b]),
            }),
            [0x81, 0x00, ..] => None,
            [a, b, ..] => Some(Self { lane: None, ether_type: u16::from_be_bytes([a, b]) }),
            _ => None,
        }
    }
}

/// Writes the destination and source addresses at the start of `frame`.
#[inline]
pub fn emit_addresses(frame: &mut [u8], destination: Mac, source: Mac) {
    frame[..6].copy_from_slice(&destination);
    frame[6..ADDRESSES_LEN].copy_from_slice(&source);
}

/// Writes the EtherType after the addresses of a frame without a tag.
#[inline]
pub fn emit_untagged(frame: &mut [u8], ether_type: u16) {
    frame[ADDRESSES_LEN..UNTAGGED_LEN].copy_from_slice(&ether_type.to_be_bytes());
}

/// Writes a priority tag and the EtherType after the addresses of `frame`.
#[inline]
pub fn emit_tagged(frame: &mut [u8], lane: Lane, ether_type: u16) {
    let [a, b] = ether_type.to_be_bytes();
    let tag = (lane.index() as u8) << 5;
    frame[ADDRESSES_LEN..TAGGED_LEN].copy_from_slice(&[0x81, 0x00, tag, 0, a, b]);
}

/// The destination address of every IEEE pause frame.
pub const PAUSE_DESTINATION: Mac = [0x01, 0x80, 0xc2, 0x00, 0x00, 0x01];

#[cfg(test)]
mod tests {
    use pnet_packet::vlan::VlanPacket;

    use super::*;

    #[test]
    fn another_parser_reads_our_tag() {
        let mut frame = [0; TAGGED_LEN];
        emit_tagged(&mut frame, Lane::new(5), IPV4);
        let tag = VlanPacket::new(&frame[UNTAGGED_LEN..]).unwrap();
        assert_eq!((tag.get_priority_code_point().0, tag.get_vlan_identifier()), (5, 0));
        assert_eq!(tag.get_ethertype().0, IPV4);
        let header = Header { lane: Some(Lane::new(5)), ether_type: IPV4 };
        assert_eq!(Header::parse(&frame), Some(header));
        assert!((0..TAGGED_LEN).all(|len| Header::parse(&frame[..len]).is_none()));
    }

    #[test]
    fn framing_takes_its_time() {
        assert_eq!([42, 60, 1514].map(wire_len), [84, 84, 1538]);
    }
}
