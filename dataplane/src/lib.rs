//! The dataplane: nodes that are pure logic, the ports that carry their frames, and the two engines
//! that drive them.
//!
//! It is told tables and knows no topology. To follow a packet, start at `node/router/mod.rs`.

mod counters;
mod engine;
mod measure;
mod memory;
mod node;
mod pool;
mod port;
#[cfg(test)]
mod testing;

pub use counters::{Counters, DropReason, Drops};
pub use engine::{
    Attachment, CROSSING_WINDOW, Capture, Cause, Census, CollectedHop, Daemon, FabricStats, Feed,
    Findings, FlowReport, History, Interval, Label, LinkMeters, LinkStats, Live, LiveOptions,
    LiveRouter, Meters, Outage, RouterStats, Simulation, Snapshot, Stall, StallLog, Timing,
    TimingSamples, frame_memory, machine_instant, machine_time, pin_to_current_core,
};
#[doc(hidden)]
pub use engine::{Call, Caller, Member, MemberOptions, Rig, Seat, Testbed, Word};
pub use measure::{Distribution, Recorder, add_each};
pub use node::{
    CodingStats, Declined, DecoderStats, EncoderStats, Event, FlowOrder, FlowOutcome, FlowPackets,
    IntStats, LaneStats, Mismatch, NeighborStats, Note, Pick, PortStats, Way,
};
pub use port::{Backend, Nic, Socket};
