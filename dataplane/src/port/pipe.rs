//! A link between two threads of this process, through rings in memory.
//!
//! Each thread has its own pool, so frames are copied. Those of one flush travel together in one buffer, which then
//! goes back to be used again.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};

use rtrb::{Consumer, Producer, RingBuffer};
use rustix::event::{EventfdFlags, eventfd};

use super::{BATCH, Dropped, Flushed, Intake, Rings};
use crate::pool::{Frame, Pool};

/// Frames, each after two bytes with its length, and one that says whether the journal follows it.
type Buffer = Vec<u8>;

/// What both ends know of one direction.
#[repr(align(128))]
struct Direction {
    /// The number of frames that have been read.
    read: AtomicUsize,
    /// Whether the reader may be asleep, so that the writer must ring the `bell`.
    wants_bell: AtomicBool,
    bell: OwnedFd,
}

/// One end of a pipe.
pub(crate) struct Pipe {
    outward: Arc<Direction>,
    to_peer: Producer<Buffer>,
    emptied: Consumer<Buffer>,
    /// The frames since the last flush, and their number.
    filling: Buffer,
    unflushed: usize,
    /// The number of frames taken so far, how many of them were last known to be read, and how many may be unread.
    written: usize,
    known_read: usize,
    window: usize,

    inward: Arc<Direction>,
    from_peer: Consumer<Buffer>,
    returns: Producer<Buffer>,
    /// Whether this end has asked for the bell, and how many rings it has yet to clear.
    has_asked: bool,
    rings_due: u64,
}

impl Pipe {
    /// Returns both ends. Each may have as many unread frames under way as its entry in `windows` says.
    pub(crate) fn pair(windows: [usize; 2]) -> io::Result<[Self; 2]> {
        let direction = || {
            let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let (read, wants_bell) = Default::default();
            io::Result::Ok(Arc::new(Direction { read, wants_bell, bell }))
        };
        let directions = [direction()?, direction()?];
        // A buffer has at least one frame, so these rings are never full.
        let [(to_1, from_0), (to_0, from_1)] = windows.map(RingBuffer::new);
        let [(back_to_0, emptied_0), (back_to_1, emptied_1)] = windows.map(RingBuffer::new);
        let end = |own: usize, to_peer, emptied, from_peer, returns| Self {
            outward: directions[own].clone(),
            to_peer,
            emptied,
            filling: Buffer::new(),
            unflushed: 0,
            written: 0,
            known_read: 0,
            window: windows[own],
            inward: directions[1 - own].clone(),
            from_peer,
            returns,
            has_asked: false,
            rings_due: 0,
        };
        Ok([end(0, to_1, emptied_0, from_1, back_to_1), end(1, to_0, emptied_1, from_0, back_to_0)])
    }
}

impl Rings for Pipe {
    #[inline]
    fn receive(&mut self, intake: &mut Intake) -> usize {
        let mut count = 0;
        while count < BATCH
            && let Ok(mut buffer) = self.from_peer.pop()
        {
            let mut rest = &buffer[..];
            while let Some((&[len @ .., is_followed], after)) = rest.split_first_chunk::<3>() {
                let (bytes, after) = after.split_at(u16::from_ne_bytes(len).into());
                if let Some(frame) = intake.alloc(bytes.len()) {
                    intake.pool.bytes_mut(&frame).copy_from_slice(bytes);
                    intake.pool.set_followed(&frame, is_followed != 0);
                    intake.push(frame);
                }
                rest = after;
                count += 1;
            }
            buffer.clear();
            // If the writer has enough buffers already, this one is freed.
            let _ = self.returns.push(buffer);
        }
        if count > 0 {
            self.inward.read.fetch_add(count, SeqCst);
        }
        count
    }

    #[inline]
    fn send(&mut self, pool: &mut Pool, frame: Frame) -> Result<(), Frame> {
        if self.written - self.known_read >= self.window {
            self.known_read = self.outward.read.load(SeqCst);
            if self.written - self.known_read >= self.window {
                return Err(frame);
            }
        }
        let bytes = pool.bytes(&frame);
        self.filling.extend_from_slice(&(bytes.len() as u16).to_ne_bytes());
        self.filling.push(pool.is_followed(frame.slot()).into());
        self.filling.extend_from_slice(bytes);
        pool.free(frame);
        self.written += 1;
        self.unflushed += 1;
        Ok(())
    }

    #[inline]
    fn flush(&mut self, _: &mut Pool) -> Flushed {
        if self.unflushed > 0 {
            let next = self.emptied.pop().unwrap_or_default();
            let was_pushed = self.to_peer.push(std::mem::replace(&mut self.filling, next)).is_ok();
            debug_assert!(was_pushed);
            fence(SeqCst);
            if self.outward.wants_bell.load(SeqCst) && self.outward.wants_bell.swap(false, SeqCst) {
                // Only a full counter makes this fail, and then the bell is ringing already.
                let _ = rustix::io::write(&self.outward.bell, &1u64.to_ne_bytes());
            }
        }
        Flushed { sent: std::mem::take(&mut self.unflushed), refused: 0 }
    }

    fn has_unsent(&self) -> bool {
        self.unflushed > 0
    }

    fn may_sleep(&mut self) -> bool {
        let was_answered = !self.inward.wants_bell.swap(true, SeqCst);
        self.rings_due += u64::from(std::mem::replace(&mut self.has_asked, true) && was_answered);
        let mut count = [0; 8];
        if self.rings_due > 0 && rustix::io::read(&self.inward.bell, &mut count).is_ok() {
            // The ring that answers the request above may be among these.
            self.rings_due = self.rings_due.saturating_sub(u64::from_ne_bytes(count));
        }
        fence(SeqCst);
        self.inward.wants_bell.load(SeqCst) && self.from_peer.is_empty()
    }

    fn dropped(&mut self) -> Dropped {
        Dropped::default()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.inward.bell.as_fd()]
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;
    use crate::counters::Drops;

    #[test]
    fn a_reader_that_sleeps_whenever_it_may_gets_every_frame_in_order() {
        const FRAMES: u32 = 20_000;
        let [mut near, mut far] = Pipe::pair([8; 2]).unwrap();
        let writer = std::thread::spawn(move || {
            let mut pool = Pool::new(4, 0, 100).unwrap();
            for number in 0..FRAMES {
                let mut frame =
                    pool.copy_in(&number.to_be_bytes().repeat(4 + number as usize % 9)).unwrap();
                while let Err(back) = near.send(&mut pool, frame) {
                    frame = back;
                    near.flush(&mut pool);
                    std::thread::yield_now();
                }
            }
            near.flush(&mut pool);
        });
        let (mut pool, mut drops, mut next) =
            (Pool::new(256, 0, 100).unwrap(), Drops::default(), 0u32);
        while next < FRAMES {
            if far.may_sleep() {
                let timeout = Timespec { tv_sec: 60, tv_nsec: 0 };
                assert_eq!(
                    poll(&mut [PollFd::new(&far.inward.bell, PollFlags::IN)], Some(&timeout)),
                    Ok(1)
                );
            }
            let mut intake = Intake::new(&mut pool, &mut drops, 100, 0);
            far.receive(&mut intake);
            let mut frames = intake.finish().unwrap_or_default();
            while let Some(frame) = frames.pop(&pool) {
                assert_eq!(pool.bytes(&frame), next.to_be_bytes().repeat(4 + next as usize % 9));
                pool.free(frame);
                next += 1;
            }
        }
        writer.join().unwrap();
    }
}
