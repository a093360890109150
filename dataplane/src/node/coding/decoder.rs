//! The far end of a link: restores the groups of all spans that end there, and keeps each lane's order.
//!
//! A coded frame holds its group's place in the order. While the group waits for pieces, all frames behind it on its
//! lane wait in a *line*. Every router does this, so spans may overlap in any way. A line waits only for the recovery
//! lane, which never pauses.

use xorfabric_proto::settings::Drain;
use xorfabric_proto::spans::{PortCoding, SpanId};
use xorfabric_proto::table::PortTable;
use xorfabric_proto::wire::coding::{Envelope, Message, Piece, Route};
use xorfabric_proto::{Lane, LaneSet, PortId, Time};

use super::SourceRoute;
use super::codec::Codec;
use super::span_decoder::{Coded, Outcome, SpanDecoder};
use super::stats::DecoderStats;
use super::{Env, envelope, unwrap};
use crate::counters::DropReason;
use crate::gauge::Gauge;
use crate::measure::Recorder;
use crate::pool::{Frame, Metadata, Queue};

/// The frames of one lane that have arrived but cannot go on yet.
#[derive(Default)]
struct Line {
    first: Option<Frame>,
    rest: Queue,
    bytes: u64,
}

pub(crate) struct Decoder {
    port: PortId,
    /// A decoder for each span that ends here. The span of the link itself comes first.
    span_decoders: Vec<SpanDecoder>,
    lines: [Line; Lane::COUNT],
    /// The lanes whose line is not empty.
    waiting: LaneSet,
    allowance: u64,
    reserve: u64,
    /// The backlog in the router, in bytes, that the decoder's own bursts can explain. A line may leave all at once.
    burst: u64,
    /// Twice the longest time that any decoding path to this decoder has been able to take.
    patience: Time,
    /// For each lane, when its line will have waited for `patience`. Only a damaged frame causes such a wait, or a
    /// fault that also stops the encoder's settlement.
    overdue_at: [Time; Lane::COUNT],
    ack_at: Time,
    /// The bytes held on all lanes.
    held: Gauge,
    pub(super) delays: Recorder,
}

impl Decoder {
    pub(crate) fn new(codec: &Codec, id: PortId, port: &PortTable) -> Self {
        let span_decoder = |end| SpanDecoder::new(Clone::clone(end), codec.settings.retry);
        Self {
            port: id,
            span_decoders: port.coding.ends.iter().map(span_decoder).collect(),
            lines: Default::default(),
            waiting: LaneSet::EMPTY,
            allowance: port.decoder_allowance.get(),
            reserve: port.decoder_reserve.get(),
            burst: port
                .decoder_allowance
                .min(port.buffers.xoff * 3 / 4)
                .max(codec.settings.congested)
                .get(),
            patience: patience(&port.coding),
            overdue_at: [Time::NEVER; Lane::COUNT],
            ack_at: Time::NEVER,
            held: Gauge::default(),
            delays: Recorder::coarse(),
        }
    }

    /// Installs new decoding paths. The decoder stops waiting for anything on a span that is cut.
    pub(crate) fn install(
        &mut self,
        env: &mut Env,
        codec: &Codec,
        table: &PortCoding,
        outcome: &mut Outcome,
    ) {
        self.span_decoders
            .iter_mut()
            .zip(&table.ends)
            .for_each(|(span_decoder, end)| span_decoder.table = end.clone());
        self.patience = self.patience.max(patience(table));
        self.advance_all(env, codec, outcome);
        self.give_up(env, codec, |span_decoder| span_decoder.table.is_cut, outcome);
    }

    /// Returns the lanes on which a plain packet must be [pushed](Self::push) too.
    #[inline]
    pub(crate) fn waiting(&self) -> LaneSet {
        self.waiting
    }

    /// Returns whether the decoder can hold `len` more bytes on `lane` without charging them to the link.
    #[inline]
    pub(crate) fn has_allowance(&self, lane: Lane, len: usize) -> bool {
        self.lines[lane.index()].bytes + len as u64 <= self.allowance
    }

    #[inline]
    fn find(&self, span: SpanId) -> Option<usize> {
        self.span_decoders.iter().position(|span_decoder| span_decoder.id() == span)
    }

    /// Returns whether all packets of the group of `piece` are known to have been released.
    pub(crate) fn has_released(&self, piece: &Piece) -> bool {
        self.find(piece.span)
            .is_some_and(|at| self.span_decoders[at].has_released(piece.lane, piece.group))
    }

