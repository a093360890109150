//! The table of collectives, and the notes on them and on schedules.

use crate::jobs::ScheduleResult;
use crate::jobs::collective::Slowest;

use crate::traffic::TrafficResult;
use crate::units;

pub(super) const HEADER: [&str; 9] = [
    "run",
    "collective",
    "ranks",
    "rounds",
    "time p50",
    "max",
    "bus bandwidth",
    "slowest rank",
    "link",
];

/// Returns a row for each collective, given the title and the traffic of each run.
pub(super) fn rows<'a>(
    runs: impl Iterator<Item = (String, &'a [(String, TrafficResult)])>,
) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for (title, traffic) in runs {
        for (name, result) in traffic {
            let Some(collective) = &result.collective else { continue };
            let slowest = collective.slowest.as_ref();
            let figures = [
                collective.completion_ns.p50.map(units::time),
                collective.completion_ns.max.map(units::time),
                collective.bus_bandwidth_bps.map(units::rate),
                slowest.map(|Slowest { rank, host, .. }| format!("{rank} on {host}")),
                slowest.and_then(|own| own.link).map(|[from, to]| format!("{from} -> {to}")),
            ];
            let counts =
                [collective.ranks, collective.rounds_ns.len()].map(|count| count.to_string());
            let figures = figures.map(|figure| figure.unwrap_or("-".into()));
            rows.push([&[title.clone(), name.clone()][..], &counts, &figures].concat());
        }
    }
    rows
}

/// Returns the table of collectives, or an empty string if there is none. The column of titles is left out if `skip` is 1.
pub(super) fn table<'a>(
    runs: impl Iterator<Item = (String, &'a [(String, TrafficResult)])>,
    skip: usize,
) -> String {
    let rows: Vec<_> = rows(runs).into_iter().map(|row| row[skip..].to_vec()).collect();
    if rows.is_empty() {
        String::new()
    } else {
        format!("\n{}", super::table(2 - skip, &HEADER[skip..], rows))
    }
}

/// Returns a warning if the job of the traffic called `name` has not reached its end.
pub(super) fn caveat(name: &str, result: &TrafficResult) -> Option<String> {
    let rounds = result.collective.as_ref().map(|own| (own.rounds_ns.len(), own.rounds, "rounds"));
    let operations =
        result.schedule.as_ref().map(|own| (own.finished, own.operations, "operations"));
    let (finished, all, what) =
        rounds.or(operations).filter(|(finished, all, _)| finished < all)?;
    Some(format!(
        "{name} finished {finished} of its {all} {what} within `duration` and `drain_timeout`, or its `stop`."
    ))
}

/// Returns a note on when the schedule of the traffic called `name` ended, if it has one that did.
pub(super) fn schedule(name: &str, result: &TrafficResult) -> Option<String> {
    let ScheduleResult { operations, completion_ns, .. } = result.schedule.as_ref()?;
    Some(format!(
        "{name} finished its {operations} operations in {}.",
        units::time((*completion_ns)?)
    ))
}
