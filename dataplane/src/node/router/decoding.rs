//! How a router handles arriving coding messages: it forwards them along their source route, or gives them to a
//! decoder or an encoder.

use crate::pool::Queue;
use xorfabric_proto::faults::Health;
use xorfabric_proto::wire::coding::{Envelope, FOLLOWER_LEN, Message, Piece, Route, Turn};
use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::{Lane, LaneSet, PortId};

use super::draining::Coding;
use super::{DropReason, Env, Frame, Latest, Metadata, Router};
use crate::node::coding::{self, Codec, Decoder, Inputs, Outcome};

impl Router {
    /// Returns the lanes of `port` on which even a plain packet must [wait in line](Self::join_line).
    #[inline(always)]
    pub(super) fn waiting_lanes(&self, port: PortId) -> LaneSet {
        self.coder(port).map_or(LaneSet::EMPTY, |(_, decoder)| decoder.waiting())
    }

    /// Returns whether this router is known to have released all packets of the group of `piece`.
    pub(crate) fn has_released(&self, piece: &Piece) -> bool {
        let end = self.coding.as_ref().and_then(|coding| coding.end_of(piece.span));
        end.and_then(|end| self.coder(end)).is_some_and(|(_, decoder)| decoder.has_released(piece))
    }

    /// Handles a frame with a coding message. `lane` is `None` if the frame is untagged.
    pub(super) fn on_coding(
        &mut self,
        env: &mut Env,
        port: PortId,
        lane: Option<Lane>,
        frame: Frame,
    ) {
        let start = if lane.is_some() { TAGGED_LEN } else { UNTAGGED_LEN };
        let envelope = Envelope::parse(&env.pool.bytes(&frame)[start..]);
        let (Some(envelope), Some(coding)) = (envelope, &mut self.coding) else {
            return env.discard(frame, DropReason::Malformed);
        };
        let (on_path, now) = (lane == Some(coding.recovery_lane), env.now);
        match (envelope.message, lane, envelope.next) {
            (Message::Coded(_) | Message::Follower { .. } | Message::Marker(..), Some(lane), _) => {
                self.join_line(env, port, lane, frame);
            }
            (Message::Recovery(..) | Message::Probe(..), _, Some(turn)) if on_path => {
                if coding.has_bystanders(now, turn.port, &Inputs::of_port(port)) {
                    Route::limit_spare(&mut env.pool.bytes_mut(&frame)[TAGGED_LEN..], 0);
                }
                self.relay(env, turn, start, frame);
            }
            (Message::Ack(..), None, Some(turn)) => {
                // What a far span takes off its links leaves them to the packets that stay.
                if self.meets_bystanders(env, turn.port) {
                    envelope.report_bystanders(&mut env.pool.bytes_mut(&frame)[start..]);
                }
                self.relay(env, turn, start, frame);
            }
            (Message::Settle(..), None, Some(turn)) => self.relay(env, turn, start, frame),
            (Message::Inquiry, None, None) => {
                env.pool.free(frame);
                self.on_inquiry(env, port);
            }
            (Message::Objection, None, None) => {
                env.pool.free(frame);
                self.on_objection(env, port);
            }
            (Message::Recovery(route, piece), ..)
                if on_path && let Some(end) = coding.end_of(piece.span) =>
            {
                *env.pool.metadata_mut(&frame) = Metadata::default();
                env.pool.trim(&frame, 0, start + envelope.whole_len());
                self.with_decoder(env, end, |decoder, env, codec, outcome| {
                    decoder.on_piece((env, codec), (route, piece), frame, outcome);
                });
            }
            (Message::Probe(route, span), ..) if on_path && let Some(end) = coding.end_of(span) => {
                env.pool.free(frame);
                self.with_decoder(env, end, |decoder, _, _, _| decoder.on_probe(now, span, route));
            }
            (Message::Ack(span, ack), None, _) if span.exit == (self.id, port) => {
                coding.ports[port.index()].encoder.on_ack(now, span, &ack);
                env.pool.free(frame);
                self.reschedule(now, port);
            }
            (Message::Settle(span, groups), None, _) => {
                env.pool.free(frame);
                self.with_decoder(env, port, |decoder, env, codec, outcome| {
                    decoder.on_settle((env, codec), span, groups, outcome);
                });
            }
            _ => env.discard(frame, DropReason::Malformed),
        }
    }

    /// Returns whether `turn` leads to another router.
    #[inline]
    pub(super) fn can_take(&self, turn: Turn) -> bool {
        self.switch.ports.get(turn.port.index()).is_some_and(|port| port.peer.0.router().is_some())
    }

    /// Forwards a frame that is on no class's lane along its source route. Its payload begins at offset `start`.
    #[inline]
    fn relay(&mut self, env: &mut Env, turn: Turn, start: usize, frame: Frame) {
        if !self.can_take(turn) {
            return env.discard(frame, DropReason::Malformed);
        }
        Envelope::take_turn(&mut env.pool.bytes_mut(&frame)[start..]);
        self.enqueue_reserved(env, turn.port, start == TAGGED_LEN, frame);
    }

