//! The macros by which an algorithm gets its section of a scenario.

/// Declares an algorithm's `Parameters`, and the `Written` form in which each may be left out. Each has a
/// default, which may go by the path and by those before it, and a range.
macro_rules! parameters {
    (|$path:ident| $($(#[$doc:meta])* $name:ident: $type:ty = $default:expr, $range:expr;)*) => {
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default, deny_unknown_fields, expecting = "a table")]
        pub(super) struct Written {
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] $name: Option<$type>,)*
        }

        pub(super) struct Parameters {
            $($(#[$doc])* $name: $type,)*
        }

        impl Written {
            pub(super) fn resolve(
                &mut self,
                algorithm: &str,
                $path: &super::Path,
            ) -> Result<Parameters, $crate::Invalid> {
                $(
                    let key = [algorithm, stringify!($name)];
                    let $name = super::registry::fill(key, &mut self.$name, $default, $range)?;
                )*
                Ok(Parameters { $($name),* })
            }
        }
    };
}

/// Declares the section, with a table for each of these modules.
macro_rules! algorithms {
    ($($name:ident,)*) => {
        /// `[rate_control]`.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
        #[serde(default, deny_unknown_fields, expecting = "a table")]
        #[non_exhaustive]
        pub struct RateControl {
            /// The name of the algorithm, or `none`.
            pub algorithm: String,
            /// The round trip by which its defaults are scaled.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub round_trip: Option<Time>,
            $(#[serde(skip_serializing_if = "registry::is_default")] $name: $name::Written,)*
        }

        impl Default for RateControl {
            fn default() -> Self {
                Self { algorithm: "none".into(), round_trip: None, $($name: Default::default()),* }
            }
        }

        impl RateControl {
            /// Those of all algorithms.
            pub const NAMES: &[&str] = &["none", $(stringify!($name)),*];

            /// The other algorithms whose tables have anything in them.
            pub fn unused_tables(&self) -> impl Iterator<Item = &'static str> {
                let tables = [$((stringify!($name), registry::is_default(&self.$name))),*];
                tables.into_iter().filter(|table| !table.1 && table.0 != self.algorithm).map(|table| table.0)
            }

            /// Checks all tables, and fills in the defaults of the algorithm's own for `path`.
            pub fn resolve(&mut self, path: &Path) -> Result<(), Invalid> {
                $(self.$name.clone().resolve(stringify!($name), path)?;)*
                match &self.algorithm[..] {
                    "none" => Ok(()),
                    $(name @ stringify!($name) => self.$name.resolve(name, path).map(drop),)*
                    other => Err(Invalid::unknown("rate_control.algorithm", "algorithm", other, Self::NAMES)),
                }
            }

            /// Returns the algorithm with its parameters for each of these `paths`.
            fn sources(&self, paths: &[Path]) -> Option<Box<dyn Sources>> {
                match &self.algorithm[..] {
                    $(name @ stringify!($name) => {
                        let tune = |&path| Some((path, self.$name.clone().resolve(name, &path).ok()?));
                        let paths = paths.iter().map(tune).collect::<Option<_>>()?;
                        Some(Box::new(States { paths, states: Vec::new() }))
                    })*
                    _ => None,
                }
            }
        }
    };
}

use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::{Bytes, Invalid, Rate, Time};

/// The usual ranges.
pub(super) const TIMES: RangeInclusive<Time> = Time::nanos(1)..=Time::millis(100_000);
pub(super) const RATES: RangeInclusive<Rate> = Rate::bps(1)..=Rate::bps(10_000_000_000_000);
pub(super) const SIZES: RangeInclusive<Bytes> = Bytes::new(1)..=Bytes::new(1_000_000_000);
pub(super) const FRACTIONS: RangeInclusive<f64> = 0.0001..=1.0;

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What was `written`, if that is in `range`; or else what of the range is nearest to the `default`.
pub(super) fn fill<T: Copy + PartialOrd + Display>(
    [algorithm, name]: [&str; 2],
    written: &mut Option<T>,
    default: T,
    range: RangeInclusive<T>,
) -> Result<T, Invalid> {
    let (least, most) = (*range.start(), *range.end());
    let value = *written.get_or_insert(match default {
        _ if default < least => least,
        _ if default > most => most,
        _ => default,
    });
    range.contains(&value).then_some(value).ok_or_else(|| {
        let key = format!("rate_control.{algorithm}.{name}");
        Invalid::new(key, format!("it cannot be {value}"), format!("give {least} to {most}"))
    })
}
