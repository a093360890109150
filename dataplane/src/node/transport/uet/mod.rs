//! Ultra Ethernet's reliable unordered delivery, as uet-htsim models it: packets are sprayed over many paths, arrive in
//! any order, and are acknowledged selectively. `docs/uet.md` has the protocol.

mod oversubscription;
mod rccc;
mod receiver;
mod recovery;
mod scoreboard;
mod sender;
mod spray;

use crate::memory::{prefetch, prefetch_few};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use xorfabric_proto::random::Rng;
use xorfabric_proto::settings::Spray;
use xorfabric_proto::wire::flow::COMMON_LEN;
use xorfabric_proto::wire::uet::{DATA_LEN, Header, TARGET_LEN, Transmission};
use xorfabric_proto::{Bytes, FlowId, HostId, Invalid, Time};

use self::oversubscription::Oversubscription;
use self::rccc::{Credit, PullPacer};
use self::receiver::Receiver;
use self::recovery::{ACK_DELAY_RTTS, Recovery};
use self::scoreboard::Scoreboard;
use self::sender::{Layout, Sender};
use self::spray::Sprayer;
use super::{AdapterInfo, Flow, Nic, Packet, Segment, Transport};

const USUAL_PATHS: u16 = 64;
const MOST_PATHS: u16 = 4096;
const USUAL_ACK_BYTES: u64 = 16_384;
/// The most credit. Two counts of credit can be compared only within half their range.
const MOST_CREDIT: u64 = 1 << 29;

/// The keys under `[transport.uet]`.
#[derive(Clone, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct Keys {
    /// The number of entropy values over which a flow sprays, a power of two.
    paths: Option<u16>,
    /// A receiver sends an ACK for every so many bytes. By default 16 KiB, and each packet under `reps`.
    #[serde(skip_serializing_if = "Option::is_none")]
    ack_bytes: Option<Bytes>,
    /// The least RTO. By default, a base RTT and the time to drain a full queue at each hop.
    #[serde(skip_serializing_if = "Option::is_none")]
    rto: Option<Time>,
    /// Whether probes find losses before the RTO. By default they do unless routers trim.
    probes: Option<bool>,
    /// The IP bytes that a flow may have in flight. By default 1.5 BDPs, and no limit under rate control.
    #[serde(skip_serializing_if = "Option::is_none")]
    window: Option<Bytes>,
}

pub(crate) struct Uet {
    keys: Keys,
    adapter: AdapterInfo,
    senders: FxHashMap<FlowId, Sender>,
    /// The number of senders that have requested a turn on the link.
    ready: u64,
    /// The sprayers, the indices of those that no flow has, and the index of each connection's.
    sprayers: Vec<Sprayer>,
    free_sprayers: Vec<usize>,
    connections: FxHashMap<FlowId, usize>,
    timers: BinaryHeap<Reverse<(Time, FlowId)>>,
    receivers: FxHashMap<FlowId, Receiver>,
    /// When each receiver that has held an ACK back must send it, earliest first.
    delayed_acks: VecDeque<(Time, FlowId)>,
    pacer: Option<PullPacer>,
}

impl Uet {
    pub(crate) fn new(keys: &mut Keys, adapter: &AdapterInfo) -> Result<Self, Invalid> {
        let paths = *keys.paths.get_or_insert(USUAL_PATHS);
        keys.probes.get_or_insert(!adapter.has_trimming);
        let base_rtt = adapter.base_rtt(adapter.host);
        let mtu = Bytes::new(adapter.mtu as u64);
        if !paths.is_power_of_two() || paths > MOST_PATHS {
            let remedy = format!("give a power of two from 1 to {MOST_PATHS}");
            return Err(Invalid::new("paths", format!("it cannot be {paths}"), remedy));
        } else if keys.ack_bytes == Some(Bytes::default()) {
            let remedy = "give 1 for an ACK for each packet";
            return Err(Invalid::new("ack_bytes", "it cannot be 0", remedy));
        } else if let Some(rto) = keys.rto.filter(|&rto| rto < adapter.least_base_rtt()) {
            let cause = format!("{rto} is over before an ACK can come");
            let remedy = format!("give at least the base RTT, {}", adapter.least_base_rtt());
            return Err(Invalid::new("rto", cause, remedy));
        } else if let Some(window) = keys.window.filter(|&window| window < mtu) {
            let cause = format!("{window} cannot hold one packet");
            return Err(Invalid::new("window", cause, format!("give at least the MTU, {mtu}")));
        }
        let pacer = adapter.rccc.map(|rccc| {
            let rng = Rng::new(adapter.seed, "pulls", adapter.host.index() as u64);
            PullPacer::new(
                adapter.line_rate.as_bps() as f64 * rccc.share.unwrap_or(1.0),
                rccc.pull.unwrap_or(mtu).get(),
                rccc.adapts_to().map(|ratio| Oversubscription::new(ratio, base_rtt, rng)),
            )
        });
        Ok(Self {
            keys: keys.clone(),
            adapter: adapter.clone(),
            senders: FxHashMap::default(),
            ready: 0,
            sprayers: Vec::new(),
            free_sprayers: Vec::new(),
            connections: FxHashMap::default(),
            timers: BinaryHeap::new(),
            receivers: FxHashMap::default(),
            delayed_acks: VecDeque::new(),
            pacer,
        })
    }

