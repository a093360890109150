//! The engine's process of a running fabric.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Instant;

use axum::extract::{Path as Segments, State as Shared};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use xorfabric_control::{daemon, http};
use xorfabric_dataplane::{Daemon, DropReason, Snapshot};
use xorfabric_deploy::{Carriers, Namespaces, named};
use xorfabric_proto::faults::Links;
use xorfabric_proto::table::Tables;
use xorfabric_proto::{NodeId, PortId};

use super::capture;
use super::lifecycle::await_record;
use super::link::Change;
use super::state::State;
use super::trace::{self, Filter};
use super::verdict::{Monitor, READ_EVERY};
use crate::Error;
use crate::collector::Export;
use crate::fabric::{self, EngineInUse, Forwarding};
use crate::metrics::{self, Page};
use crate::run::Fidelity;

/// The line with which a process says that it has started.
pub(crate) const READY: &str = "ready";
pub(crate) const COUNTERS: &str = "/v1/counters";
pub(crate) const METERS: &str = "/v1/meters";
pub(super) const FIDELITY: &str = "/v1/fidelity";
pub(crate) const LINK: &str = "/v1/link";

/// Fails if nobody is left to hear it, so a process whose `up` was killed ends by itself.
fn say_ready() -> io::Result<()> {
    writeln!(io::stdout(), "{READY}")
}

/// The engine's answer to [`COUNTERS`].
#[derive(Serialize, Deserialize)]
pub(super) struct Counters {
    pub(super) engine: EngineInUse,
    /// Whether hosts have IPv6 addresses.
    pub(super) ipv6: bool,
    pub(super) metrics: Option<SocketAddr>,
    /// The process of each router, if each has one.
    pub(super) routers: Vec<u32>,
    pub(super) fidelity: Fidelity,
    #[serde(flatten)]
    pub(super) snapshot: Snapshot,
}

struct Running {
    engine: Forwarding,
    in_use: EngineInUse,
    namespaces: Namespaces,
    hosts: usize,
    ipv6: bool,
    has_repair: bool,
    metrics: OnceLock<SocketAddr>,
    monitor: Mutex<Monitor>,
    trace_turn: Arc<tokio::sync::Mutex<()>>,
}

/// Runs the engine of the fabric that `up` is starting under `name`, until SIGINT or SIGTERM. It serves `metrics`
/// at that address, if there is one.
pub fn serve_engine(name: &str, metrics: Option<SocketAddr>) -> Result<(), Error> {
    await_record()?;
    let state = State::open(name)?;
    let listener =
        http::listen(&state.engine_socket()).map_err(Error::during("open the engine's socket"))?;
    let tables = daemon::fetch_tables(&state.control_socket())
        .map_err(Error::during("install the tables"))?;
    let namespaces = named::open(&state.manifest()?.namespaces)?;
    let case = state.case()?;
    let scenario = &case.scenario;
    let daemon = remote_daemon(state.control_socket(), tables.clone());
    let (engine, in_use) = fabric::start(&tables, &namespaces, &scenario.engine, 0, Some(daemon))?;
    Export::of(&scenario.telemetry, |every| engine.report(every))?;
    let carriers = Carriers::watch(&namespaces, &tables)?;
    let (hosts, ipv6) = (tables.adapters.len(), xorfabric_deploy::has_ipv6(&tables));
    let running = Arc::new(Running {
        monitor: Mutex::new(Monitor::start(&case, &engine)?),
        engine,
        in_use,
        namespaces,
        hosts,
        ipv6,
        has_repair: tables.common.repair.is_some(),
        metrics: OnceLock::new(),
        trace_turn: Arc::default(),
    });
    if let Some(address) = metrics {
        let (name, read) = (name.to_owned(), Arc::downgrade(&running));
        let page = move || {
            Ok(Page::of_fabric(
                &name,
                &read.upgrade().ok_or(io::ErrorKind::NotConnected)?.engine.meters()?,
            ))
        };
        let address = metrics::serve(address, page)?;
        tracing::info!("metrics are at http://{address}/metrics");
        running.metrics.get_or_init(|| address);
    }
    let watched = Arc::downgrade(&running);
    std::thread::Builder::new().name("carriers".into()).spawn(move || {
        follow_carriers(carriers, &watched)
            .unwrap_or_else(|error| tracing::warn!("carriers are no longer watched: {error}"));
    })?;
    drop(case);
    let monitored = Arc::downgrade(&running);
    std::thread::Builder::new().name("monitor".into()).spawn(move || {
        let read = |running: Arc<Running>| running.monitor().read(&running.engine).is_ok();
        while monitored.upgrade().is_some_and(read) {
            std::thread::sleep(READ_EVERY);
        }
    })?;
    running.engine.play_faults(Instant::now())?;

    let api = Router::new()
        .route(
            COUNTERS,
            get(async |running: Shared<Arc<Running>>| answer(running.counters().map(Json))),
        )
        .route("/v1/capture/{node}/{port}", get(start_capture))
        .route(
            METERS,
            get(async |running: Shared<Arc<Running>>| answer(running.engine.meters().map(Json))),
        )
        .route(
            FIDELITY,
            get(async |running: Shared<Arc<Running>>| answer(running.fidelity().map(Json))),
        )
        .route(trace::PATH, post(start_trace))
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
        let (down, suspected) = (report.down.len(), report.suspected.len());
        tracing::debug!(down, suspected, answered = !has_warned, "asked for new tables");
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
            let [from, to] = link.ends();
            tracing::debug!(%from, %to, has_carrier = !lost.contains(link), "carrier changed");
            running.engine.set_carrier(*link, !lost.contains(link))?;
        }
        known = lost;
    }
}

