//! A fabric's router: forwards, queues, pauses, codes and stamps.
//!
//! The usual packet takes [`Router::on_frames`] and `forward` on arrival, waits in the [`Switch`], and leaves by
//! [`Router::poll`] and `serve` when its link is free. If the ECMP hash alone does not decide, [`steering`] picks the
//! packet's port and lane, and [`rerouting`] may change them while it waits. Coding is in [`draining`] and
//! [`decoding`], and all other packets take the [`slow`] path. That leads on to [`source_routing`] for the pieces of
//! parity, and to [`combining`] for in-network collectives.

mod blocked_lanes;
mod combining;
mod decoding;
mod draining;
mod rerouting;
mod slow;
mod source_routing;
mod steering;

use self::source_routing::SourceRouting;
use super::combiner::Combiner;
use xorfabric_proto::overlay::Overlay;
use xorfabric_proto::routes::Routes;
use xorfabric_proto::table::{Common, PortTable, RouterTable, Selection};
use xorfabric_proto::wire::coding::MAX_OVERHEAD;
use xorfabric_proto::wire::ethernet::{self, Header, TAGGED_LEN};
use xorfabric_proto::wire::int::Stack;
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::wire::repair::{self, Shim};
use xorfabric_proto::wire::{flow, order, own, parity, rate};
use xorfabric_proto::{Lane, LaneSet, NodeId, PortId, RouterId, Time, address};

use self::blocked_lanes::BlockedLanes;
use self::draining::Coding;
use self::steering::{Options, Steering};
use super::responder::Responder;
use super::switch::{Run, Switch};
use super::{Env, Logic, Port, tag_packet, telemetry};
use crate::counters::DropReason;
use crate::pool::{Batch, Frame, IntStack, Metadata, Pool, View};

/// The key of a burst's latest flow, with its egress port and lane.
type Latest = Option<(u128, (PortId, Lane))>;

pub(crate) struct Router {
    id: RouterId,
    common: Common,
    /// The longest packet, in bytes, that leaves room for coding's headers.
    packet_mtu: usize,
    routes: Routes,
    /// Whether all links are up, and the ECMP hash alone picks among a packet's choices.
    is_plain: bool,
    steering: Steering,
    blocked_lanes: BlockedLanes,
    /// A time no later than the end of the next hello interval at any port.
    hello_at: Time,
    /// The bytes that the buffers of all ports hold.
    buffer: u64,
    pub(crate) switch: Switch,
    responder: Responder,
    coding: Option<Coding>,
    source_routing: Option<SourceRouting>,
    /// The lanes on which every packet takes the slow path.
    slow_lanes: LaneSet,
    combiners: Vec<Combiner>,
    /// Scratch space for the chunk that a combiner is given.
    chunk: Vec<u8>,
}

impl Logic for Router {
    #[inline]
    fn on_frames(&mut self, env: &mut Env, port: PortId, mut frames: Batch) {
        if let Some(crowded) = self.switch.crowded_and_due(env.now) {
            self.serve_early(env, crowded);
        }
        let may_owe_credit = self.switch.ports[port.index()].hear(env, &mut frames);
        self.switch.wake_watchdog(env.now);
        match frames.into_only(&env.pool) {
            Ok(frame) => self.receive_one(env, port, frame),
            Err(frames) => self.receive_burst(env, port, frames),
        }
        if may_owe_credit {
            self.switch.reschedule(port);
        }
    }

    #[inline]
    fn poll(&mut self, env: &mut Env) {
        if self.timers() <= env.now {
            self.run_timers(env);
        }
        self.switch.run_watchdog(env);
        // Serving one port can give work to any other, such as a resume or a recovery packet.
        while let Some(port) = self.switch.next_due(env.now) {
            self.serve(env, port);
            self.reschedule(env.now, port);
        }
    }

    #[inline(always)]
    fn deadline(&self) -> Time {
        self.switch.deadline().min(self.timers())
    }

    fn prefetch(&self, pool: &Pool, arrivals: usize) {
        if arrivals >= self.switch.ports.len() {
            self.switch.prefetch(pool);
        }
    }

    fn ports_mut(&mut self) -> &mut [Port] {
        &mut self.switch.ports
    }

