use xorfabric_dataplane::{Recorder, RunSpec, Stall};
use xorfabric_proto::random::Rng;
use xorfabric_proto::wire::udp::Datagram;
use xorfabric_sim::Simulation;

use super::*;
use crate::traffic::{FlowList, Schedule, TrafficResult};
use crate::{Case, Override, Source, probe};

fn lateness(p50: u64, p99: u64) -> Distribution {
    Distribution {
        p50: Some(p50),
        p99: Some(p99),
        p999: Some(p99),
        max: Some(p99),
        ..Default::default()
    }
}

/// Returns a path of four links with this rate in Mbit/s, and this delay on each.
fn path(megabits: u64, delay: Time) -> MeanPath {
    MeanPath { links: 4.0, sending: Time::nanos(4 * 12_000_000 / megabits), propagation: delay * 4 }
}

/// Returns the evidence of a run at 100 Mbit/s that just keeps every limit. Its base RTT is 1 ms.
fn borderline() -> Evidence {
    Evidence {
        offered: 990,
        not_offered: 10,
        kernel_drops: 0,
        unexplained_losses: 0,
        hops: 5,
        is_multi_process: false,
        source_lateness: lateness(1000, 1_000_000),
        timing: Timing {
            lateness_ns: lateness(125_000, 1_000_000),
            slipped: Time::millis(20),
            ..Default::default()
        },
        watched: Time::millis(2000),
        path: path(100, Time::micros(5)),
        frames: 4000.0,
        peak_pps: 500.0,
    }
}

fn judged(scenario: &Scenario, change: impl FnOnce(&mut Evidence)) -> Fidelity {
    let mut evidence = borderline();
    change(&mut evidence);
    Fidelity::live(scenario, &evidence)
}

#[test]
fn each_limit_alone_makes_a_run_unfaithful() {
    let scenario = &Scenario::default();
    assert!(judged(scenario, |_| {}).faithful);
    let changes: [fn(&mut Evidence); 7] = [
        |evidence| evidence.unexplained_losses = 1,
        |evidence| evidence.kernel_drops = 1,
        |evidence| evidence.not_offered = 11,
        |evidence| evidence.timing.lateness_ns.p99 = Some(1_000_001),
        |evidence| evidence.timing.lateness_ns.p50 = Some(125_001),
        |evidence| evidence.source_lateness.p99 = Some(1_000_001),
        |evidence| evidence.timing.slipped = Time::millis(21),
    ];
    for fidelity in changes.map(|change| judged(scenario, change)) {
        assert!(!fidelity.faithful && fidelity.reasons.len() == 2, "{:?}", fidelity.reasons);
    }
}

#[test]
fn the_tolerance_follows_the_paths_unless_it_is_given() {
    let is_faithful = |tolerance, path| {
        let mut scenario = Scenario::default();
        scenario.engine.tolerance = tolerance;
        let fidelity = judged(&scenario, |evidence| {
            evidence.path = path;
            evidence.timing.lateness_ns = lateness(10_000, 480_000);
        });
        fidelity.faithful
    };
    let [slow, fast] = [path(100, Time::micros(5)), path(10_000, Time::micros(1))];
    assert!(is_faithful(None, slow) && !is_faithful(None, fast));
    assert!(
        !is_faithful(Some(Time::micros(400)), slow) && is_faithful(Some(Time::millis(1)), fast)
    );
}

#[test]
fn an_engine_that_is_the_bottleneck_is_not_excused_by_long_links() {
    let is_faithful = |median| {
        let fidelity = judged(&Scenario::default(), |evidence| {
            evidence.path = path(10_000, Time::millis(10));
            evidence.timing.lateness_ns = lateness(median, 5_000_000);
        });
        fidelity.faithful
    };
    assert_eq!([20_000, 500_000].map(is_faithful), [true, false]);
}

#[test]
fn the_lateness_of_separate_processes_adds_up_along_a_path() {
    let is_faithful = |(is_multi_process, mean)| {
        let fidelity = judged(&Scenario::default(), |evidence| {
            evidence.is_multi_process = is_multi_process;
            evidence.timing.lateness_ns = lateness(1000, 600_000);
            evidence.timing.lateness_ns.mean = Some(mean);
        });
        fidelity.faithful
    };
    let cases = [(true, 100_000.0), (true, 100_001.0), (false, 100_001.0)];
    assert_eq!(cases.map(is_faithful), [true, false, true]);
}

