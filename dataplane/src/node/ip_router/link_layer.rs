//! Frames that the fast path has not taken. Tags, pauses, ARP and neighbour discovery are handled here, and IP packets
//! go on to the slow path.

use std::net::IpAddr;

use xorfabric_proto::ip_table::NextHop;
use xorfabric_proto::wire::ethernet::{self, Header, Mac, TAG_LEN, TAGGED_LEN};
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::wire::mld::{self, Query};
use xorfabric_proto::wire::neighbor::Message;
use xorfabric_proto::{Lane, PortId, Time};

use super::neighbors::Event;
use super::{DropReason, Env, Forwarding, Frame, IpRouter, Metadata, Queue};

/// The most bytes of ARP and neighbour discovery messages that may wait at a port.
const MESSAGE_BUFFER: u64 = 128_000;

impl IpRouter {
    #[inline(never)]
    pub(super) fn receive_rare(&mut self, env: &mut Env, port: PortId, frame: Frame) {
        let bytes = env.pool.bytes(&frame);
        let Some((header, &to)) = Header::parse(bytes).zip(bytes.first_chunk()) else {
            return env.discard(frame, DropReason::Malformed);
        };
        let is_ours = to == self.interfaces[port.index()].table.mac;
        if !is_ours && !ethernet::is_group(to) {
            return env.discard(frame, DropReason::OtherHost);
        } else if header.lane.is_some() && ethernet::vlan(bytes) != 0 {
            return env.discard(frame, DropReason::Unsupported);
        } else if self.switch.ports[port.index()].obey(env.now, bytes) {
            self.switch.reschedule(port);
            self.heard.iter_mut().for_each(|heard| heard.push((port, bytes.into())));
            return self.take(env, port, frame);
        } else if header.lane.is_none() {
            env.pool.grow_front(&frame, TAG_LEN);
        }

        *env.pool.metadata_mut(&frame) = Metadata::new(env.now, port, Lane::default());
        let payload = &env.pool.bytes(&frame)[TAGGED_LEN..];
        let packet =
            Packet::parse(payload).filter(|_| ip::ether_type(payload) == header.ether_type);
        match (header.ether_type, packet) {
            (ethernet::ARP, _) => {
                let message = Message::parse_arp(payload);
                self.on_message(env, frame, message);
            }
            (_, Some(packet)) if Message::is_discovery(&packet) => {
                let message = Message::parse_discovery(&packet);
                self.on_message(env, frame, message);
            }
            (_, Some(packet)) if let Some(query) = Query::parse(&packet) => {
                self.take(env, port, frame);
                self.report_groups(env, port, query);
            }
            (_, Some(packet)) if mld::is_report(&packet) => self.take(env, port, frame),
            (_, Some(_)) if is_ours => {
                let trusted =
                    header.lane.filter(|_| self.interfaces[port.index()].table.trusts_tag);
                self.route(env, frame, trusted.map(|priority| priority.index() as u8));
            }
            // RFC 1812 section 5.3.4: every router on the link would forward it.
            (_, Some(packet)) if ip::is_one_host(packet.destination()) => {
                env.discard(frame, DropReason::Martian);
            }
            (ethernet::IPV4 | ethernet::IPV6, None) => env.discard(frame, DropReason::Malformed),
            _ => env.discard(frame, DropReason::Unsupported),
        }
    }

    /// Counts and frees a frame that the router itself has consumed, such as a ping or a pause.
    pub(super) fn take(&mut self, env: &mut Env, port: PortId, frame: Frame) {
        self.interfaces[port.index()].taken += 1;
        env.pool.free(frame);
    }

    /// Learns from the ARP or neighbour discovery `message` in `frame`, if valid, and replies if it is a request to us.
    pub(super) fn on_message(&mut self, env: &mut Env, frame: Frame, message: Option<Message>) {
        let Some(message) = message else { return env.discard(frame, DropReason::Malformed) };
        let port = env.pool.metadata(&frame).port;
        let learnt = self.learn(env.now, port, &message);
        let is_for_us = self.has_address(port, message.other);
        let is_announcement = !message.is_question || message.sender == message.other;
        if let Some(heard) =
            self.heard.as_mut().filter(|_| is_for_us || is_announcement || learnt.is_some())
        {
            heard.push((port, env.pool.bytes(&frame)[TAGGED_LEN..].into()));
        }
        match is_for_us || learnt.is_some() {
            true => self.take(env, port, frame),
            false => env.discard(frame, DropReason::OtherHost),
        }
        if is_for_us && message.is_question {
            let asker = message
                .mac
                .or(learnt.as_ref().and_then(|(way, _)| way.addresses.first_chunk().copied()));
            self.send_message(
                env,
                port,
                &message.answer(self.interfaces[port.index()].table.mac),
                asker,
            );
        }
        self.send_waiting(env, learnt);
    }

