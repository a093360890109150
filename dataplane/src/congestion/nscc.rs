//! NSCC, Ultra Ethernet's congestion control at the sender, as uet-htsim has it. An ECN mark says that some path is
//! congested, and the RTT says by how much. Only both together cut the window, since a mark alone is for spraying to
//! act on. Quick adapt answers an incast by setting the window to what has just got through.

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::{Bytes, Rate, Time};

use super::parameters::{FRACTIONS, SIZES, TIMES};
use super::{Ack, CongestionControl, Limits, Trim};

/// The BDP and the RTT, in time units, of the fabric for which the gains were chosen.
const REFERENCE_BDP: f64 = 150_000.0;
const REFERENCE_RTT: u64 = 12;
/// The gains of the proportional, the fair and the periodic increase, in packets at the reference BDP.
const PROPORTIONAL_GAIN: f64 = 4.0;
const FAIR_GAIN: f64 = 5.0;
const PERIODIC_GAIN: f64 = 0.15;
/// The bytes by which a fast increase grows the window for each byte acknowledged, at the reference BDP.
const FAST_GAIN: f64 = 0.25;
/// The weight of a sample in the mean delay.
const DELAY_WEIGHT: f64 = 0.0125;
/// A delay of this many targets calls for quick adapt, as a trim does.
const QUICK_ADAPT_TARGETS: u64 = 4;
/// The increases are applied after this many packets have been acknowledged.
const ADJUST_PACKETS: f64 = 8.0;

parameters! { |path|
    /// The queueing delay that the window aims at.
    target: Time = if path.has_trimming { path.base_rtt * 3 / 4 } else { path.base_rtt }, TIMES;
    /// The largest window, in BDPs of the flow's least RTT.
    max_bdps: f64 = 1.5, 0.01..=1000.0;
    /// The first window.
    initial_window: Bytes = Bytes::new((path.bdp().get() as f64 * max_bdps) as u64), SIZES;
    /// The gain of the multiplicative decrease.
    gamma: f64 = 0.8, FRACTIONS;
    /// Quick adapt acts only if less than this share of the largest window has got through.
    quick_adapt_gate: f64 = 0.125, FRACTIONS;
}

#[derive(Clone, Default)]
struct QuickAdapt {
    /// When the period ends over which `achieved` counts the acknowledged bytes.
    period_end: Option<Time>,
    achieved: u64,
    has_seen_trim: bool,
    /// The bytes that were in flight at the last cut and have yet to land. Their marks and trims are stale.
    stale: u64,
}

#[derive(Clone)]
pub(crate) struct Nscc {
    parameters: Parameters,
    path: Path,
    /// The window, and the longest packet so far, in bytes on the wire.
    window: f64,
    packet: f64,
    least_rtt: Time,
    /// The mean queueing delay in nanoseconds.
    mean_delay: f64,
    /// The increase that is yet to be applied, times the window, and the bytes that have earned it.
    increase: f64,
    earned_by: u64,
    /// The bytes in a row that have met no queue.
    unqueued: u64,
    is_fast: bool,
    decreased_at: Option<Time>,
    adjusted_at: Time,
    quick: QuickAdapt,
}

impl Nscc {
    pub(super) fn new(parameters: Parameters, path: Path) -> Self {
        Self {
            parameters,
            path,
            window: parameters.initial_window.get() as f64,
            packet: 0.0,
            least_rtt: path.base_rtt,
            mean_delay: 0.0,
            increase: 0.0,
            earned_by: 0,
            unqueued: 0,
            is_fast: false,
            decreased_at: None,
            adjusted_at: Time::ZERO,
            quick: QuickAdapt::default(),
        }
    }

    fn bytes_in(&self, time: Time) -> f64 {
        self.path.line_rate.as_bps() as f64 / 8e9 * time.as_nanos() as f64
    }

    fn largest_window(&self) -> f64 {
        self.parameters.max_bdps * self.bytes_in(self.least_rtt)
    }

    /// Returns the factor by which the gains grow with the BDP.
    fn scale(&self) -> f64 {
        self.bytes_in(self.path.base_rtt) / REFERENCE_BDP
    }

    /// Sets the window. A window of up to two packets is never too large, since one is in flight while the other waits.
    fn set_window(&mut self, bytes: f64) {
        self.window = bytes.min(self.largest_window().max(2.0 * self.packet)).max(self.packet);
    }

    fn note_delay(&mut self, delay: Time) {
        self.mean_delay += DELAY_WEIGHT * (delay.as_nanos() as f64 - self.mean_delay);
    }

