//! Collectives.

use serde_json::Value;

use crate::support::{assert_drained, number, runs, xorfabric};
use crate::{link, scenario};

const JOB: &str = "
topology = { kind = 'fat-tree', k = 4, rate = '100Gbit', delay = '1us' }
[[traffic]]
name = 'job'
from = 'h0-h15'
collective = { op = 'all-reduce', algorithm = 'ring', size = '8MB' }";
const UET: &str = "--set traffic.job.transport=uet --set rate_control.algorithm=nscc --set flow_control.kind=trim";
/// The most payload that a link carries, in bit/s.
const LIMIT: f64 = 100e9 * 1454.0 / 1542.0;

fn play<const N: usize>(flags: &str) -> [Value; N] {
    let (_folder, file) = scenario(JOB);
    runs(&format!("{file} --sim {flags}"))
}

#[track_caller]
fn bus(run: &Value) -> f64 {
    number(run, "traffic.job.collective.bus_bandwidth_bps")
}

fn slowest(run: &Value) -> &Value {
    &run["traffic"]["job"]["collective"]["slowest"]
}

#[test]
fn a_ring_all_reduce_nears_the_rate_of_the_link_and_never_passes_it() {
    let [plain] = play("");
    let others: [_; 3] = play(&format!("{UET} --vary rate_control.algorithm=nscc,rccc,swift"));
    for run in others.iter().chain([&plain]) {
        assert_drained(run);
        assert!((85e9..LIMIT).contains(&bus(run)), "{}: {}", run["varied"], bus(run));
        let time = number(run, "traffic.job.collective.completion_ns.p50");
        assert!((bus(run) * time / 8e9 / (8e6 * 30.0 / 16.0) - 1.0).abs() < 1e-9);
        let [count, mean] =
            ["started", "mean_bytes"].map(|field| number(&run["traffic"]["job"]["flows"], field));
        assert_eq!(count * mean, 30.0 * 8e6);
    }
}

#[test]
fn a_broadcast_that_scatters_and_gathers_sends_its_buffer_about_twice() {
    let job =
        "--set traffic.job.collective={op='broadcast',algorithm='halving-doubling',size='8MB'}";
    let [run] = play(&format!("{UET} {job}"));
    let share = bus(&run) * 2.0 * 15.0 / 16.0 / LIMIT;
    assert!((0.8..1.0).contains(&share), "{share}");
}

#[test]
fn every_collective_finishes_among_any_number_of_ranks_within_the_limit() {
    let ops = "--vary traffic.job.collective.op=all-reduce,all-gather,reduce-scatter,all-to-all,broadcast";
    let algorithms = "--vary traffic.job.collective.algorithm=ring,halving-doubling,direct";
    let trees = "--set traffic.job.collective.algorithm=tree --vary traffic.job.collective.op=all-reduce,broadcast";
    for hosts in ["h3-h4", "h2-h12", "h0-h15"] {
        let flags = format!(
            "{UET} --set traffic.job.from={hosts} --set traffic.job.collective.size=1MB --set traffic.job.collective.rounds=2"
        );
        let all = play::<15>(&format!("{flags} {ops} {algorithms}"))
            .into_iter()
            .chain(play::<2>(&format!("{flags} {trees}")));
        for run in all {
            assert_eq!(number(&run, "traffic.job.collective.completion_ns.samples"), 2.0);
            assert!(
                (LIMIT / 20.0..LIMIT).contains(&bus(&run)),
                "{hosts} {}: {}",
                run["varied"],
                bus(&run)
            );
        }
    }
}

#[test]
fn small_buffers_favour_few_steps_and_large_ones_the_ring() {
    let flags = "--vary traffic.job.collective.size=1kB,16MB --vary traffic.job.collective.algorithm=ring,tree,direct";
    let [small_ring, small_tree, small_direct, ring, tree, _] =
        play(&format!("{UET} {flags}")).map(|run| bus(&run));
    assert!(
        small_direct > 2.0 * small_tree
            && small_tree > 1.5 * small_ring
            && ring > tree
            && tree > 0.7 * ring
    );
}

#[test]
fn ranks_are_in_the_order_of_from_and_a_pair_keeps_one_path() {
    let [run] =
        play("--set traffic.job.from=['h15','h0','h1'] --set traffic.job.collective.op=broadcast");
    let data = |from, to| number(link(&run, from, to), "bytes") > 8e6;
    assert_eq!([data("h15", "r7"), data("h0", "r0"), data("h1", "r0")], [true, true, false]);
    assert!(
        data("r7", "r14") != data("r7", "r15") && number(&run, "traffic.job.flows.started") > 20.0
    );
}

#[test]
fn a_multilevel_broadcast_crosses_a_slow_link_once() {
    let links = ["h0", "h2", "h4", "h6"].map(|host| format!("{{ends=['{host}','r0']}}")).join(",")
        + &["h1", "h3", "h5", "h7"].map(|host| format!(",{{ends=['{host}','r1']}}")).concat();
    let flags = format!(
        "--set topology={{kind='custom',rate='100G',delay='1us',link=[{links},{{ends=['r0','r1'],rate='10G'}}]}} --set traffic.job.from=h0-h7 \
         --set traffic.job.collective={{op='broadcast',size='2MB'}} --vary traffic.job.collective.tree=multilevel,binomial"
    );
    let [multilevel, binomial] = play(&flags);
    assert!(
        number(link(&multilevel, "r0", "r1"), "bytes") < 2.2e6
            && bus(&multilevel) > 3.0 * bus(&binomial)
    );
}

