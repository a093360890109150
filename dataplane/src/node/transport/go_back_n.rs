//! Go-back-N, as in RoCE: the receiver takes packets only in order, and a NAK makes the sender go back to the gap.
//!
//! Only a NAK does that. After an RTO the sender asks what has arrived, with a packet that queues behind its data.
//! So a flow that has only been paused sends nothing twice, however long that took. `docs/flows.md` has the protocol.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;
use xorfabric_proto::{Bytes, FlowId, Time};

use super::{AdapterInfo, Flow, Nic, Packet, Segment, Transport};

/// The most times that the RTO doubles.
const MOST_DOUBLINGS: u32 = 6;
/// After this many RTOs in a row, a flow sends only probes until it hears from its receiver.
const SILENT_TIMEOUTS: u32 = 4;
/// This many packets of each window, and of each RTO, ask for an ACK.
const ASKS_PER_WINDOW: u64 = 4;
/// A flow that has gone back restarts with this many BDPs in flight, and so is not held back if it is alone.
/// Without that limit, the flows of an incast would fill a lossy link with packets that arrive out of order.
const RESTART_BDPS: u64 = 2;
const LEAST_RESTART_PACKETS: u64 = 8;
/// The most packets between two that ask for an ACK.
const ASK_EVERY: u64 = 32;
const HEADER_LEN: usize = 4;
/// A PSN has 24 bits, as in RoCE. Two PSNs can be compared only while a window spans less than half of them.
const LARGEST_WINDOW: u64 = 1 << 22;

/// Returns by how much the PSN `a` is ahead of `b`.
#[inline]
fn lead(a: u32, b: u32) -> i32 {
    (a.wrapping_sub(b) << 8) as i32 >> 8
}
/// The header counts the times that a flow has gone back modulo this.
const PASSES: u8 = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Opcode {
    Data,
    /// Data that asks for an ACK.
    Asking,
    /// All packets before the sequence number have arrived.
    Ack,
    /// The same, and a later packet has arrived too.
    Nak,
    /// Asks whether all packets before the sequence number have arrived.
    Probe,
    /// The last data packet of the flow, which asks for an ACK too.
    Last,
}

#[derive(Clone, Copy)]
struct Header {
    opcode: Opcode,
    /// The times that the sender has gone back, which tell a stale NAK from a new one.
    pass: u8,
    /// The packet sequence number (PSN), which wraps.
    sequence: u32,
}

impl Header {
    #[inline]
    fn parse(bytes: &[u8]) -> Option<Self> {
        use Opcode::{Ack, Asking, Data, Last, Nak, Probe};
        let [first, a, b, c] = <[u8; HEADER_LEN]>::try_from(bytes).ok()?;
        let opcode = *[Data, Asking, Ack, Nak, Probe, Last].get(usize::from(first / PASSES))?;
        Some(Self { opcode, pass: first % PASSES, sequence: u32::from_be_bytes([0, a, b, c]) })
    }

    #[inline]
    fn bytes(self) -> [u8; HEADER_LEN] {
        let [_, a, b, c] = self.sequence.to_be_bytes();
        [self.opcode as u8 * PASSES + self.pass, a, b, c]
    }
}

/// A flow at its sender. Windows and sequence numbers count packets.
struct Sender {
    flow: Flow,
    packets: u64,
    /// The most packets that may be unacknowledged: by the settings, just after going back, and now.
    largest_window: u64,
    restart_window: u64,
    window: u64,
    next: u64,
    acknowledged: u64,
    /// The first packet that has never been sent.
    fresh: u64,
    /// The packets since one last asked for an ACK, and when that one left.
    unasked: u64,
    asked_at: Time,
    /// Whether an RTO has passed, so that the next packet must ask for an ACK.
    must_ask: bool,
    pass: u8,
    /// The RTO, since when it runs, and how many RTOs have passed without an ACK.
    rto: Time,
    waiting_since: Time,
    timeouts: u32,
    /// The time of the flow's valid entry in the heap of timers.
    timer: Time,
}

impl Sender {
    #[inline]
    fn may_send(&self) -> bool {
        self.next < self.packets.min(self.acknowledged.saturating_add(self.window))
            && self.timeouts < SILENT_TIMEOUTS
    }

