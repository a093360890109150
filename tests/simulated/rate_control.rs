//! Rate control: CMDPD and its baselines.

use serde_json::Value;

use crate::support::{assert_lossless, number, runs, total, xorfabric};
use crate::{link, scenario};

const ALL: &str = "--vary rate_control.algorithm=cmdpd,dcqcn,hpcc,timely,dctcp";

#[test]
fn each_algorithm_frees_the_background_from_a_hot_spot() {
    let [none] = runs("tree-saturation --sim");
    let all: [_; 5] = runs(&format!("tree-saturation --sim {ALL}"));
    let ratio = |run, path| number(run, path) / number(&none, path);
    for run in &all {
        assert_lossless(run);
        assert!(ratio(run, "traffic.background.throughput_bps") > 1.3, "{}", run["varied"]);
    }
    // An eighth of the background is for h0.
    let [hot, background] =
        ["hot", "background"].map(|name| number(&all[0]["traffic"][name], "throughput_bps"));
    assert!(ratio(&all[0], "fabric.pause_frames") < 0.05 && hot + background / 8.0 > 9e9);
}

#[test]
fn cmdpd_needs_no_common_clock() {
    let [same, offset] = runs(
        "tree-saturation --sim --set rate_control.algorithm=cmdpd --vary adapter.clock_offset=0s,1000000s",
    );
    assert_eq!((&same["traffic"], &same["links"]), (&offset["traffic"], &offset["links"]));
}

#[test]
fn cmdpd_costs_spread_out_traffic_at_most_3_percent() {
    let dragonfly = "kind='dragonfly',routers_per_group=4,global_links=2";
    for (seed, (topology, pattern, load)) in (1..).zip([
        ("kind='fat-tree',k=6", "shift", 0.6),
        ("kind='torus',dims=[4,4]", "uniform", 1.0),
        (dragonfly, "uniform", 0.8),
        (dragonfly, "shift", 0.6),
    ]) {
        let [none, cmdpd] = runs(&format!(
            "tree-saturation --sim --set topology={{{topology},rate='10G',delay='1us'}} --set seed={seed} \
             --set traffic=[{{name='t',pattern='{pattern}',load={load},arrivals='poisson'}}] \
             --set duration=3ms --set warmup=1ms --set drain_timeout=1us --vary rate_control.algorithm=none,cmdpd"
        ));
        let ratio = total(&cmdpd, "throughput_bps") / total(&none, "throughput_bps");
        assert!(ratio > 0.97, "{topology} {pattern}: {ratio}");
    }
}

#[test]
fn cmdpd_frees_a_busy_fat_tree_and_dragonfly_from_their_hot_spots() {
    for (name, seed) in [("busy-fat-tree", 2), ("busy-fat-tree", 3), ("busy-dragonfly", 2)] {
        let [none, cmdpd] = runs(&format!(
            "{name} --sim --set seed={seed} --set duration=8ms --set warmup=4ms --set drain_timeout=1us \
             --vary rate_control.algorithm=none,cmdpd"
        ));
        let ratio = total(&cmdpd, "throughput_bps") / total(&none, "throughput_bps");
        assert!(ratio > 1.12, "{name} {seed}: {ratio}");
    }
}

#[test]
fn hpcc_s_telemetry_takes_42_bytes_unless_int_is_asked_for() {
    let [compact, full] = runs(
        "tree-saturation --sim --set traffic=[{name='t',from='h15',to='h0',size=1046,flows.size='100kB'}] \
         --set warmup=0s --set rate_control.algorithm=hpcc --vary telemetry.int=false,true",
    );
    let added = |run| {
        let last = link(run, "r0", "h0");
        number(last, "bytes") / number(last, "packets") - 1046.0 - 18.0
    };
    assert_eq!([added(&compact), added(&full)], [42.0, 24.0 + 5.0 * 24.0]);
}

/// Four `hosts` join in sending to h0, one in each `step` of microseconds. The last three stop after `leave` steps.
fn joining(
    hosts: [u8; 4],
    topology: &str,
    step: u64,
    [leave, warmup, duration]: [u64; 3],
) -> [Value; 5] {
    let flow = |(n, host): (u64, u8)| {
        let stop = step * if n == 0 { duration } else { leave };
        format!(
            "{{name='f{n}',from='h{host}',to='h0',load=0.97,start='{}us',stop='{stop}us'}}",
            n * step
        )
    };
    let (_folder, file) = scenario(&format!(
        "duration='{}us'\nwarmup='{}us'\ndrain_timeout='1us'\nadapter.buffer='60kB'\ntopology={{{topology}}}\ntraffic=[{}]",
        duration * step,
        warmup * step,
        (0..).zip(hosts).map(flow).collect::<Vec<_>>().join(",")
    ));
    runs(&format!("{file} --sim {ALL}"))
}

/// The share of a link of this `rate` that the packets for h0 took, with all their headers.
fn busy(run: &Value, rate: f64) -> f64 {
    let last = link(run, "r0", "h0");
    total(run, "throughput_bps") / 1500.0 * (number(last, "bytes") / number(last, "packets") + 24.0)
        / rate
}

