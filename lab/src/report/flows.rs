//! The tables of flows, and the notes on them and on programs.

use super::star;
use crate::results::Run;
use crate::spread::Percentile;
use crate::traffic::{Ended, Times, TrafficResult};
use crate::units;

const TOTALS: [&str; 7] =
    ["run", "traffic", "flows", "unfinished", "offered load", "achieved load", "sent again"];
const BY_SIZE: [&str; 9] = [
    "run",
    "traffic",
    "size up to",
    "finished",
    "unfinished",
    "completion p50",
    "p99",
    "slowdown p50",
    "p99",
];

const SHOWN_LINES: usize = 20;

fn cell<T>(value: Option<T>, show: impl Fn(T) -> String) -> String {
    value.map_or("-".into(), show)
}

/// Returns the tables of flow totals and of FCT by size, or an empty string if no run has flows. Each run comes with
/// its title, whose column is left out if `skip` is 1.
pub(super) fn tables<'a>(runs: impl Iterator<Item = (String, &'a Run)>, skip: usize) -> String {
    let (mut totals, mut by_size) = (Vec::new(), Vec::new());
    for (title, run) in runs {
        for (name, result) in &run.traffic {
            let Some(flows) = &result.flows else { continue };
            let name = format!("{name}{}", result.saturation_remark());
            let row = |cells: &[String]| [&[title.clone(), name.clone()][skip..], cells].concat();
            let [offered, achieved] = [flows.offered_load, flows.achieved_load]
                .map(|load| cell(load, |load| format!("{:.1}%", load * 100.0)));
            totals.push(row(&[
                flows.started.to_string(),
                flows.unfinished.to_string(),
                offered,
                achieved,
                cell(flows.retransmitted, |n| n.to_string()),
            ]));

            let is_used =
                |times: &Times| times.completion_ns.samples + times.completion_ns.unfinished > 0;
            let mut sizes: Vec<_> = flows
                .by_size
                .iter()
                .map(|own| (units::size(own.up_to_bytes), own.times, &own.noisy_percentiles))
                .filter(|own| is_used(&own.1))
                .collect();
            sizes.extend(
                (sizes.len() != 1).then(|| ("all".into(), flows.times, &flows.noisy_percentiles)),
            );
            by_size.extend(sizes.into_iter().map(
                |(size, Times { completion_ns: time, slowdown }, noisy)| {
                    let [median, tail] = ["p50", "p99"].map(|name| star(noisy, name));
                    let [low, high] =
                        [(median, slowdown.p50), (tail, slowdown.p99)].map(|(star, slowdown)| {
                            cell(slowdown, |slowdown| format!("{star}{slowdown:.2}"))
                        });
                    row(&[
                        size,
                        time.samples.to_string(),
                        time.unfinished.to_string(),
                        cell(time.p50, |nanos| format!("{median}{}", units::time(nanos))),
                        cell(time.p99, |nanos| format!("{tail}{}", units::time(nanos))),
                        low,
                        high,
                    ])
                },
            ));
        }
    }
    let table = |header: &[&str], rows| super::table(2 - skip, &header[skip..], rows);
    if totals.is_empty() {
        String::new()
    } else {
        format!("\n{}\n{}", table(&TOTALS, totals), table(&BY_SIZE, by_size))
    }
}

/// Returns a warning about the flows of the traffic called `name`, if some did not finish or there are too few.
pub(super) fn caveat(name: &str, result: &TrafficResult) -> Option<String> {
    result.flows.as_ref().and_then(|flows| {
        let few = Percentile::P99.least_samples();
        let is_few = |times: &Times| (2..few).contains(&times.slowdown.samples);
        match flows.unfinished - flows.stopped.min(flows.unfinished) {
            0 if flows.stopped > 0 => Some(format!("{} flows of {name} were stopped.", flows.stopped)),
            0 => flows.by_size.iter().any(|own| is_few(&own.times)).then(|| format!("{name} has sizes with under {few} flows, whose p99 is their maximum.")),
            count => Some(format!("{count} flows of {name} did not finish, so the percentiles that fall among them are missing; unless a fault or a pause storm blocks them, a longer `drain_timeout` may help.")),
        }
    })
}

/// Returns a note on how each program of the traffic called `name` has ended.
pub(super) fn programs(name: &str, result: &TrafficResult) -> impl Iterator<Item = String> {
    result.commands.iter().flatten().map(move |ended| program(name, ended))
}

fn program(name: &str, ended: &Ended) -> String {
    let how = match (ended.stopped, ended.exit_code, ended.signal) {
        (true, ..) => "was stopped when its time was over".into(),
        (_, Some(0), _) => "exited with 0".into(),
        (_, Some(code), _) => format!("FAILED with {code}"),
        (_, _, Some(signal)) => format!("was ENDED by signal {signal}"),
        _ => "never started".into(),
    };
    let lines: Vec<_> = ended.stdout.lines().chain(ended.stderr.lines()).collect();
    let hidden = lines.len().saturating_sub(SHOWN_LINES);
    let gap =
        (hidden > 0).then(|| format!("\n  … {hidden} lines, which `--json` and `--out` keep"));
    let shown = lines[hidden..]
        .iter()
        .map(|line| format!("\n  {}", line.replace(|c: char| c.is_control() && c != '\t', "")));
    format!("{name} on {} {how}.{}", ended.host, gap.into_iter().chain(shown).collect::<String>())
}
