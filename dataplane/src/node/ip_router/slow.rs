//! The slow path: packets for the router itself, packets that draw an ICMP error, and packets that need work or must
//! wait before they go on. None of them is charged here.

use std::net::IpAddr;

use xorfabric_proto::PortId;
use xorfabric_proto::ip_table::NextHop;
use xorfabric_proto::wire::ethernet::{Mac, TAGGED_LEN};
use xorfabric_proto::wire::icmp::Problem;
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::wire::neighbor::Message;
use xorfabric_proto::wire::options::{self, OptionError};

use super::fast::address;
use super::{
    Action, DropReason, Env, Forwarding, Frame, IntStack, IpRouter, Metadata, end_int, telemetry,
};

/// Returns the source and destination addresses of the checked packet in `frame`.
fn addresses(env: &Env, frame: &Frame) -> Option<[IpAddr; 2]> {
    let packet = Packet::parse(&env.pool.bytes(frame)[TAGGED_LEN..])?;
    Some([packet.source(), packet.destination()])
}

impl IpRouter {
    /// Checks a packet as RFC 1812 section 5.2 requires, and forwards it. The frame's metadata must be set. Its
    /// class is `priority`, if that is given, and else its DSCP's.
    pub(super) fn route(&mut self, env: &mut Env, frame: Frame, priority: Option<u8>) {
        let mut view = env.pool.view(&frame);
        let port = view.metadata().port;
        let Some(packet) = Packet::parse(&view.bytes()[TAGGED_LEN..]) else {
            return env.discard(frame, DropReason::Malformed);
        };
        let stack = self.stack(&packet, port);
        let action = match self.action(&packet, stack) {
            Action::Deliver if let Some(port) = self.port_of_duplicate(packet.destination()) => {
                Action::Attached(port)
            }
            action => action,
        };
        let goes_on = matches!(action, Action::Via(_) | Action::Attached(_))
            && self.routes.may_forward_from(packet.source());
        let (len, ttl) = (packet.total_len(), packet.ttl());
        let int = match stack {
            None if self.foreign(&packet, port).is_some() => IntStack::Foreign,
            _ => IntStack::ours_if(stack.is_some()),
        };
        (view.metadata().lane, view.metadata().int) =
            (self.lanes.entry(priority.unwrap_or(packet.class())), int);
        view.trim(0, TAGGED_LEN + len);
        if !goes_on {
            self.keep(env, frame, action);
        } else if ttl <= 1 {
            self.report(env, frame, DropReason::Ttl, Problem::TimeExceeded);
        } else {
            self.prepare(env, frame, action);
        }
    }

    /// Sends a packet whose neighbour has not answered by another of its equal next hops, or drops it.
    pub(super) fn give_up(&mut self, env: &mut Env, frame: Frame) {
        let port = env.pool.metadata(&frame).port;
        let packet = Packet::parse(&env.pool.bytes(&frame)[TAGGED_LEN..]);
        match packet.map(|packet| self.action(&packet, self.stack(&packet, port))) {
            Some(Action::Via(other)) if self.neighbors.is_live_gateway(other) => {
                self.fit(env, frame, self.neighbors.hop(other));
            }
            _ => self.report(env, frame, DropReason::NoNeighbor, Problem::NoNeighbor),
        }
    }

    fn mtu(&self, port: PortId) -> usize {
        self.switch.ports[port.index()].link.mtu()
    }

    fn prepare(&mut self, env: &mut Env, frame: Frame, action: Action) {
        let Some(hop) = self.hop_of(env, &frame, action) else {
            return env.discard(frame, DropReason::NoRoute);
        };
        match self.process_options(env, &frame, hop) {
            Ok(()) => self.fit(env, frame, hop),
            Err(objection) => self.object(env, frame, objection),
        }
    }

    fn object(&mut self, env: &mut Env, frame: Frame, objection: OptionError) {
        match objection {
            OptionError::Malformed(at) => {
                self.report(env, frame, DropReason::Malformed, Problem::BadHeader(at))
            }
            _ => env.discard(frame, DropReason::Unsupported),
        }
    }

    fn hop_of(&self, env: &Env, frame: &Frame, action: Action) -> Option<NextHop> {
        let [_, destination] = addresses(env, frame)?;
        match action {
            Action::Via(neighbor) => Some(self.neighbors.hop(neighbor)),
            Action::Spread(set) => {
                self.hop_of(env, frame, self.routes.pick(set, 0, &self.neighbors))
            }
            Action::Attached(port) => Some((port, destination)),
            Action::LinkLocal => Some((env.pool.metadata(frame).port, destination)),
            _ => None,
        }
    }

    fn keep(&mut self, env: &mut Env, frame: Frame, action: Action) {
        let port = env.pool.metadata(&frame).port;
        let Some([source, destination]) = addresses(env, &frame) else {
            return env.discard(frame, DropReason::Malformed);
        };
        match action {
            Action::Multicast => env.discard(frame, DropReason::Unsupported),
            _ if !ip::is_one_host(source) || self.routes.is_network(source) => {
                env.discard(frame, DropReason::Martian)
            }
            Action::Deliver => self.deliver(env, frame),
            Action::LinkLocal if self.has_address(port, destination) => self.deliver(env, frame),
            Action::NoRoute => self.report(env, frame, DropReason::NoRoute, Problem::NoRoute),
            Action::Via(_) | Action::Attached(_) if source.is_ipv6() => {
                self.report(env, frame, DropReason::Martian, Problem::BeyondScope);
            }
            _ => env.discard(frame, DropReason::Martian),
        }
    }

