//! Sockets on all queues of an interface, whose UMEM is part of the pool. A frame that one port
//! receives is sent by another from where it lies.
//!
//! Each interface registers the UMEM itself, so each driver decides on zero copy by itself.

#![expect(unsafe_code, reason = "the UMEM is shared with the kernel")]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::socket::{Descriptor, Umem, XdpQueue};
use super::{CHUNK_HEADROOM, LONGEST_WHOLE_FRAME, chunk_size};
use crate::pool::{Frame, Pool, Share};
use crate::port::bpf::Redirect;
use crate::port::{
    BATCH, Dropped, Flushed, Intake, NetDevice, Rings, context, index_of, packet, sys,
};

const SEND_SLOTS: usize = 8 * BATCH;
/// The fewest ring slots for one queue, when several queues divide an interface's ring among them.
const SMALLEST_RING: usize = 512;
/// The number of one queue's frames that can be in the router, or on their way out, without having been copied.
const SPARE_SLOTS: usize = SEND_SLOTS + 2 * BATCH;

fn ring_of(nic: &NetDevice) -> usize {
    (nic.ring / nic.queues.next_power_of_two()).max(SMALLEST_RING.min(nic.ring))
}

/// Returns a pool of about `bytes` bytes, with a UMEM for sockets on these `nics`.
pub(crate) fn umem_pool(nics: &[NetDevice], bytes: usize, max_frame: usize) -> io::Result<Pool> {
    let of_one = |nic: &NetDevice| nic.queues * (ring_of(nic) + SPARE_SLOTS) + SEND_SLOTS;
    let shared = nics.iter().map(of_one).sum();
    Pool::with_umem(bytes, CHUNK_HEADROOM, max_frame, chunk_size(max_frame), shared)
}

pub(crate) struct InPlaceSocket {
    _redirect: Redirect,
    /// One socket for each queue of the interface. Only the first one sends.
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
    /// Whether the XDP program runs in the driver. `is_zero_copy` says whether the driver copies nothing.
    pub(crate) is_native: bool,
    pub(crate) is_zero_copy: bool,
    _multicast: OwnedFd,
}

impl InPlaceSocket {
    /// Opens one of the interfaces of a [`umem_pool`]. `max_frame` is the longest frame of the pool, and `longest` the
    /// longest frame of this interface, in bytes.
    pub(crate) fn open(
        nic: &NetDevice,
        pool: &mut Pool,
        [max_frame, longest]: [usize; 2],
    ) -> io::Result<Self> {
        let (index, chunk) = (index_of(&nic.name)?, chunk_size(max_frame));
        let fragments = longest > LONGEST_WHOLE_FRAME;
        let mut redirect = Redirect::load(nic.queues, fragments)?;
        // Some drivers offer zero copy only once they have a program.
        let is_native = redirect.attach(index, nic.is_veth)?;

        let mut channels: Vec<XdpQueue> = Vec::new();
        let mut shares: Vec<_> =
            (0..nic.queues).map(|_| pool.share(ring_of(nic) + SPARE_SLOTS)).collect();
        for (queue, share) in (0..).zip(&mut shares) {
            let new = Umem::New { region: pool.umem(), chunk, fragments, is_native };
            let umem = channels.first().map_or(new, Umem::Of);
            let mut open = || {
                let mut channel = XdpQueue::new(
                    umem,
                    [ring_of(nic), if queue == 0 { SEND_SLOTS } else { BATCH }],
                )?;
                (0..ring_of(nic))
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
            _redirect: redirect,
            is_zero_copy: channels.iter().all(XdpQueue::is_zero_copy),
            channels,
            turn: 0,
            umem: pool.umem().0,
            chunk,
            shares,
            for_sending: pool.share(SEND_SLOTS),
            busy_poll: nic.busy_poll,
            is_native,
            _multicast: packet::take_all_multicast(index)?,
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
        if !channel.has_room(len.div_ceil(chunk) + 1) {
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
        // SAFETY: the kernel hands each address back by the completion ring.
        self.channels[0].flush(|address| unsafe { pool.take_back(address) })
    }

    fn has_unsent(&self) -> bool {
        self.channels[0].has_unsent()
    }

    fn dropped(&mut self) -> Dropped {
        self.channels.iter().map(XdpQueue::dropped).fold(Dropped::default(), |sum, one| Dropped {
            overflowed: sum.overflowed + one.overflowed,
            refused: sum.refused + one.refused,
        })
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.channels.iter().map(|channel| channel.socket.as_fd()).collect()
    }
}
