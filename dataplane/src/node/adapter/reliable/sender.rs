//! The source's part: starts flows, keeps them to their window if they have one, and goes back.
//!
//! Only a NAK makes a flow go back. After an RTO it asks what has arrived, with a packet that queues
//! behind its data. So a flow that has only been paused sends nothing twice, however long that took.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::FxHashMap;
use xorfabric_proto::table::{self, Common, PathTable};
use xorfabric_proto::wire::reliable::{HEADERS_LEN, Header, Kind};
use xorfabric_proto::{Bytes, LanePlan, Rate, Time, build};

use super::{Account, Env, FlowOrder, Frame, Way, unwrap};
use crate::node::adapter::Channel;

/// The most times that the RTO doubles.
const MOST_DOUBLINGS: u32 = 6;
/// After so many RTOs in a row, a flow sends only probes until it hears from its destination.
const SILENT_TIMEOUTS: u32 = 4;
/// So many packets of each window, and of each RTO, ask for an ACK.
const ASKS_PER_WINDOW: u64 = 4;
/// A flow that has gone back restarts with so many BDPs in flight, and so is not held back if it is alone.
/// Without that limit, the flows of an incast would fill a lossy link with packets that arrive out of order.
const RESTART_BDPS: u64 = 2;
const LEAST_RESTART_PACKETS: u64 = 8;
/// The most packets between two that ask.
const ASK_EVERY: u64 = 32;

/// A flow that has a packet to send: its number, and the channel that it would have to itself.
pub(in crate::node::adapter) type Ready = (u32, Channel);

/// Counts are of packets.
struct Flow {
    order: FlowOrder,
    way: Way,
    channel: Channel,
    count: u64,
    /// The most that may be unacknowledged: as the settings say, just after going back, and now.
    largest_window: u64,
    restart_window: u64,
    window: u64,
    next: u64,
    acknowledged: u64,
    /// The first that has never been sent.
    fresh: u64,
    /// The packets since one last asked for an ACK, and when that was.
    unasked: u64,
    asked_at: Time,
    /// Whether an RTO has passed, so that the next packet must ask.
    must_ask: bool,
    pass: u8,
    serial: u32,
    /// Whether it has its turns in the adapter's queues.
    has_turns: bool,
    /// The RTO, since when it runs, and how many have passed without an ACK.
    timeout: Time,
    waiting_since: Time,
    timeouts: u32,
    /// The one of the timers for it that counts.
    timer: Time,
}

impl Flow {
    #[inline]
    fn may_send(&self) -> bool {
        self.next < self.count.min(self.acknowledged.saturating_add(self.window))
            && self.timeouts < SILENT_TIMEOUTS
    }

    fn needs_turn(&self) -> bool {
        self.may_send() || self.must_ask
    }

    /// Returns the header of its next packet, and the bytes of payload.
    fn next_packet(&mut self, env: &mut Env) -> (Header, usize) {
        let mut header = build!(Header {
            kind: Kind::Probe,
            pass: self.pass,
            label: self.order.label,
            flow: self.order.id,
            sequence: self.next as u32,
            sent: env.now,
        });
        let must_ask = std::mem::take(&mut self.must_ask);
        if must_ask || self.next == self.acknowledged {
            self.waiting_since = env.now;
        }
        if !self.may_send() {
            return (header, 0);
        }
        let sequence = self.next;
        self.next += 1;
        self.unasked += 1;
        self.serial = self.serial.wrapping_add(1);
        let asks = must_ask
            || !self.may_send()
            || self.unasked >= ASK_EVERY.min(self.window.div_ceil(ASKS_PER_WINDOW))
            || env.now >= self.asked_at + self.timeout / ASKS_PER_WINDOW;
        if asks {
            self.unasked = 0;
            self.asked_at = env.now;
        }
        header.kind = if asks { Kind::Asking } else { Kind::Data };
        header.serial = self.serial;
        let counts = &mut Account::of(&mut env.accounts, header.label).counts;
        counts.sent += 1;
        counts.retransmitted += u64::from(sequence < self.fresh);
        self.fresh = self.fresh.max(self.next);
        let full = u64::from(self.order.packet_len) - HEADERS_LEN as u64;
        (header, (self.order.bytes - sequence * full).min(full) as usize)
    }

    fn go_back(&mut self) {
        self.next = self.acknowledged;
        self.pass = self.pass.wrapping_add(1);
        self.window = self.restart_window;
    }

    /// Says that it needs turns, if it has none.
    fn wake(&mut self) -> Option<Ready> {
        let wakes = self.needs_turn() && !std::mem::replace(&mut self.has_turns, true);
        wakes.then_some((self.order.id, self.channel))
    }

    /// Returns when its RTO ends, or it is to stop. No RTO runs while a question has yet to leave.
    fn due(&self) -> Time {
        if self.must_ask || self.next == self.acknowledged {
            return self.order.stop;
        }
        (self.waiting_since + self.timeout * (1 << self.timeouts)).min(self.order.stop)
    }
}

pub(in crate::node::adapter) struct Sender {
    settings: table::Reliable,
    paths: PathTable,
    /// The rate of the adapter's link.
    line: Rate,
    lanes: LanePlan,
    ttl: u8,
    /// In the order of their starts.
    orders: VecDeque<FlowOrder>,
    flows: FxHashMap<u32, Flow>,
    timers: BinaryHeap<Reverse<(Time, u32)>>,
    pub(in crate::node::adapter) finished: Vec<(u32, Time)>,
    /// That of the flow that has just finished, or was given up.
    pub(in crate::node::adapter) ended: Option<Channel>,
}

