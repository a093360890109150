//! Links whose two directions differ, and links between hosts.

use crate::support::{assert_lossless, number, runs, xorfabric};
use crate::{link, scenario};

#[test]
fn each_direction_has_its_own_rate_and_delay_and_pfc_loses_nothing() {
    let (_folder, file) = scenario(
        "duration = '1s'
        warmup = '200ms'
        flow_control.xoff = '40kB'
        traffic = [{ name = 'there', from = 'h0', to = 'h1', load = 0.9 }, { name = 'back', from = 'h1', to = 'h0', load = 0.9 }]
        [topology]
        kind = 'mesh'
        dims = [2]
        link = [{ ends = ['r0', 'r1'], rate = '40M', delay = '3ms' }, { ends = ['r1', 'r0'], rate = '4M' }]",
    );
    let [busy] = runs(&format!("{file} --sim"));
    assert_lossless(&busy);
    let [idle] =
        runs(&format!("{file} --sim --set traffic.there.load=0.01 --set traffic.back.load=0.01"));
    for (name, rate, delay_ns) in [("there", 40e6, 3e6), ("back", 4e6, 3e6)] {
        let share = number(&busy, &format!("traffic.{name}.throughput_bps")) / rate;
        assert!((0.94..1500.0 / 1542.0 + 0.005).contains(&share), "{name}: {share}");
        let expected = 1542.0 * 8e9 * (2.0 / 100e6 + 1.0 / rate) + 2e4 + delay_ns;
        let latency = number(&idle, &format!("traffic.{name}.latency_ns.mean"));
        assert!((latency / expected - 1.0).abs() < 0.001, "{name}: {latency} for {expected}");
    }
}

#[test]
fn hosts_that_are_joined_directly_need_no_router() {
    let (_folder, file) = scenario(
        "duration = '1ms'
        traffic = [{ name = 'one', from = 'h0', to = 'h2', rate = '1G' }, { name = 'flows', from = 'h1', to = ['h0', 'h2'], load = 0.5, flows = { size = '10kB' } }]
        [topology]
        kind = 'custom'
        rate = '10G'
        delay = '2us'
        link = [{ ends = ['h0', 'h1'] }, { ends = ['h1', 'h2'] }, { ends = ['h2', 'h0'] }]",
    );
    let check = xorfabric(&format!("check {file} --json")).with_code(0).json();
    let counts = ["host_count", "router_count", "link_count", "unreachable_pairs"];
    assert_eq!(counts.map(|count| number(&check, count)), [3.0, 0.0, 3.0, 0.0]);

    let [run] = runs(&format!("{file} --sim"));
    assert_lossless(&run);
    assert_eq!(run["links"].as_array().unwrap().len(), 6);
    assert_eq!(link(&run, "h0", "h2")["packets"], run["traffic"]["one"]["delivered"]);
    assert_eq!(number(&run, "traffic.flows.flows.unfinished"), 0.0);
    // A frame is sent once, and the link has its delay once.
    let expected = 1542.0 * 0.8 + 2000.0;
    for figure in ["latency_ns.mean", "tail.worst_hop.total_ns"] {
        let time = number(&run, &format!("traffic.one.{figure}"));
        assert!((1.0..1.005).contains(&(time / expected)), "{figure}: {time}");
    }
}

#[test]
fn credits_and_in_network_sums_work_across_a_lopsided_link() {
    let (_folder, file) = scenario(
        "duration = '1ms'
        flow_control.kind = 'credit'
        traffic = [{ name = 'job', collective = { op = 'all-reduce', algorithm = 'in-network', size = '2MB' } }]
        [topology]
        kind = 'mesh'
        dims = [2]
        rate = '10G'
        link = [{ ends = ['r0', 'r1'], rate = '1G', delay = '1ms' }, { ends = ['r1', 'r0'], rate = '10G', delay = '1us' }]",
    );
    let [run] = runs(&format!("{file} --sim"));
    assert_lossless(&run);
    let time = number(&run, "traffic.job.collective.completion_ns.max");
    assert!((16e6..25e6).contains(&time), "{time}");
}

#[test]
fn a_fault_of_a_link_between_hosts_hits_both_directions_alike() {
    let (_folder, file) = scenario(
        "duration = '4ms'
        flow_control.kind = 'none'
        topology = { kind = 'custom', rate = '10G', delay = '1us', link = [{ ends = ['h0', 'h1'] }] }
        traffic = [{ name = 'a', from = 'h0', to = 'h1', load = 0.5 }, { name = 'b', from = 'h1', to = 'h0', load = 0.5 }]",
    );
    let with = |keys: &str| format!("{file} --sim --set fault=[{{link=['h0','h1'],{keys}}}]");
    let [slow] = runs(&with("action='degrade',rate='1G'"));
    let [lossy] = runs(&with("action='degrade',loss=0.3"));
    let [cut] = runs(&with("at='2ms'"));
    for (name, [from, to]) in [("a", ["h0", "h1"]), ("b", ["h1", "h0"])] {
        let of = |run, field: &str| number(run, &format!("traffic.{name}.{field}"));
        assert!(of(&slow, "lost") == 0.0 && (0.95e9..1e9).contains(&of(&slow, "throughput_bps")));
        assert!((of(&lossy, "lost") / of(&lossy, "sent") - 0.3).abs() < 0.04);
        assert_eq!(link(&cut, from, to)["health"], "down");
    }
    assert_eq!(cut["outages"][0]["link"].to_string(), r#"["h0","h1"]"#);
    xorfabric(&format!("run {}", with("action='degrade',rate='20G'"))).with_code(2);
}

#[test]
fn a_host_takes_its_direct_link_and_stays_one_source() {
    let (_folder, file) = scenario(
        "duration = '1ms'
        traffic = [{ name = 'a', from = 'h0', to = 'h1-h3', rate = '3G' }]
        [topology]
        kind = 'custom'
        link = [
            { ends = ['h0', 'r0'], rate = '10G' }, { ends = ['h1', 'r0'], rate = '10G' }, { ends = ['h2', 'r0'], rate = '10G' },
            { ends = ['h3', 'r0'], rate = '10G' }, { ends = ['h0', 'h1'], rate = '10G' },
        ]",
    );
    for run in runs::<4>(&format!("{file} --sim --vary seed=1..4")) {
        assert!(link(&run, "r0", "h1")["packets"] == 0 && link(&run, "h0", "h1")["packets"] != 0);
        assert_eq!(number(&run, "traffic.a.fairness"), 1.0);
        assert!((number(&run, "traffic.a.accepted_load") - 0.3).abs() < 0.015);
    }
}
