//! Results as text for a terminal.

mod buffers;
mod coding;
mod flows;
mod guest_demo;
mod html;
mod jobs;
mod outages;
mod seeds;
mod wins;

use comfy_table::{CellAlignment, Table, presets};
use xorfabric_dataplane::{Distribution, Drops};

pub(crate) use self::guest_demo::guest_demo;
pub use self::html::rebuild_report;
pub(crate) use self::html::{
    REPORT, lock_result_folder, possible_report_files, write_demo, write_report,
};
pub(crate) use self::outages::outages;
pub(crate) use self::wins::wins;
use crate::Override;
use crate::demo::DEMO_KEYS;
use crate::guests::NO_COMPUTING_TIME;
use crate::results::{Mode, Results, Run};
use crate::traffic::{Counts, TrafficResult};
use crate::units;

const VICTIM: &str = "victim";
const MOST_TAILS: usize = 24;
pub(crate) const STAR_NOTE: &str =
    "* This machine's own lateness could explain much of this figure.";
const WITHOUT_MACHINE_NOTE: &str = "\"Measured\" is what hosts saw. \"Without machine\" is the time in the fabric of this run's packets that met no stall, nor the queues that one left behind.";

/// Formats a table whose first `labels` columns are words, and the rest figures.
pub(crate) fn table(
    labels: usize,
    header: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header).add_rows(rows);
    table
        .column_iter_mut()
        .skip(labels)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt() + "\n"
}

/// Returns the reasons for which anything was dropped, with their counts.
pub(crate) fn drops(drops: &Drops) -> String {
    let reasons: Vec<_> = drops
        .iter()
        .filter(|&(_, count)| count > 0)
        .map(|(name, n)| format!("{n} {name}"))
        .collect();
    if reasons.is_empty() { "0".into() } else { reasons.join(", ") }
}

/// Returns the star that goes before a figure, if its `percentile` is among the `noisy` ones.
fn star(noisy: &[String], percentile: &str) -> &'static str {
    if noisy.iter().any(|name| name == percentile) { "* " } else { "" }
}

/// Returns the measured p50, p99 and p99.9, each with a star if the machine makes up a good part of it. If the table
/// `has_live_runs`, the same three without the machine's share follow.
fn percentiles(result: &TrafficResult, has_live_runs: bool) -> Vec<String> {
    let cells = |latency: Option<Distribution>, noisy: &[String]| {
        let latency = latency.unwrap_or_default();
        [("p50", latency.p50), ("p99", latency.p99), ("p999", latency.p999)].map(|(name, nanos)| {
            nanos.map_or("-".into(), |nanos| format!("{}{}", star(noisy, name), units::time(nanos)))
        })
    };
    let mut all = cells(result.latency_ns, &result.noisy_percentiles).to_vec();
    if has_live_runs {
        all.extend(cells(result.latency_without_machine_ns, &[]));
    }
    all
}

/// Returns the headings of the columns that [`percentiles`] fills.
fn percentile_headings(has_live_runs: bool) -> &'static [&'static str] {
    if has_live_runs {
        &["measured p50", "p99", "p99.9", "without machine p50", "p99", "p99.9"]
    } else {
        &["p50", "p99", "p99.9"]
    }
}

/// Returns whether a table shows any figure of `result` with a star.
fn has_star(result: &TrafficResult) -> bool {
    let is_shown = |name: &String| name != "max" && name != "p95";
    let of_flows = result.flows.iter().flat_map(|flows| {
        flows.by_size.iter().flat_map(|own| &own.noisy_percentiles).chain(&flows.noisy_percentiles)
    });
    result.noisy_percentiles.iter().chain(of_flows).any(is_shown)
}

/// Returns the varied values that set a run apart, as `key=value` pairs.
fn varied(values: &[Override]) -> String {
    values
        .iter()
        .map(|varied| format!("{}={}", varied.key, varied.text))
        .collect::<Vec<_>>()
        .join(" ")
}

fn verdict(run: &Run) -> String {
    verdict_of(run.fidelity.faithful, run.snapshot.fabric.deadlocked, run.mode).into()
}

fn verdict_of(is_faithful: bool, has_deadlocked: bool, mode: Mode) -> &'static str {
    match (is_faithful, mode) {
        (false, _) => "NOT FAITHFUL",
        _ if has_deadlocked => "DEADLOCKED",
        (true, Mode::Sim) => "simulated",
        (true, Mode::Live) => "faithful",
    }
}

