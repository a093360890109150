//! The rail topology, and the flows of hosts that have several adapters.

use serde_json::Value;

use crate::support::{assert_drained, number, runs, xorfabric};
use crate::{link, scenario};

const RAILS: &str = "
duration = '10ms'
topology = { kind = 'rail', servers = 4, rails = 4, spines = 2, rate = '100Gbit', delay = '1us' }
[[traffic]]
name = 't'";
const FLOW: &str = "from = 'h0'\nto = 'h1'\nflows.size = '4MB'";
const JOB: &str = "collective = { op = 'all-reduce', size = '16MB' }";
/// The nanoseconds that the flow takes on one link.
const FLOW_TIME: f64 = 4e6 * 1542.0 / 1454.0 * 0.08;

fn play<const N: usize>(traffic: &str, flags: &str) -> [Value; N] {
    let (_folder, file) = scenario(&format!("{RAILS}\n{traffic}"));
    runs(&format!("{file} --sim {flags}"))
}

/// Returns the whole megabytes that each adapter of `server` has sent.
fn sent(run: &Value, server: usize) -> [u64; 4] {
    let of_rail =
        |rail: usize| number(link(run, &format!("h{server}"), &format!("r{rail}")), "bytes");
    [0, 1, 2, 3].map(|rail| of_rail(rail) as u64 / 1_000_000)
}

#[track_caller]
fn last_end(run: &Value) -> f64 {
    number(run, "traffic.t.flows.last_end_ns")
}

#[test]
fn a_flow_keeps_to_its_rail_or_is_striped_over_all() {
    let [pinned, any, all] = play(FLOW, "--vary traffic.t.adapter=2,any,all");
    assert_eq!([sent(&pinned, 0), sent(&all, 0)], [[0, 0, 4, 0], [1; 4]]);
    assert!(sent(&any, 0).contains(&4) && last_end(&all) < 0.27 * last_end(&pinned));
    for run in [pinned, any, all] {
        assert_drained(&run);
        assert!(
            run["traffic"]["t"]["flows"]["started"] == 1 && link(&run, "r2", "r4")["packets"] == 0
        );
        let [fct, slowdown] = ["completion_ns", "slowdown"]
            .map(|field| number(&run["traffic"]["t"]["flows"][field], "max"));
        assert!(slowdown < 1.01 && fct > FLOW_TIME / 4.0);
    }
}

#[test]
fn ranks_are_pinned_one_by_one_or_use_all_their_adapters() {
    let [pinned] =
        play(JOB, "--set traffic.t.from=['h3','h2','h1','h0'] --set traffic.t.adapter=[0,1,2,3]");
    assert_eq!([sent(&pinned, 3), sent(&pinned, 1)], [[25, 0, 0, 0], [0, 0, 25, 0]]);
    for run in play::<2>(JOB, "--set traffic.t.adapter=all --vary traffic.t.transport=reliable,uet")
    {
        assert!(
            (0.85 * 400e9..400e9 * 1454.0 / 1542.0)
                .contains(&number(&run, "traffic.t.collective.bus_bandwidth_bps"))
        );
    }
}

#[test]
fn a_flow_moves_with_what_is_left_when_either_of_its_adapters_fails() {
    for target in ["link=['h0','r2']", "link=['h1','r2']", "router='r2'"] {
        for action in ["down", "blackhole"] {
            let flags = format!(
                "--set fault=[{{{target},action='{action}',at='50us'}}] --vary traffic.t.adapter=2,all --vary traffic.t.transport=reliable,uet"
            );
            for (run, share) in play::<4>(FLOW, &flags).iter().zip([1.0, 1.0, 0.25, 0.25]) {
                let over = last_end(run) - FLOW_TIME * share;
                assert!(
                    (0.0..if action == "down" { 40e3 } else { 100e3 }).contains(&over),
                    "{target} {action} {}: {over}",
                    run["varied"]
                );
                let [lost, again] = ["lost", "flows.retransmitted"]
                    .map(|field| number(&run["traffic"]["t"], field));
                assert!(lost > 0.0 && again >= lost - 1.0, "{target} {action}: {lost} {again}");
                assert!(
                    run["traffic"]["t"]["flows"]["finished"] == 1
                        && run["traffic"]["t"]["stuck"] == 0
                );
            }
        }
    }
}

