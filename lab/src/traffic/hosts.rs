//! The traffic generator for this machine's hosts in a live run. One thread serves all hosts, and another their TCP.

use std::io;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use xorfabric_dataplane::{Recorder, Stall, StallLog};
use xorfabric_deploy::{Namespaces, host_drops};
use xorfabric_proto::{NodeId, Time};

use super::flows::TcpPart;
use super::program::Ended;
use super::programs::Programs;
use super::schedule::Schedule;
use super::sockets::Sockets;
use super::tally::{Counted, Tally, Timed};
use super::tcp::Tcp;
use crate::scenario::Scenario;
use crate::{Case, Error};

/// Packets that are overdue when the traffic ends are still sent for this long.
const GRACE: Time = Time::millis(20);
/// The most packets that are sent before the receivers get a turn.
const SEND_BATCH: usize = 16;
/// A sleep overshoots, so it ends this much before a packet is due.
const WAKE_EARLY: Time = Time::micros(40);
/// A core that has been idle for longer can take a millisecond to wake, above all a virtual one.
const LONGEST_SLEEP: Time = Time::micros(100);
/// How often progress is shown and Ctrl-C noticed, and a draining fabric is asked if it is empty.
pub(crate) const LOOK_EVERY: Time = Time::millis(10);

/// A progress callback, which is given the share of the traffic's time that has passed. An error ends the run.
type Look<'a> = &'a dyn Fn(f64) -> Result<(), Error>;

pub(crate) struct Hosts<'a> {
    case: &'a Case,
    namespaces: &'a Namespaces,
    interfaces: Vec<(NodeId, String)>,
    sockets: Sockets,
    programs: Programs,
    schedule: Schedule<'a>,
    tally: Tally,
    /// The traffic's time zero, from which `ended` counts.
    start: Instant,
    ended: Time,
    /// How long after they were due packets were sent.
    lateness: Recorder,
    /// When the traffic generator was held up.
    stalls: StallLog,
    /// When the TCP thread was held up.
    tcp_stalls: Vec<Stall>,
    tcp: TcpPart,
    /// Packets that a host's kernel did not take.
    unsent: u64,
    /// The packets that the hosts' kernels had dropped before the run.
    dropped_before: u64,
    /// If an application runs: whether it is done, which ends the run at once.
    application_done: Option<&'a AtomicBool>,
}

/// What the hosts of one machine measured in a run.
#[derive(Serialize, Deserialize)]
pub(crate) struct HostReport {
    pub(crate) counted: Counted,
    pub(crate) programs: Vec<(usize, Ended)>,
    pub(crate) tcp: TcpPart,
    pub(crate) lateness: Recorder,
    pub(crate) stalls: Vec<Stall>,
    /// Packets that were due, but never sent.
    pub(crate) not_offered: u64,
    /// Packets that the hosts' kernels dropped.
    pub(crate) in_kernel: u64,
    pub(crate) ended: Time,
}

impl<'a> Hosts<'a> {
    /// Prepares all hosts that are in `namespaces`. `interface_of` returns the name of a host's interface.
    pub(crate) fn open(
        case: &'a Case,
        (namespaces, interface_of): (&'a Namespaces, &'a dyn Fn(NodeId) -> String),
        tally: Tally,
        application_done: Option<&'a AtomicBool>,
    ) -> Result<Self, Error> {
        let (streams, here) = (&case.streams[..], |host| namespaces.has(host));
        let hosts = namespaces.nodes().filter(|node| node.host().is_some());
        let mut hosts = Self {
            sockets: Sockets::open(streams, namespaces)
                .map_err(Error::during("open the hosts' sockets"))?,
            programs: Programs::prepare(case, namespaces)
                .map_err(Error::during("prepare the hosts' programs"))?,
            schedule: Schedule::new(streams, case.scenario.seed).only(here),
            interfaces: hosts.map(|host| (host, interface_of(host))).collect(),
            case,
            namespaces,
            tally,
            application_done,
            start: Instant::now(),
            lateness: Recorder::fine(),
            stalls: StallLog::recording(),
            tcp_stalls: Vec::new(),
            tcp: TcpPart::default(),
            unsent: 0,
            dropped_before: 0,
            ended: Time::ZERO,
        };
        hosts.tally.trust_others(streams, here);
        hosts.dropped_before = hosts.kernel_drops()?;
        Ok(hosts)
    }

    fn kernel_drops(&self) -> io::Result<u64> {
        let all = self.namespaces.run(&self.interfaces, |interface| host_drops(interface))?;
        Ok(all.iter().map(|host| host.sending + host.udp_buffers).sum())
    }

