//! A router that stands alone on Ethernet: it routes by prefix, and finds its neighbours itself.
//!
//! A plain packet takes [`IpRouter::receive`], `next_hop` and `forward` on arrival, waits in the
//! same [`Switch`] as in a fabric, and leaves by `serve`. ARP, neighbour discovery and other frames
//! for the link are in [`link_layer`], and all else that is rare in [`local`].

mod fib;
mod link_layer;
mod local;
mod neighbors;
mod routes;
#[cfg(test)]
mod tests;

use serde::Serialize;
use xorfabric_proto::ip_table::{IpPort, IpTable};
use xorfabric_proto::table::Int;
use xorfabric_proto::wire::ethernet::{self, Mac, TAG_LEN, TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::wire::icmp::Problem;
use xorfabric_proto::wire::int::{SOURCE_LEN, Stack};
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::{Lane, LanePlan, NodeId, PortId, Time};

use self::local::Exception;
pub use self::neighbors::NeighborStats;
use self::neighbors::Neighbors;
use self::routes::{Action, Routes};
use super::flow::FlowControl;
use super::link::Cargo;
use super::slow_path::SlowPath;
use super::switch::Switch;
use super::{Env, Logic, Port, tag_packet, telemetry};
use crate::counters::DropReason;
use crate::measure::Distribution;
use crate::pool::{Batch, Frame, Queue, Receipt};

pub(crate) struct IpRouter {
    lanes: LanePlan,
    int: Option<Int>,
    routes: Routes,
    neighbors: Neighbors,
    switch: Switch,
    slow_path: SlowPath,
    /// One for each port.
    interfaces: Vec<Interface>,
}

struct Interface {
    table: IpPort,
    /// Questions and answers for neighbours. Like pauses, they bypass the lanes.
    messages: Queue,
    received: u64,
    taken: u64,
}

/// The counters of one port of a router that stands alone.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PortStats {
    /// Frames that came in.
    pub received: u64,
    /// Those that the router answered or obeyed: pings, pauses, ARP and neighbour discovery.
    pub taken: u64,
    /// Frames with an IP packet that left, the router's own ICMP included.
    pub packets: u64,
    /// Their bytes, from the Ethernet header on.
    pub bytes: u64,
    /// Pauses, ARP and neighbour discovery that left.
    pub control_frames: u64,
    /// For how long any lane was paused.
    pub paused_ns: u64,
    /// What waited for the link on all lanes, over time.
    pub queue_bytes: Distribution,
}

/// Where a packet goes.
#[derive(Clone, Copy)]
struct Way {
    port: PortId,
    mac: Mac,
}

impl Logic for IpRouter {
    fn handle_frames(&mut self, env: &mut Env, port: PortId, mut frames: Batch) {
        let (mac, mut count) = (self.interfaces[port.index()].table.mac, 0);
        while let Some(frame) = frames.pop(&env.pool) {
            self.receive(env, port, mac, frame);
            count += 1;
        }
        self.interfaces[port.index()].received += count;
    }

    fn poll(&mut self, env: &mut Env) {
        if self.neighbors.deadline() <= env.now {
            self.run_neighbor_timers(env);
        }
        while let Some(port) = self.switch.next_due(env.now) {
            self.serve(env, port);
            self.switch.reschedule(port);
        }
    }

    #[inline]
    fn deadline(&self) -> Time {
        self.switch.deadline().min(self.neighbors.deadline())
    }

    fn ports(&self) -> &[Port] {
        &self.switch.ports
    }
}

impl IpRouter {
    pub(crate) fn new(table: &IpTable) -> Self {
        let common = &table.common;
        let ports = table.ports.iter().enumerate().map(|(index, own)| {
            let mut port = Port::new(common, NodeId::default(), PortId::new(index), &own.table);
            port.mac = own.mac;
            (port, own.table.link.mtu)
        });
        let interface =
            |table| Interface { table, messages: Queue::default(), received: 0, taken: 0 };
        let mut neighbors = Neighbors::new(table);
        Self {
            lanes: common.lanes.clone(),
            int: common.int,
            routes: Routes::new(table, &mut neighbors),
            neighbors,
            switch: Switch::new(common, table.node_id, ports),
            slow_path: SlowPath::new(common),
            interfaces: table.ports.iter().cloned().map(interface).collect(),
        }
    }

