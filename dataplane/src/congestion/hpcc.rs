//! HPCC (Li et al., 2019, algorithm 1): a window that follows the load of the busiest link, as INT reports it.

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::wire::rate::{LinkReport, MAX_LINKS};
use xorfabric_proto::{Bytes, Time};

use super::parameters::{SIZES, TIMES};
use super::{Ack, CongestionControl, Limits, pacing_rate};

parameters! { |path|
    /// η, the load at which it aims.
    eta: f64 = 0.95, 0.01..=1.0;
    /// The additive rises after which the next is multiplicative.
    max_stage: u32 = 5, 0..=1000;
    /// T, the base round trip. If that held only a few frames, one in a queue would count as an overload.
    base: Time = path.base_rtt.max(path.line_rate.time_for(path.frame.get() * 16)), TIMES;
    /// What each update adds: the room that η leaves, for 10 flows.
    increase: Bytes = Bytes::new((path.line_rate.bytes_in(base).get() as f64 * (1.0 - eta) / 10.0) as u64), SIZES;
}

#[derive(Clone)]
pub(crate) struct Hpcc {
    parameters: Parameters,
    path: Path,
    window: f64,
    /// The window from which all ACKs of a round start, so that none reacts to the same queue again.
    reference: f64,
    load: f64,
    stage: u32,
    /// If `base` is longer than the path's RTT, a round does not end before this time.
    round_until: Time,
    /// The latest report of each link, and when it came. Flows to one destination may take different paths.
    links: Vec<(LinkReport, Time)>,
}

impl Hpcc {
    pub(super) fn new(parameters: Parameters, path: Path) -> Self {
        let window = path.line_rate.bytes_in(parameters.base).get() as f64;
        Self {
            parameters,
            path,
            window,
            reference: window,
            load: 1.0,
            stage: 0,
            round_until: Time::ZERO,
            links: Vec::new(),
        }
    }

    /// Returns the load of a link since its last report, and for what share of an RTT that load held.
    fn measure(&mut self, link: LinkReport, now: Time) -> Option<[f64; 2]> {
        let Some((last, since)) = self.links.iter_mut().find(|(known, _)| known.id == link.id)
        else {
            self.links.drain(..(self.links.len() + 1).saturating_sub(2 * MAX_LINKS));
            self.links.push((link, now));
            return None;
        };
        let last = std::mem::replace(last, link);
        let age = now - std::mem::replace(since, now);
        let counts = link.meter.since(last.meter).filter(|_| age < link.meter.lifetime());
        let [could, sent] = counts?.map(|bytes| bytes as f64);
        let bdp = link.meter.rate().bytes_in(self.parameters.base).get() as f64;
        let queue = f64::from(link.queue_bytes.min(last.queue_bytes));
        Some([queue / bdp + sent / could, (could / bdp).min(1.0)])
    }
}

impl CongestionControl for Hpcc {
    fn signal(&self) -> Signal {
        Signal::Int
    }

    fn limits(&self) -> Limits {
        let window = self.window as u64;
        Limits::new(pacing_rate(window, self.parameters.base), window)
    }

    fn on_ack(&mut self, ack: &Ack) {
        let Parameters { eta, max_stage, base, increase } = self.parameters;
        let loads = ack.links.iter().filter_map(|&link| self.measure(link, ack.now));
        let Some([load, weight]) = loads.max_by(|a, b| a[0].total_cmp(&b[0])) else { return };
        self.load += weight * (load - self.load);

        let is_multiplied = self.load >= eta || self.stage >= max_stage;
        let factor = if is_multiplied { eta / self.load } else { 1.0 };
        let window = self.reference * factor + increase.get() as f64;
        self.window = window.min(self.path.line_rate.bytes_in(base).get() as f64);
        if ack.ends_round && ack.now >= self.round_until {
            self.round_until = ack.now + (base - self.path.base_rtt);
            self.reference = self.window;
            self.stage = if is_multiplied { 0 } else { self.stage + 1 };
        }
    }
}
