//! CPU cores: checking those that a file asks for, keeping to one, and lowering a thread's priority.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use xorfabric_proto::Invalid;

/// Returns an error at `key` if this process may not run on one of `cores`.
pub(crate) fn check(key: &str, cores: &[usize]) -> Result<(), Invalid> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let is_allowed = |core: usize| core < CpuSet::MAX_CPU && allowed.is_set(core);
    let Some(index) = cores.iter().position(|&core| !is_allowed(core)) else { return Ok(()) };
    let all: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| is_allowed(core)).collect();
    let cause = format!("this process cannot run on core {}", cores[index]);
    Err(Invalid::new(format!("{key}[{index}]"), cause, format!("choose from {all:?}")))
}

/// A guard that keeps the calling thread, and the processes that it starts, on one core.
pub(crate) struct ClaimedCore {
    allowed: CpuSet,
    /// An abstract socket that tells other simulations, of any process, that the core is taken.
    _claim: Option<UnixDatagram>,
}

impl ClaimedCore {
    /// Takes a core that no other simulation has, or else the one that the thread is on.
    pub(crate) fn claim() -> Self {
        let (allowed, current) = (sched_getaffinity(None).unwrap_or_default(), sched_getcpu());
        let try_core = |core: usize| {
            let name = SocketAddr::from_abstract_name(format!("xorfabric-core-{core}")).ok()?;
            Some((core, UnixDatagram::bind_addr(&name).ok()?))
        };
        let others = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let (core, claim) = [current].into_iter().chain(others).find_map(try_core).unzip();
        let mut only = CpuSet::new();
        only.set(core.unwrap_or(current));
        // If this fails, the simulation is only slower.
        let _ = sched_setaffinity(None, &only);
        Self { allowed, _claim: claim }
    }
}

impl Drop for ClaimedCore {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.allowed);
    }
}

/// Lets the calling thread run only when others leave its core free, as far as the system allows.
pub(crate) fn yield_to_others() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19);
}
