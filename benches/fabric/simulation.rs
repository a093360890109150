//! The speed and the memory of simulation.

use std::process::Command;
use std::time::Instant;

use serde_json::Value;

use crate::support::{BINARY, finish, number, xorfabric};
use crate::{ROUNDS, Target, report};

/// Poisson packets between all hosts at 800 Gbit/s, in place of the flows of `pod-shift`.
const PACKETS: &str = "pod-shift --set topology.rate=800G \
    --set traffic.shift={name='shift',pattern='uniform',load=0.8,arrivals='poisson'}";

/// One whole `xorfabric run`.
struct Measured {
    seconds: f64,
    megabytes: f64,
    /// The seconds in which threads ran side by side, and those that this would take with a core for each.
    shared: Option<[f64; 2]>,
    /// The run's result, without its scenario.
    run: Value,
}

impl Measured {
    fn hop_nanos(&self) -> f64 {
        self.seconds * 1e9 / number(&self.run, "fabric.packet_hops")
    }
}

fn simulate(arguments: &str) -> Measured {
    let mut command = Command::new("time");
    command
        .args(["--format=%M", BINARY, "run", "--sim", "--json"])
        .args(arguments.split_whitespace())
        .env("XORFABRIC_LOG_LEVEL", "debug");
    let started = Instant::now();
    let ended = finish(&mut command).with_code(0);
    let (seconds, mut run) = (started.elapsed().as_secs_f64(), ended.json()["runs"][0].take());
    assert!(run["traffic"]["shift"]["lost"] == 0 && run["traffic"]["shift"]["stuck"] == 0);
    run["scenario"].take();
    let megabytes = ended.stderr.lines().last().unwrap().parse::<f64>().unwrap() * 1024e-6;
    let logged =
        |key: &str| ended.stderr.split(key).nth(1)?.split_whitespace().next()?.parse().ok();
    let shared = logged("shared_seconds=").zip(logged("critical_seconds=")).map(Into::into);
    Measured { seconds, megabytes, shared, run }
}

pub(crate) fn speed() {
    let packets = format!("{PACKETS} --set duration=200us");
    for (name, arguments) in [("`pod-shift`", "pod-shift"), ("Packets among 128 hosts", &packets)] {
        let on = |threads| simulate(&format!("{arguments} --set engine.threads={threads}"));
        let rounds: Vec<_> = (0..ROUNDS).map(|_| [1, 2].map(on)).collect();
        assert!(rounds.iter().all(|[one, two]| one.run == two.run));
        report(
            &format!("{name} (ns a hop)"),
            rounds.iter().map(|[one, _]| one.hop_nanos()),
            0,
            Target::None,
        );
        let gains = rounds.iter().map(|[one, two]| one.seconds / two.seconds);
        report("Its speed on two threads, times one", gains, 2, Target::AtLeast(1.6));
    }
}

pub(crate) fn large() {
    let small = format!("{PACKETS} --set duration=200us");
    let large = format!("{PACKETS} --set duration=20us --set topology.k=32");
    let rounds: Vec<_> = (0..3)
        .map(|_| {
            [&small, &large, &format!("{large} --set engine.threads=2")].map(|own| simulate(own))
        })
        .collect();
    assert!(
        rounds.iter().all(|[_, one, two]| one.run == two.run && one.run["fabric"]["refused"] == 0)
    );
    let row = |name, figure: fn(&[Measured; 3]) -> f64, decimals, target| {
        report(name, rounds.iter().map(figure), decimals, target);
    };
    row("8,192 hosts for 20 µs (s)", |[_, large, _]| large.seconds, 1, Target::None);
    row("Its memory (MB)", |[_, large, _]| large.megabytes, 0, Target::AtMost(4000.0));
    row(
        "Its hop, times one among 128",
        |[small, large, _]| large.hop_nanos() / small.hop_nanos(),
        2,
        Target::AtMost(2.0),
    );
    row(
        "Its speed on two threads, times one",
        |[_, one, two]| one.seconds / two.seconds,
        2,
        Target::AtLeast(1.6),
    );
    let check = |_| {
        let started = Instant::now();
        xorfabric("check pod-shift --set topology.k=32 --set coding.drain=xor").with_code(0);
        started.elapsed().as_secs_f64()
    };
    report("`check` with coding (s)", (0..3).map(check), 1, Target::AtMost(10.0));
}

/// Splits runs over more threads than there are cores, and predicts from each thread's CPU time what as many cores give.
pub(crate) fn cores() {
    let flows = "pod-shift --set topology.k=16 --set traffic.shift.flows.size=6MB";
    let packets = format!("{PACKETS} --set duration=20us --set topology.k=32");
    for (name, arguments) in
        [("Flows among 1,024 hosts", flows), ("Packets among 8,192 hosts", &packets)]
    {
        let on = |threads| simulate(&format!("{arguments} --set engine.threads={threads}"));
        let rounds: Vec<_> = (0..3).map(|_| [1, 2, 16, 64].map(on)).collect();
        let serial = |run: &Measured| run.seconds - run.shared.unwrap()[0];
        let shares = rounds.iter().map(|[one, two, ..]| 100.0 * serial(two) / one.seconds);
        report(&format!("{name}: serial (%)"), shares, 1, Target::None);
        for (threads, at) in [(16, 2), (64, 3)] {
            let gain = |round: &[Measured; 4]| {
                round[0].seconds / (serial(&round[1]) + round[at].shared.unwrap()[1])
            };
            report(
                &format!("Predicted speed on {threads} cores, times one"),
                rounds.iter().map(gain),
                1,
                Target::None,
            );
        }
    }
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
            rounds.iter().map(|[_, long]| long.megabytes),
            0,
            Target::AtMost(2000.0),
        );
        let time: fn(&Measured) -> f64 = |run| run.seconds;
        for (figure, of) in [("time", time), ("memory", |run| run.megabytes)] {
            report(
                &format!("k=16, {name}: its {figure}, times that of 2 ms"),
                rounds.iter().map(|[short, long]| of(long) / of(short)),
                2,
                Target::None,
            );
        }
    }
}
