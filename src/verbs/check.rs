use clap::Args;
use xorfabric_lab::{Error, Registry};

use super::{Format, ScenarioFlags};

/// Validate a scenario, build its tables, and prove them free of deadlock
#[derive(Args)]
pub(crate) struct Check {
    #[command(flatten)]
    scenario: ScenarioFlags,
    #[command(flatten)]
    format: Format,
}

impl Check {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        let case = self.scenario.load(registry)?;
        let check = xorfabric_lab::Check::new(&case)?;
        self.format.show(&check)?;
        check.verdict()
    }
}
