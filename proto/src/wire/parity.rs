//! The shim of parity over disjoint paths. It is the outermost shim, so that it protects all the others.
//!
//! ```text
//! IP | INT | this shim | its source route | the shims of rate control and of order | the original payload
//! ```
//!
//! The adapter leaves room for the source route, and the first router fills it in.

use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::coding::Turn;
use super::ip::{Header, Marks, Packet, Shape};
use super::ipv4;
use crate::overlay::MAX_DISJOINT;
use crate::{HostId, address};

/// The IP protocol that marks the shim. IANA lists it as "any distributed file system".
pub const PROTOCOL: u8 = 68;
/// The most turns for which a shim has room.
pub const MAX_TURNS: usize = 64;
const TURN_LEN: usize = 2;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    /// The kind in two bits, then the index.
    place: u8,
    protocol: u8,
    /// The ECN field in two bits, then the path.
    path: u8,
    ttl: u8,
    sequence: U32,
    room: u8,
    /// The turns that are still to be taken. They are stored last to first.
    left: u8,
}

/// What a piece carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A packet.
    Data,
    /// The same packet again.
    Copy,
    /// The XOR of a segment's packets.
    Parity,
    /// Nothing. It tells the other adapter that the path with the number `index` has fallen silent.
    Report,
}

/// The contents of one shim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shim {
    /// What the piece carries.
    pub kind: Kind,
    /// A packet's position in its segment. For parity, the number of packets in the segment.
    pub index: u8,
    /// The number of the piece's path, below [`MAX_DISJOINT`].
    pub path: u8,
    /// The packet's number among those between its two hosts in its class. Parity has that of its first packet.
    pub sequence: u32,
    /// The marks with which the piece left its adapter.
    pub marks: Marks,
}

/// Returns the bytes of a shim that has room for so many `turns`.
pub const fn len(turns: usize) -> usize {
    size_of::<Raw>() + turns * TURN_LEN
}

/// Returns the bytes by which parity is longer than the longest packet of its segment.
pub const fn overhead(turns: usize) -> usize {
    ipv4::MIN_HEADER_LEN + len(turns)
}

/// Returns the fixed part of the shim that starts `payload`, and the bytes after the whole shim.
#[inline]
fn split(payload: &[u8]) -> Option<(&Raw, &[u8])> {
    let (raw, rest) = Raw::ref_from_prefix(payload).ok()?;
    let rest = rest.get(usize::from(raw.room) * TURN_LEN..)?;
    (raw.left <= raw.room).then_some((raw, rest))
}

impl Shim {
    /// Reads the shim that starts `payload`, and returns it with the bytes that follow it.
    #[inline]
    pub fn parse(payload: &[u8]) -> Option<(Self, &[u8])> {
        let (raw, rest) = split(payload)?;
        let shim = Self {
            kind: [Kind::Data, Kind::Copy, Kind::Parity, Kind::Report][usize::from(raw.place >> 6)],
            index: raw.place & 0x3f,
            path: raw.path & 0x3f,
            sequence: raw.sequence.get(),
            marks: Marks { ttl: raw.ttl, ecn: raw.path >> 6 },
        };
        (usize::from(shim.index.max(shim.path)) < MAX_DISJOINT).then_some((shim, rest))
    }

    fn write(&self, protocol: u8, turns: usize, payload: &mut [u8]) {
        let raw = Raw {
            place: (self.kind as u8) << 6 | self.index,
            protocol,
            path: self.marks.ecn << 6 | self.path,
            ttl: self.marks.ttl,
            sequence: self.sequence.into(),
            room: turns as u8,
            left: 0,
        };
        payload[..len(0)].copy_from_slice(raw.as_bytes());
        payload[len(0)..len(turns)].fill(0);
    }

    /// Puts the shim into a packet. `buffer` is room for a shim with so many `turns`, and then a parsed packet.
    pub fn insert(&self, turns: usize, buffer: &mut [u8]) {
        Shape::with(buffer[len(turns)], |shape| {
            let whole = buffer.len();
            let start = &mut buffer[..shape.len + len(turns)];
            start.copy_within(len(turns).., 0);
            let protocol = shape.refit(start, whole, Some(PROTOCOL));
            self.write(protocol, turns, &mut start[shape.len..]);
        });
    }

