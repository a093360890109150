//! Senders under defaults: no hidden limit, no luck of phase, and an end when they are told to stop.

use serde_json::Value;

use crate::scenario;
use crate::support::{assert_lossless, number, runs, total, xorfabric};

/// One router with so many hosts, and these further keys.
fn star(hosts: usize, rate: &str, keys: &str) -> (tempfile::TempDir, String) {
    scenario(&format!(
        "{keys}\ntopology = {{ kind = 'mesh', dims = [1], hosts_per_router = {hosts}, rate = '{rate}', delay = '1us' }}"
    ))
}

fn hosts(range: std::ops::Range<usize>) -> String {
    format!("{:?}", Vec::from_iter(range.map(|host| format!("h{host}"))))
}

/// The highest throughput of any traffic, over the lowest.
fn spread(run: &Value) -> f64 {
    let all = run["traffic"].as_object().unwrap().values().map(|one| number(one, "throughput_bps"));
    all.clone().fold(0.0, f64::max) / all.fold(f64::INFINITY, f64::min)
}

#[test]
fn an_incast_without_rate_control_is_held_by_pfc_and_sends_nothing_twice() {
    let traffic = format!(
        "traffic = [{{ name = 'in', from = {}, to = 'h0', flows = {{ size = '1MB' }} }}]",
        hosts(1..41)
    );
    let (_folder, file) = star(41, "100G", &format!("duration = '1ms'\n{traffic}"));
    let [open, windowed] = [
        runs::<1>(&format!("{file} --sim")),
        runs(&format!("{file} --sim --set reliable.window=50kB")),
    ]
    .map(|[run]| run);
    assert_lossless(&open);
    assert!(open["scenario"]["reliable"]["window"].is_null());
    assert!(number(&open, "fabric.pause_frames") > 40.0);
    assert!(number(&open, "fabric.peak_queue_bytes") > 40.0 * 256_000.0);
    assert_eq!(open["traffic"]["in"]["flows"]["retransmitted"], 0);
    assert_eq!(windowed["fabric"]["pause_frames"], 0);
}

#[test]
fn under_tail_drop_it_still_finishes() {
    let traffic = format!(
        "traffic = [{{ name = 'in', from = {}, to = 'h0', flows = {{ size = '1MB' }} }}]",
        hosts(1..17)
    );
    let keys =
        format!("duration = '1ms'\ndrain_timeout = '30ms'\nflow_control.kind = 'none'\n{traffic}");
    let (_folder, file) = star(17, "100G", &keys);
    for run in runs::<3>(&format!("{file} --sim --vary seed=1,2,3")) {
        assert!(total(&run, "lost") > 0.0);
        assert_eq!(run["traffic"]["in"]["flows"]["finished"], 16);
    }
}

#[test]
fn equal_sources_get_equal_shares_under_tail_drop() {
    for (count, load) in [(2, 0.7), (3, 0.5), (4, 0.3), (2, 1.0), (3, 2.0)] {
        let source =
            |host| format!("{{ name = 's{host}', from = 'h{host}', to = 'h0', load = {load} }}");
        let traffic = Vec::from_iter((1..=count).map(source)).join(", ");
        let keys = format!(
            "duration = '30ms'\nwarmup = '5ms'\nflow_control.kind = 'none'\ntraffic = [{traffic}]"
        );
        let (_folder, file) = star(5, "10G", &keys);
        for run in runs::<4>(&format!("{file} --sim --vary seed=1,2,3,4")) {
            assert!(spread(&run) < 1.1, "{count} at {load}, {}: {}", run["varied"], spread(&run));
        }
    }
}

#[test]
fn a_constant_source_keeps_its_rate_and_never_queues_for_itself() {
    let (_folder, file) =
        star(2, "10G", "duration = '12ms'\ntraffic = [{ name = 'a', from = 'h0', to = 'h1' }]");
    for (load, packets) in [(0.1, 1000.0), (0.9, 9000.0), (0.96, 9600.0)] {
        let [run] = runs(&format!("{file} --sim --set traffic.a.load={load}"));
        assert_eq!(total(&run, "offered"), packets);
        assert_eq!(
            number(&run, "traffic.a.latency_ns.max"),
            number(&run, "traffic.a.latency_ns.mean")
        );
    }
}

