//! Runs a command's sweep: live runs one after another, simulations in parallel, and no run twice.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Instant;

use super::output::{Earlier, Output, record_names, varied_json};
use super::{Experiment, live, sim, spread, tasks};
use crate::console::{Console, Interrupt};
use crate::results::{Mode, Results, Run};
use crate::traffic::FlowRecord;
use crate::{Case, Error, collector, fabric, metrics, testbed};

/// Saving takes at most 1/`SAVING_SHARE` of a simulated sweep's time. Each save rewrites the whole result.
const SAVING_SHARE: u32 = 20;
const REPLACE: &str = "choose another folder, or add `--force` to replace it";

pub(super) struct Sweep<'a> {
    pub(super) experiment: &'a Experiment,
    pub(super) output: Option<Output>,
    /// For each variant, its run once that is done.
    pub(super) runs: Vec<Option<Run>>,
    /// The loaded case, if the sweep has only one run.
    only: Option<Case>,
    /// The most threads that any run takes.
    threads: usize,
    /// Whether some of `runs` have yet to reach the folder.
    pub(super) has_unsaved_runs: bool,
}

/// A run that has just ended.
struct Finished {
    run: Run,
    flows: Vec<FlowRecord>,
    /// The run's case, unless that is the sweep's only one.
    case: Option<Case>,
}

impl<'a> Sweep<'a> {
    /// Checks every run's scenario and the folder, so that a mistake does not show only after hours. Takes over the
    /// runs that the folder has, if they are a part of this sweep.
    pub(super) fn new(experiment: &'a Experiment) -> Result<Self, Error> {
        let Experiment { options, variants, .. } = experiment;
        let mode = if options.sim { Mode::Sim } else { Mode::Live };
        let out = options.out.as_deref();
        // A new folder is made only for a scenario that is sound.
        let mut output = out.filter(|out| out.exists()).map(Output::open).transpose()?;
        let earlier = output.as_ref().filter(|_| !options.force).and_then(Output::earlier);
        let resumable = earlier.iter().filter(|earlier| earlier.obstacle.is_none());
        let mut resumable: Vec<_> = resumable.flat_map(|earlier| &earlier.runs).collect();

        let mut only = None;
        let mut threads = 1;
        let mut runs = Vec::new();
        let mut seen = BTreeSet::new();
        let mut obstacle = earlier.as_ref().and_then(|earlier| earlier.obstacle.clone());
        let mut all_records = Vec::new();
        let mut traffic_names = BTreeSet::new();
        let mut collectors = BTreeSet::new();
        let mut warnings = BTreeMap::<String, usize>::new();
        for variant in variants {
            let case = experiment.load(variant)?;
            case.may_run()?;
            threads = threads.max(case.scenario.engine.threads);
            let mut own = BTreeSet::from_iter(case.warnings.iter().cloned());
            if case.streams.is_empty() {
                own.insert(
                    "the scenario has no [[traffic]]; to run your own programs, use `up`".into(),
                );
            }
            own.into_iter().for_each(|warning| *warnings.entry(warning).or_default() += 1);
            collectors.extend(case.scenario.telemetry.collector);
            traffic_names.extend(case.streams.iter().map(|stream| stream.name.clone()));

            let varied = varied_json(variant);
            let records = record_names(&case, variant);
            // A simulation would repeat itself exactly, and feign a narrow confidence interval.
            let may_repeat = !options.sim && (out.is_none() || records.is_empty());
            if !seen.insert(varied.to_string()) && !may_repeat {
                return Err(Error::bad_input(
                    format!("--vary: two runs have the same values, {varied}"),
                    "give each value once; to repeat a run, vary `seed`",
                ));
            }
            let position = resumable.iter().position(|saved| saved["varied"] == varied);
            let restored =
                position.map(|at| Run::restore(&case, variant, mode, resumable.remove(at)));
            let restored =
                restored.and_then(|run| run.map_err(|change| obstacle.get_or_insert(change)).ok());
            runs.push(restored.filter(|run| {
                output
                    .as_mut()
                    .is_some_and(|output| output.keep_records(&[&records[..], &run.files].concat()))
            }));
            all_records.extend(records);
            only = Some(case).filter(|_| variants.len() == 1);
        }
        // The demo switches mechanisms off by itself, so a key needs an effect in only one of its runs.
        warnings.retain(|warning, runs| {
            !(experiment.demo.is_some()
                && *runs < variants.len()
                && warning.contains("has no effect"))
        });
        warnings.keys().for_each(|warning| tracing::warn!("{warning}"));
        collector::admit(collectors, options.allow_remote_collector)?;

        if output.is_none() {
            output = out.map(Output::open).transpose()?;
        }
        if let Some(output) = &output {
            output.check_replaceable(&all_records, &traffic_names)?;
            if !options.force {
                let stray = resumable.first().map(|run| match &run["varied"] {
                    varied if varied.as_object().is_some_and(|values| !values.is_empty()) => {
                        format!("it has a run with {varied}, which this command does not ask for")
                    }
                    _ => "it has a run in which nothing is varied".into(),
                });
                check_resumable(output, earlier.as_ref(), obstacle.or(stray), &runs)?;
                let mut results = runs.iter().flatten().flat_map(|run| &run.traffic);
                if results.any(|(_, result)| result.commands.is_some()) {
                    tracing::warn!(
                        "the runs that are kept used your programs as they were then; if you have changed those, add `--force`"
                    );
                }
            }
        }
        Ok(Self { experiment, output, runs, only, threads, has_unsaved_runs: false })
    }

