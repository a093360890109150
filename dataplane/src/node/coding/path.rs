//! What an encoder knows of one decoding path: what is on it, and how long the next piece would take.
//!
//! A path delivers in order. So an acknowledged sequence number says that every earlier frame has
//! either arrived or is lost for good.

use std::collections::VecDeque;

use xorfabric_proto::table::DecodingPath;
use xorfabric_proto::wire::coding::Route;
use xorfabric_proto::wire::ethernet;
use xorfabric_proto::{Lane, PortId, Rate, Time, build};

use super::precedes;

/// What was heard of a path is trusted for this many round trips.
const FRESH_FOR: u64 = 4;
/// Unanswered probes come further and further apart, up to this many round trips.
const LONGEST_BACKOFF: u64 = 8;

/// The group to which a piece belongs.
pub(super) type Owner = (Lane, u32);

struct Sent {
    sequence: u32,
    owner: Owner,
    len: u16,
    at: Time,
    /// The delay that load and idle path alone would explain.
    expected: Time,
    /// When the spare capacity would have been done without it.
    busy_before: Time,
}

pub(super) struct Path {
    table: DecodingPath,
    budget: Time,
    /// Of the time to an acknowledgement, the part that the congested link would have taken too.
    direct_round_trip: Time,

    sent: u32,
    acked: u32,
    outstanding: VecDeque<Sent>,
    outstanding_bytes: u64,
    max_outstanding: usize,
    /// Since when `outstanding` has waited for any news.
    silent_since: Time,

    /// What the classes leave free at the path's tightest link, if anything.
    spare: Option<Rate>,
    fresh_until: Time,
    /// When that spare capacity will have carried all that was sent.
    busy_until: Time,
    /// Delay that was measured lately and that `spare` does not explain, such as the recovery
    /// packets of other encoders.
    unexplained: Time,

    last_probe: Option<(u32, Time)>,
    probe_at: Time,
    backoff: u64,
}

impl Path {
    pub(super) fn new(
        table: DecodingPath,
        budget: Time,
        direct_round_trip: Time,
        max_outstanding: usize,
    ) -> Self {
        Self {
            table,
            budget,
            direct_round_trip,
            sent: 0,
            acked: 0,
            outstanding: VecDeque::with_capacity(max_outstanding),
            outstanding_bytes: 0,
            max_outstanding,
            silent_since: Time::ZERO,
            spare: None,
            fresh_until: Time::ZERO,
            busy_until: Time::ZERO,
            unexplained: Time::ZERO,
            last_probe: None,
            probe_at: Time::NEVER,
            backoff: 1,
        }
    }

    pub(super) fn port(&self) -> PortId {
        self.table.port
    }

    /// The time to the acknowledgement of a piece that just meets the budget.
    fn round_trip(&self) -> Time {
        self.budget + self.direct_round_trip
    }

    /// When the spare capacity would be done with a piece of `len` bytes, and the delay that
    /// follows from that.
    fn model(&self, now: Time, len: usize, spare: Rate) -> (Time, Time) {
        let wire = ethernet::wire_len(len);
        let done = self.busy_until.max(now) + spare.time_for(wire);
        (done, self.table.extra_delay + (done - now - self.table.rate.time_for(wire)))
    }

    /// The delay that this path would add to a piece of `len` bytes, if it has room and meets the
    /// budget. If not, it asks for news.
    pub(super) fn offer(&mut self, now: Time, len: usize) -> Option<Time> {
        let overdue =
            self.outstanding.front().is_some_and(|oldest| now - oldest.at > self.round_trip());
        let has_room = self.outstanding_bytes + len as u64 <= self.table.window.get()
            && self.outstanding.len() < self.max_outstanding;
        let delay = (self.spare.filter(|_| now < self.fresh_until && has_room && !overdue))
            .map(|spare| self.model(now, len, spare).1 + self.unexplained)
            .filter(|&delay| delay <= self.budget);
        if delay.is_none() {
            self.ask_for_news(now);
        }
        delay
    }

