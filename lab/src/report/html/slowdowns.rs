//! The plots of slowdown by flow size.

use super::axis::{Axis, Unit};
use super::chart::{Chart, Marks};
use super::figure::{Figure, slug};
use super::saved::Run;
use super::series::{self, Sample, Series};
use crate::spread::Percentile;
use crate::traffic::FlowResult;

const AXES: [Axis; 2] = [
    Axis::log("Flow size, up to", "size", Unit::Bytes),
    Axis::log("FCT slowdown", "slowdown", Unit::Factor),
];

/// Plots the slowdown of one `traffic` at p50, p95 and p99. The first varied key makes the lines, and the second the
/// panels. The seed counts as neither.
pub(super) fn draw(runs: &[Run], traffic: &str) -> Vec<Figure> {
    let panel = runs.first().and_then(|run| run.second_key());
    let all = series::gather(runs.iter().filter(|run| flows(run, traffic).is_some()), None, panel);
    let plot = |percentile: Percentile| {
        let line = |series: &Series| {
            series.line(traffic, remark(series, traffic), |run| samples(run, traffic, percentile))
        };
        let name = percentile.name();
        let title = format!("Slowdown by flow size, {name}: {traffic}");
        Chart::new(format!("slowdown-{name}-{}", slug(traffic)), title, AXES, all.iter().map(line))
            .draw()
    };
    [Percentile::P50, Percentile::P95, Percentile::P99].into_iter().filter_map(plot).collect()
}

fn flows<'a>(run: &'a Run, traffic: &str) -> Option<&'a FlowResult> {
    run.result(traffic)?.flows.as_ref()
}

/// Returns a sample for each size of which the `run` has flows.
fn samples(run: &Run, traffic: &str, percentile: Percentile) -> Vec<Sample> {
    let buckets = flows(run, traffic).into_iter().flat_map(|flows| &flows.by_size);
    let used = buckets
        .filter(|bucket| bucket.times.slowdown.samples + bucket.times.slowdown.unfinished > 0);
    used.map(|bucket| {
        let (size, slowdown) = (bucket.up_to_bytes as f64, bucket.times.slowdown);
        let marks = Marks {
            is_saturated: false,
            is_noisy: bucket.noisy_percentiles.iter().any(|name| name == percentile.name()),
            has_few_samples: slowdown.samples < percentile.least_samples(),
        };
        Sample { place: size, at: slowdown.at(percentile).map(|value| [size, value]), marks }
    })
    .collect()
}

/// Returns what the legend says of unfinished flows and of saturation.
fn remark(series: &Series, traffic: &str) -> String {
    let count = |figure: fn(&FlowResult) -> usize| {
        series.runs.iter().filter_map(|run| flows(run, traffic)).map(figure).sum::<usize>()
    };
    let unfinished = match count(|flows| flows.unfinished) {
        0 => String::new(),
        unfinished => format!(" ({unfinished} of {} unfinished)", count(|flows| flows.started)),
    };
    let saturation =
        series.runs.iter().filter_map(|run| Some(run.result(traffic)?.saturation_remark())).max();
    unfinished + saturation.unwrap_or_default()
}
