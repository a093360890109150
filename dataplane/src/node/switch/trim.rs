//! Packet trimming (Handley et al., 2017). A flow's packet for which a port has no room is cut to its headers, so that
//! its receiver learns of the loss at once. Headers, ACKs and grants wait in a queue of their own, which goes first.

use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN};
use xorfabric_proto::wire::flow::{self, Kind};
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::original::Original;
use xorfabric_proto::wire::rate;
use xorfabric_proto::{Lane, PortId};

use super::{DropReason, Env, Event, Frame, Queue, Switch};
use crate::node::coding;

/// While full frames of data wait, they get this many times the share of headers. With strict priority, the
/// headers of a large incast would crowd out the data whose loss they report.
const DATA_WEIGHT: u64 = 3;
/// No header, ACK or grant has a longer frame, so a longer one need not be parsed.
const LONGEST_HEADER: usize = 1400;

/// The header queue of one egress port.
#[derive(Default)]
pub(super) struct Headers {
    queue: Queue,
    /// The most bytes that may wait.
    limit: u64,
    /// The bytes that headers may send while data waits, and those that they have sent since its last turn.
    turn: u64,
    sent: u64,
}

impl Headers {
    pub(super) fn new(limit: u64, frame: usize) -> Self {
        Self { limit, turn: frame as u64 / DATA_WEIGHT, ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

impl Switch {
    /// Returns the kind of the flow's packet in a tagged frame, and where its UDP header starts in the IP packet.
    fn flow_packet(&self, frame: &[u8]) -> Option<(Kind, usize)> {
        let packet = frame.get(TAGGED_LEN..).filter(|_| !coding::is_ours(frame))?;
        let original = Original::parse(packet, self.encapsulation)?;
        Some((flow::Header::of_original(&original)?.kind, packet.len() - original.payload.len()))
    }

    /// Returns whether a packet belongs in the header queue. A sender's message does not: it must follow the data.
    #[inline]
    pub(super) fn is_header(&self, frame: &[u8]) -> bool {
        let is_shim_feedback = || {
            self.encapsulation.has_rate_shim
                && Packet::parse(&frame[TAGGED_LEN..]).is_some_and(|own| rate::is_feedback(&own))
        };
        frame.len() <= LONGEST_HEADER
            && self.flow_packet(frame).map_or_else(is_shim_feedback, |(kind, _)| {
                kind.is_trimmed() || kind.is_for_sender()
            })
    }

    /// Cuts the payload off a flow's data packet at `port`, and notes that as a drop for this `reason`. Returns whether
    /// it could. Repair has summed the whole packet, and could restore nothing with a part of it.
    pub(super) fn trim(
        &self,
        env: &mut Env,
        port: PortId,
        frame: &Frame,
        reason: DropReason,
    ) -> bool {
        let bytes = env.pool.bytes(frame);
        let Some((_, udp_at)) = self.flow_packet(bytes).filter(|(kind, _)| {
            kind.is_data() && !self.encapsulation.is_summed(&bytes[TAGGED_LEN..])
        }) else {
            return false;
        };
        env.note(frame, |_| Event::Dropped(reason));
        let is_last_hop = self.ports[port.index()].peer.0.host().is_some();
        let packet = &mut env.pool.bytes_mut(frame)[TAGGED_LEN..];
        let Some(len) = flow::trim(packet, udp_at, is_last_hop) else { return false };
        env.pool.trim(frame, 0, TAGGED_LEN + len);
        env.counters.trimmed_packets += 1;
        true
    }

    /// Takes an uncharged packet for which `port` has no room. Trims it if the fabric trims, and else drops it.
    #[cold]
    pub(in crate::node) fn shed(&mut self, env: &mut Env, port: PortId, frame: Frame) {
        let goes_on = self.has_trimming
            && self.takes_headers(port)
            && (self.trim(env, port, &frame, DropReason::BufferFull)
                || self.flow_packet(env.pool.bytes(&frame)).is_some_and(|own| !own.0.is_data()));
        if goes_on {
            self.enqueue_header(env, port, frame);
        } else {
            env.discard(frame, DropReason::BufferFull);
        }
    }

    /// Returns whether the header queue of `port` is served, which it is unless the link has failed or is held.
    #[inline]
    pub(super) fn takes_headers(&self, port: PortId) -> bool {
        self.ports[port.index()].is_open(Lane::default())
    }

    #[inline]
    pub(super) fn enqueue_header(&mut self, env: &mut Env, port: PortId, frame: Frame) {
        let headers = &mut self.egress[port.index()].headers;
        let len = env.pool.len(&frame) as u64;
        if headers.queue.bytes() + len > headers.limit {
            return env.discard(frame, DropReason::ControlLoss);
        }
        headers.queue.push(&mut env.pool, frame);
        let depth = &mut self.ports[port.index()].depth;
        depth.set(env.now, &env.window, depth.level() + len);
        self.reschedule(port);
    }

    /// Removes and returns the first header at `port`.
    #[inline]
    pub(in crate::node) fn pop_header(&mut self, env: &Env, port: PortId) -> Option<Frame> {
        let frame = self.egress[port.index()].headers.queue.pop(&env.pool)?;
        let depth = &mut self.ports[port.index()].depth;
        depth.set(env.now, &env.window, depth.level() - env.pool.len(&frame) as u64);
        Some(frame)
    }

    /// Starts a header on the free link of `port`, unless it is the turn of data. Returns whether one started.
    #[inline]
    pub(super) fn send_header(&mut self, env: &mut Env, port: PortId) -> bool {
        let is_open = self.takes_headers(port);
        let headers = &mut self.egress[port.index()].headers;
        let has_rival = !self.ports[port.index()].ready().is_empty();
        if headers.is_empty() || !is_open || has_rival && headers.sent >= headers.turn {
            headers.sent = 0;
            return false;
        }
        let Some(frame) = self.pop_header(env, port) else { return false };
        let bytes = env.pool.bytes(&frame);
        let lane = ethernet::Header::parse(bytes).and_then(|header| header.lane);
        self.egress[port.index()].headers.sent += ethernet::wire_len(bytes.len());
        self.ports[port.index()].send_out_of_turn(env, lane.unwrap_or_default(), frame);
        true
    }
}
