//! Flows over the reliable transport, and their figures.

use std::fs;

use serde_json::Value;

use crate::support::{assert_lossless, number, runs, total, xorfabric};
use crate::{scenario, scenario_with};

const LONE: &str = "duration = '1ms'
topology = { kind = 'fat-tree', k = 4, rate = '40G', host_rate = '10G', delay = '1us' }
traffic = [{ name = 't', from = 'h0', to = 'h15', flows = { size = '1MB' } }]";
/// Most flows are short, and most bytes are in long ones.
const SIZES: (&str, &str) = ("sizes.txt", "0 0\n8000 50\n100000 80\n3000000 100\n");
const LOADED: &str = "duration = '40ms'
topology = { kind = 'leaf-spine', leaves = 4, spines = 2, hosts_per_router = 4, rate = '40G', host_rate = '10G', delay = '1us' }
traffic = [{ name = 't', pattern = 'uniform', load = 0.5, flows = { cdf = 'sizes.txt' } }]";

fn flows(run: &Value, field: &str) -> f64 {
    number(&run["traffic"]["t"]["flows"], field)
}

#[test]
fn a_lone_flow_has_a_slowdown_of_one_and_takes_the_time_of_its_bytes() {
    let (_folder, file) = scenario(LONE);
    let all = runs::<32>(&format!(
        "{file} --sim --vary traffic.t.flows.size=1,1454,1455,1MB --vary topology.rate=1G,40G --vary telemetry.int=false,true \
         --vary flow_control.kind=pfc,credit"
    ));
    for run in &all {
        assert_lossless(run);
        assert!(
            (1.0..1.001).contains(&flows(run, "slowdown.max")),
            "{}: {}",
            run["varied"],
            run["traffic"]
        );
    }
    // 688 packets with 88 bytes around each; six links there and back; and the last packet's way.
    let least = (1e6 + 688.0 * 88.0) * 0.8 + 12e3;
    assert!(
        (least..least + 4e3).contains(&flows(&all[28], "completion_ns.max")),
        "{}",
        all[28]["traffic"]
    );
}

#[test]
fn what_a_mechanism_adds_to_packets_counts_against_it() {
    let (_folder, file) = scenario(LONE);
    let [fine] = runs(&format!("{file} --sim --set flow_control.kind=f-pfc"));
    // INT has 24 bytes, and 16 for each of five routers.
    assert!((flows(&fine, "slowdown.max") - 1646.0 / 1542.0).abs() < 0.002, "{}", fine["traffic"]);
}

#[test]
fn a_window_limits_a_flow_and_two_flows_share_a_link() {
    let (_folder, file) = scenario(LONE);
    let [stop_and_wait] = runs(&format!("{file} --sim --set reliable.window=1500"));
    assert!(flows(&stop_and_wait, "completion_ns.max") > 691.0 * 12e3);
    let [pair] =
        runs(&format!("{file} --sim --set traffic.t.from=[h0,h4] --set traffic.t.flows.size=10MB"));
    assert!(
        ["p50", "max"]
            .iter()
            .all(|at| (flows(&pair, &format!("slowdown.{at}")) - 2.0).abs() < 0.05),
        "{}",
        pair["traffic"]
    );
}

