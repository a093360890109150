//! The flows of a traffic that has passed its checks: where they come from, and what carries them.

use xorfabric_proto::mechanism::Chosen;
use xorfabric_proto::settings::Spray;
use xorfabric_proto::wire::flow::HEADERS_LEN;

use super::adapters::Pins;
use crate::import::{Cdf, Listed, Matrix};
use crate::jobs::collective::Collective;
use crate::jobs::goal::Placed;
use crate::workload::WorkloadInfo;

/// The number of quantiles of a size distribution over which the unused part of a flow's last packet is averaged.
const STRATA: u32 = 4096;

/// Where flows come from.
#[derive(Debug)]
pub(crate) enum Supply {
    Drawn(Cdf),
    Listed(Vec<Listed>),
    /// A connection matrix in which flows wait for others.
    Triggered(Box<Matrix>),
    Goal(Box<Placed>),
    /// A collective, and an estimate of the most rounds for which the run has time.
    Collective(Box<Collective>, usize),
    /// A registered workload starts the flows during the run. With `None`, the run's application does.
    Workload(Option<Box<(Chosen, WorkloadInfo)>>),
}

#[derive(Debug)]
pub(crate) struct Flows {
    pub(crate) supply: Supply,
    /// The kernel's congestion control, if the flows use TCP.
    pub(crate) tcp: Option<String>,
    /// The number of the flows' transport in the tables, unless they use TCP. 0 is go-back-N.
    pub(crate) transport: u8,
    pub(crate) spray: Spray,
    pub(crate) pins: Pins,
    /// The upper edge in bytes of each size bucket of the report, rising. The last bucket holds all remaining flows.
    pub(crate) buckets: Vec<u64>,
    /// A description for people of how the flows' file was read, such as its units.
    pub(crate) reading: String,
}

impl Flows {
    /// Returns flows from `supply` that go-back-N sends.
    pub(crate) fn of(supply: Supply) -> Self {
        Self {
            supply,
            tcp: None,
            transport: 0,
            spray: Spray::default(),
            pins: Pins::default(),
            buckets: Vec::new(),
            reading: String::new(),
        }
    }
}

impl Supply {
    /// Returns whether the flows start while the run goes on, in reaction to others.
    pub(crate) fn is_workload(&self) -> bool {
        !matches!(self, Self::Drawn(_) | Self::Listed(_))
    }

    /// Returns the flows that a file lists with their times, if it does.
    pub(crate) fn listed(&self) -> Option<&[Listed]> {
        match self {
            Self::Listed(all) => Some(all),
            Self::Triggered(matrix) => Some(&matrix.flows),
            _ => None,
        }
    }

    /// Returns the number of flows and their payload, if those are known before the run.
    pub(crate) fn totals(&self) -> Option<(f64, f64)> {
        let add = |(count, sum), bytes: u64| (count + 1.0, sum + bytes as f64);
        match self {
            Self::Goal(placed) => Some(placed.goal.messages().fold((0.0, 0.0), add)),
            Self::Collective(collective, rounds) => {
                let (_, bytes) = collective.messages().fold((0.0, 0.0), add);
                Some((collective.flows_per_round() as f64 * *rounds as f64, bytes * *rounds as f64))
            }
            _ => Some(self.listed()?.iter().map(|flow| flow.bytes).fold((0.0, 0.0), add)),
        }
    }

    /// Returns the mean payload of a flow, if that is known before the run.
    pub(crate) fn mean_bytes(&self) -> Option<f64> {
        match self {
            Self::Drawn(cdf) => Some(cdf.mean()),
            _ => self.totals().filter(|(count, _)| *count > 0.0).map(|(count, sum)| sum / count),
        }
    }

    /// Returns the mean IP bytes of a flow, headers included, if a full packet has `packet_len` IP bytes.
    pub(super) fn mean_ip_bytes(&self, packet_len: usize) -> f64 {
        let payload = (packet_len - HEADERS_LEN) as u64;
        let unused = |bytes: u64| (bytes.next_multiple_of(payload) - bytes) as f64;
        let unused = match self {
            Self::Drawn(cdf) => {
                let sizes = (0..STRATA)
                    .map(|stratum| cdf.size_at((f64::from(stratum) + 0.5) / f64::from(STRATA)));
                sizes.map(unused).sum::<f64>() / f64::from(STRATA)
            }
            // No other flows arrive at a rate, so they need no exact mean.
            _ => 0.0,
        };
        let mean = self.mean_bytes().unwrap_or(0.0);
        mean + (mean + unused) / payload as f64 * HEADERS_LEN as f64
    }

    pub(crate) fn largest(&self) -> u64 {
        match self {
            Self::Drawn(cdf) => cdf.size_at(1f64.next_down()),
            Self::Goal(placed) => placed.goal.messages().max().unwrap_or(0),
            Self::Collective(own, _) => {
                own.messages().max().unwrap_or(0).div_ceil(own.slices as u64)
            }
            _ => self.listed().into_iter().flatten().map(|flow| flow.bytes).max().unwrap_or(0),
        }
    }
}
