//! The frames that are on their way to one node.
//!
//! A frame is only appended when it is sent. Those that are due are sorted when the node has its turn.

use xorfabric_proto::{PortId, Time};

use super::timed::TimedQueue;
use crate::pool::Batch;

/// The longest time that one turn may cover. Times within a turn must fit their part of a sort key.
pub(super) const LONGEST_TURN: Time = Time::nanos((1 << 20) - 1);
const FIRST_CAPACITY: usize = 32;

/// Frames that arrive together.
pub(super) struct Arrival {
    pub(super) at: Time,
    pub(super) port: PortId,
    pub(super) frames: Batch,
}

pub(super) struct Inbox {
    /// The time of the earliest arrival.
    earliest: Time,
    /// Arrivals in the order in which they were added.
    fresh: Vec<Arrival>,
    /// The arrivals that were far off at a turn. Later turns need not look at them again.
    far: TimedQueue<(PortId, Batch)>,
}

/// The arrivals of one turn.
#[derive(Default)]
pub(super) struct Due {
    arrivals: Vec<Arrival>,
    /// For each arrival, its time within the turn (20 bits), its port (12 bits) and its index (32 bits).
    keys: Vec<u64>,
}

impl Inbox {
    pub(super) fn new() -> Self {
        Self {
            earliest: Time::NEVER,
            fresh: Vec::with_capacity(FIRST_CAPACITY),
            far: TimedQueue::with_capacity(FIRST_CAPACITY),
        }
    }

    #[inline(always)]
    pub(super) fn earliest(&self) -> Time {
        self.earliest
    }

    /// Returns the number of arrivals that are not far off.
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.fresh.len()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, arrival: Arrival) {
        self.earliest = self.earliest.min(arrival.at);
        self.fresh.push(arrival);
    }

    /// Moves the arrivals up to `end` into `due`. The turn's `start` is at most [`LONGEST_TURN`] before `end`, and an
    /// earlier arrival counts as one at `start`.
    #[inline]
    pub(super) fn take(&mut self, [start, end]: [Time; 2], due: &mut Due) {
        due.arrivals.clear();
        due.keys.clear();
        if self.earliest > end {
            return;
        }
        let mut add = |arrival: Arrival| {
            let place =
                (arrival.at.max(start) - start).as_nanos() << 12 | arrival.port.index() as u64;
            due.keys.push(place << 32 | due.arrivals.len() as u64);
            due.arrivals.push(arrival);
        };
        while let Some((at, (port, frames))) = self.far.pop_until(end) {
            add(Arrival { at, port, frames });
        }
        let near = end + (end - start) * 3;
        let (mut earliest, mut kept) = (Time::NEVER, 0);
        for index in 0..self.fresh.len() {
            let Arrival { at, port, ref mut frames } = self.fresh[index];
            let frames = std::mem::take(frames);
            if at <= end {
                add(Arrival { at, port, frames });
            } else if at <= near {
                earliest = earliest.min(at);
                self.fresh[kept] = Arrival { at, port, frames };
                kept += 1;
            } else {
                self.far.push(at, (port, frames));
            }
        }
        self.fresh.truncate(kept);
        self.earliest = earliest.min(self.far.next_time());
        if due.keys.len() > 1 {
            due.keys.sort_unstable();
        }
    }

    /// Returns all frames, in no order.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Batch> {
        let far = self.far.iter().map(|(_, frames)| frames);
        self.fresh.iter().map(|arrival| &arrival.frames).chain(far)
    }
}

impl Due {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.arrivals.len()
    }

    /// Returns the arrival at this `place`. Arrivals go by time, then by port, and then in the order in which they were
    /// added.
    #[inline(always)]
    pub(super) fn get(&self, place: usize) -> Option<&Arrival> {
        self.arrivals.get(*self.keys.get(place)? as u32 as usize)
    }

    /// Returns the arrival at this `place`, and leaves it without frames.
    #[inline(always)]
    pub(super) fn take(&mut self, place: usize) -> Option<Arrival> {
        let Arrival { at, port, frames } =
            self.arrivals.get_mut(*self.keys.get(place)? as u32 as usize)?;
        Some(Arrival { at: *at, port: *port, frames: std::mem::take(frames) })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use xorfabric_proto::random::Rng;

    use super::*;
    use crate::pool::{Pool, Queue};

    #[test]
    fn arrivals_come_by_time_and_port_and_otherwise_in_order() {
        let mut rng = Rng::new(1, "inbox", 0);
        for turn in [0, 3, 100, LONGEST_TURN.as_nanos()] {
            let mut pool = Pool::new(20_000, 0, 8).unwrap();
            let (mut inbox, mut due, mut plain) = (Inbox::new(), Due::default(), BTreeSet::new());
            let mut now = Time::ZERO;
            for number in 0..20_000u32 {
                let reach = 1 << rng.below(22);
                let at = now + Time::nanos(rng.below(reach));
                let port = PortId::new(rng.below(3) as usize * 128);
                let (frame, mut queue) = (pool.copy_in(&number.to_be_bytes()), Queue::default());
                queue.push(&mut pool, frame.unwrap());
                inbox.push(Arrival { at, port, frames: queue.into_batch() });
                plain.insert((at, port, number.to_be_bytes().to_vec()));
                if rng.below(3) == 0 {
                    let start = inbox.earliest();
                    now = start + Time::nanos(turn);
                    inbox.take([start, now], &mut due);
                    for Arrival { at, port, frames } in (0..).map_while(|place| due.take(place)) {
                        let bytes = frames.iter(&pool).next().unwrap().to_vec();
                        assert_eq!(Some((at, port, bytes)), plain.pop_first());
                    }
                    assert!(inbox.earliest() > now);
                }
                assert_eq!(inbox.earliest(), plain.first().map_or(Time::NEVER, |first| first.0));
            }
            assert_eq!(inbox.iter().count(), plain.len());
        }
    }
}
