use clap::Args;
use xorfabric_lab::{Error, Experiment, Registry};

use super::run::RunFlags;

/// Run the built-in hot spot under each mechanism, side by side, and two cases in which a code beats routing
#[derive(Args)]
pub(crate) struct Demo {
    /// Simulate stock Redis as the victim, at 100 Gbit/s. It needs `xorfabric guest build`
    #[arg(long, group = "simulated")]
    guests: bool,
    #[command(flatten)]
    flags: RunFlags,
}

impl Demo {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        let kind =
            if self.guests { xorfabric_lab::Demo::Guests } else { xorfabric_lab::Demo::HotSpot };
        Experiment::demo(kind, self.flags.into(), registry)?.run()
    }
}
