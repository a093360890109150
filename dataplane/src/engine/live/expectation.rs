//! The frames that a router of ours has sent over a veth, and that have not been read yet.

use xorfabric_proto::Time;

/// How long the fabric's clock waits for a frame that the kernel is carrying.
const PATIENCE: Time = Time::millis(5);

#[derive(Default)]
pub(super) struct Expectation {
    frames: usize,
    /// When a read first brought none of them. Sending may have taken long, and does not count.
    since: Option<Time>,
    /// Frames that were waited for in vain, and have not come since.
    missing: usize,
}

impl Expectation {
    #[inline]
    pub(super) fn frames(&self) -> usize {
        self.frames
    }

    pub(super) fn missing(&self) -> usize {
        self.missing
    }

    #[inline]
    pub(super) fn add(&mut self, sent: usize) {
        self.frames += sent;
    }

    /// Notes a read at `wall` that brought so many frames. Only a surplus counts as late ones, or
    /// one that was really lost would make every later burst seem one short.
    #[inline]
    pub(super) fn settle(&mut self, wall: Time, received: usize) {
        self.missing = self.missing.saturating_sub(received.saturating_sub(self.frames));
        self.frames = self.frames.saturating_sub(received);
        if self.frames == 0 || received > 0 {
            self.since = None;
        } else if wall - *self.since.get_or_insert(wall) > PATIENCE {
            self.missing += std::mem::take(&mut self.frames);
            self.since = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_frame_is_waited_for_once_and_a_late_one_is_not_lost() {
        let mut waiting = Expectation::default();
        let mut step = |sent, millis, received| {
            waiting.add(sent);
            waiting.settle(Time::millis(millis), received);
            (waiting.frames(), waiting.missing())
        };
        assert_eq!([step(3, 100, 1), step(0, 101, 0), step(0, 106, 0)], [(2, 0); 3]);
        assert_eq!([step(0, 107, 0), step(4, 108, 4), step(1, 109, 2)], [(0, 2), (0, 2), (0, 1)]);
    }
}
