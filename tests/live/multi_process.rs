//! A process for each router, on one machine.

use std::fs;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::fabric::Fabric;
use crate::faults::{packets, signal};
use crate::netns::Process;
use crate::service::eventually;
use crate::support::{
    Ended, assert_drained, assert_lossless, command, finish, number, runs, xorfabric,
};
use crate::{BACKENDS, machine};

/// Hellos are slow enough for a machine that stalls.
const APART: &str = "--set engine.processes=per-router --set routing.hello=100ms";
/// r0 and r2 each reach h1 through r1.
const ROW: &str = "hotspot --set topology.kind=mesh --set topology.dims=[3] --set traffic=[] --set engine.processes=per-router";

/// A 3×3 torus of slow links, on which two streams meet at the link from r1 to r4.
const SPOT: &str = "hotspot --set topology.dims=[3,3] --set topology.rate=20M --set duration=1s --set warmup=0s \
    --set flow_control.xoff=24kB --set flow_control.xon=12kB \
    --set traffic=[{name='west',from='h0',to='h4',rate='14M'},{name='east',from='h2',to='h7',rate='14M'}] \
    --set topology.link=[{ends=['r1','r4'],rate='10M'}]";

#[test]
fn every_mechanism_works_and_the_counters_of_all_processes_add_up() {
    let Some(_machine) = machine(&[]) else { return };
    for (sets, counter) in [
        ("engine.backend=af_packet", "pause_frames"),
        ("flow_control.kind=credit", "credit_frames"),
        ("flow_control.kind=f-pfc", "rate_frames"),
        ("coding.drain=xor", "decoded_packets"),
        ("coding.drain=segment", "decoded_packets"),
        ("rate_control.algorithm=cmdpd", "feedback_packets"),
        ("repair.segment=8", "packet_hops"),
    ] {
        let [run] = runs(&format!("{SPOT} {APART} --set {sets}"));
        assert_lossless(&run);
        assert!(number(&run, &format!("fabric.{counter}")) > 0.0, "{sets}: {}", run["fabric"]);
        let (last, west) = (link(&run, "r4", "h4"), &run["traffic"]["west"]);
        assert_eq!(run["links"].as_array().unwrap().len(), 54);
        assert!(
            last["load"].is_f64() && number(last, "int.hop_latency_ns.samples") > 0.0,
            "{last}"
        );
        // Three links of 20 Mbit/s and one of 10 take 3 ms.
        assert!(
            number(west, "latency_ns.p50") > 3e6
                && number(last, "packets") >= number(west, "delivered"),
            "{west}"
        );
    }
}

fn link<'a>(run: &'a Value, from: &str, to: &str) -> &'a Value {
    run["links"]
        .as_array()
        .unwrap()
        .iter()
        .find(|link| link["from"] == from && link["to"] == to)
        .unwrap()
}

#[test]
fn flows_finish_across_a_fault_and_a_deadlock_is_seen() {
    let Some(_machine) = machine(&[]) else { return };
    let flows = "--set traffic=[{name='t',pattern='uniform',load=0.2,flows={size='20kB'}}]";
    let cut = "--set routing.algorithm=adaptive --set fault=[{link=['r0','r1'],action='down',at='300ms'}]";
    let [run] = runs(&format!("{SPOT} {APART} {flows} {cut}"));
    let flows = &run["traffic"]["t"]["flows"];
    assert!(number(flows, "started") > 100.0 && flows["finished"] == flows["started"], "{flows}");
    assert!(
        run["fabric"]["table_swaps"] == 1 && run["outages"][0]["length_ns"].is_u64(),
        "{}",
        run["outages"]
    );

    let ring = "--set topology.dims=[5] --set topology.link=[] --set traffic=[{name='t',pattern='tornado',load=0.9}] --set drain_timeout=300ms";
    let [careless, safe] = runs(&format!(
        "{SPOT} {APART} {ring} --set routing.allow_deadlock=true --vary routing.algorithm=shortest,dor"
    ));
    assert!(careless["fabric"]["deadlocked"] == true && safe["fabric"]["deadlocked"] == false);
    assert!(
        number(&careless, "traffic.t.stuck") > 0.0 && careless["traffic"]["t"]["lost"] == 0,
        "{}",
        careless["traffic"]
    );
}

/// The processes that `parent` has started.
fn children(parent: u32) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).unwrap().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists.flat_map(|list| list.split_whitespace().map(String::from).collect::<Vec<_>>()).collect()
}

fn is_running(id: impl std::fmt::Display) -> bool {
    fs::read_link(format!("/proc/{id}/exe")).is_ok()
}

