//! The buffer that all ports of a router share, and the ECN thresholds of its ports.

use serde_json::Value;

use crate::support::{assert_lossless, number, runs, total, xorfabric};
use crate::{link, scenario};

/// Twelve hosts overload h0 in two classes.
const CROWD: &str = "duration='1ms'\ndrain_timeout='1s'\nadapter.buffer='60kB'\n\
    topology={kind='fat-tree',k=4,rate='25G',delay='1us'}\n\
    traffic=[{name='a',from='h4-h9',to='h0',load=0.9},{name='b',from='h10-h15',to='h0',load=0.9,class=1}]";

fn crowd<const N: usize>(sets: &str) -> [Value; N] {
    let (_folder, file) = scenario(CROWD);
    runs(&format!("{file} --sim {sets}"))
}

#[test]
fn its_size_follows_the_rate_and_a_buffer_for_each_port_replaces_it() {
    let sized = crowd::<3>("--set duration=10us --vary topology.rate=25G,100G,400G");
    let sizes = sized.map(|run| run["scenario"]["flow_control"]["switch_buffer"].clone());
    assert_eq!(sizes, ["8.388608MB", "33.554432MB", "134.217728MB"]);
    for own in ["buffer=256kB", "xoff=96kB", "kind=credit"] {
        let [run] = crowd(&format!("--set duration=10us --set flow_control.{own}"));
        assert!(run["fabric"]["buffer"].is_null(), "{own}");
    }
}

#[test]
fn it_loses_nothing_however_small_it_is() {
    for mechanism in ["flow_control.kind=pfc", "flow_control.kind=f-pfc", "coding.drain=xor"] {
        let sizes =
            "--vary flow_control.switch_buffer=100kB,2MB --vary flow_control.alpha=0.125,16";
        for run in crowd::<8>(&format!("--set {mechanism} {sizes} --vary seed=1,2")) {
            assert_lossless(&run);
            let [peak, pool] =
                ["peak_bytes", "pool_bytes"].map(|key| number(&run["fabric"]["buffer"], key));
            assert!(0.0 < peak && peak <= pool, "{mechanism} {}: {peak} {pool}", run["varied"]);
        }
    }
}

#[test]
fn tail_drop_keeps_a_port_to_its_threshold() {
    let [run] = crowd("--set flow_control={kind='none',switch_buffer='900kB'}");
    assert!(total(&run, "lost") > 0.0 && number(&run, "fabric.pause_frames") == 0.0);
    let peak = number(link(&run, "r0", "h0"), "queue_bytes.max");
    assert!((90e3..105e3).contains(&peak), "{peak}");
}

#[test]
fn too_little_headroom_loses_packets() {
    let sets =
        "--set flow_control={switch_buffer='100kB',alpha=16} --vary flow_control.headroom=0,2kB";
    for run in crowd::<2>(sets) {
        assert!(total(&run, "lost") > 0.0 && number(&run, "fabric.pause_frames") > 100.0);
    }
}

#[test]
fn only_the_default_grows_for_a_long_link() {
    let (_folder, file) = scenario(
        "duration='30ms'\nwarmup='10ms'\ndrain_timeout='1us'\n\
         topology={kind='mesh',dims=[2],rate='10G',delay='1us',link=[{ends=['r0','r1'],delay='1ms'},{ends=['h1','r1'],rate='5G'}]}\n\
         traffic=[{name='t',from='h0',to='h1',load=0.9}]",
    );
    let [grown] = runs(&format!("{file} --sim"));
    assert!(total(&grown, "throughput_bps") > 4.8e9);
    let written =
        xorfabric(&format!("run {file} --sim --json --set flow_control.switch_buffer=3355443"));
    assert!(written.stderr.contains("short of two BDPs"), "{}", written.stderr);
    assert!(total(&written.json()["runs"][0], "throughput_bps") < 4.5e9);
}

#[test]
fn the_tables_show_the_peak_beside_the_threshold() {
    let (_folder, file) = scenario(CROWD);
    let printed = xorfabric(&format!("run {file} --sim")).with_code(0).stdout;
    assert!(
        printed.contains("peak in a lane") && printed.contains("its threshold then"),
        "{printed}"
    );
    let [run] = crowd("");
    let [peak, threshold] =
        ["peak_lane_bytes", "threshold_bytes"].map(|key| number(&run["fabric"]["buffer"], key));
    assert!((threshold..threshold + 20e3).contains(&peak), "{peak} {threshold}");
}

#[test]
fn ecn_thresholds_follow_the_rate_and_can_be_set_for_a_rate_or_a_link() {
    let (_folder, file) = scenario(
        "duration='4ms'\nwarmup='2ms'\ndrain_timeout='1us'\nrate_control.algorithm='dctcp'\n\
         topology={kind='mesh',dims=[2],hosts_per_router=8,rate='400G',host_rate='100G',delay='1us'}\n\
         traffic=[{name='t',from='h8-h15',to='h0',flows.size='1GB'}]",
    );
    let by_rate = "--set ecn.by_rate=[{rate='100G',max='200kB'}]";
    for (sets, step) in [
        (String::new(), 300e3),
        ("--set topology.host_rate=50G".into(), 150e3),
        (by_rate.into(), 200e3),
        (format!("{by_rate} --set topology.link=[{{ends=['h0','r0'],ecn.max='100kB'}}]"), 100e3),
    ] {
        let [run] = runs(&format!("{file} --sim {sets}"));
        let queue = number(link(&run, "r0", "h0"), "queue_bytes.mean");
        assert!((0.7..1.2).contains(&(queue / step)), "{sets}: {queue}");
    }
}
