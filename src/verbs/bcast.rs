use std::num::NonZero;

use clap::Args;
use xorfabric_lab::{BroadcastOptions, Error, Registry, Source, broadcast};

use super::{CollectorFlag, Format, ScenarioFlags};

/// Time a broadcast between a scenario's hosts, beside its traffic
#[derive(Args)]
pub(crate) struct Bcast {
    #[command(flatten)]
    scenario: ScenarioFlags,
    /// Run in virtual time: exact, repeatable, and without root
    #[arg(long)]
    sim: bool,
    /// One or more of flat, binomial, two-level and multilevel; or all
    #[arg(long, value_name = "A,B", value_delimiter = ',', default_value = "multilevel")]
    algorithm: Vec<String>,
    /// The host that has the message [default: the first]
    #[arg(long, value_name = "HOST")]
    root: Option<String>,
    /// The hosts that take part, in the order of their ranks, as in h0,h4-h7 [default: all]
    #[arg(long, value_name = "LIST")]
    hosts: Option<String>,
    /// The bytes of a message
    #[arg(long, value_name = "N,N", value_delimiter = ',', default_value = "8,8kB,256kB")]
    sizes: Vec<String>,
    /// Pass a message on in pieces of this size, each as soon as it has come
    #[arg(long, value_name = "SIZE")]
    piece: Option<String>,
    /// The class of its packets [default: 0]
    #[arg(long, value_name = "N")]
    class: Option<u8>,
    /// The broadcasts to time for each receiver [default: 3, or live up to 100 if they are short]
    #[arg(long, value_name = "N")]
    rounds: Option<NonZero<u64>>,
    /// Show who sends to whom
    #[arg(long)]
    tree: bool,
    #[command(flatten)]
    format: Format,
    /// Exit with 3 if a run was not faithful
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    collector: CollectorFlag,
}

impl Bcast {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        let options = BroadcastOptions {
            sim: self.sim,
            set: self.scenario.set,
            algorithms: self.algorithm,
            root: self.root,
            hosts: self.hosts,
            sizes: self.sizes,
            piece: self.piece,
            class: self.class,
            rounds: self.rounds,
            allow_remote_collector: self.collector.allow_remote_collector,
            tree: self.tree,
            json: self.format.json,
            strict: self.strict,
        };
        broadcast(&Source::open(&self.scenario.file, registry)?, &options)
    }
}
