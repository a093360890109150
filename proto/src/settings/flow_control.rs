//! The `[flow_control]` section of a scenario.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Time};

/// What a router does when its buffers fill.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct FlowControl {
    /// The mechanism of hop-by-hop flow control.
    pub kind: FlowControlKind,
    /// The classes that get lanes of their own.
    pub classes: Option<Vec<u8>>,
    /// The classes that are paused rather than dropped.
    pub lossless: Option<Vec<u8>>,
    /// The bytes that all ports of a router share, not counting PFC headroom.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub switch_buffer: Option<Bytes>,
    /// The bytes that each port and lossless lane may still take after it has been paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub headroom: Option<Bytes>,
    /// The bytes of buffer for each router port, in place of `switch_buffer`.
    pub buffer: Option<Bytes>,
    /// Under trimming, the bytes of headers that may wait at each router port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header_buffer: Option<Bytes>,
    /// How lanes share the buffer.
    pub sharing: Option<Sharing>,
    /// Under dynamic sharing, the bytes that each lane has to itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserve: Option<Bytes>,
    /// Under dynamic sharing, a lane may take this many times what is left of the pool, beyond its reserve.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alpha: Option<f64>,
    /// The bytes from one ingress port and lane above which the lane is paused, or gets no more credit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xoff: Option<Bytes>,
    /// The bytes at or below which a paused lane resumes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xon: Option<Bytes>,
    /// For how long a lane may be blocked before its packets are dropped.
    pub watchdog: Watchdog,
    /// The frame format in which pauses are sent.
    pub pause_encoding: PauseEncoding,
    /// The settings of F-PFC.
    #[serde(skip_serializing_if = "FinePfc::is_empty")]
    pub f_pfc: FinePfc,
}

/// The mechanisms of hop-by-hop flow control.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum FlowControlKind {
    /// Priority flow control, IEEE 802.1Qbb.
    #[default]
    Pfc,
    /// No flow control: a full buffer drops arriving packets (tail drop).
    None,
    /// F-PFC: a sender is told a rate that keeps its backlog low, with PFC as the backstop.
    FPfc,
    /// Credit-based flow control: a sender is granted the bytes for which its receiver has room.
    Credit,
    /// Packet trimming: a full buffer cuts a flow's packet to its headers, which overtake data.
    Trim,
}

impl FlowControlKind {
    /// Returns whether the mechanism can keep a class lossless.
    pub fn can_be_lossless(self) -> bool {
        !matches!(self, Self::None | Self::Trim)
    }
}

/// How lanes share a router's or a port's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Sharing {
    /// Each lane has a small reserve, and draws on a pool beyond that.
    Dynamic,
    /// Each lane has an equal part of the buffer to itself.
    Static,
}

/// The frame format in which pauses are sent. A node obeys either format.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum PauseEncoding {
    /// Standard IEEE MAC control frames.
    #[default]
    Ieee,
    /// The body of a PFC frame under our own EtherType, for NICs that swallow MAC control frames.
    Private,
}

/// The settings of F-PFC.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct FinePfc {
    /// The backlog at which F-PFC holds each lane of an ingress port.
    pub target: Option<Bytes>,
    /// The number of link RTTs within which F-PFC aims to reach the target backlog.
    pub round_trips: Option<u32>,
}

impl FinePfc {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The watchdog's timeout. It is written `off`, or as a time.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(try_from = "Word", into = "String")]
#[schemars(with = "String")]
pub enum Watchdog {
    /// A lane may be blocked for ever.
    #[default]
    Off,
    /// A lane may be blocked for this long before its packets are dropped.
    After(Time),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "this is no time, expected `off`, or a time such as \"100ms\"")]
enum Word {
    Text(String),
}

impl TryFrom<Word> for Watchdog {
    type Error = String;

    fn try_from(Word::Text(text): Word) -> Result<Self, String> {
        match &text[..] {
            "off" => Ok(Self::Off),
            time => time
                .parse()
                .map(Self::After)
                .map_err(|cause| format!("{cause}, expected `off`, or a time such as \"100ms\"")),
        }
    }
}

impl From<Watchdog> for String {
    fn from(watchdog: Watchdog) -> Self {
        match watchdog {
            Watchdog::Off => "off".into(),
            Watchdog::After(time) => time.to_string(),
        }
    }
}
