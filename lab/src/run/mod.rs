//! `run` and `demo`: one run for each combination of varied values, live or simulated.

mod gathering;
mod holdup;
pub(crate) mod live;
mod output;
mod packets;
pub(crate) mod sim;
mod slurm;
mod spread;
mod sweep;
mod tails;
mod tasks;

use std::num::NonZero;
use std::path::PathBuf;

use self::output::Output;
use self::sweep::Sweep;
use crate::console::Interrupt;
use crate::demo::{DEMO_KEYS, Demo, GUEST_MECHANISMS, GUEST_PROGRAMS, GUEST_SCENARIO, MECHANISMS};
use crate::registry::Registry;
use crate::results::Results;
use crate::{Case, Error, Override, Source, print, print_json, report};

/// The flags of `run` and `demo`.
#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    /// Run in virtual time.
    pub sim: bool,
    /// The `KEY=VALUE` overrides for every run.
    pub set: Vec<String>,
    /// The `KEY=V1,V2` lists. There is one run for each combination of their values.
    pub vary: Vec<String>,
    /// The folder for `result.json`.
    pub out: Option<PathBuf>,
    /// Replace a result that is already in the `out` folder.
    pub force: bool,
    /// Print the result as JSON, not as tables.
    pub json: bool,
    /// Fail if a run is not faithful.
    pub strict: bool,
    /// Send telemetry reports even to a collector beyond loopback.
    pub allow_remote_collector: bool,
    /// The most simulations that run at once. The default is one for each core.
    pub jobs: Option<NonZero<usize>>,
    /// The address at which to listen as the daemon of a testbed. The runs then use that testbed.
    pub listen: Option<String>,
    /// The folder of the certificates, which `listen` needs over TCP.
    pub certificates: Option<PathBuf>,
    /// Simulate as a job array of Slurm, with these further options for `sbatch`.
    pub slurm: Option<String>,
    /// Do only the run with this number, as a task of a Slurm job array, and leave its result in this folder.
    pub task: Option<(usize, PathBuf)>,
}

/// The runs of one command.
pub struct Experiment {
    source: Source,
    options: RunOptions,
    demo: Option<Demo>,
    sets: Vec<Override>,
    /// For each run, its varied values.
    variants: Vec<Vec<Override>>,
}

impl Experiment {
    /// Returns the experiment with the runs of `source` that `options` ask for.
    pub fn new(source: Source, options: RunOptions) -> Result<Self, Error> {
        Self::crossed_with(vec![Vec::new()], source, options)
    }

    /// Returns the experiment of a demo of this `kind`: a built-in scenario under several mechanisms.
    pub fn demo(kind: Demo, mut options: RunOptions, registry: &Registry) -> Result<Self, Error> {
        let has_guests = kind == Demo::Guests;
        if let Some(missing) =
            GUEST_PROGRAMS.iter().find(|name| has_guests && !crate::program::is_on_path(name))
        {
            let error =
                Error::failed(format!("this demo runs Redis, and `{missing}` is not on the path"));
            return Err(
                error.remedy("install it; on Debian, `apt install redis-server redis-tools`")
            );
        }
        options.sim |= has_guests;
        let name = if has_guests { GUEST_SCENARIO } else { "hotspot" };
        let mechanisms = MECHANISMS
            .into_iter()
            .filter(|(title, _)| !has_guests || GUEST_MECHANISMS.contains(title));
        let variant = |(_, values): (_, [&str; 3])| {
            DEMO_KEYS
                .iter()
                .zip(values)
                .map(|(key, value)| Override::new("demo", key, value))
                .collect()
        };
        let demo = Self::crossed_with(
            mechanisms.map(variant).collect(),
            Source::built_in(name, registry)?,
            options,
        )?;
        if let Some(set) = demo.sets.iter().find(|set| DEMO_KEYS.contains(&&set.key[..])) {
            let message = format!("{set}: the demo sets {} itself", set.key);
            return Err(Error::bad_input(
                message,
                format!("for one mechanism, use `xorfabric run {name}`"),
            ));
        }
        Ok(Self { demo: Some(kind), ..demo })
    }

