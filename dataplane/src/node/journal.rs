//! The packet journal: notes on what nodes do with chosen packets. A reader joins them into each packet's trace.
//!
//! No packet is marked for tracing. Every node decides from a packet's own bytes whether it is chosen, so the choice
//! holds across sockets and threads, and through coding.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use xorfabric_proto::random::mix;
use xorfabric_proto::table::Common;
use xorfabric_proto::wire::coding::{Envelope, Message};
use xorfabric_proto::wire::ethernet::{self, Header, TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::wire::ip;
use xorfabric_proto::wire::original::{Encapsulation, Original};
use xorfabric_proto::{Lane, NodeId, Time, address};

use super::{Env, FlowControl, Port};
use crate::counters::DropReason;
use crate::pool::{Frame, FrameRef, Pool, Queue};

/// The number of bytes at the start of a packet's payload that are hashed to tell it from other packets.
const TELLING_BYTES: usize = 64;

/// Returns the key of a packet that is to be followed. No other packet may have that key.
pub(crate) type KeyOf = Arc<dyn Fn(&Original) -> Option<u64> + Send + Sync>;

/// Which packets are followed.
#[derive(Clone, Serialize, Deserialize)]
pub enum Pick {
    /// The packets that match a filter.
    Matching(Filter),
    /// The packets for which a function returns a key. This variant cannot be sent to another process.
    #[serde(skip)]
    By(KeyOf),
}

/// A packet matches a filter if it has all the properties that are given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    /// The packet's source node.
    pub from: Option<NodeId>,
    /// The packet's destination node.
    pub to: Option<NodeId>,
    /// The IP protocols, of which the packet must have one.
    pub protocols: Vec<u8>,
    /// A UDP or TCP port, which must be the packet's source or destination port.
    pub port: Option<u16>,
    /// The packet's traffic class.
    pub class: Option<u8>,
}

impl Pick {
    fn key(&self, packet: &Original) -> Option<u64> {
        let filter = match self {
            Self::Matching(filter) => filter,
            Self::By(key_of) => return key_of(packet),
        };
        let [from, to] = packet.addresses.map(address::node_at);
        // A packet with any other addresses is link-local traffic between a host and its adapter.
        let is_routed = from.is_some()
            && ip::is_one_host(packet.addresses[1])
            && !ip::is_link_local(packet.addresses[1]);
        let matches = is_routed
            && (filter.from.is_none() || filter.from == from)
            && (filter.to.is_none() || filter.to == to)
            && (filter.protocols.is_empty() || filter.protocols.contains(&packet.protocol))
            && filter
                .port
                .is_none_or(|port| packet.ports().is_some_and(|ports| ports.contains(&port)))
            && filter.class.is_none_or(|class| class == packet.class);
        let start = packet.payload[..packet.payload.len().min(TELLING_BYTES)].chunks(8);
        let words = start.map(|word| word.iter().fold(0, |all, &byte| all << 8 | u64::from(byte)));
        let ends = [from, to].map(|end| end.map_or(0, |node| node.position(1 << 16) as u64 + 1));
        matches.then(|| ends.into_iter().chain(words).fold(packet.payload.len() as u64, mix))
    }
}

/// One thing that a node did with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    /// The key of the packet, or of the coding group if the note is about a coded frame.
    pub key: u64,
    /// Whether `key` identifies a coding group rather than a packet.
    pub is_of_group: bool,
    /// The time of the event on the fabric's clock, counted from the start of the traffic.
    #[serde(with = "xorfabric_proto::nanos")]
    pub at: Time,
    /// The node at which the event happened.
    pub node: NodeId,
    /// What happened to the packet.
    pub event: Event,
}

/// An egress port and lane at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EgressState {
    /// The node at the other end of the link.
    pub to: NodeId,
    /// The egress lane.
    pub lane: Lane,
    /// Whether the lane is paused or out of credit.
    pub is_paused: bool,
    /// The total time for which the lane has been paused or out of credit.
    #[serde(with = "xorfabric_proto::nanos")]
    pub paused_time: Time,
}

