//! All that a fabric asks of its shards, by a call, a channel or a socket.

use std::sync::mpsc::Sender;
use xorfabric_proto::overlay::Overlay;
use xorfabric_proto::wire::flow::MOST_LABELS;
use xorfabric_proto::{FlowId, HostId};

use serde::{Deserialize, Serialize};
use xorfabric_proto::faults::Condition;
use xorfabric_proto::routes::Routes;
use xorfabric_proto::spans::{PortCoding, RouterPort};
use xorfabric_proto::table::{PortTable, Tables};
use xorfabric_proto::{NodeId, RouterId, Time, nanos};

use super::accounting::Accounting;
use super::capture::Tap;
use super::deadlock::{PausedQueue, Question};
use super::feed::Publisher;
use super::flows::FlowReport;
use super::meters::Meters;
use super::series::TimeSeries;
use super::shard::Place;
use super::snapshot::RawSnapshot;
use super::status::{Answers, Occupancy, Status};
use super::timing::TimingSamples;
use crate::node::{FlowNews, FlowSpec, Note, Pick};
use crate::rates::Watchlist;

const MOST_INTERVALS: usize = 1 << 20;

/// What a shard is asked to do. The shard returns one [`Response`] for each request.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Apply these changes to the shard's nodes.
    Apply(Vec<Change>),
    /// Count times from this instant on, and measure this run if there is one. For a live shard, the instant is a
    /// [`machine_time`](super::machine_time).
    Start(#[serde(with = "nanos")] Time, Option<RunSpec>),
    /// Send these flows, whose sources are in the shard.
    AddFlows(Vec<FlowSpec>),
    /// Stop these flows of an adapter, and report how far each has got.
    Recall(HostId, Vec<FlowId>),
    /// Feed a reader in this process.
    #[serde(skip)]
    Observe(Observer),
    /// Report the link states, and re-arm the link-state notification.
    Status,
    /// Flush coding state, and report whether a swap of tables must still wait.
    Drain,
    /// Report whether any packet is left.
    IsEmpty,
    /// Report the queues that flow control holds back.
    PausedQueues,
    /// Report whether each of these ingresses would keep its sender paused.
    WouldPause(Vec<Question>),
    /// Report whether the group of each of these coded frames has been decoded.
    IsDecoded(Vec<Vec<u8>>),
    /// Report all counters.
    Snapshot,
    /// Report the counters that are cheap to read.
    Meters,
    /// Report the packets that were refused, and those in flight.
    Accounting,
    /// Report what became of the flows.
    Flows,
    /// Remove and report the completed sampling intervals.
    TimeSeries,
    /// Remove and report the samples of the live engine's lateness. The first request starts the measurement.
    Timing,
    /// Stop forwarding for good, and close the feeds. The shard still answers requests.
    Stop,
    /// Live: take one step in the loss or the return of the carrier at a port.
    Carrier(Place, CarrierStep),
    /// Live: pin the thread to its current core, and report that core.
    Pin,
    /// For an agent: take the incarnation of each router. The first such request lets the agent open its links.
    Meet(Vec<u64>),
    /// For an agent: suspect the links to this router, whose process may have died.
    Suspect(RouterId),
}

/// What a live shard does at a port whose carrier changes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum CarrierStep {
    Lose,
    /// Send what the socket has kept since the loss. Both ends do so before either regains its carrier.
    Flush,
    Regain,
}

/// A reader of what a shard produces. A new observer replaces the last one of its kind, but captures add up.
pub enum Observer {
    /// Receives the notes on the packets that are picked.
    Notes(Pick, Publisher<Note>),
    /// Receives INT reports. Each sink reports one packet in this many.
    Reports(u32, Publisher<Vec<u8>>),
    /// Receives the frames that arrive at a port.
    Frames(Place, Tap),
    /// Receives the events of the workloads' flows. No event is ever left out.
    FlowEvents(Sender<FlowNews>),
}