    fn ports(&self) -> &[Port] {
        &self.switch.ports
    }
}

impl Router {
    pub(crate) fn new(common: &Common, id: RouterId, table: &RouterTable) -> Self {
        let tables = || (0..).map(PortId::new).zip(&table.ports).take(table.ports.len());
        let packet_mtu =
            common.fabric_mtu.saturating_sub(common.coding.map_or(0, |_| MAX_OVERHEAD));
        let port = |(port, table)| (Port::new(common, id.into(), port, table), table, packet_mtu);
        let steering = common.steering;
        let moves_packets = steering.has_escapes || steering.selection == Selection::Packet;
        // Moving the packets of a flowlet any sooner would let them overtake.
        let patience =
            |port: &PortTable| port.link.base_rtt(common.plain_frame()).max(steering.flowlet_gap);
        let buffer = |port: &PortTable| port.buffers.limit().get();
        let mut router = Self {
            id,
            common: common.clone(),
            packet_mtu,
            is_plain: false,
            steering: Steering::new(common, id),
            blocked_lanes: BlockedLanes::new(
                table.ports.iter().filter(|_| moves_packets).map(patience),
            ),
            hello_at: Time::NEVER,
            buffer: table.ports.iter().map(buffer).sum(),
            routes: table.routes.clone(),

            switch: Switch::new(common, id.index() as u32, table.buffer, tables().map(port)),
            responder: Responder::new(common),
            coding: Coding::new(common, id, table, packet_mtu),
            source_routing: SourceRouting::new(common, table),
            slow_lanes: if common.parity.is_some() { LaneSet::ALL } else { LaneSet::EMPTY },
            combiners: Vec::new(),
            chunk: Vec::new(),
        };
        router.install_branches(table.overlay.branches.clone());
        router.update_plainness();
        router.find_next_hello();
        router
    }

    /// Installs new disjoint paths and trees. A piece that is under way keeps the path that it has.
    pub(crate) fn install_overlay(&mut self, Overlay { paths, branches }: Overlay) {
        if let Some(source_routing) = &mut self.source_routing {
            source_routing.paths = paths;
        }
        self.install_branches(branches);
    }

    #[inline(always)]
    fn timers(&self) -> Time {
        self.hello_at.min(self.blocked_lanes.deadline())
    }

    /// Takes a frame that has come by itself, as all do on a paced link.
    #[inline(always)]
    fn receive_one(&mut self, env: &mut Env, port: PortId, frame: Frame) {
        let waiting = self.waiting_lanes(port);
        match self.forward_frame(&mut env.pool.view(&frame), (env.now, port), waiting, None) {
            Some(to) => self.switch.accept_one(env, to, frame),
            None => self.receive_rare(env, port, frame),
        }
    }

    #[inline(never)]
    fn receive_burst(&mut self, env: &mut Env, port: PortId, mut frames: Batch) {
        let (mut run, mut latest) = (Run::NONE, None);
        let mut waiting = self.waiting_lanes(port);
        while let Some(frame) = frames.pop_to_read(&env.pool) {
            let mut view = env.pool.view(&frame);
            let Some(to) =
                self.forward_frame(&mut view, (env.now, port), waiting, Some(&mut latest))
            else {
                self.switch.finish(env, std::mem::replace(&mut run, Run::NONE));
                self.receive_rare(env, port, frame);
                waiting = self.waiting_lanes(port);
                continue;
            };
            // A packet that cannot join the run of those before it starts the next.
            if let Err(frame) = run.join(&mut view, to, frame) {
                run = self.switch.accept(env, run, to, frame);
            }
        }
        self.switch.finish(env, run);
    }

    /// Calls [`Self::forward`] for an IP packet, unless its lane is `waiting` for a decoder.
    #[inline(always)]
    fn forward_frame(
        &mut self,
        view: &mut View,
        (now, port): (Time, PortId),
        waiting: LaneSet,
        latest: Option<&mut Latest>,
    ) -> Option<(PortId, Lane)> {
        let header = Header::parse(view.bytes())?;
        let lane = header.lane.filter(|&lane| !waiting.with(self.slow_lanes).contains(lane))?;
        match header.ether_type {
            ethernet::IPV4 => self.forward::<false>(view, Metadata::new(now, port, lane), latest),
            ethernet::IPV6 => self.forward::<true>(view, Metadata::new(now, port, lane), latest),
            _ => None,
        }
    }

