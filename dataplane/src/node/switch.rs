//! What every router has between choosing a packet's port and sending it: the charge to its
//! ingress, one FIFO for each egress port and lane, and the INT stamp.

use xorfabric_proto::table::Common;
use xorfabric_proto::wire::int::Hop;
use xorfabric_proto::{Lane, LaneSet, PortId, Time, build};

use super::flow::FlowControl;
use super::link::Cargo;
use super::{Env, Port, telemetry};
use crate::counters::DropReason;
use crate::pool::{Frame, Queue, Receipt};

/// Packets that may wait in one router without being charged to a link.
const MOST_UNCHARGED: usize = 256;

pub(crate) struct Switch {
    node_id: u32,
    buffer: u64,
    lossless: LaneSet,
    lossy: LaneSet,
    uncharged: usize,

    // One of each for every port.
    pub(super) ports: Vec<Port>,
    egress: Vec<Egress>,
    /// No later than when the port next has work, and no earlier than when its link is free.
    due: Vec<Time>,
}

/// What waits for one port.
struct Egress {
    queues: [Queue; Lane::COUNT],
    /// When the router has something of its own to send.
    own_work: Time,
    /// The length beyond which INT may not grow a packet.
    int_limit: usize,
}

impl Switch {
    /// Each port comes with the longest packet that it can send, INT included.
    pub(super) fn new(
        common: &Common,
        node_id: u32,
        ports: impl Iterator<Item = (Port, usize)>,
    ) -> Self {
        let egress =
            |int_limit| Egress { queues: Default::default(), own_work: Time::NEVER, int_limit };
        let (ports, egress): (Vec<_>, _) = ports.map(|(port, mtu)| (port, egress(mtu))).unzip();
        Self {
            node_id,
            buffer: common.buffer.get(),
            lossless: common.lossless,
            lossy: common.lanes.data().without(common.lossless),
            uncharged: 0,
            due: vec![Time::NEVER; ports.len()],
            ports,
            egress,
        }
    }

    /// The queue of one egress port and lane.
    #[inline]
    pub(crate) fn queue(&self, port: PortId, lane: Lane) -> &Queue {
        &self.egress[port.index()].queues[lane.index()]
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.due.iter().copied().fold(Time::NEVER, Time::min)
    }

    /// A port that has work now, and whose link is free.
    #[inline]
    pub(super) fn next_due(&self, now: Time) -> Option<PortId> {
        self.due.iter().position(|&due| due <= now).map(PortId::new)
    }

    /// Charges a frame to the ingress port and lane of its receipt, or drops it.
    #[inline(always)]
    pub(super) fn charge(&mut self, env: &mut Env, frame: Frame) -> Option<Frame> {
        let charge = env.pool.len(&frame) as u16;
        let receipt = env.pool.receipt_mut(&frame);
        let port = receipt.port;
        if !self.ports[port.index()].flow.admit(receipt.lane, charge.into()) {
            env.discard(frame, DropReason::BufferFull);
            self.reschedule(port);
            return None;
        }
        receipt.charge = charge;
        self.notice_flow_control(port);
        Some(frame)
    }

    /// Undoes [`Self::charge`], if the frame was charged.
    #[inline(always)]
    pub(super) fn release(&mut self, receipt: &mut Receipt) {
        let charge = std::mem::take(&mut receipt.charge);
        self.ports[receipt.port.index()].flow.release(receipt.lane, charge.into());
        self.notice_flow_control(receipt.port);
    }

    /// Drops a frame that may have been charged.
    #[cold]
    pub(super) fn discard(&mut self, env: &mut Env, frame: Frame, reason: DropReason) {
        self.release(env.pool.receipt_mut(&frame));
        env.discard(frame, reason);
    }

    /// Whether `len` more bytes may wait on a lane. Lossy ones share their port's buffer.
    #[inline(always)]
    pub(super) fn has_room(&self, port: PortId, lane: Lane, len: usize) -> bool {
        let fits = |bytes: u64| bytes + len as u64 <= self.buffer;
        self.lossless.contains(lane)
            || fits(self.ports[port.index()].depth.level())
            || fits(self.lossy.iter().map(|lane| self.queue(port, lane).bytes()).sum())
    }

