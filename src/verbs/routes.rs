use clap::Args;
use xorfabric_lab::{Error, Registry};

use super::{Format, ScenarioFlags};

/// Show the paths between two nodes, their lanes, and the decoding paths around their links
#[derive(Args)]
pub(crate) struct Routes {
    #[command(flatten)]
    scenario: ScenarioFlags,
    /// The host or router at which they start
    #[arg(long, value_name = "NODE")]
    from: String,
    /// The one at which they end
    #[arg(long, value_name = "NODE")]
    to: String,
    /// List no more paths than this. All are counted
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    limit: u32,
    #[command(flatten)]
    format: Format,
}

impl Routes {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        let case = self.scenario.load(registry)?;
        self.format.show(&xorfabric_lab::Routes::new(
            &case,
            &self.from,
            &self.to,
            self.limit as usize,
        )?)
    }
}
