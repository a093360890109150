//! Copies of the frames on one link, handed to another thread without a lock.
//!
//! AF_XDP takes frames before the kernel's own capture can see them, so the engine has its own.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use rtrb::{Consumer, Producer, RingBuffer};
use xorfabric_proto::Time;

const RING_BYTES: usize = 16 << 20;
/// The bytes before each frame in a ring, which hold the frame's time and length.
const HEADER_LEN: usize = size_of::<u64>() + size_of::<u16>();

/// The engine's end of a [`Capture`]. It copies the frames that arrive at one end of the link.
pub struct Tap {
    ring: Producer<u8>,
    missed: Arc<AtomicU64>,
}

/// The reader's end of the capture of a link. Dropping it ends the capture.
pub struct Capture {
    /// The ring of each tap, and the start of a frame that was read from it in part.
    rings: Vec<(Consumer<u8>, Vec<u8>)>,
    missed: Arc<AtomicU64>,
    /// When the fabric's clock read zero.
    epoch: SystemTime,
}

impl Tap {
    /// Copies a frame. A slow reader misses frames; it never slows the engine.
    pub fn observe(&mut self, now: Time, frame: &[u8]) {
        let parts = [&now.as_nanos().to_ne_bytes()[..], &(frame.len() as u16).to_ne_bytes(), frame];
        let fits = self.ring.slots() >= HEADER_LEN + frame.len();
        if !(fits && parts.iter().all(|part| self.ring.write_all(part).is_ok())) {
            self.miss(1);
        }
    }

    /// Counts this number of `frames` as missed.
    pub fn miss(&self, frames: u64) {
        self.missed.fetch_add(frames, Ordering::Relaxed);
    }

    /// Returns whether the capture still exists.
    pub fn has_reader(&self) -> bool {
        !self.ring.is_abandoned()
    }
}

impl Capture {
    /// Returns a capture without taps, for a fabric whose clock read zero at `epoch`.
    pub fn new(epoch: SystemTime) -> Self {
        Self { rings: Vec::new(), missed: Arc::default(), epoch }
    }

    /// Returns the number of frames that were left out since the last call.
    pub fn take_missed(&self) -> u64 {
        self.missed.swap(0, Ordering::Relaxed)
    }

    /// Returns one more tap, whose frames the capture merges with those of the others.
    pub fn tap(&mut self) -> Tap {
        let (ring, consumer) = RingBuffer::new(RING_BYTES);
        self.rings.push((consumer, Vec::new()));
        Tap { ring, missed: self.missed.clone() }
    }

    /// Calls `seen` with the time and the bytes of each frame that has arrived since the last call.
    pub fn drain(&mut self, mut seen: impl FnMut(SystemTime, &[u8])) {
        // All rings are measured first, so that few frames can arrive in between and be passed on out of order.
        let waiting: Vec<_> = self.rings.iter().map(|(ring, _)| ring.slots() as u64).collect();
        for ((ring, unread), waiting) in self.rings.iter_mut().zip(waiting) {
            // Reading only what is there cannot fail.
            let _ = Read::take(ring, waiting).read_to_end(unread);
        }
        let (mut frames, mut left) = (Vec::new(), Vec::new());
        for (_, unread) in &self.rings {
            let mut rest = &unread[..];
            while let Some((time, after)) = rest.split_first_chunk()
                && let Some((len, after)) = after.split_first_chunk()
                && let Some((frame, after)) =
                    after.split_at_checked(u16::from_ne_bytes(*len).into())
            {
                frames.push((u64::from_ne_bytes(*time), frame));
                rest = after;
            }
            left.push(rest.len());
        }
        frames.sort_by_key(|&(time, _)| time);
        for (time, frame) in frames {
            seen(self.epoch + Duration::from_nanos(time), frame);
        }
        for ((_, unread), left) in self.rings.iter_mut().zip(left) {
            unread.drain(..unread.len() - left);
        }
    }

    /// Returns the number of frames that were left out because the reader was too slow.
    pub fn missed(&self) -> u64 {
        self.missed.load(Ordering::Relaxed)
    }
}
