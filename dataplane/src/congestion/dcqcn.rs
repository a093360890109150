//! DCQCN (Zhu et al., 2015): a rate that each CNP cuts, and that recovers by a timer and a byte counter.

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::{Bytes, Rate, Time};

use super::parameters::{FRACTIONS, RATES, SIZES, TIMES, line_share};
use super::{CongestionControl, Limits};

parameters! { |path|
    /// The gain of α, the estimate of congestion.
    g: f64 = 1.0 / 256.0, FRACTIONS;
    /// The least time between two notices of a destination.
    notice_gap: Time = path.base_rtt * 5 / 2, TIMES;
    /// α decays each time that this passes without a notice.
    alpha_timer: Time = notice_gap * 11 / 10, TIMES;
    /// The rate rises each time that this does.
    timer: Time = alpha_timer, TIMES;
    /// And each time that so many bytes have left.
    byte_counter: Bytes = path.bdp() * 100, SIZES;
    /// The rises after a cut that only recover toward the rate before it.
    fast_recovery: u32 = 5, 0..=1000;
    /// What each later one adds to the target.
    increase: Rate = line_share(path, 100), RATES;
    /// The step once both timer and counter are past fast recovery.
    hyper_increase: Rate = line_share(path, 25), RATES;
    /// The least rate.
    min_rate: Rate = line_share(path, 1000), RATES;
}

#[derive(Clone)]
pub(crate) struct Dcqcn {
    parameters: Parameters,
    /// The rate of the link, the current rate and the target rate, in bit/s.
    line_rate: f64,
    rate: f64,
    target: f64,
    alpha: f64,
    /// When α next decays, and when the rate next rises. Neither timer runs before the first CNP.
    decay_at: Time,
    rise_at: Time,
    /// The bytes that have left since the byte counter last expired.
    bytes: u64,
    /// The rises since the last cut, by the timer and by the byte counter.
    timer_rises: u32,
    counter_rises: u32,
}

impl Dcqcn {
    pub(super) fn new(parameters: Parameters, path: Path) -> Self {
        let line_rate = path.line_rate.as_bps() as f64;
        Self {
            parameters,
            line_rate,
            rate: line_rate,
            target: line_rate,
            alpha: 1.0,
            decay_at: Time::NEVER,
            rise_at: Time::NEVER,
            bytes: 0,
            timer_rises: 0,
            counter_rises: 0,
        }
    }

    fn rise(&mut self) {
        let Parameters { fast_recovery, increase, hyper_increase, .. } = self.parameters;
        let step = match self.timer_rises.min(self.counter_rises).checked_sub(fast_recovery) {
            _ if self.timer_rises.max(self.counter_rises) <= fast_recovery => 0.0,
            Some(stage @ 1..) => f64::from(stage) * hyper_increase.as_bps() as f64,
            _ => increase.as_bps() as f64,
        };
        self.target = (self.target + step).min(self.line_rate);
        self.rate = (self.rate + self.target) / 2.0;
    }
}

impl CongestionControl for Dcqcn {
    fn signal(&self) -> Signal {
        Signal::Cnp(self.parameters.notice_gap)
    }

    fn limits(&self) -> Limits {
        Limits::new(Rate::bps(self.rate.ceil() as u64), u64::MAX)
    }

    fn on_sent(&mut self, _: Time, bytes: u64) {
        self.bytes += bytes;
        if self.bytes >= self.parameters.byte_counter.get() {
            self.bytes = 0;
            self.counter_rises = self.counter_rises.saturating_add(1);
            self.rise();
        }
    }

    fn on_cnp(&mut self, now: Time) {
        let Parameters { g, alpha_timer, timer, min_rate, .. } = self.parameters;
        self.target = self.rate;
        self.rate = (self.rate * (1.0 - self.alpha / 2.0)).max(min_rate.as_bps() as f64);
        self.alpha = (1.0 - g) * self.alpha + g;
        self.decay_at = now + alpha_timer;
        self.rise_at = now + timer;
        self.bytes = 0;
        self.timer_rises = 0;
        self.counter_rises = 0;
    }

    fn timer(&self) -> Time {
        self.decay_at.min(self.rise_at)
    }

    fn on_timer(&mut self, now: Time) {
        let Parameters { g, alpha_timer, timer, .. } = self.parameters;
        if self.decay_at <= now {
            let decays = (now - self.decay_at).as_nanos() / alpha_timer.as_nanos() + 1;
            self.alpha *= libm::pow(1.0 - g, decays as f64);
            self.decay_at += alpha_timer * decays;
        }
        // Only a timer that is absurdly short is not caught up with.
        self.rise_at = self.rise_at.max(now - timer * 4096);
        while self.rise_at <= now {
            self.timer_rises = self.timer_rises.saturating_add(1);
            self.rise();
            let has_recovered = self.rate + 1.0 >= self.line_rate;
            self.rise_at = if has_recovered { Time::NEVER } else { self.rise_at + timer };
        }
    }
}
