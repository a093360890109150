//! Combines the tail bounds of all pairs of hosts into one bound for all their packets.

use std::collections::BTreeMap;

/// The probabilities at which a pair's tail is bounded, highest first.
pub(super) const RUNGS: [f64; 14] =
    [0.2, 0.1, 5e-2, 2e-2, 1e-2, 5e-3, 2e-3, 1e-3, 5e-4, 2e-4, 1e-4, 5e-5, 2e-5, 1e-5];
/// The low bits of a delay that are rounded up, which adds at most a thousandth.
const ROUNDED: u64 = (1 << 42) - 1;

/// For each of the [`RUNGS`], the delay in seconds that is exceeded with at most that probability.
pub(super) type Ladder = [f64; RUNGS.len()];

/// The worst distribution of delay that the pairs' ladders allow.
#[derive(Default)]
pub(super) struct Mixture {
    /// The weight of each delay. The key is the delay's bit pattern, which sorts as the delay does.
    weights: BTreeMap<u64, f64>,
    total: f64,
}

impl Mixture {
    /// Adds the `ladder` of one pair of hosts, with this `weight`.
    pub(super) fn add(&mut self, weight: f64, ladder: Ladder) {
        let mut before = 1.0;
        for (delay, odds) in ladder.into_iter().zip(RUNGS) {
            *self.weights.entry(delay.to_bits() | ROUNDED).or_default() += weight * (before - odds);
            before = odds;
        }
        self.total += weight;
    }

    /// Returns the delay that is exceeded with a probability of at most `odds`, which must not be below the last rung.
    pub(super) fn quantile(&self, odds: f64) -> f64 {
        let mut beyond = self.total * RUNGS[RUNGS.len() - 1];
        let too_many = self.weights.iter().rev().find(|&(_, weight)| {
            beyond += weight;
            beyond > self.total * odds * (1.0 + 1e-9)
        });
        too_many.map_or(0.0, |(&bits, _)| f64::from_bits(bits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_pair_counts_by_its_weight() {
        let exponential = |mean: f64| RUNGS.map(|odds| -mean * odds.ln());
        let mut mixture = Mixture::default();
        mixture.add(1.0, exponential(10.0));
        let alone = mixture.quantile(5e-4) / (10.0 * 2000f64.ln());
        assert!((1.0..1.001).contains(&alone), "{alone}");

        // The fast pair's tail is negligible by then, so 5% of the slow hundredth of the packets lie
        // beyond the quantile.
        mixture.add(99.0, exponential(1.0));
        let mixed = mixture.quantile(5e-4) / (10.0 * 20f64.ln());
        assert!((1.0..1.35).contains(&mixed), "{mixed}");
    }
}
