//! The packets of the reliable transport, which adapters make themselves. They are UDP to RoCE's port.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::ip::{self, Packet, UDP_LEN};
use super::ipv4::Datagram;
use crate::random::mix;
use crate::{HostId, Time, address};

/// The UDP port to which all go.
pub const PORT: u16 = 4791;
/// What a packet has before its payload, from the IP header on.
pub const HEADERS_LEN: usize = Datagram::LEN + size_of::<Raw>();

/// What a packet is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Part of a flow.
    #[default]
    Data,
    /// The same, to be acknowledged.
    Asking,
    /// All before its sequence number has come.
    Ack,
    /// The same, and a later one has come too.
    Nak,
    /// It has no payload, and asks whether all before its sequence number has come.
    Probe,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    kind: u8,
    pass: u8,
    label: U16,
    flow: U32,
    sequence: U32,
    serial: U32,
    sent: U64,
}

/// What follows the UDP header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// What it is.
    pub kind: Kind,
    /// The times that its source has gone back. It wraps.
    pub pass: u8,
    /// The traffic for which it is counted.
    pub label: u16,
    /// The number of its flow in the whole fabric.
    pub flow: u32,
    /// The packet's place in the flow. It wraps.
    pub sequence: u32,
    /// Its place among all that were sent for the flow, again or not. It wraps.
    pub serial: u32,
    /// When it left.
    pub sent: Time,
}

impl Header {
    /// Reads a packet's, and gives its payload too.
    #[inline]
    pub fn parse<'a>(packet: &Packet<'a>) -> Option<(Self, &'a [u8])> {
        packet.ports().filter(|ports| ports.1 == PORT && packet.protocol() == ip::UDP)?;
        Self::parse_payload(packet.payload().get(UDP_LEN..)?)
    }

    /// The same, from what follows the UDP header.
    #[inline]
    pub fn parse_payload(payload: &[u8]) -> Option<(Self, &[u8])> {
        let (raw, payload) = Raw::ref_from_prefix(payload).ok()?;
        let header = Self {
            kind: *[Kind::Data, Kind::Asking, Kind::Ack, Kind::Nak, Kind::Probe]
                .get(usize::from(raw.kind))?,
            pass: raw.pass,
            label: raw.label.get(),
            flow: raw.flow.get(),
            sequence: raw.sequence.get(),
            serial: raw.serial.get(),
            sent: Time::nanos(raw.sent.get()),
        };
        Some((header, payload))
    }

    /// Whether it is part of a flow.
    #[inline]
    pub fn is_data(&self) -> bool {
        matches!(self.kind, Kind::Data | Kind::Asking)
    }

    /// Whether it is an ACK or a NAK.
    pub fn is_ack(&self) -> bool {
        matches!(self.kind, Kind::Ack | Kind::Nak)
    }

    /// The word of payload with each index. It follows from the header, so a receiver can check every byte.
    #[inline]
    fn filler(&self) -> impl Fn(usize) -> [u8; 8] + use<> {
        let key = mix(self.sent.as_nanos(), u64::from(self.flow) << 32 | u64::from(self.sequence));
        move |index| key.wrapping_add(index as u64).to_le_bytes()
    }

    /// Fills a whole packet between these `ends`, from this UDP `port`.
    #[inline]
    pub fn emit(&self, ends: [HostId; 2], port: u16, [class, ttl]: [u8; 2], packet: &mut [u8]) {
        let [from, to] = ends.map(|host| address::of_host(host).to_bits());
        Datagram { source: (from, port), destination: (to, PORT), class, ttl }.emit(packet);
        let raw = Raw {
            kind: self.kind as u8,
            pass: self.pass,
            label: self.label.into(),
            flow: self.flow.into(),
            sequence: self.sequence.into(),
            serial: self.serial.into(),
            sent: self.sent.as_nanos().into(),
        };
        packet[Datagram::LEN..HEADERS_LEN].copy_from_slice(raw.as_bytes());
        let (filler, (words, tail)) = (self.filler(), packet[HEADERS_LEN..].as_chunks_mut());
        words.iter_mut().enumerate().for_each(|(index, word)| *word = filler(index));
        tail.copy_from_slice(&filler(words.len())[..tail.len()]);
    }

    /// Whether `payload` is what was sent with it.
    #[inline]
    pub fn is_intact(&self, payload: &[u8]) -> bool {
        let (filler, (words, tail)) = (self.filler(), payload.as_chunks());
        let differs = |(index, word): (usize, &[u8; 8])| {
            u64::from_ne_bytes(*word) ^ u64::from_ne_bytes(filler(index))
        };
        words.iter().enumerate().map(differs).fold(0, |all, one| all | one) == 0
            && *tail == filler(words.len())[..tail.len()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_of_the_payload_is_found() {
        let sent = Time::nanos(6);
        let header =
            Header { kind: Kind::Asking, pass: 1, label: 2, flow: 3, sequence: 4, serial: 5, sent };
        let mut packet = [0; HEADERS_LEN + 21];
        header.emit([0, 1].map(HostId::new), 10_000, [3, 64], &mut packet);
        assert_eq!(
            packet[28..52],
            [1, 1, 0, 2, 0, 0, 0, 3, 0, 0, 0, 4, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0, 6]
        );
        let (read, payload) = Header::parse(&Packet::parse(&packet).unwrap()).unwrap();
        assert!(read == header && payload.len() == 21 && read.is_intact(payload));
        for at in 0..payload.len() {
            let mut damaged = payload.to_vec();
            damaged[at] ^= 4;
            assert!(!read.is_intact(&damaged));
        }
    }
}
