//! The far end of a congested link: restores groups, and releases all packets in their order.
//!
//! It has no timer. It waits for a group until the encoder says that no more of it will come.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use xorfabric_proto::table::PortTable;
use xorfabric_proto::wire::coding::{Ack, MAX_GROUP, Piece, Route};
use xorfabric_proto::{Lane, LaneSet, NodeId, PortId, Time};

use super::{Env, drop_padding, precedes, unwrap, xor_packets};
use crate::counters::DropReason;
use crate::measure::{Distribution, Gauge, Recorder};
use crate::pool::{Frame, Queue};

/// Acknowledgements go before all classes, and small packets would each draw one. At this pace they
/// take 3% of the link at most, with the default budget.
const ACKS_PER_BUDGET: u64 = 8;

/// What waited in the decoder of one link. No queue's depth shows it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DecoderStats {
    /// Pieces, and the packets behind them, over time.
    pub held_bytes: Distribution,
    /// For each group, the time from its first piece to its release.
    pub wait_ns: Distribution,
}

/// The frames that a decoder is done with.
#[derive(Default)]
pub(crate) struct Outcome {
    /// Plain packets, in the order in which they left the congested queue.
    pub(crate) packets: Queue,
    /// XORs that lack a recovery packet.
    pub(crate) undecodable: Queue,
    /// Pieces of protected groups that were not needed.
    pub(crate) surplus: Queue,
    /// The frame that was handed in, if it was not taken.
    pub(crate) rejected: Option<(Frame, DropReason)>,
}

impl Outcome {
    fn reject(&mut self, frame: Frame, reason: DropReason) {
        self.rejected = Some((frame, reason));
    }
}

/// What has come of one group. Its frames stay as they arrived until it is released.
#[derive(Default)]
struct Slot {
    /// Its size, whether it has an XOR and whether that is to spare, and when that became known.
    shape: Option<((u8, bool, bool), Time)>,
    /// The packets that have come as they are, and how many.
    packets: [Option<Frame>; MAX_GROUP],
    arrived: u8,
    sum: Option<Frame>,
    /// Whether the piece on the congested link has come. Until then, so may plain packets before it.
    has_coded: bool,
    /// Uncoded packets between this group and the next.
    followers: Queue,
}

impl Slot {
    fn is_complete(&self) -> bool {
        let pieces = self.arrived + u8::from(self.sum.is_some());
        self.has_coded && self.shape.is_some_and(|((count, ..), _)| pieces >= count)
    }
}

/// The groups of one lane, from the first that has not been released.
#[derive(Default)]
struct Window {
    first: u32,
    slots: VecDeque<Slot>,
    bytes: u64,
    /// How many of the groups just before `first` were complete, in a row.
    complete: u32,
}

pub(crate) struct Decoder {
    encoder: (NodeId, PortId),
    data_lanes: LaneSet,
    max_groups: usize,
    allowance: u64,
    reserve: u64,
    lanes: [Window; Lane::COUNT],
    ack: Ack,
    owes_ack: bool,
    ack_allowed_at: Time,
    ack_every: Time,
    /// The bytes held on all lanes.
    held: Gauge,
    /// For each group, from its first piece to its release.
    waits: Recorder,
}

impl Decoder {
    pub(crate) fn new(data_lanes: LaneSet, budget: Time, port: &PortTable) -> Self {
        let mut lanes: [Window; Lane::COUNT] = Default::default();
        for lane in data_lanes.iter().filter(|_| port.decoder_reserve.get() > 0) {
            lanes[lane.index()].slots.reserve(port.max_groups);
        }
        Self {
            encoder: (port.peer, port.peer_port),
            data_lanes,
            max_groups: port.max_groups,
            allowance: port.decoder_allowance.get(),
            reserve: port.decoder_reserve.get(),
            lanes,
            ack: Ack::default(),
            owes_ack: false,
            ack_allowed_at: Time::ZERO,
            ack_every: budget / ACKS_PER_BUDGET,
            held: Gauge::new(),
            waits: Recorder::coarse(),
        }
    }

    /// Whether it can hold `len` more bytes on `lane` without their being charged to the link.
    pub(crate) fn has_allowance(&self, lane: Lane, len: usize) -> bool {
        self.lanes[lane.index()].bytes + len as u64 <= self.allowance
    }

