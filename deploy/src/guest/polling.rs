//! Makes a guest's system calls take virtual time: all of them if the scenario gives a cost, and polls in any case.
//!
//! A program that polls without waiting would stop the guest's clock. So a seccomp filter hands such calls to a thread of
//! init, which holds each for a moment. The moment grows while the program finds nothing to do, and any packet ends it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, eth, sockopt};

use super::filter::{self, ALLOW, NOTIFY, When};
use super::sys;

/// The virtual time that User-Mode Linux takes for a read of the clock, and for a system call that fails.
pub(super) const CLOCK_READ: Duration = Duration::from_nanos(256);
const FAILED_CALL: Duration = Duration::from_micros(1);

/// A poll is held for the time that its thread has been polling, divided by this. That is how late it may see anything
/// but a packet.
pub(super) const LATENESS: u32 = 100;
const LONGEST_HOLD: Duration = Duration::from_micros(100);
/// A thread that has not polled for this long has slept, or has done something else.
const LONGEST_GAP: Duration = Duration::from_micros(20);

/// A timeout in a program's memory is read only for one call in so many, unless its thread is polling. A loop is caught
/// all the same, and a program that does wait is slowed down less.
const INSPECT_EVERY: u32 = 4;

/// When a system call returns without waiting.
#[derive(Clone, Copy)]
enum Returns {
    Always,
    /// If the argument at this position is 0.
    IfZero(u32),
    /// If the argument at this position points at a time of 0.
    IfNoTime(u32),
    /// If the argument at this position has `WNOHANG`.
    IfNoHang(u32),
}

/// `poll`, `select`, `sched_yield`, `wait4`, `epoll_wait`, `waitid`, `pselect6`, `ppoll`, `epoll_pwait` and
/// `epoll_pwait2`, by their numbers.
const POLLS: [(u32, Returns); 10] = [
    (7, Returns::IfZero(2)),
    (23, Returns::IfNoTime(4)),
    (24, Returns::Always),
    (61, Returns::IfNoHang(2)),
    (232, Returns::IfZero(3)),
    (247, Returns::IfNoHang(3)),
    (270, Returns::IfNoTime(4)),
    (271, Returns::IfNoTime(2)),
    (281, Returns::IfZero(3)),
    (441, Returns::IfNoTime(3)),
];

/// `gettimeofday`, `time` and `clock_gettime`. They have no cost, since on a real host they are no system calls.
const CLOCKS: [u32; 3] = [96, 201, 228];

/// A thread that keeps polling.
struct Poller {
    since: Instant,
    /// When its latest poll was let go, or will be.
    until: Instant,
    /// The id of the poll that is being held.
    held: Option<u64>,
}

/// The seccomp supervisor of one thread, and of all threads and programs that this starts.
pub struct Polling {
    listener: OwnedFd,
    cost: Duration,
    /// The part of the cost that has not been spent yet, since it is less than a read of the clock.
    owed: Duration,
    pollers: BTreeMap<u32, Poller>,
    /// For each thread, the number of its calls whose timeout has not been read since one last was.
    uninspected: BTreeMap<u32, u32>,
    /// A socket that is readable once a packet has come or gone. It is opened when a poll is first held.
    packets: Option<OwnedFd>,
}

impl Polling {
    /// Filters the calling thread's system calls, each of which is to `cost` so much. The first call that is caught
    /// waits for another thread to [serve](Self::serve) it.
    pub fn install(cost: Duration) -> io::Result<Self> {
        let rule = |(number, returns)| match returns {
            Returns::Always => (number, When::Always, NOTIFY),
            Returns::IfZero(at) => (number, When::IsZero(at), NOTIFY),
            Returns::IfNoTime(at) => (number, When::HasBits(at, u32::MAX), NOTIFY),
            Returns::IfNoHang(at) => (number, When::HasBits(at, libc::WNOHANG as u32), NOTIFY),
        };
        let clocks = CLOCKS.map(|number| (number, When::Always, ALLOW));
        let filter = filter::compile(
            &[&POLLS.map(rule)[..], &clocks].concat(),
            if cost.is_zero() { ALLOW } else { NOTIFY },
        );
        let listener = sys::listen(&filter)?;
        Ok(Self {
            listener,
            cost,
            owed: Duration::ZERO,
            pollers: BTreeMap::new(),
            uninspected: BTreeMap::new(),
            packets: None,
        })
    }

