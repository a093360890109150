//! The system calls of guests and their sandboxes that have no safe wrapper.

use std::ffi::{c_int, c_long, c_uint};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal};

use super::filter::Instruction;

fn check(result: c_long) -> io::Result<c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Takes the descriptor that a system call has returned.
fn own(result: c_long) -> io::Result<OwnedFd> {
    // SAFETY: this module passes only descriptors that the kernel has just opened.
    check(result).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor as c_int) })
}

/// Forks this process, and returns the child's id in the parent. Fails if the process has several threads.
pub(super) fn fork() -> io::Result<Option<Pid>> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("a process with threads cannot fork"));
    }
    // SAFETY: no other thread exists that could hold a lock.
    check(unsafe { libc::fork() }.into()).map(|id| Pid::from_raw(id as i32))
}

/// Makes all mounts of this namespace read-only, and their devices and set-user-ID bits void.
pub(super) fn make_mounts_read_only() -> io::Result<()> {
    // `struct mount_attr`: RDONLY, NOSUID and NODEV are set.
    let attributes: [u64; 4] = [1 | 2 | 4, 0, 0, 0];
    // SAFETY: the kernel only reads the path and the attributes.
    check(unsafe {
        let (root, len) = (c"/".as_ptr(), size_of_val(&attributes));
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            root,
            libc::AT_RECURSIVE,
            &attributes,
            len,
        )
    })
    .map(drop)
}

/// Lets this thread and its children use these `rights` of Landlock only beneath `folders`.
pub(super) fn allow_only_beneath(folders: &[File], rights: u64) -> io::Result<()> {
    // SAFETY: the kernel only reads `rights`.
    let rules = own(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, &rights, 8, 0) })?;
    for folder in folders {
        // `struct landlock_path_beneath_attr`, which is packed.
        let rule = [&rights.to_ne_bytes()[..], &folder.as_raw_fd().to_ne_bytes()].concat();
        // SAFETY: the kernel only reads the rule.
        check(unsafe {
            libc::syscall(libc::SYS_landlock_add_rule, rules.as_raw_fd(), 1, rule.as_ptr(), 0)
        })?;
    }
    // SAFETY: no pointer is passed.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, rules.as_raw_fd(), 0) })
        .map(drop)
}

/// Keeps all descriptors but the first three from the programs that this process starts.
pub(super) fn close_all_on_exec() -> io::Result<()> {
    // SAFETY: no descriptor is closed now.
    check(unsafe {
        libc::syscall(libc::SYS_close_range, 3, c_uint::MAX, libc::CLOSE_RANGE_CLOEXEC)
    })
    .map(drop)
}

fn install(filter: &[Instruction], flags: libc::c_ulong) -> c_long {
    let program =
        libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
    // Some kernels would slow down a filtered process, to guard it against speculation.
    let flags = flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: an `Instruction` is a `sock_filter`, and the kernel only reads them.
    unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) }
}

/// Installs a seccomp `filter` for this thread and what it starts, and returns the listener for its notifications.
pub(super) fn listen(filter: &[Instruction]) -> io::Result<OwnedFd> {
    own(install(
        filter,
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
    ))
}

/// Waits for the next system call that a filter has held.
pub(super) fn next_notification(listener: &OwnedFd) -> io::Result<libc::seccomp_notif> {
    // SAFETY: the structure holds only integers, and the request is the one that fills it in.
    unsafe {
        let mut notification = std::mem::zeroed();
        check(
            libc::ioctl(
                listener.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_RECV,
                &raw mut notification,
            )
            .into(),
        )?;
        Ok(notification)
    }
}

/// Lets the system call of the notification `id` go on. Its thread may have been killed meanwhile.
pub(super) fn release(listener: &OwnedFd, id: u64) {
    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
    let response = libc::seccomp_notif_resp { id, val: 0, error: 0, flags };
    // SAFETY: the kernel only reads the response.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
}

/// Returns the `N` bytes at `address` in another `thread`'s memory.
pub(super) fn read_memory<const N: usize>(thread: i32, address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    let here = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: N };
    let there = libc::iovec { iov_base: address as _, iov_len: N };
    // SAFETY: the kernel writes no more than `N` bytes here.
    (unsafe { libc::process_vm_readv(thread, &here, 1, &there, 1, 0) } == N as isize)
        .then_some(bytes)
}

