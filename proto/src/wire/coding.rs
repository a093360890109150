//! The messages with which routers drain a queue, under our own EtherType.
//!
//! Each message starts with a version, a kind and its *source route*: the turn that it takes at each router on its way.
//! So those routers need no table for it. `docs/coding.md` says how the messages work together.

use serde::{Deserialize, Serialize};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::int::{HOP_LEN, Hop};
use super::own::{
    ACK, CODED, FOLLOWER, INQUIRY, MARKER, OBJECTION, PREFIX_LEN, PROBE, RECOVERY, SETTLE, VERSION,
};

use crate::spans::SpanId;
pub use crate::spans::{MAX_PATHS, MAX_SPAN_TURNS, MAX_TURNS};
use crate::{Lane, LaneSet, PortId, RouterId};

/// The most packets in a segment.
pub const MAX_SEGMENT: usize = 32;
/// The most packets in a group that is not a segment.
pub const MAX_GROUP: usize = 8;
/// The number of ports that a turn can name.
pub const PORT_LIMIT: usize = 1 << 13;
/// The most bytes that a message adds to the packet it carries, beyond the INT of the routers that it passes.
pub const MAX_OVERHEAD: usize =
    body_start(MAX_TURNS) + size_of::<RawRoute>() + size_of::<RawPiece>();
/// The bytes that a follower's header adds to a frame.
pub const FOLLOWER_LEN: usize = body_start(0) + size_of::<RawFollower>();

const XOR: u8 = 1;
const PROTECTED: u8 = 4;
const STAMPED: u8 = 8;
const MARKED: u8 = 16;

const fn body_start(turns: usize) -> usize {
    PREFIX_LEN + 1 + turns * size_of::<U16>()
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawSpan {
    router: U16,
    port: U16,
    number: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawPiece {
    span: RawSpan,
    lane: u8,
    group: U32,
    flags: u8,
    count: u8,
    index: u8,
    len: U16,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawRoute {
    path: u8,
    sequence: U32,
    spare_kbps: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawFollower {
    next_group: U32,
    len: U16,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawMarker {
    span: RawSpan,
    lane: u8,
    next_group: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawAck {
    paths: [[U32; 3]; MAX_PATHS],
    released: [U32; Lane::COUNT],
    backed_up: u8,
    orphans: u8,
    losses: u8,
    has_bystanders: u8,
}

/// One step of a source route: how a message leaves one router on its way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "u16", into = "u16")]
pub struct Turn {
    /// The egress port, below [`PORT_LIMIT`].
    pub port: PortId,
    /// The egress lane, if the message travels on a lane of a class.
    pub lane: Lane,
}

impl Turn {
    /// Returns the turn that leaves by `port` on `lane`.
    #[inline]
    pub fn new(port: PortId, lane: Lane) -> Self {
        Self { port, lane }
    }
}

impl From<u16> for Turn {
    #[inline]
    fn from(bits: u16) -> Self {
        let bits = usize::from(bits);
        Self::new(PortId::new(bits % PORT_LIMIT), Lane::new(bits / PORT_LIMIT))
    }
}

impl From<Turn> for u16 {
    #[inline]
    fn from(turn: Turn) -> Self {
        (turn.lane.index() * PORT_LIMIT + turn.port.index()) as u16
    }
}

/// The place of one frame in its group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// The span, which says where the group was encoded and where it is decoded.
    pub span: SpanId,
    /// The lane whose queue was drained.
    pub lane: Lane,
    /// The group's number on its span and lane. It wraps.
    pub group: u32,
    /// Whether the piece that takes the span is the XOR of the group's packets. Otherwise it is one of them.
    pub has_xor: bool,
    /// Whether the group has a piece to spare.
    pub protected: bool,
    /// Whether a coded frame has room for the INT of each router that it passes.
    pub stamped: bool,
    /// Whether a router that the coded frame passed has marked it as congested.
    pub marked: bool,
    /// The number of packets in the group, at least 2.
    pub count: u8,
    /// The packet's position in the queue's order. The spare piece has the index `count`.
    pub index: u8,
    /// The length in bytes of what follows the header.
    pub len: usize,
}

/// The header of a frame on a decoding path, which names the path and collects its spare capacity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The path's number among the decoding paths of its span, below [`MAX_PATHS`].
    pub path: u8,
    /// The frame's number on its path. It wraps.
    pub sequence: u32,
    /// The least capacity that the classes leave free on the links so far, in kbit/s. It is 0 once a link has bystanders.
    pub spare_kbps: u32,
}

/// What an ACK says of the newest frame that has come by one path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathReport {
    /// The frame's [`Route::sequence`].
    pub sequence: u32,
    /// The frame's [`Route::spare_kbps`].
    pub spare_kbps: u32,
    /// The nanoseconds from the frame's arrival until the ACK was made.
    pub held_ns: u32,
}

/// A decoder's ACK for one span. Each ACK carries the decoder's whole state, so a lost one does no harm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ack {
    /// The report on each path.
    pub paths: [PathReport; MAX_PATHS],
    /// For each lane, the number of the first group that has not been released.
    pub released: [u32; Lane::COUNT],
    /// The lanes whose packets pile up in the decoder's router. Draining would only add to that.
    pub backed_up: LaneSet,
    /// The number of groups that were dropped because a far span lost their coded frame. It wraps.
    pub orphans: u8,
    /// The number of times that a frame was found lost, on the span or on a path. It wraps.
    pub losses: u8,
    /// Whether any packets of the encoder's link meet other traffic further on, which draining would delay.
    pub has_bystanders: bool,
}

/// One coding message between routers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// The piece of a group that takes the span.
    Coded(Piece),
    /// A piece of a group that takes a decoding path instead of the span.
    Recovery(Route, Piece),
    /// An ordinary frame on a congested link, which must not overtake that link's earlier groups.
    Follower {
        /// The number of the first group that the follower precedes.
        next_group: u32,
        /// The length of the frame's payload: a packet, or a coded frame of a far span.
        len: usize,
    },
    /// A probe that tests a decoding path.
    Probe(Route, SpanId),
    /// An ACK from the decoder, which travels back along the span.
    Ack(SpanId, Ack),
    /// Tells the decoder, for each lane, that the decoding paths will bring no more pieces of groups before this
    /// number.
    Settle(SpanId, [u32; Lane::COUNT]),
    /// Follows the coded frames of a far span and lane, and says that no group before this number is still to come.
    Marker(SpanId, Lane, u32),
    /// Asks the next router whether the packets of this link meet other traffic, there or further on.
    Inquiry,
    /// The answer to an inquiry if they do. Otherwise there is none.
    Objection,
}

/// A parsed message, with its progress along its source route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The message, without its source route.
    pub message: Message,
    /// The number of turns in the message's whole source route.
    pub turns: usize,
    /// The first turn that the message has not taken, or `None` if it has arrived.
    pub next: Option<Turn>,
}

