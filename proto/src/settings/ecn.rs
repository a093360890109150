//! The `[ecn]` section of a scenario.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Rate};

/// How routers mark packets as congested (RFC 3168).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Ecn {
    /// Whether routers mark packets with ECN.
    pub marking: Option<bool>,
    /// The bytes on a lane up to which no packet is marked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<Bytes>,
    /// The bytes on a lane above which every packet is marked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<Bytes>,
    /// The probability of a mark at `max`. It rises linearly from zero at `min`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probability: Option<f64>,
    /// Other thresholds for the ports of certain rates.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub by_rate: Vec<EcnAtRate>,
}

impl Ecn {
    /// Returns the thresholds that hold for all ports.
    pub fn curve(&self) -> EcnCurve {
        EcnCurve { min: self.min, max: self.max, probability: self.probability }
    }
}

/// One `[[ecn.by_rate]]` entry: the ECN thresholds of all ports of one rate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct EcnAtRate {
    /// The rate of the ports.
    pub rate: Rate,
    /// The bytes on a lane up to which no packet is marked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min: Option<Bytes>,
    /// The bytes on a lane above which every packet is marked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max: Option<Bytes>,
    /// The probability of a mark at `max`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub probability: Option<f64>,
}

/// The ECN thresholds of some ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { min = \"100kB\", max = \"400kB\" }")]
pub struct EcnCurve {
    /// The bytes on a lane up to which no packet is marked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min: Option<Bytes>,
    /// The bytes on a lane above which every packet is marked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max: Option<Bytes>,
    /// The probability of a mark at `max`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub probability: Option<f64>,
}

impl EcnCurve {
    /// Returns this curve, or the `other` where this is silent. `min` and `max` belong together, so a curve that has
    /// either takes neither from the other.
    pub fn or(self, other: Self) -> Self {
        let thresholds = if self.min.or(self.max).is_some() { self } else { other };
        Self { probability: self.probability.or(other.probability), ..thresholds }
    }
}
