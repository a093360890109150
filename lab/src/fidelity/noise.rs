//! The machine's share of a live run's latencies and FCTs, and the percentiles that are marked for it.

use std::ops::Range;

use xorfabric_dataplane::{Distribution, Recorder, Timing};
use xorfabric_proto::Time;

use super::paths::MeanPath;
use super::stalls::{AMPLIFICATION, LONG_RECOVERY, Passage, SHORT_RECOVERY, Stalls};
use crate::Case;
use crate::scenario::Stream;
use crate::traffic::{FlowRecord, TrafficResult};

/// A figure is marked if the machine makes up this share of it.
pub(crate) const NOISE_SHARE: f64 = 0.25;
/// The machine's share at which a median is marked, if it was measured packet by packet. It is higher
/// because the hosts' kernels add tens of microseconds to every packet even on an idle machine, and a
/// few packets cannot decide a median.
const MEDIAN_NOISE_SHARE: f64 = 0.45;
/// The quantile of the undisturbed packets with which a median is compared. It is below 0.5 because a median can lie
/// just where packets begin to queue, and a few packets then move it far.
const BELOW_MEDIAN: f64 = 0.45;
/// With less than this share of the packets undisturbed, the stalls may have changed how the fabric behaves throughout.
const LEAST_UNDISTURBED: f64 = 0.2;
/// The bytes that the kernel's TCP sends in its first round trip.
const INITIAL_WINDOW: f64 = 14_600.0;

/// A percentile, as results name it.
struct Percentile {
    name: &'static str,
    /// The share of the samples that are at most as large.
    quantile: f64,
    of: fn(&Distribution) -> Option<u64>,
}

const PERCENTILES: [Percentile; 4] = [
    Percentile { name: "p50", quantile: 0.5, of: |all| all.p50 },
    Percentile { name: "p99", quantile: 0.99, of: |all| all.p99 },
    Percentile { name: "p999", quantile: 0.999, of: |all| all.p999 },
    Percentile { name: "max", quantile: 1.0, of: |all| all.max },
];
const FCT_PERCENTILES: [(&str, f64); 5] =
    [("p50", 0.5), ("p95", 0.95), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)];

/// All that a live run has measured of the machine's interference.
pub(crate) struct Noise {
    pub(crate) stalls: Stalls,
    pub(crate) timing: Timing,
    pub(crate) source_lateness: Distribution,
    pub(crate) path: MeanPath,
    /// The measured time, from the end of the warm-up to the end of the traffic.
    pub(crate) window: Range<Time>,
}

/// What the undisturbed packets of one traffic show.
pub(super) struct Undisturbed {
    /// For each packet that was followed, whether a stall disturbed it.
    pub(super) disturbed: Vec<bool>,
    /// The time in the fabric of the undisturbed packets. It is empty if they are too few to represent the run.
    pub(super) latency: Recorder,
    /// The time that the undisturbed packets spent on wires.
    on_wires: Recorder,
    /// The latency that the machine added to each undisturbed packet.
    added: Recorder,
}

impl Undisturbed {
    pub(super) fn of(passages: &[Passage], stalls: &Stalls, recovery: u64) -> Self {
        let disturbed = stalls.disturbed(passages, recovery);
        let others = || passages.iter().zip(&disturbed).filter(|(_, disturbed)| !**disturbed);
        let mut latency = Recorder::fine();
        let mut on_wires = Recorder::fine();
        let mut added = Recorder::fine();
        if others().count() as f64 >= LEAST_UNDISTURBED * passages.len() as f64 {
            for (passage, _) in others() {
                latency.record(passage.in_fabric.as_nanos());
                on_wires.record((passage.in_fabric - passage.waited).as_nanos());
                added.record((passage.latency - passage.in_fabric).as_nanos());
            }
        }
        Self { disturbed, latency, on_wires, added }
    }

    /// Returns the latency's summary, without the percentiles for which too few of the `measured` packets are left,
    /// and without those that consist of waits which the machine's bunching of packets on this `path` may have caused.
    pub(super) fn distribution(&self, measured: &Distribution, path: &MeanPath) -> Distribution {
        let mut all = self.latency.distribution();
        if all.samples < measured.samples / 2 {
            all.p99 = all.p99.filter(|_| all.samples >= 100);
            all.p999 = all.p999.filter(|_| all.samples >= 1000);
        }
        let added = self.added.distribution().mean.unwrap_or(0.0);
        if bunches_packets(added, path) {
            let on_wires = self.on_wires.distribution();
            let figures = [&mut all.p50, &mut all.p99, &mut all.p999, &mut all.max];
            for (figure, percentile) in figures.into_iter().zip(&PERCENTILES) {
                let wire = (percentile.of)(&on_wires).unwrap_or(0);
                *figure = figure.filter(|&own| {
                    let waited = own.saturating_sub(wire) as f64;
                    waited < NOISE_SHARE * own as f64 || waited > AMPLIFICATION as f64 * added
                });
            }
            all.mean = all.mean.filter(|_| all.p50.is_some());
        }
        all
    }
}

