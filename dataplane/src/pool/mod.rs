//! The memory of one thread's frames, and the handles into it.
//!
//! Some slots of a pool may be lent to the kernel. Borrowing a frame's bytes is sound because of two invariants, which
//! every function here keeps whatever it is passed: a slot that is lent has the length 0, and in a pool that lends, a
//! frame lies within its slot.

#![expect(unsafe_code, reason = "part of the memory is shared with the kernel")]

mod growth;
mod hollow;
mod queue;
mod umem;
mod view;

use std::io;

use xorfabric_proto::{Lane, PortId, Time};

pub(crate) use self::hollow::Shape;
pub(crate) use self::queue::{Batch, Queue, Sublist};
pub(crate) use self::umem::Share;
pub(crate) use self::view::View;
use crate::memory::{CACHE_LINE, Shared};

const NONE: u32 = u32::MAX;

const PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// The only handle to one frame. It cannot be copied, so a frame is in exactly one place.
#[derive(Debug)]
#[must_use = "a frame must be queued, sent or freed"]
pub(crate) struct Frame(u32);

impl Frame {
    /// Returns the index of the frame's slot: a small number that no other frame has while this one lives.
    #[inline(always)]
    pub(crate) fn slot(&self) -> usize {
        self.0 as usize
    }
}

/// What a node remembers about a frame while it holds it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Metadata {
    /// The time at which the frame arrived.
    pub(crate) since: Time,
    /// The ingress port to which the frame is charged, on `lane`.
    pub(crate) port: PortId,
    pub(crate) lane: Lane,
    /// The bytes that were charged. The frame's length may change in the meantime.
    pub(crate) charge: u16,
    pub(crate) int: IntStack,
    /// Whether this router has made the packet.
    pub(crate) is_own: bool,
    /// Whether the packet is congestion feedback (an ACK or CNP), which goes before other packets.
    pub(crate) is_feedback: bool,
}

/// The kind of INT headers that a packet has been checked to carry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum IntStack {
    #[default]
    None,
    Ours,
    Foreign,
}

impl IntStack {
    #[inline(always)]
    pub(crate) fn ours_if(has_stack: bool) -> Self {
        if has_stack { Self::Ours } else { Self::None }
    }
}

impl Metadata {
    /// Returns the metadata of a frame that arrives `now`, and has not been charged yet.
    #[inline]
    pub(crate) fn new(now: Time, port: PortId, lane: Lane) -> Self {
        Self { since: now, port, lane, ..Self::default() }
    }
}

/// A read-only view of a frame's bytes and metadata.
#[derive(Clone, Copy)]
pub(crate) struct FrameRef<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) metadata: Metadata,
}

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Slot {
    /// Where the slot's memory starts, in cache lines, and its size in bytes.
    line: u32,
    size: u16,
    /// The bytes at the end of a small slot that its frame has not written.
    unwritten: u8,
    /// Whether the journal follows the frame's packet.
    is_followed: bool,
    /// The index of the next slot in a queue, or in the list of free slots.
    next: u32,
    start: u16,
    /// The frame's length in bytes. It is zero while the slot is free, or lent to the kernel.
    len: u16,
    metadata: Metadata,
}

impl Slot {
    #[inline(always)]
    fn base(&self) -> usize {
        self.line as usize * CACHE_LINE
    }

    /// Returns where the frame's first byte is in the pool's memory.
    #[inline(always)]
    fn offset(&self) -> usize {
        self.base() + usize::from(self.start)
    }
}

/// The slots of one size.
#[derive(Clone, Copy)]
struct SizeClass {
    headroom: usize,
    size: usize,
    first_free: u32,
}

impl SizeClass {
    fn new(headroom: usize, size: usize) -> Self {
        Self { headroom, size, first_free: NONE }
    }
}

/// A pool of frame slots. Their memory is only reserved until first used, and the slot freed last is used next, so
/// resident memory follows the most frames that were ever held at once.
pub(crate) struct Pool {
    memory: Shared,
    slots: Vec<Slot>,
    full: SizeClass,
    /// The slots for frames of which at most `small_frame` bytes are stored. That is 0 unless frames may be [`hollow`].
    small: SizeClass,
    small_frame: usize,
    /// The bytes of `memory` that slots have taken.
    used_bytes: usize,
    /// The most slots that the pool may grow to.
    limit: usize,
    in_use: usize,
    /// The number of slots in the [`umem`]. `free_shared` has a bit for each of them that is free.
    shared: usize,
    free_shared: Vec<u64>,
    /// 2⁶⁴ divided by the slot size, rounded up.
    slot_reciprocal: u64,
}

