//! Sockets on all queues of an interface, with a small UMEM of their own.

#![expect(unsafe_code, reason = "the UMEM is shared with the kernel")]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use smallvec::SmallVec;

use super::socket::{Descriptor, Slots, Umem, XdpQueue};
use super::{MOST_PARTS, XdpProgram, chunk_size, chunks_of};
use crate::memory::Shared;
use crate::pool::{Frame, Pool};
use crate::port::{BATCH, Dropped, Flushed, Intake, NetDevice, Rings, context};

pub(crate) struct CopyingSocket {
    // Fields drop in this order: the program is detached first, and the UMEM goes last.
    _program: Option<XdpProgram>,
    /// One socket for each queue of the interface. Only the first one sends.
    channels: Vec<XdpQueue>,
    /// The queue that is read first next time.
    turn: usize,
    /// The UMEM: first the chunks for receiving, then the chunks for sending.
    umem: Shared,
    chunk: usize,
    free_for_sending: Vec<u64>,
    /// Whether the link leads to another router of this process, whose engine paces both ends.
    is_inner: bool,
}

impl CopyingSocket {
    pub(in crate::port) fn open(
        nic: &NetDevice,
        max_frame: usize,
        is_inner: bool,
    ) -> io::Result<Self> {
        let chunk = chunk_size(nic.buffer_len(max_frame));
        // A ring must hold two batches of the longest frames. No more is needed, since longer frames arrive less often.
        let send = (2 * BATCH * chunks_of(max_frame)).next_power_of_two();
        let receive = nic.queue_ring().max(send);
        let fill = nic.queue_buffers() + receive - nic.queue_ring();
        let len = (nic.queues * fill + send) * chunk;
        let memory = Shared::anonymous(len)?;
        // In native mode, a host's frames keep their order even if it sends from several cores. Generic mode is quicker.
        let program = XdpProgram::attach(nic, max_frame, is_inner)?;
        let XdpProgram { fragments, is_native, .. } = program;

        // Each ring has a slot for every chunk that can be in it, so none can overflow.
        let (mut chunks, mut channels) = ((0..len as u64).step_by(chunk), Vec::new());
        for queue in 0..nic.queues as u32 {
            let new = Umem::New { region: (memory.address(), len), chunk, fragments, is_native };
            let umem = channels.first().map_or(new, Umem::Of);
            let mut open = || {
                let mut channel = XdpQueue::new(umem, Slots { fill, receive, send })?;
                chunks.by_ref().take(fill).for_each(|address| channel.fill.push(address));
                channel.bind(umem, program.index, queue)?;
                program.redirect.register(queue, &channel.socket).map(|()| channel)
            };
            channels.push(open().map_err(|error| context(format!("queue {queue}"), error))?);
        }
        Ok(Self {
            _program: Some(program),
            is_inner,
            ..Self::over(channels, memory, chunk, chunks.collect())
        })
    }

    pub(super) fn over(
        channels: Vec<XdpQueue>,
        umem: Shared,
        chunk: usize,
        free_for_sending: Vec<u64>,
    ) -> Self {
        Self { _program: None, channels, turn: 0, umem, chunk, free_for_sending, is_inner: false }
    }

    /// Reads up to `many` frames from one queue, and returns how many were read.
    #[inline]
    fn receive_from(&mut self, queue: usize, many: usize, intake: &mut Intake) -> usize {
        let Self { channels, umem, chunk, .. } = self;
        let (channel, mut frames) = (&mut channels[queue], 0);
        while frames < many && channel.received.waiting() > 0 {
            let first = channel.received.pop();
            let rest = (!first.is_last()).then(|| channel.pop_parts(first));
            let mut take = |part: &Descriptor| {
                channel.fill.push(part.address & !(*chunk as u64 - 1));
                // SAFETY: the kernel has handed the chunk over, and gets it back only when the fill ring is published below.
                unsafe { umem.bytes(part.address as usize, part.len as usize) }
            };
            match rest {
                None => intake.copy(take(&first)),
                Some(parts) => {
                    intake.gather(&parts.iter().map(take).collect::<SmallVec<[_; MOST_PARTS]>>());
                }
            }
            frames += 1;
        }
        if frames > 0 {
            channel.received.release();
            channel.fill.publish();
            // Only a zero-copy driver asks for a wakeup.
            if channel.fill.needs_wakeup() {
                channel.wake_receiver();
            }
        }
        frames
    }
}

impl Rings for CopyingSocket {
    #[inline]
    fn receive(&mut self, intake: &mut Intake) -> usize {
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
        let parts = pool.len(&frame).div_ceil(self.chunk);
        if !self.is_inner
            && self.channels[0].is_saturated(parts, |address| self.free_for_sending.push(address))
        {
            return Err(frame);
        }
        self.send_urgent(pool, frame)
    }

    #[inline]
    fn send_urgent(&mut self, pool: &mut Pool, frame: Frame) -> Result<(), Frame> {
        let parts = pool.bytes(&frame).chunks(self.chunk);
        let Some(first) = self.free_for_sending.len().checked_sub(parts.len()) else {
            return Err(frame);
        };
        let chunks = self.free_for_sending.drain(first..);
        self.channels[0].push_frame(parts.zip(chunks).map(|(part, address)| {
            // SAFETY: the part fits one chunk, which has never been sent or has come back by the completion ring.
            unsafe { self.umem.bytes_mut(address as usize, part.len()) }.copy_from_slice(part);
            (address, part.len())
        }));
        pool.free(frame);
        Ok(())
    }

    #[inline]
    fn flush(&mut self, _: &mut Pool) -> Flushed {
        self.channels[0].flush(|address| self.free_for_sending.push(address))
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
