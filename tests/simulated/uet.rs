//! The `uet` transport, trimming, NSCC, RCCC and Swift.

use serde_json::Value;

use crate::support::{assert_drained, number, runs, total, xorfabric};
use crate::{link, scenario};

const FABRIC: &str = "
duration = '20ms'
topology = { kind = 'fat-tree', k = 4, rate = '100Gbit', delay = '1us', mtu = 4150 }
[[traffic]]
name = 't'
transport = 'uet'
size = 4150
flows.size = '1MB'";
const INCAST: &str = "from = 'h1-h15'\nto = 'h0'";
const PAIR: &str = "from = 'h0'\nto = 'h15'";
const TRIM: &str = "--set flow_control.kind=trim";
/// The nanoseconds that one flow takes on a link.
const FLOW_TIME: f64 = 1e6 * 4192.0 / 4104.0 * 0.08;

fn play<const N: usize>(who: &str, flags: &str) -> [Value; N] {
    let (_folder, file) = scenario(&format!("{FABRIC}\n{who}"));
    runs(&format!("{file} --sim {flags}"))
}

#[track_caller]
fn last_end(run: &Value) -> f64 {
    number(run, "traffic.t.flows.last_end_ns")
}

fn retransmitted(run: &Value) -> f64 {
    number(run, "traffic.t.flows.retransmitted")
}

#[test]
fn sprayed_packets_take_all_paths_and_none_is_sent_twice() {
    let all: [_; 5] = play(PAIR, "--vary traffic.t.spray=oblivious,bitmap,reps,mixed,none");
    for run in all {
        assert_drained(&run);
        assert!(retransmitted(&run) == 0.0 && number(&run, "traffic.t.flows.slowdown.max") < 1.02);
        let cores = ["r16", "r17", "r18", "r19"].into_iter().zip(["r8", "r8", "r9", "r9"]);
        let used = cores.filter(|(core, up)| number(link(&run, up, core), "packets") > 0.0).count();
        assert_eq!(used, if run["varied"]["traffic.t.spray"] == "none" { 1 } else { 4 });
    }
}

#[test]
fn a_lossless_incast_sends_nothing_twice_under_any_rate_control() {
    let algorithms = "none,nscc,rccc,nscc+rccc,swift,dcqcn,hpcc,cmdpd";
    let flags =
        format!("--vary rate_control.algorithm={algorithms} --vary flow_control.kind=pfc,credit");
    for run in play::<16>(INCAST, &flags) {
        assert_drained(&run);
        assert_eq!(retransmitted(&run), 0.0, "{}", run["varied"]);
    }
}

#[test]
fn each_trimmed_packet_is_counted_and_sent_again_once_while_the_link_stays_busy() {
    let flags =
        format!("{TRIM} --vary rate_control.algorithm=nscc,rccc,nscc+rccc,swift --vary seed=1,2");
    for run in play::<8>(INCAST, &flags) {
        let trimmed = number(&run, "fabric.trimmed_packets");
        assert!(
            trimmed > 100.0
                && run["fabric"]["drops"].as_object().unwrap().values().all(|count| count == 0)
        );
        assert_eq!([total(&run, "lost"), retransmitted(&run)], [trimmed; 2], "{}", run["varied"]);
        assert!(
            (1.0..1.1).contains(&(last_end(&run) / 15.0 / FLOW_TIME)),
            "{} {}",
            run["varied"],
            last_end(&run)
        );
    }
}

#[test]
fn rate_control_stops_the_trimming_that_a_fixed_window_goes_on_with() {
    let [fixed, nscc, rccc] =
        play(INCAST, &format!("{TRIM} --vary rate_control.algorithm=none,nscc,rccc"));
    assert!(retransmitted(&fixed) > 10.0 * retransmitted(&nscc).max(retransmitted(&rccc)));
    // Headers have a quarter of the link at most.
    assert!(last_end(&fixed) < 15.0 * FLOW_TIME / 0.7);
}

#[test]
fn flows_recover_when_their_headers_are_dropped_too() {
    let flags = format!(
        "{TRIM} --set topology.k=8 --set flow_control.header_buffer=20kB --vary rate_control.algorithm=nscc,rccc"
    );
    for run in play::<2>("from = 'h1-h100'\nto = 'h0'", &flags) {
        assert!(number(&run, "fabric.drops.control_loss") > 0.0);
        assert!(last_end(&run) < 1.2 * 100.0 * FLOW_TIME, "{}", last_end(&run));
    }
}

#[test]
fn go_back_n_and_packets_of_hosts_get_through_a_fabric_that_trims() {
    let who = format!("{INCAST}\n[[traffic]]\nname = 'p'\n{INCAST}\nload = 0.1\nstop = '100us'");
    let [run] = play(
        &who,
        &format!("{TRIM} --set traffic.t.transport=reliable --set rate_control.algorithm=dctcp"),
    );
    assert!(
        run["traffic"]["t"]["flows"]["unfinished"] == 0
            && number(&run, "fabric.trimmed_packets") > 0.0
    );
    assert_eq!(number(&run, "traffic.p.lost"), number(&run, "fabric.drops.buffer_full"));
    assert!(number(&run, "traffic.p.lost") > 0.0);
}

