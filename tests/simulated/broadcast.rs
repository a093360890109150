//! `bcast` in virtual time.

use serde_json::{Value, json};

use crate::support::{broadcasts, number, xorfabric};

const TORUS: &str = "hotspot --sim --set traffic=[] --set telemetry.int=false";

#[track_caller]
fn assert_timed_well(result: &Value) {
    let error = number(result, "measured_ns") / number(result, "true_ns") - 1.0;
    assert!(error.abs() < 0.05, "{result}");
}

#[test]
fn multilevel_beats_binomial_on_the_grid_from_every_root() {
    for root in 0..12 {
        let flags =
            format!("--algorithm binomial,multilevel --root h{root} --sizes 256kB --rounds 1");
        let [binomial, multilevel] = broadcasts(&format!("grid --sim {flags}"));
        assert!(number(&binomial, "measured_ns") >= 2.2 * number(&multilevel, "measured_ns"));
        assert_eq!(multilevel["messages_by_level"], json!([2, 3, 6]));
        assert_eq!(multilevel["bytes_by_level"], json!([512_000, 768_000, 1_536_000]));
        for result in [&binomial, &multilevel] {
            assert_timed_well(result);
            assert_eq!([&result["receivers_ok"], &result["resent_packets"]], [11, 0]);
        }
    }
}

#[test]
fn it_prints_tables_and_trees_for_people() {
    let flags = "--algorithm binomial,multilevel --root h4 --sizes 8,256kB --rounds 1 --tree";
    insta::assert_snapshot!(xorfabric(&format!("bcast grid --sim {flags}")).with_code(0).stdout);
}

#[test]
fn the_measured_time_is_the_true_one_and_the_naive_time_flatters() {
    for scenario in [TORUS, "grid --sim", "pod-shift --sim --set traffic=[] --hosts h0-h39"] {
        let all: [_; 12] = broadcasts(&format!(
            "{scenario} --algorithm all --sizes 0,1000,20kB --root h3 --rounds 1"
        ));
        all.iter().for_each(assert_timed_well);
        assert!(number(&all[1], "naive_ns") < 0.3 * number(&all[1], "true_ns"), "{}", all[1]);
    }
}

/// On like links, sending a message takes one step, whose length the first result gives.
#[test]
fn a_host_serves_its_children_one_after_another() {
    let flags =
        "--set topology.dims=[2] --set topology.hosts_per_router=8 --sizes 200kB --rounds 1";
    let [step] = broadcasts(&format!("{TORUS} {flags} --hosts h0,h1"));
    // 138 packets, each with 46 bytes of headers and 42 of framing, at 100 Mbit/s.
    assert!((number(&step, "true_ns") / ((200_000.0 + 138.0 * 88.0) * 80.0) - 1.0).abs() < 0.01);
    let trees: [_; 2] =
        broadcasts(&format!("{TORUS} {flags} --hosts h0-h7 --algorithm flat,binomial"));
    let steps =
        trees.map(|tree| (number(&tree, "true_ns") / number(&step, "true_ns") * 10.0).round());
    assert_eq!(steps, [70.0, 30.0]);
}

#[test]
fn pieces_overlap_the_steps_of_every_tree_that_has_several() {
    let flags = "grid --sim --algorithm all --hosts h0,h3,h1,h4 --sizes 100001 --rounds 1";
    let [whole, cut]: [[_; 4]; 2] =
        ["", "--piece 5792"].map(|piece| broadcasts(&format!("{flags} {piece}")));
    for (whole, cut) in whole.iter().zip(&cut) {
        let share = number(cut, "true_ns") / number(whole, "true_ns");
        assert!(share < if whole["depth"] == 1 { 1.01 } else { 0.95 }, "{share} for {cut}");
        assert_eq!(
            [&cut["bytes_by_level"], &cut["receivers_ok"]],
            [&whole["bytes_by_level"], &json!(3)]
        );
        assert_timed_well(cut);
    }
}

#[test]
fn levels_from_the_scenario_replace_those_of_the_links() {
    let rows = "broadcast.level=[{name='half',parts=[['r0','r1'],['r2','r3']]}]";
    let flags = format!("--set topology.dims=[4] --set topology.hosts_per_router=2 --set {rows}");
    let found = xorfabric(&format!("bcast {TORUS} {flags} --sizes 8 --json")).with_code(0).json();
    assert_eq!(
        found["levels"],
        json!([{"name": "half", "parts": 2}, {"name": "hosts", "parts": 8}])
    );
    assert_eq!(found["results"][0]["messages_by_level"], json!([1, 6]));
}

