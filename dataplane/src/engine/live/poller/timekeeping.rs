//! How a thread of the live engine measures its own lateness.

use xorfabric_proto::Time;

use super::Poller;
use crate::engine::timing::{StallLog, TimingSamples};

impl Poller {
    /// Starts measuring a run whose traffic begins at `start` on the wall clock, and has this `warmup`.
    pub(super) fn start_timing(&mut self, start: Time, warmup: Time) {
        self.run_start = Some(start);
        self.watched_from = start + warmup;
        self.stalls = StallLog::recording();
        self.wants_core_wait = self.is_agent();
    }

    /// Removes and returns what has been measured so far. If nothing is being measured, measuring starts now.
    pub(in crate::engine::live) fn take_timing(&mut self) -> TimingSamples {
        let slipped_now = self.clock.slipped();
        if self.watched_from == Time::NEVER {
            self.watched_from = self.clock.wall();
            self.slipped_before = slipped_now;
            self.wants_core_wait = true;
        }
        let slipped = slipped_now - std::mem::replace(&mut self.slipped_before, slipped_now);
        TimingSamples {
            lateness: self.lateness.take(),
            slipped: self.skipped.as_mut().map_or(slipped, std::mem::take),
            busy: std::mem::take(&mut self.busy),
            stalls: self.stalls.take(),
        }
    }

    /// Records the lateness of a number of `frames` that were `due` at one wall-clock time and `done` at another.
    #[inline]
    pub(super) fn record_lateness(&mut self, due: Time, done: Time, frames: usize) {
        if done >= self.watched_from {
            self.lateness.record_many((done - due).as_nanos(), frames as u64);
        }
        // A stall in the warm-up counts too, since its queues can outlast the warm-up.
        if let Some(start) = self.run_start {
            self.stalls.record(due - start, done - start);
        }
    }

    /// Ends the current turn at `wall`, and counts its time as busy if it had any work.
    #[inline]
    pub(super) fn count_busy_time(&mut self, wall: Time) {
        if self.worked_at >= self.turned_at && self.turned_at >= self.watched_from {
            self.busy += wall - self.turned_at;
        }
        self.turned_at = wall;
    }
}
