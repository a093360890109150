//! A folder that this program shares with the user, and the manifest of the files that it has written there.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Component, Path, PathBuf};

use super::draft::{self, Draft};
use crate::Error;

const MANIFEST: &str = ".xorfabric-files.json";
/// The placeholder in the manifest for the hash of a file that another program is writing for us.
const ANY_CONTENT: &str = "any";
/// The most files that one error names.
const MOST_NAMED: usize = 10;

/// For the path of each file, its SHA-256. A file has two while it is being replaced.
type Manifest = BTreeMap<String, BTreeSet<String>>;

/// Who owns the file that has a given name.
#[derive(Clone, Copy, PartialEq)]
enum Ownership {
    Absent,
    /// This program wrote the file, and it is unchanged.
    Ours,
    /// This program wrote a file of this name, but the content is now another.
    Edited,
    Foreign,
}

/// A folder that no other command can write to until this value is dropped. File names are paths
/// relative to the folder.
pub(crate) struct Folder {
    path: PathBuf,
    manifest: Manifest,
    _lock: File,
}

/// Returns the content of `path` if it is a regular file, and not a link, a pipe or a device.
pub(crate) fn read_regular(path: &Path) -> Option<Vec<u8>> {
    path.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
    fs::read(path).ok()
}

impl Folder {
    /// Creates the folder if need be, checks that it is writable, locks it, and reads its manifest.
    pub(crate) fn lock(path: &Path) -> Result<Self, Error> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let refusal = |cause: &dyn Display| {
            Error::bad_input(
                format!("cannot write to {}: {cause}", path.display()),
                "choose another folder",
            )
        };
        let lock = fs::create_dir_all(path)
            .and_then(|()| draft::create(path))
            .and_then(|_| File::open(path))
            .map_err(|error| refusal(&error))?;
        match lock.try_lock() {
            Ok(()) => draft::remove_abandoned(path),
            Err(TryLockError::WouldBlock) => {
                return Err(refusal(&"another command is writing there"));
            }
            // Some shared file systems have no locks.
            Err(TryLockError::Error(_)) => {}
        }

