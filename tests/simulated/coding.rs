//! Coding against a hot spot.

use serde_json::Value;
use xorfabric_proto::Time;

use crate::support::{assert_lossless, hot_spot_figures, number, runs, total, xorfabric};
use crate::{link, scenario};

/// Runs the hot spot with `changes`, without coding and with either drain, and checks all that coding
/// promises. Gives the runs without and with `xor`.
#[track_caller]
fn assert_drained(changes: &str) -> [Value; 2] {
    assert_drained_with(changes, false)
}

/// If `victim_is_spared`, no pause holds it up even without coding.
#[track_caller]
fn assert_drained_with(changes: &str, victim_is_spared: bool) -> [Value; 2] {
    let all: [_; 3] = runs(&format!("hotspot --sim {changes} --vary coding.drain=off,xor,segment"));
    all.iter().for_each(assert_lossless);
    let [off, both @ ..] = all.each_ref().map(hot_spot_figures);
    for (coded, run) in both.into_iter().zip(&all[1..]) {
        let context = format!("{changes} {}: {off:?} against {coded:?}", run["varied"]);
        assert!(victim_is_spared || coded[0] * 10.0 <= off[0], "victim's p99 with {context}");
        assert!(!victim_is_spared || off[0].max(coded[0]) < 400e3, "victim's p99 with {context}");
        assert!(coded[1] >= off[1] * 1.45, "heavy flows with {context}");
        assert!(off[2] > 0.0 && coded[2] <= off[2] * 0.05, "pauses with {context}");
        assert_within_budget(run);
    }
    let [off, xor, _] = all;
    [off, xor]
}

#[track_caller]
fn assert_within_budget(run: &Value) {
    let budget: Time = run["scenario"]["coding"]["budget"].as_str().unwrap().parse().unwrap();
    let added = number(run, "fabric.coding.added_delay_ns.p99");
    assert!(added <= budget.as_nanos() as f64, "{}: {added} for {budget}", run["varied"]);
}

/// `--set`s that move west, east and the victim to these hosts, in a run of one second.
fn moved(pairs: [(usize, usize); 3]) -> String {
    let set = |(name, (from, to))| {
        format!("--set traffic.{name}.from=h{from} --set traffic.{name}.to=h{to} ")
    };
    ["west", "east", "victim"].into_iter().zip(pairs).map(set).collect::<String>()
        + "--set duration=1s"
}

#[test]
fn xor_drains_the_hot_spot_over_the_faces_beside_it() {
    let [off, xor] = assert_drained("");
    assert_eq!(
        number(&off, "fabric.coded_packets") + number(link(&off, "r6", "r7"), "packets"),
        0.0
    );
    let around: f64 = [("r2", "r1"), ("r3", "r8"), ("r2", "r22")]
        .map(|(a, b)| number(link(&xor, a, b), "packets"))
        .iter()
        .sum();
    let [coded, recovery, decoded] = ["coded", "recovery", "decoded"]
        .map(|kind| number(&xor, &format!("fabric.{kind}_packets")));
    assert!(
        coded > 1000.0 && around == recovery && decoded == coded + recovery,
        "{}",
        xor["fabric"]
    );
}

#[test]
fn the_demo_shows_every_mechanism() {
    let folder = tempfile::tempdir().unwrap();
    let demo = format!("demo --sim --out {}", folder.path().display());
    let ended = xorfabric(&demo).with_code(0);
    assert!(!ended.stderr.contains("warning"), "{}", ended.stderr);
    insta::assert_snapshot!(ended.stdout);
}

#[test]
fn it_works_wherever_the_hot_link_is_on_the_torus() {
    // All shifts of the pattern, and in turn its mirror images, so that every wrap-around is hit.
    for shift in 0..25 {
        let mirrored = |flip: bool, v: usize| if flip { 5 - v } else { v };
        let at = |x, y| {
            (mirrored(shift % 2 == 1, x) + shift) % 5
                + (mirrored(shift % 3 == 1, y) + shift / 5) % 5 * 5
        };
        // If west's first link is the dateline, it goes on by another lane than the victim.
        let spared = (at(0, 0) % 5).abs_diff(at(1, 0) % 5) == 4;
        assert_drained_with(
            &moved([(at(0, 0), at(2, 1)), (at(3, 0), at(2, 2)), (at(1, 0), at(3, 0))]),
            spared,
        );
    }
}

