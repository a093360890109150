//! Persistent fabrics: `up`, `down`, and the commands that act on a fabric in between.
//!
//! A persistent fabric consists of named namespaces, two processes (the control daemon and the engine), and a folder
//! that records them. In a multi-process fabric, the routers' agents are children of the engine.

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
