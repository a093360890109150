//! One turn of the loop that each thread of the live engine runs. [`Poller::turn`] names its stages.

mod carrier;
mod in_step;
mod serve;
mod timekeeping;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use xorfabric_proto::wire::hello::Hello;
use xorfabric_proto::wire::{offload, own};
use xorfabric_proto::{NodeId, PortId, Time};

use super::bell::{Bell, Wake};
use super::clock::{Clock, ENGINE_LAG};
use super::io_port::{IoPort, PeerKind};
use super::lockstep::Worker;
use super::relay::{Notice, Relay};
use super::siblings::Siblings;
use super::sleep::{CoreWait, Sleeper};
use crate::counters::{DropReason, Drops};
use crate::engine::neighbors::KnownRouters;
use crate::engine::shard::Shard;
use crate::engine::timing::StallLog;
use crate::engine::wires::Output;
use crate::measure::Recorder;
use crate::pool::Batch;
use crate::port::{BATCH, Rings, Socket};

/// How often the sockets on which nothing is expected are read.
const SWEEP_EVERY: Time = Time::millis(1);
/// The step that replaces the `step` of [`ENGINE_LAG`] where no frame passes through the kernel from one node to
/// another. It only bounds how long sockets go unread.
const LONG_STEP: Time = Time::micros(250);
/// The most time that a standalone router replays if it obeys PFC pauses. In a longer replay, a pause that it has just
/// seen refreshed could run out.
const PAUSED_CATCH_UP: Time = Time::micros(500);
/// The engine spins for this long after any work, and when an event is nearer than this.
const SPIN: Time = Time::micros(200);
/// For this long after any work, and throughout a run, the engine wakes every [`SPIN`]. The engine cannot see how long
/// a frame took to wake it, so `SPIN` is the most lateness that it can miss.
const ALERT: Time = Time::millis(2);
const LONGEST_SLEEP: Time = Time::millis(100);
/// A sleep overshoots, so it ends this much before the next event.
const WAKE_EARLY: Time = Time::micros(60);
const PREFAULTED_FRAMES: usize = 8192;
/// One hello in this many crosses its veth in any case.
const HELLOS_PER_CROSSING: usize = 16;

pub(super) struct Poller {
    pub(super) shard: Shard,
    /// The I/O ports: first those that lead outside, then those to other threads, then those within this thread.
    pub(super) io_ports: Vec<IoPort>,
    lateness: Recorder,
    pub(super) stalls: StallLog,
    /// When the traffic of a run starts, on the wall clock. It is `None` in a fabric that stays up.
    run_start: Option<Time>,
    /// The time spent in turns that had work, while lateness was recorded.
    busy: Time,
    /// When the current turn began, or the last sleep ended.
    turned_at: Time,
    /// Whether the thread never sleeps.
    is_busy: bool,
    /// Whether the shard's one node is a standalone router.
    stands_alone: bool,
    /// The other threads of a standalone router, and those of an agent.
    siblings: Option<Siblings>,
    relays: Vec<Relay>,
    /// In an agent, the time that was skipped while lateness was recorded. It is `None` in any other engine.
    skipped: Option<Time>,
    /// Measures the waits for a core of a thread whose sleeps are long, while lateness is recorded.
    core_wait: Option<CoreWait>,
    /// Whether the thread is to open `core_wait` before its next sleep. No other thread can do that for it.
    wants_core_wait: bool,
    pub(super) is_stopped: bool,
    clock: Clock,
    step: Time,
    cross_links: Range<usize>,
    /// The thread's handle on the time bounds, or `None` if the engine has only one thread.
    worker: Option<Worker>,
    /// Whether the thread waits for another worker.
    is_held: bool,
    sleeper: Sleeper,
    to_flush: Vec<usize>,
    /// The I/O ports that expect frames from this thread.
    awaited: Vec<usize>,
    /// The I/O ports that could not send all their frames.
    behind: Vec<usize>,
    /// The wall-clock time at which each batch of this turn was due, and its number of frames.
    sent_due: Vec<(Time, usize)>,
    /// The time of the wall clock from which lateness is recorded.
    watched_from: Time,
    /// How far the clock had slipped when the current measurement began.
    slipped_before: Time,
    sweep_at: Time,
    worked_at: Time,
    /// Wakes the fault manager. `has_rung` says whether it has been rung since the last status.
    bell: Option<Bell>,
    has_rung: bool,
    /// What an agent knows of the other routers.
    known_routers: Option<KnownRouters>,
    /// The ports whose links have no carrier, each with the index of its I/O port.
    cut: Vec<((NodeId, PortId), usize)>,
    /// The number of frames that the kernel has lost because a link had no carrier.
    lost_to_carrier: u64,
}

