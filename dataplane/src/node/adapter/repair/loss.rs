//! How much a path loses, and how many repair packets that calls for.

use xorfabric_proto::Time;
use xorfabric_proto::wire::repair::{MAX_PACKETS, MAX_ROWS, SEQUENCES};

/// The share of lost packets that may stay lost.
const UNREPAIRED: f64 = 0.04;
/// A path that loses less than one packet in this many counts as clean.
const CLEAN: u64 = 10_000;
/// When the loss estimate covers this many packets, its counts are halved, so that older packets weigh less.
const MEMORY: u64 = 4096;
/// A path starts as if it had carried this many packets, so that an early loss is no large share.
const PRIOR: u64 = 64;
/// The fixed-point value of one lost packet. Losses are counted in fractions so that they can decay.
const ONE: u64 = 256;
/// A loss report may itself be lost. It is repeated after this many packets if the source's packets show that it has
/// not arrived, and otherwise after [`MEMORY`] / 4.
const REPEAT_AFTER: u64 = 32;
/// A gap of more than this many packets is an outage, which no repair would have bridged. It is not counted as loss.
const LONGEST_GAP: u16 = MAX_ROWS as u16;

/// A path counts as congested once the packets that met a nearly full buffer outnumber the others by this many. It
/// stays congested until the others have made up that lead.
const CONGESTED_PACKETS: u8 = 16;

/// The destination's position in one flow's sequence numbers. Each flow has its own, because flows take different paths
/// and overtake each other.
#[derive(Clone, Copy)]
pub(super) struct Sequence {
    expected: u16,
    /// The number of consecutive packets that have seemed to be late.
    late: u16,
}

impl Sequence {
    /// Returns the state of a flow just after the packet with this sequence `number`.
    pub(super) fn after(number: u16) -> Self {
        Self { expected: number + 1, late: 0 }
    }
}

/// The destination's estimate of one source's loss rate, from the sequence gaps in that source's flows.
pub(super) struct Meter {
    sent: u64,
    lost: u64,
    /// The packets that have met a nearly full buffer, less those that have not, up to [`CONGESTED_PACKETS`].
    congestion: u8,
    is_congested: bool,
    reported: u16,
    /// The number of packets since the last report. `allowed_at` is when the next report may be sent.
    unreported: u64,
    allowed_at: Time,
}

impl Default for Meter {
    fn default() -> Self {
        Self {
            sent: PRIOR,
            lost: 0,
            congestion: 0,
            is_congested: false,
            reported: 0,
            unreported: 0,
            allowed_at: Time::ZERO,
        }
    }
}

impl Meter {
    /// Notes whether a host's packet has met a nearly full buffer. Call it before [`Self::count`].
    pub(super) fn note_congestion(&mut self, has_met: bool) {
        self.congestion = match has_met {
            true => (self.congestion + 1).min(CONGESTED_PACKETS),
            false => self.congestion.saturating_sub(1),
        };
        self.is_congested =
            self.congestion == CONGESTED_PACKETS || self.is_congested && self.congestion > 0;
    }

    pub(super) fn count(&mut self, flow: &mut Sequence, number: u16) {
        let gap = number.wrapping_sub(flow.expected) % SEQUENCES;
        self.unreported += 1;
        // A source that has forgotten a flow starts it again from 0.
        if gap >= SEQUENCES / 2 && flow.late < LONGEST_GAP && number != 0 {
            // This packet was overtaken, and has been counted as lost.
            (flow.late, self.lost) = (flow.late + 1, self.lost.saturating_sub(ONE));
            return;
        }
        let lost = if gap <= LONGEST_GAP { u64::from(gap) } else { 0 };
        *flow = Sequence::after(number);
        if self.congestion > 0 {
            // A full buffer may have dropped the missing packets, and repair packets would only make it drop more.
            return;
        }
        (self.sent, self.lost) = (self.sent + lost + 1, self.lost + lost * ONE);
        if self.sent >= MEMORY {
            (self.sent, self.lost) = (self.sent / 2, self.lost / 2);
        }
    }

