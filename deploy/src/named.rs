//! Namespaces that outlive their maker, under the names that `ip netns` shows.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::mount::{self, MountPropagationFlags, UnmountFlags};
use serde::{Deserialize, Serialize};
use xorfabric_proto::NodeId;

use crate::{Namespaces, during};

pub(crate) const FOLDER: &str = "/run/netns";

/// The name of one node's namespace. It records the namespace's inode, so that a namespace which someone else makes
/// under the same name is never mistaken for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Name {
    node: NodeId,
    name: String,
    inode: u64,
}

impl Name {
    /// Returns the node whose namespace has this name.
    pub fn node(&self) -> NodeId {
        self.node
    }

    fn path(&self) -> PathBuf {
        Path::new(FOLDER).join(&self.name)
    }

    pub(crate) fn open(&self) -> io::Result<File> {
        let file =
            File::open(self.path()).map_err(during(format!("open the namespace {}", self.name)))?;
        match file.metadata()?.ino() == self.inode {
            true => Ok(file),
            false => {
                Err(io::Error::other(format!("the namespace {} has been replaced", self.name)))
            }
        }
    }
}

/// Returns the names `FABRIC-NODE` for [`attach`], or an error if any is taken. Record the names first: then [`remove`]
/// can undo `attach`, whatever happens to this process.
pub fn choose(namespaces: &Namespaces, fabric: &str) -> io::Result<Vec<Name>> {
    let name = |(node, file): &(NodeId, File)| {
        let name =
            Name { node: *node, name: format!("{fabric}-{node}"), inode: file.metadata()?.ino() };
        match name.path().symlink_metadata() {
            Ok(_) => Err(io::Error::new(
                io::ErrorKind::AlreadyExists,
                format!("the namespace {} exists", name.name),
            )),
            Err(_) => Ok(name),
        }
    };
    namespaces.all.iter().map(name).collect()
}

/// Gives the namespaces the names from [`choose`].
pub fn attach(namespaces: &Namespaces, names: &[Name]) -> io::Result<()> {
    prepare_folder().map_err(during(format!("prepare {FOLDER}")))?;
    for ((_, file), name) in namespaces.all.iter().zip(names) {
        let source = format!("/proc/self/fd/{}", file.as_raw_fd());
        File::create_new(name.path())
            .and_then(|_| Ok(mount::mount_bind(source, name.path())?))
            .map_err(during(format!("name the namespace {}", name.name)))?;
    }
    Ok(())
}

/// Makes the folder a shared mount point, as `ip netns add` would. If `ip` did so later, it would hide a copy of each
/// of our mounts, which nothing could remove.
fn prepare_folder() -> io::Result<()> {
    fs::create_dir_all(FOLDER)?;
    let folder = File::open(FOLDER)?;
    folder.lock()?;
    let share =
        || mount::mount_change(FOLDER, MountPropagationFlags::SHARED | MountPropagationFlags::REC);
    match share() {
        Err(Errno::INVAL) => {
            Ok(mount::mount_bind_recursive(FOLDER, FOLDER).and_then(|()| share())?)
        }
        result => Ok(result?),
    }
}

/// Opens the namespaces of a fabric, from all its names in their order.
pub fn open(names: &[Name]) -> io::Result<Namespaces> {
    let files = names.iter().map(|name| Ok((name.node, name.open()?)));
    files.collect::<io::Result<_>>().map(Namespaces::from_files)
}

/// Removes each of the `names` that still stands for its namespace, or that was never mounted.
pub fn remove(names: &[Name]) -> io::Result<()> {
    let remove = |name: &Name| {
        let Ok(found) = name.path().symlink_metadata() else { return Ok(()) };
        let is_mounted = found.dev() != fs::metadata(FOLDER)?.dev();
        if is_mounted && found.ino() != name.inode {
            return Ok(());
        } else if is_mounted {
            mount::unmount(name.path(), UnmountFlags::DETACH)?;
        }
        fs::remove_file(name.path())
    };
    // A name that cannot be removed must not keep the others from being removed.
    let results = names
        .iter()
        .map(|name| remove(name).map_err(during(format!("remove the namespace {}", name.name))));
    results.fold(Ok(()), Result::and)
}
