//! The verdicts on live fabrics, as far as they hold on any machine.

use std::thread::sleep;
use std::time::Duration;

use crate::fabric::Fabric;
use crate::machine;
use crate::support::{finish, number, runs, xorfabric};

/// Links that no machine can emulate.
const FAST: &str = "--set topology.rate=100G --set topology.delay=100ns";
/// A row of two routers.
const SMALL: &str = "hotspot --set topology.kind=mesh --set topology.dims=[2]";

#[test]
fn a_fabric_that_is_too_fast_is_warned_of_and_judged_while_it_carries_traffic() {
    let Some(_machine) = machine(&["iperf3"]) else { return };
    for processes in ["shared", "per-router"] {
        let fabric = Fabric { name: format!("verdict{}", std::process::id()) };
        let name = &fabric.name;
        let up = format!(
            "up {SMALL} {FAST} --set traffic=[] --set engine.processes={processes} --name {name}"
        );
        let warning = xorfabric(&up).with_code(0).stderr;
        assert!(
            warning.contains("faster than this machine") && warning.contains("shorter"),
            "{warning}"
        );
        assert_eq!(fabric.status()["fidelity"]["faithful"], true);

        fabric.iperf3("h0", "h1", "--time 1").report();
        let fidelity = &fabric.status()["fidelity"];
        assert!(
            fidelity["faithful"] == false && fidelity["suggested_rate"].is_string(),
            "{fidelity}"
        );
        for verb in [format!("status {name}"), format!("top {name} --count 1 --interval 50ms")] {
            let text = xorfabric(&verb).with_code(0).stdout;
            assert!(text.contains("NOT FAITHFUL") && text.contains("topology.rate"), "{text}");
        }

        let has_forgotten = |_| {
            sleep(Duration::from_secs(1));
            fabric.status()["fidelity"]["faithful"] == true
        };
        assert!((0..60).any(has_forgotten));
    }
}

#[test]
fn the_tolerance_of_a_fabric_that_is_up_follows_its_links() {
    let Some(_machine) = machine(&["ping"]) else { return };
    let fabric = Fabric { name: format!("verdict{}", std::process::id()) };
    let up = xorfabric(&format!("up {SMALL} --set traffic=[] --name {}", fabric.name)).with_code(0);
    assert!(!up.stderr.contains("this machine"), "{}", up.stderr);
    let tolerance = || {
        finish(&mut fabric.on("h0", "ping -c 3 -i 0.05 h1")).with_code(0);
        number(&fabric.status(), "fidelity.tolerance_ns")
    };
    let before = tolerance();
    fabric.link("r0 r1 set delay=5ms");
    let added = tolerance() - before;
    assert!((700e3..900e3).contains(&before) && (9e6..11e6).contains(&added), "{before}, {added}");
}

#[test]
fn on_links_that_are_too_short_the_machine_is_marked_and_taken_out() {
    let Some(_machine) = machine(&[]) else { return };
    let traffic = "--set traffic=[{name='t',from='h0',to='h1',rate='1M'}] --set duration=3s";
    let run = format!("{SMALL} {FAST} {traffic}");
    let [simulated] = runs(&format!("{run} --sim"));
    let [followed, unfollowed] = runs(&format!("{run} --vary report.followed=20000,0"));
    for live in [&followed, &unfollowed] {
        let marks = live["traffic"]["t"]["noisy_percentiles"].as_array().unwrap();
        assert!(live["fidelity"]["faithful"] == false && marks.len() == 4, "{}", live["traffic"]);
    }
    assert!(unfollowed["traffic"]["t"]["latency_without_machine_ns"].is_null());
    // A machine that stalls all the time leaves no packet to take the figure from.
    let without = &followed["traffic"]["t"]["latency_without_machine_ns"];
    if without["samples"] != 0 {
        let ratio = number(without, "p50") / number(&simulated, "traffic.t.latency_ns.p50");
        assert!((0.9..1.1).contains(&ratio), "{without}");
    }
    let tables = xorfabric(&format!("run {run} --set duration=500ms")).with_code(0).stdout;
    assert!(tables.contains("measured p50") && tables.contains("without machine p50"), "{tables}");
}

#[test]
fn the_fcts_of_short_flows_on_fast_links_are_marked() {
    let Some(_machine) = machine(&[]) else { return };
    let traffic = "--set traffic=[{name='t',from='h0',to='h1',rate='1M',flows={size='2kB'}}] --set duration=1s";
    let transports =
        "--vary traffic.t.transport=tcp,reliable --vary engine.processes=shared,per-router";
    for run in runs::<4>(&format!("{SMALL} {FAST} {traffic} {transports}")) {
        let flows = &run["traffic"]["t"]["flows"];
        assert_eq!(flows["noisy_percentiles"][0], "p50", "{}: {flows}", run["varied"]);
    }
}

#[test]
fn a_live_run_says_which_traffic_is_saturated() {
    let Some(_machine) = machine(&[]) else { return };
    let traffic = "--set traffic=[{name='over',from='h0',to='h1',rate='8M'},{name='under',from='h1',to='h0',rate='1M'}]";
    let [run] = runs(&format!("{SMALL} --set topology.rate=5M {traffic} --set duration=2s"));
    assert_eq!(["over", "under"].map(|name| &run["traffic"][name]["saturated"]), [true, false]);
}
