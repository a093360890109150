//! An adapter's bounded queue for each destination and class. Destinations take turns.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use xorfabric_proto::{Bytes, Lane, NodeId};

use crate::pool::{Frame, Pool, Queue};

/// The bytes of its own packets that an adapter keeps for a lane, however long that is paused.
const MOST_AHEAD: u64 = 4 << 20;

type Key = (NodeId, Lane);

#[derive(Default)]
struct Backlog {
    key: Key,
    frames: Queue,
    ip_bytes: u64,
}

/// Only queues that hold something have a place, since a host seldom talks to all the others at once.
pub(super) struct Queues {
    limit: u64,
    backlogs: Vec<Backlog>,
    places: FxHashMap<Key, usize>,
    free: Vec<usize>,
    /// The place that was pushed to last. Packets come in bursts, so this saves most searches.
    latest: usize,
    turns: [VecDeque<usize>; Lane::COUNT],
    /// The adapter's own packets, which go before all turns.
    ahead: [Queue; Lane::COUNT],
}

impl Queues {
    pub(super) fn new(limit: Bytes) -> Self {
        let (backlogs, places, free, turns, ahead) = Default::default();
        Self { limit: limit.get(), backlogs, places, free, latest: 0, turns, ahead }
    }

    #[inline(always)]
    fn find(&self, key: Key) -> Option<usize> {
        match self.backlogs.get(self.latest) {
            Some(latest) if latest.key == key && !latest.frames.is_empty() => Some(self.latest),
            _ if self.places.is_empty() => None,
            _ => self.places.get(&key).copied(),
        }
    }

    #[inline(always)]
    pub(super) fn has_room(&self, destination: NodeId, lane: Lane, ip_len: usize) -> bool {
        let queued = self.find((destination, lane)).map_or(0, |at| self.backlogs[at].ip_bytes);
        queued + ip_len as u64 <= self.limit
    }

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
        let key = (destination, lane);
        self.latest = self.find(key).unwrap_or_else(|| self.open(key));
        let backlog = &mut self.backlogs[self.latest];
        pool.receipt_mut(&frame).charge = ip_len as u16;
        backlog.ip_bytes += ip_len as u64;
        backlog.frames.push(pool, frame);
    }

    fn open(&mut self, key: Key) -> usize {
        let place = self.free.pop().unwrap_or_else(|| {
            self.backlogs.push(Backlog::default());
            self.backlogs.len() - 1
        });
        self.backlogs[place].key = key;
        self.places.insert(key, place);
        self.turns[key.1.index()].push_back(place);
        place
    }

    #[inline(always)]
    pub(super) fn pop(&mut self, pool: &Pool, lane: Lane) -> Option<Frame> {
        if !self.ahead[lane.index()].is_empty() {
            return self.ahead[lane.index()].pop(pool);
        }
        let turns = &mut self.turns[lane.index()];
        let place = *turns.front()?;
        let backlog = &mut self.backlogs[place];
        let frame = backlog.frames.pop(pool)?;
        backlog.ip_bytes -= u64::from(pool.receipt(&frame).charge);
        if backlog.frames.is_empty() {
            turns.pop_front();
            self.places.remove(&backlog.key);
            self.free.push(place);
        } else if turns.len() > 1 {
            turns.rotate_left(1);
        }
        Some(frame)
    }
}
