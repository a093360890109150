//! One turn of the loop that each thread of the live engine runs. [`Poller::turn`] names its stages.

mod carrier;
mod in_step;
mod timekeeping;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant, SystemTime};

use xorfabric_proto::table::{ENGINE_STEP, LONGEST_CATCH_UP};
use xorfabric_proto::wire::hello::Hello;
use xorfabric_proto::wire::{offload, own};
use xorfabric_proto::{NodeId, PortId, Time};

use super::clock::Clock;
use super::exit::{Exit, Far};
use super::sleep::{CoreWait, Sleeper};
use super::stewardship::Wake;
use super::team::Teammate;
use super::timing::StallLog;
use crate::counters::{DropReason, Drops};
use crate::engine::capture::Tap;
use crate::engine::network::{Network, Output};
use crate::measure::Recorder;
use crate::pool::Batch;
use crate::port::{BATCH, Rings, Socket};

/// How often the sockets on which nothing is expected are read.
const SWEEP_EVERY: Time = Time::millis(1);
/// In place of [`ENGINE_STEP`] where no frame passes through the kernel from one node to another.
/// It only bounds how long sockets go unread.
const LONG_STEP: Time = Time::micros(250);
/// The most that a router that stands alone replays if it obeys pauses. In more, one that it has
/// just seen refreshed could run out.
const PAUSED_CATCH_UP: Time = Time::micros(500);
/// The engine spins for this long after any work, and when an event is nearer than this.
const SPIN: Time = Time::micros(200);
/// For this long after any work, and throughout a run, the engine wakes every
/// [`SPIN`]. It cannot see how long a frame took to wake it, so that is the most it can miss.
const ALERT: Time = Time::millis(2);
const LONGEST_SLEEP: Time = Time::millis(100);
/// A sleep overshoots, so it ends this much before the next event.
const WAKE_EARLY: Time = Time::micros(60);
const PREFAULTED_FRAMES: usize = 8192;
/// Of so many hellos, one crosses its veth in any case.
const HELLOS_PER_CROSSING: usize = 16;

pub(super) struct Poller {
    pub(super) network: Network,
    /// Those that lead outside come first, then those to other threads.
    pub(super) exits: Vec<Exit>,
    lateness: Recorder,
    pub(super) stalls: StallLog,
    /// When the traffic of a run starts, on the wall clock. It is `None` in a fabric that stays up.
    run_start: Option<Time>,
    /// The time spent in turns that had work, while lateness was recorded.
    busy: Time,
    /// When the current turn began, or the last sleep ended.
    turned_at: Time,
    /// Whether it never sleeps.
    is_busy: bool,
    /// Whether its one node is a router that stands alone.
    stands_alone: bool,
    /// If its router is a process of its own in a fabric: the time that it has skipped while lateness was recorded.
    skipped: Option<Time>,
    /// For a thread whose sleeps are long, while lateness is recorded.
    core_wait: Option<CoreWait>,
    /// Whether the thread is to open `core_wait` before its next sleep. No other thread can do that for it.
    wants_core_wait: bool,
    pub(super) is_stopped: bool,
    clock: Clock,
    step: Time,
    crossings: Range<usize>,
    /// `None` for a thread that is alone.
    teammate: Option<Teammate>,
    /// Whether it waits for another thread.
    is_held: bool,
    sleeper: Sleeper,
    to_flush: Vec<usize>,
    /// Exits that expect frames from this thread.
    awaited: Vec<usize>,
    /// Exits that could not send all.
    behind: Vec<usize>,
    /// When frames of this turn were due, on the wall clock, and how many.
    sent_due: Vec<(Time, usize)>,
    /// The time of the wall clock from which lateness is recorded.
    watched_from: Time,
    /// How far the clock had slipped by then.
    slipped_before: Time,
    sweep_at: Time,
    worked_at: Time,
    /// Wakes the steward, and whether it has been rung since the steward last looked.
    bell: Option<Sender<Wake>>,
    has_rung: bool,
    /// The ports whose links have no carrier, with their exits.
    cut: Vec<((NodeId, PortId), usize)>,
    /// Frames that the kernel has lost because a link had no carrier.
    lost_to_carrier: u64,
}