    /// Prepares a host-to-host packet for its queue, and returns its egress port and lane. Any other frame, or a packet
    /// that cannot go on as it is, is left unchanged.
    #[inline(always)]
    fn forward<const V6: bool>(
        &mut self,
        view: &mut View,
        metadata: Metadata,
        latest: Option<&mut Latest>,
    ) -> Option<(PortId, Lane)> {
        let (header, bytes) = view.bytes_mut().split_first_chunk_mut::<TAGGED_LEN>()?;
        let packet = Packet::parse_plain::<V6>(bytes).filter(|packet| !self.is_feedback(packet))?;
        let stack = self.stack(&packet);
        // The INT flag and the lane go into the free bits of the flow's key.
        let how = u128::from(stack.is_some()) << 8 | metadata.lane.index() as u128;
        // Behind HPCC's compact header, the ports are not where the key takes them from.
        let key = packet.flow_key().filter(|_| stack.is_none_or(|stack| !stack.is_compact()));
        let (port, lane) = match (key.map(|flow| flow | how), latest.as_deref().copied().flatten())
        {
            (Some(key), Some((known, to))) if key == known => to,
            (key, _) => {
                address::node_at(packet.source())?.host()?;
                let destination = address::node_at(packet.destination())?.host()?;
                let to = self
                    .choose(&packet, stack, destination.into(), metadata, metadata.since)?
                    .ok()?;
                let is_for_flow = !self.common.steering.selection.is_by_packet();
                if let Some(latest) = latest {
                    *latest = key.filter(|_| is_for_flow).map(|key| (key, to));
                }
                to
            }
        };
        let (len, egress) = (packet.total_len(), &self.switch.ports[port.index()]);
        if packet.ttl() <= 1 || len > self.packet_mtu || self.is_too_long(&packet, stack, port) {
            return None;
        }

        let int = IntStack::ours_if(stack.is_some());
        ip::decrement_ttl(bytes);
        ethernet::emit_tagged(header, lane, if V6 { ethernet::IPV6 } else { ethernet::IPV4 });
        egress.address(header);
        view.trim(0, TAGGED_LEN + len);
        *view.metadata() = Metadata { int, ..metadata };
        Some((port, lane))
    }

    /// Returns whether a packet is congestion control feedback (an ACK or a CNP), which overtakes data in its queue.
    #[inline(always)]
    fn is_feedback(&self, packet: &Packet) -> bool {
        let is_ack =
            || flow::Header::parse(packet).is_some_and(|(header, _)| header.kind.is_for_sender());
        self.common.rate_control.as_ref().is_some_and(|table| table.has_ack_priority)
            && (rate::is_feedback(packet) || is_ack())
    }

    /// Returns the hash of a packet's flow. Like INT, the rate control and repair shims carry the original's hash.
    #[inline(always)]
    fn flow_hash(common: &Common, packet: &Packet, stack: Option<Stack>) -> u16 {
        (common.rate_control.as_ref().and_then(|_| rate::flow_hash(packet)))
            .or_else(|| Some(common.repair.and_then(|_| Shim::parse(packet))?.flow_hash()))
            .unwrap_or_else(|| telemetry::flow_hash(packet, stack))
    }

    /// Returns whether a packet, as its host sent it, exceeds the MTU of the link at `port`.
    #[inline(always)]
    fn is_too_long(&self, packet: &Packet, stack: Option<Stack>, port: PortId) -> bool {
        let len = packet.total_len() - telemetry::added_len(stack);
        let excess = len.saturating_sub(self.switch.ports[port.index()].link.mtu());
        excess > 0 && !self.shims_explain(packet, stack, excess)
    }

