//! Pause storms, and the watchdog.

use serde_json::Value;

use crate::support::{assert_lossless, number, runs, total};
use crate::{link, scenario};

/// h0 has a storm while traffic for it shares its links with a bystander's.
const STORM: &str = "
duration = '600ms'
topology = { kind = 'fat-tree', k = 4 }
flow_control = { watchdog = '20ms', buffer = '256kB' }
traffic = [
    { name = 'stormed', from = ['h4', 'h8', 'h12'], to = 'h0', load = 0.25 },
    { name = 'other-class', from = 'h5', to = 'h0', load = 0.05, class = 1 },
    { name = 'bystander', from = ['h4', 'h8', 'h12'], to = 'h1', load = 0.1 },
]
fault = [{ link = ['h0', 'r0'], action = 'pause-storm', at = '100ms' }, { link = ['h0', 'r0'], action = 'up', at = '500ms' }]
";
const KINDS: &str = "--vary flow_control.kind=pfc,f-pfc,credit";

fn events(run: &Value) -> [f64; 2] {
    ["watchdog_detections", "watchdog_restores"].map(|event| number(&run["fabric"], event))
}

#[test]
fn one_storm_is_found_once_and_restored_once() {
    let (_folder, file) = scenario(STORM);
    // At the higher load, the lanes before the storm's are paused before it starts.
    for run in runs::<6>(&format!("{file} --sim --vary traffic.stormed.load=0.25,0.9 {KINDS}")) {
        assert_eq!(events(&run), [1.0; 2], "{}", run["varied"]);
        assert_eq!(number(&run, "fabric.drops.watchdog"), total(&run, "lost"));
        assert_eq!([number(&run, "traffic.bystander.lost"), total(&run, "stuck")], [0.0; 2]);
        assert!(
            number(&run, "traffic.other-class.delivered") > 80.0 && run["outages"][0].is_null()
        );
    }
}

#[test]
fn without_it_a_storm_stops_bystanders_and_loses_nothing() {
    let (_folder, file) = scenario(STORM);
    let all: [_; 6] = runs(&format!("{file} --sim {KINDS} --vary flow_control.watchdog=off,20ms"));
    for [off, on] in all.as_chunks().0 {
        let slowest = |run| number(run, "traffic.bystander.latency_ns.max");
        assert!(slowest(off) > 200e6 && slowest(on) < 30e6, "{} {}", slowest(off), slowest(on));
        assert_eq!([total(off, "lost"), total(off, "stuck"), events(off)[0]], [0.0; 3]);
    }
}

#[test]
fn a_storm_does_not_stop_a_lossy_class() {
    let (_folder, file) = scenario(STORM);
    let [run] = runs(&format!("{file} --sim --set flow_control.lossless=[0]"));
    assert!(number(&link(&run, "r0", "h0")["lanes"][1], "pauses_received") > 0.0);
    assert!(number(&run, "traffic.other-class.latency_ns.max") < 2e6);
}

#[test]
fn no_incast_is_taken_for_a_storm() {
    let senders = (1..16).map(|host| format!("'h{host}'")).collect::<Vec<_>>().join(",");
    let flood = format!(
        "incast --sim --set duration=300ms --set warmup=0s --set adapter.buffer=30kB \
         --set traffic=[{{name='t',from=[{senders}],to='h0',load=1.0}}]"
    );
    for run in runs::<6>(&format!("{flood} {KINDS} --vary flow_control.watchdog=600us,10ms")) {
        assert_lossless(&run);
        assert_eq!(events(&run), [0.0; 2], "{}", run["varied"]);
    }
}

#[test]
fn it_breaks_a_deadlock_which_is_reported_all_the_same() {
    let ring = "torus-load --sim --set topology={kind='torus',dims=[7]} --set routing={algorithm='shortest',allow_deadlock=true} \
        --set traffic.all.pattern=tornado --set traffic.all.load=0.9 --set duration=200ms --set warmup=0s \
        --set flow_control.xoff=12kB --set adapter.buffer=20kB --vary flow_control.kind=pfc,f-pfc,credit";
    let all: [_; 6] = runs(&format!("{ring} --vary flow_control.watchdog=off,5ms"));
    for [off, on] in all.as_chunks().0 {
        assert!(total(off, "stuck") > 0.0 && total(on, "stuck") == 0.0 && events(on)[0] > 0.0);
        assert_eq!(on["fabric"]["deadlocked"], true);
    }
}
