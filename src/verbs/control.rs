use std::path::PathBuf;

use clap::Args;
use xorfabric_lab::{Error, Registry, Source, testbed};

use super::{CertificatesFlag, CollectorFlag, ScenarioFlags};

/// Run the control daemon on its own, for routers to join. It prints `ready` once it listens
#[derive(Args)]
pub(crate) struct Control {
    #[command(flatten)]
    scenario: ScenarioFlags,
    /// Where routers join it, and its JSON API is: unix:PATH or tcp:HOST:PORT
    #[arg(long, value_name = "ADDRESS")]
    listen: String,
    #[command(flatten)]
    tls: CertificatesFlag,
    #[command(flatten)]
    collector: CollectorFlag,
}

impl Control {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        let options = testbed::ControlOptions {
            set: self.scenario.set,
            listen: self.listen,
            certificates: self.tls.certificates,
            allow_remote_collector: self.collector.allow_remote_collector,
        };
        testbed::serve_control(&Source::open(&self.scenario.file, registry)?, &options)
    }
}

/// Make the certificates with which a daemon and its routers know each other over TCP
///
/// The daemon needs ca.pem and control.pem. Routers, hosts and other clients need ca.pem and client.pem.
#[derive(Args)]
pub(crate) struct Certificates {
    /// The folder for them. No file in it is replaced
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

impl Certificates {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        testbed::make_certificates(&self.folder)
    }
}