    /// Writes parity or a report into `packet`, which has [`overhead`] bytes more than `payload`.
    pub fn emit(
        &self,
        turns: usize,
        hosts: [HostId; 2],
        class: u8,
        payload: &[u8],
        packet: &mut [u8],
    ) {
        let addresses = hosts.map(|host| address::of_host(host).into());
        let rest = Header { addresses, protocol: PROTOCOL, class, ttl: 0 }.emit(packet);
        self.write(0, turns, rest);
        rest[len(turns)..].copy_from_slice(payload);
        self.marks.put(packet);
    }
}

/// Returns the protocol and the bytes that follow the shim that starts `payload`, if its kind is [`Kind::Data`].
#[inline]
pub(super) fn inner(payload: &[u8]) -> Option<(u8, &[u8])> {
    let (raw, rest) = split(payload)?;
    (raw.place >> 6 == Kind::Data as u8).then_some((raw.protocol, rest))
}

/// Writes the number of a `path`, and its `turns` after the first router's own, into the shim that starts `payload`.
/// Returns whether they fit.
#[inline]
pub fn set_route(payload: &mut [u8], path: usize, turns: &[Turn]) -> bool {
    if split(payload).is_none_or(|(raw, _)| usize::from(raw.room) < turns.len()) {
        return false;
    }
    let place = &mut payload[std::mem::offset_of!(Raw, path)];
    *place = *place & 0xc0 | (path % MAX_DISJOINT) as u8;
    payload[std::mem::offset_of!(Raw, left)] = turns.len() as u8;
    for (place, turn) in payload[len(0)..].as_chunks_mut().0.iter_mut().zip(turns.iter().rev()) {
        *place = u16::from(*turn).to_be_bytes();
    }
    true
}

/// Removes and returns the next turn of the shim that starts `payload`. There is none at the last router.
#[inline]
pub fn take_turn(payload: &mut [u8]) -> Option<Turn> {
    let left = split(payload)?.0.left.checked_sub(1)?;
    payload[std::mem::offset_of!(Raw, left)] = left;
    Some(u16::from_be_bytes(*payload[len(left.into())..].first_chunk()?).into())
}

/// Takes the shim out of a packet or its copy, which has no padding. Returns the bytes by which the packet's start has
/// moved, which is 0 for any other packet.
pub fn remove(packet: &mut [u8]) -> usize {
    let shimmed = Packet::parse(packet).filter(|packet| packet.protocol() == PROTOCOL);
    let Some((raw, _)) = shimmed.and_then(|packet| split(packet.payload())) else { return 0 };
    let (protocol, moved) = (raw.protocol, len(raw.room.into()));
    if raw.place >> 6 > Kind::Copy as u8 {
        return 0;
    }
    Shape::with(packet[0], |shape| {
        packet.copy_within(..shape.len, moved);
        let original = &mut packet[moved..];
        shape.refit(original, original.len(), Some(protocol));
    });
    moved
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::testing::{damaged, seeded};
    use crate::wire::udp::Datagram;
    use crate::{Lane, PortId};

    const SHIM: Shim =
        Shim { kind: Kind::Data, index: 3, path: 5, sequence: 77, marks: Marks { ttl: 9, ecn: 2 } };

    /// Returns a packet, and the same with a shim that has room for three turns.
    fn packets() -> [Vec<u8>; 2] {
        let mut packet = vec![7; 60];
        Datagram { ttl: 9, ..Default::default() }.emit(&mut packet);
        let mut shimmed = [&[0; len(3)], &packet[..]].concat();
        SHIM.insert(3, &mut shimmed);
        [packet, shimmed]
    }

    #[test]
    fn a_packet_takes_its_turns_in_order_and_comes_out_as_it_was() {
        let [packet, mut shimmed] = packets();
        let turns =
            [(300, 2), (1, 7)].map(|(port, lane)| Turn::new(PortId::new(port), Lane::new(lane)));
        let payload = &mut shimmed[20..];
        assert!(!set_route(payload, 5, &[turns[0]; 4]) && set_route(payload, 5, &turns));
        assert_eq!([(); 3].map(|()| take_turn(payload)), [Some(turns[0]), Some(turns[1]), None]);
        assert_eq!(Shim::parse(payload), Some((SHIM, &packet[20..])));
        let moved = remove(&mut shimmed);
        assert_eq!(shimmed[moved..], packet);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_shim_stays_within_its_packet(mut bytes in damaged(packets()[1].clone())) {
            let start = bytes.len().min(20);
            set_route(&mut bytes[start..], 0, &[Turn::default(); 2]);
            take_turn(&mut bytes[start..]);
            prop_assert!(remove(&mut bytes) <= bytes.len());
        }
    }
}