/// Returns the text report of `results`: a table of each traffic, one of the fabric, and further tables and notes.
pub(crate) fn runs(results: &Results) -> String {
    let runs = &results.runs[..];
    let titles: Vec<_> = runs.iter().map(|run| varied(&run.varied)).collect();
    // A single run needs no column to tell it from others.
    let skip = usize::from(titles.iter().all(String::is_empty));
    let titled = || titles.iter().cloned().zip(runs.iter().copied());

    let is_live = runs.iter().any(|run| run.mode == Mode::Live);

    let header = ["run", "traffic", "offered", "refused", "delivered", "lost", "throughput"];
    let header = [&header, percentile_headings(is_live)].concat();
    let rows = titled().flat_map(|(title, run)| {
        run.traffic.iter().map(move |(name, result)| {
            let counts = result.counts.map_or(["-"; 4].map(String::from), |all| {
                [all.offered, all.refused, all.delivered, all.lost].map(|n| n.to_string())
            });
            let row = [
                &[title.clone(), format!("{name}{}", result.saturation_remark())][..],
                &counts,
                &[result.throughput_bps.map_or("-".into(), units::rate)],
                &percentiles(result, is_live),
            ];
            row.concat().split_off(skip)
        })
    });
    let traffic = table(2 - skip, &header[skip..], rows);

    let header = [
        "run",
        "verdict",
        "backend",
        "routing",
        "pause frames",
        "coded",
        "recovery",
        "peak queue",
        "drops",
    ];
    let rows = titled().map(|(title, run)| {
        let (fabric, counters) = (&run.snapshot.fabric, &run.snapshot.fabric.counters);
        let counts = [counters.pause_frames, counters.coded_packets, counters.recovery_packets]
            .map(|n| n.to_string());
        let routing = run.scenario.settings.routing.algorithm.clone();
        let row = [
            &[title, verdict(run), run.engine.backend.clone(), routing][..],
            &counts,
            &[units::size(fabric.peak_queue_bytes), drops(&counters.drops)],
        ];
        row.concat().split_off(skip)
    });
    let fabric = table(4 - skip, &header[skip..], rows);
    let heading =
        |title: &str| if title.is_empty() { "outage".into() } else { format!("outage in {title}") };
    let outages: String = titled()
        .map(|(title, run)| {
            outages(
                &heading(&title),
                (&run.snapshot.outages, &run.snapshot.fabric, &run.snapshot.links),
            )
        })
        .collect();
    let buffers = buffers::table(titled(), skip);
    let coding = coding::table(titled(), skip);
    let (flows, seeds) = (flows::tables(titled(), skip), seeds::table(&results.over_seeds));
    let (tails, notes) = (tails(runs, &titles, |_| true), notes(runs, &titles, |_| true));
    let collectives = jobs::table(titled().map(|(title, run)| (title, &run.traffic[..])), skip);
    format!(
        "{traffic}{flows}{collectives}\n{fabric}{buffers}{coding}{outages}{seeds}{tails}{notes}"
    )
}

/// Returns the demo's text report, with a row for each mechanism that shows what the victim and the heavy flows get.
/// Each combination of other varied values has a table of its own.
pub(crate) fn demo(runs: &[&Run]) -> String {
    const COLUMNS: [&str; 6] = ["heavy flows", "pauses", "drops", "refused", "backend", "verdict"];
    let is_live = runs.iter().any(|run| run.mode == Mode::Live);
    let headings = percentile_headings(is_live);
    let first_heading = format!("{VICTIM} {}", headings[0]);
    let mechanism = |run: &Run| crate::demo::mechanism(&run.varied);
    let others = |run: &Run| varied(&run.varied[DEMO_KEYS.len()..]);
    let row = |run: &Run| {
        let (victim, heavy): (Vec<_>, Vec<_>) =
            run.traffic.iter().partition(|(name, _)| name == VICTIM);
        let latency = percentiles(
            victim.first().map_or(&TrafficResult::default(), |victim| &victim.1),
            is_live,
        );
        let remark = heavy.iter().map(|(_, result)| result.saturation_remark()).max();
        let heavy = units::rate(heavy.iter().filter_map(|(_, result)| result.throughput_bps).sum())
            + remark.unwrap_or_default();
        let counters = &run.snapshot.fabric.counters;
        let counts = [counters.pause_frames, counters.drops.total(), counters.refused]
            .map(|n| n.to_string());
        [
            &[mechanism(run).into()][..],
            &latency,
            &[heavy],
            &counts,
            &[run.engine.backend.clone(), verdict(run)],
        ]
        .concat()
    };
    let mut combinations = Vec::new();
    for combination in runs.iter().copied().map(others) {
        combinations.extend((!combinations.contains(&combination)).then_some(combination));
    }
    let tables = combinations.into_iter().map(|combination| {
        let compared = runs.iter().copied().filter(|run| others(run) == combination);
        let routing = compared.clone().map(|run| &run.scenario.settings.routing.algorithm).next();
        let corner = format!("{} routing {combination}", routing.map_or("", String::as_str));
        let header = [&[corner.trim_end(), &first_heading], &headings[1..], &COLUMNS].concat();
        table(1, &header, compared.map(row))
    });
    let titles: Vec<_> = runs
        .iter()
        .map(|run| format!("{} {}", mechanism(run), others(run)).trim_end().to_owned())
        .collect();
    format!(
        "{}{}{}",
        tables.collect::<Vec<_>>().join("\n"),
        tails(runs, &titles, |name| name == VICTIM),
        notes(runs, &titles, |name| name == VICTIM)
    )
}

