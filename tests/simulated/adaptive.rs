//! With their defaults, the adaptive algorithms carry what dimension order does, and deliver in order.

use serde_json::Value;

use crate::support::{assert_drained, assert_lossless, number, runs, total};
use crate::{link, scenario};

const TORUS: &str = "duration = '1200us'\nwarmup = '400us'\nreport.followed = 0\n\
    topology = { kind = 'torus', dims = [8, 8], rate = '10G', delay = '100ns' }\n\
    traffic = [{ name = 'all', pattern = 'uniform', load = 0.3, arrivals = 'poisson' }]";
const ADAPTIVE: &str = "--vary routing.algorithm=odd-even,pfnf,adaptive";
const SMALL_CREDITS: &str = "{kind='credit',buffer='96kB',sharing='static'}";

#[test]
fn they_carry_what_dimension_order_carries_on_each_pattern() {
    let (_folder, file) = scenario(TORUS);
    // Each load is about the most that `dor` carries.
    let cases = [
        ("[8,8]", "tornado", 0.3),
        ("[8,8]", "bit-complement", 0.47),
        ("[6,4]", "uniform", 0.9),
        ("[5,7]", "tornado", 0.31),
        ("[4,8]", "bit-complement", 0.47),
        ("[9]", "uniform", 0.7),
        ("[4,4]", "neighbor", 0.95),
    ];
    for (seed, (dims, pattern, load)) in (1..).zip(cases) {
        for flow_control in ["{kind='pfc'}", SMALL_CREDITS] {
            let [dor, others @ ..] = runs::<4>(&format!(
                "{file} --sim --set seed={seed} --set topology.dims={dims} --set flow_control={flow_control} \
                 --set traffic.all.pattern={pattern} --set traffic.all.load={load} \
                 --vary routing.algorithm=dor,odd-even,pfnf,adaptive"
            ));
            for run in others {
                assert_lossless(&run);
                let ratio = total(&run, "throughput_bps") / total(&dor, "throughput_bps");
                assert!(
                    ratio >= 0.95,
                    "{dims} {pattern} {flow_control} {}: {ratio}",
                    run["varied"]
                );
            }
        }
    }
}

#[test]
fn they_do_so_past_saturation_too_while_deep_buffers_are_still_filling() {
    let (_folder, file) = scenario(TORUS);
    let cases = [
        ("[7,5]", "tornado", 0.45, "credit"),
        ("[7,5]", "tornado", 0.35, "pfc"),
        ("[5,9]", "tornado", 0.27, "pfc"),
        ("[8,8]", "bit-complement", 0.7, "pfc"),
    ];
    for (seed, (dims, pattern, load, kind)) in (1..).zip(cases) {
        let [dor, others @ ..] = runs::<4>(&format!(
            "{file} --sim --set seed={seed} --set topology.dims={dims} --set flow_control.kind={kind} \
             --set duration=2ms --set warmup=700us --set traffic.all.pattern={pattern} \
             --set traffic.all.load={load} --vary routing.algorithm=dor,odd-even,pfnf,adaptive"
        ));
        for run in others {
            assert_lossless(&run);
            let ratio = total(&run, "throughput_bps") / total(&dor, "throughput_bps");
            assert!(ratio >= 0.95, "{dims} {pattern} {kind} {}: {ratio}", run["varied"]);
        }
    }
}

#[test]
fn serving_the_oldest_first_keeps_a_saturated_ring_from_collapsing() {
    let (_folder, file) = scenario(TORUS);
    let [fifo, oldest] = runs(&format!(
        "{file} --sim --set topology.dims=[7] --set duration=6ms --set warmup=3ms \
         --set routing={{algorithm='dor',granularity='packet'}} --set traffic.all.pattern=tornado \
         --set traffic.all.load=0.6 --vary routing.oldest_first=false,true"
    ));
    // Each link carries three flows, and framing takes 3% of it.
    let ceiling = 7.0 * 10e9 / 3.0 * 0.97;
    assert!(total(&fifo, "throughput_bps") < 0.7 * ceiling);
    assert!(total(&oldest, "throughput_bps") > 0.95 * ceiling);
}

