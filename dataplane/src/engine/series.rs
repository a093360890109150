//! The load, pauses and queues of links, sampled at even intervals through a run.

use serde::{Deserialize, Serialize};
use xorfabric_proto::{NodeId, Time};

use super::merge::Merge;
use crate::measure::add_each;
use crate::node::{Env, FlowControl, Node};

/// What one link did in one interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    /// The share of the interval for which the link sent. It is 0 if the link is not paced.
    pub load: f32,
    /// The share of the interval for which any lane was paused, or out of credit.
    pub paused: f32,
    /// The most bytes that waited for the link.
    pub peak_queue_bytes: u32,
}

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

/// Records one shard's part of a [`TimeSeries`].
pub(super) struct Sampler {
    /// When the next sample is due. The first sample only starts an interval.
    pub(super) due: Time,
    interval: Time,
    samples_left: usize,
    /// The busy and the paused time of each port at the last sample.
    last: Vec<[Time; 2]>,
    series: TimeSeries,
}

impl Default for Sampler {
    fn default() -> Self {
        Self::new(std::iter::empty(), Time::ZERO, Time::NEVER, 0)
    }
}

impl Sampler {
    /// Returns a sampler of `count` intervals from `origin` on, for ports that belong to these `senders`.
    pub(super) fn new(
        senders: impl Iterator<Item = NodeId>,
        origin: Time,
        interval: Time,
        count: usize,
    ) -> Self {
        let links = senders.map(|sender| (sender, Vec::with_capacity(count))).collect();
        let due = if count > 0 { origin } else { Time::NEVER };
        Self {
            due,
            interval,
            samples_left: count + 1,
            last: Vec::new(),
            series: TimeSeries { links, accepted_bytes: Vec::new() },
        }
    }

    /// Takes the sample that is due.
    #[cold]
    pub(super) fn sample(&mut self, nodes: &mut [Node], env: &Env) {
        let before = std::mem::take(&mut self.last);
        let ports = nodes.iter_mut().flat_map(|node| node.ports_mut());
        for (index, (port, (_, intervals))) in ports.zip(&mut self.series.links).enumerate() {
            let busy = port.link.busy_time(env.now).unwrap_or_default();
            let paused = port.flow.paused_time(env.now);
            let share = |time: Time| (time.as_secs() / self.interval.as_secs()) as f32;
            let peak_queue_bytes = port.depth.take_recent_peak().try_into().unwrap_or(u32::MAX);
            if let Some(&[was_busy, was_paused]) = before.get(index) {
                intervals.push(Interval {
                    load: share(busy - was_busy),
                    paused: share(paused - was_paused),
                    peak_queue_bytes,
                });
            }
            self.last.push([busy, paused]);
        }
        if !before.is_empty() {
            self.series
                .accepted_bytes
                .push(env.flow_counts.iter().map(|counts| counts.accepted_bytes).collect());
        }
        self.samples_left -= 1;
        self.due = if self.samples_left > 0 { self.due + self.interval } else { Time::NEVER };
    }

    /// Returns the completed intervals.
    pub(super) fn into_series(self) -> TimeSeries {
        self.series
    }
}
