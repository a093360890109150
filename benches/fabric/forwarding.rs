//! One router on one core, beside DPDK and Open vSwitch on the same sockets.
//!
//! One veth joins the forwarder's two ports, and 64 frames circle through it. So no generator is in
//! the way, and all the kernel's work falls on the forwarder's core.
//!
//! The machine's speed changes within a second. So all forwarders are started at once, each on a veth
//! of its own, and take short turns while the others are stopped by a signal.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::netns::{Netns, Router};
use crate::peers::{self, Peer};
use crate::support::number;
use crate::wire::{Udp, Wire};
use crate::{ROUNDS, Target, last_core, pin, report, routes};

const CIRCLING: u64 = 64;
const TURNS: usize = 12;
/// The warm-up with which each turn starts.
const WARM_UP: Duration = Duration::from_millis(20);
const MEASURED: Duration = Duration::from_millis(80);
const LOOK_EVERY: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq)]
enum Forwarder {
    /// DPDK's testpmd with this burst size, which is its default or ours.
    Testpmd(usize),
    /// Open vSwitch with this XDP mode, which is its default or ours.
    OpenVswitch(&'static str),
    Ours,
    /// Our router with PFC, and as INT source and sink, so that it adds, stamps and strips INT on every frame.
    Loaded,
    ManyRoutes,
    /// Our router with PFC on so many threads. Each has a core, a queue of the veth, and 64 frames.
    Threads(usize),
}

/// Compares the router on two threads with that on one.
pub(crate) fn threads() {
    for backend in crate::BACKENDS {
        let mut loops = [1, 2].map(|count| Loop::start(Forwarder::Threads(count), backend, 64));
        let rounds: Vec<_> = (0..ROUNDS).map(|_| round(&mut loops)).collect();
        loops.into_iter().for_each(Loop::check);
        report(
            &format!("{backend}: one thread (Mpps)"),
            rounds.iter().map(|own| own[0]),
            3,
            Target::None,
        );
        let ratios = rounds.iter().map(|own| own[1] / own[0]);
        report(&format!("{backend}: two threads, times one"), ratios, 2, Target::AtLeast(1.6));
    }
}

/// Returns a function that measures the router's seconds for each frame of 1500 bytes on AF_XDP.
pub(crate) fn lone_hop() -> impl FnMut() -> f64 {
    let mut loops = [Loop::start(Forwarder::Ours, "af_xdp", 1500)];
    move || 1e-6 / round(&mut loops)[0]
}

impl Forwarder {
    fn threads(self) -> usize {
        if let Self::Threads(count) = self { count } else { 1 }
    }
}

pub(crate) fn run() {
    use Forwarder::{Loaded, ManyRoutes, OpenVswitch, Ours, Testpmd};
    let peers = [Testpmd(32), Testpmd(64), OpenVswitch("best-effort"), OpenVswitch("generic")];
    for (backend, peers) in [("af_xdp", &peers[..]), ("af_packet", &peers[..2])] {
        for len in [64, 1500] {
            let all =
                [&[Ours, Loaded][..], peers, if len == 64 { &[ManyRoutes] } else { &[] }].concat();
            let mut loops: Vec<_> = all.iter().map(|&one| Loop::start(one, backend, len)).collect();
            let rounds: Vec<_> = (0..ROUNDS).map(|_| round(&mut loops)).collect();
            loops.into_iter().for_each(Loop::check);
            let of = |one| {
                let index = all.iter().position(|&other| other == one);
                rounds.iter().map(move |round| index.map_or(0.0, |index| round[index]))
            };
            let row = |what| format!("{backend}, {len} B: {what}");
            report(&row("xorfabric (Mpps)"), of(Ours), 3, Target::None);
            for &peer in peers {
                let name = match peer {
                    Testpmd(burst) => format!("testpmd, bursts of {burst}"),
                    OpenVswitch(mode) => format!("Open vSwitch, {mode} XDP"),
                    _ => unreachable!(),
                };
                report(&format!("{backend}, {len} B: {name} (Mpps)"), of(peer), 3, Target::None);
            }
            let fastest =
                |round: &Vec<f64>| round[2..2 + peers.len()].iter().copied().fold(0.0, f64::max);
            let ratios = of(Ours).zip(rounds.iter().map(fastest)).map(|(ours, peer)| ours / peer);
            report(&row("times the fastest peer"), ratios, 2, Target::AtLeast(1.0));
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
        Forwarder::Threads(_) => ("", "", "pfc"),
        _ => ("", "", "none"),
    };
    let many = if forwarder == Forwarder::ManyRoutes { routes::many().0 } else { String::new() };
    let threads = forwarder.threads();
    format!(
        "backend = '{backend}'\nthreads = {threads}\ncpus = {:?}\nflow_control.kind = '{kind}'\n\
         [[port]]\ninterface = 'in0'\naddress = '198.18.0.1/24'\n{source}\n\
         [[port]]\ninterface = 'out0'\naddress = '198.18.1.1/24'\n{sink}\n\
         [[neighbor]]\naddress = '198.18.1.2'\nmac = '02:00:00:00:00:01'\n\
         [[route]]\nto = '198.19.0.0/16'\nvia = '198.18.1.2'\n{many}",
        Vec::from_iter(last_core() + 1 - threads..=last_core())
    )
}

/// Runs one round, and returns each loop's forwarding rate in Mpps.
fn round(loops: &mut [Loop]) -> Vec<f64> {
    let mut sums = vec![0.0; loops.len()];
    for _ in 0..TURNS {
        loops.iter_mut().zip(&mut sums).for_each(|(one, sum)| *sum += one.turn() / TURNS as f64);
    }
    sums
}

/// A forwarder on its veth. It is stopped between its turns.
struct Loop {
    forwarder: Forwarder,
    process: Pid,
    router: Option<Router>,
    _peer: Option<Peer>,
    feeder: Feeder,
    netns: Netns,
}

impl Loop {
    fn start(forwarder: Forwarder, backend: &str, len: usize) -> Self {
        let netns = Netns::new(false);
        // The MTU leaves room for INT.
        netns.join(
            "in0",
            &netns,
            "out0",
            &match forwarder {
                Forwarder::Threads(count) => {
                    format!("mtu 1600 numrxqueues {count} numtxqueues {count}")
                }
                _ => "mtu 1600".into(),
            },
        );
        netns.run("ip link set in0 address 02:00:00:00:00:01");
        let (router, peer) = match forwarder {
            Forwarder::Testpmd(burst) => {
                (None, Some(peers::testpmd(&netns, backend, burst, last_core())))
            }
            Forwarder::OpenVswitch(mode) => {
                (None, Some(peers::open_vswitch(&netns, mode, last_core())))
            }
            _ => (Some(netns.router(&config(forwarder, backend))), None),
        };
        let ours = router.as_ref().map(|router| Pid::from_child(&router.process.0));
        let process = ours.or(peer.as_ref().map(Peer::forwarding_process)).unwrap();
        kill_process(process, Signal::STOP).unwrap();

        let targets = match forwarder {
            Forwarder::ManyRoutes => routes::many().1,
            _ => (0..64).map(|host| Ipv4Addr::new(198, 19, 0, host)).collect(),
        };
        let wire = if forwarder.threads() > 1 {
            Wire::by_flow(&netns, "out0")
        } else {
            Wire::open(&netns, "out0", false)
        };
        let before = netns.inside(crossings);
        let circling = CIRCLING * forwarder.threads() as u64;
        let mut feeder =
            Feeder { wire, targets, len, circling, expire: router.is_some(), before, fed: 0 };
        // The frames' TTLs run out one by one: one in every 255 crossings of the veth.
        (0..circling)
            .for_each(|number| feeder.feed(255 - (256 * number / circling).min(254) as u8));
        Self { forwarder, process, router, _peer: peer, feeder, netns }
    }

    /// Lets the forwarder run for one turn, and returns its rate in Mpps.
    fn turn(&mut self) -> f64 {
        kill_process(self.process, Signal::CONT).unwrap();
        let rate = self.netns.inside(|| self.feeder.watch());
        kill_process(self.process, Signal::STOP).unwrap();
        assert!(rate > 0.0, "the frames have stopped circling");
        rate
    }

    /// Asserts that our router forwarded every frame until its TTL ran out, and no frame twice.
    fn check(self) {
        kill_process(self.process, Signal::CONT).unwrap();
        let Some(router) = self.router else { return };
        std::thread::sleep(Duration::from_secs(1));
        let (stats, fed) = (router.stop(), self.feeder.fed as f64);
        let forwarded = number(&stats["ports"][1], "packets");
        assert_eq!(number(&stats, "drops.ttl"), fed, "{stats}");
        assert_eq!(number(&stats["ports"][0], "received"), forwarded + fed, "{stats}");
        if self.forwarder == Forwarder::Loaded {
            assert_eq!(number(&stats["int"][0], "hop_latency_ns.samples"), forwarded, "{stats}");
        }
    }
}

struct Feeder {
    wire: Wire,
    targets: Vec<Ipv4Addr>,
    len: usize,
    circling: u64,
    /// Whether frames lose TTL, and so must be replaced.
    expire: bool,
    /// The veth's count of crossings before the first frame was fed.
    before: u64,
    fed: u64,
}

impl Feeder {
    fn feed(&mut self, ttl: u8) {
        let (from, len) = ((Ipv4Addr::new(203, 0, 113, 1), 7), self.len);
        let to = self.targets[self.fed as usize % self.targets.len()];
        self.wire.send(&Udp { mac: [2, 0, 0, 0, 0, 1], from, to, class: 0, ttl, len }.frame());
        self.fed += 1;
    }

    /// Keeps the frames circling for one turn, and returns the forwarding rate in Mpps.
    fn watch(&mut self) -> f64 {
        // On another core, feeding would take some of the kernel's work off the forwarder.
        pin(last_core());
        let (started, mut first) = (Instant::now(), None);
        loop {
            std::thread::sleep(LOOK_EVERY);
            let (crossed, now) = (crossings() - self.before, started.elapsed());
            let forwarded = crossed - self.fed;
            if now >= WARM_UP {
                let (since, earlier) = *first.get_or_insert((now, forwarded));
                if now >= since + MEASURED {
                    return (forwarded - earlier) as f64 / (now - since).as_secs_f64() / 1e6;
                }
            }
            while self.expire && self.fed < self.circling + crossed / 255 {
                self.feed(255);
            }
        }
    }
}

/// Returns the number of frames that `in0` has received, by the kernel's count.
fn crossings() -> u64 {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let row = table.lines().find_map(|line| line.trim().strip_prefix("in0:")).unwrap();
    row.split_whitespace().nth(1).unwrap().parse().unwrap()
}
