//! The part of congestion control that is the same for all [algorithms](crate::congestion): the sender's
//! [`Limiter`], and the receiver's [`Feedback`].
//!
//! A reliable flow carries the feedback in its own ACKs. A host's own packets get a shim, to which the receiving
//! adapter replies with an ACK or a CNP. `docs/rate-control.md` has that protocol. All frames here have a tagged
//! header, and no INT.

mod feedback;
mod limiter;

use xorfabric_proto::congestion::Path;
use xorfabric_proto::random::Rng;
use xorfabric_proto::table::{Common, PathTable, PortTable};
use xorfabric_proto::wire::rate::Measurement;
use xorfabric_proto::{HostId, Time};

pub(super) use self::feedback::{Arrival, Feedback};
pub(super) use self::limiter::{Limiter, Sample};
use crate::congestion::{CongestionControl, Controller};

/// Both directions of congestion control at one adapter.
pub(super) struct RateControl {
    pub(super) limiter: Limiter,
    pub(super) feedback: Feedback,
    /// The INT reports and queueing delay of the packet that has just come from the fabric.
    pub(super) measurement: Measurement,
}

impl RateControl {
    /// Creates the state from `controllers`, the algorithm's initial state on each of the adapter's paths. Returns
    /// `None` if `controllers` is empty.
    pub(super) fn new(
        common: &Common,
        host: HostId,
        port: &PortTable,
        controllers: Vec<(Path, Controller)>,
    ) -> Option<Self> {
        let is_per_flow = controllers.first()?.1.is_per_flow();
        let paths =
            Paths { table: port.paths.clone(), base_rtts: port.paths.base_rtts(), controllers };
        let mut rng = Rng::new(common.seed, "clock", host.index() as u64);
        let clock_offset = Time::nanos(rng.below(common.clock_offset.as_nanos() + 1));
        let own = Identity { host, clock_offset };
        Some(Self {
            feedback: Feedback::new(common, own, paths.clone()),
            limiter: Limiter::new(own, paths, is_per_flow),
            measurement: Measurement::default(),
        })
    }
}

/// The adapter's host and clock offset, which both the limiter and the feedback need.
#[derive(Clone, Copy)]
struct Identity {
    host: HostId,
    /// By how much the adapter's clock is ahead of the fabric's.
    clock_offset: Time,
}

/// The distinct paths of one adapter, for each of which the algorithm has its own parameters.
#[derive(Clone)]
struct Paths {
    table: PathTable,
    /// The base RTT of each path as the table has it, in rising order.
    base_rtts: Vec<Time>,
    controllers: Vec<(Path, Controller)>,
}

impl Paths {
    /// Returns the path to `host`, and the algorithm's initial state on that path.
    fn to(&self, host: HostId) -> &(Path, Controller) {
        let own = self.table.to(host).base_rtt;
        &self.controllers[self.base_rtts.partition_point(|&other| other < own)]
    }
}
