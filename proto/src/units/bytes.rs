use std::fmt;
use std::ops::{Add, AddAssign, Div, Mul};
use std::str::FromStr;

/// A size in bytes. Arithmetic saturates at the largest size that can be written down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(u64);

impl Bytes {
    const LARGEST: u64 = 1_000_000_000_000_000;

    /// Returns a size of `bytes` bytes, capped at the largest size.
    #[inline]
    pub const fn new(bytes: u64) -> Self {
        Self(if bytes < Self::LARGEST { bytes } else { Self::LARGEST })
    }

    /// Returns the number of bytes.
    #[inline]
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl Add for Bytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::new(self.0 + other.0)
    }
}

impl AddAssign for Bytes {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Mul<u64> for Bytes {
    type Output = Self;

    fn mul(self, factor: u64) -> Self {
        Self::new(self.0.saturating_mul(factor))
    }
}

impl Div<u64> for Bytes {
    type Output = Self;

    fn div(self, divisor: u64) -> Self {
        Self(self.0 / divisor)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("GB", 1_000_000_000), ("MB", 1_000_000), ("kB", 1000)];
        match self.0 {
            bytes @ ..10_000 => f.pad(&format!("{bytes}B")),
            bytes => super::write_exact(f, bytes, &units),
        }
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = super::split_number(text)?;
        let lower = unit.to_lowercase();
        let prefix = ["bytes", "byte", "b"].iter().find_map(|bytes| lower.strip_suffix(bytes));
        let scale: u64 = match prefix.unwrap_or(&lower) {
            "" => {
                super::check_ungrouped(text, unit)?;
                if number.fract() != 0.0 {
                    return Err(format!("`{text}` is not whole bytes"));
                }
                1
            }
            "k" => 1000,
            "m" => 1_000_000,
            "g" => 1_000_000_000,
            "ki" => 1 << 10,
            "mi" => 1 << 20,
            "gi" => 1 << 30,
            _ => return Err(format!("`{unit}` is not a unit of size")),
        };
        super::whole(text, number * scale as f64, "byte", (Self::LARGEST, "1000000GB")).map(Self)
    }
}