    fn crossed_with(
        first: Vec<Vec<Override>>,
        source: Source,
        mut options: RunOptions,
    ) -> Result<Self, Error> {
        let (mut sets, variants) =
            (Override::from_sets(&options.set)?, Override::combinations(first, &options.vary)?);
        options.sim |= options.slurm.is_some();
        if options.listen.is_some() {
            let mut all = sets.iter().chain(variants.iter().flatten());
            if let Some(set) = all.find(|set| {
                set.key == Override::per_router().key && set.value != Override::per_router().value
            }) {
                return Err(Error::bad_input(
                    format!("{set}: on a testbed, each router is a process"),
                    "leave it out",
                ));
            }
            sets.push(Override::per_router());
        }
        Ok(Self { source, options, demo: None, sets, variants })
    }

    fn load(&self, variant: &[Override]) -> Result<Case, Error> {
        let overrides = [&self.sets[..], variant].concat();
        match self.options.listen {
            // On a testbed, the cores that the scenario names are not this machine's.
            Some(_) => self.source.load(&overrides),
            None => self.source.load_to_run(&overrides, !self.options.sim),
        }
    }

    fn report(&self, output: Option<&mut Output>, results: &Results) -> Result<(), Error> {
        let written = match output {
            Some(output) => Some(output.write_report()?),
            // Nobody asked for this file, so the demo has not failed without it.
            None if self.demo.is_some() => report::write_demo(results)
                .inspect_err(|error| tracing::warn!("no report: {error}; use `--out DIR`"))
                .ok(),
            None => None,
        };
        written.iter().for_each(|file| tracing::info!("the report is in {}", file.display()));
        Ok(())
    }

    /// Does all runs, and returns their results as `result.json` has them. It prints nothing, and catches no signal.
    pub fn results(&self) -> Result<serde_json::Value, Error> {
        let mut sweep = Sweep::new(self)?;
        sweep.run(|| Ok(Interrupt::default()))?;
        let results = Results::of(&sweep.runs);
        self.report(sweep.output.as_mut(), &results)?;
        serde_json::to_value(results).map_err(Error::failed)
    }

    /// Does all runs, and prints their results. If one fails or is interrupted, those that are done are
    /// still saved and printed. The process must not have started a thread yet.
    pub fn run(&self) -> Result<(), Error> {
        if let Some((number, folder)) = &self.options.task {
            return slurm::run_task(self, *number, folder);
        }
        let mut sweep = Sweep::new(self)?;
        let ended = if self.options.slurm.is_some() {
            slurm::submit(&mut sweep)
        } else {
            sweep.run(Interrupt::catch)
        };
        let results = Results::of(&sweep.runs);
        if self.options.json && (ended.is_ok() || !results.runs.is_empty()) {
            print_json(&results)?;
        } else if !results.runs.is_empty() {
            print(match self.demo {
                Some(Demo::HotSpot) => report::demo(&results.runs),
                Some(Demo::Guests) => report::guest_demo(&results.runs),
                None => report::runs(&results),
            })?;
        }
        // After a failed save, the folder still has the earlier result.
        let is_reportable = !results.runs.is_empty() && !sweep.has_unsaved_runs;
        if let Some(output) = sweep.output.as_ref().filter(|_| is_reportable) {
            let (done, all) = (results.runs.len(), self.variants.len());
            tracing::info!(
                "{done} of {all} runs are in {output}{}",
                match (done < all, self.options.force) {
                    (false, _) => "",
                    (_, false) => "; the same command resumes",
                    (_, true) => "; the same command without `--force` resumes",
                }
            );
        }
        ended.and(if is_reportable {
            self.report(sweep.output.as_mut(), &results)
        } else {
            Ok(())
        })?;
        if self.demo == Some(Demo::HotSpot) && !self.options.json {
            print(report::wins(&self.source.registry)?)?;
        }
        match results.runs.iter().filter(|run| !run.fidelity.faithful).count() {
            count @ 1.. if self.options.strict => Err(Error::unfaithful(format!(
                "{count} of {} runs were not faithful",
                results.runs.len()
            ))),
            _ => Ok(()),
        }
    }
}
