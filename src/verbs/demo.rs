use clap::Args;
use xorfabric_lab::{Error, Experiment, Registry};

use super::run::RunFlags;

/// Run the built-in hot spot under each mechanism, side by side
#[derive(Args)]
pub(crate) struct Demo {
    #[command(flatten)]
    flags: RunFlags,
}

impl Demo {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        Experiment::demo(self.flags.into(), registry)?.run()
    }
}
