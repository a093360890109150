//! FCTs and slowdowns, over all flows and by flow size.

use serde::{Deserialize, Serialize};
use xorfabric_proto::Time;

use super::FlowRecord;
use crate::spread::{Spread, mean};

/// Returns the distribution of a `figure` of these `flows`.
fn spread<T: Copy>(
    flows: &[&FlowRecord],
    figure: impl Fn(&FlowRecord) -> Option<T>,
    value: fn(T) -> f64,
) -> Spread<T> {
    let all: Vec<_> = flows.iter().filter_map(|flow| figure(flow)).collect();
    let unfinished = flows.len() - all.len();
    Spread::new(all, unfinished, flows.iter().filter(|flow| is_cut_off(flow)).count(), value)
}

/// Returns whether the run ended before `flow` did.
fn is_cut_off(flow: &&FlowRecord) -> bool {
    flow.completion.is_none() && !flow.was_stopped
}

/// The FCTs and slowdowns of some flows.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Times {
    pub(crate) completion_ns: Spread<u64>,
    pub(crate) slowdown: Spread<f64>,
}

impl Times {
    fn of(flows: &[&FlowRecord]) -> Self {
        Self {
            completion_ns: spread(
                flows,
                |flow| flow.completion.map(Time::as_nanos),
                |nanos| nanos as f64,
            ),
            slowdown: spread(flows, FlowRecord::slowdown, |slowdown| slowdown),
        }
    }
}

/// The flows of up to `up_to_bytes` that are larger than those of the previous bucket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Bucket {
    pub(crate) up_to_bytes: u64,
    #[serde(flatten)]
    pub(crate) times: Times,
    /// The percentiles of `times` that the machine's lateness could explain.
    #[serde(default)]
    pub(crate) noisy_percentiles: Vec<String>,
}

/// The result of one traffic's flows. Counts cover the whole run. Times leave out flows that started in the warm-up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FlowResult {
    pub(crate) started: usize,
    pub(crate) finished: usize,
    pub(crate) unfinished: usize,
    /// The number of unfinished flows that were given up at their `stop`.
    #[serde(default)]
    pub(crate) stopped: usize,
    /// When the last flow ended, counted from the start of the run. It is `None` if the run cut a flow off.
    #[serde(default)]
    pub(super) last_end_ns: Option<u64>,
    pub(super) mean_bytes: Option<f64>,
    /// The IP bytes of the flows that started, as a share of their sources' links. `achieved_load` is that share for
    /// the bytes that arrived.
    pub(crate) offered_load: Option<f64>,
    pub(crate) achieved_load: Option<f64>,
    /// The number of retransmitted packets, or `None` for the kernel's TCP.
    pub(crate) retransmitted: Option<u64>,
    #[serde(flatten)]
    pub(crate) times: Times,
    /// The percentiles of `times` that the machine's lateness could explain.
    #[serde(default)]
    pub(crate) noisy_percentiles: Vec<String>,
    pub(crate) by_size: Vec<Bucket>,
}

impl FlowResult {
    /// Returns the part of the result that follows from the `flows` alone. The `buckets` must cover all their sizes.
    pub(super) fn of(flows: &[&FlowRecord], warmup: Time, buckets: &[u64]) -> Self {
        let finished = flows.iter().filter(|flow| flow.completion.is_some()).count();
        let mut watched: Vec<_> =
            flows.iter().copied().filter(|flow| flow.start >= warmup).collect();
        watched.sort_by_key(|flow| flow.bytes);
        let by_size = buckets.iter().scan(&watched[..], |rest, &up_to_bytes| {
            let own = rest.split_off(..rest.partition_point(|flow| flow.bytes <= up_to_bytes))?;
            Some(Bucket { up_to_bytes, times: Times::of(own), noisy_percentiles: Vec::new() })
        });
        let ends = flows.iter().filter_map(|flow| Some((flow.start + flow.completion?).as_nanos()));
        Self {
            last_end_ns: ends.max().filter(|_| !flows.iter().any(is_cut_off)),
            started: flows.len(),
            finished,
            unfinished: flows.len() - finished,
            mean_bytes: mean(flows.iter().map(|flow| flow.bytes as f64)),
            times: Times::of(&watched),
            by_size: by_size.collect(),
            ..Self::default()
        }
    }
}
