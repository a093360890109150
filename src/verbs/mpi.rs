use std::ffi::OsString;

use clap::{Args, Subcommand};
use xorfabric_lab::{Error, Registry, mpi};

/// A part of a scenario's `mpi`. Only `run` starts it
#[derive(Args)]
pub(crate) struct Mpi {
    #[command(subcommand)]
    part: Part,
}

#[derive(Subcommand)]
enum Part {
    /// Become mpirun, on the job's first host
    Launch {
        port: u16,
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// What mpirun calls in place of ssh
    Reach {
        port: u16,
        host: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<OsString>,
    },
    /// Run what the job's first host sends
    Serve { port: u16, first: String },
}

impl Mpi {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        match self.part {
            Part::Launch { port, arguments } => match mpi::launch(port, &arguments)? {},
            Part::Reach { port, host, words } => {
                std::process::exit(mpi::reach(port, &host, words.join(" ".as_ref()))?.into())
            }
            Part::Serve { port, first } => mpi::serve(port, &first),
        }
    }
}
