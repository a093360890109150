//! `bound` against simulation. Every comparison leaves out the fixed time on the wire.

use serde_json::Value;

use crate::scenario;
use crate::support::{number, runs, xorfabric};

/// The seconds that a packet of 1000 bytes takes of a link.
const SERVICE: f64 = 1042.0 * 8.0 / 1e8;

fn poisson(name: &str, from: usize, to: usize, load: f64) -> String {
    let rate = (load * 8000.0 / SERVICE).round();
    format!(
        "[[traffic]]\nname = '{name}'\nfrom = 'h{from}'\nto = 'h{to}'\nrate = '{rate}bit'\n\
         size = 1000\narrivals = 'poisson'\n"
    )
}

/// Three rows of routers. The traffic `through` crosses the first, where each of its `hops` has this
/// `load`. It makes this `share` of that, and the rest is cross traffic that stays for one hop.
fn line(hops: usize, load: f64, share: f64) -> String {
    let cross =
        |hop| poisson(&format!("cross{hop}"), 3 * hop + 1, 3 * hop + 5, load * (1.0 - share));
    format!(
        "duration = '10s'\nrouting.algorithm = 'dor'\n\
         [topology]\nkind = 'mesh'\ndims = [{}, 3]\nhosts_per_router = 3\n{}{}",
        hops + 1,
        poisson("through", 0, 3 * hops, load * share),
        (0..hops).filter(|_| share < 1.0).map(cross).collect::<String>()
    )
}

fn predictions(arguments: &str) -> Value {
    xorfabric(&format!("bound {arguments} --json")).with_code(0).json()["traffic"].take()
}

/// Checks what `bound` promises for one traffic. Returns its prediction, and the run.
#[track_caller]
fn assert_predicted(text: &str, changes: &str, traffic: &str) -> [Value; 2] {
    let (_folder, file) = scenario(text);
    let predicted = predictions(&format!("{file} {changes}"))[traffic].take();
    let [run] = runs(&format!("{file} --sim {changes}"));
    let measured = &run["traffic"][traffic]["latency_ns"];
    let context = format!("{text}{changes}\n{predicted}\n{measured}");
    assert!(predicted["reason"].is_null(), "{context}");
    assert_eq!(predicted.get("caveat"), Some(&Value::Null), "{context}");
    let queueing = |value, path| number(value, path) - number(&predicted, "fixed_ns");
    let [mean, p99, p999] = [("mean_ns", "mean"), ("p99_ns", "p99"), ("p999_ns", "p999")]
        .map(|(ours, theirs)| queueing(&predicted, ours) / queueing(measured, theirs));
    assert!((0.8..=1.2).contains(&mean), "mean {mean}: {context}");
    assert!((1.0..=5.0).contains(&p99) && p999 >= 1.0, "tails {p99} {p999}: {context}");
    [predicted, run]
}

/// Checks that every traffic has bounds, and that a run keeps them. Returns the predictions.
#[track_caller]
fn assert_bounded(text: &str, changes: &str) -> Value {
    let (_folder, file) = scenario(text);
    let predicted = predictions(&format!("{file} {changes}"));
    let [run] = runs(&format!("{file} --sim {changes}"));
    for (name, own) in predicted.as_object().unwrap() {
        let measured = &run["traffic"][name]["latency_ns"];
        let context = format!("{text}{changes}\n{name}: {own}\n{measured}");
        assert!(own["p99_ns"].is_u64(), "{context}");
        assert!(number(own, "p99_ns") >= number(measured, "p99"), "{context}");
        assert!(number(own, "p999_ns") >= number(measured, "p999"), "{context}");
    }
    predicted
}

#[test]
fn a_lone_poisson_flow_is_m_d_1() {
    for (hops, load) in [(1, 0.3), (4, 0.55), (8, 0.8)] {
        let [predicted, _] = assert_predicted(&line(hops, load, 1.0), "", "through");
        let fixed = (hops + 2) as f64 * (SERVICE * 1e9 + 10e3);
        let wait = SERVICE * 1e9 * load / (2.0 * (1.0 - load));
        assert!((number(&predicted, "fixed_ns") - fixed).abs() < 2.0, "{predicted}");
        assert!((number(&predicted, "mean_ns") - fixed - wait).abs() < 2.0, "{predicted}");
    }
}

