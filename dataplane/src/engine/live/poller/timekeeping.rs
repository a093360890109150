//! How a thread of the live engine measures its own lateness.

use std::ops::Range;
use std::time::Instant;

use xorfabric_proto::Time;

use super::Poller;
use crate::engine::live::timing::{StallLog, TimingSamples};

impl Poller {
    /// Announces a run whose traffic begins at `start`, and which is measured during `window` from then.
    pub(in crate::engine::live) fn watch(&mut self, start: Instant, window: &Range<Time>) {
        let start = self.clock.wall_at(start);
        self.run_start = Some(start);
        self.watched_from = start + window.start;
        self.stalls = StallLog::recording();
        self.wants_core_wait = self.is_member();
        let origin = self.clock.fabric(start);
        self.network.origin = origin;
        self.network.env.window = origin + window.start..origin + window.end;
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
        }
    }

    /// Notes that so many `frames` were `due` at one time of the wall clock, and `done` at another.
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
