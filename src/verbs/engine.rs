use clap::Args;
use xorfabric_lab::{Error, Registry, persistent};

/// The engine of a running fabric. Only `up` starts it
#[derive(Args)]
pub(crate) struct Engine {
    /// The fabric's name
    name: String,
    #[arg(long)]
    metrics: Option<std::net::SocketAddr>,
}

impl Engine {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        persistent::serve_engine(registry, &self.name, self.metrics)
    }
}

/// The control daemon of a running fabric. Only `up` starts it
#[derive(Args)]
pub(crate) struct Daemon {
    /// The fabric's name
    name: String,
}

impl Daemon {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        persistent::serve_daemon(registry, &self.name)
    }
}
