//! Time, rate and size, as people write them and as code counts them.

mod bytes;
mod rate;
mod time;

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

pub use bytes::Bytes;
pub use rate::Rate;
use serde::de;
pub use time::Time;

/// Splits `1.5 Gbit` into 1.5 and `Gbit`.
fn split_number(text: &str) -> Result<(f64, &str), String> {
    let text = text.trim();
    // No unit starts with `e`, so it can only be an exponent.
    let end = text.find(|c: char| !c.is_ascii_digit() && !"+-._eE".contains(c));
    let (number, unit) = text.split_at(end.unwrap_or(text.len()));
    match number.replace('_', "").parse::<f64>() {
        Ok(number) if number < 0.0 => Err(format!("`{text}` is negative")),
        Ok(number) if number.is_finite() && !unit.starts_with(',') => Ok((number, unit.trim())),
        _ => Err(format!("`{text}` does not start with a plain, finite number")),
    }
}

/// Returns whether the point in `number` could separate thousands as well as mark decimals, as in `200.000`.
pub fn may_group_thousands(number: &str) -> bool {
    number.trim_start_matches('+').split_once('.').is_some_and(|(before, after)| {
        (1..=3).contains(&before.len())
            && after.len() == 3
            && !before.starts_with('0')
            && before.bytes().chain(after.bytes()).all(|byte| byte.is_ascii_digit())
    })
}

/// Refuses a `text` such as `200.000B`, whose `unit` has no prefix and so no use for decimals.
fn check_ungrouped(text: &str, unit: &str) -> Result<(), String> {
    let number = text.trim().trim_end_matches(unit).trim();
    if may_group_thousands(number) {
        let grouped = number.replace('.', "");
        return Err(format!(
            "the point in `{number}` could mark decimals or separate thousands: write {} or {grouped}",
            &grouped[..grouped.len() - 3]
        ));
    }
    Ok(())
}

/// Rounds `amount` to a whole number of the base unit. Refuses an amount that exceeds `most`, or is above zero but
/// would round to zero.
fn whole(text: &str, amount: f64, base: &str, most: (u64, &str)) -> Result<u64, String> {
    if amount > most.0 as f64 {
        Err(format!("`{text}` is above the limit of {}", most.1))
    } else if amount > 0.0 && amount < 0.5 {
        Err(format!("`{text}` is less than one {base}"))
    } else {
        Ok(amount.round() as u64)
    }
}

/// Writes `amount` exactly, in the largest of `units` that it reaches. The units' sizes are powers of ten.
fn write_exact(f: &mut fmt::Formatter<'_>, amount: u64, units: &[(&str, u64)]) -> fmt::Result {
    let &(unit, size) = units.iter().find(|unit| amount >= unit.1).unwrap_or(&units[0]);
    let decimals = format!("{:01$}", amount % size, size.ilog10() as usize);
    match decimals.trim_end_matches('0') {
        "" => f.pad(&format!("{}{unit}", amount / size)),
        decimals => f.pad(&format!("{}.{decimals}{unit}", amount / size)),
    }
}

/// Reads a quantity from a string or a bare number. The first field says what is expected, for error messages.
struct QuantityVisitor<T>(&'static str, PhantomData<T>);

impl<T: FromStr<Err = String>> de::Visitor<'_> for QuantityVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(|cause| E::custom(format!("{cause}, expected {}", self.0)))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&format!("{number:?}"))
    }
}

/// Stores a quantity as the text that a scenario would give.
macro_rules! serde_as_text {
    ($type:ty, $expected:literal) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "type": ["string", "number"], "minimum": 0, "description": $expected })
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(QuantityVisitor($expected, PhantomData))
            }
        }
    };
}

serde_as_text!(Bytes, "a size such as 1500, \"64kB\" or \"1MiB\"");
serde_as_text!(Rate, "a rate in bits per second such as \"100Mbit\" or \"1.5G\"");
serde_as_text!(Time, "a time with its unit (ns, us, ms, s, min) such as \"10us\"");

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::testing::seeded;

    #[test]
    fn reads_what_people_write() {
        for text in ["100Mbit", "100 mbit/s", "0.1G", "100Mbps", "100MBPS", "1e8", "100_000kb/s"] {
            assert_eq!(text.parse(), Ok(Rate::bps(100_000_000)), "{text}");
        }
        for (text, bytes) in [
            ("64kB", 64_000),
            ("64 KB", 64_000),
            ("1MiB", 1 << 20),
            ("9e3", 9000),
            ("200.0", 200),
            ("9000.000", 9000),
            ("1.500kB", 1500),
        ] {
            assert_eq!(text.parse(), Ok(Bytes::new(bytes)), "{text}");
        }
        for text in ["10us", "10µs", "0.01 MS", "10000ns", "1e-5s"] {
            assert_eq!(text.parse(), Ok(Time::micros(10)), "{text}");
        }
    }

    #[test]
    fn refuses_what_could_be_misread() {
        for text in [
            "100MB/s",
            "100MBps",
            "100MB",
            "-1M",
            "0",
            "inf",
            "NaN",
            "1,5G",
            "1e30",
            "",
            "100.000bps",
        ] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
        for text in ["64kbit", "1.5", "1,500", "-1", "200.000", "1.000 B", "2.000.000", "1 000"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
        for text in ["10", "5m", "0.1ns", "1e30s", "-1s"] {
            assert!(text.parse::<Time>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn text_is_exact(amount in 1..10_000_000_000_000u64, shift in 0..40u32) {
            let amount = (amount >> shift).max(1);
            prop_assert_eq!(Time::nanos(amount).to_string().parse(), Ok(Time::nanos(amount)));
            prop_assert_eq!(Rate::bps(amount).to_string().parse(), Ok(Rate::bps(amount)));
            prop_assert_eq!(Bytes::new(amount).to_string().parse(), Ok(Bytes::new(amount)));
        }
    }
}
