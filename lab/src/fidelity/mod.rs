//! The verdict on a live fabric: whether its numbers show the scenario, or the machine.

mod advice;
mod noise;
mod paths;
mod stalls;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use xorfabric_dataplane::{Distribution, StallLog, Timing};
use xorfabric_proto::{Rate, Time};

use self::advice::Advice;
pub(crate) use self::advice::{beyond_the_machine, line_rate_pps, peak_pps};
pub(crate) use self::noise::{NOISE_SHARE, Noise};
pub(crate) use self::paths::{LinkSettings, MeanPath, link_settings};
pub(crate) use self::stalls::{Passage, Stalls};
use crate::scenario::Scenario;
use crate::units;

const LEAST_OFFERED: f64 = 0.99;
/// The share of a run for which the fabric's clock may stand still. Rates are low by that share.
const MOST_SLIP: f64 = 0.01;
/// An engine whose median lateness is this number of full frame times holds the queue that a link should hold.
const BACKLOG_FRAMES: u64 = 8;
/// The base RTT divided by this is the least lateness that counts as a stall. That is about one full frame time.
const STALLS_PER_RTT: u64 = 10;

/// What was measured of the machine while a live fabric ran.
pub(crate) struct Evidence {
    /// The packets that the traffic generator sent.
    pub(crate) offered: u64,
    /// The packets that were due, but never sent.
    pub(crate) not_offered: u64,
    /// The frames that the kernel dropped at full rings or sockets.
    pub(crate) kernel_drops: u64,
    /// The packets that never arrived, and that no count of drops explains.
    pub(crate) unexplained_losses: u64,
    /// The most routers on a path.
    pub(crate) hops: usize,
    /// Whether each router was a process of its own. The routers' lateness then adds up along a path.
    pub(crate) is_multi_process: bool,
    pub(crate) source_lateness: Distribution,
    pub(crate) timing: Timing,
    /// The wall-clock time that the evidence covers.
    pub(crate) watched: Time,
    pub(crate) path: MeanPath,
    /// The frames that all links carried while the engine's timing was measured.
    pub(crate) frames: f64,
    /// The packets per second that all hosts would send at their peak, if the machine kept up.
    pub(crate) peak_pps: f64,
}

impl Evidence {
    fn offered_share(&self) -> f64 {
        1.0 - self.not_offered as f64 / (self.offered + self.not_offered).max(1) as f64
    }

    fn has_offered_enough(&self) -> bool {
        self.offered_share() >= LEAST_OFFERED
    }

    /// Returns the share of the run by which the machine fell behind: in the engine's clock, and in offering packets.
    pub(crate) fn share_behind(&self) -> f64 {
        let slipped = self.timing.slipped.as_secs() / self.watched.as_secs().max(1e-9);
        slipped + 1.0 - self.offered_share()
    }

    /// Returns the p99 lateness that a faithful run may have.
    fn tolerance(&self, scenario: &Scenario) -> Time {
        scenario.engine.tolerance.unwrap_or(self.path.base_rtt())
    }

    /// Returns the least lateness that can leave a queue behind in this fabric.
    pub(crate) fn shortest_stall(&self) -> Time {
        StallLog::SHORTEST.max(self.path.base_rtt() / STALLS_PER_RTT)
    }

