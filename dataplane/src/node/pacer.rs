//! Spaces frames at a rate, exactly: the fractions of a nanosecond carry over from one frame to the next.

use xorfabric_proto::{Rate, Time};

/// The schedule of one paced sender. Its rate may change at any time.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pacer {
    /// When the last frame was due, in whole nanoseconds. `fraction` has the rest of a nanosecond.
    due: Time,
    fraction: f64,
    /// The wire bytes of the last frame.
    bytes: u64,
}

impl Pacer {
    /// Returns the nanoseconds from `due` until the next frame is due.
    fn gap(&self, rate: Rate) -> f64 {
        self.fraction + self.bytes as f64 * 8e9 / rate.as_bps() as f64
    }

    /// Returns when the next frame may start at this `rate`.
    pub(super) fn ready_at(&self, rate: Rate) -> Time {
        self.due + Time::nanos(self.gap(rate) as u64)
    }

    /// Notes that a frame of `bytes` wire bytes starts `now`.
    ///
    /// A frame that is late by at most `slack` has only waited for another on its link, and keeps its
    /// place in the schedule. After a longer silence, the schedule starts again.
    pub(super) fn sent(&mut self, now: Time, rate: Rate, bytes: u64, slack: Time) {
        let due = self.ready_at(rate);
        *self = if self.bytes > 0 && (due..=due + slack).contains(&now) {
            Self { due, fraction: self.gap(rate).fract(), bytes }
        } else {
            Self { due: now, fraction: 0.0, bytes }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the rate of 100,000 frames, each of which starts `late` after it is due.
    fn achieved(rate: Rate, bytes: u64, late: Time) -> f64 {
        let mut pacer = Pacer::default();
        let mut now = Time::ZERO;
        for _ in 0..100_000 {
            pacer.sent(now, rate, bytes, Time::nanos(2));
            now = now.max(pacer.ready_at(rate) + late);
        }
        100_000.0 * bytes as f64 * 8.0 / now.as_secs()
    }

    #[test]
    fn it_keeps_any_rate_at_any_size() {
        for gbps in [1, 333, 520, 1599] {
            for (bytes, late) in [(84, 0), (258, 2), (9042, 1)] {
                let rate = Rate::bps(gbps * 1_000_000_000);
                let ratio = achieved(rate, bytes, Time::nanos(late)) / rate.as_bps() as f64;
                assert!((ratio - 1.0).abs() < 1e-4, "{rate}, {bytes} B: {ratio}");
            }
        }
    }

    #[test]
    fn a_silence_earns_no_burst() {
        let rate = Rate::bps(8_000_000_000);
        let mut pacer = Pacer::default();
        pacer.sent(Time::ZERO, rate, 1000, Time::nanos(100));
        pacer.sent(Time::micros(50), rate, 1000, Time::nanos(100));
        assert_eq!(pacer.ready_at(rate), Time::micros(51));
    }
}
