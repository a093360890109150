//! The event loop that drives nodes, and the one interface to a running fabric.
//!
//! A [`Shard`] is a set of nodes with their links and pending events. The simulator jumps from one of its events to the
//! next. [`Workers`] let the wall clock say how far to go, and carry frames through sockets. Either way, a [`Fabric`]
//! sends [`Request`]s to the shards and merges their responses.

mod accounting;

mod capture;
mod deadlines;
mod deadlock;
mod fabric;
mod faults;
mod feed;
mod flows;
mod harness;
mod inbox;
mod live;
mod mail;
mod merge;
mod meters;
mod neighbors;
mod outages;
mod request;
mod router_stats;
mod sampler;
mod series;
mod serve;
mod shard;
mod shards;
mod snapshot;
mod status;
#[cfg(test)]
mod tests;
mod timed;
mod timing;
mod turns;
mod virtual_time;
mod wires;

pub use accounting::Accounting;
pub use capture::{Capture, Tap};
pub use fabric::{Fabric, Final};
pub use faults::Daemon;
pub use feed::{Feed, Publisher};
pub use flows::FlowReport;
pub use harness::RouterHarness;
pub use live::{
    Attachment, Bell, CROSS_THREAD_WINDOW, ENGINE_LAG, Findings, LiveFabric, LiveRouter, Sockets,
    Wake, WorkerOptions, Workers, pin_to_current_core,
};
pub use mail::Mail;
pub use meters::{LinkMeters, Meters};
pub use outages::{Cause, Outage};
pub use request::{Change, Observer, Request, Response, RunSpec};
pub use router_stats::{CollectedHop, RouterStats};
pub use sampler::Interval;
pub use series::TimeSeries;
pub use shard::{Place, Shard, frame_memory};
pub use shards::Shards;
pub use snapshot::{FabricStats, LinkStats, Snapshot};
pub use status::{PortStatus, Status};
pub use timing::{Stall, StallLog, Timing, TimingSamples, machine_instant, machine_time};
pub use virtual_time::{Bounds, Receive};
