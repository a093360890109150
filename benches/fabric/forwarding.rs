//! One router on one core, beside DPDK and Open vSwitch on the same sockets.
//!
//! One veth joins the forwarder's two ports, and 64 frames circle through it. So no generator is in
//! the way, and all the kernel's work falls on the forwarder's core.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use crate::netns::Netns;
use crate::support::number;
use crate::wire::{Udp, Wire};
use crate::{ROUNDS, Target, last_core, peers, pin, report, routes};

const CIRCLING: u64 = 64;
const WARM_UP: Duration = Duration::from_millis(300);
const MEASURED: Duration = Duration::from_millis(1500);
const LOOK_EVERY: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq)]
enum Forwarder {
    Testpmd,
    OpenVswitch,
    Ours,
    /// With PFC, and as INT's source and sink, so that it adds, stamps and strips every frame.
    Loaded,
    ManyRoutes,
}

pub(crate) fn run() {
    use Forwarder::{Loaded, ManyRoutes, OpenVswitch, Ours, Testpmd};
    for (backend, peers) in [("af_xdp", &[Testpmd, OpenVswitch][..]), ("af_packet", &[Testpmd])] {
        for len in [64, 1500] {
            let all =
                [&[Ours, Loaded][..], peers, if len == 64 { &[ManyRoutes] } else { &[] }].concat();
            let round = |_| all.iter().map(|&one| measure(one, backend, len)).collect::<Vec<_>>();
            let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
            let of = |one| {
                let index = all.iter().position(|&other| other == one);
                rounds.iter().map(move |round| index.map_or(0.0, |index| round[index]))
            };
            let row = |what| format!("{backend}, {len} B: {what}");
            report(&row("xorfabric (Mpps)"), of(Ours), 3, Target::None);
            report(&row("testpmd (Mpps)"), of(Testpmd), 3, Target::None);
            if peers.contains(&OpenVswitch) {
                report(&row("Open vSwitch (Mpps)"), of(OpenVswitch), 3, Target::None);
            }
            let fastest = of(Testpmd).zip(of(OpenVswitch)).map(|(a, b)| a.max(b));
            let ratios = of(Ours).zip(fastest).map(|(ours, peer)| ours / peer);
            report(&row("times the faster peer"), ratios, 2, Target::AtLeast(1.0));
            let share = |one| of(one).zip(of(Ours)).map(|(with, without)| with / without);
            report(&row("with PFC and INT, times without"), share(Loaded), 2, Target::AtLeast(0.9));
            if all.contains(&ManyRoutes) {
                report(
                    &row("with 100,000 routes, times without"),
                    share(ManyRoutes),
                    2,
                    Target::None,
                );
            }
        }
    }
}

fn config(forwarder: Forwarder, backend: &str) -> String {
    let (source, sink, kind) = match forwarder {
        Forwarder::Loaded => ("int = 'source'", "int = 'sink'", "pfc"),
        _ => ("", "", "none"),
    };
    let many = if forwarder == Forwarder::ManyRoutes { routes::many().0 } else { String::new() };
    format!(
        "backend = '{backend}'\ncpus = [{}]\nflow_control.kind = '{kind}'\n\
         [[port]]\ninterface = 'in0'\naddress = '198.18.0.1/24'\n{source}\n\
         [[port]]\ninterface = 'out0'\naddress = '198.18.1.1/24'\n{sink}\n\
         [[neighbor]]\naddress = '198.18.1.2'\nmac = '02:00:00:00:00:01'\n\
         [[route]]\nto = '198.19.0.0/16'\nvia = '198.18.1.2'\n{many}",
        last_core()
    )
}

/// Millions of frames a second.
fn measure(forwarder: Forwarder, backend: &str, len: usize) -> f64 {
    let netns = Netns::new(false);
    // The MTU leaves room for INT.
    netns.join("in0", &netns, "out0", "mtu 1600");
    netns.run("ip link set in0 address 02:00:00:00:00:01");
    let (mut router, mut _peer) = (None, None);
    match forwarder {
        Forwarder::Testpmd => _peer = Some(peers::testpmd(&netns, backend, last_core())),
        Forwarder::OpenVswitch => _peer = Some(peers::open_vswitch(&netns, last_core())),
        _ => router = Some(netns.router(&config(forwarder, backend))),
    }
    let targets = match forwarder {
        Forwarder::ManyRoutes => routes::many().1,
        _ => (0..64).map(|host| Ipv4Addr::new(198, 19, 0, host)).collect(),
    };
    let wire = Wire::open(&netns, "out0", false);
    let (rate, fed) = netns.inside(|| circle(&wire, &targets, len, router.is_some()));

    if let Some(router) = router {
        // Every frame must have been forwarded until its TTL ran out, and none of them twice.
        std::thread::sleep(Duration::from_millis(200));
        let stats = router.stop();
        let forwarded = number(&stats["ports"][1], "packets");
        assert_eq!(number(&stats, "drops.ttl"), fed as f64, "{stats}");
        assert_eq!(number(&stats["ports"][0], "received"), forwarded + fed as f64, "{stats}");
        if forwarder == Forwarder::Loaded {
            assert_eq!(number(&stats["int"][0], "hop_latency_ns.samples"), forwarded, "{stats}");
        }
    }
    assert!(rate > 0.01, "the frames have stopped circling");
    rate
}

/// Gives the forwarding rate, and the frames that were fed in. A router's `expire`, and are replaced.
fn circle(wire: &Wire, targets: &[Ipv4Addr], len: usize, expire: bool) -> (f64, u64) {
    // On another core, feeding would take some of the kernel's work off the forwarder.
    pin(last_core());
    let feed = |number: u64, ttl| {
        let (from, to) =
            ((Ipv4Addr::new(203, 0, 113, 1), 7), targets[number as usize % targets.len()]);
        wire.send(&Udp { mac: [2, 0, 0, 0, 0, 1], from, to, class: 0, ttl, len }.frame());
    };
    // Their TTLs run out one by one: one in every 255 crossings of the veth.
    let before = crossings();
    (0..CIRCLING).for_each(|number| feed(number, 255 - 4 * number as u8));
    let (started, mut fed, mut first) = (Instant::now(), CIRCLING, None);
    loop {
        std::thread::sleep(LOOK_EVERY);
        let (crossed, now) = (crossings() - before, started.elapsed());
        let forwarded = crossed - fed;
        if now >= WARM_UP {
            let (since, earlier) = *first.get_or_insert((now, forwarded));
            if now >= since + MEASURED {
                return ((forwarded - earlier) as f64 / (now - since).as_secs_f64() / 1e6, fed);
            }
        }
        while expire && fed < CIRCLING + crossed / 255 {
            feed(fed, 255);
            fed += 1;
        }
    }
}

/// The frames that `in0` has received, by the kernel's count.
fn crossings() -> u64 {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let row = table.lines().find_map(|line| line.trim().strip_prefix("in0:")).unwrap();
    row.split_whitespace().nth(1).unwrap().parse().unwrap()
}
