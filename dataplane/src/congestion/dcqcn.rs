//! DCQCN (Zhu et al., 2015), as Mellanox's NICs and HPCC's simulator have it: CNPs only set flags. Timers then
//! update α, cut the rate, and let it recover.

use xorfabric_proto::congestion::{Path, Signal};
use xorfabric_proto::{Bytes, Rate, Time};

use super::parameters::{FRACTIONS, RATES, SIZES, TIMES, least_rate, line_share};
use super::window::Window;
use super::{CongestionControl, Limits};

parameters! { |path|
    /// The gain of α, the estimate of congestion.
    g: f64 = 1.0 / 256.0, FRACTIONS;
    /// The least time between two CNPs for one sender. With 0, each marked packet gets one.
    notice_gap: Time = Time::ZERO, Time::ZERO..=*TIMES.end();
    /// α rises each time that this has passed with a CNP, and decays each time that it has passed without one.
    alpha_timer: Time = path.time_unit.max(notice_gap * 11 / 10), TIMES;
    /// The rate is cut each time that this has passed with a CNP.
    decrease_timer: Time = path.time_unit * 4, TIMES;
    /// Whether every cut lowers the target rate, and not only the first after a rise.
    clamp_target: bool = false;
    /// The rate rises each time that this has passed without a cut.
    timer: Time = path.time_unit * 300, TIMES;
    /// The rate also rises each time that so many bytes have left. With 0 there is no byte counter.
    byte_counter: Bytes = Bytes::default(), Bytes::default()..=*SIZES.end();
    /// The rises after a cut that only recover toward the target rate.
    fast_recovery: u32 = 1, 0..=1000;
    /// What the next rise adds to the target rate.
    increase: Rate = line_share(path, 5000), RATES;
    /// What each later rise adds to the target rate.
    hyper_increase: Rate = line_share(path, 500), RATES;
    /// The least rate.
    min_rate: Rate = least_rate(path), *RATES.start()..=path.line_rate;
    /// What limits the bytes in flight.
    window: Window = Window::None;
}

/// The most rises that are made up for at once. Only a timer that is absurdly short needs more.
const MOST_RISES: u64 = 4096;

#[derive(Clone)]
pub(crate) struct Dcqcn {
    parameters: Parameters,
    path: Path,
    /// The current rate and the target rate, in bit/s.
    rate: f64,
    target: f64,
    alpha: f64,
    /// When the first CNP came, from which the timers of α and of cuts run.
    first_cnp: Option<Time>,
    /// When α is next updated, and whether a CNP has come since the last update.
    alpha_at: Time,
    has_cnp: bool,
    /// When the rate is next cut, if a CNP has come since the last cut, and when it next rises.
    cut_at: Time,
    rise_at: Time,
    /// The bytes that have left since the byte counter last expired.
    bytes: u64,
    /// The rises since the last cut, by the timer and by the byte counter.
    timer_rises: u32,
    counter_rises: u32,
}

impl Dcqcn {
    pub(super) fn new(parameters: Parameters, path: Path) -> Self {
        let rate = path.line_rate.as_bps() as f64;
        Self {
            parameters,
            path,
            rate,
            target: rate,
            alpha: 1.0,
            first_cnp: None,
            alpha_at: Time::NEVER,
            has_cnp: false,
            cut_at: Time::NEVER,
            rise_at: Time::NEVER,
            bytes: 0,
            timer_rises: 0,
            counter_rises: 0,
        }
    }

    /// Makes all updates of α that are due by `now`.
    fn update_alpha(&mut self, now: Time) {
        let Parameters { g, alpha_timer, .. } = self.parameters;
        if self.alpha_at <= now {
            let later = (now - self.alpha_at).as_nanos() / alpha_timer.as_nanos();
            self.alpha =
                (1.0 - g) * self.alpha + if std::mem::take(&mut self.has_cnp) { g } else { 0.0 };
            self.alpha *= libm::pow(1.0 - g, later as f64);
            self.alpha_at += alpha_timer * (later + 1);
        }
    }

    fn cut(&mut self) {
        let Parameters { clamp_target, timer, min_rate, .. } = self.parameters;
        let at = std::mem::replace(&mut self.cut_at, Time::NEVER);
        self.update_alpha(at);
        if clamp_target || self.timer_rises > 0 || self.counter_rises > 0 {
            self.target = self.rate;
        }
        self.rate = (self.rate * (1.0 - self.alpha / 2.0)).max(min_rate.as_bps() as f64);
        self.rise_at = at + timer;
        self.bytes = 0;
        self.timer_rises = 0;
        self.counter_rises = 0;
    }

    /// Raises the rate, after one of the counts of rises has gone up.
    fn rise(&mut self) {
        let Parameters { byte_counter, fast_recovery, increase, hyper_increase, .. } =
            self.parameters;
        let counter_rises =
            if byte_counter.get() == 0 { self.timer_rises } else { self.counter_rises };
        let step = if self.timer_rises.max(counter_rises) <= fast_recovery {
            0
        } else if self.timer_rises.min(counter_rises) <= fast_recovery + 1 {
            increase.as_bps()
        } else {
            hyper_increase.as_bps()
        };
        self.target = (self.target + step as f64).min(self.path.line_rate.as_bps() as f64);
        self.rate = (self.rate + self.target) / 2.0;
    }
}

impl CongestionControl for Dcqcn {
    fn signal(&self) -> Signal {
        Signal::Cnp(self.parameters.notice_gap)
    }

    fn limits(&self) -> Limits {
        self.parameters.window.limits(self.rate, &self.path)
    }

    fn on_sent(&mut self, _: Time, bytes: u64) {
        self.bytes += bytes;
        if (1..=self.bytes).contains(&self.parameters.byte_counter.get()) {
            self.bytes = 0;
            self.counter_rises = self.counter_rises.saturating_add(1);
            self.rise();
        }
    }

    fn on_cnp(&mut self, now: Time) {
        let Parameters { alpha_timer, decrease_timer, .. } = self.parameters;
        self.update_alpha(now);
        // α starts at 1, which stands for the first CNP.
        self.has_cnp = self.first_cnp.is_some();
        let first = *self.first_cnp.get_or_insert(now);
        self.alpha_at = self.alpha_at.min(now + alpha_timer);
        let passed = (now - first).as_nanos() / decrease_timer.as_nanos();
        self.cut_at = self.cut_at.min(first + decrease_timer * (passed + 1));
    }

    fn timer(&self) -> Time {
        self.cut_at.min(self.rise_at)
    }

    fn on_timer(&mut self, now: Time) {
        let timer = self.parameters.timer;
        while self.timer() <= now {
            self.rise_at = self.rise_at.max(now - timer * MOST_RISES);
            if self.cut_at <= self.rise_at {
                self.cut();
            } else if self.rise_at <= now {
                self.timer_rises = self.timer_rises.saturating_add(1);
                self.rise();
                let has_recovered = self.rate + 1.0 >= self.path.line_rate.as_bps() as f64;
                self.rise_at = if has_recovered { Time::NEVER } else { self.rise_at + timer };
            }
        }
    }
}
