//! Faults that slow a link, or make it lossy.

use serde_json::Value;

use crate::scenario;
use crate::support::{assert_lossless, number, runs, total, xorfabric};

const LINE: &str = "
duration = '3ms'
topology = { kind = 'mesh', dims = [3], rate = '10Gbit', delay = '1us' }
traffic = [{ name = 't', from = 'h0', to = 'h2', load = 1.0 }]";
/// The IP bits that a link carries in a second.
const FULL: f64 = 10e9 * 1500.0 / 1542.0;

fn play<const N: usize>(faults: &str, flags: &str) -> [Value; N] {
    let (_folder, file) = scenario(LINE);
    runs(&format!("{file} --sim --set fault=[{faults}] {flags}"))
}

#[test]
fn a_link_is_slow_from_its_fault_until_it_is_up_again_and_loses_nothing() {
    for target in ["link=['r1','r0']", "router='r1'", "link=['h0','r0']"] {
        let faults = format!(
            "{{{target},action='degrade',rate='100M',at='1ms'}},{{{target},action='up',at='2ms'}}"
        );
        for run in play::<3>(
            &faults,
            "--set flow_control.xoff=30kB --vary flow_control.kind=pfc,f-pfc,credit",
        ) {
            assert_lossless(&run);
            let share = number(&run, "traffic.t.throughput_bps") / FULL;
            assert!((0.55..0.68).contains(&share), "{target} {}: {share}", run["varied"]);
            assert!(run["outages"].as_array().unwrap().is_empty());
        }
    }
}

#[test]
fn a_link_has_the_worst_of_its_own_fault_and_its_routers() {
    let faults = "{link=['r0','r1'],action='degrade',rate='5G',loss=0.1},{router='r0',action='degrade',rate='8G'}";
    for run in play::<2>(faults, "--vary seed=1,2") {
        assert!((number(&run, "traffic.t.throughput_bps") / FULL - 0.45).abs() < 0.02);
        assert_eq!(total(&run, "lost"), number(&run, "fabric.drops.link_loss"));
    }
}

#[test]
fn a_fault_that_degrades_nothing_or_speeds_a_link_up_is_refused() {
    let (_folder, file) = scenario(LINE);
    for (keys, words) in [
        ("action='degrade'", "nothing says how"),
        ("action='degrade',rate='11G'", "at most 10Gbit"),
        ("action='degrade',loss=2", "not a share"),
        ("rate='1G'", "no meaning for `down`"),
    ] {
        let said = xorfabric(&format!("check {file} --set fault=[{{link=['r0','r1'],{keys}}}]"))
            .with_code(2)
            .stderr;
        assert!(said.contains(words), "{said}");
    }
}
