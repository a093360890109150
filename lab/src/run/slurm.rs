//! A simulated sweep as Slurm job arrays. Each task leaves its run in a folder that all machines share, and the
//! submitting command merges the runs.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::output::record_names;
use super::output::varied_json;
use super::sweep::Sweep;
use super::tasks::{self, TaskResult};
use super::{Experiment, sim};
use crate::console::{Console, Interrupt};
use crate::files::{Draft, Folder};
use crate::results::records::{self, Format};
use crate::results::{Mode, Run, VERSION};
use crate::{Error, collector};

const SCRIPT: &str = include_str!("../../../deploy/job.sh");
const SCRIPT_NAME: &str = "job.sh";
/// The name of the tasks' folder in the working directory, if there is no `--out`.
const FOLDER_WITHOUT_OUT: &str = "xorfabric-slurm";
/// The most tasks in one job array. Slurm's default `MaxArraySize` allows indices up to this.
const ARRAY: usize = 1000;
const LOOK_EVERY: Duration = Duration::from_millis(200);
/// The bounds on the time between queries of Slurm's controller. Within them, it is a tenth of the time so far.
const ASK_EVERY: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(30)];
/// A shared file system may show a file this much later than its task has ended. NFS caches a failed lookup for up to
/// 60 s.
const LAG: Duration = Duration::from_secs(70);
/// The wait for a task whose log shows no success, in case the rest of the log is late.
const LOG_LAG: Duration = Duration::from_secs(3);
/// What a task says last, once it has left its run.
const DONE: &str = "the run has been saved";
const SHOWN: usize = 5;

#[derive(Clone)]
struct Job {
    number: String,
    /// The job's cluster, unless that is the default one.
    cluster: Option<String>,
}