#[test]
fn flows_finish_in_spite_of_loss_and_faults_and_their_packets_add_up() {
    let (_folder, file) = scenario(LONE);
    let faults = "fault=[{link=['h0','r0'],at='100us'},{link=['h0','r0'],at='300us',action='up'}]";
    for harm in ["topology.loss=0.02", faults] {
        for run in runs::<5>(&format!(
            "{file} --sim --set {harm} --vary rate_control.algorithm=none,cmdpd,dcqcn,hpcc,timely"
        )) {
            let drops: f64 = run["fabric"]["drops"]
                .as_object()
                .unwrap()
                .values()
                .map(|count| count.as_f64().unwrap())
                .sum();
            assert_eq!(
                [
                    flows(&run, "finished"),
                    total(&run, "sent") - flows(&run, "retransmitted"),
                    total(&run, "stuck")
                ],
                [1.0, 688.0, 0.0]
            );
            assert!(
                (1.0..=drops).contains(&total(&run, "lost")) && flows(&run, "slowdown.max") > 1.1,
                "{}",
                run["traffic"]
            );
        }
    }
    // Nothing arrives, so no ACK is among the drops. The probes are, since the link lost all that it carried.
    let [run] = runs(&format!(
        "{file} --sim --set traffic.t.to=h1 --set topology.link=[{{ends=['h0','r0'],loss=1.0}}] --set drain_timeout=5ms"
    ));
    assert_eq!(
        [total(&run, "lost"), number(&run, "fabric.drops.link_loss"), flows(&run, "unfinished")],
        [total(&run, "sent"), number(crate::link(&run, "h0", "r0"), "packets"), 1.0]
    );
}

#[test]
fn flows_pass_through_every_mechanism_beside_packets() {
    let heavy = "--set traffic.west.flows.size=50kB --set traffic.east.flows.size=50kB --set duration=600ms";
    for keys in [
        "coding.drain=xor",
        "coding.drain=segment",
        "repair.segment=dynamic",
        "flow_control.kind=credit",
        "flow_control.kind=f-pfc",
    ] {
        let [run] = runs(&format!("hotspot --sim {heavy} --set {keys}"));
        assert_lossless(&run);
        assert_eq!(
            ["unfinished", "retransmitted"]
                .map(|field| number(&run["traffic"]["west"]["flows"], field)),
            [0.0; 2]
        );
        assert_eq!(number(&run, "fabric.coded_packets") > 0.0, keys.starts_with("coding"));
    }
}

#[test]
fn flows_arrive_to_make_up_the_load_and_each_is_written_out() {
    let (folder, file) = scenario_with(LOADED, &[("sizes.txt", "0 0\n60000 1")]);
    let [run] = runs(&format!("{file} --sim --set warmup=5ms --out {}", folder.path().display()));
    assert_lossless(&run);
    for (field, expected) in [
        ("offered_load", 0.5),
        ("achieved_load", 0.5),
        ("mean_bytes", 30e3),
        ("started", 16.0 * 5e9 * 0.04 / 8.0 / 31_103.0),
    ] {
        assert!(
            (flows(&run, field) / expected - 1.0).abs() < 0.03,
            "{field}: {}",
            flows(&run, field)
        );
    }

    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let (csv, hpcc) = (read("result.flows.csv"), read("result.fct.txt"));
    let rows: Vec<Vec<f64>> = csv
        .lines()
        .skip(1)
        .map(|row| row.split(',').skip(4).map(|cell| cell.parse().unwrap()).collect())
        .collect();
    assert_eq!(
        [rows.len(), hpcc.lines().count()].map(|count| count as f64),
        [flows(&run, "finished"); 2]
    );
    let mut short: Vec<_> = rows
        .iter()
        .filter(|row| (1001.0..=10e3).contains(&row[0]) && row[1] >= 5e6)
        .map(|row| row[2] / row[3])
        .collect();
    short.sort_by(f64::total_cmp);
    let bucket = &run["traffic"]["t"]["flows"]["by_size"][1];
    assert_eq!(
        ["up_to_bytes", "slowdown.samples", "slowdown.p99"].map(|path| number(bucket, path)),
        [10e3, short.len() as f64, short[(short.len() * 99).div_ceil(100) - 1]]
    );
}

#[test]
fn an_unfinished_flow_stands_beside_the_percentiles() {
    let (_folder, file) = scenario(LONE);
    let cut_short = format!("{file} --sim --set duration=200us --set drain_timeout=0s");
    let [run] = runs(&cut_short);
    assert_eq!(
        ["unfinished", "slowdown.unfinished", "completion_ns.unfinished", "slowdown.samples"]
            .map(|field| flows(&run, field)),
        [1.0, 1.0, 1.0, 0.0]
    );
    assert!(total(&run, "stuck") > 0.0 && total(&run, "lost") == 0.0);
    assert!(
        xorfabric(&format!("run {cut_short}"))
            .with_code(0)
            .stdout
            .contains("1 flows of t did not finish")
    );
}

