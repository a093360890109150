//! The sampling intervals of a run.

use xorfabric_proto::Time;

use crate::scenario::{Case, Stream};

/// The most samples, as intervals times link directions. The engine keeps them all until the run ends.
const MOST_RECORDS: usize = 1 << 21;

/// The most intervals of a drain, and the most samples of a run with those.
const MOST_IN_DRAIN: usize = 10_000;
const MOST_RECORDS_WITH_DRAIN: usize = 1 << 23;

/// The length and the number of the sampling intervals of a run.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct Intervals {
    /// When the first interval starts.
    #[serde(with = "xorfabric_proto::nanos")]
    pub(crate) start: Time,
    #[serde(with = "xorfabric_proto::nanos")]
    pub(crate) length: Time,
    /// The intervals from `start` to the end of `duration`.
    pub(crate) measured: usize,
    /// The most intervals in all. They go on through the drain if the scenario has chosen links or flows.
    pub(crate) most: usize,
}

/// Returns when `stream` first sends.
fn first_start(stream: &Stream) -> Time {
    let listed = stream.flows().and_then(|flows| flows.supply.listed()).into_iter().flatten();
    stream.start + listed.map(|flow| flow.start).min().unwrap_or_default()
}

impl Intervals {
    pub(crate) const NONE: Self =
        Self { start: Time::ZERO, length: Time::NEVER, measured: 0, most: 0 };

    pub(crate) fn of(case: &Case) -> Self {
        let (scenario, directions) = (&case.scenario, (2 * case.plan.link_count()).max(1));
        // The flows of ns-3's files start at 2 s and last milliseconds, so all of them would fall into one interval.
        let first = case.streams.iter().map(first_start).min().unwrap_or_default();
        let is_mostly_idle = first > scenario.duration / 2 && first < scenario.duration;
        let start = if is_mostly_idle { first } else { Time::ZERO };
        let span = scenario.duration - start;
        let measured =
            scenario.report.intervals.min(MOST_RECORDS / directions).min(span.as_nanos() as usize);
        if measured == 0 {
            return Self::NONE;
        }
        let length = span / measured as u64;
        let all = (span + scenario.drain_timeout).as_nanos().div_ceil(length.as_nanos()) as usize;
        let most = match case.watched.is_empty() {
            true => measured,
            false => all.min(measured + MOST_IN_DRAIN).min(MOST_RECORDS_WITH_DRAIN / directions),
        };
        Self { start, length, measured, most }
    }

    /// Returns the number of the interval that has the time `now`, if one has.
    #[inline]
    pub(crate) fn at(self, now: Time) -> Option<usize> {
        Some(((now - self.start).as_nanos() / self.length.as_nanos()) as usize)
            .filter(|&number| number < self.most)
    }

    /// Adds `bytes` that arrived at `now` to that interval's entry in `sums`.
    #[inline]
    pub(crate) fn add(self, sums: &mut Vec<u64>, now: Time, bytes: u64) {
        if let Some(number) = self.at(now) {
            sums.resize(sums.len().max(number + 1), 0);
            sums[number] += bytes;
        }
    }
}
