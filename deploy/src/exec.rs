//! Moves this process into the namespaces of a node.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use xorfabric_proto::NodeId;

use crate::named::Name;
use crate::{during, sys};

/// Moves this process, which must have one thread, into a node: its network, its host name, its
/// view of `/sys`, and the files of `etc` in place of those that `/etc` has. Nothing changes for
/// any other process.
pub fn enter_node(name: &Name, etc: &Path) -> io::Result<()> {
    move_into_link_name_space(name.open()?.as_fd(), Some(LinkNameSpaceType::Network))
        .map_err(during("enter the node's namespace"))?;
    take_name(name.node(), etc)?;
    mount_sys().map_err(during("mount /sys"))
}

/// Gives the first process of a PID namespace the host name and the `etc` files of `node`, as [`enter_node`] does. The
/// process must be in the node's network already. It keeps the machine's `/sys` and `/proc` where it may not mount its
/// own, as in some containers.
pub fn become_node(node: NodeId, etc: &Path) -> io::Result<()> {
    take_name(node, etc)?;
    let _ = (mount_sys(), mount::mount("proc", "/proc", "proc", MountFlags::empty(), None));
    Ok(())
}

pub(crate) fn take_name(node: NodeId, etc: &Path) -> io::Result<()> {
    sys::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWUTS)
        .map_err(during("make a mount namespace"))?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .map_err(during("keep mounts private"))?;
    rustix::system::sethostname(node.to_string().as_bytes())
        .map_err(during("set the host name"))?;
    for file in std::fs::read_dir(etc)? {
        let (own, usual) =
            file.map(|file| (file.path(), Path::new("/etc").join(file.file_name())))?;
        if usual.exists() {
            mount::mount_bind(own, &usual)
                .map_err(during(format!("replace {}", usual.display())))?;
        }
    }
    Ok(())
}

fn mount_sys() -> rustix::io::Result<()> {
    // A sysfs lists the interfaces of the namespace that mounted it. If the old one cannot be
    // taken away, the new one covers it.
    let _ = mount::unmount("/sys", UnmountFlags::DETACH);
    mount::mount("sysfs", "/sys", "sysfs", MountFlags::empty(), None)
}
