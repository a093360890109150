//! The plots of a traffic's latency in each run.

use super::axis::{Axis, LATENCY, Unit};
use super::chart::{Chart, Line};
use super::figure::{Figure, slug};
use super::missing::Missing;
use super::saved::Run;
use super::tails::{self, Bar};
use crate::results::Mode;
use crate::traffic::TrafficResult;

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
    let bars: Vec<_> = results(runs, traffic)
        .filter_map(|(run, result)| {
            Some(Bar { label: label(run, result), tail: result.tail.as_ref()?, run })
        })
        .collect();
    tails::draw(
        format!("tail-{}", slug(traffic)),
        &format!("Where the slowest 1% spent its time: {traffic}"),
        &bars,
    )
}

/// Plots the distribution of one `traffic`'s latency in each run. Live runs get a second plot, without
/// the machine's share.
pub(super) fn distributions(runs: &[Run], traffic: &str) -> Vec<Figure> {
    let plot = |name: &str, title: &str, curve: fn(&TrafficResult) -> &[(u64, f64)]| {
        let line = |(run, result): (&Run, &TrafficResult)| {
            let points = curve(result).iter().map(|&(nanos, share)| [nanos as f64, share]);
            Line::new(label(run, result), &run.varied, points)
        };
        let axes = [LATENCY, Axis::log("Packets at least as slow", "share", Unit::Share)];
        let name = format!("latency-{}{name}", slug(traffic));
        Chart::new(name, format!("{title}: {traffic}"), axes, results(runs, traffic).map(line))
            .draw()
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
