//! The flows of a broadcast. Each piece of a message from a host to a child, each ping and each reply is one flow.
//!
//! An adapter serves its flows round-robin. If a host started them all at once, all its children would
//! finish late, which would be unfair to the binomial tree. So pieces that share a bottleneck are sent
//! one after another, at its rate.

use rustc_hash::FxHashMap;
use xorfabric_proto::{FlowId, HostId, NodeId, Time};

use super::route::Group;
use crate::workload::{Context, NewFlow};

/// The UDP source port of all flows, so that two hosts keep to one path.
const ENTROPY: u16 = 9100;
/// A flow is given up after `drain_timeout` plus this number of base RTTs without progress.
const PATIENT_RTTS: u64 = 8;

/// What a flow carries.
#[derive(Clone, Copy)]
pub(super) enum Content {
    /// A piece of `bytes` bytes of the message with this number.
    Piece { message: u64, bytes: u64 },
    /// An empty message that asks for a reply.
    Ping,
    /// The reply that tells the root that a ping or a whole message has arrived.
    Reply,
    /// An empty message that only tests whether its receiver can still be reached.
    Probe,
}

/// A flow that has not ended.
#[derive(Clone, Copy)]
pub(super) struct Running {
    pub(super) hosts: [HostId; 2],
    pub(super) content: Content,
    /// How many of the flow's two end events, `Received` and `Completed`, are outstanding. Live, either may be first.
    awaited: u8,
}

pub(super) struct Flows<'a> {
    pub(super) group: &'a Group,
    drain_timeout: Time,
    /// How long a receiver waits before it replies.
    pub(super) reply_delay: Time,
    pub(super) running: FxHashMap<FlowId, Running>,
    /// The last piece that each adapter has started through each bottleneck.
    last_pieces: FxHashMap<(HostId, [NodeId; 2]), FlowId>,
}

impl<'a> Flows<'a> {
    pub(super) fn new(group: &'a Group, drain_timeout: Time) -> Self {
        Self {
            group,
            drain_timeout,
            reply_delay: Time::ZERO,
            running: FxHashMap::default(),
            last_pieces: FxHashMap::default(),
        }
    }

    pub(super) fn patience(&self, hosts: [HostId; 2]) -> Time {
        self.drain_timeout + self.group.routes[&hosts].base_rtt * PATIENT_RTTS
    }

    /// Starts a flow between two `hosts` of the group now.
    pub(super) fn send(&mut self, context: &mut Context, hosts: [HostId; 2], content: Content) {
        self.send_at(context, hosts, content, Time::ZERO);
    }

    /// Lets `host` reply to the root for what has arrived `at` this time.
    pub(super) fn reply(&mut self, context: &mut Context, host: HostId, at: Time) {
        self.send_at(context, [host, self.group.root], Content::Reply, at + self.reply_delay);
    }

    /// Starts a flow at `start`. An empty message takes one byte.
    fn send_at(
        &mut self,
        context: &mut Context,
        hosts: [HostId; 2],
        content: Content,
        start: Time,
    ) {
        let route = &self.group.routes[&hosts];
        let queue = (route.adapters[0], route.bottleneck);
        let mut flow = NewFlow {
            start,
            patience: self.patience(hosts),
            path: Some((route.adapters, ENTROPY)),
            ..NewFlow::new(hosts[0], hosts[1], 1)
        };
        if let Content::Piece { bytes, .. } = content {
            flow.bytes = bytes.max(1);
            flow.rate = route.rate;
            flow.after = self.last_pieces.get(&queue).copied();
        }
        // A flow that would start after the run never ends, so neither does its step.
        let id = context.add_flow(flow).unwrap_or(FlowId(u32::MAX));
        self.running.insert(id, Running { hosts, content, awaited: 2 });
        if matches!(content, Content::Piece { .. }) {
            self.last_pieces.insert(queue, id);
        }
    }

    /// Sends a piece from `host` to each of its children in turn.
    pub(super) fn pass_on(&mut self, context: &mut Context, host: HostId, piece: Content) {
        for &child in self.group.children.get(&host).into_iter().flatten() {
            self.send(context, [host, child], piece);
        }
    }

    /// Counts a flow's `Received` or `Completed` event, and forgets the flow once it has had both.
    pub(super) fn count_end(&mut self, id: FlowId) {
        if let Some(flow) = self.running.get_mut(&id) {
            flow.awaited -= 1;
            if flow.awaited == 0 {
                self.running.remove(&id);
            }
        }
    }
}
