//! Where an adapter's queues and its congestion control meet its [transports](crate::node::transport).

use crate::memory::prefetch;
use smallvec::SmallVec;
use xorfabric_proto::faults::Health;
use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN};
use xorfabric_proto::wire::flow::{Header, Kind};
use xorfabric_proto::wire::rate::{Measurement, Stamp};
use xorfabric_proto::wire::{ip, order};
use xorfabric_proto::{FlowId, HostId, Lane, LanePlan, LaneSet, Time, address};

use super::rate::{Arrival, RateControl, Sample};
use super::{Adapter, DropReason, Env, Frame, QueueKey};
use crate::node::transport::{
    Action, AnyTransport, Echo, Flow, FlowNews, FlowOutcome, FlowSpec, FlowTable, Nic, Packet,
    Transport, with_transport,
};

/// The reliable flows of an adapter.
pub(super) struct Flows {
    pub(super) table: FlowTable,
    transports: Vec<AnyTransport>,
    lossless: LaneSet,
    /// Whether the adapter's link worked when that was last reported.
    is_link_up: bool,
    /// When the table or a transport next has work.
    pub(super) deadline: Time,
}

impl Flows {
    pub(super) fn new(table: FlowTable, transports: Vec<AnyTransport>, lossless: LaneSet) -> Self {
        Self { table, transports, lossless, is_link_up: true, deadline: Time::NEVER }
    }

    /// Starts to fetch the state of the flows, if they are few.
    pub(super) fn prefetch(&self) {
        prefetch(&self.transports[..]);
        self.table.prefetch();
        for transport in &self.transports {
            if let AnyTransport::Uet(uet) = transport {
                uet.prefetch();
            }
        }
    }

    /// Returns whether the transport of a running `flow` takes its packets in any order.
    pub(super) fn takes_any_order(&self, flow: FlowId) -> bool {
        self.table.senders.get(&flow).is_some_and(|flow| {
            with_transport!(&self.transports[usize::from(flow.spec.transport)], |own| own
                .takes_any_order())
        })
    }
}

/// Returns a flow's channel. Each flow or connection has its own, unless congestion control keeps one state for each
/// destination.
#[inline]
fn channel_of(rate: Option<&RateControl>, lanes: &LanePlan, spec: &FlowSpec) -> QueueKey {
    let is_alone = rate.is_none_or(|rate| rate.limiter.is_per_flow);
    QueueKey {
        destination: spec.destination.into(),
        lane: lanes.entry(spec.class),
        flow: is_alone.then_some(spec.connection.unwrap_or(spec.id)),
    }
}

/// Calls a method of the transport with the number `$number`, with a `Nic` as the method's first argument.
macro_rules! call {
    ($adapter:expr, $env:expr, $number:expr, $method:ident($($argument:expr),*)) => {{
        let Flows { table, transports, .. } = &mut *$adapter.flows;
        let (rate, lanes) = ($adapter.rate_control.as_deref(), &$adapter.lanes);
        let window_of = &|spec: &FlowSpec| {
            rate.map_or(u64::MAX, |own| own.limiter.window(channel_of(rate, lanes, spec)))
        };
        let nic = &mut Nic { env: $env, table, window_of };
        with_transport!(&mut transports[usize::from($number)], |own| own.$method(nic $(, $argument)*))
    }};
}

impl Adapter {
    /// Lets the adapter send and receive flows. Call it before any traffic.
    pub(crate) fn enable_flows(&mut self) {
        self.has_flows = true;
        self.has_shims = true;
    }

    pub(crate) fn add_flow(&mut self, env: &mut Env, spec: FlowSpec) {
        // A daemon may send flows for a run that it has started without any.
        self.enable_flows();
        self.flows.table.add(env, spec);
        self.flows.deadline = self.flows.deadline.min(self.flows.table.deadline());
    }

    /// Returns what the adapter knows of flows, as their sender or their receiver.
    pub(crate) fn outcomes(&self) -> impl Iterator<Item = (FlowId, FlowOutcome)> {
        self.flows.table.outcomes()
    }

    /// Stops those of these `flows` that have not ended, and reports how far each has got.
    pub(crate) fn recall_flows(&mut self, env: &mut Env, flows: &[FlowId]) {
        self.flows.table.recall(env, flows);
        self.act(env, None);
    }

    /// Reports the health of the adapter's link if it has changed, so that flows can move between a host's adapters.
    pub(super) fn report_link(&mut self, env: &mut Env) {
        let is_up = self.port.health() == Health::Up;
        if std::mem::replace(&mut self.flows.is_link_up, is_up) != is_up {
            env.tell(FlowNews::Link { adapter: self.host, is_up });
        }
    }

    #[inline]
    fn channel_of(&self, spec: &FlowSpec) -> QueueKey {
        channel_of(self.rate_control.as_deref(), &self.lanes, spec)
    }

