//! The shim of end-to-end repair (FEC). It stands between a packet's IP header and its payload, from one adapter to the
//! other, under a protocol number for experiments (RFC 3692).
//!
//! If the packet has INT, the INT headers come before the shim.

use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::ip::{self, Header, Packet, Shape};
use super::ipv4;
use crate::{HostId, address};

/// The IP protocol that marks the shim of repair.
pub const PROTOCOL: u8 = 253;
/// The bytes that the shim adds to a host's packet.
pub const SHIM_LEN: usize = size_of::<Raw>();
/// The bytes by which a repair packet is longer than the longest packet of its segment.
pub const MAX_OVERHEAD: usize = ipv4::MIN_HEADER_LEN + SHIM_LEN;
/// The most packets in a segment.
pub const MAX_PACKETS: usize = 64;
/// The most repair packets that follow one segment.
pub const MAX_ROWS: usize = 15;
/// The first of the four kinds of shim. The kind takes the two high bits of the `place` byte.
const DATA: u8 = 0;
const REPAIR: u8 = 1;
const REPORT: u8 = 2;
const CONGESTED_DATA: u8 = 3;
/// The modulus at which sequence numbers wrap.
pub const SEQUENCES: u16 = 1 << 12;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    flow_hash: U16,
    segment_or_loss: U16,
    /// The kind in two bits, then the index or row.
    place: u8,
    protocol_or_count: u8,
    /// The rows in four bits, then the sequence number.
    counts: U16,
}

/// The role of a packet in its segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// A data packet from a host.
    Data {
        /// The packet's position in its segment, below [`MAX_PACKETS`].
        index: u8,
        /// Whether a router has queued the packet in a nearly full buffer.
        met_congestion: bool,
    },
    /// A repair packet: a combination of all data packets of the segment.
    Repair {
        /// The combination's row, below the segment's `rows`.
        row: u8,
        /// The final number of data packets in the segment.
        count: u8,
    },
}

/// The flow and segment that a packet belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The hash of the packet's flow, by which routers choose a path (ECMP).
    pub flow_hash: u16,
    /// The number of the packet's segment among those between its two hosts, in its class. It wraps.
    pub segment: u16,
    /// In a data packet, the most repair packets that may follow the segment. In a repair packet, how many do follow.
    /// If this is 0, the packet is in no segment, and comes after all segments with a lower number.
    pub rows: u8,
    /// The packet's number among the packets of its flow, by which loss is measured.
    pub sequence: u16,
}

/// The contents of one repair shim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shim {
    /// The shim on a data or repair packet of a segment.
    Packet(Place, Part),
    /// A report back to the sender: the share of its packets that is lost, in 65,536ths.
    Report(u16),
}

impl Shim {
    /// Reads the shim of a packet without INT.
    #[inline]
    pub fn parse(packet: &Packet) -> Option<Self> {
        let (raw, _) = Raw::ref_from_prefix(packet.payload())
            .ok()
            .filter(|_| packet.protocol() == PROTOCOL)?;
        let (index, count, counts) = (raw.place & 0x3f, raw.protocol_or_count, raw.counts.get());
        let place = Place {
            flow_hash: raw.flow_hash.get(),
            segment: raw.segment_or_loss.get(),
            rows: (counts / SEQUENCES) as u8,
            sequence: counts % SEQUENCES,
        };
        match raw.place >> 6 {
            kind @ (DATA | CONGESTED_DATA) => {
                let met_congestion = kind == CONGESTED_DATA;
                Some(Self::Packet(place, Part::Data { index, met_congestion }))
            }
            REPAIR if index < place.rows && (1..=MAX_PACKETS).contains(&count.into()) => {
                Some(Self::Packet(place, Part::Repair { row: index, count }))
            }
            REPORT => Some(Self::Report(place.segment)),
            _ => None,
        }
    }

    /// Returns the hash by which routers choose a path for the shim's packet.
    #[inline]
    pub fn flow_hash(&self) -> u16 {
        match self {
            Self::Packet(place, _) => place.flow_hash,
            Self::Report(_) => u16::MAX,
        }
    }

    fn raw(&self, protocol: u8) -> Raw {
        let (Place { segment, rows, sequence, .. }, place, protocol_or_count) = match *self {
            Self::Packet(place, Part::Data { index, met_congestion }) => {
                let kind = if met_congestion { CONGESTED_DATA } else { DATA };
                (place, kind << 6 | index, protocol)
            }
            Self::Packet(place, Part::Repair { row, count }) => (place, REPAIR << 6 | row, count),
            Self::Report(loss) => (Place { segment: loss, ..Place::default() }, REPORT << 6, 0),
        };
        Raw {
            flow_hash: self.flow_hash().into(),
            segment_or_loss: segment.into(),
            place,
            protocol_or_count,
            counts: (u16::from(rows) * SEQUENCES + sequence % SEQUENCES).into(),
        }
    }

