//! What a simulation costs follows what happens in it: memory grows as it is needed, and idle time is free.

use std::process::Command;

use crate::scenario;
use crate::support::{BINARY, Ended, assert_lossless, finish, number, runs, xorfabric};

/// Over 500,000 short packets are on the way at once, each in a slot for a jumbo frame: more than 4 GiB of slots.
const LONG_FAT_LINK: &str = "duration = '560us'\nreport.followed = 0\nflow_control.kind = 'none'\n\
    topology = { kind = 'mesh', dims = [1], hosts_per_router = 2, rate = '1.6T', delay = '400us', mtu = 9000 }\n\
    traffic = [{ name = 'a', from = 'h0', to = 'h1', load = 0.3, size = 64 }]";

/// Runs the program with at most so many kilobytes of address space.
fn limited(kilobytes: u64, arguments: &str) -> Ended {
    let script = format!("ulimit -v {kilobytes} && exec \"$0\" \"$@\"");
    finish(Command::new("sh").args(["-c", &script, BINARY]).args(arguments.split_whitespace()))
}

#[test]
fn the_pool_grows_and_a_run_that_it_cannot_hold_fails() {
    let (_folder, file) = scenario(LONG_FAT_LINK);
    let [run] = runs(&format!("{file} --sim"));
    assert_lossless(&run);

    // Its headers fit the memory, and its payloads do not.
    limited(1_000_000, &format!("run {file} --sim")).with_code(0);
    let flags = "--sim --json --set engine.payloads=true";
    let failed = limited(1_000_000, &format!("run {file} {flags}")).with_code(1);
    assert!(
        failed.stdout.is_empty() && failed.stderr.contains("no memory left"),
        "{}",
        failed.stderr
    );
}

#[test]
fn check_knows_the_memory_of_a_run_to_a_factor_of_two() {
    let large = "pod-shift --set topology.k=16";
    let packets = "--set traffic.shift={name='shift',pattern='uniform',load=0.8}";
    for scenario in [
        format!("{large} --set traffic.shift.flows.size=300kB"),
        format!("{large} {packets} --set topology.rate=800G --set duration=6us"),
        "pod-shift --set traffic.shift.flows.size=3MB --set engine.payloads=true".into(),
    ] {
        let check = xorfabric(&format!("check {scenario} --json")).with_code(0).json();
        let mut timed = Command::new("time");
        timed.args(["--format=%M", BINARY, "run", "--sim"]).args(scenario.split(' '));
        let said = finish(&mut timed).with_code(0).stderr;
        let kibibytes: f64 = said.lines().last().unwrap().parse().unwrap();
        let ratio = number(&check, "memory_bytes") / (kibibytes * 1024.0);
        assert!((0.5..2.0).contains(&ratio), "{scenario}: {ratio}");
    }
}

#[test]
fn a_small_run_needs_little_address_space() {
    limited(
        1_000_000,
        "run hotspot --sim --set duration=400ms --vary coding.drain=off,xor --jobs 2",
    )
    .with_code(0);
}

#[test]
fn hellos_are_spent_only_on_a_link_that_has_fallen_silent() {
    // Hellos on all links, or the ticks of an idle watchdog, would take hours here.
    let (_folder, file) = scenario(
        "duration = '1001s'\nflow_control.watchdog = '100us'\n\
         topology = { kind = 'fat-tree', k = 4, rate = '100G', delay = '1us' }\n\
         traffic = [{ name = 'a', from = 'h0', to = 'h15', start = '1000s', flows = { size = '1MB' } }]",
    );
    let hole = |link| format!("--set fault=[{{link={link},action='blackhole',at='1000000010us'}}]");
    for (link, finished) in [("['r0','r8']", 1), ("['r0','r9']", 1), ("['h15','r7']", 0)] {
        let [run] = runs(&format!("{file} --sim {}", hole(link)));
        assert!(number(&run, "fabric.hello_frames") < 100.0, "{link}");
        assert!(run["outages"][0]["detected_ns"].is_u64(), "{link}");
        assert_eq!(run["traffic"]["a"]["flows"]["finished"], finished, "{link}");
    }
}

#[test]
fn a_flow_into_a_black_hole_stops_sending() {
    let (_folder, file) = scenario(
        "duration = '100us'\ntopology = { kind = 'mesh', dims = [2], rate = '100G', delay = '1us' }\n\
         traffic = [{ name = 'a', from = 'h0', to = 'h1', flows = { size = '10GB' } }]\n\
         fault = [{ link = ['h1', 'r1'], action = 'blackhole', at = '10us' }]",
    );
    let [run] = runs(&format!("{file} --sim"));
    assert!(number(&run, "traffic.a.sent") < 40_000.0);
}
