//! Rerouting of queued packets: off a lane that stays paused, off a link that has failed, and by new tables.

use xorfabric_proto::faults::Health;
use xorfabric_proto::routes::Routes;
use xorfabric_proto::table::Selection;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::reduction;
use xorfabric_proto::{Lane, PortId, Time, address};

use super::steering::Options;
use super::{DropReason, Env, Frame, Port, Router, tag_packet};
use crate::node::coding;

/// What becomes of a waiting packet.
enum Move {
    To((PortId, Lane)),
    /// The packet stays and gives up its charge, if the router can keep it uncharged. If not, it waits for the
    /// suspected link in `Ok`, or is lost at the failed link in `Err`.
    Loose(Result<(PortId, Lane), PortId>),
    Lost(PortId),
    NoRoute,
}

impl Router {
    /// Ends the hello intervals that are due, and reroutes the packets of lanes that have stayed paused.
    #[inline(never)]
    pub(super) fn run_timers(&mut self, env: &mut Env) {
        if self.hello_at <= env.now {
            for port in (0..self.switch.ports.len()).map(PortId::new) {
                if self.switch.ports[port.index()].tick_at() <= env.now {
                    self.change_port(env, port, Port::tick);
                }
            }
            self.find_next_hello();
        }
        while let Some(way) = self.blocked_lanes.pop(env.now) {
            self.route_again(env, way);
        }
    }

    pub(super) fn find_next_hello(&mut self) {
        self.hello_at = self.switch.ports.iter().map(Port::tick_at).min().unwrap_or(Time::NEVER);
    }

    /// Applies `change` to a port, and reacts if the link's health has changed.
    pub(crate) fn change_port(
        &mut self,
        env: &mut Env,
        port: PortId,
        change: impl FnOnce(&mut Port, &mut Env),
    ) {
        let state = &mut self.switch.ports[port.index()];
        let before = state.health();
        change(state, env);
        self.hello_at = self.hello_at.min(state.tick_at());
        if state.health() != before {
            self.act_on_faults(env);
        }
        self.reschedule(env.now, port);
    }

    /// Installs new routes. Packets that wait at a working link keep the choice that they have.
    pub(crate) fn install(&mut self, env: &mut Env, routes: Routes) {
        self.routes = routes;
        self.act_on_faults(env);
    }

    /// Reroutes all packets that wait for a failed or suspected link. Its header queue is lost.
    fn act_on_faults(&mut self, env: &mut Env) {
        self.update_plainness();
        for port in (0..self.switch.ports.len()).map(PortId::new) {
            let health = self.switch.ports[port.index()].health();
            if health != Health::Up {
                while let Some(header) = self.switch.pop_header(env, port) {
                    self.switch.ports[port.index()].lose(env, header);
                }
                self.common
                    .lanes
                    .data()
                    .iter()
                    .for_each(|lane| self.route_again(env, (port, lane)));
            }
            if health == Health::Down {
                self.give_up_coding(env, port);
            }
        }
    }

    pub(super) fn update_plainness(&mut self) {
        let by_hash = matches!(self.common.steering.selection, Selection::Fixed | Selection::Hash);
        let all_work = self.switch.ports.iter().all(|port| port.health() == Health::Up);
        self.is_plain = by_hash && all_work && !self.blocked_lanes.is_on();
    }

    /// Returns whether the router holds nothing that a swap of tables must wait for. Packets that wait for a suspected
    /// link would wait for long, so they give up their charge, as far as the router's buffers hold them.
    pub(crate) fn drain_for_swap(&mut self, env: &mut Env) -> bool {
        let count = self.switch.ports.len();
        let most = self.buffer;
        let ports = || (0..count).map(PortId::new);
        let is_set_aside =
            |state: &Port| state.health() != Health::Up && state.depth.level() <= most;
        for port in ports() {
            if self.switch.ports[port.index()].health() != Health::Up {
                self.flush_decoder(env, port);
            }
        }
        ports().fold(true, |is_empty, port| {
            let state = &self.switch.ports[port.index()];
            if !is_set_aside(state) {
                return is_empty
                    && state.depth.level() == 0
                    && self.coder(port).is_none_or(|(_, decoder)| decoder.is_empty());
            }
            self.common
                .lanes
                .data()
                .iter()
                .for_each(|lane| self.switch.loosen_all(env, port, lane));
            is_empty
        })
    }

    /// Returns whether any packet that takes the routes waits between two routers, and how many such have left so far.
    pub(crate) fn routed_packets(&mut self, env: &mut Env) -> (bool, u64) {
        self.drain_for_swap(env);
        let (mut has_packets, mut sent) = (false, 0);
        for (port, state) in (0..).map(PortId::new).zip(&self.switch.ports) {
            let lanes = self.common.lanes.data().iter();
            for lane in lanes
                .filter(|&lane| state.peer.0.router().is_some() && !self.is_source_routed(lane))
            {
                has_packets |= self.waiting_lanes(port).contains(lane)
                    || state.health() == Health::Up && !self.switch.queue(port, lane).is_empty();
                sent += state.packets_on(lane);
            }
        }
        (has_packets, sent)
    }

