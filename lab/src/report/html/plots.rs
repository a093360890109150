//! Chooses the plots of a result, and the data that goes into each.

use std::collections::BTreeMap;

use serde::Deserialize;
use xorfabric_dataplane::Distribution;
use xorfabric_proto::Rate;

use super::axis::{Axis, Unit};
use super::bars;
use super::chart::{Chart, Line};
use super::figure::Figure;
use super::missing::Missing;
use super::saved::Run;
use crate::fidelity::NOISE_SHARE;
use crate::files::label_for;
use crate::results::Mode;
use crate::traffic::{Times, TrafficResult};

const fn linear(title: &'static str, column: &'static str, unit: Unit) -> Axis {
    Axis { title, column, unit, is_log: false }
}

const fn log(title: &'static str, column: &'static str, unit: Unit) -> Axis {
    Axis { title, column, unit, is_log: true }
}

const THROUGHPUT: Axis = linear("Throughput", "throughput", Unit::BitsPerSecond);

/// Returns the form that a `name` from a scenario has in file names.
pub(super) fn slug(name: &str) -> String {
    label_for(name, "_-", 48)
}

fn chart(
    name: String,
    title: String,
    axes: [Axis; 2],
    lines: impl Iterator<Item = Line>,
) -> Option<Figure> {
    Chart { name, title, axes, lines: lines.collect(), warmup: 0.0, faults: Vec::new() }.draw()
}

fn results<'a>(
    runs: &'a [Run],
    traffic: &'a str,
) -> impl Iterator<Item = (&'a Run, &'a TrafficResult)> {
    runs.iter().filter_map(|run| Some((run, run.result(traffic)?)))
}

/// Returns the label of a `run` in a plot of latency.
fn label(run: &Run, result: &TrafficResult) -> String {
    run.label() + &Missing::of(result).remark("") + result.saturation_remark()
}

/// Plots where the tail latency of one `traffic` went in each run.
pub(super) fn tails(runs: &[Run], traffic: &str) -> Option<Figure> {
    let tails: Vec<_> = results(runs, traffic)
        .filter_map(|(run, result)| Some((label(run, result), result.tail.as_ref()?)))
        .collect();
    bars::draw(
        format!("tail-{}", slug(traffic)),
        &format!("Where the slowest 1% spent its time: {traffic}"),
        &tails,
    )
}

/// Plots the distribution of one `traffic`'s latency in each run. Live runs get a second plot, without
/// the machine's share.
pub(super) fn latency(runs: &[Run], traffic: &str) -> Vec<Figure> {
    let plot = |name: &str, title: &str, curve: fn(&TrafficResult) -> &[(u64, f64)]| {
        let line = |(run, result): (&Run, &TrafficResult)| {
            let points = curve(result).iter().map(|&(nanos, share)| [nanos as f64, share]);
            Line::new(label(run, result), points.collect())
        };
        let axes = [
            log("One-way latency", "latency", Unit::Nanoseconds),
            log("Packets at least as slow", "share", Unit::Share),
        ];
        let name = format!("latency-{}{name}", slug(traffic));
        chart(name, format!("{title}: {traffic}"), axes, results(runs, traffic).map(line))
    };
    let is_live = runs.iter().any(|run| run.mode == Mode::Live);
    let title = if is_live { "Measured latency, with the machine's share" } else { "Latency" };
    let plots = [
        plot("", title, |result| &result.latency_curve),
        plot("-without-machine", "Latency without the machine's share", |result| {
            &result.latency_without_machine_curve
        }),
    ];
    plots.into_iter().flatten().collect()
}

