//! Fabrics that are left running: `up`, `down`, and all that is done with one in between.
//!
//! Such a fabric is its named namespaces, two processes (the control daemon and the engine), and a
//! folder that records them.

mod capture;
mod exec;
mod lifecycle;
mod link;
mod pingall;
mod process;
mod service;
mod state;
mod status;

pub use capture::capture;
pub use exec::exec;
pub use lifecycle::{down, up};
pub use link::link;
pub use pingall::pingall;
pub use service::{serve_control, serve_engine};
pub use status::{Overview, Status};
