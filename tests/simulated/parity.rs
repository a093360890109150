//! Parity over disjoint paths.

use serde_json::Value;

use crate::scenario;
use crate::support::{number, runs, total, xorfabric};

const TORUS: &str =
    "--set topology={kind='torus',dims=[5,4],rate='100G',delay='1us'} --set repair.paths=all";
const FAT_TREE: &str =
    "--set topology={kind='fat-tree',k=6,rate='100G',delay='1us'} --set repair.paths=all";

/// Each packet that entered the fabric came out once, intact and in order.
#[track_caller]
fn assert_whole(run: &Value) {
    let harms =
        ["lost", "stuck", "corrupt", "duplicated", "reordered"].map(|harm| total(run, harm));
    assert_eq!(harms, [0.0; 5], "{}: {}", run["varied"], run["fabric"]);
    assert!(total(run, "delivered") > 0.0 && run["fabric"]["deadlocked"] == false);
}

/// Returns the bytes that all adapters have sent.
fn bytes_sent(run: &Value) -> f64 {
    let links = run["links"].as_array().unwrap().iter();
    links
        .filter(|link| link["from"].as_str().unwrap().starts_with('h'))
        .map(|link| number(link, "bytes"))
        .sum()
}

#[test]
fn a_spine_that_dies_or_storms_costs_no_packet_and_less_than_twice_the_tail() {
    for (seed, load) in [(1, 0.8), (2, 0.5), (3, 0.15)] {
        let base = format!(
            "dead-spine --sim --set seed={seed} --set traffic.across.load={load} --set duration=600us"
        );
        let [healthy] = runs(&format!("{base} --set fault=[]"));
        // The last of these loses packets and no hellos, so it is never found.
        for fault in [
            "action='blackhole'",
            "action='pause-storm'",
            "action='down'",
            "action='degrade',loss=1",
        ] {
            let [run] = runs(&format!(
                "{base} --set fault=[{{router='r{}',at='200us',{fault}}}]",
                2 + seed
            ));
            assert_whole(&run);
            let [tail, usual] =
                [&run, &healthy].map(|run| number(run, "traffic.across.latency_ns.p999"));
            assert!(
                tail <= 2.0 * usual && total(&run, "refused") == 0.0,
                "{load} {fault}: {tail} against {usual}"
            );
            assert!(bytes_sent(&run) <= 1.25 * 1518.0 * total(&run, "delivered"), "{load} {fault}");
            assert_eq!(number(&run, "fabric.held_ns"), 0.0);
        }
    }
    let [plain] = runs(
        "dead-spine --sim --set repair.paths=1 --set routing.granularity=packet --set duration=400us",
    );
    assert!(total(&plain, "lost") > 100.0);
}

#[test]
fn it_carries_half_as_much_again_as_duplicates_which_keep_the_same_promise() {
    for fault in ["", "--set fault=[]"] {
        let [code, duplicate] = runs(&format!(
            "dead-spine --sim --set duration=500us --set traffic.across.load=1 {fault} --vary repair.scheme=code,duplicate"
        ));
        [&code, &duplicate].into_iter().for_each(assert_whole);
        let [code, duplicate] = [&code, &duplicate].map(|run| total(run, "throughput_bps"));
        assert!(code > 1.5 * duplicate && duplicate > 0.46 * 1.6e12, "{code} against {duplicate}");
    }
}

#[test]
fn any_one_link_of_a_torus_or_a_fat_tree_may_fail() {
    let uniform = "--set traffic.across={name='across',pattern='uniform',load=0.1,arrivals='poisson'} --set duration=150us";
    for (shape, links) in
        [(TORUS, ["'r0','r1'", "'r7','r12'"]), (FAT_TREE, ["'r0','r18'", "'r18','r36'"])]
    {
        for (link, action) in
            links.into_iter().flat_map(|link| ["blackhole", "pause-storm"].map(|own| (link, own)))
        {
            let [run] = runs(&format!(
                "dead-spine --sim {shape} {uniform} --set drain_timeout=1ms --set fault=[{{link=[{link}],action='{action}',at='60us'}}]"
            ));
            assert_whole(&run);
            assert!(number(&run, "fabric.repaired_packets") > 0.0);
        }
    }
}

#[test]
fn a_storm_spreads_to_no_other_path_under_any_flow_control() {
    let storm = "action='pause-storm',at='100us'}] --set duration=500us --set flow_control.xoff=32kB \
        --vary flow_control.kind=pfc,f-pfc,credit";
    let uniform =
        "--set traffic.across={name='across',pattern='uniform',load=0.2,arrivals='poisson'}";
    for place in [
        "--set traffic.across.load=0.6 --set fault=[{router='r2'".into(),
        format!("{TORUS} {uniform} --set fault=[{{link=['r0','r1']"),
    ] {
        for run in runs::<3>(&format!("dead-spine --sim {place},{storm}")) {
            assert_whole(&run);
            assert_eq!(total(&run, "refused"), 0.0);
            assert!(number(&run, "traffic.across.latency_ns.p999") < 20e3, "{}", run["traffic"]);
        }
    }
}

