use clap::Args;
use xorfabric_lab::{Bounds, Error, Registry};

use super::{Format, ScenarioFlags};

/// Predict each traffic's mean delay and bound its tail, without running
#[derive(Args)]
pub(crate) struct Bound {
    #[command(flatten)]
    scenario: ScenarioFlags,
    #[command(flatten)]
    format: Format,
}

impl Bound {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        self.format.show(&Bounds::new(&self.scenario.load(registry)?))
    }
}
