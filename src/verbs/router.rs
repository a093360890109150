use std::path::PathBuf;

use clap::Args;
use xorfabric_lab::{Error, serve_router};

use super::Format;

/// Run one IP router on interfaces that exist already. It prints `ready` once it forwards
///
/// It runs until SIGINT or SIGTERM, and then prints its counters. SIGUSR1 shows them on standard
/// error. With --json, `ready` goes there too.
#[derive(Args)]
pub(crate) struct Router {
    /// The router file: its ports, routes and neighbours
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    format: Format,
}

impl Router {
    pub(super) fn run(self) -> Result<(), Error> {
        serve_router(&self.config, self.format.json)
    }
}
