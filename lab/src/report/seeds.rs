//! The main figures over several seeds.

use serde_json::Value;

use super::varied;
use crate::results::Summary;
use crate::units;

const HEADER: [&str; 7] =
    ["runs", "traffic", "figure", "seeds", "mean", "95% interval", "unfinished"];

/// Returns a star if the p99 of these `figures` was marked as noisy under any seed.
fn star_of_p99(figures: &Value) -> &'static str {
    let mut noisy = figures["noisy_percentiles"].as_array().into_iter().flatten();
    if noisy.any(|name| name == "p99") { "* " } else { "" }
}

/// Returns the table of means and confidence intervals over seeds, or an empty string if no seed was varied.
pub(super) fn table(summaries: &[Summary]) -> String {
    let skip = usize::from(summaries.iter().all(|summary| summary.varied.is_empty()));
    let mut rows = Vec::new();
    for summary in summaries {
        let (title, seeds) = (varied(&summary.varied), summary.seeds.len());
        for (name, result) in summary.traffic.as_object().into_iter().flatten() {
            let remark = if result["saturated"] == true { " (saturated)" } else { "" };
            let name = format!("{name}{remark}");
            let mut add = |figure: String,
                           interval: &Value,
                           show: fn(f64) -> String,
                           unfinished: &Value| {
                let [mean, margin] = match ["mean", "high"].map(|part| interval[part].as_f64()) {
                    [Some(mean), Some(high)] => [show(mean), format!("± {}", show(high - mean))],
                    _ if unfinished["mean"].as_f64() > Some(0.0) => ["-", "-"].map(String::from),
                    _ => return,
                };
                let unfinished = unfinished["mean"]
                    .as_f64()
                    .map_or("-".into(), |each| format!("{:.0}", each * seeds as f64));
                let count =
                    format!("{seeds}{}", if summary.faithful { "" } else { ", NOT ALL FAITHFUL" });
                rows.push(
                    [title.clone(), name.clone(), figure, count, mean, margin, unfinished][skip..]
                        .to_vec(),
                );
            };
            let flows = &result["flows"];
            add("throughput".into(), &result["throughput_bps"], units::rate, &Value::Null);
            for count in ["refused", "lost", "stuck"] {
                if result[count]["mean"].as_f64() > Some(0.0) {
                    add(
                        format!("packets {count}"),
                        &result[count],
                        |mean| format!("{mean:.1}"),
                        &Value::Null,
                    );
                }
            }
            if flows.is_null() {
                add(
                    format!("{}p99 latency", star_of_p99(result)),
                    &result["latency_ns"]["p99"],
                    |nanos| units::time(nanos as u64),
                    &Value::Null,
                );
                add(
                    "p99 latency without machine".into(),
                    &result["latency_without_machine_ns"]["p99"],
                    |nanos| units::time(nanos as u64),
                    &Value::Null,
                );
            }
            for own in flows["by_size"].as_array().into_iter().flatten().chain([flows]) {
                let size = own["up_to_bytes"]
                    .as_u64()
                    .map_or("all".into(), |bytes| format!("up to {}", units::size(bytes)));
                add(
                    format!("{}p99 slowdown, {size}", star_of_p99(own)),
                    &own["slowdown"]["p99"],
                    |slowdown| format!("{slowdown:.2}"),
                    &own["slowdown"]["unfinished"],
                );
            }
        }
    }
    if rows.is_empty() {
        String::new()
    } else {
        format!("\n{}", super::table(3 - skip, &HEADER[skip..], rows))
    }
}