/// Returns the percentiles of a `measured` latency of which the machine makes up too much, judging by the
/// `passages` of the packets that were followed and by the `undisturbed` ones,
/// which give the latency `without` the machine's share.
fn measured_marks(
    measured: &Distribution,
    undisturbed: &Undisturbed,
    without: &Distribution,
    passages: &[Passage],
    stalls: &Stalls,
) -> Vec<String> {
    // A few packets make a tail, so it must also hold if the fabric took far longer to recover than it seemed to.
    let strict = Undisturbed::of(passages, stalls, LONG_RECOVERY).latency.distribution();
    let is_noisy = |percentile: &&Percentile| {
        let Some(measured) = (percentile.of)(measured) else { return false };
        let Some(own) = (percentile.of)(without) else { return true };
        if percentile.quantile <= 0.5 {
            let own = undisturbed.latency.value_at(BELOW_MEDIAN);
            return own as f64 <= (1.0 - MEDIAN_NOISE_SHARE) * measured as f64;
        }
        let own = (percentile.of)(&strict).map_or(own, |strict| strict.min(own));
        own as f64 <= (1.0 - NOISE_SHARE) * measured as f64
    };
    PERCENTILES.iter().filter(is_noisy).map(|percentile| percentile.name.into()).collect()
}

/// Returns whether a machine that usually `added` this many nanoseconds on `path` is several frames late on each link.
/// It then sends frames in bunches, which queue where evenly spaced ones would not.
fn bunches_packets(added: f64, path: &MeanPath) -> bool {
    added > 2.0 * path.sending.as_nanos() as f64
}

impl Noise {
    /// Gives each of the `results` its latency without the machine's share, and marks its percentiles. `passages` has
    /// each traffic's followed packets, sorted by due time. Returns for each passage whether it was disturbed.
    pub(crate) fn judge(
        mut self,
        case: &Case,
        passages: &[Vec<Passage>],
        flows: &[FlowRecord],
        results: &mut [TrafficResult],
    ) -> Vec<Vec<bool>> {
        let is_multi_process = case.plan.tables.common.is_multi_process();
        let is_in_engine = |stream: &Stream| stream.is_in_adapters() && !stream.has_workload();
        if !is_multi_process && case.streams.iter().all(is_in_engine) {
            // The engine replays a stall event by event, so only what comes from outside it can notice one.
            self.stalls.clear();
        }
        self.stalls = self.stalls.with_late_entries(passages.iter());
        let slipped = if is_multi_process { Time::ZERO } else { self.timing.slipped };
        let on_fabric_clock = self.stalls.on_slipped_clock(slipped);
        let mut by_stream = vec![Vec::new(); results.len()];
        for flow in flows.iter().filter(|flow| flow.start >= self.window.start) {
            by_stream[usize::from(flow.stream)].push(flow);
        }

        let mut disturbed = Vec::new();
        for (index, result) in results.iter_mut().enumerate() {
            let stream = &case.streams[index];
            let passages = &passages[index][..];
            let stalls = if stream.is_in_adapters() { &on_fabric_clock } else { &self.stalls };
            let measured = result.latency_ns.unwrap_or_default();
            let undisturbed = Undisturbed::of(passages, stalls, SHORT_RECOVERY);
            if passages.is_empty() {
                result.noisy_percentiles = self.estimated_marks(&measured, stalls);
            } else {
                let without = undisturbed.distribution(&measured, &self.path);
                result.noisy_percentiles =
                    measured_marks(&measured, &undisturbed, &without, passages, stalls);
                result.latency_without_machine_ns = Some(without);
                if without.p50.and(without.max).is_some() {
                    result.latency_without_machine_curve = undisturbed.latency.curve();
                }
            }
            disturbed.push(undisturbed.disturbed);

            if let Some(summary) = &mut result.flows {
                let fcts = self.fcts(stream, &by_stream[index], passages, stalls);
                summary.noisy_percentiles = fct_marks(fcts.iter());
                let mut above = 0;
                for bucket in &mut summary.by_size {
                    let sizes = above + 1..=bucket.up_to_bytes;
                    bucket.noisy_percentiles =
                        fct_marks(fcts.iter().filter(|fct| sizes.contains(&fct.bytes)));
                    above = bucket.up_to_bytes;
                }
            }
        }
        disturbed
    }

