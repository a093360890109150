//! The live engine: threads that poll sockets and keep their nodes up with the wall clock.
//!
//! [`Live`] and [`LiveRouter`] are the handles that other threads hold. The loop is in [`poller`].

mod clock;
mod exit;
mod expectation;
mod fabric;
mod poller;
mod router;
mod sleep;
mod stewardship;
mod team;
mod threads;

pub use fabric::{Live, LiveOptions, Timing};
pub use router::{Attachment, CollectedHop, Findings, LiveRouter, RouterStats};
pub use team::CROSSING_WINDOW;
pub use threads::pin_to_current_core;
