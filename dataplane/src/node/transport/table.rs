//! What an adapter keeps for its flows, whatever their transport: when they start and stop, and their counts.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::{FxHashMap, FxHashSet};
use xorfabric_proto::table::Common;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::flow::{self, Header, Kind};

use xorfabric_proto::wire::rate::Measurement;
use xorfabric_proto::wire::udp::Datagram;
use xorfabric_proto::{FlowId, HostId, LanePlan, PortId, Time, address};

use super::Segment;
use super::records::{FlowCounts, FlowEvent, FlowEventKind, FlowNews, FlowOutcome, FlowSpec};
use crate::counters::DropReason;
use crate::memory::prefetch_few;
use crate::node::Env;
use crate::node::pacer::Pacer;
use crate::pool::{Frame, Metadata};
use crate::rates::Delivery;

/// A flow at its sender.
pub(in crate::node) struct Sending {
    /// Its times are on the shard's clock.
    pub(in crate::node) spec: FlowSpec,
    /// Whether the flow is in the adapter's queues, or waits for its pacer to enter them.
    pub(in crate::node) has_turn: bool,
    /// When the pacer lets the flow into the queues, if it waits for that.
    paced_until: Time,
    pacer: Pacer,
    serial: u16,
    /// The payload that has never been sent.
    pub(in crate::node) unsent: u64,
    /// The payload that is neither acknowledged nor lost, and the bytes that it took on the wire.
    in_flight: u64,
    pub(in crate::node) wire_in_flight: u64,
    /// The payload that has been acknowledged.
    pub(super) acknowledged: u64,
    /// When new payload was last acknowledged, or the flow started.
    pub(super) progress_at: Time,
}

impl Sending {
    fn give_up_at(&self) -> Time {
        self.spec.stop.min(self.progress_at + self.spec.patience)
    }

    /// Takes so many bytes of `payload` out of flight, and returns their share of the bytes on the wire.
    pub(super) fn land(&mut self, payload: u64) -> u64 {
        let payload = payload.min(self.in_flight);
        let wire = u128::from(self.wire_in_flight) * u128::from(payload)
            / u128::from(self.in_flight.max(1));
        self.in_flight -= payload;
        self.wire_in_flight -= wire as u64;
        wire as u64
    }
}

/// A flow at its receiver. It is kept after the flow's end, in case the last ACK is lost.
pub(super) struct Receiving {
    pub(super) peer: HostId,
    pub(super) entropy: u16,
    pub(super) class: u8,
    pub(super) transport: u8,
    pub(super) label: u16,
    pub(super) is_whole: bool,
    pub(super) watched_bytes: u64,
    /// The serial number and the timestamp of the newest packet so far.
    newest: u16,
    newest_sent: Time,
    /// A bit for the newest packet, and for each before it that has arrived.
    seen: u128,
}

impl Receiving {
    fn new((peer, entropy, class): (HostId, u16, u8), transport: u8, label: u16) -> Self {
        Self {
            peer,
            entropy,
            class,
            transport,
            label,
            is_whole: false,
            watched_bytes: 0,
            newest: 0,
            newest_sent: Time::ZERO,
            seen: 0,
        }
    }

    /// Counts `len` IP bytes of this `flow` toward the throughput. The flow's receiver is the adapter `host`.
    #[inline]
    pub(super) fn accept(&mut self, env: &mut Env, flow: FlowId, host: HostId, len: u64) {
        let counts = FlowCounts::of(&mut env.flow_counts, self.label.into());
        if !env.watchlist.is_empty() {
            // The first sample only starts an interval.
            let interval = env.samples.saturating_sub(1);
            let delivery = Delivery {
                label: self.label,
                flow: Some(flow),
                ends: [self.peer, host],
                interval,
                bytes: len,
            };
            env.watchlist.record(&mut counts.rates, delivery);
        }
        let accepted = &mut counts.accepted_bytes;
        if accepted.len() <= env.samples {
            accepted.resize(env.samples + 1, 0);
        }
        accepted[env.samples] += len;
        if env.window.contains(&env.now) {
            self.watched_bytes += len;
        }
    }
}