impl Envelope {
    /// Parses a frame's payload. If this succeeds, the packet that the message carries is known to be there.
    #[inline(always)]
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (&[VERSION, kind, source_route], rest) = payload.split_first_chunk()? else {
            return None;
        };
        let (turns, body) =
            <[U16]>::ref_from_prefix_with_elems(rest, (source_route >> 4).into()).ok()?;
        let next =
            turns.get(usize::from(source_route & 15)..)?.first().map(|turn| turn.get().into());
        let envelope = Self { message: Message::parse(kind, body)?, turns: turns.len(), next };
        (envelope.whole_len() <= payload.len()).then_some(envelope)
    }

    /// Returns the length in bytes of all that precedes the packet.
    #[inline]
    pub fn header_len(&self) -> usize {
        self.message.header_len(self.turns)
    }

    /// Returns the length in bytes of the message with its packet, and without any padding.
    #[inline]
    pub fn whole_len(&self) -> usize {
        self.header_len() + self.message.packet_len().unwrap_or(0)
    }

    /// Advances the source route in the `payload` of a message by one turn.
    #[inline]
    pub fn take_turn(payload: &mut [u8]) {
        payload[PREFIX_LEN] += 1;
    }

    /// Returns the range of a coded frame's payload that holds the INT of the routers that the frame passes.
    #[inline]
    fn stamps(&self) -> std::ops::Range<usize> {
        self.header_len() - self.message.stamps_len(self.turns)..self.header_len()
    }

    /// Writes the INT `hop` of the router whose turn this `payload` took last, if the frame has room for INT.
    #[inline]
    pub fn stamp(&self, payload: &mut [u8], hop: &Hop) {
        let taken = usize::from(payload[PREFIX_LEN] & 15);
        let (stamps, _) = payload[self.stamps()].as_chunks_mut();
        if let Some(place) = stamps.get_mut(taken.wrapping_sub(1)) {
            *place = hop.to_bytes();
        }
    }

    /// Marks the `payload` of a coded frame as congested.
    pub fn mark(&self, payload: &mut [u8]) {
        if matches!(self.message, Message::Coded(_)) {
            payload[body_start(self.turns) + std::mem::offset_of!(RawPiece, flags)] |= MARKED;
        }
    }

    /// Sets [`Ack::has_bystanders`] in the `payload` of an ACK.
    pub fn report_bystanders(&self, payload: &mut [u8]) {
        if matches!(self.message, Message::Ack(..)) {
            let start = body_start(self.turns) + size_of::<RawSpan>();
            payload[start + std::mem::offset_of!(RawAck, has_bystanders)] = 1;
        }
    }

    /// Returns the INT hops that [`Self::stamp`] has written, oldest first.
    pub fn hops<'a>(&self, payload: &'a [u8]) -> impl Iterator<Item = Hop> + use<'a> {
        payload[self.stamps()].as_chunks().0.iter().map(Hop::from_bytes)
    }
}

