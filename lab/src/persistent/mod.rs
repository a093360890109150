//! Fabrics that are left running: `up`, `down`, and all that is done with one in between.
//!
//! Such a fabric is its named namespaces, two processes (the control daemon and the engine), and a
//! folder that records them. If each router is a process of its own, those are the engine's children.

mod capture;
mod daemon;
mod engine;
mod exec;
mod lifecycle;
mod link;
mod mpirun;
mod pingall;
mod state;
mod status;
mod top;
mod trace;

pub use capture::capture;
pub use daemon::serve_daemon;
pub use engine::serve_engine;
pub use exec::exec;
pub use lifecycle::{UpOptions, down, up};
pub use link::link;
pub use mpirun::mpirun;
pub use pingall::pingall;
pub use status::{Overview, Status};
pub use top::top;
pub use trace::{TraceOptions, trace};
