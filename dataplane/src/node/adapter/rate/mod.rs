//! Rate control at an adapter: all that its [algorithms](xorfabric_proto::rate) have in common.
//! `docs/rate-control.md` has the protocol.
//!
//! All frames here have a tagged header, and no INT.

mod destination;
mod source;

pub(super) use self::destination::{Destination, Links};
pub(super) use self::source::Source;
use xorfabric_proto::random::Rng;
use xorfabric_proto::rate::{Path, Table};
use xorfabric_proto::table::{Common, PathTable, PortTable};
use xorfabric_proto::{HostId, Time};

/// Both directions at one adapter.
pub(super) struct RateControl {
    pub(super) source: Source,
    pub(super) destination: Destination,
}

impl RateControl {
    /// `None` if the fabric has none.
    pub(super) fn new(common: &Common, host: HostId, port: &PortTable) -> Option<Self> {
        let table = common.rate_control.as_ref()?;
        let paths = Paths::new(table, port);
        let algorithm = table.sources(&paths.all)?;
        let signals = (0..paths.all.len()).map(|path| algorithm.signal(path)).collect();
        let mut rng = Rng::new(common.seed, "clock", host.index() as u64);
        let clock_offset = Time::nanos(rng.below(common.clock_offset.as_nanos() + 1));
        let own = Identity { host, clock_offset };
        Some(Self {
            destination: Destination::new(common, own, paths.clone(), signals),
            source: Source::new(own, paths, algorithm),
        })
    }
}

/// What both directions know of their adapter.
#[derive(Clone, Copy)]
struct Identity {
    host: HostId,
    /// By how much its clock is ahead of the fabric's.
    clock_offset: Time,
}

/// The distinct paths of one adapter, for each of which the algorithm has its own parameters.
#[derive(Clone)]
struct Paths {
    table: PathTable,
    /// The base RTT of each as the table has it, and the path as the algorithm sees it.
    round_trips: Vec<Time>,
    all: Vec<Path>,
}

impl Paths {
    fn new(table: &Table, port: &PortTable) -> Self {
        let round_trips = port.paths.round_trips();
        Self { table: port.paths.clone(), round_trips, all: table.paths_of(port) }
    }

    /// Returns the index of the path to `host`.
    fn index_of(&self, host: HostId) -> usize {
        let own = self.table.to(host).round_trip;
        self.round_trips.partition_point(|&other| other < own)
    }
}