#[test]
fn the_traffic_goes_on_until_the_last_broadcast() {
    let flags = "--set topology.dims=[3,2] --set duration=1ms --set warmup=0s --sizes 30kB";
    let [idle] = broadcasts(&format!("{TORUS} {flags}"));
    for keys in ["arrivals='poisson'", "flows={size=5000}"] {
        let traffic = format!("traffic=[{{name='t',pattern='uniform',rate='30M',{keys}}}]");
        let [busy] = broadcasts(&format!("{TORUS} {flags} --set {traffic}"));
        assert!(number(&busy, "true_ns") > 1.2 * number(&idle, "true_ns"), "{busy}");
        let packets = 6.0 * 30e6 * number(&busy, "ended_ns") / 1e9 / 12_000.0;
        assert!(number(&busy, "traffic.t.offered") > 0.9 * packets, "{busy}");
    }
}

#[test]
fn every_byte_arrives_whatever_the_fabric_does() {
    for sets in [
        "topology.loss=0.05",
        "flow_control.kind=none --set flow_control.buffer=6kB",
        "adapter.buffer=3000 --set flow_control.kind=credit",
        "routing.algorithm=pfnf --set routing.granularity=packet",
        "coding.drain=segment --set rate_control.algorithm=hpcc --set repair.segment=dynamic",
        "routing.algorithm=adaptive --set fault=[{router='r1',action='down',at='330ms'}] --hosts h0,h2-h8",
        "topology.link=[{ends=['r0','r1'],mtu=1280}] --set flow_control.classes=[0,3] --class 3",
    ] {
        let flags =
            "--set topology.dims=[3,3] --set topology.host_rate=400M --sizes 50kB --rounds 1";
        let found =
            xorfabric(&format!("bcast {TORUS} {flags} --set {sets} --json")).with_code(0).json();
        let (result, receivers) =
            (&found["results"][0], found["receivers"].as_array().unwrap().len());
        assert_eq!(
            [&result["receivers_ok"], &result["messages_by_level"][0]],
            [receivers; 2],
            "{sets}"
        );
        assert!(!sets.contains("loss") || number(result, "resent_packets") > 0.0);
    }
}

#[test]
fn receivers_that_cannot_be_reached_are_named() {
    for (fault, named) in [
        ("link=['r4','h7'],action='down'", "h7: there is no route"),
        ("link=['r4','h7'],action='blackhole',at='1ns'", "h7: after"),
        ("link=['r1','r4'],action='down',at='300ms'", "h1, h7: after"),
        // h1 is then passing the message on to h4.
        ("link=['r4','h1'],action='blackhole',at='190ms'", "h1: after"),
    ] {
        let ended = xorfabric(&format!("bcast grid --sim --sizes 256kB --set fault=[{{{fault}}}]"))
            .with_code(1);
        assert!(ended.stderr.contains(&format!("cannot reach {named}")), "{}", ended.stderr);
    }
}

#[test]
fn a_bad_flag_is_named() {
    for (flags, said) in [
        ("--algorithm binomal", "--algorithm: unknown algorithm `binomal`"),
        ("--root h12", "--root: there is no host `h12`"),
        ("--root h1 --hosts h2,h3", "--hosts: the root, h1, is not among them"),
        ("--hosts h0-h3,h2", "--hosts: h2 is listed twice"),
        ("--hosts h3-h1", "--hosts: `h3-h1` counts down"),
        ("--hosts r1", "--hosts: there is no host `r1`"),
        ("--hosts h3", "h3 has nobody to send to"),
        ("--sizes 1,big", "--sizes: "),
        ("--sizes 11GB", "--sizes: it cannot be 11GB"),
        ("--piece 0", "--piece: it cannot be 0"),
        ("--piece 1 --sizes 1MB", "give at least 11"),
        ("--piece 1 --sizes 90kB", "more than the limit of 20000000"),
        ("--class 3", "--class: the fabric has no class 3"),
        ("--rounds 10001", "--rounds: "),
        ("--set broadcast.level=[{parts=[['h0']]}]", "h1 is in no part"),
    ] {
        let error = xorfabric(&format!("bcast grid --sim {flags}")).with_code(2).stderr;
        assert!(error.contains(said), "{flags}: {error}");
    }
}

#[test]
fn late_faults_and_wrong_measurements_are_remarked_on() {
    let said = |arguments: &str| xorfabric(&format!("bcast {arguments} --sim")).with_code(0).stdout;
    let crowded = said("hotspot --sizes 16kB --hosts h0,h7 --algorithm flat,binomial");
    assert!(crowded.contains("(true: "), "{crowded}");
    let cut = |at| said(&format!("grid --sizes 8kB --set fault=[{{at='{at}',link=['r0','r1']}}]"));
    assert_eq!(["0ms", "900ms"].map(|at| cut(at).contains("may blend")), [false, true]);
}
