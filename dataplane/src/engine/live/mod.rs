//! The live engine: threads that poll sockets and keep their shards up with the wall clock.
//!
//! Other threads hold [`Workers`] or a [`LiveRouter`]. The loop is in [`threads`], and one turn of it in [`poller`].

mod bell;
mod clock;
mod expectation;
mod fabric;
mod io_port;
mod lockstep;
mod poller;
mod relay;
mod router;
mod shared_port;
mod siblings;
mod sleep;
#[cfg(test)]
mod tests;
mod threads;
mod workers;

pub use bell::{Bell, Wake};
pub use clock::ENGINE_LAG;
pub use fabric::LiveFabric;
pub use lockstep::CROSS_THREAD_WINDOW;
pub use router::{Attachment, Findings, LiveRouter};
pub use sleep::pin_to_current_core;
pub use workers::{Sockets, WorkerOptions, Workers};
