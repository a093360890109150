//! The end of one span: keeps the pieces that arrive by its paths until their group's turn, and sends
//! ACKs to the encoder.

use std::collections::VecDeque;
use xorfabric_proto::settings::Drain;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;

use xorfabric_proto::spans::{SpanEnd, SpanId};
use xorfabric_proto::wire::coding::{
    Ack, Envelope, MAX_PATHS, MAX_SEGMENT, Message, PathReport, Piece, Route, Turn,
};
use xorfabric_proto::{Lane, LaneSet, Time};

use super::SourceRoute;
use super::codec::{Codec, Ride, xor_frames};
use super::{ACKS_PER_BUDGET, Env, claim, precedes, tag_packet, unwrap};
use crate::counters::DropReason;
use crate::pool::{Frame, Metadata, Pool, Queue};

/// Bad news waits for only this part of the usual time between two ACKs.
const HASTE: u64 = 4;

/// The recovery packets of one group. They stay as they arrived until the group is released.
#[derive(Default)]
struct Slot {
    /// The number of the group's packets and whether it is protected, on which all its pieces must agree.
    shape: Option<(u8, bool)>,
    /// A bit for the index of each piece that has arrived.
    arrived: u64,
    frames: Queue,
    /// The index of each of `frames`, and the bytes of its header.
    places: [(u8, u8); MAX_SEGMENT],
}

impl Slot {
    /// Returns whether `piece` is new to this group, and agrees with the pieces that have arrived.
    #[inline]
    fn fits(&self, piece: &Piece) -> bool {
        self.arrived >> piece.index & 1 == 0
            && self.shape.is_none_or(|shape| shape == (piece.count, piece.protected))
    }
}

/// The groups of one lane, from the first that has not been released.
#[derive(Default)]
struct Groups {
    first: u32,
    /// No more pieces will arrive by the paths for the groups before this number.
    settled: u32,
    slots: VecDeque<Slot>,
    /// The number of consecutive groups just before `first` that were complete.
    complete: u32,
}

/// The frame that has taken the span for a group.
pub(super) struct Coded {
    pub(super) frame: Frame,
    pub(super) envelope: Envelope,
    pub(super) piece: Piece,
}

pub(super) struct SpanDecoder {
    pub(super) table: SpanEnd,
    lanes: [Groups; Lane::COUNT],
    pub(super) bytes: u64,
    ack: Ack,
    /// When the newest frame of each path arrived.
    arrivals: [Time; MAX_PATHS],
    owes_ack: bool,
    ack_allowed_at: Time,
    last_ack_at: Time,
    ack_every: Time,
}

impl SpanDecoder {
    pub(super) fn new(table: SpanEnd, retry: Time) -> Self {
        Self {
            table,
            lanes: Default::default(),
            bytes: 0,
            ack: Ack::default(),
            arrivals: Default::default(),
            last_ack_at: Time::ZERO,
            owes_ack: false,
            ack_allowed_at: Time::ZERO,
            ack_every: retry / ACKS_PER_BUDGET,
        }
    }

    #[inline]
    pub(super) fn id(&self) -> SpanId {
        self.table.id
    }

    /// Restarts the group and path sequence numbers from `first`, as the span's encoder does. No group may be open.
    pub(super) fn renumber(&mut self, first: u32) {
        for groups in &mut self.lanes {
            (groups.first, groups.settled, groups.complete) = (first, first, 0);
        }
        (self.ack, self.owes_ack) = (Ack::default(), false);
        self.ack.released.fill(first);
        self.ack.paths.fill(PathReport { sequence: first, ..PathReport::default() });
    }

    /// Returns the lane on which the coded frames of the encoder's `lane` arrive.
    #[inline]
    pub(super) fn arrival(&self, lane: Lane) -> Lane {
        let [first, last] = self.table.lanes.map(usize::from);
        Lane::new(lane.index() + Lane::COUNT + last - first % Lane::COUNT)
    }

    /// Returns how many groups `group` is behind the first open one. Returns `None` if it is more than `max_groups`
    /// behind, or has already ended.
    #[inline]
    pub(super) fn place(&self, lane: Lane, group: u32) -> Option<usize> {
        let place = group.wrapping_sub(self.lanes[lane.index()].first) as usize;
        (place <= self.table.max_groups).then_some(place)
    }

    #[inline]
    pub(super) fn is_over(&self, lane: Lane, group: u32) -> bool {
        precedes(group, self.lanes[lane.index()].first)
    }

    /// Returns whether all packets of `group` are known to have been released.
    pub(super) fn has_released(&self, lane: Lane, group: u32) -> bool {
        let Groups { first, complete, .. } = self.lanes[lane.index()];
        precedes(group, first) && first.wrapping_sub(group) <= complete
    }

    /// Returns the number of open groups of `lane`, up to the last for which a piece has arrived by a path.
    pub(super) fn open_groups(&self, lane: Lane) -> usize {
        self.lanes[lane.index()].slots.len()
    }

