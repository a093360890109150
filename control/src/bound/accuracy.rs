//! Decides whether a traffic's predicted mean delay is accurate enough to report.
//!
//! The mean is close for Poisson packets of one size in FIFO queues. Each effect beyond that is
//! modelled more roughly, so a part of the wait that it accounts for is counted as uncertain. A traffic
//! whose uncertain waits add up to too much gets no mean.

use std::collections::BTreeMap;

use super::mean;
use super::network::{Hop, Network, Part, Station};
use super::tail::DRIFT;

/// The largest share of the mean queueing delay that may be uncertain.
const MOST_OF_QUEUEING: f64 = 0.125;
/// Where queueing is short, this share of the whole latency may be uncertain instead.
const MOST_OF_LATENCY: f64 = 0.0125;
/// Beyond this many links, the model overrates what packets wait for those from slower links.
const MOST_HOPS_FOR_RATES: usize = 2;

/// An effect on the mean that the model knows only roughly.
#[derive(Clone, Copy)]
enum Effect {
    RoundRobin,
    MixedSizes,
    SizesAtAdapter,
    MixedRates,
    CreditWindow,
    Backpressure,
    Coding,
    ConstantSources,
}

impl Effect {
    const ALL: [Self; 8] = [
        Self::RoundRobin,
        Self::MixedSizes,
        Self::SizesAtAdapter,
        Self::MixedRates,
        Self::CreditWindow,
        Self::Backpressure,
        Self::Coding,
        Self::ConstantSources,
    ];

    /// Returns the seconds of a packet's wait at this `place` of its `path` that the effect makes uncertain.
    /// The value has a sign where what one queue gains another loses.
    fn uncertain_wait(self, path: &[Hop], place: usize) -> f64 {
        let Hop { station, part, .. } = path[place];
        let unlike = 1.0 - station.shortest / station.longest;
        match self {
            Self::RoundRobin => part.round_robin_wait,
            Self::MixedSizes if part.input().is_some() => part.wait * unlike,
            Self::SizesAtAdapter if part.input().is_none() && station.queue_count > 1 => {
                part.wait * unlike * station.load
            }
            Self::MixedRates if station.has_slow_input && part.kind.hops > MOST_HOPS_FOR_RATES => {
                part.wait
            }
            Self::CreditWindow => part.credit_wait,
            Self::Backpressure => mean::held(path, place),
            Self::Coding => part.coding_wait.abs(),
            Self::ConstantSources if station.has_queue => phase_wait(station, part, unlike),
            _ => 0.0,
        }
    }

    /// Returns the model's error for each second of [`Self::uncertain_wait`]. The weights are fitted to
    /// simulations of random scenarios.
    fn weight(self) -> f64 {
        match self {
            Self::RoundRobin => 1.5,
            Self::ConstantSources => 0.75,
            Self::SizesAtAdapter | Self::Backpressure => 0.5,
            Self::MixedRates | Self::CreditWindow => 0.25,
            Self::MixedSizes | Self::Coding => 0.2,
        }
    }

    /// Returns a phrase that describes the effect, to be followed by the name of a link.
    fn description(self) -> &'static str {
        match self {
            Self::RoundRobin => "the round robin among the queues of",
            Self::MixedSizes => "how packets of different sizes meet at",
            Self::SizesAtAdapter => "how packets of different sizes take turns at",
            Self::MixedRates => "how packets from slower links meet at",
            Self::CreditWindow => "credits that do not cover the RTT of",
            Self::Backpressure => "how flow control stops",
            Self::Coding => "what coding does to the queue of",
            Self::ConstantSources => "the phases of the constant sources that meet at",
        }
    }
}

