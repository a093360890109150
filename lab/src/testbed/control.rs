//! `control`: the daemon on its own, and the certificates that it needs over TCP.

use crate::collector::{self, Export};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Serialize;
use serde_json::json;
use xorfabric_control::endpoint::{Address, Door};
use xorfabric_control::{daemon, http, tls};
use xorfabric_proto::NodeId;

use super::Hub;
use super::hub::Shared;
use crate::standing::{self, Change};
use crate::{Case, Error, Override, Source};

/// From the first router's joining, the others have this long before they count as failed.
const TO_ASSEMBLE: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// The flags of `control`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ControlOptions {
    /// `KEY=VALUE`, each.
    pub set: Vec<String>,
    /// `unix:PATH` or `tcp:HOST:PORT`.
    pub listen: String,
    /// The folder of the certificates, which TCP needs.
    pub certificates: Option<PathBuf>,
    /// Send telemetry reports even to a collector beyond loopback.
    pub allow_remote_collector: bool,
    /// It only plans for the engine of an `up`, and no router joins it.
    pub is_for_engine: bool,
}

/// The place that `--listen` and `--certificates` give.
pub(crate) fn door(listen: &str, certificates: Option<&Path>) -> Result<Door, Error> {
    let address: Address = listen.parse().map_err(|cause| {
        Error::bad_input(format!("--listen: {cause}"), "give `unix:PATH` or `tcp:HOST:PORT`")
    })?;
    Door::new(address, certificates).map_err(|error| {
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

fn say_ready() -> io::Result<()> {
    writeln!(io::stdout(), "{}", standing::READY)
}

/// Runs the control daemon for the scenario of `source`, until SIGINT or SIGTERM.
pub fn serve_control(source: &Source, options: &ControlOptions) -> Result<(), Error> {
    if options.is_for_engine {
        standing::await_record()?;
    }
    let mut sets = Override::from_sets(&options.set)?;
    sets.extend((!options.is_for_engine).then(Override::per_router));
    let door = door(&options.listen, options.certificates.as_deref())?;
    let case = source.load_for(&sets, options.is_for_engine).inspect(Case::warn)?;
    case.may_run()?;
    let (api, runtime) = (daemon::api(case.plan.clone()), http::runtime()?);
    let stop = runtime.block_on(async { http::termination() })?;
    if options.is_for_engine {
        let listener =
            door.open().map_err(Error::during(format!("listen at {}", door.address())))?;
        // This fails if its `up` was killed, and so it ends by itself.
        say_ready()?;
        return Ok(runtime.block_on(listener.serve(api, stop))?);
    }

    collector::admit(case.scenario.telemetry.collector, options.allow_remote_collector)?;
    xorfabric_deploy::allow_many_descriptors();
    let tables = Arc::new(case.plan.tables.clone());
    let hub = Hub::open_with(&door, tables, (Some(case.daemon()), false), |shared| {
        api.merge(fabric_api(shared))
    })?;
    Export::of(&case.scenario.telemetry, |every| Ok(hub.testbed().report(every)))?;
    say_ready()?;
    let (testbed, routers) = (hub.testbed(), case.plan.tables.routers.len());
    let assemble = async {
        let mut empty_at = Instant::now();
        while !(testbed.absent().is_empty() && testbed.closed_links().is_empty())
            && empty_at.elapsed() < TO_ASSEMBLE
        {
            empty_at = if testbed.absent().len() == routers { Instant::now() } else { empty_at };
            tokio::time::sleep(LOOK_EVERY).await;
        }
        match hub.troubles() {
            troubles if troubles.is_empty() => {
                tracing::info!("all routers have joined, and their links are open")
            }
            troubles => troubles.iter().for_each(|trouble| tracing::warn!("{trouble}")),
        }
        testbed.play_faults(Instant::now())?;
        std::future::pending::<io::Result<()>>().await
    };
    Ok(runtime.block_on(async {
        tokio::select! { failed = assemble => failed, () = stop => Ok(()) }
    })?)
}

/// Answers by `work`, on a thread that may wait for routers.
async fn ask<T: Serialize + Send + 'static>(
    shared: Weak<Shared>,
    work: impl FnOnce(&Shared) -> io::Result<T> + Send + 'static,
) -> Response {
    let done = tokio::task::spawn_blocking(move || {
        work(&*shared.upgrade().ok_or(io::ErrorKind::NotConnected)?)
    });
    match done.await.unwrap_or_else(|error| Err(error.into())) {
        Ok(answer) => Json(answer).into_response(),
        Err(error) => (StatusCode::UNPROCESSABLE_ENTITY, error.to_string()).into_response(),
    }
}

/// The routes that tell of the routers, and change their links.
fn fabric_api(shared: Weak<Shared>) -> Router {
    type Own = axum::extract::State<Weak<Shared>>;
    let routers = |shared: &Shared| {
        let absent: Vec<_> = shared.testbed.absent().into_iter().map(NodeId::from).collect();
        Ok(json!({ "absent": absent, "closed_links": shared.closed_links() }))
    };
    let change = async |own: Own, Json(change): Json<Change>| {
        let work = move |shared: &Shared| match change {
            Change::Condition(target, _)
                if !shared.tables.links().any(|(link, _)| target.covers(link)) =>
            {
                Err(io::Error::other(format!("the fabric has no {target}")))
            }
            Change::Condition(target, condition) => shared.testbed.set_condition(target, condition),
            Change::Tables(..) => {
                Err(io::Error::other("on a testbed, only a link's condition can be set"))
            }
        };
        ask(own.0, work).await
    };
    Router::new()
        .route("/v1/routers", get(async move |own: Own| ask(own.0, routers).await))
        .route(
            standing::COUNTERS,
            get(async |own: Own| ask(own.0, |shared| Ok(shared.testbed.snapshot())).await),
        )
        .route(
            standing::METERS,
            get(async |own: Own| ask(own.0, |shared| Ok(shared.testbed.meters())).await),
        )
        .route(standing::LINK, post(change))
        .with_state(shared)
}
