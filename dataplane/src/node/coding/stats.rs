//! What coding has cost, and why there was no more of it.

use serde::{Deserialize, Serialize};

use super::{Decoder, Encoder};
use crate::measure::{Distribution, Recorder};

/// Why a congested queue's first packet left alone. The reasons are in the order in which they are
/// looked for, and each span or path counts by the last that it reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Decline {
    NoPath,
    LastHop,
    BackedUp,
    Probing,
    NoRoom,
    OverBudget,
    NoPartner,
}

/// Packets that left a congested queue alone, by the reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declined {
    /// The link has no way around it. A host's never has.
    pub no_path: u64,
    /// Its host's own link could not have taken more.
    pub last_hop: u64,
    /// Packets were piling up in the decoder's router.
    pub backed_up: u64,
    /// Nothing recent was known of any path.
    pub probing: u64,
    /// All that is reserved on the paths or at the decoder was in use.
    pub no_room: u64,
    /// No path was expected to meet the budget.
    pub over_budget: u64,
    /// No other packet could go with it.
    pub no_partner: u64,
}

impl Declined {
    /// The name and count of every reason.
    pub fn iter(mut self) -> impl Iterator<Item = (&'static str, u64)> {
        self.counts().map(|(name, count)| (name, *count)).into_iter()
    }

    /// In the order of [`Decline`].
    #[inline]
    fn counts(&mut self) -> [(&'static str, &mut u64); 7] {
        [
            ("no_path", &mut self.no_path),
            ("last_hop", &mut self.last_hop),
            ("backed_up", &mut self.backed_up),
            ("probing", &mut self.probing),
            ("no_room", &mut self.no_room),
            ("over_budget", &mut self.over_budget),
            ("no_partner", &mut self.no_partner),
        ]
    }

    #[inline]
    pub(super) fn add(&mut self, reason: Decline) {
        *self.counts()[reason as usize].1 += 1;
    }
}

/// What draining did at the start of a link, or of all links.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EncoderStats {
    /// The sizes of groups or segments.
    pub group_packets: Distribution,
    /// Those that were decoded beyond the next router.
    pub far_groups: u64,
    /// The bytes that links carried beyond what plain packets would have put on them: detours, headers,
    /// padding and spare pieces. Control frames are left out.
    pub extra_byte_hops: i64,
    /// The bytes by which packets were shorter than the longest of their group.
    pub padding_bytes: u64,
    /// Why there were no more groups.
    pub declined: Declined,
}

/// What waited in the decoder of one link. No queue's depth shows it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DecoderStats {
    /// Pieces, and the packets behind them, over time.
    pub held_bytes: Distribution,
    /// For each packet of a group, the time from the arrival of its coded frame to its release. For
    /// each other packet that waited behind one, the time that it did.
    pub added_delay_ns: Distribution,
}

/// Coding in the whole fabric.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CodingStats {
    /// The sums over all links.
    #[serde(flatten)]
    pub encoders: EncoderStats,
    /// As for one decoder, with the samples of all.
    pub added_delay_ns: Distribution,
}

/// The same while more can be added.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CodingSums {
    counts: EncoderStats,
    sizes: Recorder,
    delays: Recorder,
}

impl CodingSums {
    /// Those of all these ports, if there are any.
    pub(crate) fn of<'a>(ports: impl Iterator<Item = (&'a Encoder, &'a Decoder)>) -> Option<Self> {
        let mut ports = ports.peekable();
        ports.peek()?;
        let [sizes, delays] = [(); 2].map(|()| Recorder::coarse());
        let mut sums = Self { counts: EncoderStats::default(), sizes, delays };
        ports.for_each(|(own, far)| sums.add(own.counts, &own.sizes, &far.delays));
        Some(sums)
    }

    pub(crate) fn plus(mut self, other: Self) -> Self {
        self.add(other.counts, &other.sizes, &other.delays);
        self
    }

    fn add(&mut self, counts: EncoderStats, sizes: &Recorder, delays: &Recorder) {
        self.sizes.merge(sizes);
        self.delays.merge(delays);
        // The counts may be what another process claims.
        let sums = &mut self.counts;
        sums.far_groups = sums.far_groups.saturating_add(counts.far_groups);
        sums.extra_byte_hops = sums.extra_byte_hops.saturating_add(counts.extra_byte_hops);
        sums.padding_bytes = sums.padding_bytes.saturating_add(counts.padding_bytes);
        let reasons = sums.declined.counts().into_iter().zip(counts.declined.iter());
        reasons.for_each(|(sum, own)| *sum.1 = sum.1.saturating_add(own.1));
    }

    pub(crate) fn stats(&self) -> CodingStats {
        let encoders = EncoderStats { group_packets: self.sizes.distribution(), ..self.counts };
        CodingStats { encoders, added_delay_ns: self.delays.distribution() }
    }
}
