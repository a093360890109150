//! What a router that codes does when a link is free: it sends coding's messages, and drains the
//! link's queues if they are congested.

use xorfabric_proto::faults::Health;
use xorfabric_proto::spans::{PortCoding, RouterPort, SpanId};
use xorfabric_proto::table::{Common, PortTable, RouterTable};
use xorfabric_proto::wire::coding::{Message, Route};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::int::Hop;
use xorfabric_proto::wire::original::Encapsulation;
use xorfabric_proto::{Lane, PortId, RouterId, Time};

use super::{DropReason, Env, Frame, Router};
use crate::node::coding::{
    self, Codec, ControlMessage, Decoder, Encoder, Frames, Inputs, LoadMeter, Outcome, Recovery,
    Users,
};
use crate::node::flow_control::FlowControl;
use crate::node::link::FrameKind;
use crate::pool::Queue;

/// The most bytes of coding ACKs and settlements that may wait for one link.
const MOST_CONTROL_BYTES: u64 = 4096;

/// Coding's state at one port.
pub(super) struct Coder {
    /// The encoder of the port's outgoing link.
    pub(super) encoder: Encoder,
    load: LoadMeter,
    /// The inputs that have been paused while they fed a congested queue of this port. They gain by draining, so they
    /// are no bystanders. They are forgotten if no queue is congested again before `held_until`.
    held: Inputs,
    held_until: Time,
    /// Until when the peer waits for an objection.
    asked_until: Time,
    /// Until when the next router's objection holds, and when that router may next be asked.
    objection_until: Time,
    inquire_at: Time,
    /// Untagged messages, which go before all lanes.
    control_messages: Queue,
    /// The bytes reserved on the recovery lane for the current paths, and the most that earlier paths had. Pieces that
    /// are still on earlier paths need their room too.
    reserves: [u64; 2],
    /// The decoder of the port's incoming link.
    pub(super) decoder: Decoder,
}

impl Coder {
    #[inline]
    pub(super) fn deadline(&self) -> Time {
        let Self { encoder, decoder, control_messages, .. } = self;
        let timers = encoder.deadline().min(decoder.ack_at()).min(decoder.overdue_at());
        if control_messages.is_empty() { timers } else { Time::ZERO }
    }
}

/// All of a router's state for coding.
pub(super) struct Coding {
    pub(super) codec: Codec,
    pub(super) recovery_lane: Lane,
    threshold: u64,
    congested: u64,
    /// The least time between two inquiries on one link.
    inquire_every: Time,
    is_greedy: bool,
    encapsulation: Encapsulation,
    /// The users of each port's link.
    users: Vec<Users>,
    /// Scratch space for one group: its packets, and its recovery frames.
    scratch: (Frames, Recovery),
    pub(super) ports: Vec<Coder>,
    /// The spans that end at this router, sorted, each with the port by which it arrives.
    ends: Vec<(SpanId, PortId)>,
}

impl Coding {
    /// Returns a router's coding state, or `None` if the fabric does not code. Packets have up to `mtu` bytes.
    pub(super) fn new(
        common: &Common,
        id: RouterId,
        table: &RouterTable,
        mtu: usize,
    ) -> Option<Self> {
        let (settings, ports) =
            (common.coding?, || (0..table.ports.len()).map(PortId::new).zip(&table.ports));
        let codec = Codec::new(common, settings, mtu);
        let coder = |(port, table): (PortId, &PortTable)| Coder {
            encoder: Encoder::new(common, &codec, (id, port), table),
            load: LoadMeter::new(&table.link, common.max_frame()),
            held: Inputs::default(),
            held_until: Time::ZERO,
            objection_until: Time::ZERO,
            inquire_at: Time::ZERO,
            asked_until: Time::ZERO,
            control_messages: Queue::default(),
            reserves: [table.coding.recovery_reserve.get(), 0],
            decoder: Decoder::new(&codec, port, table),
        };
        let ends = ports()
            .flat_map(|(port, table)| table.coding.ends.iter().map(move |end| (end.id, port)));
        let mut ends: Vec<_> = ends.collect();
        ends.sort_unstable();
        Some(Self {
            recovery_lane: common.lanes.recovery()?,
            threshold: settings.threshold.get(),
            congested: settings.congested.get(),
            inquire_every: settings.retry * 4,
            is_greedy: settings.is_greedy,
            scratch: (Vec::with_capacity(settings.group + 1), Vec::with_capacity(settings.group)),
            encapsulation: Encapsulation::of(common),
            users: ports().map(|(_, port)| Users::new(&port.link, common.max_frame())).collect(),
            ports: ports().map(coder).collect(),
            ends,
            codec,
        })
    }

