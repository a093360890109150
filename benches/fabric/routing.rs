//! The load that each routing algorithm carries on the 8×8 torus in virtual time, and the cost of large tables.

use std::process::Stdio;
use std::time::Instant;

use xorfabric_proto::random::Rng;

use crate::support::{command, runs, total};
use crate::{ROUNDS, Target, report};

const SEEDS: u64 = 3;

/// Returns the delivered and the offered rate at `load`, each in bits per second.
fn rates(arguments: &str, load: f64) -> [f64; 2] {
    let [run] = runs(&format!("torus-load --sim {arguments} --set traffic.all.load={load}"));
    [total(&run, "throughput_bps"), total(&run, "offered") * 1500.0 * 8.0 / 0.02]
}

/// Returns the highest load of which 97% is carried, to a hundredth, by bisection.
fn highest_load(arguments: &str) -> f64 {
    let (mut carried, mut not) = (0, 101);
    while not - carried > 1 {
        let middle = (carried + not) / 2;
        let [delivered, offered] = rates(arguments, f64::from(middle) / 100.0);
        *if delivered >= 0.97 * offered { &mut carried } else { &mut not } = middle;
    }
    f64::from(carried) / 100.0
}

/// Returns a `--set` argument that fails a twentieth of the links of a square torus, rounded up.
fn dead_links(side: usize, seed: u64) -> String {
    let count = side * side;
    let onward = |r: usize| [(r, r / side * side + (r + 1) % side), (r, (r + side) % count)];
    let (mut links, mut rng): (Vec<_>, _) =
        ((0..count).flat_map(onward).collect(), Rng::new(seed, "dead", 0));
    let dead = (0..links.len().div_ceil(20))
        .map(|_| links.swap_remove(rng.below(links.len() as u64) as usize));
    format!(
        "--set fault=[{}]",
        dead.map(|(a, b)| format!("{{link=['r{a}','r{b}']}}")).collect::<Vec<_>>().join(",")
    )
}

pub(crate) fn load() {
    let of = |pattern: &str, algorithm: &str| {
        format!("--set traffic.all.pattern={pattern} --set routing.algorithm={algorithm}")
    };
    for pattern in ["uniform", "transpose", "tornado", "bit-complement"] {
        let dor = highest_load(&of(pattern, "dor"));
        report(&format!("{pattern}, dor"), [dor], 2, Target::None);
        let least = if pattern == "transpose" { 0.5 } else { (950.0 * dor).round() / 1000.0 };
        for algorithm in ["odd-even", "pfnf", "adaptive"] {
            let load = highest_load(&of(pattern, algorithm));
            report(&format!("{pattern}, {algorithm}"), [load], 2, Target::AtLeast(least));
        }
        let by_flowlet = format!("{} --set routing.granularity=flowlet", of(pattern, "pfnf"));
        report(
            &format!("{pattern}, pfnf by flowlet"),
            [highest_load(&by_flowlet)],
            2,
            Target::None,
        );
    }
    for (algorithm, target) in [("pfnf", Target::AtLeast(0.6)), ("auto", Target::None)] {
        let uniform = of("uniform", algorithm);
        let healthy = highest_load(&uniform);
        let shares = (1..=SEEDS)
            .map(|seed| highest_load(&format!("{uniform} {}", dead_links(8, seed))) / healthy);
        let name = format!("uniform, {algorithm} with 7 of 128 links dead, against none");
        report(&name, shares, 2, target);
    }
}

pub(crate) fn tables() {
    let torus = "--set topology.dims=[32,32] --set routing.algorithm";
    let fat_tree = "--set topology={kind='fat-tree',k=16} --set routing.algorithm";
    for (name, arguments) in [
        ("32×32 torus, dor", format!("{torus}=dor")),
        ("32×32 torus, odd-even", format!("{torus}=odd-even")),
        ("32×32 torus, pfnf", format!("{torus}=pfnf")),
        ("32×32 torus, pfnf, 5% of links dead", format!("{torus}=pfnf {}", dead_links(32, 1))),
        ("k=16 fat-tree, adaptive", format!("{fat_tree}=adaptive")),
    ] {
        let rounds = [(); ROUNDS].map(|()| check(&arguments));
        report(&format!("{name} (s)"), rounds.map(|round| round.0), 2, Target::AtMost(10.0));
        report(&format!("{name} (MB)"), rounds.map(|round| round.1), 0, Target::AtMost(2000.0));
    }
}

/// Returns the seconds that `check` takes, and its highest observed memory in megabytes.
fn check(arguments: &str) -> (f64, f64) {
    let mut command = command(&format!("check torus-load --set traffic=[] {arguments}"));
    let (started, mut child, mut peak) =
        (Instant::now(), command.stdout(Stdio::null()).spawn().unwrap(), 0.0);
    while child.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        peak = line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(peak);
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert!(child.wait().unwrap().success());
    (started.elapsed().as_secs_f64(), peak * 1024.0 / 1e6)
}