    fn needs_turn(&self) -> bool {
        self.may_send() || self.must_ask
    }

    /// Returns the payload of all packets before `sequence`.
    #[inline]
    fn payload_before(&self, sequence: u64) -> u64 {
        (sequence * self.flow.max_payload(HEADER_LEN)).min(self.flow.bytes)
    }

    #[inline]
    fn next_segment(&mut self, now: Time) -> Segment {
        let sequence = self.next;
        let mut header =
            Header { opcode: Opcode::Probe, pass: self.pass, sequence: sequence as u32 };
        let must_ask = std::mem::take(&mut self.must_ask);
        if must_ask || self.next == self.acknowledged {
            self.waiting_since = now;
        }
        if !self.may_send() {
            return Segment::message(&header.bytes());
        }
        self.next += 1;
        self.unasked += 1;
        let asks = must_ask
            || !self.may_send()
            || self.unasked >= ASK_EVERY.min(self.window.div_ceil(ASKS_PER_WINDOW))
            || now >= self.asked_at + self.rto / ASKS_PER_WINDOW;
        if asks {
            self.unasked = 0;
            self.asked_at = now;
        }
        header.opcode = match asks {
            _ if self.next == self.packets => Opcode::Last,
            true => Opcode::Asking,
            false => Opcode::Data,
        };
        let payload = self.payload_before(self.next) - self.payload_before(sequence);
        let mut segment = Segment::data(&header.bytes(), payload);
        segment.is_retransmission = sequence < self.fresh;
        segment.has_more = self.may_send();
        self.fresh = self.fresh.max(self.next);
        segment
    }

    /// Returns when the RTO ends. No RTO runs while the packet that is to ask has yet to leave.
    fn timeout_at(&self) -> Time {
        if self.must_ask || self.next == self.acknowledged {
            return Time::NEVER;
        }
        self.waiting_since + self.rto * (1 << self.timeouts)
    }

    /// Moves the flow's timer forward if it must. A timer that is too early moves itself back when it fires.
    fn arm(&mut self, timers: &mut BinaryHeap<Reverse<(Time, FlowId)>>) {
        if self.timeout_at() < self.timer {
            self.timer = self.timeout_at();
            timers.push(Reverse((self.timer, self.flow.id)));
        }
    }
}

/// A flow at its receiver.
#[derive(Default)]
struct Receiver {
    expected: u32,
    /// The pass in which a gap was last reported.
    nak_pass: Option<u8>,
}

pub(crate) struct GoBackN {
    adapter: AdapterInfo,
    senders: FxHashMap<FlowId, Sender>,
    receivers: FxHashMap<FlowId, Receiver>,
    timers: BinaryHeap<Reverse<(Time, FlowId)>>,
}

impl GoBackN {
    pub(crate) fn new(adapter: AdapterInfo) -> Self {
        Self {
            adapter,
            senders: FxHashMap::default(),
            receivers: FxHashMap::default(),
            timers: BinaryHeap::new(),
        }
    }
}

impl Transport for GoBackN {
    fn start_flow(&mut self, nic: &mut Nic, flow: &Flow) {
        let settings = self.adapter.go_back_n;
        let in_packets = |window: Bytes| (window.get() / flow.packet_len as u64).max(1);
        let base_rtt = self.adapter.base_rtt(flow.destination);
        let window = settings.window.map_or(u64::MAX, in_packets).min(LARGEST_WINDOW);
        let restart = in_packets(self.adapter.line_rate.bytes_in(base_rtt) * RESTART_BDPS);
        let sender = Sender {
            flow: *flow,
            packets: flow.bytes.div_ceil(flow.max_payload(HEADER_LEN)).max(1),
            largest_window: window,
            restart_window: restart.max(LEAST_RESTART_PACKETS).min(window),
            window,
            next: 0,
            acknowledged: 0,
            fresh: 0,
            unasked: 0,
            asked_at: nic.now(),
            must_ask: false,
            pass: 0,
            rto: settings.timeout_for(base_rtt),
            waiting_since: nic.now(),
            timeouts: 0,
            timer: Time::NEVER,
        };
        self.senders.insert(flow.id, sender);
        nic.request_turn(flow.id);
    }