impl Message {
    #[inline(always)]
    fn parse(kind: u8, body: &[u8]) -> Option<Self> {
        Some(match kind {
            CODED => Self::Coded(Piece::parse(body)?),
            RECOVERY => {
                let (route, rest) = Route::parse(body)?;
                Self::Recovery(route, Piece::parse(rest)?)
            }
            FOLLOWER => {
                let (raw, _) = RawFollower::ref_from_prefix(body).ok()?;
                Self::Follower { next_group: raw.next_group.get(), len: raw.len.into() }
            }
            PROBE => {
                let (route, rest) = Route::parse(body)?;
                Self::Probe(route, RawSpan::ref_from_prefix(rest).ok()?.0.value())
            }
            ACK => {
                let (span, rest) = RawSpan::ref_from_prefix(body).ok()?;
                let (raw, _) = RawAck::ref_from_prefix(rest).ok()?;
                let ack = Ack {
                    paths: raw.paths.map(|path| {
                        let [sequence, spare_kbps, held_ns] = path.map(U32::get);
                        PathReport { sequence, spare_kbps, held_ns }
                    }),
                    released: raw.released.map(U32::get),
                    backed_up: LaneSet::from_bits(raw.backed_up),
                    orphans: raw.orphans,
                    losses: raw.losses,
                    has_bystanders: raw.has_bystanders != 0,
                };
                Self::Ack(span.value(), ack)
            }
            SETTLE => {
                let (span, rest) = RawSpan::ref_from_prefix(body).ok()?;
                let (groups, _) = <[U32; Lane::COUNT]>::read_from_prefix(rest).ok()?;
                Self::Settle(span.value(), groups.map(U32::get))
            }
            MARKER => {
                let (raw, _) = RawMarker::ref_from_prefix(body).ok()?;
                Self::Marker(raw.span.value(), Lane::new(raw.lane.into()), raw.next_group.get())
            }
            INQUIRY => Self::Inquiry,
            OBJECTION => Self::Objection,
            _ => return None,
        })
    }

    /// Returns the length in bytes of the message with a source route of `turns` turns, and without its packet.
    #[inline]
    pub fn header_len(&self, turns: usize) -> usize {
        let body = match self {
            Self::Coded(_) => size_of::<RawPiece>(),
            Self::Recovery(..) => size_of::<RawRoute>() + size_of::<RawPiece>(),
            Self::Follower { .. } => size_of::<RawFollower>(),
            Self::Probe(..) => size_of::<RawRoute>() + size_of::<RawSpan>(),
            Self::Ack(..) => size_of::<RawSpan>() + size_of::<RawAck>(),
            Self::Settle(..) => size_of::<RawSpan>() + size_of::<[U32; Lane::COUNT]>(),
            Self::Marker(..) => size_of::<RawMarker>(),
            Self::Inquiry | Self::Objection => 0,
        };
        body_start(turns) + body + self.stamps_len(turns)
    }

    #[inline]
    fn stamps_len(&self, turns: usize) -> usize {
        if matches!(self, Self::Coded(Piece { stamped: true, .. })) { turns * HOP_LEN } else { 0 }
    }

    /// Returns the length in bytes of what follows the header, or `None` if the message carries nothing.
    #[inline]
    pub fn packet_len(&self) -> Option<usize> {
        match *self {
            Self::Coded(piece) | Self::Recovery(_, piece) => Some(piece.len),
            Self::Follower { len, .. } => Some(len),
            _ => None,
        }
    }

