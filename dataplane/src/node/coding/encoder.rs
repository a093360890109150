//! The congested end of a link: decides which packets leave together, and makes their frames.

use super::onset::Onset;

use xorfabric_proto::settings::Drain;
use xorfabric_proto::spans::{DecodingPath, MAX_SPANS, PortCoding, RouterPort, SpanId};
use xorfabric_proto::table::{Coding, Common, PortTable};
use xorfabric_proto::wire::coding::{
    Ack, FOLLOWER_LEN, MAX_GROUP, MAX_OVERHEAD, MAX_SEGMENT, Message, Piece,
};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::int::HOP_LEN;
use xorfabric_proto::{HostId, Lane, LanePlan, LaneSet, PortId, Time};

use super::codec::{Codec, Frames, xor_frames};
use super::grouping::{self, Grouper, Price, members};
use super::last_hop::LastHop;
use super::span_encoder::{ControlMessage, SpanEncoder};
use super::stats::{Decline, EncoderStats};
use super::window::{Places, Window};
use super::{Env, wrap};
use crate::measure::Recorder;
use crate::pool::{Frame, Pool, Queue};

/// The fewest packets that grouping looks at, if the queue has that many.
const SHORTEST_WINDOW: usize = 8;

/// Recovery frames with their ports, in the order in which they must leave.
pub(crate) type Recovery = Vec<(PortId, Frame)>;

/// At least two packets of one queue, and the number of the span that they ride.
pub(crate) struct Group {
    pub(crate) places: Places,
    pub(crate) span: usize,
}

pub(crate) struct Encoder {
    lanes: LanePlan,
    /// Only these lanes ride far spans.
    lossless: LaneSet,
    span_encoders: Vec<SpanEncoder>,
    prices: [Price; MAX_SPANS],
    /// For each span, a bit for each earlier one whose paths are dearer and start on the same links.
    outdoes: [u8; MAX_SPANS],
    has_paths: bool,
    outruns_hosts: bool,
    window: Window,
    depth: usize,
    onset: Onset,
    last_hop: LastHop,
    deadline: Time,

    /// The encoder's statistics, except for the group sizes, which are in `sizes`.
    pub(super) counts: EncoderStats,
    pub(super) sizes: Recorder,
    /// The number of groups sent, including those of the warm-up.
    groups: u64,
}

impl Encoder {
    pub(crate) fn new(common: &Common, codec: &Codec, exit: RouterPort, port: &PortTable) -> Self {
        let (settings, spans) = (codec.settings, 0..port.coding.spans.len());
        // The window holds a whole number of groups, so that a long queue leaves in full groups.
        let depth = (settings.group * 2).max(SHORTEST_WINDOW.next_multiple_of(settings.group));
        let mut encoder = Self {
            lanes: common.lanes.clone(),
            lossless: common.lossless,
            span_encoders: spans
                .map(|span| SpanEncoder::new(SpanId::new(exit, span), settings))
                .collect(),
            prices: Default::default(),
            outdoes: Default::default(),
            has_paths: false,
            outruns_hosts: false,
            window: Window::with_capacity(depth),
            depth,
            onset: Onset::default(),
            last_hop: LastHop::new(port.buffers.xoff.get()),
            deadline: Time::NEVER,
            counts: EncoderStats::default(),
            sizes: Recorder::coarse(),
            groups: 0,
        };
        encoder.install(Time::ZERO, &port.coding, &[]);
        encoder
    }

    /// Installs new paths and hosts for the encoder's spans. Pieces on a path over a `failed` link count as lost.
    pub(crate) fn install(&mut self, now: Time, table: &PortCoding, failed: &[RouterPort]) {
        for ((span_encoder, span), price) in
            self.span_encoders.iter_mut().zip(&table.spans).zip(&mut self.prices)
        {
            span_encoder.install(now, span, failed);
            *price = span_encoder.price();
        }
        for (number, (span, outdoes)) in table.spans.iter().zip(&mut self.outdoes).enumerate() {
            let is_shared = |other: &DecodingPath| {
                span.paths.iter().any(|own| own.exits.first() == other.exits.first())
            };
            let is_outdone = |&other: &usize| {
                self.prices[other].per_byte > self.prices[number].per_byte
                    && table.spans[other].paths.iter().all(is_shared)
            };
            *outdoes = (0..number).filter(is_outdone).fold(0, |all, other| all | 1 << other);
        }
        self.has_paths = table.spans.iter().any(|span| !span.paths.is_empty());
        self.retune(table);
        self.update_deadline();
    }

