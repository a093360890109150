//! What an encoder knows of one decoding path: which pieces are in flight, and how long the next would take.
//!
//! A path delivers in order. So an acknowledged sequence number says that every earlier frame has
//! either arrived or is lost for good.

use std::collections::VecDeque;

use xorfabric_proto::spans::{DecodingPath, RouterPort};
use xorfabric_proto::table::RECOVERY_WEIGHT;
use xorfabric_proto::wire::coding::{PathReport, Route, Turn};
use xorfabric_proto::wire::ethernet;
use xorfabric_proto::{Lane, PortId, Rate, Time};

use super::ACKS_PER_BUDGET;
use super::stats::Decline;
use super::{claim, precedes};

/// An ACK's report on a path is trusted for this many RTTs.
const FRESH_FOR: u64 = 4;
/// Unacknowledged probes back off exponentially, up to this many RTTs apart.
const LONGEST_BACKOFF: u64 = 8;

/// A path that has missed the budget rests for this many times the excess delay, or this many RTTs if that is less.
/// Probes are too small to show how long a piece would wait.
const REST: u64 = 64;

/// The group to which a piece belongs.
pub(super) type Owner = (Lane, u32);

struct Sent {
    sequence: u32,
    owner: Owner,
    len: u16,
    at: Time,
    /// The delay that the idle path and its reported load alone would explain.
    expected: Time,
}

pub(super) struct Path {
    /// The path's links and timing. There are no links while this path number is unused.
    table: DecodingPath,
    source_route: Vec<Turn>,
    /// The path that replaces this one once no piece is in flight. If it did so sooner, a gap would prove no loss.
    successor: Option<DecodingPath>,
    budget: Time,
    retry: Time,
    /// The span's own RTT: the part of the time to an ACK that the span would have taken too.
    direct_rtt: Time,

    sent: u32,
    acked: u32,
    outstanding: VecDeque<Sent>,
    outstanding_bytes: u64,
    max_outstanding: usize,
    /// Since when the pieces in `outstanding` have waited for any ACK.
    silent_since: Time,

    /// The rate that the classes leave free at the path's bottleneck, or `None` if they leave nothing.
    spare: Option<Rate>,
    fresh_until: Time,
    /// When the `spare` rate will have carried all pieces sent so far.
    busy_until: Time,
    /// Delay that was measured lately and that `spare` does not explain, such as the recovery
    /// packets of other encoders.
    unexplained: Time,
    /// How long a piece may wait for a gap in the classes' traffic, at the reported load.
    gap_wait: Time,
    rests_until: Time,
    /// What [`Self::room`] has last found: the pieces that the path still takes, and the delay of the next.
    offer: (usize, Time),

    last_probe: Option<(u32, Time)>,
    probe_at: Time,
    backoff: u64,
}

impl Path {
    /// Creates a path that has no links until [`Self::replace`] is called.
    pub(super) fn new(
        [budget, retry]: [Time; 2],
        direct_rtt: Time,
        max_outstanding: usize,
    ) -> Self {
        Self {
            table: DecodingPath::default(),
            source_route: Vec::new(),
            successor: None,
            budget,
            retry,
            direct_rtt,
            sent: 0,
            acked: 0,
            outstanding: VecDeque::new(),
            outstanding_bytes: 0,
            max_outstanding,
            silent_since: Time::ZERO,
            spare: None,
            fresh_until: Time::ZERO,
            busy_until: Time::ZERO,
            unexplained: Time::ZERO,
            gap_wait: Time::ZERO,
            rests_until: Time::ZERO,
            offer: (0, Time::ZERO),
            last_probe: None,
            probe_at: Time::NEVER,
            backoff: 1,
        }
    }

    /// Switches to another `table`: at once if its links are the same, and otherwise when no piece is in flight.
    pub(super) fn replace(&mut self, table: DecodingPath) {
        self.successor = None;
        if table.exits == self.table.exits {
            self.table = table;
        } else if self.outstanding.is_empty() {
            let source_route =
                table.exits.iter().skip(1).map(|exit| Turn::new(exit.1, Lane::default()));
            let fresh = Self::new([self.budget, self.retry], self.direct_rtt, self.max_outstanding);
            *self = Self {
                source_route: source_route.collect(),
                table,
                sent: self.sent,
                acked: self.sent,
                ..fresh
            };
        } else {
            self.successor = Some(table);
        }
    }

    fn hand_over(&mut self) {
        if let Some(table) = self.successor.take_if(|_| self.outstanding.is_empty()) {
            self.replace(table);
        }
    }

    pub(super) fn exits(&self) -> &[RouterPort] {
        &self.table.exits
    }

    /// Returns the number of links of the path, or of its successor if it has one. `None` means that
    /// there are no links.
    pub(super) fn planned_hops(&self) -> Option<usize> {
        Some(self.successor.as_ref().unwrap_or(&self.table).exits.len()).filter(|&hops| hops > 0)
    }

