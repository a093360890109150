//! The four rings of an AF_XDP socket. Each has one producer and one consumer: this process and the kernel, in either
//! role.

use std::io;
use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::net::xdp::XdpRingOffset;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::memory::Shared;

pub(super) struct Ring<T> {
    memory: Shared,
    producer: usize,
    consumer: usize,
    entries: usize,
    flags: usize,
    mask: u32,
    /// This process's index into the ring, which may be ahead of what the kernel has been told. Indices wrap.
    cursor: u32,
    entry: PhantomData<T>,
}

impl<T: FromBytes + IntoBytes + Immutable> Ring<T> {
    /// Maps the ring of `slots` entries, a power of two, that `socket` has at `offset`.
    pub(super) fn map(
        socket: &OwnedFd,
        offset: u64,
        layout: &XdpRingOffset,
        slots: usize,
    ) -> io::Result<Self> {
        let memory =
            Shared::of_socket(socket, offset, layout.desc as usize + slots * size_of::<T>())?;
        let flags = layout.flags.ok_or_else(|| io::Error::other("AF_XDP needs Linux 5.10"))?;
        Ok(Self::over(memory, [layout.producer, layout.consumer, layout.desc, flags], slots))
    }

    pub(super) fn over(memory: Shared, layout: [u64; 4], slots: usize) -> Self {
        let [producer, consumer, entries, flags] = layout.map(|offset| offset as usize);
        Self {
            memory,
            producer,
            consumer,
            entries,
            flags,
            mask: slots as u32 - 1,
            cursor: 0,
            entry: PhantomData,
        }
    }

    /// Returns the offset of the entry at the cursor, and advances the cursor.
    #[inline]
    fn step(&mut self) -> usize {
        let slot = (self.cursor & self.mask) as usize;
        self.cursor = self.cursor.wrapping_add(1);
        self.entries + slot * size_of::<T>()
    }

    /// Adds an entry, as the producer. The ring must have room.
    #[inline]
    pub(super) fn push(&mut self, entry: T) {
        let offset = self.step();
        self.memory.write(offset, entry);
    }

    /// Takes back the last entry, as the producer. The kernel must not have looked at the ring since it was pushed.
    pub(super) fn unpush(&mut self) -> T {
        self.cursor = self.cursor.wrapping_sub(1);
        self.memory.read(self.entries + (self.cursor & self.mask) as usize * size_of::<T>())
    }

    /// Makes the pushed entries visible to the kernel, as the producer.
    #[inline]
    pub(super) fn publish(&self) {
        self.memory.word(self.producer).store(self.cursor, Release);
    }

    /// Returns whether the kernel will ignore the ring until a system call wakes it. This is for the producer.
    #[inline]
    pub(super) fn needs_wakeup(&self) -> bool {
        self.memory.word(self.flags).load(Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    /// Returns the number of entries that the kernel has not yet taken. This is for the producer.
    #[inline]
    pub(super) fn unconsumed(&self) -> usize {
        self.cursor.wrapping_sub(self.memory.word(self.consumer).load(Acquire)) as usize
    }

    /// Returns the number of entries that can be popped. This is for the consumer.
    #[inline]
    pub(super) fn waiting(&self) -> usize {
        self.memory.word(self.producer).load(Acquire).wrapping_sub(self.cursor) as usize
    }

    /// Removes and returns the next entry, as the consumer. An entry must be waiting.
    #[inline]
    pub(super) fn pop(&mut self) -> T {
        let offset = self.step();
        self.memory.read(offset)
    }

    /// Hands the popped slots back to the kernel, as the consumer.
    #[inline]
    pub(super) fn release(&self) {
        self.memory.word(self.consumer).store(self.cursor, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Acts as both producer and consumer of one ring, each with its own cursor, across the wrap of the indices.
    #[test]
    fn entries_survive_the_wrap() {
        let mut ring = Ring::<u64>::over(Shared::anonymous(4096).unwrap(), [0, 64, 128, 32], 4);
        let mut start = u32::MAX - 10;
        for batch in [1, 4, 3, 2, 4, 4] {
            ring.cursor = start;
            ring.release();
            (0..batch).for_each(|n| ring.push(u64::from(start) + n));
            ring.publish();
            assert_eq!(ring.unconsumed() as u64, batch);

            ring.cursor = start;
            assert_eq!(ring.waiting() as u64, batch);
            assert!((0..batch).all(|n| ring.pop() == u64::from(start) + n));
            ring.release();
            assert_eq!((ring.waiting(), ring.unconsumed()), (0, 0));
            start = ring.cursor;
        }
    }
}
