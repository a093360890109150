//! Distributions of values, and of a level over time.

use std::ops::Range;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use xorfabric_proto::Time;

/// A summary of samples. Without any, the figures are absent rather than zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Distribution {
    /// The number of samples. For a level over time, this is the nanoseconds for which the level was observed.
    pub samples: u64,
    /// The exact mean of the samples.
    pub mean: Option<f64>,
    /// The median. Percentiles are rounded up, never down.
    pub p50: Option<u64>,
    /// The 99th percentile.
    pub p99: Option<u64>,
    /// The 99.9th percentile.
    pub p999: Option<u64>,
    /// The exact value of the largest sample.
    pub max: Option<u64>,
}

/// A histogram of samples. Its memory grows with the logarithm of the largest sample, not with their number.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "Packed", from = "Packed")]
pub struct Recorder {
    histogram: Histogram<u64>,
    sum: u128,
    max: u64,
}

/// The serialized form of a [`Recorder`], for sending between processes.
#[derive(Serialize, Deserialize)]
struct Packed {
    is_fine: bool,
    /// The recorded values, each with its count.
    counts: Vec<(u64, u64)>,
    sum: u128,
    max: u64,
}

impl From<Recorder> for Packed {
    fn from(Recorder { histogram, sum, max }: Recorder) -> Self {
        let all = histogram.iter_recorded();
        let counts = all.map(|one| (one.value_iterated_to(), one.count_at_value())).collect();
        Self { is_fine: histogram.sigfig() > 2, counts, sum, max }
    }
}

impl From<Packed> for Recorder {
    fn from(Packed { is_fine, counts, sum, max }: Packed) -> Self {
        let mut recorder = if is_fine { Self::fine() } else { Self::coarse() };
        counts.into_iter().for_each(|(value, count)| _ = recorder.histogram.record_n(value, count));
        Self { sum, max, ..recorder }
    }
}

impl Recorder {
    /// Returns a recorder whose percentiles are at most 0.1% too high.
    pub fn fine() -> Self {
        Self::with_digits(3)
    }

    /// Returns a recorder whose percentiles are at most 1% too high. It takes an eighth of the memory of a fine one.
    pub(crate) fn coarse() -> Self {
        Self::with_digits(2)
    }

    fn with_digits(digits: u8) -> Self {
        Self {
            histogram: Histogram::new(digits).expect("up to 5 digits are allowed"),
            sum: 0,
            max: 0,
        }
    }

    /// Adds one sample.
    #[inline]
    pub fn record(&mut self, value: u64) {
        self.record_many(value, 1);
    }

    #[inline]
    pub(crate) fn record_many(&mut self, value: u64, count: u64) {
        // Unlike `saturating_record_n`, this grows the histogram to fit the value, which works for any u64.
        if self.histogram.record_n(value, count).is_ok() {
            self.sum += u128::from(value) * u128::from(count);
            self.max = self.max.max(value);
        }
    }

    /// Removes and returns all samples. The recorder keeps its memory, so it need not grow again.
    pub(crate) fn take(&mut self) -> Self {
        let taken = self.clone();
        self.histogram.reset();
        self.sum = 0;
        self.max = 0;
        taken
    }

    /// Adds all samples of `other`.
    pub fn merge(&mut self, other: &Self) {
        // As in `record_many`, the histogram grows to fit.
        if self.histogram.add(&other.histogram).is_ok() {
            (self.sum, self.max) = (self.sum.saturating_add(other.sum), self.max.max(other.max));
        }
    }

    /// Returns the complementary CDF: rising values, each with the share of the samples that are at least as large. The
    /// points are denser towards the tail.
    pub fn curve(&self) -> Vec<(u64, f64)> {
        const STEPS_PER_DECADE: f64 = 8.0;
        let samples = self.histogram.len();
        let body = [1.0, 0.99, 0.95, 0.9, 0.8, 0.7, 0.6].map(|share| samples as f64 * share);
        let tail = (0..)
            .map(|step| samples as f64 / 2.0 / libm::exp10(f64::from(step) / STEPS_PER_DECADE));
        let mut counts: Vec<_> =
            (body.into_iter().chain(tail.take_while(|&count| count >= 1.0)).chain([1.0]))
                .map(|count| (count as u64).max(1))
                .collect();
        counts.dedup();
        let point = |count: u64| {
            let quantile = ((samples - count) as f64 + 0.5) / samples as f64;
            (self.value_at(quantile), count as f64 / samples as f64)
        };
        counts.into_iter().filter(|_| samples > 0).map(point).collect()
    }

    /// Returns the value that the share `quantile` of the samples does not exceed, rounded up. It is 0 without samples.
    pub fn value_at(&self, quantile: f64) -> u64 {
        self.histogram.value_at_quantile(quantile).min(self.max)
    }

