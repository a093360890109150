//! The adapter: a host's NIC. The fabric is lossless from here on.
//!
//! The adapter trusts nothing from its host. Only IP packets pass, each under a new Ethernet header.
//!
//! A packet goes out by `receive`, `accept`, the [`Queues`], `send_packets` and, if it gets shims, `encapsulate`. It
//! comes in by `receive`, `deliver`, `deliver_whole` and `hand_over`.

mod collectives;
mod flows;
mod neighbor;
mod order;
mod parity;
mod queues;
mod rank;
mod rate;

mod repair;
mod shims;

use self::parity::Parity;
use self::rank::Rank;
use crate::memory::prefetch;
use xorfabric_proto::congestion::Path;
use xorfabric_proto::faults::Health;
use xorfabric_proto::table::{Common, Int, PortTable};
use xorfabric_proto::wire::ethernet::{self, Header, Mac, TAG_LEN, TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::wire::neighbor::Message;
use xorfabric_proto::wire::{self, ipv4, ipv6};
use xorfabric_proto::{FlowId, HostId, Lane, LanePlan, NodeId, PortId, Time, address};

use self::flows::Flows;
use self::order::Resequencer;
use self::queues::{QueueKey, Queues};
use self::rate::RateControl;
use self::repair::Repair;
use super::link::FrameKind;
use super::transport::{AnyTransport, FlowTable};
use super::{Departure, Env, Event, Logic, Port, tag_packet, telemetry};
use crate::congestion::Controller;
use crate::counters::DropReason;
use crate::pool::{Batch, Frame, FrameRef, Pool, Queue};

/// The adapter's port to its router, which is the port that the adapter's table describes.
const FABRIC_PORT: PortId = PortId::new(0);
/// The adapter's port to its host. Like the bus of a real NIC, it is not paced.
pub(crate) const HOST_PORT: PortId = PortId::new(1);

/// The node id of the first adapter in INT reports. A router's node id is its number.
const FIRST_SINK: u32 = 1 << 16;

pub(crate) struct Adapter {
    host: HostId,
    host_count: usize,
    host_mtu: usize,
    host_mac: Mac,
    /// The hello intervals until the adapter next asks for the host's MAC. `Some` only for an external host whose
    /// MAC is not known yet.
    ask_in: Option<u8>,
    /// The MAC that the adapter shows its host, which is that of the router's end of the link.
    gateway_mac: Mac,
    lanes: LanePlan,
    int: Option<Int>,
    host_ttl: u8,
    /// The time that the longest frame takes on the adapter's link, rounded up.
    frame_time: Time,
    /// Whether routers may move a packet to the lanes of another class.
    has_queue_policy: bool,
    pub(super) port: Port,
    queues: Queues,
    order: Option<Box<Resequencer>>,
    repair: Option<Box<Repair>>,
    parity: Option<Box<Parity>>,
    ranks: Vec<Rank>,
    rate_control: Option<Box<RateControl>>,
    flows: Box<Flows>,
    has_flows: bool,
    /// Whether the adapter restores order, repairs, controls rates or has flows. If so, packets get their INT
    /// only as they leave.
    has_shims: bool,
    /// The frames for the host that the current call has produced so far.
    to_host: Queue,
}

impl Logic for Adapter {
    fn on_frames(&mut self, env: &mut Env, port: PortId, mut frames: Batch) {
        if port == FABRIC_PORT {
            self.port.hear(env, &mut frames);
        }
        while let Some(frame) = frames.pop_to_read(&env.pool) {
            self.receive(env, port, frame);
        }
        self.send_to_host(env);
    }

    fn poll(&mut self, env: &mut Env) {
        if self.port.tick_at() <= env.now {
            self.change_port(env, Port::tick);
            self.ask_for_host(env);
        }
        if let Some(order) = self.order.as_mut().filter(|order| order.deadline() <= env.now) {
            order.poll(env);
            self.collect_in_order(env);
            self.send_to_host(env);
        }
        if let Some(repair) = self.repair.as_mut().filter(|repair| repair.deadline() <= env.now) {
            repair.poll(env);
            self.collect_from_repair(env);
            self.send_to_host(env);
        }
        if let Some(parity) = self.parity.as_mut().filter(|parity| parity.deadline() <= env.now) {
            parity.poll(env);
            self.collect_from_parity(env);
        }
        if self.flows.deadline <= env.now {
            self.run_flow_timers(env);
        }
        while self.port.deadline(self.queues.wake_at()) <= env.now {
            if self.rate_control.is_some() {
                self.park(env.now);
            }
            if !self.port.send_control(env) {
                self.send_packets(env);
            }
        }
    }

    #[inline(always)]
    fn deadline(&self) -> Time {
        let repair = self.repair.as_ref().map_or(Time::NEVER, |repair| repair.deadline());
        let repair = self.parity.as_ref().map_or(repair, |parity| parity.deadline());

        let order = self.order.as_ref().map_or(Time::NEVER, |order| order.deadline());
        let timers = self.port.tick_at().min(order).min(repair).min(self.flows.deadline);
        self.port.deadline(self.queues.wake_at()).min(timers)
    }

    fn prefetch(&self, _: &Pool, _: usize) {
        prefetch(self);
        if self.has_flows {
            prefetch(&*self.flows);
            self.rate_control.as_deref().into_iter().for_each(prefetch);
            self.queues.prefetch();
            self.rate_control.iter().for_each(|rate| rate.limiter.prefetch());
            self.flows.prefetch();
        }
    }

    fn ports_mut(&mut self) -> &mut [Port] {
        std::slice::from_mut(&mut self.port)
    }

    fn ports(&self) -> &[Port] {
        std::slice::from_ref(&self.port)
    }
}

impl Adapter {
    pub(crate) fn new(
        common: &Common,
        host: HostId,
        table: &PortTable,
        controllers: Vec<(Path, Controller)>,
        transports: Vec<AnyTransport>,
    ) -> Self {
        Self {
            host,
            host_count: common.host_count,
            host_mtu: common.host_mtu,
            host_mac: address::mac(host.into(), FABRIC_PORT),
            ask_in: common.is_multi_process().then_some(0),
            gateway_mac: address::mac(table.peer, table.peer_port),
            lanes: common.lanes.clone(),
            int: common.int,
            port: Port::new(common, host.into(), FABRIC_PORT, table),
            queues: Queues::new(common.adapter_buffer),
            order: (common.reordering)
                .map(|settings| Box::new(Resequencer::new(common, settings, host, &table.paths))),
            repair: (common.repair)
                .map(|settings| Box::new(Repair::new(common, settings, host, &table.paths))),
            parity: common
                .parity
                .map(|settings| Box::new(Parity::new(common, settings, host, table))),
            ranks: table
                .groups
                .iter()
                .map(|&own| Rank::new(own, [host.into(), table.peer]))
                .collect(),
            host_ttl: common.host_ttl,
            frame_time: table.link.frame_time(common.plain_frame()) + Time::nanos(1),
            has_queue_policy: common.queue_policy.is_some(),
            rate_control: RateControl::new(common, host, table, controllers).map(Box::new),
            flows: Box::new(Flows::new(FlowTable::new(common, host), transports, common.lossless)),
            has_flows: false,
            has_shims: common.reordering.is_some()
                || common.restores_packets()
                || common.rate_control.is_some(),
            to_host: Queue::default(),
        }
    }

    /// Applies `change` to the port. If the link is then down, drops all frames that are queued for it.
    pub(super) fn change_port(&mut self, env: &mut Env, change: impl FnOnce(&mut Port, &mut Env)) {
        change(&mut self.port, env);
        self.report_link(env);
        if self.port.health() != Health::Down {
            return;
        }
        self.queues.wake_due(Time::NEVER);
        for lane in self.lanes.data().iter() {
            let mut frames = self.queues.flush(&mut env.pool, lane);
            self.port.dequeued(env, lane, frames.bytes() as usize, false);
            self.port.set_backlog(lane, !self.queues.is_empty(lane));
            while let Some(frame) = frames.pop(&env.pool) {
                self.port.lose(env, frame);
            }
        }
    }

    /// Forgets the state kept for the hosts whose adapters have restarted, which `are_new` selects.
    pub(crate) fn forget(&mut self, env: &mut Env, are_new: impl Fn(HostId) -> bool) {
        self.rate_control.iter_mut().for_each(|rate| rate.feedback.forget(&are_new));
        self.parity.iter_mut().for_each(|parity| parity.forget(&are_new));
        if let Some(order) = &mut self.order {
            order.forget(env, &are_new);
            self.collect_in_order(env);
        }
        if let Some(repair) = &mut self.repair {
            repair.forget(env, &are_new);
            self.collect_from_repair(env);
        }
        self.send_to_host(env);
    }

    /// Returns the most bytes that the adapter has held to restore the order of packets.
    pub(super) fn peak_reorder_bytes(&self) -> u64 {
        self.order.as_ref().map_or(0, |order| order.peak_bytes)
    }

    /// Returns whether a `packet` with this `shim` of parity is for this adapter, which has had it or has restored it.
    pub(crate) fn has_received(&self, packet: &Packet, shim: wire::parity::Shim) -> bool {
        let [from, to] =
            [packet.source(), packet.destination()].map(|end| address::node_at(end)?.host());
        let peer = from.map(|host| (host, self.lanes.entry(packet.class())));
        to == Some(self.host)
            && self
                .parity
                .as_ref()
                .zip(peer)
                .is_some_and(|(own, peer)| own.has(peer, shim.sequence))
    }

    /// Keeps all packets out of the fabric, or lets them in again once the response to a fault is in place.
    pub(crate) fn hold(&mut self, now: Time, is_held: bool) {
        self.port.hold(is_held);
        if let Some(order) = self.order.as_mut().filter(|_| !is_held) {
            order.expect_loss(now);
        }
    }

    #[inline(always)]
    fn receive(&mut self, env: &mut Env, port: PortId, frame: Frame) {
        let Some(header) = Header::parse(env.pool.bytes(&frame)) else {
            return env.discard(frame, DropReason::Malformed);
        };
        match (port, header.lane, header.ether_type) {
            (HOST_PORT, None, ethernet::IPV4 | ethernet::IPV6) => {
                env.note_new(&frame, Event::entered);
                match header.ether_type {
                    ethernet::IPV4 => self.accept::<false>(env, frame),
                    _ => self.accept::<true>(env, frame),
                }
            }
            (HOST_PORT, None, ethernet::ARP) => {
                match Message::parse_arp(&env.pool.bytes(&frame)[UNTAGGED_LEN..]) {
                    Some(message) => self.answer(env, frame, Some(message)),
                    None => env.discard(frame, DropReason::Malformed),
                }
            }
            (HOST_PORT, Some(_), ethernet::IPV4 | ethernet::IPV6 | ethernet::ARP)
                if ethernet::vlan(env.pool.bytes(&frame)) == 0 =>
            {
                self.receive_tagged(env, frame)
            }
            (FABRIC_PORT, Some(lane), ethernet::IPV4 | ethernet::IPV6) => {
                self.deliver(env, frame, lane)
            }
            (FABRIC_PORT, None, _) => {
                self.port.on_control(env, frame);
                self.report_link(env);
            }
            _ => env.discard(frame, DropReason::Unsupported),
        }
    }

    /// Takes a host's frame without its priority tag. As for any packet, the DSCP decides the class.
    #[inline(never)]
    fn receive_tagged(&mut self, env: &mut Env, frame: Frame) {
        let bytes = env.pool.bytes_mut(&frame);
        bytes.copy_within(..ethernet::ADDRESSES_LEN, TAG_LEN);
        let len = bytes.len() - TAG_LEN;
        env.pool.trim(&frame, TAG_LEN, len);
        self.receive(env, HOST_PORT, frame);
    }

    /// Starts as many packets as the free link takes at once.
    #[inline]
    fn send_packets(&mut self, env: &mut Env) {
        let (mut burst, mut count) = (Queue::default(), 0);
        while count < self.port.link.burst
            && let Some(lane) = self.port.next_lane()
            && let channel = self.has_shims.then(|| self.queues.next_channel(lane))
            && let flow = self.has_flows.then(|| self.queues.next_flow(lane)).flatten()
            && let Some(frame) = self.take_turn(env, lane, flow)
        {
            let len = match channel {
                Some(channel) => self.encapsulate(env, &frame, lane, channel, flow),
                None => env.pool.len(&frame),
            };
            let now = env.now;
            let left = |frame: FrameRef| Event::left(now, frame, (&self.port, lane));
            // The journal has seen a host's packet as it entered, but not the adapter's own.
            if flow.is_some() || channel == Some(None) {
                env.note_new(&frame, left)
            } else {
                env.note(&frame, left)
            }
            self.port.took_turn(now, 1, len);
            burst.push(&mut env.pool, frame);
            count += 1;
        }
        if count > 0 {
            self.port.link.send(env, burst, count, FrameKind::Packet);
        }
    }

    #[inline(always)]
    fn take_turn(&mut self, env: &mut Env, lane: Lane, flow: Option<FlowId>) -> Option<Frame> {
        if let Some(flow) = flow {
            return self.make_packet(env, lane, flow);
        }
        let frame = self.queues.pop(&env.pool, lane)?;
        self.port.dequeued(env, lane, env.pool.len(&frame), self.queues.is_empty(lane));
        Some(frame)
    }

    #[inline(always)]
    fn send_to_host(&mut self, env: &mut Env) {
        if !self.to_host.is_empty() {
            let frames = std::mem::take(&mut self.to_host).into_batch();
            env.departures.push(Departure { port: HOST_PORT, arrives: env.now, frames });
        }
    }

    /// Returns the node by which packets `to` there are queued. All that are not for a host share one queue, so
    /// an address scan creates no more queues.
    #[inline(always)]
    fn destination(&self, to: Option<NodeId>) -> NodeId {
        let is_host =
            |node: &NodeId| node.host().is_some_and(|host| host.index() < self.host_count);
        to.filter(is_host).unwrap_or(self.port.peer.0)
    }

    /// Returns the IP bytes in the queue that the host's next packet of this `class` would join on its way `to` there.
    pub(crate) fn backlog(&self, to: Option<NodeId>, class: u8) -> u64 {
        self.queues.ip_bytes(self.destination(to), self.lanes.entry(class))
    }

    /// Queues a packet from the host for the fabric.
    #[inline(always)]
    fn accept<const V6: bool>(&mut self, env: &mut Env, frame: Frame) {
        let mut view = env.pool.view(&frame);
        let bytes = &view.bytes()[UNTAGGED_LEN..];
        let packet = match V6 {
            true => ipv6::Packet::parse(bytes).map(Packet::V6),
            false => ipv4::Packet::parse(bytes).map(Packet::V4),
        };
        let Some(packet) = packet else { return env.discard(frame, DropReason::Malformed) };
        let to = packet.destination();
        if V6 && (to.is_multicast() || ip::is_link_local(to) || Message::is_discovery(&packet)) {
            let message = Message::parse_discovery(&{ packet });
            return self.answer(env, frame, message);
        }
        let destination = self.destination(address::node_at(to));
        let (len, lane) = (packet.total_len(), self.lanes.entry(packet.class()));
        // RFC 1812 section 5.3.4. Also, routers' packets are not charged, so one that posed as such would escape PFC.
        let is_martian = view.bytes()[0] & 1 != 0 && ip::is_one_host(to)
            || !ip::may_forward_from(packet.source())
            || address::node_at(packet.source()).is_some_and(|node| node.router().is_some());
        if is_martian {
            return env.discard(frame, DropReason::Martian);
        } else if len > self.host_mtu {
            return env.discard(frame, DropReason::Mtu);
        } else if self.repair.is_some() && packet.protocol() == wire::repair::PROTOCOL
            || self.parity.is_some() && packet.protocol() == wire::parity::PROTOCOL
            || !self.ranks.is_empty() && wire::reduction::Header::parse(&packet).is_some()
            || self.order.is_some() && packet.protocol() == wire::order::PROTOCOL
            || self.rate_control.is_some() && packet.protocol() == wire::rate::PROTOCOL
            || self.has_flows && wire::flow::Header::parse(&packet).is_some()
        {
            return env.discard(frame, DropReason::Unsupported);
        } else if self.port.health() == Health::Down {
            return self.port.lose(env, frame);
        } else if !self.queues.has_room(destination, lane, len) {
            env.counters.refused += 1;
            if let Some(count) = (env.label)(bytes).and_then(|label| env.refused.get_mut(label)) {
                *count += 1;
            }
            env.note(&frame, |_| Event::Refused);
            return env.pool.free(frame);
        }

        // A fragment has no place for a UDP header, so it travels without INT.
        let int = self
            .int
            .filter(|_| packet.is_whole() && !self.has_shims)
            .map(|int| (packet.flow_hash(), int));
        view.trim(0, UNTAGGED_LEN + len);
        view.grow_front(TAG_LEN);
        if let Some((flow_hash, settings)) = int {
            telemetry::encapsulate(&mut view, flow_hash, settings);
        }
        let (frame_len, header) = (view.len(), &mut view.bytes_mut()[..TAGGED_LEN]);
        ethernet::emit_tagged(header, lane, if V6 { ethernet::IPV6 } else { ethernet::IPV4 });
        self.port.address(header);
        self.port.queued(env, lane, frame_len);
        self.queues.push(&mut env.pool, destination, lane, len, frame);
    }

    /// Decapsulates a packet from the fabric, and passes it on towards the host.
    #[inline(always)]
    fn deliver(&mut self, env: &mut Env, frame: Frame, mut lane: Lane) {
        if self.has_queue_policy
            && let Some(packet) = Packet::parse(&env.pool.bytes(&frame)[TAGGED_LEN..])
        {
            lane = self.lanes.entry(packet.class());
        }
        env.note(&frame, |_| Event::Arrived);
        if let Some((reporter, settings)) = env.collector.reporter.as_mut().zip(self.int) {
            reporter.report(
                FIRST_SINK + self.host.index() as u32,
                env.pool.bytes(&frame),
                settings,
            );
        }
        if self.rate_control.is_some() {
            self.take_links(env, &frame);
        } else if let Some(settings) = self.int {
            let is_watched = env.window.contains(&env.now);
            telemetry::sink(env.pool.view(&frame), &mut env.collector, is_watched, settings);
        }
        match self.parity {
            Some(_) => self.deliver_piece(env, frame, lane),
            None => self.deliver_whole(env, frame, lane),
        }
    }

    /// Passes on towards the host a packet that has neither INT nor parity's shim.
    #[inline(always)]
    fn deliver_whole(&mut self, env: &mut Env, mut frame: Frame, lane: Lane) {
        if self.rate_control.is_some() {
            let Some(packet) = self.decapsulate(env, frame, lane) else { return };
            frame = packet;
        }
        let Some(order) = &mut self.order else { return self.deliver_in_order(env, frame, lane) };
        order.receive(env, frame, lane);
        self.collect_in_order(env);
    }

    /// Passes on towards the host a packet that has no shim left except repair's.
    #[inline(always)]
    fn deliver_in_order(&mut self, env: &mut Env, frame: Frame, lane: Lane) {
        let Some(repair) = &mut self.repair else { return self.hand_over(env, frame) };
        // The last router sends on routing lane 0 of the packet's class, where the packet entered too.
        repair.receive(env, frame, lane);
        self.collect_from_repair(env);
    }

    /// Hands a fully decapsulated packet to its flow's transport, or else to the host.
    #[inline(always)]
    fn hand_over(&mut self, env: &mut Env, frame: Frame) {
        env.note(&frame, |_| Event::Delivered);
        let Some(frame) = self.intercept(env, frame) else { return };
        let mut view = env.pool.view(&frame);
        let len = view.len() - TAG_LEN;
        if len > UNTAGGED_LEN + self.host_mtu {
            return env.discard(frame, DropReason::Mtu);
        }
        // The EtherType ends either kind of header.
        view.trim(TAG_LEN, len);
        ethernet::emit_addresses(view.bytes_mut(), self.host_mac, self.gateway_mac);
        self.to_host.push(&mut env.pool, frame);
    }
}
