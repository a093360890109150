//! Where an adapter's queues meet the [reliable transport](super::reliable).

use xorfabric_proto::table::Common;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::reliable::Header;
use xorfabric_proto::{Lane, Time};

use super::reliable::{FlowOrder, FlowOutcome, Receiver, Reliable, Sender};
use super::{Adapter, Channel, Env, Frame};

impl Adapter {
    /// Starts the transport, before any traffic. It sends these `orders`, whose times are on the fabric's clock.
    pub(crate) fn take_orders(&mut self, env: &mut Env, common: &Common, orders: Vec<FlowOrder>) {
        env.unfinished += orders.len();
        let sender = Sender::new(common, &self.paths, self.line, orders);
        let receiver = Receiver::new(common, self.host);
        (self.reliable, self.has_shims) = (Some(Box::new(Reliable { sender, receiver })), true);
    }

    /// What it knows of flows, as their source or their destination, for traffic that started at `origin`.
    pub(crate) fn outcomes(&self, origin: Time) -> impl Iterator<Item = (u32, FlowOutcome)> {
        self.reliable.iter().flat_map(move |reliable| {
            let sent =
                reliable.sender.finished.iter().map(move |&(id, at)| (id, Some(at - origin), 0));
            let taken = reliable.receiver.watched().map(|(id, bytes)| (id, None, bytes));
            let outcome =
                |(id, finished, watched_bytes)| (id, FlowOutcome { finished, watched_bytes });
            sent.chain(taken).map(outcome)
        })
    }

    #[inline]
    pub(super) fn run_flow_timers(&mut self, env: &mut Env) {
        while let Some(reliable) =
            self.reliable.as_mut().filter(|reliable| reliable.sender.deadline() <= env.now)
        {
            let ready = reliable.sender.poll(env);
            self.follow_sender(ready);
        }
    }

    /// Acts on what the sender has just done.
    fn follow_sender(&mut self, ready: Option<(u32, Channel)>) {
        let ended = self.reliable.as_mut().and_then(|reliable| reliable.sender.ended.take());
        if let Some((rate, channel)) = self.rate_control.as_mut().zip(ended) {
            rate.source.forget(channel);
        }
        if let Some((id, mut channel)) = ready {
            channel.flow.take_if(|_| {
                self.rate_control.as_ref().is_some_and(|rate| !rate.source.is_per_flow())
            });
            self.queues.enrol(channel, id);
            self.port.set_backlog(channel.lane, !self.queues.is_empty(channel.lane));
        }
    }

    /// The packet of the flow whose turn it is on `lane`, if it still has one.
    #[inline]
    pub(super) fn make_packet(&mut self, env: &mut Env, lane: Lane, id: u32) -> Option<Frame> {
        let (frame, has_more) = self.reliable.as_mut()?.sender.take_turn(env, id);
        self.queues.end_turn(lane, has_more);
        self.port.set_backlog(lane, !self.queues.is_empty(lane));
        frame
    }

    /// Takes a packet from the fabric if it is the transport's, and else gives it back.
    #[inline(always)]
    pub(super) fn intercept(&mut self, env: &mut Env, frame: Frame) -> Option<Frame> {
        let Some(reliable) = &mut self.reliable else { return Some(frame) };
        let packet = Packet::parse(&env.pool.bytes(&frame)[TAGGED_LEN..]);
        let is_known = |(header, _): &(Header, _)| usize::from(header.label) < env.refused.len();
        let Some((header, _)) = packet.as_ref().and_then(Header::parse).filter(is_known) else {
            return Some(frame);
        };
        if !header.is_ack() {
            let ack = reliable.receiver.receive(env, header, &frame);
            ack.into_iter().for_each(|ack| self.send_own(env, ack));
        } else {
            let ready = reliable.sender.handle_ack(env, &header);
            self.follow_sender(ready);
        }
        env.pool.free(frame);
        None
    }
}
