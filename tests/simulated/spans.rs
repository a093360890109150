//! Decoders beyond the next hop, several hot spots at once, and decoding paths after a fault.

use serde_json::Value;
use xorfabric_proto::random::Rng;

use crate::support::{assert_lossless, number, runs, total, xorfabric};
use crate::{link, scenario};

/// `[[traffic]]` for each pair of hosts, at `rate`.
fn flows(pairs: &[(usize, usize)], rate: &str) -> String {
    let flow = |(from, to): &(usize, usize)| {
        format!("{{name='h{from}h{to}',from='h{from}',to='h{to}',rate='{rate}'}}")
    };
    format!("--set traffic=[{}]", pairs.iter().map(flow).collect::<Vec<_>>().join(","))
}

fn all_links(run: &Value, field: &str) -> f64 {
    run["links"].as_array().unwrap().iter().map(|link| number(link, field)).sum()
}

/// Runs flows that overload some links, and gives the runs with `xor` and with `segment`.
#[track_caller]
fn assert_carried(arguments: &str) -> [Value; 2] {
    let [off, xor, segment] = runs(&format!(
        "hotspot --sim --set duration=1s {arguments} --vary coding.drain=off,xor,segment"
    ));
    assert!(total(&off, "refused") > 0.0, "{arguments}");
    for run in [&xor, &segment] {
        assert_lossless(run);
        assert_eq!(total(run, "refused"), 0.0, "{arguments}");
        assert!(
            number(run, "fabric.pause_frames") <= 0.05 * number(&off, "fabric.pause_frames"),
            "{arguments}"
        );
    }
    [xor, segment]
}

#[test]
fn on_a_leaf_spine_the_destinations_own_router_decodes_and_no_byte_takes_a_longer_way() {
    let fabric = "--set topology={kind='leaf-spine',leaves=2,spines=2,hosts_per_router=2} --set routing.algorithm=ecmp";
    let both = format!("{fabric} {}", flows(&[(0, 2), (1, 3)], "70M"));
    let collides = |seed: &usize| {
        let [off] = runs(&format!("hotspot --sim --set duration=500ms {both} --set seed={seed}"));
        number(&off, "fabric.pause_frames") > 0.0
    };
    for run in assert_carried(&format!("{both} --set seed={}", (1..20).find(collides).unwrap())) {
        let coding = |field| number(&run, &format!("fabric.coding.{field}"));
        // INT makes frames longer on the way, so the spine's own link needs a little draining too.
        assert!(coding("far_groups") > 0.95 * number(&run, "fabric.coded_packets"));
        assert!(number(&run, "fabric.packet_hops") < 3.02 * total(&run, "delivered"));
        // Each packet has the INT of a spine, even if a coded frame has ridden past that for it.
        let stamps =
            |from: &str, to: &str| number(link(&run, from, to), "int.hop_latency_ns.samples");
        assert!(
            (stamps("r2", "r1") + stamps("r3", "r1") - stamps("r0", "r2") - stamps("r0", "r3"))
                .abs()
                < 1.0
        );
        assert!(stamps("r2", "r1") + stamps("r3", "r1") > 8000.0);
    }
}

#[test]
fn the_reported_overhead_is_what_the_links_carry_more() {
    let unequal = "--set traffic.west.size=700 --set telemetry.int=false --set adapter.buffer=10MB";
    let [off, coded @ ..] = runs::<6>(&format!(
        "hotspot --sim --set duration=500ms {unequal} --vary coding.drain=off,xor,segment --vary coding.protect=false,true"
    ));
    assert!(number(&coded[4], "fabric.coding.far_groups") > 0.0);
    for run in &coded[1..] {
        let extra = number(run, "fabric.coding.extra_byte_hops");
        assert!(extra > 1e6);
        assert_eq!(all_links(run, "bytes") - all_links(&off, "bytes"), extra, "{}", run["varied"]);
    }
}

#[test]
fn several_hot_spots_drain_at_once_and_in_both_directions() {
    // r2 -> r9 and r9 -> r2 are hot, and so are r33 -> r40 and the link behind it.
    let pairs = [(0, 9), (3, 16), (8, 2), (11, 44), (31, 47), (34, 5)];
    // The first two have no way round but over each other's flows.
    let torus = "--set topology.dims=[7,7] --set coding.greedy=true";
    for run in assert_carried(&format!("{torus} {}", flows(&pairs, "65M"))) {
        for (from, to) in [("r2", "r9"), ("r9", "r2"), ("r33", "r40"), ("r40", "r47")] {
            assert!(
                number(link(&run, from, to), "encoder.group_packets.samples") > 100.0,
                "{from} {to}"
            );
        }
    }
}

