//! Running a scenario from a program.

use std::path::{Path, PathBuf};

use xorfabric_lab::{Error, Registry, RunOptions, Source};

/// The runs of one scenario, as `xorfabric run` does them. They are simulated unless [`Self::live`] is called.
///
/// Programs and guests need `xorfabric` of the same release on the path, unless this program calls [`main`](crate::main).
#[must_use]
pub struct Experiment {
    source: Source,
    options: RunOptions,
}

impl Experiment {
    /// Reads the scenario file at `path`, or if there is none, the built-in scenario of that name.
    pub fn open(path: impl AsRef<Path>, registry: &Registry) -> Result<Self, Error> {
        Source::open(path.as_ref(), registry).map(Self::new)
    }

    /// Reads the `text` of a scenario. The paths in it start at the current folder.
    pub fn parse(text: &str, registry: &Registry) -> Result<Self, Error> {
        Source::parse("scenario".into(), text.as_bytes(), registry).map(Self::new)
    }

    fn new(source: Source) -> Self {
        Self { source, options: RunOptions { sim: true, ..RunOptions::default() } }
    }

    /// Changes one setting for all runs, as `--set KEY=VALUE` does.
    pub fn set(mut self, setting: impl Into<String>) -> Self {
        self.options.set.push(setting.into());
        self
    }

    /// Runs once for each of several values, as `--vary KEY=V1,V2` does.
    pub fn vary(mut self, values: impl Into<String>) -> Self {
        self.options.vary.push(values.into());
        self
    }

    /// Also writes the results, the flows and the report to `folder`, as `--out` does.
    pub fn out(mut self, folder: impl Into<PathBuf>) -> Self {
        self.options.out = Some(folder.into());
        self
    }

    /// Runs with real packets. Without root, the process moves into a user namespace, and must not have started a
    /// thread. A process for each router needs a program that calls [`main`](crate::main).
    pub fn live(mut self) -> Self {
        self.options.sim = false;
        self
    }

    /// Does all runs, and returns the document that `docs/results.md` describes. Warnings go to `tracing`.
    pub fn run(self) -> Result<serde_json::Value, Error> {
        xorfabric_lab::Experiment::new(self.source, self.options)?.results()
    }
}