    #[inline]
    fn on_turn(&mut self, nic: &mut Nic, flow: FlowId) -> Option<Segment> {
        let sender = self.senders.get_mut(&flow).filter(|sender| sender.needs_turn())?;
        let segment = sender.next_segment(nic.now());
        sender.arm(&mut self.timers);
        Some(segment)
    }

    #[inline]
    fn on_receive(&mut self, nic: &mut Nic, packet: &Packet) {
        let Some(header) = Header::parse(packet.header) else { return };
        let receiver = self.receivers.entry(packet.flow).or_default();
        // A trimmed packet is missing, like one that lies before a probe.
        let ahead = lead(header.sequence, receiver.expected);
        let has_gap = ahead > 0 || ahead == 0 && packet.is_trimmed;
        if ahead == 0 && packet.payload.is_some() {
            receiver.expected = receiver.expected.wrapping_add(1);
            receiver.nak_pass = None;
            nic.accept(packet);
            if header.opcode == Opcode::Last {
                nic.received(packet.flow);
            }
        }
        // A gap is reported once in each pass, and again whenever the sender asks, since that NAK may be lost.
        let is_new_gap = has_gap
            && header.opcode != Opcode::Probe
            && receiver.nak_pass.replace(header.pass) != Some(header.pass);
        if header.opcode != Opcode::Data || is_new_gap || packet.wants_ack {
            let opcode = if has_gap { Opcode::Nak } else { Opcode::Ack };
            nic.reply(
                packet.flow,
                &Header { opcode, sequence: receiver.expected, ..header }.bytes(),
            );
        }
    }

    fn on_ack(&mut self, nic: &mut Nic, packet: &Packet) {
        let Some((ack, sender)) =
            Header::parse(packet.header).zip(self.senders.get_mut(&packet.flow))
        else {
            return;
        };
        let ahead = lead(ack.sequence, sender.acknowledged as u32);
        let sequence = sender.acknowledged.checked_add_signed(ahead.into());
        let Some(sequence) = sequence.filter(|&sequence| sequence <= sender.fresh) else { return };
        let before = sender.acknowledged;
        sender.acknowledged = sequence.max(before);
        let landed = sender.acknowledged.min(sender.next);
        nic.acknowledged(
            packet.flow,
            sender.payload_before(landed) - sender.payload_before(before),
        );
        sender.window =
            sender.window.saturating_add(sender.acknowledged - before).min(sender.largest_window);
        sender.next = sender.next.max(sequence);
        // Any ACK shows that the path works.
        sender.waiting_since = nic.now();
        sender.timeouts = 0;
        sender.must_ask = false;
        if sender.acknowledged == sender.packets {
            return nic.complete(packet.flow);
        } else if ack.opcode == Opcode::Nak
            && ack.pass == sender.pass
            && sequence == sender.acknowledged
        {
            nic.lost(
                packet.flow,
                sender.payload_before(sender.next) - sender.payload_before(sequence),
            );
            sender.next = sequence;
            sender.pass = (sender.pass + 1) % PASSES;
            sender.window = sender.restart_window;
        }
        if sender.needs_turn() {
            nic.request_turn(packet.flow);
        }
        sender.arm(&mut self.timers);
    }

    fn end_flow(&mut self, flow: FlowId) {
        self.senders.remove(&flow);
    }

    #[inline]
    fn timer(&self) -> Time {
        self.timers.peek().map_or(Time::NEVER, |Reverse((at, _))| *at)
    }

    fn on_timer(&mut self, nic: &mut Nic) {
        while self.timer() <= nic.now()
            && let Some(Reverse((at, flow))) = self.timers.pop()
        {
            let Some(sender) = self.senders.get_mut(&flow).filter(|sender| sender.timer == at)
            else {
                continue;
            };
            if sender.timeout_at() <= nic.now() {
                sender.timeouts = (sender.timeouts + 1).min(MOST_DOUBLINGS);
                sender.must_ask = true;
                nic.request_turn(flow);
            }
            sender.timer = Time::NEVER;
            sender.arm(&mut self.timers);
        }
    }
}