    fn deliver(&mut self, env: &mut Env, frame: Frame) {
        let packet = Packet::parse(&env.pool.bytes(&frame)[TAGGED_LEN..]);
        if let Some(packet) = packet.filter(Message::is_discovery) {
            let message = Message::parse_discovery(&packet);
            self.on_message(env, frame, message);
        } else if !packet.is_some_and(|packet| packet.is_whole()) {
            // The router does not reassemble fragments.
            env.discard(frame, DropReason::Unsupported);
        } else if let Err(objection) = options::check(&env.pool.bytes(&frame)[TAGGED_LEN..]) {
            self.object(env, frame, objection);
        } else if let Some(reply) = self.responder.echo(env, &frame) {
            self.take(env, env.pool.metadata(&frame).port, frame);
            self.send_own(env, reply);
        } else {
            self.report(env, frame, DropReason::Unsupported, Problem::NoService);
        }
    }

    fn process_options(
        &self,
        env: &mut Env,
        frame: &Frame,
        hop: NextHop,
    ) -> Result<(), OptionError> {
        let is_v4 = addresses(env, frame).is_some_and(|[source, _]| source.is_ipv4());
        let Some(IpAddr::V4(own)) = self.address_for(hop.0, hop.1).filter(|_| is_v4) else {
            return Ok(());
        };
        let millis = (env.now.as_nanos() / 1_000_000) as u32;
        options::process(&mut env.pool.bytes_mut(frame)[TAGGED_LEN..], own, millis)
    }

    /// Sends a packet to `hop`, in fragments if it exceeds the link's MTU. Its INT is stripped before fragmenting.
    fn fit(&mut self, env: &mut Env, frame: Frame, hop: NextHop) {
        let mtu = self.mtu(hop.0);
        let fits = |env: &Env| {
            let (bytes, carried) = (env.pool.bytes(&frame), env.pool.metadata(&frame).int);
            let int = telemetry::foreign_of(bytes).filter(|_| carried != IntStack::None);
            self.neighbors
                .way(hop.0, Mac::default())
                .fits(bytes.len() - TAGGED_LEN, int.map_or(0, |int| int.added_len()))
        };
        if !fits(env) {
            self.responder.restore(env, &frame);
        }
        if fits(env) {
            return self.send_via(env, frame, hop);
        }
        let Some(mut fragments) = self.responder.fragments(env, &frame, mtu) else {
            return self.report(env, frame, DropReason::Mtu, Problem::TooBig(mtu as u16));
        };
        env.pool.free(frame);
        while let Some(fragment) = fragments.pop(&env.pool) {
            self.send_via(env, fragment, hop);
        }
    }

    /// Queues a packet that fits the MTU of `way`, whether it is forwarded or our own. The buffer limit does not apply
    /// to a packet that `has_waited` for its neighbour's MAC: such packets already had room, and all come at once.
    pub(super) fn send(&mut self, env: &mut Env, frame: Frame, way: Forwarding, has_waited: bool) {
        let mut view = env.pool.view(&frame);
        let Metadata { port, lane, int: carried, is_own, .. } = *view.metadata();
        if is_own {
            address(&mut view, way);
            return self.switch.enqueue_uncharged(env, way.port, lane, frame);
        }
        if let Some(int) = self.int.filter(|_| way.is_sink && carried == IntStack::Foreign)
            && telemetry::foreign_of(view.bytes()).is_some_and(|int| int.is_for_the_sink())
        {
            end_int(&mut view, &mut env.collector, self.switch.node_id, int);
            return self.take(env, port, frame);
        }
        ip::decrement_ttl(&mut view.bytes_mut()[TAGGED_LEN..]);
        let packet = Packet::parse(&view.bytes()[TAGGED_LEN..]);
        let work = packet.map(|packet| self.int_work(&packet, carried, port, &way));
        work.into_iter().for_each(|work| work.apply(&mut view));
        address(&mut view, way);
        if !has_waited {
            self.switch.accept_one(env, (way.port, lane), frame);
        } else if let Some(frame) = self.switch.charge(env, frame) {
            self.switch.enqueue(env, way.port, lane, frame);
        }
    }

    /// Drops a packet, and sends its source an ICMP error. The error comes from the address of the ingress port, as
    /// traceroute's users expect, or from the address that the packet was for if that is the router's.
    pub(super) fn report(
        &mut self,
        env: &mut Env,
        frame: Frame,
        reason: DropReason,
        problem: Problem,
    ) {
        let metadata = env.pool.metadata(&frame);
        let own = addresses(env, &frame).filter(|_| !metadata.is_own).and_then(|[from, to]| {
            if problem == Problem::NoService {
                Some(to)
            } else {
                self.address_for(metadata.port, from)
            }
        });
        let mtu = self.mtu(metadata.port);
        let error = own.and_then(|own| self.responder.error(env, &frame, problem, own, mtu));
        env.discard(frame, reason);
        error.into_iter().for_each(|error| self.send_own(env, error));
    }

    fn send_own(&mut self, env: &mut Env, frame: Frame) {
        let action = addresses(env, &frame).map_or(Action::NoRoute, |[_, to]| self.routes.get(to));
        self.prepare(env, frame, action);
    }
}
