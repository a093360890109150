//! Starts a guest's kernel under a seccomp filter, and traces it until it has booted.
//!
//! The kernel can open no socket, since a read-only mount would not keep it from the machine's Unix sockets. The tracer
//! answers its first two `socket` calls with sockets that already lead to the simulator.
//!
//! Once init runs, it makes a FIFO in the shared folder. The tracer turns that call into one that forbids the kernel
//! process to read the TSC. Each later process of the guest inherits that, and init emulates their reads.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;

use rustix::io::{FdFlags, fcntl_setfd};

use super::filter::{self, ALLOW, Rule, TRACE, When, fail};
use super::sys::{self, Order, Register, Tracee};

const SOCKET: u32 = 41;
const PRCTL: u64 = 157;
/// The stop signal at the start and at the end of a system call.
const AT_SYSTEM_CALL: i32 = libc::SIGTRAP | 0x80;

const RULES: [Rule; 17] = [
    (SOCKET, When::Always, fail(libc::EPERM)),
    // connect
    (42, When::Always, fail(0)),
    // socketpair, but for streams: one end of a pair for datagrams can send to any socket.
    (53, When::HasBits(1, 0b1110), fail(libc::EPERM)),
    // getrandom, which would make each run differ.
    (318, When::Always, fail(libc::ENOSYS)),
    // mknod and mknodat
    (133, When::Always, TRACE),
    (259, When::Always, TRACE),
    // syslog, add_key, request_key and keyctl
    (103, When::Always, fail(libc::ENOSYS)),
    (248, When::Always, fail(libc::ENOSYS)),
    (249, When::Always, fail(libc::ENOSYS)),
    (250, When::Always, fail(libc::ENOSYS)),
    // unshare, perf_event_open, open_by_handle_at, setns, bpf, userfaultfd and io_uring_setup
    (272, When::Always, fail(libc::ENOSYS)),
    (298, When::Always, fail(libc::ENOSYS)),
    (304, When::Always, fail(libc::ENOSYS)),
    (308, When::Always, fail(libc::ENOSYS)),
    (321, When::Always, fail(libc::ENOSYS)),
    (323, When::Always, fail(libc::ENOSYS)),
    (425, When::Always, fail(libc::ENOSYS)),
];

/// Runs the `kernel`, which gets these `sockets` in turn, and returns when it has ended.
pub(super) fn run(mut kernel: Command, sockets: [OwnedFd; 2]) -> io::Result<()> {
    sys::close_all_on_exec()?;
    sockets.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::empty()))?;
    sys::confine(&mut kernel, filter::compile(&RULES, ALLOW));
    let tracee = Tracee(kernel.spawn()?.id() as i32);
    // Only the kernel keeps the sockets, so the simulator sees at once when it ends.
    let mut numbers = sockets.map(|socket| socket.as_raw_fd()).into_iter();
    let mut is_in_call = false;
    loop {
        let (stopped, status) = sys::wait_for_any()?;
        if stopped != tracee {
            continue;
        } else if !libc::WIFSTOPPED(status) {
            return Ok(());
        }
        let mut signal = 0;
        match (libc::WSTOPSIG(status), status >> 16) {
            (AT_SYSTEM_CALL, _) => {
                is_in_call = !is_in_call;
                if !is_in_call && tracee.get(Register::SystemCall)? == u64::from(SOCKET) {
                    tracee.set(Register::Rax, numbers.next().unwrap_or(-libc::EPERM) as u64)?;
                }
            }
            (_, libc::PTRACE_EVENT_SECCOMP) => {
                tracee.set(Register::SystemCall, PRCTL)?;
                tracee.set(Register::Rdi, libc::PR_SET_TSC as u64)?;
                tracee.set(Register::Rsi, libc::PR_TSC_SIGSEGV as u64)?;
                tracee.order(Order::Detach, 0)?;
                break;
            }
            (libc::SIGTRAP, _) => tracee.order(
                Order::SetOptions,
                libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACESECCOMP,
            )?,
            (other, _) => signal = other,
        }
        tracee.order(
            if numbers.len() > 0 { Order::ToNextSystemCall } else { Order::Continue },
            signal,
        )?;
    }
    while !matches!(sys::wait_for_any()?, (ended, status) if ended == tracee && !libc::WIFSTOPPED(status))
    {
    }
    Ok(())
}