impl Sender {
    /// The times of `orders` are on the fabric's clock.
    pub(in crate::node::adapter) fn new(
        common: &Common,
        paths: &PathTable,
        line: Rate,
        mut orders: Vec<FlowOrder>,
    ) -> Self {
        orders.sort_by_key(|order| order.start);
        let (flows, timers, finished, ended) = Default::default();
        let (settings, lanes, ttl) = (common.reliable, common.lanes.clone(), common.host_ttl);
        Self {
            settings,
            paths: paths.clone(),
            line,
            lanes,
            ttl,
            orders: orders.into(),
            flows,
            timers,
            finished,
            ended,
        }
    }

    #[inline]
    pub(in crate::node::adapter) fn deadline(&self) -> Time {
        let start = self.orders.front().map_or(Time::NEVER, |order| order.start);
        self.timers.peek().map_or(start, |timer| timer.0.0.min(start))
    }

    /// Moves the timer of a flow forward, if it must. One that is too early moves itself back.
    fn arm(timers: &mut BinaryHeap<Reverse<(Time, u32)>>, flow: &mut Flow) {
        if flow.due() < flow.timer {
            flow.timer = flow.due();
            timers.push(Reverse((flow.timer, flow.order.id)));
        }
    }

    /// Starts one flow or runs one timer. Call it while its deadline is not in the future.
    pub(in crate::node::adapter) fn poll(&mut self, env: &mut Env) -> Option<Ready> {
        let flow = match self.orders.pop_front_if(|order| order.start <= env.now) {
            Some(order) => {
                let flow = self.start(order);
                self.flows.entry(order.id).or_insert(flow)
            }
            None => {
                let Reverse((at, id)) = self.timers.pop()?;
                let flow = self.flows.get_mut(&id).filter(|flow| flow.timer == at)?;
                if flow.order.stop <= env.now {
                    return self.end(env, id);
                } else if flow.due() <= env.now {
                    flow.timeouts = (flow.timeouts + 1).min(MOST_DOUBLINGS);
                    flow.must_ask = true;
                }
                flow
            }
        };
        let ready = flow.wake();
        flow.timer = Time::NEVER;
        Self::arm(&mut self.timers, flow);
        ready
    }

    fn end(&mut self, env: &mut Env, id: u32) -> Option<Ready> {
        env.unfinished -= 1;
        self.ended = self.flows.remove(&id).map(|flow| flow.channel);
        None
    }

    fn start(&self, order: FlowOrder) -> Flow {
        let FlowOrder { ends, port, class, .. } = order;
        let lane = self.lanes.entry(class);
        let in_packets = |window: Bytes| (window.get() / u64::from(order.packet_len)).max(1);
        let round_trip = self.paths.to(ends[1]).round_trip;
        let window = self.settings.window.map_or(u64::MAX, in_packets);
        let restart_window =
            in_packets(self.line.bytes_in(round_trip) * RESTART_BDPS).max(LEAST_RESTART_PACKETS);
        Flow {
            order,
            way: Way { ends, port, class, ttl: self.ttl, lane },
            channel: Channel { destination: ends[1].into(), lane, flow: Some(order.id) },
            count: order.bytes.div_ceil(u64::from(order.packet_len) - HEADERS_LEN as u64).max(1),
            largest_window: window,
            restart_window: restart_window.min(window),
            window,
            next: 0,
            acknowledged: 0,
            fresh: 0,
            unasked: 0,
            asked_at: order.start,
            must_ask: false,
            pass: 0,
            serial: 0,
            has_turns: false,
            timeout: self.settings.timeout_for(round_trip),
            waiting_since: order.start,
            timeouts: 0,
            timer: Time::NEVER,
        }
    }

    /// Gives a flow its turn. Gives its packet, if it still has one, and whether it needs another turn.
    #[inline]
    pub(in crate::node::adapter) fn take_turn(
        &mut self,
        env: &mut Env,
        id: u32,
    ) -> (Option<Frame>, bool) {
        let Some(flow) = self.flows.get_mut(&id) else { return (None, false) };
        let frame = flow.needs_turn().then(|| {
            let (header, payload) = flow.next_packet(env);
            flow.way.frame(env, &header, payload)
        });
        flow.has_turns = flow.may_send();
        Self::arm(&mut self.timers, flow);
        (frame.flatten(), flow.has_turns)
    }

    pub(in crate::node::adapter) fn handle_ack(
        &mut self,
        env: &mut Env,
        ack: &Header,
    ) -> Option<Ready> {
        let flow = self.flows.get_mut(&ack.flow)?;
        let sequence =
            unwrap(ack.sequence, flow.acknowledged).filter(|&sequence| sequence <= flow.fresh)?;
        let newly_acknowledged = sequence.saturating_sub(flow.acknowledged);
        flow.acknowledged += newly_acknowledged;
        flow.window = flow.window.saturating_add(newly_acknowledged).min(flow.largest_window);
        flow.next = flow.next.max(sequence);
        // Any ACK shows that the path works.
        flow.waiting_since = env.now;
        flow.timeouts = 0;
        flow.must_ask = false;
        if flow.acknowledged == flow.count {
            self.finished.push((ack.flow, env.now));
            return self.end(env, ack.flow);
        } else if ack.kind == Kind::Nak && ack.pass == flow.pass && sequence == flow.acknowledged {
            flow.go_back();
        }
        let ready = flow.wake();
        Self::arm(&mut self.timers, flow);
        ready
    }
}
