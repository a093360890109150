//! The terminal: output, the progress bar, and Ctrl-C.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use serde::Serialize;
use signal_hook::consts::{SIGINT, SIGTERM};

use xorfabric_proto::Time;

use crate::{Error, units};

const STEPS: u64 = 1000;
/// The time over which the pace of a simulation is measured.
const PACE_EVERY: Duration = Duration::from_secs(1);
/// The time between two lines on a long piece of work, where no bar can be shown.
const LOG_EVERY: Duration = Duration::from_secs(10);

/// Writes to standard output. A reader that has gone, as `head` does, is no error.
pub fn print(text: impl Display) -> Result<(), Error> {
    let mut out = io::stdout().lock();
    match write!(out, "{text}").and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::during("write the output")(error))
        }
        _ => Ok(()),
    }
}

/// Writes one JSON document to standard output.
pub fn print_json(value: &impl Serialize) -> Result<(), Error> {
    print(to_json(value)?)
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<String, Error> {
    serde_json::to_string_pretty(value).map(|json| json + "\n").map_err(Error::during("write JSON"))
}

/// Whether the user has asked to stop.
#[derive(Clone, Default)]
pub(crate) struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Catches SIGINT and SIGTERM from now on.
    pub(crate) fn catch() -> Result<Self, Error> {
        let flag = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, flag.clone())
                .map_err(Error::during("catch Ctrl-C"))?;
        }
        Ok(Self(flag))
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.0.load(Ordering::Relaxed) { Err(Error::interrupted()) } else { Ok(()) }
    }
}

/// The progress of all runs that are under way, shown if standard error is a terminal.
pub(crate) struct Console {
    bars: MultiProgress,
    interrupt: Interrupt,
}

/// The progress bar of one run.
pub(crate) struct Progress {
    bar: ProgressBar,
    interrupt: Interrupt,
    title: String,
    logged_at: Cell<Instant>,
    /// When the pace was last measured, and the virtual time then.
    paced_at: Cell<Option<(Instant, Time)>>,
}

impl Console {
    pub(crate) fn new(interrupt: Interrupt) -> Self {
        Self { bars: MultiProgress::new(), interrupt }
    }

    pub(crate) fn progress(&self, title: &str) -> Progress {
        let style = ProgressStyle::with_template("{bar:16} {percent:>3}% {prefix:9} {wide_msg}");
        let bar = self.bars.add(ProgressBar::new(STEPS).with_message(title.to_owned()));
        bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        if bar.is_hidden() {
            tracing::info!("{title}");
        } else {
            // The bar's own thread draws it, so that the traffic generator never has to.
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        self.with_bar(bar, title)
    }

    /// Returns a progress that shows nothing, for work that is over in a moment.
    pub(crate) fn silent(&self) -> Progress {
        self.with_bar(ProgressBar::hidden(), "")
    }

    fn with_bar(&self, bar: ProgressBar, title: &str) -> Progress {
        Progress {
            bar,
            interrupt: self.interrupt.clone(),
            title: title.into(),
            logged_at: Cell::new(Instant::now()),
            paced_at: Cell::new(None),
        }
    }
}

impl Progress {
    pub(crate) fn stage(&self, name: &'static str) -> Result<(), Error> {
        self.bar.set_prefix(name);
        self.bar.suspend(|| tracing::debug!("{name}"));
        self.interrupt.check()
    }

    /// Shows that this share of the traffic's time has passed.
    pub(crate) fn advance(&self, share: f64) -> Result<(), Error> {
        self.bar.set_position((share.min(1.0) * STEPS as f64) as u64);
        self.interrupt.check()
    }

    /// Fails on Ctrl-C.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.interrupt.check()
    }

    /// Logs a `line` on how far the work is, now and then, if no bar is shown.
    pub(crate) fn tell(&self, line: impl FnOnce() -> String) {
        if self.bar.is_hidden() && self.logged_at.get().elapsed() >= LOG_EVERY {
            self.logged_at.set(Instant::now());
            tracing::info!("{}: {}", self.title, line());
        }
    }

    /// Shows that a simulation is at the virtual time `now`, its speed, and the time left. Its traffic ends at
    /// `duration`, and its programs by `end`.
    pub(crate) fn pace(&self, now: Time, duration: Time, end: Time) {
        let Some((at, before)) = self.paced_at.get() else {
            return self.paced_at.set(Some((Instant::now(), now)));
        };
        if at.elapsed() < PACE_EVERY || now == before {
            return;
        }
        let speed = (now - before).as_secs() / at.elapsed().as_secs_f64();
        let goal = if now < duration { duration } else { end };
        let left =
            indicatif::HumanDuration(Duration::from_secs(((goal - now).as_secs() / speed) as u64));
        let [reached, goal, speed] =
            [now.as_nanos(), goal.as_nanos(), (speed * 1e9) as u64].map(units::time);
        let line = match now < duration {
            true => {
                format!("virtual time {reached} of {goal}, {speed} a second, about {left} left")
            }
            false => format!(
                "virtual time {reached}, {speed} a second, until the programs end ({left} left if they last until {goal})"
            ),
        };
        self.bar.set_message(format!("{line}; {}", self.title));
        self.tell(|| line);
        self.paced_at.set(Some((Instant::now(), now)));
    }

    /// Hides the bar while it runs `work`, which may log.
    pub(crate) fn suspend<R>(&self, work: impl FnOnce() -> R) -> R {
        self.bar.suspend(work)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
