//! The sampling intervals of a run.

use xorfabric_proto::Time;

use crate::scenario::Case;

/// The most samples, as intervals times link directions. The engine keeps them all until the run ends.
const MOST_RECORDS: usize = 1 << 21;

/// The length and the number of the sampling intervals into which a run's `duration` is cut.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct Intervals {
    #[serde(with = "xorfabric_proto::nanos")]
    pub(crate) length: Time,
    pub(crate) count: usize,
}

impl Intervals {
    pub(crate) const NONE: Self = Self { length: Time::NEVER, count: 0 };

    pub(crate) fn of(case: &Case) -> Self {
        let (duration, most) =
            (case.scenario.duration, MOST_RECORDS / (2 * case.plan.link_count()).max(1));
        match case.scenario.report.intervals.min(most).min(duration.as_nanos() as usize) {
            0 => Self::NONE,
            count => Self { length: duration / count as u64, count },
        }
    }

    /// Adds `bytes` that arrived at `now` to that interval's entry in `sums`.
    #[inline]
    pub(crate) fn add(self, sums: &mut Vec<u64>, now: Time, bytes: u64) {
        sums.resize(self.count, 0);
        if let Some(sum) = sums.get_mut((now.as_nanos() / self.length.as_nanos()) as usize) {
            *sum += bytes;
        }
    }
}
