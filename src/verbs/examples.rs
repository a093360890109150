use clap::Args;
use xorfabric_lab::{Error, Registry, examples, print};

/// List the built-in scenarios, or print one to start your own from
#[derive(Args)]
pub(crate) struct Examples {
    /// The one to print
    name: Option<String>,
}

impl Examples {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        match &self.name {
            Some(name) => print(examples::text(name)?),
            None => print(examples::list()),
        }
    }
}
