//! A flow at its receiver, which takes packets in any order.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use xorfabric_proto::wire::uet::{Header, SACK_BITS, Sack, Transmission, Wrapped};

use super::scoreboard::LARGEST_SPAN;

#[derive(Default)]
pub(super) struct Receiver {
    /// The first PSN that has not arrived.
    cumulative: u64,
    /// A bit for each packet that has arrived, in words from the one with `cumulative` on.
    arrived: VecDeque<u64>,
    /// One more than the highest PSN that has arrived.
    end: u64,
    /// The number of packets in the flow, once the last has arrived.
    packets: Option<u64>,
    /// The PSNs among which packets have arrived since the last ACK, and the bytes of those packets.
    unreported: Option<RangeInclusive<u64>>,
    unreported_bytes: u64,
    /// Whether a packet has requested an ACK while earlier ones were missing. Their arrival then gets one too.
    owes_ack: bool,
    /// Whether the flow is in the transport's queue of delayed ACKs.
    pub(super) is_delaying: bool,
}

impl Receiver {
    /// Returns the full PSN of `packet`, unless no sender could have sent it.
    #[inline]
    pub(super) fn psn(&self, packet: Transmission) -> Option<u64> {
        packet.psn.near(self.cumulative).filter(|&psn| psn < self.cumulative + LARGEST_SPAN)
    }

    /// Returns the word with the bits of the PSNs from `64 * index` on.
    #[inline]
    fn word(&self, index: u64) -> u64 {
        let at = index.checked_sub(self.cumulative / 64);
        at.map_or(u64::MAX, |at| self.arrived.get(at as usize).copied().unwrap_or(0))
    }

    #[inline]
    pub(super) fn has(&self, psn: u64) -> bool {
        psn < self.cumulative || self.word(psn / 64) >> (psn % 64) & 1 != 0
    }

    #[inline]
    pub(super) fn is_whole(&self) -> bool {
        self.packets == Some(self.cumulative)
    }

    pub(super) fn has_unreported(&self) -> bool {
        self.unreported.is_some()
    }

    /// Notes a new packet of `len` bytes. Returns whether an ACK is due, as one is for each `ack_bytes`.
    #[inline]
    pub(super) fn insert(
        &mut self,
        psn: u64,
        len: u64,
        asks: bool,
        is_last: bool,
        ack_bytes: u64,
    ) -> bool {
        let is_first = self.end == 0;
        self.set(psn);
        if is_last {
            self.packets = Some(psn + 1);
        }
        if self.is_whole() {
            self.arrived = VecDeque::new();
        }
        self.unreported_bytes += len;
        let known = self.unreported.clone().unwrap_or(psn..=psn);
        let range = psn.min(*known.start())..=psn.max(*known.end());
        // A packet that one SACK cannot cover along with the others is reported as the ACK's cause.
        let fits = range.end() - range.start() < SACK_BITS;
        if fits {
            self.unreported = Some(range);
        }
        let has_gap = self.cumulative < self.end;
        let is_owed = self.owes_ack && !has_gap;
        self.owes_ack = (self.owes_ack || asks) && has_gap;
        asks || is_owed || is_first || !fits || self.unreported_bytes >= ack_bytes
    }

    #[inline]
    fn set(&mut self, psn: u64) {
        let at = (psn / 64 - self.cumulative / 64) as usize;
        if at >= self.arrived.len() {
            self.arrived.resize(at + 1, 0);
        }
        self.arrived[at] |= 1 << (psn % 64);
        self.end = self.end.max(psn + 1);
        let mut first = self.cumulative / 64 * 64;
        while self.arrived.pop_front_if(|word| *word == u64::MAX).is_some() {
            first += 64;
        }
        let ones = self.arrived.front().map_or(0, |word| word.trailing_ones());
        self.cumulative = first + u64::from(ones);
    }

    /// Returns the ACK that `packet` causes, or a probe for it. Its SACK covers all that has arrived since the last
    /// ACK, and reaches back as far as it can, in case that one was lost.
    #[inline]
    pub(super) fn ack(&mut self, packet: Option<Transmission>, answers_probe: bool) -> Header {
        self.unreported_bytes = 0;
        let psn = packet.and_then(|packet| self.psn(packet));
        let last = self.unreported.take().map(|range| *range.end()).or(psn).unwrap_or(self.end);
        let base = (last + 1).saturating_sub(SACK_BITS).max(self.cumulative + 1);
        let words = u128::from(self.word(base / 64 + 1)) << 64 | u128::from(self.word(base / 64));
        let bits = (words >> (base % 64)) as u64;
        Header::Ack {
            packet,
            answers_probe,
            is_missing: packet.is_some() && psn.is_none_or(|psn| !self.has(psn)),
            cumulative: Wrapped::of(self.cumulative),
            sack: (bits != 0).then_some(Sack { base: Wrapped::of(base), bits }),
        }
    }
}
