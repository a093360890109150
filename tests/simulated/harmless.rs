//! Coding with its defaults does no harm: to no traffic's tail, to no throughput, and on lossy links.

use serde_json::Value;

use crate::support::{number, runs, total, xorfabric};
use crate::{scenario, scenario_with};

const SEEDS: &str = "--vary seed=1,2,3,4,5,6,7,8 --set report.followed=0";
/// Mostly short flows, and most bytes in long ones.
const SIZES: &str = "0 0\n1000 50\n10000 70\n100000 88\n1000000 98\n3000000 100\n";

const TORUS: &str = "kind = 'torus', dims = [4, 4]";
const FAT_TREE: &str = "kind = 'fat-tree', k = 4";
const LEAF_SPINE: &str = "kind = 'leaf-spine', leaves = 4, spines = 4, hosts_per_router = 4";
const DRAGONFLY: &str =
    "kind = 'dragonfly', routers_per_group = 2, global_links = 2, hosts_per_router = 2";

/// Returns the geometric mean over the seeds of a `figure` of the `coded` runs, as a share of that without coding.
fn ratio(off: &[Value], coded: &[Value], figure: &str) -> f64 {
    let logs = off
        .iter()
        .zip(coded)
        .map(|(off, coded)| (number(coded, figure) / number(off, figure)).ln());
    (logs.sum::<f64>() / off.len() as f64).exp()
}

/// Runs a scenario without coding and with both drains. Returns the least ratio of any traffic's p99.
#[track_caller]
fn assert_harmless(arguments: &str) -> f64 {
    let all: [_; 24] =
        runs(&format!("{arguments} --sim --vary coding.drain=off,xor,segment {SEEDS}"));
    let (off, coded) = all.split_at(8);
    let mut least = f64::MAX;
    for (name, traffic) in off[0]["traffic"].as_object().unwrap() {
        let tail = if traffic["flows"].is_object() { "flows.slowdown" } else { "latency_ns" };
        let is_saturated = off.iter().any(|run| run["traffic"][name]["saturated"] == true);
        for coded in coded.chunks(8) {
            let [p99, throughput] = [format!("{tail}.p99"), "throughput_bps".into()]
                .map(|figure| ratio(off, coded, &format!("traffic.{name}.{figure}")));
            assert!(
                p99 <= if is_saturated { 1.25 } else { 1.05 } && throughput >= 0.99,
                "{name} under {}: {p99} and {throughput} in {}",
                coded[0]["varied"],
                off[0]["scenario"]
            );
            least = least.min(p99);
        }
    }
    least
}

/// The same for a fabric of this `shape` at 100 Gbit/s, with these further `keys` and the entries of `traffic`.
#[track_caller]
fn assert_harmless_on(shape: &str, duration_us: u64, keys: &str, traffic: &str) -> f64 {
    let text = format!(
        "duration = '{duration_us}us'\ndrain_timeout = '1s'\ntopology = {{ {shape}, rate = '100G', delay = '1us' }}\n\
         {keys}\ntraffic = [{traffic}]"
    );
    let (_folder, file) = scenario_with(&text, &[("sizes", SIZES)]);
    assert_harmless(&file)
}

#[test]
fn not_to_flows_of_mixed_sizes_under_any_rate_control() {
    for (shape, load, algorithm) in [
        (FAT_TREE, 0.5, "dcqcn"),
        (FAT_TREE, 0.2, "none"),
        (FAT_TREE, 0.4, "hpcc"),
        (LEAF_SPINE, 0.3, "dctcp"),
        (LEAF_SPINE, 0.3, "nscc"),
        (TORUS, 0.4, "timely"),
        (TORUS, 0.2, "swift"),
        (DRAGONFLY, 0.3, "cmdpd"),
    ] {
        let traffic =
            format!("{{ name = 't', pattern = 'uniform', load = {load}, flows.cdf = 'sizes' }}");
        assert_harmless_on(
            shape,
            300,
            &format!("rate_control.algorithm = '{algorithm}'"),
            &traffic,
        );
    }
}

#[test]
fn not_to_packets_up_to_saturation_under_any_flow_control() {
    for (shape, pattern, load, flow_control) in [
        (TORUS, "uniform", 0.85, "kind = 'pfc'"),
        ("kind = 'torus', dims = [6, 6]", "uniform", 0.95, "xoff = '24kB'"),
        (TORUS, "permutation", 0.9, "kind = 'credit'"),
        (TORUS, "tornado", 0.7, "kind = 'f-pfc'"),
        (FAT_TREE, "uniform", 0.95, "kind = 'credit'"),
        (FAT_TREE, "permutation", 0.7, "kind = 'none', buffer = '200kB'"),
        (FAT_TREE, "shift", 0.9, "xoff = '96kB'"),
        (LEAF_SPINE, "permutation", 0.6, "kind = 'f-pfc'"),
        (DRAGONFLY, "uniform", 0.9, "kind = 'none'"),
        (DRAGONFLY, "shift", 0.6, "kind = 'pfc'"),
    ] {
        let traffic =
            format!("{{ name = 't', pattern = '{pattern}', load = {load}, arrivals = 'poisson' }}");
        assert_harmless_on(shape, 80, &format!("flow_control = {{ {flow_control} }}"), &traffic);
    }
}