    /// Writes the header at the start of `payload`, with a `source_route` of up to [`MAX_TURNS`] turns.
    #[inline(always)]
    pub fn emit(&self, source_route: &[Turn], payload: &mut [u8]) {
        let (start, body) = payload.split_at_mut(body_start(source_route.len()));
        let (prefix, turns) = start.split_at_mut(body_start(0));
        for (place, turn) in turns.as_chunks_mut().0.iter_mut().zip(source_route) {
            *place = u16::from(*turn).to_be_bytes();
        }
        let mut put = |kind: u8, first: &[u8], second: &[u8]| {
            prefix.copy_from_slice(&[VERSION, kind, (source_route.len() as u8) << 4]);
            body[..first.len()].copy_from_slice(first);
            body[first.len()..][..second.len()].copy_from_slice(second);
        };
        match *self {
            Self::Coded(piece) => {
                put(CODED, piece.raw().as_bytes(), &[]);
                body[size_of::<RawPiece>()..][..self.stamps_len(source_route.len())].fill(0);
            }
            Self::Recovery(route, piece) => {
                put(RECOVERY, route.raw().as_bytes(), piece.raw().as_bytes());
            }
            Self::Follower { next_group, len } => {
                put(FOLLOWER, &next_group.to_be_bytes(), &(len as u16).to_be_bytes());
            }
            Self::Probe(route, span) => {
                put(PROBE, route.raw().as_bytes(), RawSpan::of(span).as_bytes());
            }
            Self::Ack(span, ack) => {
                let raw = RawAck {
                    paths: ack
                        .paths
                        .map(|own| [own.sequence, own.spare_kbps, own.held_ns].map(U32::new)),
                    released: ack.released.map(U32::new),
                    backed_up: ack.backed_up.bits(),
                    orphans: ack.orphans,
                    losses: ack.losses,
                    has_bystanders: ack.has_bystanders.into(),
                };
                put(ACK, RawSpan::of(span).as_bytes(), raw.as_bytes());
            }
            Self::Settle(span, groups) => {
                put(SETTLE, RawSpan::of(span).as_bytes(), groups.map(U32::new).as_bytes());
            }
            Self::Marker(span, lane, next_group) => {
                let (span, lane) = (RawSpan::of(span), lane.index() as u8);
                let raw = RawMarker { span, lane, next_group: next_group.into() };
                put(MARKER, raw.as_bytes(), &[]);
            }
            Self::Inquiry => put(INQUIRY, &[], &[]),
            Self::Objection => put(OBJECTION, &[], &[]),
        }
    }
}

/// Returns whether a frame's `payload` is a coding message rather than an IP packet.
#[inline]
pub fn is_message(payload: &[u8]) -> bool {
    payload.first() == Some(&VERSION)
}

/// Returns whether the message in `payload` is of a kind that carries a packet.
#[inline]
pub fn has_packet(payload: &[u8]) -> bool {
    matches!(payload, [VERSION, CODED | RECOVERY | FOLLOWER, ..])
}

impl RawSpan {
    #[inline]
    fn of(SpanId { exit: (router, port), number }: SpanId) -> Self {
        Self { router: (router.index() as u16).into(), port: (port.index() as u16).into(), number }
    }

    #[inline]
    fn value(&self) -> SpanId {
        let exit = (RouterId::new(self.router.into()), PortId::new(self.port.into()));
        SpanId { exit, number: self.number }
    }
}

impl Piece {
    #[inline(always)]
    fn parse(body: &[u8]) -> Option<Self> {
        let (raw, _) = RawPiece::ref_from_prefix(body).ok()?;
        let protected = raw.flags & PROTECTED != 0;

        let valid = raw.count >= 2
            && usize::from(raw.count) + usize::from(protected) <= MAX_SEGMENT
            && raw.index < raw.count + u8::from(protected)
            && usize::from(raw.lane) < Lane::COUNT;
        valid.then_some(Self {
            span: raw.span.value(),
            lane: Lane::new(raw.lane.into()),
            group: raw.group.get(),
            has_xor: raw.flags & XOR != 0,
            protected,
            stamped: raw.flags & STAMPED != 0,
            marked: raw.flags & MARKED != 0,
            count: raw.count,
            index: raw.index,
            len: raw.len.into(),
        })
    }

    #[inline]
    fn raw(&self) -> RawPiece {
        let flags = [
            (self.has_xor, XOR),
            (self.protected, PROTECTED),
            (self.stamped, STAMPED),
            (self.marked, MARKED),
        ];
        RawPiece {
            span: RawSpan::of(self.span),
            lane: self.lane.index() as u8,
            group: self.group.into(),
            flags: flags.iter().fold(0, |all, &(is_set, flag)| all | (flag * u8::from(is_set))),
            count: self.count,
            index: self.index,
            len: (self.len as u16).into(),
        }
    }
}

impl Route {
    #[inline]
    fn parse(body: &[u8]) -> Option<(Self, &[u8])> {
        let (raw, rest) = RawRoute::ref_from_prefix(body).ok()?;
        let (sequence, spare_kbps) = (raw.sequence.get(), raw.spare_kbps.get());
        (usize::from(raw.path) < MAX_PATHS)
            .then_some((Self { path: raw.path, sequence, spare_kbps }, rest))
    }