/// Returns the rate in Mbit/s that is suggested for links of 10 Gbit/s and 1 us, which were not emulated faithfully.
fn suggested_megabits(change: impl FnOnce(&mut Evidence)) -> f64 {
    let mut scenario = Scenario::default();
    scenario.topology.rate = Rate::bps(10_000_000_000);
    let fidelity = judged(&scenario, |evidence| {
        evidence.path = path(10_000, Time::micros(1));
        change(evidence);
    });
    fidelity.suggested_rate.unwrap().as_bps() as f64 / 1e6
}

#[test]
fn the_suggested_rate_leaves_the_engine_and_the_generator_time_to_spare() {
    for senders in [2.0, 16.0, 128.0] {
        // The engine worked all the time, and carried 200,000 frames a second.
        let megabits = suggested_megabits(|evidence| {
            evidence.timing.busy = evidence.watched;
            evidence.frames = 400_000.0;
            evidence.peak_pps = senders * 1e10 / 12_000.0;
        });
        let load = senders * megabits * 1e6 / 12_000.0 * 4.0 / 200_000.0;
        assert!((0.1..0.36).contains(&load), "{senders} senders: {megabits} Mbit/s");
    }
    assert_eq!(suggested_megabits(|evidence| evidence.not_offered = 300 * evidence.offered), 10.0);
}

#[test]
fn the_suggested_rate_has_a_tolerance_that_covers_the_stalls() {
    for p99 in [1_000_000, 9_000_000] {
        let megabits = suggested_megabits(|evidence| evidence.source_lateness.p99 = Some(p99));
        let tolerance = path(megabits as u64, Time::micros(1)).base_rtt().as_nanos();
        assert!((p99 * 3 / 2..p99 * 6).contains(&tolerance), "{megabits} Mbit/s");
    }
}

fn case(example: &str, sets: &str) -> Case {
    let sets: Vec<_> = sets.split_whitespace().map(String::from).collect();
    Source::built_in(example, &Default::default())
        .unwrap()
        .load(&Override::from_sets(&sets).unwrap())
        .unwrap()
}

#[test]
fn up_warns_of_links_that_are_too_fast_or_too_short() {
    let warning = |sets| beyond_the_machine(&case("incast", sets)).unwrap_or_default();
    let faults = |sets| ["faster", "shorter"].map(|word| warning(sets).contains(word));
    assert_eq!(faults("topology.rate=10G topology.delay=1us"), [true, true]);
    assert_eq!(faults("topology.rate=10G topology.delay=1ms"), [true, false]);
    assert_eq!(warning("topology.rate=100M"), "");
}

/// Returns stalls of 0.2 to 6 ms that begin at random, with this mean `gap` between them.
fn random_stalls(case: &Case, gap: Time) -> Vec<Stall> {
    let mut rng = Rng::new(case.scenario.seed, "stalls", 0);
    let mut stalls = Vec::new();
    let mut now = Time::ZERO;
    while now < case.scenario.duration {
        let start = now + Time::nanos(rng.below(2 * gap.as_nanos()));
        let delay = Time::nanos((200_000.0 * 30f64.powf(rng.fraction())) as u64);
        now = start + delay;
        stalls.push(Stall { start, end: now, delay });
    }
    stalls
}

/// Simulates `case` with hosts that send nothing during `stalls`, and returns the passages of each traffic.
fn simulate(case: &Case, stalls: &[Stall]) -> Vec<Vec<Passage>> {
    let scenario = &case.scenario;
    let run = RunSpec {
        warmup: scenario.warmup,
        duration: scenario.duration,
        labels: case.streams.len(),
        ..RunSpec::default()
    };
    let mut fabric =
        Simulation::new(&case.plan.tables, &case.registry.nodes, probe::label, &run).unwrap();
    let entry = |due: Time| {
        let stall = stalls.iter().find(|stall| (stall.start..stall.end).contains(&due));
        stall.map_or(due, |stall| stall.end)
    };
    let mut passages = vec![Vec::new(); case.streams.len()];
    let mut receive = |now: Time, _, frame: &[u8]| {
        let packet = &frame[xorfabric_proto::wire::ethernet::UNTAGGED_LEN..];
        let due =
            Time::nanos(u64::from_be_bytes(packet[Datagram::LEN + 8..][..8].try_into().unwrap()));
        let in_fabric = now - entry(due);
        let passage =
            Passage { due, entered: entry(due), latency: now - due, in_fabric, waited: in_fabric };
        if due >= scenario.warmup {
            passages[probe::stream_of(packet).unwrap()].push(passage);
        }
    };
    for probe in Schedule::new(&case.streams, scenario.seed) {
        fabric.run_until(entry(probe.due), &mut receive);
        fabric.send(probe.from, case.streams[probe.stream].size, |packet| {
            probe.emit_packet(0, 64, packet)
        });
    }
    fabric.run_until(scenario.duration + Time::millis(500), &mut receive);
    passages.iter_mut().for_each(|all| all.sort_by_key(|passage| passage.due));
    passages
}

