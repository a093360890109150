//! A socket on no interface, with which a fuzzer can start a live engine quickly and without privilege.

use std::os::fd::BorrowedFd;

use super::{Dropped, Flushed, Intake, Rings, Socket};
use crate::pool::{Frame, Pool};

/// A socket on no interface. It holds the number of frames that it has discarded since the last flush.
pub(crate) struct Unplugged(usize);

impl Socket {
    /// Returns a socket that discards all frames, and receives none.
    pub fn unplugged() -> Self {
        Self(Unplugged(0).into())
    }
}

impl Rings for Unplugged {
    fn receive(&mut self, _: &mut Intake) -> usize {
        0
    }

    fn send(&mut self, pool: &mut Pool, frame: Frame) -> Result<(), Frame> {
        pool.free(frame);
        self.0 += 1;
        Ok(())
    }

    fn flush(&mut self, _: &mut Pool) -> Flushed {
        Flushed { sent: std::mem::take(&mut self.0), refused: 0 }
    }

    fn has_unsent(&self) -> bool {
        false
    }

    fn dropped(&mut self) -> Dropped {
        Dropped::default()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
}