#[test]
fn not_to_an_incast_or_to_its_bystanders() {
    let bystanders = [(5, 2), (7, 11), (15, 3), (2, 5)].map(|(from, to)| {
        format!("{{ name = 'by{from}', from = 'h{from}', to = 'h{to}', rate = '20G', arrivals = 'poisson' }}")
    });
    let senders =
        "name = 'incast', from = ['h4', 'h6', 'h8', 'h9', 'h10', 'h12', 'h13', 'h14'], to = 'h0'";
    let bursts = "rate = '90G', burst = { on = '20us', off = '230us' }";
    for (shape, keys, incast) in [
        (FAT_TREE, "flow_control.xoff = '96kB'", bursts),
        (FAT_TREE, "rate_control.algorithm = 'dcqcn'", "flows.size = '500kB'"),
        (TORUS, "flow_control.kind = 'credit'", bursts),
        (DRAGONFLY, "flow_control.kind = 'f-pfc'", bursts),
        (
            LEAF_SPINE,
            "flow_control.kind = 'trim'\nrate_control.algorithm = 'nscc+rccc'",
            "transport = 'uet', flows.size = '500kB'",
        ),
        (LEAF_SPINE, "flow_control.kind = 'none'", bursts),
    ] {
        assert_harmless_on(
            shape,
            400,
            keys,
            &format!("{{ {senders}, {incast} }}, {}", bystanders.join(", ")),
        );
    }
}

#[test]
fn not_to_short_flows_among_long_ones() {
    let traffic = "{ name = 'long', pattern = 'permutation', flows.size = '1MB' }, \
        { name = 'short', pattern = 'uniform', load = 0.02, flows.size = '4kB' }";
    for shape in [FAT_TREE, TORUS, LEAF_SPINE] {
        assert_harmless_on(shape, 200, "rate_control.algorithm = 'dcqcn'", traffic);
    }
}

#[test]
fn not_to_those_beside_a_hot_spot_which_keeps_its_gain() {
    // These use a decoding path, the way of its ACKs, and the link behind the decoder. Any gain would cost those
    // on that link.
    for (from, to, size) in [(1, 6, 128), (7, 2, 1500), (8, 7, 128), (6, 7, 1500)] {
        let bystander = format!(
            "[[traffic]]\nname = 'by'\nfrom = 'h{from}'\nto = 'h{to}'\nrate = '5M'\nsize = {size}\narrivals = 'poisson'"
        );
        let (_folder, file) = scenario(&(xorfabric("examples hotspot").stdout + &bystander));
        let least = assert_harmless(&format!("{file} --set duration=1500ms"));
        assert!(least < 0.1 || to == 7, "h{from} to h{to}");
    }
}

#[test]
fn not_to_those_whom_the_drained_flows_would_meet_further_on() {
    // These join one of the hot flows at the decoder's router, and at the router after that.
    for (from, to, load) in [(8, 7, 0.25), (17, 12, 0.4)] {
        let traffic = format!(
            "{{ name = 'west', from = 'h0', to = 'h7', load = 0.7 }}, {{ name = 'east', from = 'h3', to = 'h12', load = 0.7 }}, \
             {{ name = 'by', from = 'h{from}', to = 'h{to}', load = {load}, arrivals = 'poisson' }}"
        );
        let keys = "warmup = '200us'\nrouting.algorithm = 'dor'";
        assert_harmless_on("kind = 'torus', dims = [5, 5]", 1000, keys, &traffic);
    }
}

#[test]
fn large_flows_that_collide_finish_sooner() {
    let sets = "--set traffic.large.flows.size=2MB --set duration=1ms";
    assert!(assert_harmless(&format!("collision {sets}")) < 0.9);
}

#[test]
fn on_lossy_links_no_more_is_lost_than_by_a_detour() {
    for loss in [0.002, 0.01, 0.05] {
        let all: [_; 24] = runs(&format!(
            "hotspot --sim --set duration=1s --set topology.loss={loss} --vary coding.drain=detour,xor,segment {SEEDS}"
        ));
        let sum = |runs: &[Value], field| runs.iter().map(|run| total(run, field)).sum::<f64>();
        let (detour, coded) = all.split_at(8);
        for coded in coded.chunks(8) {
            assert!(sum(coded, "lost") <= sum(detour, "lost"), "{loss}");
            assert!(sum(coded, "throughput_bps") >= 0.99 * sum(detour, "throughput_bps"), "{loss}");
        }
    }
}

#[test]
fn a_fabric_in_which_nothing_is_coded_behaves_as_one_without_coding() {
    let all: [_; 2] =
        runs("busy-fat-tree --sim --set rate_control.algorithm=hpcc --vary coding.drain=off,xor");
    assert_eq!(number(&all[1], "fabric.recovery_packets"), 0.0);
    assert_eq!(all[0]["traffic"], all[1]["traffic"]);
}
