//! The slow path of a fabric router: decoded packets, feedback, pings, undeliverable packets, and packets that are
//! too long for a link.
//!
//! Packets to or from any router are not charged to the link that they came by. So no pause waits for them, and their
//! routes need no deadlock proof. In return, a router holds only a limited number of them.

use super::source_routing::Directions;
use xorfabric_proto::faults::Health;
use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN};
use xorfabric_proto::wire::icmp::Problem;
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::{Lane, PortId, Time, address};

use super::{DropReason, Env, Frame, IntStack, Router, View, tag_packet};
use crate::node::Event;

/// Why a packet is not simply queued.
enum Exception {
    Drop(DropReason),
    /// The packet is dropped, and its source is sent an ICMP error.
    Report(DropReason, Problem),
    /// The packet's only route is over the failed link at this port.
    Lost(PortId),
    /// The packet is for this router.
    Deliver,
    /// The packet is longer than the MTU of its next link, which is this many bytes.
    TooBig(usize),
    /// The packet is to or from some router, and goes on uncharged by this port and lane.
    ForwardUncharged(PortId, Lane),
}

impl Router {
    /// Routes and queues the packet in `frame`. The frame's metadata must be set, and it may already be charged.
    pub(super) fn route(&mut self, env: &mut Env, frame: Frame) {
        match self.next_hop(env.now, &mut env.pool.view(&frame)) {
            Ok(to) if env.pool.metadata(&frame).charge == 0 => {
                self.switch.accept_one(env, to, frame)
            }
            Ok((port, lane)) => match self.switch.apply_policy(env, port, lane, frame) {
                Some((lane, frame)) if self.switch.has_room(port, lane, env.pool.len(&frame)) => {
                    self.switch.enqueue(env, port, lane, frame)
                }
                Some((_, frame)) => {
                    self.switch.release(env.pool.metadata_mut(&frame));
                    self.switch.shed(env, port, frame)
                }
                None => {}
            },
            Err(exception) => self.on_exception(env, frame, exception),
        }
    }

    /// Checks a packet, chooses its port and lane, decrements its TTL, and addresses its frame. [`Self::forward`] must
    /// reach the same result for the packets that it takes.
    fn next_hop(&mut self, now: Time, view: &mut View) -> Result<(PortId, Lane), Exception> {
        let metadata = *view.metadata();
        let directions = self.follow_source_route(&mut view.bytes_mut()[TAGGED_LEN..], metadata);
        let packet = Packet::parse(&view.bytes()[TAGGED_LEN..])
            .filter(|_| self.common.lanes.routing_lane(metadata.lane).is_some())
            .ok_or(Exception::Drop(DropReason::Malformed))?;
        let ends = [packet.source(), packet.destination()].map(address::node_at);
        let (stack, len, ttl) = (self.stack(&packet), packet.total_len(), packet.ttl());
        let choice = match directions {
            Directions::None => {
                ends[1].and_then(|to| self.choose(&packet, stack, to, metadata, now))
            }
            Directions::Leave(port, _)
                if self.switch.ports[port.index()].health() == Health::Down =>
            {
                Some(Err(port))
            }
            Directions::Leave(port, lane) => Some(Ok((port, lane))),
            Directions::Arrived => ends[1].and_then(|to| self.last_hop(to, metadata.lane)),
            Directions::Drop(reason) => return Err(Exception::Drop(reason)),
        };
        let is_too_long =
            matches!(choice, Some(Ok((port, _))) if self.is_too_long(&packet, stack, port));
        let flags = (IntStack::ours_if(stack.is_some()), self.is_feedback(&packet));
        (view.metadata().int, view.metadata().is_feedback) = flags;
        view.trim(0, TAGGED_LEN + len);

        let (port, lane) = match choice {
            _ if len > self.packet_mtu => return Err(Exception::Drop(DropReason::Mtu)),
            None if ends[1] == Some(self.id.into()) => return Err(Exception::Deliver),
            None => return Err(Exception::Report(DropReason::NoRoute, Problem::NoRoute)),
            Some(_) if ttl <= 1 => {
                return Err(Exception::Report(DropReason::Ttl, Problem::TimeExceeded));
            }
            Some(choice) => choice.map_err(Exception::Lost)?,
        };
        let (egress, bytes) = (&self.switch.ports[port.index()], view.bytes_mut());
        if is_too_long {
            return Err(Exception::TooBig(egress.link.mtu()));
        } else if !metadata.is_own {
            ip::decrement_ttl(&mut bytes[TAGGED_LEN..]);
        }
        tag_packet(bytes, lane);
        egress.address(bytes);
        match ends.iter().flatten().any(|node| node.router().is_some()) {
            true => Err(Exception::ForwardUncharged(port, lane)),
            false => Ok((port, lane)),
        }
    }

    #[cold]
    fn on_exception(&mut self, env: &mut Env, frame: Frame, exception: Exception) {
        self.switch.release(env.pool.metadata_mut(&frame));
        match exception {
            Exception::Drop(reason) => env.discard(frame, reason),
            Exception::Lost(port) => self.switch.ports[port.index()].lose(env, frame),
            Exception::Report(reason, problem) => self.report(env, frame, reason, problem),
            Exception::Deliver => {
                self.combine(env, frame).into_iter().for_each(|frame| self.answer(env, frame))
            }
            Exception::TooBig(mtu) => self.fragment(env, frame, mtu),
            Exception::ForwardUncharged(port, lane) => {
                self.switch.enqueue_uncharged(env, port, lane, frame);
            }
        }
    }

    fn answer(&mut self, env: &mut Env, frame: Frame) {
        match self.responder.echo(env, &frame) {
            Some(reply) => {
                env.note(&frame, |_| Event::Delivered);
                env.pool.free(frame);
                self.send_own(env, reply);
            }
            None => self.report(env, frame, DropReason::Unsupported, Problem::NoService),
        }
    }

    /// Fragments a packet to fit `mtu`. The fragments are routed afresh, since they no longer hash by their ports.
    pub(super) fn fragment(&mut self, env: &mut Env, frame: Frame, mtu: usize) {
        let Some(mut fragments) = self.responder.fragments(env, &frame, mtu) else {
            return self.report(env, frame, DropReason::Mtu, Problem::TooBig(mtu as u16));
        };
        env.pool.free(frame);
        while let Some(fragment) = fragments.pop(&env.pool) {
            self.route(env, fragment);
        }
    }

    fn report(&mut self, env: &mut Env, frame: Frame, reason: DropReason, problem: Problem) {
        let is_v6 = ip::ether_type(&env.pool.bytes(&frame)[TAGGED_LEN..]) == ethernet::IPV6;
        let source = address::both(self.id.into())[usize::from(is_v6)];
        let error = (!env.pool.metadata(&frame).is_own)
            .then(|| self.responder.error(env, &frame, problem, source, self.common.host_mtu));
        env.discard(frame, reason);
        error.flatten().into_iter().for_each(|error| self.send_own(env, error));
    }

    /// Routes one of the router's own packets. It enters the fabric as a host's does, on the first lane of its class.
    fn send_own(&mut self, env: &mut Env, frame: Frame) {
        let lane = &mut env.pool.metadata_mut(&frame).lane;
        *lane = Lane::new(lane.index() - self.common.lanes.routing_lane(*lane).unwrap_or(0));
        self.route(env, frame);
    }
}
