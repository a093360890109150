//! Sockets on one thread's queues of an interface, whose UMEM is part of the pool. A frame that one port
//! receives is sent by another from where it lies.
//!
//! Each interface registers the UMEM itself, so each driver decides on zero copy by itself.

#![expect(unsafe_code, reason = "the UMEM is shared with the kernel")]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::socket::{Descriptor, Slots, Umem, XdpQueue};
use super::{CHUNK_HEADROOM, XdpProgram, chunk_size};
use crate::pool::{Frame, Pool, Share};
use crate::port::{BATCH, Dropped, Flushed, Intake, NetDevice, Part, Rings, context, sys};

const SEND_SLOTS: usize = 8 * BATCH;
/// The number of one queue's frames that can be in the router, or on their way out, without having been copied.
const SPARE_SLOTS: usize = SEND_SLOTS + 2 * BATCH;

/// Returns a pool of about `bytes` bytes, with a UMEM for sockets on one `part` of these `nics`.
pub(crate) fn umem_pool(
    nics: &[NetDevice],
    part: Part,
    bytes: usize,
    max_frame: usize,
) -> io::Result<Pool> {
    let of_one =
        |nic: &NetDevice| part.queues(nic).len() * (nic.queue_buffers() + SPARE_SLOTS) + SEND_SLOTS;
    let shared = nics.iter().map(of_one).sum();
    Pool::with_umem(bytes, CHUNK_HEADROOM, max_frame, chunk_size(max_frame), shared)
}

pub(crate) struct InPlaceSocket {
    _program: Arc<XdpProgram>,
    /// One socket for each of the thread's queues. Only the first one sends.
    channels: Vec<XdpQueue>,
    /// The queue that is read first next time.
    turn: usize,
    /// The address of the UMEM, which tells its pool from any other.
    umem: u64,
    chunk: usize,
    /// For each queue, the slots in which it receives.
    shares: Vec<Share>,
    /// The slots for frames that must be copied into the UMEM before they can be sent.
    for_sending: Share,
    busy_poll: bool,
    /// Whether the last flush left no frame in the ring.
    was_drained: bool,
    /// Whether the driver copies nothing.
    pub(crate) is_zero_copy: bool,
}

impl InPlaceSocket {
    /// Opens a `part` of one of the interfaces of a [`umem_pool`], whose frames have up to `max_frame` bytes.
    pub(crate) fn open(
        nic: &NetDevice,
        program: &Arc<XdpProgram>,
        part: Part,
        pool: &mut Pool,
        max_frame: usize,
    ) -> io::Result<Self> {
        let (&XdpProgram { ref redirect, index, fragments, is_native }, chunk) =
            (&**program, chunk_size(max_frame));
        if nic.queues < part.threads {
            let NetDevice { name, queues, .. } = nic;
            return Err(io::Error::other(format!(
                "each of {0} threads needs a receive queue, and it has {queues}; give it more, as by `ethtool -L {name} combined {0}`",
                part.threads
            )));
        }
        let mut channels: Vec<XdpQueue> = Vec::new();
        let mut shares: Vec<_> =
            part.queues(nic).map(|_| pool.share(nic.queue_buffers() + SPARE_SLOTS)).collect();
        for (queue, share) in part.queues(nic).zip(&mut shares) {
            let new = Umem::New { region: pool.umem(), chunk, fragments, is_native };
            let umem = channels.first().map_or(new, Umem::Of);
            let mut open = || {
                let send = if channels.is_empty() { SEND_SLOTS } else { BATCH };
                let slots = Slots { fill: nic.queue_buffers(), receive: nic.queue_ring(), send };
                let mut channel = XdpQueue::new(umem, slots)?;
                (0..slots.fill)
                    .filter_map(|_| pool.lend(share))
                    .for_each(|at| channel.fill.push(at));
                channel.bind(umem, index, queue)?;
                if nic.busy_poll {
                    channel.prefer_busy_polling()?;
                }
                redirect.register(queue, &channel.socket).map(|()| channel)
            };
            channels.push(open().map_err(|error| context(format!("queue {queue}"), error))?);
        }
        Ok(Self {
            _program: program.clone(),
            is_zero_copy: channels.iter().all(XdpQueue::is_zero_copy),
            channels,
            turn: 0,
            umem: pool.umem().0,
            chunk,
            shares,
            for_sending: pool.share(SEND_SLOTS),
            busy_poll: nic.busy_poll,
            was_drained: true,
        })
    }

    /// Returns whether busy polling really runs the driver for every queue. Some drivers tell only after a frame has
    /// arrived.
    pub(crate) fn polls_driver(&self) -> bool {
        self.busy_poll && self.channels.iter().all(|channel| sys::napi_id(&channel.socket) != 0)
    }

