//! UDP datagrams over IPv4.

use super::checksum;
use super::ip::{self, UDP, UDP_LEN};
use super::ipv4::{MIN_HEADER_LEN, PLAIN};

const DONT_FRAGMENT: u32 = 0x4000;

/// The headers of a UDP datagram with DF set and no UDP checksum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Datagram {
    /// The source address and port.
    pub source: (u32, u16),
    /// The destination address and port.
    pub destination: (u32, u16),
    /// The top three bits of the DSCP.
    pub class: u8,
    /// The time to live.
    pub ttl: u8,
    /// The identification field, which a packet that is never fragmented may use freely (RFC 6864).
    pub id: u16,
}

impl Datagram {
    /// The length in bytes of the IPv4 and UDP headers together.
    pub const LEN: usize = MIN_HEADER_LEN + UDP_LEN;

    /// Writes the headers of a datagram that fills `packet`.
    #[inline]
    pub fn emit(&self, packet: &mut [u8]) {
        self.emit_with_ecn(ip::NOT_ECT, packet);
    }

    /// Does what [`Self::emit`] does, with this `ecn` field.
    #[inline]
    pub fn emit_with_ecn(&self, ecn: u8, packet: &mut [u8]) {
        let start = u32::from(PLAIN) << 24 | u32::from(self.class << 5 | ecn) << 16;
        let mut words = [
            start | u32::from(packet.len() as u16),
            u32::from(self.id) << 16 | DONT_FRAGMENT,
            u32::from(self.ttl) << 24 | u32::from(UDP) << 16,
            self.source.0,
            self.destination.0,
        ];
        // Summing the bytes that were just written would stall on them.
        words[2] |= u32::from(!checksum::fold(words.iter().copied().map(u64::from).sum()));
        let (header, payload) = packet.split_at_mut(MIN_HEADER_LEN);
        header.copy_from_slice(words.map(u32::to_be_bytes).as_flattened());
        ip::emit_udp(payload, self.source.1, self.destination.1);
    }
}
