//! What a switch does as a lossy lane fills: which packet it drops, and how it tells end-to-end repair.

use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::repair;
use xorfabric_proto::{Lane, PortId, Time};

use super::{Env, Frame, Switch};

/// The packets that have come for one port since its link last started a frame.
///
/// The packets compete for the room that this frame has freed, and each has the same chance. If the first always won,
/// senders of equal rate would keep step, and the one just behind would take every loss.
#[derive(Clone, Copy, Default)]
pub(super) struct Contest {
    /// The link's count of packets when the contest began.
    sent: u64,
    /// The slot of the frame that waits just before the present winner.
    before: Option<usize>,
    rivals: u64,
}

impl Switch {
    /// Queues a packet on a lossy lane, or drops it or a rival.
    pub(super) fn accept_lossy(&mut self, env: &mut Env, port: PortId, lane: Lane, frame: Frame) {
        if self.has_trimming && self.is_header(env.pool.bytes(&frame)) && self.takes_headers(port) {
            return self.enqueue_header(env, port, frame);
        }
        let len = env.pool.len(&frame);
        if self.has_repair {
            self.tell_repair(env, port, &frame);
        }
        if !self.has_room(port, lane, len) {
            return self.overflow(env, port, lane, frame);
        }
        let Some(frame) = self.charge(env, frame) else { return };
        let sent = self.ports[port.index()].link.packets;
        let before = self.queue(port, lane).last_slot();
        self.egress[port.index()].contest = Contest { sent, before, rivals: 1 };
        self.enqueue(env, port, lane, frame);
        self.note_lossy(port, lane);
    }

    /// Notes how near its threshold a `lane` has come, if it is lossy and draws on the router's buffer.
    #[inline(always)]
    pub(super) fn note_lossy(&mut self, port: PortId, lane: Lane) {
        if self.pooled_lossy.contains(lane) {
            self.buffer.note_lane(self.lossy_bytes(port), self.lossy_limit(port));
        }
    }

    /// Sheds a packet for which there is no room, or by chance the packet that has just taken the last room.
    fn overflow(&mut self, env: &mut Env, port: PortId, lane: Lane, frame: Frame) {
        self.has_overflowed = true;
        let link = &self.ports[port.index()].link;
        let egress = &mut self.egress[port.index()];
        let is_open = egress.contest.sent == link.packets
            && link.is_paced()
            && (env.now..Time::NEVER).contains(&link.free_at());
        egress.contest.rivals += 1;
        let wins = is_open && egress.rng.below(egress.contest.rivals) == 0;
        let queue = &mut egress.queues[lane.index()];
        let loser = (egress.contest.before.filter(|_| wins))
            .and_then(|before| queue.pop_last(&mut env.pool, before));
        let Some(loser) = loser else { return self.shed(env, port, frame) };

        let loser_len = env.pool.len(&loser);
        self.ports[port.index()].dequeued(env, lane, loser_len, false);
        let fits = self.has_room(port, lane, env.pool.len(&frame));
        let (kept, dropped) = if fits { (frame, loser) } else { (loser, frame) };
        if fits {
            self.forget(env.pool.metadata_mut(&dropped));
            self.shed(env, port, dropped);
            self.charge(env, kept).into_iter().for_each(|kept| self.enqueue(env, port, lane, kept));
        } else {
            self.ports[port.index()].queued(env, lane, loser_len);
            self.egress[port.index()].queues[lane.index()].push(&mut env.pool, kept);
            self.shed(env, port, dropped);
        }
    }

    /// Returns a port that is due to send `now`, and whose buffer is over half full.
    ///
    /// Such a port must be served before the packets that arrive at the same instant. Otherwise rounding
    /// to nanoseconds would decide which contest those join, and always for the same sender.
    #[inline(always)]
    pub(in crate::node) fn crowded_and_due(&self, now: Time) -> Option<PortId> {
        if !self.has_overflowed || self.due.first().0 > now {
            return None;
        }
        (0..self.ports.len()).map(PortId::new).find(|&port| {
            let state = &self.ports[port.index()];
            self.due.of(port) <= now
                && state.link.is_paced()
                && state.depth.level() > self.lossy_limit(port) / 2
        })
    }

    /// Flags the repair shim of a packet that finds its port's buffer over half full. Its destination then does not
    /// mistake the gaps around it for a lossy link, against which repair would send more bytes.
    #[inline(never)]
    fn tell_repair(&self, env: &mut Env, port: PortId, frame: &Frame) {
        if self.ports[port.index()].depth.level() > self.lossy_limit(port) / 2 {
            let packet = &mut env.pool.bytes_mut(frame)[TAGGED_LEN..];
            if let Some(at) = self.encapsulation.repair_shim_offset(packet) {
                repair::mark_congested(&mut packet[at..]);
            }
        }
    }
}