impl Job {
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.args(self.cluster.iter().map(|name| format!("--clusters={name}")));
        command
    }

    fn is_listed(&self) -> Result<bool, Error> {
        match slurm(
            "squeue",
            self.command("squeue").args(["--noheader", "--format=%i", "--jobs", &self.number]),
        ) {
            // A cluster's name comes first, even with no header.
            Ok(listed) => Ok(listed.lines().any(|line| line.starts_with(&self.number))),
            Err(error)
                if error.advice().is_some() || error.to_string().contains("Invalid job id") =>
            {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }
}

fn has_result(folder: &Path, task: usize) -> bool {
    folder.join(tasks::file_name(task)).exists()
}

/// Removes those of the `tasks` that have left their runs. Opening the `folder` makes NFS forget its failed lookups.
fn drop_finished(tasks: &mut Vec<usize>, folder: &Path) {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let names: HashSet<_> = entries.map(|entry| entry.file_name()).collect();
    tasks.retain(|&task| {
        !(names.contains(OsStr::new(&tasks::file_name(task))) && has_result(folder, task))
    });
}

/// Returns whether the log of a `task` that has ended says something, but not that it has left its run.
fn has_failed(folder: &Path, task: usize) -> bool {
    let log = std::fs::read(folder.join(log_of(task))).unwrap_or_default();
    !log.is_empty() && !String::from_utf8_lossy(&log).contains(DONE)
}

/// Does the run with this `number`, and leaves it in `folder`.
pub(super) fn run_task(experiment: &Experiment, number: usize, folder: &Path) -> Result<(), Error> {
    let variant = experiment.variants.get(number).ok_or_else(|| {
        Error::bad_input(
            format!("there is no task {number}"),
            format!("give 0 to {}", experiment.variants.len() - 1),
        )
    })?;
    let (case, console) = (experiment.load(variant)?, Console::new(Interrupt::catch()?));
    case.may_run()?;
    collector::admit(case.scenario.telemetry.collector, experiment.options.allow_remote_collector)?;
    let mut measured = sim::run(&case, &console.progress(&format!("task {number}")), None)?;
    let flows = std::mem::take(&mut measured.flows);
    let mut records = Vec::new();
    for &format in Format::of(&case).iter().filter(|_| experiment.options.out.is_some()) {
        let mut text = Vec::new();
        records::write(format, &case, &varied_json(variant), &flows, &mut text)?;
        records.push(String::from_utf8(text).map_err(Error::failed)?);
    }
    let mut run = Run::new(&case, variant, measured);
    let (contents, run) =
        (std::mem::take(&mut run.contents), serde_json::to_value(run).map_err(Error::failed)?);
    TaskResult { version: VERSION.into(), run, records, contents }.write(folder, number)?;
    crate::console::print(format!("{DONE}\n"))
}

/// Submits the missing runs, and waits for them. Finished runs are saved even if others fail, or on Ctrl-C.
pub(super) fn submit(sweep: &mut Sweep) -> Result<(), Error> {
    let (experiment, interrupt) = (sweep.experiment, Interrupt::catch()?);
    let options = &experiment.options;
    let extra = shlex::split(options.slurm.as_deref().unwrap_or_default()).ok_or_else(|| {
        Error::bad_input(
            "--slurm: a quote is not closed",
            "write it as in --slurm='--partition=short'",
        )
    })?;
    let path = std::path::absolute(match &options.out {
        Some(out) => out.join(tasks::SUBFOLDER),
        None => FOLDER_WITHOUT_OUT.into(),
    })?;
    let mut folder = Folder::lock(&path)?;
    tasks::adopt_results(&mut folder);
    if !options.force {
        merge(sweep, &path)?;
    }
    let wanted = missing(sweep);
    let logs: Vec<_> = wanted.iter().map(|&task| log_of(task)).collect();
    let mut obsolete: Vec<_> = wanted.iter().map(|&task| tasks::file_name(task)).collect();
    obsolete.extend(logs.iter().cloned());
    if options.force {
        obsolete.extend(folder.written().filter(|&name| name != SCRIPT_NAME).map(String::from));
    }
    folder.check_replaceable(&obsolete)?;
    let draft = Draft::write(&path, SCRIPT_NAME, |out| out.write_all(&script(experiment, &path)?))?;
    folder.commit(&[], vec![draft])?;

    if let Some(output) =
        sweep.output.as_mut().filter(|output| options.force && output.has_written_files())
    {
        // The old result goes only if Slurm would take the job.
        let mut trial = Command::new("sbatch");
        slurm("sbatch", trial.current_dir(&path).args(&extra).args(["--test-only", SCRIPT_NAME]))?;
        output.clear()?;
    }
    folder.commit(&obsolete, Vec::new())?;
    folder.reserve(&logs)?;
    let mut jobs = Vec::new();
    let submitted = wanted.chunk_by(|a, b| a / ARRAY == b / ARRAY).try_for_each(|tasks| {
        // Slurm limits each array by itself, so under `--jobs` they run one after another.
        let after = jobs.last().filter(|_| options.jobs.is_some());
        let after = after.map(|job: &Job| format!("--dependency=afterany:{}", job.number));
        let extra = Vec::from_iter(extra.iter().cloned().chain(after));
        sbatch(&path, tasks, options.jobs.map(usize::from), &extra).map(|job| jobs.push(job))
    });
    let ended = submitted.and_then(|()| wait(&jobs, &path, &wanted, interrupt));
    for job in jobs.iter().filter(|_| ended.is_err()) {
        slurm("scancel", job.command("scancel").arg(&job.number))
            .map_or_else(|error| tracing::warn!("{error}"), drop);
    }
    merge(sweep, &path)?;
    sweep.save()?;
    ended?;
    let failed = missing(sweep);
    if failed.is_empty() {
        return tasks::remove(folder);
    }
    // The logs are complete now, so a later change to one is the user's.
    logs.iter().for_each(|log| folder.adopt(log));
    folder.commit(&[], Vec::new())?;
    Err(failure(&path, &failed, sweep.runs.len()))
}

fn missing(sweep: &Sweep) -> Vec<usize> {
    (0..sweep.runs.len()).filter(|&index| sweep.runs[index].is_none()).collect()
}

/// Adds the runs that tasks have left in `folder` to the `sweep`, if they are of this sweep and version.
fn merge(sweep: &mut Sweep, folder: &Path) -> Result<(), Error> {
    for task in missing(sweep) {
        let Some(left) = TaskResult::read(folder, task).filter(|left| left.version == VERSION)
        else {
            continue;
        };
        let variant = &sweep.experiment.variants[task];
        let case = sweep.experiment.load(variant)?;
        let Ok(mut run) = Run::restore(&case, variant, Mode::Sim, &left.run) else {
            continue;
        };
        if let Some(output) = &mut sweep.output {
            let names = record_names(&case, variant);
            if names.len() != left.records.len() {
                continue;
            }
            for (name, text) in names.iter().zip(&left.records) {
                output.add_record(name, |out| out.write_all(text.as_bytes()))?;
            }
            run.contents = left.contents;
            output.add_files(&mut run)?;
        }
        sweep.runs[task] = Some(run);
        sweep.has_unsaved_runs = true;
    }
    Ok(())
}

fn script(experiment: &Experiment, folder: &Path) -> io::Result<Vec<u8>> {
    let options = &experiment.options;
    let flag =
        |name: &str, value: &dyn AsRef<OsStr>| OsString::from_iter([name.as_ref(), value.as_ref()]);
    let mut words = vec![
        std::env::current_exe()?.into(),
        if experiment.demo.is_some() { "demo" } else { "run" }.into(),
        "--sim".into(),
    ];
    words.extend((experiment.demo == Some(crate::Demo::Guests)).then(|| "--guests".into()));
    words.extend(options.allow_remote_collector.then(|| collector::FLAG.into()));
    words.extend(options.set.iter().map(|set| flag("--set=", set)));
    words.extend(options.vary.iter().map(|vary| flag("--vary=", vary)));
    words.extend(
        options.out.iter().map(|out| flag("--out=", out)).chain([flag("--tasks=", &folder)]),
    );
    let file = [OsString::from("--"), experiment.source.argument.clone().into()];
    let quoted = |words: &[OsString]| {
        shlex::bytes::try_join(words.iter().map(|word| word.as_bytes())).map_err(io::Error::other)
    };
    let (here, file) = (
        [std::env::current_dir()?.into()],
        if experiment.demo.is_some() { &[] } else { &file[..] },
    );
    let [here, command, file] = [&here, &words[..], file].map(quoted);
    Ok([
        SCRIPT.as_bytes(),
        b"cd ",
        &here?,
        b"\nexec ",
        &command?,
        b" --task=\"$task\" ",
        &file?,
        b"\n",
    ]
    .concat())
}

/// Runs one of Slurm's programs, and returns its standard output.
fn slurm(name: &str, command: &mut Command) -> Result<String, Error> {
    let output = command.stdin(Stdio::null()).output();
    let remedy = "run this where Slurm's commands are, or leave out `--slurm`";
    let output =
        output.map_err(|error| Error::during(format!("run {name}"))(error).remedy(remedy))?;
    let [printed, said] = [&output.stdout, &output.stderr]
        .map(|bytes| String::from_utf8_lossy(bytes).trim().to_owned());
    if output.status.success() {
        Ok(printed)
    } else {
        Err(Error::failed(format!("{name} failed: {said}")))
    }
}

/// Returns the name of the log of the task at `index` in the array that starts at task `first`.
fn log_name(first: usize, index: impl std::fmt::Display) -> String {
    if first == 0 { format!("{index}.log") } else { format!("{first}+{index}.log") }
}

/// Returns the name of the log of `task`.
fn log_of(task: usize) -> String {
    log_name(task / ARRAY * ARRAY, task % ARRAY)
}

/// Submits `tasks` that fit one array. `most` limits how many of them run at once.
fn sbatch(
    folder: &Path,
    tasks: &[usize],
    most: Option<usize>,
    extra: &[String],
) -> Result<Job, Error> {
    let first = tasks[0] / ARRAY * ARRAY;
    let range = |run: &[usize]| format!("{}-{}", run[0] - first, run[run.len() - 1] - first);
    let ranges: Vec<_> = tasks.chunk_by(|a, b| a + 1 == *b).map(range).collect();
    let array = format!(
        "--array={}{}",
        ranges.join(","),
        most.map(|most| format!("%{most}")).unwrap_or_default()
    );
    let mut command = Command::new("sbatch");
    command.current_dir(folder).args(extra).args([
        "--parsable",
        &array,
        "--output",
        &log_name(first, "%a"),
    ]);
    let printed =
        slurm("sbatch", command.args([SCRIPT_NAME, &first.to_string()])).map_err(|error| {
            match error.advice() {
            None => error.remedy(
                "give it what this cluster asks for, as in --slurm='--partition=short --time=10'",
            ),
            Some(_) => error,
        }
        })?;
    let mut parts = printed.lines().last().unwrap_or_default().split(';').map(String::from);
    let job = Job { number: parts.next().unwrap_or_default(), cluster: parts.next() };
    tracing::info!("job {} has {} of the runs", job.number, tasks.len());
    Ok(job)
}

/// Waits until the `jobs` have ended.
fn wait(jobs: &[Job], folder: &Path, tasks: &[usize], interrupt: Interrupt) -> Result<(), Error> {
    let (progress, started) =
        (Console::new(interrupt).progress("waiting for Slurm"), Instant::now());
    let (mut jobs, mut ask_at, mut ended_at) = (jobs.to_vec(), started, None);
    let (mut left, mut has_warned) = (tasks.to_vec(), false);
    loop {
        if Instant::now() >= ask_at {
            let mut failure = None;
            // A controller that does not respond now may do so later.
            jobs.retain(|job| {
                job.is_listed().map_err(|error| failure = Some(error)).unwrap_or(true)
            });
            drop_finished(&mut left, folder);
            match failure {
                Some(_) if left.is_empty() => return Ok(()),
                Some(error) if !std::mem::replace(&mut has_warned, true) => {
                    tracing::warn!("{error}; still waiting")
                }
                _ => {}
            }
            ask_at = Instant::now() + (started.elapsed() / 10).clamp(ASK_EVERY[0], ASK_EVERY[1]);
        }
        if jobs.is_empty() {
            drop_finished(&mut left, folder);
            let waited = ended_at.get_or_insert_with(Instant::now).elapsed();
            if left.is_empty()
                || waited > LAG
                || waited > LOG_LAG && left.iter().all(|&task| has_failed(folder, task))
            {
                return Ok(());
            }
        }
        progress.advance(1.0 - left.len() as f64 / tasks.len().max(1) as f64)?;
        std::thread::sleep(LOOK_EVERY);
    }
}

fn failure(folder: &Path, failed: &[usize], all: usize) -> Error {
    let line = |&task: &usize| match has_result(folder, task) {
        true => format!(
            "\ntask {task} ran another scenario or version; a file has changed since it was submitted"
        ),
        false => format!("\ntask {task}: see {}", folder.join(log_of(task)).display()),
    };
    let lines: String = failed.iter().take(SHOWN).map(line).collect();
    Error::failed(format!("{} of {all} tasks failed{lines}", failed.len())).remedy(format!(
        "the same command without `--force` submits only those; `sh {} {}` does one here",
        folder.join(SCRIPT_NAME).display(),
        failed[0]
    ))
}
