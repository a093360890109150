//! The binary from outside, with real namespaces, sockets and stock programs.
//!
//! These tests assert what must hold on any machine, however slow. Speeds are for `scripts/bench`.

mod broadcast;
mod browser;
mod congestion;
mod dissector;
mod engine;
#[path = "../support/fabric.rs"]
mod fabric;
mod faults;
mod manual;
mod mishaps;
mod multi_process;
#[path = "../support/netns.rs"]
mod netns;
mod perf;
mod persistent;
mod repair;
mod router;
mod run;
#[path = "../support/service.rs"]
mod service;
mod slow;
#[path = "../support/mod.rs"]
mod support;
mod testbed;
mod uet;
mod verdicts;
mod watching;
#[path = "../support/wire.rs"]
mod wire;
mod workloads;

use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

const BACKENDS: [&str; 2] = ["af_xdp", "af_packet"];

/// Gives the machine to one test at a time, if this is root and all `programs` are installed.
/// Otherwise the test must return, having said so loudly; in CI it fails.
#[track_caller]
fn machine(programs: &[&str]) -> Option<MutexGuard<'static, ()>> {
    static MACHINE: Mutex<()> = Mutex::new(());
    let path = std::env::var_os("PATH").unwrap_or_default();
    let installed =
        |program: &&str| std::env::split_paths(&path).any(|folder| folder.join(program).exists());
    let mut lacking: Vec<_> =
        programs.iter().copied().filter(|program| !installed(program)).collect();
    lacking.extend((!rustix::process::geteuid().is_root()).then_some("root"));
    if lacking.is_empty() {
        return Some(MACHINE.lock().unwrap_or_else(PoisonError::into_inner));
    }
    let message = format!(
        "NOT RUN: the test at {} needs {}",
        std::panic::Location::caller(),
        lacking.join(", ")
    );
    assert!(std::env::var_os("CI").is_none(), "{message}");
    // Unlike `eprintln!`, this is not hidden when the test passes.
    std::io::stderr().write_all(format!("{message}; use scripts/test\n").as_bytes()).unwrap();
    None
}

/// The entries of a folder, sorted.
fn entries(folder: &str) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}
