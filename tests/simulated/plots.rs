//! The figures of the field's papers, as the report draws them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::report::written;
use crate::scenario;
use crate::support::number;

const INCAST: &str = "duration = '50us'
topology = { kind = 'mesh', dims = [1], hosts_per_router = 4, rate = '100G', delay = '1us' }
flow_control.xoff = '50kB'
report = { links = [['r0', 'h0']], flows = ['in'], intervals = 10 }
traffic = [{ name = 'in', from = 'h1-h3', to = 'h0', flows = { size = '1MB' } }]";

type Row = BTreeMap<String, String>;

fn rows(csv: &str) -> Vec<Row> {
    csv::Reader::from_reader(csv.as_bytes()).deserialize().map(Result::unwrap).collect()
}

fn cell(row: &Row, column: &str) -> f64 {
    row[column].parse().unwrap()
}

fn runs(files: &BTreeMap<String, String>) -> Vec<Value> {
    let mut result: Value = serde_json::from_str(&files["result.json"]).unwrap();
    serde_json::from_value(result["runs"].take()).unwrap()
}

#[test]
fn slowdown_has_a_panel_for_the_second_key_and_marks_too_few_samples() {
    let traffic = "traffic=[{name='a',pattern='uniform',load=0.1,flows={size='20kB'}}]";
    let (_folder, all) = written(&format!(
        "run pod-shift --set topology.k=4 --set duration=50us --set {traffic} \
        --vary rate_control.algorithm=none,hpcc --vary traffic.a.load=0.1..0.5:0.4"
    ));
    for percentile in ["p50", "p95", "p99"] {
        let svg = &all[&format!("slowdown-{percentile}-a.svg")];
        assert!(svg.contains(">load=0.1<") && svg.contains(">load=0.5<"));
        assert_eq!(svg.contains("too few samples"), percentile == "p99");
        let points = rows(&all[&format!("slowdown-{percentile}-a.csv")]);
        assert_eq!(points.len(), 4);
        for run in runs(&all) {
            let load = run["varied"]["traffic.a.load"].to_string();
            let is_own = |row: &&Row| {
                row["traffic.a.load"] == load
                    && run["varied"]["rate_control.algorithm"] == row["rate_control.algorithm"]
            };
            let point = points.iter().find(is_own).unwrap();
            let expected = number(&run, &format!("traffic.a.flows.slowdown.{percentile}"));
            assert_eq!(cell(point, "slowdown"), expected);
            if percentile == "p99" {
                assert_eq!(point["few_samples"] == "1", load == "0.1");
            }
        }
    }
    let flows = rows(&all["result.rate_control.algorithm=hpcc,traffic.a.load=0.5.flows.csv"]);
    assert_eq!([&flows[0]["rate_control.algorithm"], &flows[0]["traffic.a.load"]], ["hpcc", "0.5"]);
}

#[test]
fn a_chosen_queue_and_chosen_flows_are_drawn_through_the_drain() {
    let (_folder, file) = scenario(INCAST);
    let (_folder, all) = written(&format!("run {file}"));
    let run = &runs(&all)[0];
    let end = number(run, "traffic.in.flows.last_end_ns");
    assert!(end > 200e3);

    let queue = rows(&all["time-queues-1.csv"]);
    assert!(queue.iter().all(|row| row["series"] == "r0 → h0"));
    let queued = queue.iter().filter(|row| cell(row, "queue_bytes") > 0.0);
    assert!(queued.map(|row| cell(row, "time_ns")).any(|time| time > 0.95 * end));
    let peak = queue.iter().map(|row| cell(row, "queue_bytes")).fold(0.0, f64::max);
    assert_eq!(peak, number(run, "fabric.peak_queue_bytes"));

    // The area under each flow's rate is its size, with 46 bytes of headers on each of 688 packets.
    let rates = rows(&all["time-flows-1.csv"]);
    let flows = BTreeSet::from_iter(rates.iter().map(|row| &row["series"]));
    assert_eq!(flows.len(), 3);
    for flow in flows {
        let own = rates.iter().filter(|row| row["series"] == *flow);
        let bytes = own.map(|row| cell(row, "throughput_bps") * 5e-6 / 8.0).sum::<f64>();
        assert!((bytes - (1e6 + 46.0 * 688.0)).abs() < 10.0, "{flow}: {bytes}");
    }
}

#[test]
fn the_paused_time_has_a_bar_for_each_run() {
    let (_folder, file) = scenario(INCAST);
    let (_folder, all) = written(&format!("run {file} --vary flow_control.xoff=50kB,2MB"));
    let bars =
        Vec::from_iter(rows(&all["paused-time.csv"]).iter().map(|row| cell(row, "paused_ns")));
    let totals = Vec::from_iter(runs(&all).iter().map(|run| number(run, "fabric.paused_ns")));
    assert!(bars == totals && bars[0] > 0.0 && bars[1] == 0.0, "{bars:?} {totals:?}");
}

#[test]
fn latency_against_accepted_load_marks_the_saturated_points() {
    let (_folder, file) = scenario(INCAST);
    let traffic = "traffic=[{name='in',from='h1-h3',to='h0',load=0.1}]";
    let (_folder, all) = written(&format!(
        "run {file} --set duration=1ms --set {traffic} --vary traffic.in.load=0.2,0.6"
    ));
    let points = rows(&all["sweep-accepted-mean-in.csv"]);
    for (point, accepted, saturated) in [(&points[0], 0.2, "0"), (&points[1], 0.9728 / 3.0, "1")] {
        assert!((cell(point, "accepted_load") - accepted).abs() < 0.003, "{point:?}");
        assert_eq!(point["saturated"], saturated);
    }
}
