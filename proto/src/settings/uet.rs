//! The settings of the `uet` transport that lie outside its own table: a traffic's `spray`, and RCCC.

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// How a flow chooses the entropy value (EV) of each packet, and so the packet's path.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Spray {
    /// EVs that have just worked are used again, and `bitmap` chooses when there is none.
    #[default]
    Mixed,
    /// All EVs are used in turn, whatever the feedback.
    Oblivious,
    /// All EVs are used in turn, but for those that have met congestion of late.
    Bitmap,
    /// EVs that have just worked are used again, and a random one when there is none.
    Reps,
    /// The flow keeps to one path.
    None,
}

/// Receiver credit congestion control (RCCC), under which receivers pace the flows of `uet` by pulls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Rccc {
    /// The credit with which a flow starts, and the most that it can hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credit: Option<Bytes>,
    /// The most credit in one pull.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull: Option<Bytes>,
    /// The share of its link at which a receiver grants credit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<f64>,
    /// The fabric's oversubscription. Above 1, marks and trims before the last hop lower that share, to 0.9 over this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oversubscription: Option<f64>,
}

impl Rccc {
    /// Returns the fabric's oversubscription, if receivers adapt to it.
    pub fn adapts_to(&self) -> Option<f64> {
        self.oversubscription.filter(|&ratio| ratio > 1.0)
    }

    /// Returns whether no key is set.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
