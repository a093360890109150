//! How much of a link its classes leave free for recovery packets.

use xorfabric_proto::Time;
use xorfabric_proto::table::Link;
use xorfabric_proto::wire::ethernet;

/// The load is averaged over periods of this many full frames. Fewer would follow the noise of
/// random arrivals, and more would be slow to see a new flow.
const PERIOD_FRAMES: u64 = 32;

pub(crate) struct LoadMeter {
    kbps: u64,
    period: Time,
    /// The wire bytes that the link can send in one period.
    capacity: u64,
    period_ends: Time,
    /// The wire bytes sent in the current period.
    current: u64,
    /// The average wire bytes of earlier periods, each period weighing half as much as the next.
    average: u64,
}

impl LoadMeter {
    pub(crate) fn new(link: &Link, max_frame: usize) -> Self {
        let (rate, capacity) =
            (link.top_rate(max_frame), PERIOD_FRAMES * ethernet::wire_len(max_frame));
        let period = rate.time_for(capacity).max(Time::nanos(1));
        Self {
            kbps: rate.as_bps() / 1000,
            period,
            capacity,
            period_ends: period,
            current: 0,
            average: 0,
        }
    }

    /// Counts a frame of `len` bytes that has priority over recovery packets.
    #[inline]
    pub(crate) fn record(&mut self, now: Time, len: usize) {
        self.advance(now);
        self.current += ethernet::wire_len(len);
    }

    pub(crate) fn spare_kbps(&mut self, now: Time) -> u32 {
        self.advance(now);
        let free = self.capacity.saturating_sub(self.average.max(self.current));
        (self.kbps * free / self.capacity).try_into().unwrap_or(u32::MAX)
    }

    #[inline]
    fn advance(&mut self, now: Time) {
        if now >= self.period_ends {
            let idle_periods = (now - self.period_ends).as_nanos() / self.period.as_nanos();
            self.average = (self.average + self.current) >> (idle_periods + 1).min(63);
            self.current = 0;
            self.period_ends += self.period * (idle_periods + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::Rate;

    use super::*;

    #[test]
    fn follows_the_load_up_and_down() {
        let mut meter =
            LoadMeter::new(&Link { rate: Rate::bps(100_000_000), ..Default::default() }, 1226);
        assert_eq!(meter.spare_kbps(Time::ZERO), 100_000);
        // Each frame takes 100 µs.
        (0..400).for_each(|n| meter.record(Time::micros(n * 125), 1226));
        assert!((17_000..23_000).contains(&meter.spare_kbps(Time::millis(50))));
        assert!(meter.spare_kbps(Time::millis(80)) > 99_000);
    }
}
