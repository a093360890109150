use clap::Args;
use xorfabric_lab::{Error, Registry, persistent};

/// Watch the links, queues, pauses, coding and drops of a running fabric
#[derive(Args)]
pub(crate) struct Top {
    /// The fabric's name
    name: String,
    /// The time between two views
    #[arg(long, value_name = "TIME", default_value = "1s")]
    interval: String,
    /// Print so many views as plain text [default without a terminal: 1]
    #[arg(short = 'c', long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
}

impl Top {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        persistent::top(&self.name, &self.interval, self.count)
    }
}
