//! Encapsulation and decapsulation at an adapter, as packets leave their queue and as they come from the fabric.
//! Repair's shim goes in first, then the sequence number, the rate control shim, parity's shim, and INT.

use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::{parity, rate, reduction, repair};

use super::rate::Limiter;
use super::{
    Adapter, DropReason, Env, FlowId, Frame, Health, Lane, QueueKey, Time, tag_packet, telemetry,
};
use crate::node::remove_shim;

/// Returns whether congestion control applies to `channel`. It does only towards hosts, as routers send no feedback.
fn is_controlled(channel: &QueueKey) -> bool {
    channel.destination.host().is_some()
}

impl Adapter {
    /// Parks each channel that would be next on its lane but is rate-limited.
    #[inline(never)]
    pub(super) fn park(&mut self, now: Time) {
        let Some(rate) = &mut self.rate_control else { return };
        self.queues.wake_due(now);
        for lane in self.lanes.data().iter() {
            while let Some(channel) = self.queues.next_channel(lane).filter(is_controlled)
                && let ready_at = rate.limiter.ready_at(now, channel)
                && ready_at > now
            {
                self.queues.park_next(lane, ready_at);
            }
            self.port.set_backlog(lane, !self.queues.is_empty(lane));
        }
    }

    /// Calls `work` to give the limiter feedback for `channel`, and then wakes the channel in case it may send again.
    pub(super) fn tell_limiter(&mut self, channel: QueueKey, work: impl FnOnce(&mut Limiter)) {
        if let Some(rate) = &mut self.rate_control {
            work(&mut rate.limiter);
            self.queues.wake(channel);
            self.port.set_backlog(channel.lane, !self.queues.is_empty(channel.lane));
        }
    }

    /// Adds a packet's shims and INT as it leaves, and returns the frame's length in bytes. `channel` is
    /// `None` for the adapter's own packets. A packet of a `flow` has been counted by the limiter,
    /// and gets no rate control shim.
    #[inline(never)]
    pub(super) fn encapsulate(
        &mut self,
        env: &mut Env,
        frame: &Frame,
        lane: Lane,
        channel: Option<QueueKey>,
        flow: Option<FlowId>,
    ) -> usize {
        if let Some(repair) = self.repair.as_mut().filter(|_| channel.is_some()) {
            repair.protect(env, frame, lane);
            self.collect_from_repair(env);
        }
        if env.pool.metadata(frame).is_feedback {
            self.add_to_parity(env, frame, lane, None);
        } else if let Some(packet) = Packet::parse(&env.pool.bytes(frame)[TAGGED_LEN..])
            && (self.ranks.is_empty() || reduction::Header::parse(&packet).is_none())
        {
            let is_piece = self.parity.is_some() && packet.protocol() == parity::PROTOCOL;
            let shim = repair::Shim::parse(&packet).filter(|_| self.repair.is_some());
            let flow_hash = shim.map_or_else(|| packet.flow_hash(), |shim| shim.flow_hash());
            let settings = self.int.filter(|_| packet.is_whole());
            if let Some(order) = &mut self.order
                && !is_piece
                && !flow.is_some_and(|flow| self.flows.takes_any_order(flow))
            {
                order.number(env, frame, lane);
            }
            let mut view = env.pool.view(frame);
            if let Some((rate, channel)) = self
                .rate_control
                .as_mut()
                .zip(channel.filter(|own| flow.is_none() && is_controlled(own)))
            {
                let (int_len, has_more) =
                    (settings.map_or(0, |int| int.source_len()), self.queues.holds(channel));
                rate.limiter.add_shim(&mut view, env.now, (channel, flow_hash), int_len, has_more);
            }
            self.add_to_parity(env, frame, lane, flow);
            // If channels took turns packet by packet, a host with many peers would fill no segment in time.
            if let Some((parity, channel)) = self.parity.as_ref().zip(channel)
                && channel.destination.host().is_some_and(|to| parity.has_open_segment((to, lane)))
            {
                self.queues.keep_turn(channel);
            }
            if let Some(settings) = settings {
                telemetry::encapsulate(&mut env.pool.view(frame), flow_hash, settings);
            }
        }
        let mut view = env.pool.view(frame);
        tag_packet(view.bytes_mut(), lane);
        self.port.address(view.bytes_mut());
        view.len()
    }

