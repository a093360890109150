//! `import`: turns another tool's whole experiment into a scenario.

mod booksim;
mod containerlab;
mod draft;
mod roce;

use std::path::Path;

use crate::Error;
use crate::import::{Form, Text};

/// Returns the text of the scenario that the file at `path` describes, and warns of each setting that it leaves out.
/// The scenario's paths count from the working folder.
pub fn import(path: &Path) -> Result<String, Error> {
    let mut warnings = Vec::new();
    let scenario = convert(&draft::read(path)?, path, &mut warnings)?;
    warnings.iter().for_each(|warning| tracing::warn!("{}", crate::printable(warning)));
    Ok(scenario)
}

/// Returns the text of the scenario for `text`, which is the content of the file at `path`.
pub(crate) fn convert(
    text: &Text,
    path: &Path,
    warnings: &mut Vec<String>,
) -> Result<String, Error> {
    match Form::of(text) {
        Some(Form::RoceConfig) => roce::convert(text, path, warnings),
        Some(Form::BookSim) => booksim::convert(text, path, warnings),
        Some(Form::Containerlab) => containerlab::convert(text, path, warnings),
        Some(other) => Err(other.refuse(text, "`import`")),
        None => Err(text.lacks(
            "setting that `import` knows",
            "give a config.txt of HPCC or ConWeave with its TOPOLOGY_FILE and FLOW_FILE, a configuration of BookSim, or a topology of containerlab",
        )),
    }
}
