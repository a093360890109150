//! The HTTP API of a persistent fabric. The engine of `up` and the daemon of a testbed both serve it.

mod monitor;
mod trace;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::json;
use xorfabric_dataplane::{Capture, DropReason, Pick, Place, Snapshot};
use xorfabric_deploy::{Namespaces, lock};
use xorfabric_proto::NodeId;
use xorfabric_proto::faults::{Condition, LinkId, Target};
use xorfabric_proto::table::{PortTable, Tables};

pub(crate) use self::monitor::headline;
use self::monitor::{Monitor, READ_EVERY};
pub(crate) use self::trace::TraceRequest;
use crate::fabric::{self, Deployment, EngineInUse};
use crate::fidelity::Fidelity;
use crate::pcap::Encoder;
use crate::scenario::Scenario;

/// The line that a process prints once it serves its API.
pub(crate) const READY: &str = "ready";
pub(crate) const COUNTERS: &str = "/v1/counters";
pub(crate) const METERS: &str = "/v1/meters";
pub(crate) const FIDELITY: &str = "/v1/fidelity";
pub(crate) const LINK: &str = "/v1/link";
pub(crate) const TRACE: &str = "/v1/trace";

/// How often a capture's frames are sent.
const CAPTURE_EVERY: Duration = Duration::from_millis(10);

/// The response at [`COUNTERS`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Counters {
    pub(crate) engine: EngineInUse,
    /// Whether hosts have IPv6 addresses.
    pub(crate) ipv6: bool,
    pub(crate) metrics: Option<SocketAddr>,
    /// The process id of each router's agent, if the engine has started agents.
    pub(crate) routers: Vec<u32>,
    pub(crate) fidelity: Fidelity,
    #[serde(flatten)]
    pub(crate) snapshot: Snapshot,
}

/// The request at [`LINK`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LinkChange {
    Condition(Target, Condition),
    /// New port tables for the link's two ends, in the order of `LinkId::ends`.
    Tables(LinkId, Box<[PortTable; 2]>),
}

/// A persistent fabric, with all the state that its API reports.
pub(crate) struct Service {
    pub(crate) deployment: Deployment,
    tables: Arc<Tables>,
    /// The fabric's namespaces, unless it is a testbed.
    pub(crate) namespaces: Option<Namespaces>,
    pub(crate) metrics: OnceLock<SocketAddr>,
    monitor: Mutex<Monitor>,
    /// Only one trace runs at a time.
    trace_turn: Arc<tokio::sync::Mutex<()>>,
}

type Shared = State<Weak<Service>>;

impl Service {
    /// Starts judging the fidelity of a `deployment` of `scenario`, whose paths have up to `longest_path` routers.
    pub(crate) fn start(
        deployment: Deployment,
        scenario: &Scenario,
        tables: Arc<Tables>,
        longest_path: usize,
        namespaces: Option<Namespaces>,
    ) -> io::Result<Arc<Self>> {
        let monitor =
            Mutex::new(Monitor::start(scenario, &tables, longest_path, &deployment.fabric)?);
        let service = Arc::new(Self {
            deployment,
            tables,
            namespaces,
            metrics: OnceLock::new(),
            monitor,
            trace_turn: Arc::default(),
        });
        let monitored = Arc::downgrade(&service);
        std::thread::Builder::new().name("monitor".into()).spawn(move || {
            let read = |service: Arc<Self>| {
                lock(&service.monitor).read(&service.deployment.fabric).is_ok()
            };
            while monitored.upgrade().is_some_and(read) {
                std::thread::sleep(READ_EVERY);
            }
        })?;
        Ok(service)
    }

    /// Returns the API's routes. They respond for as long as the service lives.
    pub(crate) fn api(self: &Arc<Self>) -> Router {
        let meters = |service: &Self| Ok(Json(service.deployment.fabric.lock()?.meters()));
        let capture = async |own: Shared, Path(place): Path<Place>| {
            answer(own, move |service| {
                capture_body(service.deployment.fabric.lock()?.capture(place)?)
            })
            .await
        };
        let link = async |own: Shared, Json(change): Json<LinkChange>| {
            answer(own, |service| service.change(change).map(Json)).await
        };
        let trace = async |own: Shared, Json(request): Json<TraceRequest>| {
            answer(own, |service| service.trace(request)).await
        };
        Router::new()
            .route(
                COUNTERS,
                get(async |own: Shared| answer(own, |service| service.counters().map(Json)).await),
            )
            .route(METERS, get(async move |own: Shared| answer(own, meters).await))
            .route(
                FIDELITY,
                get(async |own: Shared| answer(own, |service| service.fidelity().map(Json)).await),
            )
            .route(
                "/v1/routers",
                get(async |own: Shared| answer(own, |service| Ok(Json(service.routers()))).await),
            )
            .route("/v1/capture/{node}/{port}", get(capture))
            .route(LINK, post(link))
            .route(TRACE, post(trace))
            .with_state(Arc::downgrade(self))
    }

