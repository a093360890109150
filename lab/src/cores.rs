//! CPU cores: checking those that a file asks for, and lowering a thread's priority.

use rustix::thread::{CpuSet, sched_getaffinity};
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

/// Lets the calling thread run only when others leave its core free, as far as the system allows.
pub(crate) fn yield_to_others() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19);
}