/// Returns the seconds of the wait of `part` that depend on the phases of constant sources. `unlike` is the spread of
/// the service times at `station`, as a share of the longest.
fn phase_wait(station: &Station, part: &Part, unlike: f64) -> f64 {
    let share = station.constant_load / station.load;
    if !part.is_constant {
        let bunching = if station.constant_pairs > 1.0 { station.constant_load / 2.0 } else { 0.0 };
        return part.wait * share * bunching;
    }
    let own = part.load() / part.pairs;
    if station.constant_pairs > 1.0 {
        return f64::max(part.wait * share, (station.constant_load - own) * station.longest / 2.0);
    }
    // A lone source outruns a nearly full link while its phase drifts, but never its host's own link.
    let can_outrun = part.input().is_some() || station.slowdown > 1.0;
    let outruns = can_outrun && own * station.slowdown > 1.0 - DRIFT;
    // A lone source also recovers slowly from each longer frame.
    part.wait * unlike * own + if outruns { part.service / 2.0 } else { 0.0 }
}

/// What one station adds to a traffic's waits. Each figure is a sum of seconds times packets per second.
#[derive(Default)]
struct Waits {
    all: f64,
    uncertain: [f64; Effect::ALL.len()],
}

/// The uncertain waits of one traffic, by station.
#[derive(Default)]
pub(super) struct Uncertainty {
    stations: BTreeMap<usize, Waits>,
}

impl Uncertainty {
    /// Adds a pair of hosts that delivers `rate` packets per second along `path`.
    pub(super) fn add(&mut self, path: &[Hop], rate: f64) {
        for (place, hop) in path.iter().enumerate() {
            let waits = self.stations.entry(hop.index).or_default();
            waits.all += rate * hop.part.wait;
            for effect in Effect::ALL {
                waits.uncertain[effect as usize] += rate * effect.uncertain_wait(path, place);
            }
        }
    }

    /// Returns why the traffic gets no mean, or `None` if it gets one. The traffic is measured for `measured` seconds.
    /// `fixed` and `waits` are its seconds on the wire and in queues, each times its packets per second.
    pub(super) fn verdict(
        &self,
        network: &Network,
        measured: f64,
        fixed: f64,
        waits: f64,
    ) -> Option<String> {
        let allowed = f64::max(MOST_OF_QUEUEING * waits, MOST_OF_LATENCY * (fixed + waits));
        let error = |effect: Effect| self.of_effect(effect) * effect.weight();
        let variance = |index| self.variance(network, index, measured);
        let of_model: f64 = Effect::ALL.map(error).iter().sum();
        let of_run = self.stations.keys().copied().map(variance).sum::<f64>().sqrt();
        if of_model.hypot(of_run) <= allowed {
            None
        } else if of_model > of_run {
            let effect = Effect::ALL.into_iter().max_by(|&a, &b| error(a).total_cmp(&error(b)))?;
            let uncertain = |index| self.stations[&index].uncertain[effect as usize].abs();
            let link = self.worst(network, uncertain)?;
            Some(format!("no mean: it depends too much on {} {link}", effect.description()))
        } else {
            let link = self.worst(network, variance)?;
            Some(format!(
                "no mean: the queue of {link} does not settle in so short a run; raise `duration`"
            ))
        }
    }

    /// Returns the uncertain waits of one `effect`, over all stations.
    fn of_effect(&self, effect: Effect) -> f64 {
        self.stations.values().map(|waits| waits.uncertain[effect as usize]).sum::<f64>().abs()
    }

    /// Returns the variance, from run to run, of one station's waits in a run of `measured` seconds. The formula is the
    /// variance of the time average of reflected Brownian motion.
    fn variance(&self, network: &Network, index: usize, measured: f64) -> f64 {
        let station = &network.stations[index];
        let busy = station.utilisation();
        let random = station.parts.iter().filter(|part| !part.is_constant);
        let work_variance: f64 = random.map(|part| part.load() * part.service).sum();
        let relative = 2.0 * work_variance / ((1.0 - busy).powi(2) * measured.max(1e-9));
        relative * self.stations[&index].all.powi(2)
    }

    /// Returns the name of the link whose station has the highest `figure`.
    fn worst(&self, network: &Network, figure: impl Fn(usize) -> f64) -> Option<String> {
        let index = self.stations.keys().max_by(|&&a, &&b| figure(a).total_cmp(&figure(b)))?;
        Some(network.stations[*index].name())
    }
}