    /// Returns whether shims account for the `excess` bytes over the MTU. Repair protects only what fits every link.
    #[inline(never)]
    fn shims_explain(&self, packet: &Packet, stack: Option<Stack>, mut excess: usize) -> bool {
        let mut protocol = stack.map_or(packet.protocol(), |stack| stack.protocol());
        let mut payload = &packet.payload()[telemetry::added_len(stack)..];
        if protocol == parity::PROTOCOL && self.common.parity.is_some() {
            return true;
        } else if protocol == rate::PROTOCOL && self.common.rate_control.is_some() {
            match rate::inner_protocol(payload) {
                Some(inner) if excess > rate::LEN => protocol = inner,
                _ => return true,
            }
            payload = &payload[rate::LEN..];
            excess -= rate::LEN;
        }
        if protocol == order::PROTOCOL && self.common.reordering.is_some() {
            match order::inner_protocol(payload) {
                Some(inner) if excess > order::LEN => protocol = inner,
                _ => return true,
            }
        }
        protocol == repair::PROTOCOL && self.common.repair.is_some()
    }

    #[inline(always)]
    fn stack<'a>(&self, packet: &Packet<'a>) -> Option<Stack<'a>> {
        Stack::parse(packet, self.common.int?)
    }

    /// Returns the port and lane by which a packet with this `metadata` goes to `destination`. The error is the port of
    /// the failed link at which the packet is lost. Returns `None` if there is no route.
    #[inline(always)]
    fn choose(
        &mut self,
        packet: &Packet,
        stack: Option<Stack>,
        destination: NodeId,
        metadata: Metadata,
        now: Time,
    ) -> Option<Result<(PortId, Lane), PortId>> {
        let routing_lane = self.common.lanes.routing_lane(metadata.lane)?;
        let first_lane = metadata.lane.index() - routing_lane;
        let flow_hash = || Self::flow_hash(&self.common, packet, stack);
        let choice = match self.routes.choices(destination, metadata.port, routing_lane) {
            [] => return None,
            [only] if self.is_plain => *only,
            several if self.is_plain => several[self.steering.place(flow_hash(), several.len())],
            choices => {
                let (switch, back) = (&self.switch, (!metadata.is_own).then_some(metadata.port));
                let options = Options {
                    switch,
                    now,
                    choices,
                    first_lane,
                    back,
                    flow_hash: flow_hash(),
                    ttl: packet.ttl(),
                };
                return Some(self.steering.pick(&options, &mut self.blocked_lanes));
            }
        };
        Some(Ok((choice.port, Lane::new(first_lane + usize::from(choice.lane)))))
    }

    #[inline(never)]
    fn receive_rare(&mut self, env: &mut Env, port: PortId, frame: Frame) {
        match Header::parse(env.pool.bytes(&frame)) {
            Some(Header {
                lane: Some(lane), ether_type: ethernet::IPV4 | ethernet::IPV6, ..
            }) => {
                if self.waiting_lanes(port).contains(lane) {
                    return self.join_line(env, port, lane, frame);
                }
                *env.pool.metadata_mut(&frame) = Metadata::new(env.now, port, lane);
                self.route(env, frame);
            }
            Some(Header { lane, ether_type: ethernet::XORFABRIC, .. })
                if own::link_message(env.pool.bytes(&frame)).is_none() =>
            {
                self.on_coding(env, port, lane, frame);
            }
            Some(_) => self.change_port(env, port, |port, env| port.on_control(env, frame)),
            None => env.discard(frame, DropReason::Malformed),
        }
    }

    /// Starts at most one frame or burst on a port whose link is free.
    #[inline(always)]
    fn serve(&mut self, env: &mut Env, port: PortId) {
        if self.switch.send_control(env, port) {
            return;
        }
        if self.coding.is_none() {
            self.switch.send_packets(env, port, |_, _| {});
        } else {
            self.serve_coding(env, port);
        }
    }

    /// Serves `port`, and any other port that is crowded and due, before the frames that arrive at this instant.
    #[cold]
    fn serve_early(&mut self, env: &mut Env, port: PortId) {
        let mut next = Some(port);
        while let Some(port) = next {
            self.serve(env, port);
            self.reschedule(env.now, port);
            next = self.switch.crowded_and_due(env.now);
        }
    }

    #[inline(always)]
    fn reschedule(&mut self, now: Time, port: PortId) {
        if self.blocked_lanes.is_on() {
            self.blocked_lanes.update(now, port, self.switch.ports[port.index()].stuck());
        }
        let coding = self
            .coding
            .as_ref()
            .map_or(Time::NEVER, |coding| coding.ports[port.index()].deadline());
        self.switch.set_own_work(port, coding);
    }
}
