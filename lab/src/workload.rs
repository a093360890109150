//! Workloads: which flows start, and when.

use xorfabric_dataplane::FlowEvent;
use xorfabric_proto::{FlowId, HostId, Rate, Time};

/// Starts the flows of one traffic: at times of its own, or when other flows end.
///
/// Like a node, a workload has no clock and no sockets, so it is the same live and simulated. One value serves all
/// hosts. Its times count from the start of the run.
pub trait Workload: Send {
    /// Is called once, at the traffic's `start`.
    fn start(&mut self, context: &mut Context);

    /// Is called for each event of one of the workload's own flows.
    fn on_flow_event(&mut self, _context: &mut Context, _event: FlowEvent) {}

    /// Returns when [`Self::on_timer`] is due, or [`Time::NEVER`].
    fn timer(&self) -> Time {
        Time::NEVER
    }

    /// Does all that is due, so that the timer then lies in the future.
    fn on_timer(&mut self, _context: &mut Context) {}
}

/// What a workload is told of its traffic when it is made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkloadInfo {
    /// The traffic's `from`, or else all hosts, in rising order.
    pub sources: Vec<HostId>,
    /// The traffic's `to`, or else all hosts, in rising order.
    pub destinations: Vec<HostId>,
    /// A seed that follows from the scenario's, and that no other traffic has.
    pub seed: u64,
}

/// A flow that a workload wants to start. Make it with [`Self::new`], and set what differs.
#[derive(Clone, Copy, Debug)]
pub struct NewFlow {
    /// The host that sends.
    pub source: HostId,
    /// The host that receives, which must be another.
    pub destination: HostId,
    /// The bytes of payload, at least one.
    pub bytes: u64,
    /// When the flow starts. A time that has passed means now.
    pub start: Time,
    /// An earlier flow of the same workload and source, which must have sent all its payload before this one sends.
    /// The wait counts toward this flow's FCT.
    pub after: Option<FlowId>,
    /// The highest rate on the wire, if that is to be below the link's.
    pub rate: Option<Rate>,
    /// The sender gives the flow up if no new payload is acknowledged for this long.
    pub patience: Time,
    /// When the sender gives the flow up, if that is before the traffic's `stop`.
    pub(crate) stop: Time,
    /// The flow's class, unless its traffic has one.
    pub(crate) class: Option<u8>,
    /// The destination port that a list of flows gives it. That only names the flow.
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
            stop: Time::NEVER,
            class: None,
            listed_port: None,
            path: None,
        }
    }
}

/// The run, during a call of a [`Workload`].
pub struct Context<'a> {
    pub(crate) now: Time,
    /// When the traffic stops starting flows.
    pub(crate) stop: Time,
    /// Takes each flow, and returns its number.
    pub(crate) add: &'a mut dyn FnMut(NewFlow) -> FlowId,
}

impl Context<'_> {
    /// Returns the time since the start of the run.
    pub fn now(&self) -> Time {
        self.now
    }

    /// Starts a flow, and returns its number. Returns `None`, and starts nothing, if the flow would start after the
    /// traffic's `stop` or the scenario's `duration`.
    pub fn add_flow(&mut self, flow: NewFlow) -> Option<FlowId> {
        let start = flow.start.max(self.now);
        (start < self.stop).then(|| (self.add)(NewFlow { start, ..flow }))
    }
}