    /// Starts the flows that are due, and runs the timers of the table and the transports.
    #[inline(never)]
    pub(super) fn run_flow_timers(&mut self, env: &mut Env) {
        while self.flows.table.deadline() <= env.now {
            self.flows.table.poll(env.now);
            self.act(env, None);
        }
        self.run_rank_timers(env);
        for number in 0..self.flows.transports.len() {
            if with_transport!(&self.flows.transports[number], |own| own.timer()) <= env.now {
                call!(self, env, number, on_timer());
                let timer = with_transport!(&self.flows.transports[number], |own| own.timer());
                assert!(timer > env.now, "a transport's `on_timer` has left its timer in the past");
            }
        }
        self.act(env, None);
    }

    /// Performs the actions that a transport or the flow table has queued. If an ACK caused them, congestion control
    /// gets the ACK's `sample` together with the bytes that the transport has found acknowledged.
    #[inline]
    pub(super) fn act(&mut self, env: &mut Env, mut sample: Option<(QueueKey, &Sample)>) {
        while let Some(action) = self.flows.table.actions.pop_front() {
            match action {
                Action::Start(spec) if let Some(rank) = self.rank_of(spec.label) => {
                    self.start_round(env.now, rank, spec)
                }
                Action::Start(spec) => {
                    let flow = Flow {
                        id: spec.id,
                        destination: spec.destination,
                        bytes: spec.bytes,
                        packet_len: spec.packet_len.into(),
                        is_lossless: self.flows.lossless.contains(self.lanes.entry(spec.class)),
                        spray: spec.spray,
                        connection: spec.connection,
                    };
                    call!(self, env, spec.transport, start_flow(&flow));
                }
                Action::Turn(spec) => {
                    let channel = self.channel_of(&spec);
                    self.queues.enrol(channel, spec.id);
                    self.port.set_backlog(channel.lane, !self.queues.is_empty(channel.lane));
                }
                Action::Acked(spec, bytes) => {
                    let channel = self.channel_of(&spec);
                    let sample =
                        sample.take_if(|(own, _)| *own == channel).map(|(_, sample)| sample);
                    self.tell_limiter(channel, |limiter| {
                        limiter.on_acked(env.now, channel, bytes, sample)
                    });
                }
                Action::Lost(spec, bytes, loss) => {
                    let channel = self.channel_of(&spec);
                    self.tell_limiter(channel, |limiter| {
                        limiter.on_lost(env.now, channel, bytes, loss)
                    });
                }
                Action::Send(frame) => self.send_own(env, frame),
                Action::End(id, kind) => {
                    let Some(flow) = self.flows.table.end(env, id, kind) else { continue };
                    if let Some(rank) = self.rank_of(flow.spec.label) {
                        self.ranks[rank].stop();
                    }
                    with_transport!(
                        &mut self.flows.transports[usize::from(flow.spec.transport)],
                        |own| own.end_flow(id)
                    );
                    let channel = self.channel_of(&flow.spec);
                    self.tell_limiter(channel, |limiter| {
                        limiter.on_flow_end(channel, id, flow.wire_in_flight)
                    });
                }
            }
        }
        if let Some((channel, sample)) = sample {
            self.tell_limiter(channel, |limiter| {
                limiter.on_acked(env.now, channel, 0, Some(sample))
            });
        }
        let timers =
            self.flows.transports.iter().map(|any| with_transport!(any, |own| own.timer()));
        self.flows.deadline =
            timers.fold(self.flows.table.deadline().min(self.rank_timer()), Time::min);
    }

    /// Returns the packet of the flow whose turn it is on `lane`, if the flow still has one.
    #[inline]
    pub(super) fn make_packet(&mut self, env: &mut Env, lane: Lane, id: FlowId) -> Option<Frame> {
        let spec = self.flows.table.senders.get(&id).map(|flow| flow.spec);
        if let Some(rank) = spec.and_then(|spec| self.rank_of(spec.label)) {
            return self.make_chunk(env, lane, rank, id);
        }
        let segment = spec.and_then(|spec| call!(self, env, spec.transport, on_turn(id)));
        let has_more = segment.as_ref().is_some_and(|segment| segment.has_more);
        let keeps_turn = has_more && spec.is_some_and(|spec| spec.rate.is_none());
        let channel = self.queues.next_channel(lane)?;
        self.queues.end_turn(lane, keeps_turn);

        let added = self.int.map_or(0, |int| int.source_len())
            + if self.order.is_some() && !self.flows.takes_any_order(id) { order::LEN } else { 0 };
        let overhead =
            ethernet::wire_len(TAGGED_LEN + self.host_mtu + added) - self.host_mtu as u64;
        let now = env.now;
        let on_sent = |bytes| {
            let limiter = self.rate_control.as_mut().map(|rate| &mut rate.limiter);
            limiter.is_some_and(|limiter| {
                limiter.on_sent(now, channel, bytes, self.queues.holds(channel))
            })
        };
        let table = &mut self.flows.table;
        let frame = segment.and_then(|segment| {
            table.send(env, id, &segment, (overhead, self.frame_time), on_sent)
        });
        if !keeps_turn && let Some(flow) = table.senders.get_mut(&id) {
            flow.has_turn = false;
            if has_more {
                table.request_turn(now, id);
            }
        } else if spec.is_none()
            && let Some(rate) = &mut self.rate_control
        {
            // The flow has ended, but its turn has made the limiter create new state for it. Free that state.
            rate.limiter.on_flow_end(channel, id, 0);
        }
        self.port.set_backlog(lane, !self.queues.is_empty(lane));
        self.act(env, None);
        frame
    }

