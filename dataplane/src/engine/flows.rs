//! What became of the reliable flows.

use serde::{Deserialize, Serialize};
use xorfabric_proto::FlowId;

use super::merge::Merge;
use super::shard::Shard;
use crate::node::{FlowCounts, FlowOutcome, Node};

/// What the adapters know of the reliable flows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FlowReport {
    /// For each flow, up to one outcome from its sender and one from its receiver.
    pub outcomes: Vec<(FlowId, FlowOutcome)>,
    /// The counts of the flows' packets, by label. A label at the end that has none may be left out.
    pub counts: Vec<FlowCounts>,
}

impl FlowReport {
    pub(super) fn of(shard: &Shard) -> Self {
        let adapters = shard.nodes.iter().filter_map(|node| match node {
            Node::Adapter(adapter) => Some(adapter),
            _ => None,
        });
        Self {
            outcomes: adapters.flat_map(|adapter| adapter.outcomes()).collect(),
            counts: shard.env.flow_counts.clone(),
        }
    }
}

impl Merge for FlowReport {
    fn merge(&mut self, other: Self) {
        self.outcomes.extend(other.outcomes);
        for (label, counts) in other.counts.iter().enumerate() {
            FlowCounts::of(&mut self.counts, label).merge(counts);
        }
    }
}