impl Poller {
    pub(super) fn new(
        mut network: Network,
        exits: Vec<Exit>,
        clock: Clock,
        teammate: Option<Teammate>,
        doorbell: &OwnedFd,
    ) -> io::Result<Self> {
        let unannounced = exits.iter().take_while(|exit| !matches!(exit.far, Far::Here(_)));
        let descriptors: Vec<_> =
            unannounced.clone().flat_map(|exit| exit.socket.0.descriptors()).collect();
        let outside = exits.iter().take_while(|exit| matches!(exit.far, Far::Outside)).count();
        network.env.pool.prefault(PREFAULTED_FRAMES);
        Ok(Self {
            sleeper: Sleeper::new(doorbell, &descriptors)?,
            crossings: outside..unannounced.count(),
            step: if exits.len() > outside { ENGINE_STEP } else { LONG_STEP },
            to_flush: Vec::with_capacity(exits.len()),
            awaited: Vec::with_capacity(exits.len()),
            behind: Vec::with_capacity(exits.len()),
            sent_due: Vec::with_capacity(exits.len() * BATCH),
            network,
            exits,
            lateness: Recorder::fine(),
            stalls: StallLog::default(),
            run_start: None,
            busy: Time::ZERO,
            turned_at: Time::ZERO,
            is_busy: false,
            stands_alone: false,
            skipped: None,
            core_wait: None,
            wants_core_wait: false,
            is_stopped: false,
            clock,
            teammate,
            is_held: false,
            watched_from: Time::NEVER,
            slipped_before: Time::ZERO,
            sweep_at: Time::ZERO,
            worked_at: Time::ZERO,
            bell: None,
            has_rung: false,
            cut: Vec::new(),
            lost_to_carrier: 0,
        })
    }

    /// Lets it ring `bell` when the health of a link changes.
    pub(super) fn reporting_to(self, bell: Sender<Wake>) -> Self {
        Self { bell: Some(bell), ..self }
    }

    /// The steward is about to take the news.
    pub(super) fn listen_again(&mut self) {
        self.has_rung = false;
    }

    /// Suits it to a router that stands alone.
    pub(super) fn stand_alone(mut self, is_busy: bool) -> Self {
        if !self.network.common.lossless.is_empty() {
            self.clock.longest_catch_up = PAUSED_CATCH_UP;
        }
        Self { step: Time::LONGEST, stands_alone: true, is_busy, ..self }
    }

    /// Suits it to one router of a fabric, whose others are other processes. Its clock must be the machine's.
    pub(super) fn apart(self, is_busy: bool) -> Self {
        Self { skipped: Some(Time::ZERO), is_busy, ..self }
    }

    /// Whether its router is a process of its own in a fabric.
    fn is_member(&self) -> bool {
        self.skipped.is_some()
    }

    /// The exits that lead to hosts, or out of the process.
    fn outer_exits(&self) -> Range<usize> {
        0..self.crossings.start
    }

    pub(super) fn turn(&mut self) {
        let wall = self.clock.wall();
        self.count_busy_time(wall);
        if self.stands_alone && self.network.next_event() + SPIN < self.clock.fabric(wall) {
            // After a stall, the frames that came meanwhile go before any timer that they would reset.
            self.outer_exits().for_each(|exit| self.receive_from_outside(exit, wall));
        }
        // A pause that the kernel still carries must not be overtaken by the fabric's clock.
        while self.awaited.is_empty() {
            let (from, has_more) = self.run_nodes(wall);
            self.flush(from);
            if !has_more {
                break;
            }
        }
        self.receive_awaited(wall);
        if self.teammate.is_some() {
            self.receive_from_threads(wall);
        }
        self.outer_exits().for_each(|exit| self.receive_from_outside(exit, wall));
        let (exits, network) = (&mut self.exits, &mut self.network);
        self.behind.retain(|&index| exits[index].retry(network, index, wall));
        if wall >= self.sweep_at {
            self.sweep(wall);
        }
        if self.network.env.news_at != Time::NEVER && !std::mem::replace(&mut self.has_rung, true) {
            // Without a steward, the engine is stopping.
            self.bell.iter().for_each(|bell| drop(bell.send(Wake::News)));
        }
    }

