//! Taking interfaces, and giving them back.

use std::io::{BufRead, BufReader};
use std::path::Path;

use rustix::process::Signal;
use xorfabric_dataplane::{Backend, Socket};
use xorfabric_deploy::Interface;

use super::Bed;
use crate::fabric::start_until;
use crate::netns::Process;
use crate::support::finish;
use crate::wire::Wire;
use crate::{BACKENDS, machine};

const DEFERRED: &str = "\n2\n200000\n";

fn settings(bed: &Bed) -> String {
    let of = |port| {
        let shown = bed.router.run(&format!(
            "ip -details link show {port}; ethtool -k {port}; \
             cat /sys/class/net/{port}/napi_defer_hard_irqs /sys/class/net/{port}/gro_flush_timeout"
        ));
        // An interface that has once been up keeps its queueing discipline.
        shown.replace("noop", "noqueue")
    };
    of("in0") + &of("out0")
}

#[test]
fn interfaces_are_left_as_they_were_found() {
    let Some(_machine) = machine(&["ethtool", "ip"]) else { return };
    for (backend, changed) in
        [("af_xdp", "rx-vlan-offload: off"), ("af_packet", "generic-receive-offload: off")]
    {
        let bed = Bed::bare([""; 2], false);
        bed.router.run("ethtool -K in0 gro on; ethtool -K out0 gro on; ip link set out0 down");
        let before = settings(&bed);
        let router = bed.start(backend, "busy_poll = true");
        let during = settings(&bed);
        assert!(during.contains(changed) && !before.contains(changed), "{during}");
        // Nothing can poll a veth's driver, so deferring its interrupts would only delay frames.
        assert!(!during.contains("DOWN") && !during.contains(DEFERRED), "{during}");
        router.stop();
        assert_eq!(settings(&bed), before);
    }
}

#[test]
fn interrupts_are_deferred_only_for_the_loan_and_only_through_the_right_sysfs() {
    let Some(_machine) = machine(&["ethtool", "ip"]) else { return };
    let bed = Bed::bare([""; 2], false);
    let before = settings(&bed);
    let mut command = bed.router.service("sh -c");
    let shell = Process(start_until(command.arg("echo mounted; exec sleep 60"), "mounted"));
    bed.router.inside(|| {
        let found = Interface::all().unwrap().into_iter().find(|one| one.name == "in0");
        let mut guard = found.unwrap().borrow(true).unwrap();
        assert!(guard.defer_interrupts(Path::new("/sys")).is_err());
        guard.defer_interrupts(Path::new(&format!("/proc/{}/root/sys", shell.0.id()))).unwrap();
        assert!(settings(&bed).contains(DEFERRED));
    });
    assert_eq!(settings(&bed), before);
}

#[test]
fn a_hundred_restarts_in_a_row_succeed_also_after_a_kill() {
    let Some(_machine) = machine(&["ethtool", "ip", "ping"]) else { return };
    let bed = Bed::with_hosts([""; 2]);
    for backend in BACKENDS {
        for signal in [Signal::TERM, Signal::KILL].into_iter().cycle().take(100) {
            let (mut command, _file) = bed.router.router_command(&Bed::config(backend, "", ""), "");
            let mut router = Process(command.spawn().unwrap());
            let mut lines = BufReader::new(router.0.stdout.take().unwrap()).lines();
            assert_eq!(lines.next().unwrap().unwrap(), "ready");
            bed.hosts[0].run("ping -c 1 -W 5 198.18.1.2");
            assert_eq!(router.end(signal), (signal == Signal::TERM).then_some(0));
        }
    }
}

#[test]
fn an_error_names_the_interface_the_queue_and_the_remedy() {
    let Some(_machine) = machine(&["ip"]) else { return };
    let refused = |bed: &Bed, config: &str, code, parts: &[&str]| {
        let (mut command, _file) = bed.router.router_command(config, "");
        let ended = finish(&mut command).with_code(code);
        assert!(
            ended.stdout.is_empty() && parts.iter().all(|part| ended.stderr.contains(part)),
            "{}",
            ended.stderr
        );
    };
    let config = Bed::config("af_xdp", "", "");
    let many = Bed::bare(["", "numrxqueues 40 numtxqueues 40"], false);
    refused(&many, &config, 1, &["out0: queue 32", "ethtool -L out0"]);

    let bed = Bed::bare([""; 2], false);
    refused(&bed, &config.replace("'out0'", "'out1'"), 2, &[":7:", "did you mean `out0`?"]);
    refused(&bed, &config.replace("'out0'", "'lo'"), 2, &[":7:", "lo is no Ethernet interface"]);
    let mut router = bed.router.router(&config);
    for backend in ["af_xdp", "af_packet", "auto"] {
        refused(&bed, &Bed::config(backend, "", ""), 1, &["in0: another router"]);
    }
    let other = Bed::bare([""; 2], false);
    let _socket =
        other.router.inside(|| Socket::open(Backend::AfXdp, "out0", 1518, 64, false).unwrap());
    refused(&other, &Bed::config("auto", "", ""), 1, &["out0: another XDP program"]);

    bed.router.run("ip link delete out0");
    router.process.0.wait().unwrap();
    assert!(router.end(Signal::TERM).with_code(1).stderr.contains("out0: the interface has gone"));
}

#[test]
fn forwarding_goes_on_after_either_end_of_a_link_was_down() {
    let Some(_machine) = machine(&["ethtool", "ip", "ping"]) else { return };
    for backend in BACKENDS {
        let bed = Bed::with_hosts([""; 2]);
        let fixed = "neighbor = [{ address = '198.18.1.2', mac = '02:00:00:00:01:02' }]";
        bed.hosts[1].run("ip link set eth0 address 02:00:00:00:01:02");
        let wire = Wire::open(&bed.hosts[0], "eth0", false);
        for (netns, interface) in [(&bed.router, "out0"), (&bed.hosts[1], "eth0")] {
            let router = bed.start(backend, fixed);
            netns.run(&format!("ip link set {interface} down"));
            // More than a ring holds, and then long enough for the router to give up on the port.
            (0..1000).for_each(|_| wire.send(&super::frames::UDP.frame()));
            finish(&mut bed.hosts[0].command("ping -c 1 -W 1 198.18.1.2")).with_code(1);
            netns.run(&format!("ip link set {interface} up"));
            bed.hosts[1].run("ip route replace 198.18.0.0/15 via 198.18.1.1");
            bed.hosts[0].run("ping -c 1 -i 0.1 -w 30 198.18.1.2");
            let stats = router.stop();
            assert!(
                stats["drops"]["link_down"].as_u64() > Some(0),
                "{backend}, {interface}: {stats}"
            );
        }
    }
}
