//! A receiver-driven transport, after NDP (Handley et al., SIGCOMM 2017).
//!
//! A flow sends its first window unasked, and then one packet for each pull. The receiver answers each packet with an
//! ACK, or a NAK if it was trimmed, and paces the pulls of all its flows at its own link's rate.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use xorfabric::transport::{AdapterInfo, Flow, Nic, Packet, Segment, Transport};
use xorfabric::{FlowId, Invalid, Time};

/// A header is two numbers: a data packet's sequence number and its flow's packet count, or a reply's kind and
/// the sequence number that it is about.
const HEADER_LEN: usize = 8;
const ACK: u32 = 0;
const NAK: u32 = 1;
const PULL: u32 = 2;
/// The bytes that Ethernet adds to a packet on the wire.
const FRAMING: usize = 42;

fn header(first: u32, second: u32) -> [u8; HEADER_LEN] {
    (u64::from(first) << 32 | u64::from(second)).to_be_bytes()
}

fn parse(packet: &Packet) -> Option<(u32, u32)> {
    let both = u64::from_be_bytes(packet.header.try_into().ok()?);
    Some(((both >> 32) as u32, both as u32))
}

/// The keys under `[transport.pull]`.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Keys {
    /// The packets that a flow sends before its first pull.
    first_window: u32,
    /// A sender that has heard nothing for this long sends a packet again. By default, 20 base RTTs.
    rto: Option<Time>,
}

impl Default for Keys {
    fn default() -> Self {
        Self { first_window: 8, rto: None }
    }
}

struct Sender {
    flow: Flow,
    /// The packets that have yet to be sent for the first time.
    unsent: std::ops::Range<u32>,
    in_flight: BTreeSet<u32>,
    lost: BTreeSet<u32>,
    credit: u32,
    heard_at: Time,
}

impl Sender {
    fn payload(&self, sequence: u32) -> u64 {
        let full = self.flow.max_payload(HEADER_LEN);
        full.min(self.flow.bytes - u64::from(sequence) * full)
    }

    fn lose(&mut self, nic: &mut Nic, sequence: u32) {
        if self.in_flight.remove(&sequence) {
            self.lost.insert(sequence);
            nic.lost(self.flow.id, self.payload(sequence));
        }
    }
}

pub(crate) struct Pull {
    first_window: u32,
    rto: Time,
    senders: BTreeMap<FlowId, Sender>,
    check_senders_at: Time,
    /// The sequence numbers that have arrived, for each flow that this adapter receives.
    received: BTreeMap<FlowId, BTreeSet<u32>>,
    pulls: VecDeque<FlowId>,
    next_pull_at: Time,
    pull_gap: Time,
}

impl Pull {
    pub(crate) fn new(keys: &mut Keys, adapter: &AdapterInfo) -> Result<Self, Invalid> {
        let rto = *keys.rto.get_or_insert(adapter.base_rtt(adapter.host) * 20);
        if keys.first_window == 0 {
            return Err(Invalid::new("first_window", "it cannot be 0", "give 1 or more"));
        } else if rto == Time::ZERO {
            return Err(Invalid::new("rto", "it cannot be 0", "give a time such as \"10ms\""));
        }
        Ok(Self {
            first_window: keys.first_window,
            rto,
            senders: BTreeMap::new(),
            check_senders_at: Time::NEVER,
            received: BTreeMap::new(),
            pulls: VecDeque::new(),
            next_pull_at: Time::ZERO,
            pull_gap: adapter
                .line_rate
                .time_for((adapter.mtu + FRAMING) as u64)
                .max(Time::nanos(1)),
        })
    }
}

impl Transport for Pull {
    fn start_flow(&mut self, nic: &mut Nic, flow: &Flow) {
        let unsent = 0..flow.bytes.div_ceil(flow.max_payload(HEADER_LEN)) as u32;
        let sender = Sender {
            flow: *flow,
            unsent,
            in_flight: BTreeSet::new(),
            lost: BTreeSet::new(),
            credit: self.first_window,
            heard_at: nic.now(),
        };
        self.senders.insert(flow.id, sender);
        self.check_senders_at = self.check_senders_at.min(nic.now() + self.rto);
        nic.request_turn(flow.id);
    }

    fn on_turn(&mut self, _: &mut Nic, flow: FlowId) -> Option<Segment> {
        let sender = self.senders.get_mut(&flow).filter(|sender| sender.credit > 0)?;
        let lost = sender.lost.pop_first();
        let sequence = lost.or_else(|| sender.unsent.next())?;
        sender.credit -= 1;
        sender.in_flight.insert(sequence);
        let mut segment =
            Segment::data(&header(sequence, sender.unsent.end), sender.payload(sequence));
        segment.is_retransmission = lost.is_some();
        segment.has_more = sender.credit > 0;
        Some(segment)
    }

    fn on_receive(&mut self, nic: &mut Nic, packet: &Packet) {
        let Some((sequence, count)) = parse(packet) else { return };
        let received = self.received.entry(packet.flow).or_default();
        if !packet.is_trimmed && received.insert(sequence) {
            nic.accept(packet);
        }
        nic.reply(packet.flow, &header(if packet.is_trimmed { NAK } else { ACK }, sequence));
        if received.len() == count as usize {
            nic.received(packet.flow);
            self.pulls.retain(|&flow| flow != packet.flow);
        } else {
            self.pulls.push_back(packet.flow);
        }
    }

    fn on_ack(&mut self, nic: &mut Nic, packet: &Packet) {
        let Some((sender, (kind, sequence))) =
            self.senders.get_mut(&packet.flow).zip(parse(packet))
        else {
            return;
        };
        sender.heard_at = nic.now();
        match kind {
            ACK if sender.in_flight.remove(&sequence) => {
                nic.acknowledged(packet.flow, sender.payload(sequence))
            }
            ACK => _ = sender.lost.remove(&sequence),
            NAK => sender.lose(nic, sequence),
            _ => sender.credit += 1,
        }
        if sender.unsent.is_empty() && sender.in_flight.is_empty() && sender.lost.is_empty() {
            nic.complete(packet.flow);
        } else if sender.credit > 0 {
            nic.request_turn(packet.flow);
        }
    }

    fn end_flow(&mut self, flow: FlowId) {
        self.senders.remove(&flow);
    }

    fn timer(&self) -> Time {
        self.check_senders_at.min(if self.pulls.is_empty() {
            Time::NEVER
        } else {
            self.next_pull_at
        })
    }

    fn on_timer(&mut self, nic: &mut Nic) {
        let now = nic.now();
        if self.next_pull_at <= now
            && let Some(flow) = self.pulls.pop_front()
        {
            nic.reply(flow, &header(PULL, 0));
            self.next_pull_at = now + self.pull_gap;
        }
        if self.check_senders_at <= now {
            for (&flow, sender) in
                self.senders.iter_mut().filter(|(_, sender)| sender.heard_at + self.rto <= now)
            {
                sender
                    .in_flight
                    .clone()
                    .into_iter()
                    .for_each(|sequence| sender.lose(nic, sequence));
                sender.credit = 1;
                sender.heard_at = now;
                nic.request_turn(flow);
            }
            let earliest = self.senders.values().map(|sender| sender.heard_at + self.rto).min();
            self.check_senders_at = earliest.unwrap_or(Time::NEVER);
        }
    }
}
