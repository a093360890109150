use clap::Args;
use xorfabric_lab::{Error, Registry, Source, persistent, print};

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
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        let name = &self.name;
        let options = persistent::UpOptions {
            set: self.scenario.set,
            metrics: self.metrics.metrics,
            allow_remote_collector: self.collector.allow_remote_collector,
            log_flags: crate::log::flags(),
        };
        persistent::up(&Source::open(&self.scenario.file, registry)?, name, &options)?;
        print(format_args!(
            "{name} is up. Try `xorfabric exec {name} h0 -- ping h1`, and end it with `xorfabric down {name}`.\n"
        ))
    }
}
