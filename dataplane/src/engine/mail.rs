//! Frames on their way from one shard of a simulation to another. Each shard has a pool of its own, so they are copied.

use xorfabric_proto::Time;

use super::wires::End;
use crate::node::Env;
use crate::pool::{Batch, Shape};

/// Copies of frames for one shard, in the order in which they were sent.
pub struct Mail {
    letters: Vec<Letter>,
    /// The stored bytes of all frames.
    bytes: Vec<u8>,
    earliest: Time,
}

/// One frame, and when and where it arrives.
pub(super) struct Letter {
    pub(super) at: Time,
    pub(super) to: End,
    pub(super) shape: Shape,
    pub(super) ends_batch: bool,
}

impl Default for Mail {
    fn default() -> Self {
        Self { letters: Vec::new(), bytes: Vec::new(), earliest: Time::NEVER }
    }
}

impl Mail {
    /// Returns when the first frame arrives, or never if there is none.
    pub fn earliest(&self) -> Time {
        self.earliest
    }

    /// Takes `frames` out of their shard. They arrive `at` this time.
    #[inline]
    pub(super) fn post(&mut self, env: &mut Env, at: Time, to: End, mut frames: Batch) {
        self.earliest = self.earliest.min(at);
        while let Some(frame) = frames.pop(&env.pool) {
            self.bytes.extend_from_slice(env.pool.stored(&frame));
            self.letters.push(Letter {
                at,
                to,
                shape: env.pool.shape(&frame),
                ends_batch: frames.is_empty(),
            });
            env.pool.free(frame);
        }
    }

    /// Removes all frames, and calls `take` with each and its stored bytes.
    #[inline]
    pub(super) fn drain(&mut self, mut take: impl FnMut(&Letter, &[u8])) {
        let mut bytes = &self.bytes[..];
        for letter in self.letters.drain(..) {
            let stored;
            (stored, bytes) = bytes.split_at(letter.shape.stored());
            take(&letter, stored);
        }
        self.bytes.clear();
        self.earliest = Time::NEVER;
    }
}
