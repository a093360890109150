//! `bound` against simulation, on scenarios that are drawn at random. `XORFABRIC_CASES` sets how many.

use std::fmt::Write;

use serde_json::Value;
use xorfabric_proto::random::Rng;

use crate::support::{number, runs, xorfabric};
use crate::{case_count, scenario};

/// About how many packets a run has.
const PACKETS: f64 = 80_000.0;
/// A run's mean is compared only if it is over at least this many packets.
const FEWEST_SAMPLES: f64 = 2000.0;

struct Dice(Rng);

impl Dice {
    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.below(choices.len() as u64) as usize]
    }

    fn chance(&mut self, share: f64) -> bool {
        self.0.fraction() < share
    }
}

struct Shape {
    keys: &'static str,
    algorithm: &'static str,
    hosts: u64,
    /// A router that is linked to `r0`.
    neighbor: &'static str,
}

const SHAPES: [Shape; 6] = [
    Shape { keys: "kind='mesh',dims=[3]", algorithm: "dor", hosts: 3, neighbor: "r1" },
    Shape {
        keys: "kind='mesh',dims=[4],hosts_per_router=3",
        algorithm: "dor",
        hosts: 12,
        neighbor: "r1",
    },
    Shape { keys: "kind='torus',dims=[4,4]", algorithm: "dor", hosts: 16, neighbor: "r1" },
    Shape { keys: "kind='fat-tree',k=4", algorithm: "ecmp", hosts: 16, neighbor: "r8" },
    Shape {
        keys: "kind='leaf-spine',leaves=4,spines=2,hosts_per_router=3",
        algorithm: "ecmp",
        hosts: 12,
        neighbor: "r4",
    },
    Shape {
        keys: "kind='dragonfly',routers_per_group=3,global_links=1",
        algorithm: "up-down",
        hosts: 12,
        neighbor: "r1",
    },
];

/// One `[[traffic]]` without its name and rate.
struct Traffic {
    keys: String,
    /// The rate of each source, relative to those of the other traffic.
    weight: f64,
    /// The packets in a second of all its sources, if each sends one bit in a second.
    packets_per_bit: f64,
}

fn draw_fabric(dice: &mut Dice, shape: &Shape) -> String {
    let mut text = format!("routing.algorithm='{}'\n", shape.algorithm);
    let delay = dice.one_of(&["1us", "10us", "10us", "150us", "400us", "5ms"]);
    let hosts = dice.one_of(&["100M", "100M", "100M", "100M", "60M", "400M"]);
    let link = dice.one_of(&[
        "rate='100M'",
        "rate='100M'",
        "rate='50M'",
        "delay='400us'",
        "loss=0.02",
        "loss=0.01,loss_control=true",
    ]);
    _ = writeln!(
        text,
        "topology={{{},delay='{delay}',host_rate='{hosts}',link=[{{ends=['r0','{}'],{link}}}]}}",
        shape.keys, shape.neighbor
    );
    let bytes = dice.one_of(&[3000, 5000, 6000, 8000, 12_000, 24_000, 48_000]);
    _ = match dice.0.below(7) {
        0 | 1 => writeln!(text, "flow_control={{kind='credit',xoff={bytes}}}"),
        2 => writeln!(text, "flow_control={{xoff={bytes},xon={}}}", bytes / dice.one_of(&[2, 8])),
        3 => writeln!(text, "flow_control={{kind='none',buffer={bytes}}}"),
        4 => writeln!(text, "coding.drain='{}'", dice.one_of(&["xor", "segment", "detour"])),
        _ => Ok(()),
    };
    _ = writeln!(text, "telemetry.int={}", dice.chance(0.2));
    text
}

fn draw_traffic(dice: &mut Dice, shape: &Shape) -> Vec<Traffic> {
    let sizes = dice.one_of::<&[u64]>(&[&[1000], &[1500], &[200], &[64, 200, 500, 1500]]);
    let classes = dice.one_of(&[1, 1, 1, 3]);
    let constant_share = dice.one_of(&[0.0, 0.0, 0.6]);
    let count = dice.one_of(&[1, 2, 3, 5]);
    let draw = |_| {
        let from = dice.0.below(shape.hosts);
        let to = (from + 1 + dice.0.below(shape.hosts - 1)) % shape.hosts;
        let is_pattern = dice.chance(0.2);
        let mut keys = match is_pattern {
            true => format!("pattern='{}'\n", dice.one_of(&["uniform", "permutation"])),
            false => format!("from='h{from}'\nto='h{to}'\n"),
        };
        let size = dice.one_of(sizes);
        let arrivals = if dice.chance(constant_share) { "constant" } else { "poisson" };
        _ = writeln!(keys, "size={size}\narrivals='{arrivals}'\nclass={}", dice.0.below(classes));
        if dice.chance(0.05) {
            keys += "burst={on='5ms',off='3ms'}\n";
        }
        let sources = if is_pattern { shape.hosts } else { 1 };
        Traffic {
            keys,
            weight: dice.one_of(&[1.0, 1.0, 0.5, 0.1]) * (0.8 + 0.4 * dice.0.fraction()),
            packets_per_bit: sources as f64 / (size * 8) as f64,
        }
    };
    (0..count).map(draw).collect()
}

