//! Draining a congested queue: by XOR, by segments, or by detour.
//!
//! A port's [`Encoder`] looks at a [`window`] of its queue, picks a group by [`grouping`], and has the [`codec`] make
//! the group's pieces. One piece takes the span, and the others take decoding paths. At the span's end, the [`Decoder`]
//! restores the group in the place that this one piece has kept for it. A [`span_encoder`] and a [`span_decoder`] are
//! the two ends of a span. `docs/internals.md` has the protocol.

mod bystanders;
mod codec;
mod decoder;
mod encoder;
mod grouping;
mod last_hop;
mod load;
mod onset;
mod path;
mod span_decoder;
mod span_encoder;
mod stats;
#[cfg(test)]
mod tests;
mod window;

use std::collections::VecDeque;

use smallvec::SmallVec;
use xorfabric_proto::Lane;
use xorfabric_proto::wire::coding::{self, Envelope, MAX_TURNS, Message, Turn};
use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN, UNTAGGED_LEN};

pub(super) use self::bystanders::{Inputs, Users};

pub(super) use self::codec::{Codec, Frames};
pub(crate) use self::decoder::Decoder;
pub(crate) use self::encoder::Encoder;
pub(super) use self::encoder::Recovery;
pub(super) use self::load::LoadMeter;
pub(super) use self::span_decoder::Outcome;
pub(super) use self::span_encoder::ControlMessage;
pub(crate) use self::stats::CodingSums;
pub use self::stats::{CodingStats, Declined, DecoderStats, EncoderStats};
use super::link::FrameKind;
use super::{Env, tag_packet};
use crate::pool::{Frame, Pool};

/// Returns whether the wrapping number `a` comes before `b`.
#[inline]
fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

/// Reserves `most` entries, all that `list` will ever need, on its first use. Most spans are never used.
#[inline]
fn claim<T>(list: &mut VecDeque<T>, most: usize) {
    if list.capacity() == 0 {
        list.reserve_exact(most);
    }
}

/// Returns the coding message in a tagged frame, or `None` if the frame has a plain packet.
#[inline(always)]
pub(super) fn envelope(frame: &[u8]) -> Option<Envelope> {
    Envelope::parse(&frame[TAGGED_LEN..])
}

/// Puts `message` before the payload of a tagged frame.
#[inline(always)]
fn wrap(pool: &mut Pool, frame: &Frame, lane: Lane, message: &Message, source_route: &[Turn]) {
    let bytes = pool.grow_front(frame, message.header_len(source_route.len()));
    ethernet::emit_tagged(bytes, lane, ethernet::XORFABRIC);
    message.emit(source_route, &mut bytes[TAGGED_LEN..]);
}

/// Undoes [`wrap`] for a frame with this `envelope`, and removes any padding.
#[inline]
fn unwrap(pool: &mut Pool, frame: &Frame, lane: Lane, envelope: &Envelope) {
    let len = TAGGED_LEN + envelope.message.packet_len().unwrap_or(0);
    let bytes = pool.trim(frame, envelope.header_len(), len);
    match coding::is_message(&bytes[TAGGED_LEN..]) {
        true => ethernet::emit_tagged(bytes, lane, ethernet::XORFABRIC),
        false => tag_packet(bytes, lane),
    }
}

/// Returns a frame with a coding message that carries no packet.
pub(super) fn bare(
    env: &mut Env,
    lane: Option<Lane>,
    message: &Message,
    source_route: &[Turn],
) -> Option<Frame> {
    let start = if lane.is_some() { TAGGED_LEN } else { UNTAGGED_LEN };
    let frame =
        env.blank_frame((start + message.header_len(source_route.len())).max(ethernet::MIN_FRAME))?;
    let bytes = env.pool.bytes_mut(&frame);
    match lane {
        Some(lane) => ethernet::emit_tagged(bytes, lane, ethernet::XORFABRIC),
        None => ethernet::emit_untagged(bytes, ethernet::XORFABRIC),
    }
    message.emit(source_route, &mut bytes[start..]);
    Some(frame)
}

/// Returns whether a tagged frame has xorfabric's own EtherType.
#[inline]
pub(super) fn is_ours(frame: &[u8]) -> bool {
    frame.get(TAGGED_LEN - 2..TAGGED_LEN) == Some(&ethernet::XORFABRIC.to_be_bytes())
}

/// Returns whether a link treats a tagged frame as a packet or as a probe.
#[inline]
pub(super) fn frame_kind(frame: &[u8]) -> FrameKind {
    if is_ours(frame) && !coding::has_packet(&frame[TAGGED_LEN..]) {
        FrameKind::Probe
    } else {
        FrameKind::Packet
    }
}

pub(crate) type SourceRoute = SmallVec<[Turn; MAX_TURNS]>;

/// The ACKs that a span decoder sends per budget while all is well. ACKs go before all classes, and small packets would
/// each draw one. At this pace they take about 1% of the link, with the default budget.
const ACKS_PER_BUDGET: u64 = 2;
