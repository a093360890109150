//! F-PFC, rate control, ECN and the watchdog under stock programs.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::fabric::Fabric;
use crate::support::{BINARY, assert_lossless, finish, number, runs};
use crate::{BACKENDS, machine};

/// Two hosts on one router, and two on the other, which one slow link joins.
const PAIR: &str = "incast --set topology={kind='mesh',dims=[2],hosts_per_router=2,rate='10M',host_rate='40M'} --set traffic=[]";
const MARKING: &str = "--set ecn={marking=true,min='3kB',max='6kB'}";

fn counter(fabric: &Fabric, node: &str, name: &str) -> u64 {
    let output = finish(&mut fabric.on(node, &format!("nstat -asz {name}"))).with_code(0).stdout;
    output.split_whitespace().nth(2).unwrap().parse().unwrap()
}

#[test]
fn f_pfc_keeps_an_incast_short_and_whole_on_either_backend() {
    let Some(_machine) = machine(&[]) else { return };
    let slow = "incast --set topology.rate=10M --set traffic.burst.rate=9M --set traffic.burst.burst={on='100ms',off='1s'} \
        --set traffic.probe.rate=100k --set duration=1s --set flow_control.kind=f-pfc";
    for run in runs::<2>(&format!("{slow} --vary engine.backend=af_xdp,af_packet")) {
        assert_lossless(&run);
        assert!(
            number(&run, "fabric.rate_frames") > 0.0
                && number(&run, "fabric.peak_queue_bytes") < 96e3
        );
    }
}

#[test]
fn a_small_switch_buffer_pauses_without_a_loss_or_drops_without_a_pause() {
    let Some(_machine) = machine(&[]) else { return };
    let crowded = format!(
        "{PAIR} --set flow_control={{switch_buffer='200kB'}} --set duration=500ms --set warmup=0s \
         --set adapter.buffer=30kB --set traffic=[{{name='t',from='h0-h1',to='h2',rate='12M'}}]"
    );
    let [pfc, fine, none] = runs(&format!("{crowded} --vary flow_control.kind=pfc,f-pfc,none"));
    assert_lossless(&pfc);
    assert_lossless(&fine);
    assert!(number(&pfc, "fabric.pause_frames") > 0.0 && number(&none, "traffic.t.lost") > 0.0);
    for run in [&pfc, &fine, &none] {
        assert!((1.0..200e3).contains(&number(run, "fabric.buffer.peak_bytes")));
    }
}

#[test]
fn each_algorithm_holds_stock_tcp_back_without_a_pause_and_hides_its_marks() {
    let Some(_machine) = machine(&["iperf3", "nstat", "ping"]) else { return };
    let algorithms = ["cmdpd", "dcqcn", "hpcc", "timely"];
    for (algorithm, (backend, version)) in
        algorithms.into_iter().zip(BACKENDS.into_iter().zip(["-4", "-6"]).cycle())
    {
        let fabric = Fabric::up(&format!(
            "{PAIR} --set rate_control.algorithm={algorithm} --set engine.backend={backend} --set flow_control={{xoff='400kB'}}"
        ));
        let report =
            fabric.iperf3("h0", "h2", &format!("{version} --time 2 --congestion cubic")).report();
        assert!(number(&report, "end.sum_received.bytes") > 0.0);
        finish(&mut fabric.on("h1", &format!("ping {version} -c 1 -s 4000 h3"))).with_code(0);
        let status = &fabric.status()["fabric"];
        assert!(
            number(status, "feedback_packets") > 0.0 && number(status, "pause_frames") == 0.0,
            "{algorithm}"
        );
        let seen = ["TcpInCsumErrors", "IpExtInCEPkts", "Ip6InCEPkts"]
            .map(|name| counter(&fabric, "h2", name));
        assert_eq!(seen, [0; 3], "{algorithm}");
    }
}

