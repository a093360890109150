//! F-PFC and rate control, live.

use serde_json::Value;

use crate::support::{assert_lossless, number, runs, total};
use crate::{ROUNDS, Target, report};

fn rounds<const N: usize>(arguments: &str) -> Vec<[Value; N]> {
    let all: Vec<[Value; N]> =
        (1..=ROUNDS).map(|seed| runs(&format!("{arguments} --set seed={seed}"))).collect();
    all.iter().flatten().for_each(assert_lossless);
    all
}

/// Returns, for each round, the figure at `path` of run `side` divided by that of the first run.
fn ratios<const N: usize>(
    rounds: &[[Value; N]],
    side: usize,
    path: &str,
) -> impl Iterator<Item = f64> {
    rounds.iter().map(move |round| number(&round[side], path) / number(&round[0], path))
}

fn say_faithful<const N: usize>(rounds: &[[Value; N]]) {
    let faithful =
        rounds.iter().flatten().filter(|run| run["fidelity"]["faithful"] == true).count();
    println!("\n{faithful} of {} runs were faithful. All are counted above.", N * ROUNDS);
}

pub(crate) fn incast() {
    let all = rounds::<2>("incast --vary flow_control.kind=pfc,f-pfc");
    let ratios = |path| ratios(&all, 1, path);
    let lower = |path| ratios(path).map(f64::recip);
    report("Peak queue, times lower", lower("fabric.peak_queue_bytes"), 1, Target::AtLeast(4.0));
    report(
        "Probe's p99, times lower",
        lower("traffic.probe.latency_ns.p99"),
        1,
        Target::AtLeast(3.0),
    );
    let fewer = ratios("fabric.pause_frames").map(|left| 100.0 * (1.0 - left));
    report("Pause frames, % fewer", fewer, 0, Target::AtLeast(90.0));
    report(
        "Burst's p99, times as long",
        ratios("traffic.burst.latency_ns.p99"),
        2,
        Target::AtMost(1.1),
    );
    report(
        "Packets refused",
        all.iter().map(|round| total(&round[1], "refused")),
        0,
        Target::AtMost(0.0),
    );
    say_faithful(&all);
}

/// Compares the rate control algorithms on `tree-saturation`, slowed down 200 times.
pub(crate) fn rate_control() {
    let all = rounds::<5>(
        "tree-saturation --set topology.rate=50M --set topology.delay=200us --set duration=4s --set warmup=1s \
         --vary rate_control.algorithm=none,cmdpd,dcqcn,hpcc,timely",
    );
    for (side, (name, least)) in
        (1..).zip([("cmdpd", 1.3), ("dcqcn", 1.1), ("hpcc", 1.1), ("timely", 1.1)])
    {
        let gains = ratios(&all, side, "traffic.background.throughput_bps");
        report(&format!("`{name}`: background, times `none`"), gains, 2, Target::AtLeast(least));
    }
    say_faithful(&all);
}