pub(super) fn slowdowns(runs: &[Run], traffic: &str) -> Vec<Figure> {
    let plot = |percentile: &str, figure: fn(&Times) -> Option<f64>| {
        let line = |(run, result): (&Run, &TrafficResult)| {
            let buckets = result.flows.iter().flat_map(|flows| &flows.by_size);
            let unfinished = result.flows.as_ref().filter(|flows| flows.unfinished > 0);
            let unfinished = unfinished
                .map(|all| format!(" ({} of {} unfinished)", all.unfinished, all.started));
            let noisy = buckets
                .clone()
                .filter(|b| b.noisy_percentiles.iter().any(|name| name == percentile));
            Line {
                noisy: noisy.map(|b| b.up_to_bytes as f64).collect(),
                ..Line::new(
                    run.label() + &unfinished.unwrap_or_default() + result.saturation_remark(),
                    buckets
                        .filter_map(|b| Some([b.up_to_bytes as f64, figure(&b.times)?]))
                        .collect(),
                )
            }
        };
        let axes = [
            log("Flow size, up to", "size", Unit::Bytes),
            log("Times as long as alone", "slowdown", Unit::Factor),
        ];
        let (name, title) = (
            format!("slowdown-{percentile}-{}", slug(traffic)),
            format!("Slowdown by flow size, {percentile}: {traffic}"),
        );
        chart(name, title, axes, results(runs, traffic).map(line))
    };
    [plot("p50", |times| times.slowdown.p50), plot("p99", |times| times.slowdown.p99)]
        .into_iter()
        .flatten()
        .collect()
}

/// The runs of a sweep that make one line.
#[derive(Default)]
struct Series {
    label: String,
    has_unfaithful: bool,
    most_missing: Missing,
    /// The runs' figures at each load. The key is the bit pattern of the load's `f64`.
    points: BTreeMap<u64, Vec<f64>>,
    /// The loads at which any run was saturated.
    saturated: Vec<f64>,
    /// The loads at which any run's figure is largely due to the machine's lateness.
    noisy: Vec<f64>,
}

impl Series {
    fn line(self) -> Line {
        let warning = if self.has_unfaithful { " (not all faithful)" } else { "" };
        let mean = |(x, all): (u64, Vec<f64>)| {
            [f64::from_bits(x), all.iter().sum::<f64>() / all.len() as f64]
        };
        Line {
            label: self.label + warning + &self.most_missing.remark("up to "),
            points: self.points.into_iter().map(mean).collect(),
            saturated: self.saturated,
            noisy: self.noisy,
        }
    }
}

/// Returns whether a `figure` of `result`, named as in a sweep's plot, is largely due to the machine's lateness.
fn is_noisy(figure: &str, result: &TrafficResult) -> bool {
    let is_marked =
        |percentile: &str| result.noisy_percentiles.iter().any(|name| name == percentile);
    let mean = |latency: Option<Distribution>| latency.and_then(|latency| latency.mean);
    match (figure, mean(result.latency_ns), mean(result.latency_without_machine_ns)) {
        ("mean", Some(measured), Some(without)) => without <= (1.0 - NOISE_SHARE) * measured,
        ("mean", ..) => is_marked("p50"),
        _ => is_marked(figure),
    }
}