    /// Returns whether a piece that leaves by `port` would delay packets from other inputs than the `known` ones.
    #[inline]
    pub(super) fn has_bystanders(&mut self, now: Time, port: PortId, known: &Inputs) -> bool {
        !self.is_greedy
            && self.users.get_mut(port.index()).is_some_and(|users| users.has_others(now, known))
    }

    /// Returns the port whose decoder ends `span`.
    #[inline]
    pub(super) fn end_of(&self, span: SpanId) -> Option<PortId> {
        Some(self.ends[self.ends.binary_search_by_key(&span, |end| end.0).ok()?].1)
    }
}

impl Router {
    /// Returns the encoder and decoder of `port`, if the fabric codes.
    pub(crate) fn coder(&self, port: PortId) -> Option<(&Encoder, &Decoder)> {
        self.coding.as_ref()?.ports.get(port.index()).map(|coder| (&coder.encoder, &coder.decoder))
    }

    /// Installs new decoding paths for each port, which avoid the `failed` links. The far spans in `tables` are used
    /// only if `has_routes` says that the routes that they follow are installed.
    pub(crate) fn install_coding(
        &mut self,
        env: &mut Env,
        tables: &[PortCoding],
        failed: &[RouterPort],
        has_routes: bool,
    ) {
        for (port, table) in (0..tables.len()).map(PortId::new).zip(tables) {
            let Some(Coding { codec, ports, .. }) = &mut self.coding else { return };
            let (coder, mut outcome) = (&mut ports[port.index()], Outcome::default());
            coder.encoder.install(env.now, table, failed);
            if !has_routes {
                coder.encoder.close_far_spans();
            }
            let [now, before] = coder.reserves;
            coder.reserves = [table.recovery_reserve.get(), now.max(before)];
            coder.decoder.install(env, codec, table, &mut outcome);
            self.finish_decoding(env, port, outcome);
        }
    }

    /// Restarts the numbering of `span`, if either of its ends is here. Both ends must be given the same `first`
    /// number. Until then the span's encoder gets no valid ACK, and so codes nothing.
    pub(crate) fn renumber(&mut self, env: &mut Env, span: SpanId, first: u32) {
        let Some(coding) = &mut self.coding else { return };
        if let Some(end) = coding.end_of(span) {
            self.with_decoder(env, end, |decoder, env, codec, outcome| {
                decoder.renumber((env, codec), (span, first), outcome);
            });
        } else if let (router, port) = span.exit
            && let Some(coder) = coding.ports.get_mut(port.index()).filter(|_| router == self.id)
        {
            coder.encoder.renumber(env.now, span, first);
            self.reschedule(env.now, port);
        }
    }

    pub(crate) fn retune_coding(&mut self, port: PortId, table: &PortTable) {
        if let Some(coder) = self.coding.as_mut().map(|coding| &mut coding.ports[port.index()]) {
            coder.load = LoadMeter::new(&table.link, self.common.max_frame());
            coder.encoder.retune(&table.coding);
        }
    }

    /// Stops waiting for all that was to cross the link at `port`, which is down.
    pub(super) fn give_up_coding(&mut self, env: &mut Env, port: PortId) {
        self.flush_decoder(env, port);
        let Some(Coding { recovery_lane, ports, .. }) = &mut self.coding else { return };
        let control_messages = &mut ports[port.index()].control_messages;
        while let Some(frame) =
            self.switch.pop(env, port, *recovery_lane).or_else(|| control_messages.pop(&env.pool))
        {
            self.switch.ports[port.index()].lose(env, frame);
        }
    }

    /// Queues a frame of the recovery lane, or an untagged message. Neither is charged to any ingress
    /// or ever paused: their room is reserved.
    #[inline]
    pub(super) fn enqueue_reserved(
        &mut self,
        env: &mut Env,
        port: PortId,
        is_tagged: bool,
        frame: Frame,
    ) {
        let Some(Coding { recovery_lane, ports, .. }) = &mut self.coding else {
            return env.pool.free(frame);
        };
        let (coder, len) = (&mut ports[port.index()], env.pool.len(&frame) as u64);
        if self.switch.ports[port.index()].health() == Health::Down {
            self.switch.ports[port.index()].lose(env, frame);
        } else if !is_tagged && coder.control_messages.bytes() + len <= MOST_CONTROL_BYTES {
            coder.control_messages.push(&mut env.pool, frame);
            self.reschedule(env.now, port);
        } else if is_tagged
            && self.switch.queue(port, *recovery_lane).bytes() + len <= coder.reserves.iter().sum()
        {
            // A path keeps its order, even for a piece that was made of feedback.
            env.pool.metadata_mut(&frame).is_feedback = false;
            self.switch.enqueue(env, port, *recovery_lane, frame);
        } else {
            let has_packet =
                is_tagged && coding::frame_kind(env.pool.bytes(&frame)) == FrameKind::Packet;
            env.discard(
                frame,
                if has_packet { DropReason::BufferFull } else { DropReason::ControlLoss },
            );
        }
    }

