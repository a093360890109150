//! A socket with a small UMEM of its own, on an interface with one queue.

#![expect(unsafe_code, reason = "the UMEM is shared with the kernel")]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use smallvec::SmallVec;

use super::socket::{Descriptor, Umem, XdpQueue};
use super::{LONGEST_WHOLE_FRAME, MOST_PARTS, chunk_size, chunks_of};
use crate::memory::Shared;
use crate::pool::{Frame, Pool};
use crate::port::bpf::Redirect;
use crate::port::{BATCH, Dropped, Flushed, Intake, Rings, index_of};

pub(crate) struct CopyingSocket {
    // Fields drop in this order: the program is detached first, and the UMEM goes last.
    _redirect: Redirect,
    channel: XdpQueue,
    /// The UMEM: first the chunks for receiving, then the chunks for sending.
    umem: Shared,
    chunk: usize,
    free_for_sending: Vec<u64>,
}

impl CopyingSocket {
    pub(in crate::port) fn open(
        interface: &str,
        max_frame: usize,
        receive_slots: usize,
    ) -> io::Result<Self> {
        let (index, chunk) = (index_of(interface)?, chunk_size(max_frame));
        let fragments = max_frame > LONGEST_WHOLE_FRAME;
        // A ring must hold two batches of the longest frames. No more is needed, since longer frames arrive less often.
        let send_slots = (2 * BATCH * chunks_of(max_frame)).next_power_of_two();
        let receive_slots = receive_slots.max(send_slots);
        let len = (receive_slots + send_slots) * chunk;
        let memory = Shared::anonymous(len)?;
        let mut redirect = Redirect::load(1, fragments)?;
        // In native mode, a host's frames keep their order even if it sends from several cores.
        let is_native = redirect.attach(index, false)?;
        let umem = Umem::New { region: (memory.address(), len), chunk, fragments, is_native };

        // Each ring has a slot for every chunk that can be in it, so none can overflow.
        let mut channel = XdpQueue::new(umem, [receive_slots, send_slots])?;
        let mut chunks = (0..len as u64).step_by(chunk);
        chunks.by_ref().take(receive_slots).for_each(|address| channel.fill.push(address));
        channel.bind(umem, index, 0)?;
        redirect.register(0, &channel.socket)?;
        let free_for_sending = chunks.collect();
        Ok(Self { _redirect: redirect, channel, umem: memory, chunk, free_for_sending })
    }
}

impl Rings for CopyingSocket {
    #[inline]
    fn receive(&mut self, intake: &mut Intake) -> usize {
        let Self { channel, umem, chunk, .. } = self;
        let mut frames = 0;
        while frames < BATCH && channel.received.waiting() > 0 {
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

    #[inline]
    fn send(&mut self, pool: &mut Pool, frame: Frame) -> Result<(), Frame> {
        let parts = pool.bytes(&frame).chunks(self.chunk);
        let Some(first) = self.free_for_sending.len().checked_sub(parts.len()) else {
            return Err(frame);
        };
        let chunks = self.free_for_sending.drain(first..);
        self.channel.push_frame(parts.zip(chunks).map(|(part, address)| {
            // SAFETY: the part fits one chunk, which has never been sent or has come back by the completion ring.
            unsafe { self.umem.bytes_mut(address as usize, part.len()) }.copy_from_slice(part);
            (address, part.len())
        }));
        pool.free(frame);
        Ok(())
    }

    #[inline]
    fn flush(&mut self, _: &mut Pool) -> Flushed {
        self.channel.flush(|address| self.free_for_sending.push(address))
    }

    fn has_unsent(&self) -> bool {
        self.channel.has_unsent()
    }

    fn dropped(&mut self) -> Dropped {
        self.channel.dropped()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.channel.socket.as_fd()]
    }
}