/// What the ACK of the data packet that is being handled will carry.
pub(in crate::node) struct Echo {
    pub(in crate::node) flow: FlowId,
    pub(in crate::node) timestamp: u64,
    pub(in crate::node) is_marked: bool,
}

/// How a transport has found a packet to be lost.
#[derive(Clone, Copy)]
pub(in crate::node) enum Loss {
    Missing,
    Timeout,
    Trimmed { rtt: Time, is_last_hop: bool },
}

/// What the adapter has to do after a call of a transport, or after a timer.
pub(in crate::node) enum Action {
    Start(FlowSpec),
    /// The flow enters the adapter's queues.
    Turn(FlowSpec),
    /// So many bytes on the wire have been acknowledged, or found lost.
    Acked(FlowSpec, u64),
    Lost(FlowSpec, u64, Loss),
    /// A packet without payload is ready to leave.
    Send(Frame),
    /// The flow ends with this event, or else is recalled.
    End(FlowId, Option<FlowEventKind>),
}

pub(in crate::node) struct FlowTable {
    pub(super) host: HostId,
    pub(super) mtu: usize,
    lanes: LanePlan,
    ttl: u8,
    /// The flows that have yet to start, in the order of their starts.
    pending: VecDeque<FlowSpec>,
    /// For each flow of a workload that still has payload to send, the flows that start after it.
    followers: FxHashMap<FlowId, Vec<FlowSpec>>,
    pub(in crate::node) senders: FxHashMap<FlowId, Sending>,
    pub(super) receivers: FxHashMap<FlowId, Receiving>,
    /// When a flow may have to be given up, or let into the queues. Some entries are stale.
    timers: BinaryHeap<Reverse<(Time, FlowId)>>,
    finished: Vec<(FlowId, Time)>,
    pub(in crate::node) echo: Option<Echo>,
    /// What congestion control has measured of that packet.
    pub(in crate::node) measurement: Measurement,
    pub(in crate::node) actions: VecDeque<Action>,
}

impl FlowTable {
    pub(in crate::node) fn new(common: &Common, host: HostId) -> Self {
        Self {
            host,
            mtu: common.host_mtu,
            lanes: common.lanes.clone(),
            ttl: common.host_ttl,
            pending: VecDeque::new(),
            followers: FxHashMap::default(),
            senders: FxHashMap::default(),
            receivers: FxHashMap::default(),
            timers: BinaryHeap::new(),
            finished: Vec::new(),
            echo: None,
            measurement: Measurement::default(),
            actions: VecDeque::new(),
        }
    }

    /// Starts to fetch the flows, if they are few.
    pub(in crate::node) fn prefetch(&self) {
        prefetch_few(self.senders.values());
        prefetch_few(self.receivers.values());
    }

    /// Takes a flow to send, whose times count from the start of the traffic.
    pub(in crate::node) fn add(&mut self, env: &mut Env, spec: FlowSpec) {
        let spec =
            FlowSpec { start: env.origin + spec.start, stop: env.origin + spec.stop, ..spec };
        env.unfinished += 1;
        match spec.after.and_then(|earlier| self.followers.get_mut(&earlier)) {
            Some(followers) => followers.push(spec),
            None => self.schedule(spec),
        }
        if env.has_workload(spec.label) {
            self.followers.entry(spec.id).or_default();
        }
    }

    /// Lists a flow for its start. A flow that follows a paced flow leaves the gap that the latter's last packet needs.
    fn schedule(&mut self, mut spec: FlowSpec) {
        if let Some(earlier) = spec.after.and_then(|earlier| self.senders.get(&earlier))
            && let Some(rate) = earlier.spec.rate
        {
            spec.start = spec.start.max(earlier.pacer.ready_at(rate));
        }
        self.pending.insert(self.pending.partition_point(|other| other.start <= spec.start), spec);
    }

