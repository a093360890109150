//! Whether a running fabric is deadlocked.
//!
//! A paused queue is stuck for good if the bytes that keep it paused, in the next router, all wait in queues that are
//! stuck too. Start from all paused queues and strike out those of which that is not so. Whatever remains holds a
//! cycle.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xorfabric_proto::faults::Health;
use xorfabric_proto::{Lane, NodeId, PortId};

use super::shard::Shard;
use super::status::Answers;
use crate::node::{Charges, FlowControl, Logic, Node};

/// A router, one of its ports, and a lane.
type PortLane = (NodeId, PortId, Lane);

/// A question to a shard: whether this ingress would keep its sender paused with only these charges.
pub(super) type Question = (PortLane, Charges);

/// A queue that is paused or out of credit.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PausedQueue {
    /// The ingress that the queue feeds.
    feeds: PortLane,
    /// The number of packets that have left the queue.
    sent: u64,
    /// The bytes in the queue, by the ingress to which they are charged.
    charges: Vec<(PortLane, u64)>,
}

pub(super) fn paused_queues(shard: &Shard) -> Vec<PausedQueue> {
    let env = &shard.env;
    let mut all = Vec::new();
    for (&id, node) in shard.ids.iter().zip(&shard.nodes) {
        let Node::Router(router) = node else { continue };
        for (index, port) in router.ports().iter().enumerate() {
            // Packets that will be routed again, or given up with their link, do not wait for good.
            let is_final = |&lane: &Lane| {
                port.health() == Health::Up && !router.will_route_again(PortId::new(index), lane)
            };
            for lane in port.flow.paused().iter().filter(is_final) {
                let mut charges = BTreeMap::new();
                for (_, metadata) in router.switch.queue(PortId::new(index), lane).frames(&env.pool)
                {
                    *charges.entry((id, metadata.port, metadata.lane)).or_default() +=
                        u64::from(metadata.charge);
                }
                let (feeds, sent) = ((port.peer.0, port.peer.1, lane), port.packets_on(lane));
                all.push(PausedQueue { feeds, sent, charges: charges.into_iter().collect() });
            }
        }
    }
    all
}

/// Returns the answer to each question. The answer is no if the node is in another shard.
pub(super) fn answer(shard: &Shard, questions: &[Question]) -> Answers {
    let holds = |&((node, port, lane), ref charges): &Question| {
        shard.port((node, port)).is_some_and(|port| port.flow.holds_peer(lane, charges))
    };
    Answers(questions.iter().map(holds).collect())
}

/// Returns the paused `queues` that are stuck for good.
pub(super) fn stuck(
    mut queues: Vec<PausedQueue>,
    mut answer: impl FnMut(&[Question]) -> Answers,
) -> Vec<PausedQueue> {
    loop {
        let mut pinned = BTreeMap::<(NodeId, PortId), Charges>::new();
        for &((node, port, lane), bytes) in queues.iter().flat_map(|queue| &queue.charges) {
            pinned.entry((node, port)).or_default()[lane.index()] += bytes;
        }
        let before = queues.len();
        let question = |queue: &PausedQueue| {
            Some((queue.feeds, *pinned.get(&(queue.feeds.0, queue.feeds.1))?))
        };
        queues.retain(|queue| question(queue).is_some());
        if queues.is_empty() {
            return queues;
        }
        let mut answers = answer(&Vec::from_iter(queues.iter().filter_map(question))).0.into_iter();
        queues.retain(|_| answers.next() == Some(true));
        if queues.len() == before {
            return queues;
        }
    }
}
