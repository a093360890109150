//! The stalls of a live run, and which packets they disturbed.
//!
//! Packets that were due during a stall enter the fabric together when it ends. That burst fills queues and can set
//! off pauses, rate cuts and coding, so later packets are slow too, although nothing handled them late.

use std::collections::VecDeque;

use xorfabric_dataplane::Stall;
use xorfabric_proto::Time;

/// A stall disturbs the fabric for at least this multiple of its delay after it has ended.
pub(super) const SHORT_RECOVERY: u64 = 4;
/// The multiple of a stall's delay that recovery is assumed to take, where it cannot be measured or trusted.
pub(super) const LONG_RECOVERY: u64 = 16;
/// After this multiple of its delay, no queue is blamed on a stall. A link at 99% load takes as long to recover.
const LONGEST_RECOVERY: u64 = 100;
/// A stall can lengthen a packet's wait by up to this multiple of its delay. A longer wait is real congestion.
pub(super) const AMPLIFICATION: u64 = 8;
/// The number of undisturbed packets before a stall whose mean wait is the usual wait.
const PACKETS_BEFORE: usize = 32;
/// The number of packets whose mean wait must be back at the usual wait for the fabric to have recovered.
const PACKETS_AFTER: usize = 8;
/// A wait is also usual if it is near the traffic's lowest, which is the quantile 1/`LOWEST_PART` of its mean waits.
const LOWEST_PART: usize = 50;

/// One packet that was followed through the fabric.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Passage {
    /// When the packet was due at its source.
    pub(crate) due: Time,
    /// When the packet entered its adapter, on the fabric's clock.
    pub(crate) entered: Time,
    /// The latency that was measured.
    pub(crate) latency: Time,
    /// The part of the latency that the packet spent in the fabric's queues, links and decoders.
    pub(crate) in_fabric: Time,
    /// The part of `in_fabric` that the packet waited, and was not on a wire.
    pub(crate) waited: Time,
}

/// Stalls in the order of their starts. None overlaps another.
#[derive(Clone, Debug)]
pub(crate) struct Stalls {
    all: Vec<Stall>,
    /// The least delay that counts as a stall in this fabric.
    shortest: Time,
}

impl Stalls {
    /// Joins the stalls of all threads, and leaves out those with a delay below `shortest`.
    pub(crate) fn new(mut all: Vec<Stall>, shortest: Time) -> Self {
        all.retain(|stall| stall.delay >= shortest);
        all.sort_by_key(|stall| stall.start);
        all.dedup_by(|next, last| {
            let overlaps = next.start <= last.end;
            if overlaps {
                last.end = last.end.max(next.end);
                last.delay = last.delay.max(next.delay);
            }
            overlaps
        });
        Self { all, shortest }
    }

    /// Forgets all stalls.
    pub(super) fn clear(&mut self) {
        self.all.clear();
    }

