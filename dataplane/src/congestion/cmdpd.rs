//! CMDPD, after Ren, Si, Zhou and Xie (2018): a window that follows the one-way queueing delay of packets.
//!
//! As in hardware, it uses only integers, and keeps six words for each destination.

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::{Bytes, Time};

use super::parameters::{SIZES, TIMES};
use super::{Ack, CongestionControl, Limits, pacing_rate};

parameters! { |path|
    /// The queueing delay above which a sender at its line rate cuts. Chance alone makes packets wait for a few frames.
    target: Time = (path.base_rtt / 2).max(path.line_rate.time_for(path.frame.get() * 6)), TIMES;
    /// A sender at 1/n of its line rate adds this time, multiplied by √n − 1, to its target.
    target_scaling: Time = path.line_rate.time_for(path.frame.get() * 12), Time::ZERO..=*TIMES.end();
    /// By how much the window grows otherwise, in each round trip on the longest path.
    increase: Bytes = (path.bdp() / 64).max(path.frame / 4), SIZES;
    /// The least window. Below a frame, only the pacing keeps to it.
    min_window: Bytes = path.frame / 16, SIZES;
    /// Whether only the queue of the destination's link counts. Adaptive routing steers by the other queues.
    last_hop_only: bool = path.is_adaptive;
}

/// A small window gets less than one ACK in each RTT. One ACK makes up for at most this many RTTs.
const MOST_RTTS: u64 = 16;
/// The window and the dilution have this many bits of fraction. Without them, one ACK's change would be rounded away.
const FRACTION_BITS: u32 = 8;
const ONE: u64 = 1 << FRACTION_BITS;
/// The highest dilution that raises the target.
const MOST_DILUTION: u64 = 256 * ONE;
/// A sender gets one ACK for each window, within these numbers of frames, or eight for a larger window.
const ACK_FRAMES: [u64; 2] = [2, 8];

#[derive(Clone)]
pub(crate) struct Cmdpd {
    parameters: Parameters,
    path: Path,
    window: u64,
    /// The RTT of the latest ACK, without the queues that do not count.
    rtt: Time,
    /// The most that those other queues have lately added to an RTT.
    other_delay: Time,
    /// A packet that left before this time met the queue that caused the last cut. Near senders wait for far ones.
    cut_at: Time,
    /// The line rate divided by the smoothed rate at which bytes are acknowledged.
    dilution: u64,
    acked_at: Time,
}

impl Cmdpd {
    pub(super) fn new(parameters: Parameters, path: Path) -> Self {
        Self {
            parameters,
            path,
            window: path.bdp().get() << FRACTION_BITS,
            rtt: path.base_rtt,
            other_delay: Time::ZERO,
            cut_at: Time::ZERO,
            dilution: ONE,
            acked_at: Time::NEVER,
        }
    }

    /// Updates the dilution by an `ack`, and returns by how much it raises the target.
    ///
    /// Where n senders share a full link, chance alone makes a queue that grows with √n. The higher target also spares
    /// the slow senders at a hot spot, which are not its cause.
    fn allowance(&mut self, ack: &Ack) -> Time {
        if ack.bytes > 0 {
            let gap = (ack.now - std::mem::replace(&mut self.acked_at, ack.now)).as_nanos();
            let least_gap = self.path.line_rate.time_for(ack.bytes).as_nanos().max(1);
            let sample = (gap.saturating_mul(ONE) / least_gap).clamp(ONE, MOST_DILUTION);
            self.dilution = (self.dilution * 3 + sample) / 4;
        }
        let (root, root_of_one) = (self.dilution.isqrt(), ONE.isqrt());
        self.parameters.target_scaling * (root - root_of_one) / root_of_one
    }
}

/// Returns `whole` times `numerator / denominator`, and at most `whole`.
fn part(whole: u64, numerator: u64, denominator: u64) -> u64 {
    let scaled = u128::from(whole) * u128::from(numerator.min(denominator));
    (scaled / u128::from(denominator.max(1))) as u64
}

impl CongestionControl for Cmdpd {
    fn signal(&self) -> Signal {
        if self.parameters.last_hop_only { Signal::LastHopDelay } else { Signal::QueueingDelay }
    }

    fn is_per_flow(&self) -> bool {
        false
    }

    fn limits(&self) -> Limits {
        let window = self.window >> FRACTION_BITS;
        let rate = pacing_rate(window, self.rtt);
        // Half a frame less, so that packets with shorter headers count as whole frames.
        let [least, most] = ACK_FRAMES.map(|count| self.path.frame.get() * (2 * count - 1) / 2);
        let ack_spacing = window.clamp(least, most).max(window / 8);
        // The other queues may be growing, and must not hold the sender back.
        let elsewhere = rate.bytes_in(self.other_delay).get().saturating_mul(2);
        Limits::new(rate, elsewhere.saturating_add(window + ack_spacing))
            .with_ack_spacing(ack_spacing)
    }

    fn on_ack(&mut self, ack: &Ack) {
        let Parameters { target, increase, min_window, .. } = self.parameters;
        let base_rtt = self.path.base_rtt;
        let longest_rtt = base_rtt + ack.queueing_delay;
        self.rtt = ack.rtt.min(longest_rtt);
        self.other_delay = (ack.rtt - self.rtt).max(self.other_delay - self.other_delay / 64);
        let delay = ack.queueing_delay - self.allowance(ack);
        if delay <= target {
            // A near sender has more RTTs, and gets a higher rate from the same window.
            let [own, longest] = [self.rtt, longest_rtt].map(Time::as_nanos);
            let increase = part(part(increase.get() << FRACTION_BITS, own, longest), own, longest);
            let window = self.window >> FRACTION_BITS;
            self.window +=
                part(increase * MOST_RTTS, ack.bytes, window * MOST_RTTS).min(self.window / 2);
        } else if ack.now - ack.rtt >= self.cut_at {
            // The cut goes below the target. So queues do empty, and a new sender sees the true least delay.
            let queued = part(self.window, delay.as_nanos(), self.rtt.as_nanos());
            self.window -= queued.min(self.window / 2);
            self.cut_at = ack.now + (longest_rtt - self.rtt);
        }
        let most = self.path.line_rate.bytes_in(base_rtt + target).get();
        self.window = self.window.min(most << FRACTION_BITS).max(min_window.get() << FRACTION_BITS);
    }
}
