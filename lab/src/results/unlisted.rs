//! Recognises a result in a folder that has no manifest, such as one that was copied without its hidden files.

use std::path::Path;

use serde_json::Value;

use super::FORMAT;
use super::records::{self, CSV_HEADER, Format};
use crate::files::read_regular;

const RESULT_KEYS: [&str; 4] = ["format", "version", "runs", "over_seeds"];

/// What both record formats say of a finished flow: its bytes, and its start, FCT and ideal FCT in nanoseconds.
type FinishedFlow = [u64; 4];

/// Returns the names of `result` and of its runs' records, as far as they have exactly the form in which we write them.
pub(crate) fn result_files(result: &Path) -> Vec<String> {
    let Some(saved) = read_result(result) else { return Vec::new() };
    let mut names = Vec::from_iter(result.file_name().map(|name| name.display().to_string()));
    for run in saved["runs"].as_array().into_iter().flatten() {
        let mut traffic = run["traffic"].as_object().into_iter().flatten();
        if traffic.all(|(_, result)| result["flows"].is_null()) {
            continue;
        }
        let [csv, hpcc] = Format::ALL.map(|format| format.file_name(&run["varied"]));
        let in_csv = read_csv(&result.with_file_name(&csv), &run["varied"]);
        let in_hpcc = read_hpcc(&result.with_file_name(&hpcc));
        // If the two disagree, one was edited, and nothing tells which.
        if in_csv.as_ref().zip(in_hpcc.as_ref()).is_none_or(|(first, second)| first == second) {
            names.extend(in_csv.map(|_| csv));
            names.extend(in_hpcc.map(|_| hpcc));
        }
    }
    names
}

fn read_result(path: &Path) -> Option<Value> {
    let bytes = read_regular(path)?;
    let saved: Value = serde_json::from_slice(&bytes).ok()?;
    let is_run = |run: &Value| run["scenario"].is_object() && run["fidelity"].is_object();
    let is_result = saved["format"] == FORMAT
        && saved.as_object()?.keys().all(|key| RESULT_KEYS.contains(&key.as_str()))
        && saved["runs"].as_array().is_some_and(|runs| !runs.is_empty() && runs.iter().all(is_run));
    (is_result && format!("{saved:#}\n").as_bytes() == bytes).then_some(saved)
}

/// Returns the finished flows of the `flows.csv` of a run with these `varied` values, sorted.
fn read_csv(path: &Path, varied: &Value) -> Option<Vec<FinishedFlow>> {
    type Row = (String, String, String, u8, u64, u64, Option<u64>, Option<u64>, Option<f64>);
    let bytes = read_regular(path)?;
    // The first release wrote no columns for the varied values.
    let is_bare = bytes.starts_with((CSV_HEADER.join(",") + "\n").as_bytes());
    let (header, values) = records::csv_columns(if is_bare { &Value::Null } else { varied });
    let mut rewritten = csv::Writer::from_writer(Vec::new());
    rewritten.write_record(header).ok()?;
    let mut finished = Vec::new();
    for record in csv::Reader::from_reader(&bytes[..]).records() {
        let row: Row = record.ok()?.deserialize(None).ok()?;
        rewritten.serialize((&row, &values)).ok()?;
        if let (.., bytes, start, Some(completion), Some(ideal), _) = row {
            finished.push([bytes, start, completion, ideal]);
        }
    }
    finished.sort_unstable();
    (rewritten.into_inner().ok()? == bytes).then_some(finished)
}

/// Returns the flows of a `fct.txt`, sorted.
fn read_hpcc(path: &Path) -> Option<Vec<FinishedFlow>> {
    let text = String::from_utf8(read_regular(path)?).ok()?;
    let flow = |line: &str| {
        let numbers = line.split(' ').skip(4).map(|field| field.parse().ok());
        numbers.collect::<Option<Vec<u64>>>()?.try_into().ok()
    };
    let mut finished = text.split_terminator('\n').map(flow).collect::<Option<Vec<_>>>()?;
    finished.sort_unstable();
    Some(finished)
}
