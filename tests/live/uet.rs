//! Spraying, trimming, jobs and moving flows, live.

use std::fs;

use serde_json::Value;

use crate::machine;
use crate::support::{number, runs, total};

/// Runs a scenario with these `keys` on `topology` at 20 Mbit/s, which may name the schedule `goal` as `f`.
fn play<const N: usize>(topology: &str, keys: &str, goal: &str, flags: &str) -> [Value; N] {
    let folder = tempfile::tempdir().unwrap();
    let head = format!(
        "duration = '300ms'\ndrain_timeout = '60s'\ntopology = {{ {topology}, rate = '20M', delay = '100us' }}"
    );
    fs::write(folder.path().join("f"), goal).unwrap();
    fs::write(folder.path().join("mine.toml"), format!("{head}\n{keys}")).unwrap();
    runs(&format!("{} {flags}", folder.path().join("mine.toml").display()))
}

const LEAVES: &str = "kind = 'leaf-spine', leaves = 2, spines = 2, hosts_per_router = 3";

#[test]
fn a_sprayed_incast_is_trimmed_and_finishes() {
    let Some(_machine) = machine(&[]) else { return };
    let keys = "flow_control.kind = 'trim'\ntraffic = [{ name = 't', from = 'h1-h5', to = 'h0', transport = 'uet', flows.size = '100kB' }]";
    let shared: [_; 2] = play(LEAVES, keys, "", "--vary rate_control.algorithm=nscc,rccc");
    let apart: [_; 1] = play(
        LEAVES,
        keys,
        "",
        "--set rate_control.algorithm=swift --set engine.processes=per-router",
    );
    for run in shared.iter().chain(&apart) {
        assert!(run["traffic"]["t"]["flows"]["finished"] == 5 && total(run, "corrupt") == 0.0);
        assert!(number(run, "fabric.trimmed_packets") > 0.0);
        assert_eq!(total(run, "lost"), number(run, "fabric.trimmed_packets"), "{}", run["fabric"]);
    }
}

#[test]
fn a_collective_and_a_schedule_run_to_their_ends_beside_a_link_that_degrades() {
    let Some(_machine) = machine(&[]) else { return };
    let goal = "num_ranks 2\nrank 0 {\na: calc 500000000\nb: send 9000b to 1\nb requires a\n}\nrank 1 {\nrecv 9000b from 0\n}";
    let keys = "fault = [{ link = ['h4', 'r1'], action = 'degrade', rate = '4M', at = '10ms' }]
        traffic = [{ name = 'c', collective = { op = 'all-reduce', size = '200kB' }, transport = 'uet' }, { name = 'g', flows.file = 'f' }]";
    for run in play::<2>(LEAVES, keys, goal, "--vary engine.processes=shared,per-router") {
        assert!(number(&run, "traffic.c.collective.bus_bandwidth_bps") < 4.2e6);
        assert!(number(&run, "traffic.g.schedule.completion_ns") > 5e8);
    }
}

#[test]
fn routers_sum_an_all_reduce_exactly_through_loss_and_the_loss_of_a_spine() {
    let Some(_machine) = machine(&[]) else { return };
    let keys = "traffic = [{ name = 'c', collective = { op = 'all-reduce', algorithm = 'in-network', size = '600kB' } }]";
    // The tree has one of the two spines, so it fails in half of these runs.
    let flags = "--set topology.loss=0.01 --vary fault=[{router='r2',at='50ms'}],[{router='r3',at='50ms'}] \
        --vary engine.processes=shared,per-router";
    for run in play::<4>(LEAVES, keys, "", flags) {
        assert_eq!(run["traffic"]["c"]["collective"]["rounds_ns"].as_array().unwrap().len(), 1);
        assert_eq!([total(&run, "delivered"), total(&run, "corrupt")], [6.0 * 413.0, 0.0]);
        assert!(number(&run, "traffic.c.flows.retransmitted") > 0.0);
    }
}

#[test]
fn a_striped_flow_moves_off_a_rail_that_fails() {
    let Some(_machine) = machine(&[]) else { return };
    let keys = "fault = [{ link = ['h1', 'r1'], at = '50ms' }]
        traffic = [{ name = 't', from = 'h0', to = 'h1', adapter = 'all', transport = 'uet', flows.size = '1MB' }]";
    for run in play::<2>(
        "kind = 'rail', servers = 2, rails = 2, spines = 1",
        keys,
        "",
        "--vary engine.processes=shared,per-router",
    ) {
        assert_eq!(run["traffic"]["t"]["flows"]["finished"], 1);
        assert!(total(&run, "delivered") >= 1e6 / 1454.0);
    }
}