#[test]
fn it_works_on_a_dragonfly_and_on_a_graph_with_one_long_way_round() {
    let dragonfly = "--set topology={kind='dragonfly',routers_per_group=4,global_links=2,hosts_per_router=2} --set routing.algorithm=up-down";
    assert_carried(&format!("{dragonfly} {}", flows(&[(0, 2), (1, 3)], "70M")));

    // The way round joins only at r3, and three links before it are hot.
    let ends = [
        "h0 r0", "h1 r0", "h2 r3", "h3 r3", "r0 r1", "r1 r2", "r2 r3", "r0 r4", "r4 r5", "r5 r6",
        "r6 r3",
    ];
    let links = ends.map(|ends| format!("{{ends=['{}']}}", ends.replace(' ', "','"))).join(",");
    let ring =
        format!("--set topology={{kind='custom',link=[{links}]}} --set routing.algorithm=shortest");
    for run in assert_carried(&format!("{ring} {}", flows(&[(0, 2), (1, 3)], "70M"))) {
        assert!(
            number(&run, "fabric.coding.far_groups") > 0.9 * number(&run, "fabric.coded_packets")
        );
    }
}

#[test]
fn paths_are_built_again_after_a_fault_which_loses_only_what_was_in_flight() {
    // All three paths around r2 -> r7 are cut, and both of those that go on to r12.
    for (action, drain) in [("down", "xor"), ("blackhole", "xor"), ("down", "segment")] {
        let cut = [["r1", "r6"], ["r3", "r8"], ["r22", "r17"]]
            .map(|[a, b]| format!("{{link=['{a}','{b}'],action='{action}',at='200ms'}}"));
        let [run] = runs(&format!(
            "hotspot --sim --set duration=1500ms --set warmup=1s --set coding.drain={drain} --set fault=[{}]",
            cut.join(",")
        ));
        let check = xorfabric(&format!("check hotspot --json --set coding.drain={drain}"))
            .with_code(0)
            .json();
        let in_flight = number(&check, "coding.decoder_room_bytes") / 1500.0;
        assert!(total(&run, "lost") <= in_flight.min(60.0), "{action} {drain}: {}", run["fabric"]);
        assert_eq!(["reordered", "corrupt", "stuck"].map(|harm| total(&run, harm)), [0.0; 3]);
        assert!(total(&run, "throughput_bps") > 141e6, "{action} {drain}: {}", run["traffic"]);
    }
}

#[test]
fn any_fabric_in_overload_keeps_every_packet_and_its_order() {
    let shapes = [
        ("kind = 'torus', dims = [5, 4]", "dor"),
        ("kind = 'torus', dims = [3, 3, 3]", "dor"),
        ("kind = 'mesh', dims = [4, 4], hosts_per_router = 2", "dor"),
        ("kind = 'mesh', dims = [5, 3]", "up-down"),
        ("kind = 'fat-tree', k = 4", "ecmp"),
        ("kind = 'leaf-spine', leaves = 4, spines = 3, hosts_per_router = 4", "ecmp"),
        (
            "kind = 'dragonfly', routers_per_group = 2, global_links = 2, hosts_per_router = 2",
            "up-down",
        ),
    ];
    let (cases, mut far) =
        (std::env::var("XORFABRIC_CASES").map_or(56, |count| count.parse().unwrap()), 0.0);
    for (case, (shape, algorithm)) in (0..cases).zip(shapes.iter().cycle()) {
        let mut rng = Rng::new(1, "overload", case);
        let mut one_of = |words: &[&'static str]| words[rng.below(words.len() as u64) as usize];
        let text = format!(
            "seed = {case}
            duration = '4ms'
            topology = {{ {shape}, rate = '1G', host_rate = '{}', delay = '{}' }}
            routing.algorithm = '{algorithm}'
            flow_control = {{ kind = '{}', xoff = '{}' }}
            coding = {{ drain = '{}', group = {}, protect = {}, greedy = true }}
            telemetry.int = {}
            adapter.buffer = '30kB'
            traffic = [
                {{ name = 'a', pattern = 'permutation', load = 0.8, size = {} }},
                {{ name = 'b', pattern = 'uniform', load = {}, arrivals = 'poisson', class = {} }},
            ]",
            one_of(&["1G", "2G"]),
            one_of(&["100ns", "1us", "20us"]),
            one_of(&["pfc", "credit"]),
            one_of(&["6kB", "24kB", "96kB"]),
            one_of(&["xor", "xor", "segment", "detour"]),
            one_of(&["2", "4", "8"]),
            one_of(&["false", "true"]),
            one_of(&["false", "true"]),
            one_of(&["1500", "1500", "600", "200"]),
            one_of(&["0.02", "0.2"]),
            one_of(&["0", "1"]),
        );
        let (_folder, file) = scenario(&text);
        let [run] = runs(&format!("{file} --sim"));
        println!("{text}");
        assert_lossless(&run);
        far += number(&run, "fabric.coding.far_groups");
    }
    assert!(far > 1000.0, "{far}");
}
