//! How packets leave a switch: their charge is undone, they get INT and an ECN mark, and they start on their link.

use xorfabric_proto::wire::int::Hop;
use xorfabric_proto::{Lane, PortId, Time};

use super::{Egress, QueuePolicy, QueueState, Switch, arbitration, policy};
use crate::counters::Counters;
use crate::node::link::FrameKind;
use crate::node::{Collector, Env, Event, telemetry};
use crate::pool::{Frame, IntStack, Queue, Sublist, View};

impl Switch {
    /// Does the watchdog's drops, and sends a control frame or a header if one is due. Returns whether one started.
    #[inline(always)]
    pub(in crate::node) fn send_control(&mut self, env: &mut Env, port: PortId) -> bool {
        if self.ports[port.index()].is_dropping() {
            self.drop_watched(env, port);
        }
        self.ports[port.index()].send_control(env)
            || self.has_trimming && self.send_header(env, port)
    }

    /// Starts as many packets as the free link of `port` takes at once. Calls `last_touch` on each before it leaves.
    #[inline(always)]
    pub(in crate::node) fn send_packets(
        &mut self,
        env: &mut Env,
        port: PortId,
        mut last_touch: impl FnMut(&mut View, &mut Collector),
    ) {
        let most = self.ports[port.index()].link.burst;
        if most == 1 {
            return self.send_packet(env, port, last_touch);
        }
        let (mut burst, mut count) = (Queue::default(), 0);
        while count < most
            && let Some(lane) = self.next_lane(env, port)
        {
            // A lane that has no rival need not wait for its next turn.
            let has_rival = self.ports[port.index()].ready().iter().nth(1).is_some();
            let many = if has_rival { 1 } else { most - count };
            let many = self.ports[port.index()].allowed_frames(lane, many);
            let (frames, taken) = self.dequeue_many(env, (port, lane), many, &mut last_touch);
            let state = &mut self.ports[port.index()];
            state.sign_first(env, &frames);
            state.took_turn(env.now, taken, frames.bytes() as usize);
            burst.append(&mut env.pool, frames);
            count += taken;
        }
        if count > 0 {
            self.ports[port.index()].link.send(env, burst, count, FrameKind::Packet);
        }
    }

    /// Starts the next packet of `port`, if it has one.
    #[inline(always)]
    fn send_packet(
        &mut self,
        env: &mut Env,
        port: PortId,
        last_touch: impl FnOnce(&mut View, &mut Collector),
    ) {
        let Some(lane) = self.next_lane(env, port) else { return };
        if let Some(frame) = self.dequeue_first(env, (port, lane), last_touch) {
            self.ports[port.index()].send_addressed(env, frame, FrameKind::Packet);
        }
    }

    /// Removes and returns the packet at position `place` of a class's lane, after freeing its charge and stamping it.
    #[inline]
    pub(in crate::node) fn dequeue(
        &mut self,
        env: &mut Env,
        port: PortId,
        lane: Lane,
        place: usize,
    ) -> Option<Frame> {
        self.egress[port.index()].queues[lane.index()].move_to_front(&mut env.pool, place);
        self.dequeue_first(env, (port, lane), |_, _| {})
    }

    /// Does what [`Self::dequeue_many`] does, for one packet.
    #[inline(always)]
    fn dequeue_first(
        &mut self,
        env: &mut Env,
        (port, lane): (PortId, Lane),
        last_touch: impl FnOnce(&mut View, &mut Collector),
    ) -> Option<Frame> {
        let queue = &mut self.egress[port.index()].queues[lane.index()];
        let frame = queue.pop(&env.pool)?;
        let behind = queue.bytes();
        // The next frame may have waited for so long that it has left the cache.
        queue.prefetch_slot(&env.pool);
        let mut view = env.pool.view(&frame);
        let (len, metadata) = (view.len(), *view.metadata());
        self.uncharged -= usize::from(metadata.charge == 0);
        self.stamp(env.now, &mut env.counters, &mut view, (port, lane), behind);
        last_touch(&mut view, &mut env.collector);
        let (state, now) = (&mut self.ports[port.index()], env.now);
        state.dequeued(env, lane, len, behind == 0);
        env.note(&frame, |frame| Event::left(now, frame, (state, lane)));
        self.release_bytes((metadata.port, metadata.lane), metadata.charge.into());
        Some(frame)
    }

