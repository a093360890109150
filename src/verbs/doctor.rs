use clap::Args;
use xorfabric_lab::{Error, Registry};

use super::Format;

/// Say what this machine can do, or one of its interfaces
#[derive(Args)]
pub(crate) struct Doctor {
    /// An interface for `router`. It is only read
    interface: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Doctor {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        match self.interface {
            Some(name) => self.format.show(&xorfabric_lab::InterfaceDoctor::examine(&name)?),
            None => self.format.show(&xorfabric_lab::Doctor::examine()),
        }
    }
}