    /// Adds the stalls that only packets show: the kernel can hold a frame while all our threads are on time.
    pub(super) fn with_late_entries<'a>(
        mut self,
        traffics: impl Iterator<Item = &'a Vec<Passage>>,
    ) -> Self {
        let mut passages: Vec<_> = traffics.flatten().collect();
        passages.sort_by_key(|passage| passage.due);
        // No packet enters before it is due, so one that seems to shows how far the fabric's clock has slipped.
        let mut slipped = Time::ZERO;
        for passage in passages {
            slipped = slipped.max(passage.due - passage.entered);
            let mut stall = Stall::default();
            stall.start = passage.due;
            stall.end = passage.entered + slipped;
            stall.delay = stall.end - stall.start;
            self.all.push(stall);
        }
        Self::new(self.all, self.shortest)
    }

    /// Returns the stalls as a fabric's clock may have seen them, if it fell behind by `slipped` during the run.
    pub(super) fn on_slipped_clock(&self, slipped: Time) -> Self {
        let mut all = self.all.clone();
        all.iter_mut().for_each(|stall| stall.start = stall.start - slipped);
        Self::new(all, self.shortest)
    }

    /// Returns the share of the time in `window` that was disturbed by stalls of at least this `delay`, if the
    /// fabric took the multiple `recovery` of each stall's delay to recover.
    pub(super) fn disturbed_share(
        &self,
        window: &std::ops::Range<Time>,
        delay: Time,
        recovery: u64,
    ) -> f64 {
        let mut disturbed = Time::ZERO;
        let mut until = window.start;
        for stall in self.all.iter().filter(|stall| stall.delay >= delay) {
            let end = (stall.end + stall.delay * recovery).min(window.end);
            disturbed += end - stall.start.max(until);
            until = until.max(end);
        }
        disturbed.as_secs() / (window.end - window.start).as_secs().max(1e-9)
    }

    /// Returns a function from a flow's start and end to the most that the stalls can have delayed the flow.
    pub(super) fn delay_of_flows(&self) -> impl Fn(Time, Time) -> Time {
        let mut stalled_before = vec![Time::ZERO];
        let mut recovered_at = Vec::<Time>::new();
        for (at, stall) in self.all.iter().enumerate() {
            stalled_before.push(stalled_before[at] + (stall.end - stall.start));
            let earlier = recovered_at.last().copied().unwrap_or_default();
            recovered_at.push(earlier.max(stall.end + stall.delay * SHORT_RECOVERY));
        }
        move |start, end| {
            let first = recovered_at.partition_point(|&time| time < start);
            let last = self.all.partition_point(|stall| stall.start <= end);
            stalled_before[last] - stalled_before[first]
        }
    }

    /// Returns for each of one traffic's `passages`, which are sorted by due time, whether it was disturbed. A
    /// disturbance lasts from the start of a stall for the multiple `recovery` of its delay, and then until packets
    /// wait no longer than they did before it.
    pub(super) fn disturbed(&self, passages: &[Passage], recovery: u64) -> Vec<bool> {
        // A run may begin with a stall, and so have no wait before it to compare with.
        let lowest = lowest_wait(passages);
        let always_usual = lowest + lowest / 4;
        let mut coming = self.all.iter().peekable();
        // The stalls from which the traffic has not yet recovered.
        let mut recent = Vec::<&Stall>::new();
        let mut at_least_until = Time::ZERO;
        let mut usual_waits = VecDeque::with_capacity(PACKETS_BEFORE);
        let mut disturbed = Vec::with_capacity(passages.len());
        for (at, passage) in passages.iter().enumerate() {
            while let Some(stall) = coming.next_if(|stall| stall.start <= passage.due) {
                at_least_until = at_least_until.max(stall.end + stall.delay * recovery);
                recent.push(stall);
            }
            if !recent.is_empty() && passage.due >= at_least_until {
                recent.retain(|stall| passage.due < stall.end + stall.delay * LONGEST_RECOVERY);
                let longest = recent.iter().map(|stall| stall.delay).max().unwrap_or_default();
                let next = passages[at..].iter().take(PACKETS_AFTER).map(|next| next.waited);
                let excess = mean(next) - mean(usual_waits.iter().copied()).max(always_usual);
                if excess <= self.shortest / 4 || excess > longest * AMPLIFICATION {
                    recent.clear();
                }
            }
            if recent.is_empty() {
                if usual_waits.len() == PACKETS_BEFORE {
                    usual_waits.pop_front();
                }
                usual_waits.push_back(passage.waited);
            }
            disturbed.push(!recent.is_empty());
        }
        disturbed
    }
}

/// Returns the mean wait that a traffic has at its best times, leaving aside a few lucky packets.
fn lowest_wait(passages: &[Passage]) -> Time {
    let mean_wait = |block: &[Passage]| mean(block.iter().map(|passage| passage.waited));
    let mut means: Vec<_> = passages.chunks(PACKETS_AFTER).map(mean_wait).collect();
    means.sort();
    means.get(means.len() / LOWEST_PART).copied().unwrap_or_default()
}

fn mean(times: impl ExactSizeIterator<Item = Time>) -> Time {
    let count = times.len().max(1) as u64;
    times.fold(Time::ZERO, |sum, time| sum + time) / count
}