#[test]
fn it_works_on_a_mesh_in_three_dimensions_and_at_other_speeds() {
    assert_drained("--set topology.kind=mesh --set duration=1s");
    assert_drained("--set topology.dims=[5,5,3] --set duration=1s");
    for (gbit, delay, duration) in [(10, "1us", "10ms"), (400, "100ns", "250us")] {
        let rates = [("west", 700), ("east", 700), ("victim", 20)]
            .map(|(n, share)| format!("--set traffic.{n}.rate={}M", gbit * share));
        let times =
            format!("--set topology.delay={delay} --set duration={duration} --set warmup=75us");
        assert_drained(&format!("--set topology.rate={gbit}G {times} {}", rates.join(" ")));
    }
}

#[test]
fn it_works_on_a_fat_tree() {
    // The victim shares west's adapter. The seed decides whether ECMP lets the heavy flows collide.
    let flows = format!(
        "--set topology.kind=fat-tree --set topology.k=4 --set routing.algorithm=ecmp {}",
        moved([(0, 4), (1, 6), (0, 2)])
    );
    let collides = |seed: &usize| {
        let [off] = runs(&format!("hotspot --sim {flows} --set seed={seed}"));
        number(&off, "fabric.pause_frames") > 0.0
    };
    let seeds: Vec<_> = (1..=8).filter(collides).collect();
    assert!(seeds.len() >= 2, "{seeds:?}");
    for seed in seeds {
        // Up to three links in a row start to drain one after another, which takes some pauses. None follow later.
        let pauses = |duration| {
            let [run] = runs(&format!(
                "hotspot --sim {flows} --set seed={seed} --set coding.drain=segment --set duration={duration}"
            ));
            number(&run, "fabric.pause_frames")
        };
        assert_eq!(pauses("500ms"), pauses("2s"));
        assert_drained(&format!("{flows} --set seed={seed} --set duration=2s"));
    }
}

#[test]
fn it_works_with_unequal_sizes_and_random_arrivals() {
    for (west, east) in [(1500, 400), (333, 1500), (1001, 700)] {
        assert_drained(&format!(
            "--set duration=1s --set traffic.west.size={west} --set traffic.east.size={east}"
        ));
    }
    let poisson = "--set traffic.west.arrivals=poisson --set traffic.east.arrivals=poisson";
    assert_drained(&format!(
        "{poisson} --set traffic.west.size=900 --set traffic.west.rate=72M --set traffic.east.rate=72M"
    ));
}

#[test]
fn detour_is_the_same_experiment_without_the_xor() {
    let [xor, detour] = runs("hotspot --sim --set duration=1s --vary coding.drain=xor,detour");
    assert_eq!((&xor["traffic"], &xor["links"]), (&detour["traffic"], &detour["links"]));
    assert_eq!(number(&detour, "fabric.coded_packets"), 0.0);
}

#[test]
fn without_congestion_nothing_is_coded() {
    let both: [_; 2] = runs(
        "hotspot --sim --vary coding.drain=xor,segment --set traffic.west.rate=20M --set duration=1s",
    );
    for run in both {
        assert!(run["links"].as_array().unwrap().iter().all(|link| link["control_frames"] == 0));
        assert_eq!(number(&run, "fabric.recovery_packets"), 0.0);
    }
}

