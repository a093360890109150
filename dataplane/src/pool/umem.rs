//! The part of a pool that the kernel reads and writes in place, as the UMEM of AF_XDP sockets.
//!
//! It is the first slots. They must stay in memory, so they are few. When queues hold most of them,
//! a socket copies what it receives to an ordinary slot, and so admission need not know of them.

use std::io;

use super::{Frame, HUGE_PAGE, NONE, Pool, Slot};

impl Pool {
    /// Like [`Self::new`], with the first `shared` slots set aside. Slots are whole `chunk`s.
    pub(crate) fn with_umem(
        bytes: usize,
        headroom: usize,
        max_frame: usize,
        chunk: usize,
        shared: usize,
    ) -> io::Result<Self> {
        let slot_size = (headroom + max_frame).next_multiple_of(chunk);
        let mut pool = Self::with_slots((bytes / slot_size).max(2 * shared), headroom, slot_size)?;
        pool.memory.prefer_huge_pages((shared * slot_size).next_multiple_of(HUGE_PAGE));
        let next = |index| if index < shared { index as u32 } else { NONE };
        pool.slots.extend((1..=shared).map(|index| Slot { next: next(index), ..Slot::default() }));
        (pool.shared, pool.shared_free, pool.first_shared) = (shared, shared, next(0));
        Ok(pool)
    }

    /// The address and length of the slots that are set aside.
    pub(crate) fn umem(&self) -> (u64, usize) {
        (self.memory.address(), self.shared * self.slot_size)
    }

    /// How many of them are neither in use nor lent.
    #[inline]
    pub(crate) fn lendable(&self) -> usize {
        self.shared_free
    }

    /// A free one, to be lent to the kernel, as its offset in the UMEM.
    #[inline]
    pub(crate) fn lend(&mut self) -> Option<u64> {
        let index = self.first_shared;
        self.first_shared = self.slots.get(index as usize)?.next;
        self.shared_free -= 1;
        Some(u64::from(index) * self.slot_size as u64)
    }

    /// Lends the kernel `frame` itself if it lies in the UMEM, and gives the offset of its bytes.
    #[inline]
    pub(crate) fn lend_frame(&mut self, frame: Frame) -> Result<u64, Frame> {
        if frame.0 as usize >= self.shared {
            return Err(frame);
        }
        let offset = self.range(frame.0).start;
        self.slots[frame.0 as usize].len = 0;
        self.in_use -= 1;
        Ok(offset as u64)
    }

    /// The slot that holds `offset`, and where in it that is.
    #[inline]
    pub(crate) fn locate(&self, offset: u64) -> (u32, usize) {
        // Multiplying by the rounded-up reciprocal divides exactly, within a pool's size.
        let index = ((u128::from(offset) * u128::from(self.slot_reciprocal)) >> 64) as usize;
        (index as u32, offset as usize - index * self.slot_size)
    }

    /// The frame of `len` bytes that the kernel has put at `offset`, in a slot that it was lent.
    #[inline]
    pub(crate) fn take_filled(&mut self, offset: u64, len: usize) -> Frame {
        let (index, start) = self.locate(offset);
        let slot = &mut self.slots[..self.shared][index as usize];
        debug_assert!(len > 0 && slot.len == 0 && start + len <= self.slot_size);
        (slot.start, slot.len) = (start as u16, len as u16);
        self.in_use += 1;
        Frame(index)
    }

    /// Takes back the lent slot that holds `offset`.
    #[inline]
    pub(crate) fn take_back(&mut self, offset: u64) {
        self.free_shared(self.locate(offset).0);
    }

    #[inline]
    pub(super) fn free_shared(&mut self, index: u32) {
        let slot = &mut self.slots[..self.shared][index as usize];
        (slot.next, slot.len) = (self.first_shared, 0);
        self.first_shared = index;
        self.shared_free += 1;
    }

    /// Copies `frame` to `offset`, in a slot that is lent but not yet the kernel's, and frees it.
    pub(crate) fn move_out(&mut self, frame: Frame, offset: u64) {
        let from = self.range(frame.0);
        let (to, from) = self.memory.pair(offset as usize..offset as usize + from.len(), from);
        to.copy_from_slice(from);
        self.free(frame);
    }

    /// Copies the `len` bytes that the kernel has put at `offset` into `frame`, from `at` on.
    pub(crate) fn copy_filled(&mut self, offset: u64, len: usize, frame: &Frame, at: usize) {
        let (start, offset) = (self.range(frame.0).start + at, offset as usize);
        let (to, from) = self.memory.pair(start..start + len, offset..offset + len);
        to.copy_from_slice(from);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_slots_of_the_umem_are_lent_and_all_come_back() {
        let mut pool = Pool::with_umem(1 << 20, 256, 9018, 4096, 3).unwrap();
        let lent: Vec<_> = std::iter::from_fn(|| pool.lend()).collect();
        assert_eq!((&lent[..], pool.umem().1), (&[0, 12_288, 24_576][..], 36_864));
        assert_eq!([12_287, 12_288].map(|at| pool.locate(at)), [(0, 12_287), (1, 0)]);

        let ordinary = pool.copy_in(b"abc").unwrap();
        let ordinary = pool.lend_frame(ordinary).unwrap_err();
        pool.move_out(ordinary, lent[1] + 256);
        let filled = pool.take_filled(lent[1] + 256, 3);
        assert_eq!((pool.bytes(&filled), pool.in_use()), (&b"abc"[..], 1));
        let sent = pool.lend_frame(filled).unwrap();
        let dropped = pool.take_filled(lent[2] + 256, 60);
        pool.free(dropped);
        [lent[0], sent].into_iter().for_each(|offset| pool.take_back(offset));
        assert_eq!((pool.in_use(), pool.lendable(), pool.all_in_use().count()), (0, 3, 0));
    }
}
