//! An I/O port: a socket, and the state that the engine keeps for it.

use std::sync::Arc;

use xorfabric_proto::Time;
use xorfabric_proto::wire::hello::Hello;
use xorfabric_proto::wire::own;
use xorfabric_proto::wire::pfc::Pause;

use super::expectation::Expectation;
use super::lockstep::CrossThreadLink;
use super::shared_port::SharedPort;
use crate::counters::DropReason;
use crate::engine::shard::Shard;
use crate::pool::{Batch, Frame, Queue};
use crate::port::{Rings, Socket};

/// The time after which an interface that has taken no frame counts as down.
const LONGEST_STALL: Time = Time::millis(200);

/// The kind of peer at the other end of an I/O port's link.
pub(super) enum PeerKind {
    /// A host, or anything else outside this process. Such a peer sends unannounced.
    Outside,
    /// The I/O port of this thread that has this index.
    Here(usize),
    /// A router of another thread.
    Thread(CrossThreadLink),
}

pub(super) struct IoPort {
    pub(super) socket: Socket,
    pub(super) peer_kind: PeerKind,
    /// The number of frames that were given to the socket since it was last flushed.
    pub(super) unflushed: usize,
    pub(super) expectation: Expectation,
    /// The number of hellos sent by this port, modulo `HELLOS_PER_CROSSING`.
    pub(super) hellos: usize,
    /// The number of frames that were dropped because the socket did not take them, and that no outage has claimed.
    pub(super) untaken: u64,
    /// The number of frames that the interface refused while the link was closed. They only tested whether the link
    /// works.
    pub(super) excused: u64,
    /// The last time of the wall clock at which nothing waited in the socket.
    pub(super) empty_at: Time,
    /// The frames for which the socket had no room. `full_since` says since when it has had none.
    backlog: Queue,
    full_since: Time,
    /// Whether a frame has come whose sender left its checksum unfinished.
    pub(super) saw_unfinished: bool,
    /// Whether the port's link is known to have no carrier.
    pub(super) is_cut: bool,
    /// In a standalone router, what its threads share at the port, and the number of this thread.
    shared: Option<(Arc<SharedPort>, usize)>,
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
            shared: None,
        }
    }

    /// Returns a port of one `thread` of a standalone router.
    pub(super) fn standalone(socket: Socket, shared: Arc<SharedPort>, thread: usize) -> Self {
        Self { shared: Some((shared, thread)), ..Self::new(socket, PeerKind::Outside) }
    }

    /// Reads the socket of this port, which is I/O port `index`. Returns the number of frames read, and the frames that
    /// may enter the shard.
    #[inline]
    pub(super) fn receive(&mut self, shard: &mut Shard, index: usize) -> (usize, Option<Batch>) {
        let mut intake = shard.intake(index);
        (self.socket.0.receive(&mut intake), intake.finish())
    }

    /// Reads as [`Self::receive`] does, from a router of this process. Frames that come over a link without carrier
    /// have been counted as lost, and are discarded: AF_XDP keeps the frames for an interface that is down, and sends
    /// them when it is up.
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

    /// Counts `frames` that leave now against the rate that a standalone router's threads share. This thread's clock
    /// has `slipped` so far behind the wall clock.
    #[inline]
    pub(super) fn book(&self, shard: &mut Shard, index: usize, frames: &Batch, slipped: Time) {
        if let Some((shared, _)) = &self.shared
            && let Some(free_at) =
                shared.book(shard.env.now + slipped, frames.iter(&shard.env.pool))
        {
            shard.delay(index, free_at - slipped);
        }
    }

    /// Passes `frames` to the socket, and returns how many it took. While the socket is full, the rest wait in the
    /// backlog, and later frames wait in their router's queues. All frames for a host wait in the backlog, because its
    /// adapter releases at once what it has kept to restore the order.
    #[inline]
    pub(super) fn send(&mut self, shard: &mut Shard, index: usize, mut frames: Batch) -> usize {
        // A control frame always leaves its node alone.
        if matches!(self.peer_kind, PeerKind::Outside)
            && frames.iter(&shard.env.pool).next().is_some_and(own::is_for_next_node)
            && let Some(frame) = frames.pop(&shard.env.pool)
        {
            match self.send_ahead(shard, index, frame) {
                Ok(taken) => return taken,
                Err(frame) => frames.push_front(&mut shard.env.pool, frame),
            }
        }
        self.send_in_turn(shard, index, frames)
    }

    /// Sends a pause ahead of the frames that wait. So goes a hello, which says what is paused. Returns how many frames
    /// the socket took, or gives back any other frame.
    #[inline(never)]
    fn send_ahead(
        &mut self,
        shard: &mut Shard,
        index: usize,
        frame: Frame,
    ) -> Result<usize, Frame> {
        let bytes = shard.env.pool.bytes(&frame);
        let (pause, source) = (Pause::of_frame(bytes), bytes[6..].first_chunk().copied());
        match (&self.shared, pause.zip(source)) {
            (Some((shared, thread)), Some((pause, source))) => {
                let Some(kept_paused) = shared.send_pause(*thread, source, pause) else {
                    shard.env.discard(frame, DropReason::ControlLoss);
                    return Ok(0);
                };
                shard.env.pool.free(frame);
                shard
                    .ip_router_mut()
                    .into_iter()
                    .for_each(|router| router.count_pauses(index, kept_paused));
                Ok(0)
            }
            _ if pause.is_some() || own::link_message(bytes).and_then(Hello::parse).is_some() => {
                self.socket.0.send_urgent(&mut shard.env.pool, frame).map(|()| 1)
            }
            _ => Err(frame),
        }
    }

    #[inline]
    fn send_in_turn(&mut self, shard: &mut Shard, index: usize, mut frames: Batch) -> usize {
        let mut taken = 0;
        while let Some(frame) = frames.pop(&shard.env.pool) {
            if self.is_cut && self.shared.is_some() {
                shard.env.discard(frame, DropReason::LinkDown);
                continue;
            }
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

    /// Lets the router send by this I/O port again `from` this time on, unless frames still wait in the backlog.
    #[inline]
    pub(super) fn release(&self, shard: &mut Shard, index: usize, from: Time) {
        shard.hold(index, if self.backlog.is_empty() { from } else { Time::NEVER });
    }

    /// Returns whether [`Self::retry`] has work.
    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        !self.backlog.is_empty() || self.socket.0.has_unsent()
    }

    /// Retries the frames that could not be sent, and returns whether another retry at once is worthwhile.
    pub(super) fn retry(&mut self, shard: &mut Shard, index: usize, wall: Time) -> bool {
        let mut moved = self.socket.0.flush(&mut shard.env.pool).total();
        if !self.backlog.is_empty() {
            let waiting = std::mem::take(&mut self.backlog).into_batch();
            moved += self.send_in_turn(shard, index, waiting)
                + self.socket.0.flush(&mut shard.env.pool).total();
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

    /// Returns the numbers of frames that the kernel has lost on their way in and has refused to send, each with its
    /// drop reason.
    pub(super) fn dropped(&mut self) -> [(DropReason, u64); 2] {
        let dropped = self.socket.0.dropped();
        // A frame that a socket dropped is also missing, but a veth can lose one unseen. Between
        // routers of ours, a veth refuses a frame only when its own ring is full.
        let refusal = match self.peer_kind {
            PeerKind::Outside => {
                (DropReason::LinkDown, dropped.refused.saturating_sub(self.excused))
            }
            PeerKind::Here(_) => (DropReason::KernelRing, dropped.refused),
            // The receiving thread counts the frame as missing.
            PeerKind::Thread(_) => (DropReason::KernelRing, 0),
        };
        [
            (DropReason::KernelRing, dropped.overflowed.max(self.expectation.missing() as u64)),
            refusal,
        ]
    }
}
