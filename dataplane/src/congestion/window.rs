//! The window that HPCC's simulator can add to an algorithm which sets a rate.

use serde::{Deserialize, Serialize};
use xorfabric_proto::Rate;
use xorfabric_proto::congestion::Path;
use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN};
use xorfabric_proto::wire::flow::HEADERS_LEN;

use super::Limits;

/// Returns the wire bytes of full packets with so much `payload`, if each gets `added` bytes of telemetry. The windows
/// of HPCC's simulator count payload, and those of an adapter count the wire.
pub(super) fn on_the_wire(payload: u64, path: &Path, added: u64) -> u64 {
    let frame = path.frame.get();
    let headers = ethernet::wire_len(TAGGED_LEN + HEADERS_LEN);
    (payload as f64 * (frame + added) as f64 / frame.saturating_sub(headers).max(1) as f64) as u64
}

/// What limits the bytes in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Window {
    /// Only the rate limits them.
    None,
    /// The window is one BDP.
    Fixed,
    /// The window is one BDP at the line rate, and shrinks with the rate.
    Scaled,
}

impl Window {
    /// Returns the limits of a sender at `bps`, on this `path`.
    pub(super) fn limits(self, bps: f64, path: &Path) -> Limits {
        let bdp = || on_the_wire(path.bdp().get(), path, 0);
        let window = match self {
            Self::None => u64::MAX,
            Self::Fixed => bdp(),
            Self::Scaled => (bdp() as f64 * bps / path.line_rate.as_bps() as f64).round() as u64,
        };
        Limits::new(Rate::bps(bps.ceil() as u64), window.max(1))
    }
}
