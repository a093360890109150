//! The fidelity verdict on a persistent fabric, over its last few seconds.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use xorfabric_dataplane::{Distribution, DropReason, LiveFabric, Meters, TimingSamples};
use xorfabric_proto::NodeId;
use xorfabric_proto::faults::LinkId;
use xorfabric_proto::table::{PortTable, Tables};

use crate::fidelity::{self, Evidence, Fidelity, LinkSettings, MeanPath};
use crate::scenario::Scenario;
use crate::units;

/// How far back a verdict looks.
const WINDOW: Duration = Duration::from_secs(5);
/// How often the engine is read, and so how exactly the window is kept.
pub(super) const READ_EVERY: Duration = Duration::from_secs(1);

/// The measurements of about one second.
struct Period {
    started: Instant,
    /// The fabric's counters when the period started.
    before: Meters,
    timing: TimingSamples,
}

/// Keeps what a verdict over the last seconds needs.
pub(super) struct Monitor {
    scenario: Scenario,
    links: LinkSettings,
    /// The most routers on a path.
    hops: usize,
    is_multi_process: bool,
    /// The periods of the window, oldest first. The last one is still open.
    periods: VecDeque<Period>,
}

impl Monitor {
    /// Starts measuring the `engine` of a fabric, whose paths have up to `longest_path` routers.
    pub(super) fn start(
        scenario: &Scenario,
        tables: &Tables,
        longest_path: usize,
        engine: &LiveFabric,
    ) -> io::Result<Self> {
        engine.lock()?.take_timing();
        let first = Period {
            started: Instant::now(),
            before: engine.lock()?.meters(),
            timing: TimingSamples::default(),
        };
        Ok(Self {
            scenario: scenario.clone(),
            links: fidelity::link_settings(tables),
            hops: longest_path,
            is_multi_process: tables.common.is_multi_process(),
            periods: VecDeque::from([first]),
        })
    }

    /// Records new `tables` for the two ends of `link`, in the order of `LinkId::ends`.
    pub(super) fn retune(&mut self, link: LinkId, tables: &[PortTable; 2]) {
        for (node, table) in link.ends().into_iter().zip(tables) {
            self.links.insert([node, table.peer], table.link);
        }
    }

    /// Reads the `engine`, forgets what is older than the window, and returns the counters as they are now.
    pub(super) fn read(&mut self, engine: &LiveFabric) -> io::Result<Meters> {
        let timing = engine.lock()?.take_timing();
        let meters = engine.lock()?.meters();
        let now = Instant::now();
        // A period is dropped only after it has been seen once, even if a stall made it longer than the window.
        while self.periods.get(1).is_some_and(|next| now - next.started >= WINDOW) {
            self.periods.pop_front();
        }
        if let Some(open) = self.periods.back_mut() {
            open.timing.append(&timing);
            if now - open.started >= READ_EVERY {
                let timing = TimingSamples::default();
                self.periods.push_back(Period { started: now, before: meters.clone(), timing });
            }
        }
        Ok(meters)
    }

    /// Returns the verdict over the window that ends now.
    pub(super) fn verdict(&mut self, engine: &LiveFabric) -> io::Result<Fidelity> {
        let now = self.read(engine)?;
        let Some(Period { started, before, .. }) = self.periods.front() else {
            return Ok(Fidelity::idle());
        };
        // A router that is absent has no links in the list, so links are matched by their ends.
        let earlier: rustc_hash::FxHashMap<[NodeId; 2], u64> =
            before.links.iter().map(|link| ([link.from, link.to], link.packets)).collect();
        let carried = now.links.iter().map(|link| {
            let ends = [link.from, link.to];
            (ends, link.packets.saturating_sub(earlier.get(&ends).copied().unwrap_or(0)))
        });
        let Some(path) = MeanPath::in_use(&self.links, carried.clone()) else {
            return Ok(Fidelity::idle());
        };
        let senders =
            carried.clone().filter(|([from, _], packets)| from.host().is_some() && *packets > 0);
        let dropped =
            |reason| now.counters.drops[reason].saturating_sub(before.counters.drops[reason]);
        let mut samples = TimingSamples::default();
        self.periods.iter().for_each(|period| samples.append(&period.timing));

        let evidence = Evidence {
            offered: 0,
            not_offered: 0,
            kernel_drops: dropped(DropReason::KernelRing),
            unexplained_losses: 0,
            hops: self.hops,
            is_multi_process: self.is_multi_process,
            source_lateness: Distribution::default(),
            timing: samples.timing(),
            watched: started.elapsed().into(),
            path,
            frames: carried.map(|(_, packets)| packets as f64).sum(),
            peak_pps: senders
                .filter_map(|(ends, _)| self.links.get(&ends))
                .map(fidelity::line_rate_pps)
                .sum(),
        };
        let mut fidelity = Fidelity::live(&self.scenario, &evidence);
        if let frames @ 1.. = dropped(DropReason::Pool) {
            fidelity.object(format!("the engine had no memory left for {frames} frames"));
        }
        Ok(fidelity)
    }
}

/// Returns the verdict as one line, without its reasons.
pub(crate) fn headline(fidelity: &Fidelity) -> String {
    let seconds = WINDOW.as_secs();
    match (fidelity.faithful, fidelity.lateness_ns.p99.zip(fidelity.tolerance_ns)) {
        (false, _) => format!("NOT FAITHFUL in the last {seconds} s"),
        (true, None) => format!("faithful, with no traffic in the last {seconds} s"),
        (true, Some((p99, tolerance))) => format!(
            "faithful in the last {seconds} s: {} late at p99, within {}",
            units::time(p99),
            units::time(tolerance)
        ),
    }
}
