//! XOR coding against a hot spot.

use serde_json::Value;

use crate::link;
use crate::support::{assert_lossless, hot_spot_figures, number, runs, total, xorfabric};

/// Runs the hot spot with `changes`, without coding and with, and checks all that coding promises.
#[track_caller]
fn assert_drained(changes: &str) -> [Value; 2] {
    assert_drained_with(changes, false)
}

/// If `victim_is_spared`, no pause holds it up even without coding.
#[track_caller]
fn assert_drained_with(changes: &str, victim_is_spared: bool) -> [Value; 2] {
    let both = runs(&format!("hotspot --sim {changes} --vary coding.drain=off,xor"));
    both.iter().for_each(assert_lossless);
    let [off, xor] = both.each_ref().map(hot_spot_figures);
    let context = format!("{changes}: {off:?} against {xor:?}");
    assert!(victim_is_spared || xor[0] * 10.0 <= off[0], "victim's p99 with {context}");
    assert!(!victim_is_spared || off[0].max(xor[0]) < 400e3, "victim's p99 with {context}");
    assert!(xor[1] >= off[1] * 1.45, "heavy flows with {context}");
    assert!(off[2] > 0.0 && xor[2] <= off[2] * 0.05, "pauses with {context}");
    both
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
    let around: f64 = [("r6", "r7"), ("r8", "r7"), ("r12", "r7")]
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
fn the_demo_shows_all_four_mechanisms() {
    insta::assert_snapshot!(xorfabric("demo --sim").with_code(0).stdout);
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
    seeds.iter().for_each(|seed| _ = assert_drained(&format!("{flows} --set seed={seed}")));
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
    let [run] =
        runs("hotspot --sim --set coding.drain=xor --set traffic.west.rate=20M --set duration=1s");
    assert!(run["links"].as_array().unwrap().iter().all(|link| link["control_frames"] == 0));
    assert_eq!(number(&run, "fabric.recovery_packets"), 0.0);
}

#[test]
fn busy_decoding_paths_cost_their_own_traffic_nothing() {
    let [off, xor] = runs("hotspot-busy --sim --vary coding.drain=off,xor");
    assert_lossless(&xor);
    for name in ["west", "east", "cross-a", "cross-b"] {
        let [off, xor] = [&off, &xor].map(|run| number(&run["traffic"][name], "throughput_bps"));
        assert!(xor >= 0.99 * off, "{name}: {off} against {xor}");
    }
}

#[test]
fn coding_stops_where_the_backlog_has_its_root_further_on() {
    let [off, xor] = runs("incast --sim --vary coding.drain=off,xor");
    assert_lossless(&xor);
    for figure in ["traffic.burst.latency_ns.p99", "fabric.pause_frames"] {
        assert!(number(&xor, figure) <= 1.05 * number(&off, figure), "{figure}");
    }
    assert!(number(&xor, "fabric.coded_packets") < 0.1 * total(&xor, "delivered"));
}

#[test]
fn acknowledgements_take_little_of_the_link_back() {
    let small = "--set traffic.west.size=128 --set traffic.east.size=128 --set traffic.west.rate=45M --set traffic.east.rate=45M";
    let [run] = runs(&format!("hotspot --sim {small} --set duration=1s --set coding.drain=xor"));
    assert!(number(&run, "fabric.recovery_packets") > 20_000.0);
    // One has 105 bytes on the wire.
    assert!(number(link(&run, "r7", "r2"), "control_frames") * 105.0 * 8.0 < 0.035 * 100e6);
}

#[test]
fn what_waits_in_a_decoder_is_reported() {
    let [run] = runs("hotspot --sim --set duration=1s --set coding.drain=xor");
    // A decoding path has two links more than the hot one, and a group takes turns on two paths.
    let wait = number(link(&run, "r2", "r7"), "decoder.wait_ns.p50");
    assert!((2.0 * 140e3..4.0 * 140e3).contains(&wait), "{wait}");
    assert!(number(&run, "fabric.peak_decoder_bytes") >= 3.0 * 1500.0);
    assert_eq!(number(link(&run, "r7", "r2"), "decoder.held_bytes.max"), 0.0);
}

#[test]
fn a_decoder_that_must_hold_more_than_xoff_does_not_pause_its_link() {
    let [off, xor] = runs("hotspot --sim --set topology.delay=3ms --vary coding.drain=off,xor");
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
        "hotspot --sim --set {all} {tight} --set duration=100ms --set warmup=0s --set coding.drain=xor --vary coding.group=2,4,8 --vary coding.protect=false,true"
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
        assert_eq!(total(&run, "lost"), drops.iter().sum::<f64>(), "{}", run["fabric"]);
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
