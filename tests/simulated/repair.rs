//! End-to-end repair on a path that loses packets.

use serde_json::Value;

use crate::link;
use crate::support::{assert_drained, assert_lossless, number, runs, total, xorfabric};

const BOTH: &str = "--vary repair.segment=off,dynamic";

/// The bytes that the two hosts of a traffic have sent each other.
fn bytes(run: &Value, ends: [(&str, &str); 2]) -> f64 {
    ends.iter().map(|(host, router)| number(link(run, host, router), "bytes")).sum()
}

const STREAM: [(&str, &str); 2] = [("h0", "r0"), ("h15", "r7")];
const SPARSE: [(&str, &str); 2] = [("h4", "r2"), ("h11", "r5")];

#[track_caller]
fn assert_intact_and_in_order(run: &Value) {
    let harms = ["corrupt", "duplicated", "reordered", "stuck"].map(|harm| total(run, harm));
    assert_eq!(harms, [0.0; 4], "{}", run["varied"]);
}

#[test]
fn a_stream_and_a_sparse_flow_lose_far_less_within_the_budget() {
    for seed in 1..=2 {
        let [off, on] = runs(&format!("lossy-path --sim --set seed={seed} {BOTH}"));
        assert_intact_and_in_order(&on);
        for (name, factor) in [("stream", 10.0), ("sparse", 5.0)] {
            let [off, on] = [&off, &on].map(|run| &run["traffic"][name]);
            assert!(number(on, "lost") * factor <= number(off, "lost"), "{name}: {on}");
            assert!(
                number(on, "latency_ns.p99") <= number(off, "latency_ns.p99") + 2.5e6,
                "{name}: {on}"
            );
        }
        assert!(bytes(&on, STREAM) <= 1.35 * bytes(&off, STREAM));
        assert!(number(&on, "fabric.repair_packets") > number(&on, "fabric.repaired_packets"));
    }
}

#[test]
fn a_clean_path_pays_only_for_the_shim_and_keeps_its_route() {
    for int in [false, true] {
        let [off, on] = runs(&format!(
            "lossy-path --sim --set duration=2s --set topology.loss=0 --set telemetry.int={int} {BOTH}"
        ));
        assert_lossless(&on);
        assert!([STREAM, SPARSE].iter().all(|&ends| bytes(&on, ends) < 1.05 * bytes(&off, ends)));
        let packets = |run: &Value| {
            run["links"]
                .as_array()
                .unwrap()
                .iter()
                .map(|link| link["packets"].clone())
                .collect::<Vec<_>>()
        };
        assert_eq!((packets(&on), &on["fabric"]["repair_packets"]), (packets(&off), &0.into()));
    }
}

#[test]
fn neither_flows_on_unequal_paths_nor_an_outage_pass_for_a_lossy_path() {
    let flows = (0..4)
        .map(|n| format!("{{name='{n}',from='h0',to='h1',rate='20M'}}"))
        .collect::<Vec<_>>()
        .join(",");
    let spines = format!(
        "lossy-path --sim --set duration=1s --set repair.segment=dynamic --set traffic=[{flows}] \
         --set topology={{kind='leaf-spine',leaves=2,spines=2,link=[{{ends=['r0','r2'],delay='5ms'}}]}}"
    );
    let [skewed] = runs(&spines);
    assert!(["r2", "r3"].iter().all(|spine| link(&skewed, "r0", spine)["packets"] != 0));
    assert_eq!(skewed["fabric"]["repair_packets"], 0);
    let [cut] = runs(&format!(
        "{spines} --set fault=[{{link=['r1','h1'],at='100ms'}},{{link=['r1','h1'],action='up',at='250ms'}}]"
    ));
    assert!(total(&cut, "lost") > 0.0 && cut["fabric"]["repair_packets"] == 0, "{}", cut["fabric"]);
}

#[test]
fn a_fixed_segment_makes_a_sparse_flow_wait() {
    let [dynamic, fixed] =
        runs("lossy-path --sim --set duration=5s --vary repair.segment=dynamic,16");
    assert_intact_and_in_order(&fixed);
    let tail = |run| number(run, "traffic.sparse.latency_ns.p99");
    assert!(
        tail(&fixed) > 10.0 * tail(&dynamic) && bytes(&fixed, SPARSE) < bytes(&dynamic, SPARSE)
    );
}

#[test]
fn it_works_beside_int_coding_credits_and_full_size_packets() {
    let lossy = "hotspot --sim --set duration=1s --set topology.loss=0.005 --set coding.drain=xor";
    for flow_control in ["pfc", "credit"] {
        let [off, on] = runs(&format!("{lossy} --set flow_control.kind={flow_control} {BOTH}"));
        assert_intact_and_in_order(&on);
        assert!(total(&on, "lost") * 4.0 < total(&off, "lost"), "{}", on["traffic"]);
        assert_eq!(
            ["mtu", "buffer_full", "malformed"]
                .map(|reason| number(&on["fabric"]["drops"], reason)),
            [0.0; 3]
        );
    }
}