#[test]
fn each_of_many_flows_between_two_hosts_has_its_own_rate() {
    // Among 600 flows, a hash of 14 bits is the same for about 11 pairs. Each flow is one packet per round of
    // 600, so two that shared a window or a turn would finish later than all the others.
    let list = Vec::from_iter((0..600).map(|_| "0 1 0 100 28960 0\n")).concat();
    let (_folder, file) = crate::scenario_with(
        "duration = '1ms'\n\
         topology = { kind = 'mesh', dims = [2], rate = '100G', delay = '1us' }\n\
         traffic = [{ name = 'many', flows = { file = 'flows', columns = 'hpcc' } }]",
        &[("flows", &format!("600\n{list}"))],
    );
    for run in runs::<3>(&format!("{file} --sim --vary rate_control.algorithm=hpcc,dcqcn,timely")) {
        let times = &run["traffic"]["many"]["flows"]["completion_ns"];
        assert_eq!(times["samples"], 600);
        assert!(number(times, "max") < 1.04 * number(times, "p50"), "{}: {times}", run["varied"]);
    }
}

#[test]
fn a_flow_that_the_run_cuts_off_ranks_last_and_does_not_flatter_the_tail() {
    let (_folder, file) = crate::scenario_with(
        "duration = '1ms'\ndrain_timeout = '1ms'\n\
         topology = { kind = 'mesh', dims = [2], rate = '10G', delay = '1us' }\n\
         traffic = [{ name = 'a', flows = { file = 'flows', columns = 'hpcc' } }]",
        &[("flows", "3\n0 1 0 100 1000 0\n0 1 0 100 50000 0\n1 0 0 100 90000000 0\n")],
    );
    let [run] = runs(&format!("{file} --sim"));
    let times = &run["traffic"]["a"]["flows"]["completion_ns"];
    assert!(number(times, "p50") > 40_000.0, "{times}");
    assert!(["p95", "p99", "max", "mean"].iter().all(|figure| times[figure].is_null()), "{times}");
}

#[test]
fn a_key_without_effect_is_named() {
    for (set, words) in [
        ("routing.granularity=flowlet", "routing.granularity"),
        ("routing.in_order=false", "routing.in_order"),
        ("routing.oldest_first=true", "routing.oldest_first"),
        ("routing.flowlet_gap=1ms", "routing.flowlet_gap"),
        ("coding.group=3", "coding.group"),
        ("coding={drain='detour',protect=true}", "coding.protect"),
        ("repair={segment=8,budget='1ms'}", "repair.budget"),
        ("flow_control.kind=none", "flow_control.xoff"),
        ("reliable.window=1MB", "[reliable]"),
        ("rate_control.round_trip=1ms", "rate_control.round_trip"),
        ("telemetry.report_every=5", "telemetry.report_every"),
        ("engine.wiring=memory", "[engine]"),
    ] {
        let short = "run hotspot --sim --set duration=1ms --set warmup=0s";
        let said = xorfabric(&format!("{short} --set {set}")).with_code(0).stderr;
        assert!(
            said.lines().any(|line| line.contains(words) && line.contains("no effect")),
            "{said}"
        );
    }
}

#[test]
fn a_flow_is_given_up_at_an_explicit_stop_and_otherwise_outlasts_the_duration() {
    let (_folder, file) = star(
        3,
        "10G",
        "duration = '2ms'\ntraffic = [\
         { name = 'short', from = 'h1', to = 'h0', stop = '500us', flows = { size = '1GB' } },\
         { name = 'long', from = 'h2', to = 'h0', flows = { size = '4MB' } }]",
    );
    let [run] = runs(&format!("{file} --sim"));
    let counts = |name: &str| {
        ["finished", "unfinished", "stopped"].map(|key| number(&run["traffic"][name]["flows"], key))
    };
    assert_eq!([counts("short"), counts("long")], [[0.0, 1.0, 1.0], [1.0, 0.0, 0.0]]);
    // Its link carries 405 packets in 500 µs.
    assert!(number(&run, "traffic.short.sent") <= 406.0);
    assert!(number(&run, "fabric.elapsed_ns") < 5e6);
}
