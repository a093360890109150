//! The bytes that chosen flows deliver in each sampling interval of a run.

use serde::{Deserialize, Serialize};
use xorfabric_proto::{FlowId, HostId};

use crate::measure::add_each;

/// The flows whose rates are recorded.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Watchlist {
    /// Flows that each get a series.
    pub flows: Vec<FlowId>,
    /// Pairs of adapters, for which each traffic gets one series of all that it sends from the first to the second.
    pub pairs: Vec<WatchedPair>,
}

/// A source and a destination whose traffic is recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchedPair {
    /// The adapter that sends, and the adapter that receives.
    pub ends: [HostId; 2],
    /// The number of the only traffic that is recorded, or `None` for every traffic.
    pub label: Option<u16>,
}

/// Some bytes that a receiver has accepted.
#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    /// The number of the traffic.
    pub label: u16,
    /// The flow, or `None` for a traffic of packets.
    pub flow: Option<FlowId>,
    /// The adapter that has sent, and the adapter that has received.
    pub ends: [HostId; 2],
    /// The number of the sampling interval.
    pub interval: usize,
    /// The IP bytes.
    pub bytes: u64,
}

/// What one flow, or all flows of a traffic between two adapters, delivered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RateSeries {
    /// The flow, or `None` for all between `ends`.
    pub flow: Option<FlowId>,
    /// The adapter that sends, and the adapter that receives.
    pub ends: [HostId; 2],
    /// The IP bytes of each interval, up to the last in which there were any.
    pub bytes: Vec<u64>,
}

/// The series of one traffic.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rates(pub Vec<RateSeries>);

impl Watchlist {
    /// Returns whether nothing is recorded.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.flows.is_empty() && self.pairs.is_empty()
    }

    /// Adds a `delivery` to each series that it belongs to among the `rates` of its traffic.
    #[cold]
    pub fn record(&self, rates: &mut Rates, delivery: Delivery) {
        let Delivery { label, flow, ends, interval, bytes } = delivery;
        let mut add = |flow| {
            let sums = rates.of(flow, ends);
            sums.resize(sums.len().max(interval + 1), 0);
            sums[interval] += bytes;
        };
        if flow.is_some_and(|flow| self.flows.contains(&flow)) {
            add(flow);
        }
        if self
            .pairs
            .iter()
            .any(|pair| pair.ends == ends && pair.label.is_none_or(|own| own == label))
        {
            add(None);
        }
    }
}

impl Rates {
    fn of(&mut self, flow: Option<FlowId>, ends: [HostId; 2]) -> &mut Vec<u64> {
        let known = self.0.iter().position(|series| series.flow == flow && series.ends == ends);
        let index = known.unwrap_or_else(|| {
            self.0.push(RateSeries { flow, ends, bytes: Vec::new() });
            self.0.len() - 1
        });
        &mut self.0[index].bytes
    }

    /// Adds what another thread or machine has recorded.
    pub fn merge(&mut self, other: &Self) {
        for series in &other.0 {
            add_each(self.of(series.flow, series.ends), &series.bytes);
        }
    }
}
