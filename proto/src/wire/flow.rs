//! The packets of reliable flows, which adapters make themselves. They are UDP to RoCE's port.
//!
//! ```text
//! IP | UDP | the common header | the transport's header | payload, or an ACK's congestion feedback
//! ```
//!
//! The common header belongs to the adapter. It names the flow separately from the UDP source port, which is the ECMP
//! entropy. The IP identification holds its serial number, so that all headers are about as short as those of RoCEv2.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::filler;
use super::ip::{self, Packet, UDP_LEN};
use super::original::Original;
use super::udp::Datagram;
use crate::random::mix;
use crate::{FlowId, Time};

/// The UDP destination port of all packets of flows.
pub const PORT: u16 = 4791;
/// The first byte of the common header. The packets of version 1 started with their kind, 0 to 4.
pub const VERSION: u8 = 0x20;
/// The bytes before the transport's header, from the IP header on.
pub const COMMON_LEN: usize = Datagram::LEN + size_of::<Raw>();
/// The bytes before the payload under go-back-N. Loads and ideal FCTs count these for every transport.
pub const HEADERS_LEN: usize = COMMON_LEN + 4;
/// The longest header that a transport may have.
pub const LONGEST_TRANSPORT_HEADER: usize = 128;
/// The most transports that one fabric can have.
pub const MOST_TRANSPORTS: usize = 16;

/// The bits of a flow's number. The label has the rest of five bytes.
pub const FLOW_BITS: u32 = 25;
/// The most labels that one fabric can have.
pub const MOST_LABELS: usize = 1 << (40 - FLOW_BITS);

/// The timestamp has 48 bits of nanoseconds, which wrap after 78 hours.
pub const TIMESTAMP_MASK: u64 = (1 << 48) - 1;

/// The kind of a flow's packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Payload from the sender.
    Data,
    /// Payload for which congestion control wants an ACK.
    DataAsking,
    /// The headers of a data packet whose payload a router has cut off.
    Trimmed,
    /// A message of the transport from the sender, such as a probe.
    ToReceiver,
    /// A message of the transport from the receiver that acknowledges no data packet, such as a grant.
    ToSender,
    /// The receiver's ACK for a data packet. It echoes that packet's timestamp.
    Ack,
    /// An ACK that also echoes an ECN mark. Under DCQCN it is the CNP.
    MarkedAck,
    /// As [`Self::Trimmed`], but by the last router of the path.
    TrimmedLast,
}

impl Kind {
    const ALL: [Self; 8] = [
        Self::Data,
        Self::DataAsking,
        Self::Trimmed,
        Self::ToReceiver,
        Self::ToSender,
        Self::Ack,
        Self::MarkedAck,
        Self::TrimmedLast,
    ];

    /// Returns whether a router has cut the packet's payload off.
    #[inline]
    pub fn is_trimmed(self) -> bool {
        matches!(self, Self::Trimmed | Self::TrimmedLast)
    }

    /// Returns whether the packet carries payload.
    #[inline]
    pub fn is_data(self) -> bool {
        matches!(self, Self::Data | Self::DataAsking)
    }

    /// Returns whether the packet goes from the flow's receiver to its sender.
    #[inline]
    pub fn is_for_sender(self) -> bool {
        matches!(self, Self::ToSender | Self::Ack | Self::MarkedAck)
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    version: u8,
    /// The kind in the high four bits, and the transport's number in the low four.
    kind: u8,
    transport_header_len: u8,
    label_and_flow: [u8; 5],
    timestamp: [u8; 6],
}

/// The headers that follow UDP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    /// The kind of the packet.
    pub kind: Kind,
    /// The number of the flow's transport in the fabric's tables.
    pub transport: u8,
    /// The number of the traffic for which the packet is counted.
    pub label: u16,
    /// The packet's flow.
    pub flow: FlowId,
    /// The count of the flow's data packets so far, retransmissions included. It wraps, and serves only measurement.
    pub serial: u16,
    /// When the data packet left its adapter, in wrapping nanoseconds. See [`Self::age`].
    pub timestamp: u64,
    /// The transport's own header.
    pub transport_header: &'a [u8],
}

impl<'a> Header<'a> {
    /// Returns the headers of a flow's packet, and the bytes that follow them.
    #[inline]
    pub fn parse(packet: &Packet<'a>) -> Option<(Self, &'a [u8])> {
        packet.ports().filter(|&(_, to)| to == PORT && packet.protocol() == ip::UDP)?;
        let (header, rest) = Self::parse_udp_payload(packet.payload().get(UDP_LEN..)?)?;
        Some((Self { serial: packet.id(), ..header }, rest))
    }

    /// Returns the headers of a packet whose INT and shims have been peeled off, if it is a flow's.
    #[inline(never)]
    pub fn of_original(packet: &Original<'a>) -> Option<Self> {
        packet.ports().filter(|&[_, to]| to == PORT && packet.protocol == ip::UDP)?;
        let (header, _) = Self::parse_udp_payload(packet.payload.get(UDP_LEN..)?)?;
        Some(Self { serial: packet.id, ..header })
    }

