//! The plots of one run over time.

use super::axis::{Axis, THROUGHPUT, Unit};
use super::chart::{Chart, Line, Phases};
use super::figure::Figure;
use super::saved::Run;
use crate::traffic::TrafficResult;

/// Plots queues, pauses and rates over the time of the run with this `number`.
pub(super) fn draw(number: usize, run: &Run) -> Vec<Figure> {
    let Some(timeline) = &run.timeline else { return Vec::new() };
    let interval = timeline.interval_ns as f64;
    let line = |label: String, values: &mut dyn Iterator<Item = f64>| {
        Line::new(
            label,
            &run.varied,
            values.enumerate().map(|(at, value)| [(at as f64 + 0.5) * interval, value]),
        )
    };
    let is_busy = |line: &Line| line.points.iter().any(|point| point.at[1] > 0.0);
    let since_start = |nanos: u64| nanos as f64 - timeline.start_ns as f64;
    let [warmup, duration] =
        ["warmup", "duration"].map(|key| since_start(run.time(key).as_nanos()));
    let time = if timeline.start_ns > 0 { "Time since the traffic began" } else { "Time" };
    let plot = |name: &str, title: &str, y: Axis, lines: Vec<Line>| {
        let phases = Phases {
            warmup: Some(warmup).filter(|&end| end > 0.0),
            drain: Some(duration)
                .filter(|&start| timeline.peak_queue_bytes.len() as f64 * interval > start),
            faults: (run.outages.iter().map(|outage| since_start(outage.start_ns)))
                .filter(|&start| start >= 0.0)
                .collect(),
        };
        let axes = [Axis::linear(time, "time", Unit::Nanoseconds), y];
        Chart {
            name: format!("time-{name}-{number}"),
            title: run.heading(title),
            axes,
            lines,
            phases,
        }
        .draw()
    };

    let are_chosen = run.scenario["report"]["links"].is_array();
    let links = || timeline.links.iter().map(|link| (format!("{} → {}", link.from, link.to), link));
    let bytes = |label, bytes: &[u32]| line(label, &mut bytes.iter().copied().map(f64::from));
    let shown = links().filter(|(_, link)| are_chosen || link.from.router().is_some());
    let mut queues: Vec<_> =
        shown.map(|(label, link)| bytes(label, &link.peak_queue_bytes)).collect();
    if !are_chosen {
        // The deepest queue is drawn under the other lines, since it includes them.
        if timeline.links.iter().all(|link| link.peak_queue_bytes != timeline.peak_queue_bytes) {
            queues.insert(0, bytes("deepest of any router".into(), &timeline.peak_queue_bytes));
        }
        queues.retain(is_busy);
    }
    let pauses = links().map(|(label, link)| line(label, &mut link.paused.iter().copied()));
    let remark = |traffic: &str| run.result(traffic).map_or("", TrafficResult::saturation_remark);
    let traffic = timeline.traffic.iter().map(|own| {
        line(format!("{}{}", own.name, remark(&own.name)), &mut own.throughput_bps.iter().copied())
    });
    let flows = timeline.flows.iter().map(|own| {
        let number = own.flow.map(|number| format!(", flow {number}")).unwrap_or_default();
        line(
            format!("{}: {} → {}{number}", own.traffic, own.from, own.to),
            &mut own.throughput_bps.iter().copied(),
        )
    });
    let plots = [
        plot(
            "queues",
            "Queues",
            Axis::linear("Peak in each interval", "queue", Unit::Bytes),
            queues,
        ),
        plot("flows", "Rates of flows", THROUGHPUT, flows.collect()),
        plot(
            "pauses",
            if are_chosen { "Pauses" } else { "Most paused links" },
            Axis::linear("Time paused", "paused_share", Unit::Share),
            pauses.filter(is_busy).collect(),
        ),
        plot("throughput", "Throughput", THROUGHPUT, traffic.filter(is_busy).collect()),
    ];
    plots.into_iter().flatten().collect()
}