#[test]
fn segments_shrink_with_the_budget_and_keep_within_it() {
    let all: [_; 6] = runs(
        "hotspot --sim --set duration=1s --set coding.drain=segment --vary coding.budget=300us,400us,600us,1ms,2ms,4ms",
    );
    let sizes = all.each_ref().map(|run| number(run, "fabric.coding.group_packets.mean"));
    assert!(sizes.is_sorted_by(|a, b| a < b) && sizes[0] < 3.0 && sizes[5] > 8.0, "{sizes:?}");
    // With the limit out of the way, it is the paths that size them.
    let unlimited: [_; 3] = runs(
        "hotspot --sim --set duration=1s --set coding={drain='segment',group=32} --vary coding.budget=300us,500us,1600us",
    );
    let sizes = unlimited.each_ref().map(|run| number(run, "fabric.coding.group_packets.mean"));
    assert!(sizes.is_sorted_by(|a, b| a * 1.2 < *b), "{sizes:?}");
    for run in all.iter().chain(&unlimited) {
        assert_lossless(run);
        assert_within_budget(run);
        assert!(hot_spot_figures(run)[1] > 139e6, "{}", run["varied"]);
    }
}

#[test]
fn busy_decoding_paths_cost_their_own_traffic_nothing() {
    let [off, coded @ ..] = runs::<3>("hotspot-busy --sim --vary coding.drain=off,xor,segment");
    for run in &coded {
        assert_lossless(run);
        assert_within_budget(run);
        for (name, gain) in [("west", 1.45), ("east", 1.45), ("cross-a", 0.99), ("cross-b", 0.99)] {
            let [off, coded] =
                [&off, run].map(|run| number(&run["traffic"][name], "throughput_bps"));
            assert!(coded >= gain * off, "{name}: {off} against {coded}");
        }
    }
}

#[test]
fn in_a_last_hop_incast_no_figure_gets_worse_and_the_result_says_why_nothing_was_coded() {
    let torus = "--set topology={kind='torus',dims=[4,4]}";
    for changes in ["", "--set seed=2", torus] {
        let [off, coded @ ..] = runs::<3>(&format!(
            "incast --sim --set duration=1s {changes} --vary coding.drain=off,xor,segment"
        ));
        for run in &coded {
            assert_lossless(run);
            let latencies = ["burst", "probe"].map(|name| {
                ["mean", "p50", "p99", "max"].map(|of| format!("traffic.{name}.latency_ns.{of}"))
            });
            let others = ["fabric.pause_frames", "fabric.peak_queue_bytes"];
            for figure in latencies.iter().flatten().map(String::as_str).chain(others) {
                assert!(number(run, figure) <= 1.05 * number(&off, figure), "{changes} {figure}");
            }
            assert!(total(run, "throughput_bps") >= 0.95 * total(&off, "throughput_bps"));
            assert!(number(run, "fabric.coding.declined.last_hop") > 1000.0);
            assert!(number(link(run, "r0", "h0"), "encoder.declined.no_path") > 0.0);
        }
    }
}

#[test]
fn coding_stops_where_the_backlog_has_its_root_further_on() {
    let slow = "--set topology.link=[{ends=['r7','h7'],rate='20M'}]";
    let [run] = runs(&format!(
        "hotspot --sim --set duration=1s --set warmup=0s --set coding.drain=xor {slow}"
    ));
    assert_lossless(&run);
    let hot = |field: &str| number(link(&run, "r2", "r7"), &format!("encoder.{field}"));
    // Only what rides past r7 is still coded, and that takes less of its buffer so.
    let decoded_there = hot("group_packets.samples") - hot("far_groups");
    assert!(hot("declined.backed_up") > 10.0 * decoded_there.max(10.0));
}

#[test]
fn acknowledgements_take_little_of_the_link_back() {
    let small = "--set traffic.west.size=128 --set traffic.east.size=128 --set traffic.west.rate=45M --set traffic.east.rate=45M";
    let [run] = runs(&format!("hotspot --sim {small} --set duration=1s --set coding.drain=xor"));
    assert!(number(&run, "fabric.recovery_packets") > 20_000.0);
    // One has 114 bytes on the wire, and two spans are in use.
    assert!(number(link(&run, "r7", "r2"), "control_frames") * 114.0 * 8.0 < 2.0 * 0.036 * 100e6);
}

#[test]
fn what_waits_in_a_decoder_is_reported() {
    let [run] = runs("hotspot --sim --set duration=1s --set coding.drain=xor");
    // A decoding path has two links more than the hot one, and a group takes turns on two paths.
    let wait = number(link(&run, "r2", "r7"), "decoder.added_delay_ns.p50");
    assert!((2.0 * 140e3..4.0 * 140e3).contains(&wait), "{wait}");
    assert!(number(&run, "fabric.peak_decoder_bytes") >= 3.0 * 1500.0);
    assert_eq!(number(link(&run, "r7", "r2"), "decoder.held_bytes.max"), 0.0);
}