    /// Puts the shim into a host's packet. `buffer` is [`SHIM_LEN`] bytes of room, then a parsed packet.
    pub fn insert(&self, buffer: &mut [u8]) {
        Shape::with(buffer[SHIM_LEN], |shape| {
            let (len, start) = (buffer.len(), &mut buffer[..shape.len + SHIM_LEN]);
            start.copy_within(SHIM_LEN.., 0);
            let raw = self.raw(shape.refit(start, len, Some(PROTOCOL)));
            start[shape.len..].copy_from_slice(raw.as_bytes());
        });
    }

    /// Writes a repair packet or a loss report into `packet`, which has [`MAX_OVERHEAD`] bytes more than `payload`.
    pub fn emit(
        &self,
        hosts: [HostId; 2],
        class: u8,
        marks: ip::Marks,
        payload: &[u8],
        packet: &mut [u8],
    ) {
        let addresses = hosts.map(|host| address::of_host(host).into());
        let rest = Header { addresses, protocol: PROTOCOL, class, ttl: 0 }.emit(packet);
        rest[..SHIM_LEN].copy_from_slice(self.raw(0).as_bytes());
        rest[SHIM_LEN..].copy_from_slice(payload);
        marks.put(packet);
    }
}

/// Returns the protocol of the host's packet behind the shim that starts `payload`, or `None` for a repair packet or a
/// loss report.
#[inline]
pub(super) fn inner_protocol(payload: &[u8]) -> Option<u8> {
    let (raw, _) = Raw::ref_from_prefix(payload).ok()?;
    matches!(raw.place >> 6, DATA | CONGESTED_DATA).then_some(raw.protocol_or_count)
}

/// Notes in the shim that starts `payload` that its packet has met congestion, if that is a host's packet.
pub fn mark_congested(payload: &mut [u8]) {
    if let Ok((raw, _)) = Raw::mut_from_prefix(payload)
        && raw.place >> 6 == DATA
    {
        raw.place |= CONGESTED_DATA << 6;
    }
}

/// Takes the shim out of a host's packet that has no padding. Returns the bytes by which the packet's start has moved:
/// [`SHIM_LEN`], or 0 for any other packet.
pub fn remove(packet: &mut [u8]) -> usize {
    let Some(Shim::Packet(_, Part::Data { .. })) =
        Packet::parse(packet).as_ref().and_then(Shim::parse)
    else {
        return 0;
    };
    Shape::with(packet[0], |shape| {
        let protocol =
            Raw::ref_from_prefix(&packet[shape.len..]).ok().map(|(raw, _)| raw.protocol_or_count);
        packet.copy_within(..shape.len, SHIM_LEN);
        let original = &mut packet[SHIM_LEN..];
        shape.refit(original, original.len(), protocol);
    });
    SHIM_LEN
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::ip::tests::packet;
    use crate::wire::testing::{damaged, seeded};

    const PLACE: Place = Place { flow_hash: 0xc102, segment: 0x0304, rows: 5, sequence: 0x678 };

    fn with_shim(v6: bool) -> Vec<u8> {
        let mut buffer = [&[0; SHIM_LEN], &packet(v6, ip::TCP, &[], 100)[..]].concat();
        Shim::Packet(PLACE, Part::Data { index: 9, met_congestion: false }).insert(&mut buffer);
        buffer
    }

    #[test]
    fn a_packet_comes_out_as_it_went_in() {
        for v6 in [false, true] {
            let mut buffer = with_shim(v6);
            let parsed = Packet::parse(&buffer).unwrap();
            assert_eq!(parsed.payload()[..SHIM_LEN], [0xc1, 2, 3, 4, 9, ip::TCP, 0x56, 0x78]);
            assert_eq!(
                Shim::parse(&parsed),
                Some(Shim::Packet(PLACE, Part::Data { index: 9, met_congestion: false }))
            );
            assert_eq!(
                (remove(&mut buffer), &buffer[SHIM_LEN..]),
                (SHIM_LEN, &packet(v6, ip::TCP, &[], 100)[..])
            );
        }
    }

    #[test]
    fn an_adapter_s_own_packets_read_back_and_keep_their_shim() {
        for shim in [Shim::Packet(PLACE, Part::Repair { row: 4, count: 64 }), Shim::Report(1311)] {
            let mut buffer = [0; MAX_OVERHEAD + 3];
            shim.emit([0, 1].map(HostId::new), 3, ip::Marks::new(9), b"sum", &mut buffer);
            let parsed = Packet::parse(&buffer).unwrap();
            assert_eq!((Shim::parse(&parsed), parsed.ttl(), parsed.class()), (Some(shim), 9, 3));
            assert!(buffer.ends_with(b"sum") && remove(&mut buffer) == 0);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn damage_causes_no_panic(mut bytes in damaged(with_shim(true))) {
            let moved = remove(&mut bytes);
            prop_assert!(moved == 0 || Packet::parse(&bytes[moved..]).is_some());
        }
    }
}