#[test]
fn a_dead_path_costs_nothing_beside_busy_ones_or_when_paths_change_under_open_segments() {
    let uniform = "--set traffic.across.pattern=uniform --set duration=400us";
    let lossy = "--set fault=[{link=['r0','r1'],action='degrade',loss=1,at='100us'}]";
    for sets in [
        format!("{TORUS} --set traffic.across.load=0.7 {lossy}"),
        "--set repair.budget=100us --set fault=[{router='r2',action='blackhole',at='150us'}]"
            .into(),
    ] {
        runs::<2>(&format!("dead-spine --sim {uniform} {sets} --vary seed=1,2"))
            .iter()
            .for_each(assert_whole);
    }
}

#[test]
fn narrow_segments_take_turns_on_all_spines() {
    let [run] = runs(
        "dead-spine --sim --set fault=[] --set repair.paths=2 --set traffic.across.load=0.4 --set duration=200us",
    );
    let uplinks = run["links"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|link| link["from"] == "r0" && link["to"].as_str().unwrap().starts_with('r'));
    let loads: Vec<_> = uplinks.map(|link| number(link, "load")).collect();
    assert!(loads.len() == 8 && loads.iter().all(|load| (0.75..0.95).contains(load)), "{loads:?}");
}

#[test]
fn two_spines_that_die_together_hold_up_only_what_follows_soon() {
    let faults = "fault=[{router='r2',at='100us'},{router='r3',at='100us'}]";
    let [run] = runs(&format!(
        "dead-spine --sim --set {faults} --set traffic.across.load=0.3 --set duration=300us"
    ));
    assert!(total(&run, "lost") > 0.0 && number(&run, "traffic.across.latency_ns.max") < 50e3);
}

#[test]
fn overload_neither_deadlocks_nor_loses_a_packet() {
    for (shape, pattern) in [(TORUS, "uniform"), (TORUS, "tornado"), (FAT_TREE, "uniform")] {
        let all: [_; 4] = runs(&format!(
            "dead-spine --sim {shape} --set fault=[] --set duration=60us --set warmup=0s --set flow_control.xoff=8kB \
             --set topology.host_rate=400G --set traffic.across.pattern={pattern} --set traffic.across.load=1 --vary flow_control.kind=pfc,credit --vary seed=1,2"
        ));
        all.iter().for_each(assert_whole);
        assert!(number(&all[0], "fabric.pause_frames") > 1000.0);
        assert!(all.iter().all(|run| run["fabric"]["watchdog_detections"] == 0));
    }
}

#[test]
fn reliable_flows_send_nothing_again_and_uet_with_retransmission_has_the_longer_tail() {
    let flows = "dead-spine --sim --set traffic.across.flows.size=30kB --set traffic.across.load=0.3 --set duration=500us";
    for carrier in [
        "rate_control.algorithm=dcqcn",
        "rate_control.algorithm=hpcc",
        "rate_control.algorithm=none",
    ] {
        let [run] = runs(&format!("{flows} --set {carrier}"));
        assert_whole(&run);
        assert_eq!(
            ["retransmitted", "unfinished"]
                .map(|key| number(&run["traffic"]["across"]["flows"], key)),
            [0.0; 2]
        );
    }
    let [uet, parity] = runs(&format!(
        "{flows} --set traffic.across.transport=uet --set rate_control.algorithm=nscc --vary repair.paths=1,8"
    ));
    let [uet, parity] =
        [&uet, &parity].map(|run| number(run, "traffic.across.flows.completion_ns.p99"));
    assert!(2.0 * parity < uet, "{parity} against {uet}");
}

#[test]
fn a_second_spine_may_die_once_the_daemon_knows_of_the_first() {
    let faults = "fault=[{router='r2',at='100us'},{router='r5',action='blackhole',at='300us'}]";
    let [run] = runs(&format!(
        "dead-spine --sim --set {faults} --set traffic.across.load=0.2 --set duration=500us"
    ));
    let on_the_second = number(&run["outages"][1], "lost");
    assert!(
        on_the_second > 100.0 && total(&run, "lost") < on_the_second / 3.0,
        "{}",
        run["traffic"]
    );
}

#[test]
fn what_cannot_be_spread_is_said() {
    let (_folder, line) = scenario("topology = { kind = 'mesh', dims = [3] }\nrepair.paths = 2");
    for (arguments, code, words) in [
        (line.as_str(), 2, "no two routers with hosts are joined by two paths that share no link"),
        ("dead-spine --set repair.paths=0", 2, "give 1 to 32, or `all`"),
        ("dead-spine --set repair.paths=every", 2, "`all`"),
        ("dead-spine --set repair.paths=9", 0, "only 8 paths"),
        ("dead-spine --set repair.segment=off", 0, "repair.paths has no effect"),
        ("pod-shift --set topology.k=32 --set repair.paths=all", 2, "too many for 16 paths"),
    ] {
        let stderr = xorfabric(&format!("check {arguments}")).with_code(code).stderr;
        assert!(stderr.contains(words), "{arguments}: {stderr}");
    }
}
