//! The start of one span: spreads pieces over its paths, and tracks each group until its decoder has
//! released it.

use std::collections::VecDeque;

use xorfabric_proto::spans::{DecodingPath, HostSet, RouterPort, Span, SpanId};
use xorfabric_proto::table::Coding;
use xorfabric_proto::wire::coding::{Ack, MAX_TURNS, Message, Piece, Route, Turn};
use xorfabric_proto::{HostId, Lane, PortId, Time};

use super::grouping::Price;
use super::path::{Owner, Path};
use super::stats::Decline;
use super::{Env, SourceRoute, claim, precedes, wrap};
use crate::pool::Frame;

/// A far span that has lost a coded frame is not used for this many RTTs.
const SHUNNED_FOR: u64 = 256;
/// The RTTs before the first marker, and the most RTTs between two markers.
const MARKER_WAITS: [u64; 2] = [4, 256];

/// After a loss, this many groups have a piece to spare.
const PROTECTED_GROUPS: u32 = 1 << 16;
/// A span whose decoder has reported bystanders is left alone for this many RTTs.
const SPARED_FOR: u64 = 16;

/// An ACK that is more than this many groups behind is from before the span was renumbered, and is ignored.
const FOREIGN: u32 = 1 << 16;

/// A coding message that carries no packet, with its source route.
pub(crate) enum ControlMessage {
    /// A probe of a decoding path. It leaves by this port, on the recovery lane.
    Probe(PortId, Message, SourceRoute),
    /// A settlement. It takes the span, ahead of all lanes.
    Settle(Message, SourceRoute),
    /// A marker. It takes the span, behind all frames that are queued on this lane.
    Marker(Lane, Message, SourceRoute),
}

/// The groups of one lane.
#[derive(Default)]
struct Groups {
    next: u32,
    /// No more pieces will arrive by the paths for the groups before this number.
    settled: u32,
    released: u32,
    /// The latest groups, back to the first that is not both settled and released. Each entry has the number of pieces
    /// that may still be on a path, and the bytes of all pieces that took a path.
    open: VecDeque<(u8, u32)>,
}

impl Groups {
    fn entry(&mut self, group: u32) -> Option<&mut (u8, u32)> {
        let first = self.next.wrapping_sub(self.open.len() as u32);
        self.open.get_mut(group.wrapping_sub(first) as usize)
    }

    fn settle_piece(&mut self, group: u32) {
        self.entry(group).into_iter().for_each(|entry| entry.0 -= 1);
        while self.entry(self.settled).is_some_and(|entry| entry.0 == 0) {
            self.settled = self.settled.wrapping_add(1);
        }
        self.forget();
    }

    /// Marks the groups before `group` as released, and returns the bytes that this frees at the decoder.
    fn release_before(&mut self, group: u32) -> u64 {
        let mut bytes = 0;
        while precedes(self.released, group) && self.released != self.next {
            bytes += self.entry(self.released).map_or(0, |entry| u64::from(entry.1));
            self.released = self.released.wrapping_add(1);
        }
        self.forget();
        bytes
    }

    fn forget(&mut self) {
        let open = self.next.wrapping_sub(self.settled).max(self.next.wrapping_sub(self.released));
        self.open.drain(..self.open.len() - open as usize);
    }

    /// Returns whether the decoder still holds a settled group, for which it need not wait.
    fn is_waiting(&self) -> bool {
        precedes(self.released, self.settled)
    }
}

pub(super) struct SpanEncoder {
    id: SpanId,
    /// The span's table, without its paths, which are in `paths`.
    table: Span,
    budget: Time,
    retry: Time,
    paths: Vec<Path>,

    lanes: [Groups; Lane::COUNT],
    /// The bytes of `table.room` that are taken.
    unreleased: u64,
    last_ack: Ack,
    shunned_until: Time,
    spared_until: Time,
    /// The number of groups that are still to be protected, since a frame was lost.
    to_protect: u32,

    /// The group numbers that the last settlement announced, one for each lane.
    announced: [u32; Lane::COUNT],
    settle_at: Time,
    /// When the next marker is due. `mark_wait` is the RTTs between markers, and `marked` the lane of the last one.
    mark_at: Time,
    mark_wait: u64,
    marked: usize,
    deadline: Time,
}

