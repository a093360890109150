//! TIMELY (Mittal et al., 2015, algorithm 1), as HPCC's simulator has it: a rate that follows the gradient of the RTT,
//! once in each round.

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::{Rate, Time};

use super::parameters::{FRACTIONS, RATES, TIMES, least_rate, line_share};
use super::window::Window;
use super::{Ack, CongestionControl, Limits};

parameters! { |path|
    /// Below this RTT the rate rises, whatever the gradient.
    low: Time = path.time_unit * 50, TIMES;
    /// Above this RTT the rate falls, whatever the gradient.
    high: Time = low * 10, low..=*TIMES.end();
    /// The RTT by which the difference of two RTTs is divided to give the gradient.
    min_rtt: Time = path.time_unit * 20, TIMES;
    /// The weight of the latest difference of RTTs.
    alpha: f64 = 0.875, FRACTIONS;
    /// The factor of a decrease.
    beta: f64 = 0.8, FRACTIONS;
    /// δ, the step of an increase.
    increase: Rate = line_share(path, 1000), RATES;
    /// The step after five increases in a row.
    hyper_increase: Rate = Rate::bps(increase.as_bps() * 5), RATES;
    /// The least rate.
    min_rate: Rate = least_rate(path), *RATES.start()..=path.line_rate;
    /// What limits the bytes in flight.
    window: Window = Window::None;
}

/// The increases in a row after which the step is `hyper_increase`.
const HYPERACTIVE: u32 = 5;

#[derive(Clone)]
pub(crate) struct Timely {
    parameters: Parameters,
    path: Path,
    /// The rate in bit/s.
    rate: f64,
    /// The RTT at the end of the last round.
    previous: Option<Time>,
    /// The smoothed difference of consecutive RTTs, in seconds.
    difference: f64,
    /// The increases since the last decrease.
    increases: u32,
}

impl Timely {
    pub(super) fn new(parameters: Parameters, path: Path) -> Self {
        let rate = path.line_rate.as_bps() as f64;
        Self { parameters, path, rate, previous: None, difference: 0.0, increases: 0 }
    }
}

impl CongestionControl for Timely {
    fn signal(&self) -> Signal {
        Signal::Rtt
    }

    fn limits(&self) -> Limits {
        self.parameters.window.limits(self.rate, &self.path)
    }

    fn on_ack(&mut self, ack: &Ack) {
        let Parameters {
            low, high, min_rtt, alpha, beta, increase, hyper_increase, min_rate, ..
        } = self.parameters;
        if !ack.ends_round {
            return;
        }
        let Some(previous) = self.previous.replace(ack.rtt) else { return };
        self.difference += alpha * (ack.rtt.as_secs() - previous.as_secs() - self.difference);
        let gradient = self.difference / min_rtt.as_secs();
        if ack.rtt < low || ack.rtt <= high && gradient <= 0.0 {
            let step = if self.increases < HYPERACTIVE { increase } else { hyper_increase };
            self.rate = (self.rate + step.as_bps() as f64).min(self.path.line_rate.as_bps() as f64);
            self.increases = self.increases.saturating_add(1);
        } else {
            let excess =
                if ack.rtt > high { 1.0 - high.as_secs() / ack.rtt.as_secs() } else { gradient };
            self.rate = (self.rate * (1.0 - beta * excess)).max(min_rate.as_bps() as f64);
            self.increases = 0;
        }
    }
}