impl Poller {
    pub(super) fn new(
        mut shard: Shard,
        io_ports: Vec<IoPort>,
        clock: Clock,
        worker: Option<Worker>,
        doorbell: &OwnedFd,
    ) -> io::Result<Self> {
        let unannounced =
            io_ports.iter().take_while(|io_port| !matches!(io_port.peer_kind, PeerKind::Here(_)));
        let descriptors: Vec<_> =
            unannounced.clone().flat_map(|io_port| io_port.socket.0.descriptors()).collect();
        let outside = io_ports
            .iter()
            .take_while(|io_port| matches!(io_port.peer_kind, PeerKind::Outside))
            .count();
        shard.env.pool.prefault(PREFAULTED_FRAMES);
        Ok(Self {
            sleeper: Sleeper::new(doorbell, &descriptors)?,
            cross_links: outside..unannounced.count(),
            step: if io_ports.len() > outside { ENGINE_LAG.step } else { LONG_STEP },
            to_flush: Vec::with_capacity(io_ports.len()),
            awaited: Vec::with_capacity(io_ports.len()),
            behind: Vec::with_capacity(io_ports.len()),
            sent_due: Vec::with_capacity(io_ports.len() * BATCH),
            shard,
            io_ports,
            lateness: Recorder::fine(),
            stalls: StallLog::default(),
            run_start: None,
            busy: Time::ZERO,
            turned_at: Time::ZERO,
            is_busy: false,
            stands_alone: false,
            siblings: None,
            relays: Vec::new(),
            skipped: None,
            core_wait: None,
            wants_core_wait: false,
            is_stopped: false,
            clock,
            worker,
            is_held: false,
            watched_from: Time::NEVER,
            slipped_before: Time::ZERO,
            sweep_at: Time::ZERO,
            worked_at: Time::ZERO,
            bell: None,
            has_rung: false,
            known_routers: None,
            cut: Vec::new(),
            lost_to_carrier: 0,
        })
    }

    /// Makes the poller ring `bell` when the health of a link changes.
    pub(super) fn reporting_to(self, bell: Bell) -> Self {
        Self { bell: Some(bell), ..self }
    }

    /// Configures the poller for a standalone router.
    pub(super) fn stand_alone(mut self, is_busy: bool, siblings: Option<Siblings>) -> Self {
        if !self.shard.common.lossless.is_empty() {
            self.clock.longest_catch_up = PAUSED_CATCH_UP;
        }
        Self { step: Time::LONGEST, stands_alone: true, is_busy, siblings, ..self }
    }

    /// Configures the poller for an agent. The poller's clock must be the machine's.
    pub(super) fn for_agent(
        self,
        known_routers: KnownRouters,
        is_busy: bool,
        relays: Vec<Relay>,
    ) -> Self {
        Self {
            known_routers: Some(known_routers),
            skipped: Some(Time::ZERO),
            is_busy,
            relays,
            ..self
        }
    }

    /// Returns whether the poller belongs to an agent, which runs one router of a multi-process fabric.
    fn is_agent(&self) -> bool {
        self.skipped.is_some()
    }

    /// Returns the indices of the I/O ports that lead to hosts, or out of the process.
    fn outer_io_ports(&self) -> Range<usize> {
        0..self.cross_links.start
    }

