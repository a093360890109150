//! The load, pauses and queues of links, sampled at even intervals through a run.

use serde::{Deserialize, Serialize};
use xorfabric_proto::NodeId;

use super::merge::Merge;
use super::sampler::{Interval, Sampler};
use super::shard::Shard;
use crate::measure::add_each;

/// A run, interval by interval.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimeSeries {
    /// The sender and the intervals of each link, in the order of a snapshot's links.
    pub links: Vec<(NodeId, Vec<Interval>)>,
    /// For each interval and label, the IP bytes that the receivers of flows had accepted by the interval's end.
    pub accepted_bytes: Vec<Vec<u64>>,
}

impl Merge for TimeSeries {
    fn merge(&mut self, other: Self) {
        self.links.extend(other.links);
        self.links.sort_by_key(|(sender, _)| *sender);
        // A shard that was behind has fewer intervals.
        let count = self.links.iter().map(|(_, intervals)| intervals.len()).min().unwrap_or(0);
        self.links.iter_mut().for_each(|(_, intervals)| intervals.truncate(count));
        self.accepted_bytes.resize(count, Vec::new());
        self.accepted_bytes
            .iter_mut()
            .zip(other.accepted_bytes)
            .for_each(|(sums, own)| add_each(sums, &own));
    }
}

impl TimeSeries {
    /// Removes and returns the intervals that `shard` has begun, and ends its sampling.
    pub(super) fn take(shard: &mut Shard) -> Self {
        let (mut links, mut count) = (Vec::new(), 0);
        for ((node, sampler), &id) in
            shard.nodes.iter_mut().zip(&mut shard.samplers).zip(&shard.ids)
        {
            sampler.finish(node, shard.env.now);
            count = sampler.taken.saturating_sub(1);
            let sampler = std::mem::replace(sampler, Sampler::NONE);
            links.extend(sampler.into_intervals().map(|intervals| (id, intervals)));
        }
        let mut accepted_bytes = vec![Vec::new(); count];
        for counts in &shard.env.flow_counts {
            let at = |sample| counts.accepted_bytes.get(sample).copied().unwrap_or(0);
            let mut sum = at(0);
            for (interval, sums) in accepted_bytes.iter_mut().enumerate() {
                sum += at(interval + 1);
                sums.push(sum);
            }
        }
        Self { links, accepted_bytes }
    }
}
