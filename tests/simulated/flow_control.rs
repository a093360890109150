//! PFC, credits, tail drop, and what INT says of their queues.

use crate::support::{assert_lossless, number, runs, total, xorfabric};
use crate::{link, scenario};

/// Fifteen hosts flood h0, and a probe in another class goes there too.
const INCAST: &str = r#"
duration = "1s"
warmup = "300ms"
topology = { kind = "fat-tree", k = 4 }
telemetry = { int = true }

[[traffic]]
name = "flood"
from = ["h1", "h2", "h3", "h4", "h5", "h6", "h7", "h8", "h9", "h10", "h11", "h12", "h13", "h14", "h15"]
to = "h0"
load = 0.9

[[traffic]]
name = "probe"
class = 3
from = "h15"
to = "h0"
rate = "1Mbit"
size = 128
arrivals = "poisson"
"#;

#[test]
fn an_incast_loses_nothing_and_delays_no_other_class() {
    let (_folder, file) = scenario(INCAST);
    let [alone] = runs(&format!("{file} --sim --set traffic.flood.stop=1ns"));
    let [other_class, same_class] = runs(&format!("{file} --sim --vary traffic.probe.class=3,0"));
    assert_lossless(&other_class);
    assert!(number(link(&other_class, "h15", "r7"), "paused_ns") > 0.9e9);
    assert!(number(&other_class, "traffic.flood.throughput_bps") > 88e6);

    // On each of its six links it can meet a frame that has begun, and one more by round robin.
    let worst = |run| number(run, "traffic.probe.latency_ns.max");
    assert!(worst(&other_class) < worst(&alone) + 6.0 * 2.0 * 132e3, "{}", worst(&other_class));
    assert!(number(&same_class, "traffic.probe.latency_ns.p50") > 100.0 * worst(&other_class));
}

#[test]
fn headroom_holds_at_any_rate_delay_and_size() {
    let (_folder, file) = scenario(INCAST);
    let common = format!(
        "{file} --sim --set warmup=0s --set flow_control.xoff=3kB --vary traffic.flood.size=46,1500"
    );
    for link in [
        "--set topology.delay=5ms --set duration=60ms",
        "--set topology.rate=400G --set topology.delay=2us --set duration=20us",
        "--set topology.host_rate=10G --set topology.delay=0s --set duration=1ms",
        "--set topology.link=[{ends=['r0','r8'],jitter='2ms'},{ends=['r0','h1'],jitter='2ms'}] --set duration=60ms",
    ] {
        for run in runs::<2>(&format!("{common} {link}")) {
            assert_lossless(&run);
            assert!(number(&run, "fabric.pause_frames") > 0.0, "{link}");
        }
    }
}

#[test]
fn credits_need_no_headroom_at_any_rate_delay_and_size() {
    let (_folder, file) = scenario(INCAST);
    let common = format!(
        "{file} --sim --set warmup=0s --set flow_control.kind=credit --set traffic.probe.class=0 \
         --vary flow_control.buffer=1700,20kB --vary traffic.flood.size=46,1500"
    );
    for link in [
        "--set topology.delay=1ms --set duration=6ms --set drain_timeout=100s",
        "--set topology.rate=400G --set topology.delay=2us --set duration=5us",
        "--set topology.rate=unlimited --set topology.host_rate=10G --set duration=200us",
        "--set topology.link=[{ends=['r0','r8'],jitter='2ms'}] --set duration=6ms --set drain_timeout=100s",
    ] {
        for run in runs::<4>(&format!("{common} {link}")) {
            assert_lossless(&run);
            // A port's queue holds what the three others were granted, at most.
            let buffer = if run["varied"]["flow_control.buffer"] == 1700 { 1700.0 } else { 20e3 };
            assert!(number(&run, "fabric.peak_queue_bytes") <= 3.0 * buffer, "{link}");
            assert!(
                number(&run, "fabric.credit_frames") > 0.0 && run["fabric"]["pause_frames"] == 0
            );
        }
    }
}

#[test]
fn credits_limit_a_lane_to_its_room_in_each_round_trip_and_survive_any_loss() {
    let (_folder, file) = scenario(
        r#"duration = "20ms"
        warmup = "5ms"
        topology = { kind = "mesh", dims = [2], rate = "10Gbit", delay = "10us" }
        flow_control = { kind = "credit" }
        traffic = [{ name = "a", from = "h0", to = "h1", load = 0.9 }]"#,
    );
    // A round trip with one frame's time holds 26.6 kB. The sender keeps back a frame, and grants come in parts.
    let [short, enough] = runs(&format!("{file} --sim --vary flow_control.buffer=18kB,36kB"));
    assert!(
        (5e9..6.8e9).contains(&total(&short, "throughput_bps"))
            && total(&enough, "throughput_bps") > 8.99e9
    );

    let lossy = "--set topology.link=[{ends=['r0','r1'],loss=0.2,loss_control=true}] --set routing.hello=0s";
    let [run] = runs(&format!("{file} --sim {lossy}"));
    assert_eq!(
        (total(&run, "lost"), total(&run, "stuck")),
        (number(&run, "fabric.drops.link_loss"), 0.0)
    );
    assert!(
        number(&run, "fabric.drops.control_loss") > 0.0
            && total(&run, "throughput_bps") > 0.9 * 0.8 * 9e9
    );
}

