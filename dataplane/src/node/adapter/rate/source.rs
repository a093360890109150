//! The source's part: keeps each channel to its algorithm's rate and window.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use xorfabric_proto::rate::{Answer, Limits, Path, Signal, Sources};
use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN};
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::rate::{self, Feedback, Shim, Stamp, Ticket};
use xorfabric_proto::wire::{int, order, repair};
use xorfabric_proto::{Lane, Time, build};

use super::{Identity, Links, Paths};
use crate::node::adapter::Channel;
use crate::node::pacer::Pacer;
use crate::pool::View;

/// A window that stays full for so many round trips lets one more packet go, since all may have been lost.
/// That takes twice as long each time, up to a limit.
const TIMEOUT: u64 = 4;
const MOST_DOUBLINGS: u32 = 4;
/// After so many round trips with nothing to send, a source starts afresh, as a new flow would.
const IDLE: u64 = 64;
/// The most bytes that an adapter adds to a host's packet.
const MOST_ADDED: u64 = (int::SOURCE_LEN + rate::LEN + order::LEN + repair::MAX_OVERHEAD) as u64;

/// Counts are of bytes on the wire.
#[derive(Default)]
struct Flow {
    sent: u64,
    answered: u64,
    /// What had been sent when the last round ended.
    round: u64,
    /// The base RTT of its path.
    round_trip: Time,
    /// When the last packet left.
    sent_at: Time,
    pacer: Pacer,
    /// What had been sent when feedback was last asked for, and when that was.
    asked: (u64, Time),
    /// Since feedback last came.
    timeouts: u32,
    /// Whether more was waiting when the last packet left.
    has_more: bool,
}

pub(in crate::node::adapter) struct Source {
    own: Identity,
    paths: Paths,
    frame: u64,
    /// The longest that a packet waits for another on the adapter's link.
    frame_time: Time,
    algorithm: Box<dyn Sources>,
    signal: Signal,
    numbers: FxHashMap<Channel, usize>,
    flows: Vec<Flow>,
    /// The numbers of channels that have ended.
    free: Vec<usize>,
}

impl Source {
    pub(super) fn new(own: Identity, paths: Paths, algorithm: Box<dyn Sources>) -> Self {
        let Path { line, frame, .. } = paths.all[0];
        Self {
            own,
            paths,
            frame: frame.get(),
            frame_time: line.time_for(frame.get() + MOST_ADDED) + Time::nanos(1),
            signal: algorithm.signal(0),
            algorithm,
            numbers: FxHashMap::default(),
            flows: Vec::new(),
            free: Vec::new(),
        }
    }

    /// Whether each reliable flow is to have a channel to itself.
    pub(in crate::node::adapter) fn is_per_flow(&self) -> bool {
        self.algorithm.is_per_flow()
    }

    /// Frees the state of a flow that has ended, if it had one to itself.
    pub(in crate::node::adapter) fn forget(&mut self, channel: Channel) {
        self.free.extend(self.numbers.remove(&channel));
    }

    fn number(&mut self, now: Time, channel: Channel) -> usize {
        let number = match self.numbers.entry(channel) {
            Entry::Occupied(known) => {
                let (number, flow) = (*known.get(), &mut self.flows[*known.get()]);
                if flow.has_more
                    || channel.flow.is_some()
                    || now - flow.sent_at < flow.round_trip * IDLE
                {
                    return number;
                }
                // What is unanswered by now has been lost or paused, and feedback for it would be stale.
                *flow = Flow {
                    sent: flow.sent,
                    answered: flow.sent,
                    round: flow.sent,
                    ..Flow::default()
                };
                number
            }
            Entry::Vacant(place) => {
                let number = *place.insert(self.free.pop().unwrap_or(self.flows.len()));
                self.flows.resize_with(self.flows.len().max(number + 1), Flow::default);
                self.flows[number] = Flow::default();
                number
            }
        };
        let path = channel.destination.host().map_or(0, |host| self.paths.index_of(host));
        self.flows[number].round_trip = self.paths.all[path].round_trip;
        self.flows[number].has_more = true;
        self.algorithm.start(number, path, now);
        number
    }

