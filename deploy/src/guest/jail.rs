//! The inside of a sandbox: the process that makes its namespaces, and is their first.
//!
//! A guest's root can take over its kernel's process, and a scenario may name any program as the kernel. So it is that
//! process which is confined. It sees no other process and no network, and can write only to two tmpfs of its own.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{self, BufRead, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Resource, Rlimit, Signal, WaitOptions, set_parent_process_death_signal};
use rustix::thread::{self, CapabilitySet, UnshareFlags};

use super::sandbox::SandboxSpec;
use super::{CONSOLE, SHARED_IN_JAIL, launch, sys};
use crate::during;

/// Where the kernel keeps its memory. The tmpfs covers the machine's devices.
const MEMORY_FOLDER: &str = "/dev";
/// The most that a guest can write to the shared folder.
const SHARED_LIMITS: &CStr = c"size=1g,nr_inodes=100k";

/// Landlock's rights to write to a file, and to move one between folders.
const WRITE: u64 = 1 << 1;
const MOVE: u64 = 1 << 13;

/// Runs this process as the jail of one guest, whose [`Sandbox`](super::Sandbox) is at standard input. Returns when the
/// guest has ended. The process must have one thread.
pub fn serve_jail() -> io::Result<()> {
    let mut line = String::new();
    io::stdin().lock().read_line(&mut line)?;
    let spec: SandboxSpec = serde_json::from_str(&line)?;
    let init = std::env::current_exe()?;
    crate::acquire_privilege()?;
    let kinds = UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWPID;
    crate::sys::unshare(kinds | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)
        .map_err(during("make namespaces"))?;
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if let Some(first) = sys::fork()? {
        // The sandbox ends the guest by closing its socket, and then waits for this process.
        io::copy(&mut io::stdin(), &mut io::sink())?;
        rustix::process::kill_process(first, Signal::KILL)?;
        return Ok(rustix::process::waitpid(Some(first), WaitOptions::empty()).map(drop)?);
    }
    // If the simulator was killed before this call, sending the sockets fails.
    set_parent_process_death_signal(Some(Signal::KILL))?;

    // A signal to the kernel's process group must not reach the parent, outside the PID namespace.
    rustix::process::setsid()?;

    let null = File::open("/dev/null")?;
    mount_folders(&spec).map_err(during("make the machine's files read-only"))?;
    // A path on the kernel's command line can have no space.
    std::os::unix::fs::symlink(init, format!("{SHARED_IN_JAIL}/init"))?;
    for (name, text) in &spec.files {
        fs::write(format!("{SHARED_IN_JAIL}/{name}"), text)?;
    }
    let console = File::create(format!("{SHARED_IN_JAIL}/{CONSOLE}"))?;
    let sockets = connect()?;
    drop_privilege().map_err(during("drop privilege"))?;

    let mut kernel = Command::new(&spec.kernel);
    kernel.arg(format!("mem={}K", spec.memory.get() >> 10));
    kernel.args([
        "time-travel=ext:calendar",
        "virtio_uml.device=nic:1",
        "root=none",
        "rootfstype=hostfs",
        "ro",
    ]);
    kernel.args(["con=none", "stderr=1", "console=stderr", "loglevel=5", "umid=guest"]);
    kernel.args([format!("uml_dir={MEMORY_FOLDER}"), format!("init={SHARED_IN_JAIL}/init")]);
    kernel.arg("--").args(&spec.init_arguments);
    kernel.env_clear().env("TMPDIR", MEMORY_FOLDER).current_dir("/");
    kernel.stdin(Stdio::from(null)).stdout(console.try_clone()?).stderr(console);
    launch::run(kernel, sockets).map_err(during(format!("run {}", spec.kernel.display())))
}

fn mount_folders(spec: &SandboxSpec) -> io::Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    sys::make_mounts_read_only()?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount::mount("guest", "/sys", "tmpfs", flags | MountFlags::RDONLY, None)?;
    let limits = CString::new(format!("size={},nr_inodes=100", 2 * spec.memory.get()))?;
    mount::mount("guest", MEMORY_FOLDER, "tmpfs", flags, &*limits)?;
    Ok(mount::mount("guest", SHARED_IN_JAIL, "tmpfs", flags, SHARED_LIMITS)?)
}

/// Sends the sandbox the shared folder, and its ends of the calendar's and the NIC's sockets. Returns the other ends.
fn connect() -> io::Result<[std::os::fd::OwnedFd; 2]> {
    let (calendar, nic, folder) =
        (UnixStream::pair()?, UnixStream::pair()?, File::open(SHARED_IN_JAIL)?);
    let descriptors = [folder.as_fd(), calendar.0.as_fd(), nic.0.as_fd()];
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut ancillary = SendAncillaryBuffer::new(&mut room);
    ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(io::stdin(), &[IoSlice::new(&[0])], &mut ancillary, SendFlags::NOSIGNAL)?;
    Ok([calendar.1.into(), nic.1.into()])
}

/// Leaves the programs that this process starts only the right to read what the user can.
fn drop_privilege() -> io::Result<()> {
    for capability in (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        match capability == CapabilitySet::DAC_READ_SEARCH {
            true => {}
            false if thread::capability_is_in_bounding_set(capability) != Ok(true) => {}
            false => thread::remove_capability_from_bounding_set(capability)?,
        }
    }
    let own = thread::capabilities(None)?;
    thread::set_capabilities(
        None,
        thread::CapabilitySets { inheritable: CapabilitySet::empty(), ..own },
    )?;
    thread::set_no_new_privs(true)?;
    // A kernel that panics dumps core. Only a limit of 1 also stops a dump that goes to a program.
    let limit = rustix::process::getrlimit(Resource::Core).maximum.unwrap_or(1).min(1);
    rustix::process::setrlimit(
        Resource::Core,
        Rlimit { current: Some(limit), maximum: Some(limit) },
    )?;
    // A read-only mount still lets a FIFO be written. Landlock closes that, on the kernels that have it. Before
    // Linux 5.19 it has no right to move files, and allows no move.
    let folders = [File::open(SHARED_IN_JAIL)?, File::open(MEMORY_FOLDER)?];
    let _ = sys::allow_only_beneath(&folders, WRITE | MOVE)
        .or_else(|_| sys::allow_only_beneath(&folders, WRITE));
    Ok(())
}
