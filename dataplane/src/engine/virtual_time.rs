//! A shard in virtual time, which jumps from one turn to the next.
//!
//! No frame can reach the node with the earliest event sooner than a link's delay after that event. So the node may
//! *run ahead* through all its events of that time, while its state is in the cache. It sees the same events in the
//! same order either way, so that changes no result.

use super::turns::FORESIGHT;
use xorfabric_proto::Time;
use xorfabric_proto::wire::hello::Hello;
use xorfabric_proto::wire::own;

use super::inbox::LONGEST_TURN;
use super::mail::Mail;
use super::shard::Shard;
use super::wires::{End, Lookahead, Output, Wire};
use crate::counters::DropReason;
use crate::node::Logic;
use crate::pool::Queue;

/// The fewest notes or reports that a simulation sends in one batch.
const FEED_BATCH: usize = 1024;

/// Takes the time, the I/O port and the bytes of a frame that has reached a host.
pub type Receive<'a> = &'a mut dyn FnMut(Time, usize, &[u8]);

/// The times that bound one run of a shard.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The shard runs until this time, which must be finite.
    pub stop: Time,
    /// Routers may run ahead of the shard's clock up to this time. Nothing may be asked of a node that is ahead.
    pub routers: Time,
    /// Adapters may run ahead up to this time, which is at most `stop`.
    pub adapters: Time,
    /// The shard has all frames from other shards that arrive up to this time, which is at least `stop`.
    pub mail: Time,
}

impl Shard {
    /// Works out the lookaheads. Call it whenever the delay of a link has changed.
    pub(super) fn find_lookaheads(&mut self) {
        let free = Lookahead { delay: LONGEST_TURN, has_remote_peer: false };
        self.lookaheads = vec![free; self.nodes.len()];
        self.mail_delay = Time::NEVER;
        for (index, (node, wires)) in self.nodes.iter().zip(&self.wires).enumerate() {
            for (port, wire) in node.ports().iter().zip(wires) {
                match wire {
                    Wire::Inside(end) => {
                        let delay = &mut self.lookaheads[end.node as usize].delay;
                        *delay = port.link.delay().min(*delay);
                    }
                    Wire::Remote(..) => {
                        self.lookaheads[index].has_remote_peer = true;
                        self.mail_delay = self.mail_delay.min(port.link.delay());
                    }
                    Wire::Outside(_) => {}
                }
            }
        }
    }

    /// Returns the least delay of the links from this shard to others.
    pub fn mail_delay(&self) -> Time {
        self.mail_delay
    }

    /// Returns when the last packet that this shard has sent reaches the other end of its link.
    pub fn last_packet_arrival(&self) -> Time {
        self.env.last_packet_arrival
    }

    /// Returns when a run is to stop for a link-state change or a flow event that has yet to be passed on.
    pub fn interrupt_at(&self) -> Time {
        self.env.interrupt_at
    }

    /// Returns whether a node may call on the fault manager by itself, for hellos or a watchdog. No node may then run
    /// ahead, since the manager looks at all of them at that instant. This looks at every port and every frame on a link.
    pub fn may_interrupt(&self) -> bool {
        let is_hello = |frame| own::link_message(frame).and_then(Hello::parse).is_some();
        self.common.watchdog.is_some()
            || self.ports().any(|(_, port)| port.sends_hellos())
            || self.frames_on_links().any(is_hello)
    }

    /// Runs within `bounds`, but only until the instant of a link-state change or a flow event is over. Frames for hosts
    /// go to `receive`, or else wait for [`Self::hand_to_hosts`]. Returns the number of turns that nodes have taken.
    pub fn run(&mut self, bounds: Bounds, mut receive: Option<Receive>) -> usize {
        let before = self.env.now;
        let mut turns = 0;
        loop {
            let (time, node) = self.deadlines.earliest();
            let stop = bounds.stop.min(self.env.interrupt_at).max(before);
            if time > stop {
                self.env.now = stop;
                return turns;
            }
            let limit = if node < self.first_adapter { bounds.routers } else { bounds.adapters };
            let end =
                if limit > time { limit.min(self.safe_until(node, time, bounds)) } else { time };
            self.take_turn(node, [time, end]);
            turns += 1;
            debug_assert!(end == time || !self.has_link_change());
            self.received.extend(std::iter::from_fn(|| self.outputs.pop_until(Time::NEVER)));
            if let Some(receive) = &mut receive {
                self.hand_to_hosts(receive);
            }
        }
    }

    /// Passes the frames that have reached hosts to `receive`. Those of one host come in order.
    #[inline]
    pub fn hand_to_hosts(&mut self, receive: Receive) {
        let mut all = self.received.drain(..);
        while let Some((at, Output { io_port, mut frames })) = all.next() {
            let (coming, pool) = (all.as_slice(), &self.env.pool);
            coming.get(2 * FORESIGHT).inspect(|(_, own)| own.frames.prefetch_slot(pool));
            coming.get(FORESIGHT).inspect(|(_, own)| own.frames.prefetch(pool, false));
            while let Some(frame) = frames.pop(&self.env.pool) {
                receive(at, io_port, self.env.pool.bytes(&frame));
                self.env.pool.free(frame);
            }
        }
    }

    /// Returns the mail that this shard has sent to each shard.
    pub fn outboxes(&mut self) -> &mut [Mail] {
        &mut self.outboxes
    }

    /// Empties `mail` onto the links that lead to this shard's nodes.
    pub fn deliver(&mut self, mail: &mut Mail) {
        let mut batch = Queue::default();
        mail.drain(|letter, stored| {
            match self.env.pool.alloc_copy(letter.shape, stored) {
                Some(frame) => batch.push(&mut self.env.pool, frame),
                None => self.env.counters.drops[DropReason::Pool] += 1,
            }
            if letter.ends_batch && !batch.is_empty() {
                self.send_to(letter.to, letter.at, std::mem::take(&mut batch).into_batch());
            }
        });
    }

    /// Takes over the notes that an `other` shard has made, to publish them with its own.
    pub fn adopt_notes(&mut self, other: &mut Self) {
        if let Some((ours, theirs)) = self.env.journal.as_mut().zip(other.env.journal.as_mut()) {
            ours.adopt(theirs);
        }
    }

    /// Publishes the notes up to this time, which all nodes must have passed, and the INT reports.
    pub fn publish(&mut self, time: Time) {
        self.publishers.publish(&mut self.env, FEED_BATCH, time);
    }

    /// Returns a time up to which no further frame can reach the `node` that has the earliest event, at `time`.
    #[inline]
    fn safe_until(&self, node: usize, time: Time, bounds: Bounds) -> Time {
        let (wires, own) = (&self.wires[node], self.lookaheads[node]);
        let next_sent = |wire: &Wire| match *wire {
            Wire::Inside(End { node: peer, .. }) => {
                let peer = peer as usize;
                let by_itself = self.deadlines.of(peer).min(time + self.lookaheads[peer].delay);
                by_itself.min(if peer < self.first_adapter { bounds.mail } else { bounds.adapters })
            }
            _ => Time::NEVER,
        };
        // With few frames to handle, asking each peer would cost more than it saves.
        let is_busy = self.inboxes[node].len() >= wires.len() / 4;
        let sent =
            if is_busy { wires.iter().map(next_sent).fold(Time::NEVER, Time::min) } else { time };
        let safe = (sent.max(time) + own.delay).min(time + LONGEST_TURN);
        if own.has_remote_peer { safe.min(bounds.mail) } else { safe }
    }
}
