//! Multi-process mode, with a process for each router: its cost in fidelity, and how soon traffic is
//! back after a router is killed.

use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::fabric::Fabric;
use crate::support::{Ended, hot_spot_figures, number, runs, total};
use crate::{ROUNDS, Target, report};

const PROCESSES: [&str; 2] = ["shared", "per-router"];
/// The pause before each run. For some seconds after many processes have ended, the machine stalls whatever comes next.
const REST: Duration = Duration::from_secs(10);
const PING_MS: f64 = 2.0;

pub(crate) fn run() {
    let rounds = [(); ROUNDS].map(|()| {
        PROCESSES.map(|name| {
            sleep(REST);
            let [run] =
                runs(&format!("hotspot --set coding.drain=xor --set engine.processes={name}"));
            run
        })
    });
    for (index, name) in PROCESSES.into_iter().enumerate() {
        let all = || rounds.iter().map(move |round| &round[index]);
        let row = |figure: &str, decimals, of: &dyn Fn(&serde_json::Value) -> f64| {
            report(&format!("`{name}`: {figure}"), all().map(of), decimals, Target::None);
        };
        row("victim's p50 (us)", 0, &|run| number(run, "traffic.victim.latency_ns.p50") / 1e3);
        row("victim's p99 (us)", 0, &|run| hot_spot_figures(run)[0] / 1e3);
        row("heavy flows (Mbit/s)", 1, &|run| hot_spot_figures(run)[1] / 1e6);
        row("packets lost", 0, &|run| total(run, "lost"));
        row("faithful", 0, &|run| f64::from(run["fidelity"]["faithful"] == true));
    }

    let fabric = Fabric::up("hotspot --set engine.processes=per-router --set coding.drain=xor");
    let rounds = [(); ROUNDS].map(|()| kill_between(&fabric));
    report(
        "Killed on the way: longest gap in pings (ms)",
        rounds.map(|round| round[0]),
        0,
        Target::AtMost(2000.0),
    );
    report("Killed on the way: pings lost", rounds.map(|round| round[1]), 0, Target::None);
}

/// Kills r1 while h0 pings h2 through it. Returns the longest gap between replies in ms, and the number of pings lost.
fn kill_between(fabric: &Fabric) -> [f64; 2] {
    let router =
        Pid::from_raw(fabric.status()["pids"]["engine"][1].as_i64().unwrap() as i32).unwrap();
    let mut ping = fabric.on("h0", &format!("ping -D -i {} -c 1500 -W 1 h2", PING_MS / 1e3));
    let ping = ping.stdout(Stdio::piped()).spawn().unwrap();
    sleep(Duration::from_millis(500));
    kill_process(router, Signal::KILL).unwrap();
    let printed = Ended::from(ping.wait_with_output().unwrap()).stdout;
    let answers = printed.lines().filter(|line| line.contains("bytes from"));
    let times: Vec<f64> =
        answers.map(|line| line[1..line.find(']').unwrap()].parse().unwrap()).collect();
    assert!(printed.contains("icmp_seq=1500 ttl"), "traffic never came back");
    [
        times.windows(2).map(|pair| (pair[1] - pair[0]) * 1e3).fold(0.0, f64::max),
        (1500 - times.len()) as f64,
    ]
}