    pub(super) fn turn(&mut self) {
        let wall = self.clock.wall();
        self.count_busy_time(wall);
        if self.stands_alone && self.shard.next_event() + SPIN < self.clock.fabric(wall) {
            // After a stall, the frames that came meanwhile go before any timer that they would reset.
            self.outer_io_ports().for_each(|io_port| self.receive_from_outside(io_port, wall));
        }
        if let Some(siblings) = &self.siblings {
            // The router's clock stands still while it sleeps, and a pause counts from now.
            if self.shard.next_event() > self.clock.fabric(wall) {
                self.shard.env.now = self.shard.env.now.max(self.clock.fabric(wall));
            }
            siblings.listen(&mut self.shard);
        }
        // A pause that the kernel still carries must not be overtaken by the fabric's clock.
        while self.awaited.is_empty() {
            let (from, has_more) = self.run_nodes(wall);
            self.flush(from);
            // Another thread may be waiting for its frames to be read.
            if !has_more || self.worker.is_some() {
                break;
            }
        }
        self.siblings.iter().for_each(|siblings| siblings.tell(&mut self.shard));
        self.receive_awaited(wall);
        if self.worker.is_some() {
            self.receive_from_threads(wall);
        }
        self.outer_io_ports().for_each(|io_port| self.receive_from_outside(io_port, wall));
        let (io_ports, shard) = (&mut self.io_ports, &mut self.shard);
        self.behind.retain(|&index| io_ports[index].retry(shard, index, wall));
        if wall >= self.sweep_at {
            self.sweep(wall);
        }
        if self.shard.has_link_change() && !std::mem::replace(&mut self.has_rung, true) {
            self.bell.iter().for_each(|bell| bell.ring(Wake::Change));
        }
    }

    /// Runs the nodes up to the wall clock, but for no more than one step, and passes their frames to the sockets. So a
    /// frame that comes back through a socket is at most one step late. Returns the time at which the step began, and
    /// whether the step was cut short for a socket to be flushed.
    #[inline]
    fn run_nodes(&mut self, wall: Time) -> (Time, bool) {
        let (mut oldest, slipped) =
            (self.shard.next_event().max(self.shard.env.now), self.clock.slipped());
        if let Some(skipped) = &mut self.skipped
            && oldest + ENGINE_LAG.catch_up < wall
        {
            *skipped += wall - ENGINE_LAG.catch_up - oldest.max(self.watched_from);
            oldest = wall - ENGINE_LAG.catch_up;
            self.shard.env.now = oldest;
        }
        self.clock.limit_lag(wall, oldest);
        if wall < self.watched_from {
            self.slipped_before = self.clock.slipped();
        }
        let mut horizon = self.clock.fabric(wall).min(oldest + self.step);
        // Hellos alone are no reason to stay alert.
        if oldest <= horizon && (wall - self.worked_at < ALERT || !self.shard.is_empty()) {
            self.worked_at = wall;
        }
        if self.worker.is_some() {
            let Some(limit) = self.limit(wall) else { return (oldest, false) };
            self.is_held = limit < oldest.min(horizon);
            horizon = horizon.min(limit);
        }
        while let Some(Output { io_port: index, frames }) = self.shard.advance(horizon) {
            let is_hello = !self.stands_alone && self.starts_with_hello(&frames);
            if is_hello && let Some(peer) = self.short_cut(index) {
                self.shard.inject(Time::ZERO, peer, frames);
                continue;
            }
            let io_port = &mut self.io_ports[index];
            io_port.book(&mut self.shard, index, &frames, slipped);
            let taken = io_port.send(&mut self.shard, index, frames);
            if io_port.unflushed == 0 && !self.to_flush.contains(&index) {
                self.to_flush.push(index);
            }
            io_port.unflushed += taken;
            if self.watched_from != Time::NEVER && !is_hello {
                self.sent_due.push((self.shard.env.now + slipped, taken));
            }
            // A standalone router waits until these frames have really left. So its queues show how fast it can send,
            // and it receives a pause before it sends more.
            if io_port.unflushed >= BATCH {
                if !self.stands_alone {
                    return (oldest, true);
                }
                self.shard.hold(index, Time::NEVER);
            }
        }
        self.shard.publish_flow_events();
        (oldest, false)
    }

    #[inline]
    fn starts_with_hello(&self, frames: &Batch) -> bool {
        let first = frames.iter(&self.shard.env.pool).next();
        first.and_then(own::link_message).and_then(Hello::parse).is_some()
    }