    /// Plans a probe, unless something on the path will bring news anyway.
    pub(super) fn ask_for_news(&mut self, now: Time) {
        if self.outstanding.is_empty() {
            let allowed =
                self.last_probe.map_or(now, |(_, at)| at + self.round_trip() * self.backoff);
            self.probe_at = self.probe_at.min(allowed);
        }
    }

    /// Takes up an [`Self::offer`].
    pub(super) fn send(&mut self, now: Time, len: usize, owner: Owner) -> Route {
        let (done, expected) = self.model(now, len, self.spare.unwrap_or(self.table.rate));
        if self.outstanding.is_empty() {
            self.silent_since = now;
        }
        let route = self.next_route();
        let busy_before = std::mem::replace(&mut self.busy_until, done);
        self.outstanding.push_back(Sent {
            sequence: route.sequence,
            owner,
            len: len as u16,
            at: now,
            expected,
            busy_before,
        });
        self.outstanding_bytes += len as u64;
        // If this piece is lost and none follows, only a probe can show the gap.
        self.probe_at = now + self.round_trip();
        route
    }

    /// Undoes the last [`Self::send`], whose piece has not left.
    pub(super) fn take_back(&mut self) {
        if let Some(Sent { len, busy_before, .. }) = self.outstanding.pop_back() {
            (self.sent, self.busy_until) = (self.sent.wrapping_sub(1), busy_before);
            self.outstanding_bytes -= u64::from(len);
        }
    }

    fn next_route(&mut self) -> Route {
        self.sent = self.sent.wrapping_add(1);
        build!(Route { label: self.table.label, sequence: self.sent, spare_kbps: u32::MAX })
    }

    /// Takes what an acknowledgement says of this path. Calls `settled` for each piece of which no
    /// more will be heard.
    pub(super) fn handle_ack(
        &mut self,
        now: Time,
        (sequence, spare_kbps): (u32, u32),
        mut settled: impl FnMut(Owner),
    ) {
        if !precedes(self.acked, sequence) || precedes(self.sent, sequence) {
            return;
        }
        let probe = self.last_probe.filter(|probe| probe.0 == sequence);
        let mut timed = probe.map(|(_, at)| (at, self.table.extra_delay));
        while let Some(piece) = self.outstanding.pop_front_if(|p| !precedes(sequence, p.sequence)) {
            self.outstanding_bytes -= u64::from(piece.len);
            settled(piece.owner);
            if piece.sequence == sequence {
                timed = Some((piece.at, piece.expected));
            }
        }
        // A frame that is no longer on record took longer than a whole round trip.
        let late = timed
            .map_or(self.budget, |(at, expected)| now - at - self.direct_round_trip - expected);
        self.unexplained = late.max(self.unexplained * 3 / 4).min(self.budget * 2);
        self.spare = (spare_kbps > 0).then(|| Rate::bps(u64::from(spare_kbps) * 1000));
        self.fresh_until = now + self.round_trip() * FRESH_FOR;
        (self.acked, self.silent_since, self.backoff) = (sequence, now, 1);
        if self.outstanding.is_empty() {
            self.probe_at = Time::NEVER;
        }
    }

    /// Calls `settled` for all that is on the path, which has failed.
    pub(super) fn give_up(&mut self, settled: impl FnMut(Owner)) {
        self.outstanding.drain(..).map(|piece| piece.owner).for_each(settled);
        (self.outstanding_bytes, self.spare) = (0, None);
    }

    pub(super) fn deadline(&self) -> Time {
        self.probe_at
    }

    /// The probe that is due, if any. A path that has answered none for longer than any queue could
    /// explain has failed, and `settled` is called for all that was on it.
    pub(super) fn poll_probe(&mut self, now: Time, settled: impl FnMut(Owner)) -> Option<Route> {
        if now < self.probe_at {
            return None;
        }
        if self.backoff == LONGEST_BACKOFF && now - self.silent_since > self.table.patience {
            self.give_up(settled);
        }
        let route = self.next_route();
        self.last_probe = Some((route.sequence, now));
        self.backoff = (self.backoff * 2).min(LONGEST_BACKOFF);
        self.probe_at = if self.outstanding.is_empty() {
            Time::NEVER
        } else {
            now + self.round_trip() * self.backoff
        };
        Some(route)
    }
}
