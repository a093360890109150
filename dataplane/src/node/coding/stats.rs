//! Statistics on what coding has cost, and on why packets were not coded.

use serde::{Deserialize, Serialize};

use super::{Decoder, Encoder};
use crate::measure::{Distribution, Recorder};

/// Why a congested queue's first packet left uncoded. The reasons are in the order in which they are checked, and each
/// span or path counts by the last check that it reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Decline {
    NoPath,
    ShortQueue,
    LastHop,
    Bystanders,
    BackedUp,
    Probing,
    NoRoom,
    OverBudget,
    NoPartner,
}

/// The number of packets that left a congested queue uncoded, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declined {
    /// The link had no decoding path around it. A host's link never has one.
    pub no_path: u64,
    /// The wait in the queue was too short to be worth the wait in a decoder.
    #[serde(default)]
    pub short_queue: u64,
    /// The destination host's own link could not have taken more.
    pub last_hop: u64,
    /// Other traffic would have been delayed, on the decoding paths or behind the decoder.
    #[serde(default)]
    pub bystanders: u64,
    /// Packets were piling up in the decoder's router.
    pub backed_up: u64,
    /// Nothing recent was known of any path.
    pub probing: u64,
    /// All that is reserved on the paths or at the decoder was in use.
    pub no_room: u64,
    /// No path was expected to meet the delay budget.
    pub over_budget: u64,
    /// No other packet could be grouped with the first.
    pub no_partner: u64,
}

impl Declined {
    /// Returns the name and count of every reason.
    pub fn iter(mut self) -> impl Iterator<Item = (&'static str, u64)> {
        self.counts().map(|(name, count)| (name, *count)).into_iter()
    }

    /// Returns the name and counter of every reason, in the order of [`Decline`].
    #[inline]
    fn counts(&mut self) -> [(&'static str, &mut u64); 9] {
        [
            ("no_path", &mut self.no_path),
            ("short_queue", &mut self.short_queue),
            ("last_hop", &mut self.last_hop),
            ("bystanders", &mut self.bystanders),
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

/// The statistics of the encoder of one link, or their sums over all links.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EncoderStats {
    /// The sizes of groups or segments, in packets.
    pub group_packets: Distribution,
    /// The number of groups that were decoded beyond the next router.
    pub far_groups: u64,
    /// The bytes that links carried beyond what plain packets would have put on them: detours, headers,
    /// padding and spare pieces. Control frames are left out.
    pub extra_byte_hops: i64,
    /// The bytes by which packets were shorter than the longest of their group.
    pub padding_bytes: u64,
    /// The packets that left a congested queue uncoded, by reason.
    pub declined: Declined,
}

/// What waited in the decoder of one link. No queue depth includes it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DecoderStats {
    /// The bytes held over time, in pieces and in the packets behind them.
    pub held_bytes: Distribution,
    /// The delay in the decoder, in nanoseconds. For a packet of a group, it runs from the arrival of the coded frame
    /// to the packet's release. For any other packet that waited behind a group, it is that wait.
    pub added_delay_ns: Distribution,
}

/// The coding statistics of the whole fabric.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CodingStats {
    /// The encoder statistics, summed over all links.
    #[serde(flatten)]
    pub encoders: EncoderStats,
    /// The delay in decoders, in nanoseconds: `DecoderStats::added_delay_ns` with the samples of all decoders.
    pub added_delay_ns: Distribution,
}

/// Coding statistics in a form that can still be merged. `stats` turns them into `CodingStats`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CodingSums {
    counts: EncoderStats,
    sizes: Recorder,
    delays: Recorder,
}

impl CodingSums {
    /// Returns the sums over `ports`, or `None` if there are no ports.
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
        // The counts may come from another process, so the sums saturate.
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
