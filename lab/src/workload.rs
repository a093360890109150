//! Workloads: which flows start, and when.

use xorfabric_dataplane::FlowEvent;
use xorfabric_proto::{FlowId, HostId, Rate, Time};

/// The most flows in a run. Each flow keeps a record in memory until the run ends.
pub(crate) const MOST_FLOWS: f64 = 20e6;

/// Starts the flows of one traffic: at times of its own, or when other flows end.
///
/// Like a node, a workload has no clock and no sockets, so it is the same live and simulated. One value serves all
/// hosts. Its times count from the start of the run.
pub trait Workload: Send {
    /// Starts the workload. It is called once, at the traffic's `start`.
    fn start(&mut self, context: &mut Context);

    /// Handles an event of one of the workload's own flows.
    fn on_flow_event(&mut self, _context: &mut Context, _event: FlowEvent) {}

    /// Returns when [`Self::on_timer`] is due, or [`Time::NEVER`].
    fn timer(&self) -> Time {
        Time::NEVER
    }

    /// Handles the timer. It must do all that is due, so that [`Self::timer`] then lies in the future.
    fn on_timer(&mut self, _context: &mut Context) {}
}

/// What a workload is told about its traffic when it is built.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkloadInfo {
    /// The traffic's `from`, or else all hosts, in rising order.
    pub sources: Vec<HostId>,
    /// The traffic's `to`, or else all hosts, in rising order.
    pub destinations: Vec<HostId>,
    /// A seed that is derived from the scenario's, and differs for each traffic.
    pub seed: u64,
}

/// A flow that a workload wants to start. Make it with [`Self::new`], and set what differs.
#[derive(Clone, Copy, Debug)]
pub struct NewFlow {
    /// The host that sends.
    pub source: HostId,
    /// The host that receives, which must differ from `source`.
    pub destination: HostId,
    /// The bytes of payload, at least one.
    pub bytes: u64,
    /// When the flow starts. A time that has passed means now.
    pub start: Time,
    /// An earlier flow of the same workload and source, which must have sent all its payload before this one sends.
    /// The wait counts toward this flow's FCT.
    pub after: Option<FlowId>,
    /// The flow's highest rate on the wire, if it is to stay below the link's rate.
    pub rate: Option<Rate>,
    /// The sender gives the flow up if no new payload is acknowledged for this long.
    pub patience: Time,
    /// Whether the flow is a message on the workload's connection from `source` to `destination`. Like those of an RDMA
    /// queue pair, such messages share their adapters, their ECMP entropy and their congestion control.
    pub is_on_connection: bool,
    /// The number of the adapter that sends, from 0, in place of the traffic's `adapter`.
    pub adapter: Option<usize>,
    /// When the sender gives the flow up, if that is before the traffic's `stop`.
    pub(crate) stop: Time,
    /// The flow's class, unless its traffic has one.
    pub(crate) class: Option<u8>,
    /// The destination port that a flow list gives the flow. It is only a label in the records.
    pub(crate) listed_port: Option<u16>,
    /// The adapters of both hosts and the ECMP entropy, if the flow must take a known path.
    pub(crate) path: Option<([HostId; 2], u16)>,
}

impl NewFlow {
    /// Returns a flow that starts now, and sends as fast as congestion control allows.
    pub fn new(source: HostId, destination: HostId, bytes: u64) -> Self {
        Self {
            source,
            destination,
            bytes,
            start: Time::ZERO,
            after: None,
            rate: None,
            patience: Time::NEVER,
            is_on_connection: false,
            adapter: None,
            stop: Time::NEVER,
            class: None,
            listed_port: None,
            path: None,
        }
    }
}

/// A [`Workload`]'s access to the run during one call: the current time, and a way to add flows.
pub struct Context<'a> {
    pub(crate) now: Time,
    /// When the traffic stops starting flows.
    pub(crate) stop: Time,
    /// Adds a flow to the run, and returns its id.
    pub(crate) add: &'a mut dyn FnMut(NewFlow) -> FlowId,
}

impl Context<'_> {
    /// Returns the time since the start of the run.
    pub fn now(&self) -> Time {
        self.now
    }

    /// Starts a flow, and returns its id. Returns `None`, and starts nothing, unless the flow would start before the
    /// traffic's `stop` and the scenario's `duration`.
    pub fn add_flow(&mut self, flow: NewFlow) -> Option<FlowId> {
        let start = flow.start.max(self.now);
        (start < self.stop).then(|| (self.add)(NewFlow { start, ..flow }))
    }
}
