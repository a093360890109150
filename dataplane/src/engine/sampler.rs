//! Samples the load, the pauses and the queues of one node's links.

use serde::{Deserialize, Serialize};
use xorfabric_proto::Time;

use crate::node::{FlowControl, Logic, Port};

/// The intervals for which memory is reserved at the start. A run seldom uses all that it may have in its drain.
const RESERVED_INTERVALS: usize = 256;

/// What one link did in one interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    /// The share of the interval for which the link sent. It is 0 if the link is not paced.
    pub load: f32,
    /// The share of the interval for which any lane was paused, or out of credit.
    pub paused: f32,
    /// The most bytes that waited for the link.
    pub peak_queue_bytes: u32,
}

/// Records the intervals of one node's links. A node takes its samples just before its next event, since nothing
/// changes until then. So a sample need not stop all nodes at once.
pub(super) struct Sampler {
    /// When the next sample is due. The first sample only starts an interval.
    due: Time,
    interval: Time,
    /// The number of samples that have been taken, and the number of intervals that are wanted.
    pub(super) taken: usize,
    count: usize,
    /// The busy and the paused time of each port at the last sample.
    last: Vec<[Time; 2]>,
    /// The intervals so far, each with an entry for every port.
    intervals: Vec<Interval>,
}

impl Sampler {
    /// A sampler that takes no sample.
    pub(super) const NONE: Self = Self {
        due: Time::NEVER,
        interval: Time::NEVER,
        taken: 0,
        count: 0,
        last: Vec::new(),
        intervals: Vec::new(),
    };

    /// Returns a sampler of `count` intervals from `origin` on, for so many `ports`.
    pub(super) fn new(ports: usize, origin: Time, interval: Time, count: usize) -> Self {
        Self {
            due: if count > 0 { origin } else { Time::NEVER },
            interval,
            taken: 0,
            count,
            last: vec![[Time::ZERO; 2]; ports],
            intervals: Vec::with_capacity(ports * count.min(RESERVED_INTERVALS)),
        }
    }

    /// Takes the samples that are due before `time`, at which the node has its next event. Returns whether there were any.
    #[inline(always)]
    pub(super) fn catch_up(&mut self, node: &mut impl Logic, time: Time) -> bool {
        let is_due = self.due < time;
        while self.due < time {
            self.sample(node.ports_mut());
        }
        is_due
    }

    /// Takes the samples up to the end of the interval in which a run has ended `now`.
    pub(super) fn finish(&mut self, node: &mut impl Logic, now: Time) {
        self.catch_up(node, now + self.interval);
    }

    #[cold]
    fn sample(&mut self, ports: &mut [Port]) {
        for (port, last) in ports.iter_mut().zip(&mut self.last) {
            let busy = port.link.busy_time(self.due).unwrap_or_default();
            let paused = port.flow.paused_time(self.due);
            let share = |time: Time| (time.as_secs() / self.interval.as_secs()) as f32;
            let peak_queue_bytes = port.depth.take_recent_peak().try_into().unwrap_or(u32::MAX);
            let [was_busy, was_paused] = std::mem::replace(last, [busy, paused]);
            if self.taken > 0 {
                self.intervals.push(Interval {
                    load: share(busy - was_busy),
                    paused: share(paused - was_paused),
                    peak_queue_bytes,
                });
            }
        }
        self.taken += 1;
        self.due = if self.taken <= self.count { self.due + self.interval } else { Time::NEVER };
    }

    /// Returns the intervals of each port.
    pub(super) fn into_intervals(self) -> impl Iterator<Item = Vec<Interval>> {
        let ports = self.last.len();
        (0..ports)
            .map(move |port| self.intervals.iter().skip(port).step_by(ports).copied().collect())
    }
}
