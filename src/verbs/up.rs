use clap::Args;
use xorfabric_lab::{Error, print, standing};

use super::{CollectorFlag, Metrics, ScenarioFlags};

/// Leave a scenario's fabric running, without its traffic (needs root)
#[derive(Args)]
pub(crate) struct Up {
    #[command(flatten)]
    scenario: ScenarioFlags,
    /// What to call it. Each node gets the namespace NAME-NODE
    #[arg(long)]
    name: String,
    #[command(flatten)]
    metrics: Metrics,
    #[command(flatten)]
    collector: CollectorFlag,
}

impl Up {
    pub(super) fn run(self) -> Result<(), Error> {
        let name = &self.name;
        let mut options = standing::UpOptions::default();
        (options.metrics, options.log_flags) = (self.metrics.metrics, crate::log::flags());
        options.allow_remote_collector = self.collector.allow_remote_collector;
        standing::up(&self.scenario.load_for(true)?, name, &options)?;
        print(format_args!(
            "{name} is up. Try `xorfabric exec {name} h0 -- ping h1`, and end it with `xorfabric down {name}`.\n"
        ))
    }
}
