//! A router with no I/O, on frames of 64 bytes.
//!
//! The time covers the engine's queue of events, the router, and freeing each frame. Copying frames
//! into the pool stands for a socket, and is left out, except with a batch of one: there, reading the
//! clock around it would cost more.

use std::hint::black_box;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use xorfabric_control::RouterFile;
use xorfabric_dataplane::RouterHarness;
use xorfabric_proto::Time;
use xorfabric_proto::table::LONGEST_BURST;

use crate::wire::Udp;
use crate::{ROUNDS, Target, report, routes};

const PACKETS: usize = 1 << 22;
const MAC: [u8; 6] = [2; 6];
const PFC: &str = "flow_control.kind = 'pfc'";

struct Case {
    harness: RouterHarness,
    /// The input frames, concatenated. Each has `len` bytes.
    frames: Vec<u8>,
    len: usize,
    batch: usize,
}

pub(crate) fn run() {
    let near: Vec<_> = (0..64).map(|host| Ipv4Addr::new(198, 19, 0, host)).collect();
    let plain = v4(&near);
    let (many, scattered) = routes::many();
    let spread = "[[route]]\nto = '198.19.0.0/16'\nvia = '198.18.1.3'";
    let (source, transit, sink) = ("int = 'source'", "int = 'transit'", "int = 'sink'");
    let with_int = Case::new(["", source, ""], "", &plain).output();
    let mut cases = [
        ("IPv4", Case::new([""; 3], "", &plain), Target::AtMost(150.0)),
        (
            "With PFC, and INT as a transit hop",
            Case::new([PFC, transit, transit], "", &with_int),
            Target::AtMost(300.0),
        ),
        (
            "With PFC, and INT as its source",
            Case::new([PFC, source, ""], "", &plain),
            Target::AtMost(300.0),
        ),
        (
            "With PFC, and INT as source and sink at once",
            Case::new([PFC, source, sink], "", &plain),
            Target::None,
        ),
        ("Two equal paths", Case::new([""; 3], spread, &plain), Target::None),
        (
            "100,000 routes, each used in turn",
            Case::new([""; 3], &many, &v4(&scattered[..1562 * 64])),
            Target::None,
        ),
        ("IPv6", Case::new([""; 3], "", &v6()), Target::None),
        (
            "A port paced at 100 Gbit/s",
            Case::new(["", "", "rate = '100Gbit'"], "", &plain),
            Target::AtMost(150.0),
        ),
        ("A batch of one", Case { batch: 1, ..Case::new([""; 3], "", &plain) }, Target::None),
    ];
    let mut round = |_| {
        // The clock rate is measured before and after each case, and the higher rate counts against us.
        let one = |case: &mut (_, Case, _)| {
            let (before, seconds) = (clock_rate(), case.1.seconds_a_packet());
            let rate = before.max(clock_rate());
            (seconds * rate, rate)
        };
        cases.iter_mut().map(one).collect::<Vec<_>>()
    };
    let rounds: Vec<_> = (0..ROUNDS).map(&mut round).collect();
    for (index, (name, _, target)) in cases.iter().enumerate() {
        report(&format!("{name} (cycles)"), rounds.iter().map(|round| round[index].0), 0, *target);
    }
    report(
        "The core's clock (GHz)",
        rounds.iter().flatten().map(|one| one.1 / 1e9),
        2,
        Target::None,
    );
}

fn v4(targets: &[Ipv4Addr]) -> Vec<Vec<u8>> {
    let from = (Ipv4Addr::new(198, 18, 0, 2), 7);
    targets
        .iter()
        .map(|&to| Udp { mac: MAC, from, to, class: 0, ttl: 64, len: 64 }.frame())
        .collect()
}

fn v6() -> Vec<Vec<u8>> {
    let address = |net, host| std::net::Ipv6Addr::new(0x2001, 2, net, 0, 0, 0, 0, host).octets();
    let start = [0x86, 0xdd, 0x60, 0, 0, 0, 0, 10, 17, 64];
    let frame =
        |host| [&MAC[..], &[4; 6], &start, &address(0, 2), &address(9, host), &[0; 10]].concat();
    (0..64).map(frame).collect()
}

impl Case {
    /// Builds a router whose file has these keys at the top and on its two ports, and these further `routes`.
    fn new([top, input, output]: [&str; 3], routes: &str, frames: &[Vec<u8>]) -> Self {
        let file: RouterFile = toml::from_str(&format!(
            "{top}\nneighbor = [{{ address = '198.18.1.2', mac = '04:00:00:00:00:02' }},\
             {{ address = '198.18.1.3', mac = '04:00:00:00:00:03' }},\
             {{ address = '2001:2:1::2', mac = '04:00:00:00:00:02' }}]\n\
             [[port]]\ninterface = 'in0'\naddress = '198.18.0.1/24'\n{input}\n\
             [[port]]\ninterface = 'out0'\naddress = ['198.18.1.1/24', '2001:2:1::1/64']\n{output}\n\
             [[route]]\nto = '198.19.0.0/16'\nvia = '198.18.1.2'\n\
             [[route]]\nto = '2001:2:9::/48'\nvia = '2001:2:1::2'\n{routes}"
        ))
        .unwrap();
        let harness = RouterHarness::new(&file.table(&[(MAC, 1500); 2]).unwrap()).unwrap();
        Self { harness, frames: frames.concat(), len: frames[0].len(), batch: LONGEST_BURST }
    }

    /// Returns the frames that the router forwards for the case's input, with their original destination MAC.
    fn output(mut self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        self.harness.send(0, self.frames.chunks(self.len));
        self.harness
            .run_for(Time::micros(10), |_, _, frame| frames.push([&MAC, &frame[6..]].concat()));
        frames
    }

    fn seconds_a_packet(&mut self) -> f64 {
        let (started, mut copying, mut forwarded) = (Instant::now(), Duration::ZERO, 0);
        for batch in self.frames.chunks(self.len * self.batch).cycle().take(PACKETS / self.batch) {
            let before = (self.batch > 1).then(Instant::now);
            self.harness.send(0, batch.chunks(self.len));
            copying += before.map_or(Duration::ZERO, |before| before.elapsed());
            self.harness.run_for(Time::micros(10), |_, port, _| forwarded += port);
        }
        let spent = started.elapsed() - copying;
        assert_eq!((forwarded, self.harness.stats().counters.drops.total()), (PACKETS, 0));
        spent.as_secs_f64() / PACKETS as f64
    }
}

/// Returns the core's cycles per second. A virtual machine has no cycle counter, and its nominal clock may be far below
/// the real one. So this function times a chain of operations that take one cycle each.
fn clock_rate() -> f64 {
    const STEPS: u32 = 1 << 20;
    let chain = |_| {
        let (started, [a, b]) = (Instant::now(), black_box([3u64, 5]));
        black_box((0..STEPS).fold(a, |value, _| (value ^ a).wrapping_add(b)));
        f64::from(2 * STEPS) / started.elapsed().as_secs_f64()
    };
    (0..8).map(chain).fold(0.0, f64::max)
}
