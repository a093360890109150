//! The folder of `--out`.
//!
//! Every file there describes the `result.json` beside it, whenever the process is killed. A save first removes the
//! files that the new result would outdate, then replaces `result.json`, and only then adds the new runs' records.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::files::{Draft, Folder, read_regular};
use crate::report::{self, REPORT};
use crate::results::records::{self, Format};
use crate::results::{FORMAT, VERSION, by_key};
use crate::results::{RESULT, Results, Run};
use crate::traffic::FlowRecord;
use crate::{Case, Error, Override};

pub(super) struct Output {
    folder: Folder,
    /// The names of the records of the runs that are done. All other files in the manifest go at the next save.
    current_records: BTreeSet<String>,
    /// The records that the next save publishes.
    drafts: Vec<Draft>,
}

/// The result that a folder had when the command began.
pub(super) struct Earlier {
    pub(super) runs: Vec<Value>,
    /// Why it cannot be resumed whatever its runs are: another version has written it, or it is damaged.
    pub(super) obstacle: Option<String>,
}

/// Returns a run's varied values, as its result has them.
pub(super) fn varied_json(varied: &[Override]) -> Value {
    by_key(varied, serde_json::value::Serializer).unwrap_or_default()
}

/// Returns the names of the records that a run writes. A run without flows writes none.
pub(super) fn record_names(case: &Case, varied: &[Override]) -> Vec<String> {
    let varied = varied_json(varied);
    Format::of(case).iter().map(|format| format.file_name(&varied)).collect()
}

impl Output {
    /// Creates and locks the folder, so that no other command writes a result there.
    pub(super) fn open(path: &Path) -> Result<Self, Error> {
        let folder = report::lock_result_folder(path)?;
        folder.check_replaceable([RESULT])?;
        Ok(Self { folder, current_records: BTreeSet::new(), drafts: Vec::new() })
    }

    pub(super) fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Reads the result that is in the folder, if there is one.
    pub(super) fn earlier(&self) -> Option<Earlier> {
        let bytes = read_regular(&self.path().join(RESULT))?;
        let saved: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        Some(Earlier {
            runs: saved["runs"].as_array().cloned().unwrap_or_default(),
            obstacle: match saved["version"].as_str() {
                Some(VERSION) if saved["format"] == FORMAT => None,
                Some(other) => {
                    Some(format!("xorfabric {other} has written it, and this is {VERSION}"))
                }
                None => Some("it is no result of xorfabric".into()),
            },
        })
    }

    pub(super) fn has_report(&self) -> bool {
        self.folder.has(REPORT)
    }

    /// Returns whether the folder has files of an earlier command.
    pub(super) fn has_written_files(&self) -> bool {
        self.folder.written().next().is_some()
    }

    /// Keeps the records of a run that an earlier command did. Returns false, and keeps none, if one of them is gone.
    pub(super) fn keep_records(&mut self, names: &[String]) -> bool {
        let has_all = names.iter().all(|name| self.folder.has(name));
        if has_all {
            self.current_records.extend(names.iter().cloned());
        }
        has_all
    }

    /// Returns an error if the sweep would replace or outdate a file that is the user's. It will write the records
    /// with these `record_names`, and plots of the traffic with these `traffic_names`.
    pub(super) fn check_replaceable(
        &self,
        record_names: &[String],
        traffic_names: &BTreeSet<String>,
    ) -> Result<(), Error> {
        let mut names = self.obsolete();
        names.extend(report::possible_report_files(&self.folder, traffic_names));
        names.extend(
            record_names.iter().filter(|name| !self.current_records.contains(*name)).cloned(),
        );
        self.folder.check_replaceable(names)
    }

    /// Returns the files that a new `result.json` outdates. The report comes first, since it links to the plots.
    fn obsolete(&self) -> Vec<String> {
        let is_obsolete = |name: &&str| *name != RESULT && !self.current_records.contains(*name);
        let mut names: Vec<_> =
            self.folder.written().filter(is_obsolete).map(String::from).collect();
        names.sort_by_key(|name| name != REPORT);
        names
    }

    /// Removes the earlier result and all its files.
    pub(super) fn clear(&mut self) -> Result<(), Error> {
        let mut names = self.obsolete();
        names.push(RESULT.into());
        self.folder.commit(&names, Vec::new())
    }

    /// Writes one record of a run, for the next save to publish.
    pub(super) fn add_record(
        &mut self,
        name: &str,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), Error> {
        self.drafts.push(Draft::write(self.folder.path(), name, fill)?);
        Ok(())
    }

    /// Writes the records of a run's `flows`, for the next save to publish. After an error it publishes none of them.
    pub(super) fn add_flows(
        &mut self,
        case: &Case,
        varied: &[Override],
        flows: &[FlowRecord],
    ) -> Result<(), Error> {
        let varied = varied_json(varied);
        let draft = |format: &Format| {
            let name = format.file_name(&varied);
            Draft::write(self.folder.path(), &name, |out| {
                records::write(*format, case, &varied, flows, out)
            })
        };
        let drafts = Format::of(case).iter().map(draft).collect::<Result<Vec<_>, _>>()?;
        self.drafts.extend(drafts);
        Ok(())
    }

    /// Writes the files that the programs of a `run` have left, for the next save to publish.
    pub(super) fn add_files(&mut self, run: &mut Run) -> Result<(), Error> {
        let mut all = run.files.iter().zip(std::mem::take(&mut run.contents));
        all.try_for_each(|(name, content)| self.add_record(name, |out| out.write_all(&content)))
    }

    /// Replaces the folder's result with `results`.
    pub(super) fn save(&mut self, results: &Results) -> Result<(), Error> {
        let result = Draft::write(self.folder.path(), RESULT, |out| {
            serde_json::to_writer_pretty(&mut *out, results)?;
            writeln!(out)
        })?;
        let obsolete = self.obsolete();
        let record_names: Vec<_> =
            self.drafts.iter().map(|draft| draft.name().to_owned()).collect();
        let drafts = [result].into_iter().chain(self.drafts.drain(..)).collect();
        self.folder.commit(&obsolete, drafts)?;
        self.current_records.extend(record_names);
        Ok(())
    }

    /// Writes the report of the saved result, and returns its path.
    pub(super) fn write_report(&mut self) -> Result<PathBuf, Error> {
        report::write_report(&mut self.folder)
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path().join(RESULT).display().fmt(f)
    }
}
