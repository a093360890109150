//! Routers and adapters: logic with no sockets and no clock.

mod adapter;
mod adjacency;
mod coding;
mod combiner;
mod flow_control;
mod ip_router;
mod journal;
mod link;
mod liveness;
mod mechanisms;
mod pacer;
mod port;
mod responder;
mod router;
mod scheduler;
mod switch;
mod telemetry;
mod transport;
mod watchdog;

use std::ops::Range;

pub(crate) use adapter::{Adapter, HOST_PORT};
pub use adjacency::Mismatch;
pub use coding::{CodingStats, Declined, DecoderStats, EncoderStats};
pub(crate) use coding::{CodingSums, Decoder, Encoder};
use enum_dispatch::enum_dispatch;
pub use flow_control::BufferUse;
pub(crate) use flow_control::{Charges, FlowControl};
pub(crate) use ip_router::IpRouter;
pub use ip_router::{NeighborStats, PortStats};
pub(crate) use journal::Journal;
pub use journal::{EgressState, Event, Filter, Note, Pick};
pub use mechanisms::Mechanisms;
pub use port::LaneStats;
pub(crate) use port::Port;
pub(crate) use router::Router;
pub use switch::{PortInfo, QueuePolicy, QueueState, QueuedPacket, Verdict};
pub use telemetry::IntStats;
pub(crate) use telemetry::{Collected, Collector, Reporter, strip as strip_int};
pub use transport::{
    AdapterInfo, Flow, FlowCounts, FlowEvent, FlowEventKind, FlowNews, FlowOutcome, FlowSpec, Nic,
    Packet, Segment, Transport,
};
use xorfabric_proto::table::{Common, PortTable};
use xorfabric_proto::wire::ethernet::{self, Mac, UNTAGGED_LEN};
use xorfabric_proto::wire::{ip, own};
use xorfabric_proto::{Lane, PortId, Time};

use crate::counters::{Counters, DropReason};
use crate::pool::{Batch, Frame, Pool};
use crate::rates::Watchlist;

/// A function that returns the label of an IP packet's traffic, for the per-traffic counts. Labels are small numbers.
pub type Label = fn(&[u8]) -> Option<usize>;

/// How an engine drives a node.
///
/// The engine sets [`Env::now`], which never goes back, and hands over every frame that has arrived by then. Whenever
/// the time reaches [`Self::deadline`], the engine calls [`Self::poll`]. After either call it takes [`Env::departures`]
/// and asks for the deadline again.
#[enum_dispatch]
pub(crate) trait Logic {
    /// Handles frames that have arrived in full at `port`. The frames may hold any bytes.
    fn on_frames(&mut self, env: &mut Env, port: PortId, frames: Batch);

    /// Does all work that is due, which moves the deadline past the current time.
    fn poll(&mut self, env: &mut Env);

    fn deadline(&self) -> Time;

    /// Starts to fetch the node's state, before a turn with this many `_arrivals`.
    fn prefetch(&self, _pool: &Pool, _arrivals: usize) {}

    /// Returns the ports that have links, in the order of the node's table.
    fn ports(&self) -> &[Port];

    fn ports_mut(&mut self) -> &mut [Port];
}

#[enum_dispatch(Logic)]
pub(crate) enum Node {
    Router,
    Adapter,
    IpRouter,
}

impl Node {
    /// Applies `change` to a fabric port, and reacts if the link's health has changed.
    pub(crate) fn change_port(
        &mut self,
        env: &mut Env,
        port: PortId,
        change: impl FnOnce(&mut Port, &mut Env),
    ) {
        match self {
            Self::Router(router) => router.change_port(env, port, change),
            Self::Adapter(adapter) => adapter.change_port(env, change),
            Self::IpRouter(_) => {}
        }
    }

    /// Returns the most bytes that the node has held to restore the order of packets.
    pub(crate) fn peak_reorder_bytes(&self) -> u64 {
        if let Self::Adapter(adapter) = self { adapter.peak_reorder_bytes() } else { 0 }
    }

    /// Changes the rate, delay, jitter or loss of the link at a fabric port.
    pub(crate) fn retune(
        &mut self,
        env: &mut Env,
        common: &Common,
        port: PortId,
        table: &PortTable,
    ) {
        if let Self::Router(router) = self {
            router.retune_coding(port, table);
            router.switch.retune(port, table);
        }
        self.change_port(env, port, |port, _| port.retune(common, table));
    }
}

/// Writes the tag and EtherType before the packet in `frame`.
#[inline]
fn tag_packet(frame: &mut [u8], lane: Lane) {
    ethernet::emit_tagged(frame, lane, ip::ether_type(&frame[ethernet::TAGGED_LEN..]));
}

/// Uses `remove` to strip a shim from a host's packet in a tagged frame without padding. Returns the packet's
/// new length in bytes.
fn remove_shim(pool: &mut Pool, frame: &Frame, remove: fn(&mut [u8]) -> usize) -> usize {
    let bytes = pool.bytes_mut(frame);
    let (moved, len) = (remove(&mut bytes[ethernet::TAGGED_LEN..]), bytes.len());
    bytes.copy_within(..ethernet::TAGGED_LEN, moved);
    pool.trim(frame, moved, len - moved).len() - ethernet::TAGGED_LEN
}