#[test]
fn a_datagram_that_a_router_cuts_up_is_still_answered() {
    let Some(_machine) = machine(&["ping"]) else { return };
    let fabric = Fabric::up(&format!(
        "{PAIR} --set rate_control.algorithm=timely --set topology.link=[{{ends=['r0','r1'],mtu=1280}}]"
    ));
    finish(&mut fabric.on("h0", "ping -4 -M dont -c 1 -s 1400 h2")).with_code(0);
    let status = &fabric.status()["fabric"];
    assert!(
        number(status, "fragmented_packets") == 2.0 && number(status, "feedback_packets") >= 1.0,
        "{status}"
    );
}

#[test]
fn with_marking_on_the_hosts_ask_for_ecn_and_their_kernels_see_every_mark() {
    let Some(_machine) = machine(&["iperf3", "nstat", "sysctl"]) else { return };
    for processes in ["shared", "per-router"] {
        let fabric = Fabric::up(&format!("{PAIR} {MARKING} --set engine.processes={processes}"));
        fabric.iperf3("h0", "h2", "-4 --time 1 --congestion cubic").report();
        fabric.iperf3("h0", "h2", "-6 --time 1 --congestion cubic").report();
        // Only a host that takes part in ECN is marked.
        finish(&mut fabric.on("h1", "sysctl -w net.ipv4.tcp_ecn=0")).with_code(0);
        fabric.iperf3("h1", "h3", "-4 --time 1 --congestion cubic").report();
        let [v4, v6] = ["IpExtInCEPkts", "Ip6InCEPkts"].map(|name| counter(&fabric, "h2", name));
        assert!(v4 > 0 && v6 > 0, "{processes}: {v4} {v6}");
        assert_eq!(counter(&fabric, "h3", "IpExtInCEPkts"), 0);
        assert_eq!((v4 + v6) as f64, number(&fabric.status(), "fabric.marked_packets"));
    }
}

#[test]
fn a_runs_tcp_is_marked_with_or_without_root_and_the_machines_setting_stays() {
    let Some(_machine) = machine(&["setpriv"]) else { return };
    let own_setting = || std::fs::read_to_string("/proc/sys/net/ipv4/tcp_ecn").unwrap();
    let before = own_setting();
    let traffic = "traffic=[{name='t',from='h0',to='h2',transport='tcp',congestion='cubic',flows={size='300kB'}}]";
    let run =
        format!("run {PAIR} {MARKING} --set {traffic} --set duration=1s --set warmup=0s --json");
    // Another user may not be able to reach the folder of the build.
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    let binary = folder.path().join("xorfabric");
    finish(Command::new("cp").arg(BINARY).arg(&binary)).with_code(0);
    for user in ["0", "65534"] {
        let mut command = Command::new("setpriv");
        command.args(["--reuid", user, "--regid", user, "--clear-groups"]).arg(&binary);
        let result = finish(command.args(run.split_whitespace())).with_code(0).json();
        assert!(number(&result["runs"][0], "fabric.marked_packets") > 0.0, "user {user}");
    }
    assert_eq!(own_setting(), before);
}

#[test]
fn the_watchdog_ends_a_storm_of_private_pauses_once() {
    let Some(_machine) = machine(&["ping"]) else { return };
    let fabric = Fabric::up(&format!(
        "{PAIR} --set flow_control={{watchdog='50ms',pause_encoding='private'}}"
    ));
    let ping = |code| finish(&mut fabric.on("h0", "ping -4 -c 3 -i 0.2 -W 1 h2")).with_code(code);
    fabric.link("h2 r1 pause-storm");
    ping(1);
    fabric.link("h2 r1 up");
    ping(0);
    let status = &fabric.status()["fabric"];
    let events = ["watchdog_detections", "watchdog_restores", "drops.watchdog"]
        .map(|path| number(status, path));
    assert_eq!(events, [1.0, 1.0, 3.0]);
}