#[test]
fn on_lossy_links_probes_find_the_losses_long_before_the_rto() {
    for algorithm in ["nscc", "rccc"] {
        let flags = format!(
            "--set topology.loss=0.01 --set rate_control.algorithm={algorithm} --vary transport.uet.probes=true,false --vary seed=1,2,3"
        );
        let all: [_; 6] = play("pattern = 'permutation'", &flags);
        for (with, without) in all[..3].iter().zip(&all[3..]) {
            assert!(
                last_end(with) < 4.0 * FLOW_TIME && last_end(without) > 4.0 * last_end(with),
                "{}",
                last_end(with)
            );
            assert!(retransmitted(with) <= 1.05 * total(with, "lost"));
        }
    }
}

#[test]
fn a_flow_outlives_a_black_hole_that_no_router_finds() {
    let fault =
        "--set routing.hello=0s --set fault=[{link=['r8','r16'],action='blackhole',at='20us'}]";
    let flags = format!(
        "{TRIM} {fault} --vary rate_control.algorithm=nscc,rccc --vary traffic.t.spray=oblivious,bitmap,reps,mixed"
    );
    for run in play::<8>(PAIR, &flags) {
        assert!(
            total(&run, "lost") > 0.0 && last_end(&run) < 20.0 * FLOW_TIME,
            "{} {}",
            run["varied"],
            last_end(&run)
        );
    }
}

#[test]
fn a_long_pause_makes_no_flow_send_again() {
    let storm = "{link=['h15','r7'],action='pause-storm',at='20us'},{link=['h15','r7'],action='up',at='15ms'}";
    let [run] = play(PAIR, &format!("--set fault=[{storm}] --set rate_control.algorithm=nscc"));
    assert!(retransmitted(&run) == 0.0 && last_end(&run) > 15e6);
}

#[test]
fn adapters_do_not_hold_its_packets_to_restore_their_order() {
    let flags = "--set routing.granularity=packet --vary traffic.t.transport=uet,reliable";
    let [uet, reliable] = play("pattern = 'permutation'", flags);
    assert!(total(&uet, "reordered") > 0.0 && total(&reliable, "reordered") == 0.0);
    assert!(retransmitted(&uet) < 0.001 * total(&uet, "sent"));
}

#[test]
fn rccc_adapts_to_an_oversubscribed_fabric_and_only_to_one() {
    let leaves = "--set topology={kind='leaf-spine',leaves=4,spines=2,hosts_per_router=8,rate='100G',delay='1us',mtu=4150}";
    let flags = format!("{TRIM} --set rate_control.algorithm=rccc");
    let [full] = play("pattern = 'shift'", &flags);
    let [adapting] = play("pattern = 'shift'", &format!("{flags} {leaves}"));
    let [blind] = play(
        "pattern = 'shift'",
        &format!("{flags} {leaves} --set rate_control.rccc.oversubscription=1"),
    );
    assert_eq!(
        [&full, &adapting].map(|run| number(run, "scenario.rate_control.rccc.oversubscription")),
        [1.0, 4.0]
    );
    assert!(retransmitted(&blind) > 3.0 * retransmitted(&adapting));
}

#[test]
fn swift_holds_the_delay_near_its_target_under_either_transport_with_less_than_a_packet_each() {
    let flags = "--set topology.k=8 --set warmup=5ms --set duration=10ms --set traffic.t.stop=10ms --set traffic.t.flows.size=1GB \
        --set rate_control.algorithm=swift --vary traffic.t.transport=uet,reliable";
    for (who, most) in
        [("from = 'h16-h23'\nto = 'h0'", 45e3), ("from = 'h1-h127'\nto = 'h0'", 90e3)]
    {
        for run in play::<2>(who, flags) {
            let [median, bps, fairness] = ["latency_ns.p50", "throughput_bps", "fairness"]
                .map(|field| number(&run["traffic"]["t"], field));
            assert!(
                (25e3..most).contains(&median) && bps > 95e9 && fairness > 0.9,
                "{median} {bps} {fairness}"
            );
        }
    }
}

#[test]
fn keys_that_could_not_work_are_refused_or_warned_of() {
    let (_folder, file) = scenario(&format!("{FABRIC}\n{PAIR}"));
    let said =
        |flags: &str, code| xorfabric(&format!("check {file} {flags}")).with_code(code).stderr;
    let reliable = "--set traffic.t.transport=reliable";
    assert!(
        said(&format!("{reliable} --set rate_control.algorithm=rccc"), 2)
            .contains("only flows under `uet`")
    );
    assert!(
        said(&format!("{reliable} --set traffic.t.spray=reps"), 0).contains("spray has no effect")
    );
    assert!(said("--set transport.uet.paths=100", 2).contains("power of two"));
    assert!(said("--set rate_control.rccc.share=0.5", 0).contains("no effect"));
    assert!(said("--set flow_control.header_buffer=1MB", 0).contains("no effect"));
    assert_eq!(
        said(
            "--set rate_control.algorithm=nscc+rccc --set rate_control.nscc.gamma=0.5 --set rate_control.rccc.share=0.9",
            0
        ),
        ""
    );
}
