//! The events that the main thread of a router or a traffic generator waits for.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::Builder;
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use crate::Error;

const LOOK_EVERY: Duration = Duration::from_millis(250);

pub(crate) enum Event {
    /// `LOOK_EVERY` has passed without another event.
    Look,
    /// SIGUSR1 asks for the counters.
    Show,
    End(Result<(), Error>),
}

pub(crate) struct Events(Sender<Event>, Receiver<Event>);

impl Events {
    /// Catches signals from now on.
    pub(crate) fn catch() -> Result<Self, Error> {
        let (sender, receiver) = mpsc::channel();
        let (caught, signals) =
            (sender.clone(), Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1]));
        let event = |signal| if signal == SIGUSR1 { Event::Show } else { Event::End(Ok(())) };
        let pass_on = |mut signals: Signals| {
            Builder::new()
                .spawn(move || signals.forever().all(|signal| caught.send(event(signal)).is_ok()))
        };
        signals.and_then(pass_on).map_err(Error::during("catch signals"))?;
        Ok(Self(sender, receiver))
    }

    /// Runs `work` on another thread. When `work` returns its error or panics, an `End` event follows.
    pub(crate) fn beside(&self, work: impl FnOnce() -> Error + Send + 'static) -> io::Result<()> {
        let sender = self.0.clone();
        let report = move || {
            let error = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            drop(sender.send(Event::End(Err(
                error.unwrap_or_else(|_| Error::failed("a thread has panicked")),
            ))));
        };
        Builder::new().spawn(report).map(drop)
    }

    pub(crate) fn next(&self) -> Event {
        self.1.recv_timeout(LOOK_EVERY).unwrap_or(Event::Look)
    }
}