impl Pool {
    /// The bytes that the pool keeps about each slot.
    pub(crate) const RECORD: usize = size_of::<Slot>();
    /// Returns a pool of `capacity` frames, each of up to `max_frame` bytes and with `headroom` bytes before it.
    pub(crate) fn new(capacity: usize, headroom: usize, max_frame: usize) -> io::Result<Self> {
        Self::with_slots(capacity, headroom, Self::slot_size(headroom, max_frame))
    }

    fn with_slots(capacity: usize, headroom: usize, slot_size: usize) -> io::Result<Self> {
        Ok(Self {
            memory: Shared::anonymous(capacity * slot_size)?,
            slots: Vec::with_capacity(capacity),
            full: SizeClass::new(headroom, slot_size),
            small: SizeClass::new(0, 0),
            small_frame: 0,
            used_bytes: 0,
            limit: capacity,
            in_use: 0,
            shared: 0,
            free_shared: Vec::new(),
            slot_reciprocal: u64::MAX / slot_size as u64 + 1,
        })
    }

    pub(crate) fn slot_size(headroom: usize, max_frame: usize) -> usize {
        // An odd number of cache lines keeps the headers of different slots in different cache sets.
        ((headroom + max_frame).div_ceil(CACHE_LINE) | 1) * CACHE_LINE
    }

    /// Asks for huge pages for the whole pool. Each page stalls its first user, so this is not for a live engine.
    pub(crate) fn prefer_huge_pages(&self) {
        // A short frame in a slot of several pages would otherwise make all of them resident.
        if self.full.size <= PAGE {
            self.memory.prefer_huge_pages(usize::MAX);
        }
    }

    /// Touches the first `frames` slots, so that using them causes no page fault.
    pub(crate) fn prefault(&mut self, frames: usize) {
        let (slot_size, capacity) = (self.full.size, self.memory.len() / self.full.size);
        let frames = frames.min(capacity - self.shared);
        // A mapping can grow only while all of it has had the same advice.
        let may_grow = capacity < self.limit;
        let touched = (self.shared + frames) * slot_size / HUGE_PAGE * HUGE_PAGE;
        self.memory.prefer_huge_pages(if may_grow { usize::MAX } else { touched });
        // SAFETY: these slots lie after all that are ever lent.
        unsafe { self.memory.bytes_mut(self.shared * slot_size, frames * slot_size) }.fill(0);
        if may_grow {
            self.memory.avoid_huge_pages();
        }
    }

    pub(crate) fn in_use(&self) -> usize {
        self.in_use
    }

    /// Returns how many more frames can be allocated, unless the machine runs out of memory first.
    #[inline]
    pub(crate) fn available(&self) -> usize {
        (self.limit - self.shared).saturating_sub(self.in_use)
    }

    /// Allocates a frame of `len` bytes with unspecified contents, where `0 < len <= max_frame`. Returns `None` if the
    /// pool is exhausted.
    #[inline]
    pub(crate) fn alloc(&mut self, len: usize) -> Option<Frame> {
        self.alloc_headers(len, len)
    }

    /// Allocates a frame of `len` bytes, of which only the first `written` will ever be written. It may be [`hollow`].
    #[inline(always)]
    pub(crate) fn alloc_headers(&mut self, len: usize, written: usize) -> Option<Frame> {
        // A new frame lies after all slots that are ever lent, so even one that is too long could not reach those.
        debug_assert!(len > 0 && self.full.headroom + len <= self.full.size);
        let is_small = written <= self.small_frame;
        let SizeClass { headroom, size, first_free } =
            if is_small { self.small } else { self.full };
        let index = if first_free != NONE { first_free } else { self.add_slot(size)? };
        let slot = &mut self.slots[index as usize];
        let class = if is_small { &mut self.small } else { &mut self.full };
        class.first_free = slot.next;
        slot.start = headroom as u16;
        slot.len = len as u16;
        slot.unwritten = self.small_frame.saturating_sub(written) as u8;
        slot.is_followed = false;
        slot.metadata = Metadata::default();
        // After a burst of allocations, the next free slots have long left the cache.
        let next = slot.next;
        if is_small && let Some(next) = self.slots.get(next as usize) {
            self.memory.prefetch(next.base() + headroom);
            self.prefetch_slot(next.next);
        }
        self.in_use += 1;
        Some(Frame(index))
    }

    /// Adds a free slot of `size` bytes, and returns its index.
    #[inline(never)]
    fn add_slot(&mut self, size: usize) -> Option<u32> {
        // Even a hollow frame must lie within the memory.
        let needed = self.used_bytes + self.small.headroom + self.full.size;
        if self.slots.len() >= self.limit || needed > self.memory.len() && !self.grow() {
            return None;
        }
        self.slots.try_reserve(1).ok()?;
        let line = (self.used_bytes / CACHE_LINE) as u32;
        self.slots.push(Slot { line, size: size as u16, next: NONE, ..Slot::default() });
        self.used_bytes += size;
        Some(self.slots.len() as u32 - 1)
    }

