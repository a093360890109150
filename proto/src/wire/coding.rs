//! The messages with which routers drain a queue, under our own EtherType.
//!
//! Each starts with a version and a kind. `docs/coding.md` says how they work together.

use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::own::{ACK, CODED, FOLLOWER, PREFIX_LEN, PROBE, RECOVERY, SETTLE, VERSION};
use crate::{Lane, LaneSet, PortId, RouterId};

/// The most packets in a group.
pub const MAX_GROUP: usize = 8;
/// The most decoding paths around a link.
pub const MAX_PATHS: usize = 4;
/// The most that a message adds to the packet it carries.
pub const MAX_OVERHEAD: usize = PREFIX_LEN + size_of::<RawRoute>() + size_of::<RawPiece>();

const XOR: u8 = 1;
const PROTECTED: u8 = 2;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawPiece {
    router: U16,
    port: U16,
    group: U32,
    lane: u8,
    flags: u8,
    count: u8,
    index: u8,
    len: U16,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawRoute {
    label: U16,
    sequence: U32,
    spare_kbps: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawAck {
    paths: [[U32; 2]; MAX_PATHS],
    released: [U32; Lane::COUNT],
    backed_up: u8,
}

/// The place of one packet in its group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// The congested router and its port.
    pub origin: (RouterId, PortId),
    /// The lane whose queue was drained.
    pub lane: Lane,
    /// The group's number on that port and lane. It wraps.
    pub group: u32,
    /// Whether the group's coded piece is an XOR; under `detour` it is not.
    pub xor: bool,
    /// Whether every packet of the group takes a decoding path, so that the XOR is to spare.
    pub protected: bool,
    /// The packets in the group, 2 to [`MAX_GROUP`].
    pub count: u8,
    /// This packet's position in the queue's order, below `count`.
    pub index: u8,
    /// The length of what follows the header.
    pub len: usize,
}

/// What a frame on a decoding path carries for the routers along it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The path's label at the router that receives the frame.
    pub label: u16,
    /// The frame's number on its path. It wraps.
    pub sequence: u32,
    /// The least capacity that the classes leave free on the links so far, in kbit/s.
    pub spare_kbps: u32,
}

/// What a decoder has seen. Each says all that is known, so a lost one does no harm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ack {
    /// For each path, the `sequence` and `spare_kbps` of the newest frame on it.
    pub paths: [(u32, u32); MAX_PATHS],
    /// For each lane, the number of the first group that has not been released.
    pub released: [u32; Lane::COUNT],
    /// The lanes whose packets pile up in the decoder's router. Draining would only add to that.
    pub backed_up: LaneSet,
}

/// One message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Message {
    /// The group's longest packet, XORed with all the others, on the congested link.
    Coded(Piece),
    /// One of the other packets, unchanged, on a decoding path.
    Recovery(Route, Piece),
    /// An uncoded packet on the congested link, which must not overtake earlier groups.
    Follower {
        /// The number of the first group that it precedes.
        next_group: u32,
        /// The packet's length.
        len: usize,
    },
    /// A test of a decoding path.
    Probe(Route),
    /// From the decoder, back over the congested link.
    Ack(Ack),
    /// To the decoder: for each lane, no more will come of the groups before this number.
    Settle([u32; Lane::COUNT]),
}

impl Message {
    /// Reads a frame's payload. The packet that the message carries is then known to be there.
    #[inline]
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (&[VERSION, kind], body) = payload.split_first_chunk()? else { return None };
        Some(match kind {
            CODED => Self::Coded(Piece::parse(body)?),
            RECOVERY => {
                let (route, rest) = RawRoute::ref_from_prefix(body).ok()?;
                Self::Recovery(route.value(), Piece::parse(rest)?)
            }
            FOLLOWER => {
                let (next_group, rest) = U32::read_from_prefix(body).ok()?;
                let (len, packet) = U16::read_from_prefix(rest).ok()?;
                let len = packet.get(..len.into())?.len();
                Self::Follower { next_group: next_group.get(), len }
            }
            PROBE => Self::Probe(RawRoute::ref_from_prefix(body).ok()?.0.value()),
            ACK => {
                let (raw, _) = RawAck::ref_from_prefix(body).ok()?;
                let paths = raw.paths.map(|[sequence, spare]| (sequence.get(), spare.get()));
                let backed_up = LaneSet::from_bits(raw.backed_up);
                Self::Ack(Ack { paths, released: raw.released.map(U32::get), backed_up })
            }
            SETTLE => {
                Self::Settle(<[U32; Lane::COUNT]>::read_from_prefix(body).ok()?.0.map(U32::get))
            }
            _ => return None,
        })
    }

    /// The length of the message without the packet that it carries.
    #[inline]
    pub fn header_len(&self) -> usize {
        PREFIX_LEN
            + match self {
                Self::Coded(_) => size_of::<RawPiece>(),
                Self::Recovery(..) => size_of::<RawRoute>() + size_of::<RawPiece>(),
                Self::Follower { .. } => size_of::<U32>() + size_of::<U16>(),
                Self::Probe(_) => size_of::<RawRoute>(),
                Self::Ack(_) => size_of::<RawAck>(),
                Self::Settle(_) => size_of::<[U32; Lane::COUNT]>(),
            }
    }

    /// The length of the packet that follows the header, if one does.
    #[inline]
    pub fn packet_len(&self) -> Option<usize> {
        match *self {
            Self::Coded(piece) | Self::Recovery(_, piece) => Some(piece.len),
            Self::Follower { len, .. } => Some(len),
            _ => None,
        }
    }

    /// Writes the header at the start of `payload`.
    #[inline]
    pub fn emit(&self, payload: &mut [u8]) {
        let mut put = |kind: u8, first: &[u8], second: &[u8]| {
            payload[..PREFIX_LEN].copy_from_slice(&[VERSION, kind]);
            payload[PREFIX_LEN..][..first.len()].copy_from_slice(first);
            payload[PREFIX_LEN + first.len()..][..second.len()].copy_from_slice(second);
        };
        match self {
            Self::Coded(piece) => put(CODED, piece.raw().as_bytes(), &[]),
            Self::Recovery(route, piece) => {
                put(RECOVERY, route.raw().as_bytes(), piece.raw().as_bytes());
            }
            Self::Follower { next_group, len } => {
                put(FOLLOWER, &next_group.to_be_bytes(), &(*len as u16).to_be_bytes());
            }
            Self::Probe(route) => put(PROBE, route.raw().as_bytes(), &[]),
            Self::Ack(ack) => {
                let raw = RawAck {
                    paths: ack.paths.map(|(sequence, spare)| [sequence.into(), spare.into()]),
                    released: ack.released.map(U32::new),
                    backed_up: ack.backed_up.bits(),
                };
                put(ACK, raw.as_bytes(), &[]);
            }
            Self::Settle(groups) => put(SETTLE, groups.map(U32::new).as_bytes(), &[]),
        }
    }
}