    /// Saves the runs that are done, if there is a folder and it lacks some of them.
    pub(super) fn save(&mut self) -> Result<(), Error> {
        if let Some(output) = self.output.as_mut().filter(|_| self.has_unsaved_runs) {
            let options = &self.experiment.options;
            if options.slurm.is_none() && (options.force || self.runs.iter().all(Option::is_some)) {
                tasks::remove_leftovers(output.path())?;
            }
            output.save(&Results::of(&self.runs))?;
        }
        self.has_unsaved_runs = false;
        Ok(())
    }

    /// Does the runs that are missing. If one fails or is interrupted, those that are done are still saved. The
    /// process must not have started a thread yet.
    pub(super) fn run(&mut self, interrupt: fn() -> Result<Interrupt, Error>) -> Result<(), Error> {
        let experiment = self.experiment;
        let only = self.only.take();
        let only = only.as_ref();
        let Experiment { options, variants, .. } = experiment;
        let certificates = options.certificates.as_deref();
        let endpoint =
            options.listen.as_ref().map(|at| testbed::endpoint(at, certificates)).transpose()?;
        if endpoint.is_some() {
            xorfabric_deploy::allow_many_descriptors();
        } else if !options.sim {
            fabric::acquire_privilege()?;
        }
        let missing: Vec<_> =
            (0..variants.len()).filter(|&index| self.runs[index].is_none()).collect();
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let jobs = options.jobs.map_or((cores / self.threads).max(1), NonZero::get);
        let (console, next) = (Console::new(interrupt()?), AtomicUsize::new(0));

        let run_one = |index: usize| {
            let variant = &variants[index];
            let loaded = only.is_none().then(|| experiment.load(variant)).transpose()?;
            let case =
                loaded.as_ref().or(only).ok_or_else(|| Error::failed("a run has no scenario"))?;
            let values: String =
                variant.iter().map(|varied| format!(" {}={}", varied.key, varied.text)).collect();
            let progress =
                console.progress(&format!("run {} of {}{values}", index + 1, variants.len()));
            let mut measured = match &endpoint {
                Some(endpoint) => {
                    let bundle =
                        experiment.source.bundle(&[&experiment.sets[..], variant].concat());
                    spread::run(case, &bundle, endpoint, &progress)
                }
                None if options.sim => sim::run(case, &progress, None),
                None => live::run(case, &progress, None),
            }?;
            let (faithful, hops) =
                (measured.fidelity.faithful, measured.snapshot.fabric.packet_hops);
            tracing::debug!(run = index + 1, faithful, packet_hops = hops, "run ended");
            if case.registry.publishes_metrics {
                let labels = vec![
                    ("fabric", experiment.source.document.name.clone()),
                    ("run", (index + 1).to_string()),
                ];
                metrics::publish_fabric(labels, &measured.meters);
            }
            let flows = std::mem::take(&mut measured.flows);
            Ok::<_, Error>(Finished { run: Run::new(case, variant, measured), flows, case: loaded })
        };
        let mut save_at = Instant::now();
        let mut take = |index: usize, Finished { mut run, flows, case }| {
            for reason in run.fidelity.reasons.iter().filter(|_| options.json) {
                tracing::warn!("not faithful: {reason}");
            }
            if let Some((output, case)) = self.output.as_mut().zip(case.as_ref().or(only)) {
                output.add_flows(case, &run.varied, &flows)?;
                output.add_files(&mut run)?;
            } else if !std::mem::take(&mut run.contents).is_empty() {
                tracing::warn!(
                    "programs have left {} files, which only `--out DIR` keeps",
                    run.files.len()
                );
            }
            self.runs[index] = Some(run);
            self.has_unsaved_runs = true;
            let began = Instant::now();
            if began >= save_at || !options.sim {
                self.save()?;
                save_at = began + began.elapsed() * SAVING_SHARE;
            }
            Ok::<_, Error>(())
        };

        let ended = match if options.sim { jobs.min(missing.len()) } else { 1 } {
            1 => missing.iter().try_for_each(|&index| take(index, run_one(index)?)),
            workers => std::thread::scope(|scope| {
                let (report, done) = mpsc::sync_channel(0);
                for report in vec![report; workers] {
                    let (missing, next, run_one) = (&missing, &next, &run_one);
                    std::thread::Builder::new().spawn_scoped(scope, move || {
                        while let Some(&index) = missing.get(next.fetch_add(1, Ordering::Relaxed))
                            && report.send((index, run_one(index))).is_ok()
                        {
                        }
                    })?;
                }
                // The first failure ends the sweep, but what finishes meanwhile is kept.
                let mut ended = Ok(());
                for (index, run) in done {
                    let taken = run.and_then(|run| take(index, run));
                    if taken.is_err() {
                        next.store(missing.len(), Ordering::Relaxed);
                    }
                    ended = ended.and(taken);
                }
                ended
            }),
        };
        ended.and(self.save())
    }
}

/// Returns an error unless the folder has no result, or an unfinished part of this sweep. An `obstacle` says
/// why the `earlier` result is of another sweep, and `runs` has those of its runs whose records are complete.
fn check_resumable(
    output: &Output,
    earlier: Option<&Earlier>,
    obstacle: Option<String>,
    runs: &[Option<Run>],
) -> Result<(), Error> {
    let done = runs.iter().flatten().count();
    let cause = match (earlier, obstacle) {
        (None, _) if !output.has_written_files() => return Ok(()),
        (None, _) => format!("{} has files of an earlier result", output.path().display()),
        (_, Some(obstacle)) => format!("{output} exists, and is of another sweep: {obstacle}"),
        (Some(earlier), _) if earlier.runs.is_empty() => format!("{output} exists, and has no run"),
        _ if done == runs.len() && output.has_report() => {
            format!("{output} exists, and has all these runs")
        }
        _ => {
            tracing::info!("resuming: {output} has {done} of {} runs", runs.len());
            return Ok(());
        }
    };
    Err(Error::bad_input(cause, REPLACE))
}
