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

/// Compares a fabric's hop over a veth with that of the standalone router.
pub(crate) fn hop() {
    let fabric = Fabric::up("incast --set topology.rate=unlimited --set telemetry.int=false");
    let mut lone_hop = crate::forwarding::lone_hop();
    let rounds: Vec<_> = (0..ROUNDS).map(|_| [live(&fabric, 4), lone_hop()]).collect();
    report("A fabric's hop (ns)", rounds.iter().map(|own| own[0] * 1e9), 0, Target::None);
    report(
        "Times the standalone router's",
        rounds.iter().map(|own| own[0] / own[1]),
        2,
        Target::AtMost(1.25),
    );
}

/// Compares a live fabric on two threads with that on one. Its adapters send flows faster than it can carry them.
pub(crate) fn threads() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let text = "duration = '1ms'\ndrain_timeout = '60s'\nengine.wiring = 'memory'\ntopology = { kind = 'fat-tree', k = 4 }\n\
        traffic = [{ name = 't', pattern = 'permutation', flows.size = '60MB' }]";
    file.write_all(text.as_bytes()).unwrap();
    for rate in ["10Gbit", "unlimited"] {
        let seconds = |threads| {
            let [run] = runs(&format!(
                "{} --set topology.rate={rate} --set engine.threads={threads}",
                file.path().display()
            ));
            assert_eq!(number(&run, "traffic.t.flows.unfinished"), 0.0);
            number(&run, "traffic.t.flows.last_end_ns") + number(&run, "fidelity.slipped_ns")
        };
        let ratios = (0..ROUNDS).map(|_| seconds(1) / seconds(2));
        report(
            &format!("Links at {rate}: two threads, times one"),
            ratios,
            2,
            Target::AtLeast(1.5),
        );
    }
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