/// What can happen to a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// The source's adapter has taken the packet from its host.
    Entered {
        /// The packet's destination node, if its address belongs to one.
        to: Option<NodeId>,
        /// The packet's IP protocol number.
        protocol: u8,
        /// The source and destination ports, if the packet is UDP or TCP.
        ports: Option<[u16; 2]>,
        /// The length of the IP packet, in bytes.
        len: u16,
    },
    /// The source's adapter had no room for the packet.
    Refused,
    /// A router has chosen the packet's egress port and lane, and has queued it there.
    Queued {
        /// The egress port and lane that the packet waits for.
        way: EgressState,
        /// The time that the packet has already spent in this router, in a decoder or in another queue.
        held: Time,
        /// The bytes that are queued ahead of the packet on its lane.
        ahead: u32,
    },
    /// The packet has been taken out of its queue, to be routed again.
    Withdrawn(EgressState),
    /// The packet has started on a link. The number is the length of its frame, in bytes.
    Left(EgressState, u16),
    /// The packet has left as part of a coding group. The fields are the group's key and its number of packets.
    Grouped(u64, u8),
    /// The packet has reached the destination's adapter.
    Arrived,
    /// The destination's adapter has received all earlier packets, or has stopped waiting for them.
    PutInOrder,
    /// The packet has been delivered to its destination.
    Delivered,
    /// The packet has been dropped. It goes no further unless it is restored.
    Dropped(DropReason),
}

pub(crate) struct Journal {
    pick: Pick,
    encapsulation: Encapsulation,
    /// Whether packets keep their pool slots from one adapter to the other. The slot then says whether its packet is
    /// followed, and routers need not parse the other packets.
    keeps_slots: bool,
    notes: Vec<Note>,
    /// The index of the first note whose node has not been filled in yet.
    signed: usize,
    /// The number of notes that were too late for the last [`Self::take`].
    left: usize,
}

impl EgressState {
    pub(super) fn of(now: Time, port: &Port, lane: Lane) -> Self {
        let is_paused = port.flow.paused().contains(lane);
        Self {
            to: port.peer.0,
            lane,
            is_paused,
            paused_time: port.flow.lane_paused_time(now, lane),
        }
    }
}

impl Journal {
    /// Creates a journal. `cross_sockets` says whether frames may pass through a socket between two nodes.
    pub(crate) fn new(pick: Pick, common: &Common, cross_sockets: bool) -> Self {
        let keeps_slots = !cross_sockets && common.coding.is_none() && !common.restores_packets();

        Self {
            pick,
            encapsulation: Encapsulation::of(common),
            keeps_slots,
            notes: Vec::new(),
            signed: 0,
            left: 0,
        }
    }

    /// Attributes the latest notes to `node`, and makes their times relative to `origin`, the start of the traffic.
    #[inline]
    pub(crate) fn sign(&mut self, node: NodeId, origin: Time) {
        for note in &mut self.notes[self.signed..] {
            (note.node, note.at) = (node, note.at - origin);
        }
        self.signed = self.notes.len();
    }

    /// Returns whether there are at `least` so many notes, and twice as many as [`Self::take`] last left.
    #[inline]
    pub(crate) fn has_batch(&self, least: usize) -> bool {
        self.notes.len() >= least + if least > 1 { 2 * self.left } else { 0 }
    }

    /// Removes and returns the notes up to `time`, by their time and then by their node.
    pub(crate) fn take(&mut self, time: Time) -> Vec<Note> {
        self.notes.sort_by_key(|note| (note.at, note.node));
        let count = self.notes.partition_point(|note| note.at <= time);
        let taken = self.notes.drain(..count).collect();
        self.signed = self.notes.len();
        self.left = self.notes.len();
        taken
    }

    /// Takes over the notes of an `other` journal.
    pub(crate) fn adopt(&mut self, other: &mut Self) {
        self.notes.append(&mut other.notes);
        other.signed = 0;
        self.signed = self.notes.len();
    }

    /// Returns the key of the chosen packet in `frame`, or of the group of a coded frame. The flag is true for a group.
    fn key(&self, frame: &[u8]) -> Option<(u64, bool)> {
        let header = Header::parse(frame)?;
        if header.lane.is_none() {
            let original = Original::parse(&frame[UNTAGGED_LEN..], Encapsulation::default())?;
            return Some((self.pick.key(&original)?, false));
        }
        let mut payload = &frame[TAGGED_LEN..];
        while header.ether_type == ethernet::XORFABRIC
            && let Some(envelope) = Envelope::parse(payload)
        {
            match envelope.message {
                Message::Follower { .. } => payload = &payload[envelope.header_len()..],
                Message::Coded(piece) => {
                    let ((router, port), number) = (piece.span.exit, piece.span.number.into());
                    let parts = [router.index(), port.index(), number, piece.lane.index()];
                    return Some((
                        parts.iter().fold(piece.group.into(), |key, &p| mix(mix(key, 0), p as u64)),
                        true,
                    ));
                }
                _ => return None,
            }
        }
        Some((self.pick.key(&Original::parse(payload, self.encapsulation)?)?, false))
    }

