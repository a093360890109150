//! A socket, and what the engine keeps track of for it.

use xorfabric_proto::Time;

use super::expectation::Expectation;
use super::lockstep::CrossThreadLink;
use crate::counters::DropReason;
use crate::engine::shard::Shard;
use crate::pool::{Batch, Queue};
use crate::port::{Rings, Socket};

/// An interface that has taken no frame for this long is down.
const LONGEST_STALL: Time = Time::millis(200);

/// Who is at the other end of an exit's link.
pub(super) enum PeerKind {
    /// A host, or anything else that is not of this process. It sends when it likes.
    Outside,
    /// The exit of this thread with this number.
    Here(usize),
    /// A router of another thread.
    Thread(CrossThreadLink),
}

pub(super) struct IoPort {
    pub(super) socket: Socket,
    pub(super) peer_kind: PeerKind,
    /// Frames that were given to the socket since it was last flushed.
    pub(super) unflushed: usize,
    pub(super) expectation: Expectation,
    /// Counts those that it is given, round and round.
    pub(super) hellos: usize,
    /// Frames that were dropped because the socket did not take them, and that no outage has claimed.
    pub(super) untaken: u64,
    /// Frames that the interface refused while the link was closed. They only asked whether it works.
    pub(super) excused: u64,
    /// The last time of the wall clock at which nothing waited in the socket.
    pub(super) empty_at: Time,
    /// Frames for which the socket had no room, and since when it has had none.
    backlog: Queue,
    full_since: Time,
    /// Whether a frame has come whose sender left its checksum unfinished.
    pub(super) saw_unfinished: bool,
    /// Whether its link is known to have no carrier.
    pub(super) is_cut: bool,
}

impl IoPort {
    pub(super) fn new(socket: Socket, peer_kind: PeerKind) -> Self {
        Self {
            socket,
            peer_kind,
            unflushed: 0,
            expectation: Expectation::default(),
            hellos: 0,
            untaken: 0,
            excused: 0,
            empty_at: Time::ZERO,
            backlog: Queue::default(),
            full_since: Time::NEVER,
            saw_unfinished: false,
            is_cut: false,
        }
    }

    /// Reads the socket, which is exit number `index`. Gives how many frames it had, and those of
    /// them that may come in.
    #[inline]
    pub(super) fn receive(&mut self, shard: &mut Shard, index: usize) -> (usize, Option<Batch>) {
        let mut intake = shard.intake(index);
        (self.socket.0.receive(&mut intake), intake.finish())
    }

    /// The same, from a router of ours. What comes over a cut link has been counted as lost, and stays
    /// so: AF_XDP keeps the frames for an interface that is down, and sends them when it is up.
    #[inline]
    pub(super) fn receive_expected(
        &mut self,
        shard: &mut Shard,
        index: usize,
    ) -> (usize, Option<Batch>) {
        if !self.is_cut {
            return self.receive(shard, index);
        }
        while let (_, Some(mut frames)) = self.receive(shard, index) {
            while let Some(frame) = frames.pop(&shard.env.pool) {
                shard.env.pool.free(frame);
            }
        }
        (0, None)
    }

    /// Gives `frames` to the socket, and says how many it took. While it is full, they wait here
    /// and all later ones in their router's queues. Those for a host all wait here: its adapter
    /// releases at once what it has kept to restore the order.
    #[inline]
    pub(super) fn send(&mut self, shard: &mut Shard, index: usize, mut frames: Batch) -> usize {
        let mut taken = 0;
        while let Some(frame) = frames.pop(&shard.env.pool) {
            let outcome = match self.backlog.is_empty() {
                true => self.socket.0.send(&mut shard.env.pool, frame),
                false => Err(frame),
            };
            match outcome {
                Ok(()) => taken += 1,
                Err(frame)
                    if !self.backlog.is_empty()
                        || shard.set_full(index, true)
                        || matches!(self.peer_kind, PeerKind::Outside) && !self.is_cut =>
                {
                    self.backlog.push(&mut shard.env.pool, frame);
                }
                Err(frame) => {
                    self.untaken += 1;
                    shard.env.discard(frame, DropReason::LinkDown);
                }
            }
        }
        if taken > 0 {
            self.full_since = Time::NEVER;
        }
        taken
    }

    /// Lets the router send by this exit again from a time on, unless frames still wait here.
    #[inline]
    pub(super) fn release(&self, shard: &mut Shard, index: usize, from: Time) {
        shard.hold(index, if self.backlog.is_empty() { from } else { Time::NEVER });
    }

    /// Whether [`Self::retry`] has work.
    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        !self.backlog.is_empty() || self.socket.0.has_unsent()
    }

    /// Tries again what could not be sent, and gives whether that is worth doing at once again.
    pub(super) fn retry(&mut self, shard: &mut Shard, index: usize, wall: Time) -> bool {
        let mut moved = self.socket.0.flush(&mut shard.env.pool).total();
        if !self.backlog.is_empty() {
            let waiting = std::mem::take(&mut self.backlog).into_batch();
            moved +=
                self.send(shard, index, waiting) + self.socket.0.flush(&mut shard.env.pool).total();
            if moved == 0 && wall - self.full_since > LONGEST_STALL {
                while let Some(frame) = self.backlog.pop(&shard.env.pool) {
                    self.untaken += 1;
                    shard.env.discard(frame, DropReason::LinkDown);
                }
            }
            shard.set_full(index, !self.backlog.is_empty());
        }
        let is_stuck = moved == 0 && self.is_behind();
        if is_stuck || moved > 0 {
            self.full_since = if is_stuck { self.full_since.min(wall) } else { Time::NEVER };
        }
        self.is_behind() && wall - self.full_since <= LONGEST_STALL
    }

    /// The frames that the kernel has lost on their way in, and those that it refused to send.
    pub(super) fn dropped(&mut self) -> [(DropReason, u64); 2] {
        let dropped = self.socket.0.dropped();
        // A frame that a socket dropped is also missing, but a veth can lose one unseen. Between
        // routers of ours, a veth refuses a frame only when its own ring is full.
        let refusal = match self.peer_kind {
            PeerKind::Outside => {
                (DropReason::LinkDown, dropped.refused.saturating_sub(self.excused))
            }
            PeerKind::Here(_) => (DropReason::KernelRing, dropped.refused),
            // The other thread misses it.
            PeerKind::Thread(_) => (DropReason::KernelRing, 0),
        };
        [
            (DropReason::KernelRing, dropped.overflowed.max(self.expectation.missing() as u64)),
            refusal,
        ]
    }
}
