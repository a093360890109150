//! REPS, recycled entropy packet spraying (Bonato et al., 2024): a packet takes an EV that has just met no congestion,
//! or else a random one. A timeout suggests a failed link, and stops the random choices for a while.

use std::collections::VecDeque;

use xorfabric_proto::Time;
use xorfabric_proto::random::Rng;

use super::Feedback;

/// The number of good EVs that are remembered.
const REMEMBERED: usize = 8;
/// The base RTTs for which a timeout freezes the EVs: 10 ms at an RTT of 14 µs.
const FROZEN_RTTS: u64 = 700;
/// The packets that get random EVs after a freeze.
const EXPLORING_PACKETS: u8 = 16;

pub(super) struct Reps {
    count: u16,
    /// The latest good EVs, oldest first. The last `unused` of them have not been used again.
    good: VecDeque<u16>,
    unused: usize,
    freeze: Time,
    frozen_until: Option<Time>,
    exploring: u8,
}

impl Reps {
    pub(super) fn new(count: u16, base_rtt: Time) -> Self {
        Self {
            count,
            good: VecDeque::with_capacity(REMEMBERED),
            unused: 0,
            freeze: base_rtt * FROZEN_RTTS,
            frozen_until: None,
            exploring: 0,
        }
    }

    #[inline]
    pub(super) fn next(&mut self, rng: &mut Rng) -> u16 {
        if self.exploring > 0 {
            self.exploring -= 1;
        } else if self.unused > 0 {
            self.unused -= 1;
            return self.good[self.good.len() - 1 - self.unused];
        } else if self.frozen_until.is_some()
            && let Some(&oldest) = self.good.front()
        {
            self.good.rotate_left(1);
            return oldest;
        }
        rng.below(self.count.into()) as u16
    }

    #[inline]
    pub(super) fn on_feedback(&mut self, now: Time, ev: u16, feedback: Feedback) {
        if self.frozen_until.take_if(|until| now > *until).is_some() {
            self.good.clear();
            self.unused = 0;
            self.exploring = EXPLORING_PACKETS;
        }
        if feedback == Feedback::Good {
            if self.good.len() == REMEMBERED {
                self.good.pop_front();
            }
            self.good.push_back(ev);
            self.unused = (self.unused + 1).min(REMEMBERED);
        } else if feedback == Feedback::Timeout {
            self.good.retain(|&other| other != ev);
            self.unused = 0;
            if self.exploring == 0 {
                self.frozen_until.get_or_insert(now + self.freeze);
            }
        }
    }
}
