//! F-PFC.

use serde_json::Value;

use crate::support::{assert_lossless, number, runs, total};
use crate::{link, scenario};

fn assert_better([pfc, fine]: &[Value; 2], gain: f64) {
    assert_lossless(fine);
    let ratio = |path| number(fine, path) / number(pfc, path);
    assert!(ratio("fabric.peak_queue_bytes") * gain < 1.0, "{}", ratio("fabric.peak_queue_bytes"));
    assert!(ratio("traffic.probe.latency_ns.p99") * gain < 1.0, "{}", fine["traffic"]["probe"]);
    assert!(ratio("fabric.pause_frames") < 0.1 && ratio("traffic.burst.latency_ns.p99") < 1.1);
    assert_eq!(total(fine, "refused"), 0.0);
}

#[test]
fn an_incast_keeps_short_queues_and_its_own_pace() {
    assert_better(&runs("incast --sim --vary flow_control.kind=pfc,f-pfc"), 4.0);
}

#[test]
fn its_defaults_scale_with_the_links() {
    for (rate, delay, each, probe, on, off, duration) in [
        ("10M", "100us", "9M", "100k", "200ms", "2300ms", "10s"),
        ("400G", "10ns", "360G", "4G", "5us", "58us", "250us"),
    ] {
        let scaled = format!(
            "incast --sim --set topology.rate={rate} --set topology.delay={delay} --set duration={duration} --set warmup=0s \
             --set traffic.burst.rate={each} --set traffic.probe.rate={probe} --set traffic.burst.burst={{on='{on}',off='{off}'}}"
        );
        assert_better(&runs(&format!("{scaled} --vary flow_control.kind=pfc,f-pfc")), 4.0);
    }
}

#[test]
fn a_probe_gains_four_times_at_100_and_400_gigabits() {
    for (gbps, seed) in [(100, 2), (100, 3), (400, 2), (400, 3)] {
        let [pfc, fine] = runs(&format!(
            "incast --sim --set topology.rate={gbps}G --set topology.delay=1us --set flow_control={{}} \
             --set seed={seed} --set duration=500us --set warmup=0s --set adapter.buffer=2MB \
             --set traffic.burst.rate={}M --set traffic.probe.rate={}M --set traffic.burst.burst={{on='20us',off='230us'}} \
             --vary flow_control.kind=pfc,f-pfc",
            gbps * 900,
            gbps * 10
        ));
        assert_lossless(&fine);
        let ratio = |path| number(&fine, path) / number(&pfc, path);
        assert!(ratio("traffic.probe.latency_ns.p99") < 0.25, "{gbps} {seed}");
        assert!(ratio("traffic.burst.latency_ns.p99") < 1.1, "{gbps} {seed}");
    }
}

#[test]
fn a_lone_flow_is_never_held_back() {
    let lone = "--set traffic=[{name='t',from='h15',to='h0',load=0.9,burst={on='20ms',off='5ms'}}] --set warmup=0s";
    let [pfc, fine] = runs(&format!(
        "incast --sim {lone} --set duration=200ms --vary flow_control.kind=pfc,f-pfc"
    ));
    assert_eq!(pfc["traffic"], fine["traffic"]);
}

#[test]
fn rates_ride_on_packets_that_go_the_other_way() {
    let (_folder, file) = scenario(
        "duration='500ms'\nflow_control.kind='f-pfc'\ntopology={kind='mesh',dims=[2],hosts_per_router=2}\n\
         traffic=[{name='in',from=['h1','h2'],to='h0',load=0.8},{name='back',from='h0',to='h3',load=0.95}]",
    );
    // How often the rates change differs much from seed to seed.
    let [silent, busy]: [[_; 4]; 2] = ["1ns", "500ms"].map(|stop| {
        runs(&format!("{file} --sim --set traffic.back.stop={stop} --vary seed=1,2,3,4"))
    });
    let [own_silent, own_busy] = [&silent, &busy].map(|runs| {
        runs.iter().map(|run| number(link(run, "r0", "r1"), "control_frames")).sum::<f64>()
    });
    assert!(own_silent > 4.0 * 300.0 && own_busy < own_silent / 2.0, "{own_silent} {own_busy}");
    for run in silent.iter().chain(&busy) {
        assert_lossless(run);
        assert!(
            number(link(run, "r0", "h0"), "queue_bytes.p99") < 20e3
                && number(run, "fabric.pause_frames") == 0.0
        );
    }
}

#[test]
fn lost_rates_stall_nothing() {
    let lossy = ["r0','r8", "r0','r9"]
        .map(|ends| format!("{{ends=['{ends}'],loss=0.3,loss_control=true}}"))
        .join(",");
    let [pfc, fine] = runs(&format!(
        "incast --sim --set duration=1s --set topology.link=[{lossy}] --set routing.hello=0s --vary flow_control.kind=none,f-pfc --set flow_control.buffer=2MB"
    ));
    assert_eq!(total(&fine, "stuck"), 0.0);
    let slowest = |run| number(run, "traffic.burst.latency_ns.max");
    assert!(slowest(&fine) < 1.5 * slowest(&pfc), "{} {}", slowest(&fine), slowest(&pfc));
}

#[test]
fn an_overloaded_torus_keeps_moving_under_any_routing_and_with_coding() {
    let overload = "torus-load --sim --set topology.dims=[4,4] --set traffic.all.pattern=uniform --set traffic.all.load=1.0 \
        --set duration=100ms --set warmup=20ms --set adapter.buffer=20kB --set telemetry.int=true";
    for change in
        ["routing.algorithm=dor", "routing.algorithm=pfnf", "routing={} --set coding.drain=xor"]
    {
        let [pfc, fine] =
            runs(&format!("{overload} --set {change} --vary flow_control.kind=pfc,f-pfc"));
        assert_eq!(
            ["lost", "stuck", "corrupt"].map(|harm| total(&fine, harm)),
            [0.0; 3],
            "{change}"
        );
        assert!(total(&fine, "throughput_bps") > 0.8 * total(&pfc, "throughput_bps"), "{change}");
    }
}

#[test]
fn routes_with_cycles_do_not_throttle_each_other_to_a_halt() {
    let tornado = "torus-load --sim --set routing.algorithm=adaptive --set telemetry.int=true --set traffic.all.pattern=tornado \
        --set traffic.all.load=0.9 --set adapter.buffer=20kB --set duration=4ms --set warmup=2ms --set drain_timeout=1us";
    let [pfc, fine] = runs(&format!("{tornado} --vary flow_control.kind=pfc,f-pfc"));
    assert!(total(&fine, "throughput_bps") > 0.8 * total(&pfc, "throughput_bps"));
}
