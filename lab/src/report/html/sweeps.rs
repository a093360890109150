//! The plots of a sweep over a traffic's load or rate.

use serde::Deserialize;
use serde_json::Value;
use xorfabric_dataplane::Distribution;
use xorfabric_proto::Rate;

use super::axis::{Axis, LATENCY, THROUGHPUT, Unit};
use super::chart::{Chart, Marks};
use super::figure::{Figure, slug};
use super::missing::Missing;
use super::saved::Run;
use super::series::{self, Sample, Series};
use crate::fidelity::NOISE_SHARE;
use crate::spread::Percentile;
use crate::traffic::TrafficResult;

/// What is plotted against the load.
#[derive(Clone, Copy)]
enum Measure {
    Mean,
    P99,
    Throughput,
}

impl Measure {
    /// Returns the measure's name in the names of files, its name in titles, and its axis.
    fn description(self) -> (&'static str, &'static str, Axis) {
        match self {
            Self::Mean => ("mean", "Mean latency", LATENCY),
            Self::P99 => ("p99", "p99 latency", LATENCY),
            Self::Throughput => ("throughput", "Throughput", THROUGHPUT),
        }
    }

    fn of(self, result: &TrafficResult) -> Option<f64> {
        match self {
            Self::Mean => result.latency_ns?.mean,
            Self::P99 => Some(result.latency_ns?.p99? as f64),
            Self::Throughput => result.throughput_bps,
        }
    }

    fn marks(self, result: &TrafficResult) -> Marks {
        let is_marked =
            |percentile: &str| result.noisy_percentiles.iter().any(|name| name == percentile);
        let mean = |latency: Option<Distribution>| latency.and_then(|latency| latency.mean);
        let is_noisy =
            match (self, mean(result.latency_ns), mean(result.latency_without_machine_ns)) {
                (Self::Mean, Some(measured), Some(without)) => {
                    without <= (1.0 - NOISE_SHARE) * measured
                }
                (Self::Mean, ..) => is_marked("p50"),
                (Self::P99, ..) => is_marked("p99"),
                (Self::Throughput, ..) => false,
            };
        let samples = result.latency_ns.map_or(0, |latency| latency.samples as usize);
        let has_few_samples =
            matches!(self, Self::P99) && samples < Percentile::P99.least_samples();
        Marks { is_saturated: result.saturated == Some(true), is_noisy, has_few_samples }
    }
}

/// Plots one `traffic`'s latency and throughput against the load or rate that the runs vary, if they vary any. If that
/// is the traffic's own, its latency is also plotted against the load that the fabric accepted.
pub(super) fn draw(runs: &[Run], traffic: &str) -> Vec<Figure> {
    let is_load = |key: &&String| {
        key.starts_with("traffic.") && (key.ends_with(".load") || key.ends_with(".rate"))
    };
    let Some(key) = runs.first().and_then(|run| run.varied.keys().rfind(is_load)) else {
        return Vec::new();
    };
    let (offered, read): (_, fn(&Value) -> _) = match key.ends_with(".load") {
        true => (Axis::linear("Offered load of each source", "load", Unit::Share), Value::as_f64),
        false => {
            (Axis::linear("Offered rate of each source", "rate", Unit::BitsPerSecond), |value| {
                Some(Rate::deserialize(value).ok()?.as_bps() as f64)
            })
        }
    };
    let all =
        series::gather(runs.iter().filter(|run| run.result(traffic).is_some()), Some(key), None);
    let plot = |measure: Measure, is_against_accepted: bool| {
        let sample = |run: &Run| {
            let (place, result) = (read(run.varied.get(key)?)?, run.result(traffic)?);
            let x = if is_against_accepted { result.accepted_load } else { Some(place) };
            Some(Sample {
                place,
                at: x.zip(measure.of(result)).map(Into::into),
                marks: measure.marks(result),
            })
        };
        let line = |series: &Series| {
            let results = series.runs.iter().filter_map(|run| run.result(traffic));
            let missing = results.map(Missing::of).fold(Missing::default(), Missing::max);
            series.line(traffic, missing.remark("up to "), |run| sample(run).into_iter().collect())
        };
        let (name, title, y) = measure.description();
        let (name, against, x) = match is_against_accepted {
            true => (
                format!("accepted-{name}"),
                "accepted load",
                Axis::linear("Accepted load of each source", "accepted_load", Unit::Share),
            ),
            false => (name.into(), &key[..], offered),
        };
        let title = format!("{title} of {traffic}, against {against}");
        Chart::new(format!("sweep-{name}-{}", slug(traffic)), title, [x, y], all.iter().map(line))
            .draw()
    };
    let mut plots = Vec::from(
        [Measure::Mean, Measure::P99, Measure::Throughput].map(|measure| plot(measure, false)),
    );
    let place = runs[0].traffic.iter().position(|(name, _)| name == traffic).unwrap_or_default();
    let varied_traffic = key["traffic.".len()..].rsplit_once('.').map(|(name, _)| name);
    if varied_traffic.is_some_and(|name| name == traffic || name == place.to_string()) {
        plots.extend([Measure::Mean, Measure::P99].map(|measure| plot(measure, true)));
    }
    plots.into_iter().flatten().collect()
}