#[test]
fn hpcc_has_the_shorter_tail_for_short_flows() {
    let (_folder, file) = scenario_with(LOADED, &[SIZES]);
    let all = runs::<4>(&format!(
        "{file} --sim --set traffic.t.flows.buckets=[100kB] --vary rate_control.algorithm=hpcc,cmdpd,dcqcn,timely"
    ));
    all.iter().for_each(assert_lossless);
    let [hpcc, _, dcqcn, timely] =
        all.map(|run| number(&run["traffic"]["t"]["flows"]["by_size"][0], "slowdown.p99"));
    assert!(hpcc < dcqcn && hpcc < timely, "{hpcc} {dcqcn} {timely}");
}

#[test]
fn keys_that_contradict_each_other_are_named() {
    let (_folder, file) = scenario(LONE);
    for (set, key) in [
        ("traffic.t.flows={}", "traffic[0].flows"),
        ("traffic.t.flows.size=0", "traffic[0].flows.size"),
        ("traffic.t.flows.cdf=absent", "traffic[0].flows.cdf"),
        ("traffic.t.flows.buckets=[9,3]", "traffic[0].flows.buckets"),
        ("traffic.t.size=46", "traffic[0].size"),
        ("traffic.t.arrivals=poisson", "traffic[0].arrivals"),
        ("traffic.t.congestion=bbr", "traffic[0].congestion"),
        ("traffic.t.transport=tcp --set guest.kernel=absent", "guest.kernel"),
        ("traffic.t.command=ls", "traffic[0].flows"),
        ("traffic=[{name='t',from='h0',command='ls',mpi='ls'}]", "traffic[0].mpi"),
        ("traffic=[{name='t',from='h0',mpi=[]}]", "traffic[0].mpi"),
        ("traffic.t.load=1 --set traffic.t.flows.size=1 --set duration=9s", "traffic[0].flows"),
        ("reliable.window=9", "reliable.window"),
        ("reliable.timeout=0s", "reliable.timeout"),
        ("scale.rates=0", "scale.rates"),
    ] {
        let said = xorfabric(&format!("run {file} --sim --set {set}")).with_code(2).stderr;
        assert!(said.contains(&format!("{key}: ")), "{said}");
    }
    assert!(
        xorfabric(&format!("bound {file} --json")).with_code(0).json()["traffic"]["t"]["p99_ns"]
            .is_null()
    );
}

#[test]
fn under_the_baselines_each_flow_has_a_share_of_its_own() {
    let list =
        ("list.txt", "4\n1 0 0 9000000 0\n1 0 0 9000000 0\n1 0 0 9000000 0\n2 0 0 9000000 0\n");
    let (_folder, file) = scenario_with(
        "duration = '15ms'\nwarmup = '8ms'\ndrain_timeout = '0s'\ntraffic = [{ name = 't', flows = { file = 'list.txt' } }]
        topology = { kind = 'mesh', dims = [2], hosts_per_router = 3, rate = '10G', delay = '1us' }",
        &[list],
    );
    // Jain's index of the two sources is 0.8 if one gets three times as much. Under HPCC the flows of one host never
    // queue for each other, and so gain more: in HPCC's own simulator the index of such a case is about 0.64.
    let all =
        runs::<4>(&format!("{file} --sim --vary rate_control.algorithm=hpcc,dcqcn,timely,cmdpd"));
    for (run, expected) in all.iter().zip([0.58..0.7, 0.7..0.86, 0.7..0.86, 0.97..1.01]) {
        assert!(
            expected.contains(&number(run, "fairness")),
            "{}: {}",
            run["varied"],
            run["fairness"]
        );
    }
}
