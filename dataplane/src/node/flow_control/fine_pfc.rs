//! F-PFC, after Zhang and Wang (2021): a router tells each sender a rate that keeps its backlog low. PFC
//! is the backstop.
//!
//! A rate is carried in the INT of the next packet that goes to the sender, or else in a small INT packet of its own.
//! The rate is repeated while it holds and expires otherwise, so losing one stalls nothing.

use xorfabric_proto::congestion;
use xorfabric_proto::table::{Common, Int, PortTable};
use xorfabric_proto::wire::ethernet::{self, Header, Mac, TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::wire::int::{self, RateWord, Stack};
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::own;
use xorfabric_proto::{Lane, LaneSet, NodeId, Rate, Time};

use super::SharedBuffer;
use super::{Charges, Env, FlowControl, Frame, Pfc};
use crate::node::pacer::Pacer;

/// The minimum rate is the link's rate divided by this number.
const FLOOR: u64 = 4096;
/// A lane *crawls* while its rate is below the link's rate divided by this number.
const CRAWL: u64 = 16;
/// A lane gets its first rate as soon as its backlog is above this many frames.
const SURGE: u64 = 3;
/// A new rate is sent only if it differs from the last one sent by more than one part in this many.
const TOLERANCE: u64 = 32;
/// A rate is sent again after this many RTTs. It expires after `LAPSE` RTTs.
const REFRESH: u64 = 8;
const LAPSE: u64 = 32;
/// Where lanes can wait for each other in a cycle, a backlog that crawls for this many RTTs is left to PFC until it is
/// gone. Otherwise their rates could all fall to nothing, with queues too short for an escape or the watchdog.
const PATIENCE: u64 = 16;

/// The controller that sets the rate of one of the peer's lanes. Rates are in bit/s.
#[derive(Clone, Copy, Default)]
struct Governor {
    /// The bytes that have left the router since `since`, the last tick.
    drained: u64,
    since: Time,
    /// The smoothed rate at which the lane's bytes leave the router, in bit/s.
    drain: f64,
    /// The seconds for which `drain` has been measured.
    measured: f64,
    /// For how long a backlog has crawled.
    slow: Time,
    rate: u64,
    told: u64,
    told_at: Time,
}

/// The rate limiter that holds one of our lanes to the rate that the peer has set.
#[derive(Clone, Copy)]
struct Limiter {
    rate: Rate,
    lapses: Time,
    pacer: Pacer,
}

impl Limiter {
    fn ready_at(&self) -> Time {
        self.pacer.ready_at(self.rate).min(self.lapses)
    }
}

pub(crate) struct FinePfc {
    pfc: Pfc,
    settings: congestion::FinePfc,
    int: Int,
    lossless: LaneSet,
    frame: u64,
    /// This node and its peer.
    ends: [NodeId; 2],
    line: u64,
    /// The peer's nominal rate in bit/s, which `FLOOR` and `CRAWL` divide.
    nominal: u64,
    /// The rate in bit/s below which a lane of this port crawls.
    crawl: u64,
    base_rtt: Time,
    /// The interval between rate updates: a quarter of the link's RTT, and at least two frame times.
    tick: Time,
    /// The longest that a frame waits for another on the link.
    frame_time: Time,
    /// The earliest of F-PFC's own timers: the next tick, a rate to send, or the release of a rate-limited lane.
    deadline: Time,

    // State for limiting the peer's rate.
    governors: Box<[Governor; Lane::COUNT]>,
    /// The lanes that have a backlog, or whose rate is below the link's.
    governed: LaneSet,
    tick_at: Time,
    /// The lanes whose rate has yet to be sent. `has_waited` says whether a packet has had its chance to carry one.
    owed: LaneSet,
    has_waited: bool,

    // State for obeying the peer's rates.
    limiters: Box<[Limiter; Lane::COUNT]>,
    rate_limited: LaneSet,
    /// The rate-limited lanes whose rate is low enough to crawl.
    crawling: LaneSet,
}

impl FinePfc {
    pub(super) fn new(common: &Common, node: NodeId, port: &PortTable) -> Option<Self> {
        let free = Limiter { rate: Rate::UNLIMITED, lapses: Time::ZERO, pacer: Pacer::default() };
        let mut fine = Self {
            pfc: Pfc::new(common, port),
            settings: port.fine_pfc?,
            int: common.int?,
            lossless: common.lossless,
            frame: common.usual_frame() as u64,
            ends: [node, port.peer],
            line: 0,
            nominal: 0,
            crawl: 0,
            base_rtt: Time::ZERO,
            tick: Time::ZERO,
            frame_time: Time::ZERO,
            deadline: Time::NEVER,
            governors: Default::default(),
            governed: LaneSet::EMPTY,
            tick_at: Time::NEVER,
            owed: LaneSet::EMPTY,
            has_waited: false,
            limiters: Box::new([free; Lane::COUNT]),
            rate_limited: LaneSet::EMPTY,
            crawling: LaneSet::EMPTY,
        };
        fine.retune(port);
        Some(fine)
    }

    fn update_deadline(&mut self) {
        let own = if self.owed.is_empty() { self.tick_at } else { Time::ZERO };
        let releases = self.rate_limited.iter().map(|lane| self.limiters[lane.index()].ready_at());
        self.deadline = releases.fold(own, Time::min);
    }

    fn review(&mut self, now: Time, lane: Lane) {
        let limiter = &self.limiters[lane.index()];
        let is_rate_limited = limiter.ready_at() > now;
        self.rate_limited.set(lane, is_rate_limited);
        self.crawling.set(lane, is_rate_limited && limiter.rate.as_bps() < self.crawl);
    }

    /// Returns whether a backlog has grown so fast that the lane's first rate must not wait for the tick.
    fn is_surging(&self, lane: Lane) -> bool {
        let state = &self.governors[lane.index()];
        state.measured == 0.0
            && state.drained > self.frame
            && self.pfc.charged(lane) > self.frame * SURGE
    }

    /// Updates the rates. A timer drives this, since on arrivals alone a rate at the floor would stay there.
    fn run_tick(&mut self, now: Time) {
        let horizon = (self.base_rtt * self.settings.round_trips.into()).as_secs();
        for lane in self.governed.iter() {
            let (state, backlog) = (&mut self.governors[lane.index()], self.pfc.charged(lane));
            let drained = std::mem::take(&mut state.drained) as f64 * 8.0;
            let since = std::mem::replace(&mut state.since, now);
            if since < now {
                let elapsed = (now - since).as_secs();
                state.measured += elapsed;
                state.drain += (drained / elapsed - state.drain)
                    * (elapsed / horizon.min(state.measured)).min(1.0);
            }
            // Until the first rate takes effect, a surge goes on at the link's rate.
            let blind = (self.base_rtt.as_secs() - state.measured).max(0.0);
            let coming = if backlog > self.frame * SURGE {
                (self.line as f64 - state.drain).max(0.0) * blind
            } else {
                0.0
            };
            let excess = (backlog as f64 - self.settings.target.get() as f64) * 8.0 + coming;
            let least = if backlog <= self.frame { state.rate + state.rate / 2 } else { 0 };
            let rate = ((state.drain - excess / horizon) as u64).max(least);
            let may_be_stuck =
                self.settings.has_cycles && self.ends[1].router().is_some() && excess > 0.0;
            let patience = self.base_rtt * PATIENCE;
            let is_slow = state.slow >= patience || (state.drain as u64) < self.nominal / CRAWL;
            state.slow =
                if may_be_stuck && is_slow { state.slow + (now - since) } else { Time::ZERO };
            let least = if state.slow >= patience { self.line } else { self.nominal / FLOOR };
            state.rate = rate.max(least).min(self.line);

            let is_free = state.rate == self.line;
            let is_stale = now - state.told_at >= self.base_rtt * REFRESH;
            if state.rate.abs_diff(state.told) > state.told / TOLERANCE
                || state.told != self.line && (is_free || is_stale)
            {
                self.owed.insert(lane);
            }
            self.governed.set(lane, !is_free || backlog > self.frame);
        }
        self.tick_at = if self.governed.is_empty() { Time::NEVER } else { now + self.tick };
    }

    /// Returns one of the rates that have yet to be sent to the peer, if any, and counts it as sent.
    fn take_word(&mut self, now: Time) -> Option<RateWord> {
        let lane = self.owed.iter().min_by_key(|lane| self.governors[lane.index()].told_at)?;
        let state = &mut self.governors[lane.index()];
        (state.told, state.told_at, self.has_waited) = (state.rate, now, false);
        let rate = if state.rate == self.line { Rate::UNLIMITED } else { Rate::bps(state.rate) };
        self.owed.remove(lane);
        self.update_deadline();
        Some(RateWord::new(lane, rate))
    }

    fn stack<'a>(&self, frame: &'a [u8]) -> Option<Stack<'a>> {
        let header = Header::parse(frame)?;
        let start = if header.lane.is_some() { TAGGED_LEN } else { UNTAGGED_LEN };
        let is_ip = matches!(header.ether_type, ethernet::IPV4 | ethernet::IPV6);
        Stack::parse(&Packet::parse(&frame[start..]).filter(|_| is_ip)?, self.int)
    }

    /// Applies the rate that `frame` carries. Returns false if the frame has none.
    fn obey(&mut self, now: Time, frame: &[u8]) -> bool {
        let Some(word) = self.stack(frame).and_then(|stack| stack.rate_word()) else {
            return false;
        };
        if self.lossless.contains(word.lane()) {
            let limiter = &mut self.limiters[word.lane().index()];
            (limiter.rate, limiter.lapses) = (word.rate(), now + self.base_rtt * LAPSE);
            self.review(now, word.lane());
            self.update_deadline();
        }
        true
    }

    fn own_packet(&mut self, env: &mut Env, source: Mac) -> Option<Frame> {
        let word = self.take_word(env.now)?;
        let frame = env.blank_frame(ethernet::MIN_FRAME)?;
        let bytes = env.pool.bytes_mut(&frame);
        ethernet::emit_addresses(bytes, own::NEXT_NODE, source);
        ethernet::emit_untagged(bytes, ethernet::IPV4);
        int::emit_rate_packet(&mut bytes[UNTAGGED_LEN..], self.ends, self.int, word);
        env.counters.rate_frames += 1;
        Some(frame)
    }
}

