//! DCTCP (RFC 8257): a window that is cut in proportion to the share of bytes with an ECN mark.

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::{Bytes, Rate, Time};

use super::parameters::FRACTIONS;
use super::{Ack, CongestionControl, Limits};

parameters! { |path|
    /// The gain of α, the estimate of that share.
    g: f64 = 1.0 / 16.0, FRACTIONS;
    /// By how much the window grows in a round trip without marks.
    increase: Bytes = path.frame, Bytes::new(1)..=path.bdp();
}

#[derive(Clone)]
pub(crate) struct Dctcp {
    parameters: Parameters,
    bdp: f64,
    window: f64,
    alpha: f64,
    /// The bytes that were acknowledged in this round, and those of them that were marked.
    acked: f64,
    marked: f64,
    /// Whether a loss has cut the window in this round.
    has_lost: bool,
}

impl Dctcp {
    pub(super) fn new(parameters: Parameters, path: Path) -> Self {
        let bdp = path.bdp().get() as f64;
        Self { parameters, bdp, window: bdp, alpha: 1.0, acked: 0.0, marked: 0.0, has_lost: false }
    }
}

impl CongestionControl for Dctcp {
    fn signal(&self) -> Signal {
        Signal::Ecn
    }

    fn limits(&self) -> Limits {
        Limits::new(Rate::UNLIMITED, self.window as u64)
    }

    fn on_ack(&mut self, ack: &Ack) {
        self.acked += ack.bytes as f64;
        self.marked += if ack.is_marked { ack.bytes as f64 } else { 0.0 };
        if !ack.ends_round {
            return;
        }
        self.alpha += self.parameters.g * (self.marked / self.acked.max(1.0) - self.alpha);
        if self.marked == 0.0 {
            self.window += self.parameters.increase.get() as f64;
        } else if !self.has_lost {
            self.window *= 1.0 - self.alpha / 2.0;
        }
        self.window = self.window.clamp(1.0, 2.0 * self.bdp);
        self.acked = 0.0;
        self.marked = 0.0;
        self.has_lost = false;
    }

    /// A loss halves the window, as in conventional TCP, and the window is cut only once in a round.
    fn on_loss(&mut self, _: Time, _: u64) {
        if !std::mem::replace(&mut self.has_lost, true) {
            self.window = (self.window / 2.0).max(1.0);
        }
    }
}
