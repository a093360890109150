//! UDP datagrams over IPv4.

use std::net::Ipv4Addr;

use super::ip::{self, Header, UDP, UDP_LEN};
use super::ipv4::MIN_HEADER_LEN;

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
    pub fn emit(&self, packet: &mut [u8]) {
        let addresses =
            [self.source.0, self.destination.0].map(|bits| Ipv4Addr::from_bits(bits).into());
        let header = Header { addresses, protocol: UDP, class: self.class, ttl: self.ttl };
        ip::emit_udp(header.emit_with_id(self.id, packet), self.source.1, self.destination.1);
    }
}
