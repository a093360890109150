//! The binary from outside, in virtual time. These tests need no root and no other program.

mod adaptive;
mod bound;
mod bound_search;
mod broadcast;
mod coding;
mod collectives;
mod combinations;
mod commands;
mod cost;
mod degrade;
mod directions;
mod faults;
mod fine_pfc;
mod fixtures;
mod flow_control;
mod flows;
mod harmless;
mod holes;
#[path = "../support/hpcc_cases.rs"]
mod hpcc_cases;
mod import_verb;
mod imports;
mod in_network;
mod incast;
mod input;
mod library;
mod limits;
mod links;
mod locality;
mod own_files;
mod parity;
mod plots;
mod printed;
mod rails;
mod rate_control;
mod repair;
mod report;
mod router_file;
mod routing;
mod saturation;
mod schedules;
mod senders;
mod sharing;
mod side_effects;
mod spans;
#[path = "../support/mod.rs"]
mod support;
mod sweeps;
mod switch_buffer;
mod tail;
mod testbed;
mod time;
mod uet;
mod uet_validation;
mod validation;
mod watchdog;

use serde_json::Value;

/// The entry of `run` for one direction of a link.
#[track_caller]
fn link<'a>(run: &'a Value, from: &str, to: &str) -> &'a Value {
    run["links"]
        .as_array()
        .unwrap()
        .iter()
        .find(|link| link["from"] == from && link["to"] == to)
        .unwrap()
}

/// How many cases a seeded test takes: the `usual` number, unless `XORFABRIC_CASES` asks for another.
fn case_count(usual: usize) -> usize {
    std::env::var("XORFABRIC_CASES").map_or(usual, |count| count.parse().unwrap())
}

/// The same, with other `files` beside it: each a name and its text.
fn scenario_with(text: &str, files: &[(&str, &str)]) -> (tempfile::TempDir, String) {
    let (folder, path) = scenario(text);
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    (folder, path)
}

/// A scenario file that lasts as long as the result does.
fn scenario(text: &str) -> (tempfile::TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mine.toml");
    std::fs::write(&path, text).unwrap();
    (folder, path.display().to_string())
}
