//! A process that outlives the command that started it.

use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

/// How long a process is given to end, after each signal.
const PATIENCE: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

/// A process, known by its id and its start time, because ids are reused.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// The process id.
    pub id: u32,
    started: u64,
}

impl Process {
    /// Returns the process that has this id now.
    pub fn with_id(id: u32) -> io::Result<Self> {
        let stat = std::fs::read_to_string(format!("/proc/{id}/stat"))?;
        // The start time is field 22. Field 2 is the name in parentheses, which may hold anything.
        let started = stat
            .rsplit_once(')')
            .and_then(|(_, rest)| rest.split_whitespace().nth(19)?.parse().ok());
        started
            .map(|started| Self { id, started })
            .ok_or_else(|| io::Error::other("cannot read a process's start time"))
    }

    /// Returns a pidfd, which can never come to mean another process, or `None` if this process has ended.
    fn handle(self) -> Option<OwnedFd> {
        let handle =
            pidfd_open(Pid::from_raw(self.id.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        (Self::with_id(self.id).ok()? == self && !ends_within(&handle, &Timespec::default()))
            .then_some(handle)
    }

    /// Returns whether the process still runs its program.
    pub fn is_running(self) -> bool {
        // A killed engine takes seconds to close its sockets, but gives up its program at once.
        self.handle().is_some() && std::fs::read_link(format!("/proc/{}/exe", self.id)).is_ok()
    }

    /// Asks the process to end, kills it if it does not, and waits until it has ended.
    pub fn stop(self) -> io::Result<()> {
        let Some(handle) = self.handle() else { return Ok(()) };
        // A stopped process heeds SIGTERM only once it is continued.
        for signals in [&[Signal::TERM, Signal::CONT][..], &[Signal::KILL]] {
            // Sending fails if the process has just ended, and waiting shows whether it has.
            signals.iter().for_each(|&signal| _ = pidfd_send_signal(&handle, signal));
            if ends_within(&handle, &PATIENCE) {
                return Ok(());
            }
        }
        Err(io::Error::other(format!("process {} does not end", self.id)))
    }
}

fn ends_within(handle: &OwnedFd, time: &Timespec) -> bool {
    retry_on_intr(|| poll(&mut [PollFd::new(handle, PollFlags::IN)], Some(time))) == Ok(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_process_with_the_same_id_is_left_alone() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let process = Process::with_id(child.id()).unwrap();
        Process { started: process.started - 1, ..process }.stop().unwrap();
        assert!(process.is_running());
        process.stop().unwrap();
        assert!(!process.is_running() && !child.wait().unwrap().success());
    }
}
