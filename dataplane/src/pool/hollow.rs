//! Frames without their payload, for simulations in which nothing reads it.
//!
//! A *hollow* frame has its true length, but only a small slot for its headers. The bytes beyond that slot belong to
//! other frames. So its payload is meaningless to read, and must never be written. Nodes treat it as any other frame.

use super::{CACHE_LINE, Frame, Pool, SizeClass, Slot};

/// The most bytes of a frame that a small slot holds, beside its headroom.
pub(super) const SMALL_FRAME: usize = 2 * CACHE_LINE;

/// How a frame lies in its slot, so that another pool with the same settings can hold it alike.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    size: u16,
    start: u16,
    len: u16,
    unwritten: u8,
    is_followed: bool,
}

impl Shape {
    /// Returns the number of the frame's bytes that are stored.
    #[inline]
    pub(crate) fn stored(self) -> usize {
        self.len.min(self.size - self.start - u16::from(self.unwritten)).into()
    }
}

impl Pool {
    #[inline]
    pub(crate) fn shape(&self, frame: &Frame) -> Shape {
        let Slot { size, start, len, unwritten, is_followed, .. } = self.slots[frame.slot()];
        Shape { size, start, len, unwritten, is_followed }
    }

    /// Allocates a frame of this `shape`, with these [`stored`](Self::stored) bytes. The pool must have no UMEM.
    #[inline]
    pub(crate) fn alloc_copy(&mut self, shape: Shape, stored: &[u8]) -> Option<Frame> {
        assert!(self.shared == 0, "the shape could reach into a slot that is lent");
        let is_small = usize::from(shape.size) == self.small.size;
        let frame = self.alloc_headers(1, if is_small { 0 } else { usize::MAX })?;
        let slot = &mut self.slots[frame.slot()];
        slot.start = shape.start;
        slot.len = shape.len;
        slot.unwritten = shape.unwritten;
        slot.is_followed = shape.is_followed;
        self.bytes_mut(&frame)[..stored.len()].copy_from_slice(stored);
        Some(frame)
    }
    /// Returns the bytes of a small slot with at least this `headroom`. A frame in it starts a cache line, which then
    /// has all that a router reads.
    pub(crate) fn small_size(headroom: usize) -> usize {
        headroom.next_multiple_of(CACHE_LINE) + SMALL_FRAME
    }

    /// Lets hollow and short frames have small slots, with `headroom` bytes before them. The pool must have no UMEM.
    pub(crate) fn allow_hollow(&mut self, headroom: usize) {
        assert!(self.shared == 0, "a hollow frame could reach into a slot that is lent");
        let size = Self::small_size(headroom);
        if size < self.full.size {
            self.small = SizeClass::new(size - SMALL_FRAME, size);
            self.small_frame = SMALL_FRAME;
            self.memory.prefer_huge_pages(usize::MAX);
        }
    }

    /// Returns the bytes of `frame` that are stored, which are all but a hollow frame's payload.
    #[inline]
    pub(crate) fn stored(&self, frame: &Frame) -> &[u8] {
        &self.bytes(frame)[..self.shape(frame).stored()]
    }

    /// Gives a hollow `frame` a full slot and a payload of zeros. Returns `None` if the pool is exhausted.
    #[cold]
    pub(crate) fn fill_in(&mut self, frame: &Frame) -> Option<()> {
        let headers = self.stored(frame);
        if headers.len() < self.len(frame) {
            let headers = headers.to_vec();
            let full = self.alloc_headers(self.len(frame), usize::MAX)?;
            let (start, payload) = self.bytes_mut(&full).split_at_mut(headers.len());
            start.copy_from_slice(&headers);
            payload.fill(0);
            let [old, new] = self.slots.get_disjoint_mut([frame.slot(), full.slot()]).ok()?;
            std::mem::swap(&mut old.line, &mut new.line);
            std::mem::swap(&mut old.size, &mut new.size);
            std::mem::swap(&mut old.start, &mut new.start);
            old.unwritten = new.unwritten;
            self.free(full);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hollow_frames_take_small_slots_until_they_are_filled_in() {
        let mut pool = Pool::growing(20, 9000).unwrap();
        pool.allow_hollow(20);
        let hollow = |number: u32| {
            let frame = pool.alloc_headers(9000, 4).unwrap();
            pool.bytes_mut(&frame)[..4].copy_from_slice(&number.to_be_bytes());
            frame
        };
        let frames: Vec<_> = (0..1000).map(hollow).collect();
        assert_eq!(pool.used_bytes, 1000 * (CACHE_LINE + SMALL_FRAME));
        for (number, frame) in (0u32..).zip(&frames) {
            assert_eq!((pool.len(frame), pool.stored(frame).len()), (9000, 4));
            pool.fill_in(frame).unwrap();
            assert_eq!(pool.stored(frame)[..4], number.to_be_bytes());
            pool.bytes_mut(frame).fill(0xff);
        }
        assert_eq!(pool.in_use(), 1000);
    }
}
