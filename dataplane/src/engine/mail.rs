//! Frames on their way from one shard of a simulation to another. Each shard has a pool of its own, so they are copied.

use xorfabric_proto::Time;

use super::shard::{End, Shard};
use crate::counters::DropReason;
use crate::node::Env;
use crate::pool::{Batch, Queue, Shape};

/// Copies of frames for one shard, in the order in which they were sent.
pub struct Mail {
    letters: Vec<Letter>,
    /// The stored bytes of all frames.
    bytes: Vec<u8>,
    earliest: Time,
}

struct Letter {
    at: Time,
    to: End,
    shape: Shape,

    ends_batch: bool,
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
}

impl Shard {
    /// Returns the mail that this shard has sent to each shard.
    pub fn outboxes(&mut self) -> &mut [Mail] {
        &mut self.outboxes
    }

    /// Empties `mail` onto the links that lead to this shard's nodes.
    pub fn deliver(&mut self, mail: &mut Mail) {
        let (mut bytes, mut batch) = (&mail.bytes[..], Queue::default());
        for Letter { at, to, shape, ends_batch } in mail.letters.drain(..) {
            let Env { pool, counters, .. } = &mut self.env;
            let stored;
            (stored, bytes) = bytes.split_at(shape.stored());
            if let Some(frame) = pool.alloc_copy(shape, stored) {
                batch.push(pool, frame);
            } else {
                counters.drops[DropReason::Pool] += 1;
            }
            if ends_batch && !batch.is_empty() {
                self.send_to(to, at, std::mem::take(&mut batch).into_batch());
            }
        }
        mail.bytes.clear();
        mail.earliest = Time::NEVER;
    }
}