    fn release_followers(&mut self, flow: FlowId) {
        for follower in self.followers.remove(&flow).unwrap_or_default() {
            self.schedule(follower);
        }
    }

    /// Returns when [`Self::poll`] has work.
    #[inline]
    pub(in crate::node) fn deadline(&self) -> Time {
        let start = self.pending.front().map_or(Time::NEVER, |spec| spec.start);
        self.timers.peek().map_or(start, |Reverse((at, _))| start.min(*at))
    }

    fn set_timer(&mut self, at: Time, flow: FlowId) {
        if at != Time::NEVER {
            self.timers.push(Reverse((at, flow)));
        }
    }

    /// Starts one flow, or runs one timer. The deadline must not lie in the future.
    pub(in crate::node) fn poll(&mut self, now: Time) {
        if let Some(spec) = self.pending.pop_front_if(|spec| spec.start <= now) {
            let flow = Sending {
                spec,
                has_turn: false,
                paced_until: Time::NEVER,
                pacer: Pacer::default(),
                serial: 0,
                unsent: spec.bytes,
                in_flight: 0,
                wire_in_flight: 0,
                acknowledged: 0,
                progress_at: now,
            };
            self.set_timer(flow.give_up_at(), spec.id);
            self.senders.insert(spec.id, flow);
            return self.actions.push_back(Action::Start(spec));
        }
        let Some(Reverse((at, id))) = self.timers.pop() else { return };
        let Some(flow) = self.senders.get_mut(&id) else { return };
        let give_up_at = flow.give_up_at();
        if give_up_at <= now {
            self.actions.push_back(Action::End(id, Some(FlowEventKind::Abandoned)));
        } else if flow.paced_until == at {
            flow.paced_until = Time::NEVER;
            self.actions.push_back(Action::Turn(flow.spec));
        } else {
            self.set_timer(give_up_at, id);
        }
    }

    /// Gives a flow turns, at once or when its pacer allows, unless it has them already.
    pub(in crate::node) fn request_turn(&mut self, now: Time, id: FlowId) {
        let Some(flow) = self.senders.get_mut(&id).filter(|flow| !flow.has_turn) else { return };
        flow.has_turn = true;
        match flow.spec.rate.map(|rate| flow.pacer.ready_at(rate)).filter(|&at| at > now) {
            Some(at) => {
                flow.paced_until = at;
                self.set_timer(at, id);
            }
            None => self.actions.push_back(Action::Turn(flow.spec)),
        }
    }

    /// Stops those of these `flows` that have not ended, whether they have started or not.
    pub(in crate::node) fn recall(&mut self, env: &mut Env, flows: &[FlowId]) {
        let mut not_waiting: FxHashSet<_> = flows.iter().copied().collect();
        let mut keep = |spec: &FlowSpec| !not_waiting.remove(&spec.id);
        self.pending.retain(&mut keep);
        self.followers.values_mut().for_each(|followers| followers.retain(&mut keep));
        for &flow in flows {
            if not_waiting.contains(&flow) {
                let Some(sending) = self.senders.get(&flow) else { continue };
                let sent = sending.spec.bytes - sending.unsent;
                env.tell(FlowNews::Recalled { flow, sent, acknowledged: sending.acknowledged });
                self.actions.push_back(Action::End(flow, None));
            } else {
                env.unfinished -= 1;
                env.tell(FlowNews::Recalled { flow, sent: 0, acknowledged: 0 });
                self.release_followers(flow);
            }
        }
    }

    /// Forgets a flow at its sender, and returns what the sender had of it.
    pub(in crate::node) fn end(
        &mut self,
        env: &mut Env,
        id: FlowId,
        kind: Option<FlowEventKind>,
    ) -> Option<Sending> {
        let flow = self.senders.remove(&id)?;
        env.unfinished -= 1;
        if kind == Some(FlowEventKind::Completed) {
            self.finished.push((id, env.now - env.origin));
        }
        if let Some(kind) = kind {
            env.tell_workload(flow.spec.label, id, kind);
        }
        self.release_followers(id);
        Some(flow)
    }

