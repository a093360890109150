//! CMDPD, after Ren, Si, Zhou and Xie (2018): a window that follows the one-way queueing delay of packets.
//!
//! As in hardware, it uses only integers, and keeps three words for each destination.

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::{Bytes, Time};

use super::parameters::{SIZES, TIMES};
use super::{Ack, CongestionControl, Limits, pacing_rate};

parameters! { |path|
    /// The deviation above which the window is cut. Chance alone makes packets wait for a few frames.
    target: Time = (path.base_rtt / 2).max(path.line_rate.time_for(path.frame.get() * 6)), TIMES;
    /// By how much it grows otherwise, in each round trip on the longest path.
    increase: Bytes = (path.bdp() / 64).max(path.frame / 4), SIZES;
    /// The least window. Below a frame, only the pacing keeps to it.
    min_window: Bytes = path.frame / 16, SIZES;
}

/// A window of less than one packet gets less than one ACK in each RTT. One ACK makes up for at most this many RTTs.
const MOST_RTTS: u64 = 16;
/// The window has this many bits of fraction. Without them, the growth for one ACK would be rounded away.
const FRACTION_BITS: u32 = 8;

#[derive(Clone)]
pub(crate) struct Cmdpd {
    parameters: Parameters,
    path: Path,
    window: u64,
    /// The RTT of the latest ACK.
    rtt: Time,
    /// A packet that left before this time met the queue that caused the last cut. Near senders wait for far ones.
    cut_at: Time,
}

impl Cmdpd {
    pub(super) fn new(parameters: Parameters, path: Path) -> Self {
        let window = path.bdp().get() << FRACTION_BITS;
        Self { parameters, path, window, rtt: path.base_rtt, cut_at: Time::ZERO }
    }
}

/// Returns `whole` times `numerator / denominator`, and at most `whole`.
fn part(whole: u64, numerator: u64, denominator: u64) -> u64 {
    let scaled = u128::from(whole) * u128::from(numerator.min(denominator));
    (scaled / u128::from(denominator.max(1))) as u64
}

impl CongestionControl for Cmdpd {
    fn signal(&self) -> Signal {
        Signal::QueueingDelay
    }

    fn is_per_flow(&self) -> bool {
        false
    }

    fn limits(&self) -> Limits {
        let window = self.window >> FRACTION_BITS;
        Limits::new(pacing_rate(window, self.rtt), window)
    }

    fn on_ack(&mut self, ack: &Ack) {
        let Parameters { target, increase, min_window } = self.parameters;
        let base_rtt = self.path.base_rtt;
        self.rtt = ack.rtt;
        if ack.queueing_delay <= target {
            // A near sender has more RTTs, and gets a higher rate from the same window.
            let [own, longest] = [ack.rtt, base_rtt + ack.queueing_delay].map(Time::as_nanos);
            let increase = part(part(increase.get() << FRACTION_BITS, own, longest), own, longest);
            let window = self.window >> FRACTION_BITS;
            self.window += part(increase * MOST_RTTS, ack.bytes, window * MOST_RTTS);
        } else if ack.now - ack.rtt >= self.cut_at {
            // The cut takes all of the window that was queued. So queues do empty, and a new sender sees the true least delay.
            let queued = part(self.window, ack.queueing_delay.as_nanos(), ack.rtt.as_nanos());
            self.window -= queued.min(self.window / 2);
            self.cut_at = ack.now + (base_rtt - (ack.rtt - ack.queueing_delay));
        }
        let most = self.path.line_rate.bytes_in(base_rtt + target).get();
        self.window = self.window.min(most << FRACTION_BITS).max(min_window.get() << FRACTION_BITS);
    }
}