    /// Returns whether the packets of a paused lane have yet to be routed again.
    pub(crate) fn will_route_again(&self, port: PortId, lane: Lane) -> bool {
        self.blocked_lanes.is_pending((port, lane))
    }

    /// Reroutes the packets queued at `way`. Packets that stay keep their order, and so do those that move together.
    fn route_again(&mut self, env: &mut Env, way: (PortId, Lane)) {
        let mut waiting = self.switch.take_queue(env, way);
        while let Some(frame) = waiting.pop(&env.pool) {
            let to = match self.choose_again(env, &frame, way) {
                Move::To(to) => Ok(to),
                Move::Loose(_) if self.switch.try_to_loosen(env.pool.metadata_mut(&frame)) => {
                    Ok(way)
                }
                Move::Loose(to) => to,
                Move::Lost(port) => Err(port),
                Move::NoRoute => {
                    self.switch.forget(env.pool.metadata_mut(&frame));
                    env.discard(frame, DropReason::NoRoute);
                    continue;
                }
            };
            match to {
                Ok(to) => self.move_to(env, frame, way, to),
                Err(port) => {
                    self.switch.forget(env.pool.metadata_mut(&frame));
                    self.switch.ports[port.index()].lose(env, frame);
                }
            }
        }
        self.switch.reschedule(way.0);
    }

    fn choose_again(&mut self, env: &Env, frame: &Frame, way: (PortId, Lane)) -> Move {
        let (metadata, now) = (env.pool.metadata(frame), env.now);
        let health = |port: PortId| self.switch.ports[port.index()].health();
        // Only at its first router can a piece of parity still take the routes instead.
        let is_on_path = self.is_source_routed(metadata.lane)
            || self.is_source_routed(way.1) && health(way.0) == Health::Up;
        if is_on_path || coding::is_ours(env.pool.bytes(frame)) {
            // The frame has a fixed source route. If it has given up its charge, that route is from earlier tables.
            let stays = health(way.0) == Health::Up
                || health(way.0) == Health::Suspected && metadata.charge > 0;
            return if stays { Move::To(way) } else { Move::Lost(way.0) };
        }
        let Some(packet) = Packet::parse(&env.pool.bytes(frame)[TAGGED_LEN..]) else {
            return Move::NoRoute;
        };
        // A collective's packet is of use only to the neighbour at its link.
        if metadata.is_own && reduction::Header::parse(&packet).is_some() {
            return if health(way.0) == Health::Up { Move::To(way) } else { Move::Lost(way.0) };
        }
        let routing_lane = self.common.lanes.routing_lane(metadata.lane).unwrap_or(0);
        // An uncharged packet is routed as if it entered here, since it may have come by earlier tables.
        let back = Some(metadata.port).filter(|_| metadata.charge > 0);
        let (port, lane) = back.map_or((PortId::new(0), 0), |port| (port, routing_lane));
        let choices =
            address::node_at(packet.destination()).map(|to| self.routes.choices(to, port, lane));
        let Some(choices @ [_, ..]) = choices else { return Move::NoRoute };

        let flow_hash = Self::flow_hash(&self.common, &packet, self.stack(&packet));
        let first_lane = metadata.lane.index() - routing_lane;
        let options = Options {
            switch: &self.switch,
            now,
            choices,
            first_lane,
            back,
            flow_hash,
            ttl: packet.ttl(),
        };
        if health(way.0) != Health::Up {
            return self
                .steering
                .pick(&options, &mut self.blocked_lanes)
                .map_or(Move::Lost(way.0), Move::To);
        }
        match self.steering.pick_again(&options, way) {
            Some(choice) => Move::To(options.way(choice)),
            None => {
                let failed = choices
                    .iter()
                    .map(|choice| choice.port)
                    .find(|&port| health(port) != Health::Up);
                Move::Loose(
                    options.suspected().map(|c| options.way(c)).ok_or(failed.unwrap_or(way.0)),
                )
            }
        }
    }

    fn move_to(
        &mut self,
        env: &mut Env,
        frame: Frame,
        from: (PortId, Lane),
        (port, lane): (PortId, Lane),
    ) {
        if (port, lane) != from {
            let (bytes, egress) = (env.pool.bytes_mut(&frame), &self.switch.ports[port.index()]);
            let packet = Packet::parse(&bytes[TAGGED_LEN..]);
            if packet.is_some_and(|packet| self.is_too_long(&packet, self.stack(&packet), port)) {
                self.switch.forget(env.pool.metadata_mut(&frame));
                return self.fragment(env, frame, self.switch.ports[port.index()].link.mtu());
            }
            tag_packet(bytes, lane);
            egress.address(bytes);
            if !self.switch.has_room(port, lane, bytes.len()) {
                self.switch.forget(env.pool.metadata_mut(&frame));
                return self.switch.shed(env, port, frame);
            }
            env.counters.rerouted_packets += 1;
        }
        self.switch.enqueue(env, port, lane, frame);
    }
}