    #[inline(always)]
    pub(super) fn enqueue(&mut self, env: &mut Env, port: PortId, lane: Lane, frame: Frame) {
        self.ports[port.index()].queued(env, lane, env.pool.len(&frame));
        let queue = &mut self.egress[port.index()].queues[lane.index()];
        let is_first = queue.is_empty();
        queue.push(&mut env.pool, frame);
        if is_first {
            self.reschedule(port);
        }
    }

    /// Queues a packet for which no link is paused, so long as there are few of them.
    pub(super) fn enqueue_uncharged(
        &mut self,
        env: &mut Env,
        port: PortId,
        lane: Lane,
        frame: Frame,
    ) {
        if self.uncharged == MOST_UNCHARGED {
            return env.discard(frame, DropReason::BufferFull);
        }
        self.uncharged += 1;
        self.enqueue(env, port, lane, frame);
    }

    /// Starts as many packets as the free link of `port` takes at once. `address` writes the
    /// Ethernet header of each.
    #[inline(always)]
    pub(super) fn send_packets(
        &mut self,
        env: &mut Env,
        port: PortId,
        mut address: impl FnMut(&mut Env, &Port, &Frame, Lane),
    ) {
        let (mut burst, mut count) = (Queue::default(), 0);
        while count < self.ports[port.index()].link.burst
            && let Some(lane) = self.ports[port.index()].next_lane()
            && let Some(frame) = self.dequeue(env, port, lane)
        {
            let state = &mut self.ports[port.index()];
            address(env, state, &frame, lane);
            state.took_turn(env.pool.len(&frame));
            burst.push(&mut env.pool, frame);
            count += 1;
        }
        if count > 0 {
            self.ports[port.index()].link.send(env, burst, count, Cargo::Packet);
        }
    }

    /// Takes the next packet of a class's lane, frees its charge and stamps it. The bytes before
    /// the packet are left unspecified.
    #[inline(always)]
    pub(super) fn dequeue(&mut self, env: &mut Env, port: PortId, lane: Lane) -> Option<Frame> {
        let frame = self.pop(env, port, lane)?;
        let receipt = env.pool.receipt_mut(&frame);
        self.uncharged -= usize::from(receipt.charge == 0);
        self.release(receipt);
        if receipt.has_int {
            let egress = &self.egress[port.index()];
            let hop = build!(Hop {
                node: self.node_id,
                ingress_port: receipt.port.index() as u16,
                egress_port: port.index() as u16,
                latency_ns: (env.now - receipt.since).as_nanos(),
                queue_id: lane.index() as u8,
                queue_bytes: egress.queues[lane.index()].bytes(),
            });
            telemetry::stamp(&mut env.pool, &frame, egress.int_limit, &hop);
        }
        Some(frame)
    }

    /// Takes the next frame of a lane as it is.
    #[inline(always)]
    pub(super) fn pop(&mut self, env: &Env, port: PortId, lane: Lane) -> Option<Frame> {
        let queue = &mut self.egress[port.index()].queues[lane.index()];
        let frame = queue.pop(&env.pool)?;
        self.ports[port.index()].dequeued(env, lane, env.pool.len(&frame), queue.is_empty());
        Some(frame)
    }

    /// Says when the router next has something of its own to send by `port`.
    #[inline]
    pub(super) fn set_own_work(&mut self, port: PortId, at: Time) {
        self.egress[port.index()].own_work = at;
        self.reschedule(port);
    }

    /// Must follow whatever is done to a port directly.
    #[inline]
    pub(super) fn reschedule(&mut self, port: PortId) {
        let own_work = self.egress[port.index()].own_work;
        self.due[port.index()] = self.ports[port.index()].deadline(own_work);
    }

    /// Like [`Self::reschedule`], where only flow control can have found new work.
    #[inline(always)]
    fn notice_flow_control(&mut self, port: PortId) {
        if self.ports[port.index()].flow.deadline() < self.due[port.index()] {
            self.reschedule(port);
        }
    }
}
