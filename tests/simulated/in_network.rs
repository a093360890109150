//! Collectives whose packets routers combine.

use serde_json::Value;

use crate::support::{number, runs, total, xorfabric};

const SMALL: &str = "in-network --sim --set traffic.job.collective.size=1454001";
/// The chunks of that size, for all 16 ranks.
const CHUNKS: f64 = 16.0 * 1001.0;

/// Each rank has got each total of so many `rounds` once, and found it right.
#[track_caller]
fn assert_exact(run: &Value, rounds: usize) {
    let context = format!("{}: {}", run["varied"], run["traffic"]);
    assert_eq!(
        run["traffic"]["job"]["collective"]["rounds_ns"].as_array().unwrap().len(),
        rounds,
        "{context}"
    );
    let counts =
        ["delivered", "corrupt", "lost"].map(|field| number(&run["traffic"]["job"], field));
    assert_eq!(counts, [CHUNKS * rounds as f64, 0.0, 0.0], "{context}");
}

fn round_time(run: &Value) -> f64 {
    number(run, "traffic.job.collective.completion_ns.max")
}

#[test]
fn a_lossy_lane_holds_no_more_than_its_buffer() {
    let [run] = runs(&format!(
        "{SMALL} --set topology.host_rate=400G --set flow_control.kind=none --set flow_control.buffer=64kB"
    ));
    assert_exact(&run, 1);
    let of_routers = run["links"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|link| link["from"].as_str().unwrap().starts_with('r'));
    let peak = of_routers.map(|link| number(link, "queue_bytes.max")).fold(0.0, f64::max);
    assert!((60e3..=64e3).contains(&peak), "{peak}");
}

#[test]
fn a_stopped_job_loses_nothing_and_a_broken_tree_is_not_flooded() {
    let [stopped] = runs(&format!("{SMALL} --set traffic.job.stop=50us"));
    assert!(total(&stopped, "lost") == 0.0 && total(&stopped, "delivered") < CHUNKS);
    let [cut] = runs(&format!(
        "{SMALL} --set fault=[{{link=['h5','r2'],at='40us'}}] --set drain_timeout=100ms"
    ));
    assert!(number(&cut, "traffic.job.flows.retransmitted") < CHUNKS);
}

#[test]
fn it_beats_the_ring_by_nearly_the_limit_and_each_link_carries_the_buffer_once() {
    for shape in [
        "kind='fat-tree',k=4",
        "kind='torus',dims=[4,4]",
        "kind='leaf-spine',leaves=4,spines=2,hosts_per_router=4",
    ] {
        let [ring, routers] = runs(&format!(
            "in-network --sim --set topology={{{shape},rate='100G',delay='1us'}} --set traffic.job.collective.size=8MB \
             --vary traffic.job.collective.algorithm=ring,in-network"
        ));
        assert!(round_time(&ring) > 1.7 * round_time(&routers), "{shape}");
        let chunks = (8e6f64 / 1454.0).ceil();
        assert!(round_time(&routers) > chunks * 1542.0 * 8.0 / 100.0);
        let links = routers["links"].as_array().unwrap();
        assert!(
            links.iter().all(|link| [0.0, chunks].contains(&number(link, "packets"))),
            "{shape}"
        );
    }
}

#[test]
fn sums_are_exact_under_loss_with_any_number_of_slots() {
    let all: [_; 12] = runs(&format!(
        "{SMALL} --set traffic.job.collective.rounds=2 --set drain_timeout=1s --set duration=1s \
         --set topology.link=[{{ends=['h3','r1'],loss=0.02}}] \
         --vary topology.loss=0.01,0.1 --vary traffic.job.collective.slots=2,7,256 --vary seed=1,2"
    ));
    for run in all {
        assert_exact(&run, 2);
        assert!(number(&run, "traffic.job.flows.retransmitted") > 100.0);
    }
}

