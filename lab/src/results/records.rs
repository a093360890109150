//! A run's files beside its result: each flow, as CSV and in the format of HPCC's simulator, and what programs have left.

use std::io::{self, Write};

use serde_json::Value;
use xorfabric_proto::{HostId, Time};

use super::columns::{varied_cell, varied_name};
use crate::Case;
use crate::files::{inert, label_for};
use crate::traffic::{FlowRecord, TrafficResult};

/// HPCC's address of node 0, and the destination port by which its scripts know an ordinary flow.
const FIRST_ADDRESS: u64 = 0x0b00_0001;
const USUAL_PORT: u16 = 100;
/// The most characters in the part of a file's name that says which run it belongs to.
const LONGEST_LABEL: usize = 160;
pub(crate) const CSV_HEADER: [&str; 9] = [
    "traffic",
    "from",
    "to",
    "class",
    "bytes",
    "start_ns",
    "completion_ns",
    "ideal_ns",
    "slowdown",
];

/// Returns the part of a file's name that tells the run with these `varied` values from others.
fn run_label(varied: &Value) -> String {
    let part = |(key, value): (&String, &Value)| {
        format!("{key}={}", value.as_str().map_or_else(|| value.to_string(), String::from))
    };
    let parts: Vec<_> = varied.as_object().into_iter().flatten().map(part).collect();
    label_for(&parts.join(","), "=,._-", LONGEST_LABEL)
}

/// Takes the files that programs have left out of the `results`. Returns the path and the content of each.
pub(super) fn take_files(
    case: &Case,
    varied: &Value,
    results: &mut [TrafficResult],
) -> Vec<(String, Vec<u8>)> {
    let (label, mut all) = (run_label(varied), Vec::new());
    let folder = if label.is_empty() { "files".into() } else { format!("files.{label}") };
    for (stream, result) in case.streams.iter().zip(results) {
        for ended in result.commands.iter_mut().flatten() {
            let (kept, name, host) = (std::mem::take(&mut ended.files), &stream.name, ended.host);
            if kept.left_out > 0 {
                tracing::warn!(
                    "`{name}` on {host} has left {} file(s) that are not kept: they are links, special files or past the limits",
                    kept.left_out
                );
            }
            let prefix = format!("{folder}/{}/{host}", label_for(name, "_-", LONGEST_LABEL));
            // Another machine of a testbed may have sent any path.
            let is_plain =
                |path: &str| path.split('/').all(|part| !matches!(part, "" | "." | ".."));
            let own = kept.all.into_iter().filter(|(path, _)| is_plain(path));
            all.extend(own.map(|(path, content)| (format!("{prefix}/{path}"), content)));
        }
    }
    all
}

/// The format of a file of flow records.
#[derive(Clone, Copy)]
pub(crate) enum Format {
    Csv,
    Hpcc,
}

impl Format {
    pub(crate) const ALL: [Self; 2] = [Self::Csv, Self::Hpcc];

    /// Returns the formats in which a run of `case` is recorded: none if it has no flows.
    pub(crate) fn of(case: &Case) -> &'static [Self] {
        if case.streams.iter().any(|stream| stream.flows().is_some()) { &Self::ALL } else { &[] }
    }

    /// Returns the name of the record of the run with these `varied` values. It stays the same in a larger sweep.
    pub(crate) fn file_name(self, varied: &Value) -> String {
        let label = run_label(varied);
        let suffix = match self {
            Self::Csv => "flows.csv",
            Self::Hpcc => "fct.txt",
        };
        if label.is_empty() {
            format!("result.{suffix}")
        } else {
            format!("result.{label}.{suffix}")
        }
    }
}

pub(crate) fn write(
    format: Format,
    case: &Case,
    varied: &Value,
    flows: &[FlowRecord],
    out: &mut dyn Write,
) -> io::Result<()> {
    match format {
        Format::Csv => csv(case, varied, flows, out),
        Format::Hpcc => hpcc(case, flows, out),
    }
}

/// Returns the header of the CSV of a run with these `varied` values, and the cells in which each row ends.
pub(super) fn csv_columns(varied: &Value) -> (Vec<String>, Vec<String>) {
    let varied = || varied.as_object().into_iter().flatten();
    let keys = varied().map(|(key, _)| varied_name(key, &CSV_HEADER));
    let header = CSV_HEADER.map(String::from).into_iter().chain(keys).collect();
    (header, varied().map(|(_, value)| varied_cell(value)).collect())
}

/// Writes all flows as CSV, in the order of their starts. An unfinished flow has an empty FCT and slowdown. The
/// run's `varied` values are the last columns.
fn csv(case: &Case, varied: &Value, flows: &[FlowRecord], out: &mut dyn Write) -> io::Result<()> {
    let (header, values) = csv_columns(varied);
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(header)?;
    for flow in flows {
        let name = &case.streams[usize::from(flow.stream)].name;
        let ([from, to], [completion, ideal]) =
            (flow.ends, [flow.completion, flow.ideal].map(|time| time.map(Time::as_nanos)));
        let who = (inert(name), from.to_string(), to.to_string(), flow.class);
        writer.serialize((
            who,
            flow.bytes,
            flow.start.as_nanos(),
            completion,
            ideal,
            flow.slowdown(),
            &values,
        ))?;
    }
    writer.flush()
}

/// Writes the finished flows in the order of their ends: `sip dip sport dport size start_ns fct_ns standalone_ns`.
fn hpcc(case: &Case, flows: &[FlowRecord], out: &mut dyn Write) -> io::Result<()> {
    let number = |host: HostId| {
        case.topology_file.as_ref().map_or(host.index() as u64, |file| file.numbers[host.index()])
    };
    let mut finished: Vec<_> = flows
        .iter()
        .filter_map(|flow| Some((flow, [flow.start, flow.completion?, flow.ideal?])))
        .collect();
    finished.sort_by_key(|&(_, [start, completion, _])| start + completion);
    finished.into_iter().try_for_each(|(flow, times)| {
        let [from, to] = flow.ends.map(|host| FIRST_ADDRESS.wrapping_add(number(host) << 8) as u32);
        let ([start, completion, ideal], port) =
            (times.map(Time::as_nanos), flow.listed_port.unwrap_or(USUAL_PORT));
        writeln!(
            out,
            "{from:08x} {to:08x} {} {port} {} {start} {completion} {ideal}",
            flow.port, flow.bytes
        )
    })
}
