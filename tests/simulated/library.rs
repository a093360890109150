//! The library, with mechanisms that a user has registered.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use xorfabric::congestion::{CongestionControl, Limits, Signal};
use xorfabric::routing::{Arrival, Choice, Choices, Graph, Routing, Style};
use xorfabric::workload::{Context, FlowEvent, FlowEventKind, NewFlow, Workload};
use xorfabric::{Error, Experiment, HostId, Invalid, NoKeys, Rate, Registry, RouterId, Time};

use crate::support::{number, xorfabric};

const LINE: &str = "duration = '1s'\ntopology = { kind = 'mesh', dims = [4] }\n";
const ONE_FLOW: &str =
    "traffic = [{ name = 't', from = 'h0', to = 'h3', flows = { size = '1MB' } }]";

fn run(registry: &Registry, scenario: &str, sets: &[&str]) -> Result<Value, Error> {
    let experiment = sets
        .iter()
        .fold(Experiment::parse(scenario, registry)?, |experiment, set| experiment.set(*set));
    Ok(experiment.run()?["runs"][0].take())
}

#[test]
fn it_returns_what_the_command_prints() {
    let experiment = Experiment::open("hotspot", &Registry::default())
        .unwrap()
        .set("warmup=0s")
        .set("duration=30ms");
    let printed =
        xorfabric("run hotspot --sim --set warmup=0s --set duration=30ms --vary seed=1,2 --json")
            .with_code(0)
            .json();
    assert_eq!(experiment.vary("seed=1,2").run().unwrap(), printed);
}

/// Sends at a fixed rate until its timer doubles that, and counts the bytes that are lost.
#[derive(Clone)]
struct Stepped {
    rate: Rate,
    step_at: Time,
    lost: Arc<AtomicU64>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct SteppedKeys {
    step_at: Option<Time>,
}

impl CongestionControl for Stepped {
    fn signal(&self) -> Signal {
        Signal::Rtt
    }

    fn limits(&self) -> Limits {
        Limits::new(self.rate, u64::MAX)
    }

    fn on_loss(&mut self, _: Time, bytes: u64) {
        self.lost.fetch_add(bytes, Relaxed);
    }

    fn timer(&self) -> Time {
        self.step_at
    }

    fn on_timer(&mut self, _: Time) {
        self.rate = Rate::bps(2 * self.rate.as_bps());
        self.step_at = Time::NEVER;
    }
}

#[test]
fn a_congestion_control_sets_the_rate_has_a_timer_and_hears_of_loss() {
    let lost = Arc::new(AtomicU64::new(0));
    let own = lost.clone();
    let registry =
        Registry::default().congestion_control("stepped", move |keys: &mut SteppedKeys, _| {
            Ok(Stepped {
                rate: Rate::bps(10_000_000),
                step_at: keys.step_at.unwrap_or(Time::NEVER),
                lost: own.clone(),
            })
        });
    let scenario = format!("{LINE}rate_control.algorithm = 'stepped'\n{ONE_FLOW}");
    let fct = |sets| {
        number(&run(&registry, &scenario, sets).unwrap(), "traffic.t.flows.completion_ns.max") / 1e9
    };
    // 688 packets take 8.48 Mbit on the wire.
    assert!((fct(&[]) - 0.848).abs() < 0.005, "{}", fct(&[]));
    assert!((fct(&["rate_control.stepped.step_at=400ms"]) - 0.626).abs() < 0.005);
    assert_eq!(lost.load(Relaxed), 0);
    fct(&["topology.loss=0.01"]);
    assert!(lost.load(Relaxed) > 10 * 1500);
}

/// Sends every packet around a ring by rising numbers, whose cycle only a second lane can break.
struct OneWay<'a> {
    graph: &'a Graph<'a>,
    lanes: usize,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct OneWayKeys {
    lanes: usize,
}

impl Routing for OneWay<'_> {
    fn style(&self) -> Style {
        let mut style = Style::PLAIN;
        style.lanes = self.lanes;
        style
    }

    fn choices(&self, at: RouterId, _: RouterId, arrival: Arrival) -> Choices {
        let next = (at.index() + 1) % self.graph.routers().count();
        let lane = if next == 0 { self.lanes - 1 } else { arrival.lane };
        self.graph
            .neighbors(at)
            .filter(|(_, peer)| peer.index() == next)
            .map(|(port, _)| Choice::new(port, lane))
            .collect()
    }
}

fn one_way<'a>(
    keys: &mut OneWayKeys,
    graph: &'a Graph<'a>,
) -> Result<Box<dyn Routing + 'a>, Invalid> {
    Ok(Box::new(OneWay { graph, lanes: keys.lanes }))
}

