//! The engines, which drive nodes.
//!
//! Both run the same [`network::Network`] of nodes, links and pending events. [`Simulation`] jumps
//! from one event to the next. [`Live`] lets the wall clock say how far to go, and carries frames
//! through sockets.

mod arrivals;
mod capture;
mod census;
mod crew;
mod deadlines;
mod deadlock;
mod flows;
mod live;
mod meters;
mod neighbors;
mod network;
mod outages;
mod outlets;
mod rig;
mod sim;
mod snapshot;
mod steward;
#[cfg(test)]
mod tests;
mod whole;

pub use capture::Capture;
pub use census::Census;
pub use flows::FlowReport;
pub use live::{
    Attachment, CROSSING_WINDOW, Call, Caller, CollectedHop, Findings, Live, LiveOptions,
    LiveRouter, Member, MemberOptions, RouterStats, Seat, Stall, StallLog, Testbed, Timing,
    TimingSamples, Word, machine_instant, machine_time, pin_to_current_core,
};
pub use meters::{History, Interval, LinkMeters, Meters};
pub use network::frame_memory;
pub use outages::{Cause, Outage};
pub use outlets::Feed;
pub use rig::Rig;
pub use sim::Simulation;
pub use snapshot::{FabricStats, LinkStats, Snapshot};
pub use steward::Daemon;

pub use crate::node::Label;
