use std::num::NonZero;
use std::path::PathBuf;

use clap::{ArgGroup, Args};
use xorfabric_lab::{Error, Experiment, Registry, RunOptions, Source};

use super::{CollectorFlag, Format};

/// Build a scenario's fabric, play its traffic, report, and remove the fabric
#[derive(Args)]
pub(crate) struct Run {
    /// A scenario file, or the name of a built-in one
    file: PathBuf,
    #[command(flatten)]
    flags: RunFlags,
}

#[derive(Args)]
#[command(group(ArgGroup::new("simulated").args(["sim", "slurm"]).multiple(true)))]
pub(super) struct RunFlags {
    /// Run in virtual time: exact, repeatable, and without root
    #[arg(long)]
    sim: bool,
    /// Change one setting, as in seed=2 or traffic.victim.rate=5Mbit
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Run once for each value. Several multiply, and the last varies fastest
    #[arg(long, value_name = "KEY=V1,V2")]
    vary: Vec<String>,
    /// Write result.json, each flow, report.html and its plots to this folder. An interrupted sweep resumes from there
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replace a result that is in that folder already. Your own files, and those that you have edited, are never replaced
    #[arg(long, requires = "out")]
    force: bool,
    #[command(flatten)]
    format: Format,
    /// Exit with 3 if a run was not faithful
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    collector: CollectorFlag,
    /// Simulate at most so many runs at once [default: one for each core]
    #[arg(long, value_name = "N", requires = "simulated")]
    jobs: Option<NonZero<usize>>,
    /// Simulate as a job array of Slurm, perhaps with options for sbatch. The folders must be shared with its nodes
    #[arg(long, value_name = "OPTIONS", num_args = 0..=1, require_equals = true, default_missing_value = "")]
    slurm: Option<String>,
    /// Run on a testbed, as the daemon that its routers and hosts join: at tcp:HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS", conflicts_with = "simulated")]
    listen: Option<String>,
    /// The folder of certificates that this needs over TCP
    #[arg(long, value_name = "DIR", requires = "listen", conflicts_with = "simulated")]
    certificates: Option<PathBuf>,
    #[arg(long, hide = true, requires_all = ["tasks", "sim"])]
    task: Option<usize>,
    #[arg(long, hide = true, requires = "task")]
    tasks: Option<PathBuf>,
}

impl From<RunFlags> for RunOptions {
    fn from(flags: RunFlags) -> Self {
        Self {
            sim: flags.sim,
            set: flags.set,
            vary: flags.vary,
            out: flags.out,
            force: flags.force,
            json: flags.format.json,
            strict: flags.strict,
            allow_remote_collector: flags.collector.allow_remote_collector,
            jobs: flags.jobs,
            listen: flags.listen,
            certificates: flags.certificates,
            slurm: flags.slurm,
            task: flags.task.zip(flags.tasks),
        }
    }
}

impl Run {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        Experiment::new(Source::open(&self.file, registry)?, self.flags.into())?.run()
    }
}