impl SpanEncoder {
    /// Creates a span encoder that has no path until [`Self::install`] is called.
    pub(super) fn new(id: SpanId, settings: Coding) -> Self {
        Self {
            id,
            table: Span::default(),
            budget: settings.budget,
            retry: settings.retry,
            paths: Vec::new(),

            lanes: Default::default(),
            unreleased: 0,
            last_ack: Ack::default(),
            shunned_until: Time::ZERO,
            spared_until: Time::ZERO,
            to_protect: 0,
            announced: [0; Lane::COUNT],
            settle_at: Time::NEVER,
            mark_at: Time::NEVER,
            mark_wait: 0,
            marked: 0,
            deadline: Time::NEVER,
        }
    }

    /// Installs a new table for the span. A path that stays keeps its number and all that is known of it.
    pub(super) fn install(&mut self, now: Time, span: &Span, failed: &[RouterPort]) {
        self.table = span.clone();
        let mut new = std::mem::take(&mut self.table.paths);
        let blank = || Path::new([self.budget, self.retry], span.rtt, span.max_groups);
        self.paths.resize_with(self.paths.len().max(new.len()), blank);
        let mut own =
            |path: &Path| Some(new.remove(new.iter().position(|new| new.exits == path.exits())?));
        let kept: Vec<_> = self.paths.iter().map(&mut own).collect();
        let mut new = new.into_iter();
        for (path, kept) in self.paths.iter_mut().zip(kept) {
            if path.exits().iter().any(|exit| failed.binary_search(exit).is_ok()) {
                path.give_up(settle_in(&mut self.lanes));
            }
            path.replace(kept.or_else(|| new.next()).unwrap_or_else(DecodingPath::default));
        }
        self.plan_settlement(now);
    }

    /// Forgets all groups, and restarts the group numbers and each path's sequence numbers from `first`.
    pub(super) fn renumber(&mut self, now: Time, first: u32) {
        self.paths.iter_mut().for_each(|path| path.renumber(first));
        for groups in &mut self.lanes {
            groups.open.clear();
            (groups.next, groups.settled, groups.released) = (first, first, first);
        }
        (self.unreleased, self.last_ack, self.announced) =
            (0, Ack::default(), [first; Lane::COUNT]);
        self.plan_settlement(now);
    }

    pub(super) fn close_if_far(&mut self) {
        self.table.hosts = HostSet::default();
    }

    pub(super) fn id(&self) -> SpanId {
        self.id
    }

    /// Returns the number of links in the span.
    #[inline]
    pub(super) fn hops(&self) -> usize {
        self.table.onward.len() + 1
    }

    /// Returns the routing lane of a far span.
    #[inline]
    pub(super) fn lane(&self) -> usize {
        self.table.lane.into()
    }

    /// Returns whether packets to `host` can ride this span, if it is a far span.
    #[inline]
    pub(super) fn carries(&self, host: HostId) -> bool {
        self.table.hosts.contains(host)
    }

    /// Returns the source route of a frame that takes the span and starts on `lane`.
    #[inline]
    pub(super) fn source_route(&self, lane: Lane) -> SourceRoute {
        let first_lane = lane.index() + Lane::COUNT - self.lane();
        let turn = |&(exit, lane): &(RouterPort, u8)| {
            Turn::new(exit.1, Lane::new(first_lane + usize::from(lane)))
        };
        self.table.onward.iter().map(turn).collect()
    }

    /// Returns the waste of a recovery packet on the span's shortest path. A span without a path costs the most.
    pub(super) fn price(&self) -> Price {
        let hops = self.paths.iter().filter_map(Path::planned_hops).min().unwrap_or(MAX_TURNS * 2);
        let header = Message::Recovery(Route::default(), Piece::default()).header_len(hops - 1);
        Price {
            per_byte: hops.saturating_sub(self.hops()) as u32,
            per_piece: (header * hops) as u32,
        }
    }

    /// Returns whether the span or one of its paths has lately lost a frame.
    #[inline]
    pub(super) fn is_lossy(&self) -> bool {
        self.to_protect > 0
    }

