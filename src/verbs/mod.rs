//! The verbs, and the flags that several share.

mod bcast;
mod bound;
mod capture;
mod check;
mod control;
mod demo;
mod doctor;
mod down;
mod engine;
mod examples;
mod exec;
mod guest;
mod hosts;
mod import;
mod link;
mod mpi;
mod mpirun;
mod perf;
mod pingall;
mod printed;
mod report;
mod resident;
mod router;
mod routes;
mod run;
mod status;
mod testbed;
mod top;
mod trace;
mod up;

use std::fmt::Display;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use xorfabric_lab::{Case, Error, Override, Registry, Source, print, print_json};

/// A lossless, network-coded fabric of software routers, live or in virtual time.
///
/// Start with `xorfabric demo`.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 done, 1 failed, 2 bad input, 3 not faithful (with --strict), 4 the tables can deadlock, 130 interrupted."
)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) verb: Verb,
    #[command(flatten)]
    pub(crate) log: crate::log::Flags,
}

macro_rules! verbs {
    ($($(#[$attribute:meta])* $name:ident($type:ty),)*) => {
        #[derive(Subcommand)]
        pub(crate) enum Verb {
            $($(#[$attribute])* $name($type),)*
        }

        impl Verb {
            pub(crate) fn run(self, registry: &Registry) -> Result<(), Error> {
                match self {
                    $(Self::$name(verb) => verb.run(registry),)*
                }
            }
        }
    };
}

verbs! {
    Demo(demo::Demo),
    Run(run::Run),
    Report(report::Report),
    Check(check::Check),
    Import(import::Import),
    Routes(routes::Routes),
    Bound(bound::Bound),
    Bcast(bcast::Bcast),
    Guest(guest::Guest),
    Up(up::Up),
    Down(down::Down),
    Status(status::Status),
    Top(top::Top),
    Exec(exec::Exec),
    Mpirun(mpirun::Mpirun),
    Pingall(pingall::Pingall),
    Link(link::Link),
    Trace(trace::Trace),
    Capture(capture::Capture),
    Perf(perf::Perf),
    Router(router::Router),
    Control(control::Control),
    Hosts(hosts::Hosts),
    Testbed(testbed::Testbed),
    Certificates(control::Certificates),
    Examples(examples::Examples),
    Doctor(doctor::Doctor),
    Dissector(printed::Dissector),
    Schema(printed::Schema),
    Completions(printed::Completions),
    Man(printed::ManPage),
    #[command(hide = true)]
    Engine(engine::Engine),
    #[command(hide = true)]
    Daemon(engine::Daemon),
    #[command(hide = true)]
    Resident(resident::Resident),
    #[command(hide = true)]
    Rsh(mpirun::Rsh),
    #[command(hide = true)]
    Mpi(mpi::Mpi),
}

#[derive(Args)]
struct ScenarioFlags {
    /// A scenario file, or the name of a built-in one
    file: PathBuf,
    /// Change one setting, as in coding.drain=xor or traffic.victim.rate=5Mbit
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl ScenarioFlags {
    fn load(&self, registry: &Registry) -> Result<Case, Error> {
        let sets = Override::from_sets(&self.set)?;
        Source::open(&self.file, registry)?.load(&sets).inspect(Case::warn)
    }
}

#[derive(Args)]
struct Format {
    /// Print one JSON document, and nothing else, on standard output
    #[arg(long)]
    json: bool,
}

impl Format {
    fn show(&self, value: &(impl Display + serde::Serialize)) -> Result<(), Error> {
        if self.json { print_json(value) } else { print(value) }
    }
}

#[derive(Args)]
struct Metrics {
    /// Serve Prometheus metrics at /metrics: on a port of loopback, or at another address
    #[arg(long, value_name = "[ADDRESS:]PORT", num_args = 0..=1, default_missing_value = "9464")]
    metrics: Option<String>,
}

#[derive(Args)]
struct CertificatesFlag {
    /// The folder of certificates for TCP, as `xorfabric certificates` makes it
    #[arg(long, value_name = "DIR")]
    certificates: Option<PathBuf>,
}

#[derive(Args)]
struct CollectorFlag {
    /// Send telemetry reports even if telemetry.collector is beyond loopback
    #[arg(long)]
    allow_remote_collector: bool,
}