    /// Allocates a frame with a copy of `bytes`, whose length must suit [`Self::alloc`].
    #[cfg(test)]
    pub(crate) fn copy_in(&mut self, bytes: &[u8]) -> Option<Frame> {
        let frame = self.alloc(bytes.len())?;
        self.bytes_mut(&frame).copy_from_slice(bytes);
        Some(frame)
    }

    #[inline]
    pub(crate) fn free(&mut self, frame: Frame) {
        self.in_use -= 1;
        let slot = &mut self.slots[frame.0 as usize];
        let len = std::mem::take(&mut slot.len);
        if frame.0 as usize >= self.shared {
            let is_small = usize::from(slot.size) == self.small.size;
            let class = if is_small { &mut self.small } else { &mut self.full };
            slot.next = std::mem::replace(&mut class.first_free, frame.0);
        } else {
            assert!(len > 0, "the slot is lent");
            self.mark_free(frame.0);
        }
    }

    #[inline]
    fn range(&self, index: u32) -> std::ops::Range<usize> {
        let slot = &self.slots[index as usize];
        slot.offset()..slot.offset() + usize::from(slot.len)
    }

    #[inline]
    pub(crate) fn len(&self, frame: &Frame) -> usize {
        self.slots[frame.0 as usize].len.into()
    }

    #[inline]
    pub(crate) fn bytes(&self, frame: &Frame) -> &[u8] {
        // SAFETY: by the pool's invariants, the range is empty, or lies in a slot that is not lent.
        unsafe { self.memory.bytes(self.range(frame.0).start, self.len(frame)) }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self, frame: &Frame) -> &mut [u8] {
        // SAFETY: as in `bytes`.
        unsafe { self.memory.bytes_mut(self.range(frame.0).start, self.len(frame)) }
    }

    #[inline]
    pub(crate) fn frame_ref(&self, frame: &Frame) -> FrameRef<'_> {
        FrameRef { bytes: self.bytes(frame), metadata: self.metadata(frame) }
    }

    /// Returns the bytes of two frames at once.
    #[inline]
    pub(crate) fn pair(&mut self, a: &Frame, b: &Frame) -> (&mut [u8], &mut [u8]) {
        // SAFETY: as in `bytes`.
        unsafe { self.memory.pair(self.range(a.0), self.range(b.0)) }
    }

    #[inline]
    pub(crate) fn metadata(&self, frame: &Frame) -> Metadata {
        self.slots[frame.0 as usize].metadata
    }

    #[inline]
    pub(crate) fn metadata_mut(&mut self, frame: &Frame) -> &mut Metadata {
        &mut self.slots[frame.0 as usize].metadata
    }

    /// Returns whether the journal follows the packet in the slot with this `index`.
    #[inline(always)]
    pub(crate) fn is_followed(&self, index: usize) -> bool {
        self.slots[index].is_followed
    }

    #[inline]
    pub(crate) fn set_followed(&mut self, frame: &Frame, is_followed: bool) {
        self.slots[frame.slot()].is_followed = is_followed;
    }

    /// Adds `bytes` at the front of `frame`, as [`View::grow_front`] does, and returns the whole frame.
    #[inline]
    pub(crate) fn grow_front(&mut self, frame: &Frame, bytes: usize) -> &mut [u8] {
        self.view(frame).grow_front(bytes);
        self.bytes_mut(frame)
    }

    /// Trims `frame` as [`View::trim`] does, and returns the bytes that are left.
    #[inline]
    pub(crate) fn trim(&mut self, frame: &Frame, skip: usize, len: usize) -> &mut [u8] {
        self.view(frame).trim(skip, len);
        self.bytes_mut(frame)
    }

    /// Returns the bytes of every frame that is in use, wherever its handle is.
    pub(crate) fn all_in_use(&self) -> impl Iterator<Item = &[u8]> {
        let frames = (0..self.slots.len() as u32).map(|index| self.bytes(&Frame(index)));
        frames.filter(|bytes| !bytes.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_can_grow_past_its_headroom() {
        let mut pool = Pool::new(2, 8, 64).unwrap();
        let (frame, neighbor) = (pool.copy_in(b"abc").unwrap(), pool.copy_in(b"xyz").unwrap());
        (0..4).for_each(|_| pool.grow_front(&frame, 6)[..6].fill(b'-'));
        assert_eq!(pool.trim(&frame, 22, 5), b"--abc");
        assert_eq!(pool.bytes(&neighbor), b"xyz");
    }
}