    /// Returns the number of the next group of `lane`, if the decoder may still hold an earlier one.
    #[inline]
    pub(super) fn next_if_any_open(&self, lane: Lane) -> Option<u32> {
        let Groups { next, released, .. } = self.lanes[lane.index()];
        (released != next).then_some(next)
    }

    /// Returns how many recovery frames of `len` bytes the next group of `lane` may have, from 1 to `most`, so that it
    /// still decodes within the budget. Paths that can take none are probed. `backlog` returns the bytes that wait on
    /// the recovery lane of a port, or `None` if the port's link has bystanders.
    pub(super) fn room(
        &mut self,
        now: Time,
        lane: Lane,
        (most, len): (usize, usize),
        mut backlog: impl FnMut(PortId) -> Option<u64>,
    ) -> Result<usize, Decline> {
        let fitting = (self.table.room.get().saturating_sub(self.unreleased) / len as u64) as usize;
        let (mut pieces, mut reason) = (0, Decline::NoPath);
        if now < self.shunned_until {
            return Err(reason);
        } else if now < self.spared_until {
            return Err(Decline::Bystanders);
        } else if self.last_ack.backed_up.contains(lane) || self.last_ack.has_bystanders {
            // The congestion has its root further on. The ACK of a probe will show when it has ended.
            let usable = self.paths.iter_mut().filter(|path| backlog(path.port()).is_some());
            usable.for_each(|path| path.ask_for_ack(now));
            reason =
                if self.last_ack.has_bystanders { Decline::Bystanders } else { Decline::BackedUp };
        } else if self.lanes[lane.index()].open.len() >= self.table.max_groups
            || fitting == 0 && self.unreleased > 0
        {
            return Err(Decline::NoRoom);
        } else {
            for path in &mut self.paths {
                match path.room(now, len, backlog(path.port())) {
                    Ok(room) => pieces += room,
                    Err(own) => reason = reason.max(own),
                }
            }
        }
        self.update_deadline();
        Some(pieces.min(fitting).min(most)).filter(|&pieces| pieces > 0).ok_or(reason)
    }

    /// Opens the next group of `lane`, and returns its number. `pieces` is how many of its pieces take paths.
    pub(super) fn begin(&mut self, lane: Lane, pieces: usize) -> u32 {
        self.to_protect = self.to_protect.saturating_sub(1);
        let groups = &mut self.lanes[lane.index()];
        claim(&mut groups.open, self.table.max_groups);
        groups.open.push_back((pieces as u8, 0));
        let group = groups.next;
        groups.next = group.wrapping_add(1);
        group
    }

    /// Makes a recovery packet of a `piece` for which there is [room](Self::room), on the path that adds the least
    /// delay. Returns that path's port and its number of links.
    pub(super) fn send_piece(
        &mut self,
        env: &mut Env,
        frame: &Frame,
        lane: Lane,
        piece: Piece,
    ) -> (PortId, usize) {
        let now = env.now;
        let quickest = (0..self.paths.len()).min_by_key(|&path| self.paths[path].delay());
        let (number, groups) = (quickest.unwrap_or(0), &mut self.lanes[piece.lane.index()]);
        let path = &mut self.paths[number];
        let len = env.pool.len(frame)
            + Message::Recovery(Route::default(), piece).header_len(path.source_route().len());
        let route = path.send(now, number, len, (piece.lane, piece.group));
        wrap(&mut env.pool, frame, lane, &Message::Recovery(route, piece), path.source_route());
        groups.open.back_mut().into_iter().for_each(|entry| entry.1 += len as u32);
        self.unreleased += len as u64;
        self.deadline = self.deadline.min(path.deadline());
        (path.port(), path.exits().len())
    }

    pub(super) fn on_ack(&mut self, now: Time, ack: &Ack) {
        if self.lanes[0].next.wrapping_sub(ack.released[0]) > FOREIGN {
            return;
        } else if ack.orphans != self.last_ack.orphans {
            self.shunned_until = now + self.rtt() * SHUNNED_FOR;
        }
        if ack.losses != self.last_ack.losses {
            self.to_protect = PROTECTED_GROUPS;
        }
        if ack.has_bystanders {
            self.spared_until = now + self.rtt() * SPARED_FOR;
        }
        for (path, &ack_of_path) in self.paths.iter_mut().zip(&ack.paths) {
            path.on_ack(now, ack_of_path, settle_in(&mut self.lanes));
        }
        for (groups, &released) in self.lanes.iter_mut().zip(&ack.released) {
            if groups.released != released {
                self.unreleased -= groups.release_before(released);
                self.mark_at = Time::NEVER;
            }
        }
        self.last_ack = *ack;
        self.plan_settlement(now);
    }