    /// Returns the summary of all recorded samples.
    pub fn distribution(&self) -> Distribution {
        let samples = self.histogram.len();
        if samples == 0 {
            return Distribution::default();
        }
        let at = |quantile| Some(self.value_at(quantile));
        let mean = Some(self.sum as f64 / samples as f64);
        Distribution {
            samples,
            mean,
            p50: at(0.5),
            p99: at(0.99),
            p999: at(0.999),
            max: Some(self.max),
        }
    }
}

/// Adds `more` to `sums`, element by element. `sums` grows to fit.
pub fn add_each(sums: &mut Vec<u64>, more: &[u64]) {
    sums.resize(sums.len().max(more.len()), 0);
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum = sum.saturating_add(*more));
}

/// A level, such as a queue's depth, with each value weighted by how long it held within a window.
#[derive(Clone, Debug)]
pub(crate) struct Gauge {
    level: u64,
    since: Time,
    /// The highest level since the last `take_recent_peak`. `earlier_peak` is the highest level before that call.
    peak: u64,
    earlier_peak: u64,
    /// The nanoseconds spent at each level above zero. The time at zero is found later as the rest of the window, so a
    /// packet that passes through an empty queue records nothing.
    above_zero: Recorder,
    /// The last two levels, latest first, each with the nanoseconds that are yet to be recorded for it. A queue mostly
    /// moves between two levels, and the histogram is seldom in the cache.
    recent: [(u64, u64); 2],
}

impl Gauge {
    pub(crate) fn new() -> Self {
        Self {
            level: 0,
            since: Time::ZERO,
            peak: 0,
            earlier_peak: 0,
            above_zero: Recorder::coarse(),
            recent: [(0, 0); 2],
        }
    }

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
        (self.level, self.since, self.peak) = (level, now, self.peak.max(level));
    }

    fn record_until(&mut self, now: Time, window: &Range<Time>) {
        let held = now.min(window.end) - self.since.max(window.start);
        if self.recent[0].0 != self.level {
            self.recent.swap(0, 1);
        }
        if self.recent[0].0 != self.level {
            self.settle();
        }
        self.recent[0].1 += held.as_nanos();
    }

    /// Records the time of the first entry in `recent`, and replaces that entry with the current level.
    fn settle(&mut self) {
        if let (level, held @ 1..) = std::mem::replace(&mut self.recent[0], (self.level, 0)) {
            self.above_zero.record_many(level, held);
        }
    }

    pub(crate) fn distribution(&self, now: Time, window: &Range<Time>) -> Distribution {
        let mut closed = self.clone();
        closed.set(now, window, 0);
        closed.settle();
        closed.recent.swap(0, 1);
        closed.settle();
        let mut all = closed.above_zero;
        let watched = now.min(window.end) - window.start;
        all.record_many(0, watched.as_nanos().saturating_sub(all.histogram.len()));
        all.distribution()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_never_low() {
        let mut recorder = Recorder::fine();
        assert_eq!(recorder.distribution().p50, None);
        (1..=1000).for_each(|i| recorder.record(i * 1_000_003));
        let found = recorder.distribution();
        for (value, rank) in [(found.p50, 500), (found.p99, 990), (found.p999, 999)] {
            let exact = rank * 1_000_003;
            assert!((exact..=exact + exact / 1000).contains(&value.unwrap()), "{found:?}");
        }
        assert_eq!((found.mean, found.max), (Some(500.5 * 1_000_003.0), Some(1_000_003_000)));
    }

    #[test]
    fn a_recorder_travels_unchanged() {
        for mut recorder in [Recorder::fine(), Recorder::coarse()] {
            (1..=1000).for_each(|i| recorder.record(i * i * 1009));
            let back = Recorder::from(Packed::from(recorder.clone()));
            assert_eq!(
                (back.distribution(), back.curve()),
                (recorder.distribution(), recorder.curve())
            );
        }
    }

    #[test]
    fn a_curve_runs_from_the_least_sample_to_the_largest() {
        let mut recorder = Recorder::fine();
        assert!(recorder.curve().is_empty());
        (1..=1000).for_each(|i| recorder.record(i));
        let curve = recorder.curve();
        assert_eq!([curve[0], curve[curve.len() - 1]], [(1, 1.0), (1000, 0.001)]);
        assert!(curve.iter().all(|&(value, share)| (1001 - value) as f64 / 1000.0 == share));
    }

    #[test]
    fn a_level_is_weighted_by_its_time_within_the_window() {
        let window = Time::nanos(100)..Time::nanos(200);
        let mut gauge = Gauge::new();
        for (at, level) in [(10, 99), (50, 8), (110, 0), (180, 4)] {
            gauge.set(Time::nanos(at), &window, level);
        }
        let found = gauge.distribution(Time::nanos(900), &window);
        assert_eq!((found.samples, found.mean), (100, Some(1.6)));
        assert_eq!((found.p50, found.max, gauge.peak()), (Some(0), Some(8), 99));
    }
}