    /// Generates the traffic from `start` on, and then receives until `is_over` returns true. `is_over` is told whether
    /// these hosts have nothing more to send.
    pub(crate) fn run(
        &mut self,
        (tcp, start): (Tcp, Instant),
        look: Look,
        is_over: impl Fn(bool) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let [stop, has_ended] = &[false; 2].map(AtomicBool::new);
        self.start = start;
        let (part, mut of_tcp) = std::thread::scope(|scope| {
            let tcp = std::thread::Builder::new()
                .spawn_scoped(scope, || tcp.generate(start, [stop, has_ended]))?;
            let is_tcp_idle = || has_ended.load(Ordering::Relaxed) || tcp.is_finished();
            let generated = self
                .generate(look)
                .and_then(|()| self.drain(look, |is_idle| is_over(is_idle && is_tcp_idle())));
            stop.store(true, Ordering::Relaxed);
            let punctuality = tcp.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            generated.and(punctuality.map_err(Error::during("generate the TCP flows")))
        })?;
        self.tcp = part;
        self.lateness.merge(&of_tcp.lateness);
        self.tcp_stalls = of_tcp.stalls.take();
        // An application ends the traffic before its time.
        self.ended = self.now().min(self.case.scenario.duration);
        // Halting the engine takes a while, and no packet's latency should include that.
        self.receive_until(Time::ZERO);
        Ok(())
    }

    /// Receives the last packets, once the engine has halted. Returns the report, and the followed packets' latencies.
    pub(crate) fn finish(mut self) -> Result<(HostReport, Vec<Timed>), Error> {
        self.receive_until(self.now() + LOOK_EVERY);
        let (ended, in_kernel) =
            (self.ended, self.kernel_drops()?.saturating_sub(self.dropped_before));
        let overdue = match self.application_done {
            Some(_) => self.schedule.take_while(|probe| probe.due + GRACE < ended).count() as u64,
            None => self.schedule.remaining(),
        };
        let followed = std::mem::take(&mut self.tally.followed);
        let generated = HostReport {
            counted: self.tally.into_counted(),
            programs: self.programs.finish(),
            tcp: self.tcp,
            lateness: self.lateness,
            stalls: [self.stalls.take(), self.tcp_stalls].concat(),
            not_offered: self.unsent + overdue,
            in_kernel,
            ended,
        };
        Ok((generated, followed))
    }

    fn now(&self) -> Time {
        self.start.elapsed().into()
    }

    /// Sends each packet when it is due, until the scenario's duration is over or the application is done.
    fn generate(&mut self, look: Look) -> Result<(), Error> {
        let Scenario { warmup, duration, .. } = *self.case.scenario;
        // The default timer slack would make every sleep 50 µs longer. If this call fails, packets are only sent later.
        let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1));
        std::thread::sleep(self.start.saturating_duration_since(Instant::now()));
        let mut look_at = Time::ZERO;
        loop {
            let (now, next) = (self.now(), self.schedule.next_due());
            let end = if next == Time::NEVER { duration } else { duration + GRACE };
            if now >= end
                || self.application_done.is_some_and(|is_done| is_done.load(Ordering::Relaxed))
            {
                return Ok(());
            } else if now >= look_at {
                look(now.as_secs() / duration.as_secs())?;
                self.programs.tend(now);
                look_at = now + LOOK_EVERY;
            }
            if next > now + WAKE_EARLY {
                let longest = if self.sockets.is_empty() { LOOK_EVERY } else { LONGEST_SLEEP };
                self.sockets.wait((next - WAKE_EARLY - now).min(longest));
            }
            self.send_due(warmup);
            self.receive();
        }
    }

    /// Receives until `is_over` returns true or `drain_timeout` has passed. `is_over` is told whether all programs on
    /// this machine have ended.
    fn drain(
        &mut self,
        look: Look,
        is_over: impl Fn(bool) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let end = self.case.scenario.duration + self.case.scenario.drain_timeout;
        while self.now() < end
            && self.application_done.is_none()
            && !is_over(!self.programs.tend(self.now()))?
        {
            self.receive_until((self.now() + LOOK_EVERY).min(end));
            look(1.0)?;
        }
        Ok(())
    }

    fn send_due(&mut self, warmup: Time) {
        for _ in 0..SEND_BATCH {
            let now = self.now();
            let Some(probe) =
                (self.schedule.next_due() <= now).then(|| self.schedule.next()).flatten()
            else {
                return;
            };
            if self.sockets.send(&probe) {
                self.tally.offer(&probe);
            } else {
                self.unsent += 1;
            }
            let sent_at = self.now();
            self.stalls.record(probe.due, sent_at);
            if probe.due >= warmup {
                self.lateness.record((sent_at - probe.due).as_nanos());
            }
        }
    }

    fn receive(&mut self) -> usize {
        let Self { sockets, tally, start, .. } = self;
        sockets.receive(|stream, from, to, payload| {
            tally.receive(start.elapsed().into(), stream, from, to, payload)
        })
    }

    /// Receives until `end`, and then for as long as packets are waiting, up to 1,000 batches.
    fn receive_until(&mut self, end: Time) {
        while self.now() < end {
            self.sockets.wait(end - self.now());
            self.receive();
        }
        (0..1000).take_while(|_| self.receive() > 0).for_each(drop);
    }
}
