//! Seeded randomness that gives the same values on every machine.

use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{Rng as _, SeedableRng};

/// Hashes `value` into `state` with the finaliser of SplitMix64.
#[inline]
pub const fn mix(state: u64, value: u64) -> u64 {
    let mut x = (state ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Maps a well-mixed `hash` evenly onto `0..count`.
#[inline]
pub const fn reduce(hash: u64, count: u64) -> u64 {
    ((hash as u128 * count as u128) >> 64) as u64
}

/// One stream of random numbers.
#[derive(Clone, Debug)]
pub struct Rng(Xoshiro256PlusPlus);

impl Rng {
    /// Returns the stream for one `purpose` and `index` under a scenario's `seed`. Each user of randomness has its own
    /// stream, so that a change to one user leaves the draws of the others as they were.
    pub fn new(seed: u64, purpose: &str, index: u64) -> Self {
        let named = purpose.bytes().fold(mix(0, seed), |state, byte| mix(state, byte.into()));
        Self(Xoshiro256PlusPlus::seed_from_u64(mix(mix(named, u64::MAX), index)))
    }

    /// Returns a uniformly random number in `0..count`.
    #[inline]
    pub fn below(&mut self, count: u64) -> u64 {
        reduce(self.0.next_u64(), count)
    }

    /// Returns a uniformly random number from 0 up to, but not including, 1.
    #[inline]
    pub fn fraction(&mut self) -> f64 {
        (self.0.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }
}