#[test]
fn a_run_that_is_killed_leaves_no_router_and_no_file() {
    let Some(_machine) = machine(&[]) else { return };
    let folder = tempfile::tempdir().unwrap();
    let mut run = command(&format!("run {ROW} --set duration=60s"));
    let mut run = Process(run.env("TMPDIR", folder.path()).stderr(Stdio::null()).spawn().unwrap());
    assert!(eventually(|| children(run.0.id()).len() == 3));
    let all = children(run.0.id());
    run.end(Signal::KILL);
    assert!(eventually(|| !all.iter().any(is_running)));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

/// Lets h0 and h2 each flood h1 with full-size pings, while `meanwhile` is done to the fabric.
fn incast(fabric: &Fabric, meanwhile: impl FnOnce(&Value)) {
    let send = |host| {
        fabric.on(host, "ping -q -f -l 200 -s 1472 -w 2 h1").stdout(Stdio::piped()).spawn().unwrap()
    };
    let before = packets(&fabric.status(), "r1", "h1");
    let senders = ["h0", "h2"].map(send);
    meanwhile(&fabric.await_status(|status| packets(status, "r1", "h1") > before + 500.0));
    senders.into_iter().for_each(|sender| drop(Ended::from(sender.wait_with_output().unwrap())));
}

#[test]
fn a_stall_of_200_ms_under_incast_loses_nothing() {
    let Some(_machine) = machine(&["ping"]) else { return };
    for (backend, kind, rate) in
        [(BACKENDS[0], "pfc", "100M"), (BACKENDS[1], "pfc", "100M"), (BACKENDS[0], "credit", "10G")]
    {
        let sets = format!(
            "--set engine.backend={backend} --set flow_control.kind={kind} --set topology.rate={rate}"
        );
        let traffic = "--set traffic=[{name='t',from=['h0','h2'],to='h1',rate='90M'}] --set duration=2s --set warmup=0s";
        // Its neighbours never suspect the router, so all that they send meanwhile must wait in its rings.
        let mut run = command(&format!(
            "run {ROW} {APART} {sets} {traffic} --set topology.host_rate=100M --json --log-level=debug"
        ));
        let mut run = run.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines =
            std::io::BufRead::lines(std::io::BufReader::new(run.stderr.take().unwrap()))
                .map(Result::unwrap);
        assert_eq!(lines.by_ref().filter(|line| line.contains("joined")).take(3).count(), 3);
        sleep(Duration::from_millis(700));
        let has_host = |id: &String| {
            fs::read_to_string(format!("/proc/{id}/net/dev")).unwrap().contains(" h1:")
        };
        let pids = serde_json::json!({ "pids": children(run.id()).into_iter().find(has_host).unwrap().parse::<i64>().unwrap() });
        signal(&pids, "", Signal::STOP);
        sleep(Duration::from_millis(200));
        signal(&pids, "", Signal::CONT);
        lines.for_each(drop);
        let run = &Ended::from(run.wait_with_output().unwrap()).with_code(0).json()["runs"][0];
        assert_drained(run);
        assert!(number(run, "fabric.peak_queue_bytes") > 100e3, "{}", run["fabric"]);
        assert!(
            run["fidelity"]["faithful"] == false && number(run, "fidelity.slipped_ns") > 50e6,
            "{}",
            run["fidelity"]
        );
    }
}

#[test]
fn up_starts_a_killed_router_again_with_the_tables_of_the_day() {
    let Some(_machine) = machine(&["ping"]) else { return };
    for kind in ["pfc", "credit"] {
        let sets = "--set topology.kind=torus --set topology.dims=[4] --set routing.algorithm=adaptive --set coding.drain=xor";
        let fabric = Fabric::up(&format!("{ROW} {sets} --set flow_control.kind={kind}"));
        fabric.link("r0 r1 down");
        let before = fabric.await_status(|status| number(status, "fabric.table_swaps") >= 1.0);
        assert_eq!(before["pids"]["engine"].as_array().unwrap().len(), 4);
        incast(&fabric, |status| signal(status, "/engine/1", Signal::KILL));

        let is_back = |status: &Value| {
            let links = status["links"].as_array().unwrap();
            links.len() == 16 && links.iter().filter(|link| link["health"] != "up").count() == 2
        };
        let after = fabric.await_status(is_back);
        assert_ne!(after["pids"]["engine"][1], before["pids"]["engine"][1]);
        assert_eq!(after["pids"]["engine"][2], before["pids"]["engine"][2]);
        assert!(
            xorfabric(&format!("pingall {}", fabric.name))
                .with_code(0)
                .stdout
                .starts_with("12 of 12")
        );
        let status = fabric.status();
        assert_eq!(
            [packets(&status, "r1", "r0"), number(&status, "fabric.drops.buffer_full")],
            [0.0; 2]
        );

        let all = status["pids"]["engine"].as_array().unwrap().clone();
        drop(fabric);
        assert!(!all.iter().any(is_running));
    }
}

#[test]
fn traces_captures_and_changes_reach_across_processes() {
    let Some(_machine) = machine(&["ping", "tshark"]) else { return };
    let (fabric, folder) = (Fabric::up(ROW), tempfile::tempdir().unwrap());
    fabric.link("r1 r2 set delay=30ms");
    let _ping =
        Process(fabric.on("h0", "ping -i 0.05 -c 1000 h2").stdout(Stdio::null()).spawn().unwrap());
    let traced = xorfabric(&format!("trace {} --from h0 --count 1 --timeout 30s", fabric.name))
        .with_code(0)
        .stdout;
    assert!(["r0", "r1", "r2", "delivered"].iter().all(|word| traced.contains(word)), "{traced}");

    let file = folder.path().join("link.pcapng");
    xorfabric(&format!("capture {} r1:r2 --count 150 -w {}", fabric.name, file.display()))
        .with_code(0);
    let read = |filter: &str| crate::dissector::read(&file, filter, "frame.number").len();
    assert!(
        read("icmp.type == 8") > 0
            && read("icmp.type == 0") > 0
            && read("xorfabric.card.router == 2") > 0
    );
    assert_eq!(read(&format!("xorfabric && ({})", crate::dissector::FAULTY)), 0);
    let pinged = finish(&mut fabric.on("h0", "ping -c 1 -W 5 h2")).with_code(0).stdout;
    assert!(
        pinged.split("time=").nth(1).unwrap().split(' ').next().unwrap().parse::<f64>().unwrap()
            > 60.0,
        "{pinged}"
    );
}
