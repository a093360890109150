//! The control plane: turns a scenario's settings into proven tables, and serves them from a daemon.
//!
//! [`Plan::new`] names the stages. Nothing here touches a packet. The daemon is the HTTP routes of [`daemon::api`].

mod bound;
mod broadcast;
mod buffers;
mod congestion;
pub mod daemon;
mod decoding;
mod disjoint;
mod faults;
mod marking;
mod mechanisms;
mod multi_process;
mod partition;
mod paths;
mod plan;
mod planner;
mod plans;
mod profiles;
mod proof;
mod rccc;
mod reduction;
mod reliable;
mod repair;
mod routing;
mod standalone;
mod steering;
mod switch_buffer;
mod timers;
mod topology;
mod unused;
mod usual;

pub use bound::{Demand, Pair, Prediction};
pub use broadcast::{BROADCAST_ALGORITHMS, Edge, Level, Levels, Tree};
pub use decoding::Reservations;
pub use multi_process::Stall;
pub use paths::{Detours, Path, Paths, Step};
pub use plan::Plan;
pub use plans::Plans;
pub use proof::{Channel, Proof};
pub use rccc::RCCC_ALGORITHMS;
pub use reduction::Reduction;
pub use routing::{Arrival, BuildRouting, Compass, Graph, Leg, Routing, Routings, Style};
pub use standalone::RouterFile;
pub use topology::{Pattern, find_hosts, find_node, topology_kinds};

#[cfg(test)]
pub(crate) mod testing {
    use xorfabric_proto::Invalid;
    use xorfabric_proto::settings::Settings;

    use crate::Plan;

    /// Returns the settings of a fabric whose `[topology]` has these keys.
    pub(crate) fn settings(topology: &str) -> Settings {
        let topology: toml::Value = format!("{{ {topology} }}").parse().unwrap();
        Settings { topology: topology.try_into().unwrap(), ..Default::default() }
    }

    pub(crate) fn plan(topology: &str) -> Result<Plan, Invalid> {
        plan_of(settings(topology))
    }

    /// Plans a fabric with the built-in mechanisms.
    pub(crate) fn plan_of(settings: Settings) -> Result<Plan, Invalid> {
        Plan::new(settings, &Default::default(), &xorfabric_dataplane::Mechanisms::default())
    }
}
