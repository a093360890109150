//! Checks whether live runs mark their noisy percentiles correctly, by comparing many demos with the demo's simulation.

use serde_json::Value;

use crate::support::{command, finish, number};
use crate::{Target, report};

const DEMOS: usize = 20;
const PERCENTILES: [&str; 3] = ["p50", "p99", "p999"];

fn demo(flags: &str) -> Vec<Value> {
    // The demo leaves its report in the working folder.
    let folder = tempfile::tempdir().unwrap();
    let ended = finish(command(&format!("demo --json {flags}")).current_dir(&folder));
    ended.with_code(0).json()["runs"].as_array().unwrap().clone()
}

/// One percentile of one traffic in one live run. Its figures are multiples of the simulated one.
struct Figure {
    label: String,
    is_victim: bool,
    percentile: &'static str,
    is_marked: bool,
    measured: f64,
    without_machine: Option<f64>,
}

fn figures(live: &Value, simulated: &Value) -> Vec<Figure> {
    let mut figures = Vec::new();
    for (name, traffic) in live["traffic"].as_object().unwrap() {
        for percentile in PERCENTILES {
            let truth = number(&simulated["traffic"][name]["latency_ns"], percentile);
            let marks = traffic["noisy_percentiles"].as_array().unwrap();
            let without = traffic["latency_without_machine_ns"][percentile].as_f64();
            figures.push(Figure {
                label: format!("{percentile} of {name} under {}", live["varied"]),
                is_victim: name == "victim",
                percentile,
                is_marked: marks.contains(&percentile.into()),
                measured: number(&traffic["latency_ns"], percentile) / truth,
                without_machine: without.map(|nanos| nanos / truth),
            });
        }
    }
    figures
}

/// Counts how many live runs of the examples that load the hosts' thread most are faithful.
pub(crate) fn faithful() {
    const RUNS: usize = 10;
    let slower =
        "--set topology.rate=50M --set topology.delay=200us --set duration=4s --set warmup=1s";
    let of_run = |arguments: &str, seed| {
        crate::support::runs::<1>(&format!("{arguments} --set seed={seed}"))[0].clone()
    };
    let cases: [(_, &dyn Fn(usize) -> Value); 3] = [
        ("incast", &|seed| of_run("incast", seed)),
        ("tree-saturation", &|seed| of_run(&format!("tree-saturation {slower}"), seed)),
        ("bcast", &|root| {
            crate::support::broadcasts::<1>(&format!(
                "grid --algorithm multilevel --root h{root} --sizes 256kB"
            ))[0]
                .clone()
        }),
    ];
    for (name, run) in cases {
        let faithful =
            (1..=RUNS).filter(|&number| run(number)["fidelity"]["faithful"] == true).count();
        report(
            &format!("`{name}`: faithful runs of {RUNS}"),
            [faithful as f64],
            0,
            Target::AtLeast(9.0),
        );
    }
}

pub(crate) fn run() {
    let simulated = demo("--sim");
    let live: Vec<_> = (0..DEMOS).flat_map(|_| demo("")).collect();
    let pairs = live.iter().zip(simulated.iter().cycle());
    let all: Vec<_> = pairs.flat_map(|(live, simulated)| figures(live, simulated)).collect();

    let unmarked = all.iter().filter(|figure| !figure.is_marked);
    let worst = unmarked.max_by(|a, b| a.measured.total_cmp(&b.measured));
    let ratio = worst.map_or(0.0, |worst| worst.measured);
    report("Worst unmarked percentile, times the simulated one", [ratio], 2, Target::AtMost(2.0));
    let medians = all.iter().filter(|figure| figure.percentile == "p50" && figure.is_marked);
    report("Marked medians", [medians.clone().count() as f64], 0, Target::AtMost(0.0));
    for percentile in PERCENTILES {
        let own = || all.iter().filter(|one| one.is_victim && one.percentile == percentile);
        let title = |kind| format!("Victim's {percentile} {kind}, times the simulated one");
        report(&title("as measured"), own().map(|one| one.measured), 2, Target::None);
        let without: Vec<_> = own().filter_map(|one| one.without_machine).collect();
        if !without.is_empty() {
            report(&title("without the machine"), without, 2, Target::None);
        }
    }

    let faithful = live.iter().filter(|run| run["fidelity"]["faithful"] == true).count();
    let lacking = all.iter().filter(|one| one.is_victim && one.without_machine.is_none()).count();
    println!(
        "\n{faithful} of {} runs were faithful, and all are counted. {lacking} of the victim's percentiles had no figure without the machine.",
        live.len()
    );
    if let Some(worst) = worst {
        println!("- Worst unmarked: {}", worst.label);
    }
    for median in medians {
        println!("- Marked: {}, at {:.2} times the simulated one", median.label, median.measured);
    }
}
