//! Lists of frames, linked through their slots, so that they take no memory of their own.

use crate::memory::prefetch;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;

use super::Slot;
use super::{CACHE_LINE, Frame, Metadata, NONE, Pool};

/// Frames in first-in, first-out order. A frame must not change its length while it is queued.
#[derive(Debug)]
pub(crate) struct Queue {
    head: u32,
    tail: u32,
    bytes: u64,
}

impl Default for Queue {
    #[inline]
    fn default() -> Self {
        Self { head: NONE, tail: NONE, bytes: 0 }
    }
}

impl Queue {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.head == NONE
    }

    /// Returns the sum of the frames' lengths, in bytes.
    #[inline]
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    #[inline]
    pub(crate) fn push(&mut self, pool: &mut Pool, frame: Frame) {
        let slot = &mut pool.slots[frame.0 as usize];
        slot.next = NONE;
        self.bytes += u64::from(slot.len);
        match self.head {
            NONE => self.head = frame.0,
            _ => pool.slots[self.tail as usize].next = frame.0,
        }
        self.tail = frame.0;
    }

    /// Inserts a feedback frame ahead of other packets, but behind the feedback at the front of the queue. To bound the
    /// search, it goes behind at most 256 frames.
    pub(crate) fn push_feedback(&mut self, pool: &mut Pool, frame: Frame) {
        const MOST_PASSED: usize = 256;
        let is_feedback = |&index: &u32| pool.slots[index as usize].metadata.is_feedback;
        let before = pool.chain(self.head).take_while(is_feedback).take(MOST_PASSED).last();
        self.insert_after(pool, before, frame);
    }

    /// Adds a frame behind all frames whose key is no greater. The queue must be sorted by `key`, which is passed a
    /// frame's slot.
    pub(crate) fn insert_by_key<K: Ord>(
        &mut self,
        pool: &mut Pool,
        frame: Frame,
        key: impl Fn(usize) -> K,
    ) {
        let own = key(frame.slot());
        if self.last_slot().is_none_or(|last| key(last) <= own) {
            return self.push(pool, frame);
        }
        let before = pool.chain(self.head).take_while(|&slot| key(slot as usize) <= own).last();
        self.insert_after(pool, before, frame);
    }

    /// Adds a frame behind the one in the slot `before`, or at the front.
    fn insert_after(&mut self, pool: &mut Pool, before: Option<u32>, frame: Frame) {
        if before.unwrap_or(NONE) == self.tail || self.is_empty() {
            return self.push(pool, frame);
        }
        let link = before.map_or(&mut self.head, |before| &mut pool.slots[before as usize].next);
        let next = std::mem::replace(link, frame.0);
        pool.slots[frame.0 as usize].next = next;
        self.bytes += pool.len(&frame) as u64;
    }

    /// Appends all frames of `other`.
    #[inline]
    pub(crate) fn append(&mut self, pool: &mut Pool, other: Self) {
        match (self.head, other.head) {
            (_, NONE) => return,
            (NONE, head) => self.head = head,
            (_, head) => pool.slots[self.tail as usize].next = head,
        }
        (self.tail, self.bytes) = (other.tail, self.bytes + other.bytes);
    }

    #[inline]
    pub(crate) fn pop(&mut self, pool: &Pool) -> Option<Frame> {
        let slot = pool.slots.get(self.head as usize)?;
        self.bytes -= u64::from(slot.len);

        Some(Frame(std::mem::replace(&mut self.head, slot.next)))
    }

    /// Returns the [slot](Frame::slot) of the last frame.
    pub(crate) fn last_slot(&self) -> Option<usize> {
        (!self.is_empty()).then_some(self.tail as usize)
    }

    /// Removes and returns the last frame, if it follows the frame in the slot `before`.
    pub(crate) fn pop_last(&mut self, pool: &mut Pool, before: usize) -> Option<Frame> {
        let tail = self.tail;
        let is_linked = |slot: &&mut Slot| slot.next == tail && slot.len > 0;
        let has_two = !self.is_empty() && self.head != tail;
        pool.slots.get_mut(before).filter(|_| has_two).filter(is_linked)?.next = NONE;
        self.tail = before as u32;
        self.bytes -= u64::from(pool.slots[tail as usize].len);
        Some(Frame(tail))
    }

    /// Returns the bytes of the frame that would be popped next.
    #[inline]
    pub(crate) fn first_mut<'a>(&self, pool: &'a mut Pool) -> Option<&'a mut [u8]> {
        (!self.is_empty()).then(|| pool.bytes_mut(&Frame(self.head)))
    }

    /// Starts to fetch the record of the frame that would be popped next.
    #[inline(always)]
    pub(crate) fn prefetch_slot(&self, pool: &Pool) {
        pool.prefetch_slot(self.head);
    }

    /// Starts to fetch the headers of the frame that would be popped next.
    #[inline(always)]
    pub(crate) fn prefetch_front(&self, pool: &Pool) {
        pool.prefetch(self.head);
    }

    /// Moves the frame at position `place` to the front, so that it is popped next.
    #[inline]
    pub(crate) fn move_to_front(&mut self, pool: &mut Pool, place: usize) {
        let before = place.checked_sub(1).and_then(|before| pool.chain(self.head).nth(before));
        let Some(before) = before.filter(|&before| before != self.tail) else { return };
        let moved = pool.slots[before as usize].next;
        pool.slots[before as usize].next =
            std::mem::replace(&mut pool.slots[moved as usize].next, self.head);
        (self.head, self.tail) = (moved, if self.tail == moved { before } else { self.tail });
    }

    /// Returns the bytes and metadata of each frame, from the front of the queue.
    #[inline]
    pub(crate) fn frames<'a>(
        &self,
        pool: &'a Pool,
    ) -> impl Iterator<Item = (&'a [u8], Metadata)> + use<'a> {
        pool.chain(self.head)
            .map(|index| (pool.bytes(&Frame(index)), pool.slots[index as usize].metadata))
    }

    pub(crate) fn frame_refs<'a>(
        &self,
        pool: &'a Pool,
    ) -> impl Iterator<Item = super::FrameRef<'a>> + use<'a> {
        pool.chain(self.head).map(|index| pool.frame_ref(&Frame(index)))
    }

    /// Returns the [slot](Frame::slot) of each frame.
    #[inline(always)]
    pub(crate) fn slots(&self, pool: &Pool) -> impl Iterator<Item = usize> {
        pool.chain(self.head).map(|index| index as usize)
    }

    #[inline]
    pub(crate) fn into_batch(self) -> Batch {
        Batch(self.head)
    }
}