/// Makes `command` start traced by this thread, under a seccomp `filter`, and at addresses that are not randomised.
pub(super) fn confine(command: &mut Command, filter: Vec<Instruction>) {
    let prepare = move || {
        // SAFETY: neither call is given a pointer.
        unsafe {
            check(libc::personality(libc::ADDR_NO_RANDOMIZE as _).into())?;
            check(libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0))?;
        }
        check(install(&filter, 0)).map(drop)
    };
    // SAFETY: the closure makes only system calls, and does not allocate.
    unsafe { command.pre_exec(prepare) };
}

/// Makes `command` write to `started` and stop itself, just before it runs its program.
pub(super) fn stop_before_exec(command: &mut Command, started: OwnedFd) {
    let prepare = move || {
        rustix::io::write(&started, &1u64.to_ne_bytes())?;
        Ok(rustix::process::kill_process(rustix::process::getpid(), Signal::STOP)?)
    };
    // SAFETY: the closure makes only system calls, and does not allocate.
    unsafe { command.pre_exec(prepare) };
}

/// Waits for any child or traced thread to stop or end. Returns its id and its raw status.
pub(super) fn wait_for_any() -> io::Result<(Tracee, c_int)> {
    let mut status = 0;
    // SAFETY: the kernel writes one integer.
    let id = unsafe { libc::waitpid(-1, &raw mut status, libc::__WALL | libc::WUNTRACED) };
    check(id.into()).map(|_| (Tracee(id), status))
}

/// A thread that this one traces.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tracee(pub(super) i32);

/// A register, by its position in `user_regs_struct`.
#[derive(Clone, Copy)]
pub(super) enum Register {
    Rax = 10,
    Rcx = 11,
    Rdx = 12,
    Rsi = 13,
    Rdi = 14,
    SystemCall = 15,
    Rip = 16,
}

/// A request of `ptrace` whose data is a number.
#[derive(Clone, Copy)]
pub(super) enum Order {
    Continue = 7,
    Detach = 17,
    ToNextSystemCall = 24,
    SetOptions = 0x4200,
    Seize = 0x4206,
    Listen = 0x4208,
}

impl Tracee {
    pub(super) fn order(self, order: Order, data: c_int) -> io::Result<()> {
        // SAFETY: no order takes a pointer.
        check(unsafe {
            libc::syscall(libc::SYS_ptrace, order as c_long, self.0, 0usize, data as usize)
        })
        .map(drop)
    }

    pub(super) fn get(self, register: Register) -> io::Result<u64> {
        let (mut value, offset) = (0u64, 8 * register as usize);
        // SAFETY: the kernel writes one word.
        check(unsafe {
            libc::syscall(libc::SYS_ptrace, libc::PTRACE_PEEKUSER, self.0, offset, &raw mut value)
        })?;
        Ok(value)
    }

    pub(super) fn set(self, register: Register, value: u64) -> io::Result<()> {
        // SAFETY: no pointer is passed.
        check(unsafe {
            libc::syscall(
                libc::SYS_ptrace,
                libc::PTRACE_POKEUSER,
                self.0,
                8 * register as usize,
                value,
            )
        })
        .map(drop)
    }

    /// Returns `si_code` of the signal at which the thread has stopped.
    pub(super) fn signal_code(self) -> io::Result<c_int> {
        // SAFETY: any bytes are a valid `siginfo_t`, which is what the kernel writes.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            check(libc::syscall(
                libc::SYS_ptrace,
                libc::PTRACE_GETSIGINFO,
                self.0,
                0usize,
                &raw mut info,
            ))?;
            Ok(info.si_code)
        }
    }
}

/// Lets this thread run before all ordinary ones. What it starts is ordinary again.
pub(super) fn take_priority() -> io::Result<()> {
    let (policy, priority): (_, c_int) = (libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, 99);
    // SAFETY: the kernel only reads the priority.
    check(unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &priority) }).map(drop)
}

/// Credits the kernel's random pool with `seed` as if that were 256 random bits, and starts its generator anew.
pub(super) fn add_entropy(random: &File, seed: u64) -> io::Result<()> {
    // From linux/random.h.
    const ADD_ENTROPY: u32 = 0x4008_5203;
    const RESEED: u32 = 0x5207;
    let info = [256, 8, seed as u32, (seed >> 32) as u32];
    // SAFETY: `info` is a `rand_pool_info` with the 8 bytes that it announces, and the kernel only reads it.
    unsafe {
        check(libc::ioctl(random.as_raw_fd(), ADD_ENTROPY as _, &info).into())?;
        check(libc::ioctl(random.as_raw_fd(), RESEED as _, 0).into()).map(drop)
    }
}