fn latency(passages: &[Passage]) -> Distribution {
    let mut recorder = Recorder::fine();
    passages.iter().for_each(|passage| recorder.record(passage.latency.as_nanos()));
    recorder.distribution()
}

fn noise(case: &Case, stalls: Vec<Stall>) -> Noise {
    Noise {
        stalls: Stalls::new(stalls, borderline().shortest_stall()),
        timing: Timing::default(),
        source_lateness: Distribution::default(),
        path: borderline().path,
        window: case.scenario.warmup..case.scenario.duration,
    }
}

/// The last traffic of a scenario, under stalls and without them.
struct Trial {
    truth: Distribution,
    followed: TrafficResult,
    /// The marks of a run that follows no packets.
    estimated_marks: Vec<String>,
}

impl Trial {
    fn new(case: &Case, gap: Time) -> Self {
        let stalls = random_stalls(case, gap);
        let passages = simulate(case, &stalls);
        let judge = |followed: &[Vec<Passage>], logged: Vec<Stall>| {
            let mut results = vec![TrafficResult::default(); passages.len()];
            for (result, passages) in results.iter_mut().zip(&passages) {
                result.latency_ns = Some(latency(passages));
            }
            noise(case, logged).judge(case, followed, &[], &mut results);
            results.pop().unwrap()
        };
        Self {
            truth: latency(simulate(case, &[]).last().unwrap()),
            // No thread has logged these stalls, so the packets alone must show them.
            followed: judge(&passages, Vec::new()),
            estimated_marks: judge(&vec![Vec::new(); passages.len()], stalls).noisy_percentiles,
        }
    }
}

fn figures(all: Distribution) -> [f64; 3] {
    [all.p50, all.p99, all.p999].map(|nanos| nanos.map_or(f64::NAN, |nanos| nanos as f64))
}

const MECHANISMS: [&str; 4] = [
    "coding.drain=xor",
    "flow_control.kind=none",
    "flow_control.kind=f-pfc",
    "rate_control.algorithm=dcqcn",
];

#[test]
fn no_percentile_that_stalls_have_doubled_goes_unmarked() {
    let mut doubled = 0;
    for mechanism in MECHANISMS {
        for (seed, gap) in [(1, 200), (2, 50), (3, 20), (4, 5)] {
            let case = case("hotspot", &format!("{mechanism} seed={seed} duration=1500ms"));
            let Trial { truth, followed, estimated_marks } = Trial::new(&case, Time::millis(gap));
            let measured = figures(followed.latency_ns.unwrap());
            for (at, name) in ["p50", "p99", "p999"].map(String::from).iter().enumerate() {
                if measured[at] >= 2.0 * figures(truth)[at] {
                    doubled += 1;
                    let is_marked =
                        followed.noisy_percentiles.contains(name) && estimated_marks.contains(name);
                    assert!(is_marked, "{mechanism}, seed {seed}, {name}: {followed:?}");
                }
            }
        }
    }
    assert!(doubled >= 20, "{doubled}");
}

#[test]
fn the_latency_without_the_machine_is_that_of_a_run_without_stalls() {
    for mechanism in MECHANISMS {
        for seed in 1..=3 {
            let case = case("hotspot", &format!("{mechanism} seed={seed} duration=1500ms"));
            let Trial { truth, followed, .. } = Trial::new(&case, Time::millis(50));
            let without = figures(followed.latency_without_machine_ns.unwrap());
            for at in 0..2 {
                let ratio = without[at] / figures(truth)[at];
                assert!(
                    (0.75..1.25).contains(&ratio),
                    "{mechanism}, seed {seed}: {without:?}, {truth:?}"
                );
            }
            assert!(
                !followed.noisy_percentiles.contains(&"p50".into()),
                "{mechanism}, seed {seed}"
            );
        }
    }
}