/// Frames on their way out of a node.
pub(crate) struct Departure {
    pub(crate) port: PortId,
    /// When the last bit of the frames reaches the other end of the link.
    pub(crate) arrives: Time,
    pub(crate) frames: Batch,
}

/// The state that an engine shares with its nodes: the time, the frame pool, departures and counters.
pub(crate) struct Env {
    pub(crate) now: Time,
    /// When the traffic started.
    pub(crate) origin: Time,
    pub(crate) pool: Pool,
    /// Whether adapters write and check the payloads of flows. Otherwise those frames are hollow.
    pub(crate) has_payloads: bool,
    pub(crate) departures: Vec<Departure>,
    /// When the last packet that has been sent so far reaches the other end of its link.
    pub(crate) last_packet_arrival: Time,
    pub(crate) counters: Counters,
    /// The measurement window, which is the time that distributions cover.
    pub(crate) window: Range<Time>,
    /// The number of samples for the time series that the running node has taken.
    pub(crate) samples: usize,
    pub(crate) collector: Collector,
    pub(crate) label: Label,
    /// The number of packets that adapters have refused, by label.
    pub(crate) refused: Vec<u64>,
    /// When the health of a link first changed, since the engine last looked.
    pub(crate) link_changed_at: Time,
    /// The number of pending tasks that hold no frame: flows, and segments whose repair packets have yet to be made.
    pub(crate) unfinished: usize,
    /// The counts of the flows' packets, by label.
    pub(crate) flow_counts: Vec<FlowCounts>,
    /// The flows whose rates are recorded.
    pub(crate) watchlist: Watchlist,
    /// The labels of the traffics whose workloads react to flows. `flow_events` has the events not yet sent to them.
    pub(crate) workload_labels: Vec<u16>,
    pub(crate) flow_events: Vec<FlowNews>,
    /// When the first link-state change or flow event arose that the engine has yet to pass on. A simulation
    /// stops at that time.
    pub(crate) interrupt_at: Time,
    pub(crate) journal: Option<Box<Journal>>,
    /// For age-based arbitration: the time at which the packet in each pool slot had age zero.
    pub(crate) origins: Vec<Time>,
}

impl Env {
    pub(crate) fn new(pool: Pool, collector: Collector, label: Label) -> Self {
        Self {
            now: Time::ZERO,
            pool,
            has_payloads: true,
            departures: Vec::with_capacity(256),
            last_packet_arrival: Time::ZERO,
            counters: Counters::default(),
            window: Time::ZERO..Time::NEVER,
            samples: 0,
            collector,
            label,
            refused: Vec::new(),
            origin: Time::ZERO,
            link_changed_at: Time::NEVER,
            unfinished: 0,
            flow_counts: Vec::new(),
            watchlist: Watchlist::default(),
            workload_labels: Vec::new(),
            flow_events: Vec::new(),
            interrupt_at: Time::NEVER,
            journal: None,
            origins: Vec::new(),
        }
    }

    /// Returns when a link state first changed since the last call, if one did.
    pub(crate) fn take_link_change(&mut self) -> Option<Time> {
        self.interrupt_at = if self.flow_events.is_empty() { Time::NEVER } else { self.now };
        Some(std::mem::replace(&mut self.link_changed_at, Time::NEVER))
            .filter(|&at| at != Time::NEVER)
    }

    /// Notes that the health of a link has just changed.
    fn note_link_change(&mut self) {
        self.link_changed_at = self.link_changed_at.min(self.now);
        self.interrupt_at = self.interrupt_at.min(self.now);
    }

    #[cold]
    pub(crate) fn discard(&mut self, frame: Frame, reason: DropReason) {
        self.counters.drops[reason] += 1;
        self.note(&frame, |_| Event::Dropped(reason));
        self.pool.free(frame);
    }

    /// Allocates a frame of `len` zero bytes for a node's own message. Counts a drop if the pool has none.
    pub(crate) fn blank_frame(&mut self, len: usize) -> Option<Frame> {
        let frame = self.pool.alloc(len);
        match &frame {
            Some(frame) => self.pool.bytes_mut(frame).fill(0),
            None => self.counters.drops[DropReason::Pool] += 1,
        }
        frame
    }

    /// Returns a frame from `source` for the next node only. `emit` writes its payload, which has at least `len` bytes.
    fn link_message(
        &mut self,
        source: Mac,
        len: usize,
        emit: impl FnOnce(&mut [u8]),
    ) -> Option<Frame> {
        let frame = self.blank_frame((UNTAGGED_LEN + len).max(ethernet::MIN_FRAME))?;
        let bytes = self.pool.bytes_mut(&frame);
        ethernet::emit_addresses(bytes, own::NEXT_NODE, source);
        ethernet::emit_untagged(bytes, ethernet::XORFABRIC);
        emit(&mut bytes[UNTAGGED_LEN..]);
        Some(frame)
    }

    #[cfg(test)]
    pub(crate) fn for_tests() -> Self {
        Self::new(Pool::new(4096, 128, 1700).unwrap(), Collector::default(), |_| None)
    }
}
