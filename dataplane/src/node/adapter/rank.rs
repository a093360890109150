//! An adapter's part of an in-network collective: it sends its chunks within a window, and checks each total.
//!
//! Each round is one flow, which ends when the rank has all totals. Totals come back in the order of their chunks, so
//! one that overtakes shows a loss. A timer finds the other losses.

use std::collections::VecDeque;

use xorfabric_proto::overlay::Membership;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::reduction::{HEADERS_LEN, Header, Kind, Vector};
use xorfabric_proto::{Lane, NodeId, PortId, Time};

use crate::node::transport::{FlowCounts, FlowSpec};
use crate::node::{Env, tag_packet};
use crate::pool::{Frame, Metadata, Queue};

/// The timeout doubles while nothing comes back, up to this many times.
const MOST_BACKOFFS: u32 = 6;

/// A chunk that has been sent.
#[derive(Clone, Copy)]
struct Sent {
    first_at: Time,
    last_at: Time,
    has_total: bool,
}

/// What a total has meant for the rank.
pub(super) enum Progress {
    /// Nothing: it had come before, or was not asked for.
    None,
    Corrupt,
    /// The total has so many IP bytes, and its chunk was first sent at that time.
    Accepted(u64, Time),
}

pub(super) struct Rank {
    pub(super) membership: Membership,
    /// The adapter and its router.
    ends: [NodeId; 2],
    own: Vector,
    total: Vector,
    /// The flow of the latest round, its lane, and the numbers of its chunks. After it has ended, a new tree may still ask
    /// for them.
    pub(super) round: Option<FlowSpec>,
    lane: Lane,
    chunks: std::ops::Range<u64>,
    /// The first chunk whose total is missing, and an entry for each that has been sent from there on.
    oldest: u64,
    sent: VecDeque<Sent>,
    /// The time from sending a chunk until its total is back, smoothed.
    rtt: Time,
    backoffs: u32,
    is_stopped: bool,
    pub(super) timeout_at: Time,
    /// The chunks that are to be sent again.
    pub(super) repeats: Queue,
}

impl Rank {
    pub(super) fn new(membership: Membership, ends: [NodeId; 2]) -> Self {
        let Membership { group, rank } = membership;
        Self {
            membership,
            ends,
            own: Vector::of_rank(&group, rank),
            total: Vector::total(&group),
            round: None,
            lane: Lane::default(),
            chunks: 0..0,
            oldest: 0,
            sent: VecDeque::new(),
            rtt: group.rtt,
            backoffs: 0,
            is_stopped: false,
            timeout_at: Time::NEVER,
            repeats: Queue::default(),
        }
    }

    /// Starts the next round. All ranks have ended the one before.
    pub(super) fn start(&mut self, spec: FlowSpec, lane: Lane) {
        let count = spec.bytes.div_ceil(chunk_len(&spec));
        (self.round, self.lane) = (Some(spec), lane);
        self.chunks = self.chunks.end..self.chunks.end + count;
        self.oldest = self.chunks.start;
        self.sent.clear();
        self.is_stopped = false;
    }

    /// Sends no more chunks of this round but those that a router asks for. Totals that are under way still count.
    pub(super) fn stop(&mut self) {
        self.timeout_at = Time::NEVER;
        self.is_stopped = true;
    }

    fn next(&self) -> u64 {
        self.oldest + self.sent.len() as u64
    }

    pub(super) fn is_done(&self) -> bool {
        self.oldest == self.chunks.end && !self.is_stopped
    }

    pub(super) fn may_send(&self) -> bool {
        !self.is_stopped
            && self.next() < self.chunks.end
            && (self.sent.len() as u64) < self.membership.group.window()
    }

    /// Returns the bytes of `chunk`, which is of the latest round.
    fn len_of(&self, spec: &FlowSpec, chunk: u64) -> usize {
        (spec.bytes - (chunk - self.chunks.start) * chunk_len(spec)).min(chunk_len(spec)) as usize
    }

    fn frame(&self, env: &mut Env, chunk: u64) -> Option<Frame> {
        let (Membership { group, rank }, spec) = (self.membership, self.round?);
        let len = if group.is_broadcast && rank > 0 { 0 } else { self.len_of(&spec, chunk) };
        let frame = env.blank_frame(TAGGED_LEN + HEADERS_LEN + len)?;
        let bytes = env.pool.bytes_mut(&frame);
        let header = Header { kind: Kind::Partial, label: group.label, chunk, tree: 0, ranks: 1 };
        self.own.fill(chunk, header.emit(self.ends, spec.class, &mut bytes[TAGGED_LEN..]));
        tag_packet(bytes, self.lane);
        *env.pool.metadata_mut(&frame) = Metadata::new(env.now, PortId::default(), self.lane);
        Some(frame)
    }

