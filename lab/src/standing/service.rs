//! The two processes of a running fabric.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Instant;

use axum::extract::{Path as Segments, State as Shared};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use xorfabric_control::{daemon, http};
use xorfabric_dataplane::{Daemon, DropReason, Live, Snapshot};
use xorfabric_deploy::{Carriers, Namespaces, named};
use xorfabric_proto::faults::Links;
use xorfabric_proto::table::Tables;
use xorfabric_proto::{NodeId, PortId};

use super::capture;
use super::link::Change;
use super::state::State;
use crate::fabric::{self, EngineInUse};
use crate::{Case, Error};

/// The line with which a process says that it has started.
pub(super) const READY: &str = "ready";
pub(super) const COUNTERS: &str = "/v1/counters";
pub(super) const LINK: &str = "/v1/link";

/// Fails if nobody is left to hear it, so a process whose `up` was killed ends by itself.
fn say_ready() -> io::Result<()> {
    writeln!(io::stdout(), "{READY}")
}

/// Runs the control daemon for `case` at `address`, until SIGINT or SIGTERM.
pub fn serve_control(case: &Case, address: &str) -> Result<(), Error> {
    let path = address.strip_prefix("unix:").filter(|path| !path.is_empty());
    let path = path.ok_or_else(|| {
        Error::bad_input(format!("cannot listen on `{address}`"), "give `unix:PATH`")
    })?;
    case.may_run()?;
    daemon::serve(case.plan.clone(), Path::new(path), say_ready)
        .map_err(Error::during(format!("serve at {path}")))
}

/// The engine's answer to [`COUNTERS`].
#[derive(Serialize, Deserialize)]
pub(super) struct Counters {
    pub(super) engine: EngineInUse,
    /// Whether hosts have IPv6 addresses.
    pub(super) ipv6: bool,
    #[serde(flatten)]
    pub(super) snapshot: Snapshot,
}

struct Running {
    engine: Live,
    in_use: EngineInUse,
    namespaces: Namespaces,
    hosts: usize,
    ipv6: bool,
}

/// Runs the engine of the fabric that `up` is starting under `name`, until SIGINT or SIGTERM.
pub fn serve_engine(name: &str) -> Result<(), Error> {
    let state = State::open(name)?;
    let listener =
        http::listen(&state.engine_socket()).map_err(Error::during("open the engine's socket"))?;
    let tables = daemon::fetch_tables(&state.control_socket())
        .map_err(Error::during("install the tables"))?;
    let namespaces = named::open(&state.manifest()?.namespaces)?;
    let (settings, daemon) =
        (state.case()?.scenario.engine, remote_daemon(state.control_socket(), tables.clone()));
    let (engine, in_use) = fabric::start(&tables, &namespaces, &settings, 0, Some(daemon))?;
    let carriers = Carriers::watch(&namespaces, &tables)?;
    let (hosts, ipv6) = (tables.adapters.len(), xorfabric_deploy::has_ipv6(&tables));
    let running = Arc::new(Running { engine, in_use, namespaces, hosts, ipv6 });
    let watched = Arc::downgrade(&running);
    std::thread::Builder::new().name("carriers".into()).spawn(move || {
        follow_carriers(carriers, &watched)
            .unwrap_or_else(|error| tracing::warn!("carriers are no longer watched: {error}"));
    })?;
    running.engine.play_faults(Instant::now())?;

    let api = Router::new()
        .route(
            COUNTERS,
            get(async |running: Shared<Arc<Running>>| answer(running.counters().map(Json))),
        )
        .route("/v1/capture/{node}/{port}", get(start_capture))
        .route(LINK, post(change_link))
        .with_state(running);
    Ok(http::runtime()?.block_on(async {
        let stop = http::termination()?;
        say_ready()?;
        http::serve(listener, api, stop).await
    })?)
}

/// The daemon at `path`. While it does not answer, the engine keeps its tables and asks again.
fn remote_daemon(path: PathBuf, tables: Tables) -> Daemon {
    let mut has_warned = false;
    Box::new(move |report| {
        let verified =
            |update| tables.verify_update(&update).map(|()| update).map_err(io::Error::other);
        let answer = daemon::fetch_update(&path, report).and_then(verified);
        if let Some(error) = answer.as_ref().err().filter(|_| !has_warned) {
            tracing::warn!("the control daemon gives no new tables: {error}");
        }
        has_warned = answer.is_err();
        answer
    })
}

/// Tells the engine of each carrier that is lost or comes back, for as long as it runs.
fn follow_carriers(mut carriers: Carriers, running: &Weak<Running>) -> io::Result<()> {
    let mut known = Links::new();
    loop {
        carriers.wait()?;
        let Some(running) = running.upgrade() else { return Ok(()) };
        let lost = carriers.lost(&running.namespaces);
        let Ok(lost) = lost.inspect_err(|error| tracing::warn!("cannot read a carrier: {error}"))
        else {
            continue;
        };
        for link in known.symmetric_difference(&lost) {
            running.engine.set_carrier(*link, !lost.contains(link))?;
        }
        known = lost;
    }
}

async fn change_link(running: Shared<Arc<Running>>, Json(change): Json<Change>) -> Response {
    let done = match change {
        Change::Condition(target, condition) => running.engine.set_condition(target, condition),
        Change::Tables(link, tables) => running.engine.retune(link, *tables),
    };
    answer(done.map(Json))
}

impl Running {
    fn counters(&self) -> io::Result<Counters> {
        let mut snapshot = self.engine.snapshot()?;
        // What a program's own UDP socket has no room for has been delivered, as far as we go.
        let in_hosts = fabric::host_drops(&self.namespaces, self.hosts)?;
        snapshot.fabric.counters.drops[DropReason::KernelRing] +=
            in_hosts.iter().map(|host| host.sending).sum::<u64>();
        Ok(Counters { engine: self.in_use.clone(), ipv6: self.ipv6, snapshot })
    }
}

async fn start_capture(
    running: Shared<Arc<Running>>,
    Segments((node, port)): Segments<(NodeId, PortId)>,
) -> Response {
    answer(running.engine.capture(node, port).and_then(capture::body))
}

fn answer(result: io::Result<impl IntoResponse>) -> Response {
    result.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())).into_response()
}
