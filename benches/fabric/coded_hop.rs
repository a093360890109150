//! What a hop costs with no I/O, when nearly every packet is coded and when none is.
//!
//! A stream crosses a chain of routers in virtual time. A hop costs the difference between a chain of five routers and
//! one of a single router, over four. Coded links have a quarter of the plain ones' rate, and three paths around each.
//! The paths have one router or two, and the difference is what it costs such a router to pass recovery packets on.

use std::time::Instant;

use xorfabric_control::Plan;
use xorfabric_dataplane::{Mechanisms, RunSpec};
use xorfabric_proto::settings::{Drain, Settings};
use xorfabric_proto::wire::udp::Datagram;
use xorfabric_proto::{HostId, Time, address};
use xorfabric_sim::Simulation;

use crate::{ROUNDS, Target, report};

const LENS: [usize; 2] = [1500, 128];
const HOPS: usize = 4;
const WARM_UP_TURNS: usize = 4;
const TURNS: usize = 40;
const PACKETS_PER_TURN: u64 = 4000;

struct Chain {
    fabric: Simulation,
    packet: Vec<u8>,
    gap: Time,
    sent: u64,
    /// The packets that the adapter has refused in the warm-up.
    refused: u64,
}

impl Chain {
    fn new((hops, relays): (usize, usize), drain: Drain, len: usize) -> Self {
        let rate = if drain == Drain::Off { "400M" } else { "100M" };
        let link =
            |a: String, b: String, rate| format!("{{ ends = ['{a}', '{b}'], rate = '{rate}' }}");
        let router = |number: usize| format!("r{number}");
        let mut links =
            vec![link("h0".into(), router(0), "1G"), link("h1".into(), router(hops), "1G")];
        for hop in 0..hops {
            links.push(link(router(hop), router(hop + 1), rate));
            for first in (0..3).map(|path| hops + 1 + (hop * 3 + path) * relays) {
                let path: Vec<_> =
                    [hop].into_iter().chain(first..first + relays).chain([hop + 1]).collect();
                links.extend(
                    path.windows(2).map(|ends| link(router(ends[0]), router(ends[1]), "100M")),
                );
            }
        }
        let topology =
            toml::from_str(&format!("kind = 'custom'\nlink = [{}]", links.join(","))).unwrap();
        let mut settings = Settings { topology, ..Default::default() };
        (settings.coding.drain, settings.coding.group) = (drain, Some(4));
        (settings.telemetry.int, settings.routing.algorithm) = (true, "shortest".into());
        let mechanisms = Mechanisms::default();
        let tables = Plan::new(settings, &Default::default(), &mechanisms).unwrap().tables;

        let [source, destination] =
            [0, 1].map(|host| (address::of_host(HostId::new(host)).to_bits(), 7));
        let mut packet = vec![7; len];
        Datagram { source, destination, ttl: 64, ..Default::default() }.emit(&mut packet);
        // With all headers, this rate is a little less than four slow links carry.
        let gap = Time::nanos((len as u64 + 150) * 22);
        let fabric = Simulation::new(
            &tables,
            &mechanisms,
            |_| None,
            &RunSpec { duration: Time::NEVER, ..RunSpec::default() },
        )
        .unwrap();
        let mut chain = Self { fabric, packet, gap, sent: 0, refused: 0 };
        // Each link starts to code only once its queue stands, and until then the adapter overflows.
        (0..WARM_UP_TURNS).for_each(|_| _ = chain.turn());
        chain.refused = chain.fabric.snapshot().fabric.counters.refused;
        chain
    }

    /// Runs one more turn, and returns the nanoseconds per packet.
    fn turn(&mut self) -> f64 {
        let started = Instant::now();
        for _ in 0..PACKETS_PER_TURN {
            self.sent += 1;
            self.fabric.run_until(self.gap * self.sent, |_, _, _| {});
            self.fabric
                .send(HostId::new(0), self.packet.len(), |to| to.copy_from_slice(&self.packet));
        }
        started.elapsed().as_nanos() as f64 / PACKETS_PER_TURN as f64
    }
}

pub(crate) fn run() {
    let plain = [0, HOPS].map(|hops| ((hops, 1), Drain::Off));
    let coded =
        [Drain::Xor, Drain::Segment].map(|drain| [1, 2].map(|relays| ((HOPS, relays), drain)));
    let cases = || plain.iter().chain(coded.as_flattened());
    let mut all = LENS.map(|len| {
        cases().map(|&(shape, drain)| Chain::new(shape, drain, len)).collect::<Vec<_>>()
    });
    // Both lengths take turns too, so that they see the same machine speed.
    let rounds = [(); ROUNDS].map(|()| {
        let mut sums = [[0.0; 6]; LENS.len()];
        for _ in 0..TURNS {
            let pairs = sums.as_flattened_mut().iter_mut().zip(all.iter_mut().flatten());
            pairs.for_each(|(sum, chain)| *sum += chain.turn());
        }
        sums.map(|sums| sums.map(|sum| (sum - sums[0]) / (TURNS * HOPS) as f64))
    });
    for (index, (len, chains)) in LENS.into_iter().zip(&mut all).enumerate() {
        let rounds = rounds.map(|round| round[index]);
        for chain in &mut chains[2..] {
            let counters = chain.fabric.snapshot().fabric.counters;
            let coded = counters.decoded_packets as f64 / (chain.sent as usize * HOPS) as f64;
            assert!(
                coded > 0.9 && counters.refused == chain.refused && counters.drops.total() == 0,
                "{coded} {counters:?}"
            );
        }

        report(
            &format!("{len} B, plain (ns)"),
            rounds.iter().map(|round| round[1]),
            0,
            Target::None,
        );
        for (case, name) in [(2, "xor"), (4, "segment")] {
            let own = rounds.iter().map(|round| (2.0 * round[case] - round[case + 1]) / round[1]);
            report(
                &format!("{len} B, `{name}`: encoder and decoder, times plain"),
                own,
                2,
                Target::AtMost(3.0),
            );
            let all = rounds.iter().map(|round| round[case] / round[1]);
            report(
                &format!("{len} B, `{name}`: with one router on each path, times plain"),
                all,
                2,
                Target::None,
            );
        }
    }
}
