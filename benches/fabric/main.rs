//! Live benchmarks, from outside. `scripts/bench` runs them as root.
//!
//! What is compared runs in turns within one invocation, and each figure is the median over the
//! rounds, with the range beside it. Arguments pick benchmarks by name.

mod broadcast;
mod codec;
mod coded_hop;
mod congestion;
mod cycles;
#[path = "../../tests/support/fabric.rs"]
mod fabric;
mod footprint;
mod forwarding;
mod guests;
mod hot_spot;
#[path = "../../tests/support/hpcc_cases.rs"]
#[expect(dead_code, reason = "the reference's figures are for the tests")]
mod hpcc_cases;
mod kernel;
mod multi_process;
#[path = "../../tests/support/netns.rs"]
mod netns;
mod outage;
mod peers;
mod repair;
mod routes;
mod routing;
mod scale;
mod simulation;
mod simulators;
#[path = "../../tests/support/mod.rs"]
mod support;
mod tcp;

mod verdicts;
#[path = "../../tests/support/wire.rs"]
mod wire;
mod workloads;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const ROUNDS: usize = 5;
const BACKENDS: [&str; 2] = ["af_xdp", "af_packet"];
const BENCHMARKS: [(&str, fn()); 32] = [
    ("hot-spot", hot_spot::run),
    ("verdicts", verdicts::run),
    ("tcp", tcp::run),
    ("footprint", footprint::run),
    ("forwarding", forwarding::run),
    ("threads", forwarding::threads),
    ("cycles", cycles::run),
    ("throughput", kernel::throughput),
    ("ping", kernel::ping),
    ("scale", scale::run),
    ("hop", scale::hop),
    ("fabric-threads", scale::threads),
    ("faithful", verdicts::faithful),
    ("load", routing::load),
    ("tables", routing::tables),
    ("outage", outage::run),
    ("multi-process", multi_process::run),
    ("repair", repair::run),
    ("codec", codec::run),
    ("coded-hop", coded_hop::run),
    ("incast", congestion::incast),
    ("rate-control", congestion::rate_control),
    ("simulation", simulation::speed),
    ("simulators", simulators::run),
    ("large", simulation::large),
    ("cores", simulation::cores),
    ("memory", simulation::memory),
    ("agreement", workloads::agreement),
    ("guests", guests::speed),
    ("guests-live", guests::agreement),
    ("broadcast", broadcast::run),
    ("perf", workloads::perf),
];

fn main() {
    let wanted: Vec<_> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let names = BENCHMARKS.map(|benchmark| benchmark.0);
    assert!(
        wanted.iter().all(|name| names.contains(&name.as_str())),
        "the benchmarks are {names:?}"
    );
    for (name, run) in BENCHMARKS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            println!(
                "\n## {name}\n\n| Figure | Median | Range | Target |\n| --- | --- | --- | --- |"
            );
            run();
        }
    }
}

/// The target that the median of a figure must meet.
#[derive(Clone, Copy)]
enum Target {
    None,
    AtLeast(f64),
    AtMost(f64),
}

/// Prints one row of the table.
fn report(figure: &str, samples: impl IntoIterator<Item = f64>, decimals: usize, target: Target) {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    let (median, verdict) = (samples[samples.len() / 2], |met| if met { "met" } else { "MISSED" });
    let target = match target {
        Target::None => String::new(),
        Target::AtLeast(least) => format!("at least {least}: {}", verdict(median >= least)),
        Target::AtMost(most) => format!("at most {most}: {}", verdict(median <= most)),
    };
    let (low, high) = (samples[0], samples[samples.len() - 1]);
    println!(
        "| {figure} | {median:.decimals$} | {low:.decimals$} to {high:.decimals$} | {target} |"
    );
}

/// Returns the core on which forwarders run.
fn last_core() -> usize {
    let allowed = sched_getaffinity(Some(rustix::process::getpid())).unwrap();
    (0..CpuSet::MAX_CPU).rfind(|&core| allowed.is_set(core)).unwrap()
}

/// Keeps the calling thread on `core`.
fn pin(core: usize) {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).unwrap();
}

/// Returns the CPU seconds that the threads of the process with this id have used.
fn cpu_seconds(process: &serde_json::Value) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let stats = threads
        .map(|thread| std::fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap());
    stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>() / 1e9
}
