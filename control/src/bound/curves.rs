//! Bounds on the tails of backlogs, and of their sums.

/// The number of cells on which the distribution of a sum is computed. Each term is rounded up to the next cell.
const CELLS: usize = 1024;

/// An input brings no more than its arrival curve, nor than its link's rate and one frame, and so no more
/// than any weighted mean of the two. These weights are tried for the arrival curve.
pub(super) const SHAPING_WEIGHTS: [f64; 6] = [0.75, 0.5, 0.3, 0.15, 0.05, 0.0];

/// A random delay. With probability `mass` it is `start` plus an exponential time of mean `scale`;
/// otherwise it is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Term {
    pub(super) mass: f64,
    pub(super) start: f64,
    pub(super) scale: f64,
}

impl Term {
    /// Returns the backlog of Poisson `arrivals`, each a size and a rate, at a server of this `capacity`. Returns
    /// `None` if the backlog grows without bound.
    ///
    /// The server is busy for the load's share of the time. The backlog exceeds x with a probability of at most
    /// exp(−θx), where θ makes the arrivals' effective bandwidth equal the capacity (Kingman, 1964).
    pub(super) fn backlog(
        arrivals: impl Iterator<Item = (f64, f64)> + Clone,
        capacity: f64,
    ) -> Option<Self> {
        let moment =
            |power| arrivals.clone().map(|(size, rate)| rate * size.powi(power)).sum::<f64>();
        let mass = moment(1) / capacity;
        if moment(1) == 0.0 && capacity >= 0.0 {
            return Some(Self::default());
        } else if capacity <= moment(1) {
            return None;
        }
        // The logarithm of the effective bandwidth is convex and all but straight, so Newton's steps
        // come down on the root from the start that Taylor's series gives.
        let largest = arrivals.clone().map(|(size, _)| size).fold(0.0, f64::max);
        let most = 40.0 / largest;
        let mut theta = (2.0 * (capacity - moment(1)) / moment(2)).min(most);
        for _ in 0..12 {
            let add = |(sum, slope), (size, rate): (f64, f64)| {
                let grown = (theta * size).exp_m1();
                (sum + rate * grown, slope + rate * size * (grown + 1.0))
            };
            let (sum, slope) = arrivals.clone().fold((0.0, 0.0), add);
            let step = (sum / theta / capacity).ln() / (slope / sum - 1.0 / theta);
            if !(theta * 1e-6..theta).contains(&step) {
                break;
            }
            theta -= step;
        }
        Some(Self { mass, start: -mass.ln() / theta, scale: 1.0 / theta })
    }

    pub(super) fn times(self, factor: f64) -> Self {
        Self { start: self.start * factor, scale: self.scale * factor, ..self }
    }

    /// Returns the probability that this term exceeds `delay`.
    pub(super) fn tail(self, delay: f64) -> f64 {
        if delay <= self.start {
            self.mass
        } else {
            self.mass * ((self.start - delay) / self.scale).exp()
        }
    }

    /// Returns the delay that this term exceeds with a probability of at most `odds`.
    pub(super) fn quantile(self, odds: f64) -> f64 {
        if self.mass <= odds { 0.0 } else { self.start + self.scale * (self.mass / odds).ln() }
    }
}

/// Returns a delay that the sum of `terms` exceeds with a probability of at most `odds`. This is the union bound, so
/// the terms may depend on each other in any way.
pub(super) fn union_quantile(terms: &[Term], odds: f64) -> f64 {
    let count = terms.iter().filter(|term| term.mass > 0.0).count() as f64;
    terms.iter().map(|term| term.quantile(odds / count)).sum()
}

/// Returns a quick estimate of the delay that a sum of independent `terms` exceeds with probability `odds`.
pub(super) fn rough_quantile(terms: &[Term], odds: f64) -> f64 {
    let mean = |term: &Term| term.mass * (term.start + term.scale);
    let spread = terms.iter().map(|term| (term.quantile(odds) - mean(term)).powi(2));
    terms.iter().map(mean).sum::<f64>() + spread.sum::<f64>().sqrt()
}

/// Returns, for each of the `odds`, a delay that a sum of independent `terms` exceeds with at most that probability.
pub(super) fn quantiles<const N: usize>(terms: &[Term], odds: [f64; N]) -> [f64; N] {
    let limits = odds.map(|odds| union_quantile(terms, odds));
    let cell = limits.into_iter().fold(0.0, f64::max) / CELLS as f64;
    if cell == 0.0 {
        return limits;
    }
    let mut chances = [0.0; CELLS];
    chances[0] = 1.0;
    for term in terms.iter().filter(|term| term.mass > 0.0) {
        let shift = (term.start / cell) as usize + 1;
        let stays = (-cell / term.scale).exp();
        let first = 1.0 - term.tail(shift as f64 * cell) / term.mass;
        let (before, mut beyond) = (chances, 0.0);
        for (at, chance) in chances.iter_mut().enumerate() {
            let started = at.checked_sub(shift).map_or(0.0, |from| before[from]) * term.mass;
            *chance = *chance * (1.0 - term.mass) + started * first + beyond * (1.0 - stays);
            beyond = beyond * stays + started * (1.0 - first);
        }
    }
    let mut left = 1.0;
    let beyond = chances.map(|chance| {
        left -= chance;
        left
    });
    std::array::from_fn(|which| {
        let within = beyond.partition_point(|&left| left > odds[which]);
        if within < CELLS { limits[which].min(within as f64 * cell) } else { limits[which] }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns Erlang's exact probability that a packet waits for longer than `x` service times in M/D/1.
    fn exact_tail(load: f64, x: f64) -> f64 {
        let term = |k: i32| {
            let y = load * (f64::from(k) - x);
            y.powi(k) * (-y).exp() / (1..=k).map(f64::from).product::<f64>()
        };
        1.0 - (1.0 - load) * (0..=x as i32).map(term).sum::<f64>()
    }

    #[test]
    fn a_backlogs_bound_lies_just_above_the_exact_tail_of_m_d_1() {
        for load in [0.3, 0.5, 0.8, 0.95] {
            let bound = Term::backlog([(1.0, load)].into_iter(), 1.0).unwrap();
            for x in [0.0, 0.5, 1.0, 2.5, 6.0] {
                let ratio = bound.tail(x) / exact_tail(load, x);
                assert!((0.999_999..2.4).contains(&ratio), "{load} {x}: {ratio}");
            }
        }
        assert_eq!(Term::backlog([(1.0, 1.0)].into_iter(), 1.0), None);
        assert!(Term::backlog([(1.0, 1e-30)].into_iter(), 1.0).unwrap().scale > 0.0);
    }

    #[test]
    fn a_sum_of_exponentials_is_rounded_up_from_erlangs_distribution() {
        let terms = [Term { mass: 1.0, start: 0.0, scale: 1.0 }; 3];
        // exp(−x)(1 + x + x²/2) is 1% at 8.406, and 0.1% at 11.229.
        let [p99, p999] = quantiles(&terms, [0.01, 0.001]);
        assert!((8.406..8.5).contains(&p99) && (11.229..11.32).contains(&p999), "{p99} {p999}");
    }

    #[test]
    fn a_fixed_delay_counts_only_if_it_is_common_enough() {
        let rare = Term { mass: 0.005, start: 2.0, scale: 0.0 };
        let [p99, p999] = quantiles(&[rare], [0.01, 0.001]);
        assert_eq!([p99, p999], [0.0, 2.0]);
    }
}
