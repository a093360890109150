//! TIMELY (Mittal et al., 2015, algorithm 1): a rate that follows the gradient of the RTT.
//!
//! A completion event is the ACK that ends a round. The thresholds are for the longest path, so a sender adds
//! what its own least RTT lacks of the base RTT. As in eRPC's TIMELY, events less than one RTT apart count for less.

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::{Rate, Time};

use super::parameters::{FRACTIONS, RATES, TIMES, line_share};
use super::{Ack, CongestionControl, Limits};

parameters! { |path|
    /// Below this round trip the rate rises, whatever the gradient.
    low: Time = path.base_rtt * 3 / 2, TIMES;
    /// Above this it falls.
    high: Time = low * 2, low..=*TIMES.end();
    /// The weight of the latest difference of round trips.
    alpha: f64 = 0.25, FRACTIONS;
    /// The factor of a decrease.
    beta: f64 = 0.8, FRACTIONS;
    /// δ, the step of an increase.
    increase: Rate = line_share(path, 100), RATES;
    /// The least rate.
    min_rate: Rate = line_share(path, 1000), RATES;
}

/// After this many events without a rising gradient, each step is this many times as large.
const HYPERACTIVE: u32 = 5;

#[derive(Clone)]
pub(crate) struct Timely {
    parameters: Parameters,
    path: Path,
    /// The rate in bit/s.
    rate: f64,
    /// The time and the RTT of the last event.
    previous: Option<(Time, Time)>,
    least_rtt: Time,
    /// The smoothed difference of consecutive RTTs, in seconds.
    difference: f64,
    /// The events in a row without a rising gradient.
    falls: u32,
}

impl Timely {
    pub(super) fn new(parameters: Parameters, path: Path) -> Self {
        let rate = path.line_rate.as_bps() as f64;
        Self {
            parameters,
            path,
            rate,
            previous: None,
            least_rtt: path.base_rtt,
            difference: 0.0,
            falls: 0,
        }
    }
}

impl CongestionControl for Timely {
    fn signal(&self) -> Signal {
        Signal::Rtt
    }

    fn limits(&self) -> Limits {
        Limits::new(Rate::bps(self.rate as u64), u64::MAX)
    }

    fn on_ack(&mut self, ack: &Ack) {
        let Parameters { low, high, alpha, beta, increase, min_rate } = self.parameters;
        let Path { base_rtt, line_rate, .. } = self.path;
        self.least_rtt = self.least_rtt.min(ack.rtt);
        if !ack.ends_round {
            return;
        }
        let (since, previous) = self.previous.unwrap_or((ack.now - base_rtt, ack.rtt));
        self.previous = Some((ack.now, ack.rtt));
        let weight = ((ack.now - since).as_secs() / base_rtt.as_secs()).min(1.0);
        let rtt = ack.rtt + (base_rtt - self.least_rtt);
        let step = weight * increase.as_bps() as f64;
        self.difference += alpha * (ack.rtt.as_secs() - previous.as_secs() - self.difference);
        let gradient = self.difference / base_rtt.as_secs();
        self.falls = if gradient <= 0.0 { (self.falls + 1).min(HYPERACTIVE) } else { 0 };

        let rate = match rtt {
            _ if rtt < low => self.rate + step,
            _ if rtt > high => {
                self.rate * (1.0 - weight * beta * (1.0 - high.as_secs() / rtt.as_secs()))
            }
            _ if self.falls == HYPERACTIVE => self.rate + step * f64::from(HYPERACTIVE),
            _ if gradient <= 0.0 => self.rate + step,
            _ => self.rate * (1.0 - beta * gradient),
        };
        // One event takes at most half of the rate.
        self.rate =
            rate.max(self.rate / 2.0).min(line_rate.as_bps() as f64).max(min_rate.as_bps() as f64);
    }
}
