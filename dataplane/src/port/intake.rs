//! The frames of one read from a socket, on their way into the pool.

use xorfabric_proto::wire::ethernet::UNTAGGED_LEN;

use crate::counters::{DropReason, Drops};
use crate::pool::{Batch, Frame, Pool, Queue};

/// Collects the frames of one read from a socket, and counts every frame that it refuses as a drop.
pub(crate) struct Intake<'a> {
    pub(crate) pool: &'a mut Pool,
    drops: &'a mut Drops,
    longest: usize,
    /// The number of frames that must remain free in the pool.
    reserve: usize,
    frames: Queue,
}

impl<'a> Intake<'a> {
    #[inline]
    pub(crate) fn new(
        pool: &'a mut Pool,
        drops: &'a mut Drops,
        longest: usize,
        reserve: usize,
    ) -> Self {
        Self { pool, drops, longest, reserve, frames: Queue::default() }
    }

    /// Returns whether a frame of `len` bytes is admitted, and counts a drop if it is not.
    #[inline]
    pub(super) fn admits(&mut self, len: usize) -> bool {
        let reason = if len < UNTAGGED_LEN {
            DropReason::Malformed
        } else if len > self.longest {
            DropReason::Mtu
        } else if self.pool.available() <= self.reserve {
            DropReason::Pool
        } else {
            return true;
        };
        self.count_drop(reason);
        false
    }

    #[cold]
    pub(super) fn count_drop(&mut self, reason: DropReason) {
        self.drops[reason] += 1;
    }

    /// Allocates a frame of `len` bytes, if such a frame is admitted. [`Self::push`] must follow.
    #[inline]
    pub(super) fn alloc(&mut self, len: usize) -> Option<Frame> {
        self.alloc_headers(len, len)
    }

    #[inline(always)]
    fn alloc_headers(&mut self, len: usize, written: usize) -> Option<Frame> {
        let frame = self.admits(len).then(|| self.pool.alloc_headers(len, written))?;
        if frame.is_none() {
            self.count_drop(DropReason::Pool);
        }
        frame
    }

    #[inline]
    pub(crate) fn push(&mut self, frame: Frame) {
        self.frames.push(self.pool, frame);
    }

    /// Adds a frame of `len` bytes, which `write` fills in, if it is admitted.
    #[inline]
    pub(crate) fn write(&mut self, len: usize, write: impl FnOnce(&mut [u8])) {
        if let Some(frame) = self.alloc(len) {
            write(self.pool.bytes_mut(&frame));
            self.push(frame);
        }
    }

    /// Does what [`Self::write`] does, where `write` keeps to the first `written` bytes. The frame may be hollow.
    #[inline]
    pub(crate) fn write_headers(
        &mut self,
        len: usize,
        written: usize,
        write: impl FnOnce(&mut [u8]),
    ) {
        if let Some(frame) = self.alloc_headers(len, written) {
            write(self.pool.bytes_mut(&frame));
            self.push(frame);
        }
    }

    /// Adds a copy of `frame`, if it is admitted.
    #[inline(always)]
    pub(crate) fn copy(&mut self, frame: &[u8]) {
        self.write(frame.len(), |bytes| bytes.copy_from_slice(frame));
    }

    /// Adds a copy of the frame that these `parts` make up, if it is admitted.
    pub(super) fn gather(&mut self, parts: &[&[u8]]) {
        self.write(parts.iter().map(|part| part.len()).sum(), |mut rest| {
            for part in parts {
                let (filled, after) = rest.split_at_mut(part.len());
                filled.copy_from_slice(part);
                rest = after;
            }
        });
    }

    #[inline]
    pub(crate) fn finish(self) -> Option<Batch> {
        (!self.frames.is_empty()).then(|| self.frames.into_batch())
    }
}