/// For each of `ALL`: the least fairness of four flows, and the least share of the link that they keep busy, before and
/// after three leave. The baselines have the steps of HPCC's simulator. With those, HPCC favours some paths, TIMELY has
/// no fair point (Zhu et al., 2016), and DCQCN takes hundreds of timers to fill a link that others have left.
const SHARES: [[f64; 3]; 5] =
    [[0.95, 0.85, 0.85], [0.9, 0.85, 0.2], [0.85, 0.85, 0.85], [0.5, 0.8, 0.85], [0.9, 0.85, 0.85]];

fn assert_shared(hosts: [u8; 4], topology: &str, rate: f64, step: u64) {
    for (run, [fair, full, _]) in joining(hosts, topology, step, [6, 4, 6]).into_iter().zip(SHARES)
    {
        let (fairness, busy) = (number(&run, "fairness"), busy(&run, rate));
        assert!(fairness > fair && busy > full, "{}: {fairness} {busy}", run["varied"]);
        if run["varied"]["rate_control.algorithm"] == "hpcc" {
            assert!((0.93..0.985).contains(&busy), "{busy}");
            assert!(number(link(&run, "r0", "h0"), "queue_bytes.mean") < 3000.0);
        }
    }
    for (run, [.., full]) in joining(hosts, topology, step, [4, 6, 7]).into_iter().zip(SHARES) {
        assert!(busy(&run, rate) > full, "{}: {}", run["varied"], busy(&run, rate));
    }
}

#[test]
fn flows_that_join_and_leave_share_a_link_however_far_they_come() {
    assert_shared([1, 2, 8, 12], "kind='fat-tree',k=4,rate='10G',delay='1us'", 10e9, 4000);
    assert_shared([1, 2, 4, 8], "kind='fat-tree',k=4", 100e6, 200_000);
}

#[test]
fn the_defaults_hold_from_10_megabits_to_400_gigabits() {
    let star = "kind='mesh',dims=[2],hosts_per_router=5";
    assert_shared([1, 5, 6, 7], &format!("{star},rate='10G',delay='1us'"), 10e9, 3000);
    assert_shared([5, 6, 7, 8], &format!("{star},rate='10M'"), 10e6, 2_000_000);
    assert_shared([5, 6, 7, 8], &format!("{star},rate='400G',delay='250ns'"), 400e9, 500);
}

#[test]
fn a_lone_flow_is_hardly_slowed() {
    let lone =
        "--set traffic=[{name='t',from='h15',to='h0',load=0.8}] --set duration=3ms --set warmup=0s";
    for run in runs::<5>(&format!("tree-saturation --sim {lone} {ALL}")) {
        assert!(
            number(&run, "traffic.t.latency_ns.max") < 30e3,
            "{}: {}",
            run["varied"],
            run["traffic"]
        );
    }
}

#[test]
fn neither_loss_nor_an_outage_stalls_a_source() {
    let harm = "--set topology.loss=0.1 --set topology.delay=1us --set duration=300ms --set warmup=200ms \
        --set traffic=[{name='t',from='h15',to='h0',load=0.3}] \
        --set fault=[{link=['r0','h0'],action='blackhole',at='50ms'},{link=['r0','h0'],action='up',at='100ms'}]";
    for run in runs::<5>(&format!("incast --sim {harm} {ALL}")) {
        assert!(
            total(&run, "throughput_bps") > 18e6 && total(&run, "stuck") == 0.0,
            "{}",
            run["varied"]
        );
    }
}

#[test]
fn it_works_beside_repair_coding_and_f_pfc() {
    let hot_spot = format!("hotspot --sim --set duration=300ms --set warmup=100ms {ALL}");
    let alone = runs::<5>(&hot_spot).map(|run| total(&run, "throughput_bps"));
    assert!(alone.iter().all(|&bps| bps > 80e6), "{alone:?}");
    for other in [
        "repair.segment=dynamic",
        "coding.drain=xor",
        "coding.drain=segment",
        "flow_control.kind=f-pfc",
    ] {
        for (run, alone) in runs::<5>(&format!("{hot_spot} --set {other}")).iter().zip(alone) {
            assert_lossless(run);
            assert!(total(run, "throughput_bps") > 0.95 * alone, "{other} {}", run["varied"]);
        }
    }
}

#[test]
fn feedback_that_is_coded_overtakes_no_piece() {
    let coded = "tree-saturation --sim --set duration=4ms --set warmup=0s --set rate_control.algorithm=timely --set coding.greedy=true";
    for run in runs::<2>(&format!("{coded} --vary coding.drain=xor,segment")) {
        assert_lossless(&run);
        assert!(number(&run, "fabric.recovery_packets") > 0.0);
    }
}