    /// Returns the I/O port at which a hello for I/O port `index` may come in without crossing its veth.
    ///
    /// Sending every link's hellos would keep an idle engine busy, and make a busy one late. Within one thread the
    /// engine sees whether each frame has crossed. So hellos need to cross only now and then, and always once a frame
    /// has failed to.
    #[inline]
    fn short_cut(&mut self, index: usize) -> Option<usize> {
        let PeerKind::Here(peer) = self.io_ports[index].peer_kind else { return None };
        let is_sound = self.io_ports[peer].expectation.is_met();
        let io_port = &mut self.io_ports[index];
        io_port.hellos = (io_port.hellos + 1) % HELLOS_PER_CROSSING;
        (is_sound && io_port.unflushed == 0 && io_port.hellos != index % HELLOS_PER_CROSSING)
            .then_some(peer)
    }

    /// Makes the kernel send what the sockets were given, in a step that began at `from`.
    #[inline]
    fn flush(&mut self, from: Time) {
        for index in self.to_flush.drain(..) {
            let io_port = &mut self.io_ports[index];
            let given = std::mem::take(&mut io_port.unflushed);
            if let PeerKind::Thread(cross_link) = &mut io_port.peer_kind {
                cross_link.announce(given, [from, self.shard.env.now]);
            }
            let refused = io_port.socket.0.flush(&mut self.shard.env.pool).refused;
            if refused > 0 && self.shard.is_closed(index) {
                io_port.excused += refused as u64;
            }
            if given >= BATCH && self.stands_alone {
                io_port.release(&mut self.shard, index, self.clock.fabric(self.clock.wall()));
            }
            if io_port.is_behind() && !self.behind.contains(&index) {
                self.behind.push(index);
            }
            if let (&PeerKind::Here(peer), 1..) = (&io_port.peer_kind, given) {
                self.io_ports[peer].expectation.add(given.saturating_sub(refused));
                self.io_ports[peer].expectation.add_refused(refused);
                self.awaited.push(peer);
            }
        }
        if !self.sent_due.is_empty() {
            let wall = self.clock.wall();
            for at in 0..self.sent_due.len() {
                let (due, frames) = self.sent_due[at];
                self.record_lateness(due, wall, frames);
            }
            self.sent_due.clear();
        }
    }

    /// Reads the sockets to which this thread's routers have just sent. Their frames are nearly
    /// always there already, because the receiving side of a veth runs within the sender's system call.
    #[inline]
    fn receive_awaited(&mut self, wall: Time) {
        let (io_ports, shard) = (&mut self.io_ports, &mut self.shard);
        self.awaited.retain(|&index| receive_from_here(&mut io_ports[index], shard, index, wall));
    }

    /// Reads an I/O port that leads outside. Its frames enter at the time of the wall clock, even while the fabric is
    /// behind that. If they entered earlier, they could cross a link in less than its delay. A standalone router has no
    /// such link, and takes the frames before anything that is overdue.
    #[inline]
    fn receive_from_outside(&mut self, index: usize, turn_started: Time) {
        let (received, frames) = self.io_ports[index].receive(&mut self.shard, index);
        if let Some(frames) = frames {
            self.worked_at = self.clock.wall();
            if self.watched_from != Time::NEVER
                && (received > 1 || !self.starts_with_hello(&frames))
            {
                self.record_lateness(self.io_ports[index].empty_at, self.worked_at, received);
            }
            let io_port = &mut self.io_ports[index];
            if self.stands_alone && !io_port.saw_unfinished {
                let first = frames.iter(&self.shard.env.pool).next();
                io_port.saw_unfinished = first.is_some_and(offload::is_unfinished);
            }
            let latest = if self.stands_alone { self.shard.next_event() } else { Time::NEVER };
            self.shard.inject(self.clock.entry(self.worked_at, latest), index, frames);
        }
        if received < BATCH {
            self.io_ports[index].empty_at = turn_started;
        }
    }

    /// Does the rare work: reads frames that no router of ours announced, and retries sockets that seem to be down.
    fn sweep(&mut self, wall: Time) {
        self.sweep_at = wall + SWEEP_EVERY;
        for (index, io_port) in self.io_ports.iter_mut().enumerate() {
            if index >= self.cross_links.end {
                receive_from_here(io_port, &mut self.shard, index, wall);
            }
            if io_port.retry(&mut self.shard, index, wall) && !self.behind.contains(&index) {
                self.behind.push(index);
            }
        }
        self.blame_carriers();
        while let Some(notice) = self.relays.iter().find_map(|own| own.notices.try_recv().ok()) {
            match notice {
                Notice::Delay(due, done, frames) => self.record_lateness(due, done, frames),
                Notice::Drops(drops) => self.shard.env.counters.drops.merge(&drops),
            }
        }
        self.shard.taps.retain(|(_, tap)| tap.has_reader());
        self.shard.publishers.publish(&mut self.shard.env, 1, Time::NEVER);
    }

