use clap::Args;
use xorfabric_lab::{Error, Registry, persistent};

/// Remove a running fabric
#[derive(Args)]
pub(crate) struct Down {
    /// The fabric's name
    name: String,
}

impl Down {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        persistent::down(&self.name)
    }
}
