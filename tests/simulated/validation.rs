//! Our figures beside those of HPCC's ns-3 simulator, and beside theory.
//!
//! The reference's figures are from alibaba-edu/High-Precision-Congestion-Control at 9f4be2a. It ran the topologies and
//! flows that are generated here, with the settings that its `run.py --bw 100` writes.

use std::path::Path;

use serde_json::Value;

use crate::hpcc_cases::{REFERENCES, Reference, SHARED_SETTINGS, leaf_spine, mixed_flows};
use crate::support::{assert_lossless, command, finish, number, runs};
use crate::{scenario, scenario_with};

const SHORT: u64 = 10_000;
const LONG: u64 = 400_000;

/// Runs the scenario `file` in `folder`. Returns the run, and each flow's bytes and FCT in microseconds.
fn complete(folder: &Path, file: &str) -> (Value, Vec<(u64, f64)>) {
    let arguments = format!("run {file} --sim --json --out {file}.out --set report.followed=0");
    let run = finish(command(&arguments).current_dir(folder)).with_code(0).json()["runs"][0].take();
    assert_lossless(&run);
    assert_eq!(number(&run, "traffic.flows.flows.unfinished"), 0.0);
    let lines = std::fs::read_to_string(folder.join(format!("{file}.out/result.fct.txt"))).unwrap();
    let flow = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        (fields[4].parse().unwrap(), fields[6].parse::<f64>().unwrap() / 1e3)
    };
    (run, lines.lines().map(flow).collect())
}

/// Returns the FCT at each of the shares 0.5 and 0.95 of the `flows` whose size is `wanted`.
fn percentiles(flows: &[(u64, f64)], wanted: impl Fn(u64) -> bool) -> [f64; 2] {
    let mut times: Vec<_> = flows.iter().filter(|flow| wanted(flow.0)).map(|flow| flow.1).collect();
    times.sort_by(f64::total_cmp);
    [0.5, 0.95].map(|share| times[(times.len() as f64 * share) as usize])
}

#[test]
fn mixed_flows_complete_as_in_the_reference_when_imported_and_by_default() {
    for Reference { algorithm, settings, mixed, .. } in REFERENCES {
        let config = format!("{SHARED_SETTINGS}; {settings}").replace("; ", "\n");
        let (folder, _) = scenario_with(
            &format!(
                "topology={{kind='file',path='net.txt'}}\nrate_control.algorithm='{algorithm}'\n\
                 traffic=[{{name='flows',size=1046,flows.file='flows.txt'}}]"
            ),
            &[
                ("net.txt", &leaf_spine()),
                ("flows.txt", &mixed_flows(800)),
                ("config.txt", &config),
            ],
        );
        let imported = finish(command("import config.txt").current_dir(&folder)).with_code(0);
        assert_eq!(imported.stderr, "");
        std::fs::write(folder.path().join("imported.toml"), imported.stdout).unwrap();
        for (file, factors) in
            [("imported.toml", [1.1, 1.5, 1.2, 1.2]), ("mine.toml", [1.25, 2.0, 1.4, 1.4])]
        {
            let (run, flows) = complete(folder.path(), file);
            let short = percentiles(&flows, |bytes| bytes <= SHORT);
            let ours = [short, percentiles(&flows, |bytes| bytes >= LONG)].concat();
            for ((own, theirs), factor) in ours.iter().zip(mixed).zip(factors) {
                assert!(
                    (own / theirs).max(theirs / own) <= factor,
                    "{algorithm}, {file}: {ours:?}"
                );
            }
            assert_eq!(number(&run, "fabric.pause_frames"), 0.0, "{algorithm}, {file}");
        }
    }
}

#[test]
fn an_incast_of_60_ends_when_the_reference_s_does() {
    let links = String::from_iter((0..61).map(|host| format!("{host} 61 100Gbps 0.001ms 0\n")));
    let (_folder, file) = scenario_with(
        "topology={kind='file',path='net.txt'}\n\
         traffic=[{name='t',from='h1-h60',to='h0',size=1046,flows.size='2MB'}]",
        &[("net.txt", &format!("62 1 61\n61\n{links}"))],
    );
    for Reference { algorithm, incast: (last, pauses), .. } in REFERENCES {
        let [run] = runs(&format!("{file} --sim --set rate_control.algorithm={algorithm}"));
        assert_lossless(&run);
        let ours = number(&run, "traffic.t.flows.last_end_ns") / 1e3;
        assert!((ours / last - 1.0).abs() <= 0.05, "{algorithm}: {ours}");
        assert_eq!(number(&run, "fabric.pause_frames") > 0.0, pauses, "{algorithm}");
    }
}

/// Returns a scenario in which 64 hosts share one router, and the `traffic` of some goes to h0.
fn star(traffic: &str) -> (tempfile::TempDir, String) {
    let links = (0..64).map(|host| format!("{{ends=['h{host}','r0']}}"));
    scenario(&format!(
        "topology={{kind='custom',rate='100G',delay='1us',link=[{}]}}\ntraffic=[{{name='t',to='h0',{traffic}}}]",
        Vec::from_iter(links).join(",")
    ))
}

#[test]
fn poisson_packets_wait_as_in_an_m_d_1_queue() {
    let (_folder, file) = star("from='h1-h63',arrivals='poisson',load=0.01");
    let service_ns = 1542.0 * 8.0 / 100.0;
    let idle_ns = 2.0 * (1000.0 + service_ns);
    for busy in [0.5, 0.8] {
        let load = busy / 63.0 * 1500.0 / 1542.0;
        let sets = format!("--set duration=20ms --set traffic.t.load={load} --vary seed=1,2,3");
        let wait = |run: Value| number(&run, "traffic.t.latency_ns.mean") - idle_ns;
        let ours = runs::<3>(&format!("{file} --sim {sets}")).map(wait).iter().sum::<f64>() / 3.0;
        let theory = service_ns * busy / (2.0 * (1.0 - busy));
        assert!((ours / theory - 1.0).abs() < 0.04, "{busy}: {ours} {theory}");
    }
}

#[test]
fn full_lanes_take_the_share_of_a_buffer_that_the_dynamic_threshold_gives() {
    for lanes in [2, 8, 32] {
        let (_folder, file) = star(&format!("from='h1-h{lanes}',load=0.9"));
        let [run] = runs(&format!("{file} --sim --set duration=3ms --set warmup=2ms"));
        assert_lossless(&run);

        let theory = f64::from(lanes) / (8.0 + f64::from(lanes));
        let [peak, pool] =
            ["peak_bytes", "pool_bytes"].map(|key| number(&run["fabric"]["buffer"], key));
        let ours = peak / pool;
        assert!((ours / theory - 1.0).abs() < 0.02, "{lanes}: {ours} {theory}");
    }
}
