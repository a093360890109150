//! What rates this machine can emulate: the warning before a fabric starts, and the advice after it fell behind.

use std::collections::BTreeSet;
use xorfabric_proto::table::Link;
use xorfabric_proto::{Rate, Time};

use super::Evidence;
use super::paths::{MeanPath, full_frame_time};
use crate::Case;
use crate::scenario::{Kind, Scenario};
use crate::units;

/// The frames per second that one core forwards over veths. It is assumed until the engine has been measured.
const USUAL_CAPACITY: f64 = 400_000.0;
/// The engine's capacity is measured only if it was busy for this share of the time. Below, timers outweigh frames.
const TELLING_BUSY_SHARE: f64 = 0.05;
/// A suggested rate loads the machine to a third at most, which leaves it time to catch up after its stalls.
const HEADROOM: f64 = 3.0;
/// A suggested rate gives a tolerance of at least this, which covers the stalls of a quiet machine.
const QUIET_TOLERANCE: Time = Time::millis(2);
/// No machine keeps to a tolerance below this: waking the engine and crossing the kernel take as long.
const SHORTEST_TOLERANCE: Time = Time::micros(200);
/// Flows arrive at random and are sent at line rate, so their load peaks at this multiple of its mean.
const FLOW_PEAK: f64 = 2.0;

/// Returns the full frames per second that fit `link`.
pub(crate) fn line_rate_pps(link: &Link) -> f64 {
    1e9 / full_frame_time(link).as_nanos().max(1) as f64
}

/// Returns the packets per second that the traffic of `case` sends at its peak, if the machine keeps up.
pub(crate) fn peak_pps(case: &Case) -> f64 {
    let links = case.plan.tables.adapters.iter();
    let line_rate = links.map(|port| line_rate_pps(&port.link)).fold(0.0, f64::max);
    let mut open_loop = 0.0;
    let mut closed_loop = 0.0;
    for stream in &case.streams {
        let sources = stream.source_count() as f64;
        let asked = stream.bps.map_or(f64::INFINITY, |bps| bps / 8.0 / stream.size as f64);
        match stream.kind {
            Kind::Packets => open_loop += sources * asked,
            // Each packet may cause an ACK.
            Kind::Flows(_) => {
                let busy_links = (sources * asked * FLOW_PEAK / line_rate).min(sources).max(1.0);
                closed_loop += 2.0 * busy_links * line_rate;
            }
            Kind::Command { .. } => closed_loop += sources * line_rate,
        }
    }
    // With no traffic given, a program is taken to fill at least one link.
    open_loop + if case.streams.is_empty() { 2.0 * line_rate } else { closed_loop }
}

/// Returns a warning if the links of `case` are faster or shorter than a live engine can emulate.
pub(crate) fn beyond_the_machine(case: &Case) -> Option<String> {
    let relays: BTreeSet<_> = case.plan.relays().map(|(relay, _)| relay).collect();
    let nodes = case.plan.tables.nodes().filter(|(node, _)| !relays.contains(node));
    let links = nodes.flat_map(|(_, ports)| ports).map(|port| &port.link);
    // A link without a rate asks for nothing but the machine's own speed.
    let paced = links.filter(|link| link.rate != Rate::UNLIMITED);
    let fastest = paced.max_by_key(|link| link.rate)?;
    let path = MeanPath::typical(&case.plan);
    let tolerance = case.scenario.engine.tolerance.unwrap_or(path.base_rtt());
    // One TCP flow fills the link, and has an ACK for every other packet.
    let load = 1.5 * line_rate_pps(fastest) * path.links / USUAL_CAPACITY;
    let mut faults = Vec::new();
    if load > 1.0 {
        faults.push(format!(
            "links of {} are faster than this machine can emulate, so traffic will not fill them",
            fastest.rate
        ));
    }
    if tolerance < SHORTEST_TOLERANCE {
        faults.push(format!(
            "its paths have an RTT of {}, which is shorter than this machine can emulate, so latencies will show the machine",
            units::time(path.base_rtt().as_nanos())
        ));
    }
    let divisor = round_up(f64::max(load * HEADROOM, slowdown_for(QUIET_TOLERANCE, &path)));
    (!faults.is_empty()).then(|| {
        format!(
            "this fabric will not be faithful: {}. To fit this machine, {}. `status` and `top` give the verdict",
            faults.join("; "),
            Slower::by(divisor, &case.scenario).instruction
        )
    })
}

