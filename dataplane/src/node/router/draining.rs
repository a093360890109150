//! A router's three parts in draining a queue: it encodes for its own congested ports, passes on
//! the recovery packets of others, and decodes for its incoming links.

use xorfabric_proto::faults::Health;
use xorfabric_proto::table::{self, Common, Label, PortTable};
use xorfabric_proto::wire::coding::{MAX_OVERHEAD, Message, Piece, Route};
use xorfabric_proto::wire::ethernet::{TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::wire::int::HOP_LEN;
use xorfabric_proto::{Lane, PortId, RouterId, Time};

use super::{DropReason, Env, Frame, Receipt, Router};
use crate::node::coding::{self, Decoder, Encoder, Group, LoadMeter, Members, Outcome};
use crate::node::flow::FlowControl;
use crate::node::link::Cargo;

/// Coding's state at one port.
pub(super) struct Coder {
    settings: table::Coding,
    recovery_lane: Lane,
    recovery_reserve: u64,
    /// For the outgoing link.
    encoder: Encoder,
    load: LoadMeter,
    /// For the incoming link.
    decoder: Decoder,
}

impl Coder {
    pub(super) fn new(
        common: &Common,
        settings: table::Coding,
        at: (RouterId, PortId),
        table: &PortTable,
    ) -> Self {
        Self {
            settings,
            recovery_lane: common.lanes.recovery().unwrap_or_default(),
            recovery_reserve: table.recovery_reserve.get(),
            encoder: Encoder::new(common, settings, at, table),
            load: LoadMeter::new(&table.link, common.max_frame()),
            decoder: Decoder::new(common.lanes.data(), settings.budget, table),
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.decoder.deadline().min(self.encoder.deadline())
    }
}

impl Router {
    /// The decoder of the link that comes in at `port`, if the fabric codes.
    pub(crate) fn decoder(&self, port: PortId) -> Option<&Decoder> {
        self.coders.get(port.index()).map(|coder| &coder.decoder)
    }

    /// Stops waiting for all that was to cross the link at `port`, which is down.
    pub(super) fn give_up_coding(&mut self, env: &mut Env, port: PortId) {
        self.flush_decoder(env, port);
        if let Some(lane) = self.common.lanes.recovery() {
            while let Some(frame) = self.switch.pop(env, port, lane) {
                self.switch.ports[port.index()].lose(env, frame);
            }
        }
    }

    /// Releases what the decoder of `port` has, complete or not.
    pub(super) fn flush_decoder(&mut self, env: &mut Env, port: PortId) {
        if let Some(coder) =
            self.coders.get_mut(port.index()).filter(|coder| !coder.decoder.is_empty())
        {
            let mut outcome = Outcome::default();
            coder.decoder.flush(env, &mut outcome);
            self.finish_decoding(env, port, outcome);
        }
    }

    /// Stops waiting for what is on a decoding `path` of `port`, which crosses a failed link.
    pub(crate) fn give_up_path(&mut self, env: &mut Env, port: PortId, path: usize) {
        if let Some(coder) = self.coders.get_mut(port.index()) {
            coder.encoder.give_up_path(env.now, path);
            self.reschedule(env.now, port);
        }
    }

    pub(crate) fn retune_coding(&mut self, port: PortId, table: &PortTable) {
        if let Some(coder) = self.coders.get_mut(port.index()) {
            coder.load = LoadMeter::new(&table.link, self.common.max_frame());
        }
    }

    /// Takes one of our own frames, which came on `lane` or on none.
    pub(super) fn handle_coding(
        &mut self,
        env: &mut Env,
        port: PortId,
        lane: Option<Lane>,
        frame: Frame,
    ) {
        let payload =
            &env.pool.bytes(&frame)[if lane.is_some() { TAGGED_LEN } else { UNTAGGED_LEN }..];
        let (Some(message), Some(coder)) =
            (Message::parse(payload), self.coders.get_mut(port.index()))
        else {
            return env.discard(frame, DropReason::Malformed);
        };
        let on_path = lane == Some(coder.recovery_lane);
        match (message, lane) {
            (Message::Coded(piece), Some(lane)) if lane == piece.lane => {
                self.decode(env, port, lane, frame, |decoder, env, frame, outcome| {
                    decoder.handle_piece(env, piece, true, frame, outcome);
                });
            }
            (Message::Follower { next_group, .. }, Some(lane)) => {
                self.decode(env, port, lane, frame, |decoder, env, frame, outcome| {
                    decoder.handle_follower(env, lane, next_group, frame, outcome);
                });
            }
            (Message::Recovery(route, piece), _) if on_path => {
                self.follow_label(env, route, Some(piece), frame)
            }
            (Message::Probe(route), _) if on_path => self.follow_label(env, route, None, frame),
            (Message::Ack(ack), None) => {
                coder.encoder.handle_ack(env.now, &ack);
                env.pool.free(frame);
                self.reschedule(env.now, port);
            }
            (Message::Settle(groups), None) => {
                let mut outcome = Outcome::default();
                coder.decoder.handle_settle(env, groups, &mut outcome);
                env.pool.free(frame);
                self.finish_decoding(env, port, outcome);
            }
            _ => env.discard(frame, DropReason::Malformed),
        }
    }

    /// Sends a recovery packet or a probe on along its path, or ends the path here.
    fn follow_label(&mut self, env: &mut Env, route: Route, piece: Option<Piece>, frame: Frame) {
        match self.labels.get(usize::from(route.label)) {
            Some(&Label::Forward { port, label }) => {
                Route::update(&mut env.pool.bytes_mut(&frame)[TAGGED_LEN..], |route| {
                    route.label = label
                });
                self.enqueue_recovery(env, port, frame);
            }
            Some(&Label::Decode { port, path }) => {
                self.coders[port.index()].decoder.note_arrival(path.into(), route);
                let Some(piece) = piece else {
                    env.pool.free(frame);
                    return self.reschedule(env.now, port);
                };
                self.reschedule(env.now, port);
                self.decode(env, port, piece.lane, frame, |decoder, env, frame, outcome| {
                    decoder.handle_piece(env, piece, false, frame, outcome);
                });
            }
            _ => env.discard(frame, DropReason::Malformed),
        }
    }

    /// Gives a frame to the decoder of `port`. Whichever way it came, its packet is charged to that
    /// port and `lane` like a plain one, so pausing that lane also stops recovery packets. The charge
    /// waits until the packet is decoded, unless the decoder holds more than its allowance: on a long
    /// link, the usual wait for a group would otherwise pause the very link that is being drained.
    fn decode(
        &mut self,
        env: &mut Env,
        port: PortId,
        lane: Lane,
        frame: Frame,
        handle: impl FnOnce(&mut Decoder, &mut Env, Frame, &mut Outcome),
    ) {
        *env.pool.receipt_mut(&frame) = Receipt::new(env.now, port, lane);
        let allowed = self.coders[port.index()].decoder.has_allowance(lane, env.pool.len(&frame));
        if let Some(frame) = if allowed { Some(frame) } else { self.switch.charge(env, frame) } {
            let mut outcome = Outcome::default();
            handle(&mut self.coders[port.index()].decoder, env, frame, &mut outcome);
            self.finish_decoding(env, port, outcome);
        }
        if self.switch.ports[port.index()].health() == Health::Down {
            self.flush_decoder(env, port);
        }
    }

    fn finish_decoding(&mut self, env: &mut Env, port: PortId, mut outcome: Outcome) {
        self.coders[port.index()].decoder.measure(env);
        while let Some(frame) = outcome.packets.pop(&env.pool) {
            let is_charged = env.pool.receipt(&frame).charge > 0;
            if let Some(frame) =
                if is_charged { Some(frame) } else { self.switch.charge(env, frame) }
            {
                self.route(env, frame);
            }
        }
        while let Some(frame) = outcome.undecodable.pop(&env.pool) {
            self.switch.discard(env, frame, DropReason::Undecodable);
        }
        while let Some(frame) = outcome.surplus.pop(&env.pool) {
            self.switch.release(env.pool.receipt_mut(&frame));
            env.pool.free(frame);
        }
        if let Some((frame, reason)) = outcome.rejected {
            self.switch.discard(env, frame, reason);
        }
        self.reschedule(env.now, port);
    }

    /// The recovery lane is not charged to any ingress and never pauses: its room is reserved.
    fn enqueue_recovery(&mut self, env: &mut Env, port: PortId, frame: Frame) {
        let Coder { recovery_lane, recovery_reserve, .. } = self.coders[port.index()];
        if self.switch.ports[port.index()].health() == Health::Down {
            return self.switch.ports[port.index()].lose(env, frame);
        } else if self.switch.queue(port, recovery_lane).bytes() + env.pool.len(&frame) as u64
            <= recovery_reserve
        {
            return self.switch.enqueue(env, port, recovery_lane, frame);
        }
        let probe = coding::cargo(env.pool.bytes(&frame)) == Cargo::Probe;
        env.discard(frame, if probe { DropReason::ControlLoss } else { DropReason::BufferFull });
    }

    /// Starts at most one frame on a port whose link is free.
    #[inline]
    pub(super) fn serve_coding(&mut self, env: &mut Env, port: PortId) {
        if !self.send_coding_control(env, port)
            && let Some(lane) = self.switch.ports[port.index()].next_lane()
            && let Some((frame, cargo)) = self.dequeue_coding(env, port, lane)
        {
            self.switch.ports[port.index()].send(env, frame, cargo);
        }
    }

    /// Runs the encoder's timers, and sends an acknowledgement or a settlement if one is due.
    #[inline]
    fn send_coding_control(&mut self, env: &mut Env, port: PortId) -> bool {
        if self.coders[port.index()].deadline() > env.now {
            return false;
        }
        while let Some((via, route)) = self.coders[port.index()].encoder.poll_probe(env.now) {
            let lane = self.coders[port.index()].recovery_lane;
            if let Some(frame) = coding::bare(env, Some(lane), &Message::Probe(route)) {
                self.enqueue_recovery(env, via, frame);
            }
        }
        let Coder { encoder, decoder, load, settings, .. } = &mut self.coders[port.index()];
        let (flow, limit) = (&self.switch.ports[port.index()].flow, settings.congested.get());
        let message = encoder.poll_settle(env.now).map(Message::Settle);
        let message = message.or_else(|| {
            decoder.poll_ack(env.now, |lane| flow.charged(lane), limit).map(Message::Ack)
        });
        let Some(frame) = message.and_then(|message| coding::bare(env, None, &message)) else {
            return false;
        };
        load.record(env.now, env.pool.len(&frame));
        self.switch.ports[port.index()].send(env, frame, Cargo::Control);
        true
    }

    /// The next frame of any lane, in a fabric that codes.
    #[inline]
    fn dequeue_coding(
        &mut self,
        env: &mut Env,
        port: PortId,
        lane: Lane,
    ) -> Option<(Frame, Cargo)> {
        let Coder { recovery_lane, settings, .. } = self.coders[port.index()];
        if lane == recovery_lane {
            return self.dequeue_recovery(env, port, lane);
        }
        let congested = self.switch.queue(port, lane).bytes() > settings.threshold.get();
        let first = self.switch.dequeue(env, port, lane)?;
        let frame = match congested {
            true if settings.protect => self.drain_protected(env, port, lane, first)?,
            true => self.drain(env, port, lane, first),
            false => self.coders[port.index()].encoder.send_alone(&mut env.pool, lane, first),
        };
        self.coders[port.index()].load.record(env.now, env.pool.len(&frame));
        Some((frame, Cargo::Packet))
    }

    /// Groups `first` with as many of the packets behind it as the decoding paths have room for.
    /// It happens at dequeue, so a paused port makes no recovery traffic.
    fn drain(&mut self, env: &mut Env, port: PortId, lane: Lane, first: Frame) -> Frame {
        let mut group = Group::new(first);
        while group.len() < self.coders[port.index()].settings.group
            && let Some(next) = self.switch.queue(port, lane).front_len(&env.pool)
            // The shorter one takes the path. The next has yet to be stamped.
            && let len = group.longest(&env.pool).min(next + HOP_LEN) + MAX_OVERHEAD
            && let Some(ticket) = self.coders[port.index()].encoder.reserve(env.now, lane, len)
            && let Some(frame) = self.switch.dequeue(env, port, lane)
        {
            group.add(&env.pool, frame, ticket);
        }
        let (direct, recovery) = self.coders[port.index()].encoder.encode(env, lane, group);
        for (via, frame) in recovery {
            self.enqueue_recovery(env, via, frame);
        }
        direct
    }

    /// The same with a recovery packet for every member, `first` too.
    fn drain_protected(
        &mut self,
        env: &mut Env,
        port: PortId,
        lane: Lane,
        first: Frame,
    ) -> Option<Frame> {
        let encoder = &mut self.coders[port.index()].encoder;
        let Some(ticket) = encoder.reserve(env.now, lane, env.pool.len(&first) + MAX_OVERHEAD)
        else {
            return Some(encoder.send_alone(&mut env.pool, lane, first));
        };
        let mut members = Members::from_iter([(first, ticket)]);
        while members.len() < self.coders[port.index()].settings.group
            && let Some(next) = self.switch.queue(port, lane).front_len(&env.pool)
            && let Some(ticket) = self.coders[port.index()].encoder.reserve(
                env.now,
                lane,
                next + HOP_LEN + MAX_OVERHEAD,
            )
            && let Some(frame) = self.switch.dequeue(env, port, lane)
        {
            members.push((frame, ticket));
        }
        let (direct, recovery) =
            self.coders[port.index()].encoder.encode_protected(env, lane, members);
        recovery.into_iter().for_each(|(via, frame)| self.enqueue_recovery(env, via, frame));
        direct
    }

    /// Takes a frame of the recovery lane, and tells it how much room this link has.
    fn dequeue_recovery(
        &mut self,
        env: &mut Env,
        port: PortId,
        lane: Lane,
    ) -> Option<(Frame, Cargo)> {
        let frame = self.switch.pop(env, port, lane)?;
        let waiting =
            self.switch.ports[port.index()].depth.level() - self.switch.queue(port, lane).bytes();
        let coder = &mut self.coders[port.index()];
        // A link whose own queue is out of hand has nothing to spare, whatever its past.
        let congested = waiting > coder.settings.congested.get();
        let spare = if congested { 0 } else { coder.load.spare_kbps(env.now) };
        let bytes = env.pool.bytes_mut(&frame);
        Route::update(&mut bytes[TAGGED_LEN..], |route| {
            route.spare_kbps = route.spare_kbps.min(spare)
        });
        let cargo = coding::cargo(bytes);
        Some((frame, cargo))
    }
}