    /// Starts at most one frame on a port whose link is free.
    #[inline(never)]
    pub(super) fn serve_coding(&mut self, env: &mut Env, port: PortId) {
        if self
            .coding
            .as_ref()
            .is_some_and(|coding| coding.ports[port.index()].deadline() <= env.now)
        {
            self.run_coding_timers(env, port);
            if self.send_control_message(env, port) {
                return;
            }
        }
        if let Some(lane) = self.switch.next_lane(env, port)
            && let Some(frame) = self.dequeue_coding(env, port, lane)
        {
            let kind = coding::frame_kind(env.pool.bytes(&frame));
            self.switch.ports[port.index()].send(env, frame, kind);
        }
    }

    #[inline(never)]
    fn run_coding_timers(&mut self, env: &mut Env, port: PortId) {
        if self.coder(port).is_some_and(|(_, decoder)| decoder.overdue_at() <= env.now) {
            self.with_decoder(env, port, |decoder, env, codec, outcome| {
                decoder.advance_all(env, codec, outcome)
            });
        }
        while let Some(Coding { recovery_lane, ports, .. }) = &mut self.coding
            && ports[port.index()].encoder.deadline() <= env.now
            && let Some(control_message) = ports[port.index()].encoder.poll(env.now)
        {
            let (via, lane, message, source_route) = match control_message {
                ControlMessage::Probe(via, probe, source_route) => {
                    (via, Some(*recovery_lane), probe, source_route)
                }
                ControlMessage::Settle(settle, source_route) => (port, None, settle, source_route),
                ControlMessage::Marker(lane, marker, source_route) => {
                    // Markers would pile up behind a pause, so skip this one. Another will follow.
                    if self.switch.ports[port.index()].is_open(lane)
                        && let Some(frame) = coding::bare(env, Some(lane), &marker, &source_route)
                    {
                        self.switch.enqueue_uncharged(env, port, lane, frame);
                    }
                    continue;
                }
            };
            if let Some(frame) = coding::bare(env, lane, &message, &source_route) {
                self.enqueue_reserved(env, via, lane.is_some(), frame);
            }
        }
    }

    /// Returns whether the packets that come by `port` meet other traffic, here or further on. Where they go on alone,
    /// the next router is asked, so that a later call knows.
    pub(super) fn meets_bystanders(&mut self, env: &mut Env, port: PortId) -> bool {
        let (now, mut meets) = (env.now, false);
        let Some(coding) = self.coding.as_mut().filter(|own| !own.is_greedy) else { return false };
        if coding.users.iter_mut().any(|users| users.merges(now, port)) {
            return true;
        }
        for exit in (0..coding.users.len()).map(PortId::new) {
            let Some(Coding { ports, users, inquire_every, .. }) = &mut self.coding else { break };
            if self.switch.ports[exit.index()].peer.0.router().is_none()
                || !users[exit.index()].carries(now, port)
            {
                continue;
            }
            let coder = &mut ports[exit.index()];
            meets |= now < coder.objection_until;
            if coder.inquire_at <= now {
                coder.inquire_at = now + *inquire_every;
                self.send_to_neighbor(env, exit, &Message::Inquiry);
            }
        }
        meets
    }

    pub(super) fn on_inquiry(&mut self, env: &mut Env, port: PortId) {
        if let Some(Coding { ports, inquire_every, .. }) = &mut self.coding {
            ports[port.index()].asked_until = env.now + *inquire_every;
        }
        if self.meets_bystanders(env, port) {
            self.send_to_neighbor(env, port, &Message::Objection);
        }
    }

    /// Notes that the packets which leave by `exit` meet other traffic beyond it. If that is news, it goes on at once to
    /// the router that has asked.
    pub(super) fn on_objection(&mut self, env: &mut Env, exit: PortId) {
        let Some(Coding { ports, users, .. }) = &mut self.coding else { return };
        let (now, users) = (env.now, &mut users[exit.index()]);
        let is_news =
            std::mem::replace(&mut ports[exit.index()].objection_until, now + users.memory())
                <= now;
        let has_asked =
            |&port: &PortId| now < ports[port.index()].asked_until && users.carries(now, port);
        if let Some(port) = (0..ports.len()).map(PortId::new).find(has_asked).filter(|_| is_news) {
            self.send_to_neighbor(env, port, &Message::Objection);
        }
    }

    fn send_to_neighbor(&mut self, env: &mut Env, port: PortId, message: &Message) {
        if let Some(frame) = coding::bare(env, None, message, &[]) {
            self.enqueue_reserved(env, port, false, frame);
        }
    }

