//! A test at either end, from its start until both know all counts.

use std::io;
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{Builder, ScopedJoinHandle};

use xorfabric_dataplane::Recorder;
use xorfabric_deploy::{TcpState, tcp_state};
use xorfabric_proto::Time;

use super::PerfOptions;
use super::protocol::Session;
use super::protocol::{Message, Totals, now};
use super::report::Report;
use super::stream::{LOOK_EVERY, Meter, Stream};
use crate::Error;
use crate::console::Interrupt;

/// Once the sender has finished, missing datagrams count as lost after this much silence.
const UDP_SILENCE: Time = Time::millis(1000);
const TCP_SILENCE: Time = Time::millis(5000);
/// How long after the test's duration an end waits for the other before it gives up.
const LONGEST_DRAIN: Time = Time::millis(120_000);

/// The main thread's part of a session: it handles control messages and reports the intervals.
struct Watch<'a, F> {
    session: &'a Session,
    streams: &'a [Stream<'a>],
    report: &'a mut Report,
    messages: Receiver<io::Result<Message>>,
    start: Time,
    interval: Time,
    stop_sending: &'a AtomicBool,
    interrupt: &'a Interrupt,
    meanwhile: F,
}

impl Session {
    /// Runs the test, and prints its report. `meanwhile` is called now and then.
    pub(super) fn run(
        self,
        options: &PerfOptions,
        interval: Time,
        interrupt: &Interrupt,
        meanwhile: impl FnMut(),
    ) -> Result<(), Error> {
        let (start, stop_sending, stop_reading) =
            (now(), AtomicBool::new(false), AtomicBool::new(false));
        let streams = self
            .sockets
            .iter()
            .map(|socket| Stream::new(socket, &self.test, start))
            .collect::<io::Result<Vec<_>>>()?;
        let (mut report, (post, messages)) =
            (Report::start(&self, options)?, mpsc::sync_channel(4));
        self.control.set_read_timeout(None)?;
        let totals = std::thread::scope(|scope| {
            let (session, report, stop_sending, stop_reading) =
                (&self, &mut report, &stop_sending, &stop_reading);
            let run = || {
                Builder::new().spawn_scoped(scope, move || {
                    while post.send(Message::receive(&session.control)).is_ok() {}
                })?;
                let mut workers = Vec::new();
                for (index, stream) in streams.iter().enumerate() {
                    workers.push(Builder::new().spawn_scoped(
                        scope,
                        move || match session.is_sender {
                            true => stream.send(session.test.blocks_of(index), stop_sending),
                            false => stream.receive(session.is_one_way, stop_reading),
                        },
                    )?);
                    if session.is_sender && !session.is_one_way {
                        Builder::new()
                            .spawn_scoped(scope, move || stream.time_echoes(stop_reading))?;
                    }
                }
                let watch = Watch {
                    session,
                    streams: &streams,
                    report,
                    messages,
                    start,
                    interval,
                    stop_sending,
                    interrupt,
                    meanwhile,
                };
                if session.is_sender {
                    watch.send(workers)
                } else {
                    watch.receive(workers, stop_reading)
                }
            };
            let totals = run();
            [stop_sending, stop_reading]
                .iter()
                .for_each(|stop| stop.store(true, Ordering::Relaxed));
            // This only wakes the thread that reads messages.
            let _ = self.control.shutdown(Shutdown::Read);
            totals
        });
        report.finish(&totals.map_err(Error::during("finish the test"))?)
    }
}

type Workers<'a> = Vec<ScopedJoinHandle<'a, io::Result<()>>>;

