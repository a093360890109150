//! Fabrics that are left running: `up`, `down`, and all that is done with one in between.
//!
//! Such a fabric is its named namespaces, two processes (the control daemon and the engine), and a
//! folder that records them. If each router is a process of its own, those are the engine's children.

mod capture;
mod exec;
mod lifecycle;
mod link;
mod mpirun;
mod pingall;
mod process;
mod service;
mod state;
mod status;
mod top;
mod trace;
mod verdict;

pub use capture::capture;
pub use exec::exec;
pub(crate) use lifecycle::await_record;
pub use lifecycle::{UpOptions, down, up};
pub(crate) use link::Change;
pub use link::link;
pub use mpirun::mpirun;
pub use pingall::pingall;
pub use service::serve_engine;
pub(crate) use service::{COUNTERS, LINK, METERS, READY};
pub use status::{Overview, Status};
pub use top::top;
pub(crate) use trace::picker;
pub use trace::{TraceOptions, trace};