    /// When the next packet for `channel` may leave, unless feedback comes before.
    pub(in crate::node::adapter) fn ready_at(&mut self, now: Time, channel: Channel) -> Time {
        let number = self.number(now, channel);
        let (limits, flow) = (self.algorithm.limits(number, now), &mut self.flows[number]);
        flow.has_more = true;
        let is_full = flow.sent - flow.answered >= limits.window.max(1);
        let timeout = flow.round_trip * (TIMEOUT << flow.timeouts) * u64::from(is_full);
        flow.pacer.ready_at(limits.rate).max(flow.sent_at + timeout)
    }

    /// Gives a packet its shim as it leaves for `channel`. INT will add so many bytes, and `has_more` says
    /// whether another is waiting.
    pub(in crate::node::adapter) fn stamp(
        &mut self,
        view: &mut View,
        now: Time,
        (channel, flow_hash): (Channel, u16),
        int_len: usize,
        has_more: bool,
    ) {
        let number = self.number(now, channel);
        let Limits { rate, window, .. } = self.algorithm.limits(number, now);
        let flow = &mut self.flows[number];
        let bytes = ethernet::wire_len(view.len() + rate::LEN + int_len);
        if flow.sent - flow.answered >= window.max(1) {
            flow.timeouts = (flow.timeouts + 1).min(MOST_DOUBLINGS);
        }
        flow.sent += bytes;
        flow.sent_at = now;
        flow.has_more = has_more;
        flow.pacer.sent(now, rate, bytes, self.frame_time);
        self.algorithm.sent(number, bytes);

        // An answer to each short packet would double the load.
        let asks = !matches!(self.signal, Signal::Notices(_))
            && (flow.sent - flow.asked.0 >= self.frame / 2
                || flow.sent - flow.answered >= window / 2 && flow.asked.0 <= flow.answered
                || flow.sent - flow.answered >= window
                || now - flow.asked.1 >= flow.round_trip);
        if asks {
            flow.asked = (flow.sent, now);
        }
        let (stamp, sequence) = (Stamp::new(now + self.own.clock_offset), flow.sent as u32);
        let ticket = build!(Ticket {
            flow_hash,
            is_alone: channel.flow.is_some(),
            host: self.own.host,
            stamp,
            sequence
        });
        let ttl = Packet::parse(&view.bytes()[TAGGED_LEN..]).map_or(0, |packet| packet.ttl());
        view.grow_front(rate::LEN);
        let shim = build!(Shim { ticket, asks, ttl });
        shim.insert(&mut view.bytes_mut()[TAGGED_LEN..], self.signal.needs_marks());
    }

    /// Takes a `packet` of feedback that came on `lane`. Gives the channel that it tells of, if it is of use.
    pub(in crate::node::adapter) fn handle_feedback(
        &mut self,
        now: Time,
        lane: Lane,
        packet: &Packet,
    ) -> Option<Channel> {
        let (feedback, links) = Feedback::parse(packet)?;
        let (ticket, links) = (feedback.ticket, links.take(rate::MAX_LINKS).collect::<Links>());
        let channel = Channel { destination: ticket.host.into(), lane, flow: feedback.flow };
        let number = *self.numbers.get(&channel)?;
        let flow = &mut self.flows[number];
        let sequence =
            flow.sent.checked_sub((flow.sent as u32).wrapping_sub(ticket.sequence).into())?;
        let answer = build!(Answer {
            now,
            round_trip: Stamp::new(now + self.own.clock_offset).lead(ticket.stamp)?,
            bytes: sequence.saturating_sub(flow.answered),
            ends_round: sequence > flow.round,
            is_marked: feedback.is_marked,
            deviation: feedback.deviation,
            links: &links,
        });
        flow.round = if answer.ends_round { flow.sent } else { flow.round };
        (flow.answered, flow.timeouts) = (flow.answered.max(sequence), 0);
        self.algorithm.handle_answer(number, &answer);
        Some(channel)
    }
}
