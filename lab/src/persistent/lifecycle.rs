//! `up` and `down`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xorfabric_deploy::rpc::daemon;
use xorfabric_deploy::{Process, named};

use super::state::{Manifest, State};
use crate::console::Interrupt;
use crate::{Error, Source, collector, fabric};

/// How often `up` looks for Ctrl-C while it waits for one of its processes.
const LOOK_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// The scenario and overrides that `up` sends its daemon to plan.
#[derive(Serialize, Deserialize)]
pub(super) struct ScenarioText {
    pub(super) name: String,
    pub(super) text: String,
    pub(super) sets: Vec<String>,
}

/// The daemon's response to `up`: its warnings, or why the scenario cannot run.
pub(super) type Planned = Result<Vec<String>, Error>;

/// The flags of `up`.
#[derive(Clone, Debug, Default)]
pub struct UpOptions {
    /// The `KEY=VALUE` overrides for the scenario.
    pub set: Vec<String>,
    /// A port on loopback, or an address, at which to serve Prometheus metrics.
    pub metrics: Option<String>,
    /// Send telemetry reports even to a collector beyond loopback.
    pub allow_remote_collector: bool,
    /// The logging flags to pass to the fabric's own processes.
    pub log_flags: Vec<String>,
}

/// Starts a persistent fabric. If that fails, nothing of the fabric is left.
pub fn up(source: &Source, name: &str, options: &UpOptions) -> Result<(), Error> {
    let metrics = options.metrics.as_deref().map(crate::metrics::address).transpose()?;
    let interrupt = Interrupt::catch()?;
    let state = State::claim(name)?;
    let _lock = state.lock()?;
    let built = build(source, &state, options, metrics, &interrupt);
    if built.is_err() {
        remove(&state).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    built
}

fn build(
    source: &Source,
    state: &State,
    options: &UpOptions,
    metrics: Option<SocketAddr>,
    interrupt: &Interrupt,
) -> Result<(), Error> {
    let daemon = spawn(state, "daemon", &options.log_flags)?;
    let mut manifest =
        Manifest { control: Some(Process::with_id(daemon.id())?), ..Manifest::default() };
    state.record(&manifest)?;
    let document = &source.document;
    let text = ScenarioText {
        name: document.name.clone(),
        text: document.text.clone(),
        sets: options.set.clone(),
    };
    let planned: Planned =
        serde_json::from_str(&begin(state, daemon, "control daemon", &text, interrupt)?)
            .map_err(Error::failed)?;
    planned?.iter().for_each(|warning| tracing::warn!("{warning}"));
    let scenario = state.source(&source.registry)?.read()?;
    collector::admit(scenario.telemetry.collector, options.allow_remote_collector)?;

    fabric::acquire_privilege()?;
    let (tables, _) =
        daemon::fetch_tables(&state.control_socket()).map_err(Error::during("fetch the tables"))?;
    fs::create_dir(state.etc())?;
    fabric::etc_files(&tables, xorfabric_deploy::has_ipv6(&tables))
        .iter()
        .try_for_each(|(name, text)| fs::write(state.etc().join(name), text))?;
    let namespaces = fabric::build_namespaces(&tables, &scenario.engine)?;
    manifest.namespaces = named::choose(&namespaces, &state.name)
        .map_err(|error| Error::failed(error).remedy("choose another name"))?;
    state.record(&manifest)?;
    named::attach(&namespaces, &manifest.namespaces)?;
    interrupt.check()?;

    let flags = Vec::from_iter(
        options.log_flags.iter().cloned().chain(metrics.map(|at| format!("--metrics={at}"))),
    );
    std::env::set_current_dir("/")?;
    let engine = spawn(state, "engine", &flags)?;
    manifest.engine = Some(Process::with_id(engine.id())?);
    state.record(&manifest)?;
    begin(state, engine, "engine", &(), interrupt)?;
    io::stderr().write_all(&fs::read(state.log())?)?;
    interrupt.check()
}

/// Starts this program again with one of its hidden verbs, out of reach of the terminal's signals.
fn spawn(state: &State, verb: &str, flags: &[String]) -> Result<Child, Error> {
    let log = File::options().create(true).append(true).open(state.log())?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args([verb, &state.name]).args(flags).process_group(0);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(log)
        .spawn()
        .map_err(Error::during("start a process"))
}

/// Waits for the message with which `up` lets its child process begin, and returns it. Fails if `up` was killed before
/// it could record the process in the manifest.
pub(super) fn hear_from_up<T: DeserializeOwned>() -> Result<T, Error> {
    serde_json::from_reader(io::stdin()).map_err(Error::during("hear from `up`"))
}

/// Sends `message` to a `child` that is already in the manifest, and returns the line that the child responds with.
fn begin(
    state: &State,
    mut child: Child,
    what: &str,
    message: &impl Serialize,
    interrupt: &Interrupt,
) -> Result<String, Error> {
    // If the child has ended already, its log says why.
    let _ =
        child.stdin.take().map(|stdin| serde_json::to_writer(io::BufWriter::new(stdin), message));
    if let Some(stdout) = child.stdout.take() {
        while poll(&mut [PollFd::new(&stdout, PollFlags::IN)], Some(&LOOK_EVERY)) != Ok(1) {
            interrupt.check()?;
        }
        if let Some(Ok(line)) = BufReader::new(stdout).lines().next() {
            return Ok(line);
        }
    }
    child.wait()?;
    Err(Error::failed(format!(
        "the {what} did not start:\n{}",
        fs::read_to_string(state.log())?.trim_end()
    )))
}

/// Removes a fabric, or whatever is left of it.
pub fn down(name: &str) -> Result<(), Error> {
    let state = State::open(name)?;
    let _lock = state.lock()?;
    // Another `down` may have finished while this one waited.
    State::open(name).map_or(Ok(()), |state| remove(&state))
}

fn remove(state: &State) -> Result<(), Error> {
    let manifest = state.manifest()?;
    let remove_all = || {
        [manifest.engine, manifest.control].into_iter().flatten().try_for_each(Process::stop)?;
        named::remove(&manifest.namespaces)?;
        // The record goes last, so that a `down` that failed can be run again.
        state.erase()
    };
    remove_all().map_err(Error::during(format!("remove {}", state.name)))
}
