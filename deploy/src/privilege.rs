//! The right to make namespaces: root's, or that of a user namespace.

use std::{fs, io};

use rustix::process::{Resource, Rlimit, getegid, geteuid, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, UnshareFlags, capabilities};

use crate::{during, sys};

/// Where this process's privilege comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privilege {
    /// The process was started with the privilege.
    Root,
    /// The process has entered a user namespace, which allows veths and AF_PACKET but no `bpf()`.
    UserNamespace,
}

/// Returns whether this process can already make namespaces, links and packet sockets.
pub fn has_privilege() -> bool {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    capabilities(None).is_ok_and(|have| have.effective.contains(needed))
}

/// Raises the soft limit on descriptors to the hard limit. A port takes four descriptors, and the usual soft limit is
/// 1024. If the limit cannot be raised, a small fabric still fits.
pub fn allow_many_descriptors() {
    let hard = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard });
}

/// Makes sure that this process can build a fabric, entering a user namespace if it must. The
/// kernel allows that only while the process has a single thread.
pub fn acquire_privilege() -> io::Result<Privilege> {
    allow_many_descriptors();
    if has_privilege() {
        return Ok(Privilege::Root);
    }
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    // The new network namespace is one in which we may probe for sockets.
    sys::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNET)
        .map_err(|error| match error.kind() {
            // The kernel returns this error for any limit on namespaces. No disk is full.
            io::ErrorKind::StorageFull => {
                io::Error::other("the sysctls `user.max_*_namespaces` allow no more")
            }
            _ => error,
        })
        .map_err(during("make a user namespace"))?;
    let maps = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("0 {user} 1")),
        ("gid_map", format!("0 {group} 1")),
    ];
    for (file, text) in maps {
        fs::write(format!("/proc/self/{file}"), text).map_err(during("set up a user namespace"))?;
    }
    Ok(Privilege::UserNamespace)
}
