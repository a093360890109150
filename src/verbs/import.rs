use std::path::PathBuf;

use clap::Args;
use xorfabric_lab::{Error, Registry, import, print};

/// Print the scenario for another tool's experiment
///
/// Save it in the working folder. Each setting that has no equal is named on standard error.
#[derive(Args)]
pub(crate) struct Import {
    /// A config.txt of HPCC or ConWeave, a configuration of BookSim, or a topology of containerlab
    file: PathBuf,
}

impl Import {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        print(import(&self.file)?)
    }
}