    fn write(&mut self, at: Time, (key, is_of_group): (u64, bool), event: Event) {
        self.notes.push(Note { key, is_of_group, at, node: NodeId::default(), event });
    }

    #[inline(always)]
    fn may_follow(&self, pool: &Pool, slot: usize) -> bool {
        !self.keeps_slots || pool.is_followed(slot)
    }

    #[inline]
    fn note(&mut self, now: Time, frame: FrameRef, event: impl FnOnce(FrameRef) -> Event) {
        if let Some(key) = self.key(frame.bytes) {
            self.write(now, key, event(frame));
        }
    }
}

/// Each of these methods costs only one test while there is no journal.
impl Env {
    #[inline(always)]
    pub(super) fn note(&mut self, frame: &Frame, event: impl FnOnce(FrameRef) -> Event) {
        if let Some(journal) = &mut self.journal
            && journal.may_follow(&self.pool, frame.slot())
        {
            out_of_line(|| journal.note(self.now, self.pool.frame_ref(frame), event));
        }
    }

    #[inline(always)]
    pub(super) fn note_all(&mut self, frames: &Queue, mut event: impl FnMut(FrameRef) -> Event) {
        if let Some(journal) = &mut self.journal
            && frames.slots(&self.pool).any(|slot| journal.may_follow(&self.pool, slot))
        {
            out_of_line(|| {
                for (slot, frame) in frames.slots(&self.pool).zip(frames.frame_refs(&self.pool)) {
                    if journal.may_follow(&self.pool, slot) {
                        journal.note(self.now, frame, &mut event);
                    }
                }
            });
        }
    }

    /// Like [`Self::note`], but for use at a packet's source, where its pool slot may have held another packet before.
    #[inline(always)]
    pub(super) fn note_new(&mut self, frame: &Frame, event: impl FnOnce(FrameRef) -> Event) {
        if let Some(journal) = &mut self.journal {
            out_of_line(|| {
                let key = journal.key(self.pool.bytes(frame));
                self.pool.set_followed(frame, key.is_some());
                if let Some(key) = key {
                    journal.write(self.now, key, event(self.pool.frame_ref(frame)));
                }
            });
        }
    }

    /// Calls `encode` on `frames`, and notes that they left as one group. `encode` returns the coded frame.
    #[inline(always)]
    pub(super) fn note_group(
        &mut self,
        frames: &mut Vec<Frame>,
        encode: impl FnOnce(&mut Self, &mut Vec<Frame>) -> Option<Frame>,
    ) -> Option<Frame> {
        let keys = self.journal.as_ref().map(|journal| {
            let key = |frame| journal.key(self.pool.bytes(frame));
            (frames.iter().filter_map(key).collect::<SmallVec<[_; 4]>>(), frames.len())
        });
        let coded = encode(self, frames);
        if let Some(((journal, (keys, count)), coded)) =
            self.journal.as_mut().zip(keys).zip(coded.as_ref())
            && let Some((group, _)) = journal.key(self.pool.bytes(coded))
        {
            keys.into_iter()
                .for_each(|key| journal.write(self.now, key, Event::Grouped(group, count as u8)));
        }
        coded
    }
}

#[inline(never)]
fn out_of_line(work: impl FnOnce()) {
    work();
}

impl Event {
    /// Returns the `Entered` event for an untagged `frame` from a host.
    pub(super) fn entered(frame: FrameRef) -> Self {
        let original = Original::parse(&frame.bytes[UNTAGGED_LEN..], Encapsulation::default());
        let (protocol, ports) =
            original.map_or((0, None), |packet| (packet.protocol, packet.ports()));
        let to = original.and_then(|packet| address::node_at(packet.addresses[1]));
        Self::Entered { to, protocol, ports, len: (frame.bytes.len() - UNTAGGED_LEN) as u16 }
    }

    /// Returns the `Queued` event for a `frame` that joins a queue of `ahead` bytes.
    pub(super) fn queued(
        now: Time,
        frame: FrameRef,
        (port, lane): (&Port, Lane),
        ahead: u64,
    ) -> Self {
        let (way, held) = (EgressState::of(now, port, lane), now - frame.metadata.since);
        Self::Queued { way, held, ahead: ahead.try_into().unwrap_or(u32::MAX) }
    }

    pub(super) fn left(now: Time, frame: FrameRef, (port, lane): (&Port, Lane)) -> Self {
        Self::Left(EgressState::of(now, port, lane), frame.bytes.len() as u16)
    }
}
