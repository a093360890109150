//! Bitmap spraying: the oblivious walk, which skips the EVs that have a penalty for congestion.

use xorfabric_proto::random::Rng;

use super::Feedback;
use super::oblivious::Oblivious;

const HIGHEST_PENALTY: u8 = 15;

pub(super) struct Bitmap {
    walk: Oblivious,
    penalties: Vec<u8>,
}

impl Bitmap {
    pub(super) fn new(count: u16) -> Self {
        Self { walk: Oblivious::new(count), penalties: vec![0; count.into()] }
    }

    /// Returns the next EV without a penalty, if there is one. Only the first EV that is skipped pays off a point.
    #[inline]
    pub(super) fn next(&mut self, rng: &mut Rng) -> u16 {
        let first = self.walk.next(rng);
        let Some(rest) = self.penalties[usize::from(first)].checked_sub(1) else { return first };
        self.penalties[usize::from(first)] = rest;
        let mut others = self.penalties.iter().map(|_| self.walk.next(rng));
        others.find(|&ev| self.penalties[usize::from(ev)] == 0).unwrap_or(first)
    }

    #[inline]
    pub(super) fn on_feedback(&mut self, ev: u16, feedback: Feedback) {
        let points = match feedback {
            Feedback::Good => return,
            Feedback::Marked => 1,
            Feedback::Lost => 4,
            Feedback::Timeout => HIGHEST_PENALTY,
        };
        let penalty = &mut self.penalties[usize::from(ev)];
        *penalty = (*penalty + points).min(HIGHEST_PENALTY);
    }
}
