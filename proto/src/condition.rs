//! The conditions that faults can put a link or a router in.

use serde::{Deserialize, Serialize};

/// The actual state of a link, ordered from the best to the worst.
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
    /// The link works.
    Up,
    /// The link works, but is slower than it should be, or loses packets.
    Degrade,
    /// The link works, but a node keeps the other end from sending: see `Conditions::storms`.
    PauseStorm,
    /// The link loses every frame, but keeps its carrier.
    Blackhole,
    /// The link has no carrier, which both ends see at once.
    #[default]
    Down,
}

impl Condition {
    /// Returns whether a link in this condition carries no frames.
    pub fn has_failed(self) -> bool {
        self > Self::PauseStorm
    }
}
