//! Confidence intervals over the runs of a sweep that differ only in their seed.

use std::collections::BTreeMap;
use std::f64::consts::PI;

use serde::Serialize;
use serde_json::{Value, json};

use super::run::{Run, by_key};
use crate::Override;

const CONFIDENCE: f64 = 0.95;
/// The field that names a size bucket. It is copied, not averaged.
const LABEL: &str = "up_to_bytes";

#[derive(Serialize)]
pub(crate) struct Summary {
    /// The varied values other than the seed.
    #[serde(serialize_with = "by_key")]
    pub(crate) varied: Vec<Override>,
    pub(crate) seeds: Vec<u64>,
    /// Whether all the summarised runs were faithful.
    pub(crate) faithful: bool,
    confidence: f64,
    /// The `traffic` of a run, with a confidence interval in place of each number.
    pub(crate) traffic: Value,
    fabric: Value,
}

/// Returns the probability that Student's t with `degrees` degrees of freedom lies within ±tan(`angle`) × √`degrees`
/// (Abramowitz and Stegun, 26.7.3 and 26.7.4).
fn within(angle: f64, degrees: usize) -> f64 {
    let (sin, cos) = libm::sincos(angle);
    let first = if degrees % 2 == 1 { cos } else { 1.0 };
    let terms = (degrees % 2..degrees - 1).step_by(2).scan(first, |term, power| {
        Some(std::mem::replace(term, *term * cos * cos * (power + 1) as f64 / (power + 2) as f64))
    });
    let sum = sin * terms.sum::<f64>();
    if degrees % 2 == 1 { 2.0 / PI * (angle + sum) } else { sum }
}

/// Returns the half-width of the confidence interval in standard errors, for two or more `samples`.
fn errors(samples: usize) -> f64 {
    let halve = |[low, high]: [f64; 2], _| {
        let middle = (low + high) / 2.0;
        if within(middle, samples - 1) < CONFIDENCE { [middle, high] } else { [low, middle] }
    };
    libm::tan((0..60).fold([0.0, PI / 2.0], halve)[1]) * ((samples - 1) as f64).sqrt()
}

/// Merges `all` into one value of the same shape, with a confidence interval for each number. A number that any value
/// lacks is null, a flag is set if any value has it set, and text is left out.
fn merge(all: &[&Value], errors: f64) -> Option<Value> {
    match all.iter().find(|value| !value.is_null()) {
        None => Some(Value::Null),
        Some(Value::Object(fields)) => {
            let field = |(name, first): (&String, &Value)| match &name[..] {
                LABEL => Some((name.clone(), first.clone())),
                "commands"
                | "latency_curve"
                | "latency_without_machine_curve"
                | "worst_hop"
                | "slowest" => None,
                "noisy_percentiles" => {
                    Some((name.clone(), union(all.iter().map(|value| &value[name]))))
                }
                _ => Some((
                    name.clone(),
                    merge(&all.iter().map(|value| &value[name]).collect::<Vec<_>>(), errors)?,
                )),
            };
            Some(Value::Object(fields.iter().filter_map(field).collect()))
        }
        Some(Value::Array(items)) => (0..items.len())
            .map(|at| merge(&all.iter().map(|value| &value[at]).collect::<Vec<_>>(), errors))
            .collect(),
        Some(Value::Number(_)) => {
            let Some(samples) = all.iter().map(|value| value.as_f64()).collect::<Option<Vec<_>>>()
            else {
                return Some(Value::Null);
            };
            let count = samples.len() as f64;
            let mean = samples.iter().sum::<f64>() / count;
            let variance =
                samples.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / (count - 1.0);
            let margin = errors * (variance / count).sqrt();
            Some(json!({ "mean": mean, "low": mean - margin, "high": mean + margin }))
        }
        Some(Value::Bool(_)) => Some(all.iter().any(|value| **value == true).into()),
        _ => None,
    }
}

/// Returns the items that any of these `lists` has, each once.
fn union<'a>(lists: impl Iterator<Item = &'a Value>) -> Value {
    let mut items = Vec::new();
    for item in lists.filter_map(Value::as_array).flatten() {
        if !items.contains(item) {
            items.push(item.clone());
        }
    }
    items.into()
}

/// Returns a summary for each combination of the other varied values that was run with several seeds.
pub(crate) fn summarise(runs: &[&Run]) -> Vec<Summary> {
    let others = |run: &Run| {
        run.varied.iter().filter(|varied| varied.key != "seed").cloned().collect::<Vec<_>>()
    };
    let (mut places, mut groups) = (BTreeMap::new(), Vec::<BTreeMap<u64, &Run>>::new());
    for &run in runs {
        let place = *places
            .entry(others(run).into_iter().map(|varied| varied.text).collect::<Vec<_>>())
            .or_insert(groups.len());
        groups.resize(groups.len().max(place + 1), BTreeMap::new());
        groups[place].entry(run.scenario.settings.seed).or_insert(run);
    }
    let summary = |group: BTreeMap<u64, &Run>| {
        let figures = |run: &&Run| {
            let traffic: serde_json::Map<_, _> =
                run.traffic.iter().map(|(name, result)| (name.clone(), json!(result))).collect();
            json!({ "traffic": traffic, "fabric": run.snapshot.fabric })
        };
        let all: Vec<_> = group.values().map(figures).collect();
        let mut merged = merge(&all.iter().collect::<Vec<_>>(), errors(all.len()))?;
        Some(Summary {
            varied: others(group.values().next()?),
            faithful: group.values().all(|run| run.fidelity.faithful),
            seeds: group.into_keys().collect(),
            confidence: CONFIDENCE,
            traffic: merged["traffic"].take(),
            fabric: merged["fabric"].take(),
        })
    };
    groups.into_iter().filter(|group| group.len() > 1).filter_map(summary).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_quantiles_are_those_of_the_tables() {
        for (samples, known) in
            [(2, 12.706), (3, 4.303), (4, 3.182), (5, 2.776), (10, 2.262), (1001, 1.962)]
        {
            assert!(
                (super::errors(samples) - known).abs() < 5e-4,
                "{samples}: {}",
                super::errors(samples)
            );
        }
    }
}
