use std::path::PathBuf;

use clap::Args;
use xorfabric_lab::{Error, Registry, testbed};

use super::CertificatesFlag;

/// Play this machine's hosts in each run on a testbed. It prints `ready`, and runs until SIGINT or SIGTERM
#[derive(Args)]
pub(crate) struct Hosts {
    /// The file of hosts: the daemon, and each host's namespace
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    tls: CertificatesFlag,
}

impl Hosts {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        testbed::serve_hosts(registry, &self.config, self.tls.certificates.as_deref())
    }
}
