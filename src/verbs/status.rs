use clap::Args;
use xorfabric_lab::{Error, Registry, persistent};

use super::Format;

/// List the running fabrics, or describe one
#[derive(Args)]
pub(crate) struct Status {
    /// The fabric's name
    name: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Status {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        match &self.name {
            Some(name) => self.format.show(&persistent::Status::read(name)?),
            None => self.format.show(&persistent::Overview::read()?),
        }
    }
}
