//! Our domain-specific fields of INT: a link's meter for HPCC, and F-PFC's rates.

use crate::{Lane, Rate};

/// The id of our INT domain.
pub(super) const ID: u16 = u16::from_be_bytes(*b"xf");
/// The domain's instruction to add a [`Meter`].
pub(super) const METER: u16 = 0x8000;

/// The unit of an encoded rate, in bits per second. A rate has 13 bits: 5 of exponent, and 8 that count this unit. The
/// code 0 means no rate.
const RATE_UNIT: u64 = 100;
const UNLIMITED: u16 = (1 << 13) - 1;

/// Returns the 13-bit code of `rate`, rounded down by less than 1%.
fn encode(rate: Rate) -> u16 {
    let units = (rate.as_bps() / RATE_UNIT).max(1);
    let exponent = units.ilog2().saturating_sub(7);
    (u64::from(exponent) << 8 | units >> exponent).min(UNLIMITED.into()) as u16
}

fn decode(code: u16) -> Rate {
    match code {
        UNLIMITED.. => Rate::UNLIMITED,
        _ => Rate::bps((u64::from(code & 0xff) << (code >> 8)) * RATE_UNIT),
    }
}

/// The rate at which F-PFC lets a node send on one lane. The word fills the INT domain's flags, with the lane first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RateWord(u16);

impl RateWord {
    /// Returns the word that limits `lane` to `rate` on the wire. The rate may be unlimited.
    pub fn new(lane: Lane, rate: Rate) -> Self {
        Self((lane.index() as u16) << 13 | encode(rate))
    }

    pub(super) fn parse(bits: u16) -> Option<Self> {
        (bits & UNLIMITED != 0).then_some(Self(bits))
    }

    pub(super) fn bits(self) -> u16 {
        self.0
    }

    /// Returns the lane that the word limits.
    pub fn lane(self) -> Lane {
        Lane::new((self.0 >> 13).into())
    }

    /// Returns the rate to which the lane is limited.
    pub fn rate(self) -> Rate {
        decode(self.0 & UNLIMITED)
    }
}

/// The INT reading of a link as a packet starts on it: the link's rate (16 bits), the bytes that it could have sent by
/// then (24), and the bytes that it has sent (24). The counts are in units of 8 bytes and wrap. All ones means "not
/// available".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meter(u64);

impl Meter {
    /// The length of a meter on the wire, in bytes.
    pub(crate) const LEN: usize = 8;
    const UNIT: u64 = 8;
    const COUNT: u64 = (1 << 24) - 1;

    /// Returns the meter of a link that could have sent `could` bytes at its `rate`, and has sent `sent` bytes.
    #[inline]
    pub fn new(rate: Rate, could: u64, sent: u64) -> Self {
        let [could, sent] = [could, sent].map(|bytes| (bytes / Self::UNIT) & Self::COUNT);
        Self(u64::from(encode(rate)) << 48 | could << 24 | sent)
    }

    #[inline]
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let bits = u64::from_be_bytes(*bytes.first_chunk()?);
        (bits >> 48 < UNLIMITED.into()).then_some(Self(bits))
    }

    #[inline]
    pub(crate) fn bytes(meter: Option<Self>) -> [u8; Self::LEN] {
        meter.map_or(u64::MAX, |meter| meter.0).to_be_bytes()
    }

    /// Returns the link's rate.
    pub fn rate(self) -> Rate {
        decode((self.0 >> 48) as u16)
    }

    /// Returns the bytes that the link could have sent, and those that it has sent. Both wrap at 2^27.
    pub(super) fn counts(self) -> [u64; 2] {
        [24, 0].map(|shift| (self.0 >> shift & Self::COUNT) * Self::UNIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_loses_under_a_hundredth() {
        for bps in [10_000, 10_000_000, 123_456_789, 400_000_000_000, 10_000_000_000_000] {
            let read = RateWord::new(Lane::new(7), Rate::bps(bps)).rate().as_bps();
            assert!(read <= bps && read > bps / 100 * 99, "{bps} {read}");
        }
        let unlimited = RateWord::new(Lane::new(5), Rate::UNLIMITED);
        assert_eq!((unlimited.lane(), unlimited.rate()), (Lane::new(5), Rate::UNLIMITED));
        assert!(RateWord::parse(RateWord::new(Lane::new(0), Rate::bps(1)).bits()).is_some());
    }
}
