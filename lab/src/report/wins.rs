//! The demo's tables of the two cases in which a code beats routing, each beside its controls. Their links are too fast
//! to run live, so they are always simulated.

use serde_json::Value;

use super::table;
use crate::{Error, Experiment, Registry, RunOptions, Source, units};

/// The title and the settings of each run of `dead-spine`. Without repair, packets are sprayed over the same paths.
const DEAD_SPINE: [(&str, &[&str]); 3] = [
    ("spraying", &["repair.paths=1", "routing.granularity=packet"]),
    ("duplicates", &["repair.scheme=duplicate"]),
    ("parity", &[]),
];
const ALL_REDUCE: [(&str, &[&str]); 2] =
    [("ring", &["traffic.job.collective.algorithm=ring"]), ("in the routers", &[])];

/// Simulates the built-in scenario `name` with the settings of each of the `runs`, and returns a row for each. `cells`
/// is given the result of the scenario's traffic.
fn rows(
    name: &str,
    runs: &[(&str, &[&str])],
    registry: &Registry,
    cells: impl Fn(&Value) -> Vec<Option<String>>,
) -> Result<Vec<Vec<String>>, Error> {
    let row = |(title, sets): &(&str, &[&str])| {
        let set = sets.iter().map(ToString::to_string).collect();
        let options = RunOptions { sim: true, set, ..RunOptions::default() };
        let results = Experiment::new(Source::built_in(name, registry)?, options)?.results()?;
        let traffic =
            results["runs"][0]["traffic"].as_object().into_iter().flat_map(|all| all.values());
        let cells = traffic.flat_map(&cells).map(|cell| cell.unwrap_or("-".into()));
        Ok([title.to_string()].into_iter().chain(cells).collect())
    };
    runs.iter().map(row).collect()
}

/// Runs both cases, and returns their tables.
pub(crate) fn wins(registry: &Registry) -> Result<String, Error> {
    let dead_spine = rows("dead-spine", &DEAD_SPINE, registry, |traffic| {
        vec![
            traffic["lost"].as_u64().map(|lost| lost.to_string()),
            traffic["throughput_bps"].as_f64().map(units::rate),
            traffic["latency_ns"]["p999"].as_u64().map(units::time),
        ]
    })?;
    let all_reduce = rows("in-network", &ALL_REDUCE, registry, |traffic| {
        let collective = &traffic["collective"];
        vec![
            collective["completion_ns"]["max"].as_u64().map(units::time),
            collective["algorithm_bandwidth_bps"].as_f64().map(units::rate),
        ]
    })?;
    Ok(format!(
        "\nThe XOR ties with plain detours above. In these two cases, simulated at 100 Gbit/s, the code itself wins.\n\n{}\n{}",
        table(1, &["one of 8 spines dies", "lost", "throughput", "p99.9"], dead_spine),
        table(1, &["all-reduce of 16 MB on 16 hosts", "time", "algorithm bandwidth"], all_reduce),
    ))
}