    fn fidelity(&self) -> io::Result<Fidelity> {
        lock(&self.monitor).verdict(&self.deployment.fabric)
    }

    fn counters(&self) -> io::Result<Counters> {
        // A snapshot holds the engine up, so the verdict is taken first.
        let fidelity = self.fidelity()?;
        let mut snapshot = self.deployment.fabric.lock()?.snapshot();
        if let Some(namespaces) = &self.namespaces {
            // A packet that a program's own UDP socket drops still counts as delivered.
            let in_hosts = fabric::host_drops(namespaces, self.tables.adapters.len())?;
            snapshot.fabric.counters.drops[DropReason::KernelRing] +=
                in_hosts.iter().map(|host| host.sending).sum::<u64>();
        }
        Ok(Counters {
            engine: self.deployment.in_use.clone(),
            ipv6: xorfabric_deploy::has_ipv6(&self.tables),
            metrics: self.metrics.get().copied(),
            routers: self
                .deployment
                .supervisor
                .as_ref()
                .map(|supervisor| supervisor.pids())
                .unwrap_or_default(),
            fidelity,
            snapshot,
        })
    }

    fn routers(&self) -> serde_json::Value {
        let agents = self.deployment.agents.iter();
        let absent: Vec<_> =
            agents.clone().flat_map(|agents| agents.absent()).map(NodeId::from).collect();
        json!({ "absent": absent, "closed_links": Vec::from_iter(agents.flat_map(|agents| agents.closed_links())) })
    }

    fn change(&self, change: LinkChange) -> io::Result<()> {
        match change {
            LinkChange::Condition(target, _)
                if !self.tables.links().any(|(link, _)| target.covers(link)) =>
            {
                Err(io::Error::other(format!("the fabric has no {target}")))
            }
            LinkChange::Condition(target, condition) => {
                tracing::debug!(on = ?target, ?condition, "condition set");
                self.deployment.fabric.change(|fabric| fabric.set_condition(target, condition))
            }
            LinkChange::Tables(..) if self.namespaces.is_none() => {
                Err(io::Error::other("on a testbed, only a link's condition can be set"))
            }
            LinkChange::Tables(link, tables) => {
                lock(&self.monitor).retune(link, &tables);
                self.deployment.fabric.change(|fabric| fabric.retune(link, &tables))
            }
        }
    }

    fn trace(&self, request: TraceRequest) -> io::Result<Body> {
        let turn = self
            .trace_turn
            .clone()
            .try_lock_owned()
            .map_err(|_| io::Error::other("another trace is running"))?;
        let feed = self.deployment.fabric.lock()?.follow(&Pick::Matching(request.filter));
        Ok(trace::body(request.count, feed, self.tables.common.restores_packets(), turn))
    }
}

/// Responds with the result of `work`, which runs on a blocking thread since it may wait for the shards.
async fn answer<T: IntoResponse + Send + 'static>(
    State(service): Shared,
    work: impl FnOnce(&Service) -> io::Result<T> + Send + 'static,
) -> Response {
    let done = tokio::task::spawn_blocking(move || {
        work(&*service.upgrade().ok_or(io::ErrorKind::NotConnected)?)
    });
    let result = done.await.unwrap_or_else(|error| Err(error.into()));
    result.map_err(|error| (StatusCode::UNPROCESSABLE_ENTITY, error.to_string())).into_response()
}

/// Returns the frames of `capture` as a pcapng that never ends.
fn capture_body(capture: Capture) -> io::Result<Body> {
    let next = async |(mut capture, mut encoder): (Capture, Encoder)| {
        tokio::time::sleep(CAPTURE_EVERY).await;
        Some((encoder.drain(&mut capture), (capture, encoder)))
    };
    Ok(Body::from_stream(futures_util::stream::unfold((capture, Encoder::new()?), next)))
}
