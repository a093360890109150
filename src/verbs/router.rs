use std::path::PathBuf;

use clap::Args;
use xorfabric_lab::{Error, Registry, RouterOptions, serve_router};

use super::{CertificatesFlag, CollectorFlag, Format, Metrics};

/// Run one router on interfaces that exist already: alone, or in a daemon's fabric. It prints `ready` once it forwards
///
/// It runs until SIGINT or SIGTERM, and then prints its counters. SIGUSR1 shows them on standard
/// error. With --json, `ready` goes there too.
#[derive(Args)]
pub(crate) struct Router {
    /// The router file: its ports, and either its routes or its daemon
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    metrics: Metrics,
    #[command(flatten)]
    tls: CertificatesFlag,
    #[command(flatten)]
    collector: CollectorFlag,
    #[arg(long, hide = true)]
    parent: Option<u32>,
}

impl Router {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        let options = RouterOptions {
            json: self.format.json,
            metrics: self.metrics.metrics,
            certificates: self.tls.certificates,
            allow_remote_collector: self.collector.allow_remote_collector,
            parent: self.parent,
        };
        serve_router(registry, &self.config, &options)
    }
}
