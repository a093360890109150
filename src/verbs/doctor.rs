use clap::Args;
use xorfabric_lab::{Error, Registry};

use super::Format;

/// Say what this machine can do
#[derive(Args)]
pub(crate) struct Doctor {
    #[command(flatten)]
    format: Format,
}

impl Doctor {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        self.format.show(&xorfabric_lab::Doctor::examine())
    }
}
