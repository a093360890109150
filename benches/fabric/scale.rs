//! The cost of a hop in a k=8 fat-tree against that in a k=4, under the same traffic.

use std::io::Write;
use std::time::Instant;

use crate::fabric::Fabric;
use crate::support::{number, runs};
use crate::{ROUNDS, Target, cpu_seconds, report};

pub(crate) fn run() {
    for wiring in ["veth", "memory"] {
        let fabrics = [4, 8].map(|k| {
            let keys = "--set topology.rate=unlimited --set telemetry.int=false";
            (
                Fabric::up(&format!(
                    "incast {keys} --set topology.k={k} --set engine.wiring={wiring}"
                )),
                k,
            )
        });
        compare(&format!("Live, {wiring} wiring"), || fabrics.each_ref().map(|(f, k)| live(f, *k)));
    }
    compare("Simulated", || [4, 8].map(simulated));
}

fn compare(name: &str, round: impl Fn() -> [f64; 2]) {
    let rounds: Vec<_> = (0..ROUNDS).map(|_| round()).collect();
    report(&format!("{name}: k=4 (ns a hop)"), rounds.iter().map(|r| r[0] * 1e9), 0, Target::None);
    let ratios = rounds.iter().map(|[small, large]| large / small);
    report(&format!("{name}: k=8, times k=4"), ratios, 2, Target::AtMost(1.3));
}

/// Returns the engine's CPU seconds per hop, while one TCP stream through five routers keeps it busy.
fn live(fabric: &Fabric, k: usize) -> f64 {
    let read = || {
        let status = fabric.status();
        (cpu_seconds(&status["pids"]["engine"][0]), number(&status, "fabric.packet_hops"))
    };
    let before = read();
    fabric.iperf3("h0", &format!("h{}", k.pow(3) / 4 - 1), "--time 2 --congestion cubic").report();
    let after = read();
    (after.0 - before.0) / (after.1 - before.1)
}

/// Returns the whole run's seconds per hop, while 16 hosts each send to one in the next pod.
fn simulated(k: usize) -> f64 {
    let (hosts, mut file) = (k.pow(3) / 4, tempfile::NamedTempFile::new().unwrap());
    writeln!(file, "duration = '8s'\ntopology = {{ kind = 'fat-tree', k = {k} }}").unwrap();
    for from in (0..hosts).step_by(hosts / 16) {
        let to = (from + hosts / k) % hosts;
        let keys = "rate = '30Mbit'\narrivals = 'poisson'";
        writeln!(file, "[[traffic]]\nname = 't{from}'\nfrom = 'h{from}'\nto = 'h{to}'\n{keys}")
            .unwrap();
    }
    let started = Instant::now();
    let [run] = runs(&format!("{} --sim", file.path().display()));
    started.elapsed().as_secs_f64() / number(&run, "fabric.packet_hops")
}
