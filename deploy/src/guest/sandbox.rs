//! The outside of a sandbox: starting a guest's kernel, watching its processes, and ending them.

use std::collections::BTreeMap;
use std::io::{self, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};
use xorfabric_proto::{Bytes, Time};

/// How far below the jail the processes of a guest's programs are: the first process and the kernel come between.
const PROGRAM_DEPTH: usize = 3;

/// What a sandbox runs.
#[derive(Serialize, Deserialize)]
pub struct SandboxSpec {
    /// The absolute path of the kernel.
    pub kernel: PathBuf,
    /// The guest's memory.
    pub memory: Bytes,
    /// The arguments with which the jail's own program is the guest's init.
    pub init_arguments: Vec<String>,
    /// The name and the text of each file that the shared folder starts with.
    pub files: Vec<(String, String)>,
}

/// The processes of one guest. They end when this is dropped, or when the thread that made it ends in any way.
pub struct Sandbox {
    jail: Child,
    control: UnixStream,
    folder: OwnedFd,
}

impl Sandbox {
    /// Starts `jail`, a command that calls [`serve_jail`](super::serve_jail). Also returns the sockets of the guest's
    /// calendar and of its NIC.
    pub fn start(mut jail: Command, spec: &SandboxSpec) -> io::Result<(Self, [UnixStream; 2])> {
        let (mut control, theirs) = UnixStream::pair()?;
        // In a process group of its own, the jail does not get the terminal's Ctrl-C.
        jail.stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .process_group(0);
        let mut jail = { jail }.spawn()?;
        let line = serde_json::to_string(spec)? + "\n";
        let received =
            control.write_all(line.as_bytes()).ok().and_then(|()| receive(&control, &jail));
        let Some([folder, calendar, nic]) = received else {
            drop(control);
            jail.wait()?;
            return Err(io::Error::other(complaint(&mut jail)));
        };
        Ok((Self { jail, control, folder }, [calendar.into(), nic.into()]))
    }

    /// Returns the path of the folder that the guest shares. It can be read after the guest has ended. The guest
    /// decides what is in it, so no link there may be followed.
    pub fn folder(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.folder.as_raw_fd()).into()
    }

    /// Ends all processes of the guest, and returns what the jail has complained of.
    pub fn end(&mut self) -> String {
        let _ = self.control.shutdown(Shutdown::Both);
        let _ = self.jail.wait();
        complaint(&mut self.jail)
    }

    /// Returns the CPU time that each process of the guest has used, by its depth below the jail and its id.
    pub fn cpu_times(&self) -> BTreeMap<(usize, i32), Time> {
        let tick = Time::millis(1000) / rustix::param::clock_ticks_per_second();
        let read = |entry: std::fs::DirEntry| {
            let id: i32 = entry.file_name().to_str()?.parse().ok()?;
            let stat = std::fs::read(entry.path().join("stat")).ok()?;
            // The name may hold anything. After it come the state and the parent, and the times are fields 14 to 17.
            let stat = String::from_utf8_lossy(&stat);
            let fields: Vec<u64> = stat
                .rsplit_once(')')?
                .1
                .split_whitespace()
                .map(|field| field.parse().unwrap_or(0))
                .collect();
            Some((id, *fields.get(1)? as i32, tick * fields.get(11..15)?.iter().sum()))
        };
        let all: Vec<_> =
            std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read).collect();
        let mut found = BTreeMap::from([((0, self.jail.id() as i32), Time::ZERO)]);
        for depth in 1..=PROGRAM_DEPTH {
            for &(id, parent, time) in &all {
                if found.contains_key(&(depth - 1, parent)) {
                    found.insert((depth, id), time);
                }
            }
        }
        found
    }

    /// Makes the guest's init report the program that has used the most CPU time since `before`, which
    /// [`Self::cpu_times`] returned.
    pub fn interrupt_busiest(&self, before: &BTreeMap<(usize, i32), Time>) {
        let programs =
            self.cpu_times().into_iter().filter(|((depth, _), _)| *depth == PROGRAM_DEPTH);
        let busiest =
            programs.max_by_key(|(key, time)| *time - before.get(key).copied().unwrap_or_default());
        // User-Mode Linux passes this signal on to the program, and panics at most others.
        if let Some(id) = busiest.and_then(|((_, id), _)| Pid::from_raw(id)) {
            let _ = rustix::process::kill_process(id, Signal::ILL);
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.end();
    }
}

/// Returns the descriptors that the `jail` sends, or `None` if it complains instead.
fn receive(control: &UnixStream, jail: &Child) -> Option<[OwnedFd; 3]> {
    use rustix::event::{PollFd, PollFlags, poll};
    let mut both =
        [PollFd::new(control, PollFlags::IN), PollFd::new(jail.stderr.as_ref()?, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut both, None)).ok()?;
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    recvmsg(control, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, flags).ok()?;
    let Some(RecvAncillaryMessage::ScmRights(descriptors)) = ancillary.drain().next() else {
        return None;
    };
    Vec::from_iter(descriptors).try_into().ok()
}

fn complaint(jail: &mut Child) -> String {
    let mut text = String::new();
    let _ = jail.stderr.take().map(|mut errors| errors.read_to_string(&mut text));
    text.trim().into()
}
