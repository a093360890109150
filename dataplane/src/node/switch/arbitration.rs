//! Age-based arbitration (Abts and Weisser, 2007): within a class, a link sends the packet that has waited
//! longest in routers so far.
//!
//! With FIFO queues, each router of a ring favours the packets that enter there. Past saturation, throughput
//! then collapses, and some packets of a flow fall milliseconds behind those that took another path.

use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::order;
use xorfabric_proto::wire::original::Encapsulation;
use xorfabric_proto::{Lane, PortId, Time};

use super::{Env, Frame, Switch};
use crate::node::coding;
use crate::pool::{Pool, Queue, View};

/// Returns where the shim with the age starts in a tagged frame, if the frame has one.
fn shim_offset(encapsulation: Encapsulation, frame: &[u8]) -> Option<usize> {
    let packet = frame.get(TAGGED_LEN..).filter(|_| !coding::is_ours(frame))?;
    Some(TAGGED_LEN + encapsulation.order_shim_offset(packet)?)
}

/// Inserts a packet into `queue` behind all that are at least as old. A packet without the shim is as old as its stay
/// in this router. Coding's own frames go to the back, since a decoder needs them in order.
/// `origins` has, for each pool slot, the time at which its packet had age zero.
#[inline(never)]
pub(super) fn insert(
    now: Time,
    encapsulation: Encapsulation,
    queue: &mut Queue,
    pool: &mut Pool,
    origins: &mut Vec<Time>,
    frame: Frame,
) {
    let (bytes, metadata) = (pool.bytes(&frame), pool.metadata(&frame));
    let age = shim_offset(encapsulation, bytes).and_then(|at| order::age(&bytes[at..]));
    origins.resize(origins.len().max(frame.slot() + 1), Time::ZERO);
    origins[frame.slot()] = match metadata.is_feedback {
        _ if coding::is_ours(bytes) => now,
        true => Time::ZERO,
        false => metadata.since - age.unwrap_or_default(),
    };
    queue.insert_by_key(pool, frame, |slot| origins.get(slot));
}

/// Adds the time for which a leaving packet has `waited` here to its age.
#[inline(never)]
pub(super) fn add_wait(encapsulation: Encapsulation, view: &mut View, waited: Time) {
    if let Some(at) = shim_offset(encapsulation, view.bytes())
        && let Some(age) = order::age(&view.bytes()[at..])
    {
        order::set_age(&mut view.bytes_mut()[at..], age + waited);
    }
}

impl Switch {
    /// Returns the lane of `port` that sends next. [`Port::took_turn`](crate::node::Port::took_turn) must follow.
    #[inline(always)]
    pub(in crate::node) fn next_lane(&mut self, env: &Env, port: PortId) -> Option<Lane> {
        let turn = self.ports[port.index()].next_lane()?;
        Some(if self.is_oldest_first { self.oldest_lane(env, port, turn) } else { turn })
    }

    /// Passes the `turn` of a lane to the ready lane of the same class whose first packet is the oldest.
    #[inline(never)]
    fn oldest_lane(&mut self, env: &Env, port: PortId, turn: Lane) -> Lane {
        let first_of_class = |lane: Lane| Some(lane.index() - self.lanes.routing_lane(lane)?);
        let origin =
            |&lane: &Lane| env.origins.get(self.queue(port, lane).slots(&env.pool).next()?);
        let ready = self.ports[port.index()].ready().iter();
        let rivals = ready.filter(|&lane| first_of_class(lane) == first_of_class(turn));
        let oldest = rivals.min_by_key(origin).unwrap_or(turn);
        self.ports[port.index()].pass_turn(oldest);
        oldest
    }
}
