//! Distributions of values.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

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

    /// Returns a coarse recorder of values with these `counts`, whose exact `sum` and `max` are known.
    pub(crate) fn of_buckets(
        counts: impl Iterator<Item = (u64, u64)>,
        sum: u128,
        max: u64,
    ) -> Self {
        Packed { is_fine: false, counts: counts.collect(), sum, max }.into()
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
}
