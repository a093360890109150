//! The fabric's clock, which follows the wall clock but can be made to stand still.
//!
//! After a stall the engine replays the missed time, event by event, so every pause takes effect
//! when it should and no headroom is exceeded. But hosts get that time's frames in a burst, so only
//! so much is replayed. For the rest, the fabric's clock slips behind the wall clock for good.
//!
//! Routers that are processes of their own cannot slip together. Their clocks are the machine's, and they skip the rest.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use xorfabric_proto::Time;
use xorfabric_proto::settings::EngineLag;

use crate::engine::timing::machine_start;

/// By how much the live engine can be late. A live fabric's headroom and timers are planned for it.
pub const ENGINE_LAG: EngineLag = EngineLag {
    step: Time::micros(20),
    thread_lead: Time::micros(100),
    catch_up: Time::millis(10),
};

/// Its clones, one for each thread, slip together.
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

    pub(super) fn of_machine() -> Self {
        Self { started: machine_start(), ..Self::start() }
    }

    /// The wall clock, counted from the start.
    #[inline]
    pub(super) fn wall(&self) -> Time {
        self.wall_at(Instant::now())
    }

    #[inline]
    pub(super) fn wall_at(&self, instant: Instant) -> Time {
        instant.saturating_duration_since(self.started).into()
    }

    /// What the fabric's clock should read at this time of the wall clock.
    #[inline]
    pub(super) fn fabric(&self, wall: Time) -> Time {
        wall - self.slipped()
    }

    /// When a frame that is read from a host at `wall` enters the fabric, if that is to be by `latest`.
    /// Neither that nor a slip may let the frame overtake those read before it.
    #[inline]
    pub(super) fn entry(&mut self, wall: Time, latest: Time) -> Time {
        self.last_entry = self.last_entry.max(self.fabric(wall).min(latest));
        self.last_entry
    }

    #[inline]
    pub(super) fn slipped(&self) -> Time {
        Time::nanos(self.slipped.load(Relaxed))
    }

    /// Slips as much as it takes for an event at `oldest` to be within catching up at `wall`.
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
