//! The frames that a router of ours has sent over a veth, and that have not been read yet.

use xorfabric_proto::Time;

/// How long the fabric's clock waits for a frame that the kernel is carrying.
const PATIENCE: Time = Time::millis(5);
/// The number of timeouts in a row after which the link is taken to have failed, and the clock waits no more.
const MOST_WAITS: u8 = 2;

#[derive(Default)]
pub(super) struct Expectation {
    frames: usize,
    /// When a read first brought none of the expected frames. Sending may have taken long, and does not count.
    since: Option<Time>,
    /// The number of frames whose wait timed out, and that have not come since.
    missing: usize,
    /// The number of timeouts since the last frame came. `unanswered` counts the frames that went missing or were
    /// refused in that time.
    vain_waits: u8,
    unanswered: usize,
}

impl Expectation {
    #[inline]
    pub(super) fn frames(&self) -> usize {
        self.frames
    }

    /// Returns whether the last frame that was sent has come.
    pub(super) fn is_met(&self) -> bool {
        self.frames + self.unanswered == 0 && self.vain_waits == 0
    }

    pub(super) fn missing(&self) -> usize {
        self.missing
    }

    #[inline]
    pub(super) fn add(&mut self, sent: usize) {
        self.frames += sent;
    }

    /// Notes frames that the other end's interface did not take.
    #[inline]
    pub(super) fn add_refused(&mut self, refused: usize) {
        self.unanswered += refused;
    }

    /// Stops waiting, and returns the number of frames that have failed to come since the last one that did.
    pub(super) fn write_off(&mut self) -> usize {
        self.give_up();
        self.vain_waits = MOST_WAITS;
        std::mem::take(&mut self.unanswered)
    }

    fn give_up(&mut self) {
        let frames = std::mem::take(&mut self.frames);
        (self.missing, self.unanswered, self.since) =
            (self.missing + frames, self.unanswered + frames, None);
    }

    /// Notes a read at `wall` that brought `received` frames. Only a surplus counts as late frames, or a frame that was
    /// really lost would make every later burst seem one short.
    #[inline]
    pub(super) fn settle(&mut self, wall: Time, received: usize) {
        self.missing = self.missing.saturating_sub(received.saturating_sub(self.frames));
        self.frames = self.frames.saturating_sub(received);
        if received > 0 {
            (self.since, self.vain_waits, self.unanswered) = (None, 0, 0);
        } else if self.frames == 0 || self.vain_waits == MOST_WAITS {
            self.give_up();
        } else if wall - *self.since.get_or_insert(wall) > PATIENCE {
            self.vain_waits += 1;
            self.give_up();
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

    #[test]
    fn a_link_that_loses_everything_holds_the_clock_only_twice() {
        let mut waiting = Expectation::default();
        let mut held = |millis, received| {
            waiting.add(1);
            waiting.settle(Time::millis(millis), received);
            waiting.frames() > 0
        };
        let silent = [0, 6, 7, 13, 14, 15].map(|millis| held(millis, 0));
        assert_eq!(silent, [true, false, true, false, false, false]);
        assert_eq!([held(16, 1), held(17, 0)], [false, true]);
        assert_eq!((waiting.write_off(), waiting.missing()), (1, 7));
    }
}
