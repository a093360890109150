//! Packets that never arrived. They have no latency, so each plot of latency reports them in its legend.

use crate::traffic::TrafficResult;

/// The shares of the offered packets that were lost, refused or stuck.
#[derive(Clone, Copy, Default)]
pub(super) struct Missing {
    lost: f64,
    refused: f64,
    stuck: f64,
}

impl Missing {
    pub(super) fn of(result: &TrafficResult) -> Self {
        let counts = result.counts.unwrap_or_default();
        let [lost, refused, stuck] = [counts.lost, counts.refused, counts.stuck]
            .map(|count| count as f64 / counts.offered.max(1) as f64);
        Self { lost, refused, stuck }
    }

    /// Returns the larger of each share.
    pub(super) fn max(self, other: Self) -> Self {
        Self {
            lost: self.lost.max(other.lost),
            refused: self.refused.max(other.refused),
            stuck: self.stuck.max(other.stuck),
        }
    }

    /// Returns the remark that follows a label, with `lead` before the shares. The remark is empty if
    /// all packets arrived.
    pub(super) fn remark(self, lead: &str) -> String {
        let shares = [(self.lost, "lost"), (self.refused, "refused"), (self.stuck, "stuck")];
        // The share is rounded up, so that a few packets do not read as none.
        let part = |(share, what): (f64, _)| match (share * 1000.0).ceil() / 10.0 {
            0.0 => None,
            percent => Some(format!("{percent}% {what}")),
        };
        let parts: Vec<_> = shares.into_iter().filter_map(part).collect();
        if parts.is_empty() { String::new() } else { format!(" ({lead}{})", parts.join(", ")) }
    }
}
