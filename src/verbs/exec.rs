use std::ffi::OsString;

use clap::Args;
use xorfabric_lab::{Error, Registry, persistent};

/// Run a program on a node of a running fabric, and pass on its exit code
#[derive(Args)]
pub(crate) struct Exec {
    /// The fabric's name
    name: String,
    /// A host or a router, such as h0
    node: String,
    /// The program and its arguments. Host names resolve
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Exec {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        match persistent::exec(&self.name, &self.node, &self.command[0], &self.command[1..])? {}
    }
}