    /// Sends a coding ACK or another untagged message, if there is one. Returns whether a frame has started.
    fn send_control_message(&mut self, env: &mut Env, port: PortId) -> bool {
        let has_bystanders = self.coder(port).is_some_and(|(_, own)| own.ack_at() <= env.now)
            && self.meets_bystanders(env, port);
        let Some(Coding { ports, .. }) = &mut self.coding else { return false };
        let (coder, state) = (&mut ports[port.index()], &mut self.switch.ports[port.index()]);
        let frame = coder.control_messages.pop(&env.pool).or_else(|| {
            let charged = |lane| state.flow.charged(lane);
            let (ack, source_route) = coder.decoder.poll_ack(env, charged, has_bystanders)?;
            coding::bare(env, None, &ack, &source_route)
        });
        let Some(frame) = frame else { return false };
        coder.load.record(env.now, env.pool.len(&frame));
        state.send(env, frame, FrameKind::Control);
        true
    }

    /// Returns the next frame of `lane`, coded or plain. Groups are made here, so a paused port makes
    /// no recovery traffic.
    #[inline]
    fn dequeue_coding(&mut self, env: &mut Env, port: PortId, lane: Lane) -> Option<Frame> {
        let Coding {
            codec,
            recovery_lane,
            threshold,
            congested,
            is_greedy,
            encapsulation,
            users,
            scratch,
            ports,
            ..
        } = self.coding.as_mut()?;
        let (Coder { encoder, load, held, held_until, .. }, switch) =
            (&mut ports[port.index()], &mut self.switch);
        let queue = switch.queue(port, lane);
        if lane == *recovery_lane {
            // A link whose own queue is congested has nothing to spare, whatever its past load.
            let is_congested =
                switch.ports[port.index()].depth.level() - queue.bytes() > *congested;
            let spare = if is_congested { 0 } else { load.spare_kbps(env.now) };
            let frame = switch.pop(env, port, lane)?;
            Route::limit_spare(&mut env.pool.bytes_mut(&frame)[TAGGED_LEN..], spare);
            return Some(frame);
        }

        let (now, (first, metadata)) = (env.now, queue.frames(&env.pool).next()?);
        let from = (metadata.port, metadata.lane);
        users[port.index()].record(now, from, first, *encapsulation);
        let group = (queue.bytes() > *threshold).then(|| {
            if std::mem::replace(held_until, now + users[port.index()].memory()) < now {
                *held = Inputs::default();
            }
            if switch.ports[from.0.index()].flow.may_hold_peer(from.1) {
                held.insert(from.0, from.1);
            }
            encoder.choose(env, codec, (lane, queue), |via| {
                (*is_greedy || !users[via.index()].has_others(now, held))
                    .then(|| switch.queue(via, *recovery_lane).bytes())
            })
        });
        let is_congested = group.is_some();
        let Some(group) = group.flatten() else {
            let frame = switch.dequeue(env, port, lane, 0)?;
            if !is_congested {
                encoder.note_uncongested(lane, env.pool.len(&frame));
            }
            if coding::is_ours(env.pool.bytes(&frame)) {
                stamp_passing(env, &frame, (self.id, port, lane), switch.queue(port, lane).bytes());
            }
            if coding::frame_kind(env.pool.bytes(&frame)) == FrameKind::Packet {
                encoder.send_alone(&mut env.pool, lane, &frame);
            }
            load.record(env.now, env.pool.len(&frame));
            return Some(frame);
        };
        let places = group.places.iter().zip(0..).map(|(place, taken)| usize::from(place - taken));
        let (frames, recovery) = scratch;
        frames.extend(places.filter_map(|place| switch.dequeue(env, port, lane, place)));
        let direct = env.note_group(frames, |env, frames| {
            encoder.encode(env, codec, (lane, group.span), frames, recovery)
        });
        direct.iter().for_each(|frame| load.record(env.now, env.pool.len(frame)));
        let mut recovery = std::mem::take(recovery);
        recovery.drain(..).for_each(|(via, frame)| self.enqueue_reserved(env, via, true, frame));
        self.coding.as_mut()?.scratch.1 = recovery;
        direct
    }
}

/// Adds this router's INT hop to a coded frame that rides past it, for the decoder to copy into the packets.
#[inline(never)]
fn stamp_passing(
    env: &mut Env,
    frame: &Frame,
    (router, port, lane): (RouterId, PortId, Lane),
    queue_bytes: u64,
) {
    let metadata = env.pool.metadata(frame);
    let hop = Hop {
        node: router.index() as u32,
        ingress_port: metadata.port.index() as u16,
        egress_port: port.index() as u16,
        latency_ns: (env.now - metadata.since).as_nanos(),
        queue_id: lane.index() as u8,
        queue_bytes,
        meter: None,
    };
    let bytes = env.pool.bytes_mut(frame);
    coding::envelope(bytes)
        .into_iter()
        .for_each(|envelope| envelope.stamp(&mut bytes[TAGGED_LEN..], &hop));
}