#[test]
fn repair_does_not_answer_congestion_with_more_bytes() {
    let (_folder, file) = crate::scenario(
        "duration = '50ms'\nwarmup = '10ms'\nflow_control.kind = 'none'\n\
         topology = { kind = 'mesh', dims = [2], hosts_per_router = 3, rate = '10G', delay = '1us' }\n\
         traffic = [{ name = 'a', from = ['h0', 'h1', 'h2'], to = 'h3', arrivals = 'poisson' }]",
    );
    for (seed, load, loss) in [(1, 0.36, 0.0), (2, 0.8, 0.0), (3, 0.4, 0.005)] {
        let [off, with @ ..] = runs::<3>(&format!(
            "{file} --sim --set seed={seed} --set traffic.a.load={load} --set topology.loss={loss} \
             --vary repair.segment=off,dynamic,16"
        ));
        for run in with {
            let ratio = total(&run, "throughput_bps") / total(&off, "throughput_bps");
            assert!(ratio >= 0.97, "{load}, {}: {ratio}", run["varied"]);
        }
    }
}

#[test]
fn the_timers_of_a_fixed_segment_follow_the_path() {
    let flows = "--set traffic=[{name='f',from='h0',to='h15',load=0.3,flows={size='50kB'}}]";
    let quick = "--set topology.rate=10G --set topology.delay=1us --set duration=30ms";
    for run in runs::<3>(&format!(
        "lossy-path --sim {quick} {flows} --set repair={{segment=16}} --vary seed=1,2,3"
    )) {
        assert!(number(&run, "fabric.repaired_packets") > 0.0);
        // The base RTT is 20 µs.
        assert!(number(&run, "traffic.f.flows.completion_ns.max") < 3e6, "{}", run["traffic"]);
    }
}

#[test]
fn packets_that_overtake_each_other_are_neither_lost_nor_repeated() {
    let sprayed = "torus-load --sim --set duration=1ms --set warmup=0s --set routing={algorithm='pfnf',in_order=false} \
        --set traffic.all.load=0.5 --set repair.segment=dynamic";
    let [clean, lossy] = runs(&format!("{sprayed} --vary topology.loss=0,0.01"));
    assert_eq!(
        ["lost", "stuck", "corrupt", "duplicated"].map(|harm| total(&clean, harm)),
        [0.0; 4]
    );
    assert_eq!(["stuck", "corrupt", "duplicated"].map(|harm| total(&lossy, harm)), [0.0; 3]);
    assert!(number(&lossy, "fabric.repaired_packets") > 0.0);

    // Hundreds of segments overtake a packet on the long link, which only a random choice takes at this load.
    let square = "--set topology={kind='mesh',dims=[2,2],rate='10G',link=[{ends=['r0','r1'],delay='2ms'}]} \
    --set traffic=[{name='a',from='h0',to='h3',load=0.3}] --set flow_control={} --set duration=20ms \
    --set routing={algorithm='ecmp',granularity='packet',in_order=false}";
    let [late] = runs(&format!("{sprayed} {square} --set repair.segment=2"));
    assert!(
        number(&late, "fabric.drops.duplicate") > 256.0
            && total(&late, "duplicated") + total(&late, "lost") == 0.0,
        "{}",
        late["fabric"]
    );
}

#[test]
fn what_is_inside_when_the_drain_is_cut_short_is_stuck_and_not_lost() {
    let [cut, whole] = runs(
        "hotspot --sim --set duration=400ms --set repair.segment=dynamic --vary drain_timeout=0s,5s",
    );
    assert!(total(&cut, "stuck") > 0.0 && total(&cut, "lost") == 0.0);
    assert_drained(&whole);
}

#[test]
fn a_bad_segment_says_what_is_allowed() {
    for (value, remedy) in [
        ("0", "give 1 to 64"),
        ("65", "give 1 to 64"),
        ("dynamik", "did you mean `dynamic`?"),
        ("-1", "a number of packets"),
        ("true", "a number of packets"),
    ] {
        let stderr = xorfabric(&format!("check lossy-path --set repair.segment={value}"))
            .with_code(2)
            .stderr;
        assert!(stderr.contains("repair.segment") && stderr.contains(remedy), "{stderr}");
    }
}

#[test]
fn segments_after_a_long_outage_are_not_taken_for_old_ones() {
    let (_folder, file) = crate::scenario(
        "duration='300ms'\nrepair.segment=1\n\
         topology={kind='mesh',dims=[2],rate='1G',delay='1us',loss=0.02}\n\
         traffic=[{name='t',from='h0',to='h1',size=46,rate='150M'}]\n\
         fault=[{link=['r0','r1'],at='100ms'},{link=['r0','r1'],action='up',at='190ms'}]",
    );
    let [run] = runs(&format!("{file} --sim"));
    assert_eq!(number(&run, "fabric.drops.duplicate"), 0.0);
    assert!(number(&run, "fabric.repaired_packets") > 1000.0);
}
