//! HPCC (Li et al., 2019, algorithm 1): a window that follows the load of the busiest link, as INT reports it.

use super::window::on_the_wire;
use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::wire::int::{LinkReport, compact};
use xorfabric_proto::wire::rate::MAX_LINKS;
use xorfabric_proto::{Bytes, Rate, Time};

use super::parameters::{RATES, SIZES, TIMES, least_rate, line_share};
use super::{Ack, CongestionControl, Limits, pacing_rate};

parameters! { |path|
    /// η, the load at which it aims.
    eta: f64 = 0.95, 0.01..=1.0;
    /// The additive rises after which the next is multiplicative.
    max_stage: u32 = 0, 0..=1000;
    /// T, the base RTT. If that held only a few frames, one in a queue would count as an overload.
    base: Time = path.base_rtt.max(path.line_rate.time_for(path.frame.get() * 10)), TIMES;
    /// W_AI, what each update adds to the window.
    increase: Bytes = line_share(path, increase_parts(path)).bytes_in(base), SIZES;
    /// The least rate.
    min_rate: Rate = least_rate(path), *RATES.start()..=path.line_rate;
    /// Whether every ACK sets the window, and not only the one that ends a round.
    fast_react: bool = true;
}

/// Returns the number by which the BDP is divided to give W_AI. On a link that is slower than those of HPCC's simulator,
/// one frame in a queue changes the load so much that its small step could not even out the senders' shares.
fn increase_parts(path: &Path) -> u64 {
    if path.line_rate.bytes_in(path.time_unit) >= path.frame * 2 { 2500 } else { 200 }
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
    /// The latest report of each link, with its place in the path and when it came. Packets may take different paths.
    links: Vec<(usize, LinkReport, Time)>,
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
    fn measure(&mut self, place: usize, link: LinkReport, now: Time) -> Option<[f64; 2]> {
        let is_same = |(at, known, _): &&mut (usize, LinkReport, Time)| {
            *at == place && known.id() == link.id()
        };
        let Some((_, last, since)) = self.links.iter_mut().find(is_same) else {
            self.links.drain(..(self.links.len() + 1).saturating_sub(2 * MAX_LINKS));
            self.links.push((place, link, now));
            return None;
        };
        let last = std::mem::replace(last, link);
        let age = now - std::mem::replace(since, now);
        let bdp = link.rate().bytes_in(self.parameters.base).get().max(1) as f64;
        let queue = link.queue_bytes().min(last.queue_bytes()) as f64;
        if age >= link.lifetime() {
            // The counts may have wrapped. A link that has a queue is busy, and any other is taken to have room.
            return Some([queue / bdp + if link.queue_bytes() > 0 { 1.0 } else { 0.5 }, 1.0]);
        }
        let [could, sent] = link.since(last)?.map(|bytes| bytes as f64);
        Some([queue / bdp + sent / could, (could / bdp).min(1.0)])
    }
}

impl CongestionControl for Hpcc {
    fn signal(&self) -> Signal {
        Signal::Int
    }

    fn limits(&self) -> Limits {
        let window = self.window as u64;
        let int = compact::len(compact::USUAL_SLOTS as u8) as u64;
        Limits::new(pacing_rate(window, self.parameters.base), on_the_wire(window, &self.path, int))
    }

    fn on_ack(&mut self, ack: &Ack) {
        let Parameters { eta, max_stage, base, increase, min_rate, fast_react } = self.parameters;
        if !fast_react && !ack.ends_round {
            return;
        }
        let loads = ack
            .links
            .iter()
            .enumerate()
            .filter_map(|(place, &link)| self.measure(place, link, ack.now));
        let Some([load, weight]) = loads.max_by(|a, b| a[0].total_cmp(&b[0])) else { return };
        self.load += weight * (load - self.load);

        let is_multiplied = self.load >= eta || self.stage >= max_stage;
        let factor = if is_multiplied { eta / self.load } else { 1.0 };
        let window = self.reference * factor + increase.get() as f64;
        let [least, most] =
            [min_rate, self.path.line_rate].map(|rate| rate.bytes_in(base).get().max(1) as f64);
        self.window = window.max(least).min(most);
        if ack.ends_round && ack.now >= self.round_until {
            self.round_until = ack.now + (base - self.path.base_rtt);
            self.reference = self.window;
            self.stage = if is_multiplied { 0 } else { self.stage + 1 };
        }
    }
}
