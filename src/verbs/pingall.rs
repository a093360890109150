use clap::Args;
use xorfabric_lab::{Error, Registry, persistent};

/// Ping every pair of hosts of a running fabric
#[derive(Args)]
pub(crate) struct Pingall {
    /// The fabric's name
    name: String,
}

impl Pingall {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        persistent::pingall(registry, &self.name)
    }
}
