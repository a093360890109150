//! Links that change while the router runs, as stock hosts see them.

use rustix::process::{Pid, Signal, kill_process};

use super::Bed;
use super::frames::{FIXED, UDP, settle, wires};
use crate::netns::Netns;
use crate::service::eventually;
use crate::support::{BINARY, finish, number};
use crate::{BACKENDS, machine};

fn pings(host: &Netns, arguments: &str) -> bool {
    finish(&mut host.command(&format!("ping -c 1 -W 1 {arguments}"))).code == Some(0)
}

#[test]
fn flows_leave_a_next_hop_that_is_cut_off_or_silent_and_come_back() {
    let Some(_machine) = machine(&["ethtool", "ip", "ping"]) else { return };
    for backend in BACKENDS {
        // Both gateways answer for all of 198.19.0.0/24 themselves.
        let (bed, other) = (Bed::with_hosts([""; 2]), Netns::new(false));
        bed.router.join("out1", &other, "eth0", "");
        other.run(
            "ip address add 198.18.2.2/24 dev eth0; ip route add 198.18.0.0/16 via 198.18.2.1",
        );
        [&bed.hosts[1], &other].iter().for_each(|own| {
            drop(own.run("ip link set lo up; ip route add local 198.19.0.0/24 dev lo"))
        });
        let more = "[[port]]\ninterface = 'out1'\naddress = '198.18.2.1/24'\n\
            [[route]]\nto = '198.19.0.0/24'\nvia = ['198.18.1.2', '198.18.2.2']";
        let router = bed.router.router(&Bed::config(backend, "", more));
        // Only the other gateway answers with a TTL of 9, less the router's hop.
        other.set("ipv4/ip_default_ttl", 9);
        let takes_other = |flow: usize| {
            let ended =
                finish(&mut bed.hosts[0].command(&format!("ping -c 1 -W 1 198.19.0.{flow}")));
            (ended.code == Some(0)).then(|| ended.stdout.contains("ttl=8 "))
        };
        let spread = || (1..=12).map(takes_other).collect::<Option<Vec<_>>>();
        let before = spread().unwrap();
        assert!(before.contains(&true) && before.contains(&false));
        for (fault, repair) in [
            (
                "ip link set eth0 down",
                "ip link set eth0 up; ip route add 198.18.0.0/16 via 198.18.2.1",
            ),
            ("ip link set eth0 arp off", "ip link set eth0 arp on"),
        ] {
            other.run(fault);
            assert!(eventually(|| spread() == Some(vec![false; 12])), "{backend}: {fault}");
            other.run(repair);
            assert!(eventually(|| spread().as_ref() == Some(&before)), "{backend}: {repair}");
        }
        router.stop();
    }
}

#[test]
fn frames_for_a_port_that_is_down_do_not_leave_when_it_is_up_again() {
    let Some(_machine) = machine(&["ip"]) else { return };
    for backend in BACKENDS {
        let bed = Bed::bare([""; 2], false);
        let ([near, far], router) = (wires(&bed), bed.start(backend, FIXED));
        // The router reads these frames as soon as it runs again, which is before it knows of the port.
        let process = Pid::from_child(&router.process.0);
        kill_process(process, Signal::STOP).unwrap();
        bed.router.run("ip link set out0 down");
        (0..10).for_each(|_| near.send(&UDP.frame()));
        kill_process(process, Signal::CONT).unwrap();
        settle(&near, 0);
        bed.router.run("ip link set out0 up");
        std::thread::sleep(std::time::Duration::from_millis(500));
        settle(&far, 1);
        assert_eq!(number(&router.stop(), "drops.link_down"), 10.0, "{backend}");
    }
}

#[test]
fn a_lowered_mtu_is_reported_to_senders_and_a_new_mac_reaches_the_neighbors() {
    let Some(_machine) = machine(&["ethtool", "ip", "ping"]) else { return };
    for backend in BACKENDS {
        let bed = Bed::with_hosts([""; 2]);
        let (router, host) = (bed.start(backend, ""), &bed.hosts[0]);
        assert!(pings(host, "-M do -s 1472 198.18.1.2") && pings(host, "2001:2:1::2"));
        bed.router.run("ip link set out0 mtu 1300");
        let knows_mtu = || {
            !pings(host, "-M do -s 1472 198.18.1.2")
                && host.run("ip route get 198.18.1.2").contains("mtu 1300")
        };
        assert!(eventually(knows_mtu) && pings(host, "-M do -s 1272 198.18.1.2"), "{backend}");

        bed.router.run("ip link set in0 address 02:00:00:00:00:77");
        for address in ["198.18.0.1", "2001:2::1"] {
            assert!(
                eventually(|| host.run(&format!("ip neighbor show {address}")).contains(":00:77")),
                "{backend}"
            );
        }
        assert!(pings(host, "198.18.1.2") && pings(host, "2001:2:1::2"));
        router.stop();
    }
}

#[test]
fn a_snooping_bridge_learns_the_routers_groups_and_a_taken_address_is_named() {
    let Some(_machine) = machine(&["bridge", "ethtool", "ip"]) else { return };
    let bed = Bed::with_hosts([""; 2]);
    bed.hosts[0].run("ip link add br0 type bridge mcast_snooping 1; ip link set eth0 master br0; ip link set br0 up");
    bed.hosts[1].run("ip address add 2001:2:1::1/64 dev eth0 nodad");
    let router = bed.start("auto", "");
    assert!(eventually(|| bed.hosts[0]
        .run("bridge mdb show")
        .contains("port eth0 grp ff02::1:ff00:1 ")));
    let said = router.end(Signal::TERM).with_code(0).stderr;
    assert!(
        said.contains("out0: another node on the link has 2001:2:1::1") && !said.contains("in0:"),
        "{said}"
    );
}

#[test]
fn the_doctor_reads_an_interface_and_names_what_will_not_work() {
    let Some(_machine) = machine(&["ethtool", "ip"]) else { return };
    let bed = Bed::bare(["numrxqueues 4", "numrxqueues 40"], false);
    bed.router.run("ethtool -K in0 gro on");
    let doctor =
        |arguments: &str| finish(&mut bed.router.command(&format!("{BINARY} doctor {arguments}")));
    let found = doctor("in0 --json").with_code(0).json();
    assert!(
        found["driver"] == "veth" && number(&found, "queues") == 4.0 && found["zero_copy"] != true,
        "{found}"
    );
    assert!(
        found["offloads"].as_array().unwrap().contains(&"rx-gro".into())
            && found["problems"][0].is_null(),
        "{found}"
    );
    assert!(doctor("out0").with_code(0).stdout.contains("ethtool -L out0"));
    assert!(doctor("out1").with_code(2).stderr.contains("did you mean `out0`?"));
}