fn assert_grid(share: f64) {
    for hops in [1, 2, 4, 8] {
        for load in [0.3, 0.55, 0.8] {
            let [predicted, _] = assert_predicted(&line(hops, load, share), "", "through");
            let [joint, by_hop] = ["p99_ns", "p99_by_hop_ns"].map(|key| number(&predicted, key));
            assert!(joint < by_hop, "{hops} hops at {load}: {predicted}");
        }
    }
}

#[test]
fn it_agrees_with_simulation_among_heavy_cross_traffic() {
    assert_grid(0.2);
}

#[test]
fn it_agrees_with_simulation_among_light_cross_traffic() {
    assert_grid(0.7);
}

#[test]
fn small_packets_that_take_turns_with_large_ones_keep_their_bound() {
    let text =
        format!("{}{}", line(1, 0.4, 1.0), poisson("small", 0, 4, 0.25).replace("1000\n", "150\n"));
    let small = assert_bounded(&text, "")["small"].take();
    assert!(small["mean_ns"].is_null(), "{small}");
    assert!(small["reason"].as_str().unwrap().contains("different sizes"), "{small}");
}

#[test]
fn it_agrees_on_whole_fabrics() {
    for topology in ["kind = 'torus'\ndims = [4, 4]", "kind = 'fat-tree'\nk = 4"] {
        let algorithm = if topology.contains("torus") { "dor" } else { "ecmp" };
        let text = format!(
            "routing.algorithm = '{algorithm}'\n[topology]\n{topology}\n[[traffic]]\nname = 'all'\n\
             pattern = 'uniform'\nrate = '55Mbit'\nsize = 1000\narrivals = 'poisson'"
        );
        assert_predicted(&text, "", "all");
    }
}

#[test]
fn it_knows_what_scarce_credit_costs() {
    let long =
        "--set flow_control.kind=credit --set topology.link=[{ends=['r1','r2'],delay='400us'}]";
    let mean = |room: &str| {
        let changes = format!("{long} --set flow_control.xoff={room}");
        let [predicted, _] = assert_predicted(&line(2, 0.55, 0.5), &changes, "through");
        number(&predicted, "mean_ns")
    };
    let ample = mean("64kB");
    assert!(mean("11kB") > ample + 5e3);
    assert!(mean("10kB") > ample + 10e3);
    assert_bounded(&line(2, 0.55, 0.5), &format!("{long} --set flow_control.xoff=9kB"));
}

#[test]
fn credit_frames_count_towards_the_load() {
    // With room for two frames, the sender reports its count after every third.
    let tight = "--set flow_control.kind=credit --set flow_control.xoff=3kB";
    for seed in 1..=3 {
        assert_predicted(&line(2, 0.9, 1.0), &format!("{tight} --set seed={seed}"), "through");
    }
    assert_bounded(&line(2, 0.95, 1.0), tight);
    let (_folder, file) = scenario(&line(2, 0.98, 1.0));
    let through = predictions(&format!("{file} {tight}"))["through"].take();
    assert!(through["p99_ns"].is_null() && through["mean_ns"].is_null(), "{through}");
    assert!(through["reason"].as_str().unwrap().contains("what its credits allow"), "{through}");
}

#[test]
fn the_bytes_that_int_adds_make_a_queue() {
    for seed in 1..=3 {
        let changes = format!("--set telemetry.int=true --set seed={seed}");
        assert_predicted(&line(4, 0.83, 1.0), &changes, "through");
    }
}

#[test]
fn a_small_packet_waits_for_a_whole_quantum_of_another_class() {
    let small = poisson("small", 1, 3, 0.02).replace("1000\n", "64\nclass = 1\n");
    let text = format!("{}{small}", line(1, 0.85, 1.0));
    for seed in 1..=3 {
        assert_bounded(&text, &format!("--set duration=3s --set seed={seed}"));
    }
}

#[test]
fn a_bound_leaves_room_for_the_rounding_of_percentiles() {
    for delay in ["31ms", "50ms", "77ms"] {
        let changes = "--set duration=1s --set traffic.through.arrivals=constant";
        assert_bounded(&line(2, 0.3, 1.0), &format!("{changes} --set topology.delay={delay}"));
    }
}

