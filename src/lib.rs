//! A lossless, network-coded fabric of software routers, live or in virtual time.
//!
//! An [`Experiment`] runs a scenario and returns its results:
//!
//! ```
//! # use xorfabric::{Experiment, Registry};
//! let results = Experiment::open("hotspot", &Registry::default())?
//!     .set("warmup=0s")
//!     .set("duration=10ms")
//!     .vary("coding.drain=off,xor")
//!     .run()?;
//! assert_eq!(results["runs"][1]["varied"]["coding.drain"], "xor");
//! # Ok::<(), xorfabric::Error>(())
//! ```
//!
//! To try a mechanism of your own, implement its trait and add it to a [`Registry`]. With that, [`main`] is the whole
//! command line. `docs/extending.md` walks through an example.
//!
//! | Trait | Decides |
//! | --- | --- |
//! | [`transport::Transport`] | Both ends of a flow: its header, ACKs, retransmission and grants |
//! | [`congestion::CongestionControl`] | A sender's rate and window |
//! | [`queue::QueuePolicy`] | Whether a router admits, marks, trims or drops a packet, and how it serves its classes |
//! | [`routing::Routing`] | The choices in the routers' tables |
//! | [`workload::Workload`] | Which flows start, and when |

mod experiment;
mod log;
mod verbs;

use std::process::ExitCode;

use clap::Parser;
pub use xorfabric_lab::{Error, Registry};
pub use xorfabric_proto::mechanism::{Config, NoKeys};
pub use xorfabric_proto::random::Rng;
pub use xorfabric_proto::{Bytes, FlowId, HostId, Invalid, NodeId, PortId, Rate, RouterId, Time};

pub use self::experiment::Experiment;

/// Transports: both ends of a reliable flow.
pub mod transport {
    pub use xorfabric_dataplane::{AdapterInfo, Flow, Nic, Packet, Segment, Transport};
    pub use xorfabric_proto::settings::{Rccc, Spray};
}

/// Congestion control: how a sender turns ACKs, CNPs and losses into a rate and a window.
pub mod congestion {
    pub use xorfabric_dataplane::congestion::{Ack, CongestionControl, Limits, Trim};
    pub use xorfabric_proto::congestion::{Path, Signal};
    pub use xorfabric_proto::wire::int::LinkReport;
}

/// Queue policies: what a router's port does with each packet.
pub mod queue {
    pub use xorfabric_dataplane::{PortInfo, QueuePolicy, QueueState, QueuedPacket, Verdict};
}

/// Routing algorithms, whose tables are proved free of deadlock.
pub mod routing {
    pub use xorfabric_control::{Arrival, BuildRouting, Compass, Graph, Leg, Routing, Style};
    pub use xorfabric_proto::routes::{Choice, Choices, Role};
}

/// Workloads: which flows start, and when.
pub mod workload {
    pub use xorfabric_dataplane::{FlowEvent, FlowEventKind};
    pub use xorfabric_lab::{Context, NewFlow, Workload, WorkloadInfo};
}

/// Runs the command line of this process, with the mechanisms in `registry`, and returns its exit code.
///
/// Call it from `main` before starting a thread, and register the same mechanisms whatever the arguments are: live
/// fabrics and Slurm start the program again for their own processes.
pub fn main(registry: &Registry) -> ExitCode {
    xorfabric_lab::declare_command_line();
    let arguments = verbs::Arguments::parse();
    log::init(arguments.log);
    match arguments.verb.run(registry) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::failure(&error);
            error.exit_code().into()
        }
    }
}
