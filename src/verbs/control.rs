use clap::Args;
use xorfabric_lab::{Error, standing};

use super::ScenarioFlags;

/// Run the control daemon on its own. It prints `ready` once it listens
#[derive(Args)]
pub(crate) struct Control {
    #[command(flatten)]
    scenario: ScenarioFlags,
    /// Where to serve its JSON API: unix:PATH
    #[arg(long, value_name = "ADDRESS")]
    listen: String,
}

impl Control {
    pub(super) fn run(self) -> Result<(), Error> {
        standing::serve_control(&self.scenario.load_for(true)?, &self.listen)
    }
}