impl FlowControl for FinePfc {
    fn admit(&mut self, lane: Lane, bytes: u64, buffer: &mut SharedBuffer) -> bool {
        let is_admitted = self.pfc.admit(lane, bytes, buffer);
        let is_free = self.lossless.without(self.governed).contains(lane);
        if is_free && self.pfc.charged(lane) > self.frame {
            // The lane has had the link's rate so far. Its first tick only starts the measurement.
            let state = &mut self.governors[lane.index()];
            let told = if self.owed.contains(lane) { state.told } else { self.line };
            let (rate, since) = (self.line, Time::NEVER);
            *state = Governor { drain: rate as f64, measured: 0.0, rate, told, since, ..*state };
            self.tick_at = if self.governed.is_empty() { Time::ZERO } else { self.tick_at };
            self.governed.insert(lane);
            self.update_deadline();
        } else if self.governed.contains(lane) && self.is_surging(lane) {
            self.tick_at = Time::ZERO;
            self.update_deadline();
        }
        is_admitted
    }

    fn quiet_room(&self, _: Lane, _: &SharedBuffer) -> u64 {
        0
    }

    fn release(&mut self, lane: Lane, bytes: u64, buffer: &mut SharedBuffer) {
        self.governors[lane.index()].drained += ethernet::wire_len(bytes as usize);
        self.pfc.release(lane, bytes, buffer);
    }

