//! A file that is written under a temporary name, so that it appears whole or not at all.

use std::fs::{self, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::TempPath;

use crate::Error;

const PREFIX: &str = ".xorfabric-draft-";

/// A complete file that does not have its name yet. Dropping the draft removes the file.
pub(crate) struct Draft {
    name: String,
    target: PathBuf,
    temporary: TempPath,
}

/// Returns a temporary name. It ends in a checksum of its `random` part, which no name of a user's file does.
fn temporary_name(random: &str) -> String {
    format!("{PREFIX}{random}-{:.16x}", Sha256::digest(random))
}

/// Returns the SHA-256 of the file at `path`, in hex.
pub(super) fn sha256(path: &Path) -> io::Result<String> {
    let mut hasher = Sha256::new();
    io::copy(&mut fs::File::open(path)?, &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()))
}

/// Creates an empty temporary file in `folder`.
pub(super) fn create(folder: &Path) -> io::Result<tempfile::NamedTempFile> {
    let name = temporary_name(&format!("{:x}", RandomState::new().hash_one(std::process::id())));
    // As for any new file, the umask decides the mode.
    tempfile::Builder::new()
        .prefix(&name)
        .rand_bytes(0)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
}

/// Removes the drafts that killed processes have left in `folder`. The caller must hold the folder's lock.
pub(super) fn remove_abandoned(folder: &Path) {
    let is_draft = |name: &str| {
        let parts = name.strip_prefix(PREFIX).and_then(|rest| rest.split_once('-'));
        parts.is_some_and(|(random, _)| name == temporary_name(random))
    };
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_draft) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

impl Draft {
    /// Writes the file that is to become `name` in `folder`, and syncs it to the disk.
    pub(crate) fn write(
        folder: &Path,
        name: &str,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Self, Error> {
        let write = || {
            let mut writer = BufWriter::new(create(folder)?);
            fill(&mut writer)?;
            let file = writer.into_inner().map_err(io::IntoInnerError::into_error)?;
            file.as_file().sync_all()?;
            io::Result::Ok(file.into_temp_path())
        };
        let target = folder.join(name);
        let temporary = write().map_err(Error::during(format!("write {}", target.display())))?;
        Ok(Self { name: name.into(), target, temporary })
    }

    /// Returns the path that the file will have, relative to its folder.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Returns the SHA-256 of the draft's content, in hex.
    pub(super) fn sha256(&self) -> Result<String, Error> {
        sha256(&self.temporary).map_err(Error::during(format!("write {}", self.target.display())))
    }

    /// Gives the file its name in one step, replacing any file that has the name.
    pub(super) fn publish(self) -> Result<(), Error> {
        let failed = Error::during(format!("write {}", self.target.display()));
        let folder = self.target.parent().map_or(Ok(()), fs::create_dir_all);
        folder.and_then(|()| Ok(self.temporary.persist(&self.target)?)).map_err(failed)
    }
}
