//! How an idle engine waits for a frame or a command.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use smallvec::SmallVec;
use xorfabric_proto::Time;

/// The most sockets that are watched only during a sleep. A socket that is always watched makes the kernel announce its
/// every frame, but naming many sockets for each sleep would cost more.
const FEW: usize = 16;

/// Returns a descriptor by which other threads wake a [`Sleeper`].
pub(super) fn doorbell() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

pub(super) fn ring(doorbell: &OwnedFd) {
    // Only a full counter makes this fail, and then the bell is ringing already.
    let _ = rustix::io::write(doorbell, &1u64.to_ne_bytes());
}

pub(super) struct Sleeper {
    doorbell: OwnedFd,
    sockets: Vec<OwnedFd>,
    /// The epoll instance that replaces `sockets` if there are more than [`FEW`].
    epoll: Option<OwnedFd>,
}

impl Sleeper {
    pub(super) fn new(doorbell: &OwnedFd, sockets: &[BorrowedFd]) -> io::Result<Self> {
        let doorbell = doorbell.try_clone()?;
        if sockets.len() <= FEW {
            let sockets = sockets.iter().map(BorrowedFd::try_clone_to_owned);
            return Ok(Self { doorbell, sockets: sockets.collect::<Result<_, _>>()?, epoll: None });
        }
        // Edge-triggered, so that a socket with a lasting error cannot keep the engine awake.
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let edge = epoll::EventFlags::IN | epoll::EventFlags::ET;
        for socket in sockets {
            epoll::add(&epoll, socket, epoll::EventData::new_u64(0), edge)?;
        }
        Ok(Self { doorbell, sockets: Vec::new(), epoll: Some(epoll) })
    }

    /// Sleeps for at most `longest`. Whatever ends the sleep, a signal too, the engine's next turn finds out what there
    /// is to do.
    pub(super) fn sleep(&self, longest: Time) {
        let all = [&self.doorbell].into_iter().chain(&self.sockets).chain(&self.epoll);
        let mut watched: SmallVec<[_; FEW + 1]> =
            all.map(|descriptor| PollFd::new(descriptor, PollFlags::IN)).collect();
        let timeout = Timespec { tv_sec: 0, tv_nsec: longest.as_nanos() as _ };
        if rustix::event::poll(&mut watched, Some(&timeout)).unwrap_or(0) == 0 {
            return;
        }
        if !watched[0].revents().is_empty() {
            let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
        }
        // An interface that has gone down leaves an error, which would end every sleep until read.
        for socket in watched.iter().filter(|one| one.revents().contains(PollFlags::ERR)) {
            let _ = rustix::net::sockopt::socket_error(socket.as_fd());
        }
        if let Some(epoll) = &self.epoll {
            let _ =
                epoll::wait(epoll, &mut [MaybeUninit::uninit(); 64], Some(&Timespec::default()));
        }
    }
}

/// How long a thread has waited for a core, by the second field of the kernel's `schedstat`.
pub(super) struct CoreWait {
    file: File,
    total: Time,
}

impl CoreWait {
    /// Starts measuring the calling thread. Returns `None` if the kernel keeps no such count.
    pub(super) fn new() -> Option<Self> {
        Self::of(File::open("/proc/thread-self/schedstat").ok()?)
    }

    fn of(file: File) -> Option<Self> {
        Some(Self { total: Self::read(&file)?, file })
    }

    fn read(file: &File) -> Option<Time> {
        let mut line = [0; 64];
        let len = file.read_at(&mut line, 0).ok()?;
        Some(Time::nanos(str::from_utf8(&line[..len]).ok()?.split(' ').nth(1)?.parse().ok()?))
    }

    /// Returns how long the thread has waited for a core since the last call.
    pub(super) fn take(&mut self) -> Time {
        let total = Self::read(&self.file).unwrap_or(self.total);
        total - std::mem::replace(&mut self.total, total)
    }
}

/// Pins the calling thread to its current core, and returns the number of that core.
pub fn pin_to_current_core() -> io::Result<usize> {
    let core = sched_getcpu();
    pin_to(&[core]).map(|()| core)
}

/// Returns the cores of one `thread` of a router's `threads`: each takes the next of the `cores`, unless it is alone.
pub(super) fn cores_of(cores: &[usize], thread: usize, threads: usize) -> &[usize] {
    if threads == 1 || cores.is_empty() { cores } else { &cores[thread % cores.len()..][..1] }
}

/// Pins the calling thread to these cores.
pub(super) fn pin_to(cores: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cores.iter().filter(|&&core| core < CpuSet::MAX_CPU).for_each(|&core| set.set(core));
    Ok(sched_setaffinity(None, &set)?)
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn each_wait_for_a_core_is_given_once() {
        let file = File::from(memfd_create("schedstat", MemfdFlags::CLOEXEC).unwrap());
        file.write_all_at(b"900 1000 3\n", 0).unwrap();
        let mut wait = CoreWait::of(file.try_clone().unwrap()).unwrap();
        file.write_all_at(b"5000 1250 4\n", 0).unwrap();
        assert_eq!([wait.take(), wait.take()], [Time::nanos(250), Time::ZERO]);
    }
}