    /// Gives a packet that leaves its INT, its ECN mark and its age. So many bytes wait `behind` it on its lane.
    #[inline(always)]
    fn stamp(
        &mut self,
        now: Time,
        counters: &mut Counters,
        view: &mut View,
        (port, lane): (PortId, Lane),
        behind: u64,
    ) {
        let metadata = *view.metadata();
        let sojourn = now - metadata.since;
        let Egress { marking, policy, int_limit, .. } = &mut self.egress[port.index()];
        if metadata.int != IntStack::None {
            let link = &self.ports[port.index()].link;
            let hop = Hop {
                node: self.node_id,
                ingress_port: metadata.port.index() as u16,
                egress_port: port.index() as u16,
                latency_ns: sojourn.as_nanos(),
                queue_id: lane.index() as u8,
                queue_bytes: behind,
                meter: self.int.has_meters.then(|| link.meter(now)).flatten(),
            };
            match metadata.int {
                IntStack::Foreign => telemetry::stamp_foreign(view.again(), *int_limit, hop),
                _ => telemetry::stamp(view.again(), *int_limit, &hop, self.int),
            }
        }
        let is_above_kmin = marking.as_ref().is_some_and(|red| behind > red.settings.min.get());
        if is_above_kmin || self.has_policies {
            let state = QueueState { now, bytes: behind, port, ports: &self.ports };
            let by_red = marking.as_mut().is_some_and(|red| red.should_mark(&state, sojourn));
            if policy.as_mut().is_some_and(|policy| policy.should_mark(&state, sojourn)) || by_red {
                counters.marked_packets += u64::from(policy::mark(view.bytes_mut()));
            }
        }
        if self.is_oldest_first {
            arbitration::add_wait(self.encapsulation, &mut view.again(), sojourn);
        }
    }

    /// Dequeues up to `many` packets from the front of a lane, frees their charges, and applies INT and ECN. Returns
    /// the packets and their number.
    #[inline(always)]
    fn dequeue_many(
        &mut self,
        env: &mut Env,
        (port, lane): (PortId, Lane),
        many: usize,
        mut last_touch: impl FnMut(&mut View, &mut Collector),
    ) -> (Queue, usize) {
        let mut queue = std::mem::take(&mut self.egress[port.index()].queues[lane.index()]);
        let (before, mut taken, mut count) = (queue.bytes(), Sublist::EMPTY, 0);
        let marks = self.egress[port.index()].marking.is_some();
        let stamps_all = marks || self.has_policies || self.is_oldest_first;
        // The charges of packets that came the same way are freed together.
        let (mut from, mut owed) = ((PortId::default(), Lane::default()), 0);
        while count < many
            && let Some(frame) = queue.pop(&env.pool)
        {
            if env.pool.metadata(&frame).int != IntStack::None {
                queue.prefetch_front(&env.pool);
            }
            let mut view = env.pool.view(&frame);
            let metadata = *view.metadata();
            if (metadata.port, metadata.lane) != from {
                self.release_bytes(from, std::mem::take(&mut owed));
                from = (metadata.port, metadata.lane);
            }
            owed += u64::from(metadata.charge);
            if metadata.charge == 0 {
                self.uncharged -= 1;
            }
            if stamps_all || metadata.int != IntStack::None {
                self.stamp(env.now, &mut env.counters, &mut view, (port, lane), queue.bytes());
            }
            last_touch(&mut view, &mut env.collector);
            taken.extend(frame, view.len());
            count += 1;
        }
        let (gone, is_empty) = ((before - queue.bytes()) as usize, queue.is_empty());
        self.egress[port.index()].queues[lane.index()] = queue;
        self.ports[port.index()].dequeued(env, lane, gone, is_empty);
        self.release_bytes(from, owed);
        let (taken, now) = (taken.into_queue(&mut env.pool), env.now);
        env.note_all(&taken, |frame| Event::left(now, frame, (&self.ports[port.index()], lane)));
        (taken, count)
    }

    /// Removes and returns the next frame of a lane, without freeing a charge or stamping it.
    #[inline(always)]
    pub(in crate::node) fn pop(&mut self, env: &Env, port: PortId, lane: Lane) -> Option<Frame> {
        let queue = &mut self.egress[port.index()].queues[lane.index()];
        let frame = queue.pop(&env.pool)?;
        self.ports[port.index()].dequeued(env, lane, env.pool.len(&frame), queue.is_empty());
        Some(frame)
    }
}