    /// Sleeps if there is time to.
    #[inline]
    pub(super) fn rest(&mut self) {
        if !self.awaited.is_empty() || self.is_held {
            // The kernel may need this core to deliver the awaited frames, or another worker may need it to go on.
            return std::thread::yield_now();
        }
        // Without a new reading of the clock, a busy engine is one call quicker in each turn.
        let next = self.shard.next_event();
        if self.is_busy || !self.behind.is_empty() || next <= self.clock.fabric(self.worked_at) {
            return;
        }
        let wall = self.clock.wall();
        let (idle, free) = (wall - self.worked_at, next - self.clock.fabric(wall));
        if self.is_agent() {
            // Spinning would keep the core from the very router that the next frame is to come from.
            if free > Time::ZERO {
                self.sleep(wall, free.min(LONGEST_SLEEP));
            }
        } else if idle >= SPIN && free >= SPIN {
            let alert = idle < ALERT || self.run_start.is_some();
            self.sleep(wall, (free - WAKE_EARLY).min(if alert { SPIN } else { LONGEST_SLEEP }));
        } else if self.worker.is_some() {
            std::thread::yield_now();
        }
    }

    fn sleep(&mut self, wall: Time, longest: Time) {
        // Only a thread that is awake lets frames in from outside. A thread whose sent frames are unread must stay
        // awake, to raise its time bound once they have been read.
        let holds_time_bound = |io_port: &mut IoPort| match &mut io_port.peer_kind {
            PeerKind::Thread(cross_link) => cross_link.check().0 != Time::NEVER,
            _ => false,
        };
        if self.io_ports[self.cross_links.clone()].iter_mut().any(holds_time_bound)
            || !self.io_ports[..self.cross_links.end].iter_mut().all(|own| own.socket.0.may_sleep())
        {
            return std::thread::yield_now();
        }
        self.publish_time_bound(Time::NEVER);
        if std::mem::take(&mut self.wants_core_wait) {
            self.core_wait = CoreWait::new();
        }
        self.count_busy_time(wall);
        self.sleeper.sleep(longest);
        let woke = self.clock.wall();
        self.turned_at = woke;
        self.publish_time_bound(self.clock.fabric(woke));
        // Frames are taken to have waited for as long as we overslept, or were awake without a core.
        let roused = woke - self.core_wait.as_mut().map_or(Time::ZERO, CoreWait::take);
        let outer = &mut self.io_ports[..self.cross_links.start];
        outer.iter_mut().for_each(|io_port| io_port.empty_at = roused.clamp(wall, wall + longest));
    }

    /// Adds what the kernel has dropped at the sockets.
    pub(super) fn add_kernel_drops(&mut self, drops: &mut Drops) {
        let all = self.io_ports.iter_mut().flat_map(IoPort::dropped);
        all.for_each(|(reason, count)| drops[reason] += count);
        let excused = self.lost_to_carrier.min(drops[DropReason::KernelRing]);
        drops[DropReason::KernelRing] -= excused;
        drops[DropReason::LinkDown] += excused;
    }

    /// Closes the sockets before the pool is dropped, since some of them use its memory.
    pub(super) fn close(self) {
        drop(self.sleeper);
        Socket::close_all(self.io_ports.into_iter().map(|io_port| io_port.socket).collect());
    }
}

/// Reads an I/O port whose peer is in this thread, and returns whether the port still expects frames.
#[inline]
fn receive_from_here(io_port: &mut IoPort, shard: &mut Shard, index: usize, wall: Time) -> bool {
    let (received, frames) = io_port.receive_expected(shard, index);
    frames.into_iter().for_each(|frames| shard.inject(Time::ZERO, index, frames));
    io_port.expectation.settle(wall, received);
    io_port.expectation.frames() > 0
}
