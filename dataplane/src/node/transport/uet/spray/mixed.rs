//! Mixed spraying: each EV whose packet met no congestion is used once more, and a bitmap supplies the rest.

use std::collections::VecDeque;

use xorfabric_proto::random::Rng;

use super::Feedback;
use super::bitmap::Bitmap;

pub(super) struct Mixed {
    good: VecDeque<u16>,
    bitmap: Bitmap,
}

impl Mixed {
    pub(super) fn new(count: u16) -> Self {
        Self { good: VecDeque::new(), bitmap: Bitmap::new(count) }
    }

    #[inline]
    pub(super) fn next(&mut self, rng: &mut Rng) -> u16 {
        self.good.pop_front().unwrap_or_else(|| self.bitmap.next(rng))
    }

    #[inline]
    pub(super) fn on_feedback(&mut self, ev: u16, feedback: Feedback) {
        if feedback == Feedback::Good {
            self.good.push_back(ev);
        }
        self.bitmap.on_feedback(ev, feedback);
    }
}