#[test]
fn coding_stays_lossless_under_credits() {
    let hot = "hotspot --sim --set duration=700ms --set flow_control={kind='credit',xoff='96kB'}";
    let [plain, coded] = runs(&format!("{hot} --vary coding.drain=off,xor"));
    [&plain, &coded].into_iter().for_each(assert_lossless);
    assert!(total(&coded, "throughput_bps") > 1.4 * total(&plain, "throughput_bps"));
}

#[test]
fn without_pauses_the_buffer_is_the_limit() {
    let (_folder, file) = scenario(INCAST);
    let [none] =
        runs(&format!("{file} --sim --set flow_control.buffer=50kB --set flow_control.kind=none"));
    assert!((48e3..=50e3).contains(&number(&none, "fabric.peak_queue_bytes")));
    let [lossy] = runs(&format!("{file} --sim --set flow_control.lossless=[3]"));
    assert_eq!(number(&lossy, "traffic.probe.lost"), 0.0);
    for run in [none, lossy] {
        assert_eq!(number(&run, "fabric.pause_frames"), 0.0);
        assert!(
            total(&run, "lost") > 0.0
                && total(&run, "lost") == number(&run, "fabric.drops.buffer_full")
        );
    }
}

#[test]
fn the_depth_that_int_reports_explains_the_delay_that_hosts_measure() {
    // Two hosts overload a third through one router, which then has the only queue.
    let (_folder, file) = scenario(
        r#"warmup = "500ms"
        topology = { kind = "mesh", dims = [1], hosts_per_router = 3 }
        flow_control = { kind = "none" }
        telemetry = { int = true }
        traffic = [{ name = "all", from = ["h1", "h2"], to = "h0", load = 0.6 }]"#,
    );
    for run in runs::<2>(&format!("{file} --sim --vary flow_control.buffer=100kB,400kB")) {
        let hop = link(&run, "r0", "h0");
        let waited = number(&run, "traffic.all.latency_ns.mean") - 2.0 * (126e3 + 10e3);
        // Each queued frame of 1542 bytes has yet to gain this hop's 16, and 24 of framing.
        let by_depth = number(hop, "int.queue_bytes.mean") * (1582.0 / 1542.0) * 8.0 / 100e6 * 1e9;
        assert!((by_depth / waited - 1.0).abs() < 0.01, "{by_depth} against {waited}");
        assert!((number(hop, "int.hop_latency_ns.mean") / waited - 1.0).abs() < 0.001);
        assert!(
            (number(hop, "int.queue_bytes.mean") / number(hop, "queue_bytes.mean") - 1.0).abs()
                < 0.02
        );
    }
}

#[test]
fn a_lone_poisson_flow_waits_as_m_d_1_says() {
    let (_folder, file) = scenario(
        r#"duration = "20s"
        topology = { kind = "mesh", dims = [2], delay = "0s" }
        traffic = [{ name = "a", from = "h0", to = "h1", rate = "57.48Mbit", size = 958, arrivals = "poisson" }]"#,
    );
    // On the wire a packet has 1000 bytes and takes 80 µs, so the load is 0.6.
    let [run] = runs(&format!("{file} --sim"));
    let waited = number(&run, "traffic.a.latency_ns.mean") - 3.0 * 80e3;
    assert!((waited / (80e3 * 0.6 / (2.0 * 0.4)) - 1.0).abs() < 0.03, "{waited}");
}

#[test]
fn tables_with_a_cycle_are_refused_and_really_deadlock() {
    let (_folder, file) = scenario(
        r#"duration = "300ms"
        topology = { kind = "torus", dims = [7] }
        flow_control = { xoff = "12kB" }
        traffic = [{ name = "round", pattern = "tornado", load = 0.9 }]"#,
    );
    let refused =
        xorfabric(&format!("check {file} --json --set routing.algorithm=shortest")).with_code(4);
    assert_eq!(
        (&refused.json()["deadlock_free"], refused.json()["cycle"].as_array().unwrap().len()),
        (&false.into(), 7)
    );
    assert!(refused.stderr.contains("r0 -> r"), "{}", refused.stderr);
    xorfabric(&format!("run {file} --sim --vary routing.algorithm=dor,shortest")).with_code(4);

    let [dor, shortest] = runs(&format!(
        "{file} --sim --set routing.allow_deadlock=true --vary routing.algorithm=dor,shortest"
    ));
    assert_lossless(&dor);
    assert_eq!(
        (&dor["fabric"]["deadlocked"], &shortest["fabric"]["deadlocked"]),
        (&false.into(), &true.into())
    );
    assert!(total(&shortest, "stuck") > 0.0 && total(&shortest, "lost") == 0.0);
}

#[test]
fn a_drain_that_is_cut_short_leaves_packets_stuck_but_no_deadlock() {
    for run in runs::<2>(
        "hotspot --sim --set duration=500ms --set drain_timeout=0s --vary coding.drain=off,xor",
    ) {
        assert!(
            total(&run, "stuck") > 0.0
                && total(&run, "lost") == 0.0
                && run["fabric"]["deadlocked"] == false
        );
        assert_eq!(total(&run, "sent"), total(&run, "delivered") + total(&run, "stuck"));
    }
}
