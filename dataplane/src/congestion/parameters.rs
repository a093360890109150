//! The parameters of the built-in algorithms, whose defaults follow the sender's path.

use std::fmt::Display;
use std::ops::RangeInclusive;

use xorfabric_proto::congestion::Path;
use xorfabric_proto::{Bytes, Invalid, Rate, Time};

/// Declares an algorithm's `Parameters`, and its `Config`, in which each of them may be left out. Each has a
/// default that may use the path and the parameters before it, and a range unless all its values are allowed.
macro_rules! parameters {
    (|$path:ident| $($(#[$doc:meta])* $name:ident: $type:ty = $default:expr $(, $range:expr)?;)*) => {
        #[derive(Default, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default, deny_unknown_fields, expecting = "a table")]
        pub(super) struct Config {
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] $name: Option<$type>,)*
        }

        #[derive(Clone, Copy)]
        pub(super) struct Parameters {
            $($name: $type,)*
        }

        impl Config {
            pub(super) fn resolve(&mut self, $path: &Path) -> Result<Parameters, xorfabric_proto::Invalid> {
                $(
                    let default = $default;
                    $(super::parameters::fill(stringify!($name), &mut self.$name, default, $range)?;)?
                    let $name = *self.$name.get_or_insert(default);
                )*
                Ok(Parameters { $($name),* })
            }
        }
    };
}

pub(super) const TIMES: RangeInclusive<Time> = Time::nanos(1)..=Time::millis(100_000);
pub(super) const RATES: RangeInclusive<Rate> = Rate::bps(1)..=Rate::bps(10_000_000_000_000);
pub(super) const SIZES: RangeInclusive<Bytes> = Bytes::new(1)..=Bytes::new(1_000_000_000);
pub(super) const FRACTIONS: RangeInclusive<f64> = 0.0001..=1.0;

/// Returns one of so many equal `parts` of the line rate.
pub(super) fn line_share(path: &Path, parts: u64) -> Rate {
    Rate::bps(path.line_rate.as_bps() / parts)
}

/// Returns the least rate of HPCC's simulator, which is 1 Gbit/s on links of 25 Gbit/s and more.
pub(super) fn least_rate(path: &Path) -> Rate {
    super::pacing_rate(125, path.time_unit).min(line_share(path, 25))
}

/// Checks that what was `written` for `key` is in `range`. If nothing was, it writes the value in
/// `range` that is nearest to the `default`.
pub(super) fn fill<T: Copy + PartialOrd + Display>(
    key: &str,
    written: &mut Option<T>,
    default: T,
    range: RangeInclusive<T>,
) -> Result<(), Invalid> {
    let (least, most) = (*range.start(), *range.end());
    let value = *written.get_or_insert(match default {
        _ if default < least => least,
        _ if default > most => most,
        _ => default,
    });
    let refusal =
        || Invalid::new(key, format!("it cannot be {value}"), format!("give {least} to {most}"));
    range.contains(&value).then_some(()).ok_or_else(refusal)
}
