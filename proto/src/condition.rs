//! The conditions that faults can put a link or a router in.

use serde::{Deserialize, Serialize};

/// What a link really is, from the best to the worst.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Condition {
    /// It works.
    Up,
    /// It works, but a node keeps the other end from sending: see [`Conditions::storms`].
    PauseStorm,
    /// It loses every frame, but has its carrier.
    Blackhole,
    /// It has no carrier, which both ends see at once.
    #[default]
    Down,
}

impl Condition {
    /// Whether it carries no frames.
    pub fn has_failed(self) -> bool {
        self > Self::PauseStorm
    }
}
