//! A fabric's router: forwards, queues, pauses, codes and stamps.
//!
//! The usual packet takes [`Router::handle_frames`] and `forward` on arrival, waits in the
//! [`Switch`], and leaves by [`Router::poll`] and `serve` when its link is free. Coding is in
//! [`draining`], and all other packets take the [`slow`] path.

mod draining;
mod slow;

use xorfabric_proto::random::{mix, reduce};
use xorfabric_proto::routes::Routes;
use xorfabric_proto::table::{Common, Label, RouterTable};
use xorfabric_proto::wire::coding::MAX_OVERHEAD;
use xorfabric_proto::wire::ethernet::{self, Header, TAGGED_LEN};

use xorfabric_proto::wire::int::Stack;
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::{Lane, NodeId, PortId, RouterId, Time, address};

use self::draining::Coder;

use super::responder::Responder;
use super::switch::{Run, Switch};
use super::{Env, Logic, Port, tag_packet, telemetry};
use crate::counters::DropReason;
use crate::pool::{Batch, Frame, Receipt, View};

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
    responder: Responder,
    /// One for each port, or none if the fabric does not code.
    coders: Vec<Coder>,
}

impl Logic for Router {
    fn handle_frames(&mut self, env: &mut Env, port: PortId, mut frames: Batch) {
        let (mut run, mut latest, now) = (Run::NONE, None, env.now);
        while let Some(frame) = frames.pop_to_read(&env.pool) {
            let mut view = env.pool.view(&frame);
            let to = match Header::parse(view.bytes()) {
                Some(Header { lane: Some(lane), ether_type: ethernet::IPV4, .. }) => {
                    self.forward::<false>(&mut view, Receipt::new(now, port, lane), &mut latest)
                }
                Some(Header { lane: Some(lane), ether_type: ethernet::IPV6, .. }) => {
                    self.forward::<true>(&mut view, Receipt::new(now, port, lane), &mut latest)
                }
                _ => None,
            };
            let Some(to) = to else {
                self.switch.finish(env, std::mem::replace(&mut run, Run::NONE));
                self.receive_rare(env, port, frame);
                continue;
            };
            if let Err(frame) = run.join(&mut view, to, frame) {
                run = self.switch.accept(env, run, to, frame);
            }
        }
        self.switch.finish(env, run);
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
            responder: Responder::new(common),
            coders: tables().filter_map(coder).collect(),
        }
    }

    /// Makes a packet from one host to another ready for its queue, and gives its port and lane.
    /// Anything else, or one that cannot go on as it is, is left as it came. The `latest` flow of the
    /// batch is not looked up again.
    #[inline(always)]
    fn forward<const V6: bool>(
        &self,
        view: &mut View,
        receipt: Receipt,
        latest: &mut Option<(u128, (PortId, Lane))>,
    ) -> Option<(PortId, Lane)> {
        let (header, bytes) = view.bytes_mut().split_first_chunk_mut::<TAGGED_LEN>()?;
        let packet = Packet::parse_plain::<V6>(bytes)?;
        let stack = self.stack(&packet);
        let how = u128::from(stack.is_some()) << 8 | receipt.lane.index() as u128;
        let (port, lane) = match (packet.flow_key().map(|flow| flow | how), *latest) {
            (Some(key), Some((known, to))) if key == known => to,
            (key, _) => {
                address::node_at(packet.source())?.host()?;
                let destination = address::node_at(packet.destination())?.host()?;
                let to = self.choose(&packet, stack, destination.into(), receipt)?;
                *latest = key.map(|key| (key, to));
                to
            }
        };
        let (len, egress) = (packet.total_len(), &self.switch.ports[port.index()]);
        if packet.ttl() <= 1
            || len > self.packet_mtu
            || len - telemetry::added_len(stack) > egress.link.mtu()
        {
            return None;
        }

        let has_int = stack.is_some();
        ip::decrement_ttl(bytes);
        ethernet::emit_tagged(header, lane, if V6 { ethernet::IPV6 } else { ethernet::IPV4 });
        egress.address(header);
        view.trim(0, TAGGED_LEN + len);
        *view.receipt() = Receipt { has_int, ..receipt };
        Some((port, lane))
    }

    #[inline(always)]
    fn stack<'a>(&self, packet: &Packet<'a>) -> Option<Stack<'a>> {
        Stack::parse(packet, self.common.int?.udp_port)
    }

    /// The port and lane by which a packet that came as its `receipt` says goes to `destination`.
    #[inline(always)]
    fn choose(
        &self,
        packet: &Packet,
        stack: Option<Stack>,
        destination: NodeId,
        receipt: Receipt,
    ) -> Option<(PortId, Lane)> {
        let routing_lane = self.common.lanes.routing_lane(receipt.lane)?;
        let choice = match self.routes.choices(destination, receipt.port, routing_lane) {
            [] => return None,
            [only] => only,
            several => {
                let hash = mix(self.salt, telemetry::flow_hash(packet, stack).into());
                &several[reduce(hash, several.len() as u64) as usize]
            }
        };
        Some((
            choice.port,
            Lane::new(receipt.lane.index() - routing_lane + usize::from(choice.lane)),
        ))
    }

    #[inline(never)]
    fn receive_rare(&mut self, env: &mut Env, port: PortId, frame: Frame) {
        match Header::parse(env.pool.bytes(&frame)) {
            Some(Header {
                lane: Some(lane), ether_type: ethernet::IPV4 | ethernet::IPV6, ..
            }) => {
                *env.pool.receipt_mut(&frame) = Receipt::new(env.now, port, lane);
                self.route(env, frame);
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

    /// Starts at most one frame or burst on a port whose link is free.
    #[inline]
    fn serve(&mut self, env: &mut Env, port: PortId) {
        if self.switch.ports[port.index()].send_flow_control(env) {
            return;
        }
        if self.coders.is_empty() {
            self.switch.send_packets(env, port, |_, _| {});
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
