//! Builds a fabric's network namespaces and veths by netlink, and lends a router its interfaces.
//!
//! A fabric touches nothing in the namespace that it was started in, and no route leads out of it.
//! Namespaces are held by descriptor, so they vanish with their process unless they are given names.

mod blueprint;
mod carrier;
mod ethtool;
mod exec;
mod host_drops;
mod loan;
pub mod named;
mod namespace;
mod netlink;
mod privilege;
#[expect(unsafe_code, reason = "the system calls that have no safe wrapper")]
mod sys;

use std::io;

pub use blueprint::{HOST_INTERFACE, has_ipv6, has_veth, needs_tcp_ecn, router_interface};
pub use carrier::Carriers;
pub use exec::{become_node, enter_node};
pub use host_drops::{HostDrops, host_drops};
pub use loan::{Interface, Loan};
pub use namespace::Namespaces;
pub use netlink::asks_for_tcp_ecn;
pub use privilege::{Privilege, acquire_privilege, allow_many_descriptors, has_privilege};
pub use sys::{TcpState, disable_udp_checksum, tcp_state};

/// Turns an error into one that says what was being done.
fn during<E: Into<io::Error>>(what: impl std::fmt::Display) -> impl FnOnce(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("cannot {what}: {error}"))
    }
}