    /// Returns a reason for each limit on lateness that was exceeded.
    fn lateness_reasons(&self, scenario: &Scenario) -> Vec<String> {
        let tolerance = self.tolerance(scenario);
        let limit = match scenario.engine.tolerance {
            Some(given) => format!("engine.tolerance is {given}"),
            None => format!(
                "the tolerance is {}, the RTT of a full frame on the paths in use",
                units::time(tolerance.as_nanos())
            ),
        };
        let engine = self.timing.lateness_ns;
        let p99 = engine.p99.unwrap_or(0);
        let median = engine.p50.unwrap_or(0);
        let on_a_path =
            p99 + (self.hops.saturating_sub(1) as f64 * engine.mean.unwrap_or(0.0)) as u64;
        // The median lateness is added on every link. An engine that is the bottleneck also keeps its backlog there.
        let backlog = self.path.per_link(self.path.sending) * BACKLOG_FRAMES;
        let usual_limit = self.path.per_link(tolerance / 2).min(backlog.max(StallLog::SHORTEST));

        let mut reasons = Vec::new();
        if p99 > tolerance.as_nanos() {
            reasons.push(format!("the engine ran {} late at p99, and {limit}", units::time(p99)));
        } else if self.is_multi_process && on_a_path > tolerance.as_nanos() {
            reasons.push(format!(
                "the {} routers of a path ran {} late together, and {limit}",
                self.hops,
                units::time(on_a_path)
            ));
        } else if scenario.engine.tolerance.is_none() && median > usual_limit.as_nanos() {
            reasons.push(format!(
                "the engine, not the links, set the pace: it ran {} late at the median, and these links allow {}",
                units::time(median),
                units::time(usual_limit.as_nanos())
            ));
        }
        if let Some(p99) = self.source_lateness.p99.filter(|&p99| p99 > tolerance.as_nanos()) {
            let late = units::time(p99);
            reasons.push(format!("the traffic generator ran {late} late at p99, and {limit}"));
        }
        reasons
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Fidelity {
    pub(crate) faithful: bool,
    pub(crate) reasons: Vec<String>,
    /// The engine's lateness.
    pub(crate) lateness_ns: Distribution,
    /// The traffic generator's lateness.
    source_lateness_ns: Distribution,
    /// The p99 lateness that was allowed. It is `None` where nothing was timed.
    #[serde(default)]
    pub(crate) tolerance_ns: Option<u64>,
    /// The share of the due packets that was offered.
    offered_share: f64,
    /// The nanoseconds for which the fabric's clock stood still.
    slipped_ns: u64,
    /// A `topology.rate` that this machine keeps up with, if the traffic's rates are scaled alike.
    suggested_rate: Option<Rate>,
    /// The mean nanoseconds that the machine added to one crossing of the fabric.
    #[serde(skip)]
    mean_added_ns: f64,
}

impl Fidelity {
    /// Returns the verdict on a simulation. Virtual time is never late.
    pub(super) fn simulated() -> Self {
        let zero = Some(0);
        let never = Distribution {
            mean: Some(0.0),
            p50: zero,
            p99: zero,
            p999: zero,
            max: zero,
            samples: 0,
        };
        Self { lateness_ns: never, source_lateness_ns: never, ..Self::idle() }
    }

    /// Returns the verdict on a fabric that carried no packet, and so got none wrong.
    pub(crate) fn idle() -> Self {
        Self {
            faithful: true,
            reasons: Vec::new(),
            lateness_ns: Distribution::default(),
            source_lateness_ns: Distribution::default(),
            tolerance_ns: None,
            offered_share: 1.0,
            slipped_ns: 0,
            suggested_rate: None,
            mean_added_ns: 0.0,
        }
    }

    /// Returns the verdict on a live fabric of `scenario`.
    pub(crate) fn live(scenario: &Scenario, evidence: &Evidence) -> Self {
        let Evidence { kernel_drops, unexplained_losses, source_lateness, timing, .. } = *evidence;
        let mut reasons = Vec::new();
        if kernel_drops > 0 {
            reasons
                .push(format!("the kernel dropped {kernel_drops} frames at full rings or sockets"));
        }
        if unexplained_losses > 0 {
            reasons.push(format!("{unexplained_losses} packets were lost for no counted reason"));
        }
        if !evidence.has_offered_enough() {
            let percent = (evidence.offered_share() * 1000.0).floor() / 10.0;
            reasons.push(format!("only {percent:.1}% of the packets that were due were offered"));
        }
        reasons.extend(evidence.lateness_reasons(scenario));
        if timing.slipped.as_secs() > MOST_SLIP * evidence.watched.as_secs() {
            let slipped = units::time(timing.slipped.as_nanos());
            reasons.push(format!("the engine fell {slipped} behind the wall clock for good"));
        }

        let mut suggested_rate = None;
        if !reasons.is_empty() {
            let advice = Advice::after(scenario, evidence);
            suggested_rate = Some(advice.rate);
            reasons.push(advice.sentence);
        }
        let [engine, source] =
            [timing.lateness_ns, source_lateness].map(|all| all.mean.unwrap_or(0.0));
        Self {
            faithful: reasons.is_empty(),
            reasons,
            lateness_ns: timing.lateness_ns,
            source_lateness_ns: source_lateness,
            tolerance_ns: Some(evidence.tolerance(scenario).as_nanos()),
            offered_share: evidence.offered_share(),
            slipped_ns: timing.slipped.as_nanos(),
            suggested_rate,
            // A packet waits to be read from its host, and is then sent on each link.
            mean_added_ns: (evidence.path.links + 1.0) * engine + source,
        }
    }

    /// Adds a `reason` that a lower rate would not remove, and that may be behind the others.
    pub(crate) fn object(&mut self, reason: String) {
        self.faithful = false;
        self.reasons.insert(0, reason);
    }

    /// Returns whether the machine's lateness could make up `NOISE_SHARE` of a `mean` time in nanoseconds, which covers
    /// `paths` crossings of the fabric in a row.
    pub(crate) fn could_explain_mean(&self, mean: u64, paths: usize) -> bool {
        self.mean_added_ns > 0.0 && paths as f64 * self.mean_added_ns >= NOISE_SHARE * mean as f64
    }
}
