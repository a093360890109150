//! Other tools' files: topologies, lists of flows, schedules, and distributions of their sizes. Each form is known by
//! its content. `docs/importing.md` describes them.

mod anynet;
pub(crate) mod booksim;
mod cdf;
mod flow_list;
mod form;
mod goal;
mod heading;
mod matrix;
mod ns3;
#[cfg(test)]
mod tests;
mod text;
mod tiers;
mod topology;

use std::fmt;

use serde::{Deserialize, Serialize};

use xorfabric_proto::{Invalid, Rate, Time};

pub(crate) use self::cdf::{Cdf, Interpolation};
pub(crate) use self::flow_list::{Columns, Hosts, Listed, TimeUnit, flow_list};
pub(crate) use self::form::Form;
pub(crate) use self::goal::{Action, Goal, Operation};
use self::heading::Heading;
pub(crate) use self::matrix::{Failure, Matrix, Tier, TriggerKind, Wiring};
pub(crate) use self::text::{Row, Text};

pub(crate) use self::topology::{Described, Imported, Tiers};
use crate::Error;

/// Reads the topology in `text`. A file that counts in cycles has a cycle of this `delay`.
pub(crate) fn topology(
    text: &Text,
    delay: Time,
    scale: Scale,
    warnings: &mut Vec<String>,
) -> Result<Described, Error> {
    let links = match Form::of(text) {
        Some(Form::Anynet) => anynet::read(text, delay, scale)?,
        Some(Form::Tiers) => tiers::read(text, scale, warnings)?,
        Some(Form::BookSim) => {
            warnings.push(format!(
                "{}: only its topology is read; `xorfabric import` also carries over its latencies, routing and traffic",
                text.name
            ));
            return booksim::topology(&booksim::Config::new(text)?);
        }
        Some(Form::Ns3) | None => ns3::read(text, scale, warnings)?,
        Some(other) => return Err(other.refuse(text, "`topology.path`")),
    };
    Ok(Described::Links(links))
}

/// `[scale]`: the factors by which the rates and times of imported files are multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct Scale {
    rates: f64,
    times: f64,
}

impl Default for Scale {
    fn default() -> Self {
        Self { rates: 1.0, times: 1.0 }
    }
}

impl Scale {
    pub(crate) fn is_usual(&self) -> bool {
        *self == Self::default()
    }

    /// Returns a warning for each factor that has nothing to scale.
    pub(crate) fn unused(self, has_rates: bool, has_times: bool) -> impl Iterator<Item = String> {
        let factors = [("rates", self.rates, has_rates), ("times", self.times, has_times)];
        factors.into_iter().filter(|&(_, factor, is_used)| factor != 1.0 && !is_used).map(|(key, ..)| {
            format!("scale.{key} has no effect: no imported file has {key}, and the scenario's own stay as they are")
        })
    }

    pub(crate) fn check(self) -> Result<(), Invalid> {
        let factors = [("scale.rates", self.rates), ("scale.times", self.times)];
        match factors.into_iter().find(|(_, factor)| !(1e-9..=1e9).contains(factor)) {
            Some((key, factor)) => Err(Invalid::new(
                key,
                format!("it cannot be {factor}"),
                "give a factor such as 0.001 or 1000",
            )),
            None => Ok(()),
        }
    }

    fn rate(self, rate: Rate) -> Rate {
        if rate == Rate::UNLIMITED {
            rate
        } else {
            Rate::bps((rate.as_bps() as f64 * self.rates).round() as u64)
        }
    }

    fn time(self, nanos: f64) -> Time {
        Time::nanos((nanos * self.times).round() as u64).min(Time::LONGEST)
    }
}

/// The unit of the sizes in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Unit {
    Bytes,
    Packets,
}

/// How to read a file of flows or sizes, as far as the scenario says. Reading the file fills in the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Reading {
    pub(crate) unit: Option<Unit>,
    pub(crate) packet_bytes: Option<u64>,
    pub(crate) interpolation: Option<Interpolation>,
    pub(crate) columns: Option<Columns>,
    pub(crate) time_unit: Option<TimeUnit>,
}

impl Reading {
    /// Returns the bytes in one unit of the file's sizes. `usual` is the default unit of the file's form, and
    /// `packet_bytes` the default size of a packet.
    fn unit_bytes(
        &mut self,
        text: &Text,
        usual: Unit,
        packet_bytes: u64,
        warnings: &mut Vec<String>,
    ) -> Result<f64, Error> {
        Heading::of(text).map_or(Ok(()), |heading| heading.check_sizes(self, usual))?;
        if self.unit.is_none() && self.packet_bytes.is_none() && usual == Unit::Packets {
            warnings.push(format!(
                "{}: its sizes are read as packets of {packet_bytes} bytes; `flows.unit` and `flows.packet_bytes` settle that",
                text.name
            ));
        }
        Ok(match *self.unit.get_or_insert(self.packet_bytes.map_or(usual, |_| Unit::Packets)) {
            Unit::Bytes => 1.0,
            Unit::Packets => *self.packet_bytes.get_or_insert(packet_bytes) as f64,
        })
    }
}

impl fmt::Display for Reading {
    /// Writes the reading as the scenario keys that would select it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys = [
            self.unit.map(|unit| format!("unit = {unit:?}")),
            self.packet_bytes.map(|bytes| format!("packet_bytes = {bytes}")),
            self.interpolation.map(|how| format!("interpolation = {how:?}")),
            self.columns.map(|columns| format!("columns = {columns:?}")),
            self.time_unit.map(|unit| format!("time_unit = {unit:?}")),
        ];
        f.write_str(&keys.into_iter().flatten().collect::<Vec<_>>().join(", ").to_lowercase())
    }
}

/// The size of the largest flow, in bytes.
pub(crate) const LARGEST_FLOW: u64 = 1_000_000_000_000_000;