impl Piece {
    #[inline]
    fn parse(body: &[u8]) -> Option<Self> {
        let (raw, packet) = RawPiece::ref_from_prefix(body).ok()?;
        let valid = (2..=MAX_GROUP).contains(&raw.count.into())
            && raw.index < raw.count
            && usize::from(raw.lane) < Lane::COUNT
            && usize::from(raw.len) <= packet.len();
        valid.then(|| Self {
            origin: (RouterId::new(raw.router.into()), PortId::new(raw.port.into())),
            lane: Lane::new(raw.lane.into()),
            group: raw.group.get(),
            xor: raw.flags & XOR != 0,
            protected: raw.flags & (XOR | PROTECTED) == XOR | PROTECTED,
            count: raw.count,
            index: raw.index,
            len: raw.len.into(),
        })
    }

    #[inline]
    fn raw(&self) -> RawPiece {
        RawPiece {
            router: (self.origin.0.index() as u16).into(),
            port: (self.origin.1.index() as u16).into(),
            group: self.group.into(),
            lane: self.lane.index() as u8,
            flags: (XOR * u8::from(self.xor)) | (PROTECTED * u8::from(self.protected)),
            count: self.count,
            index: self.index,
            len: (self.len as u16).into(),
        }
    }
}

impl Route {
    /// Changes the route of a recovery packet or probe in place. Other payloads stay as they are.
    #[inline]
    pub fn update(payload: &mut [u8], change: impl FnOnce(&mut Self)) {
        if let [VERSION, RECOVERY | PROBE, body @ ..] = payload
            && let Ok((raw, _)) = RawRoute::mut_from_prefix(body)
        {
            let mut route = raw.value();
            change(&mut route);
            *raw = route.raw();
        }
    }

    #[inline]
    fn raw(&self) -> RawRoute {
        RawRoute {
            label: self.label.into(),
            sequence: self.sequence.into(),
            spare_kbps: self.spare_kbps.into(),
        }
    }
}

impl RawRoute {
    #[inline]
    fn value(&self) -> Route {
        Route {
            label: self.label.get(),
            sequence: self.sequence.get(),
            spare_kbps: self.spare_kbps.get(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::testing::{damaged, seeded};
    use proptest::prelude::*;

    fn examples() -> [Message; 6] {
        let origin = (RouterId::new(2), PortId::new(3));
        let piece = Piece {
            origin,
            lane: Lane::new(1),
            group: 0x0102_0304,
            xor: true,
            protected: true,
            count: 4,
            index: 2,
            len: 5,
        };
        let route = Route { label: 9, sequence: 77, spare_kbps: 100_000 };
        [
            Message::Coded(piece),
            Message::Recovery(route, piece),
            Message::Follower { next_group: 7, len: 5 },
            Message::Probe(route),
            Message::Ack(Ack {
                paths: [(1, 2), (3, 4), (5, 6), (7, 8)],
                released: [9; 8],
                backed_up: LaneSet::from_bits(5),
            }),
            Message::Settle([1, 2, 3, 4, 5, 6, 7, 8]),
        ]
    }

    fn bytes(message: &Message) -> Vec<u8> {
        let mut payload = vec![0; message.header_len() + message.packet_len().unwrap_or(0)];
        message.emit(&mut payload);
        payload
    }

    #[test]
    fn every_message_survives_the_wire_and_no_prefix_of_it_does() {
        for message in examples() {
            let mut payload = bytes(&message);
            assert_eq!(Message::parse(&payload), Some(message));
            assert!((0..payload.len()).all(|len| Message::parse(&payload[..len]).is_none()));
            payload[0] = VERSION + 1;
            assert_eq!(Message::parse(&payload), None);
        }
    }

    #[test]
    fn a_recovery_packet_has_the_documented_layout() {
        let header =
            [1, 2, 0, 9, 0, 0, 0, 77, 0, 1, 0x86, 0xa0, 0, 2, 0, 3, 1, 2, 3, 4, 1, 3, 4, 2, 0, 5];
        assert_eq!(bytes(&examples()[1])[..MAX_OVERHEAD], header);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_parses_is_all_there(payload in (0..6usize).prop_flat_map(|i| damaged(bytes(&examples()[i])))) {
            if let Some(message) = Message::parse(&payload) {
                prop_assert!(message.header_len() + message.packet_len().unwrap_or(0) <= payload.len());
                prop_assert_eq!(Message::parse(&bytes(&message)), Some(message));
            }
        }
    }
}
