//! Serializes a [`Time`] as a number of nanoseconds, for `#[serde(with)]`. The usual text form cannot express an
//! instant of a clock that has run for weeks.

use serde::{Deserialize, Deserializer, Serializer};

use crate::Time;

/// Writes `time` as a number of nanoseconds.
pub fn serialize<S: Serializer>(time: &Time, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(time.as_nanos())
}

/// Reads a time from a number of nanoseconds.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Time, D::Error> {
    u64::deserialize(deserializer).map(Time::nanos)
}
