//! A fabric's router: forwards, queues, pauses, codes and stamps.
//!
//! A plain packet takes [`Router::receive`] and `route` on arrival, waits in the [`Switch`], and
//! leaves by [`Router::poll`] and `serve` when its link is free. Coding is in [`draining`], and all
//! that is rare in [`local`].

mod draining;
mod local;

use xorfabric_proto::random::{mix, reduce};
use xorfabric_proto::routes::Routes;
use xorfabric_proto::table::{Common, Label, RouterTable};
use xorfabric_proto::wire::coding::MAX_OVERHEAD;
use xorfabric_proto::wire::ethernet::{self, Header, TAGGED_LEN};
use xorfabric_proto::wire::icmp::Problem;
use xorfabric_proto::wire::int::Stack;
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::{Lane, PortId, RouterId, Time, address};

use self::draining::Coder;
use self::local::Exception;
use super::slow_path::SlowPath;
use super::switch::Switch;
use super::{Env, Logic, Port, tag_packet};
use crate::counters::DropReason;
use crate::pool::{Batch, Frame, Receipt};

pub(crate) struct Router {
    id: RouterId,
    common: Common,
    /// The longest packet that leaves room for coding's headers.
    packet_mtu: usize,
    /// Makes this router's choice among equal paths independent of the others'.
    salt: u64,
    routes: Routes,
    labels: Vec<Label>,
    pub(crate) switch: Switch,
    slow_path: SlowPath,
    /// One for each port, or none if the fabric does not code.
    coders: Vec<Coder>,
}

impl Logic for Router {
    fn handle_frames(&mut self, env: &mut Env, port: PortId, mut frames: Batch) {
        while let Some(frame) = frames.pop(&env.pool) {
            self.receive(env, port, frame);
        }
    }

    fn poll(&mut self, env: &mut Env) {
        // Serving one port can give work to any other, such as a resume or a recovery packet.
        while let Some(port) = self.switch.next_due(env.now) {
            self.serve(env, port);
            self.reschedule(port);
        }
    }

    #[inline]
    fn deadline(&self) -> Time {
        self.switch.deadline()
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
        let port = |(port, table)| (Port::new(common, id.into(), port, table), packet_mtu);
        let coder = |(port, table)| Some(Coder::new(common, common.coding?, (id, port), table));
        Self {
            id,
            common: common.clone(),
            packet_mtu,
            salt: mix(mix(0, common.seed), id.index() as u64),
            routes: table.routes.clone(),
            labels: table.labels.clone(),
            switch: Switch::new(common, id.index() as u32, tables().map(port)),
            slow_path: SlowPath::new(common),
            coders: tables().filter_map(coder).collect(),
        }
    }

    #[inline(always)]
    fn receive(&mut self, env: &mut Env, port: PortId, frame: Frame) {
        match Header::parse(env.pool.bytes(&frame)) {
            Some(Header {
                lane: Some(lane), ether_type: ethernet::IPV4 | ethernet::IPV6, ..
            }) => {
                *env.pool.receipt_mut(&frame) = Receipt::new(env.now, port, lane);
                if let Some(frame) = self.switch.charge(env, frame) {
                    self.route(env, frame);
                }
            }
            Some(Header { lane, ether_type: ethernet::XORFABRIC, .. }) => {
                self.handle_coding(env, port, lane, frame);
            }
            Some(_) => {
                self.switch.ports[port.index()].handle_control(env, frame);
                self.switch.reschedule(port);
            }
            None => env.discard(frame, DropReason::Malformed),
        }
    }

    /// Queues the packet in a frame for the next hop. The frame is charged, unless it is our own.
    #[inline(always)]
    fn route(&mut self, env: &mut Env, frame: Frame) {
        match self.next_hop(env, &frame) {
            Ok((port, lane)) => self.switch.enqueue(env, port, lane, frame),
            Err(exception) => self.handle_exception(env, frame, exception),
        }
    }

    /// Checks a packet, chooses its port and lane, and takes one from its TTL.
    #[inline(always)]
    fn next_hop(&self, env: &mut Env, frame: &Frame) -> Result<(PortId, Lane), Exception> {
        let Receipt { port, lane, is_own, .. } = env.pool.receipt(frame);
        let packet = Packet::parse(&env.pool.bytes(frame)[TAGGED_LEN..]);
        let (packet, routing_lane) = packet
            .zip(self.common.lanes.routing_lane(lane))
            .ok_or(Exception::Drop(DropReason::Malformed))?;
        let (source, destination) =
            (address::node_at(packet.source()), address::node_at(packet.destination()));
        let stack = self.common.int.and_then(|int| Stack::parse(&packet, int.udp_port));
        let choice = match destination
            .map_or(&[][..], |to| self.routes.choices(to, port, routing_lane))
        {
            [] => None,
            [only] => Some(only),
            several => {
                // INT carries the original's hash, so switching it on moves no flow.
                let hash = stack.map_or_else(|| packet.flow_hash(), |stack| stack.flow_hash());
                Some(&several[reduce(mix(self.salt, hash.into()), several.len() as u64) as usize])
            }
        };
        let (len, ttl) = (packet.total_len(), packet.ttl());
        let int_len = stack.map_or(0, |stack| stack.added_len());
        env.pool.receipt_mut(frame).has_int = int_len > 0;
        env.pool.trim(frame, 0, TAGGED_LEN + len);

        let choice = match choice {
            _ if len > self.packet_mtu => return Err(Exception::Drop(DropReason::Mtu)),
            None if destination == Some(self.id.into()) => return Err(Exception::Deliver),
            None => return Err(Exception::Report(DropReason::NoRoute, Problem::NoRoute)),
            Some(_) if ttl <= 1 => {
                return Err(Exception::Report(DropReason::Ttl, Problem::TimeExceeded));
            }
            Some(choice) => choice,
        };
        let mtu = self.switch.ports[choice.port.index()].link.mtu();
        if len - int_len > mtu {
            return Err(Exception::TooBig(mtu));
        }
        let lane = Lane::new(lane.index() - routing_lane + usize::from(choice.lane));
        if !is_own {
            ip::decrement_ttl(&mut env.pool.bytes_mut(frame)[TAGGED_LEN..]);
        }
        if [source, destination].iter().flatten().any(|node| node.router().is_some()) {
            Err(Exception::ForwardUncharged(choice.port, lane))
        } else if self.switch.has_room(choice.port, lane, TAGGED_LEN + len) {
            Ok((choice.port, lane))
        } else {
            Err(Exception::Drop(DropReason::BufferFull))
        }
    }

    /// Starts at most one frame or burst on a port whose link is free.
    #[inline]
    fn serve(&mut self, env: &mut Env, port: PortId) {
        if self.switch.ports[port.index()].send_flow_control(env) {
            return;
        }
        if self.coders.is_empty() {
            self.switch.send_packets(env, port, |env, port, frame, lane| {
                let bytes = env.pool.bytes_mut(frame);
                tag_packet(bytes, lane);
                port.address(bytes);
            });
        } else {
            self.serve_coding(env, port);
        }
    }

    #[inline]
    fn reschedule(&mut self, port: PortId) {
        let coding = self.coders.get(port.index()).map_or(Time::NEVER, Coder::deadline);
        self.switch.set_own_work(port, coding);
    }
}
