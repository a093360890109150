//! `traffic.NAME.saturated`, and where it is shown.

use std::fs;

use serde_json::Value;

use crate::support::{number, runs, xorfabric};
use crate::{scenario, scenario_with};

/// Four hosts send to a fifth over one router. Each sends this share of what their common link can carry.
fn funnel(offered: f64, keys: &str, sections: &str) -> String {
    // Of a link's bits, 1500 in 1542 are IP bits.
    let load = offered / 4.0 * 1500.0 / 1542.0;
    format!(
        "duration = '400ms'
        {sections}
        [topology]
        kind = 'leaf-spine'
        leaves = 1
        spines = 1
        hosts_per_router = 6
        rate = '1Gbit'
        [[traffic]]
        name = 'a'
        from = ['h1', 'h2', 'h3', 'h4']
        to = 'h0'
        load = {load}
        {keys}"
    )
}

fn seeds(text: &str) -> [Value; 3] {
    let (_folder, path) = scenario(text);
    runs(&format!("{path} --sim --vary seed=1,2,3"))
}

#[track_caller]
fn assert_saturated(text: &str, expected: bool) {
    for run in seeds(text) {
        assert_eq!(run["traffic"]["a"]["saturated"], expected, "{}:\n{text}", run["varied"]);
    }
}

#[test]
fn packets_are_saturated_just_above_capacity_and_not_just_below() {
    for kind in ["pfc", "credit", "none"] {
        let sections = format!("flow_control.kind = '{kind}'");
        for (arrivals, below, above) in [("constant", 0.995, 1.03), ("poisson", 0.98, 1.04)] {
            let keys = format!("arrivals = '{arrivals}'");
            assert_saturated(&funnel(below, &keys, &sections), false);
            assert_saturated(&funnel(above, &keys, &sections), true);
        }
    }
}

#[test]
fn flows_with_a_rate_are_saturated_above_capacity_only() {
    for (offered, expected) in [(0.9, false), (1.3, true)] {
        assert_saturated(&funnel(offered, "flows = { size = '20kB' }", ""), expected);
    }
}

#[test]
fn flows_with_a_heavy_tail_of_sizes_are_told_apart_too() {
    let sizes = "0 0\n2000 50\n20000 80\n200000 97\n1000000 100\n";
    for (offered, expected) in [(0.7, false), (1.6, true)] {
        let text = funnel(offered, "flows = { cdf = 'sizes.txt' }", "");
        let (_folder, path) = scenario_with(&text, &[("sizes.txt", sizes)]);
        for run in runs::<4>(&format!("{path} --sim --vary seed=1,2,3,4")) {
            assert_eq!(run["traffic"]["a"]["saturated"], expected, "{offered}: {}", run["varied"]);
        }
    }
}

#[test]
fn bursts_saturate_only_if_the_fabric_does_not_catch_up_between_them() {
    let room = "adapter.buffer = '8MB'";
    for burst in ["{ on = '10ms', off = '30ms' }", "{ on = '1600us', off = '4800us' }"] {
        assert_saturated(&funnel(3.6, &format!("burst = {burst}"), room), false);
    }
    assert_saturated(&funnel(3.6, "burst = { on = '10ms', off = '20ms' }", room), true);
}

#[test]
fn flows_that_start_once_are_not_saturated_even_if_they_outlast_the_run() {
    let text = funnel(1.0, "flows = { size = '20MB' }", "drain_timeout = '1ms'");
    let once: Vec<_> = text.lines().filter(|line| !line.contains("load =")).collect();
    for run in seeds(&once.join("\n")) {
        assert_eq!(number(&run, "traffic.a.flows.unfinished"), 4.0);
        assert_eq!(run["traffic"]["a"]["saturated"], false);
    }
}

#[test]
fn neither_lossy_links_nor_long_ones_nor_a_fault_are_saturation() {
    let half = funnel(0.5, "", "");
    for key in ["loss = 0.1", "delay = '150ms'"] {
        assert_saturated(&half.replace("rate = '1Gbit'", &format!("rate = '1Gbit'\n{key}")), false);
    }
    assert_saturated(&format!("{half}\n[[fault]]\nlink = ['h0', 'r0']\nat = '100ms'"), false);
}

#[test]
fn saturation_is_found_when_it_sets_in_midway() {
    let late = "[[traffic]]\nname = 'late'\nfrom = 'h5'\nto = 'h0'\nload = 0.9\nstart = '200ms'";
    assert_saturated(&funnel(0.95, late, ""), true);
}

#[test]
fn the_victim_of_a_hot_spot_is_slow_but_not_saturated() {
    let [paused, coded] = runs("hotspot --sim --vary coding.drain=off,xor");
    let flags = |run: &Value| {
        ["west", "east", "victim"].map(|name| run["traffic"][name]["saturated"] == true)
    };
    assert_eq!([flags(&paused), flags(&coded)], [[true, true, false], [false; 3]]);
}

#[test]
fn tables_plots_and_their_data_say_which_runs_were_saturated() {
    let (folder, path) = scenario(&funnel(1.0, "", ""));
    let out = folder.path().join("out");
    let sweep = format!(
        "run {path} --sim --vary traffic.a.load=0.1,0.4 --vary seed=1,2 --out {}",
        out.display()
    );
    let tables = xorfabric(&sweep).with_code(0).stdout;
    let rows = |load: &str, word: &str| {
        let is_it =
            |line: &&str| line.starts_with('|') && line.contains(load) && line.contains(word);
        tables.lines().filter(is_it).filter(|line| line.contains("a (saturated)")).count()
    };
    assert_eq!(
        [rows("=0.4", "seed="), rows("=0.4", "p99 latency"), rows("=0.1", "")],
        [2, 1, 0],
        "{tables}"
    );

    let read = |name: &str| fs::read_to_string(out.join(name)).unwrap();
    let result: Value = serde_json::from_str(&read("result.json")).unwrap();
    assert_eq!(
        [0, 1].map(|at| &result["over_seeds"][at]["traffic"]["a"]["saturated"]),
        [false, true]
    );
    let data = read("plots/sweep-p99-a.csv");
    assert_eq!(
        Vec::from_iter(data.lines().filter_map(|row| row.rsplit(',').nth(1))),
        ["saturated", "0", "1"]
    );
    for file in
        ["plots/sweep-p99-a.svg", "plots/latency-a.svg", "plots/latency-a.csv", "report.html"]
    {
        assert!(read(file).contains("saturated"), "{file}");
    }
}

#[test]
fn tables_name_the_routing_that_auto_stands_for() {
    let run = "run hotspot --sim --set duration=400ms --set routing.algorithm=auto";
    let used = xorfabric("check hotspot --set routing.algorithm=auto --json").with_code(0).json();
    let cell = format!(" {} ", used["algorithm"].as_str().unwrap());
    let tables = xorfabric(run).with_code(0).stdout;
    assert!(tables.contains(&cell) && !tables.contains("auto"), "{tables}");
}