        let mut manifest = Manifest::new();
        if Self::has_manifest(path) {
            let is_inside = |name: &String| {
                Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
            };
            manifest = read_regular(&path.join(MANIFEST))
                .and_then(|bytes| serde_json::from_slice::<Manifest>(&bytes).ok())
                .filter(|manifest| !manifest.is_empty() && manifest.keys().all(is_inside))
                .ok_or_else(|| {
                    refusal(&format!("its {MANIFEST} is damaged"))
                        .remedy("move that file away, or choose another folder")
                })?;
        }
        let mut folder = Self { path: path.into(), manifest, _lock: lock };
        folder.forget_missing();
        Ok(folder)
    }

    /// Returns whether the folder at `path` has a manifest.
    pub(crate) fn has_manifest(path: &Path) -> bool {
        path.join(MANIFEST).symlink_metadata().is_ok()
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Returns whether anything has this `name`, even a broken link.
    pub(crate) fn has(&self, name: &str) -> bool {
        self.path.join(name).symlink_metadata().is_ok()
    }

    /// Returns the names in the manifest, including those of files that have been edited since.
    pub(crate) fn written(&self) -> impl Iterator<Item = &str> {
        self.manifest.keys().map(String::as_str)
    }

    /// Returns the names of all entries of `subfolder`, whoever wrote them. An empty `subfolder` is the folder itself.
    pub(crate) fn entries(&self, subfolder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path.join(subfolder)).into_iter().flatten().flatten();
        let paths = entries.map(|entry| Path::new(subfolder).join(entry.file_name()));
        paths.filter_map(|path| path.into_os_string().into_string().ok()).collect()
    }

    /// Returns the subfolder in the path of `name` that is a link or a file, if any. Nothing is written through a link.
    fn obstacle<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.match_indices('/').map(|(end, _)| &name[..end]).find(|subfolder| {
            self.path.join(subfolder).symlink_metadata().is_ok_and(|found| !found.is_dir())
        })
    }

    /// Returns the SHA-256 of `name`, if it is a regular file.
    fn sha256(&self, name: &str) -> Option<String> {
        let path = self.path.join(name);
        let is_file = self.obstacle(name).is_none() && path.symlink_metadata().ok()?.is_file();
        is_file.then(|| draft::sha256(&path).ok())?
    }

    fn ownership(&self, name: &str) -> Ownership {
        if !self.has(name) && self.obstacle(name).is_none() {
            return Ownership::Absent;
        }
        let Some(known) = self.manifest.get(name) else { return Ownership::Foreign };
        match self.sha256(name) {
            Some(found) if known.contains(&found) || known.contains(ANY_CONTENT) => Ownership::Ours,
            _ => Ownership::Edited,
        }
    }

    /// Enters `name` in the manifest with its present content. The caller has other proof that the file is ours.
    pub(crate) fn adopt(&mut self, name: &str) {
        if let Some(sha256) = self.sha256(name) {
            self.manifest.insert(name.into(), [sha256].into());
        }
    }

    /// Enters `names` in the manifest for files that another program will write for us, such as Slurm's logs.
    pub(crate) fn reserve(&mut self, names: &[String]) -> Result<(), Error> {
        self.check_replaceable(names)?;
        self.manifest.extend(names.iter().map(|name| (name.clone(), [ANY_CONTENT.into()].into())));
        self.save_manifest()
    }

    /// Returns an error if any of `names` must not be replaced or removed. The error lists those files.
    pub(crate) fn check_replaceable(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<(), Error> {
        let conflict = |name: &str| {
            let (name, cause) = match (self.obstacle(name), self.ownership(name)) {
                (Some(subfolder), _) => (subfolder, "is a link or a file, not a folder"),
                (_, Ownership::Absent | Ownership::Ours) => return None,
                (_, Ownership::Edited) => (name, "has been edited since xorfabric wrote it"),
                (_, Ownership::Foreign) => {
                    (name, "exists, and nothing proves that xorfabric wrote it")
                }
            };
            Some(format!("{} {cause}", self.path.join(name).display()))
        };
        let conflicts: BTreeSet<_> =
            names.into_iter().filter_map(|name| conflict(name.as_ref())).collect();
        if conflicts.is_empty() {
            return Ok(());
        }
        let mut lines: Vec<_> = conflicts.iter().take(MOST_NAMED).cloned().collect();
        if conflicts.len() > MOST_NAMED {
            lines.push(format!("and {} more", conflicts.len() - MOST_NAMED));
        }
        Err(Error::bad_input(
            lines.join("\n"),
            "move such files away, or choose another folder; even `--force` does not replace them",
        ))
    }

    /// Removes the `obsolete` files and then publishes the `drafts`, each in the given order. An obsolete file that is
    /// not ours is kept, and a draft in the place of such a file is an error that changes nothing.
    ///
    /// Whenever the process is killed, the manifest has the hash of each file that is there.
    pub(crate) fn commit(&mut self, obsolete: &[String], drafts: Vec<Draft>) -> Result<(), Error> {
        self.check_replaceable(drafts.iter().map(Draft::name))?;
        let hashes = drafts.iter().map(Draft::sha256).collect::<Result<Vec<_>, _>>()?;
        for (draft, sha256) in drafts.iter().zip(&hashes) {
            self.manifest.entry(draft.name().to_owned()).or_default().insert(sha256.clone());
        }
        self.save_manifest()?;

        for name in obsolete {
            let path = self.path.join(name);
            match self.ownership(name) {
                Ownership::Absent => {}
                Ownership::Ours => fs::remove_file(&path)
                    .map_err(Error::during(format!("remove {}", path.display())))?,
                Ownership::Edited | Ownership::Foreign => {
                    tracing::warn!("{} is out of date, but is kept: it was edited", path.display());
                }
            }
            self.manifest.remove(name);
        }
        for (draft, sha256) in drafts.into_iter().zip(hashes) {
            let name = draft.name().to_owned();
            draft.publish()?;
            self.manifest.insert(name, [sha256].into());
        }
        self.save_manifest()
    }

    fn forget_missing(&mut self) {
        self.manifest.retain(|name, _| self.path.join(name).symlink_metadata().is_ok());
    }

    fn save_manifest(&self) -> Result<(), Error> {
        if self.manifest.is_empty() {
            return match fs::remove_file(self.path.join(MANIFEST)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    Err(Error::during(format!("remove {MANIFEST}"))(error))
                }
                _ => Ok(()),
            };
        }
        let fill = |out: &mut dyn io::Write| Ok(serde_json::to_writer_pretty(out, &self.manifest)?);
        Draft::write(&self.path, MANIFEST, fill)?.publish()
    }
}
