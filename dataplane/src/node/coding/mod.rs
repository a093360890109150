//! Draining a congested queue by XOR, or by detour.
//!
//! The [`Encoder`] sends one frame over the congested link for a whole group of packets, and all
//! the packets but the longest along decoding paths. The [`Decoder`], in the next router, restores
//! the group and releases its packets in their order. `docs/coding.md` has the protocol.

mod decoder;
mod encoder;
mod load;
mod path;
#[cfg(test)]
mod tests;

use xorfabric_proto::Lane;
use xorfabric_proto::wire::coding::Message;
use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::wire::ip::Packet;

pub(crate) use decoder::Decoder;
pub use decoder::DecoderStats;
pub(super) use decoder::Outcome;
pub(super) use encoder::{Encoder, Group, Members};
pub(super) use load::LoadMeter;

use super::link::Cargo;
use super::{Env, tag_packet};
use crate::pool::{Frame, Pool};

/// XORs `other` into the start of `sum`, as if it were padded with zeros.
#[inline]
pub(crate) fn xor_into(sum: &mut [u8], other: &[u8]) {
    sum.iter_mut().zip(other).for_each(|(sum, other)| *sum ^= other);
}

/// XORs the packet in one tagged frame into that in another.
fn xor_packets(pool: &mut Pool, sum: &Frame, other: &Frame) {
    let (sum, other) = pool.pair(sum, other);
    xor_into(&mut sum[TAGGED_LEN..], &other[TAGGED_LEN..]);
}

/// Whether the wrapping number `a` comes before `b`.
#[inline]
fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

/// Puts `message` before the packet in a tagged frame.
fn wrap(pool: &mut Pool, frame: &Frame, lane: Lane, message: &Message) {
    let bytes = pool.grow_front(frame, message.header_len());
    ethernet::emit_tagged(bytes, lane, ethernet::XORFABRIC);
    message.emit(&mut bytes[TAGGED_LEN..]);
}

/// Undoes [`wrap`], and removes any padding.
fn unwrap(pool: &mut Pool, frame: &Frame, lane: Lane) {
    if let Some(message) = Message::parse(&pool.bytes(frame)[TAGGED_LEN..]) {
        let len = TAGGED_LEN + message.packet_len().unwrap_or(0);
        tag_packet(pool.trim(frame, message.header_len(), len), lane);
    }
}

/// Cuts a packet that has come out of an XOR with longer ones to its own length.
fn drop_padding(pool: &mut Pool, frame: &Frame, lane: Lane) {
    if let Some(len) =
        Packet::parse(&pool.bytes(frame)[TAGGED_LEN..]).map(|packet| packet.total_len())
    {
        tag_packet(pool.trim(frame, 0, TAGGED_LEN + len), lane);
    }
}

/// A frame with a message that carries no packet.
pub(super) fn bare(env: &mut Env, lane: Option<Lane>, message: &Message) -> Option<Frame> {
    let start = if lane.is_some() { TAGGED_LEN } else { UNTAGGED_LEN };
    let frame = env.blank_frame((start + message.header_len()).max(ethernet::MIN_FRAME))?;
    let bytes = env.pool.bytes_mut(&frame);
    match lane {
        Some(lane) => ethernet::emit_tagged(bytes, lane, ethernet::XORFABRIC),
        None => ethernet::emit_untagged(bytes, ethernet::XORFABRIC),
    }
    message.emit(&mut bytes[start..]);
    Some(frame)
}

/// What a frame of the recovery lane is to its link.
pub(super) fn cargo(frame: &[u8]) -> Cargo {
    match Message::parse(&frame[TAGGED_LEN..]) {
        Some(Message::Probe(_)) => Cargo::Probe,
        _ => Cargo::Packet,
    }
}