    /// Gives a frame that came on a class's `lane` to the decoder of `port`. The frame is charged only when it goes on,
    /// unless the decoder holds more than its allowance. On a long link, the usual wait for a group would otherwise
    /// pause the very link that is being drained.
    pub(super) fn join_line(&mut self, env: &mut Env, port: PortId, lane: Lane, frame: Frame) {
        *env.pool.metadata_mut(&frame) = Metadata::new(env.now, port, lane);
        let decoder = self.coder(port).filter(|_| self.common.lanes.routing_lane(lane).is_some());
        let frame =
            match decoder.map(|(_, decoder)| decoder.has_allowance(lane, env.pool.len(&frame))) {
                None => return env.discard(frame, DropReason::Malformed),
                Some(true) => Some(frame),
                Some(false) => self.switch.charge(env, frame),
            };
        if let Some(frame) = frame {
            self.with_decoder(env, port, |decoder, env, codec, outcome| {
                decoder.push(env, codec, frame, outcome)
            });
        }
    }

    /// Releases all groups that the decoder of `port` holds, complete or not.
    pub(super) fn flush_decoder(&mut self, env: &mut Env, port: PortId) {
        if self.coder(port).is_some_and(|(_, decoder)| !decoder.is_empty()) {
            self.with_decoder(env, port, Decoder::flush);
        }
    }

    /// Calls `work` on the decoder of `port`, and then forwards or drops the frames that come out.
    #[inline]
    pub(super) fn with_decoder(
        &mut self,
        env: &mut Env,
        port: PortId,
        work: impl FnOnce(&mut Decoder, &mut Env, &Codec, &mut Outcome),
    ) {
        let Some(Coding { codec, ports, .. }) = &mut self.coding else { return };
        let (decoder, mut outcome) = (&mut ports[port.index()].decoder, Outcome::default());
        work(decoder, env, codec, &mut outcome);
        if self.switch.ports[port.index()].health() == Health::Down {
            decoder.flush(env, codec, &mut outcome);
        }
        self.finish_decoding(env, port, outcome);
    }

    /// Forwards or drops the frames in a decoder's `outcome`. Whichever way its piece came, a packet is charged to the
    /// port and lane of its group's coded frame, like a plain one. So pausing that lane also stops recovery packets.
    #[inline]
    pub(super) fn finish_decoding(&mut self, env: &mut Env, port: PortId, outcome: Outcome) {
        let Outcome { mut frames, undecodable, mut surplus, malformed, excess } = outcome;
        self.coding.iter_mut().for_each(|coding| coding.ports[port.index()].decoder.review(env));
        let mut latest = None;
        while let Some(frame) = frames.pop(&env.pool) {
            match coding::is_ours(env.pool.bytes(&frame)) {
                true => self.pass_on(env, frame),
                false => self.forward_decoded(env, frame, &mut latest),
            }
        }
        while let Some(frame) = surplus.pop(&env.pool) {
            self.switch.release(env.pool.metadata_mut(&frame));
            env.pool.free(frame);
        }
        let mut drop_all = |mut dropped: Queue, reason| {
            while let Some(frame) = dropped.pop(&env.pool) {
                self.switch.discard(env, frame, reason);
            }
        };
        drop_all(undecodable, DropReason::Undecodable);
        drop_all(malformed, DropReason::Malformed);
        drop_all(excess, DropReason::BufferFull);
        self.reschedule(env.now, port);
    }

    /// Forwards a packet that the decoder has released, by the fast path if that is open to it.
    #[inline(always)]
    fn forward_decoded(&mut self, env: &mut Env, frame: Frame, latest: &mut Latest) {
        let mut view = env.pool.view(&frame);
        let metadata = *view.metadata();
        let is_usual = self.is_plain && self.slow_lanes.is_empty() && metadata.charge == 0;
        match is_usual.then(|| self.forward::<false>(&mut view, metadata, Some(latest))).flatten() {
            Some(to) => self.switch.accept_one(env, to, frame),
            None => self.route(env, frame),
        }
    }

    /// Queues a coded frame or a marker of a far span, where any of its packets would have waited.
    fn pass_on(&mut self, env: &mut Env, frame: Frame) {
        let (bytes, lossless) = (env.pool.bytes_mut(&frame), self.common.lossless);
        let envelope = coding::envelope(bytes)
            .filter(|envelope| matches!(envelope.message, Message::Coded(_) | Message::Marker(..)));
        let fits = bytes.len() + FOLLOWER_LEN <= self.common.max_frame();
        let turn = envelope.and_then(|envelope| envelope.next);
        let Some(turn) =
            turn.filter(|&turn| fits && self.can_take(turn) && lossless.contains(turn.lane))
        else {
            return self.switch.discard(env, frame, DropReason::Malformed);
        };
        Envelope::take_turn(&mut bytes[TAGGED_LEN..]);
        ethernet::emit_tagged(bytes, turn.lane, ethernet::XORFABRIC);
        if self.switch.ports[turn.port.index()].health() == Health::Down {
            self.switch.release(env.pool.metadata_mut(&frame));
            self.switch.ports[turn.port.index()].lose(env, frame);
        } else if env.pool.metadata(&frame).charge > 0 {
            self.switch.enqueue(env, turn.port, turn.lane, frame);
        } else {
            self.switch.accept_one(env, (turn.port, turn.lane), frame);
        }
    }
}
