//! The kernel's TCP, under stock programs and as a transport.

use serde_json::Value;

use crate::support::number;
use crate::{lab, output, program};

fn received_bps(run: &Value, traffic: &str) -> f64 {
    number(&serde_json::from_str(output(run, traffic)).unwrap(), "end.sum_received.bits_per_second")
}

#[test]
fn one_iperf3_stream_fills_the_link_across_five_routers() {
    let Some(lab) = lab(&["iperf3"]) else { return };
    for (client, flags) in
        [("-4", ""), ("-6 -C bbr", "--set topology.mtu=9000 --set adapter.buffer=30kB")]
    {
        let client = format!("iperf3 -c h15 -n 150M --json {client}");
        let traffic = program("server", "h15", "0s", "iperf3 -s -1")
            + &program("client", "h0", "5ms", &client);
        let [run] = lab.save(&traffic).runs(flags);
        assert!(
            (90e9..100e9).contains(&received_bps(&run, "client")),
            "{client}: {}",
            received_bps(&run, "client")
        );
        assert_eq!(run["fabric"]["refused"], 0);
    }
}

#[test]
fn two_servers_on_one_guest_share_its_link() {
    let Some(lab) = lab(&["iperf3"]) else { return };
    let traffic = program("servers", "h15", "0s", "iperf3 -s -1 -p 1 & iperf3 -s -1 -p 2; wait")
        + &program("a", "h0", "5ms", "iperf3 -c h15 -p 1 -n 50M --json")
        + &program("b", "h4", "5ms", "iperf3 -c h15 -p 2 -n 50M --json");
    let [run] = lab.save(&format!("flow_control.xoff = '100kB'\n{traffic}")).runs("");
    let rates = ["a", "b"].map(|name| received_bps(&run, name));
    assert!(rates.iter().all(|bps| (40e9..60e9).contains(bps)), "{rates:?}");
}

#[test]
fn a_cost_for_each_packet_limits_a_host_to_that_rate() {
    let Some(lab) = lab(&[]) else { return };
    let flow = "traffic = [{ name = 't', from = 'h0', to = 'h15', transport = 'tcp', flows.size = '1GB', stop = '6ms' }]";
    let [run] = lab
        .save(&format!("duration = '6ms'\nwarmup = '2ms'\nguest.packet_cost = '1us'\n{flow}"))
        .runs("");
    let bps = number(&run, "traffic.t.throughput_bps");
    assert!((11.5e9..12.3e9).contains(&bps), "{bps}");
}

#[test]
fn in_an_incast_dctcp_holds_the_queue_at_its_threshold_and_cubic_fills_the_buffer() {
    let Some(lab) = lab(&[]) else { return };
    let scenario = "duration = '20ms'\nwarmup = '3ms'\nflow_control = { kind = 'none', buffer = '2MB' }
        traffic = [{ name = 't', from = 'h1-h16', to = 'h0', transport = 'tcp', flows.size = '1GB', stop = '20ms' }]";
    // A k=4 fat-tree has only 15 other hosts.
    let runs = lab.save(scenario).runs::<2>(
        "--set topology.k=6 --vary traffic.t.congestion=dctcp,cubic --set drain_timeout=1ms",
    );
    let [dctcp, cubic] = runs.each_ref().map(|run| {
        let peaks = run["timeline"]["peak_queue_bytes"].as_array().unwrap();
        peaks[15..].iter().map(|bytes| bytes.as_f64().unwrap()).fold(0.0, f64::max)
    });
    assert!((250e3..450e3).contains(&dctcp) && cubic > 1.95e6, "{dctcp} {cubic}");
    assert!(
        number(&runs[0], "traffic.t.fairness") > 0.9
            && number(&runs[0], "traffic.t.throughput_bps") > 95e9
    );
    assert_eq!(
        runs.each_ref().map(|run| number(run, "fabric.drops.buffer_full") > 0.0),
        [false, true]
    );
}

#[test]
fn a_short_flow_takes_a_handshake_more_than_its_ideal_time() {
    let Some(lab) = lab(&[]) else { return };
    let flows = "traffic = [{ name = 't', from = 'h0', to = 'h15', transport = 'tcp', flows.size = 1000, rate = '80M', class = 1 }]";
    for run in lab.save(&format!("duration = '10ms'\n{flows}")).runs::<2>("--vary seed=1,2") {
        let flows = &run["traffic"]["t"]["flows"];
        assert!(number(flows, "finished") > 70.0 && flows["unfinished"] == 0, "{flows}");
        // Two round trips of 12 µs, and what the NICs and the clock's grain add.
        assert!((24e3..31e3).contains(&number(flows, "completion_ns.p50")), "{flows}");
    }
}

#[test]
fn a_guest_is_set_up_as_a_live_host_and_others_answer_as_idle_hosts_do() {
    let Some(lab) = lab(&["ip", "curl", "traceroute"]) else { return };
    let line = "hostname; ip -o address show eth0; cat /sys/class/net/eth0/mtu /proc/sys/net/ipv4/tcp_ecn /proc/sys/net/ipv4/tcp_rmem
        for version in 4 6; do curl -s$version --noproxy '*' h9; echo curl $?; done; traceroute -q 1 h15; ip route get 192.0.2.1 2>&1; true";
    let settings = "ecn.marking = true\nguest.sysctl.net.ipv4.tcp_rmem = [4096, 9000, 70000]\n";
    let [run] = lab
        .save(&format!("{settings}{}", program("p", "h3", "0s", line)))
        .runs("--set topology.mtu=4000");
    let printed = output(&run, "p");
    for part in [
        "h3\n",
        "198.18.0.4/32",
        "2001:2::4/128",
        "\n4000\n1\n4096\t9000\t70000\n",
        "curl 7\ncurl 7\n",
        " 6  h15 ",
        "unreachable",
    ] {
        assert!(printed.contains(part), "{part:?} is not in\n{printed}");
    }
}

#[test]
fn what_a_guest_cannot_keep_up_with_is_not_blamed_on_the_fabric() {
    let Some(lab) = lab(&["socat"]) else { return };
    let flows = "[[traffic]]\nname = 't'\nfrom = 'h0'\nto = 'h15'\ntransport = 'tcp'\nflows.size = 1000\nload = 0.05\n";
    let deaf = program("deaf", "h1", "0s", "timeout 0.01 socat -u UDP-RECV:7 EXEC:'sleep 1'");
    let flood = program("flood", "h2", "1ms", "head -c 2M /dev/zero | socat -u -b 1000 - UDP:h1:7");
    let [run] = lab.save(&format!("duration = '2ms'\n{flows}{deaf}{flood}")).runs("");
    assert!(
        run["fidelity"]["reasons"][0]
            .as_str()
            .unwrap()
            .contains("h0 has more than 250 new TCP connections")
    );
    assert_eq!(run["traffic"]["t"]["flows"]["unfinished"], 0, "{}", run["guests"]);
    assert!(number(&run, "guests.dropped_packets") > 1000.0, "{}", run["guests"]);
}
