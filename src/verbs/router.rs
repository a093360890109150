use std::path::PathBuf;

use clap::Args;
use xorfabric_lab::{Error, RouterOptions, serve_router};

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
    pub(super) fn run(self) -> Result<(), Error> {
        let mut options = RouterOptions::default();
        (options.json, options.metrics) = (self.format.json, self.metrics.metrics);
        (options.certificates, options.parent) = (self.tls.certificates, self.parent);
        options.allow_remote_collector = self.collector.allow_remote_collector;
        serve_router(&self.config, &options)
    }
}