/// Plots one `traffic`'s latency and throughput against the load or rate that the runs vary, if they vary any. Runs
/// that differ only in their seed make one point, their mean.
pub(super) fn sweep(runs: &[Run], traffic: &str) -> Vec<Figure> {
    let is_load = |key: &&String| {
        key.starts_with("traffic.") && (key.ends_with(".load") || key.ends_with(".rate"))
    };
    let Some(key) = runs.first().and_then(|run| run.varied.keys().rfind(is_load)) else {
        return Vec::new();
    };
    let (x, read): (_, fn(&serde_json::Value) -> _) = match key.ends_with(".load") {
        true => {
            (linear("Offered load of each source", "load", Unit::Share), |value| value.as_f64())
        }
        false => (linear("Offered rate of each source", "rate", Unit::BitsPerSecond), |value| {
            Some(Rate::deserialize(value).ok()?.as_bps() as f64)
        }),
    };
    let plot = |name: &str, title: &str, y: Axis, figure: fn(&TrafficResult) -> Option<f64>| {
        let mut all = Vec::<Series>::new();
        for (run, result) in results(runs, traffic) {
            // What little a deadlocked run has delivered is no point on the curve of the others.
            let label = Some(run.title_without(&[key, "seed"])).filter(|title| !title.is_empty());
            let label = label.unwrap_or(traffic.into())
                + if run.fabric.deadlocked { " (deadlocked)" } else { "" };
            let at = all.iter().position(|line| line.label == label).unwrap_or(all.len());
            all.extend((at == all.len()).then(|| Series { label, ..Series::default() }));
            all[at].has_unfaithful |= !run.fidelity.faithful;
            all[at].most_missing = all[at].most_missing.max(Missing::of(result));
            if let Some((x, y)) = run.varied.get(key).and_then(read).zip(figure(result)) {
                all[at].points.entry(x.to_bits()).or_default().push(y);
                if result.saturated == Some(true) {
                    all[at].saturated.push(x);
                }
                if is_noisy(name, result) {
                    all[at].noisy.push(x);
                }
            }
        }
        chart(
            format!("sweep-{name}-{}", slug(traffic)),
            format!("{title} of {traffic}, against {key}"),
            [x, y],
            all.into_iter().map(Series::line),
        )
    };
    let latency = log("One-way latency", "latency", Unit::Nanoseconds);
    let plots = [
        plot("mean", "Mean latency", latency, |result| result.latency_ns?.mean),
        plot("p99", "p99 latency", latency, |result| Some(result.latency_ns?.p99? as f64)),
        plot("throughput", "Throughput", THROUGHPUT, |result| result.throughput_bps),
    ];
    plots.into_iter().flatten().collect()
}

/// Plots queues, pauses and throughput over the time of the run with this `number`.
pub(super) fn over_time(number: usize, run: &Run) -> Vec<Figure> {
    let Some(timeline) = &run.timeline else { return Vec::new() };
    let line = |label: String, values: &mut dyn Iterator<Item = f64>| {
        let point =
            |(at, value): (usize, f64)| [(at as f64 + 0.5) * timeline.interval_ns as f64, value];
        Line::new(label, values.enumerate().map(point).collect())
    };
    let plot = |name: &str, title: &str, y: Axis, mut lines: Vec<Line>| {
        lines.retain(|line| line.points.iter().any(|point| point[1] > 0.0));
        let (axes, warmup) =
            ([linear("Time", "time", Unit::Nanoseconds), y], run.time("warmup").as_nanos() as f64);
        Chart {
            name: format!("time-{name}-{number}"),
            title: run.heading(title),
            axes,
            lines,
            warmup,
            faults: run.outages.iter().map(|outage| outage.start_ns as f64).collect(),
        }
        .draw()
    };
    let links = || timeline.links.iter().map(|link| (format!("{} → {}", link.from, link.to), link));
    let bytes = |label, bytes: &[u32]| line(label, &mut bytes.iter().copied().map(f64::from));
    let routers = links().filter(|(_, link)| link.from.router().is_some());
    let mut queues: Vec<_> =
        routers.map(|(label, link)| bytes(label, &link.peak_queue_bytes)).collect();
    // The deepest queue is drawn under the other lines, since it includes them.
    let deepest = bytes("deepest of any router".into(), &timeline.peak_queue_bytes);
    if queues.iter().all(|line| line.points != deepest.points) {
        queues.insert(0, deepest);
    }
    let pauses = links().map(|(label, link)| line(label, &mut link.paused.iter().copied()));
    let traffic = timeline.traffic.iter().map(|own| {
        let remark = run.result(&own.name).map_or("", TrafficResult::saturation_remark);
        line(format!("{}{remark}", own.name), &mut own.throughput_bps.iter().copied())
    });
    let plots = [
        plot("queues", "Queues", linear("Peak in each interval", "queue", Unit::Bytes), queues),
        plot(
            "pauses",
            "Most paused links",
            linear("Time paused", "paused_share", Unit::Share),
            pauses.collect(),
        ),
        plot("throughput", "Throughput", THROUGHPUT, traffic.collect()),
    ];
    plots.into_iter().flatten().collect()
}
