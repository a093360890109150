//! A thread that does the kernel's share of the work for some of an agent's ports, which is most of it.
//!
//! The router itself stays on one thread, so its queues, pauses and INT are as without relays. A pipe for each port
//! keeps the order of its link.

use std::io;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{Builder, JoinHandle};

use xorfabric_proto::Time;

use super::clock::Clock;
use super::sleep::{CoreWait, Sleeper, doorbell, pin_to, ring};
use crate::counters::{DropReason, Drops};
use crate::pool::{Batch, Pool};
use crate::port::{AnySocket, BATCH, Intake, Relayed, Rings, Socket};

/// The frames of one port that can be in a relay: a read and a burst of segments each way, and what a socket keeps.
const FRAMES_PER_PORT: usize = 16 * BATCH;
/// How often the drops of the sockets are read, and the longest sleep.
const LOOK_EVERY: Time = Time::millis(10);
/// How soon a socket or a pipe that was full is tried again.
const RETRY_IN: Time = Time::micros(50);
/// The engine is told of a turn that ends this long after its frames may have come.
const LATE: Time = Time::micros(100);

/// What a relay tells its engine.
pub(super) enum Notice {
    /// It has held up frames: when they may have come, when it was done with them, and their number.
    Delay(Time, Time, usize),
    /// It has dropped frames as they came in.
    Drops(Box<Drops>),
}

/// A running relay. Dropping it ends its thread, and closes its sockets.
pub(super) struct Relay {
    pub(super) notices: Receiver<Notice>,
    is_stopped: Arc<AtomicBool>,
    doorbell: OwnedFd,
    thread: Option<JoinHandle<()>>,
}

/// One port: its socket and its pipe, each with the frames that it has yet to take.
struct Crossing {
    ends: [AnySocket; 2],
    waiting: [Batch; 2],
    drops: Drops,
}

impl Relay {
    /// Takes over the `sockets` on a thread with these `cores`, and leaves pipes in their place. Frames have up to
    /// `max_frame` bytes. The thread never sleeps if it `is_busy`.
    pub(super) fn start<'a>(
        sockets: impl Iterator<Item = &'a mut Socket>,
        max_frame: usize,
        cores: &[usize],
        is_busy: bool,
    ) -> io::Result<Self> {
        let mut crossings = Vec::new();
        for socket in sockets {
            let [near, far] = Relayed::pair()?;
            let ends = [std::mem::replace(&mut socket.0, near.into()), far.into()];
            crossings.push(Crossing { ends, waiting: Default::default(), drops: Drops::default() });
        }
        let (doorbell, is_stopped) = (doorbell()?, Arc::<AtomicBool>::default());
        let descriptors: Vec<_> =
            crossings.iter().flat_map(|own| &own.ends).flat_map(Rings::descriptors).collect();
        let (report, notices) = mpsc::sync_channel(4096);
        let mut work = Work {
            sleeper: Sleeper::new(&doorbell, &descriptors)?,
            pool: Pool::new(crossings.len() * FRAMES_PER_PORT, 0, max_frame)?,
            crossings,
            max_frame,
            report,
        };
        let (cores, own_stop, (pinned, outcome)) =
            (cores.to_vec(), is_stopped.clone(), mpsc::channel());
        let thread = Builder::new().name("relay".into()).spawn(move || {
            drop(pinned.send(if cores.is_empty() { Ok(()) } else { pin_to(&cores) }));
            work.run(&own_stop, is_busy);
        })?;
        let relay = Self { notices, is_stopped, doorbell, thread: Some(thread) };
        outcome.recv().map_err(io::Error::other)?.map(|()| relay)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
        ring(&self.doorbell);
        // A panic of the thread has been printed.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// What a relay's thread works on.
struct Work {
    sleeper: Sleeper,
    crossings: Vec<Crossing>,
    pool: Pool,
    max_frame: usize,
    report: SyncSender<Notice>,
}

impl Work {
    fn run(&mut self, is_stopped: &AtomicBool, is_busy: bool) {
        // If this call fails, retries only come later.
        let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1));
        let (clock, mut core_wait) = (Clock::of_machine(), CoreWait::new());
        let (mut empty_at, mut look_at) = (clock.wall(), Time::ZERO);
        while !is_stopped.load(Relaxed) {
            let started = clock.wall();
            let moved =
                self.crossings.iter_mut().map(|own| own.turn(&mut self.pool, self.max_frame)).sum();
            let now = clock.wall();
            if moved > 0 && now - empty_at > LATE {
                // An engine that does not read these is stalled itself, and says so.
                let _ = self.report.try_send(Notice::Delay(empty_at, now, moved));
            }
            empty_at = started;
            if now >= look_at {
                look_at = now + LOOK_EVERY;
                for crossing in &mut self.crossings {
                    crossing.tell_drops();
                    if crossing.drops.total() > 0
                        && self
                            .report
                            .try_send(Notice::Drops(Box::new(crossing.drops.clone())))
                            .is_ok()
                    {
                        crossing.drops = Drops::default();
                    }
                }
            }
            if moved > 0 || is_busy {
                continue;
            } else if self.crossings.iter().any(Crossing::is_behind) {
                std::thread::sleep(RETRY_IN.into());
            } else if self.crossings.iter_mut().flat_map(|own| &mut own.ends).all(Rings::may_sleep)
            {
                self.sleeper.sleep(LOOK_EVERY);
                empty_at =
                    (clock.wall() - core_wait.as_mut().map_or(Time::ZERO, CoreWait::take)).max(now);
            }
        }
    }
}

impl Crossing {
    /// Moves a batch each way, and returns the number of frames moved.
    fn turn(&mut self, pool: &mut Pool, max_frame: usize) -> usize {
        let mut moved = self.pass_urgent(pool, max_frame);
        for (from, to) in [(0, 1), (1, 0)] {
            let waiting = &mut self.waiting[to];
            if waiting.is_empty() {
                let mut intake = Intake::new(pool, &mut self.drops, max_frame, 0);
                self.ends[from].receive(&mut intake);
                *waiting = intake.finish().unwrap_or_default();
            }
            while let Some(frame) = waiting.pop(pool) {
                if let Err(frame) = self.ends[to].send(pool, frame) {
                    waiting.push_front(pool, frame);
                    break;
                }
                moved += 1;
            }
            if self.ends[to].flush(pool).refused > 0 {
                self.tell_drops();
            }
        }
        moved
    }

    /// Gives the socket the engine's pauses and hellos, ahead of the frames that wait. Returns their number.
    fn pass_urgent(&mut self, pool: &mut Pool, max_frame: usize) -> usize {
        let [socket, AnySocket::Relayed(pipes)] = &mut self.ends else { return 0 };
        let mut intake = Intake::new(pool, &mut self.drops, max_frame, 0);
        let count = pipes.urgent.receive(&mut intake);
        let mut frames = intake.finish().unwrap_or_default();
        while let Some(frame) = frames.pop(pool) {
            if let Err(frame) = socket.send_urgent(pool, frame) {
                self.drops[DropReason::ControlLoss] += 1;
                pool.free(frame);
            }
        }
        count
    }

    fn is_behind(&self) -> bool {
        self.ends[0].has_unsent() || self.waiting.iter().any(|frames| !frames.is_empty())
    }

    fn tell_drops(&mut self) {
        if let [socket, AnySocket::Relayed(pipes)] = &mut self.ends {
            pipes.tell(socket.dropped());
        }
    }
}
