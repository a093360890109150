//! The part of a port's table that is for coding: where its groups can be decoded, and by which ways
//! their pieces get there.
//!
//! A *span* is the stretch of links that a group rides as one frame. Every link between routers is a
//! span by itself. A *far* span goes on through further routers that all its packets must pass anyway.

use serde::{Deserialize, Serialize};

use crate::{Bytes, HostId, PortId, Rate, RouterId, Time};

/// The most decoding paths around a span.
pub const MAX_PATHS: usize = 4;

/// The most turns in a course.
pub const MAX_TURNS: usize = 15;

/// The most in that of a coded frame.
pub const MAX_SPAN_TURNS: usize = 3;

/// The most spans that start at one port.
pub const MAX_SPANS: usize = 8;

/// A router, and the port by which a way leaves it.
pub type RouterPort = (RouterId, PortId);

/// The name of a span.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct SpanId {
    /// Where it starts.
    pub exit: RouterPort,
    /// Its place among that port's spans. The link alone is 0.
    pub number: u8,
}

impl SpanId {
    /// The span with this `number` among those that start at `exit`.
    pub fn new(exit: RouterPort, number: usize) -> Self {
        Self { exit, number: number as u8 }
    }

    /// Whether it goes beyond the next router.
    #[inline]
    pub fn is_far(self) -> bool {
        self.number > 0
    }
}

/// All that one port knows of coding.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortCoding {
    /// The spans that start with its link, by their numbers.
    pub spans: Vec<Span>,
    /// The spans that end with its link. That link alone comes first.
    pub ends: Vec<SpanEnd>,
    /// Room on the recovery lane for the windows of all decoding paths that leave by this port.
    pub recovery_reserve: Bytes,
    /// Whether its link is as fast as any host's, so that draining gains nothing for a single host.
    pub outruns_hosts: bool,
}

impl PortCoding {
    /// Whether it keeps within what frames can say, at a router with so many ports.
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
    /// Its links after the first, each with its routing lane.
    pub onward: Vec<(RouterPort, u8)>,
    /// The hosts whose packets have no other way than a far span, once they have taken its first link.
    pub hosts: HostSet,
    /// The ways to its decoder that take none of its links.
    pub paths: Vec<DecodingPath>,
    /// The bytes of pieces that may have taken those, and whose groups are not known to be released.
    pub room: Bytes,
    /// The most groups of a lane that may be under way.
    pub max_groups: usize,
    /// The time for a full frame to cross it, and for an answer to come back.
    pub round_trip: Time,
    /// Whether it is far, and one of its links has failed.
    pub is_cut: bool,
}

/// A span, as its decoder knows it. Fields that [`Span`] has too are the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpanEnd {
    /// Its name.
    pub id: SpanId,
    /// The port by which an acknowledgement leaves each router on its way back.
    pub back: Vec<PortId>,
    /// The routing lanes of the first link and of the last, if it is far.
    pub lanes: [u8; 2],
    /// The bytes that are reserved for pieces.
    pub room: Bytes,
    /// The most groups of a lane that may be under way.
    pub max_groups: usize,
    /// The longest that any of its paths can take while it works.
    pub patience: Time,
    /// Whether it is far, and one of its links has failed.
    pub is_cut: bool,
}

/// A way from the start of a span to its end that avoids it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DecodingPath {
    /// Its links.
    pub exits: Vec<RouterPort>,
    /// The bytes that may be on it, unacknowledged. Every link has reserved that much.
    pub window: Bytes,
    /// The rate of its slowest link.
    pub rate: Rate,
    /// The time that a full frame takes of that.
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

    /// Whether `host` is in the set.
    #[inline]
    pub fn contains(&self, host: HostId) -> bool {
        self.0.get(host.index() / 32).is_some_and(|word| word >> (host.index() % 32) & 1 != 0)
    }

    /// The hosts, in order.
    pub fn iter(&self) -> impl Iterator<Item = HostId> {
        (0..self.0.len() * 32).map(HostId::new).filter(|&host| self.contains(host))
    }
}
