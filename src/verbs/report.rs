use std::path::PathBuf;

use clap::Args;
use xorfabric_lab::{Error, Registry, print, rebuild_report};

/// Make report.html and its plots anew from a saved result
#[derive(Args)]
pub(crate) struct Report {
    /// A folder that --out has written
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

impl Report {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        print(format_args!("{}\n", rebuild_report(&self.folder)?.display()))
    }
}