    /// Starts no group on a far span until the next [`Self::install`].
    pub(crate) fn close_far_spans(&mut self) {
        self.span_encoders.iter_mut().for_each(SpanEncoder::close_if_far);
    }

    /// Forgets the groups of `span`, and numbers its next groups from `first`.
    pub(crate) fn renumber(&mut self, now: Time, span: SpanId, first: u32) {
        if let Some(span_encoder) = self.span_encoders.get_mut(usize::from(span.number)) {
            span_encoder.renumber(now, first);
            self.update_deadline();
        }
    }

    /// Applies a change to the link's rate.
    pub(crate) fn retune(&mut self, table: &PortCoding) {
        self.outruns_hosts = table.outruns_hosts;
        self.onset.bytes = table.onset.get();
    }

    /// Notes that a frame of `len` bytes leaves a queue that is not congested.
    #[inline]
    pub(crate) fn note_uncongested(&mut self, lane: Lane, len: usize) {
        self.last_hop.count_frame(lane, len);
        self.onset.note_short(lane);
    }

    /// Returns the group for the first packet of a congested `queue`, or `None` if that packet is to leave alone.
    /// `backlog` returns the bytes that wait on the recovery lane of a port, or `None` if the port's link has
    /// bystanders.
    #[inline]
    pub(crate) fn choose(
        &mut self,
        env: &Env,
        codec: &Codec,
        (lane, queue): (Lane, &Queue),
        mut backlog: impl FnMut(PortId) -> Option<u64>,
    ) -> Option<Group> {
        let is_long =
            codec.settings.is_greedy || self.onset.is_reached(env.now, lane, queue.bytes());
        if !self.has_paths || !is_long {
            let reason = if self.has_paths { Decline::ShortQueue } else { Decline::NoPath };
            self.counts.declined.add(reason);
            return None;
        }
        self.read_window(env, codec, lane, queue);
        let group = self.try_to_choose(env.now, codec, lane, &mut backlog);
        let places = group.as_ref().map_or(&[0][..], |group| &group.places);
        for (place, packet) in
            self.window.packets.iter().filter(|packet| places.contains(&packet.0))
        {
            self.last_hop.count((packet.host(), lane), packet.len, *place > 0);
        }
        if self.window.packets.is_empty() {
            self.last_hop.earn(queue.frames(&env.pool).next().map_or(0, |first| first.0.len()));
        }
        self.update_deadline();
        group.inspect_err(|&reason| self.counts.declined.add(reason)).ok()
    }

    fn try_to_choose(
        &mut self,
        now: Time,
        codec: &Codec,
        lane: Lane,
        mut backlog: impl FnMut(PortId) -> Option<u64>,
    ) -> Result<Group, Decline> {
        let (window, settings) = (&mut self.window, codec.settings);
        if window.packets.len() < 2 {
            return Err(Decline::NoPartner);
        } else if self.outruns_hosts && !self.last_hop.allows(window.packets[0].1.host(), lane) {
            return Err(Decline::LastHop);
        }

        // Find the largest group that each span has room for. The packets have yet to get their INT stamp.
        let (longest, head) = (window.longest() + HOP_LEN + MAX_OVERHEAD, &mut window.packets[0].1);
        let (mut sizes, mut reason) = ([0; MAX_SPANS], Decline::NoPath);
        let mut left = std::mem::take(&mut head.spans);
        while let Some(span) = left.checked_ilog2().map(|last| last as usize) {
            left &= !(1 << span);
            let span_encoder = &mut self.span_encoders[span];
            let (on_link, most) = match is_protected(settings, span_encoder) {
                true => (0, settings.group.min(MAX_GROUP)),
                false => (1, settings.group - 1),
            };
            let room = span_encoder.room(now, lane, (most, longest), &mut backlog);
            // When this span's paths are full, a longer way over the same links would only fill them more.
            if matches!(room, Err(Decline::NoRoom | Decline::OverBudget)) {
                left &= !self.outdoes[span];
            }
            match room {
                Ok(pieces) if pieces + on_link >= 2 => {
                    (sizes[span], head.spans) = (pieces + on_link, head.spans | 1 << span);
                }
                other => reason = reason.max(other.err().unwrap_or(Decline::OverBudget)),
            }
        }
        let group = match (head.spans, settings.drain) {
            (0, _) => return Err(reason),
            (1, _) if window.packets.iter().all(|own| own.1 == window.packets[0].1) => {
                Some(Group { places: window.segment(0, sizes[0]), span: 0 })
            }
            (_, Drain::Segment) => self.largest_segment(sizes),
            _ => self.least_wasteful_group(sizes),
        };
        group.filter(|group| group.places.len() >= 2).ok_or(Decline::NoPartner)
    }

