use std::path::PathBuf;

use clap::{Args, Subcommand};
use xorfabric_lab::{Error, Registry, guests, print};

/// Prepare the guests on which a simulation runs real programs
#[derive(Args)]
pub(crate) struct Guest {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Build the guests' kernel into your cache, unless it is there, and print its path
    Build {
        /// A tarball or a folder of Linux 6.12 or later [default: the distribution's, in /usr/src]
        #[arg(long, value_name = "PATH")]
        source: Option<PathBuf>,
        /// Build it even if it is there
        #[arg(long)]
        force: bool,
    },
    /// The keeper of one guest's namespaces. Only a simulation starts it
    #[command(hide = true)]
    Jail,
    /// The first process in a guest
    #[command(hide = true)]
    Init,
}

impl Guest {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        match self.action {
            Action::Build { source, force } => {
                print(format!("{}\n", guests::build_kernel(source.as_deref(), force)?.display()))
            }
            Action::Jail => Ok(guests::serve_jail()?),
            Action::Init => guests::serve_init(),
        }
    }
}