#[test]
fn the_slowest_round_names_the_rank_and_the_link_that_held_it_up() {
    let rounds = "--set traffic.job.collective.rounds=3 --set traffic.job.collective.size=4MB --vary seed=1,2";
    let fault = |ends: &str, how: &str| {
        format!("--set fault=[{{link={ends},action='degrade',{how},at='1400us'}}]")
    };
    for transport in ["", UET] {
        // Both directions of a host's link are slow, and the host is to blame for either.
        for run in
            play::<2>(&format!("{rounds} {transport} {}", fault("['h5','r2']", "rate='25G'")))
        {
            let slowest = slowest(&run);
            assert!(
                slowest["round"] == 2 && slowest["rank"] == 5 && slowest["host"] == "h5",
                "{slowest}"
            );
            assert!(slowest["link"].as_array().unwrap().contains(&"h5".into()), "{slowest}");
        }
        for how in ["rate='10G'", "loss=0.05"] {
            let one_spine = "--set topology={kind='leaf-spine',leaves=4,spines=1,hosts_per_router=4,rate='100G',delay='1us'}";
            for run in play::<2>(&format!(
                "{rounds} {transport} {one_spine} {}",
                fault("['r1','r4']", how)
            )) {
                let link = slowest(&run)["link"].as_array().unwrap();
                assert!(
                    link.contains(&"r1".into()) && link.contains(&"r4".into()),
                    "{how} {}",
                    slowest(&run)
                );
            }
        }
    }
}

#[test]
fn two_jobs_on_the_same_hosts_share_their_links() {
    let other = "[[traffic]]\nname = 'other'\ncollective = { op = 'all-reduce', size = '8MB' }";
    let (_folder, file) = scenario(&format!("{JOB}\n{other}"));
    let [run] = runs(&format!("{file} --sim"));
    let both = [bus(&run), number(&run, "traffic.other.collective.bus_bandwidth_bps")];
    assert!(both.iter().all(|bps| (0.45..0.55).contains(&(bps / LIMIT))), "{both:?}");
}

#[test]
fn a_round_runs_on_through_the_drain_and_one_that_is_cut_off_gives_no_figure() {
    let flags = "--set duration=2ms --set traffic.job.collective.rounds=1000000 --vary drain_timeout=1s,10us";
    let [whole, cut] = play(flags);
    let rounds =
        |run: &Value| run["traffic"]["job"]["collective"]["rounds_ns"].as_array().unwrap().len();
    assert!(rounds(&whole) == 2 && number(&whole, "traffic.job.flows.last_end_ns") > 2e6);
    let job = &cut["traffic"]["job"];
    assert!(rounds(&cut) == 1 && job["collective"]["completion_ns"]["unfinished"] == 1);
    assert!(
        job["collective"]["bus_bandwidth_bps"].is_null() && job["flows"]["last_end_ns"].is_null()
    );
}

#[test]
fn a_gap_lies_between_rounds_and_the_warm_up_leaves_rounds_out() {
    let [run] = play(
        "--set traffic.job.collective={op='all-gather',size='1MB',rounds=3,gap='1ms'} --set warmup=1us",
    );
    assert_eq!(number(&run, "traffic.job.collective.completion_ns.samples"), 2.0);
    let busy = 3.0 * number(&run, "traffic.job.collective.completion_ns.mean");
    assert!((number(&run, "traffic.job.flows.last_end_ns") - busy - 2e6).abs() < 20e3);
}

#[test]
fn what_is_no_collective_is_refused() {
    let (_folder, file) = scenario(JOB);
    for (flags, words) in [
        ("from=h3", "two ranks or more"),
        ("to=h3", "no meaning for a `collective`"),
        ("transport=tcp", "no meaning for TCP"),
        ("collective={op='all-to-all',algorithm='tree',size=1}", "have a `tree`"),
        ("collective={op='broadcast',tree='oak',size=1}", "multilevel"),
        ("collective={op='all-reduce',size='1GB',slices=1000000}", "more than the limit"),
    ] {
        let said =
            xorfabric(&format!("check {file} --set traffic.job.{flags}")).with_code(2).stderr;
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn in_the_example_spraying_that_learns_beats_flowlets_and_ecmp() {
    let flowlets = "--set routing={algorithm='adaptive',granularity='flowlet',flowlet_gap='10us'}";
    let mean = |flags: &str| {
        let all: [_; 3] = runs(&format!(
            "all-reduce --sim --set traffic.job.collective.rounds=1 --vary seed=1,2,3 {flags}"
        ));
        for run in &all {
            let is_slow = |ends: [&Value; 2]| ends == ["r0", "r4"] || ends == ["r4", "r0"];
            // ECMP may hash no flow onto the slow link, which then carries only ACKs and is not to blame.
            let is_used =
                run["links"].as_array().unwrap().iter().any(|link| {
                    is_slow([&link["from"], &link["to"]]) && number(link, "bytes") > 1e6
                });
            let link = &slowest(run)["link"];
            assert_eq!(is_slow([&link[0], &link[1]]), is_used, "{flags}: {link}");
        }
        all.iter().map(bus).sum::<f64>() / 3.0
    };
    let all @ [ecmp, oblivious, reps] = ["none", "oblivious", "reps"]
        .map(|spray| mean(&format!("--set traffic.job.spray={spray}")));
    let flowlets = mean(&format!("--set traffic.job.spray=none {flowlets}"));
    assert!(
        reps > 1.2 * oblivious && reps > 2.0 * ecmp && reps > 2.0 * flowlets,
        "{all:?} {flowlets}"
    );
}
