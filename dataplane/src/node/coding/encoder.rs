//! The congested end of a link: makes groups, and tracks them until the decoder has released them.

use std::collections::VecDeque;

use smallvec::SmallVec;
use xorfabric_proto::settings::Drain;
use xorfabric_proto::table::{self, Common, PortTable};
use xorfabric_proto::wire::coding::{Ack, MAX_GROUP, Message, Piece, Route};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::{Lane, LaneSet, PortId, RouterId, Time, build};

use super::path::{Owner, Path};
use super::{Env, precedes, wrap, xor_packets};
use crate::pool::{Frame, Pool};

/// Room for one recovery packet on a decoding path.
pub(crate) struct Ticket(PortId, Route);

/// Consecutive packets of one queue that all take decoding paths.
pub(crate) type Members = SmallVec<[(Frame, Ticket); MAX_GROUP]>;
/// Recovery frames with their ports, in the order in which they must leave.
pub(crate) type Recovery = SmallVec<[(PortId, Frame); MAX_GROUP]>;

/// Consecutive packets of one queue, each with its position.
pub(crate) struct Group {
    /// It takes the congested link, which an XOR with any shorter packet does not make longer.
    longest: (u8, Frame),
    others: SmallVec<[(u8, Frame, Ticket); MAX_GROUP]>,
}

impl Group {
    pub(crate) fn new(first: Frame) -> Self {
        Self { longest: (0, first), others: SmallVec::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.others.len() + 1
    }

    /// The length of the longest frame.
    pub(crate) fn longest(&self, pool: &Pool) -> usize {
        pool.len(&self.longest.1)
    }

    /// Adds the next packet. The ticket is for it or for the longest so far, whichever is shorter.
    pub(crate) fn add(&mut self, pool: &Pool, frame: Frame, ticket: Ticket) {
        let mut shorter = (self.len() as u8, frame);
        if pool.len(&shorter.1) > self.longest(pool) {
            std::mem::swap(&mut shorter, &mut self.longest);
        }
        self.others.push((shorter.0, shorter.1, ticket));
    }
}

/// The groups of one lane, whose numbers run `released <= settled <= next`.
#[derive(Default)]
struct Groups {
    next: u32,
    /// For each group from `settled` on, its pieces that may still be on a path.
    under_way: VecDeque<u8>,
    released: u32,
}

impl Groups {
    /// No more will reach the decoder of the groups before this one.
    fn settled(&self) -> u32 {
        self.next.wrapping_sub(self.under_way.len() as u32)
    }

    fn settle_piece(&mut self, group: u32) {
        let position = group.wrapping_sub(self.settled()) as usize;
        self.under_way[position] -= 1;
        while self.under_way.pop_front_if(|pieces| *pieces == 0).is_some() {}
    }
}

pub(crate) struct Encoder {
    origin: (RouterId, PortId),
    xor: bool,
    recovery_lane: Lane,
    max_groups: usize,
    paths: Vec<Path>,
    lanes: [Groups; Lane::COUNT],
    /// What the last acknowledgement said.
    backed_up: LaneSet,
    /// What the last settlement said.
    announced: [u32; Lane::COUNT],
    settle_at: Time,
    settle_every: Time,
    deadline: Time,
}

impl Encoder {
    pub(crate) fn new(
        common: &Common,
        settings: table::Coding,
        origin: (RouterId, PortId),
        port: &PortTable,
    ) -> Self {
        let round_trip = port.link.frame_time(common.max_frame()) + port.link.delay * 2;
        let path = |&table| Path::new(table, settings.budget, round_trip, port.max_groups);
        let mut lanes: [Groups; Lane::COUNT] = Default::default();
        for lane in common.lanes.data().iter().filter(|_| !port.paths.is_empty()) {
            lanes[lane.index()].under_way.reserve(port.max_groups);
        }
        Self {
            origin,
            xor: settings.drain == Drain::Xor,
            recovery_lane: common.lanes.recovery().unwrap_or_default(),
            max_groups: port.max_groups,
            paths: port.paths.iter().map(path).collect(),
            lanes,
            backed_up: LaneSet::EMPTY,
            announced: [0; Lane::COUNT],
            settle_at: Time::NEVER,
            settle_every: settings.budget + round_trip,
            deadline: Time::NEVER,
        }
    }

