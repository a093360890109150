//! DCTCP (RFC 8257), as HPCC's simulator has it: a paced window without slow start, which the first ECN mark of a
//! round cuts in proportion to the recent share of marked bytes.

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::{Bytes, Rate, Time};

use super::parameters::{FRACTIONS, RATES, least_rate};
use super::window::Window;
use super::{Ack, CongestionControl, Limits};

parameters! { |path|
    /// The gain of α, the estimate of the share of marked bytes.
    g: f64 = 1.0 / 16.0, FRACTIONS;
    /// By how much the window grows in an RTT without marks.
    increase: Bytes = Bytes::new(1000 * path.base_rtt.as_nanos() / (path.time_unit * 13).as_nanos()), Bytes::new(1)..=path.bdp();
    /// The least rate.
    min_rate: Rate = least_rate(path), *RATES.start()..=path.line_rate;
    /// What limits the bytes in flight.
    window: Window = Window::Scaled;
}

#[derive(Clone)]
pub(crate) struct Dctcp {
    parameters: Parameters,
    path: Path,
    /// The rate in bit/s, which is the window divided by the base RTT.
    rate: f64,
    alpha: f64,
    /// The bytes that were acknowledged in this round, and those of them that were marked. The first ACK starts a round.
    round: Option<[f64; 2]>,
    /// The bytes that have been sent, and those that have been acknowledged or lost.
    sent: u64,
    landed: u64,
    /// The value of `sent` at the last cut. The window stays as it is until a later packet is acknowledged.
    cut_after: Option<u64>,
}

impl Dctcp {
    pub(super) fn new(parameters: Parameters, path: Path) -> Self {
        let rate = path.line_rate.as_bps() as f64;
        Self {
            parameters,
            path,
            rate,
            alpha: 1.0,
            round: None,
            sent: 0,
            landed: 0,
            cut_after: None,
        }
    }

    fn cut(&mut self, factor: f64) {
        if self.cut_after.is_none() {
            self.rate = (self.rate * factor).max(self.parameters.min_rate.as_bps() as f64);
            self.cut_after = Some(self.sent);
        }
    }
}

impl CongestionControl for Dctcp {
    fn signal(&self) -> Signal {
        Signal::Ecn
    }

    fn limits(&self) -> Limits {
        self.parameters.window.limits(self.rate, &self.path)
    }

    fn on_sent(&mut self, _: Time, bytes: u64) {
        self.sent += bytes;
    }

    fn on_ack(&mut self, ack: &Ack) {
        self.landed += ack.bytes;
        if let Some([acked, marked]) = &mut self.round {
            *acked += ack.bytes as f64;
            *marked += if ack.is_marked { ack.bytes as f64 } else { 0.0 };
        }
        if ack.ends_round
            && let Some([acked, marked]) = self.round.replace([0.0; 2])
        {
            self.alpha += self.parameters.g * (marked / acked.max(1.0) - self.alpha);
        }
        self.cut_after.take_if(|sent| self.landed > *sent);
        if ack.is_marked {
            self.cut(1.0 - self.alpha / 2.0);
        } else if ack.ends_round && self.cut_after.is_none() {
            let step = self.parameters.increase.get() as f64 * 8.0 / self.path.base_rtt.as_secs();
            self.rate = (self.rate + step).min(self.path.line_rate.as_bps() as f64);
        }
    }

    /// A loss halves the window, as in conventional TCP.
    fn on_loss(&mut self, _: Time, bytes: u64) {
        self.landed += bytes;
        self.cut(0.5);
    }
}
