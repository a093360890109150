//! The coding part of a port's table: where the port's groups can be decoded, and by which paths their pieces get
//! there.
//!
//! A *span* is the stretch of links that a group rides as one frame. Every link between routers is a
//! span by itself. A *far* span goes on through further routers that all its packets must pass anyway.

use serde::{Deserialize, Serialize};
use std::ops::Range;

use crate::{Bytes, HostId, PortId, Rate, RouterId, Time};

/// The most decoding paths around a span.
pub const MAX_PATHS: usize = 4;

/// The most turns in the source route of a coding message.
pub const MAX_TURNS: usize = 15;

/// The most turns in the source route of a coded frame.
pub const MAX_SPAN_TURNS: usize = 3;

/// The most spans that start at one port.
pub const MAX_SPANS: usize = 8;

/// A queue stands once this many more frames have left it long than short. By then congestion control has absorbed the
/// burst of a new flow, an incast has shown its root, and the links around have shown their users.
pub const STANDING: u16 = 200;

/// A router and one of its egress ports, which together name one direction of a link.
pub type RouterPort = (RouterId, PortId);

/// The identifier of a span.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct SpanId {
    /// The router and egress port at which the span starts.
    pub exit: RouterPort,
    /// The span's index among those of that port. The span of the link alone is 0.
    pub number: u8,
}

impl SpanId {
    /// Returns the span with this `number` among those that start at `exit`.
    pub fn new(exit: RouterPort, number: usize) -> Self {
        Self { exit, number: number as u8 }
    }

    /// Returns whether the span goes beyond the next router.
    #[inline]
    pub fn is_far(self) -> bool {
        self.number > 0
    }
}

/// The coding table of one port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortCoding {
    /// The spans that start with the port's outgoing link, by their numbers.
    pub spans: Vec<Span>,
    /// The spans that end with the port's incoming link. The span of that link alone comes first.
    pub ends: Vec<SpanEnd>,
    /// The bytes reserved on the recovery lane for the windows of all decoding paths that leave by this port.
    pub recovery_reserve: Bytes,
    /// Whether the port's link is as fast as any host's, so that draining gains nothing for a single host.
    pub outruns_hosts: bool,
    /// The depth of a lane's queue from which draining begins.
    pub onset: Bytes,
}

impl PortCoding {
    /// Returns whether the table keeps within the limits of the wire format, at a router with `port_count` ports.
    pub(crate) fn fits(&self, port_count: usize) -> bool {
        let path_fits = |path: &DecodingPath| {
            path.exits.len() <= MAX_TURNS + 1
                && path.exits.first().is_some_and(|first| first.1.index() < port_count)
        };
        let span_fits = |span: &Span| {
            span.onward.len() <= MAX_SPAN_TURNS
                && span.paths.len() <= MAX_PATHS
                && span.paths.iter().all(path_fits)
        };
        self.spans.len() <= MAX_SPANS
            && self.spans.iter().all(span_fits)
            && self.ends.iter().all(|end| end.back.len() <= MAX_SPAN_TURNS)
    }
}

/// A span, as its encoder knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// The routing lane on which a far span starts.
    pub lane: u8,
    /// The span's links after the first, each with its routing lane.
    pub onward: Vec<(RouterPort, u8)>,
    /// For a far span, the destination hosts whose packets have no other route once they have taken its first link.
    pub hosts: HostSet,
    /// The decoding paths: ways to the span's decoder that take none of the span's links.
    pub paths: Vec<DecodingPath>,
    /// The most bytes of pieces that may have taken decoding paths while their groups are not known to be released.
    pub room: Bytes,
    /// The most groups of a lane that may be in flight.
    pub max_groups: usize,
    /// The span's RTT: the time for a full frame to cross it, and for an ACK to come back.
    pub rtt: Time,
    /// Whether the span is far, and one of its links has failed.
    pub is_cut: bool,
}

/// A span, as its decoder knows it. Fields that [`Span`] also has hold the same values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpanEnd {
    /// The span's identifier.
    pub id: SpanId,
    /// The port by which an ACK leaves each router on its way back to the encoder.
    pub back: Vec<PortId>,
    /// The routing lanes of the first link and of the last, if the span is far.
    pub lanes: [u8; 2],
    /// The bytes that the decoder reserves for the span's pieces.
    pub room: Bytes,
    /// The most groups of a lane that may be in flight.
    pub max_groups: usize,
    /// The longest time that any of the span's decoding paths can take while that path works.
    pub patience: Time,
    /// Whether the span is far, and one of its links has failed.
    pub is_cut: bool,
}

/// A path from the start of a span to its end that avoids the span's links.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DecodingPath {
    /// The path's links, each as a router and its egress port.
    pub exits: Vec<RouterPort>,
    /// The most unacknowledged bytes that may be on the path. Every link of the path has reserved that much.
    pub window: Bytes,
    /// The rate of the path's slowest link.
    pub rate: Rate,
    /// The time that a full frame occupies the path's slowest link.
    pub frame_time: Time,
    /// How much later than over the span a full frame arrives, when the path is idle.
    pub extra_delay: Time,
    /// The longest that a frame can take to be acknowledged while the path works, however busy.
    pub patience: Time,
}

impl Default for DecodingPath {
    fn default() -> Self {
        Self {
            exits: Vec::new(),
            window: Bytes::default(),
            rate: Rate::UNLIMITED,
            frame_time: Time::ZERO,
            extra_delay: Time::ZERO,
            patience: Time::ZERO,
        }
    }
}

/// A set of hosts, with a bit for each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct HostSet(Vec<u32>);

impl HostSet {
    /// Adds `host`.
    pub fn insert(&mut self, host: HostId) {
        self.0.resize(self.0.len().max(host.index() / 32 + 1), 0);
        self.0[host.index() / 32] |= 1 << (host.index() % 32);
    }

    /// Adds the hosts with these numbers.
    pub fn insert_range(&mut self, hosts: Range<usize>) {
        self.0.resize(self.0.len().max(hosts.end.div_ceil(32)), 0);
        hosts.for_each(|host| self.0[host / 32] |= 1 << (host % 32));
    }

    /// Whether `host` is in the set.
    #[inline]
    pub fn contains(&self, host: HostId) -> bool {
        self.0.get(host.index() / 32).is_some_and(|word| word >> (host.index() % 32) & 1 != 0)
    }

    /// Returns the hosts of the set, in order.
    pub fn iter(&self) -> impl Iterator<Item = HostId> {
        let words = self.0.iter().enumerate().filter(|(_, word)| **word != 0);
        let near = words.flat_map(|(index, _)| 32 * index..32 * (index + 1));
        near.map(HostId::new).filter(|&host| self.contains(host))
    }
}