    /// Finds room for a recovery frame of `len` bytes of the next group of `lane`, on the path that
    /// adds the least delay. The ticket must go into that group.
    pub(crate) fn reserve(&mut self, now: Time, lane: Lane, len: usize) -> Option<Ticket> {
        let groups = &self.lanes[lane.index()];
        let open = groups.under_way.len().max(groups.next.wrapping_sub(groups.released) as usize);
        if open >= self.max_groups {
            return None;
        } else if self.backed_up.contains(lane) {
            // The congestion has its root further on. The answer to a probe says when that is over.
            self.paths.iter_mut().for_each(|path| path.ask_for_news(now));
            self.update_deadline();
            return None;
        }
        let offers = self.paths.iter_mut().filter_map(|path| Some((path.offer(now, len)?, path)));
        let best = offers.min_by_key(|offer| offer.0).map(|offer| offer.1);
        let ticket = best.map(|path| Ticket(path.port(), path.send(now, len, (lane, groups.next))));
        self.update_deadline();
        ticket
    }

    /// The frame for a packet that goes uncoded. It stays plain unless it could overtake a group.
    #[inline]
    pub(crate) fn send_alone(&self, pool: &mut Pool, lane: Lane, frame: Frame) -> Frame {
        let Groups { next, released, .. } = self.lanes[lane.index()];
        if released != next {
            let len = pool.len(&frame) - TAGGED_LEN;
            wrap(pool, &frame, lane, &Message::Follower { next_group: next, len });
        }
        frame
    }

    /// The frame for the congested link, and the recovery frames with their ports.
    pub(crate) fn encode(&mut self, env: &mut Env, lane: Lane, group: Group) -> (Frame, Recovery) {
        let count = group.len() as u8;
        let Group { longest: (position, direct), others } = group;
        if others.is_empty() {
            return (self.send_alone(&mut env.pool, lane, direct), SmallVec::new());
        }
        let mut piece = self.begin(env, lane, count, false);
        piece.index = position;
        let others = others.into_iter().map(|(index, frame, ticket)| (index, (frame, ticket)));
        let recovery = self.finish(&mut env.pool, (piece, Some(&direct)), others);
        (direct, recovery)
    }

    /// The same for a group whose XOR is to spare. If there is no frame for that, it counts as lost.
    pub(crate) fn encode_protected(
        &mut self,
        env: &mut Env,
        lane: Lane,
        mut members: Members,
    ) -> (Option<Frame>, Recovery) {
        if members.len() == 1
            && let Some((frame, Ticket(port, _))) = members.pop()
        {
            self.paths.iter_mut().filter(|path| path.port() == port).for_each(Path::take_back);
            return (Some(self.send_alone(&mut env.pool, lane, frame)), Recovery::new());
        }
        let piece = self.begin(env, lane, members.len() as u8, true);
        let longest = members.iter().map(|member| env.pool.len(&member.0)).max();
        let sum = longest.and_then(|len| env.blank_frame(len));
        let recovery = self.finish(&mut env.pool, (piece, sum.as_ref()), (0..).zip(members));
        (sum, recovery)
    }

    /// Opens the next group of `lane`, and gives what its pieces have in common.
    fn begin(&mut self, env: &mut Env, lane: Lane, count: u8, protected: bool) -> Piece {
        let (groups, on_paths) = (&mut self.lanes[lane.index()], count - u8::from(!protected));
        let group = groups.next;
        groups.next = group.wrapping_add(1);
        groups.under_way.push_back(on_paths);
        env.counters.coded_packets += u64::from(self.xor);
        env.counters.recovery_packets += u64::from(on_paths);
        build!(Piece { origin: self.origin, lane, group, xor: self.xor, protected, count })
    }

