//! The live engine: threads that poll sockets and keep their nodes up with the wall clock.
//!
//! [`Live`], [`LiveRouter`] and [`Member`] are the handles that other threads hold. The loop is in [`threads`], and one turn of it in [`poller`].

mod apart;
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
mod timing;

pub use apart::{Call, Caller, Member, MemberOptions, Seat, Testbed, Word};
pub use clock::{machine_instant, machine_time};
pub use fabric::{Live, LiveOptions};
pub use router::{Attachment, CollectedHop, Findings, LiveRouter, RouterStats};
pub use team::CROSSING_WINDOW;
pub use threads::pin_to_current_core;
pub use timing::{Stall, StallLog, Timing, TimingSamples};