/// Returns a line for each traffic that `shown` picks, which says where its tail latency went.
fn tails(runs: &[&Run], titles: &[String], shown: fn(&str) -> bool) -> String {
    let mut lines = titles.iter().zip(runs).flat_map(|(title, run)| {
        let prefix = if title.is_empty() { String::new() } else { format!("{title}: ") };
        run.traffic.iter().filter(move |(name, _)| shown(name)).filter_map(move |(name, result)| {
            Some(format!("{prefix}{name}: {}\n", result.tail.as_ref()?.sentence("->")))
        })
    });
    let first: String = lines.by_ref().take(MOST_TAILS).collect();
    match lines.count() {
        _ if first.is_empty() => first,
        0 => format!("\n{first}"),
        more => format!("\n{first}… and {more} more, which `--out` and `--json` have.\n"),
    }
}

/// Returns the notes for which the tables have no column. `shown` picks the traffic whose latency the tables show.
fn notes(runs: &[&Run], titles: &[String], shown: fn(&str) -> bool) -> String {
    let mut notes = Vec::new();
    let results = || runs.iter().flat_map(|run| &run.traffic).filter(|(name, _)| shown(name));
    if results().any(|(_, result)| has_star(result)) {
        notes.push(STAR_NOTE.to_owned());
    }
    if results().any(|(_, result)| result.latency_without_machine_ns.is_some()) {
        notes.push(WITHOUT_MACHINE_NOTE.to_owned());
    }
    for (title, run) in titles.iter().zip(runs) {
        let prefix = if title.is_empty() { String::new() } else { format!("{title}: ") };
        if !run.fidelity.faithful {
            notes.push(format!("{prefix}NOT FAITHFUL:\n  {}", run.fidelity.reasons.join("\n  ")));
        }
        if let Some(dropped @ 1..) = run.guests.as_ref().map(|guests| guests.dropped_packets) {
            notes.push(format!(
                "{prefix}guests fell behind, and dropped {dropped} packets at their NICs and UDP sockets. That is not the fabric's loss."
            ));
        }
        if run.snapshot.fabric.deadlocked && !run.fidelity.faithful {
            notes.push(format!("{prefix}the fabric DEADLOCKED."));
        }
        if let counters = &run.snapshot.fabric.counters
            && counters.watchdog_detections > 0
        {
            notes.push(format!(
                "{prefix}the watchdog fired at {} port(s), and restored {}.",
                counters.watchdog_detections, counters.watchdog_restores
            ));
        }
        for (name, result) in &run.traffic {
            let own = caveats(name, result, shown(name))
                .into_iter()
                .chain(jobs::schedule(name, result))
                .chain(flows::programs(name, result));
            notes.extend(own.map(|note| format!("{prefix}{note}")));
        }
    }
    if runs.iter().any(|run| run.guests.is_some()) {
        notes.push(NO_COMPUTING_TIME.into());
    }
    if notes.is_empty() { String::new() } else { format!("\n{}\n", notes.join("\n")) }
}

/// Returns the warnings about the figures of the traffic called `name`. Warnings about its latency are left out unless
/// the latency is `shown`.
fn caveats(name: &str, result: &TrafficResult, shown: bool) -> Vec<String> {
    let mut notes = Vec::new();
    if shown && result.saturated == Some(true) {
        notes.push(format!(
            "{name} is saturated: the fabric fell behind what was offered, so its times depend on `duration` and on the buffers."
        ));
    }
    notes.extend(jobs::caveat(name, result));
    notes.extend(flows::caveat(name, result));
    let Some(Counts { stuck, corrupt, duplicated, reordered, .. }) = result.counts else {
        return notes;
    };
    notes.extend(match result.latency_ns.map(|latency| latency.samples) {
        _ if !shown => None,
        None => Some(format!("{name} has no latency: its machines have no clock in common.")),
        _ if result.flows.is_some() => None,
        Some(0) => {
            Some(format!("{name} has no latency: no packet due after the warm-up was delivered."))
        }
        Some(samples @ ..1000) => {
            Some(format!("{name} has only {samples} samples, too few for its tail."))
        }
        _ => None,
    });
    let harms = [
        (stuck, "stuck after the drain"),
        (corrupt, "corrupt"),
        (duplicated, "duplicated"),
        (reordered, "reordered"),
    ];
    let harms: Vec<_> =
        harms.iter().filter(|harm| harm.0 > 0).map(|(n, harm)| format!("{n} {harm}")).collect();
    notes.extend((!harms.is_empty()).then(|| format!("packets of {name}: {}.", harms.join(", "))));
    notes
}