#[test]
fn a_flow_that_moves_in_a_quiet_fabric_does_so_alike_on_any_threads() {
    let flags = "--set fault=[{link=['h0','r2'],at='50us'}] --set traffic.t.adapter=2 --vary engine.threads=1,2,5";
    let [one, two, five] =
        play(FLOW, flags).map(|run| [run["traffic"].clone(), run["links"].clone()]);
    assert!(one == two && one == five);
}

#[test]
fn later_flows_avoid_a_failed_adapter_and_return_once_it_works() {
    let faults =
        "--set fault=[{link=['h0','r2'],at='3ms'},{link=['h0','r2'],action='up',at='6ms'}]";
    let [run] = play(
        "from = 'h0'\nto = 'h1'\nflows.size = '100kB'\nload = 0.5\narrivals = 'constant'\nadapter = 2",
        faults,
    );
    let sent = sent(&run, 0);
    assert!(
        (42..=46).contains(&sent[2]) && (17..=20).contains(&(sent[0] + sent[1] + sent[3])),
        "{sent:?}"
    );
    assert!(number(&run, "traffic.t.flows.completion_ns.max") < 40e3);
}

#[test]
fn a_job_goes_on_without_a_rail_even_in_the_drain_and_waits_while_a_host_has_none() {
    let [run] = play(
        JOB,
        "--set duration=1us --set traffic.t.adapter=all --set fault=[{router='r1',at='100us'}]",
    );
    assert!((250e9..330e9).contains(&number(&run, "traffic.t.collective.bus_bandwidth_bps")));
    let down = [0, 1, 2, 3].map(|rail| format!("{{link=['h0','r{rail}'],at='50us'}}")).join(",");
    let [run] = play(
        FLOW,
        &format!(
            "--set traffic.t.adapter=0 --set fault=[{down},{{link=['h0','r3'],action='up',at='2ms'}}]"
        ),
    );
    assert!((2e6..2e6 + FLOW_TIME).contains(&last_end(&run)));
}

#[test]
fn servers_are_grouped_under_leaves_and_rails_may_lack_spines() {
    let [grouped] = play(FLOW, "--set topology.hosts_per_router=1 --set traffic.t.adapter=1");
    assert!(number(link(&grouped, "r5", "h1"), "bytes") > 4e6);
    let [apart] = play(FLOW, "--set topology.spines=0 --set traffic.t.adapter=all");
    assert_eq!(sent(&apart, 0), [1; 4]);
}

#[test]
fn an_adapter_that_is_not_there_is_refused() {
    let (_folder, file) = scenario(&format!("{RAILS}\n{FLOW}"));
    for (value, words) in
        [("4", "no adapter 4"), ("[0,1]", "2 numbers"), ("some", "names no adapter")]
    {
        let said =
            xorfabric(&format!("check {file} --set traffic.t.adapter={value}")).with_code(2).stderr;
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn a_flow_striped_over_unequal_links_has_no_slowdown_on_an_idle_fabric() {
    let (_folder, file) = crate::scenario(
        "traffic = [{ name = 'a', from = 'h0', to = 'h1', adapter = 'all', flows = { size = '10MB' } }]
        [topology]
        kind = 'custom'
        rate = '100G'
        delay = '1us'
        link = [{ ends = ['h0', 'r0'] }, { ends = ['h1', 'r0'] }, { ends = ['h0', 'r1'], rate = '25G' }, { ends = ['h1', 'r1'], rate = '25G' }]",
    );
    let [run] = runs(&format!("{file} --sim"));
    assert!(number(&run, "traffic.a.flows.completion_ns.max") < 700e3);
    assert!(number(&run, "traffic.a.flows.slowdown.max") < 1.01);
}