#[test]
fn a_decoder_that_must_hold_more_than_xoff_does_not_pause_its_link() {
    let [off, xor] = runs("hotspot --sim --set topology.delay=4ms --vary coding.drain=off,xor");
    assert_lossless(&xor);
    assert!(number(&xor, "fabric.peak_decoder_bytes") > 96e3);
    // The first burst, which built up while the paths were probed, may still cause a pause.
    assert!(number(link(&xor, "r2", "r7"), "paused_ns") < 0.01 * number(&xor, "fabric.elapsed_ns"));
    assert!(hot_spot_figures(&xor)[1] > 1.45 * hot_spot_figures(&off)[1]);
}

#[test]
fn a_whole_torus_in_overload_stays_lossless() {
    let all = "traffic=[{name='a',pattern='uniform',load=0.9,arrivals='poisson'},{name='b',class=1,pattern='tornado',load=0.6,size=300}]";
    let tight = "--set flow_control.xoff=12kB --set flow_control.xon=6kB --set adapter.buffer=30kB";
    let overloaded: [_; 6] = runs(&format!(
        "hotspot --sim --set {all} {tight} --set duration=100ms --set warmup=0s --set coding.drain=xor --set coding.greedy=true --vary coding.group=2,4,8 --vary coding.protect=false,true"
    ));
    for run in overloaded {
        assert_lossless(&run);
        assert!(
            number(&run, "fabric.coded_packets") > 0.0 && number(&run, "fabric.pause_frames") > 0.0
        );
    }
}

#[test]
fn on_lossy_links_order_holds_and_every_loss_has_a_reason() {
    let hot_link = "topology.link=[{ends=['r2','r7'],loss=0.05,loss_control=true,jitter='300us'}]";
    let lossy: [_; 4] = runs(&format!(
        "hotspot --sim --set duration=1s --set topology.loss=0.02 --set {hot_link} --vary flow_control.kind=pfc,none --vary coding.drain=xor,detour"
    ));
    for run in lossy {
        let drops = ["link_loss", "undecodable", "buffer_full"]
            .map(|reason| number(&run["fabric"]["drops"], reason));
        // A spare piece makes up for some drops.
        let restored = drops.iter().sum::<f64>() - total(&run, "lost");
        assert!(
            if run["varied"]["coding.drain"] == "xor" { restored > 0.0 } else { restored == 0.0 },
            "{}",
            run["fabric"]
        );
        assert_eq!(
            ["corrupt", "duplicated", "reordered", "stuck"].map(|harm| total(&run, harm)),
            [0.0; 4]
        );
        assert!(number(&run, "fabric.recovery_packets") > 500.0);
    }
}

#[test]
fn a_spare_recovery_packet_is_what_makes_the_xor_better_than_a_detour() {
    let [_, clean] = assert_drained("--set coding.protect=true --set duration=1s");
    assert_eq!(clean["fabric"]["recovery_packets"], clean["fabric"]["decoded_packets"]);

    // The last link of each decoding path, which no flow takes by itself.
    let lossy =
        ["r6", "r8", "r12"].map(|from| format!("{{ends=['{from}','r7'],loss=0.01}}")).join(",");
    let hot = format!(
        "hotspot --sim --set topology.link=[{lossy}] --set traffic.east.to=h7 --set topology.host_rate=200M"
    );
    let [xor, detour] =
        runs(&format!("{hot} --set coding.protect=true --vary coding.drain=xor,detour"));
    assert!(
        total(&xor, "lost") * 5.0 <= total(&detour, "lost") && total(&detour, "lost") > 50.0,
        "{}",
        xor["traffic"]
    );
    assert_eq!(
        ["corrupt", "duplicated", "reordered", "stuck", "refused"].map(|harm| total(&xor, harm)),
        [0.0; 5]
    );
}