    /// Lowers `spare_kbps` in a recovery packet or probe to `kbps`, if it is higher. Other payloads stay as they are.
    #[inline]
    pub fn limit_spare(payload: &mut [u8], kbps: u32) {
        if let [VERSION, RECOVERY | PROBE, source_route, ..] = *payload
            && let Some(body) = payload.get_mut(body_start((source_route >> 4).into())..)
            && let Ok((raw, _)) = RawRoute::mut_from_prefix(body)
        {
            raw.spare_kbps = raw.spare_kbps.get().min(kbps).into();
        }
    }

    #[inline]
    fn raw(&self) -> RawRoute {
        let (sequence, spare_kbps) = (self.sequence.into(), self.spare_kbps.into());
        RawRoute { path: self.path, sequence, spare_kbps }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::testing::{damaged, seeded};

    fn source_route() -> [Turn; 2] {
        [Turn::new(PortId::new(5), Lane::new(1)), Turn::new(PortId::new(0x1234), Lane::new(0))]
    }

    fn examples() -> [Message; 7] {
        let span = SpanId::new((RouterId::new(2), PortId::new(3)), 6);
        let piece = Piece {
            span,
            lane: Lane::new(1),
            group: 0x0102_0304,
            has_xor: true,
            protected: true,
            stamped: true,
            marked: true,
            count: 4,
            index: 2,
            len: 5,
        };
        let route = Route { path: 3, sequence: 77, spare_kbps: 100_000 };
        let paths = [1, 3, 5, 7].map(|sequence| PathReport {
            sequence,
            spare_kbps: sequence + 1,
            held_ns: 9,
        });
        let backed_up = LaneSet::from_bits(5);
        let ack =
            Ack { paths, released: [9; 8], backed_up, orphans: 2, losses: 3, has_bystanders: true };
        [
            Message::Coded(piece),
            Message::Recovery(route, piece),
            Message::Follower { next_group: 7, len: 5 },
            Message::Probe(route, span),
            Message::Ack(span, ack),
            Message::Settle(span, [1, 2, 3, 4, 5, 6, 7, 8]),
            Message::Marker(span, Lane::new(2), 11),
        ]
    }

    fn bytes(message: &Message) -> Vec<u8> {
        let mut payload = vec![0; message.header_len(2) + message.packet_len().unwrap_or(0)];
        message.emit(&source_route(), &mut payload);
        payload
    }

    #[test]
    fn every_message_survives_the_wire_and_no_prefix_of_it_does() {
        for message in examples() {
            let mut payload = bytes(&message);
            for next in source_route().map(Some).into_iter().chain([None]) {
                assert_eq!(Envelope::parse(&payload), Some(Envelope { message, turns: 2, next }));
                assert!((0..payload.len()).all(|len| Envelope::parse(&payload[..len]).is_none()));
                Envelope::take_turn(&mut payload);
            }
            assert_eq!(Envelope::parse(&payload), None);
            assert_eq!(has_packet(&payload), message.packet_len().is_some());
        }
    }

    #[test]
    fn a_recovery_packet_has_the_documented_layout() {
        let source_route = [1, 2, 0x20, 0x20, 5, 0x12, 0x34];
        let route = [3, 0, 0, 0, 77, 0, 1, 0x86, 0xa0];
        let piece = [0, 2, 0, 3, 6, 1, 1, 2, 3, 4, 0b1_1101, 4, 2, 0, 5];
        assert_eq!(bytes(&examples()[1]), [&source_route[..], &route, &piece, &[0; 5]].concat());
    }

    #[test]
    fn a_coded_frame_gathers_the_hops_that_it_rides_past() {
        let mut payload = bytes(&examples()[0]);
        let envelope = Envelope::parse(&payload).unwrap();
        let hops = [7, 9].map(|node| Hop { node, latency_ns: 5, ..Hop::default() });
        for hop in &hops {
            Envelope::take_turn(&mut payload);
            envelope.stamp(&mut payload, hop);
        }
        assert!(envelope.hops(&payload).eq(hops) && payload.ends_with(&[0; 5]));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_parses_is_all_there(payload in (0..7usize).prop_flat_map(|i| damaged(bytes(&examples()[i])))) {
            if let Some(envelope) = Envelope::parse(&payload) {
                prop_assert!(envelope.whole_len() <= payload.len() && envelope.hops(&payload).count() <= envelope.turns);
                let again = Envelope::parse(&bytes(&envelope.message));
                prop_assert_eq!(again.map(|again| again.message), Some(envelope.message));
            }
        }
    }
}
