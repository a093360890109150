use clap::Args;
use xorfabric_lab::{Error, Registry};

/// The keeper of one program of a scenario's traffic. Only `run` starts it
#[derive(Args)]
pub(crate) struct Resident {}

impl Resident {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        xorfabric_lab::serve_resident()
    }
}