fn predictions(text: &str) -> Value {
    let (_folder, file) = scenario(text);
    xorfabric(&format!("bound {file} --json")).with_code(0).json()["traffic"].take()
}

/// Returns the scenario of one `seed`. Its rates are scaled until its busiest link has a drawn load.
fn draw(seed: u64) -> Option<String> {
    let mut dice = Dice(Rng::new(seed, "bound", 0));
    let shape = &SHAPES[dice.0.below(SHAPES.len() as u64) as usize];
    let fabric = draw_fabric(&mut dice, shape);
    let traffic = draw_traffic(&mut dice, shape);
    let text = |bps: f64| {
        let rate: f64 = traffic.iter().map(|own| own.weight * bps * own.packets_per_bit).sum();
        let micros = (PACKETS / rate * 1e6) as u64;
        let mut text = format!("seed={seed}\nduration='{micros}us'\n{fabric}");
        for (index, own) in traffic.iter().enumerate() {
            let rate = (own.weight * bps) as u64;
            _ = write!(text, "[[traffic]]\nname='t{index}'\nrate='{rate}bit'\n{}", own.keys);
        }
        text
    };
    let light = predictions(&text(1e6));
    let loads = light.as_object()?.values().filter_map(|own| own["highest_load"].as_f64());
    let highest = loads.reduce(f64::max)?;
    let mut load = dice.one_of(&[0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98]);
    if fabric.contains("coding") && dice.chance(0.3) {
        load = 1.2;
    }
    Some(text(1e6 * load / highest))
}

#[test]
fn every_figure_holds_and_most_traffic_has_one() {
    let mut traffic_count = 0;
    let mut bound_count = 0;
    let mut mean_count = 0;
    let mut ratios = Vec::new();
    let mut misses = Vec::new();
    for text in (0..case_count(40) as u64).filter_map(draw) {
        let predicted = predictions(&text);
        let predicted = predicted.as_object().unwrap();
        traffic_count += predicted.len();
        for own in predicted.values() {
            assert!(own["caveat"].is_null(), "{own}\n{text}");
            let has_all = own["mean_ns"].is_u64() && own["p99_ns"].is_u64();
            assert_eq!(own["reason"].is_null(), has_all, "{own}\n{text}");
        }
        if predicted.values().all(|own| own["p99_ns"].is_null()) {
            continue;
        }
        let (_folder, file) = scenario(&text);
        let [run] = runs(&format!("{file} --sim"));
        for (name, own) in predicted.iter().filter(|(_, own)| own["p99_ns"].is_u64()) {
            let measured = &run["traffic"][name]["latency_ns"];
            let context = format!("{name}: {own}\n{measured}\n{text}");
            if number(measured, "samples") == 0.0 {
                continue;
            }
            bound_count += 1;
            let fixed = number(own, "fixed_ns");
            let queueing = (number(measured, "p99") - fixed).max(1.0);
            ratios.push((number(own, "p99_ns") - fixed) / queueing);
            assert!(number(own, "p99_ns") >= number(measured, "p99"), "{context}");
            assert!(number(own, "p999_ns") >= number(measured, "p999"), "{context}");
            if own["mean_ns"].is_u64() && number(measured, "samples") >= FEWEST_SAMPLES {
                let mean = number(measured, "mean");
                let allowed = f64::max(0.2 * (mean - fixed), 0.02 * mean);
                let error = (number(own, "mean_ns") - mean).abs();
                mean_count += 1;
                assert!(error <= 2.0 * allowed, "{context}");
                if error > allowed {
                    misses.push(context);
                }
            }
        }
    }
    ratios.sort_by(f64::total_cmp);
    println!(
        "of {traffic_count} traffics, {bound_count} have bounds, with a median of {:.1} times the \
         run's p99 queueing; of {mean_count} means, {} miss",
        ratios[ratios.len() / 2],
        misses.len()
    );
    // A run's mean is itself random, by a tenth or so near saturation.
    assert!(misses.len() * 30 <= mean_count, "of {mean_count} means: {}", misses.join("\n"));
    assert!(bound_count * 2 > traffic_count, "{bound_count} bounds for {traffic_count}");
    assert!(mean_count * 4 > traffic_count, "{mean_count} means for {traffic_count}");
}