#[test]
fn a_traffic_that_always_waits_recovers_from_a_stall_before_its_first_packet() {
    let passage = |number| {
        let due = Time::micros(200) * number;
        let waited = Time::micros(300);
        Passage { due, entered: due, latency: waited, in_fabric: waited, waited }
    };
    let passages: Vec<_> = (0..10_000).map(passage).collect();
    let delay = Time::millis(2);
    let stall = |number| {
        let start = Time::millis(100) * number;
        Stall { start, end: start + delay, delay }
    };
    let stalls = Stalls::new((0..20).map(stall).collect(), Time::micros(100));
    let disturbed = stalls.disturbed(&passages, 4);
    assert_eq!(disturbed.iter().filter(|&&disturbed| disturbed).count(), 1000);
}

#[test]
fn a_queue_that_a_nearly_full_link_is_slow_to_drain_is_the_machines() {
    for seed in 1..=3 {
        let traffic = "traffic=[{name='t',from='h0',to='h1',rate='92M'}]";
        let trial =
            Trial::new(&case("hotspot", &format!("{traffic} seed={seed}")), Time::millis(50));
        let truth = figures(trial.truth)[0];
        assert!(figures(trial.followed.latency_ns.unwrap())[0] > 2.0 * truth, "seed {seed}");
        assert!(trial.followed.noisy_percentiles.contains(&"p50".into()), "seed {seed}");
        let without = trial.followed.latency_without_machine_ns.unwrap().p50;
        assert!(
            without.is_none_or(|median| (median as f64) < 1.5 * truth),
            "seed {seed}: {without:?}"
        );
    }
}

#[test]
fn on_fast_links_short_waits_may_be_the_machines_but_long_ones_are_not() {
    let case = case("hotspot", "traffic=[{name='t',from='h0',to='h1',rate='1M'}]");
    let median_without_machine = |waited| {
        let passage = |number| {
            let due = Time::millis(number);
            let in_fabric = Time::micros(9) + waited;
            Passage { due, entered: due, latency: in_fabric + Time::micros(20), in_fabric, waited }
        };
        let passages: Vec<_> = (0..1000).map(passage).collect();
        let mut results = [TrafficResult::default()];
        results[0].latency_ns = Some(latency(&passages));
        let noise = Noise { path: path(10_000, Time::micros(1)), ..noise(&case, Vec::new()) };
        noise.judge(&case, &[passages], &[], &mut results);
        results[0].latency_without_machine_ns.unwrap().p50
    };
    let medians = [0, 50, 1000].map(Time::micros).map(median_without_machine);
    assert_eq!(medians, [Some(9000), None, Some(1_009_000)]);
}

#[test]
fn a_real_tail_is_neither_marked_nor_taken_for_the_machines() {
    for example in ["hotspot", "incast"] {
        for seed in 1..=3 {
            let trial = Trial::new(&case(example, &format!("seed={seed}")), Time::millis(50));
            let [_, p99, _] = figures(trial.followed.latency_without_machine_ns.unwrap());
            let ratio = p99 / figures(trial.truth)[1];
            assert!((0.9..1.1).contains(&ratio), "{example}, seed {seed}: {ratio}");
            assert!(
                !trial.followed.noisy_percentiles.contains(&"p99".into()),
                "{example}, seed {seed}"
            );
        }
    }
}

#[test]
fn a_stall_marks_the_fcts_of_short_tcp_flows_but_not_those_of_the_adapters() {
    let marks = |transport: &str, size: &str| {
        let flows = format!(
            "{{name='f',from='h0',to='h1',load=0.3,transport='{transport}',flows={{size='{size}'}}}}"
        );
        let case = case("hotspot", &format!("traffic=[{flows}] duration=20s"));
        let stalls = random_stalls(&case, Time::millis(50));
        let mut flows = FlowList::new(&case).flows;
        for flow in &mut flows {
            let ideal = flow.ideal.unwrap();
            let met = stalls
                .iter()
                .filter(|stall| stall.end > flow.start && stall.start < flow.start + ideal);
            flow.completion = Some(met.fold(ideal, |fct, stall| fct + stall.delay));
        }
        let mut results = [TrafficResult::default()];
        results[0].flows = Some(Default::default());
        noise(&case, stalls).judge(&case, &[Vec::new()], &flows, &mut results);
        results[0].flows.take().unwrap().noisy_percentiles
    };
    let short = marks("tcp", "10kB");
    assert!(short.contains(&"p99".into()) && !short.contains(&"p50".into()), "{short:?}");
    assert!(marks("tcp", "5MB").is_empty() && marks("reliable", "10kB").is_empty());
}