    /// Runs the nodes up to the wall clock, but for no more than one step, and gives their frames
    /// to the sockets. A frame that comes back through a socket is so at most one step late. Gives
    /// the time at which the step began, and whether it was cut short for a socket to be flushed.
    #[inline]
    fn run_nodes(&mut self, wall: Time) -> (Time, bool) {
        let (mut oldest, slipped) =
            (self.network.next_event().max(self.network.env.now), self.clock.slipped());
        if let Some(skipped) = &mut self.skipped
            && oldest + LONGEST_CATCH_UP < wall
        {
            *skipped += wall - LONGEST_CATCH_UP - oldest.max(self.watched_from);
            oldest = wall - LONGEST_CATCH_UP;
            self.network.env.now = oldest;
        }
        self.clock.limit_lag(wall, oldest);
        if wall < self.watched_from {
            self.slipped_before = self.clock.slipped();
        }
        let mut horizon =
            self.clock.fabric(wall).min(oldest + self.step).min(self.network.chronicle.due);
        // Hellos alone are no reason to stay alert.
        if oldest <= horizon && (wall - self.worked_at < ALERT || !self.network.is_empty()) {
            self.worked_at = wall;
        }
        if self.teammate.is_some() {
            let Some(limit) = self.limit(wall) else { return (oldest, false) };
            self.is_held = limit < oldest.min(horizon);
            horizon = horizon.min(limit);
        }
        while let Some(Output { exit: index, frames }) = self.network.advance(horizon) {
            let is_hello = !self.stands_alone && self.starts_with_hello(&frames);
            if is_hello && let Some(peer) = self.short_cut(index) {
                self.network.inject(Time::ZERO, peer, frames);
                continue;
            }
            let exit = &mut self.exits[index];
            let taken = exit.send(&mut self.network, index, frames);
            if exit.unflushed == 0 && !self.to_flush.contains(&index) {
                self.to_flush.push(index);
            }
            exit.unflushed += taken;
            if self.watched_from != Time::NEVER && !is_hello {
                self.sent_due.push((self.network.env.now + slipped, taken));
            }
            // A router that stands alone waits until these have really left. So its queues show how
            // fast it can send, and it hears of a pause before it sends more.
            if exit.unflushed >= BATCH {
                if !self.stands_alone {
                    return (oldest, true);
                }
                self.network.hold(index, Time::NEVER);
            }
        }
        if self.network.chronicle.due <= self.network.env.now {
            self.network.turn_page();
        }
        (oldest, false)
    }

    #[inline]
    fn starts_with_hello(&self, frames: &Batch) -> bool {
        let first = frames.iter(&self.network.env.pool).next();
        first.and_then(own::link_message).and_then(Hello::parse).is_some()
    }

    /// Returns the exit at which a hello for exit `index` may come in without crossing its veth.
    ///
    /// Sending every link's hellos would keep an idle engine busy, and make a busy one late. Within one
    /// thread the engine sees whether each frame has crossed, so hellos need to only now and then, and
    /// from the first frame that has not.
    #[inline]
    fn short_cut(&mut self, index: usize) -> Option<usize> {
        let Far::Here(peer) = self.exits[index].far else { return None };
        let is_sound = self.exits[peer].expectation.is_met();
        let exit = &mut self.exits[index];
        exit.hellos = (exit.hellos + 1) % HELLOS_PER_CROSSING;
        (is_sound && exit.unflushed == 0 && exit.hellos != index % HELLOS_PER_CROSSING)
            .then_some(peer)
    }