    /// Starts to fetch the flows, if they are few.
    pub(in crate::node) fn prefetch(&self) {
        prefetch(self);
        prefetch_few(self.sprayers.iter());
        prefetch_few(self.receivers.values());
        prefetch_few(self.senders.values());
        self.timers.peek().into_iter().for_each(prefetch);
        self.delayed_acks.front().into_iter().for_each(prefetch);
        if self.senders.len() == 1 {
            self.senders.values().for_each(|sender| sender.board.prefetch());
        }
    }

    /// Returns 1.5 BDPs of the path to `peer`, and at least two packets.
    fn usual_window(&self, peer: HostId) -> u64 {
        let bdp = self.adapter.line_rate.bytes_in(self.adapter.base_rtt(peer)).get();
        (bdp * 3 / 2).max(2 * self.adapter.mtu as u64)
    }

    /// Returns the most credit of a flow to or from `peer`, under RCCC.
    fn most_credit(&self, peer: HostId) -> Option<u64> {
        let written = self.adapter.rccc?.credit;
        Some(written.map_or_else(|| self.usual_window(peer), Bytes::get).min(MOST_CREDIT))
    }

    /// Returns the index of the sprayer for a new `flow`, which is its connection's if it has one.
    fn sprayer_for(&mut self, flow: &Flow) -> usize {
        if let Some(&index) = flow.connection.and_then(|id| self.connections.get(&id)) {
            return index;
        }
        let sprayer = Sprayer::new(
            flow.spray,
            self.keys.paths.unwrap_or(USUAL_PATHS),
            self.adapter.base_rtt(flow.destination),
            Rng::new(self.adapter.seed, "spray", flow.id.0.into()),
        );
        let index = self.free_sprayers.pop().unwrap_or(self.sprayers.len());
        match self.sprayers.get_mut(index) {
            Some(place) => *place = sprayer,
            None => self.sprayers.push(sprayer),
        }
        self.connections.extend(flow.connection.map(|id| (id, index)));
        index
    }

    /// Takes a data packet, whole or trimmed.
    #[inline]
    fn on_data(&mut self, nic: &mut Nic, packet: &Packet, which: Transmission, flags: [bool; 2]) {
        let receiver = self.receivers.entry(packet.flow).or_default();
        let Some(psn) = receiver.psn(which) else { return };
        let mut is_due = true;
        if !receiver.has(psn) {
            let Some(payload) = packet.payload else {
                let Packet { is_last_hop, is_marked, .. } = *packet;
                let nack = Header::Nack { packet: which, is_last_hop, is_marked };
                return nic.reply(packet.flow, &nack.bytes());
            };
            nic.accept(packet);
            let [asks, is_last] = flags;
            let len = payload + (COMMON_LEN + packet.header.len()) as u64;
            let ack_bytes = self.keys.ack_bytes.map_or(USUAL_ACK_BYTES, Bytes::get);
            is_due = receiver.insert(psn, len, asks || packet.wants_ack, is_last, ack_bytes);
            if receiver.is_whole() {
                nic.received(packet.flow);
                self.pacer.iter_mut().for_each(|pacer| pacer.end_flow(packet.flow));
            }
        }
        if is_due || packet.is_marked {
            nic.reply(packet.flow, &receiver.ack(Some(which), false).bytes());
        } else if !std::mem::replace(&mut receiver.is_delaying, true) {
            let delay = self.adapter.least_base_rtt() * ACK_DELAY_RTTS;
            self.delayed_acks.push_back((nic.now() + delay, packet.flow));
        }
    }
}

/// Requests a turn for a sender if it may send, counts it among the `ready`, and moves its timer forward if it must. A
/// timer that is too early moves itself back when it fires.
#[inline]
fn follow_up(
    nic: &mut Nic,
    sender: &mut Sender,
    ready: &mut u64,
    timers: &mut BinaryHeap<Reverse<(Time, FlowId)>>,
) {
    if !sender.is_ready && sender.may_send() {
        sender.is_ready = true;
        *ready += 1;
        nic.request_turn(sender.flow.id);
    }
    let deadline = sender.deadline().max(nic.now());
    if deadline < sender.timer {
        sender.timer = deadline;
        timers.push(Reverse((deadline, sender.flow.id)));
    }
}

impl Transport for Uet {
    fn takes_any_order(&self) -> bool {
        true
    }

