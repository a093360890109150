//! How long a fault and its repair interrupt a fabric that iperf3 keeps full.

use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use crate::fabric::Fabric;
use crate::support::{Ended, finish, number};
use crate::{ROUNDS, Target, report};

/// The cases, each with a name, a fabric, the far host, and a link on the path to that host.
const CASES: [(&str, &str, &str, [&str; 2]); 3] = [
    ("pfnf", "hotspot --set routing.algorithm=pfnf", "h2", ["r1", "r2"]),
    ("up-down", "hotspot --set routing.algorithm=up-down", "h2", ["r1", "r2"]),
    ("ecmp, fat-tree", "incast", "h15", ["r0", "r8"]),
];

pub(crate) fn run() {
    for (name, scenario, far, link) in CASES {
        // Pings have a class of their own, so that they do not wait behind iperf3.
        let fabric = Fabric::up(&format!("{scenario} --set flow_control.classes=[0,1]"));
        let faults = ["down", "blackhole", "carrier"];
        let rounds = [(); ROUNDS].map(|()| faults.map(|fault| measure(&fabric, far, link, fault)));
        for (index, fault) in faults.iter().enumerate() {
            let column = |figure: usize| rounds.iter().map(move |round| round[index][figure]);
            report(&format!("{name}, {fault}: outage (ms)"), column(0), 1, Target::AtMost(200.0));
            report(
                &format!("{name}, {fault}: longest gap in pings (ms)"),
                column(1),
                1,
                Target::AtMost(200.0),
            );
            report(
                &format!("{name}, {fault}: iperf3's time lost (ms)"),
                column(2),
                0,
                Target::None,
            );
        }
    }
}

/// Injects and repairs one `fault`. Returns the outage in ms: as the fabric reports it, as the longest gap in pings,
/// and as the transfer time that TCP has lost.
fn measure(fabric: &Fabric, far: &str, [a, b]: [&str; 2], fault: &str) -> [f64; 3] {
    let flags = "--time 2 --congestion cubic --parallel 4";
    let rate = |report| number(&report, "end.sum_received.bits_per_second");
    let healthy = rate(fabric.iperf3("h0", far, flags).report());
    let transfer = fabric.iperf3("h0", far, flags);
    let mut ping = fabric.on("h0", &format!("ping -D -Q 32 -i 0.002 -w 2 {far}"));
    let ping = ping.stdout(Stdio::piped()).spawn().unwrap();
    for is_repair in [false, true] {
        sleep(Duration::from_millis(600));
        let action = if is_repair {
            "up"
        } else if fault == "carrier" {
            "down"
        } else {
            fault
        };
        match fault {
            "carrier" => {
                drop(finish(&mut fabric.on(a, &format!("ip link set {b} {action}"))).with_code(0))
            }
            _ => fabric.link(&format!("{a} {b} {action}")),
        }
    }
    let answers = Ended::from(ping.wait_with_output().unwrap()).stdout;
    let stamp = |line: &str| line.strip_prefix('[')?.split(']').next()?.parse::<f64>().ok();
    let times: Vec<_> =
        answers.lines().filter(|line| line.contains("bytes from")).filter_map(stamp).collect();
    let gap = times.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max);
    let lost = 2000.0 * (1.0 - rate(transfer.report()) / healthy);
    let status = fabric.status();
    [
        number(status["outages"].as_array().unwrap().last().unwrap(), "length_ns") / 1e6,
        gap * 1e3,
        lost,
    ]
}
