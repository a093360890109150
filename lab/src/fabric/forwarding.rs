//! The routers of a live fabric, whether they share this process or each have their own.

use std::io;
use std::time::{Duration, Instant};

use xorfabric_dataplane::{
    Capture, Census, Feed, FlowOrder, FlowReport, History, Live, Meters, Snapshot, Stall, Timing,
    TimingSamples,
};
use xorfabric_proto::faults::{Condition, LinkId, Target};
use xorfabric_proto::table::PortTable;
use xorfabric_proto::{NodeId, PortId, RouterId};

use crate::run::Intervals;
use crate::testbed::{Hub, Supervisor};
use crate::{Case, traffic};

/// What it takes to give an adapter one flow: in this process, and in another.
const PER_ORDER: [Duration; 2] = [Duration::from_micros(1), Duration::from_micros(20)];
/// And to tell one router's process of a run.
const PER_ROUTER: Duration = Duration::from_millis(5);

pub(crate) enum Forwarding {
    Shared(Live),
    /// With what keeps their processes running, if they are of our making.
    Apart(Option<Supervisor>, Hub),
}

/// Methods that both kinds have. Those that are `sure` cannot fail for a testbed.
macro_rules! both {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty $(, $sure:ident)?;)*) => {
        $(pub(crate) fn $name(&self, $($argument: $type),*) -> io::Result<$result> {
            match self {
                Self::Shared(live) => live.$name($($argument),*),
                Self::Apart(_, hub) => both!(@result $($sure)? hub.testbed().$name($($argument),*)),
            }
        })*
    };
    (@result sure $value:expr) => { Ok($value) };
    (@result $value:expr) => { $value };
}

impl Forwarding {
    both! {
        play_faults(start: Instant) -> ();
        set_condition(target: Target, condition: Condition) -> ();
        set_carrier(link: LinkId, has_carrier: bool) -> ();
        retune(link: LinkId, tables: [PortTable; 2]) -> ();
        capture(node: NodeId, port: PortId) -> Capture;
        is_empty() -> bool, sure;
        snapshot() -> Snapshot, sure;
        meters() -> Meters, sure;
        report(every: u32) -> Feed<Vec<u8>>, sure;
        take_history() -> History, sure;
        take_stalls() -> Vec<Stall>, sure;
        take_timing() -> TimingSamples, sure;
    }

    pub(crate) fn shared(&self) -> Option<&Live> {
        if let Self::Shared(live) = self { Some(live) } else { None }
    }

    pub(crate) fn hub(&self) -> Option<&Hub> {
        if let Self::Apart(_, hub) = self { Some(hub) } else { None }
    }

    /// The process of each router, if each has one of our making.
    pub(crate) fn pids(&self) -> Vec<u32> {
        if let Self::Apart(Some(supervisor), _) = self { supervisor.pids() } else { Vec::new() }
    }

    pub(crate) fn restarted(&self) -> Vec<RouterId> {
        self.hub().map(|hub| hub.testbed().restarted()).unwrap_or_default()
    }

    /// Tells the routers of a run with these flows, and gives its start, which is at least so long a `notice` away.
    pub(crate) fn announce(
        &self,
        case: &Case,
        notice: Duration,
        orders: Vec<FlowOrder>,
        intervals: Intervals,
    ) -> io::Result<Instant> {
        let window = case.scenario.warmup..case.scenario.duration;
        let mut start = Instant::now() + notice;
        match self {
            Self::Shared(live) => {
                start += PER_ORDER[0] * orders.len() as u32;
                live.watch(start, window)?;
                live.post(orders)?;
                live.keep_history(intervals.length, intervals.count)?;
            }
            Self::Apart(_, hub) => {
                start += PER_ORDER[1] * orders.len() as u32
                    + PER_ROUTER * case.plan.tables.routers.len() as u32;
                hub.testbed().watch(start, window, case.streams.len());
                hub.testbed().post(&orders);
                hub.testbed().keep_history(intervals.length, intervals.count);
            }
        }
        self.play_faults(start).map(|()| start)
    }

    /// Stops forwarding for good, and gives the final counts.
    pub(crate) fn halt(&self) -> io::Result<(Snapshot, Census, FlowReport, Timing)> {
        match self {
            Self::Shared(live) => live.halt(),
            Self::Apart(_, hub) => hub.testbed().halt(traffic::stream_of),
        }
    }
}
