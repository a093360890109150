//! Between Linux hosts that run stock programs.

use rustix::process::Signal;

use super::Bed;
use crate::fabric::start_until;
use crate::netns::Process;
use crate::support::{finish, number};
use crate::{BACKENDS, machine};

const FAR: [&str; 2] = ["198.18.1.2", "2001:2:1::2"];

/// The bytes that iperf3 gets from the first host to the second.
pub(super) fn transfer(bed: &Bed, to: &str, flags: &str) -> f64 {
    let mut server = bed.hosts[1].command("iperf3 --server --one-off --forceflush");
    let _server = Process(start_until(&mut server, "listening"));
    let mut client =
        bed.hosts[0].command(&format!("iperf3 --client {to} --json --bytes 20M {flags}"));
    number(&finish(&mut client).with_code(0).json(), "end.sum_received.bytes")
}

#[test]
fn ping_traceroute_path_mtu_discovery_and_tcp_work_in_both_versions() {
    let Some(_machine) = machine(&["ethtool", "ip", "iperf3", "ping", "tracepath", "traceroute"])
    else {
        return;
    };
    for backend in BACKENDS {
        let bed = Bed::with_hosts(["", "mtu 1400"]);
        let (router, host) = (bed.start(backend, ""), &bed.hosts[0]);
        assert!(host.run("ping -c 1 -W 5 -M dont -s 1472 198.18.1.2").contains("ttl=63"));
        assert!(host.run("ping -c 1 -W 5 -R 198.18.1.2").contains("\t198.18.1.1\n"));
        host.run("ping -c 1 -W 5 fe80::ff:fe00:1%eth0");
        for (far, own, nobody) in
            [(FAR[0], "198.18.0.1", "198.19.0.1"), (FAR[1], "2001:2::1", "2001:2:9::1")]
        {
            host.run(&format!("ping -c 1 -W 5 {own}; ping -c 1 -W 5 {far}"));
            let trace = host.run(&format!("traceroute -n -q 1 -w 5 {far}"));
            assert!(
                trace.lines().skip(1).filter_map(|l| l.split_whitespace().nth(1)).eq([own, far]),
                "{trace}"
            );
            let path = host.run(&format!("tracepath -n {far}"));
            assert!(path.contains("pmtu 1400 hops 2"), "{path}");
            let refused =
                finish(&mut host.command(&format!("ping -c 1 -W 5 {nobody}"))).with_code(1);
            assert!(refused.stdout.to_lowercase().contains("unreachable"), "{}", refused.stdout);
            assert!(transfer(&bed, far, "") > 1e7);
        }
        let ended = router.end(Signal::INT).with_code(0);
        assert_eq!(ended.stderr, "ready\n");
        let stats = ended.json();
        assert_eq!(
            (&stats["backend"], number(&stats, "fragmented_packets")),
            (&backend.into(), 1.0)
        );
        assert_eq!(number(&stats, "drops.malformed"), 0.0, "{stats}");
    }
}

#[test]
fn a_neighbour_that_changes_its_mac_is_found_again() {
    let Some(_machine) = machine(&["ethtool", "ip", "ping"]) else { return };
    let bed = Bed::with_hosts([""; 2]);
    let _router = bed.start("auto", "neighbor_timeout = '200ms'");
    for (far, mac) in FAR.into_iter().zip(["02:00:00:00:01:77", "02:00:00:00:01:78"]) {
        bed.hosts[0].run(&format!("ping -c 1 -W 5 {far}"));
        bed.hosts[1].run(&format!("ip link set eth0 address {mac}"));
        // This goes on until an answer comes.
        bed.hosts[0].run(&format!("ping -c 1 -i 0.1 -w 30 {far}"));
    }
}

#[test]
fn jumbo_frames_cross_on_every_queue_also_when_busy_polling() {
    let Some(_machine) = machine(&["ethtool", "ip", "iperf3", "ping"]) else { return };
    for (backend, busy_poll) in [("af_xdp", false), ("af_xdp", true), ("af_packet", true)] {
        let bed = Bed::with_hosts(["mtu 9000 numrxqueues 4 numtxqueues 4"; 2]);
        let router = bed.start(backend, &format!("busy_poll = {busy_poll}"));
        bed.hosts[0].run(
            "ping -c 1 -W 5 -M do -s 8972 198.18.1.2; ping -c 1 -W 5 -M do -s 8952 2001:2:1::2",
        );
        // So many connections use all queues, and one that was not bound would hang its own.
        assert!(transfer(&bed, FAR[0], "--parallel 32") > 0.0);
        let stats = router.stop();
        assert_eq!((number(&stats["ports"][0], "queues"), number(&stats, "drops.mtu")), (4.0, 0.0));
    }
}

#[test]
fn a_peer_that_leaves_its_checksums_unfinished_is_named() {
    let Some(_machine) = machine(&["ethtool", "ip", "ping", "traceroute"]) else { return };
    for backend in BACKENDS {
        let bed = Bed::with_hosts([""; 2]);
        bed.hosts[0].run("ethtool -K eth0 tx on");
        let router = bed.start(backend, "");
        bed.hosts[0].run("ping -c 1 -W 5 198.18.1.2; traceroute -n -q 1 -m 1 -w 5 198.18.1.2");
        let said = router.end(Signal::TERM).with_code(0).stderr;
        assert!(said.contains("warning: in0: a peer sends unfinished checksums"), "{said}");
        assert!(said.contains("ethtool -K") && !said.contains("out0"), "{said}");
    }
}
