//! The backlog of a traffic: what has been offered and not delivered.
//!
//! Below saturation the backlog keeps returning to a floor, however high bursts and chance drive it in between. Past
//! saturation that floor itself rises steadily.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use xorfabric_proto::{HostId, Time};

use crate::scenario::Stream;

/// The number of times that the backlog is sampled while a traffic is measured.
pub(super) const BINS: usize = 64;
/// The number of parts of the measured time between which the backlog's floor is compared.
const PARTS: usize = 4;
/// The floor must rise by at least this share of what was offered meanwhile.
const LEAST_SHORTFALL: f64 = 0.002;
/// Below saturation, full buffers can drop this share of the packets by chance.
const CHANCE_DROPS: f64 = 0.01;
/// The standard deviations of the random arrivals within which one queue stays below saturation.
const DEVIATIONS: f64 = 2.0;
/// The further standard deviations that the worst of n queues reaches, per unit of ln n.
const DEVIATIONS_OF_WORST: f64 = 0.25;
/// The mean level, in standard deviations, to which each of many queues fills if they start empty.
const MEAN_DEVIATIONS: f64 = 0.45;
/// Constant arrivals vary only by the choice of paths and turns. This is their deviation, as a share of Poisson's.
pub(super) const CONSTANT_DEVIATION: f64 = 0.2;
/// The deviation of flow arrivals, as a share of Poisson's. Flows that meet slow each other for as long as they last,
/// well below saturation.
pub(super) const FLOW_DEVIATION: f64 = 1.25;
/// The packets by which a source's backlog varies with the instants at which it is sampled.
pub(super) const ROUNDING: f64 = 2.0;

/// The backlog of one source, in packets or in bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Series {
    /// What was offered in each bin, less what was delivered.
    growth: Vec<f64>,
    pub(super) offered: f64,
    /// The variance of `offered` under Poisson arrivals: the sum of the squares of the arrivals' sizes.
    pub(super) variance: f64,
    /// The shortest latency so far. For that long a packet is in flight, and does not count as backlog.
    #[serde(skip)]
    quickest: Option<Time>,
}

impl Default for Series {
    fn default() -> Self {
        Self { growth: vec![0.0; BINS], offered: 0.0, variance: 0.0, quickest: None }
    }
}

impl Series {
    fn add(&mut self, other: &Self) {
        self.growth.iter_mut().zip(&other.growth).for_each(|(sum, own)| *sum += own);
        self.offered += other.offered;
        self.variance += other.variance;
    }

    /// Spreads an `amount` evenly over the time from one position to another, which are counted in bins.
    pub(super) fn spread(&mut self, amount: f64, from: f64, to: f64) {
        let to = to.max(from + 1e-6);
        for bin in from.max(0.0) as usize..BINS.min(to.ceil() as usize) {
            let overlap = to.min(bin as f64 + 1.0) - from.max(bin as f64);
            self.growth[bin] += amount * overlap / (to - from);
        }
    }

    /// Returns by how much the floor of the backlog rose over the last `bins` bins, if it rose over every `stride`
    /// parts of that time.
    fn steady_rise(&self, bins: usize, stride: usize) -> Option<f64> {
        let mut level = 0.0;
        let mut floors = [f64::INFINITY; PARTS];
        for (at, growth) in self.growth[BINS - bins..].iter().enumerate() {
            level += growth;
            let floor = &mut floors[at * PARTS / bins];
            *floor = floor.min(level);
        }
        let rise = floors[PARTS - 1] - floors[0];
        let least_step = rise / (PARTS - 1) as f64 * stride as f64 / 4.0;
        floors.windows(stride + 1).all(|run| run[stride] - run[0] > least_step).then_some(rise)
    }
}

/// The time during which a traffic is measured, cut into bins.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Span {
    pub(super) start: Time,
    pub(super) end: Time,
}

impl Span {
    /// Returns how many bins after the start `time` lies.
    #[inline]
    pub(super) fn position(self, time: Time) -> f64 {
        let since_start = time.as_nanos() as f64 - self.start.as_nanos() as f64;
        since_start * BINS as f64 / (self.end - self.start).as_nanos().max(1) as f64
    }

    #[inline]
    fn bin(self, time: Time) -> Option<usize> {
        (self.start..self.end).contains(&time).then(|| (self.position(time) as usize).min(BINS - 1))
    }
}

/// The backlog of each source of one traffic, over the time that the traffic is measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Backlog {
    pub(super) span: Span,
    pub(super) sources: FxHashMap<HostId, Series>,
}