    /// Serves the filter for good. The calling thread must run before all that are filtered.
    pub fn serve(mut self) -> io::Result<()> {
        loop {
            while self.hold()? {}
            // This fails if the calling thread has been killed meanwhile.
            let Ok(call) = sys::next_notification(&self.listener) else { continue };
            self.spend();
            if !self.is_poll(&call) || !self.begin_hold(&call)? {
                sys::release(&self.listener, call.id);
            }
        }
    }

    /// Keeps the guest's one CPU busy for the cost of a call.
    fn spend(&mut self) {
        self.owed += self.cost;
        while self.owed >= CLOCK_READ {
            if self.owed >= FAILED_CALL {
                // A listener cannot be synced.
                let _ = rustix::fs::fsync(&self.listener);
                self.owed -= FAILED_CALL;
            } else {
                std::hint::black_box(Instant::now());
                self.owed -= CLOCK_READ;
            }
        }
    }

    /// Returns whether the poll of this `call` is held. A thread's first poll costs only a read of the clock.
    fn begin_hold(&mut self, call: &libc::seccomp_notif) -> io::Result<bool> {
        let now = Instant::now();
        self.pollers.retain(|_, poller| poller.held.is_some() || now < poller.until + LONGEST_GAP);
        let Some(poller) = self.pollers.get_mut(&call.pid) else {
            self.pollers.insert(call.pid, Poller { since: now, until: now, held: None });
            return Ok(false);
        };
        poller.until = now + ((now - poller.since) / LATENESS).min(LONGEST_HOLD);
        poller.held = Some(call.id);
        if self.packets.is_none() {
            let (family, flags) = (AddressFamily::PACKET, SocketFlags::CLOEXEC);
            let socket = rustix::net::socket_with(family, SocketType::RAW, flags, Some(eth::ALL))?;
            sockopt::set_socket_recv_buffer_size(&socket, 0)?;
            self.packets = Some(socket);
        }
        Ok(true)
    }

    /// Sleeps while polls are held, and lets go those whose time has come. Returns `false` when no poll is held,
    /// or a new call waits.
    fn hold(&mut self) -> io::Result<bool> {
        let held = self.pollers.values().filter(|poller| poller.held.is_some());
        let Some((until, packets)) =
            held.map(|poller| poller.until).min().zip(self.packets.as_ref())
        else {
            return Ok(false);
        };
        // Even the shortest hold is a sleep, so that the guest's other threads run.
        let sleep = until.saturating_duration_since(Instant::now()).max(FAILED_CALL);
        let mut both =
            [PollFd::new(&self.listener, PollFlags::IN), PollFd::new(packets, PollFlags::IN)];
        poll(&mut both, Timespec::try_from(sleep).ok().as_ref())?;
        let [has_call, has_packet] = both.map(|one| !one.revents().is_empty());
        let now = Instant::now();
        for poller in self.pollers.values_mut().filter(|poller| has_packet || poller.until <= now) {
            if let Some(id) = poller.held.take() {
                sys::release(&self.listener, id);
                poller.until = now;
            }
        }
        if has_packet {
            self.pollers.clear();
            // A read that found nothing would fail, and take time.
            while poll(&mut [PollFd::new(packets, PollFlags::IN)], Some(&Timespec::default()))? > 0
            {
                rustix::net::recv(packets, &mut [0; 1], RecvFlags::DONTWAIT)?;
            }
        }
        Ok(!has_call)
    }

    fn is_poll(&mut self, call: &libc::seccomp_notif) -> bool {
        let argument = |at: u32| call.data.args[at as usize];
        match POLLS
            .iter()
            .find(|(number, _)| *number as i32 == call.data.nr)
            .map(|(_, returns)| *returns)
        {
            None => false,
            Some(Returns::Always) => true,
            Some(Returns::IfZero(at)) => argument(at) as u32 == 0,
            Some(Returns::IfNoHang(at)) => argument(at) & libc::WNOHANG as u64 != 0,
            Some(Returns::IfNoTime(at)) => {
                let skipped = self.uninspected.entry(call.pid).or_default();
                *skipped = (*skipped + 1) % INSPECT_EVERY;
                (*skipped == 0 || self.pollers.contains_key(&call.pid))
                    && argument(at) != 0
                    && sys::read_memory(call.pid as i32, argument(at)) == Some([0; 16])
            }
        }
    }
}
