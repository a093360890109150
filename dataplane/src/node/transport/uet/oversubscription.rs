//! RCCC on an oversubscribed fabric, where a receiver's own link is not the bottleneck. The receiver lowers the rate
//! of its pulls for the marks and the trims that packets bring from before the last hop.

use xorfabric_proto::Time;
use xorfabric_proto::random::Rng;

use crate::node::transport::Packet;

/// The mean share of marked packets above which the rate falls.
const TARGET_MARKS: f64 = 0.3;
/// The share of the link that is added in a period without congestion.
const STEP: f64 = 0.01;
/// The least share is this much of what the fabric carries for each host when all send.
const LEAST_USE: f64 = 0.9;
/// After this many periods without a packet the share has long been 1.
const LONGEST_IDLE: usize = 16;

/// The packets of one period.
#[derive(Default)]
struct Counts {
    all: u32,
    whole: u32,
    marked: u32,
    trimmed_early: u32,
}

pub(super) struct Oversubscription {
    base_rtt: Time,
    rng: Rng,
    period_end: Time,
    counts: Counts,
    mean_marks: f64,
    /// The periods in a row in which the share has risen.
    rises: u32,
    share: f64,
    least_share: f64,
}

impl Oversubscription {
    /// Returns the state for a fabric that is oversubscribed by this `ratio`.
    pub(super) fn new(ratio: f64, base_rtt: Time, rng: Rng) -> Self {
        let counts = Counts::default();
        Self {
            base_rtt,
            rng,
            period_end: Time::ZERO,
            counts,
            mean_marks: 0.0,
            rises: 0,
            share: 1.0,
            least_share: (LEAST_USE / ratio).max(STEP),
        }
    }

    /// Returns the share of its usual rate at which the receiver grants credit `now`.
    pub(super) fn share(&mut self, now: Time) -> f64 {
        self.catch_up(now);
        self.share
    }

    /// Ends the periods that are over.
    #[inline]
    fn catch_up(&mut self, now: Time) {
        for _ in 0..LONGEST_IDLE {
            if now < self.period_end {
                break;
            }
            self.end_period();
            // Periods of 1.5 RTTs, give or take a quarter, keep receivers out of step.
            let rtts = 1.5 * (0.75 + self.rng.fraction() / 2.0);
            self.period_end += Time::nanos((self.base_rtt.as_nanos() as f64 * rtts) as u64);
        }
        self.period_end = self.period_end.max(now);
    }

    /// Counts a data packet, whole or trimmed.
    #[inline]
    pub(super) fn on_packet(&mut self, now: Time, packet: &Packet) {
        self.catch_up(now);
        self.counts.all += 1;
        if packet.is_trimmed {
            self.counts.trimmed_early += u32::from(!packet.is_last_hop);
        } else {
            self.counts.whole += 1;
            self.counts.marked += u32::from(packet.is_marked);
        }
    }

    fn end_period(&mut self) {
        let Counts { all, whole, marked, trimmed_early } = std::mem::take(&mut self.counts);
        let ratio = |part: u32, of: u32| f64::from(part) / f64::from(of.max(1));
        self.mean_marks = (self.mean_marks + ratio(marked, whole)) / 2.0;
        let excess = (self.mean_marks - TARGET_MARKS).max(0.0);
        if trimmed_early > 0 || excess > 0.0 {
            self.share = (self.share - ratio(trimmed_early, all)) * (1.0 - excess / 2.0);
            self.rises = 0;
        } else {
            self.share += STEP * if marked == 0 { f64::from(1 << self.rises) } else { 1.0 };
            self.rises = (self.rises + 1).min(8);
        }
        self.share = self.share.clamp(self.least_share, 1.0);
    }
}