#[test]
fn a_packet_that_just_fits_a_narrow_link_still_does() {
    let narrow = "--set topology.link=[{ends=['r1','r2'],mtu=1400}] --set traffic=[{name='t',from='h0',to='h2',rate='5M',size=1400}]";
    let [fits, too_long] = runs(&format!(
        "hotspot --sim {narrow} --set duration=50ms --set warmup=0s --set rate_control.algorithm=hpcc --vary traffic.t.size=1400,1401"
    ));
    assert_lossless(&fits);
    assert_eq!(number(&too_long, "fabric.drops.mtu"), total(&too_long, "offered"));
}

#[test]
fn packets_that_are_cut_off_by_the_drain_are_stuck_and_not_lost() {
    for run in runs::<5>(&format!(
        "tree-saturation --sim --set duration=1ms --set warmup=0s --set drain_timeout=1us {ALL}"
    )) {
        assert!(total(&run, "stuck") > 0.0 && total(&run, "lost") == 0.0, "{}", run["varied"]);
    }
}

#[test]
fn only_packets_that_take_part_in_ecn_are_marked() {
    let [plain, dcqcn] = runs(
        "tree-saturation --sim --set ecn.marking=true --set duration=6ms --vary rate_control.algorithm=none,dcqcn",
    );
    assert!(
        number(&plain, "fabric.marked_packets") == 0.0
            && number(&dcqcn, "fabric.marked_packets") > 0.0
    );
}

#[test]
fn settings_take_effect_and_bad_ones_say_what_is_allowed() {
    let [tight, loose] = runs(
        "tree-saturation --sim --set rate_control.algorithm=cmdpd --set duration=8ms --set rate_control.cmdpd.target_scaling=0s --vary rate_control.cmdpd.target=4us,40us",
    );
    let queue = |run| number(link(run, "r0", "h0"), "queue_bytes.mean");
    assert!(queue(&tight) * 2.0 < queue(&loose));
    for (setting, remedy) in [
        ("rate_control.algorithm=dcqnc", "did you mean `dcqcn`"),
        ("rate_control.hpcc.eta=1.5", "give 0.01 to 1"),
        ("rate_control.dcqcn.g=nan", "give 0.0001 to 1"),
        ("rate_control.dcqcn.timer=0s", "give 1ns to"),
        ("rate_control.timely.min_rate=1T", "give 1bit to"),
        ("rate_control.timely.lwo=1us", "`low`"),
        ("rate_control.round_trip=0s", "more than 0"),
        ("ecn={marking=true,min='9kB',max='3kB'}", "lower `min`"),
        ("ecn.probability=2", "give 0 to 1"),
        ("flow_control.watchdog=1ns", "give at least"),
        ("flow_control.watchdog=on", "`off`, or a time"),
        ("flow_control.alpha=0", "give 0.01 to 64"),
        ("flow_control.reserve=1MB", "a lane's part"),
        ("flow_control.f_pfc.round_trips=0", "give 2 to"),
    ] {
        let stderr =
            xorfabric(&format!("check buffer-sharing --set {setting}")).with_code(2).stderr;
        assert!(stderr.contains(remedy), "{setting}: {stderr}");
    }
}

#[test]
fn a_setting_without_effect_gets_a_warning() {
    for (settings, warning) in [
        ("rate_control.algorithm=dcqcn --set ecn.marking=false", "never hears"),
        ("rate_control.hpcc.eta=0.9", "`[rate_control.hpcc]` has no effect"),
        ("ecn.min=3kB", "`[ecn]` has no effect"),
        ("flow_control.alpha=8", "alpha has no effect"),
        ("ecn={marking=true,min='3kB',by_rate=[{rate='10G',min='9kB'}]}", "ecn.max have no effect"),
        ("rate_control.algorithm=dctcp --set ecn.probability=0", "ecn.probability has no effect"),
        ("flow_control.f_pfc.target=9kB", "f_pfc has no effect"),
        ("flow_control={kind='none',watchdog='1s'}", "watchdog has no effect"),
        ("flow_control={kind='credit',xon='3kB'}", "xon has no effect"),
    ] {
        let stderr =
            xorfabric(&format!("check tree-saturation --set {settings}")).with_code(0).stderr;
        assert!(stderr.contains(warning), "{settings}: {stderr}");
    }
}

#[test]
fn a_backlog_for_a_dead_host_leaves_as_soon_in_short_packets_as_in_long_ones() {
    let (_folder, file) = crate::scenario(
        "duration = '10ms'
        drain_timeout = '1000s'
        topology = { kind = 'mesh', dims = [2] }
        fault = [{ link = ['r1', 'h1'], at = '1us' }]
        traffic = [{ name = 'a', from = 'h0', to = 'h1', load = 0.5 }]",
    );
    for algorithm in ["cmdpd", "hpcc", "dctcp"] {
        let [long, short] = runs(&format!(
            "{file} --sim --set rate_control.algorithm={algorithm} --vary traffic.a.size=1500,150"
        ));
        assert_eq!(number(&short, "traffic.a.stuck"), 0.0);
        let ratio = number(&short, "fabric.elapsed_ns") / number(&long, "fabric.elapsed_ns");
        assert!(ratio < 3.0, "{algorithm}: {ratio}");
    }
}
