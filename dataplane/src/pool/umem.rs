//! The part of a pool that the kernel reads and writes in place, as the UMEM of AF_XDP sockets.
//!
//! The UMEM is the pool's first slots. They must stay in memory, so they are few. When queues hold all the slots of a
//! socket, the socket copies what it receives to an ordinary slot. So admission need not know of the UMEM.

use std::io;
use std::ops::Range;

use super::{Frame, HUGE_PAGE, Pool};

const WORD: usize = u64::BITS as usize;

/// The slots of the UMEM that one ring lends to the kernel. They are lent in cyclic order, because the kernel keeps a
/// record for each slot, and reading those records in order saves it most of its cache misses.
pub(crate) struct Share {
    /// The share's words in the bitmap of free slots. `word` is the one that slots are now lent from.
    words: Range<usize>,
    word: usize,
    /// A mask of the slots in `word` that come after the last one that was lent.
    ahead: u64,
}

impl Pool {
    /// Returns a pool of about `bytes` bytes, like [`Self::new`], with the first `shared` slots set aside as the UMEM.
    /// The slot size is a multiple of `chunk`.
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
        for _ in 0..shared {
            pool.add_slot(slot_size).ok_or(io::ErrorKind::OutOfMemory)?;
        }
        pool.shared = shared;
        Ok(pool)
    }

    /// Returns the address of the UMEM, and its length in bytes.
    pub(crate) fn umem(&self) -> (u64, usize) {
        (self.memory.address(), self.shared * self.full.size)
    }

    /// Assigns the next `slots` slots of the UMEM to a new share. `slots` must be a multiple of 64.
    pub(crate) fn share(&mut self, slots: usize) -> Share {
        let words = self.free_shared.len()..self.free_shared.len() + slots / WORD;
        assert!(words.end * WORD <= self.shared && slots.is_multiple_of(WORD));
        self.free_shared.resize(words.end, u64::MAX);
        Share { word: words.start, ahead: u64::MAX, words }
    }

    /// Takes a free slot of `share` to lend to the kernel, and returns its offset in the UMEM.
    #[inline(always)]
    pub(crate) fn lend(&mut self, share: &mut Share) -> Option<u64> {
        if self.free_shared[share.word] & share.ahead == 0 {
            let round = (share.word + 1..share.words.end).chain(share.words.start..=share.word);
            share.word = { round }.find(|&word| self.free_shared[word] != 0)?;
            share.ahead = u64::MAX;
        }
        let bit = (self.free_shared[share.word] & share.ahead).trailing_zeros();
        self.free_shared[share.word] &= !(1 << bit);
        share.ahead = u64::MAX << bit << 1;
        Some(((share.word * WORD + bit as usize) * self.full.size) as u64)
    }

    /// Lends `frame` itself to the kernel and returns the offset of its bytes. A frame outside the UMEM comes back as
    /// the error.
    #[inline]
    pub(crate) fn lend_frame(&mut self, frame: Frame) -> Result<u64, Frame> {
        if frame.0 as usize >= self.shared {
            return Err(frame);
        }
        let offset = self.range(frame.0).start;
        let len = std::mem::take(&mut self.slots[frame.0 as usize].len);
        assert!(len > 0, "the slot is lent already");
        self.in_use -= 1;
        Ok(offset as u64)
    }

    /// Returns the index of the slot that holds `offset`, and the offset within that slot.
    #[inline]
    fn locate(&self, offset: u64) -> (u32, usize) {
        // Multiplying by the rounded-up reciprocal divides exactly, within a pool's size.
        let index = ((u128::from(offset) * u128::from(self.slot_reciprocal)) >> 64) as usize;
        (index as u32, offset as usize - index * self.full.size)
    }

    /// Returns the frame of `len` bytes that the kernel has put at `offset`, in a slot that it was lent.
    ///
    /// # Safety
    ///
    /// The kernel must have handed those bytes over, within one slot, and the slot must not have been taken back since.
    #[inline]
    pub(crate) unsafe fn take_filled(&mut self, offset: u64, len: usize) -> Frame {
        let (index, start) = self.locate(offset);
        let slot = &mut self.slots[..self.shared][index as usize];
        debug_assert!(len > 0 && slot.len == 0 && start + len <= self.full.size);
        (slot.start, slot.len) = (start as u16, len as u16);
        self.in_use += 1;
        self.memory.prefetch(offset as usize);
        Frame(index)
    }

    /// Takes back the lent slot that holds `offset`.
    ///
    /// # Safety
    ///
    /// The kernel must be done with that slot.
    #[inline]
    pub(crate) unsafe fn take_back(&mut self, offset: u64) {
        self.mark_free(self.locate(offset).0);
    }

    #[inline]
    pub(super) fn mark_free(&mut self, index: u32) {
        self.free_shared[index as usize / WORD] |= 1 << (index as usize % WORD);
    }

    /// Copies `frame` to `offset`, in a slot that is lent but not yet the kernel's, and frees the frame.
    ///
    /// # Safety
    ///
    /// The frame must fit that slot, and the kernel must not have been told of the slot.
    pub(crate) unsafe fn move_out(&mut self, frame: Frame, offset: u64) {
        let from = self.range(frame.0);
        // SAFETY: the caller vouches for the slot, and the invariants for the frame.
        let (to, from) =
            unsafe { self.memory.pair(offset as usize..offset as usize + from.len(), from) };
        to.copy_from_slice(from);
        self.free(frame);
    }

    /// Copies the `len` bytes that the kernel has put at `offset` into `frame`, from `at` on.
    ///
    /// # Safety
    ///
    /// The kernel must have handed those bytes over, and they must fit the frame.
    pub(crate) unsafe fn copy_filled(&mut self, offset: u64, len: usize, frame: &Frame, at: usize) {
        let (start, offset) = (self.range(frame.0).start + at, offset as usize);
        // SAFETY: the caller vouches for the kernel's bytes, and the invariants for the frame.
        let (to, from) = unsafe { self.memory.pair(start..start + len, offset..offset + len) };
        to.copy_from_slice(from);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOT: u64 = 3 * 4096;

    fn pool() -> (Pool, [Share; 2]) {
        let mut pool = Pool::with_umem(1 << 20, 256, 9018, 4096, 192).unwrap();
        let shares = [64, 128].map(|slots| pool.share(slots));
        (pool, shares)
    }

    #[test]
    fn a_share_goes_round_its_own_slots_and_skips_those_that_are_held() {
        let (mut pool, [_, mut share]) = pool();
        let mut lend = |pool: &mut Pool| pool.lend(&mut share).map(|offset| offset / SLOT);
        assert!((64..100).all(|slot| lend(&mut pool) == Some(slot)));
        // SAFETY: no socket has this pool.
        [70, 66].into_iter().for_each(|slot| unsafe { pool.take_back(slot * SLOT + SLOT - 1) });
        assert!(std::iter::from_fn(|| lend(&mut pool)).eq((100..192).chain([66, 70])));
    }

    #[test]
    fn only_frames_in_the_umem_are_lent_and_all_slots_come_back() {
        let (mut pool, [mut share, _]) = pool();
        let lent: Vec<_> = std::iter::from_fn(|| pool.lend(&mut share)).collect();
        let ordinary = pool.copy_in(b"abc").unwrap();
        let ordinary = pool.lend_frame(ordinary).unwrap_err();
        // SAFETY: no socket has this pool.
        let dropped = unsafe {
            pool.move_out(ordinary, lent[1] + 256);
            let filled = pool.take_filled(lent[1] + 256, 3);
            assert_eq!((pool.bytes(&filled), pool.in_use()), (&b"abc"[..], 1));
            let sent = pool.lend_frame(filled).unwrap();
            pool.take_back(sent);
            pool.take_filled(lent[2] + 256, 60)
        };
        pool.free(dropped);
        assert_eq!((pool.in_use(), pool.all_in_use().count()), (0, 0));
        assert!(std::iter::from_fn(|| pool.lend(&mut share)).eq([SLOT, 2 * SLOT]));
    }
}