/// A list of frames that travel together, in order. No frame can be added, so the list fits one word.
#[derive(Debug)]
#[must_use = "frames must be queued, sent or freed"]
pub(crate) struct Batch(u32);

impl Default for Batch {
    #[inline(always)]
    fn default() -> Self {
        Self(NONE)
    }
}

impl Batch {
    /// Removes and returns the next frame, and starts to fetch the headers of the one after it.
    #[inline(always)]
    pub(crate) fn pop_to_read(&mut self, pool: &Pool) -> Option<Frame> {
        let frame = self.pop(pool)?;
        pool.prefetch(self.0);
        Some(frame)
    }

    #[inline]
    pub(crate) fn pop(&mut self, pool: &Pool) -> Option<Frame> {
        let slot = pool.slots.get(self.0 as usize)?;
        Some(Frame(std::mem::replace(&mut self.0, slot.next)))
    }

    /// Puts `frame` before all others.
    pub(crate) fn push_front(&mut self, pool: &mut Pool, frame: Frame) {
        pool.slots[frame.0 as usize].next = std::mem::replace(&mut self.0, frame.0);
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0 == NONE
    }

    /// Returns the batch's frame if it has exactly one, and otherwise the batch as the error.
    #[inline(always)]
    pub(crate) fn into_only(self, pool: &Pool) -> Result<Frame, Self> {
        match pool.slots.get(self.0 as usize) {
            Some(slot) if slot.next == NONE => Ok(Frame(self.0)),
            _ => Err(self),
        }
    }

