//! An adapter's bounded queue for each channel (a `QueueKey`). Channels take turns, except those that rate control has
//! parked. Within a channel, the host's packets take turns with each flow that the adapter itself sends.

use crate::memory::{prefetch, prefetch_few};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::FxHashMap;
use xorfabric_proto::{Bytes, FlowId, Lane, NodeId, Time};

use crate::pool::{Frame, Pool, Queue};

/// The bytes of its own packets that an adapter keeps for a lane, however long that is paused.
const MOST_AHEAD: u64 = 4 << 20;

/// Identifies a channel: the traffic that shares one queue, and one rate or window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct QueueKey {
    pub(super) destination: NodeId,
    pub(super) lane: Lane,
    /// The reliable flow that has this channel to itself, or `None` if the channel is shared.
    pub(super) flow: Option<FlowId>,
}

impl QueueKey {
    /// Returns the key of the channel that carries the host's own packets to `destination` on `lane`.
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
    /// When the channel's turns start again, if it is parked.
    parked_until: Option<Time>,
    /// The flows that have a packet to make. `is_flows_turn` says whether the first goes before the next frame.
    flows: VecDeque<FlowId>,
    is_flows_turn: bool,
}

impl Backlog {
    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.frames.is_empty() && self.flows.is_empty()
    }
}

/// The queues of one adapter. Only those in use have an entry, since a host seldom talks to all others at once.
pub(super) struct Queues {
    limit: u64,
    backlogs: Vec<Backlog>,
    places: FxHashMap<QueueKey, usize>,
    free: Vec<usize>,
    /// The index of the backlog that was pushed to last. Packets come in bursts, so this saves most lookups.
    latest: usize,
    turns: [VecDeque<usize>; Lane::COUNT],
    /// The adapter's own packets, which are sent before those of any channel.
    ahead: [Queue; Lane::COUNT],
    /// The wake time and index of each parked backlog. Some of them have been woken since.
    parked: BinaryHeap<Reverse<(Time, usize)>>,
}

impl Queues {
    pub(super) fn new(limit: Bytes) -> Self {
        let (backlogs, places, free, turns, ahead, parked) = Default::default();
        Self { limit: limit.get(), backlogs, places, free, latest: 0, turns, ahead, parked }
    }

    /// Starts to fetch the backlogs, if they are few.
    pub(super) fn prefetch(&self) {
        prefetch_few(self.backlogs.iter());
        prefetch_few(self.places.keys());
        prefetch_few(self.free.iter());
        self.parked.peek().into_iter().for_each(prefetch);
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
        self.ip_bytes(destination, lane) + ip_len as u64 <= self.limit
    }

    /// Returns the IP bytes of the host's own packets that wait for `destination` on `lane`.
    #[inline(always)]
    pub(super) fn ip_bytes(&self, destination: NodeId, lane: Lane) -> u64 {
        self.find(QueueKey::shared(destination, lane)).map_or(0, |at| self.backlogs[at].ip_bytes)
    }

    pub(super) fn holds(&self, channel: QueueKey) -> bool {
        self.find(channel).is_some()
    }

    /// Returns the channel whose turn it is on `lane`, unless one of the adapter's own packets comes first.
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

    /// Returns the flow whose turn it is on `lane`, if any. Then call [`Self::end_turn`] in place of [`Self::pop`].
    #[inline]
    pub(super) fn next_flow(&self, lane: Lane) -> Option<FlowId> {
        let backlog =
            self.next(lane).filter(|next| next.is_flows_turn || next.frames.is_empty())?;
        backlog.flows.front().copied()
    }

    /// Adds `flow` to the round robin of `channel`, where it stays until it ends a turn with no more to send.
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

    /// Gives `channel`, whose turn has just ended, the next turn too, if it has more to send.
    pub(super) fn keep_turn(&mut self, channel: QueueKey) {
        let turns = &mut self.turns[channel.lane.index()];
        if turns.back().is_some_and(|&last| self.backlogs[last].key == channel) {
            turns.rotate_right(1);
        }
    }

    /// Parks the next channel of `lane`, which gets no turns before `until`.
    pub(super) fn park_next(&mut self, lane: Lane, until: Time) {
        if let Some(place) = self.turns[lane.index()].pop_front() {
            self.backlogs[place].parked_until = Some(until);
            self.parked.push(Reverse((until, place)));
        }
    }

    /// Returns a time no later than when the first parked channel is due.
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

    /// Returns whether `lane` has nothing to send, not counting parked channels.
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

    /// Removes and returns all frames of `lane`, on which no channel may be parked. Flows keep their turns.
    pub(super) fn flush(&mut self, pool: &mut Pool, lane: Lane) -> Queue {
        let mut all = std::mem::take(&mut self.ahead[lane.index()]);
        for place in self.turns[lane.index()].clone() {
            all.append(pool, std::mem::take(&mut self.backlogs[place].frames));
            self.backlogs[place].ip_bytes = 0;
            self.pass_turn(lane, place);
        }
        all
    }

    /// Ends the turn of the backlog at index `place`, and frees that backlog if it is empty.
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