    /// Whether all packets of `group` are known to have gone on.
    pub(crate) fn has_released(&self, lane: Lane, group: u32) -> bool {
        let Window { first, complete, .. } = self.lanes[lane.index()];
        precedes(group, first) && first.wrapping_sub(group) <= complete
    }

    /// Notes that a recovery packet or a probe has come to the end of `path`.
    pub(crate) fn note_arrival(&mut self, path: usize, route: Route) {
        self.ack.paths[path] = (route.sequence, route.spare_kbps);
        self.owes_ack = true;
    }

    /// Takes a frame with `piece`, which is the group's `coded` one or a recovery packet.
    pub(crate) fn handle_piece(
        &mut self,
        env: &mut Env,
        piece: Piece,
        coded: bool,
        frame: Frame,
        outcome: &mut Outcome,
    ) {
        let (len, shape) = (env.pool.len(&frame) as u64, (piece.count, piece.xor, piece.protected));
        if piece.protected && self.has_released(piece.lane, piece.group) {
            return outcome.surplus.push(&mut env.pool, frame);
        }
        let is_sum = coded && piece.xor;
        let ours = (piece.origin.0.into(), piece.origin.1) == self.encoder;
        let slot = ours.then_some(()).ok_or(DropReason::Malformed);
        let slot = slot.and_then(|()| self.slot(piece.lane, piece.group, len)).and_then(|slot| {
            let fits = slot.shape.get_or_insert((shape, env.now)).0 == shape
                && (is_sum || slot.packets[usize::from(piece.index)].is_none())
                && !(coded && slot.has_coded);
            fits.then_some(slot).ok_or(DropReason::Malformed)
        });
        let slot = match slot {
            Ok(slot) => slot,
            Err(reason) => return outcome.reject(frame, reason),
        };
        *if is_sum { &mut slot.sum } else { &mut slot.packets[usize::from(piece.index)] } =
            Some(frame);
        slot.arrived += u8::from(!is_sum);
        slot.has_coded |= coded;
        self.lanes[piece.lane.index()].bytes += len;
        self.release_complete(env, piece.lane, outcome);
    }

    /// Takes an uncoded packet that must wait for the groups before `next_group`.
    pub(crate) fn handle_follower(
        &mut self,
        env: &mut Env,
        lane: Lane,
        next_group: u32,
        frame: Frame,
        outcome: &mut Outcome,
    ) {
        unwrap(&mut env.pool, &frame, lane);
        if !precedes(self.lanes[lane.index()].first, next_group) {
            return outcome.packets.push(&mut env.pool, frame);
        }
        let len = env.pool.len(&frame) as u64;
        match self.slot(lane, next_group.wrapping_sub(1), len) {
            Ok(slot) => slot.followers.push(&mut env.pool, frame),
            Err(reason) => return outcome.reject(frame, reason),
        }
        self.lanes[lane.index()].bytes += len;
    }

    /// Gives up waiting for each lane's groups before the given one, and releases what there is.
    pub(crate) fn handle_settle(
        &mut self,
        env: &mut Env,
        settled: [u32; Lane::COUNT],
        outcome: &mut Outcome,
    ) {
        for lane in self.data_lanes.iter() {
            let behind =
                settled[lane.index()].wrapping_sub(self.lanes[lane.index()].first) as usize;
            if behind <= self.max_groups {
                (0..behind).for_each(|_| self.release_first(env, lane, outcome));
                self.release_complete(env, lane, outcome);
            }
        }
        self.owes_ack = true;
    }

