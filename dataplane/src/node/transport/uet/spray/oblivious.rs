//! Oblivious spraying: a walk over all EVs, in a new order each time.

use xorfabric_proto::random::Rng;

pub(super) struct Oblivious {
    /// The number of EVs, which is a power of two.
    count: u16,
    step: u16,
    key: u16,
}

impl Oblivious {
    pub(super) fn new(count: u16) -> Self {
        Self { count, step: 0, key: 0 }
    }

    #[inline]
    pub(super) fn next(&mut self, rng: &mut Rng) -> u16 {
        if self.step == 0 {
            self.key = rng.below(self.count.into()) as u16;
        }
        let ev = self.step ^ self.key;
        self.step = (self.step + 1) & (self.count - 1);
        ev
    }
}
