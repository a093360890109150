use clap::Args;
use xorfabric_lab::{Error, Registry, persistent};

/// Cut, repair or change a link of a running fabric
#[derive(Args)]
pub(crate) struct Link {
    /// The fabric's name
    name: String,
    /// The node at one end
    a: String,
    /// The node at the other
    b: String,
    /// down (both ends see that at once), blackhole (only hellos find that), pause-storm, up, or set
    action: String,
    /// After set: new values for rate, delay, jitter, loss or loss_control
    #[arg(value_name = "KEY=VALUE")]
    values: Vec<String>,
}

impl Link {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        persistent::link(registry, &self.name, [&self.a, &self.b], &self.action, &self.values)
    }
}
