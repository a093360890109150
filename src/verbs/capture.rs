use std::path::PathBuf;

use clap::Args;
use xorfabric_lab::{Error, Registry, Source, capture_simulated, persistent};

/// Write the frames on one link as pcapng: of a running fabric until Ctrl-C, or of a simulated run
#[derive(Args)]
pub(crate) struct Capture {
    /// The fabric's name; with --sim, a scenario
    name: String,
    /// A node and one of its interfaces, such as r1:r2 or h0:eth0
    #[arg(value_name = "NODE:PORT")]
    place: String,
    /// The file to write, or - for standard output. It replaces no file but an earlier capture
    #[arg(short = 'w', value_name = "FILE")]
    file: PathBuf,
    /// Stop after this many frames
    #[arg(short = 'c', long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Run a scenario in virtual time
    #[arg(long)]
    sim: bool,
    /// Change one of its settings, as in coding.drain=xor
    #[arg(long, value_name = "KEY=VALUE", requires = "sim")]
    set: Vec<String>,
}

impl Capture {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        let Self { name, place, file, count, sim, set } = self;
        match sim {
            true => capture_simulated(
                &Source::open(name.as_ref(), registry)?,
                &set,
                &place,
                &file,
                count,
            ),
            false => persistent::capture(registry, &name, &place, &file, count),
        }
    }
}