    #[inline]
    fn read_window(&mut self, env: &Env, codec: &Codec, lane: Lane, queue: &Queue) {
        let routing_lane = self.lanes.routing_lane(lane).filter(|_| self.lossless.contains(lane));
        let stamp_len = codec.int.map_or(0, |int| int.hop_len());
        let span_encoders = &self.span_encoders[1..];
        self.window.read(
            (&env.pool, queue),
            (codec.settings.group, self.depth),
            |host: HostId, packet| {
                let can_ride = |span_encoder: &SpanEncoder| {
                    // A router inside the span can neither report an expired TTL nor refuse an INT stamp.
                    Some(span_encoder.lane()) == routing_lane
                        && span_encoder.carries(host)
                        && usize::from(packet.ttl()) >= span_encoder.hops()
                        && packet.total_len() + span_encoder.hops() * stamp_len <= codec.mtu
                };
                (1..).zip(span_encoders).fold(1, |spans, (span, span_encoder)| {
                    spans | u8::from(can_ride(span_encoder)) << span
                })
            },
        );
    }

    /// Returns the largest segment that a span with the shortest detour has room for.
    fn largest_segment(&self, sizes: [usize; MAX_SPANS]) -> Option<Group> {
        let spans = members(self.window.packets[0].1.spans.into());
        let segments =
            spans.map(|span| Group { places: self.window.segment(span, sizes[span]), span });
        segments.filter(|group| group.places.len() >= 2).min_by_key(|group| {
            (self.prices[group.span].per_byte, MAX_SEGMENT - group.places.len())
        })
    }

    fn least_wasteful_group(&self, sizes: [usize; MAX_SPANS]) -> Option<Group> {
        let packets = &self.window.packets[..self.window.packets.len().min(grouping::WINDOW)];
        let grouper = Grouper::new(packets.iter().map(|packet| packet.1), &self.prices);
        let set = grouper.first_group(sizes.into_iter().max()?);
        let span = grouper.span(set);
        Some(Group {
            places: members(set).take(sizes[span]).map(|at| packets[at].0).collect(),
            span,
        })
    }

    /// Prepares a frame that is not a piece of this link's own span. The frame is encapsulated as a follower if it
    /// could overtake a group, and otherwise stays as it is.
    #[inline]
    pub(crate) fn send_alone(&mut self, pool: &mut Pool, lane: Lane, frame: &Frame) {
        if let Some(next_group) =
            self.span_encoders.first().and_then(|near| near.next_if_any_open(lane))
        {
            let len = pool.len(frame) - TAGGED_LEN;
            wrap(pool, frame, lane, &Message::Follower { next_group, len }, &[]);
            self.counts.extra_byte_hops += FOLLOWER_LEN as i64;
        }
    }

