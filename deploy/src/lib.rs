//! Fabrics on the wall clock: their network namespaces and veths, their processes, and the RPC between those.
//!
//! A fabric touches nothing in the namespace that it was started in, and no route leads out of it.
//! Namespaces are held by descriptor, so they vanish with their process unless they are given names.

pub mod agents;
mod blueprint;
mod carrier;
mod coordinator;
mod driver;
mod ethtool;
mod exec;
pub mod guest;
pub mod handshake;
mod host_drops;
mod interface;
pub mod named;
mod namespace;
mod netlink;
mod privilege;
mod process;
pub mod rpc;
mod supervisor;
#[expect(unsafe_code, reason = "the system calls that have no safe wrapper")]
mod sys;
mod xdp_features;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use blueprint::{HOST_INTERFACE, has_ipv6, needs_tcp_ecn, router_interface};
pub use carrier::Carriers;
pub use coordinator::{Coordinator, Generator};
pub use driver::{Driver, PauseSettings};
pub use exec::{become_node, enter_node};
pub use host_drops::{HostDrops, host_drops};
pub use interface::{Interface, InterfaceGuard};
pub use namespace::Namespaces;
pub use netlink::asks_for_tcp_ecn;
pub use privilege::{Privilege, acquire_privilege, allow_many_descriptors, has_privilege};
pub use process::Process;
pub use supervisor::Supervisor;
pub use sys::{TcpState, disable_udp_checksum, tcp_state};
pub use xdp_features::XdpFeatures;

/// Locks `mutex`, even if a thread has panicked while holding it. That panic has been printed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns a function that adds to an error `what` was being done.
fn during<E: Into<io::Error>>(what: impl std::fmt::Display) -> impl FnOnce(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("cannot {what}: {error}"))
    }
}
