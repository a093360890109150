//! When a queue is long enough, and has stood for long enough, for draining to pay.
//!
//! A group waits in the decoder for its slowest piece, and so does all behind it. A queue that would soon be gone by
//! itself costs less than that. Once draining has begun, the packets wait there anyway, so it goes on down to the
//! threshold.

use xorfabric_proto::spans::STANDING;
use xorfabric_proto::{Lane, Time};

/// A queue that has been drained counts as standing until about this many frames have left it short.
const PROVEN: u16 = 2048;
/// Draining has ended when no group has been made for this many times `retry`.
const LULL: u64 = 4;

#[derive(Default)]
pub(super) struct Onset {
    /// The bytes above which a queue is long.
    pub(super) bytes: u64,
    /// For each lane, the frames that have left a long queue, less those that have left a short one.
    scores: [u16; Lane::COUNT],
    draining_until: Time,
}

impl Onset {
    /// Notes that a frame leaves a short queue of `lane`.
    #[inline]
    pub(super) fn note_short(&mut self, lane: Lane) {
        self.scores[lane.index()] = self.scores[lane.index()].saturating_sub(1);
    }

    /// Notes that a frame leaves a queue of so many `bytes`, above the threshold. Returns whether that is to be drained.
    #[inline]
    pub(super) fn is_reached(&mut self, now: Time, lane: Lane, bytes: u64) -> bool {
        let (score, is_long) = (&mut self.scores[lane.index()], bytes > self.bytes);
        match is_long {
            true => *score += u16::from(*score < 2 * STANDING),
            false => *score = score.saturating_sub(1),
        }
        now < self.draining_until || is_long && *score > STANDING
    }

    #[inline]
    pub(super) fn note_group(&mut self, now: Time, lane: Lane, retry: Time) {
        self.scores[lane.index()] = PROVEN;
        self.draining_until = now + retry * LULL;
    }
}