    /// Notes that a recovery packet or a probe has come to the end of its path.
    #[inline]
    pub(super) fn note_arrival(&mut self, now: Time, route: Route) {
        let (path, Route { sequence, spare_kbps, .. }) = (usize::from(route.path), route);
        let newest = self.ack.paths[path].sequence;
        self.owes_ack = true;
        // A probe may still come by the path that had this number before.
        if precedes(newest, sequence) {
            self.ack.paths[path] = PathReport { sequence, spare_kbps, held_ns: 0 };
            self.arrivals[path] = now;
            if sequence != newest.wrapping_add(1) {
                self.note_loss();
            } else if spare_kbps == 0 {
                self.hasten_ack();
            }
        }
    }

    #[cold]
    fn note_loss(&mut self) {
        self.ack.losses = self.ack.losses.wrapping_add(1);
        self.hasten_ack();
    }

    /// Sends the next ACK sooner, since the encoder is waiting for it or should stop.
    pub(super) fn hasten_ack(&mut self) {
        self.ack_allowed_at = self.last_ack_at + self.ack_every / HASTE;
    }

    pub(super) fn settle(&mut self, settled: [u32; Lane::COUNT]) {
        for (lane, settled) in (0..).map(Lane::new).zip(settled) {
            if self.place(lane, settled).is_some() {
                self.lanes[lane.index()].settled = settled;
            }
        }
        self.owes_ack = true;
    }

    /// Stores a recovery packet that has no padding, or returns it with the reason to drop it.
    #[inline]
    pub(super) fn keep(
        &mut self,
        pool: &mut Pool,
        piece: Piece,
        frame: Frame,
    ) -> Result<(), (Frame, DropReason)> {
        let len = pool.len(&frame) as u64;
        let place = match self.place(piece.lane, piece.group) {
            // Later packets have been released, and this one may not follow them.
            _ if self.is_over(piece.lane, piece.group) || self.table.is_cut => {
                Err(DropReason::Undecodable)
            }
            _ if self.bytes + len > self.table.room.get() => Err(DropReason::BufferFull),
            place => place.filter(|_| piece.index < piece.count).ok_or(DropReason::Malformed),
        };
        let slots = &mut self.lanes[piece.lane.index()].slots;
        let place = match place {
            Ok(place) if slots.get(place).is_none_or(|slot| slot.fits(&piece)) => place,
            other => return Err((frame, other.err().unwrap_or(DropReason::Malformed))),
        };
        claim(slots, self.table.max_groups + 1);
        while slots.len() <= place {
            slots.push_back(Slot::default());
        }
        let slot = &mut slots[place];
        let header_len = len as usize - TAGGED_LEN - piece.len;
        slot.places[slot.arrived.count_ones() as usize] = (piece.index, header_len as u8);
        (slot.shape, slot.arrived) =
            (Some((piece.count, piece.protected)), slot.arrived | 1 << piece.index);
        slot.frames.push(pool, frame);
        self.bytes += len;
        Ok(())
    }

    /// Returns whether no more pieces will arrive by the paths for the first group of `lane`.
    #[inline]
    pub(super) fn is_settled(&self, lane: Lane) -> bool {
        let Groups { first, settled, .. } = self.lanes[lane.index()];
        precedes(first, settled) || self.table.is_cut
    }

    /// Returns whether the first group of `lane` has nothing left to wait for. Its coded frame has arrived if
    /// `has_coded`, and is lost otherwise.
    #[inline]
    pub(super) fn is_ready(&self, lane: Lane, has_coded: bool) -> bool {
        let is_enough = |slot: &Slot| {
            slot.shape.is_some_and(|(count, protected)| {
                slot.arrived.count_ones() + u32::from(has_coded || !protected) >= count.into()
            })
        };
        self.lanes[lane.index()].slots.front().is_some_and(is_enough) || self.is_settled(lane)
    }

    /// Returns whether `piece` can be the coded piece of its lane's first group.
    #[inline]
    pub(super) fn fits_first(&self, piece: &Piece) -> bool {
        piece.protected == (piece.index == piece.count)
            && self.lanes[piece.lane.index()].slots.front().is_none_or(|slot| slot.fits(piece))
    }

    #[inline]
    fn take_first(&mut self, lane: Lane) -> Slot {
        let groups = &mut self.lanes[lane.index()];
        let slot = groups.slots.pop_front().unwrap_or_default();
        groups.first = groups.first.wrapping_add(1);
        if precedes(groups.settled, groups.first) {
            groups.settled = groups.first;
        }
        (self.ack.released[lane.index()], self.owes_ack) = (groups.first, true);
        self.bytes -= slot.frames.bytes();
        slot
    }

    /// Drops the first group, whose place in the order is lost with its coded frame.
    pub(super) fn abandon_first(&mut self, pool: &mut Pool, lane: Lane, outcome: &mut Outcome) {
        outcome.undecodable.append(pool, self.take_first(lane).frames);
        self.lanes[lane.index()].complete = 0;
        self.ack.orphans = self.ack.orphans.wrapping_add(1);
    }

