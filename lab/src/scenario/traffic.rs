//! `[[traffic]]`, as it is written.

use serde::de::{self, Deserializer};
use serde::{Deserialize, Serialize};
use xorfabric_control::Pattern;
use xorfabric_proto::mechanism::Keys;
use xorfabric_proto::settings::Spray;
use xorfabric_proto::{Bytes, Rate, Time};

use super::{adapters, collective, flows};

/// One `[[traffic]]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(crate) struct Traffic {
    /// The traffic's name in results.
    pub(crate) name: String,
    /// The traffic class, 0 to 7.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) class: Option<u8>,
    /// When the traffic starts.
    #[serde(default)]
    pub(super) start: Time,
    /// When the traffic stops, if before the end of the run. Flows that are still running then are given up.
    pub(super) stop: Option<Time>,
    /// The hosts that send.
    #[schemars(with = "Option<Hosts>")]
    #[serde(default, deserialize_with = "one_or_more", skip_serializing_if = "Option::is_none")]
    pub(super) from: Option<Vec<String>>,
    /// The destinations, over which each source spreads evenly.
    #[schemars(with = "Option<Hosts>")]
    #[serde(default, deserialize_with = "one_or_more", skip_serializing_if = "Option::is_none")]
    pub(super) to: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) pattern: Option<Pattern>,
    /// The number of hosts that send in each incast.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) fan_in: Option<usize>,
    /// The IP bits per second of each source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) rate: Option<Rate>,
    /// The rate of each source as a share of `topology.host_rate`, in place of `rate`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) load: Option<f64>,
    /// The IP bytes of a packet.
    #[serde(serialize_with = "size_as_number", skip_serializing_if = "Option::is_none")]
    pub(super) size: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) arrivals: Option<Arrivals>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) burst: Option<Burst>,
    /// The flows to send, in place of single packets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) flows: Option<flows::Written>,
    /// A registered workload that starts the flows: its `kind`, and its own keys.
    #[schemars(with = "Option<serde_json::Map<String, serde_json::Value>>")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) workload: Option<Keys>,
    /// A collective among the hosts of `from`, in that order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) collective: Option<collective::Written>,
    /// What carries the flows: `reliable` (go-back-N), `uet`, the kernel's `tcp`, or a registered transport.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) transport: Option<String>,
    /// Under `uet`, how a flow spreads its packets over paths.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) spray: Option<Spray>,
    /// Which adapters the flows use, on hosts that have several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) adapter: Option<adapters::Written>,
    /// The kernel's congestion control, under TCP.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) congestion: Option<String>,
    /// A program to run on each source. A simulation runs it on a guest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) command: Option<Program>,
    /// A program to run under Open MPI, with one rank on each source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) mpi: Option<Program>,
}

impl Traffic {
    pub(super) fn has_flows(&self) -> bool {
        self.flows.is_some() || self.workload.is_some() || self.collective.is_some()
    }

    pub(super) fn uses(&self, transport: &str) -> bool {
        self.transport.as_deref() == Some(transport)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(
    untagged,
    expecting = "this is no command, expected a line for the shell, or a list of a program and its arguments"
)]
pub(super) enum Program {
    Line(String),
    Words(Vec<String>),
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Arrivals {
    #[default]
    Constant,
    Poisson,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { on = \"5ms\", off = \"20ms\" }")]
pub(crate) struct Burst {
    pub(crate) on: Time,
    pub(crate) off: Time,
}

fn one_or_more<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<String>>, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    let items = value.as_array().map_or(std::slice::from_ref(&value), |items| items);
    let names: Option<_> = items.iter().map(|item| item.as_str().map(String::from)).collect();
    let refusal = || {
        format!(
            "`{value}` names no hosts, expected a host such as \"h0\", a range such as \"h1-h8\", or a list of them"
        )
    };
    names.map(Some).ok_or_else(|| de::Error::custom(refusal()))
}

fn size_as_number<S: serde::Serializer>(
    size: &Option<Bytes>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    size.map(Bytes::get).serialize(serializer)
}

/// A host such as "h0", a range such as "h1-h8", or a list of them.
#[derive(schemars::JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes")]
enum Hosts {
    One(String),
    Several(Vec<String>),
}
