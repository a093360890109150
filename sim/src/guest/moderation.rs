//! Adaptive interrupt moderation. As with a real NIC, interrupts come at once until there is a bulk transfer.
//!
//! A guest that cannot be interrupted can run ahead, so this also makes such a transfer much quicker to simulate.

use xorfabric_proto::{Rate, Time};

use super::INTERRUPT_LATENCY;

/// A transfer is bulk once it is so many bytes ahead of this rate.
const BULK_BYTES: u64 = 1_000_000;
const BULK_RATE: Rate = Rate::bps(5_000_000_000);

pub(super) struct Moderation {
    gap: Time,
    /// The bytes by which the NIC is ahead of `BULK_RATE`, as of `updated_at`.
    excess: u64,
    updated_at: Time,
    /// The earliest time of the next interrupt.
    pub(super) next_allowed: Time,
}

impl Moderation {
    pub(super) fn new(gap: Time) -> Self {
        Self { gap, excess: 0, updated_at: Time::ZERO, next_allowed: Time::ZERO }
    }

    /// Counts `bytes` that the NIC has sent or received.
    #[inline]
    pub(super) fn count(&mut self, bytes: u64) {
        self.excess += bytes;
    }

    pub(super) fn on_interrupt(&mut self, now: Time) {
        let allowed = BULK_RATE.bytes_in(now - self.updated_at).get();
        self.excess = self.excess.saturating_sub(allowed).min(BULK_BYTES);
        self.updated_at = now;
        if self.excess == BULK_BYTES {
            self.next_allowed = now + self.gap;
        }
    }

    /// Returns the earliest time at which the guest is interrupted for what happens at `time`.
    #[inline]
    pub(super) fn earliest_for(&self, time: Time) -> Time {
        self.next_allowed.max(time + INTERRUPT_LATENCY)
    }
}
