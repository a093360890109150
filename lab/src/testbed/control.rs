//! `control`: the daemon on its own, and the certificates that it needs over TCP.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use xorfabric_control::daemon;
use xorfabric_dataplane::machine_time;
use xorfabric_deploy::Coordinator;
use xorfabric_deploy::agents::Agents;
use xorfabric_deploy::rpc::endpoint::{Address, Endpoint};
use xorfabric_deploy::rpc::{http, tls};

use crate::api::{READY, Service};
use crate::collector::{self, Export};
use crate::fabric::{Deployment, EngineInUse};
use crate::{Case, Error, Override, Source, probe};

/// How long the other routers have to join after the first, before they count as failed.
const TO_ASSEMBLE: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// The flags of `control`.
#[derive(Clone, Debug, Default)]
pub struct ControlOptions {
    /// The `KEY=VALUE` overrides for the scenario.
    pub set: Vec<String>,
    /// The address to listen at: `unix:PATH` or `tcp:HOST:PORT`.
    pub listen: String,
    /// The folder of the certificates, which TCP needs.
    pub certificates: Option<PathBuf>,
    /// Send telemetry reports even to a collector beyond loopback.
    pub allow_remote_collector: bool,
}

/// Returns the endpoint that `--listen` and `--certificates` describe.
pub(crate) fn endpoint(listen: &str, certificates: Option<&Path>) -> Result<Endpoint, Error> {
    let address: Address = listen.parse().map_err(|cause| {
        Error::bad_input(format!("--listen: {cause}"), "give `unix:PATH` or `tcp:HOST:PORT`")
    })?;
    Endpoint::new(address, certificates).map_err(|error| {
        let remedy =
            "`xorfabric certificates DIR` makes a set; give that folder to `--certificates`";
        Error::bad_input(format!("--listen {listen}: {error}"), remedy)
    })
}

/// Writes a new set of certificates into `folder`.
pub fn make_certificates(folder: &Path) -> Result<(), Error> {
    tls::make_certificates(folder).map_err(|error| {
        Error::bad_input(
            format!("cannot write certificates to {}: {error}", folder.display()),
            "choose another folder",
        )
    })
}

/// Runs the control daemon for the scenario of `source`, until SIGINT or SIGTERM.
pub fn serve_control(source: &Source, options: &ControlOptions) -> Result<(), Error> {
    let mut sets = Override::from_sets(&options.set)?;
    sets.push(Override::per_router());
    let endpoint = endpoint(&options.listen, options.certificates.as_deref())?;
    let case = source.load(&sets).inspect(Case::warn)?;
    case.may_run()?;
    let runtime = http::runtime()?;
    let stop = runtime.block_on(async { http::termination() })?;

    collector::admit(case.scenario.telemetry.collector, options.allow_remote_collector)?;
    xorfabric_deploy::allow_many_descriptors();
    let tables = Arc::new(case.plan.tables.clone());
    let (agents, fabric) = Agents::start(tables.clone(), probe::label, case.daemon())?;
    Export::of(&case.scenario.telemetry, |every| Ok(fabric.lock()?.report(every)))?;
    // Each router's own file chooses its backend.
    let in_use = EngineInUse { backend: "any".into(), wiring: "testbed".into(), clocks: None };
    let deployment = Deployment {
        supervisor: None,
        _coordinator: None,
        agents: Some(agents.clone()),
        fabric,
        in_use,
    };
    let service =
        Service::start(deployment, &case.scenario, tables, case.plan.proof.longest_path, None)?;
    let api = daemon::api(case.plan.clone()).merge(service.api());
    let coordinator = Coordinator::open(&endpoint, agents.clone(), Some(api))?;
    writeln!(io::stdout(), "{READY}")?;

    let routers = case.plan.tables.routers.len();
    let assemble = async {
        let mut empty_at = Instant::now();
        while !(agents.absent().is_empty() && agents.closed_links().is_empty())
            && empty_at.elapsed() < TO_ASSEMBLE
        {
            empty_at = if agents.absent().len() == routers { Instant::now() } else { empty_at };
            tokio::time::sleep(LOOK_EVERY).await;
        }
        match coordinator.troubles() {
            troubles if troubles.is_empty() => {
                tracing::info!("all routers have joined, and their links are open")
            }
            troubles => troubles.iter().for_each(|trouble| tracing::warn!("{trouble}")),
        }
        service
            .deployment
            .fabric
            .change(|fabric| fabric.start_faults(machine_time(Instant::now())))?;
        std::future::pending::<io::Result<()>>().await
    };
    Ok(runtime.block_on(async {
        tokio::select! { failed = assemble => failed, () = stop => Ok(()) }
    })?)
}
