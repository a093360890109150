//! From a scenario's settings to proven tables, and the daemon that hands them out.
//!
//! [`Plan::new`] names the stages. Nothing here touches a packet. Only `daemon`, `http`, `endpoint`, `channel` and `tls` do I/O. They
//! serve xorfabric's own processes, and are hidden because they may change in any release.

mod apart;
mod bound;
mod broadcast;
mod buffers;
#[doc(hidden)]
pub mod channel;
mod congestion;
#[doc(hidden)]
pub mod daemon;
mod decoding;
#[doc(hidden)]
pub mod endpoint;
mod faults;
#[doc(hidden)]
pub mod http;
mod partition;
mod paths;
mod plan;
mod planner;
mod profiles;
mod proof;
mod reliable;
mod repair;
mod routing;
mod standalone;
mod steering;
mod timers;
#[doc(hidden)]
pub mod tls;
mod topology;
mod unused;
mod usual;

pub use apart::Stall;
pub use bound::{Demand, Pair, Prediction};
pub use broadcast::{BROADCAST_ALGORITHMS, Edge, Level, Levels, Tree};
pub use decoding::Reservations;
pub use paths::{Detours, Path, Paths, Step};
pub use plan::Plan;
pub use proof::{Channel, Proof};
pub use routing::routing_algorithms;
pub use standalone::RouterFile;
pub use topology::{Pattern, find_node, topology_kinds};

#[cfg(test)]
pub(crate) mod testing {
    use xorfabric_proto::settings::Settings;
    use xorfabric_proto::{Invalid, build};

    use crate::Plan;

    /// The settings of a fabric whose `[topology]` has these keys.
    pub(crate) fn settings(topology: &str) -> Settings {
        let topology: toml::Value = format!("{{ {topology} }}").parse().unwrap();
        build!(Settings { topology: topology.try_into().unwrap() })
    }

    pub(crate) fn plan(topology: &str) -> Result<Plan, Invalid> {
        Plan::new(settings(topology))
    }
}