    /// Learns what a `message` says of its sender. Returns the way there, and the packets that have waited for it.
    fn learn(&mut self, now: Time, port: PortId, message: &Message) -> Option<(Forwarding, Queue)> {
        self.heed_claim(port, message);
        let is_near = message.sender.is_ipv6() && ip::is_link_local(message.sender)
            || self.networks(port).any(|network| network.contains(&message.sender));
        // An unsolicited reply only updates a neighbour that is already known (RFC 826, RFC 4861 7.2.5).
        let may_be_new = self.has_address(port, message.other) && is_near && message.is_question;
        self.neighbors.learn(
            now,
            (port, message.sender),
            message.mac,
            message.overrides,
            may_be_new,
        )
    }

    fn send_waiting(&mut self, env: &mut Env, learnt: Option<(Forwarding, Queue)>) {
        let Some((way, mut waiting)) = learnt else { return };
        while let Some(frame) = waiting.pop(&env.pool) {
            self.send(env, frame, way, true);
        }
    }

    /// Heeds what another thread has received, counted and answered: a whole pause frame, or the payload of an ARP or
    /// neighbour discovery message.
    pub(crate) fn overhear(&mut self, env: &mut Env, port: PortId, bytes: &[u8]) {
        let discovery = || Message::parse_discovery(&Packet::parse(bytes)?);
        if let Some(message) = Message::parse_arp(bytes).or_else(discovery) {
            let learnt = self.learn(env.now, port, &message);
            self.send_waiting(env, learnt);
        } else {
            self.switch.ports[port.index()].obey_uncounted(env.now, bytes);
            self.switch.reschedule(port);
        }
    }

    pub(super) fn has_address(&self, port: PortId, address: IpAddr) -> bool {
        self.interfaces[port.index()].table.addresses.iter().any(|own| own.addr() == address)
    }

    /// Returns our source address for reaching `other` from `port`: one on the same network, or else of the same IP
    /// version. A link-local address is the last resort.
    pub(super) fn address_for(&self, port: PortId, other: IpAddr) -> Option<IpAddr> {
        let here = self.interfaces[port.index()].table.addresses.iter();
        let anywhere = self.interfaces.iter().flat_map(|interface| &interface.table.addresses);
        let near = here.clone().filter(|own| own.contains(&other));
        let far = here.clone().chain(anywhere).filter(|own| !ip::is_link_local(own.addr()));
        let mut all = near.chain(far).chain(here).map(|own| own.addr());
        all.find(|own| own.is_ipv6() == other.is_ipv6())
    }

    /// Sends a packet to `hop`, now or as soon as the MAC of `hop` is resolved.
    pub(super) fn send_via(&mut self, env: &mut Env, frame: Frame, hop: NextHop) {
        if let Some(way) = self.neighbors.find(hop).and_then(|id| self.neighbors.reach(id)) {
            return self.send(env, frame, way, false);
        }
        match self.neighbors.hold(&mut env.pool, env.now, hop, frame) {
            Ok(true) => self.ask(env, hop, None),
            Ok(false) => {}
            Err(frame) => env.discard(frame, DropReason::NoNeighbor),
        }
    }

    #[cold]
    pub(super) fn run_neighbor_timers(&mut self, env: &mut Env) {
        while let Some(event) = self.neighbors.poll(env.now) {
            match event {
                Event::Ask(hop, mac) => self.ask(env, hop, mac),
                Event::GiveUp(mut waiting) => {
                    while let Some(frame) = waiting.pop(&env.pool) {
                        self.give_up(env, frame);
                    }
                }
            }
        }
    }

    fn ask(&mut self, env: &mut Env, (port, wanted): NextHop, at: Option<Mac>) {
        if let Some(sender) = self.address_for(port, wanted) {
            let mac = self.interfaces[port.index()].table.mac;
            self.send_message(env, port, &Message::question(sender, mac, wanted), at);
        }
    }

    pub(super) fn send_message(
        &mut self,
        env: &mut Env,
        port: PortId,
        message: &Message,
        to: Option<Mac>,
    ) {
        self.send_on_link(env, port, message.frame_len(), |frame| message.emit(frame, to));
    }

    /// Sends a frame of `len` bytes that bypasses the lanes. `write` fills in its zeros.
    pub(super) fn send_on_link(
        &mut self,
        env: &mut Env,
        port: PortId,
        len: usize,
        write: impl FnOnce(&mut [u8]),
    ) {
        let messages = &mut self.interfaces[port.index()].messages;
        if messages.bytes() > MESSAGE_BUFFER {
            env.counters.drops[DropReason::ControlLoss] += 1;
        } else if let Some(frame) = env.blank_frame(len) {
            write(env.pool.bytes_mut(&frame));
            messages.push(&mut env.pool, frame);
            self.switch.set_own_work(port, Time::ZERO);
        }
    }
}