#[test]
fn they_carry_half_a_link_of_transpose() {
    let (_folder, file) = scenario(TORUS);
    let transpose = "--set traffic.all.pattern=transpose --set traffic.all.load=0.5";
    for run in runs::<6>(&format!(
        "{file} --sim {transpose} {ADAPTIVE} --vary flow_control={{kind='pfc'}},{SMALL_CREDITS}"
    )) {
        assert_lossless(&run);
        assert!(total(&run, "throughput_bps") > 0.98 * 56.0 * 5e9, "{}", run["varied"]);
    }
}

#[test]
fn overload_reorders_nothing_and_flows_send_nothing_twice() {
    let (_folder, file) = scenario(&format!(
        "{}, {{ name = 'flows', pattern = 'permutation', flows = {{ size = '300kB' }} }}]",
        TORUS.strip_suffix(']').unwrap()
    ));
    let overload = "--set topology.dims=[5,4] --set traffic.all.load=1.2 --vary flow_control.kind=pfc,credit,f-pfc";
    for run in runs::<18>(&format!("{file} --sim {overload} {ADAPTIVE} --vary seed=1,2")) {
        assert_lossless(&run);
        assert_eq!(run["traffic"]["flows"]["flows"]["retransmitted"], 0, "{}", run["varied"]);
        assert!(number(&run, "fabric.peak_reorder_bytes") > 0.0);
    }
}

#[test]
fn the_reorder_buffer_is_bounded_and_can_be_switched_off() {
    let (_folder, file) = scenario(TORUS);
    let busy = format!(
        "{file} --sim --set routing.algorithm=pfnf --set traffic.all.pattern=transpose --set traffic.all.load=0.55"
    );
    let [small] = runs(&format!("{busy} --set routing.reorder_buffer=4kB"));
    let [off] = runs(&format!("{busy} --set routing.in_order=false"));
    for run in [&small, &off] {
        assert_drained(run);
        assert!(total(run, "reordered") > 0.0);
    }
    assert!((1.0..=4000.0).contains(&number(&small, "fabric.peak_reorder_bytes")));
    assert_eq!(off["fabric"]["peak_reorder_bytes"], 0);
}

#[test]
fn a_lost_packet_holds_the_others_up_only_briefly() {
    let (_folder, file) = scenario(TORUS);
    let light = format!(
        "{file} --sim --set routing.algorithm=adaptive --set topology.dims=[4,4] --set traffic.all.pattern=tornado"
    );
    let p99 = |run: &Value| number(run, "traffic.all.latency_ns.p99");
    let [clean, lossy] = runs(&format!("{light} --vary topology.loss=0,0.01"));
    let [cut] =
        runs(&format!("{light} --set fault=[{{link=['r0','r1'],action='blackhole',at='500us'}}]"));
    for run in [&lossy, &cut] {
        assert!(total(run, "lost") > 0.0 && total(run, "reordered") == 0.0);
        assert!(p99(run) < p99(&clean) + 60_000.0, "{} {}", p99(run), p99(&clean));
    }
}

#[test]
fn ecmp_by_packet_gives_each_packet_a_random_path() {
    let (_folder, file) = scenario(
        "duration = '10ms'\nrouting = { algorithm = 'ecmp', granularity = 'packet' }\n\
         topology = { kind = 'leaf-spine', leaves = 2, spines = 4, rate = '10G', delay = '1us', link = [{ ends = ['r0', 'r2'], delay = '20us' }] }\n\
         traffic = [{ name = 'one', from = 'h0', to = 'h1', load = 0.6 }]",
    );
    let [ordered, raw] = runs(&format!("{file} --sim --vary routing.in_order=true,false"));
    assert_lossless(&ordered);
    assert!(total(&raw, "reordered") > 0.0);
    for spine in ["r2", "r3", "r4", "r5"] {
        let share = number(link(&ordered, "r0", spine), "packets") / total(&ordered, "sent");
        assert!((0.22..0.28).contains(&share), "{spine}: {share}");
    }
}
