use std::path::PathBuf;

use clap::Args;
use xorfabric_lab::{Error, Registry, import, print};

/// Print the scenario for an experiment of HPCC's or ConWeave's ns-3 simulator
///
/// Save it in the working folder. Each setting that has no equal is named on standard error.
#[derive(Args)]
pub(crate) struct Import {
    /// The experiment's config.txt
    file: PathBuf,
}

impl Import {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        print(import(&self.file)?)
    }
}