/// Returns the factor by which rates must fall for the base RTT of `path` to reach `tolerance`.
fn slowdown_for(tolerance: Time, path: &MeanPath) -> f64 {
    (tolerance / 2 - path.propagation).as_nanos() as f64 / path.sending.as_nanos().max(1) as f64
}

/// A slower fabric to run in place of a scenario's.
struct Slower {
    rate: Rate,
    /// The instruction that tells the user how to get this fabric.
    instruction: String,
}

impl Slower {
    fn by(divisor: u64, scenario: &Scenario) -> Self {
        let given = scenario.topology.rate;
        if given == Rate::UNLIMITED {
            let unpaced = Link::default();
            let bps = Rate::bps(unpaced.top_rate(unpaced.mtu).as_bps() / divisor).as_bps();
            let rate = Rate::bps(10u64.pow(bps.ilog10()));
            let instruction = format!(
                "give the links a rate (topology.rate = \"{rate}\") and keep the traffic within it"
            );
            return Self { rate, instruction };
        }
        let rate = Rate::bps(given.as_bps() / divisor);
        let example = match scenario.topology.path {
            Some(_) => "by `scale.rates` and `scale.times`".into(),
            None => format!("topology.rate = \"{rate}\""),
        };
        let instruction = format!(
            "divide every rate by {divisor} ({example}) and, to keep the fabric's behaviour, multiply every time by as much"
        );
        Self { rate, instruction }
    }
}

/// How to make a fabric fit the machine.
pub(super) struct Advice {
    /// The `topology.rate` to try.
    pub(super) rate: Rate,
    pub(super) sentence: String,
}

impl Advice {
    /// Returns the advice for a fabric of `scenario` that was not faithful.
    pub(super) fn after(scenario: &Scenario, evidence: &Evidence) -> Self {
        let Evidence { timing, path, .. } = evidence;
        let capacity = if timing.busy.as_secs() >= TELLING_BUSY_SHARE * evidence.watched.as_secs() {
            evidence.frames.max(1.0) / timing.busy.as_secs()
        } else {
            USUAL_CAPACITY
        };
        let engine_load = evidence.peak_pps * path.links / capacity;
        let generator_load = 1.0 / evidence.offered_share().max(1e-9);
        let load = if evidence.has_offered_enough() {
            engine_load
        } else {
            engine_load.max(generator_load)
        };

        // An overloaded engine is late by its backlog, which says nothing of the stalls that a slower
        // fabric would meet.
        let is_overloaded = load > 1.0;
        let worst_p99 = timing.lateness_ns.p99.max(evidence.source_lateness.p99).unwrap_or(0);
        let stalls = if is_overloaded { Time::ZERO } else { Time::nanos(worst_p99) * 2 };
        let for_lateness = match scenario.engine.tolerance {
            // A tolerance that is given grows only with the scenario's other times.
            Some(given) => stalls.as_secs() / given.as_secs(),
            None => slowdown_for(stalls.max(QUIET_TOLERANCE), path),
        };

        let divisor = round_up(f64::max(load * HEADROOM, for_lateness));
        let Slower { rate, instruction } = Slower::by(divisor, scenario);
        let sentence = if is_overloaded || evidence.tolerance(scenario) < SHORTEST_TOLERANCE {
            format!("to fit this machine, {instruction}; or use --sim")
        } else {
            format!(
                "the machine carried the load but stalled: stop other work on it, or {instruction}"
            )
        };
        Self { rate, sentence }
    }
}

/// Returns the first of 2, 5, 10, 20, 50, … that is not much below `factor`.
fn round_up(factor: f64) -> u64 {
    let mut steps = (0..18).flat_map(|power| [2, 5, 10].map(|step| step * 10u64.pow(power)));
    steps.find(|&step| step as f64 >= factor * 0.95).unwrap_or(u64::MAX)
}