    /// Takes a frame from the port with this `mac`.
    #[inline(always)]
    fn receive(&mut self, env: &mut Env, port: PortId, mac: Mac, frame: Frame) {
        let is_plain = env.pool.bytes(&frame).split_at_checked(UNTAGGED_LEN).is_some_and(
            |(header, packet)| {
                header[..6] == mac && header[12..] == ip::ether_type(packet).to_be_bytes()
            },
        );
        if !is_plain {
            return self.receive_rare(env, port, frame);
        }
        // Inside a router, every packet follows the room for a tagged header.
        env.pool.grow_front(&frame, TAG_LEN);
        *env.pool.receipt_mut(&frame) = Receipt::new(env.now, port, Lane::default());
        self.route(env, frame);
    }

    /// Queues the packet in a frame that has a receipt, but no charge.
    #[inline(always)]
    fn route(&mut self, env: &mut Env, frame: Frame) {
        match self.next_hop(env, &frame) {
            Ok(way) => self.forward(env, frame, way),
            Err(exception) => self.handle_exception(env, frame, exception),
        }
    }

    /// Checks a packet as RFC 1812 section 5.2 asks, notes its lane, and chooses its next hop.
    /// Gives that if the packet can go there as it is.
    #[inline(always)]
    fn next_hop(&mut self, env: &mut Env, frame: &Frame) -> Result<Way, Exception> {
        let packet = Packet::parse(&env.pool.bytes(frame)[TAGGED_LEN..])
            .ok_or(Exception::Drop(DropReason::Malformed))?;
        let (source, destination) = (packet.source(), packet.destination());
        let (len, ttl, lane) = (packet.total_len(), packet.ttl(), self.lanes.entry(packet.class()));
        let has_options = matches!(packet, Packet::V4(v4) if v4.has_options());
        let ingress = env.pool.receipt(frame).port;
        // What comes from hosts is plain data, whatever it looks like.
        let int = self.int.filter(|_| !self.interfaces[ingress.index()].table.int.source);
        let stack = int.and_then(|int| Stack::parse(&packet, int.udp_port));
        // INT carries the original's hash, so switching it on moves no flow.
        let flow_hash = || stack.map_or_else(|| packet.flow_hash(), |stack| stack.flow_hash());
        let action = self.routes.get(destination, flow_hash);

        let has_int = stack.is_some();
        let receipt = env.pool.receipt_mut(frame);
        (receipt.lane, receipt.has_int) = (lane, has_int);
        env.pool.trim(frame, 0, TAGGED_LEN + len);

        let is_forwardable = ip::is_one_host(source) && !ip::is_link_local(source);
        let (hop, mac) = match action {
            Action::Via(neighbor) if is_forwardable => self.neighbors.reach(neighbor),
            Action::Attached(port) if is_forwardable => {
                let hop = (port, destination);
                self.neighbors.find(hop).map_or((hop, None), |id| self.neighbors.reach(id))
            }
            _ => return Err(Exception::NotForwarded(action)),
        };
        match mac {
            _ if ttl <= 1 => Err(Exception::Report(DropReason::Ttl, Problem::TimeExceeded)),
            Some(mac) if !has_options && len <= self.mtu(hop.0) => Ok(Way { port: hop.0, mac }),
            _ => Err(Exception::Prepare(hop)),
        }
    }

    #[inline(always)]
    fn mtu(&self, port: PortId) -> usize {
        self.switch.ports[port.index()].link.mtu()
    }