    #[inline]
    pub(super) fn port(&self) -> PortId {
        self.table.exits.first().map_or_else(PortId::default, |exit| exit.1)
    }

    #[inline]
    pub(super) fn source_route(&self) -> &[Turn] {
        &self.source_route
    }

    /// Returns the RTT of a piece that just meets the budget, from sending it to its ACK.
    fn rtt(&self) -> Time {
        self.budget + self.direct_rtt
    }

    /// Returns how long the path may be silent before it is probed.
    fn probe_wait(&self) -> Time {
        self.retry.max(self.table.extra_delay) + self.direct_rtt
    }

    /// Returns when the `spare` rate would finish carrying a piece of `len` bytes, and the delay that this implies.
    #[inline(always)]
    fn model(&self, now: Time, len: usize, spare: Rate) -> (Time, Time) {
        let wire = ethernet::wire_len(len);
        let done = self.busy_until.max(now) + spare.time_for(wire);
        (
            done,
            self.table.extra_delay + self.gap_wait + (done - now - self.table.rate.time_for(wire)),
        )
    }

    /// Returns twice the mean wait behind classes that arrive at random and leave the `spare` rate free. The mean is ρ
    /// / 2(1 − ρ)² full frames. The recovery lane's guaranteed share ends any longer wait.
    fn gap_wait(&self, spare: Rate) -> Time {
        let free = (spare.as_bps() as f64 / self.table.rate.as_bps() as f64).min(1.0);
        let frames = ((1.0 - free) / (free * free)).min(RECOVERY_WEIGHT as f64);
        Time::nanos((self.table.frame_time.as_nanos() as f64 * frames) as u64)
    }

    /// Returns the path's spare rate and how many more pieces of `len` bytes fit its window, or why it is unusable.
    #[inline]
    fn state(&self, now: Time, len: usize) -> Result<(Rate, usize), Decline> {
        let is_overdue = self
            .outstanding
            .front()
            .is_some_and(|oldest| now - oldest.at > self.rtt() + self.retry / ACKS_PER_BUDGET);
        let bytes = self.table.window.get().saturating_sub(self.outstanding_bytes);
        let pieces = (bytes as usize / len).min(self.max_outstanding - self.outstanding.len());
        match self.spare {
            _ if self.table.exits.is_empty() || self.successor.is_some() => Err(Decline::NoPath),
            _ if now < self.rests_until => Err(Decline::OverBudget),
            _ if now >= self.fresh_until => Err(Decline::Probing),
            Some(spare) if !is_overdue => {
                (pieces > 0).then_some((spare, pieces)).ok_or(Decline::NoRoom)
            }
            Some(_) => Err(Decline::OverBudget),
            None => Err(Decline::Bystanders),
        }
    }

    /// Returns the delay that this path would add to the next piece of the group, or `Time::NEVER` if it has no room.
    #[inline]
    pub(super) fn delay(&self) -> Time {
        if self.offer.0 > 0 { self.offer.1 } else { Time::NEVER }
    }

    /// Returns how many pieces of `len` bytes the path would carry within the budget, and plans a probe if none.
    /// `backlog` is the bytes on the recovery lane of the path's first port, from this path and from others, or
    /// `None` if that port has bystanders.
    #[inline]
    pub(super) fn room(
        &mut self,
        now: Time,
        len: usize,
        backlog: Option<u64>,
    ) -> Result<usize, Decline> {
        self.offer.0 = 0;
        let backlog = backlog.ok_or(Decline::Bystanders)?;
        let room = self.state(now, len).and_then(|(spare, pieces)| {
            if backlog > 0 {
                self.busy_until = self.busy_until.max(now + spare.time_for(backlog));
            }
            let first = self.model(now, len, spare).1 + self.unexplained;
            let each = spare.time_for(ethernet::wire_len(len)).as_nanos().max(1);
            // Only single pieces go into the second half. A path that is filled to the brim misses its
            // budget with the first piece of another encoder.
            let in_time = 1 + (self.budget / 2 - first).as_nanos() / each;
            if first > self.budget {
                return Err(Decline::OverBudget);
            }
            self.offer = (pieces.min(in_time as usize), first);
            Ok(self.offer.0)
        });
        // Probes delay bystanders too, so such a path is left alone until its report is stale.
        room.inspect_err(|&reason| {
            if reason != Decline::Bystanders {
                self.ask_for_ack(now);
            }
        })
    }

    /// Plans a probe, unless a piece in flight will bring an ACK anyway.
    pub(super) fn ask_for_ack(&mut self, now: Time) {
        if self.outstanding.is_empty() && !self.table.exits.is_empty() && now >= self.rests_until {
            let allowed =
                self.last_probe.map_or(now, |(_, at)| at + self.probe_wait() * self.backoff);
            self.probe_at = self.probe_at.min(allowed);
        }
    }

