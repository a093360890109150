//! What a 5×5 torus costs: the time to start, the memory, and the processor while idle.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::fabric::Fabric;
use crate::support::xorfabric;
use crate::{BACKENDS, ROUNDS, Target, cpu_seconds, report};

/// The wait before each measurement. The kernel frees a namespace some time after its last user has gone.
const SETTLE: Duration = Duration::from_secs(3);
const IDLE: Duration = Duration::from_secs(3);

pub(crate) fn run() {
    let rounds: Vec<_> = (0..ROUNDS).map(|_| BACKENDS.map(measure)).collect();
    for (index, backend) in BACKENDS.iter().enumerate() {
        let column = |figure: usize| rounds.iter().map(move |round| round[index][figure]);
        report(&format!("`up`, {backend} (s)"), column(0), 2, Target::AtMost(3.0));
        report(
            &format!("Memory with the kernel's, {backend} (MB)"),
            column(1),
            0,
            Target::AtMost(500.0),
        );
        report(&format!("Idle, {backend} (% of a core)"), column(2), 2, Target::AtMost(5.0));
    }
}

fn measure(backend: &str) -> [f64; 3] {
    sleep(SETTLE);
    let (free, started) = (free_bytes(), Instant::now());
    let fabric =
        Fabric::up(&format!("hotspot --set coding.drain=xor --set engine.backend={backend}"));
    let start_time = started.elapsed().as_secs_f64();
    // Some memory is only taken once every port has carried a frame.
    xorfabric(&format!("pingall {}", fabric.name)).with_code(0);
    let memory = (free - free_bytes()) / 1e6;

    let status = fabric.status();
    let busy =
        || cpu_seconds(&status["pids"]["engine"][0]) + cpu_seconds(&status["pids"]["control"]);
    let before = busy();
    sleep(IDLE);
    [start_time, memory, 100.0 * (busy() - before) / IDLE.as_secs_f64()]
}

/// Returns the machine's free memory in bytes, including the free pages in each core's cache.
fn free_bytes() -> f64 {
    let zones = std::fs::read_to_string("/proc/zoneinfo").unwrap();
    let pages = zones
        .lines()
        .map(str::trim)
        .filter_map(|line| line.strip_prefix("pages free").or(line.strip_prefix("count:")));
    pages.map(|count| count.trim().parse::<f64>().unwrap()).sum::<f64>()
        * rustix::param::page_size() as f64
}
