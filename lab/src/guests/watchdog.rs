//! The watchdog, which ends a guest whose clock stands still.
//!
//! It counts the guest's CPU time, so that a busy machine does not set it off.

use std::collections::BTreeMap;
use std::io;

use xorfabric_deploy::guest::Sandbox;
use xorfabric_proto::Time;
use xorfabric_sim::Patience;

use crate::console::Progress;

/// The CPU time that a guest's init has to name the program, once the watchdog has interrupted that.
const GRACE: Time = Time::millis(2000);
/// A guest that uses no CPU is given up after this multiple of the limit.
const WALL_CLOCK_FACTOR: u64 = 20;
/// The time between two calls of [`Patience::on_silence`].
const SILENCE: Time = Time::millis(100);

pub(super) struct Watchdog<'a> {
    sandbox: &'a Sandbox,
    progress: &'a Progress,
    limit: Time,
    /// The CPU times of the guest's processes when it fell silent.
    before: BTreeMap<(usize, i32), Time>,
    waited: Time,
    has_interrupted: bool,
}

impl<'a> Watchdog<'a> {
    pub(super) fn new(sandbox: &'a Sandbox, progress: &'a Progress, limit: Time) -> Self {
        Self {
            sandbox,
            progress,
            limit,
            before: BTreeMap::new(),
            waited: Time::ZERO,
            has_interrupted: false,
        }
    }
}

impl Patience for Watchdog<'_> {
    fn on_silence(&mut self, is_first: bool) -> io::Result<()> {
        self.progress.check().map_err(|_| io::ErrorKind::Interrupted)?;
        let times = self.sandbox.cpu_times();
        let total =
            |times: &BTreeMap<_, Time>| times.values().fold(Time::ZERO, |sum, &time| sum + time);
        let used = total(&times) - total(&self.before);
        self.waited += SILENCE;
        if is_first {
            (self.before, self.waited) = (times, Time::ZERO);
        } else if used >= self.limit && !self.has_interrupted {
            self.sandbox.interrupt_busiest(&self.before);
            self.has_interrupted = true;
        } else if used >= self.limit + GRACE
            || self.waited >= (self.limit + GRACE) * WALL_CLOCK_FACTOR
        {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(())
    }
}
