//! Swift (Kumar et al., 2020), with the constants of csg-htsim: additive increase below a target RTT, and a
//! multiplicative decrease above it. The target rises as the window shrinks, and a window below one packet is paced.

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::{Rate, Time};

use super::parameters::{FRACTIONS, TIMES};
use super::{Ack, CongestionControl, Limits, pacing_rate};

/// The windows, in packets, at which flow scaling adds all of its range to the target, and none of it.
const SCALED_WINDOWS: [f64; 2] = [0.1, 100.0];
/// This many timeouts in a row set the least window.
const FATAL_TIMEOUTS: u32 = 5;

parameters! { |path|
    /// The RTT that a flow with a large window aims at.
    target: Time = path.base_rtt + path.time_unit * 20, TIMES;
    /// The most that flow scaling adds to the target of a flow with a small window.
    scaling_range: Time = path.time_unit * 100, TIMES;
    /// The packets by which the window grows in an RTT below the target.
    increase: f64 = 1.0, 0.0001..=1000.0;
    /// The gain of the multiplicative decrease.
    beta: f64 = 0.8, FRACTIONS;
    /// The largest share by which the window is cut in one RTT.
    max_decrease: f64 = 0.5, 0.0001..=0.9999;
    /// The least window, in packets.
    min_window: f64 = 0.01, FRACTIONS;
}

#[derive(Clone)]
pub(crate) struct Swift {
    parameters: Parameters,
    /// The window, the largest window and the longest packet so far, in bytes on the wire.
    window: f64,
    largest_window: f64,
    packet: f64,
    rtt: Time,
    decreased_at: Option<Time>,
    timeouts: u32,
}

impl Swift {
    /// The first window is one BDP. The largest lets a lone flow reach the target, and go as far again.
    pub(super) fn new(parameters: Parameters, path: Path) -> Self {
        let longest = parameters.target.max(path.base_rtt) * 2;
        Self {
            parameters,
            window: path.bdp().get() as f64,
            largest_window: path.line_rate.bytes_in(longest).get() as f64,
            packet: 1.0,
            rtt: path.base_rtt,
            decreased_at: None,
            timeouts: 0,
        }
    }

    /// Returns the target RTT in nanoseconds.
    fn target(&self) -> f64 {
        let [small, large] = SCALED_WINDOWS.map(|packets| packets.sqrt().recip());
        let share = ((self.packet / self.window).sqrt() - large) / (small - large);
        let Parameters { target, scaling_range, .. } = self.parameters;
        target.as_nanos() as f64 + scaling_range.as_nanos() as f64 * share.clamp(0.0, 1.0)
    }

    fn set_window(&mut self, bytes: f64) {
        self.window = bytes.min(self.largest_window).max(self.parameters.min_window * self.packet);
    }

    /// Cuts this `share` off the window, unless it has been cut within the last RTT. Returns whether it did.
    fn decrease(&mut self, now: Time, share: f64) -> bool {
        let is_due = self.decreased_at.is_none_or(|at| now - at >= self.rtt);
        if is_due {
            self.set_window(self.window * (1.0 - share.min(self.parameters.max_decrease)));
            self.decreased_at = Some(now);
        }
        is_due
    }
}

impl CongestionControl for Swift {
    fn signal(&self) -> Signal {
        Signal::Rtt
    }

    fn limits(&self) -> Limits {
        let window = (self.window as u64).max(1);
        let rate =
            if self.window < self.packet { pacing_rate(window, self.rtt) } else { Rate::UNLIMITED };
        Limits::new(rate.max(Rate::bps(1)), window)
    }

    fn on_sent(&mut self, _: Time, bytes: u64) {
        self.packet = self.packet.max(bytes as f64);
    }

    fn on_ack(&mut self, ack: &Ack) {
        self.rtt = ack.rtt;
        self.timeouts = 0;
        let (rtt, target) = (ack.rtt.as_nanos() as f64, self.target());
        if rtt < target {
            let growth = self.parameters.increase * (self.packet / self.window).min(1.0);
            self.set_window(self.window + growth * ack.bytes as f64);
        } else {
            self.decrease(ack.now, self.parameters.beta * (rtt - target) / rtt);
        }
    }

    fn on_loss(&mut self, now: Time, _: u64) {
        self.decrease(now, 1.0);
    }

    fn on_timeout(&mut self, now: Time, _: u64) {
        self.timeouts += u32::from(self.decrease(now, 1.0));
        if self.timeouts >= FATAL_TIMEOUTS {
            self.set_window(0.0);
        }
    }
}
