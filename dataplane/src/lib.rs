//! The dataplane: nodes that are pure logic, the ports that carry their frames, and the event loop that drives them.
//!
//! It is given tables and knows no topology. To follow a packet, start at `node/router/mod.rs`.

pub mod congestion;
mod counters;
mod engine;
mod gauge;
pub mod gf256;
mod measure;
mod memory;
mod node;
mod pool;
mod port;
mod rates;
#[cfg(test)]
mod testing;

pub use counters::{Counters, DropReason, Drops};
pub use engine::*;
pub use measure::{Distribution, Recorder, add_each};
pub use node::{
    AdapterInfo, BufferUse, CodingStats, Declined, DecoderStats, EgressState, EncoderStats, Event,
    Filter, Flow, FlowCounts, FlowEvent, FlowEventKind, FlowNews, FlowOutcome, FlowSpec, IntStats,
    Label, LaneStats, Mechanisms, Mismatch, NeighborStats, Nic, Note, Packet, Pick, PortInfo,
    PortStats, QueuePolicy, QueueState, QueuedPacket, Segment, Transport, Verdict,
};
pub use port::{Backend, NetDevice, RELAYED_FRAMES, Socket};
pub use rates::{Delivery, RateSeries, Rates, WatchedPair, Watchlist};