    /// Returns the nanoseconds that the machine adds to a packet in the absence of stalls, by the engine's median.
    fn usual_overhead(&self) -> f64 {
        // A packet waits to be read from its host, and is then sent on each link.
        (self.path.links + 1.0) * self.timing.lateness_ns.p50.unwrap_or(0) as f64
    }

    /// Returns whether stalls took so much of the run that they may have changed the fabric's behaviour throughout.
    fn is_pervasive(&self, stalls: &Stalls) -> bool {
        stalls.disturbed_share(&self.window, Time::ZERO, SHORT_RECOVERY) > 1.0 - LEAST_UNDISTURBED
    }

    /// Returns the percentiles of a `measured` latency that lateness and stalls could explain, for a traffic of which
    /// no packet was followed. It assumes the worst of what was not measured.
    pub(super) fn estimated_marks(&self, measured: &Distribution, stalls: &Stalls) -> Vec<String> {
        let is_noisy = |percentile: &&Percentile| {
            let Some(measured) = (percentile.of)(measured) else { return false };
            let [engine, source] = [&self.timing.lateness_ns, &self.source_lateness]
                .map(|lateness| (percentile.of)(lateness).unwrap_or(0) as f64);
            let allowed = NOISE_SHARE * measured as f64;
            let telling_delay = Time::nanos(measured / AMPLIFICATION);
            let disturbed = stalls.disturbed_share(&self.window, telling_delay, LONG_RECOVERY);
            self.usual_overhead() + engine + source >= allowed
                || disturbed > (1.0 - percentile.quantile) / 2.0
                || self.is_pervasive(stalls)
        };
        PERCENTILES.iter().filter(is_noisy).map(|percentile| percentile.name.into()).collect()
    }

    /// Returns the FCTs of those `flows` of one `stream` that finished.
    fn fcts(
        &self,
        stream: &Stream,
        flows: &[&FlowRecord],
        passages: &[Passage],
        stalls: &Stalls,
    ) -> Vec<Fct> {
        let added = passages.iter().map(|one| (one.latency - one.in_fabric).as_nanos() as f64);
        let one_way = match passages.len() {
            0 => self.usual_overhead(),
            count => added.sum::<f64>() / count as f64,
        };
        let per_round_trip = match bunches_packets(one_way, &self.path) {
            true => AMPLIFICATION as f64 * one_way,
            false => 2.0 * one_way,
        };
        let stalled_between = stalls.delay_of_flows();
        let is_pervasive = self.is_pervasive(stalls);
        let fct = |flow: &&FlowRecord| {
            let measured = flow.completion?;
            // TCP waits for its handshake, for each round of slow start, and for the close.
            let round_trips = match stream.is_in_adapters() {
                true => 1.0,
                false => 2.0 + (1.0 + flow.bytes as f64 / INITIAL_WINDOW).log2(),
            };
            let machine = Time::nanos((round_trips * per_round_trip) as u64)
                + stalled_between(flow.start, flow.start + measured);
            // No flow is quicker than it would be alone.
            let ideal = flow.ideal.unwrap_or_default().min(measured);
            let least = if is_pervasive { ideal } else { (measured - machine).max(ideal) };
            Some(Fct { bytes: flow.bytes, measured, least, ideal })
        };
        flows.iter().filter_map(fct).collect()
    }
}

/// The FCT of one flow.
struct Fct {
    bytes: u64,
    measured: Time,
    /// The lowest that the FCT can have been without the machine's share.
    least: Time,
    ideal: Time,
}

/// Returns the percentiles at which the machine could make up too much of the FCT or of the slowdown.
fn fct_marks<'a>(fcts: impl Iterator<Item = &'a Fct> + Clone) -> Vec<String> {
    let sorted = |figure: &dyn Fn(&Fct) -> f64| {
        let mut all: Vec<_> = fcts.clone().map(figure).collect();
        all.sort_by(f64::total_cmp);
        all
    };
    let slowdown = |time: Time, fct: &Fct| time.as_secs() / fct.ideal.as_secs().max(1e-9);
    let figures = [
        [sorted(&|fct| fct.measured.as_secs()), sorted(&|fct| fct.least.as_secs())],
        [sorted(&|fct| slowdown(fct.measured, fct)), sorted(&|fct| slowdown(fct.least, fct))],
    ];
    let is_noisy = |(_, quantile): &(&str, f64)| {
        figures.iter().any(|[measured, least]| {
            let rank = ((measured.len() as f64 * quantile).ceil() as usize).checked_sub(1);
            rank.is_some_and(|rank| least[rank] <= (1.0 - NOISE_SHARE) * measured[rank])
        })
    };
    FCT_PERCENTILES.into_iter().filter(is_noisy).map(|(name, _)| name.into()).collect()
}