    /// Makes the kernel send what the sockets were given, in a step that began at `from`.
    #[inline]
    fn flush(&mut self, from: Time) {
        for index in self.to_flush.drain(..) {
            let exit = &mut self.exits[index];
            let given = std::mem::take(&mut exit.unflushed);
            if let Far::Thread(crossing) = &mut exit.far {
                crossing.announce(given, [from, self.network.env.now]);
            }
            let refused = exit.socket.0.flush(&mut self.network.env.pool).refused;
            if refused > 0 && self.network.is_closed(index) {
                exit.excused += refused as u64;
            }
            if given >= BATCH && self.stands_alone {
                exit.release(&mut self.network, index, self.clock.fabric(self.clock.wall()));
            }
            if exit.is_behind() && !self.behind.contains(&index) {
                self.behind.push(index);
            }
            if let (&Far::Here(peer), 1..) = (&exit.far, given) {
                self.exits[peer].expectation.add(given.saturating_sub(refused));
                self.exits[peer].expectation.add_refused(refused);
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
        let (exits, network) = (&mut self.exits, &mut self.network);
        self.awaited.retain(|&index| receive_from_here(&mut exits[index], network, index, wall));
    }

    /// Frames from outside enter at the time of the wall clock, even while the fabric is behind it.
    /// If they entered earlier, they could cross a link in less than its delay. A router that stands
    /// alone has no such link, and takes them before anything that is overdue.
    #[inline]
    fn receive_from_outside(&mut self, index: usize, turn_started: Time) {
        let (received, frames) = self.exits[index].receive(&mut self.network, index);
        if let Some(frames) = frames {
            self.worked_at = self.clock.wall();
            if self.watched_from != Time::NEVER
                && (received > 1 || !self.starts_with_hello(&frames))
            {
                self.record_lateness(self.exits[index].empty_at, self.worked_at, received);
            }
            let exit = &mut self.exits[index];
            if self.stands_alone && !exit.saw_unfinished {
                let first = frames.iter(&self.network.env.pool).next();
                exit.saw_unfinished = first.is_some_and(offload::is_unfinished);
            }
            let latest = if self.stands_alone { self.network.next_event() } else { Time::NEVER };
            self.network.inject(self.clock.entry(self.worked_at, latest), index, frames);
        }
        if received < BATCH {
            self.exits[index].empty_at = turn_started;
        }
    }

    /// The rare work: frames that no router of ours announced, and sockets that seem to be down.
    fn sweep(&mut self, wall: Time) {
        self.sweep_at = wall + SWEEP_EVERY;
        for (index, exit) in self.exits.iter_mut().enumerate() {
            if index >= self.crossings.end {
                receive_from_here(exit, &mut self.network, index, wall);
            }
            if exit.retry(&mut self.network, index, wall) && !self.behind.contains(&index) {
                self.behind.push(index);
            }
        }
        self.blame_carriers();
        self.network.taps.retain(Tap::has_reader);
        self.network.publish(1);
    }

    /// Sleeps if there is time to.
    #[inline]
    pub(super) fn rest(&mut self) {
        if !self.awaited.is_empty() || self.is_held {
            // The kernel may need this core to deliver them, or the other thread to go on.
            return std::thread::yield_now();
        }
        // Without a new reading of the clock, a busy engine is one call quicker in each turn.
        let next = self.network.next_event();
        if self.is_busy || !self.behind.is_empty() || next <= self.clock.fabric(self.worked_at) {
            return;
        }
        let wall = self.clock.wall();
        let (idle, free) = (wall - self.worked_at, next - self.clock.fabric(wall));
        if self.is_member() {
            // Spinning would keep the core from the very router that the next frame is to come from.
            if free > Time::ZERO {
                self.sleep(wall, free.min(LONGEST_SLEEP));
            }
        } else if idle >= SPIN && free >= SPIN {
            let alert = idle < ALERT || self.run_start.is_some();
            self.sleep(wall, (free - WAKE_EARLY).min(if alert { SPIN } else { LONGEST_SLEEP }));
        } else if self.teammate.is_some() {
            std::thread::yield_now();
        }
    }

    fn sleep(&mut self, wall: Time, longest: Time) {
        // Only a thread that is awake lets frames in from outside. One whose frames are unread
        // must stay awake, to raise its floor once they are.
        let holds_floor = |exit: &mut Exit| match &mut exit.far {
            Far::Thread(crossing) => crossing.check().0 != Time::NEVER,
            _ => false,
        };
        if self.exits[self.crossings.clone()].iter_mut().any(holds_floor) {
            return std::thread::yield_now();
        }
        self.publish_floor(Time::NEVER);
        if std::mem::take(&mut self.wants_core_wait) {
            self.core_wait = CoreWait::new();
        }
        self.count_busy_time(wall);
        self.sleeper.sleep(longest);
        let woke = self.clock.wall();
        self.turned_at = woke;
        self.publish_floor(self.clock.fabric(woke));
        // Frames are taken to have waited for as long as we overslept, or were awake without a core.
        let roused = woke - self.core_wait.as_mut().map_or(Time::ZERO, CoreWait::take);
        let outer = &mut self.exits[..self.crossings.start];
        outer.iter_mut().for_each(|exit| exit.empty_at = roused.clamp(wall, wall + longest));
    }

    /// Whether it holds no frame, and waits for none.
    pub(super) fn is_empty(&self) -> bool {
        self.exits.iter().all(|exit| exit.expectation.frames() == 0) && self.network.is_empty()
    }

    /// Adds what the kernel has dropped at the sockets.
    pub(super) fn add_kernel_drops(&mut self, drops: &mut Drops) {
        let all = self.exits.iter_mut().flat_map(Exit::dropped);
        all.for_each(|(reason, count)| drops[reason] += count);
        let excused = self.lost_to_carrier.min(drops[DropReason::KernelRing]);
        drops[DropReason::KernelRing] -= excused;
        drops[DropReason::LinkDown] += excused;
    }

    /// What the fabric's clock reads at `instant`, unless it slips.
    pub(super) fn fabric_time(&self, instant: Instant) -> Time {
        self.clock.fabric(self.clock.wall_at(instant))
    }

    /// When the fabric's clock read zero, if it had never slipped.
    pub(super) fn epoch(&self) -> SystemTime {
        SystemTime::now() - Duration::from(self.clock.fabric(self.clock.wall()))
    }

    /// Stops forwarding for good.
    pub(super) fn stop(&mut self) {
        self.is_stopped = true;
        self.network.close_outlets();
        // What still lies in the sockets is inside the fabric too. No ring holds more batches.
        for (index, exit) in self.exits.iter_mut().enumerate() {
            for _ in 0..1024 {
                let (1.., frames) = exit.receive(&mut self.network, index) else { break };
                frames
                    .into_iter()
                    .for_each(|frames| self.network.inject(Time::ZERO, index, frames));
            }
        }
    }

    /// Closes the sockets, before the pool goes in which some of them work.
    pub(super) fn close(self) {
        drop(self.sleeper);
        Socket::close_all(self.exits.into_iter().map(|exit| exit.socket).collect());
    }
}

/// Gives whether the exit still expects frames.
#[inline]
fn receive_from_here(exit: &mut Exit, network: &mut Network, index: usize, wall: Time) -> bool {
    let (received, frames) = exit.receive_expected(network, index);
    frames.into_iter().for_each(|frames| network.inject(Time::ZERO, index, frames));
    exit.expectation.settle(wall, received);
    exit.expectation.frames() > 0
}