    /// Starts to fetch the record of the first frame, which [`Self::prefetch`] needs.
    #[inline(always)]
    pub(crate) fn prefetch_slot(&self, pool: &Pool) {
        pool.prefetch_slot(self.0);
    }

    /// Starts to fetch the headers of the first frame, or all its bytes if `whole` is set.
    #[inline(always)]
    pub(crate) fn prefetch(&self, pool: &Pool, whole: bool) {
        if let Some(slot) = pool.slots.get(self.0 as usize) {
            let start = slot.offset();
            pool.memory.prefetch(start);
            if !start.is_multiple_of(CACHE_LINE) || whole {
                let end = start + if whole { slot.len.into() } else { CACHE_LINE };
                (start / CACHE_LINE + 1..end.div_ceil(CACHE_LINE))
                    .for_each(|line| pool.memory.prefetch(line * CACHE_LINE));
            }
        }
    }

    /// Returns the bytes of each frame.
    pub(crate) fn iter<'a>(&self, pool: &'a Pool) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        pool.chain(self.0).map(|index| pool.bytes(&Frame(index)))
    }
}

/// Frames that were popped one after another from one list, and so are linked already.
pub(crate) struct Sublist(Queue);

impl Sublist {
    pub(crate) const EMPTY: Self = Self(Queue { head: NONE, tail: NONE, bytes: 0 });

    /// Returns the sum of the frames' lengths, in bytes.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> u64 {
        self.0.bytes
    }

    /// Appends `frame`, which must have been popped right after the last one. `len` is its current length in bytes.
    #[inline(always)]
    pub(crate) fn extend(&mut self, frame: Frame, len: usize) {
        let Queue { head, tail, bytes } = &mut self.0;
        *head = if *head == NONE { frame.0 } else { *head };
        (*tail, *bytes) = (frame.0, *bytes + len as u64);
    }

    #[inline(always)]
    pub(crate) fn into_queue(self, pool: &mut Pool) -> Queue {
        if let Some(last) = pool.slots.get_mut(self.0.tail as usize) {
            last.next = NONE;
        }
        debug_assert_eq!(pool.chain(self.0.head).last().unwrap_or(NONE), self.0.tail);
        self.0
    }
}

impl Pool {
    #[inline(always)]
    pub(super) fn prefetch_slot(&self, index: u32) {
        self.slots.get(index as usize).into_iter().for_each(prefetch);
    }
    #[inline(always)]
    fn prefetch(&self, index: u32) {
        if let Some(slot) = self.slots.get(index as usize) {
            self.memory.prefetch(slot.offset() + TAGGED_LEN);
        }
    }

    fn chain(&self, head: u32) -> impl Iterator<Item = u32> {
        let exists = |index: u32| (index != NONE).then_some(index);
        std::iter::successors(exists(head), move |&index| exists(self.slots[index as usize].next))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_keeps_order_and_counts_bytes() {
        let mut pool = Pool::new(3, 8, 64).unwrap();
        let mut queue = Queue::default();
        for round in 0..3u8 {
            for len in 1..=3 {
                let frame = pool.copy_in(&vec![round; len]).unwrap();
                queue.push(&mut pool, frame);
            }
            assert!(pool.alloc(1).is_none());
            assert_eq!((queue.bytes(), pool.all_in_use().count()), (6, 3));
            for len in 1..=3 {
                let frame = queue.pop(&pool).unwrap();
                assert_eq!(pool.bytes(&frame), vec![round; len]);
                pool.free(frame);
            }
            assert!(queue.is_empty() && queue.pop(&pool).is_none());
            assert_eq!((pool.in_use(), pool.all_in_use().count()), (0, 0));
        }
    }
}