    /// Consumes a packet from the fabric if it belongs to a reliable flow, and returns any other packet.
    #[inline(always)]
    pub(super) fn intercept(&mut self, env: &mut Env, frame: Frame) -> Option<Frame> {
        if !self.has_flows {
            return Some(frame);
        }
        let bytes = &env.pool.bytes(&frame)[TAGGED_LEN..];
        let Some(ip_packet) = ip::Packet::parse(bytes) else { return Some(frame) };
        let Some((header, rest)) = Header::parse(&ip_packet) else {
            return if self.ranks.is_empty() { Some(frame) } else { self.take_total(env, frame) };
        };
        let peer = address::node_at(ip_packet.source()).and_then(|node| node.host());
        let is_known = usize::from(header.label) < env.refused.len()
            && usize::from(header.transport) < self.flows.transports.len();
        let Some(peer) = peer.filter(|peer| is_known && peer.index() < self.host_count) else {
            env.discard(frame, DropReason::Malformed);
            return None;
        };
        let own_header = SmallVec::<[u8; 32]>::from_slice(header.transport_header);
        let header = Header { transport_header: &own_header, ..header };
        if header.kind.is_for_sender() {
            let measurement = Measurement::parse(rest).unwrap_or_default();
            self.on_packet_for_sender(env, peer, &header, &measurement);
        } else {
            let arrival = Arrival {
                source: peer,
                lane: self.lanes.entry(ip_packet.class()),
                flow: Some(header.flow),
                is_marked: ip::ecn(bytes) == ip::CE,
                asks: header.kind == Kind::DataAsking,
                sent: Stamp::new(Time::nanos(header.timestamp)),
                routers: self.host_ttl.wrapping_sub(ip_packet.ttl()),
                len: ip_packet.total_len(),
            };
            let route =
                (peer, ip_packet.ports().map_or(0, |(entropy, _)| entropy), ip_packet.class());
            let payload = header.kind.is_data().then_some(rest.len() as u64);
            let is_intact = !env.has_payloads || header.is_intact(rest);
            if self.flows.table.receive(env, &header, route, is_intact) {
                self.on_packet_for_receiver(env, arrival, &header, payload);
            }
        }
        env.pool.free(frame);
        None
    }

    #[inline]
    fn on_packet_for_receiver(
        &mut self,
        env: &mut Env,
        arrival: Arrival,
        header: &Header,
        payload: Option<u64>,
    ) {
        let mut packet = Packet {
            flow: header.flow,
            peer: arrival.source,
            header: header.transport_header,
            payload,
            is_trimmed: header.kind.is_trimmed(),
            is_last_hop: header.kind == Kind::TrimmedLast,
            is_marked: arrival.is_marked,
            wants_ack: false,
            rtt: None,
        };
        let table = &mut self.flows.table;
        if payload.is_some() {
            let mut is_marked = arrival.is_marked;
            if let Some(rate) = &mut self.rate_control {
                let verdict = rate.feedback.observe(env.now, &arrival);
                packet.wants_ack = verdict.is_due;
                is_marked = verdict.is_marked;
                env.counters.feedback_packets += u64::from(verdict.is_due);
                table.measurement.queueing_delay = verdict.queueing_delay;
                table.measurement.links.clear();
                table.measurement.links.append(&mut rate.measurement.links);
            }
            table.echo = Some(Echo { flow: header.flow, timestamp: header.timestamp, is_marked });
        }
        call!(self, env, header.transport, on_receive(&packet));
        self.flows.table.echo = None;
        self.act(env, None);
    }

    fn on_packet_for_sender(
        &mut self,
        env: &mut Env,
        peer: HostId,
        header: &Header,
        measurement: &Measurement,
    ) {
        let Some(spec) = self.flows.table.senders.get(&header.flow).map(|flow| flow.spec) else {
            return;
        };
        let is_marked = header.kind == Kind::MarkedAck;
        let rtt = (header.kind != Kind::ToSender).then(|| header.age(env.now));
        let packet = Packet {
            flow: header.flow,
            peer,
            header: header.transport_header,
            payload: None,
            is_trimmed: false,
            is_last_hop: false,
            is_marked,
            wants_ack: false,
            rtt,
        };
        call!(self, env, spec.transport, on_ack(&packet));
        let sample = rtt.map(|rtt| Sample { rtt, is_marked, measurement });
        let channel = self.channel_of(&spec);
        self.act(env, sample.as_ref().map(|sample| (channel, sample)));
    }
}