#[test]
fn a_dead_decoding_path_is_never_given_a_packet() {
    assert!(
        runs::<1>(
            "hotspot --sim --set coding.drain=xor --set topology.link=[{ends=['r6','r7'],loss=1}]"
        )
        .iter()
        .all(|run| {
            total(run, "offered") == total(run, "delivered")
                && number(run, "fabric.drops.control_loss") > 0.0
        })
    );
}

/// The latency of a bystander inside the congestion tree does change, either way: see `docs/coding.md`.
#[test]
fn bystanders_keep_their_throughput_in_a_last_hop_incast_and_it_keeps_its_latency() {
    let bystander = |(from, to)| {
        format!(
            "[[traffic]]\nname = 'by{from}'\nfrom = 'h{from}'\nto = 'h{to}'\nrate = '20M'\n\
             arrivals = 'poisson'\n"
        )
    };
    let bystanders = [(5, 2), (7, 11), (15, 3), (2, 5)].map(bystander).concat();
    let (_folder, file) = scenario(&(xorfabric("examples incast").stdout + &bystanders));
    let [off, coded @ ..] = runs::<3>(&format!("{file} --sim --vary coding.drain=off,xor,segment"));
    for run in &coded {
        assert_lossless(run);
        let ratio = |figure: &str| number(run, figure) / number(&off, figure);
        assert!(ratio("traffic.burst.latency_ns.p99") <= 1.05, "{}", run["varied"]);
        for name in off["traffic"].as_object().unwrap().keys() {
            assert!(ratio(&format!("traffic.{name}.throughput_bps")) >= 0.95, "{name}");
        }
    }
}

/// Two hot links in a row, each with one decoding path, and 120 Mbit/s to cross them.
fn triangles(changes: &str) -> (tempfile::TempDir, String) {
    let links =
        ["r0 r1", "r0 r2", "r2 r1", "r1 r3", "r1 r4", "r4 r3", "h0 r0", "h1 r0", "h2 r3", "h3 r3"];
    let links = links.map(|ends| format!("{{ends=['{}']}}", ends.replace(' ', "','"))).join(",");
    let traffic = [0, 1].map(|n| {
        format!("{{name='t{n}',from='h{n}',to='h{}',rate='60M',arrivals='poisson'}}", n + 2)
    });
    crate::scenario(&format!(
        "duration='1s'\ntopology.kind='custom'\ntopology.link=[{links}]\ntraffic=[{}]\n{changes}",
        traffic.join(",")
    ))
}

#[test]
fn segments_fit_a_small_buffer() {
    let (_folder, file) = triangles("coding.drain='segment'");
    for run in runs::<3>(&format!("{file} --sim --vary flow_control.xoff=8kB,12kB,24kB")) {
        assert!(total(&run, "throughput_bps") > 115e6, "{}", run["varied"]);
    }
}

#[test]
fn a_generous_budget_does_not_delay_the_news_of_a_loss() {
    let (_folder, file) = triangles("coding.drain='xor'\ntopology.loss=0.01");
    let [run] = runs(&format!("{file} --sim --set coding.budget=10s"));
    assert!(
        number(&run, "traffic.t0.latency_ns.p99") < 20e6 && total(&run, "throughput_bps") > 110e6
    );
}

#[test]
fn bound_covers_drained_links_in_a_row_or_gives_no_figure() {
    let (_folder, file) = triangles("coding.drain='xor'");
    let bound = |changes: &str| {
        let result = crate::support::xorfabric(&format!("bound {file} --json {changes}"));
        result.with_code(0).json()["traffic"]["t0"].take()
    };
    let ([run], predicted) = (runs(&format!("{file} --sim")), bound(""));
    assert!(number(&predicted, "p99_ns") > number(&run, "traffic.t0.latency_ns.p99"));
    assert!(predicted["mean_ns"].is_null() && predicted["reason"].is_string(), "{predicted}");
    for tight in ["coding.budget=600us", "coding.protect=true", "flow_control.xoff=12kB"] {
        assert!(bound(&format!("--set {tight}"))["p99_ns"].is_null(), "{tight}");
    }
}