    fn start_flow(&mut self, nic: &mut Nic, flow: &Flow) {
        let peer = flow.destination;
        let base_rtt = self.adapter.base_rtt(peer);
        let credit = self.most_credit(peer).map(|most| Credit::new(most, base_rtt));
        let header_len = DATA_LEN + credit.as_ref().map_or(0, |_| TARGET_LEN);
        let full_payload = flow.max_payload(header_len);
        let is_unchecked = credit.is_none() && !self.adapter.has_congestion_control;
        let window =
            self.keys.window.map(Bytes::get).or(is_unchecked.then(|| self.usual_window(peer)));
        let rto = self.keys.rto.unwrap_or(base_rtt + self.adapter.longest_queueing(peer));
        let mut sender = Sender {
            flow: *flow,
            layout: Layout {
                bytes: flow.bytes,
                packets: flow.bytes.div_ceil(full_payload).max(1),
                full_payload,
                overhead: (COMMON_LEN + header_len + self.adapter.wire_overhead) as u64,
            },
            window: window.map_or(u64::MAX, |bytes| (bytes / flow.packet_len as u64).max(1)),
            always_asks: flow.spray == Spray::Reps && self.keys.ack_bytes.is_none(),
            sprayer: self.sprayer_for(flow),
            board: Scoreboard::default(),
            recovery: Recovery::new(
                nic.now(),
                base_rtt,
                rto,
                self.keys.probes == Some(true),
                flow.is_lossless,
            ),
            credit,
            is_ready: false,
            timer: Time::NEVER,
        };
        follow_up(nic, &mut sender, &mut self.ready, &mut self.timers);
        self.senders.insert(flow.id, sender);
    }

    #[inline]
    fn on_turn(&mut self, nic: &mut Nic, flow: FlowId) -> Option<Segment> {
        let sender = self.senders.get_mut(&flow)?;
        let sprayer = &mut self.sprayers[sender.sprayer];
        let segment = sender.may_send().then(|| sender.next_segment(nic, sprayer, self.ready));
        if !sender.may_send() {
            self.ready -= u64::from(std::mem::take(&mut sender.is_ready));
        }
        follow_up(nic, sender, &mut self.ready, &mut self.timers);
        segment
    }

    #[inline]
    fn on_receive(&mut self, nic: &mut Nic, packet: &Packet) {
        let (target, is_probe) = match Header::parse(packet.header) {
            Some(Header::Data { packet: which, asks, is_last, target }) => {
                self.on_data(nic, packet, which, [asks, is_last]);
                (target, false)
            }
            Some(Header::Probe { packet: which, target }) => {
                let receiver = self.receivers.entry(packet.flow).or_default();
                nic.reply(packet.flow, &receiver.ack(which, true).bytes());
                (target, true)
            }
            _ => return,
        };
        let (Some(target), Some(most)) = (target, self.most_credit(packet.peer)) else { return };
        let Some(pacer) = &mut self.pacer else { return };
        if let Some(oversubscription) = pacer.oversubscription.as_mut().filter(|_| !is_probe) {
            oversubscription.on_packet(nic.now(), packet);
        }
        if !self.receivers.get(&packet.flow).is_some_and(Receiver::is_whole) {
            pacer.on_target(nic.now(), packet.flow, target, most, packet.payload.is_none());
            if is_probe {
                pacer.repeat(nic, packet.flow);
            }
        }
    }

    #[inline]
    fn on_ack(&mut self, nic: &mut Nic, packet: &Packet) {
        if let Some(sender) = self.senders.get_mut(&packet.flow) {
            sender.on_packet(nic, &mut self.sprayers[sender.sprayer], packet);
            follow_up(nic, sender, &mut self.ready, &mut self.timers);
        }
    }

    fn end_flow(&mut self, flow: FlowId) {
        let Some(sender) = self.senders.remove(&flow) else { return };
        self.ready -= u64::from(sender.is_ready);
        if sender.flow.connection.is_none() {
            self.free_sprayers.push(sender.sprayer);
        }
    }

    #[inline]
    fn timer(&self) -> Time {
        let senders = self.timers.peek().map_or(Time::NEVER, |Reverse((at, _))| *at);
        let receivers = self.delayed_acks.front().map_or(Time::NEVER, |&(at, _)| at);
        senders.min(receivers).min(self.pacer.as_ref().map_or(Time::NEVER, PullPacer::timer))
    }

    fn on_timer(&mut self, nic: &mut Nic) {
        let now = nic.now();
        while let Some(&Reverse((at, flow))) = self.timers.peek().filter(|first| first.0.0 <= now) {
            self.timers.pop();
            if let Some(sender) = self.senders.get_mut(&flow).filter(|sender| sender.timer == at) {
                sender.timer = Time::NEVER;
                sender.on_timer(nic, &mut self.sprayers[sender.sprayer]);
                follow_up(nic, sender, &mut self.ready, &mut self.timers);
            }
        }
        while let Some((_, flow)) = self.delayed_acks.pop_front_if(|(at, _)| *at <= now) {
            let Some(receiver) = self.receivers.get_mut(&flow) else { continue };
            receiver.is_delaying = false;
            if receiver.has_unreported() {
                nic.reply(flow, &receiver.ack(None, false).bytes());
            }
        }
        self.pacer.iter_mut().for_each(|pacer| pacer.on_timer(nic));
    }
}