    /// Releases whatever has arrived of the first group of `lane`, and returns the number of packets released. The
    /// packets count as having arrived with this `metadata`.
    pub(super) fn release_first(
        &mut self,
        (env, codec): (&mut Env, &Codec),
        (lane, metadata): (Lane, Metadata),
        coded: Option<Coded>,
        outcome: &mut Outcome,
    ) -> u64 {
        let (mut slot, pool) = (self.take_first(lane), &mut env.pool);
        let shape =
            coded.as_ref().map(|coded| (coded.piece.count, coded.piece.protected)).or(slot.shape);
        let count = shape.map_or(0, |(count, _)| usize::from(count));
        let is_complete =
            count > 0 && slot.arrived.count_ones() as usize + usize::from(coded.is_some()) >= count;
        let complete = &mut self.lanes[lane.index()].complete;
        *complete = if is_complete { complete.saturating_add(1) } else { 0 };

        let mut packets = [const { None }; MAX_SEGMENT];
        let packets = &mut packets[..count];
        for (index, header_len) in slot.places {
            let Some(frame) = slot.frames.pop(pool) else { break };
            *pool.metadata_mut(&frame) = Metadata { charge: 0, ..metadata };
            pool.trim(&frame, header_len.into(), pool.len(&frame) - usize::from(header_len));
            packets[usize::from(index)] = Some(frame);
        }
        let mut ride = Ride::default();
        if let Some(Coded { frame, envelope, piece }) = coded {
            ride = Ride::of(&envelope, pool.bytes(&frame));
            unwrap(pool, &frame, metadata.lane, &envelope);
            match packets.iter().position(Option::is_none) {
                _ if !piece.has_xor => packets[usize::from(piece.index)] = Some(frame),
                _ if !is_complete => outcome.undecodable.push(pool, frame),
                None => outcome.surplus.push(pool, frame),
                Some(missing) => {
                    xor_frames(pool, &frame, packets.iter().flatten());
                    // Only a spare piece may be longer than the packet that it restores.
                    if piece.protected {
                        codec.finish(pool, &frame, &Ride::default());
                    }
                    packets[missing] = Some(frame);
                }
            }
        } else {
            self.note_loss();
        }
        if is_complete && codec.settings.drain != Drain::Detour {
            env.counters.decoded_packets += count as u64;
        }

        let mut released = 0;
        for frame in packets.iter_mut().filter_map(Option::take) {
            if ride.is_far() {
                codec.finish(pool, &frame, &ride);
            }
            tag_packet(pool.bytes_mut(&frame), metadata.lane);
            outcome.frames.push(pool, frame);
            released += 1;
        }
        released
    }

    /// Returns when [`Self::poll_ack`] next has an ACK to send.
    #[inline]
    pub(super) fn deadline(&self) -> Time {
        if self.owes_ack && !self.table.is_cut { self.ack_allowed_at } else { Time::NEVER }
    }

    /// Returns the ACK that is due, if any. `router` returns the ingress lanes whose packets pile up in this router, and
    /// whether the link's packets meet bystanders here.
    pub(super) fn poll_ack(
        &mut self,
        now: Time,
        router: impl FnOnce() -> (LaneSet, bool),
    ) -> Option<(Message, SourceRoute)> {
        (self.deadline() <= now).then(|| {
            self.owes_ack = false;
            (self.last_ack_at, self.ack_allowed_at) = (now, now + self.ack_every);
            for (path, at) in self.ack.paths.iter_mut().zip(self.arrivals) {
                path.held_ns = (now - at).as_nanos().try_into().unwrap_or(u32::MAX);
            }
            let (here, has_bystanders) = router();
            self.ack.has_bystanders = has_bystanders;
            let lanes = LaneSet::ALL.iter().filter(|&lane| here.contains(self.arrival(lane)));
            self.ack.backed_up = lanes.collect();
            let source_route = self.table.back.iter().map(|&port| Turn::new(port, Lane::default()));
            (Message::Ack(self.id(), self.ack), source_route.collect())
        })
    }
}

/// The frames that a decoder is done with.
#[derive(Default)]
pub(crate) struct Outcome {
    /// Plain packets, and messages that go on to another router, in their order.
    pub(crate) frames: Queue,
    /// Pieces of groups that cannot be restored in order.
    pub(crate) undecodable: Queue,
    /// Pieces of protected groups that were not needed, and markers.
    pub(crate) surplus: Queue,
    pub(crate) malformed: Queue,
    /// Frames for which the decoder had no room.
    pub(crate) excess: Queue,
}

impl Outcome {
    pub(super) fn reject(&mut self, env: &mut Env, frame: Frame, reason: DropReason) {
        let queue = match reason {
            DropReason::Undecodable => &mut self.undecodable,
            DropReason::BufferFull => &mut self.excess,
            _ => &mut self.malformed,
        };
        queue.push(&mut env.pool, frame);
    }
}
