//! How full the routers' shared buffers were in each run.

use crate::results::Run;
use crate::units;

const HEADER: [&str; 5] =
    ["run", "peak in a router's pool", "pool", "peak in a lane", "its threshold then"];

/// Returns the table of buffers, or an empty string if no run has shared ones. Each run comes with its title, whose
/// column is left out if `skip` is 1.
pub(super) fn table<'a>(runs: impl Iterator<Item = (String, &'a Run)>, skip: usize) -> String {
    let row = |(title, run): (String, &Run)| {
        let used = run.snapshot.fabric.buffer?;
        let sizes = [used.peak_bytes, used.pool_bytes, used.peak_lane_bytes, used.threshold_bytes];
        Some([&[title][..], &sizes.map(units::size)].concat().split_off(skip))
    };
    let rows: Vec<_> = runs.filter_map(row).collect();
    if rows.is_empty() {
        String::new()
    } else {
        format!("\n{}", super::table(1 - skip, &HEADER[skip..], rows))
    }
}
