//! Exact distributions of the times of flows and of rounds.

use serde::{Deserialize, Serialize};

/// The distribution of a figure of some flows or rounds. Percentiles are exact, by the nearest-rank method.
///
/// One that the run did not wait for ranks after all that finished, since leaving it out would flatter the tail. A
/// figure that would be such a one's is absent. Flows that were stopped have no rank.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Spread<T> {
    pub(crate) samples: usize,
    /// The number that gave no sample, because they did not finish.
    pub(crate) unfinished: usize,
    pub(crate) mean: Option<f64>,
    pub(crate) p50: Option<T>,
    p95: Option<T>,
    pub(crate) p99: Option<T>,
    p999: Option<T>,
    pub(crate) max: Option<T>,
}

/// A percentile that plots show.
#[derive(Clone, Copy)]
pub(crate) enum Percentile {
    P50,
    P95,
    P99,
}

impl Percentile {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::P50 => "p50",
            Self::P95 => "p95",
            Self::P99 => "p99",
        }
    }

    /// Returns the fewest samples that the percentile needs. With fewer, a p95 or a p99 is their maximum.
    pub(crate) fn least_samples(self) -> usize {
        match self {
            Self::P50 => 10,
            Self::P95 => 20,
            Self::P99 => 100,
        }
    }
}

impl<T: Copy> Spread<T> {
    pub(crate) fn at(&self, percentile: Percentile) -> Option<T> {
        match percentile {
            Percentile::P50 => self.p50,
            Percentile::P95 => self.p95,
            Percentile::P99 => self.p99,
        }
    }
    /// Returns the distribution of `all` samples. Of the `unfinished`, so many were `cut_off` by the end of the run.
    pub(crate) fn new(
        mut all: Vec<T>,
        unfinished: usize,
        cut_off: usize,
        value: fn(T) -> f64,
    ) -> Self {
        all.sort_by(|&a, &b| value(a).total_cmp(&value(b)));
        let ranked = all.len() + cut_off;
        let at =
            |permille: usize| all.get((ranked * permille).div_ceil(1000).checked_sub(1)?).copied();
        Self {
            samples: all.len(),
            unfinished,
            mean: mean(all.iter().copied().map(value)).filter(|_| cut_off == 0),
            p50: at(500),
            p95: at(950),
            p99: at(990),
            p999: at(999),
            max: at(1000),
        }
    }
}

pub(crate) fn mean(values: impl ExactSizeIterator<Item = f64>) -> Option<f64> {
    let count = values.len();
    (count > 0).then(|| values.sum::<f64>() / count as f64)
}