#[test]
fn any_router_or_link_above_the_leaves_may_fail_and_come_back() {
    let [healthy] = runs(SMALL);
    let links = healthy["links"].as_array().unwrap().iter().filter(|link| link["packets"] != 0);
    let routers = links.filter_map(|link| Some([link["from"].as_str()?, link["to"].as_str()?]));
    let used: Vec<_> =
        routers.filter(|ends| ends[0] < ends[1] && ends[0].starts_with('r')).collect();
    assert_eq!(used.len(), 12);
    for (number, [from, to]) in used.into_iter().enumerate() {
        let upper =
            [from, to].into_iter().max_by_key(|name| name[1..].parse::<usize>().unwrap()).unwrap();
        let target = if number % 2 == 0 {
            format!("router='{upper}'")
        } else {
            format!("link=['{from}','{to}']")
        };
        let action = ["down", "blackhole", "down"][number % 3];
        let back = if number % 4 == 0 {
            format!(",{{{target},action='up',at='250us'}}")
        } else {
            String::new()
        };
        let [run] = runs(&format!(
            "{SMALL} --set topology.loss=0.001 --set fault=[{{{target},action='{action}',at='{}us'}}{back}]",
            20 + 7 * number
        ));
        assert_exact(&run, 1);
        assert!(round_time(&run) < 10.0 * round_time(&healthy), "{target}");
    }
}

#[test]
fn a_rank_that_is_cut_off_leaves_the_round_unfinished_and_no_partial_sum_passes_as_a_total() {
    let [run] = runs(&format!(
        "{SMALL} --set duration=1ms --set drain_timeout=1ms --set fault=[{{link=['h5','r2'],at='40us'}}]"
    ));
    assert_eq!(run["traffic"]["job"]["collective"]["completion_ns"]["unfinished"], 1);
    assert!(total(&run, "corrupt") == 0.0 && total(&run, "delivered") < CHUNKS / 2.0);
}

#[test]
fn a_broadcast_takes_one_buffers_time_and_only_the_root_sends_data() {
    let [run] = runs(&format!("{SMALL} --set traffic.job.collective.op=broadcast"));
    assert_exact(&run, 1);
    assert!(number(&run, "traffic.job.collective.algorithm_bandwidth_bps") > 85e9);
    let [root, other] =
        [("h0", "r0"), ("h9", "r4")].map(|(from, to)| number(crate::link(&run, from, to), "bytes"));
    assert!(root > 1.45e6 && other < 7e4);
}

#[test]
fn two_jobs_share_a_fabric_with_an_incast_that_pauses_it() {
    let job = |name: &str, from: &str| {
        format!(
            "{{name='{name}',from='{from}',collective={{op='all-reduce',algorithm='in-network',size=1454001}}}}"
        )
    };
    let incast = "{name='incast',from='h1-h9',to='h0',flows.size='300kB'}";
    let all: [_; 4] = runs(&format!(
        "in-network --sim --set traffic=[{},{},{incast}] --set flow_control.xoff=20kB \
         --vary flow_control.kind=pfc,credit --vary rate_control.algorithm=none,cmdpd",
        job("job", "h0-h15"),
        job("other", "h2-h6")
    ));
    for run in all {
        assert_exact(&run, 1);
        assert_eq!(number(&run, "traffic.other.delivered"), 5.0 * 1001.0);
        assert!(run["fabric"]["drops"].as_object().unwrap().values().all(|count| count == 0));
    }
}

#[test]
fn what_routers_cannot_combine_is_refused() {
    for (set, words) in [
        (
            "traffic.job.collective.op=all-gather",
            "only `all-reduce` and `broadcast` have `in-network`",
        ),
        ("traffic.job.collective.slots=1", "give 2 to 32768"),
    ] {
        let stderr = xorfabric(&format!("check in-network --set {set}")).with_code(2).stderr;
        assert!(stderr.contains(words), "{stderr}");
    }
}
