//! The network namespaces of one fabric, and work inside them.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use xorfabric_proto::NodeId;
use xorfabric_proto::table::Tables;

use crate::blueprint::{self, Blueprint};
use crate::{during, named, netlink, sys};

/// The most threads that work in namespaces at once. Most of the work is waiting for the kernel's grace periods, so
/// many threads pay off on few cores.
const WORKERS: usize = 64;
const OWN: &str = "/proc/thread-self/ns/net";

/// One network namespace for each node on this machine. A namespace and its veths vanish when the last process closes
/// or leaves it.
pub struct Namespaces {
    /// Each node and its namespace, in the order of the nodes, so routers first.
    pub(crate) all: Vec<(NodeId, File)>,
}

impl Namespaces {
    /// Makes the namespaces and links of a fabric, and returns when they can carry frames. Without
    /// `between_routers`, only hosts and links between threads get veths.
    pub fn build(tables: &Tables, between_routers: bool) -> io::Result<Self> {
        let nodes: Vec<_> = tables.nodes().map(|(node, _)| node).collect();
        let files = on_workers(&nodes, |_| {
            sys::unshare(UnshareFlags::NEWNET).map_err(during("make a network namespace"))?;
            File::open(OWN).map_err(during("hold a network namespace"))
        })?;
        let built = Self::from_files(nodes.iter().copied().zip(files).collect());

        let blueprints: Vec<_> =
            nodes.into_iter().zip(blueprint::draw(tables, between_routers)).collect();
        let add_veths = |blueprint: &Blueprint| {
            netlink::add_veths(blueprint, |node| {
                built.all[node.position(tables.routers.len())].1.as_raw_fd()
            })
        };
        built.run(&blueprints, add_veths)?;
        built.run(&blueprints, netlink::configure)?;
        built.run(&blueprints, netlink::await_carrier)?;
        built.run(&blueprints, netlink::address_host)?;
        Ok(built)
    }

    pub(crate) fn from_files(mut all: Vec<(NodeId, File)>) -> Self {
        all.sort_by_key(|(node, _)| *node);
        Self { all }
    }

    /// Opens existing namespaces by the names that `ip netns` shows. A node without a name is in the caller's
    /// namespace.
    pub fn existing(names: &[(NodeId, Option<String>)]) -> io::Result<Self> {
        let open = |(node, name): &(NodeId, Option<String>)| {
            let path = name.as_ref().map_or(OWN.into(), |name| Path::new(named::FOLDER).join(name));
            Ok((*node, File::open(&path).map_err(during(format!("open {}", path.display())))?))
        };
        names.iter().map(open).collect::<io::Result<_>>().map(Self::from_files)
    }

    /// Returns new handles on the namespaces of these `nodes`.
    pub fn of(&self, nodes: impl IntoIterator<Item = NodeId>) -> io::Result<Self> {
        let copy = |node| Ok((node, self.file(node)?.try_clone()?));
        nodes.into_iter().map(copy).collect::<io::Result<_>>().map(Self::from_files)
    }

    /// Returns the nodes, in order.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.all.iter().map(|(node, _)| *node)
    }

    /// Returns whether `node` has one of these namespaces.
    pub fn has(&self, node: impl Into<NodeId>) -> bool {
        self.file(node.into()).is_ok()
    }

    fn file(&self, node: NodeId) -> io::Result<&File> {
        let found = self.all.binary_search_by_key(&node, |(node, _)| *node);
        found.map(|index| &self.all[index].1).map_err(|_| io::ErrorKind::NotFound.into())
    }

    /// Moves the calling thread into the network of `node`. To stay where it is takes no privilege.
    pub fn enter(&self, node: NodeId) -> io::Result<()> {
        let file = self.file(node)?;
        let is_own = || Some(std::fs::metadata(OWN).ok()?.ino() == file.metadata().ok()?.ino());
        move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))
            .or_else(|error| if is_own() == Some(true) { Ok(()) } else { Err(error) })
            .map_err(during("enter a network namespace"))
    }

    /// Starts `command` in the network of `node`, as the first process of a new PID namespace. So all processes that it
    /// starts end with it.
    pub fn spawn_first(&self, node: NodeId, command: Command) -> io::Result<Child> {
        let command = Mutex::new(command);
        let spawned = self.run(&[(node, ())], |()| {
            sys::unshare(UnshareFlags::NEWPID).map_err(during("make a namespace of processes"))?;
            command.lock().unwrap_or_else(PoisonError::into_inner).spawn()
        });
        Ok(spawned?.remove(0))
    }

    /// Does `work` for each job inside its node's namespace, many at once, and returns the results in order. A socket
    /// that `work` opens stays in that namespace. The caller's thread does not move.
    pub fn run<J: Sync, R: Send>(
        &self,
        jobs: &[(NodeId, J)],
        work: impl Fn(&J) -> io::Result<R> + Sync,
    ) -> io::Result<Vec<R>> {
        on_workers(jobs, |(node, job)| {
            self.enter(*node)
                .and_then(|()| work(job))
                .map_err(|error| io::Error::new(error.kind(), format!("{node}: {error}")))
        })
    }
}

/// Maps `jobs` on threads that end afterwards, so it does not matter where `work` leaves them.
fn on_workers<J: Sync, R: Send>(
    jobs: &[J],
    work: impl Fn(&J) -> io::Result<R> + Sync,
) -> io::Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut done = Vec::new();
        while let index = next.fetch_add(1, Ordering::Relaxed)
            && let Some(job) = jobs.get(index)
        {
            let result = work(job);
            if result.is_err() {
                next.store(jobs.len(), Ordering::Relaxed);
            }
            done.push((index, result));
        }
        done
    };
    let mut results = std::thread::scope(|scope| {
        let spawn = |_| {
            std::thread::Builder::new()
                .spawn_scoped(scope, worker)
                .map_err(during("start a thread"))
        };
        let workers = (0..jobs.len().min(WORKERS)).map(spawn).collect::<io::Result<Vec<_>>>()?;
        let joined = workers
            .into_iter()
            .map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        io::Result::Ok(joined.flatten().collect::<Vec<_>>())
    })?;
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