#[test]
fn a_bound_covers_the_bursts_of_links_with_no_rate() {
    let text = "duration = '1ms'\n\
        topology = { kind = 'mesh', dims = [5], rate = 'unlimited', delay = '100ns' }\n\
        [[traffic]]\nname = 'a'\nfrom = 'h0'\nto = 'h4'\nsize = 64\nrate = '20G'\narrivals = 'poisson'";
    for seed in 1..=3 {
        assert_bounded(text, &format!("--set seed={seed}"));
    }
}

#[test]
fn a_mean_that_runs_would_not_repeat_is_left_out() {
    let constant = "--set traffic.through.arrivals=constant --set traffic.cross0.arrivals=constant";
    for (load, changes, words) in [(0.8, constant, "phases"), (0.97, "", "raise `duration`")] {
        let predicted =
            assert_bounded(&line(1, load, 0.5), &format!("{changes} --set duration=2s"));
        let through = &predicted["through"];
        assert!(through["mean_ns"].is_null(), "{through}");
        assert!(through["reason"].as_str().unwrap().contains(words), "{through}");
    }
}

#[test]
fn it_knows_what_coding_saves() {
    // Below this load hardly anything is coded.
    let text = line(2, 0.92, 0.5);
    let (_folder, file) = scenario(&text);
    let plain = number(&predictions(&file), "through.mean_ns");
    for drain in ["xor", "segment"] {
        assert_predicted(&text, &format!("--set coding.drain={drain}"), "through");
        let changes = format!("--set coding.drain={drain} --set coding.greedy=true");
        assert_predicted(&line(2, 0.8, 0.5), &changes, "through");
        let [predicted, run] = assert_predicted(&text, &changes, "through");
        assert!(number(&run, "fabric.coded_packets") > 100.0);
        assert!(number(&predicted, "mean_ns") < plain, "{predicted}");
    }
}

#[test]
fn an_overload_has_no_figure_unless_coding_drains_it() {
    for (_, traffic) in predictions("hotspot").as_object().unwrap() {
        assert!(traffic["mean_ns"].is_null() && traffic["p99_ns"].is_null(), "{traffic}");
        let reason = traffic["reason"].as_str().unwrap();
        assert!(reason.starts_with("r2 -> r7 is overloaded, with 150%"), "{reason}");
    }
    let predicted = predictions("hotspot --set coding.drain=xor");
    let [run] = runs("hotspot --sim --set coding.drain=xor");
    for (name, traffic) in run["traffic"].as_object().unwrap() {
        assert!(number(&predicted[name], "p99_ns") >= number(traffic, "latency_ns.p99"), "{name}");
    }
}

#[test]
fn what_is_outside_the_model_gets_a_reason_instead_of_a_figure() {
    let (_folder, file) = scenario(&line(2, 0.8, 0.5));
    for (change, words) in [
        ("routing.algorithm=odd-even", "adaptive routing"),
        ("repair.segment=dynamic", "`[repair]`"),
        ("fault=[{link=['r0','r1'],at='1s'}]", "a fault with an `at`"),
        ("topology.link=[{ends=['r0','r1'],jitter='1us'}]", "r0 -> r1 has jitter"),
        ("flow_control.xoff=8kB --set topology.delay=5ms", "whose RTT holds more"),
        ("flow_control.xoff=3kB", "even an idle path"),
        ("flow_control.xoff=4600 --set flow_control.xon=500", "often stops"),
        (
            "flow_control.kind=credit --set topology.delay=20ms --set flow_control.xoff=9kB",
            "credits",
        ),
    ] {
        let through = predictions(&format!("{file} --set {change}"))["through"].take();
        assert!(through["mean_ns"].is_null() && through["p99_ns"].is_null(), "{change}: {through}");
        assert!(through["reason"].as_str().unwrap().contains(words), "{change}: {through}");
    }
    let bursts = predictions(&format!("{file} --set traffic.cross0.burst={{on='1ms',off='9ms'}}"));
    assert!(bursts["through"]["mean_ns"].is_null() && bursts["through"]["p99_ns"].is_u64());
    let table = xorfabric("bound incast").with_code(0).stdout;
    assert!(table.contains("is overloaded while all its sources are on"), "{table}");
}
