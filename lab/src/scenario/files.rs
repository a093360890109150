//! The files that a scenario names.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use xorfabric_proto::Invalid;

use crate::import::Text;
use crate::{Error, document};

/// The largest file that a scenario may name, in MiB.
const LARGEST_FILE: u64 = 512;

/// A file that a result depends on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Input {
    /// The file's name without its folder, so that a result does not depend on where it was made.
    name: String,
    sha256: String,
    /// For a file that a scenario names, the hash of its fields alone, without comments and layout.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    content_sha256: Option<String>,
}

impl Input {
    pub(super) fn new(path: &Path, bytes: &[u8]) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Self { name, sha256: format!("{:x}", Sha256::digest(bytes)), content_sha256: None }
    }

    fn with_content(self, text: &Text) -> Self {
        let hash = text
            .rows()
            .fold(Sha256::new(), |hash, row| hash.chain_update(row.fields.join(" ") + "\n"));
        Self { content_sha256: Some(format!("{:x}", hash.finalize())), ..self }
    }
}

/// Why a scenario is not accepted.
pub(super) enum Refusal {
    Setting(Invalid),
    /// An error that points into a file which the scenario names.
    File(Error),
}

impl From<Invalid> for Refusal {
    fn from(invalid: Invalid) -> Self {
        Self::Setting(invalid)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::File(error)
    }
}

/// A cache of each file as it was first read, by its path and whether a flag gave that path. All runs of a sweep thus
/// get the same content, even if the file changes meanwhile.
#[derive(Default)]
pub(super) struct Shelf {
    files: Mutex<BTreeMap<(String, bool), Shelved>>,
    /// Whether the cache came from elsewhere, as in a bundle. No file of this machine may then be read.
    is_closed: bool,
}
type Shelved = (Input, Arc<Text>);

/// The content of a `Shelf`, in the form that is sent to another machine.
pub(super) type Stock = Vec<((String, bool), Input, Text)>;

impl Shelf {
    pub(super) fn stock(&self) -> Stock {
        let shelf = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        shelf
            .iter()
            .map(|(key, (input, text))| (key.clone(), input.clone(), Text::clone(text)))
            .collect()
    }
}

impl From<Stock> for Shelf {
    fn from(stock: Stock) -> Self {
        let files =
            stock.into_iter().map(|(key, input, text)| (key, (input, text.into()))).collect();
        Self { files: Mutex::new(files), is_closed: true }
    }
}

pub(super) struct Files<'a> {
    pub(super) shelf: &'a Shelf,
    /// The scenario's folder, to which its paths are relative.
    pub(super) folder: &'a Path,
    /// The keys that flags have set.
    pub(super) flagged: Vec<&'a str>,
    /// All files that have been read so far.
    pub(super) inputs: Vec<Input>,
}

impl Files<'_> {
    fn is_flagged(&self, key: &str) -> bool {
        self.flagged.iter().any(|flagged| key.starts_with(flagged))
    }

    /// Returns the location of `path`, the value of `key`. A flag's path is first looked for in the working directory,
    /// since a shell completes it from there.
    pub(super) fn find(&self, key: &str, path: &str) -> PathBuf {
        if self.is_flagged(key) && Path::new(path).exists() {
            path.into()
        } else {
            self.folder.join(path)
        }
    }

    pub(super) fn read(&mut self, key: &str, path: &str) -> Result<Arc<Text>, Invalid> {
        let mut shelf = self.shelf.files.lock().unwrap_or_else(PoisonError::into_inner);
        let (input, text) = match shelf.entry((path.into(), self.is_flagged(key))) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(_) if self.shelf.is_closed => {
                return Err(Invalid::new(
                    key,
                    format!("{path} has not come with the scenario"),
                    "give both ends the same release",
                ));
            }
            Entry::Vacant(place) => {
                let path = self.find(key, path);
                let bytes = document::read(&path, LARGEST_FILE).map_err(|error| {
                    let cause = format!("cannot read {}: {error}", path.display());
                    Invalid::new(key, cause, "give the path from the scenario's folder")
                })?;
                let text = Text::new(path.display().to_string(), &bytes);
                place.insert((Input::new(&path, &bytes).with_content(&text), text.into()))
            }
        };
        if !self.inputs.contains(input) {
            self.inputs.push(input.clone());
        }
        Ok(text.clone())
    }
}
