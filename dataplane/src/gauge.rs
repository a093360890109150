//! The distribution of a level over time.

use std::ops::Range;

use xorfabric_proto::Time;

use crate::measure::{Distribution, Recorder};
use crate::memory::prefetch;

/// Levels that agree in this many bits after their leading one share a bucket, as in a [coarse](Recorder::coarse)
/// recorder.
const BUCKET_BITS: u32 = 7;

/// A level, such as a queue's depth, with each value weighted by how long it held within a window.
///
/// A queue changes twice for each packet, and its buckets are seldom in the cache. So they are a plain array, in which
/// the bucket of a new level can be fetched long before its time is added.
#[derive(Clone, Debug, Default)]
pub(crate) struct Gauge {
    level: u64,
    since: Time,
    /// The highest level since the last `take_recent_peak`. `earlier_peak` is the highest level before that call.
    peak: u64,
    earlier_peak: u64,
    /// The nanoseconds spent in each bucket. The time at zero is found later as the rest of the window, so a packet
    /// that passes through an empty queue records nothing.
    buckets: Vec<u64>,
    /// The integral of the level, and the highest level that has held for any time, both within the window.
    integral: u128,
    highest: u64,
}

#[inline(always)]
fn bucket_of(level: u64) -> usize {
    let shift = (level | 1 << BUCKET_BITS).ilog2() - BUCKET_BITS;
    ((shift as usize) << BUCKET_BITS) + (level >> shift) as usize
}

fn lowest_level_of(bucket: usize) -> u64 {
    let shift = (bucket >> BUCKET_BITS).saturating_sub(1);
    ((bucket - (shift << BUCKET_BITS)) as u64) << shift
}

impl Gauge {
    #[inline]
    pub(crate) fn level(&self) -> u64 {
        self.level
    }

    /// Returns the highest level ever, also outside the window.
    pub(crate) fn peak(&self) -> u64 {
        self.peak.max(self.earlier_peak)
    }

    /// Returns the highest level since the last call, and starts a new interval.
    pub(crate) fn take_recent_peak(&mut self) -> u64 {
        self.earlier_peak = self.peak();
        std::mem::replace(&mut self.peak, self.level)
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, now: Time, window: &Range<Time>, level: u64) {
        if now != self.since && self.level > 0 {
            self.record_until(now, window);
        }
        self.level = level;
        self.since = now;
        self.peak = self.peak.max(level);
        self.prefetch();
    }

    /// Starts to fetch what the next change of level writes.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        self.buckets.get(bucket_of(self.level)).into_iter().for_each(prefetch);
    }

    #[inline]
    fn record_until(&mut self, now: Time, window: &Range<Time>) {
        let held = (now.min(window.end) - self.since.max(window.start)).as_nanos();
        if held > 0 {
            let bucket = bucket_of(self.level);
            if bucket >= self.buckets.len() {
                self.grow(bucket);
            }
            self.buckets[bucket] += held;
            self.integral += u128::from(self.level) * u128::from(held);
            self.highest = self.highest.max(self.level);
        }
    }

    #[cold]
    fn grow(&mut self, bucket: usize) {
        let len = (bucket + 1).next_multiple_of(1 << BUCKET_BITS);
        self.buckets.reserve_exact(len.next_power_of_two() - self.buckets.len());
        self.buckets.resize(len, 0);
    }

    pub(crate) fn distribution(&self, now: Time, window: &Range<Time>) -> Distribution {
        let mut closed = self.clone();
        closed.set(now, window, 0);
        let watched = (now.min(window.end) - window.start).as_nanos();
        let at_zero = watched.saturating_sub(closed.buckets.iter().sum());
        let used = closed.buckets.iter().enumerate().filter(|(_, held)| **held > 0);
        let counts = used.map(|(bucket, &held)| (lowest_level_of(bucket), held));
        Recorder::of_buckets(counts.chain([(0, at_zero)]), closed.integral, closed.highest)
            .distribution()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_is_weighted_by_its_time_within_the_window() {
        let window = Time::nanos(100)..Time::nanos(200);
        let mut gauge = Gauge::default();
        for (at, level) in [(10, 99), (50, 8), (110, 0), (180, 4)] {
            gauge.set(Time::nanos(at), &window, level);
        }
        let found = gauge.distribution(Time::nanos(900), &window);
        assert_eq!((found.samples, found.mean), (100, Some(1.6)));
        assert_eq!((found.p50, found.max, gauge.peak()), (Some(0), Some(8), 99));
    }

    #[test]
    fn its_buckets_are_those_of_a_coarse_recorder() {
        let window = Time::ZERO..Time::NEVER;
        for scale in [1, 3, 1009, 1 << 40] {
            let (mut gauge, mut recorder) = (Gauge::default(), Recorder::coarse());
            for step in 0..2000 {
                gauge.set(Time::nanos(step), &window, step * scale);
                recorder.record(step * scale);
            }
            assert_eq!(gauge.distribution(Time::nanos(2000), &window), recorder.distribution());
        }
    }
}
