//! The prefix of all messages under our own EtherType: a version, and one of the kinds listed here.

use super::ethernet::{self, Header, Mac, TAGGED_LEN, UNTAGGED_LEN};

/// The destination MAC of messages that are for the next node only: a local group address. Unlike the reserved address
/// of a pause frame, it passes the bridges that join virtual machines.
pub const NEXT_NODE: Mac = [0x03, 0x00, 0x00, 0x00, 0x88, 0xb5];

pub(super) const VERSION: u8 = 1;
pub(super) const PREFIX_LEN: usize = 2;

pub(super) const CODED: u8 = 1;
pub(super) const RECOVERY: u8 = 2;
pub(super) const FOLLOWER: u8 = 3;
pub(super) const PROBE: u8 = 4;
pub(super) const ACK: u8 = 5;
pub(super) const SETTLE: u8 = 6;
pub(super) const HELLO: u8 = 7;
pub(super) const CREDIT: u8 = 8;
pub(super) const MARKER: u8 = 9;
pub(super) const PROGRESS: u8 = 10;
pub(super) const PAUSE: u8 = 11;
pub(super) const TRIAL: u8 = 12;
pub(super) const INQUIRY: u8 = 13;
pub(super) const OBJECTION: u8 = 14;

/// Returns the bytes that follow the prefix, if `payload` is a message of this `kind`.
pub(super) fn body(kind: u8, payload: &[u8]) -> Option<&[u8]> {
    payload.strip_prefix(&[VERSION, kind])
}

pub(super) fn emit_prefix(kind: u8, payload: &mut [u8]) {
    payload[..PREFIX_LEN].copy_from_slice(&[VERSION, kind]);
}

/// Returns the payload of `frame` if it is a hello, trial, credit, progress or private pause message. These messages
/// keep a link going, and say nothing of any packet.
#[inline]
pub fn link_message(frame: &[u8]) -> Option<&[u8]> {
    let header = Header::parse(frame)?;
    let payload = &frame[if header.lane.is_some() { TAGGED_LEN } else { UNTAGGED_LEN }..];
    let is_message = matches!(
        (header.lane, payload),
        (None, [VERSION, HELLO | CREDIT | PROGRESS | PAUSE, ..]) | (_, [VERSION, TRIAL, ..])
    );
    (is_message && header.ether_type == ethernet::XORFABRIC).then_some(payload)
}

/// Returns whether a frame of any kind is for the next node only, and so holds no host's packet.
#[inline]
pub fn is_for_next_node(frame: &[u8]) -> bool {
    matches!(frame.first_chunk(), Some(&(NEXT_NODE | ethernet::PAUSE_DESTINATION)))
}
