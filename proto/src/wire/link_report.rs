//! The report on one link, which compact INT carries forward and feedback carries back.

use crate::{Rate, Time};

/// The state of one link as a packet left by it, in 64 bits.
///
/// From the highest on, there are 12 bits of id, 9 of rate, 9 of queue depth, and 17 each for the bytes that the link
/// could have sent and those that it has left unused. Both counts wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkReport(u64);

impl LinkReport {
    /// The length of a report on the wire, in bytes.
    pub const LEN: usize = 8;
    /// The bytes in one unit of the counts, which is about as coarse as in HPCC's simulator. With exact counts, the
    /// senders of an incast lock into phases in which some see a higher load than others for good.
    const UNIT: u64 = 256;
    /// The bytes in one unit of the queue depth, and the bit/s in one unit of the rate.
    const QUEUE_UNIT: u64 = 64;
    const RATE_UNIT: u64 = 1000;
    const COUNT_BITS: u32 = 17;
    const COUNT: u64 = (1 << Self::COUNT_BITS) - 1;

    /// Returns the report of the link with this `id` and `rate`, which could have sent `could` bytes so far, and has
    /// sent `sent`.
    pub fn new(id: u16, rate: Rate, queue_bytes: u64, [could, sent]: [u64; 2]) -> Self {
        let [could, unused] =
            [could, could.wrapping_sub(sent)].map(|bytes| (bytes / Self::UNIT) & Self::COUNT);
        let rate = to_float((rate.as_bps() / Self::RATE_UNIT).max(1));
        let queue = to_float(queue_bytes / Self::QUEUE_UNIT);
        Self(u64::from(id) << 52 | rate << 43 | queue << 34 | could << Self::COUNT_BITS | unused)
    }

    pub(crate) fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        Self(u64::from_be_bytes(bytes))
    }

    pub(crate) fn to_bytes(self) -> [u8; Self::LEN] {
        self.0.to_be_bytes()
    }

    /// Returns the link's id, which two links of a large fabric may share.
    pub fn id(self) -> u16 {
        (self.0 >> 52) as u16
    }

    /// Returns the link's rate, to within 4%.
    pub fn rate(self) -> Rate {
        Rate::bps(from_float(self.0 >> 43).max(1) * Self::RATE_UNIT)
    }

    /// Returns the bytes that waited on the packet's lane, to within 4%.
    pub fn queue_bytes(self) -> u64 {
        from_float(self.0 >> 34) * Self::QUEUE_UNIT
    }

    /// Returns the bytes that the link could have sent since an `earlier` report, and the bytes that it has sent.
    /// Returns `None` if `earlier` is not earlier.
    pub fn since(self, earlier: Self) -> Option<[u64; 2]> {
        let lead = |shift: u32| (self.0 >> shift).wrapping_sub(earlier.0 >> shift) & Self::COUNT;
        let could = lead(Self::COUNT_BITS);
        // Rounding can make the unused bytes fall a little. Ignoring that would favour the senders with the most reports.
        let sent = could.wrapping_sub(lead(0)) & Self::COUNT;
        let sent = if sent > Self::COUNT / 2 { 0 } else { sent.min(could + 1) };
        (1..Self::COUNT / 2).contains(&could).then(|| [could, sent].map(|count| count * Self::UNIT))
    }

    /// Returns the longest time over which two reports of this link can be compared.
    pub fn lifetime(self) -> Time {
        self.rate().time_for(Self::COUNT / 3 * Self::UNIT)
    }
}

/// Returns the nearest floating-point number with 5 bits of exponent, and 4 of fraction behind an implied one.
fn to_float(value: u64) -> u64 {
    let shift = (value | 1).ilog2().saturating_sub(4);
    ((u64::from(shift) << 4) + ((value + (1 << shift >> 1)) >> shift)).min(511)
}

/// Returns the value of the floating-point number in the low 9 of these `bits`.
fn from_float(bits: u64) -> u64 {
    let code = bits & 511;
    let shift = (code >> 4).saturating_sub(1);
    (code - (shift << 4)) << shift
}
