//! Experiments: scenarios, traffic, measurement and reports, and fabrics that are left running.

mod bcast;
mod bound;
mod check;
mod collector;
mod console;
mod cores;
mod doctor;
mod document;
mod error;
mod fabric;
mod files;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod import;
mod journey;
mod metrics;
mod pcap;
mod perf;
mod printable;
mod report;
mod router;
mod routes;
mod run;
mod scenario;
pub mod standing;
pub mod testbed;
mod traffic;

pub use bcast::{BroadcastOptions, broadcast};
pub use bound::Bounds;
pub use check::Check;
pub use console::{print, print_json};
pub use doctor::Doctor;
pub use error::Error;
pub use pcap::capture_simulated;
pub use perf::{PerfOptions, perf};
#[doc(hidden)]
pub use printable::printable;
pub use report::rebuild_report;
pub use router::{RouterOptions, serve_router};
pub use routes::Routes;
pub use run::{Experiment, RunOptions};
pub use scenario::{Case, Override, Source, examples, scenario_schema};
#[doc(hidden)]
pub use traffic::serve_resident;
