//! Files that end in their own hash, for places where no manifest can be kept.

use std::path::Path;

use sha2::{Digest, Sha256};

use super::draft::Draft;
use super::folder::read_regular;
use crate::Error;

const HEX_DIGITS: usize = 64;

/// The text around the hash at the end of a file. It keeps the file valid in its format, as an HTML comment does.
pub(crate) struct Seal {
    pub(crate) before: &'static str,
    pub(crate) after: &'static str,
}

impl Seal {
    fn of(&self, body: &[u8]) -> String {
        format!("{}{:x}{}", self.before, Sha256::digest(body), self.after)
    }

    /// Returns the whole file at `path`, if it has this seal and has not been edited.
    pub(crate) fn read(&self, path: &Path) -> Option<Vec<u8>> {
        let bytes = read_regular(path)?;
        let body_len =
            bytes.len().checked_sub(self.before.len() + HEX_DIGITS + self.after.len())?;
        let (body, seal) = bytes.split_at(body_len);
        (seal == self.of(body).as_bytes()).then_some(bytes)
    }

    /// Writes `body` and its seal to `name` in `folder`. An existing file is replaced only if its seal is intact.
    pub(crate) fn write(&self, folder: &Path, name: &str, body: &str) -> Result<(), Error> {
        let draft =
            Draft::write(folder, name, |out| write!(out, "{body}{}", self.of(body.as_bytes())))?;
        let path = folder.join(name);
        if path.symlink_metadata().is_ok() && self.read(&path).is_none() {
            return Err(Error::bad_input(
                format!("{} exists, and was edited or is not this command's", path.display()),
                "move it away",
            ));
        }
        draft.publish()
    }
}
