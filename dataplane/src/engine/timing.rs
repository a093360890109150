//! What a live engine measures of its own timekeeping: how late it was, and when it stalled.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use xorfabric_proto::{Time, nanos};

use super::merge::Merge;
use crate::measure::{Distribution, Recorder};

/// The most separate stalls that one log keeps. Memory is used only as the log fills.
const MOST_STALLS: usize = 1 << 18;

/// Returns what the machine's monotonic clock read at `instant`. All processes of the machine agree on that time.
pub fn machine_time(instant: Instant) -> Time {
    instant.saturating_duration_since(machine_start()).into()
}

/// Returns the instant at which the machine's monotonic clock read `time`. It is the inverse of [`machine_time`].
pub fn machine_instant(time: Time) -> Instant {
    machine_start() + Duration::from(time)
}

pub(super) fn machine_start() -> Instant {
    static START: OnceLock<Instant> = OnceLock::new();
    // An interruption between the two readings makes the start seem earlier than it was.
    let guess = |_| {
        let now = Instant::now();
        now.checked_sub(clock_gettime(ClockId::Monotonic).try_into().ok()?)
    };
    *START.get_or_init(|| (0..16).filter_map(guess).max().unwrap_or_else(Instant::now))
}

/// How well a live engine has kept up with the wall clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    /// The distribution of lateness: how long after it was due each frame was sent, and the longest that each frame
    /// from a host can have lain unread. Hellos are left out.
    pub lateness_ns: Distribution,
    /// For how long the fabric's clock stood still, because the engine was too far behind.
    pub slipped: Time,
    /// The time that the engine's threads spent on frames and timers, summed over the threads.
    pub busy: Time,
}

/// The samples behind a [`Timing`], in a form that can be added up over threads and over time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TimingSamples {
    pub(super) lateness: Recorder,
    pub(super) slipped: Time,
    pub(super) busy: Time,
    /// The stalls during a run.
    pub stalls: Vec<Stall>,
}

impl Default for TimingSamples {
    fn default() -> Self {
        Self {
            lateness: Recorder::fine(),
            slipped: Time::ZERO,
            busy: Time::ZERO,
            stalls: Vec::new(),
        }
    }
}

impl Merge for TimingSamples {
    fn merge(&mut self, other: Self) {
        self.lateness.merge(&other.lateness);
        self.slipped = self.slipped.max(other.slipped);
        self.busy += other.busy;
        self.stalls.extend(other.stalls);
    }
}

impl TimingSamples {
    /// Adds the samples that the same engine took during a later time.
    pub fn append(&mut self, later: &Self) {
        self.lateness.merge(&later.lateness);
        self.slipped += later.slipped;
        self.busy += later.busy;
    }

    /// Returns the summary of the samples.
    pub fn timing(&self) -> Timing {
        Timing { lateness_ns: self.lateness.distribution(), slipped: self.slipped, busy: self.busy }
    }
}

/// A stretch of wall-clock time during which packets were overdue, counted from the start of the traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stall {
    /// When the first of the overdue packets was due.
    #[serde(with = "nanos")]
    pub start: Time,
    /// When the last of the overdue packets was handled.
    #[serde(with = "nanos")]
    pub end: Time,
    /// The longest time by which any of the overdue packets was late.
    #[serde(with = "nanos")]
    pub delay: Time,
}

/// The stalls of one thread. Recording one never allocates.
#[derive(Debug, Default)]
pub struct StallLog {
    stalls: Vec<Stall>,
}

impl StallLog {
    /// Lateness below this time is a thread's usual overhead, and is not logged as a stall.
    pub const SHORTEST: Time = Time::micros(100);

    /// Returns an empty log that records. The default log has no room, and records nothing.
    pub fn recording() -> Self {
        Self { stalls: Vec::with_capacity(MOST_STALLS) }
    }

    /// Notes that work which was `due` at one time was only `done` at another. Stalls that overlap become one.
    /// A full log extends its last stall, so it errs towards too much stalled time.
    #[inline]
    pub fn record(&mut self, due: Time, done: Time) {
        let delay = done - due;
        if delay < Self::SHORTEST {
            return;
        }
        let has_room = self.stalls.len() < self.stalls.capacity();
        match self.stalls.last_mut() {
            Some(last) if due <= last.end || !has_room => {
                last.start = last.start.min(due);
                last.end = last.end.max(done);
                last.delay = last.delay.max(delay);
            }
            _ if has_room => self.stalls.push(Stall { start: due, end: done, delay }),
            _ => {}
        }
    }

    /// Removes and returns the stalls. The log records nothing afterwards.
    pub fn take(&mut self) -> Vec<Stall> {
        std::mem::take(&mut self.stalls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logged(mut log: StallLog, records: &[[u64; 2]]) -> Vec<[u64; 3]> {
        for &[due, done] in records {
            log.record(Time::micros(due), Time::micros(done));
        }
        let micros = |time: Time| time.as_nanos() / 1000;
        log.take().iter().map(|stall| [stall.start, stall.end, stall.delay].map(micros)).collect()
    }

    #[test]
    fn overlapping_stalls_become_one_and_usual_lateness_is_no_stall() {
        let records = [[0, 99], [1000, 3000], [2500, 3100], [5000, 5100]];
        assert_eq!(
            logged(StallLog::recording(), &records),
            [[1000, 3100, 2000], [5000, 5100, 100]]
        );
        assert!(logged(StallLog::default(), &records).is_empty());
    }

    #[test]
    fn a_full_log_still_covers_every_stall() {
        let log = StallLog { stalls: Vec::with_capacity(1) };
        assert_eq!(logged(log, &[[0, 200], [9000, 9500]]), [[0, 9500, 500]]);
    }
}