#[test]
fn the_proof_covers_a_routing_algorithm() {
    let registry = Registry::default().routing("one-way", one_way);
    let scenario = format!("{LINE}routing.algorithm = 'one-way'\n{ONE_FLOW}");
    let on_ring = |lanes| run(&registry, &scenario, &["topology.kind=torus", lanes]);
    assert_eq!(on_ring("routing.one-way.lanes=1").unwrap_err().exit_code(), 4);
    // The data passes four routers the long way round, and its ACKs two.
    let result = on_ring("routing.one-way.lanes=2").unwrap();
    assert!(
        (4.0..6.0).contains(&(number(&result, "fabric.packet_hops") / 691.0)),
        "{}",
        result["fabric"]
    );
}

/// Passes one message along its hosts, each time that a flow has the event `on`.
struct Relay {
    hosts: Vec<HostId>,
    on: FlowEventKind,
}

impl Workload for Relay {
    fn start(&mut self, context: &mut Context) {
        if let [from, to, ..] = self.hosts[..] {
            context.add_flow(NewFlow::new(from, to, 10_000));
            self.hosts.remove(0);
        }
    }

    fn on_flow_event(&mut self, context: &mut Context, event: FlowEvent) {
        if event.kind == self.on {
            self.start(context);
        }
    }
}

fn relay(hosts: &'static [usize], on: FlowEventKind) -> Registry {
    Registry::default().workload("relay", move |_: &mut NoKeys, _| {
        Ok(Relay { hosts: hosts.iter().copied().map(HostId::new).collect(), on })
    })
}

const RELAY: &str = "traffic = [{ name = 't', start = '1ms', workload = { kind = 'relay' } }]";

#[test]
fn a_flow_starts_at_the_very_instant_that_another_completes() {
    let folder = tempfile::tempdir().unwrap();
    let registry = relay(&[0, 1, 2, 3], FlowEventKind::Completed);
    Experiment::parse(&format!("{LINE}{RELAY}"), &registry)
        .unwrap()
        .out(folder.path())
        .run()
        .unwrap();
    let mut next_start = 1_000_000;
    let mut count = 0;
    for record in csv::Reader::from_path(folder.path().join("result.flows.csv")).unwrap().records()
    {
        let [start, fct, ideal] =
            [5, 6, 7].map(|column| record.as_ref().unwrap()[column].parse::<u64>().unwrap());
        assert!(start == next_start && fct.abs_diff(ideal) < 10, "{record:?}");
        next_start = start + fct;
        count += 1;
    }
    assert_eq!(count, 3);
}

#[test]
fn a_workload_starts_nothing_after_its_stop_and_no_impossible_flow() {
    let scenario = format!("{LINE}{RELAY}");
    let stopped =
        run(&relay(&[0, 1, 2, 3], FlowEventKind::Received), &scenario, &["duration=2500us"])
            .unwrap();
    assert_eq!(
        [
            &stopped["traffic"]["t"]["flows"]["started"],
            &stopped["traffic"]["t"]["flows"]["finished"]
        ],
        [2, 2]
    );
    for hosts in [&[0, 1, 1], &[0, 1, 4]] {
        let error =
            run(&relay(hosts, FlowEventKind::Received), &scenario, &[]).unwrap_err().to_string();
        assert!(error.contains("the workload of `t` has started a flow from h1 to h"), "{error}");
    }
}

#[test]
fn a_class_with_strict_priority_takes_what_it_offers() {
    let traffic = "traffic = [{ name = 'a', from = 'h0', to = 'h3', load = 0.9 }, { name = 'b', from = 'h1', to = 'h3', load = 0.9, class = 1 }]";
    let share_of_b = |sets| {
        let result = run(&Registry::default(), &format!("{LINE}{traffic}"), sets).unwrap();
        (number(&result, "traffic.b.throughput_bps") / 1e6).round()
    };
    assert_eq!(
        [share_of_b(&[]), share_of_b(&["queue.priority=[1]"]), share_of_b(&["queue.priority=[0]"])],
        [49.0, 90.0, 7.0]
    );
}

#[test]
fn a_program_gets_the_counters_in_its_own_recorder() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let scenario = format!("{LINE}{ONE_FLOW}");
    metrics::with_local_recorder(&recorder, || {
        run(&Registry::default().publish_metrics(), &scenario, &[])
    })
    .unwrap();
    let text = recorder.handle().render();
    assert!(
        text.contains(
            r#"xorfabric_link_packets_total{fabric="scenario",run="1",from="h0",to="r0"} 688"#
        ),
        "{text}"
    );
}
