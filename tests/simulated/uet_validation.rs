//! Our figures beside those of uet-htsim.
//!
//! The reference's figures are from ultraethernet/uet-htsim at 40ccb05. It ran the matrices that are generated here.

use std::fmt::Write;

use crate::scenario_with;
use crate::support::{number, runs};

const FABRIC: &str = "
duration = '100ms'
report.followed = 0
topology = { kind = 'fat-tree', k = 8, rate = '100Gbit', delay = '1us', mtu = 4150 }
flow_control.kind = 'trim'
traffic = [{ name = 't', transport = 'uet', size = 4150, flows = { file = 'm.cm', time_unit = 'us' } }]";

/// Returns a matrix of flows, each with its source, destination, start in microseconds, and bytes.
fn matrix(flows: impl IntoIterator<Item = [u64; 4]>) -> String {
    let line =
        |[from, to, start, size]: [u64; 4]| format!("{from}->{to} start {start} size {size}\n");
    flows.into_iter().map(line).collect()
}

fn permutation(hosts: u64, size: u64) -> impl Iterator<Item = [u64; 4]> {
    (0..hosts).map(move |from| [from, (37 * from + 11) % hosts, 0, size])
}

fn incast(size: u64) -> String {
    matrix((0..15).map(|from| [from, 15, 0, size]))
}

/// Returns 16 chains of 6 flows, in which each flow's end starts the next at its receiver.
fn chains() -> String {
    let mut text = String::new();
    for (step, chain) in (0..6).flat_map(|step| (0..16).map(move |chain| (step, chain))) {
        let id = step * 16 + chain + 1;
        let [from, to] = [0, 1].map(|end| (chain + step + end) * 5 % 16);
        let start = if step == 0 { "start 0".into() } else { format!("trigger {}", id - 16) };
        writeln!(text, "{from}->{to} id {id} {start} size 250000 send_done_trigger {id}").unwrap();
        writeln!(text, "trigger id {id} oneshot").unwrap();
    }
    text
}

/// Returns the flag that slows the first links between aggregation and core in a fat-tree of `k` to a quarter.
fn slow_links(k: usize, count: usize) -> String {
    let (first, core) = (k * k / 2, k * k);
    let fault =
        |link| format!("{{link=['r{first}','r{}'],action='degrade',rate='25G'}}", core + link);
    format!("--set fault=[{}]", Vec::from_iter((0..count).map(fault)).join(","))
}

/// Returns when the last flow ends in each run, in microseconds.
fn last_ends<const N: usize>(matrix: &str, flags: &str) -> [f64; N] {
    let (_folder, file) = scenario_with(FABRIC, &[("m.cm", matrix)]);
    runs(&format!("{file} --sim {flags}"))
        .map(|run| number(&run, "traffic.t.flows.last_end_ns") / 1e3)
}

#[test]
fn the_last_flow_ends_within_a_tenth_of_the_reference_under_nscc_and_rccc() {
    const SMALL: &str = "--set topology.k=4";
    let crowd = permutation(128, 1_000_000).chain((0..32).map(|at| [4 * at + 1, 0, 20, 200_000]));
    let all_to_all = (1..16).flat_map(|by| (0..16).map(move |at| [at, (at + by) % 16, 0, 200_000]));
    let staggered = (0..512)
        .map(|at| [at % 128, (at + 1 + at * 29 % 127) % 128, at * 7 % 200, 10_000 << (at % 8)]);
    let dropping =
        "--set flow_control={kind='none',buffer=892250} --set transport.uet.probes=false";
    let cases = [
        (matrix([[0, 13, 0, 2_000_000]]), SMALL.into(), [176.2, 177.4]),
        (incast(2_000_000), SMALL.into(), [2478.5, 2464.4]),
        (incast(500_000), format!("{SMALL} --set topology.rate=25G"), [2470.9, 2466.2]),
        (incast(2_000_000), format!("{SMALL} {dropping}"), [2743.7, 2448.9]),
        (matrix(all_to_all), SMALL.into(), [264.0, 295.9]),
        (chains(), SMALL.into(), [232.4, 233.5]),
        (matrix(permutation(128, 1_000_000)), String::new(), [110.0, 111.6]),
        (matrix(permutation(128, 2_000_000)), slow_links(8, 4), [237.1, 221.6]),
        (matrix(permutation(128, 2_000_000)), "--set topology.delay=3us".into(), [231.6, 233.4]),
        (matrix(permutation(128, 4_000_000)), "--set topology.rate=400G".into(), [105.0, 104.4]),
        (matrix(crowd), String::new(), [673.1, 624.7]),
        (matrix(staggered), String::new(), [528.3, 537.6]),
    ];
    for (case, (matrix, flags, reference)) in cases.into_iter().enumerate() {
        let ours: [_; 2] =
            last_ends(&matrix, &format!("{flags} --vary rate_control.algorithm=nscc,rccc"));
        for (ours, reference) in ours.into_iter().zip(reference) {
            assert!((ours / reference - 1.0).abs() < 0.1, "case {case}: {ours} and {reference}");
        }
    }
}

#[test]
fn with_slow_links_the_schemes_that_learn_beat_oblivious_spraying() {
    let flows = matrix(permutation(128, 2_000_000));
    for seed in 1..=2 {
        let flags = format!("--set seed={seed} --set rate_control.algorithm=nscc");
        let [healthy] = last_ends(&flows, &format!("{flags} --set traffic.t.spray=reps"));
        let flags = format!("{flags} {}", slow_links(8, 2));
        let ends @ [oblivious, bitmap, mixed, reps] = last_ends(
            &flows,
            &format!("{flags} --vary traffic.t.spray=oblivious,bitmap,mixed,reps"),
        );
        assert!(oblivious > 1.1 * bitmap.max(mixed).max(reps), "{ends:?}");
        assert!(reps < 1.15 * healthy, "{reps} and {healthy}");
    }
}
