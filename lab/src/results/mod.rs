//! The results of runs, and the files that hold them. `docs/results.md` describes every field.

mod changes;
pub(crate) mod columns;
pub(crate) mod names;
pub(crate) mod records;
mod run;
mod seeds;
mod timeline;
pub(crate) mod unlisted;

use serde::Serialize;

pub(crate) use self::run::{Measured, Mode, Run, ScenarioRecord, by_key};
pub(crate) use self::seeds::Summary;
pub(crate) use self::timeline::Timeline;

pub(crate) const FORMAT: u32 = 1;

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The name of the result in the folder of `--out`.
pub(crate) const RESULT: &str = "result.json";

#[derive(Serialize)]
pub(crate) struct Results<'a> {
    format: u32,
    version: &'static str,
    pub(crate) runs: Vec<&'a Run>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) over_seeds: Vec<Summary>,
}

impl<'a> Results<'a> {
    /// Returns the results of a sweep's finished `runs`.
    pub(crate) fn of(runs: &'a [Option<Run>]) -> Self {
        let runs: Vec<_> = runs.iter().flatten().collect();
        Self { format: FORMAT, version: VERSION, over_seeds: seeds::summarise(&runs), runs }
    }
}
