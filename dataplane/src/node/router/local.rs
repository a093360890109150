//! The packets that leave a fabric router's usual path: ping, what cannot be delivered, and what
//! is too long for a link.
//!
//! Packets to or from any router are not charged to the link that they came by. So no pause waits
//! for them, and their routes need no deadlock proof. In return, a router holds only so many.

use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN};
use xorfabric_proto::wire::icmp::Problem;
use xorfabric_proto::wire::ip;
use xorfabric_proto::{Lane, PortId, address};

use super::{DropReason, Env, Frame, Router};

/// Why a packet leaves the usual path.
pub(super) enum Exception {
    Drop(DropReason),
    /// It is dropped, and its source is told.
    Report(DropReason, Problem),
    /// It is for this router.
    Deliver,
    /// It is longer than this, the MTU of its next link.
    TooBig(usize),
    /// It is to or from some router, and goes on by this port and lane.
    ForwardUncharged(PortId, Lane),
}

impl Router {
    #[cold]
    pub(super) fn handle_exception(&mut self, env: &mut Env, frame: Frame, exception: Exception) {
        self.switch.release(env.pool.receipt_mut(&frame));
        match exception {
            Exception::Drop(reason) => env.discard(frame, reason),
            Exception::Report(reason, problem) => self.report(env, frame, reason, problem),
            Exception::Deliver => match self.slow_path.echo(env, &frame) {
                Some(reply) => {
                    env.pool.free(frame);
                    self.send_own(env, reply);
                }
                None => self.report(env, frame, DropReason::Unsupported, Problem::NoService),
            },
            Exception::TooBig(mtu) => self.fragment(env, frame, mtu),
            Exception::ForwardUncharged(port, lane) => {
                self.switch.enqueue_uncharged(env, port, lane, frame);
            }
        }
    }

    /// Fragments are routed afresh, since they no longer hash by their ports.
    fn fragment(&mut self, env: &mut Env, frame: Frame, mtu: usize) {
        let Some(mut fragments) = self.slow_path.fragments(env, &frame, mtu) else {
            return self.report(env, frame, DropReason::Mtu, Problem::TooBig(mtu as u16));
        };
        env.pool.free(frame);
        while let Some(fragment) = fragments.pop(&env.pool) {
            if let Some(fragment) = self.switch.charge(env, fragment) {
                self.route(env, fragment);
            }
        }
    }

    fn report(&mut self, env: &mut Env, frame: Frame, reason: DropReason, problem: Problem) {
        let is_v6 = ip::ether_type(&env.pool.bytes(&frame)[TAGGED_LEN..]) == ethernet::IPV6;
        let source = address::both(self.id.into())[usize::from(is_v6)];
        let error = (!env.pool.receipt(&frame).is_own)
            .then(|| self.slow_path.error(env, &frame, problem, source, self.common.host_mtu));
        env.discard(frame, reason);
        error.flatten().into_iter().for_each(|error| self.send_own(env, error));
    }

    /// It enters the fabric as a host's packet does, on the first lane of its class.
    fn send_own(&mut self, env: &mut Env, frame: Frame) {
        let lane = &mut env.pool.receipt_mut(&frame).lane;
        *lane = Lane::new(lane.index() - self.common.lanes.routing_lane(*lane).unwrap_or(0));
        self.route(env, frame);
    }
}