fn join(workers: Workers) -> io::Result<()> {
    workers.into_iter().try_for_each(|worker| {
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl<F: FnMut()> Watch<'_, F> {
    /// Returns the totals of each stream, followed by their sum.
    fn totals(&self) -> Vec<Totals> {
        self.totals_after(|_, _| {})
    }

    /// Does what [`Self::totals`] does, and first lets `update` change each stream's meter while that is locked.
    fn totals_after(&self, mut update: impl FnMut(&mut Meter, TcpState)) -> Vec<Totals> {
        let (mut sum, mut latency, mut all) = (Totals::default(), Recorder::fine(), Vec::new());
        for stream in self.streams {
            let state = tcp_state(stream.socket).unwrap_or_default();
            let (retransmits, mut meter) = (state.retransmits, stream.meter());
            update(&mut meter, state);
            let own = Totals { retransmits, latency: meter.latency.distribution(), ..meter.totals };
            latency.merge(&meter.latency);
            sum = Totals {
                bytes: sum.bytes + own.bytes,
                packets: sum.packets + own.packets,
                expected: sum.expected.saturating_add(own.expected),
                out_of_order: sum.out_of_order + own.out_of_order,
                late: sum.late + own.late,
                duplicated: sum.duplicated + own.duplicated,
                jitter_ns: sum.jitter_ns + own.jitter_ns / self.streams.len() as f64,
                retransmits: sum.retransmits + retransmits,
                end: sum.end.max(own.end),
                ..sum
            };
            all.push(own);
        }
        all.push(Totals { latency: latency.distribution(), ..sum });
        all
    }

    fn end_interval(&mut self, end: Time) -> io::Result<()> {
        let mut states = Vec::new();
        let totals = self.totals_after(|meter, state| {
            meter.reported = meter.totals.expected;
            meter.totals.connection.add(&state);
            states.push(state);
        });
        self.report
            .interval(
                end.max(self.report.covered()),
                &totals,
                &states,
                self.interval != Time::NEVER,
            )
            .map_err(io::Error::other)
    }

    fn end_last_interval(&mut self) -> io::Result<()> {
        self.end_interval(self.totals()[self.streams.len()].end)?;
        self.interval = Time::NEVER;
        Ok(())
    }

    /// Waits a little for a message, and does all that is due.
    fn turn(&mut self) -> io::Result<Option<Message>> {
        let (duration, elapsed) = (self.session.test.duration, now() - self.start);
        // The last interval includes the drain.
        let tick = Some(self.report.covered() + self.interval)
            .filter(|&tick| tick + self.interval / 10 < duration)
            .unwrap_or(Time::NEVER);
        if elapsed >= tick {
            return self.end_interval(tick).map(|()| None);
        } else if elapsed > duration + LONGEST_DRAIN {
            return Err(io::Error::other("the other end does not answer"));
        } else if self.interrupt.check().is_err()
            && !self.stop_sending.swap(true, Ordering::Relaxed)
        {
            Message::Stop.send(&self.session.control)?;
        }
        (self.meanwhile)();
        match self.messages.recv_timeout((tick - elapsed).min(LOOK_EVERY).into()) {
            Ok(Ok(Message::Stop)) => self.stop_sending.store(true, Ordering::Relaxed),
            Ok(message) => return message.map(Some),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Err(io::ErrorKind::BrokenPipe.into()),
        }
        Ok(None)
    }

    fn next_message(&mut self) -> io::Result<Message> {
        std::iter::repeat_with(|| self.turn())
            .find_map(Result::transpose)
            .unwrap_or(Ok(Message::Stop))
    }

    /// Calls `turn` until the `workers` have ended, or until `is_over` returns true.
    fn await_workers(
        &mut self,
        workers: &Workers,
        mut is_over: impl FnMut(&Self) -> bool,
    ) -> io::Result<()> {
        while !workers.iter().all(ScopedJoinHandle::is_finished) && !is_over(self) {
            self.turn()?.map_or(Ok(()), |message| Err(message.out_of_turn()))?;
        }
        Ok(())
    }

    fn their_totals(&mut self) -> io::Result<Vec<Totals>> {
        match self.next_message()? {
            Message::Totals(totals) if totals.len() == self.streams.len() + 1 => Ok(totals),
            other => Err(other.out_of_turn()),
        }
    }

    /// Runs the sending end. Like `receive`, it returns the sender's totals and then the receiver's.
    fn send(mut self, workers: Workers) -> io::Result<[Vec<Totals>; 2]> {
        self.await_workers(&workers, |_| false)?;
        join(workers)?;
        let totals = self.totals();
        // A counted TCP test may fit in the socket's buffer, so its sender is done only once all has arrived.
        let includes_drain = self.session.test.amount.is_some() && !self.session.test.is_udp;
        if !includes_drain {
            self.end_last_interval()?;
        }
        Message::Sent(totals.iter().map(|totals| totals.packets).collect())
            .send(&self.session.control)?;
        let theirs = self.their_totals()?;
        if includes_drain {
            for (stream, received) in self.streams.iter().zip(&theirs) {
                let totals = &mut stream.meter().totals;
                totals.end = totals.end.max(received.end);
            }
            self.end_last_interval()?;
        }
        let ours = self.totals();
        Message::Totals(ours.clone()).send(&self.session.control).map(|()| [ours, theirs])
    }

    fn receive(
        mut self,
        workers: Workers,
        stop_reading: &AtomicBool,
    ) -> io::Result<[Vec<Totals>; 2]> {
        let sent = match self.next_message()? {
            Message::Sent(sent) => sent,
            other => return Err(other.out_of_turn()),
        };
        let (told_at, is_udp) = (now() - self.start, self.session.test.is_udp);
        self.await_workers(&workers, |watch| {
            let each = || watch.streams.iter().map(|stream| stream.meter().totals);
            let silence =
                now() - watch.start - each().fold(told_at, |latest, totals| latest.max(totals.end));
            is_udp && each().zip(&sent).all(|(totals, &sent)| totals.packets >= sent)
                || silence > if is_udp { UDP_SILENCE } else { TCP_SILENCE }
        })?;
        stop_reading.store(true, Ordering::Relaxed);
        join(workers)?;
        for (stream, &sent) in self.streams.iter().zip(&sent) {
            let totals = &mut stream.meter().totals;
            (totals.expected, totals.end) = (
                totals.expected.max(sent),
                totals.end.max(told_at.min(self.session.test.duration)),
            );
        }
        self.end_last_interval()?;
        let ours = self.totals();
        Message::Totals(ours.clone()).send(&self.session.control)?;
        Ok([self.their_totals()?, ours])
    }
}