    /// Returns what the adapter knows of flows, as their sender or their receiver.
    pub(in crate::node) fn outcomes(&self) -> impl Iterator<Item = (FlowId, FlowOutcome)> {
        let sent = self.finished.iter().map(|&(id, at)| (id, Some(at), 0));
        let received = self.receivers.iter().map(|(&id, flow)| (id, None, flow.watched_bytes));
        sent.chain(received)
            .map(|(id, finished, watched_bytes)| (id, FlowOutcome { finished, watched_bytes }))
    }

    /// Returns the frame of a `segment` of a running flow. The frame will take `overhead` more bytes on the wire than
    /// its IP packet has now. `on_sent` is told the wire bytes of a data packet, and returns whether it asks for an ACK.
    #[inline]
    pub(in crate::node) fn send(
        &mut self,
        env: &mut Env,
        id: FlowId,
        segment: &Segment,
        (overhead, slack): (u64, Time),
        on_sent: impl FnOnce(u64) -> bool,
    ) -> Option<Frame> {
        let flow = self.senders.get_mut(&id)?;
        let FlowSpec { transport, label, destination, entropy, class, rate, .. } = flow.spec;
        let mut header = Header {
            kind: Kind::ToReceiver,
            transport,
            label,
            flow: id,
            serial: 0,
            timestamp: env.now.as_nanos(),
            transport_header: &segment.header,
        };
        let len = header.packet_headers_len() + segment.payload.unwrap_or(0);
        assert!(
            len <= self.mtu,
            "a transport has made a packet of {len} bytes, which is over the MTU"
        );
        if let Some(payload) = segment.payload {
            let wire = len as u64 + overhead;
            flow.serial = flow.serial.wrapping_add(1);
            flow.in_flight += payload as u64;
            flow.wire_in_flight += wire;
            header.serial = flow.serial;
            header.kind = if on_sent(wire) { Kind::DataAsking } else { Kind::Data };
            if let Some(rate) = rate {
                flow.pacer.sent(env.now, rate, wire, slack);
            }
            let counts = FlowCounts::of(&mut env.flow_counts, label.into());
            counts.sent += 1;
            let has_moved = flow.spec.bytes - flow.unsent < flow.spec.sent_before;
            counts.retransmitted += u64::from(segment.is_retransmission || has_moved);
            if !segment.is_retransmission {
                flow.unsent = flow.unsent.saturating_sub(payload as u64);
                if flow.unsent == 0 && !self.followers.is_empty() {
                    self.release_followers(id);
                }
            }
        }
        let route = (destination, segment.entropy.unwrap_or(entropy), class);
        self.frame(env, &header, route, len, |payload| header.fill(payload))
    }

