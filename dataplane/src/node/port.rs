//! What routers and adapters have in common at a link: flow control, the turn of lanes, and pacing.

use xorfabric_proto::random::Rng;
use xorfabric_proto::table::{Common, PortTable};
use xorfabric_proto::wire::ethernet::{self, Mac};
use xorfabric_proto::{Lane, LaneSet, NodeId, PortId, Time, address};

use super::Env;
use super::flow::{Flow, FlowControl};
use super::link::{Cargo, Link};
use super::scheduler::Scheduler;
use crate::counters::DropReason;
use crate::measure::Gauge;
use crate::pool::Frame;

pub(crate) struct Port {
    pub(crate) link: Link,
    pub(crate) flow: Flow,
    /// The bytes of all frames that wait for this link.
    pub(crate) depth: Gauge,
    pub(crate) peer: (NodeId, PortId),
    /// The lanes with frames waiting.
    backlog: LaneSet,
    scheduler: Scheduler,
    pub(super) mac: Mac,
    peer_mac: Mac,
}

impl Port {
    pub(super) fn new(common: &Common, node: NodeId, id: PortId, table: &PortTable) -> Self {
        let place = (node.position(1 << 16) as u64) << 16 | id.index() as u64;
        Self {
            link: Link::new(
                id,
                table.link,
                common.burst(&table.link),
                Rng::new(common.seed, "link", place),
            ),
            flow: Flow::new(common, table),
            depth: Gauge::new(),
            peer: (table.peer, table.peer_port),
            backlog: LaneSet::EMPTY,
            scheduler: Scheduler::new(common),
            mac: address::mac(node, id),
            peer_mac: address::mac(table.peer, table.peer_port),
        }
    }

    /// Notes that a frame of `len` bytes now waits on `lane`.
    #[inline(always)]
    pub(super) fn queued(&mut self, env: &Env, lane: Lane, len: usize) {
        self.backlog.insert(lane);
        self.depth.set(env.now, &env.window, self.depth.level() + len as u64);
    }

    /// Notes that a frame of `len` bytes waits no more, and whether it was the `last` on `lane`.
    #[inline(always)]
    pub(super) fn dequeued(&mut self, env: &Env, lane: Lane, len: usize, last: bool) {
        if last {
            self.backlog.remove(lane);
        }
        self.depth.set(env.now, &env.window, self.depth.level() - len as u64);
    }

    /// The lanes that have frames and may send them.
    #[inline]
    pub(super) fn ready(&self) -> LaneSet {
        self.backlog.without(self.flow.blocked())
    }

    /// When this port next has something to do, if its node adds work for it at `other_work`.
    #[inline]
    pub(super) fn deadline(&self, other_work: Time) -> Time {
        let work =
            if self.ready().is_empty() { self.flow.deadline().min(other_work) } else { Time::ZERO };
        work.max(self.link.free_at())
    }

    /// Takes a frame without a lane that no one else has claimed.
    pub(super) fn handle_control(&mut self, env: &mut Env, frame: Frame) {
        match self.flow.handle_control(env.now, env.pool.bytes(&frame)) {
            true => env.pool.free(frame),
            false => env.discard(frame, DropReason::Unsupported),
        }
    }

    /// Runs flow control's timers and sends its frame, if it has one. The link must be free.
    #[inline]
    pub(super) fn send_flow_control(&mut self, env: &mut Env) -> bool {
        if self.flow.deadline() > env.now {
            return false;
        }
        let frame = self.flow.poll_control(env, self.mac);
        frame.map(|frame| self.link.send_one(env, frame, Cargo::Control)).is_some()
    }

    /// Whose turn it is. [`Self::took_turn`] must follow, for a frame from that lane.
    #[inline(always)]
    pub(super) fn next_lane(&mut self) -> Option<Lane> {
        self.scheduler.pick(self.ready())
    }

    #[inline]
    pub(super) fn took_turn(&mut self, len: usize) {
        self.scheduler.charge(len);
    }

    /// Addresses a frame to the peer.
    #[inline]
    pub(super) fn address(&self, frame: &mut [u8]) {
        ethernet::emit_addresses(frame, self.peer_mac, self.mac);
    }

    /// Addresses one frame and starts it. The link must be free.
    #[inline]
    pub(super) fn send(&mut self, env: &mut Env, frame: Frame, cargo: Cargo) {
        self.address(env.pool.bytes_mut(&frame));
        if cargo != Cargo::Control {
            self.took_turn(env.pool.len(&frame));
        }
        self.link.send_one(env, frame, cargo);
    }
}
