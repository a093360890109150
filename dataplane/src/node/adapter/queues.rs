//! An adapter's bounded queue for each channel. Channels take turns, but for those that rate control has
//! parked. Within one, so do the host's packets and each flow that the adapter sends itself.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::FxHashMap;
use xorfabric_proto::{Bytes, FlowId, Lane, NodeId, Time};

use crate::pool::{Frame, Pool, Queue};

/// The bytes of its own packets that an adapter keeps for a lane, however long that is paused.
const MOST_AHEAD: u64 = 4 << 20;

/// What has one queue, and one rate or window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct QueueKey {
    pub(super) destination: NodeId,
    pub(super) lane: Lane,
    /// The number of the reliable flow that has it to itself.
    pub(super) flow: Option<FlowId>,
}

impl QueueKey {
    /// That of the host's packets.
    #[inline(always)]
    pub(super) fn shared(destination: NodeId, lane: Lane) -> Self {
        Self { destination, lane, flow: None }
    }
}

#[derive(Default)]
struct Backlog {
    key: QueueKey,
    frames: Queue,
    ip_bytes: u64,
    /// When its turns start again, if it has none.
    parked_until: Option<Time>,
    /// The flows that have a packet to make, and whether the first is to go before the next frame.
    flows: VecDeque<FlowId>,
    is_flows_turn: bool,
}

impl Backlog {
    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.frames.is_empty() && self.flows.is_empty()
    }
}

/// Only queues that hold something have a place, since a host seldom talks to all the others at once.
pub(super) struct Queues {
    limit: u64,
    backlogs: Vec<Backlog>,
    places: FxHashMap<QueueKey, usize>,
    free: Vec<usize>,
    /// The place that was pushed to last. Packets come in bursts, so this saves most searches.
    latest: usize,
    turns: [VecDeque<usize>; Lane::COUNT],
    /// The adapter's own packets, which go before all turns.
    ahead: [Queue; Lane::COUNT],
    /// The places that were parked, with until when. Some have been woken since.
    parked: BinaryHeap<Reverse<(Time, usize)>>,
}

impl Queues {
    pub(super) fn new(limit: Bytes) -> Self {
        let (backlogs, places, free, turns, ahead, parked) = Default::default();
        Self { limit: limit.get(), backlogs, places, free, latest: 0, turns, ahead, parked }
    }

    #[inline(always)]
    fn find(&self, key: QueueKey) -> Option<usize> {
        match self.backlogs.get(self.latest) {
            Some(latest) if latest.key == key && !latest.is_empty() => Some(self.latest),
            _ if self.places.is_empty() => None,
            _ => self.places.get(&key).copied(),
        }
    }

    #[inline(always)]
    pub(super) fn has_room(&self, destination: NodeId, lane: Lane, ip_len: usize) -> bool {
        let queued = self
            .find(QueueKey::shared(destination, lane))
            .map_or(0, |at| self.backlogs[at].ip_bytes);
        queued + ip_len as u64 <= self.limit
    }

    pub(super) fn holds(&self, channel: QueueKey) -> bool {
        self.find(channel).is_some()
    }

    /// The channel whose turn it is, unless a packet of the adapter's own comes first.
    #[inline]
    pub(super) fn next_channel(&self, lane: Lane) -> Option<QueueKey> {
        Some(self.next(lane)?.key)
    }

    #[inline(always)]
    fn next(&self, lane: Lane) -> Option<&Backlog> {
        let place =
            self.turns[lane.index()].front().filter(|_| self.ahead[lane.index()].is_empty())?;
        Some(&self.backlogs[*place])
    }

    /// The flow whose turn it is, in place of [`Self::pop`]. [`Self::end_turn`] must follow.
    #[inline]
    pub(super) fn next_flow(&self, lane: Lane) -> Option<FlowId> {
        let backlog =
            self.next(lane).filter(|next| next.is_flows_turn || next.frames.is_empty())?;
        backlog.flows.front().copied()
    }

    /// Gives a flow turns, until it has no more to send at the end of one.
    pub(super) fn enrol(&mut self, channel: QueueKey, flow: FlowId) {
        let place = self.find(channel).unwrap_or_else(|| self.open(channel));
        self.backlogs[place].flows.push_back(flow);
    }

    #[inline]
    pub(super) fn end_turn(&mut self, lane: Lane, has_more: bool) {
        let Some(&place) = self.turns[lane.index()].front() else { return };
        let backlog = &mut self.backlogs[place];
        let flow = backlog.flows.pop_front().filter(|_| has_more);
        backlog.flows.extend(flow);
        backlog.is_flows_turn = false;
        self.pass_turn(lane, place);
    }

