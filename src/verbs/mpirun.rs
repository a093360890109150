use std::ffi::OsString;

use clap::Args;
use xorfabric_lab::{Error, Registry, persistent};

/// Run an MPI program with a rank on each host of a running fabric, and pass on its exit code
#[derive(Args)]
pub(crate) struct Mpirun {
    /// The fabric's name
    name: String,
    /// Any flags of Open MPI's mpirun, and then the program and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

impl Mpirun {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        match persistent::mpirun(registry, &self.name, &self.command)? {}
    }
}

/// What Open MPI calls in place of ssh
#[derive(Args)]
pub(crate) struct Rsh {
    #[arg(long)]
    fabric: String,
    host: String,
    /// The words of a line for the shell
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

impl Rsh {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        let arguments = ["-c".into(), self.words.join(" ".as_ref())];
        match persistent::exec(&self.fabric, &self.host, "/bin/sh".as_ref(), &arguments)? {}
    }
}