    /// Takes up [room](Self::room) for a piece of `len` bytes, and returns its route. `number` is the path's number.
    #[inline]
    pub(super) fn send(&mut self, now: Time, number: usize, len: usize, owner: Owner) -> Route {
        let (done, expected) = self.model(now, len, self.spare.unwrap_or(self.table.rate));
        self.offer =
            (self.offer.0.saturating_sub(1), self.offer.1 + (done - self.busy_until.max(now)));
        if self.outstanding.is_empty() {
            self.silent_since = now;
        }
        let route = self.next_route(number);
        claim(&mut self.outstanding, self.max_outstanding);
        self.outstanding.push_back(Sent {
            sequence: route.sequence,
            owner,
            len: len as u16,
            at: now,
            expected,
        });
        (self.outstanding_bytes, self.busy_until) = (self.outstanding_bytes + len as u64, done);
        // If this piece is lost and none follows, only a probe can show the gap.
        self.probe_at = now + self.probe_wait();
        route
    }

    fn next_route(&mut self, number: usize) -> Route {
        self.sent = self.sent.wrapping_add(1);
        Route { path: number as u8, sequence: self.sent, spare_kbps: u32::MAX }
    }

    /// Applies an ACK's report on this path. Calls `settled` for each piece that has now either arrived or been lost.
    pub(super) fn on_ack(
        &mut self,
        now: Time,
        PathReport { sequence, spare_kbps, held_ns }: PathReport,
        mut settled: impl FnMut(Owner),
    ) {
        if !precedes(self.acked, sequence) || precedes(self.sent, sequence) {
            return;
        }
        let unheld = now - Time::nanos(held_ns.into());
        let probe = self.last_probe.filter(|probe| probe.0 == sequence);
        let mut timed = probe.map(|(_, at)| (at, self.table.extra_delay));
        while let Some(piece) = self.outstanding.pop_front_if(|p| !precedes(sequence, p.sequence)) {
            self.outstanding_bytes -= u64::from(piece.len);
            settled(piece.owner);
            if piece.sequence == sequence {
                timed = Some((piece.at, piece.expected));
                let excess = unheld - piece.at - self.rtt();
                self.rests_until = self.rests_until.max(now + excess.min(self.rtt()) * REST);
            }
        }
        // A frame that is no longer on record took longer than a whole RTT.
        let late =
            timed.map_or(self.budget, |(at, expected)| unheld - at - self.direct_rtt - expected);
        self.unexplained = late.max(self.unexplained * 3 / 4).min(self.budget * 2);
        self.spare = (spare_kbps > 0).then(|| Rate::bps(u64::from(spare_kbps) * 1000));
        self.gap_wait = self.spare.map_or(Time::ZERO, |spare| self.gap_wait(spare));
        self.fresh_until = now + self.rtt() * FRESH_FOR;
        (self.acked, self.silent_since, self.backoff) = (sequence, now, 1);
        if self.outstanding.is_empty() {
            self.probe_at = Time::NEVER;
        }
        self.hand_over();
    }

    /// Gives up a path that has failed, and calls `settled` for each piece in flight on it.
    pub(super) fn give_up(&mut self, settled: impl FnMut(Owner)) {
        self.outstanding.drain(..).map(|piece| piece.owner).for_each(settled);
        (self.outstanding_bytes, self.fresh_until) = (0, Time::ZERO);
        self.hand_over();
    }

    /// Forgets all pieces in flight, and restarts the sequence numbers from `first`.
    pub(super) fn renumber(&mut self, first: u32) {
        self.give_up(|_| {});
        (self.sent, self.acked, self.last_probe, self.backoff) = (first, first, None, 1);
    }

    pub(super) fn deadline(&self) -> Time {
        self.probe_at
    }

    /// Returns the probe that is due, if any. A path whose probes stay unacknowledged for longer than any queue could
    /// explain has failed, and `settled` is called for each piece that was in flight on it.
    pub(super) fn poll_probe(
        &mut self,
        now: Time,
        number: usize,
        settled: impl FnMut(Owner),
    ) -> Option<Route> {
        if now < self.probe_at {
            return None;
        }
        if self.backoff == LONGEST_BACKOFF && now - self.silent_since > self.table.patience {
            self.give_up(settled);
        }
        if self.table.exits.is_empty() {
            return None;
        }
        let route = self.next_route(number);
        self.last_probe = Some((route.sequence, now));
        self.backoff = (self.backoff * 2).min(LONGEST_BACKOFF);
        self.probe_at = if self.outstanding.is_empty() {
            Time::NEVER
        } else {
            now + self.probe_wait() * self.backoff
        };
        Some(route)
    }
}
