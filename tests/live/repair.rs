//! End-to-end repair under stock programs.

use crate::fabric::Fabric;
use crate::support::{finish, number};
use crate::{BACKENDS, machine};

#[test]
fn no_ping_is_lost_and_tcp_goes_on_when_a_spine_dies_under_parity() {
    let Some(_machine) = machine(&["iperf3", "ping"]) else { return };
    for (backend, version) in BACKENDS.into_iter().zip(["-4", "-6"]) {
        // The spine's links lose all packets and no hello, so no router ever learns of it.
        let fabric = Fabric::up(&format!(
            "dead-spine --set topology={{kind='leaf-spine',leaves=2,spines=4,hosts_per_router=1,rate='20M',link=[{{ends=['r0','r3'],loss=1}}]}} \
             --set fault=[] --set repair.paths=all --set engine.backend={backend} --set telemetry.int=true"
        ));
        let pings =
            finish(&mut fabric.on("h0", &format!("ping {version} -q -c 40 -i 0.02 -w 20 h1")))
                .with_code(0)
                .stdout;
        assert!(pings.contains(" 40 received") && !pings.contains("duplicates"), "{pings}");
        let report =
            fabric.iperf3("h0", "h1", &format!("{version} --time 1 --congestion cubic")).report();
        assert!(number(&report, "end.sum_received.bytes") > 0.0);
        let status = fabric.status();
        assert!(
            number(&status, "fabric.repaired_packets") > 0.0
                && number(&status, "fabric.drops.link_loss") > 40.0
        );
        assert_eq!(number(&status, "fabric.drops.malformed"), 0.0);
    }
}

#[test]
fn tcp_is_repaired_over_either_ip_and_traceroute_still_sees_each_router() {
    let Some(_machine) = machine(&["iperf3", "nstat", "traceroute"]) else { return };
    for (backend, version) in BACKENDS.into_iter().zip(["-4", "-6"]) {
        let fabric = Fabric::up(&format!(
            "lossy-path --set topology.rate=20M --set repair={{segment='dynamic'}} --set engine.backend={backend} --set telemetry.int=true"
        ));
        let report =
            fabric.iperf3("h0", "h15", &format!("{version} --time 2 --congestion cubic")).report();
        let status = fabric.status();
        assert!(
            number(&status, "fabric.repaired_packets") > 0.0
                && number(&report, "end.sum_received.bytes") > 0.0
        );
        assert_eq!(
            ["malformed", "undecodable", "mtu"]
                .map(|reason| number(&status["fabric"]["drops"], reason)),
            [0.0; 3]
        );
        let errors =
            finish(&mut fabric.on("h15", "nstat -asz TcpInCsumErrors")).with_code(0).stdout;
        assert_eq!(errors.split_whitespace().nth(2), Some("0"), "{errors}");

        // Of five probes for each hop, some are answered in spite of the loss.
        let hops = finish(&mut fabric.on("h0", &format!("traceroute {version} -q 5 -w 1 h15")))
            .with_code(0)
            .stdout;
        let lines: Vec<_> = hops.lines().skip(1).collect();
        assert!(
            lines.len() == 6
                && lines[..5].iter().all(|line| line.contains(" r") && !line.contains("h15")),
            "{hops}"
        );
    }
}