    /// Returns a frame with an IP packet of `len` bytes, whose bytes after `header` are written by `fill`, unless
    /// they are a payload that is left out.
    #[inline]
    pub(super) fn frame(
        &self,
        env: &mut Env,
        header: &Header,
        (peer, entropy, class): (HostId, u16, u8),
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Option<Frame> {
        let is_hollow = header.kind.is_data() && !env.has_payloads;
        let written = if is_hollow { header.packet_headers_len() } else { len };
        let Some(frame) = env.pool.alloc_headers(TAGGED_LEN + len, TAGGED_LEN + written) else {
            env.counters.drops[DropReason::Pool] += 1;
            return None;
        };
        let [from, to] = [self.host, peer].map(|host| address::of_host(host).to_bits());
        let datagram = Datagram {
            source: (from, entropy),
            destination: (to, flow::PORT),
            class,
            ttl: self.ttl,
            id: 0,
        };
        let packet = &mut env.pool.bytes_mut(&frame)[TAGGED_LEN..];
        let rest = header.emit(datagram, packet);
        if !is_hollow {
            fill(rest);
        }

        let metadata = Metadata::new(env.now, PortId::default(), self.lanes.entry(class));
        *env.pool.metadata_mut(&frame) =
            Metadata { is_feedback: header.kind.is_for_sender(), ..metadata };
        Some(frame)
    }

    /// Notes a packet at its flow's receiver. `route` has the sender, the entropy and the class. Returns whether the
    /// transport is to get the packet, which it does unless that is a duplicate, or not `is_intact`.
    #[inline]
    pub(in crate::node) fn receive(
        &mut self,
        env: &mut Env,
        header: &Header,
        (peer, entropy, class): (HostId, u16, u8),
        is_intact: bool,
    ) -> bool {
        let Header { transport, label, serial, .. } = *header;
        let blank = || Receiving::new((peer, entropy, class), transport, label);
        let flow = self.receivers.entry(header.flow).or_insert_with(blank);
        flow.entropy = entropy;
        if !header.kind.is_data() {
            return true;
        }
        if !is_intact {
            env.note_corrupt(label, header.flow);
            return false;
        }
        let counts = FlowCounts::of(&mut env.flow_counts, label.into());
        let ahead = serial.wrapping_sub(flow.newest);
        let sent = Time::nanos(header.timestamp);
        // Serial numbers wrap within a long outage, so they decide only among packets that left at about the same time.
        let is_newest = match sent.as_nanos().abs_diff(flow.newest_sent.as_nanos()) {
            0 => ahead as i16 > 0,
            gap => (sent > flow.newest_sent) == (gap <= flow::TIMESTAMP_MASK / 2),
        };
        if is_newest || flow.seen == 0 {
            flow.seen = flow.seen.unbounded_shl(u32::from(ahead.wrapping_sub(1)) + 1);
            flow.newest = serial;
            flow.newest_sent = sent;
        }
        let behind = flow.newest.wrapping_sub(serial);
        let bit = 1u128.unbounded_shl(behind.into());
        if flow.seen & bit != 0 {
            counts.duplicated += 1;
            return false;
        }
        flow.seen |= bit;
        counts.delivered += 1;
        counts.reordered += u64::from(behind > 0);
        let latency = header.age(env.now);
        if env.now - latency >= env.window.start {
            counts.latency.record(latency.as_nanos());
        }
        true
    }

    /// Counts a total of `len` IP bytes for the round of an in-network collective, whose chunk left at `sent_at`.
    pub(in crate::node) fn accept_total(
        &mut self,
        env: &mut Env,
        round: &FlowSpec,
        len: u64,
        sent_at: Time,
    ) {
        let blank = || Receiving::new((round.source, 0, round.class), round.transport, round.label);
        self.receivers.entry(round.id).or_insert_with(blank).accept(env, round.id, self.host, len);
        let counts = FlowCounts::of(&mut env.flow_counts, round.label.into());
        counts.delivered += 1;
        if sent_at >= env.window.start {
            counts.latency.record((env.now - sent_at).as_nanos());
        }
    }
}

impl Env {
    /// Notes that a packet of `flow` has arrived with a wrong byte.
    #[cold]
    pub(in crate::node) fn note_corrupt(&mut self, label: u16, flow: FlowId) {
        FlowCounts::of(&mut self.flow_counts, label.into()).corrupt += 1;
        self.tell_workload(label, flow, FlowEventKind::Corrupted);
    }
    /// Returns whether a workload reacts to the flows of the traffic with this `label`.
    fn has_workload(&self, label: u16) -> bool {
        self.workload_labels.contains(&label)
    }

    pub(in crate::node) fn tell_workload(&mut self, label: u16, flow: FlowId, kind: FlowEventKind) {
        if self.has_workload(label) {
            self.tell(FlowNews::Event(FlowEvent { flow, kind, at: self.now - self.origin }));
        }
    }

    /// Passes `news` to the code that starts flows, if any listens.
    pub(in crate::node) fn tell(&mut self, news: FlowNews) {
        if !self.workload_labels.is_empty() {
            self.flow_events.push(news);
            self.interrupt_at = self.interrupt_at.min(self.now);
        }
    }
}
