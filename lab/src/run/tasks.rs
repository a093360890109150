//! The folder in which the tasks of a sweep on Slurm leave their runs.
//!
//! Tasks run at once on many machines, and cannot share a manifest. So each leaves one sealed file.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;
use crate::files::{Folder, Seal};

/// The name of the tasks' folder inside the folder of `--out`.
pub(super) const SUBFOLDER: &str = "slurm";
/// The seal is the last field of a JSON object.
const SEAL: Seal = Seal { before: ",\"sha256\":\"", after: "\"}\n" };

/// The result that one task leaves in the shared folder.
#[derive(Serialize, Deserialize)]
pub(super) struct TaskResult {
    pub(super) version: String,
    pub(super) run: Value,
    /// The text of each file of flow records. The list is empty without `--out`.
    pub(super) records: Vec<String>,
    /// The content of each file that programs have left.
    pub(super) contents: Vec<Vec<u8>>,
}

pub(super) fn file_name(task: usize) -> String {
    format!("{task}.json")
}

impl TaskResult {
    pub(super) fn write(&self, folder: &Path, task: usize) -> Result<(), Error> {
        let json = serde_json::to_string(self).map_err(Error::failed)?;
        SEAL.write(folder, &file_name(task), json.strip_suffix('}').unwrap_or(&json))
    }

    /// Returns what `task` has left in `folder`, unless that is missing or was edited.
    pub(super) fn read(folder: &Path, task: usize) -> Option<Self> {
        serde_json::from_slice(&SEAL.read(&folder.join(file_name(task)))?).ok()
    }
}

/// Enters the files that tasks have left in the manifest of their `folder`.
pub(super) fn adopt_results(folder: &mut Folder) {
    for name in folder.entries("") {
        let is_task = name.strip_suffix(".json").is_some_and(|stem| stem.parse::<usize>().is_ok());
        if is_task && SEAL.read(&folder.path().join(&name)).is_some() {
            folder.adopt(&name);
        }
    }
}

/// Removes the script and what the tasks have left, and then the `folder` if it is empty.
pub(super) fn remove(mut folder: Folder) -> Result<(), Error> {
    adopt_results(&mut folder);
    let names: Vec<_> = folder.written().map(String::from).collect();
    folder.commit(&names, Vec::new())?;
    let _ = fs::remove_dir(folder.path());
    Ok(())
}

/// Removes what an unfinished sweep on Slurm has left under `out`, the folder of a result.
pub(super) fn remove_leftovers(out: &Path) -> Result<(), Error> {
    let path = out.join(SUBFOLDER);
    if Folder::has_manifest(&path) { remove(Folder::lock(&path)?) } else { Ok(()) }
}
