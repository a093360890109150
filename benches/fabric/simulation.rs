//! The speed and the memory of simulation.

use std::process::Command;
use std::time::Instant;

use crate::support::{BINARY, finish, number};
use crate::{ROUNDS, Target, report};

/// Returns the seconds, the packet hops and the peak megabytes of a whole `xorfabric run`.
fn simulate(arguments: &str) -> [f64; 3] {
    let mut command = Command::new("time");
    command
        .args(["--format=%M", BINARY, "run", "--sim", "--json"])
        .args(arguments.split_whitespace());
    let started = Instant::now();
    let ended = finish(&mut command).with_code(0);
    let (seconds, run) = (started.elapsed().as_secs_f64(), &ended.json()["runs"][0]);
    assert!(run["traffic"]["shift"]["lost"] == 0 && run["traffic"]["shift"]["stuck"] == 0);
    [
        seconds,
        number(run, "fabric.packet_hops"),
        ended.stderr.lines().last().unwrap().parse::<f64>().unwrap() * 1024e-6,
    ]
}

pub(crate) fn speed() {
    let rounds: Vec<_> = (0..ROUNDS).map(|_| simulate("pod-shift")).collect();
    report("`pod-shift` (s)", rounds.iter().map(|round| round[0]), 2, Target::AtMost(5.0));
    let speeds = rounds.iter().map(|[seconds, hops, _]| hops / seconds / 1e6);
    report("Million hops a second", speeds, 2, Target::None);
}

pub(crate) fn memory() {
    let loaded = "pod-shift --set topology.k=16 --set topology.rate=10G --set traffic.shift.pattern=uniform --set traffic.shift.load=0.3";
    for (name, keys) in [
        ("flows", "traffic.shift.flows.size=100kB"),
        ("packets", "traffic.shift={name='shift',pattern='uniform',load=0.3,arrivals='poisson'}"),
    ] {
        let rounds: Vec<_> = (0..3)
            .map(|_| {
                ["2ms", "20ms"].map(|duration| {
                    simulate(&format!("{loaded} --set {keys} --set duration={duration}"))
                })
            })
            .collect();
        report(
            &format!("k=16, {name}: 20 ms (MB)"),
            rounds.iter().map(|[_, long]| long[2]),
            0,
            Target::AtMost(2000.0),
        );
        for (figure, at) in [("time", 0), ("memory", 2)] {
            report(
                &format!("k=16, {name}: its {figure}, times that of 2 ms"),
                rounds.iter().map(|[short, long]| long[at] / short[at]),
                2,
                Target::None,
            );
        }
    }
}