    /// XORs the `others` into the frame for the congested link, which is this `piece`, and gives all
    /// their headers.
    fn finish(
        &self,
        pool: &mut Pool,
        (piece, direct): (Piece, Option<&Frame>),
        others: impl Iterator<Item = (u8, (Frame, Ticket))>,
    ) -> Recovery {
        let of = |pool: &Pool, index, frame: &Frame| {
            let mut own = piece;
            (own.index, own.len) = (index, pool.len(frame) - TAGGED_LEN);
            own
        };
        let recovery = others.map(|(index, (frame, Ticket(port, route)))| {
            direct.filter(|_| self.xor).into_iter().for_each(|sum| xor_packets(pool, sum, &frame));
            let message = Message::Recovery(route, of(pool, index, &frame));
            wrap(pool, &frame, self.recovery_lane, &message);
            (port, frame)
        });
        let recovery = recovery.collect();
        if let Some(direct) = direct {
            let message = Message::Coded(of(pool, piece.index, direct));
            wrap(pool, direct, piece.lane, &message);
        }
        recovery
    }

    pub(crate) fn handle_ack(&mut self, now: Time, ack: &Ack) {
        self.backed_up = ack.backed_up;
        for (path, &news) in self.paths.iter_mut().zip(&ack.paths) {
            path.handle_ack(now, news, settle_in(&mut self.lanes));
        }
        for (groups, &released) in self.lanes.iter_mut().zip(&ack.released) {
            if precedes(groups.released, released) && !precedes(groups.next, released) {
                groups.released = released;
            }
        }
        self.plan_settlement(now);
    }

    /// Takes all that is on a `path` to be lost. It is used again once it has answered a probe.
    pub(crate) fn give_up_path(&mut self, now: Time, path: usize) {
        self.paths[path].give_up(settle_in(&mut self.lanes));
        self.plan_settlement(now);
    }

    /// When [`Self::poll_probe`] or [`Self::poll_settle`] has something.
    #[inline]
    pub(crate) fn deadline(&self) -> Time {
        self.deadline
    }

    /// A probe that is due, and the port by which it leaves.
    pub(crate) fn poll_probe(&mut self, now: Time) -> Option<(PortId, Route)> {
        let lanes = &mut self.lanes;
        let mut paths = self.paths.iter_mut();
        let probe =
            paths.find_map(|path| Some((path.port(), path.poll_probe(now, settle_in(lanes))?)))?;
        self.plan_settlement(now);
        Some(probe)
    }

    /// The settlement to send over the congested link, if one is due. It follows every coded frame
    /// that it speaks of, so the decoder knows that those too have arrived or are lost.
    pub(crate) fn poll_settle(&mut self, now: Time) -> Option<[u32; Lane::COUNT]> {
        (self.settle_at <= now).then(|| {
            self.announced = self.lanes.each_ref().map(Groups::settled);
            self.settle_at = now + self.settle_every;
            self.update_deadline();
            self.announced
        })
    }

    /// A decoder that still holds a settled group waits for a piece that is lost, and must be told:
    /// at once, and then again until it has answered.
    fn plan_settlement(&mut self, now: Time) {
        let mut waiting = (self.lanes.iter().zip(self.announced))
            .filter(|(groups, _)| precedes(groups.released, groups.settled()))
            .peekable();
        if waiting.peek().is_none() {
            self.settle_at = Time::NEVER;
        } else if self.settle_at == Time::NEVER
            || waiting.any(|(groups, announced)| !precedes(groups.released, announced))
        {
            self.settle_at = now;
        }
        self.update_deadline();
    }

    fn update_deadline(&mut self) {
        self.deadline = self.paths.iter().map(Path::deadline).fold(self.settle_at, Time::min);
    }
}

fn settle_in(lanes: &mut [Groups; Lane::COUNT]) -> impl FnMut(Owner) {
    |(lane, group)| lanes[lane.index()].settle_piece(group)
}