    /// Returns a flow's headers and the bytes after them, like [`Self::parse`], from the bytes that follow the UDP
    /// header. Those lack the serial number, which is given as 0.
    #[inline]
    pub fn parse_udp_payload(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (raw, rest) =
            Raw::ref_from_prefix(bytes).ok().filter(|(raw, _)| raw.version == VERSION)?;
        let (transport_header, rest) = rest.split_at_checked(raw.transport_header_len.into())?;
        let [a, b, c, d, e] = raw.label_and_flow;
        let both = u64::from_be_bytes([0, 0, 0, a, b, c, d, e]);
        let [a, b, c, d, e, f] = raw.timestamp;
        let header = Self {
            kind: *Kind::ALL.get(usize::from(raw.kind >> 4))?,
            transport: raw.kind & 15,
            label: (both >> FLOW_BITS) as u16,
            flow: FlowId(both as u32 % (1 << FLOW_BITS)),
            serial: 0,
            timestamp: u64::from_be_bytes([0, 0, a, b, c, d, e, f]),
            transport_header,
        };
        Some((header, rest))
    }

    /// Returns the bytes of all headers, from the IP header on.
    #[inline]
    pub fn packet_headers_len(&self) -> usize {
        COMMON_LEN + self.transport_header.len()
    }

    /// Returns the time from the timestamp until `now`.
    #[inline]
    pub fn age(&self, now: Time) -> Time {
        Time::nanos(now.as_nanos().wrapping_sub(self.timestamp) & TIMESTAMP_MASK)
    }

    /// Writes all headers of `packet`, and returns the bytes that follow them.
    #[inline]
    pub fn emit<'p>(&self, datagram: Datagram, packet: &'p mut [u8]) -> &'p mut [u8] {
        let ecn = if self.kind.is_data() { ip::ECT } else { ip::NOT_ECT };
        Datagram { id: self.serial, ..datagram }.emit_with_ecn(ecn, packet);
        let [_, _, _, label_and_flow @ ..] =
            (u64::from(self.label) << FLOW_BITS | u64::from(self.flow.0)).to_be_bytes();
        let [_, _, timestamp @ ..] = self.timestamp.to_be_bytes();
        let raw = Raw {
            version: VERSION,
            kind: (self.kind as u8) << 4 | self.transport,
            transport_header_len: self.transport_header.len() as u8,
            label_and_flow,
            timestamp,
        };
        let (headers, rest) = packet.split_at_mut(self.packet_headers_len());
        headers[Datagram::LEN..COMMON_LEN].copy_from_slice(raw.as_bytes());
        headers[COMMON_LEN..].copy_from_slice(self.transport_header);
        rest
    }

    /// Returns the key of the payload that belongs to this header.
    #[inline]
    fn key(&self) -> u64 {
        let packet = u64::from(self.flow.0) << 32 | u64::from(self.serial);
        mix(self.timestamp & TIMESTAMP_MASK, packet)
    }

    /// Writes the `payload` that belongs to this header.
    #[inline]
    pub fn fill(&self, payload: &mut [u8]) {
        filler::fill(self.key(), payload);
    }

    /// Returns whether `payload` is what [`Self::fill`] wrote.
    #[inline]
    pub fn is_intact(&self, payload: &[u8]) -> bool {
        filler::is_intact(self.key(), payload)
    }
}

/// Cuts the payload off a data packet, whose own UDP header starts at `udp_at`, behind any INT and shims.
/// Returns the packet's new length, or `None` if it is no data packet of a flow.
pub fn trim(packet: &mut [u8], udp_at: usize, is_last_hop: bool) -> Option<usize> {
    let (header, _) = Header::parse_udp_payload(packet.get(udp_at + UDP_LEN..)?)?;
    let len = udp_at + UDP_LEN + size_of::<Raw>() + header.transport_header.len();
    let kind = if is_last_hop { Kind::TrimmedLast } else { Kind::Trimmed };
    let kind = header.kind.is_data().then_some((kind as u8) << 4 | header.transport)?;
    let has_int = udp_at > ip::Shape::with(packet[0], |shape| shape.len)
        && Packet::parse(packet)?.protocol() == ip::UDP;
    packet[udp_at + UDP_LEN + 1] = kind;
    ip::Shape::with(packet[0], |shape| {
        shape.refit(packet, len, None);
        for at in [udp_at].into_iter().chain(has_int.then_some(shape.len)) {
            packet[at + 4..at + 6].copy_from_slice(&((len - at) as u16).to_be_bytes());
        }
    });
    Some(len)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: Header = Header {
        kind: Kind::DataAsking,
        transport: 3,
        label: 2,
        flow: FlowId(3),
        serial: 5,
        timestamp: 6,
        transport_header: &[7, 8],
    };

    fn packet() -> Vec<u8> {
        let mut packet = vec![0; HEADER.packet_headers_len() + 21];
        let datagram =
            Datagram { source: (1, 10_000), destination: (2, PORT), class: 3, ttl: 64, id: 0 };
        HEADER.fill(HEADER.emit(datagram, &mut packet));
        packet
    }

    #[test]
    fn any_wrong_byte_of_the_payload_is_found() {
        let packet = packet();
        assert_eq!(packet[28..44], [0x20, 0x13, 2, 0, 4, 0, 0, 3, 0, 0, 0, 0, 0, 6, 7, 8]);
        let (read, payload) = Header::parse(&Packet::parse(&packet).unwrap()).unwrap();
        assert!(read == HEADER && payload.len() == 21 && read.is_intact(payload));
        for at in 0..payload.len() {
            let mut damaged = payload.to_vec();
            damaged[at] ^= 4;
            assert!(!read.is_intact(&damaged));
        }
    }

    #[test]
    fn a_trimmed_packet_keeps_its_headers_and_is_not_trimmed_again() {
        let mut packet = packet();
        assert_eq!(trim(&mut packet, 20, false), Some(44));
        let read = Header::parse(&Packet::parse(&packet).unwrap());
        assert_eq!(read, Some((Header { kind: Kind::Trimmed, ..HEADER }, &[][..])));
        assert_eq!(trim(&mut packet, 20, false), None);
    }
}
