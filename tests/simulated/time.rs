//! A simulation has no scale of time of its own, and paces exactly at any rate.

use serde_json::Value;
use xorfabric_proto::random::Rng;

use crate::support::{number, runs, total};
use crate::{case_count, scenario};

/// The factor between the two scales of a case.
const SLOWER: u64 = 1000;

/// A small overloaded fabric at 1 Gbit/s, with all rates divided and all times multiplied by `scale`.
///
/// Every frame takes whole nanoseconds at that rate, so the two scales differ only where a sender is paced.
fn scaled(case: u64, scale: u64) -> String {
    let mut rng = Rng::new(1, "scales", case);
    let mut one_of = |choices: &[&'static str]| choices[rng.below(choices.len() as u64) as usize];
    let shape = one_of(&[
        "kind = 'torus'\ndims = [4, 4]",
        "kind = 'fat-tree'\nk = 4",
        "kind = 'leaf-spine'\nleaves = 3\nspines = 2\nhosts_per_router = 4",
    ]);
    let time = |micros: u64| format!("'{}us'", micros * scale);
    let fault = match one_of(&["", "down", "blackhole", "pause-storm"]) {
        "" => String::new(),
        action => format!(
            "fault = [{{ link = ['h0', 'r0'], action = '{action}', at = {} }}, \
             {{ link = ['h0', 'r0'], action = 'up', at = {} }}]",
            time(2000),
            time(3500)
        ),
    };
    let link = one_of(&["", "loss = 0.02", "loss = 0.05, loss_control = true"]);
    format!(
        "seed = {case}\nduration = {}\ndrain_timeout = {}\n{fault}\n\
         routing.algorithm = '{}'\nflow_control = {{ kind = '{}', buffer = '60kB' }}\n\
         rate_control.algorithm = '{}'\ncoding.drain = '{}'\nrepair.segment = '{}'\n\
         traffic = [\n\
           {{ name = 'incast', from = ['h4', 'h5', 'h8', 'h9'], to = 'h0', load = 0.4, arrivals = 'poisson' }},\n\
           {{ name = 'steady', pattern = 'permutation', load = 0.2, size = 500 }},\n\
           {{ name = 'flows', from = ['h6', 'h10'], to = 'h1', flows = {{ size = '200kB' }} }},\n\
         ]\n\
         [topology]\n{shape}\nrate = {}\ndelay = {}\nlink = [{{ ends = ['h4', '{}'], {link} }}]\n",
        time(6000),
        time(500_000),
        one_of(&["auto", "adaptive"]),
        one_of(&["pfc", "credit", "f-pfc", "none"]),
        one_of(&["none", "none", "cmdpd", "dcqcn", "hpcc", "timely", "dctcp"]),
        one_of(&["off", "off", "xor", "segment"]),
        one_of(&["off", "off", "dynamic", "8"]),
        1_000_000_000 / scale,
        time(5),
        if shape.contains("torus") {
            "r4"
        } else if shape.contains("fat") {
            "r2"
        } else {
            "r1"
        },
    )
}

/// The figures of a run at this `scale`, as they would be at a scale of 1.
fn figures(run: &Value, scale: u64) -> Vec<(&'static str, f64)> {
    let time = |path| number(run, path) / scale as f64;
    vec![
        ("delivered", total(run, "delivered")),
        ("throughput", total(run, "throughput_bps") * scale as f64),
        ("hops", number(run, "fabric.packet_hops")),
        ("incast's latency", time("traffic.incast.latency_ns.mean")),
        ("steady's latency", time("traffic.steady.latency_ns.mean")),
        ("completion", time("traffic.flows.flows.completion_ns.mean")),
        ("end", time("fabric.elapsed_ns")),
    ]
}

#[test]
fn a_scenario_that_is_a_thousand_times_slower_gives_the_same_figures() {
    // Rounding to nanoseconds can swap two events, after which a congested fabric takes another course.
    // So either a case is the same, or it differs by chance, as often one way as the other.
    let mut logs = Vec::new();
    for case in 0..case_count(40) as u64 {
        let [quick, slow] = [1, SLOWER].map(|scale| {
            let (_folder, file) = scenario(&scaled(case, scale));
            let [run] = runs(&format!("{file} --sim"));
            figures(&run, scale)
        });
        let log =
            |(&(name, quick), &(_, slow)): (&(_, f64), &(_, f64))| (name, (quick / slow).ln());
        logs.push(Vec::from_iter(quick.iter().zip(&slow).map(log)));
    }
    let same = logs.iter().filter(|case| case.iter().all(|(_, log)| log.abs() < 1e-3)).count();
    assert!(same * 5 >= logs.len(), "only {same} cases are the same");
    for (index, &(name, _)) in logs[0].iter().enumerate() {
        let all = || logs.iter().map(|case| case[index].1);
        let bias = all().sum::<f64>() / logs.len() as f64;
        let worst = all().map(f64::abs).fold(0.0, f64::max);
        assert!(bias.abs() < 0.04 && worst < 1.0, "{name}: {bias} in the mean, {worst} at worst");
    }
}

#[test]
fn where_nothing_is_rounded_the_counts_are_exactly_the_same() {
    // Flows start together and send back to back, and every frame takes whole nanoseconds.
    let result = |scale: u64, flags: &str| {
        let (_folder, file) = scenario(&format!(
            "duration = '{}ms'\ndrain_timeout = '{scale}s'\nflow_control.buffer = '40kB'\n\
             traffic = [{{ name = 'in', from = ['h2', 'h5', 'h6', 'h11'], to = 'h0', flows = {{ size = '300kB' }} }}]\n\
             fault = [{{ link = ['r0', 'r1'], action = 'blackhole', at = '{scale}ms' }}]\n\
             topology = {{ kind = 'torus', dims = [4, 4], rate = {}, delay = '{}us', loss = 0.002 }}",
            20 * scale,
            1_000_000_000 / scale,
            3 * scale,
        ));
        let [run] = runs(&format!("{file} --sim {flags}"));
        let time = number(&run, "traffic.in.flows.completion_ns.max") / scale as f64;
        let counts = ["drops", "packet_hops", "pause_frames", "hello_frames", "credit_frames"];
        (time, counts.map(|count| run["fabric"][count].clone()))
    };
    for kind in ["pfc", "credit", "none"] {
        for more in ["routing.algorithm=auto", "routing.algorithm=pfnf", "repair.segment=4"] {
            let flags = format!("--set flow_control.kind={kind} --set {more}");
            let [(quick, counts), (slow, slow_counts)] =
                [1, SLOWER].map(|scale| result(scale, &flags));
            assert_eq!(counts, slow_counts, "{flags}");
            // A drain for new tables allows 2 ns for rounding each time that it looks.
            assert!((quick / slow - 1.0).abs() < 1e-4, "{flags}: {quick} and {slow}");
        }
    }
}

#[test]
fn a_lost_pause_costs_the_same_at_any_scale() {
    let dropped = [1, 4000].map(|scale: u64| {
        let text = format!(
            "duration = '{}us'\n\
             traffic = [{{ name = 'in', from = ['h1', 'h2', 'h3', 'h4'], to = 'h0', load = 0.9, arrivals = 'poisson' }}]\n\
             [topology]\nkind = 'mesh'\ndims = [1]\nhosts_per_router = 5\nrate = {}\ndelay = '{scale}us'\n\
             link = [{{ ends = ['h1', 'r0'], loss = 0.1, loss_control = true }}]",
            2000 * scale,
            400_000_000_000 / scale,
        );
        let (_folder, file) = scenario(&text);
        let all = runs::<4>(&format!("{file} --sim --vary seed=1,2,3,4"));
        all.iter().map(|run| number(run, "fabric.drops.buffer_full")).sum::<f64>()
    });
    assert!(dropped[0] > 50.0 && (0.5..2.0).contains(&(dropped[0] / dropped[1])), "{dropped:?}");
}

#[test]
fn pacing_is_exact_at_any_rate_and_size() {
    // TIMELY with these thresholds stays at its least rate.
    let pinned = "rate_control = { algorithm = 'timely', timely = { low = '1ns', high = '2ns', increase = '1M' } }";
    let (_folder, file) = scenario(&format!(
        "duration = '60us'\nwarmup = '20us'\n{pinned}\nreport.followed = 0\n\
         topology = {{ kind = 'mesh', dims = [1], hosts_per_router = 2, rate = '1.6T', delay = '100ns' }}\n\
         traffic = [{{ name = 'a', from = 'h1', to = 'h0', load = 1 }}]"
    ));
    for size in [46, 200, 1500] {
        for gbps in [520, 680, 1111, 1590] {
            let [run] = runs(&format!(
                "{file} --sim --set traffic.a.size={size} --set rate_control.timely.min_rate={gbps}G"
            ));
            // Beside its IP bytes, a packet takes 42 on the wire and 16 for the shim.
            let on_wire = total(&run, "throughput_bps") * f64::from(size + 58) / f64::from(size);
            let error = on_wire / (f64::from(gbps) * 1e9) - 1.0;
            assert!(error.abs() < 0.001, "{size} B at {gbps}G: {error}");
        }
    }
}
