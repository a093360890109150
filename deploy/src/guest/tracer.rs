//! The tracer in a guest's init. It reaps all processes, and gives those that read the TSC virtual time.
//!
//! The processor would give them the machine's time. So that instruction faults in a guest, and is emulated here.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Pid, Signal};
use rustix::time::{ClockId, clock_gettime};

use super::polling::{CLOCK_READ, LATENESS};
use super::sys::{self, Order, Register, Tracee};

const OPTIONS: i32 =
    libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK | libc::PTRACE_O_TRACECLONE;

/// A thread that only reads the TSC for this long is waiting for a time, and its reads then take longer, up to a limit.
const SHORTEST_SPIN: Duration = Duration::from_micros(10);
const LONGEST_READ: Duration = Duration::from_micros(20);

/// The reads of the TSC that one thread has made with no other time between them.
#[derive(Default)]
struct Spin {
    thread: i32,
    first: Duration,
    last: Duration,
}

impl Spin {
    /// Returns the time for another read by `thread`.
    fn read(&mut self, thread: i32) -> Duration {
        let clock = || Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let mut now = clock();
        if thread != self.thread || now > self.last + CLOCK_READ {
            (self.thread, self.first) = (thread, now);
        } else if now >= self.first + SHORTEST_SPIN {
            std::thread::sleep(((now - self.first) / LATENESS).min(LONGEST_READ));
            now = clock();
        }
        self.last = now;
        now
    }
}

/// The tracer of all programs in a guest.
pub struct Tracer {
    /// An eventfd that each new program writes to, since a process without children cannot wait for one.
    child_started: OwnedFd,
}

/// What has become of a process in the guest.
pub enum TracerEvent {
    /// The process or thread with this id has ended.
    Ended(u32, ExitStatus),
    /// The simulator's watchdog has interrupted the program of this name.
    Stuck(String),
}

impl Tracer {
    /// Returns a tracer that has no programs yet.
    pub fn new() -> io::Result<Self> {
        Ok(Self { child_started: eventfd(0, EventfdFlags::CLOEXEC)? })
    }

    /// Makes `command` wait for the tracer when it starts. Another thread must be in [`Self::next`] by then.
    pub fn adopt(&self, command: &mut Command) -> io::Result<()> {
        self.child_started
            .try_clone()
            .map(|child_started| sys::stop_before_exec(command, child_started))
    }

    /// Serves the programs until there is an event. It must always be called by the same thread.
    pub fn next(&self) -> io::Result<TracerEvent> {
        let mut spin = Spin::default();
        loop {
            let Ok((tracee, status)) = sys::wait_for_any() else {
                rustix::io::read(&self.child_started, &mut [0; 8])?;
                continue;
            };
            if !libc::WIFSTOPPED(status) {
                return Ok(TracerEvent::Ended(tracee.0 as u32, ExitStatus::from_raw(status)));
            }
            let resumed = match (libc::WSTOPSIG(status), status >> 16) {
                (libc::SIGILL, 0) if tracee.signal_code().ok() == Some(libc::SI_KERNEL) => {
                    let name = std::fs::read(format!("/proc/{}/comm", tracee.0))?;
                    return Ok(TracerEvent::Stuck(
                        String::from_utf8_lossy(&name).trim_end().into(),
                    ));
                }
                (libc::SIGSEGV, 0) if emulate_tsc(tracee, &mut spin).is_some() => {
                    tracee.order(Order::Continue, 0)
                }
                (signal, 0) => tracee.order(Order::Continue, signal),
                // The program has been stopped by job control, and stays so.
                (signal, libc::PTRACE_EVENT_STOP) if signal != libc::SIGTRAP => {
                    tracee.order(Order::Listen, 0)
                }
                _ => tracee.order(Order::Continue, 0),
            };
            // A process that is not traced yet is a new program.
            if resumed.is_err() && tracee.order(Order::Seize, OPTIONS).is_ok() {
                Pid::from_raw(tracee.0)
                    .map(|id| rustix::process::kill_process(id, Signal::CONT))
                    .transpose()?;
            }
        }
    }
}

/// Does the `rdtsc` or `rdtscp` at which `tracee` has faulted, if it has. The counter counts nanoseconds.
fn emulate_tsc(tracee: Tracee, spin: &mut Spin) -> Option<()> {
    let address = tracee.get(Register::Rip).ok()?;
    let len = match sys::read_memory(tracee.0, address)? {
        [0x0f, 0x31, _] => 2,
        [0x0f, 0x01, 0xf9] => tracee.set(Register::Rcx, 0).ok().map(|()| 3)?,
        _ => return None,
    };
    let count = spin.read(tracee.0).as_nanos() as u64;
    tracee.set(Register::Rax, count & u64::from(u32::MAX)).ok()?;
    tracee.set(Register::Rdx, count >> 32).ok()?;
    tracee.set(Register::Rip, address + len).ok()
}
