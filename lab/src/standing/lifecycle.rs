//! `up` and `down`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use xorfabric_deploy::named;

use super::process::Process;
use super::service::READY;
use super::state::{Manifest, State};
use crate::console::Interrupt;
use crate::run::fidelity;
use crate::{Case, Error, fabric};

/// A fabric keeps its own copy of a topology's file, which may be gone before it is.
const TOPOLOGY_COPY: &str = "topology.txt";

/// The flags of `up`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct UpOptions {
    /// A port on loopback, or an address, at which to serve Prometheus metrics.
    pub metrics: Option<String>,
    /// Send telemetry reports even to a collector beyond loopback.
    pub allow_remote_collector: bool,
    /// The flags by which the fabric's own processes log.
    pub log_flags: Vec<String>,
}

/// Starts a fabric and leaves it running. If that fails, nothing of it is left.
pub fn up(case: &Case, name: &str, options: &UpOptions) -> Result<(), Error> {
    let metrics = options.metrics.as_deref().map(crate::metrics::address).transpose()?;
    case.may_run()?;
    crate::collector::admit(case.scenario.telemetry.collector, options.allow_remote_collector)?;
    let interrupt = Interrupt::catch()?;
    let state = State::claim(name)?;
    let _lock = state.lock()?;
    let built = build(case, &state, (metrics, &options.log_flags), &interrupt);
    if built.is_err() {
        remove(&state).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    built
}

fn build(
    case: &Case,
    state: &State,
    (metrics, log_flags): (Option<SocketAddr>, &[String]),
    interrupt: &Interrupt,
) -> Result<(), Error> {
    fabric::acquire_privilege()?;
    let tables = &case.plan.tables;
    let mut scenario = case.scenario.clone();
    scenario.traffic.clear();
    if let Some(file) = &case.topology_file {
        fs::write(state.scenario().with_file_name(TOPOLOGY_COPY), fs::read(&file.path)?)?;
        scenario.topology.path = Some(TOPOLOGY_COPY.into());
    }
    state.record_scenario(&scenario)?;
    fs::create_dir(state.etc())?;
    fabric::etc_files(tables)
        .iter()
        .try_for_each(|(name, text)| fs::write(state.etc().join(name), text))?;

    let namespaces = fabric::build_namespaces(tables, &scenario.engine)?;
    let names = named::choose(&namespaces, &state.name)
        .map_err(|error| Error::failed(error).remedy("choose another name"))?;
    let mut manifest = Manifest { namespaces: names, ..Manifest::default() };
    state.record(&manifest)?;
    named::attach(&namespaces, &manifest.namespaces)?;
    interrupt.check()?;

    let (file, address) = (state.scenario(), format!("unix:{}", state.control_socket().display()));
    let control = spawn(
        state,
        &[
            "control".as_ref(),
            file.as_os_str(),
            "--listen".as_ref(),
            address.as_ref(),
            "--for-engine".as_ref(),
        ],
        log_flags,
    )?;
    manifest.control = Some(Process::with_id(control.id())?);
    state.record(&manifest)?;
    await_ready(state, control, "control daemon")?;
    // Its warnings are about the scenario, and the user has had them already.
    File::create(state.log())?;

    let flags = Vec::from_iter(
        log_flags.iter().cloned().chain(metrics.map(|at| format!("--metrics={at}"))),
    );
    let engine = spawn(state, &["engine".as_ref(), state.name.as_ref()], &flags)?;
    manifest.engine = Some(Process::with_id(engine.id())?);
    state.record(&manifest)?;
    await_ready(state, engine, "engine")?;
    std::io::stderr().write_all(&fs::read(state.log())?)?;
    if let Some(warning) = fidelity::beyond_the_machine(case) {
        tracing::warn!("{warning}");
    }
    interrupt.check()
}

/// Starts this program again, out of reach of the terminal's signals.
fn spawn(state: &State, arguments: &[&OsStr], flags: &[String]) -> Result<Child, Error> {
    let log = File::options().create(true).append(true).open(state.log())?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(arguments).args(flags).current_dir("/").process_group(0);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(log)
        .spawn()
        .map_err(Error::during("start a process"))
}

/// What such a process does first. It fails if its `up` was killed before it could write the process down.
pub(crate) fn await_record() -> Result<(), Error> {
    std::io::stdin().read_exact(&mut [0]).map_err(Error::during("hear from `up`"))
}

/// Lets a `child` that has been written down begin, and waits until it has.
fn await_ready(state: &State, mut child: Child, what: &str) -> Result<(), Error> {
    // If it has ended already, its log says why.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(b"\n"));
    let line = child.stdout.take().and_then(|out| BufReader::new(out).lines().next()?.ok());
    if line.as_deref() == Some(READY) {
        return Ok(());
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
