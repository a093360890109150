//! A view of one frame and its slot, which is looked up once for several operations.

use super::{Frame, Metadata, Pool, Slot};
use crate::memory::Shared;

pub(crate) struct View<'a> {
    slot: &'a mut Slot,
    memory: &'a mut Shared,
}

impl Pool {
    #[inline(always)]
    pub(crate) fn view(&mut self, frame: &Frame) -> View<'_> {
        View { slot: &mut self.slots[frame.slot()], memory: &mut self.memory }
    }
}

impl View<'_> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.slot.len.into()
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: by the pool's invariants, the range is empty, or lies in a slot that is not lent.
        unsafe { self.memory.bytes(self.slot.offset(), self.len()) }
    }

    #[inline(always)]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`.
        unsafe { self.memory.bytes_mut(self.slot.offset(), self.slot.len.into()) }
    }

    #[inline(always)]
    pub(crate) fn metadata(&mut self) -> &mut Metadata {
        &mut self.slot.metadata
    }

    /// Adds `bytes` of unspecified contents at the front. The result must fit the slot, and a
    /// [hollow](super::hollow) frame must keep within its headroom.
    #[inline(always)]
    pub(crate) fn grow_front(&mut self, bytes: usize) {
        assert!(self.slot.len > 0, "the slot is free or lent");
        if usize::from(self.slot.start) < bytes {
            // SAFETY: the slot holds a frame, and so is not lent.
            let room = unsafe { self.memory.bytes_mut(self.slot.base(), self.slot.size.into()) };
            move_to_end(self.slot, room);
            assert!(usize::from(self.slot.start) >= bytes, "the frame outgrows its slot");
        }
        self.slot.start -= bytes as u16;
        self.slot.len += bytes as u16;
    }

    /// Keeps only the `len` bytes that follow the first `skip`.
    #[inline(always)]
    pub(crate) fn trim(&mut self, skip: usize, len: usize) {
        assert!(len <= self.len() && skip <= self.len() - len);
        debug_assert!(len > 0);
        self.slot.start += skip as u16;
        self.slot.len = len as u16;
    }

    /// Reborrows the view for a call that is not inlined, so that this view can stay in registers.
    #[inline(always)]
    pub(crate) fn again(&mut self) -> View<'_> {
        View { slot: self.slot, memory: self.memory }
    }
}

/// Moves a frame to the end of its slot, to regain headroom. Only a packet whose INT allows more hops than its fabric
/// has can use up the headroom.
#[cold]
fn move_to_end(slot: &mut Slot, room: &mut [u8]) {
    let new = room.len() - usize::from(slot.len);
    room.copy_within(slot.start.into()..usize::from(slot.start + slot.len), new);
    slot.start = new as u16;
}