    /// Adds a packet to parity's segment, if the fabric has parity. The last packet of a `flow` waits for no others.
    #[inline(always)]
    fn add_to_parity(&mut self, env: &mut Env, frame: &Frame, lane: Lane, flow: Option<FlowId>) {
        if let Some(parity) = &mut self.parity {
            let sending = flow.and_then(|flow| self.flows.table.senders.get(&flow));
            parity.protect(env, frame, lane, sending.is_some_and(|own| own.unsent == 0));
            self.collect_from_parity(env);
        }
    }

    #[inline(never)]
    pub(super) fn collect_from_parity(&mut self, env: &mut Env) {
        while let Some(frame) = self.parity.as_mut().and_then(|parity| parity.pop_own(env)) {
            self.send_own(env, frame);
        }
    }

    /// Gives parity a packet without INT, and passes on what comes out.
    #[inline(never)]
    pub(super) fn deliver_piece(&mut self, env: &mut Env, frame: Frame, lane: Lane) {
        let Some(parity) = &mut self.parity else { return };
        for packet in parity.receive(env, frame, lane).into_iter().flatten() {
            self.deliver_whole(env, packet, lane);
        }
        self.collect_from_parity(env);
    }

    /// Strips a packet's INT, and keeps what that says of its links for congestion control.
    #[inline(always)]
    pub(super) fn take_links(&mut self, env: &mut Env, frame: &Frame) {
        let Some(rate) = &mut self.rate_control else { return };
        rate.feedback.on_frame(env.now, env.pool.len(frame));
        let links = &mut rate.measurement.links;
        links.clear();
        if let Some(settings) = self.int {
            let is_watched = env.window.contains(&env.now);
            telemetry::remove(&mut env.pool.view(frame), settings, |stack| {
                links.extend(stack.links().take(rate::MAX_LINKS));
                if is_watched {
                    stack.hops().for_each(|hop| env.collector.record(&hop));
                }
            });
        }
    }

    /// Strips a packet's rate control shim, and sends any ACK or CNP that is due. Returns the packet, unless it is itself
    /// feedback, which goes to the limiter.
    #[inline(never)]
    pub(super) fn decapsulate(&mut self, env: &mut Env, frame: Frame, lane: Lane) -> Option<Frame> {
        let Some(rate) = &mut self.rate_control else { return Some(frame) };
        let packet = Packet::parse(&env.pool.bytes(&frame)[TAGGED_LEN..]);
        if let Some(packet) = packet.filter(rate::is_feedback) {
            let channel = rate.limiter.on_feedback(env.now, lane, &packet);
            channel.into_iter().for_each(|channel| self.queues.wake(channel));
            self.port.set_backlog(lane, !self.queues.is_empty(lane));
            env.pool.free(frame);
            return None;
        }
        let answer = rate.feedback.ack_shim(env, &frame, lane, &mut rate.measurement);
        answer.into_iter().for_each(|answer| self.send_own(env, answer));
        remove_shim(&mut env.pool, &frame, rate::remove);
        Some(frame)
    }

    /// Passes on the packets that the resequencer has released.
    #[inline(never)]
    pub(super) fn collect_in_order(&mut self, env: &mut Env) {
        let Some(order) = &mut self.order else { return };
        let mut released = std::mem::take(&mut order.released);
        while let Some(frame) = released.pop(&env.pool) {
            let lane = env.pool.metadata(&frame).lane;
            self.deliver_in_order(env, frame, lane);
        }
    }

    /// Passes on repair's output, to the host and to the fabric.
    pub(super) fn collect_from_repair(&mut self, env: &mut Env) {
        let Some(repair) = &mut self.repair else { return };
        let mut output = std::mem::take(&mut repair.output);
        while let Some(frame) = output.to_host.pop(&env.pool) {
            self.hand_over(env, frame);
        }
        while let Some(frame) = output.to_fabric.pop(&env.pool) {
            self.send_own(env, frame);
        }
    }

    /// Queues one of the adapter's own packets ahead of all the host's, on the lane in its metadata.
    pub(super) fn send_own(&mut self, env: &mut Env, frame: Frame) {
        let lane = env.pool.metadata(&frame).lane;
        // The frame's Ethernet header says how it is counted if it never leaves.
        tag_packet(env.pool.bytes_mut(&frame), lane);
        self.port.address(env.pool.bytes_mut(&frame));
        if self.port.health() == Health::Down {
            self.port.lose(env, frame);
        } else if self.queues.has_room_ahead(lane) {
            self.port.queued(env, lane, env.pool.len(&frame));
            self.queues.push_ahead(&mut env.pool, lane, frame);
        } else {
            env.discard(frame, DropReason::ControlLoss);
        }
    }
}