    fn charged(&self, lane: Lane) -> u64 {
        self.pfc.charged(lane)
    }

    fn holds_peer(&self, lane: Lane, charges: &Charges) -> bool {
        self.pfc.holds_peer(lane, charges)
    }

    #[inline]
    fn paused(&self) -> LaneSet {
        self.pfc.paused()
    }

    #[inline]
    fn nearly_paused(&self) -> LaneSet {
        self.paused().with(self.crawling)
    }

    #[inline]
    fn rate_limited(&self) -> LaneSet {
        self.paused().with(self.rate_limited)
    }

    fn paused_time(&self, now: Time) -> Time {
        self.pfc.paused_time(now)
    }

    fn lane_paused_time(&self, now: Time, lane: Lane) -> Time {
        self.pfc.lane_paused_time(now, lane)
    }

    fn counts_frames(&self) -> bool {
        true
    }

    fn arrived(&mut self, now: Time, _: Lane, frame: &[u8]) {
        self.obey(now, frame);
    }

    fn sent(&mut self, now: Time, lane: Lane, len: usize) {
        let limiter = &mut self.limiters[lane.index()];
        let rate = if now < limiter.lapses { limiter.rate } else { Rate::UNLIMITED };
        limiter.pacer.sent(now, rate, ethernet::wire_len(len), self.frame_time);
        self.review(now, lane);
        self.update_deadline();
    }

    fn sign(&mut self, now: Time, frame: &mut [u8]) {
        if self.stack(frame).is_some() {
            int::set_rate_word(&mut frame[TAGGED_LEN..], self.take_word(now));
        }
    }

    fn pauses(&self) -> LaneSet {
        self.pfc.pauses()
    }

    fn confirm_pauses(&mut self, now: Time, paused: LaneSet) {
        self.pfc.confirm_pauses(now, paused);
    }

    fn restart(&mut self) {
        self.pfc.restart();
    }

    fn set_storm(&mut self, lanes: LaneSet) {
        self.pfc.set_storm(lanes);
    }

    fn retune(&mut self, port: &PortTable) {
        self.pfc.retune(port);
        let (paced, inward) = (port.link.paced(), port.link.reversed());
        self.line = inward.top_rate(self.frame as usize).as_bps();
        self.nominal = inward.nominal_rate().as_bps();
        self.crawl = paced.rate.as_bps() / CRAWL;
        self.base_rtt = paced.base_rtt(self.frame as usize);
        self.frame_time = paced.frame_time(self.frame as usize) + Time::nanos(1);
        self.tick = (self.base_rtt / 4).max(paced.slower().frame_time(self.frame as usize) * 2);
    }

    fn on_control(&mut self, now: Time, frame: &[u8]) -> bool {
        self.pfc.on_control(now, frame) || self.obey(now, frame)
    }

    #[inline]
    fn deadline(&self) -> Time {
        self.deadline.min(self.pfc.deadline())
    }

    fn poll_control(&mut self, env: &mut Env, source: Mac, waiting: LaneSet) -> Option<Frame> {
        let pause =
            (self.pfc.deadline() <= env.now).then(|| self.pfc.poll_control(env, source, waiting));
        if self.tick_at <= env.now {
            self.run_tick(env.now);
        }
        self.rate_limited.iter().for_each(|lane| self.review(env.now, lane));
        self.update_deadline();
        if let Some(Some(pause)) = pause {
            Some(pause)
        } else if self.has_waited || waiting.without(self.rate_limited()).is_empty() {
            self.own_packet(env, source)
        } else {
            self.has_waited = !self.owed.is_empty();
            None
        }
    }
}