    /// Gives up waiting for any group, and releases what there is.
    pub(crate) fn flush(&mut self, env: &mut Env, outcome: &mut Outcome) {
        for lane in self.data_lanes.iter() {
            (0..self.lanes[lane.index()].slots.len())
                .for_each(|_| self.release_first(env, lane, outcome));
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held.level() == 0
    }

    /// When [`Self::poll_ack`] has something.
    #[inline]
    pub(crate) fn deadline(&self) -> Time {
        if self.owes_ack { self.ack_allowed_at } else { Time::NEVER }
    }

    pub(crate) fn stats(&self, env: &Env) -> DecoderStats {
        DecoderStats {
            held_bytes: self.held.distribution(env.now, &env.window),
            wait_ns: self.waits.distribution(),
        }
    }

    /// The most that it has ever held.
    pub(crate) fn peak_bytes(&self) -> u64 {
        self.held.peak()
    }

    /// Notes what it holds, after a frame has been handled.
    pub(crate) fn measure(&mut self, env: &Env) {
        self.held.set(env.now, &env.window, self.lanes.iter().map(|window| window.bytes).sum());
    }

    /// The acknowledgement that is due, if any. A lane is backed up if more than `limit` of the bytes
    /// that are `charged` to it have left the decoder, and wait in the router's queues.
    pub(crate) fn poll_ack(
        &mut self,
        now: Time,
        charged: impl Fn(Lane) -> u64,
        limit: u64,
    ) -> Option<Ack> {
        (self.deadline() <= now).then(|| {
            (self.owes_ack, self.ack_allowed_at) = (false, now + self.ack_every);
            let own = |lane: Lane| self.lanes[lane.index()].bytes.saturating_sub(self.allowance);
            let backed_up = |&lane: &Lane| charged(lane) > own(lane) + limit;
            self.ack.backed_up = self.data_lanes.iter().filter(backed_up).collect();
            self.ack
        })
    }

    /// The slot of `group`, if it is still open and there is room for `len` more bytes.
    fn slot(&mut self, lane: Lane, group: u32, len: u64) -> Result<&mut Slot, DropReason> {
        let window = &mut self.lanes[lane.index()];
        let position = group.wrapping_sub(window.first) as usize;
        if precedes(group, window.first) {
            // Later packets have gone on, and this one may not follow them.
            return Err(DropReason::Undecodable);
        } else if position >= self.max_groups || !self.data_lanes.contains(lane) {
            return Err(DropReason::Malformed);
        } else if window.bytes + len > self.reserve {
            return Err(DropReason::BufferFull);
        } else if position >= window.slots.len() {
            window.slots.resize_with(position + 1, Slot::default);
        }
        Ok(&mut window.slots[position])
    }

    fn release_complete(&mut self, env: &mut Env, lane: Lane, outcome: &mut Outcome) {
        while self.lanes[lane.index()].slots.front().is_some_and(Slot::is_complete) {
            self.release_first(env, lane, outcome);
        }
    }

    /// Releases what has come of the first group, complete or not, and then its followers.
    fn release_first(&mut self, env: &mut Env, lane: Lane, outcome: &mut Outcome) {
        let window = &mut self.lanes[lane.index()];
        let mut slot = window.slots.pop_front().unwrap_or_default();
        window.first = window.first.wrapping_add(1);
        (self.ack.released[lane.index()], self.owes_ack) = (window.first, true);

        let (pool, complete) = (&mut env.pool, slot.is_complete());
        window.complete = if complete { window.complete.saturating_add(1) } else { 0 };
        let ((count, ..), since) = slot.shape.unwrap_or_default();
        if slot.shape.is_some() && env.window.contains(&env.now) {
            self.waits.record((env.now - since).as_nanos());
        }
        for frame in slot.packets.iter().chain([&slot.sum]).flatten() {
            window.bytes -= pool.len(frame) as u64;
            // The wait for the rest of the group counts toward this hop's latency.
            pool.receipt_mut(frame).since = since;
            unwrap(pool, frame, lane);
        }
        if let Some(sum) = slot.sum.take() {
            match slot.packets[..count.into()].iter().position(Option::is_none) {
                _ if !complete => outcome.undecodable.push(pool, sum),
                Some(missing) => {
                    slot.packets.iter().flatten().for_each(|other| xor_packets(pool, &sum, other));
                    drop_padding(pool, &sum, lane);
                    slot.packets[missing] = Some(sum);
                }
                None => outcome.surplus.push(pool, sum),
            }
            env.counters.decoded_packets += u64::from(count) * u64::from(complete);
        }
        slot.packets.into_iter().flatten().for_each(|frame| outcome.packets.push(pool, frame));
        window.bytes -= slot.followers.bytes();
        while let Some(frame) = slot.followers.pop(pool) {
            outcome.packets.push(pool, frame);
        }
    }
}