    /// Returns the loss rate in 65,536ths, if a report is due now. The next report then waits for `interval`.
    /// `was_protected` says whether the source's last packet was protected by FEC.
    pub(super) fn report(&mut self, now: Time, interval: Time, was_protected: bool) -> Option<u16> {
        let is_clean = self.is_congested || self.lost * CLEAN < self.sent * ONE;
        let loss = if is_clean {
            0
        } else {
            ((self.lost << 16) / ONE / self.sent).min(u16::MAX.into()) as u16
        };
        let has_changed = loss.abs_diff(self.reported) > self.reported / 4;
        let repeat_after = match was_protected {
            _ if was_protected == is_clean => REPEAT_AFTER,
            true => MEMORY / 4,
            false => u64::MAX,
        };
        (now >= self.allowed_at && (has_changed || self.unreported >= repeat_after)).then(|| {
            (self.reported, self.unreported, self.allowed_at) = (loss, 0, now + interval);
            loss
        })
    }
}

/// The source's table of how many repair packets each size of segment gets, at one loss rate.
#[derive(Clone, Copy)]
pub(super) struct Redundancy {
    rows: [u8; MAX_PACKETS + 1],
    /// The most packets in a segment for which `MAX_ROWS` repair packets are enough.
    pub(super) most_packets: usize,
}

impl Default for Redundancy {
    fn default() -> Self {
        Self { rows: [0; MAX_PACKETS + 1], most_packets: MAX_PACKETS }
    }
}

impl Redundancy {
    /// Computes the table for a `loss` rate in 65,536ths.
    pub(super) fn new(loss: u16) -> Self {
        let (mut found, loss, mut rows) = (Self::default(), f64::from(loss) / 65_536.0, 1);
        for count in (1..=MAX_PACKETS).filter(|_| loss > 0.0) {
            // A lost packet stays lost if at least `rows` of the other packets are lost too.
            while rows <= MAX_ROWS && at_least(rows, count + rows - 1, loss) > UNREPAIRED {
                rows += 1;
            }
            if rows > MAX_ROWS {
                found.most_packets = found.most_packets.min(count - 1).max(1);
            }
            // On a hopeless path, repair packets must not take all of the bandwidth.
            found.rows[count] = rows.min(MAX_ROWS).min(count + 2) as u8;
        }
        found
    }

    pub(super) fn rows(&self, count: usize) -> u8 {
        self.rows[count]
    }
}

/// Returns the probability that at least `some` out of `packets` packets are lost, at this `loss` rate.
fn at_least(some: usize, packets: usize, loss: f64) -> f64 {
    let (mut exactly, mut fewer) = ((0..packets).fold(1.0, |none, _| none * (1.0 - loss)), 0.0);
    for lost in 0..some {
        fewer += exactly;
        exactly *= (packets - lost) as f64 / (lost + 1) as f64 * loss / (1.0 - loss);
    }
    1.0 - fewer
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_loss_and_longer_segments_get_more_repair_packets() {
        let rows = |percent: f64| {
            [1, 2, 10, 64].map(|count| Redundancy::new((percent * 655.36) as u16).rows(count))
        };
        assert_eq!(
            [rows(0.0), rows(0.1), rows(2.0), rows(99.0)],
            [[0; 4], [1, 1, 1, 2], [1, 1, 2, 5], [3, 4, 12, 15]]
        );
        assert_eq!([655, u16::MAX].map(|loss| Redundancy::new(loss).most_packets), [64, 1]);
        assert!((at_least(2, 3, 0.5) - 0.5).abs() < 1e-12);
    }

    #[test]
    fn loss_is_reported_when_it_begins_and_when_it_has_faded() {
        let (mut meter, mut flow, mut reports) = (Meter::default(), Sequence::after(0), vec![0]);
        // Packets 1 and 2 change places, and one in 50 of the second 10,000 is lost.
        for number in [2, 1].into_iter().chain(3..50_000u64) {
            if !(10_000..20_000).contains(&number) || number % 50 != 0 {
                meter.count(&mut flow, number as u16 % SEQUENCES);
                let was_protected = reports.last() != Some(&0);
                reports.extend(
                    (number > 2)
                        .then(|| meter.report(Time::ZERO, Time::ZERO, was_protected))
                        .flatten(),
                );
            }
            assert!(number != 9999 || reports == [0]);
            assert!(
                number != 19_999 || (1200..1350).contains(reports.last().unwrap()),
                "{reports:?}"
            );
        }
        assert!(reports.last() == Some(&0) && reports.len() < 60, "{reports:?}");
    }
}