    /// Takes the next channel out of the turns `until` a time.
    pub(super) fn park_next(&mut self, lane: Lane, until: Time) {
        if let Some(place) = self.turns[lane.index()].pop_front() {
            self.backlogs[place].parked_until = Some(until);
            self.parked.push(Reverse((until, place)));
        }
    }

    /// No later than when a parked one is due.
    #[inline]
    pub(super) fn wake_at(&self) -> Time {
        self.parked.peek().map_or(Time::NEVER, |first| first.0.0)
    }

    pub(super) fn wake_due(&mut self, now: Time) {
        while self.wake_at() <= now
            && let Some(Reverse((until, place))) = self.parked.pop()
        {
            if self.backlogs[place].parked_until == Some(until) {
                self.unpark(place);
            }
        }
    }

    /// Gives a channel its turns again, if it is parked.
    pub(super) fn wake(&mut self, channel: QueueKey) {
        self.find(channel).into_iter().for_each(|place| self.unpark(place));
    }

    fn unpark(&mut self, place: usize) {
        let backlog = &mut self.backlogs[place];
        if backlog.parked_until.take().is_some() {
            self.turns[backlog.key.lane.index()].push_back(place);
        }
    }

    /// Whether [`Self::pop`] would give nothing.
    #[inline]
    pub(super) fn is_empty(&self, lane: Lane) -> bool {
        self.turns[lane.index()].is_empty() && self.ahead[lane.index()].is_empty()
    }

    pub(super) fn has_room_ahead(&self, lane: Lane) -> bool {
        self.ahead[lane.index()].bytes() < MOST_AHEAD
    }

    pub(super) fn push_ahead(&mut self, pool: &mut Pool, lane: Lane, frame: Frame) {
        self.ahead[lane.index()].push(pool, frame);
    }

    /// Queues a frame whose packet had `ip_len` bytes when the host sent it.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        pool: &mut Pool,
        destination: NodeId,
        lane: Lane,
        ip_len: usize,
        frame: Frame,
    ) {
        let key = QueueKey::shared(destination, lane);
        self.latest = self.find(key).unwrap_or_else(|| self.open(key));
        let backlog = &mut self.backlogs[self.latest];
        pool.metadata_mut(&frame).charge = ip_len as u16;
        backlog.ip_bytes += ip_len as u64;
        backlog.frames.push(pool, frame);
    }

    fn open(&mut self, key: QueueKey) -> usize {
        let place = self.free.pop().unwrap_or_else(|| {
            self.backlogs.push(Backlog::default());
            self.backlogs.len() - 1
        });
        self.backlogs[place].key = key;
        self.places.insert(key, place);
        self.turns[key.lane.index()].push_back(place);
        place
    }

    #[inline(always)]
    pub(super) fn pop(&mut self, pool: &Pool, lane: Lane) -> Option<Frame> {
        if !self.ahead[lane.index()].is_empty() {
            return self.ahead[lane.index()].pop(pool);
        }
        let place = *self.turns[lane.index()].front()?;
        let backlog = &mut self.backlogs[place];
        let frame = backlog.frames.pop(pool)?;
        backlog.ip_bytes -= u64::from(pool.metadata(&frame).charge);
        backlog.is_flows_turn = true;
        self.pass_turn(lane, place);
        Some(frame)
    }

    /// Takes all frames of a lane on which nothing is parked. Flows keep their turns.
    pub(super) fn flush(&mut self, pool: &mut Pool, lane: Lane) -> Queue {
        let mut all = std::mem::take(&mut self.ahead[lane.index()]);
        for place in self.turns[lane.index()].clone() {
            all.append(pool, std::mem::take(&mut self.backlogs[place].frames));
            self.backlogs[place].ip_bytes = 0;
            self.pass_turn(lane, place);
        }
        all
    }

    /// Moves on from the `place` whose turn it was.
    #[inline(always)]
    fn pass_turn(&mut self, lane: Lane, place: usize) {
        let (turns, backlog) = (&mut self.turns[lane.index()], &self.backlogs[place]);
        if backlog.is_empty() {
            turns.pop_front();
            self.places.remove(&backlog.key);
            self.free.push(place);
        } else if turns.len() > 1 {
            turns.rotate_left(1);
        }
    }
}