    /// Reads up to `many` frames from one queue, and returns how many were read.
    #[inline]
    fn receive_from(&mut self, queue: usize, many: usize, intake: &mut Intake) -> usize {
        let (channel, share) = (&mut self.channels[queue], &mut self.shares[queue]);
        let (mut waiting, mut frames) = (channel.received.waiting(), 0);
        while frames < many && waiting > 0 {
            let first = channel.received.pop();
            // Replace the received chunk with a free one. If there is none, copy the frame out of its chunk.
            if first.is_last()
                && let Some(chunk) = intake.pool.lend(share)
            {
                if intake.admits(first.len as usize) {
                    // SAFETY: the kernel has just handed the slot over, by the receive ring.
                    let frame =
                        unsafe { intake.pool.take_filled(first.address, first.len as usize) };
                    intake.push(frame);
                } else {
                    // SAFETY: the kernel has just handed the slot over, by the receive ring.
                    unsafe { intake.pool.take_back(first.address) };
                }
                channel.fill.push(chunk);
                waiting -= 1;
            } else {
                Self::copy_out(channel, self.chunk, first, intake);
                waiting = channel.received.waiting();
            }
            frames += 1;
        }
        if frames > 0 {
            channel.received.release();
            channel.fill.publish();
        }
        if frames < many && self.busy_poll || channel.fill.needs_wakeup() {
            channel.wake_receiver();
        }
        frames
    }

    fn copy_out(channel: &mut XdpQueue, chunk: usize, first: Descriptor, intake: &mut Intake) {
        let parts = channel.pop_parts(first);
        if let Some(frame) = intake.alloc(parts.iter().map(|part| part.len as usize).sum()) {
            parts.iter().fold(0, |at, part| {
                // SAFETY: the kernel has handed each part over, and gets it back only below.
                unsafe { intake.pool.copy_filled(part.address, part.len as usize, &frame, at) };
                at + part.len as usize
            });
            intake.push(frame);
        }
        parts.iter().for_each(|part| channel.fill.push(part.address & !(chunk as u64 - 1)));
    }
}

impl Rings for InPlaceSocket {
    #[inline]
    fn receive(&mut self, intake: &mut Intake) -> usize {
        assert_eq!(intake.pool.umem().0, self.umem);
        let (mut frames, queues) = (0, self.channels.len());
        for _ in 0..queues {
            frames += self.receive_from(self.turn, BATCH - frames, intake);
            self.turn = if self.turn + 1 == queues { 0 } else { self.turn + 1 };
            if frames == BATCH {
                break;
            }
        }
        frames
    }

    #[inline]
    fn send(&mut self, pool: &mut Pool, frame: Frame) -> Result<(), Frame> {
        assert_eq!(pool.umem().0, self.umem);
        let (channel, len, chunk) = (&mut self.channels[0], pool.len(&frame), self.chunk);
        // However the frame lies in its slot, it takes no more parts than this.
        let parts = len.div_ceil(chunk);
        // SAFETY: the kernel hands each address back by the completion ring.
        if channel.is_saturated(parts, |address| unsafe { pool.take_back(address) })
            || !channel.has_room(parts + 1)
        {
            return Err(frame);
        }
        let start = match pool.lend_frame(frame) {
            Ok(start) => start,
            Err(frame) => {
                let Some(start) = pool.lend(&mut self.for_sending) else { return Err(frame) };
                // SAFETY: the slot was free, and the kernel hears of it only below.
                unsafe { pool.move_out(frame, start) };
                start
            }
        } as usize;
        // No descriptor may cross the end of a chunk.
        let (end, shift) = (start + len, chunk.trailing_zeros());
        channel.push_frame((start >> shift..((end - 1) >> shift) + 1).map(|index| {
            let from = start.max(index << shift);
            (from as u64, end.min((index + 1) << shift) - from)
        }));
        Ok(())
    }

    #[inline]
    fn flush(&mut self, pool: &mut Pool) -> Flushed {
        assert_eq!(pool.umem().0, self.umem);
        // SAFETY: the kernel hands each address back by the completion ring, or has never seen it.
        let mut done = |address| unsafe { pool.take_back(address) };
        let channel = &mut self.channels[0];
        let mut flushed = channel.flush(&mut done);
        if self.was_drained && !self.is_zero_copy {
            flushed.refused += channel.withdraw(done);
        }
        self.was_drained = !channel.has_unsent();
        flushed
    }

    fn has_unsent(&self) -> bool {
        self.channels[0].has_unsent()
    }

    fn dropped(&mut self) -> Dropped {
        self.channels.iter().map(XdpQueue::dropped).sum()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.channels.iter().map(|channel| channel.socket.as_fd()).collect()
    }
}