    /// Encodes the `frames` of a group that has just been chosen. Returns the frame for the congested link, and adds
    /// the others to `recovery`. If the pool has no frame for a spare piece, that piece counts as lost.
    pub(crate) fn encode(
        &mut self,
        env: &mut Env,
        codec: &Codec,
        (lane, span): (Lane, usize),
        frames: &mut Frames,
        recovery: &mut Recovery,
    ) -> Option<Frame> {
        let (settings, count, span_encoder) =
            (codec.settings, frames.len(), &mut self.span_encoders[span]);
        let (protected, has_xor) =
            (is_protected(settings, span_encoder), settings.drain != Drain::Detour);
        let lens = || frames.iter().map(|frame| env.pool.len(frame));
        let (bytes, longest) = (lens().sum::<usize>(), lens().max().unwrap_or(0));
        // No XOR with a shorter packet makes the longest any longer.
        let coded =
            if protected { count } else { lens().position(|len| len == longest).unwrap_or(0) };
        frames.extend(protected.then(|| env.blank_frame(longest)).flatten());
        if let Some(sum) = frames.get(coded).filter(|_| has_xor) {
            xor_frames(&mut env.pool, sum, frames[..coded].iter().chain(&frames[coded + 1..]));
        }

        let on_paths = count - usize::from(!protected);
        let mut piece = Piece {
            span: span_encoder.id(),
            lane,
            group: span_encoder.begin(lane, on_paths),
            has_xor,
            protected,
            count: count as u8,
            stamped: false,
            marked: false,
            index: 0,
            len: 0,
        };
        let (mut direct, mut byte_hops) = (None, 0);
        let recovery_lane = self.lanes.recovery().unwrap_or_default();
        for (index, frame) in frames.drain(..).enumerate() {
            (piece.index, piece.len) = (index as u8, env.pool.len(&frame) - TAGGED_LEN);
            piece.stamped = index == coded && span > 0 && codec.int.is_some();
            if index == coded {
                wrap(
                    &mut env.pool,
                    &frame,
                    lane,
                    &Message::Coded(piece),
                    &span_encoder.source_route(lane),
                );
                byte_hops += env.pool.len(&frame) * span_encoder.hops();
                direct = Some(frame);
            } else {
                let (port, hops) = span_encoder.send_piece(env, &frame, recovery_lane, piece);
                byte_hops += env.pool.len(&frame) * hops;
                recovery.push((port, frame));
            }
        }

        self.counts.extra_byte_hops += byte_hops as i64 - (bytes * span_encoder.hops()) as i64;
        self.counts.padding_bytes += (count * longest - bytes) as u64;
        self.groups += 1;
        self.onset.note_group(env.now, lane, settings.retry);
        self.counts.far_groups += u64::from(span > 0);
        env.counters.coded_packets += u64::from(has_xor);
        env.counters.recovery_packets += on_paths as u64;
        if env.window.contains(&env.now) {
            self.sizes.record(count as u64);
        }
        direct
            .iter()
            .filter(|_| span > 0)
            .for_each(|frame| self.send_alone(&mut env.pool, lane, frame));
        self.update_deadline();
        direct
    }

    pub(crate) fn on_ack(&mut self, now: Time, span: SpanId, ack: &Ack) {
        if let Some(span_encoder) = self.span_encoders.get_mut(usize::from(span.number)) {
            span_encoder.on_ack(now, ack);
            self.update_deadline();
        }
    }

    /// Returns when [`Self::poll`] may next have a control message.
    #[inline]
    pub(crate) fn deadline(&self) -> Time {
        self.deadline
    }

    /// Returns a control message that is due, if any.
    pub(crate) fn poll(&mut self, now: Time) -> Option<ControlMessage> {
        let control_message =
            self.span_encoders.iter_mut().find_map(|span_encoder| span_encoder.poll(now));
        self.update_deadline();
        control_message
    }

    #[inline]
    fn update_deadline(&mut self) {
        self.deadline =
            self.span_encoders.iter().map(SpanEncoder::deadline).fold(Time::NEVER, Time::min);
    }

    pub(crate) fn groups(&self) -> u64 {
        self.groups
    }

    pub(crate) fn stats(&self) -> EncoderStats {
        EncoderStats { group_packets: self.sizes.distribution(), ..self.counts }
    }
}

/// Returns whether the next group of a span has a piece to spare. Without one, a lost piece takes other packets with it.
#[inline]
fn is_protected(settings: Coding, span_encoder: &SpanEncoder) -> bool {
    settings.protect || span_encoder.is_lossy() && settings.drain != Drain::Detour
}