    fn rtt(&self) -> Time {
        self.retry + self.table.rtt
    }

    /// Returns when [`Self::poll`] may next have a control message.
    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.deadline
    }

    /// Returns a control message that is due, if any.
    pub(super) fn poll(&mut self, now: Time) -> Option<ControlMessage> {
        if now < self.deadline {
            return None;
        }
        let control_message = self
            .poll_probe(now)
            .or_else(|| self.poll_settle(now))
            .or_else(|| self.poll_marker(now));
        self.update_deadline();
        control_message
    }

    fn poll_probe(&mut self, now: Time) -> Option<ControlMessage> {
        let (lanes, id) = (&mut self.lanes, self.id);
        let probe = self.paths.iter_mut().enumerate().find_map(|(number, path)| {
            let route = path.poll_probe(now, number, settle_in(lanes))?;
            Some(ControlMessage::Probe(
                path.port(),
                Message::Probe(route, id),
                path.source_route().into(),
            ))
        });
        self.plan_settlement(now);
        probe
    }

    /// Returns the settlement that is due, if any. Over a single link it follows every coded frame that it covers, so
    /// the decoder knows that those frames too have arrived or are lost.
    fn poll_settle(&mut self, now: Time) -> Option<ControlMessage> {
        (self.settle_at <= now).then(|| {
            self.announced = self.lanes.each_ref().map(|groups| groups.settled);
            self.settle_at = now + self.rtt();
            ControlMessage::Settle(
                Message::Settle(self.id, self.announced),
                self.source_route(Lane::default()),
            )
        })
    }

    /// Returns the marker that is due, if any. On a far span a settlement overtakes coded frames, so only a marker can
    /// show that the last coded frame is lost.
    fn poll_marker(&mut self, now: Time) -> Option<ControlMessage> {
        if now < self.mark_at {
            return None;
        }
        self.mark_wait = (self.mark_wait * 2).min(MARKER_WAITS[1]);
        self.mark_at = now + self.rtt() * self.mark_wait;
        let mut lanes = (1..=Lane::COUNT).map(|step| Lane::new(self.marked + step));
        let lane = lanes.find(|lane| self.lanes[lane.index()].is_waiting())?;
        self.marked = lane.index();
        Some(ControlMessage::Marker(
            lane,
            Message::Marker(self.id, lane, self.lanes[lane.index()].next),
            self.source_route(lane),
        ))
    }

    /// Schedules settlements and markers. A decoder that still holds a settled group may be waiting for a lost piece,
    /// so it is told at once, and then again until its ACK shows the group released.
    fn plan_settlement(&mut self, now: Time) {
        let mut waiting =
            self.lanes.iter().zip(self.announced).filter(|lane| lane.0.is_waiting()).peekable();
        if waiting.peek().is_none() || self.table.is_cut {
            (self.settle_at, self.mark_at) = (Time::NEVER, Time::NEVER);
            return self.update_deadline();
        }
        if self.settle_at == Time::NEVER
            || waiting.any(|(groups, announced)| !precedes(groups.released, announced))
        {
            self.settle_at = now;
        }
        if self.id.is_far() && self.mark_at == Time::NEVER {
            self.mark_wait = MARKER_WAITS[0];
            self.mark_at = now + self.rtt() * self.mark_wait;
        }
        self.update_deadline();
    }

    #[inline]
    fn update_deadline(&mut self) {
        let own = self.settle_at.min(self.mark_at);
        self.deadline = self.paths.iter().map(Path::deadline).fold(own, Time::min);
    }
}

fn settle_in(lanes: &mut [Groups; Lane::COUNT]) -> impl FnMut(Owner) {
    |(lane, group)| lanes[lane.index()].settle_piece(group)
}