    /// Handles a frame that has come over the link on a class's lane. The frame's metadata must be set.
    #[inline]
    pub(crate) fn push(
        &mut self,
        env: &mut Env,
        codec: &Codec,
        frame: Frame,
        outcome: &mut Outcome,
    ) {
        let (lane, len) = (env.pool.metadata(&frame).lane, env.pool.len(&frame) as u64);
        let line = &mut self.lines[lane.index()];
        if line.bytes + len > self.reserve {
            return outcome.reject(env, frame, DropReason::BufferFull);
        }
        line.bytes += len;
        line.rest.push(&mut env.pool, frame);
        if line.first.is_none() {
            self.advance(env, codec, lane, false, outcome);
        }
    }

    /// Notes that a probe of `span` has come to the end of its path.
    pub(crate) fn on_probe(&mut self, now: Time, span: SpanId, route: Route) {
        if let Some(at) = self.find(span) {
            self.span_decoders[at].note_arrival(now, route);
            self.span_decoders[at].hasten_ack();
        }
    }

    /// Handles a recovery packet that has reached the end of its path.
    #[inline]
    pub(crate) fn on_piece(
        &mut self,
        (env, codec): (&mut Env, &Codec),
        (route, piece): (Route, Piece),
        frame: Frame,
        outcome: &mut Outcome,
    ) {
        let Some(at) = self.find(piece.span).filter(|_| is_plausible(codec, &piece)) else {
            return outcome.reject(env, frame, DropReason::Malformed);
        };
        let span_decoder = &mut self.span_decoders[at];
        span_decoder.note_arrival(env.now, route);
        if piece.protected && span_decoder.has_released(piece.lane, piece.group) {
            return outcome.surplus.push(&mut env.pool, frame);
        }
        let lane = span_decoder.arrival(piece.lane);
        match span_decoder.keep(&mut env.pool, piece, frame) {
            Ok(()) if span_decoder.is_ready(piece.lane, true) => {
                self.advance(env, codec, lane, false, outcome)
            }
            Ok(()) => {}
            Err((frame, reason)) => outcome.reject(env, frame, reason),
        }
    }

    /// Handles a settlement: stops waiting for the pieces of each lane's groups before that lane's entry in `settled`.
    pub(crate) fn on_settle(
        &mut self,
        (env, codec): (&mut Env, &Codec),
        span: SpanId,
        settled: [u32; Lane::COUNT],
        outcome: &mut Outcome,
    ) {
        self.find(span).into_iter().for_each(|at| self.span_decoders[at].settle(settled));
        self.advance_all(env, codec, outcome);
    }

    /// Stops waiting for any group, and releases whatever has arrived.
    pub(crate) fn flush(&mut self, env: &mut Env, codec: &Codec, outcome: &mut Outcome) {
        LaneSet::ALL.iter().for_each(|lane| self.advance(env, codec, lane, true, outcome));
        self.give_up(env, codec, |_| true, outcome);
    }

    /// Releases whatever has arrived of the groups of `span`, and numbers its next groups from `first`.
    pub(crate) fn renumber(
        &mut self,
        (env, codec): (&mut Env, &Codec),
        (span, first): (SpanId, u32),
        outcome: &mut Outcome,
    ) {
        self.give_up(env, codec, |span_decoder| span_decoder.id() == span, outcome);
        self.find(span).into_iter().for_each(|at| self.span_decoders[at].renumber(first));
        self.advance_all(env, codec, outcome);
    }

    /// Ends all open groups of the span decoders that `which` selects. The groups' coded frames have not arrived.
    fn give_up(
        &mut self,
        env: &mut Env,
        codec: &Codec,
        which: impl Fn(&SpanDecoder) -> bool,
        outcome: &mut Outcome,
    ) {
        for (at, lane) in (0..self.span_decoders.len())
            .flat_map(|at| LaneSet::ALL.iter().map(move |lane| (at, lane)))
        {
            while which(&self.span_decoders[at]) && self.span_decoders[at].open_groups(lane) > 0 {
                self.end_without_coded(env, codec, (at, lane), outcome);
            }
        }
    }

    /// Ends the first group on `lane` of span decoder `at`, whose coded frame is lost. On a single link, every later
    /// frame names the groups before it, so the group still has its place in the order.
    fn end_without_coded(
        &mut self,
        env: &mut Env,
        codec: &Codec,
        (at, lane): (usize, Lane),
        outcome: &mut Outcome,
    ) {
        let (span_decoder, metadata) =
            (&mut self.span_decoders[at], Metadata::new(env.now, self.port, lane));
        match span_decoder.id().is_far() {
            true => span_decoder.abandon_first(&mut env.pool, lane, outcome),
            false => _ = span_decoder.release_first((env, codec), (lane, metadata), None, outcome),
        }
    }