    /// Runs quick adapt for feedback that `is_congested`, by a mark or a trim, or not. Returns whether quick adapt has
    /// cut the window, or has found the feedback stale. Nothing else is then done with it.
    fn quick_adapt(&mut self, now: Time, is_congested: bool, delay: Time, in_flight: u64) -> bool {
        let Parameters { target, quick_adapt_gate, .. } = self.parameters;
        let mut is_done = self.quick.stale > 0 && is_congested;
        if !is_done && self.quick.period_end.is_none_or(|end| now > end) {
            let achieved = std::mem::take(&mut self.quick.achieved) as f64;
            is_done = self.quick.period_end.replace(now + self.least_rtt + target).is_some()
                && (self.quick.has_seen_trim || delay > target * QUICK_ADAPT_TARGETS)
                && achieved < self.largest_window() * quick_adapt_gate;
            if is_done {
                self.set_window(achieved);
                self.quick.stale = in_flight;
                self.quick.has_seen_trim = false;
            }
        }
        if is_done {
            self.increase = 0.0;
            self.earned_by = 0;
        }
        is_done
    }

    /// Grows the window for `bytes` that had no mark, and a `delay` below the target.
    fn increase_below_target(&mut self, bytes: u64, delay: Time) {
        let is_unqueued = delay < self.path.time_unit;
        self.unqueued = if is_unqueued { self.unqueued + bytes } else { 0 };
        self.is_fast = is_unqueued && (self.is_fast || self.unqueued as f64 > self.window);
        if self.is_fast {
            self.window += bytes as f64 * FAST_GAIN * self.scale();
        } else {
            let room = (self.parameters.target - delay).as_nanos() as f64
                / (self.path.time_unit * REFERENCE_RTT).as_nanos() as f64;
            self.increase += PROPORTIONAL_GAIN * self.packet * self.scale() * bytes as f64 * room;
        }
    }

    /// Cuts the window by the mean delay's excess over the target, at most once in an RTT.
    fn decrease(&mut self, now: Time) {
        self.is_fast = false;
        self.unqueued = 0;
        let excess = self.mean_delay - self.parameters.target.as_nanos() as f64;
        if excess > 0.0 && self.decreased_at.is_none_or(|at| now - at > self.least_rtt) {
            self.window *= (1.0 - self.parameters.gamma * excess / self.mean_delay).max(0.5);
            self.decreased_at = Some(now);
        }
    }

    /// Applies the increases that have built up, if that is due.
    fn adjust(&mut self, now: Time) {
        let is_new_period = now - self.adjusted_at > self.path.base_rtt;
        if is_new_period || self.earned_by as f64 > ADJUST_PACKETS * self.packet {
            let mut window = self.window + std::mem::take(&mut self.increase) / self.window;
            self.earned_by = 0;
            if is_new_period {
                window += PERIODIC_GAIN * self.packet * self.scale();
                self.adjusted_at = now;
            }
            self.set_window(window);
        }
    }
}

impl CongestionControl for Nscc {
    fn signal(&self) -> Signal {
        Signal::EcnAndRtt
    }

    /// A packet may start only if the window has room for all of it.
    fn limits(&self) -> Limits {
        Limits::new(Rate::UNLIMITED, (self.window - self.packet) as u64 + 1)
            .with_ack_spacing(self.window as u64)
    }

    fn on_sent(&mut self, _: Time, bytes: u64) {
        self.packet = self.packet.max(bytes as f64);
    }

    fn on_ack(&mut self, ack: &Ack) {
        self.quick.achieved += ack.bytes;
        self.quick.stale = self.quick.stale.saturating_sub(ack.bytes);
        self.earned_by += ack.bytes;
        self.least_rtt = self.least_rtt.min(ack.rtt);
        let delay = ack.rtt - self.least_rtt;
        let target = self.parameters.target;
        // A long delay without a mark comes from a queue that has already drained.
        self.note_delay(if !ack.is_marked && delay > target { self.least_rtt / 4 } else { delay });
        if self.quick_adapt(ack.now, ack.is_marked, delay, ack.in_flight) {
            return;
        }
        match (ack.is_marked, delay < target) {
            (false, true) => self.increase_below_target(ack.bytes, delay),
            (false, false) => {
                self.increase += FAIR_GAIN * self.packet * self.scale() * ack.bytes as f64
            }
            (true, true) => {}
            (true, false) => self.decrease(ack.now),
        }
        self.set_window(self.window);
        self.adjust(ack.now);
    }

    fn on_trim(&mut self, trim: &Trim) {
        self.least_rtt = self.least_rtt.min(trim.rtt);
        self.quick.stale = self.quick.stale.saturating_sub(trim.bytes);
        self.quick.has_seen_trim = true;
        self.note_delay(self.path.base_rtt);
        let is_for_receiver = trim.is_last_hop && self.path.is_receiver_driven;
        if !self.quick_adapt(trim.now, true, Time::ZERO, trim.in_flight + trim.bytes)
            && !is_for_receiver
        {
            self.set_window(self.window - trim.bytes as f64);
        }
    }

    fn on_loss(&mut self, _: Time, bytes: u64) {
        self.quick.stale = self.quick.stale.saturating_sub(bytes);
        self.set_window(self.window - bytes as f64);
    }
}