async fn change_link(running: Shared<Arc<Running>>, Json(change): Json<Change>) -> Response {
    let done = match change {
        Change::Condition(target, condition) => {
            tracing::debug!(on = ?target, ?condition, "condition set");
            running.engine.set_condition(target, condition)
        }
        Change::Tables(link, tables) => {
            running.monitor().retune(link, &tables);
            running.engine.retune(link, *tables)
        }
    };
    answer(done.map(Json))
}

impl Running {
    fn monitor(&self) -> MutexGuard<'_, Monitor> {
        self.monitor.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fidelity(&self) -> io::Result<Fidelity> {
        self.monitor().verdict(&self.engine)
    }

    fn counters(&self) -> io::Result<Counters> {
        // A snapshot holds the engine up, so the verdict is taken first.
        let fidelity = self.fidelity()?;
        let mut snapshot = self.engine.snapshot()?;
        // What a program's own UDP socket has no room for has been delivered, as far as we go.
        let in_hosts = fabric::host_drops(&self.namespaces, self.hosts)?;
        snapshot.fabric.counters.drops[DropReason::KernelRing] +=
            in_hosts.iter().map(|host| host.sending).sum::<u64>();
        Ok(Counters {
            engine: self.in_use.clone(),
            ipv6: self.ipv6,
            metrics: self.metrics.get().copied(),
            routers: self.engine.pids(),
            fidelity,
            snapshot,
        })
    }
}

async fn start_capture(
    running: Shared<Arc<Running>>,
    Segments((node, port)): Segments<(NodeId, PortId)>,
) -> Response {
    answer(running.engine.capture(node, port).and_then(capture::body))
}

async fn start_trace(running: Shared<Arc<Running>>, Json(filter): Json<Filter>) -> Response {
    let Ok(turn) = running.trace_turn.clone().try_lock_owned() else {
        return (StatusCode::CONFLICT, "another trace is running").into_response();
    };
    let feed = match &running.engine {
        Forwarding::Shared(live) => live.follow(filter.pick()),
        Forwarding::Apart(_, hub) => serde_json::to_string(&filter)
            .map(|filter| hub.testbed().follow(filter))
            .map_err(Into::into),
    };
    answer(feed.map(|feed| trace::body(&filter, feed, running.has_repair, turn)))
}

fn answer(result: io::Result<impl IntoResponse>) -> Response {
    result.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())).into_response()
}