    /// Releases the frames of all lanes that no longer have to wait.
    pub(crate) fn advance_all(&mut self, env: &mut Env, codec: &Codec, outcome: &mut Outcome) {
        LaneSet::ALL.iter().for_each(|lane| self.advance(env, codec, lane, false, outcome));
    }

    /// Releases the frames of one lane's line, up to the first that must wait. If `hurried` is set, no frame waits.
    fn advance(
        &mut self,
        env: &mut Env,
        codec: &Codec,
        lane: Lane,
        hurried: bool,
        outcome: &mut Outcome,
    ) {
        self.overdue_at[lane.index()] = Time::NEVER;
        loop {
            let line = &mut self.lines[lane.index()];
            let Some(frame) = line.first.take().or_else(|| line.rest.pop(&env.pool)) else { break };
            line.bytes -= env.pool.len(&frame) as u64;
            let overdue_at = env.pool.metadata(&frame).since + self.patience;
            if let Some(frame) =
                self.pass(env, codec, frame, hurried || overdue_at <= env.now, outcome)
            {
                self.overdue_at[lane.index()] = overdue_at;
                let line = &mut self.lines[lane.index()];
                line.bytes += env.pool.len(&frame) as u64;
                line.first = Some(frame);
                return self.waiting.insert(lane);
            }
        }
        self.waiting.remove(lane);
        while self
            .span_decoders
            .first()
            .is_some_and(|near| near.is_settled(lane) && !near.table.is_cut)
        {
            self.end_without_coded(env, codec, (0, lane), outcome);
        }
    }

    /// Handles the first frame of a line. Returns the frame if it must go on waiting.
    #[inline]
    fn pass(
        &mut self,
        env: &mut Env,
        codec: &Codec,
        frame: Frame,
        hurried: bool,
        outcome: &mut Outcome,
    ) -> Option<Frame> {
        let metadata = env.pool.metadata(&frame);
        let mut arrived = envelope(env.pool.bytes(&frame));
        if let Some(follower @ Envelope { message: Message::Follower { next_group, .. }, .. }) =
            arrived
        {
            if !self.span_decoders.is_empty()
                && !self.end_earlier((env, codec), (0, metadata.lane), next_group, hurried, outcome)
            {
                return Some(frame);
            }
            unwrap(&mut env.pool, &frame, metadata.lane, &follower);
            arrived = envelope(env.pool.bytes(&frame));
        }
        let sink_of = |span, lane| {
            self.find(span).filter(|&at| self.span_decoders[at].arrival(lane) == metadata.lane)
        };
        match arrived
            .filter(|arrived| arrived.next.is_none())
            .map(|arrived| (arrived, arrived.message))
        {
            None => {
                self.record_delay(env, metadata, u64::from(metadata.since < env.now));
                outcome.frames.push(&mut env.pool, frame);
            }
            Some((envelope, Message::Coded(piece)))
                if let Some(at) = sink_of(piece.span, piece.lane) =>
            {
                return self.decode(
                    (env, codec),
                    at,
                    Coded { frame, envelope, piece },
                    hurried,
                    outcome,
                );
            }
            Some((_, Message::Marker(span, lane, next_group)))
                if let Some(at) = sink_of(span, lane) =>
            {
                self.end_earlier((env, codec), (at, lane), next_group, true, outcome);
                outcome.surplus.push(&mut env.pool, frame);
            }
            _ => outcome.reject(env, frame, DropReason::Malformed),
        }
        None
    }

    /// Ends the groups before `group` on `lane` of span decoder `at`, whose coded frames are now known to be lost.
    /// Returns false if one of those groups must wait for more pieces.
    #[inline]
    fn end_earlier(
        &mut self,
        (env, codec): (&mut Env, &Codec),
        (at, lane): (usize, Lane),
        group: u32,
        hurried: bool,
        outcome: &mut Outcome,
    ) -> bool {
        for _ in 0..self.span_decoders[at].place(lane, group).unwrap_or(0) {
            let span_decoder = &self.span_decoders[at];
            if !(hurried || span_decoder.id().is_far() || span_decoder.is_ready(lane, false)) {
                return false;
            }
            self.end_without_coded(env, codec, (at, lane), outcome);
        }
        true
    }