/// What is measured of a run. Its times count from the start of the traffic.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunSpec {
    /// The start of the window that distributions cover.
    #[serde(with = "nanos")]
    pub warmup: Time,
    /// The end of the window that distributions cover.
    #[serde(with = "nanos")]
    pub duration: Time,
    /// The number of traffics, each of which has a [`Label`](crate::Label).
    pub labels: usize,
    /// Whether adapters send reliable flows.
    pub has_flows: bool,
    /// The labels of the traffics whose workloads are told of their flows.
    pub workload_labels: Vec<u16>,
    /// The time from the run's start to the first interval of the [`TimeSeries`].
    #[serde(with = "nanos")]
    pub first_interval: Time,
    /// The length of one interval of the [`TimeSeries`].
    #[serde(with = "nanos")]
    pub interval: Time,
    /// The most intervals in the [`TimeSeries`]. It has fewer if the run ends sooner.
    pub intervals: usize,
    /// The flows whose rates are recorded in those intervals.
    pub watchlist: Watchlist,
}

/// One change to nodes. It replaces the last change of its kind for the same place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    /// Gives a port's link another rate, delay, jitter or loss.
    Retune(Place, Box<PortTable>),
    /// Sets the true condition of a port's link, and whether this end has a pause storm.
    Condition(Place, Condition, bool),
    /// Installs the routes of a router.
    Routes(RouterId, Routes),
    /// Installs the decoding paths of a router, which is safe at any time.
    Coding {
        /// The router.
        router: RouterId,
        /// The decoding paths of each port of the router.
        ports: Vec<PortCoding>,
        /// The egress ports whose links have failed.
        failed: Vec<RouterPort>,
        /// Whether the matching routes are installed. Spans to far decoders wait for those routes.
        has_routes: bool,
    },
    /// Installs the disjoint paths and the trees of a router, which is safe at any time.
    Overlay(RouterId, Overlay),
    /// Makes all adapters keep their packets out of the fabric, or let them in again.
    Hold(bool),
}

impl Change {
    /// Returns the node that the change is for, or `None` if it is for all.
    pub fn node(&self) -> Option<NodeId> {
        match *self {
            Self::Retune((node, _), _) | Self::Condition((node, _), ..) => Some(node),
            Self::Routes(router, _) | Self::Overlay(router, _) | Self::Coding { router, .. } => {
                Some(router.into())
            }
            Self::Hold(_) => None,
        }
    }

    fn fits(&self, tables: &Tables) -> bool {
        match self {
            Self::Retune(place, _) | Self::Condition(place, ..) => {
                tables.nodes().any(|(node, ports)| node == place.0 && place.1.index() < ports.len())
            }
            Self::Routes(router, routes) => tables.takes_routes(*router, routes),
            Self::Coding { router, ports, .. } => tables.takes_coding(*router, ports),
            Self::Overlay(router, overlay) => tables.takes_overlay(*router, overlay),
            Self::Hold(_) => true,
        }
    }
}

impl Request {
    /// Returns whether shards with these `tables` can serve the request. Check every request that has come over a
    /// socket.
    pub fn fits(&self, tables: &Tables) -> bool {
        match self {
            Self::Apply(changes) => changes.iter().all(|change| change.fits(tables)),
            Self::Start(_, Some(run)) => {
                run.labels <= MOST_LABELS && run.intervals <= MOST_INTERVALS
            }
            Self::AddFlows(flows) => flows.iter().all(|flow| flow.fits(&tables.common)),
            _ => true,
        }
    }
}

/// Declares [`Response`] with a variant for each result, and the conversions to and from that result.
macro_rules! responses {
    ($($variant:ident($result:ty),)*) => {
        /// A shard's part of the result that a [`Request`] has asked for.
        #[derive(Serialize, Deserialize)]
        pub enum Response {
            /// The request has no result.
            Done,
            $(#[doc = concat!("A `", stringify!($result), "`.")] $variant(Box<$result>),)*
        }

        $(impl From<$result> for Response {
            fn from(result: $result) -> Self {
                Self::$variant(Box::new(result))
            }
        }

        impl TryFrom<Response> for $result {
            type Error = ();

            fn try_from(response: Response) -> Result<Self, ()> {
                if let Response::$variant(result) = response { Ok(*result) } else { Err(()) }
            }
        })*
    };
}

responses! {
    Status(Status),
    Occupancy(Occupancy),
    PausedQueues(Vec<PausedQueue>),
    Answers(Answers),
    Snapshot(RawSnapshot),
    Meters(Meters),
    Accounting(Accounting),
    Flows(FlowReport),
    TimeSeries(TimeSeries),
    Timing(TimingSamples),
    Cores(Vec<usize>),
}
