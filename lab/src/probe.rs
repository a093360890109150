//! The datagrams of generated traffic.
//!
//! The payload is a sequence number, the time at which the packet was due, and filler that follows
//! from those, the stream and both hosts. So the receiver can check every byte. There is no UDP
//! checksum: a damaged packet must reach that check, not be dropped unseen by the kernel.

use std::net::SocketAddrV4;
use xorfabric_proto::wire::filler;

use xorfabric_proto::random::mix;
use xorfabric_proto::wire::flow;
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::wire::udp::Datagram;
use xorfabric_proto::{HostId, Time, address};

/// The most streams in a scenario. Each stream has its own pair of UDP ports.
pub(crate) const MAX_STREAMS: usize = 10_000;
const FIRST_SOURCE_PORT: usize = 10_000;
const FIRST_DESTINATION_PORT: usize = FIRST_SOURCE_PORT + MAX_STREAMS;
const HEADER_LEN: usize = 16;
/// The IP bytes of a probe before its filler.
pub(crate) const HEADERS_LEN: usize = Datagram::LEN + HEADER_LEN;
/// The IP bytes of the smallest probe. It has two bytes of filler, and just fills the shortest Ethernet frame.
pub(crate) const MIN_SIZE: usize = HEADERS_LEN + 2;

/// One packet of generated traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Probe {
    pub(crate) stream: usize,
    pub(crate) from: HostId,
    pub(crate) to: HostId,
    /// The packet's number among all of this stream's packets from `from`, to any destination.
    pub(crate) sequence: u64,
    /// When the packet is due to be sent, counted from the start of the traffic.
    pub(crate) due: Time,
}

/// Returns the source address of a stream's packets on `host`. The port is fixed, so that ECMP picks the same paths in
/// every run with one seed, live or simulated.
pub(crate) fn source(stream: usize, host: HostId) -> SocketAddrV4 {
    SocketAddrV4::new(address::of_host(host), (FIRST_SOURCE_PORT + stream) as u16)
}

pub(crate) fn destination(stream: usize, host: HostId) -> SocketAddrV4 {
    SocketAddrV4::new(address::of_host(host), (FIRST_DESTINATION_PORT + stream) as u16)
}

/// Returns the stream to which an IP packet belongs, if the packet is a probe.
pub(crate) fn stream_of(packet: &[u8]) -> Option<usize> {
    let packet = Packet::parse(packet).filter(|packet| packet.protocol() == ip::UDP)?;
    stream_at(packet.ports()?.into())
}

/// Returns the number of the traffic to which an IP packet belongs, if it is a probe or a data packet of a flow.
pub(crate) fn label(packet: &[u8]) -> Option<usize> {
    let of_flow =
        || flow::Header::parse(&Packet::parse(packet)?).filter(|(header, _)| header.kind.is_data());
    stream_of(packet).or_else(|| Some(of_flow()?.0.label.into()))
}

pub(crate) fn sequence_of(payload: &[u8]) -> Option<u64> {
    payload.first_chunk().copied().map(u64::from_be_bytes)
}

/// Returns the stream that has these source and destination ports.
pub(crate) fn stream_at([source, destination]: [u16; 2]) -> Option<usize> {
    usize::from(destination)
        .checked_sub(FIRST_DESTINATION_PORT)
        .filter(|stream| FIRST_SOURCE_PORT + stream == usize::from(source))
}

impl Probe {
    /// Returns the key of the probe's filler.
    fn key(&self) -> u64 {
        let who =
            (self.stream as u64) << 32 | (self.from.index() as u64) << 16 | self.to.index() as u64;
        mix(mix(mix(0, who), self.sequence), self.due.as_nanos())
    }

    /// Writes the probe as a UDP payload.
    pub(crate) fn emit_payload(&self, payload: &mut [u8]) {
        self.emit_header(payload);
        filler::fill(self.key(), &mut payload[HEADER_LEN..]);
    }

    fn emit_header(&self, payload: &mut [u8]) {
        payload[..HEADER_LEN].copy_from_slice(
            [self.sequence, self.due.as_nanos()].map(u64::to_be_bytes).as_flattened(),
        );
    }

    /// Writes the probe as a whole IP packet, as a host's kernel would.
    pub(crate) fn emit_packet(&self, class: u8, ttl: u8, packet: &mut [u8]) {
        self.emit_headers(class, ttl, packet);
        filler::fill(self.key(), &mut packet[HEADERS_LEN..]);
    }

    /// Writes the first [`HEADERS_LEN`] bytes of the probe's IP packet, and so no filler.
    pub(crate) fn emit_headers(&self, class: u8, ttl: u8, packet: &mut [u8]) {
        let ends = [source(self.stream, self.from), destination(self.stream, self.to)];
        let [source, destination] = ends.map(|end| (end.ip().to_bits(), end.port()));
        Datagram { source, destination, class, ttl, id: 0 }.emit(packet);
        self.emit_header(&mut packet[Datagram::LEN..]);
    }

    /// Parses a UDP payload that `to` got from `from`. Returns `None` if any byte is wrong.
    pub(crate) fn parse(stream: usize, from: HostId, to: HostId, payload: &[u8]) -> Option<Self> {
        Self::parse_header(stream, from, to, payload)
            .filter(|probe| filler::is_intact(probe.key(), &payload[HEADER_LEN..]))
    }

    /// Does what [`Self::parse`] does, for a probe without filler.
    pub(crate) fn parse_header(
        stream: usize,
        from: HostId,
        to: HostId,
        payload: &[u8],
    ) -> Option<Self> {
        let (sequence, rest) = payload.split_first_chunk()?;
        let due = rest.first_chunk()?;
        let (sequence, due) =
            (u64::from_be_bytes(*sequence), Time::nanos(u64::from_be_bytes(*due)));
        Some(Self { stream, from, to, sequence, due })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_bit_or_host_is_noticed() {
        let (from, to) = (HostId::new(1), HostId::new(2));
        let probe = Probe { stream: 3, from, to, sequence: 4, due: Time::nanos(5) };
        for size in [MIN_SIZE, 100] {
            let mut packet = vec![0; size];
            probe.emit_packet(0, 64, &mut packet);
            assert_eq!(stream_of(&packet), Some(3));
            let payload = &mut packet[Datagram::LEN..];
            assert_eq!(Probe::parse(3, from, to, payload), Some(probe));
            assert_eq!(Probe::parse(3, from, from, payload), None);
            for bit in 0..payload.len() * 8 {
                payload[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(Probe::parse(3, from, to, payload), None, "bit {bit}");
                payload[bit / 8] ^= 1 << (bit % 8);
            }
        }
    }
}
