use std::fmt;
use std::str::FromStr;

use super::{Bytes, Time};

const UNITS: [(&str, u64); 5] = [
    ("Tbit", 1_000_000_000_000),
    ("Gbit", 1_000_000_000),
    ("Mbit", 1_000_000),
    ("kbit", 1000),
    ("bit", 1),
];
const BIT_NANOS_PER_BYTE: u128 = 8 * 1_000_000_000;

/// A rate in bits per second, which is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rate(u64);

impl Rate {
    /// The rate of a link or sender that is not paced.
    pub const UNLIMITED: Self = Self(u64::MAX);

    /// Returns a rate of `bps` bits per second. Zero becomes one.
    #[inline]
    pub const fn bps(bps: u64) -> Self {
        Self(if bps == 0 { 1 } else { bps })
    }

    /// Returns the rate in bits per second.
    #[inline]
    pub const fn as_bps(self) -> u64 {
        self.0
    }

    /// Returns the time that `bytes` bytes take at this rate, rounded down.
    #[inline]
    pub fn time_for(self, bytes: u64) -> Time {
        let scaled = u128::from(bytes) * BIT_NANOS_PER_BYTE;
        // A 128-bit division is a function call, and only gigabytes need it.
        Time::nanos(u64::try_from(scaled).map_or_else(
            |_| (scaled / u128::from(self.0)).try_into().unwrap_or(u64::MAX),
            |scaled| scaled / self.0,
        ))
    }

    /// Returns the bytes that pass in `time` at this rate, rounded up.
    pub fn bytes_in(self, time: Time) -> Bytes {
        let bytes = (u128::from(self.0) * u128::from(time.as_nanos())).div_ceil(BIT_NANOS_PER_BYTE);
        Bytes::new(bytes.try_into().unwrap_or(u64::MAX))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::UNLIMITED => f.pad("unlimited"),
            Self(bps) => super::write_exact(f, bps, &UNITS),
        }
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("unlimited") {
            return Ok(Self::UNLIMITED);
        }
        let (number, unit) = super::split_number(text)?;
        if ["B", "B/s", "Bps"].iter().any(|bytes| unit.ends_with(bytes)) {
            return Err(format!("`{unit}` counts bytes"));
        }
        let lower = unit.to_lowercase();
        let bare = lower.strip_suffix("/s").or(lower.strip_suffix("ps")).unwrap_or(&lower);
        let prefix = ["bits", "bit", "b"].iter().find_map(|bits| bare.strip_suffix(bits));
        let scale = match prefix.unwrap_or(&lower) {
            "" => super::check_ungrouped(text, unit).map(|()| 1.0)?,
            "k" => 1e3,
            "m" => 1e6,
            "g" => 1e9,
            "t" => 1e12,
            _ => return Err(format!("`{unit}` is not a unit of rate")),
        };
        match super::whole(text, number * scale, "bit per second", (UNITS[0].1 * 10, "10Tbit"))? {
            0 => Err("a rate cannot be zero".into()),
            bps => Ok(Self(bps)),
        }
    }
}
