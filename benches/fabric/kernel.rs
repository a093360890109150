//! Comparisons with the kernel's own routing: TCP through five routers, and ping through one.

use std::process::Stdio;

use crate::fabric::{Fabric, start_until};
use crate::netns::{Netns, Process};
use crate::support::{finish, number};
use crate::{ROUNDS, Target, last_core, report};

const IPERF3: &str = "--time 3 --congestion cubic";
const PINGS: usize = 1000;

/// Returns the namespaces of two hosts and the `routers` routers between them. Link n has the network 198.18.n.0/24,
/// and its ends are 1 and 2. Unless `kernel` is true, the routers are left without addresses.
fn chain(routers: usize, kernel: bool) -> Vec<Netns> {
    let nodes: Vec<_> = (0..routers + 2).map(|_| Netns::new(false)).collect();
    (0..=routers).for_each(|link| nodes[link].join("right", &nodes[link + 1], "left", ""));
    for (n, node) in nodes.iter().enumerate().filter(|&(n, _)| kernel || n == 0 || n > routers) {
        node.set("ipv4/ip_forward", 1);
        if n <= routers {
            node.run(&format!("ip address add 198.18.{n}.1/24 dev right; ip route add 198.18.0.0/16 via 198.18.{n}.2"));
        }
        if let Some(link) = n.checked_sub(1) {
            node.run(&format!("ip address add 198.18.{link}.2/24 dev left; ip route replace 198.18.0.0/24 via 198.18.{link}.1 metric 1"));
        }
    }
    nodes
}

/// Measures stock iperf3 across a k=4 fat-tree, and across five of the kernel's routers with all offloads.
pub(crate) fn throughput() {
    let nodes = chain(5, true);
    let kernel = || {
        let mut server = nodes[6].command("iperf3 --server --one-off --forceflush");
        let _server = Process(start_until(&mut server, "listening"));
        let mut client = nodes[0].command(&format!("iperf3 --client 198.18.5.2 --json {IPERF3}"));
        finish(client.stdin(Stdio::null())).with_code(0).json()
    };
    let variants = [
        ("memory wiring and offload", "memory --set adapter.offload=true"),
        ("memory wiring", "memory"),
        ("veth wiring on af_xdp", "veth"),
    ];
    let fabrics = variants.map(|(_, wiring)| {
        Fabric::up(&format!("incast --set topology.rate=unlimited --set telemetry.int=false --set engine.wiring={wiring}"))
    });
    let round = |_| {
        let ours = fabrics.iter().map(|fabric| fabric.iperf3("h0", "h15", IPERF3).report());
        let reports = ours.chain(std::iter::once_with(kernel));
        reports.map(|report| number(&report, "end.sum_received.bits_per_second") / 1e9).collect()
    };
    let rounds: Vec<Vec<_>> = (0..ROUNDS).map(round).collect();
    for (index, name) in variants.iter().map(|variant| variant.0).chain(["the kernel"]).enumerate()
    {
        report(&format!("With {name} (Gbit/s)"), rounds.iter().map(|r| r[index]), 2, Target::None);
    }
    let ratios = rounds.iter().map(|round| round[0] / round[3]);
    report("Memory wiring and offload, times the kernel", ratios, 2, Target::AtLeast(0.7));
}

/// Measures the RTT through one router, with one ping every 2 ms.
pub(crate) fn ping() {
    let variants = [
        ("the kernel", None),
        ("af_xdp", Some("backend = 'af_xdp'")),
        ("af_xdp, busy_poll", Some("backend = 'af_xdp'\nbusy_poll = true")),
        ("af_packet", Some("backend = 'af_packet'")),
        ("af_packet, busy_poll", Some("backend = 'af_packet'\nbusy_poll = true")),
    ];
    let measure = |&(_, keys): &(_, Option<&str>)| {
        let nodes = chain(1, keys.is_none());
        let _router = keys.map(|keys| {
            nodes[1].router(&format!(
                "{keys}\ncpus = [{}]\nport = [{{ interface = 'left', address = '198.18.0.2/24' }},\
                 {{ interface = 'right', address = '198.18.1.1/24' }}]",
                last_core()
            ))
        });
        nodes[0].run("ping -c 1 198.18.1.2");
        let printed = nodes[0].run(&format!("taskset 1 ping -i 0.002 -c {PINGS} 198.18.1.2"));
        let time =
            |line: &str| line.split_once("time=")?.1.strip_suffix(" ms")?.parse::<f64>().ok();
        let mut times: Vec<_> = printed.lines().filter_map(time).collect();
        assert_eq!(times.len(), PINGS, "{printed}");
        times.sort_by(f64::total_cmp);
        [PINGS / 2, PINGS * 99 / 100].map(|rank| times[rank] * 1e3)
    };
    let rounds: Vec<Vec<_>> = (0..ROUNDS).map(|_| variants.iter().map(measure).collect()).collect();
    for (index, (name, _)) in variants.iter().enumerate() {
        for (which, percentile) in ["p50", "p99"].into_iter().enumerate() {
            let samples = rounds.iter().map(|round| round[index][which]);
            report(&format!("Through {name}: {percentile} (µs)"), samples, 0, Target::None);
        }
    }
}