    /// Releases the group of a `coded` frame. Returns the frame if the group must go on waiting.
    fn decode(
        &mut self,
        (env, codec): (&mut Env, &Codec),
        at: usize,
        coded: Coded,
        hurried: bool,
        outcome: &mut Outcome,
    ) -> Option<Frame> {
        let (piece, metadata) = (coded.piece, env.pool.metadata(&coded.frame));
        if !self.end_earlier((env, codec), (at, piece.lane), piece.group, hurried, outcome) {
            return Some(coded.frame);
        }
        let span_decoder = &mut self.span_decoders[at];

        if span_decoder.is_over(piece.lane, piece.group) {
            outcome.reject(env, coded.frame, DropReason::Undecodable);
        } else if span_decoder.place(piece.lane, piece.group).is_none()
            || !is_plausible(codec, &piece)
            || !span_decoder.fits_first(&piece)
        {
            outcome.reject(env, coded.frame, DropReason::Malformed);
        } else if hurried || span_decoder.is_ready(piece.lane, true) {
            let packets = span_decoder.release_first(
                (env, codec),
                (piece.lane, metadata),
                Some(coded),
                outcome,
            );
            self.record_delay(env, metadata, packets);
        } else {
            return Some(coded.frame);
        }
        None
    }

    #[inline]
    fn record_delay(&mut self, env: &Env, metadata: Metadata, packets: u64) {
        if packets > 0 && env.window.contains(&env.now) {
            self.delays.record_many((env.now - metadata.since).as_nanos(), packets);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held.level() == 0
    }

    /// Updates the held bytes and the ACK deadline. Call it after handing the decoder anything.
    #[inline]
    pub(crate) fn review(&mut self, env: &Env) {
        let lines = self.waiting.iter().map(|lane| self.lines[lane.index()].bytes).sum();
        let add = |(bytes, at): (u64, Time), span_decoder: &SpanDecoder| {
            (bytes + span_decoder.bytes, at.min(span_decoder.deadline()))
        };
        let (bytes, ack_at) = self.span_decoders.iter().fold((lines, Time::NEVER), add);
        self.ack_at = ack_at;
        if bytes != self.held.level() {
            self.held.set(env.now, &env.window, bytes);
        }
    }

    /// Returns when [`Self::advance_all`] must be called, if nothing arrives before.
    #[inline]
    pub(crate) fn overdue_at(&self) -> Time {
        self.waiting.iter().map(|lane| self.overdue_at[lane.index()]).fold(Time::NEVER, Time::min)
    }

    /// Returns when [`Self::poll_ack`] next has an ACK to send.
    #[inline]
    pub(crate) fn ack_at(&self) -> Time {
        self.ack_at
    }

    /// Returns an ACK that is due, with its source route. The ACK reports a lane as backed up if more than a burst of
    /// the bytes that are `charged` to the lane have left the decoder, and wait in the router's queues.
    pub(crate) fn poll_ack(
        &mut self,
        env: &Env,
        charged: impl Fn(Lane) -> u64,
        has_bystanders: bool,
    ) -> Option<(Message, SourceRoute)> {
        let own = |lane: Lane| self.lines[lane.index()].bytes.saturating_sub(self.allowance);
        let backed_up =
            || LaneSet::ALL.iter().filter(|&lane| charged(lane) > own(lane) + self.burst).collect();
        let ack = self.span_decoders.iter_mut().find_map(|span_decoder| {
            span_decoder.poll_ack(env.now, || (backed_up(), has_bystanders))
        });
        self.review(env);
        ack
    }

    pub(crate) fn stats(&self, env: &Env) -> DecoderStats {
        DecoderStats {
            held_bytes: self.held.distribution(env.now, &env.window),
            added_delay_ns: self.delays.distribution(),
        }
    }

    /// Returns the most bytes that the decoder has ever held.
    pub(crate) fn peak_bytes(&self) -> u64 {
        self.held.peak()
    }
}

fn patience(table: &PortCoding) -> Time {
    table.ends.iter().map(|end| end.patience * 2).max().unwrap_or_default()
}

/// Returns whether an encoder of this fabric could have made `piece`.
#[inline]
fn is_plausible(codec: &Codec, piece: &Piece) -> bool {
    let settings = codec.settings;
    piece.has_xor == (settings.drain != Drain::Detour)
        && (piece.has_xor || !piece.protected)
        && usize::from(piece.count) <= settings.group
        && piece.len <= codec.mtu
}
