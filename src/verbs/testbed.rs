use std::path::PathBuf;

use clap::Args;
use xorfabric_lab::{Error, Registry, Source, print, testbed};

use super::ScenarioFlags;

/// Write each machine's router files, links and certificates, to run a scenario across machines
#[derive(Args)]
pub(crate) struct Testbed {
    #[command(flatten)]
    scenario: ScenarioFlags,
    /// A machine, and the IP address at which the others reach it. Give one for each
    #[arg(long, value_name = "NAME=ADDRESS", required = true)]
    machine: Vec<String>,
    /// Put a router and its hosts on this machine. Others are spread evenly, with few links between machines
    #[arg(long, value_name = "ROUTER=MACHINE")]
    place: Vec<String>,
    /// Where the daemon will listen [default: TCP port 7700 of the first machine]
    #[arg(long, value_name = "ADDRESS")]
    control: Option<String>,
    /// Each host gets the namespace NAME-HOST
    #[arg(long, default_value = "testbed")]
    name: String,
    /// The folder to make
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

impl Testbed {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        let options = testbed::LayoutOptions {
            set: self.scenario.set,
            machines: self.machine,
            places: self.place,
            control: self.control,
            name: self.name,
            out: self.out,
        };
        print(testbed::write_layout(&Source::open(&self.scenario.file, registry)?, &options)?)
    }
}