    /// Takes one from the TTL of a packet that fits its `way`, charges it and queues it.
    #[inline(always)]
    fn forward(&mut self, env: &mut Env, frame: Frame, way: Way) {
        ip::decrement_ttl(&mut env.pool.bytes_mut(&frame)[TAGGED_LEN..]);
        if let Some(int) = self.int {
            self.apply_int_roles(env, &frame, way.port, int);
        }
        let receipt = env.pool.receipt_mut(&frame);
        receipt.next_mac = way.mac;
        let lane = receipt.lane;
        if !self.switch.has_room(way.port, lane, env.pool.len(&frame)) {
            env.discard(frame, DropReason::BufferFull);
        } else if let Some(frame) = self.switch.charge(env, frame) {
            self.switch.enqueue(env, way.port, lane, frame);
        }
    }

    /// Gives a packet INT's headers if it came by a source, and decides whether it is stamped.
    #[inline]
    fn apply_int_roles(&self, env: &mut Env, frame: &Frame, egress: PortId, int: Int) {
        let Receipt { port, has_int, .. } = env.pool.receipt(frame);
        let [from, to] = [port, egress].map(|port| self.interfaces[port.index()].table.int);
        let mut is_stamped = has_int && (from.transit || to.transit);
        // A fragment has no place for a UDP header, and no packet is cut to make room for INT.
        if from.source
            && let Some(packet) = Packet::parse(&env.pool.bytes(frame)[TAGGED_LEN..])
            && packet.is_whole()
            && packet.total_len() + SOURCE_LEN <= self.mtu(egress)
        {
            let flow_hash = packet.flow_hash();
            telemetry::encapsulate(&mut env.pool, frame, flow_hash, int);
            is_stamped = true;
        }
        env.pool.receipt_mut(frame).has_int = is_stamped;
    }

    /// Starts at most one frame or burst on a port whose link is free.
    #[inline]
    fn serve(&mut self, env: &mut Env, port: PortId) {
        let Interface { table, messages, .. } = &mut self.interfaces[port.index()];
        let state = &mut self.switch.ports[port.index()];
        if state.send_flow_control(env) {
            return;
        } else if let Some(message) = messages.pop(&env.pool) {
            state.link.send_one(env, message, Cargo::Control);
            let next = if messages.is_empty() { Time::NEVER } else { Time::ZERO };
            return self.switch.set_own_work(port, next);
        }
        let (sink, is_tagged) = (self.int.filter(|_| table.int.sink), table.priority_tag);
        self.switch.send_packets(env, port, |env, port, frame, lane| {
            let Receipt { next_mac, has_int, .. } = env.pool.receipt(frame);
            if let Some(int) = sink.filter(|_| has_int) {
                telemetry::sink(env, frame, int);
            }
            let skip = if is_tagged { 0 } else { TAG_LEN };
            let bytes = env.pool.trim(frame, skip, env.pool.len(frame) - skip);
            match is_tagged {
                true => tag_packet(bytes, lane),
                false => ethernet::emit_untagged(bytes, ip::ether_type(&bytes[UNTAGGED_LEN..])),
            }
            ethernet::emit_addresses(bytes, next_mac, port.mac);
        });
    }

    /// Keeps packets in their queues while the interface of `port` takes none, or lets them go on.
    pub(crate) fn set_stalled(&mut self, now: Time, port: PortId, is_stalled: bool) {
        self.switch.ports[port.index()].link.set_stalled(now, is_stalled);
        self.switch.reschedule(port);
    }

    pub(crate) fn stats(&self, env: &Env) -> (Vec<PortStats>, Vec<NeighborStats>) {
        let ports = self.interfaces.iter().zip(&self.switch.ports).map(|(own, port)| PortStats {
            received: own.received,
            taken: own.taken,
            packets: port.link.packets,
            bytes: port.link.bytes,
            control_frames: port.link.control_frames,
            paused_ns: port.flow.blocked_time(env.now).as_nanos(),
            queue_bytes: port.depth.distribution(env.now, &env.window),
        });
        (ports.collect(), self.neighbors.stats())
    }
}
