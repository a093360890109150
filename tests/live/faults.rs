//! Adaptive routing, credits and faults, with real sockets and stock programs.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::fabric::Fabric;
use crate::support::{assert_drained, assert_lossless, finish, number, runs, total, xorfabric};
use crate::{BACKENDS, machine};

/// A 5×5 torus of slow links. The only shortest path from h0 to h2 is r0, r1, r2.
const TORUS: &str = "hotspot --set topology.rate=20M --set routing.algorithm=pfnf";

pub(crate) fn packets(status: &Value, from: &str, to: &str) -> f64 {
    let mut links = status["links"].as_array().unwrap().iter();
    number(links.find(|link| link["from"] == from && link["to"] == to).unwrap(), "packets")
}

impl Fabric {
    /// Waits for up to half a minute until the status `holds`, and gives it.
    #[track_caller]
    pub(crate) fn await_status(&self, holds: impl Fn(&Value) -> bool) -> Value {
        for _ in 0..600 {
            let status = self.status();
            if holds(&status) {
                return status;
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        panic!("it never came to that: {}\n{}", self.status()["fabric"], self.status()["outages"]);
    }
}

/// Waits until tables have been swapped so often, and then until a link carries 100 more packets.
#[track_caller]
fn await_traffic(fabric: &Fabric, swaps: u64, [from, to]: [&str; 2]) -> Value {
    let before =
        packets(&fabric.await_status(|status| status["fabric"]["table_swaps"] == swaps), from, to);
    fabric.await_status(|status| packets(status, from, to) > before + 100.0)
}

pub(crate) fn signal(status: &Value, process: &str, signal: Signal) {
    let id = status["pids"].pointer(process).and_then(Value::as_i64).unwrap();
    kill_process(Pid::from_raw(id as i32).unwrap(), signal).unwrap();
}

fn round_trip_ms(fabric: &Fabric) -> f64 {
    let stdout = finish(&mut fabric.on("h0", "ping -c 1 -W 5 h2")).with_code(0).stdout;
    stdout.split("time=").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok()).unwrap()
}

#[test]
fn iperf3_survives_a_cut_a_black_hole_a_lost_carrier_and_their_repair() {
    let Some(_machine) = machine(&["ip", "iperf3"]) else { return };
    for (backend, flow_control) in BACKENDS.into_iter().zip(["pfc", "credit"]) {
        let fabric = Fabric::up(&format!(
            "{TORUS} --set engine.backend={backend} --set flow_control.kind={flow_control}"
        ));
        let transfer = fabric.iperf3("h0", "h2", "--time 10 --congestion cubic");
        let interface = |state| {
            drop(finish(&mut fabric.on("r2", &format!("ip link set r1 {state}"))).with_code(0))
        };
        let mut status = await_traffic(&fabric, 0, ["r1", "r2"]);
        for (round, action) in (0..).zip(["down", "blackhole", "carrier"]) {
            if action == "carrier" {
                interface("down")
            } else {
                fabric.link(&format!("r1 r2 {action}"))
            }
            await_traffic(&fabric, 2 * round + 1, ["r2", "h2"]);
            if action == "carrier" {
                interface("up")
            } else {
                fabric.link("r2 r1 up")
            }
            status = await_traffic(&fabric, 2 * round + 2, ["r1", "r2"]);
        }
        assert!(number(&transfer.report(), "end.sum_received.bytes") > 0.0);

        let outages = status["outages"].as_array().unwrap();
        assert_eq!(
            outages.iter().map(|outage| &outage["cause"]).collect::<Vec<_>>(),
            ["down", "blackhole", "no-carrier"]
        );
        assert!(
            outages
                .iter()
                .all(|outage| outage["length_ns"].is_u64() && outage["repaired_ns"].is_u64())
        );
        assert_outages_explain_the_loss(&status);
    }
}

#[track_caller]
fn assert_outages_explain_the_loss(status: &Value) {
    let outages = status["outages"].as_array().unwrap();
    let lost: f64 = outages.iter().map(|outage| number(outage, "lost")).sum();
    assert!(
        lost > 0.0 && lost == number(status, "fabric.drops.link_down"),
        "{outages:?} {}",
        status["fabric"]
    );
}

#[test]
fn a_frame_that_af_xdp_keeps_while_its_interface_is_down_is_not_both_lost_and_delivered() {
    let Some(_machine) = machine(&["ip", "iperf3"]) else { return };
    let fabric = Fabric::up(&format!("{TORUS} --set engine.backend=af_xdp"));
    let transfer = fabric.iperf3("h0", "h2", "--time 10 --udp --bitrate 15M --length 400");
    let mut status = await_traffic(&fabric, 0, ["r1", "r2"]);
    for round in 0..2 {
        finish(&mut fabric.on("r1", "ip link set r2 down")).with_code(0);
        await_traffic(&fabric, 2 * round + 1, ["r2", "h2"]);
        finish(&mut fabric.on("r1", "ip link set r2 up")).with_code(0);
        status = await_traffic(&fabric, 2 * round + 2, ["r1", "r2"]);
    }
    transfer.report();
    assert_outages_explain_the_loss(&status);
    assert_eq!(status["fabric"]["drops"]["kernel_ring"], 0);
}

#[test]
fn a_stalled_engine_is_no_fault_and_pfnf_needs_no_daemon() {
    let Some(_machine) = machine(&["iperf3", "ping"]) else { return };
    let fabric = Fabric::up(&format!("{TORUS} --set engine.threads=2"));
    let transfer = fabric.iperf3("h0", "h12", "--time 2");
    let status = await_traffic(&fabric, 0, ["r12", "h12"]);
    signal(&status, "/engine/0", Signal::STOP);
    sleep(Duration::from_millis(600));
    signal(&status, "/engine/0", Signal::CONT);
    transfer.report();
    let status = fabric.status();
    assert_eq!(
        (&status["outages"], &status["fabric"]["drops"]["link_down"]),
        (&json!([]), &0.into())
    );
    assert!(number(&status, "fabric.hello_frames") > 0.0);

    signal(&status, "/control", Signal::KILL);
    fabric.link("r1 r2 down");
    round_trip_ms(&fabric);
    assert_eq!(fabric.status()["fabric"]["table_swaps"], 0);
}

#[test]
fn link_changes_what_a_link_is_like_and_reports_a_partition() {
    let Some(_machine) = machine(&["ip", "ping"]) else { return };
    let fabric = Fabric::up(
        "hotspot --set topology={kind='mesh',dims=[3]} --set routing={} --set traffic=[] --set fault=[{link=['r0','h0'],at='1ms'},{link=['r0','h0'],action='up',at='2ms'}]",
    );
    fabric.await_status(|status| status["outages"][0]["length_ns"].is_u64());
    fabric.link("r1 r2 set delay=150ms rate=1Mbit");
    fabric.link("r1 r2 set jitter=1ms");
    assert!(round_trip_ms(&fabric) > 300.0);
    assert_eq!(fabric.status()["outages"].as_array().unwrap().len(), 1);

    let refused =
        |arguments| xorfabric(&format!("link {} {arguments}", fabric.name)).with_code(2).stderr;
    assert!(refused("r0 r2 down").contains("there is no link between r0 and r2"));
    assert!(refused("r1 r2 set dealy=1ms").contains("did you mean `delay`?"));
    assert!(refused("r1 r2 set loss=2").contains("2 is not a share"));
    assert!(refused("r1 r2 set").contains("`rate=10Mbit`"));

    for (state, pairs) in [("down", 4), ("up", 0)] {
        finish(&mut fabric.on("r1", &format!("ip link set h1 {state}"))).with_code(0);
        fabric.await_status(|status| status["fabric"]["unreachable_pairs"] == pairs);
    }
    fabric.link("r1 r2 down");
    fabric.await_status(|status| status["fabric"]["unreachable_pairs"] == 4);
    assert!(
        finish(&mut fabric.on("h0", "ping -c 1 -W 5 h2"))
            .with_code(1)
            .stdout
            .contains("Unreachable")
    );
    finish(&mut fabric.on("h0", "ping -c 1 -W 5 h1")).with_code(0);
    assert!(
        xorfabric(&format!("status {}", fabric.name))
            .stdout
            .contains("PARTITIONED: 4 ordered pairs")
    );
}

#[test]
fn tcp_meets_no_reordering_unless_the_adapters_leave_packets_as_they_come() {
    let Some(_machine) = machine(&["iperf3", "nstat"]) else { return };
    let out_of_order = |routing| {
        let fabric =
            Fabric::up(&format!("{TORUS} --set routing.{routing} --set adapter.buffer=8MB"));
        let pairs = [("h0", "h12"), ("h1", "h13"), ("h5", "h17"), ("h2", "h11")];
        let transfers = pairs.map(|(from, to)| fabric.iperf3(from, to, "--time 1 --window 256K"));
        transfers.into_iter().for_each(|transfer| drop(transfer.report()));
        let count = |(_, host)| {
            let stdout =
                finish(&mut fabric.on(host, "nstat -asz TcpExtTCPOFOQueue")).with_code(0).stdout;
            stdout.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap()
        };
        pairs.map(count).iter().sum::<u64>()
    };
    assert_eq!(out_of_order("granularity=flowlet"), 0);
    assert_eq!(out_of_order("granularity=packet"), 0);
    assert!(out_of_order("in_order=false") > 0);
}

#[test]
fn run_plays_faults_and_reports_a_deadlock() {
    let Some(_machine) = machine(&[]) else { return };
    let ring = "torus-load --set topology={kind='torus',dims=[7],rate='5M'} --set flow_control.xoff=6kB \
        --set duration=600ms --set drain_timeout=3s --set traffic.all.pattern=tornado";
    let overload = format!(
        "{ring} --set traffic.all.load=0.6 --set routing.allow_deadlock=true --set adapter.buffer=20kB"
    );
    let [dor, adaptive, shortest] =
        runs(&format!("{overload} --vary routing.algorithm=dor,adaptive,shortest"));
    assert_lossless(&dor);
    assert_drained(&adaptive);
    assert!(shortest["fabric"]["deadlocked"] == true && total(&shortest, "stuck") > 0.0);

    let faults = "--set fault=[{router='r3',action='blackhole',at='100ms'},{router='r3',action='up',at='350ms'}]";
    let [run] =
        runs(&format!("{ring} --set traffic.all.load=0.1 --set routing.algorithm=auto {faults}"));
    assert!(total(&run, "lost") > 0.0 && total(&run, "stuck") == 0.0, "{}", run["traffic"]);
    assert_eq!(number(&run["outages"][0], "lost"), total(&run, "lost"), "{}", run["outages"]);
    assert!(
        !run["fidelity"]["reasons"].to_string().contains("kernel dropped"),
        "{}",
        run["fidelity"]
    );
}
