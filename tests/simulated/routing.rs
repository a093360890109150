//! What the algorithms carry, in what order, and that only `shortest` deadlocks.

use serde_json::Value;

use crate::support::{assert_drained, assert_lossless, number, runs, total, xorfabric};

/// `torus-load`, shortened. `scripts/bench routing` runs it in full.
const LOAD: &str = "torus-load --sim --set duration=3ms --set warmup=1ms";

const DRAGONFLY: &str =
    "--set topology={kind='dragonfly',routers_per_group=4,global_links=2,rate='10G',delay='100ns'}";
const FAT_TREE: &str = "--set topology={kind='fat-tree',k=4,rate='10G',delay='100ns'}";

/// The share of the offered load that was delivered while it was offered.
fn carried(run: &Value) -> f64 {
    total(run, "throughput_bps") / (total(run, "offered") * 1500.0 * 8.0 / 0.003)
}

fn traffic(pattern: &str, load: f64) -> String {
    format!("--set traffic.all.pattern={pattern} --set traffic.all.load={load}")
}

#[test]
fn each_pattern_is_carried_up_to_its_ceiling_and_no_further() {
    for (pattern, algorithm, load, is_carried) in [
        ("uniform", "dor", 0.8, true),
        ("uniform", "odd-even", 0.8, true),
        ("uniform", "pfnf", 0.8, true),
        ("transpose", "dor", 0.22, true),
        ("transpose", "dor", 0.36, false),
        ("transpose", "odd-even", 0.5, true),
        ("transpose", "pfnf", 0.5, true),
        ("tornado", "dor", 0.28, true),
        ("tornado", "dor", 0.36, false),
        ("tornado", "pfnf", 0.36, false),
        ("bit-complement", "dor", 0.42, true),
        ("bit-complement", "dor", 0.56, false),
        ("bit-complement", "odd-even", 0.56, false),
    ] {
        let [run] =
            runs(&format!("{LOAD} {} --set routing.algorithm={algorithm}", traffic(pattern, load)));
        assert_drained(&run);
        assert_eq!(
            carried(&run) >= 0.97,
            is_carried,
            "{pattern} {algorithm} {load}: {}",
            carried(&run)
        );
    }
}

#[test]
fn only_shortest_deadlocks_under_overload() {
    let overload = format!(
        "torus-load --sim --set duration=400us --set warmup=0s {} --vary flow_control.kind=pfc,credit",
        traffic("tornado", 0.9)
    );
    let refused =
        xorfabric(&format!("run {overload} --set routing.algorithm=shortest")).with_code(4);
    assert!(refused.stderr.contains("(lane 0), r"), "{}", refused.stderr);
    for run in runs::<2>(&format!(
        "{overload} --set routing.algorithm=shortest --set routing.allow_deadlock=true"
    )) {
        assert!(
            run["fabric"]["deadlocked"] == true
                && total(&run, "stuck") > 0.0
                && total(&run, "lost") == 0.0
        );
    }

    // With room for three frames on a lane, the tentative lanes do block in cycles.
    let safe =
        format!("{overload} --set flow_control.xoff=5kB --vary routing.granularity=flowlet,packet");
    runs::<8>(&format!("{safe} --vary routing.algorithm=dor,up-down"))
        .iter()
        .for_each(assert_lossless);
    for run in runs::<16>(&format!("{safe} --vary routing.algorithm=ecmp,adaptive,odd-even,pfnf")) {
        assert_drained(&run);
        assert!(number(&run, "fabric.rerouted_packets") > 0.0, "{}", run["varied"]);
    }
    for shape in [DRAGONFLY, FAT_TREE, "--set topology.dims=[4,5,4]"] {
        runs::<8>(&format!("{safe} {shape} --vary routing.algorithm=adaptive,ecmp"))
            .iter()
            .for_each(assert_drained);
    }
}

#[test]
fn flowlets_keep_their_order_and_packets_are_counted_when_they_do_not() {
    let both = "--vary routing.granularity=flowlet,packet";
    for case in [
        format!("--set routing.algorithm=pfnf {}", traffic("transpose", 0.6)),
        format!(
            "--set routing.algorithm=odd-even --set flow_control.kind=pfc {}",
            traffic("uniform", 0.6)
        ),
        format!("--set routing.algorithm=adaptive {FAT_TREE} {}", traffic("permutation", 0.9)),
        format!("--set routing.algorithm=adaptive {DRAGONFLY} {}", traffic("shift", 0.4)),
    ] {
        let [flowlet, packet] = runs(&format!("{LOAD} {case} {both} --set routing.in_order=false"));
        assert_lossless(&flowlet);
        assert_drained(&packet);
        assert!(total(&packet, "reordered") > 0.0 && carried(&packet) > 0.97, "{case}");
    }
}

#[test]
fn a_flow_moves_only_after_a_silence() {
    // One flow in bursts, with two shortest paths and nothing to tell them apart.
    let used = |gap| {
        let flow =
            "--set traffic=[{name='a',from='h0',to='h9',load=0.5,burst={on='20us',off='80us'}}]";
        let [run] = runs(&format!(
            "{LOAD} {flow} --set routing.algorithm=pfnf --set routing.granularity=flowlet --set routing.flowlet_gap={gap}"
        ));
        assert_lossless(&run);
        ["r1", "r8"]
            .iter()
            .filter(|to| number(crate::link(&run, "r0", to), "packets") > 0.0)
            .count()
    };
    assert_eq!([used("60us"), used("100us")], [2, 1]);
}

#[test]
fn a_dragonfly_takes_detours_only_under_load() {
    // All 8 hosts of a group send to the next one, and its one link to there takes 0.12 of that.
    let shift = format!(
        "{LOAD} {DRAGONFLY} --set routing.algorithm=adaptive --set traffic.all.pattern=shift"
    );
    let [light, heavy] = runs(&format!("{shift} --vary traffic.all.load=0.01,0.4"));
    let hops = |run| number(run, "fabric.packet_hops") / total(run, "delivered");
    assert!(hops(&light) < 3.6 && hops(&heavy) > 4.0, "{} {}", hops(&light), hops(&heavy));
    assert!(carried(&heavy) > 0.97);
}

#[test]
fn routes_shows_paths_lanes_and_decoding_paths() {
    let routes = |arguments: &str| xorfabric(&format!("routes hotspot {arguments}"));
    let coded =
        routes("--from h0 --to h2 --set coding.drain=xor --set coding.budget=300us").with_code(0);
    let adaptive = routes("--from h4 --to r11 --set routing.algorithm=pfnf --limit 3").with_code(0);
    insta::assert_snapshot!(coded.stdout + "\n" + &adaptive.stdout);

    let json = routes("--from r4 --to h0 --json").with_code(0).json();
    assert_eq!(
        (&json["path_count"], &json["paths"][0]["nodes"]),
        (&1.into(), &["r4", "r0", "h0"].into())
    );
    assert_eq!(json["paths"][0]["steps"][0]["lanes"], Value::from([1]));
    let cut = routes("--from h0 --to h1 --set fault=[{link=['r0','r1']}]").with_code(0);
    assert_eq!(cut.stdout, "`dor` has no path from h0 to h1.\n");
    assert!(
        routes("--from h0 --to h99").with_code(2).stderr.contains("--to: there is no node `h99`")
    );
}
