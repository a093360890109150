//! Runs a process for each router on this machine. The processes join a coordinator just as on a testbed, and one that
//! dies is restarted.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use xorfabric_proto::{NodeId, RouterId};

use crate::agents::Agents;
use crate::coordinator::Coordinator;
use crate::namespace::Namespaces;
use crate::rpc::endpoint::{Address, Endpoint};
use crate::{during, lock};

/// The shortest time between two starts of one router's process.
const SHORTEST_LIFE: Duration = Duration::from_millis(250);

/// Keeps the process of each router running. Dropping the supervisor kills the processes.
pub struct Supervisor {
    children: Arc<Mutex<Children>>,
    watchers: Vec<JoinHandle<()>>,
    /// The coordinator's socket. It has no name in the file system, so no kill can leave it behind.
    _socket: OwnedFd,
}

#[derive(Default)]
struct Children {
    /// The id of each router's latest process, and a handle on it.
    processes: Vec<Option<(u32, OwnedFd)>>,
    /// Whether all routers have joined. Until then, a process that ends is an error.
    has_started: bool,
    failure: Option<String>,
    is_stopping: bool,
}

impl Supervisor {
    /// Starts the `agents` in their `namespaces`, and returns once all links are open. `router_file` returns the file
    /// of a router, for the daemon at an address.
    pub fn start(
        agents: Agents,
        namespaces: &Namespaces,
        router_file: impl Fn(RouterId, &str) -> io::Result<String>,
    ) -> io::Result<(Self, Coordinator)> {
        let routers = agents.tables.routers.len();
        let folder = tempfile::tempdir().map_err(during("make a folder for a socket"))?;
        let path = folder.path().join("coordinator");
        let coordinator =
            Coordinator::open(&Endpoint::new(Address::Unix(path.clone()), None)?, agents, None)?;
        let socket = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        folder.close()?;
        let own = PathBuf::from("/proc").join(fs::read_link("/proc/self")?);
        let control = Address::Unix(own.join(format!("fd/{}", socket.as_raw_fd()))).to_string();

        let children =
            Children { processes: (0..routers).map(|_| None).collect(), ..Children::default() };
        let mut supervisor = Self {
            children: Arc::new(Mutex::new(children)),
            watchers: Vec::new(),
            _socket: socket,
        };
        for router in (0..routers).map(RouterId::new) {
            let (name, text) = (NodeId::from(router), router_file(router, &control)?);
            let (namespace, children) = (namespaces.of([name])?, supervisor.children.clone());
            supervisor
                .watchers
                .push(Builder::new().spawn(move || keep(name, &text, &namespace, &children))?);
        }
        let check = || {
            lock(&supervisor.children)
                .failure
                .take()
                .map_or(Ok(()), |cause| Err(io::Error::other(cause)))
        };
        coordinator.await_all(&BTreeSet::new(), check)?;
        lock(&supervisor.children).has_started = true;
        Ok((supervisor, coordinator))
    }

    /// Returns the id of each router's latest process, in the order of the routers.
    pub fn pids(&self) -> Vec<u32> {
        lock(&self.children).processes.iter().flatten().map(|process| process.0).collect()
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        let mut children = lock(&self.children);
        children.is_stopping = true;
        // The routers' interfaces vanish with the fabric, so the processes need not restore them.
        children
            .processes
            .iter()
            .flatten()
            .for_each(|(_, handle)| _ = pidfd_send_signal(handle, Signal::KILL));
        drop(children);
        self.watchers.drain(..).for_each(|keeper| drop(keeper.join()));
    }
}

/// Keeps the process of one router running with its router `file`. The process is killed if this thread ends, however
/// that happens.
fn keep(router: NodeId, file: &str, namespace: &Namespaces, children: &Mutex<Children>) {
    let mut said = String::new();
    loop {
        let started = Instant::now();
        let ending = live_once(router, file, namespace, children)
            .unwrap_or_else(|error| format!("it could not start: {error}"));
        let mut children = lock(children);
        if children.is_stopping {
            return;
        } else if !children.has_started {
            children.failure.get_or_insert(format!("{router} did not start: {ending}"));
            return;
        }
        drop(children);
        if ending != said || started.elapsed() > SHORTEST_LIFE * 4 {
            tracing::warn!("starting {router} again: {ending}");
        }
        said = ending;
        std::thread::sleep(SHORTEST_LIFE.saturating_sub(started.elapsed()));
    }
}

/// Runs the process of `router` once, and returns a description of how it ended.
fn live_once(
    router: NodeId,
    file: &str,
    namespace: &Namespaces,
    children: &Mutex<Children>,
) -> io::Result<String> {
    namespace.enter(router)?;
    // This path is the running program, even if another has been installed since.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("xorfabric").args([
        "router",
        "--config=/dev/stdin",
        "--log-level=error",
        "--log-format=text",
    ]);
    command.arg(format!("--parent={}", std::process::id())).process_group(0);
    let mut children = lock(children);
    if children.is_stopping {
        return Ok(String::new());
    }
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let handle = pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
    let is_told = handle.map_err(io::Error::from).and_then(|handle| {
        children.processes[router.position(0)] = Some((child.id(), handle));
        drop(children);
        child.stdin.take().map_or(Ok(()), |mut input| input.write_all(file.as_bytes()))
    });
    // A process that did not get its file ends by itself.
    let output = child.wait_with_output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    is_told.map(|()| {
        format!("its process ended with {} {}", output.status, said.trim()).trim_end().into()
    })
}
