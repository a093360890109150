//! The table of `demo --guests`.

use super::{VICTIM, notes, table, tails, varied, verdict};
use crate::demo::{DEMO_KEYS, mechanism};
use crate::guests::NO_COMPUTING_TIME;
use crate::results::Run;
use crate::units;

/// Returns the mean, the p50 and the p99 that `redis-benchmark --csv` has printed as the victim.
fn benchmark(run: &Run) -> Option<[String; 3]> {
    let (_, victim) = run.traffic.iter().find(|(name, _)| name == VICTIM)?;
    let mut reader = csv::Reader::from_reader(victim.commands.as_ref()?.first()?.stdout.as_bytes());
    let row: std::collections::HashMap<String, String> = reader.deserialize().next()?.ok()?;
    let number = |column: &str| row.get(column)?.parse::<f64>().ok();
    let time = |column| number(column).map(|millis| format!("{:.0} us", millis * 1e3));
    Some([time("avg_latency_ms")?, time("p50_latency_ms")?, time("p99_latency_ms")?])
}

/// Returns a row for each run, with what Redis's own benchmark has measured and what the heavy flows got.
pub(crate) fn guest_demo(runs: &[&Run]) -> String {
    let title = |run: &&Run| {
        format!("{} {}", mechanism(&run.varied), varied(&run.varied[DEMO_KEYS.len()..]))
    };
    let titles: Vec<_> = runs.iter().map(|run| title(run).trim_end().to_owned()).collect();
    let rows = titles.iter().zip(runs).map(|(title, run)| {
        let heavy =
            units::rate(run.traffic.iter().filter_map(|(_, result)| result.throughput_bps).sum());
        let rest = [heavy, run.snapshot.fabric.counters.pause_frames.to_string(), verdict(run)];
        [&[title.clone()][..], &benchmark(run).unwrap_or(["-"; 3].map(String::from)), &rest]
            .concat()
    });
    let header = ["mechanism", "Redis GET mean", "p50", "p99", "heavy flows", "pauses", "verdict"];
    let is_victim: fn(&str) -> bool = |name| name == VICTIM;
    // What the programs printed is of interest only if something went wrong.
    let notes = match runs.iter().all(|run| run.fidelity.faithful && benchmark(run).is_some()) {
        true => format!("\n{NO_COMPUTING_TIME}\n"),
        false => notes(runs, &titles, is_victim),
    };
    format!("{}{}{notes}", table(1, &header, rows), tails(runs, &titles, is_victim))
}
