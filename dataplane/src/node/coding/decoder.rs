//! The far end of a link: restores the groups of all spans that end there, and keeps each lane's order.
//!
//! A coded frame holds its group's place in the order. While the group waits for pieces, all that
//! comes behind it on its lane waits in a *line*. That holds at every router, so spans may overlap in
//! any way. A line waits only for the recovery lane, which never pauses.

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
use crate::measure::{Gauge, Recorder};
use crate::pool::{Frame, Metadata, Queue};

/// The frames of one lane that have come, and cannot go on yet.
#[derive(Default)]
struct Line {
    first: Option<Frame>,
    rest: Queue,
    bytes: u64,
}

pub(crate) struct Decoder {
    port: PortId,
    /// That of the link itself comes first.
    span_decoders: Vec<SpanDecoder>,
    lines: [Line; Lane::COUNT],
    /// The lanes whose line is not empty.
    waiting: LaneSet,
    allowance: u64,
    reserve: u64,
    /// The backlog in the router that its own bursts can explain. A line may leave all at once.
    burst: u64,
    /// Twice the longest that any of its paths has been able to take.
    patience: Time,
    /// When a line has waited for that long. Only a damaged frame leads to that, or a fault that also
    /// keeps the encoder's settlement away.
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
            held: Gauge::new(),
            delays: Recorder::coarse(),
        }
    }

    /// Follows a change in the paths. Nothing more is waited for on a span that is cut.
    pub(crate) fn install(
        &mut self,
        env: &mut Env,
        codec: &mut Codec,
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

    /// The lanes on which a plain packet must be [pushed](Self::push) too.
    #[inline]
    pub(crate) fn waiting(&self) -> LaneSet {
        self.waiting
    }

    /// Whether it can hold `len` more bytes on `lane` without their being charged to the link.
    #[inline]
    pub(crate) fn has_allowance(&self, lane: Lane, len: usize) -> bool {
        self.lines[lane.index()].bytes + len as u64 <= self.allowance
    }

    #[inline]
    fn find(&self, span: SpanId) -> Option<usize> {
        self.span_decoders.iter().position(|span_decoder| span_decoder.id() == span)
    }

    /// Whether all packets of the group of `piece` are known to have gone on.
    pub(crate) fn has_released(&self, piece: &Piece) -> bool {
        self.find(piece.span)
            .is_some_and(|at| self.span_decoders[at].has_released(piece.lane, piece.group))
    }

    /// Takes a frame that has come over the link on a class's lane, and has its receipt.
    #[inline]
    pub(crate) fn push(
        &mut self,
        env: &mut Env,
        codec: &mut Codec,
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
    pub(crate) fn on_probe(&mut self, span: SpanId, route: Route) {
        self.find(span).into_iter().for_each(|at| self.span_decoders[at].note_arrival(route));
    }

    /// Takes a recovery packet.
    #[inline]
    pub(crate) fn on_piece(
        &mut self,
        (env, codec): (&mut Env, &mut Codec),
        (route, piece): (Route, Piece),
        frame: Frame,
        outcome: &mut Outcome,
    ) {
        let Some(at) = self.find(piece.span).filter(|_| is_plausible(codec, &piece)) else {
            return outcome.reject(env, frame, DropReason::Malformed);
        };
        let span_decoder = &mut self.span_decoders[at];
        span_decoder.note_arrival(route);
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

    /// Gives up waiting for the pieces of each lane's groups before the given one.
    pub(crate) fn on_settle(
        &mut self,
        (env, codec): (&mut Env, &mut Codec),
        span: SpanId,
        settled: [u32; Lane::COUNT],
        outcome: &mut Outcome,
    ) {
        self.find(span).into_iter().for_each(|at| self.span_decoders[at].settle(settled));
        self.advance_all(env, codec, outcome);
    }

    /// Gives up waiting for any group, and releases what there is.
    pub(crate) fn flush(&mut self, env: &mut Env, codec: &mut Codec, outcome: &mut Outcome) {
        LaneSet::ALL.iter().for_each(|lane| self.advance(env, codec, lane, true, outcome));
        self.give_up(env, codec, |_| true, outcome);
    }

    /// Releases what there is of the groups of `span`, and counts its next from `first`.
    pub(crate) fn renumber(
        &mut self,
        (env, codec): (&mut Env, &mut Codec),
        (span, first): (SpanId, u32),
        outcome: &mut Outcome,
    ) {
        self.give_up(env, codec, |span_decoder| span_decoder.id() == span, outcome);
        self.find(span).into_iter().for_each(|at| self.span_decoders[at].renumber(first));
        self.advance_all(env, codec, outcome);
    }

    /// Ends all open groups of some inlets, whose coded frames have not come.
    fn give_up(
        &mut self,
        env: &mut Env,
        codec: &mut Codec,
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

    /// Ends the first group of an inlet and lane, whose coded frame is lost. On a single link, every
    /// later frame has said that it is later, so the group still has its place.
    fn end_without_coded(
        &mut self,
        env: &mut Env,
        codec: &mut Codec,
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

    /// Lets all go on that can.
    pub(crate) fn advance_all(&mut self, env: &mut Env, codec: &mut Codec, outcome: &mut Outcome) {
        LaneSet::ALL.iter().for_each(|lane| self.advance(env, codec, lane, false, outcome));
    }

    /// Lets the frames of one line go on, up to the first that must wait. None must if it is `hurried`.
    fn advance(
        &mut self,
        env: &mut Env,
        codec: &mut Codec,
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

    /// Deals with the first frame of a line, or gives it back to wait.
    #[inline]
    fn pass(
        &mut self,
        env: &mut Env,
        codec: &mut Codec,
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
        let inlet_of = |span, lane| {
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
                if let Some(at) = inlet_of(piece.span, piece.lane) =>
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
                if let Some(at) = inlet_of(span, lane) =>
            {
                self.end_earlier((env, codec), (at, lane), next_group, true, outcome);
                outcome.surplus.push(&mut env.pool, frame);
            }
            _ => outcome.reject(env, frame, DropReason::Malformed),
        }
        None
    }

    /// Ends the groups of an inlet and lane before `group`, whose coded frames are now known to be
    /// lost. False if one must wait for more pieces.
    #[inline]
    fn end_earlier(
        &mut self,
        (env, codec): (&mut Env, &mut Codec),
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

    /// Releases the group of a `coded` frame, or gives that back to wait.
    fn decode(
        &mut self,
        (env, codec): (&mut Env, &mut Codec),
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

    /// Must follow whatever it is handed.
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

    /// When [`Self::advance_all`] must be called, if nothing comes before.
    #[inline]
    pub(crate) fn overdue_at(&self) -> Time {
        self.waiting.iter().map(|lane| self.overdue_at[lane.index()]).fold(Time::NEVER, Time::min)
    }

    /// When [`Self::poll_ack`] has something.
    #[inline]
    pub(crate) fn ack_at(&self) -> Time {
        self.ack_at
    }

    /// An acknowledgement that is due. A lane is backed up if more than a burst of the bytes that are
    /// `charged` to it have left the decoder, and wait in the router's queues.
    pub(crate) fn poll_ack(
        &mut self,
        env: &Env,
        charged: impl Fn(Lane) -> u64,
    ) -> Option<(Message, SourceRoute)> {
        let own = |lane: Lane| self.lines[lane.index()].bytes.saturating_sub(self.allowance);
        let backed_up =
            || LaneSet::ALL.iter().filter(|&lane| charged(lane) > own(lane) + self.burst).collect();
        let ack = self
            .span_decoders
            .iter_mut()
            .find_map(|span_decoder| span_decoder.poll_ack(env.now, backed_up));
        self.review(env);
        ack
    }

    pub(crate) fn stats(&self, env: &Env) -> DecoderStats {
        DecoderStats {
            held_bytes: self.held.distribution(env.now, &env.window),
            added_delay_ns: self.delays.distribution(),
        }
    }

    /// The most that it has ever held.
    pub(crate) fn peak_bytes(&self) -> u64 {
        self.held.peak()
    }
}

fn patience(table: &PortCoding) -> Time {
    table.ends.iter().map(|end| end.patience * 2).max().unwrap_or_default()
}

/// Whether an encoder of this fabric could have made `piece`.
#[inline]
fn is_plausible(codec: &Codec, piece: &Piece) -> bool {
    let settings = codec.settings;
    (piece.drain, piece.protected) == (settings.drain, settings.protect)
        && usize::from(piece.count) <= settings.group
        && piece.len <= codec.mtu
}