/// What can make a backlog rise without saturation.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    /// The deviation of the arrivals in the fabric, as a share of that of Poisson arrivals.
    pub(super) randomness: f64,
    /// The number of parts over which the backlog must rise. It may stand still for fewer parts in a row.
    pub(super) stride: usize,
    /// The share of what was offered by which bursts can beat with the sampling.
    pub(super) burst_share: f64,
    /// The share of what was offered by which a live machine fell behind.
    pub(super) machine_share: f64,
    /// The packets that each source is allowed for rounding.
    pub(super) rounding: f64,
    /// The packets that the traffic lost to full buffers.
    pub(super) congestion_losses: f64,
    /// The packets that the traffic lost for any other reason, such as faults.
    pub(super) other_losses: f64,
}

impl Backlog {
    /// Returns an empty backlog for a `stream` that is measured after the `warmup`.
    pub(super) fn new(stream: &Stream, warmup: Time) -> Self {
        let span = Span { start: stream.start.max(warmup), end: stream.stop };
        Self { span, sources: FxHashMap::default() }
    }

    /// Counts a packet of `source` that was `due` at this time.
    #[inline]
    pub(super) fn offer(&mut self, source: HostId, due: Time) {
        if let Some(bin) = self.span.bin(due) {
            let series = self.sources.entry(source).or_default();
            series.growth[bin] += 1.0;
            series.offered += 1.0;
            series.variance += 1.0;
        }
    }

    /// Returns whether `latency` is the shortest of `source` so far. Only then does the order of deliveries matter.
    #[inline]
    pub(super) fn is_quickest(&self, source: HostId, latency: Time) -> bool {
        self.sources.get(&source).and_then(|own| own.quickest).is_none_or(|least| latency < least)
    }

    /// Counts a packet of `source` that arrives `now`, with this `latency`.
    #[inline]
    pub(super) fn deliver(&mut self, source: HostId, now: Time, latency: Time) {
        let series = self.sources.entry(source).or_default();
        let quickest = series.quickest.map_or(latency, |quickest| quickest.min(latency));
        series.quickest = Some(quickest);
        if let Some(bin) = self.span.bin(now - quickest) {
            series.growth[bin] -= 1.0;
        }
    }

    /// Adds what the hosts of another machine have counted.
    pub(super) fn add(&mut self, other: &Self) {
        for (source, series) in &other.sources {
            self.sources.entry(*source).or_default().add(series);
        }
    }

    /// Returns whether the traffic was saturated, or `None` if it only fell behind by the `machine_share`.
    pub(super) fn verdict(&self, machine_share: f64, allowance: Allowance) -> Option<bool> {
        if !self.keeps_rising(&allowance) {
            return Some(false);
        }
        self.keeps_rising(&Allowance { machine_share, ..allowance }).then_some(true)
    }

    /// Returns whether the backlog of all sources together, or of any one, rose steadily by more than
    /// the `allowance` explains.
    fn keeps_rising(&self, allowance: &Allowance) -> bool {
        // The order of a sum decides its last bits.
        let sources: Vec<_> = BTreeMap::from_iter(&self.sources).into_values().collect();
        let rises = |group: &[&Series], deviations: f64| {
            let mut all = Series::default();
            group.iter().for_each(|series| all.add(series));
            let each_alone: f64 = group.iter().map(|series| series.variance.sqrt()).sum();
            let chance = f64::max(deviations * all.variance.sqrt(), MEAN_DEVIATIONS * each_alone);
            // Saturation can also set in midway, as when other traffic starts or a link fails.
            [BINS, BINS / 2].into_iter().any(|bins| {
                let share = (bins - bins / PARTS) as f64 / BINS as f64;
                let offered = all.offered * share;
                let explained = allowance.randomness * chance * share.sqrt()
                    + allowance.burst_share * all.offered
                    + allowance.rounding * group.len() as f64
                    + allowance.congestion_losses.min(CHANCE_DROPS * offered)
                    + allowance.other_losses
                    + (LEAST_SHORTFALL + allowance.machine_share) * offered;
                all.steady_rise(bins, allowance.stride).is_some_and(|rise| rise > explained)
            })
        };
        let of_worst = DEVIATIONS + DEVIATIONS_OF_WORST * libm::log(sources.len().max(1) as f64);
        self.span.start < self.span.end
            && (rises(&sources, DEVIATIONS) || sources.chunks(1).any(|one| rises(one, of_worst)))
    }
}