    /// Returns the next chunk, if the window has room for it.
    pub(super) fn send_next(&mut self, env: &mut Env) -> Option<Frame> {
        if !self.may_send() {
            return None;
        }
        let chunk = self.next();
        self.sent.push_back(Sent { first_at: env.now, last_at: env.now, has_total: false });
        if self.timeout_at == Time::NEVER {
            self.restart_timer(env.now);
        }
        self.counts(env).sent += 1;
        self.frame(env, chunk)
    }

    fn counts<'a>(&self, env: &'a mut Env) -> &'a mut FlowCounts {
        FlowCounts::of(&mut env.flow_counts, self.membership.group.label.into())
    }

    fn restart_timer(&mut self, now: Time) {
        let timeout = self.rtt.max(self.membership.group.rtt) * (2 << self.backoffs);
        self.timeout_at =
            if self.sent.is_empty() || self.is_stopped { Time::NEVER } else { now + timeout };
    }

    /// Sends `chunk` again, if it has been sent in this round.
    pub(super) fn repeat(&mut self, env: &mut Env, chunk: u64) {
        if !(self.chunks.start..self.next()).contains(&chunk) {
            return;
        }
        if let Some(sent) =
            chunk.checked_sub(self.oldest).and_then(|place| self.sent.get_mut(place as usize))
        {
            sent.last_at = env.now;
        }
        self.counts(env).retransmitted += 1;
        if let Some(frame) = self.frame(env, chunk) {
            self.repeats.push(&mut env.pool, frame);
        }
    }

    /// Sends again each of the first `count` outstanding chunks that `is_lost`.
    fn repeat_lost(&mut self, env: &mut Env, count: usize, is_lost: impl Fn(usize, &Sent) -> bool) {
        for place in 0..count {
            if !self.sent[place].has_total && is_lost(place, &self.sent[place]) {
                self.repeat(env, self.oldest + place as u64);
            }
        }
    }

    /// A first timeout may be a queue's doing, so it repeats only the oldest chunk and those that were repeated before.
    /// The next few repeat all. After those the tree is probably broken, and the oldest chunk shows when it is whole.
    pub(super) fn on_timeout(&mut self, env: &mut Env) {
        let backoffs = self.backoffs;
        self.repeat_lost(env, self.sent.len(), |place, sent| match backoffs {
            0 => place == 0 || sent.last_at > sent.first_at,
            1..=3 => true,
            _ => place == 0,
        });
        self.backoffs = (self.backoffs + 1).min(MOST_BACKOFFS);
        self.restart_timer(env.now);
    }

    /// Returns whether `bytes` are the total that `header` says they are. One that is not awaited passes.
    pub(super) fn is_right(&self, header: &Header, bytes: &[u8]) -> bool {
        self.round.filter(|_| self.chunks.contains(&header.chunk)).is_none_or(|spec| {
            header.ranks == self.membership.group.ranks
                && bytes.len() == self.len_of(&spec, header.chunk)
                && self.total.matches(header.chunk, bytes)
        })
    }

    /// Handles the total of `chunk`.
    pub(super) fn on_total(&mut self, env: &mut Env, chunk: u64, is_right: bool) -> Progress {
        let place = chunk.wrapping_sub(self.oldest) as usize;
        let Some((sent, spec)) =
            self.sent.get_mut(place).filter(|sent| !sent.has_total).zip(self.round)
        else {
            return Progress::None;
        };
        if !is_right {
            return Progress::Corrupt;
        }
        sent.has_total = true;
        let Sent { first_at, last_at, .. } = *sent;
        // As in Karn's algorithm, the total of a repeated chunk may answer either copy.
        if last_at == first_at {
            self.rtt = (self.rtt * 7 + (env.now - first_at)) / 8;
        }
        self.repeat_lost(env, place, |_, sent| sent.last_at <= first_at);
        while self.sent.pop_front_if(|sent| sent.has_total).is_some() {
            self.oldest += 1;
        }
        self.backoffs = 0;
        self.restart_timer(env.now);
        Progress::Accepted((HEADERS_LEN + self.len_of(&spec, chunk)) as u64, first_at)
    }
}

fn chunk_len(spec: &FlowSpec) -> u64 {
    u64::from(spec.packet_len) - HEADERS_LEN as u64
}
