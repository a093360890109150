//! The fabric's clock, which follows the wall clock but can be made to stand still.
//!
//! After a stall the engine replays the missed time, event by event, so every pause takes effect when it should and no
//! headroom is exceeded. But hosts get that time's frames in a burst, so the replay is limited. For the rest, the
//! fabric's clock slips behind the wall clock for good.
//!
//! Agents are separate processes and cannot slip together. They use the machine's clock, and skip the time that they do
//! not replay.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use xorfabric_proto::Time;
use xorfabric_proto::settings::EngineLag;

use crate::engine::timing::machine_start;

/// The limits on how late the live engine can be. A live fabric's headroom and timers are planned for them.
pub const ENGINE_LAG: EngineLag = EngineLag {
    step: Time::micros(20),
    thread_lead: Time::micros(100),
    catch_up: Time::millis(10),
};

/// The fabric's clock. Each thread has a clone, and all clones slip together.
#[derive(Clone)]
pub(super) struct Clock {
    started: Instant,
    slipped: Arc<AtomicU64>,
    last_entry: Time,
    pub(super) longest_catch_up: Time,
}

impl Clock {
    pub(super) fn start() -> Self {
        Self {
            started: Instant::now(),
            slipped: Arc::default(),
            last_entry: Time::ZERO,
            longest_catch_up: ENGINE_LAG.catch_up,
        }
    }

    /// Returns a clock with the same start, which slips by itself.
    pub(super) fn apart(&self) -> Self {
        Self { started: self.started, ..Self::start() }
    }

    pub(super) fn of_machine() -> Self {
        Self { started: machine_start(), ..Self::start() }
    }

    /// Returns the wall-clock time since the clock's start.
    #[inline]
    pub(super) fn wall(&self) -> Time {
        self.wall_at(Instant::now())
    }

    #[inline]
    pub(super) fn wall_at(&self, instant: Instant) -> Time {
        instant.saturating_duration_since(self.started).into()
    }

    /// Returns what the fabric's clock should read at the wall-clock time `wall`.
    #[inline]
    pub(super) fn fabric(&self, wall: Time) -> Time {
        wall - self.slipped()
    }

    /// Returns when a frame that is read from a host at `wall` enters the fabric, which should be by `latest`. Neither
    /// that limit nor a slip may let the frame overtake frames that were read before it.
    #[inline]
    pub(super) fn entry(&mut self, wall: Time, latest: Time) -> Time {
        self.last_entry = self.last_entry.max(self.fabric(wall).min(latest));
        self.last_entry
    }

    #[inline]
    pub(super) fn slipped(&self) -> Time {
        Time::nanos(self.slipped.load(Relaxed))
    }

    /// Slips the clock until an event at `oldest` is at most `longest_catch_up` overdue at `wall`.
    #[inline]
    pub(super) fn limit_lag(&self, wall: Time, oldest: Time) {
        let needed = wall - oldest - self.longest_catch_up;
        if needed > self.slipped() {
            self.slipped.fetch_max(needed.as_nanos(), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_cannot_be_caught_up_is_lost() {
        let clock = Clock::start();
        clock.limit_lag(Time::millis(500), Time::NEVER);
        clock.limit_lag(Time::millis(500), Time::millis(490));
        assert_eq!(clock.fabric(Time::millis(500)), Time::millis(500));
        clock.limit_lag(Time::millis(700), Time::millis(500));
        assert_eq!(
            (clock.fabric(Time::millis(700)), clock.slipped()),
            (Time::millis(510), Time::millis(190))
        );
    }

    #[test]
    fn a_slip_does_not_reorder_what_hosts_send() {
        let mut clock = Clock::start();
        let before = clock.entry(Time::millis(700), Time::NEVER);
        clock.limit_lag(Time::millis(701), Time::millis(500));
        assert!(clock.entry(Time::millis(702), Time::NEVER) >= before);
        assert!(clock.entry(Time::millis(703), Time::ZERO) >= before);
    }
}
