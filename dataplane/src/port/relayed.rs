//! A port whose socket another thread has.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{BATCH, Dropped, Flushed, Intake, Pipe, Rings};
use crate::pool::{Frame, Pool};

/// The frames that may be on their way to the engine from one port. It reads them in its next turn.
const TO_ENGINE: usize = 4 * BATCH;
/// The most frames that a relay adds to those that can wait for the engine at one port.
pub const RELAYED_FRAMES: usize = TO_ENGINE + 2 * BATCH;

/// One side of the pipes between an engine and a relay.
pub(crate) struct Relayed {
    frames: Pipe,
    /// The pipe for the frames that must not wait behind the others.
    pub(crate) urgent: Pipe,
    /// The drops at the socket, as [`Dropped::overflowed`] and [`Dropped::refused`].
    dropped: Arc<[AtomicU64; 2]>,
    /// The refused frames that flushes have reported.
    reported: u64,
}

impl Relayed {
    /// Returns the engine's side, and the relay's.
    pub(crate) fn pair() -> io::Result<[Self; 2]> {
        let ([a, b], [c, d], dropped) =
            (Pipe::pair([BATCH, TO_ENGINE])?, Pipe::pair([BATCH; 2])?, Arc::default());
        Ok([(a, c), (b, d)].map(|(frames, urgent)| Self {
            frames,
            urgent,
            dropped: Arc::clone(&dropped),
            reported: 0,
        }))
    }

    /// Tells the engine how many frames have been `dropped` at the socket.
    pub(crate) fn tell(&self, dropped: Dropped) {
        self.dropped[0].store(dropped.overflowed, Relaxed);
        self.dropped[1].store(dropped.refused, Relaxed);
    }
}

impl Rings for Relayed {
    fn receive(&mut self, intake: &mut Intake) -> usize {
        self.frames.receive(intake)
    }

    fn send(&mut self, pool: &mut Pool, frame: Frame) -> Result<(), Frame> {
        self.frames.send(pool, frame)
    }

    fn send_urgent(&mut self, pool: &mut Pool, frame: Frame) -> Result<(), Frame> {
        self.urgent.send(pool, frame)
    }

    /// The refused frames are of earlier flushes.
    fn flush(&mut self, pool: &mut Pool) -> Flushed {
        let (sent, refused) =
            (self.urgent.flush(pool).sent + self.frames.flush(pool).sent, self.dropped().refused);
        Flushed {
            sent,
            refused: (refused - std::mem::replace(&mut self.reported, refused)) as usize,
        }
    }

    fn has_unsent(&self) -> bool {
        self.frames.has_unsent() || self.urgent.has_unsent()
    }

    fn may_sleep(&mut self) -> bool {
        self.frames.may_sleep() && self.urgent.may_sleep()
    }

    fn dropped(&mut self) -> Dropped {
        let [overflowed, refused] = self.dropped.each_ref().map(|count| count.load(Relaxed));
        Dropped { overflowed, refused }
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        [self.frames.descriptors(), self.urgent.descriptors()].concat()
    }
}
