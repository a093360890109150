//! The messages of the control channel, and what their receivers do with them.

use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::Instant;

use arbitrary::Unstructured;
use serde::Serialize;
use serde::de::DeserializeOwned;
use xorfabric_control::Plan;
use xorfabric_dataplane::{Mechanisms, RunSpec, Socket, machine_time};
use xorfabric_deploy::agents::{Agent, AgentOptions, Agents, Call, Inbox};
use xorfabric_proto::faults::{Condition, Fault, LinkId, Report, Target};
use xorfabric_proto::{PortId, RouterId, Time};
use xorfabric_sim::Simulation;

use crate::edit::edited;
use crate::samples::{PLANS, congest, flow, host, plan, router, simulation, try_simulation};

const CALLS: [&str; 15] = [
    "Apply",
    "Meet",
    "Start",
    "AddFlows",
    "Recall",
    "IsEmpty",
    "PausedQueues",
    "Snapshot",
    "Meters",
    "TimeSeries",
    "Read",
    "Accounting",
    "IsDecoded",
    "Flows",
    "Timing",
];
const MOST_EVENTS: usize = 1500;

static RING: LazyLock<Plan> = LazyLock::new(|| {
    plan(
        "live = { step = '20us', thread_lead = '100us', catch_up = '10ms' }\nis_multi_process = true\ntopology = { kind = 'torus', dims = [3] }\ncoding.drain = 'xor'\ntelemetry.int = true",
    )
});

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    crate::any_choices(8, 40)
}

pub(crate) fn play(input: &[u8]) {
    let input = &mut Unstructured::new(input);
    let (kind, plan) = (input.int_in_range(0..=7).unwrap(), input.choose(&*PLANS).unwrap());
    let link = LinkId::from([router(1), router(4)]);
    let report = Report { down: [link].into(), installed: vec![[].into()], ..Default::default() };
    let mut tables = plan.tables.clone();
    tables.faults.push(Fault::new(Target::Link(link), Condition::Down, Time::micros(900)));
    match kind {
        0 => {
            return plan
                .update(&edited(&report, input))
                .iter()
                .for_each(|new| tables.verify_update(new).unwrap());
        }
        1 => {
            let update = edited(&plan.update(&report).unwrap(), input);
            if tables.verify_update(&update).is_ok() {
                drive(simulation(&tables).with_daemon(Box::new(move |_| Ok(update.clone()))));
            }
            return;
        }
        2 | 3 => {
            return testbed(Tamper {
                are_calls: kind == 2,
                call: input.choose(&CALLS).unwrap(),
                edits: input.peek_bytes(input.len()).unwrap().into(),
            });
        }
        4 => tables = edited(&tables, input),
        5 => tables.routers[1] = edited(&tables.routers[1], input),
        _ => tables.common = edited(&tables.common, input),
    }
    if tables.verify().is_ok() && tables.adapters.len() == plan.tables.adapters.len() {
        try_simulation(&tables).into_iter().for_each(drive);
    }
}

/// Congests `fabric` and runs it for a number of events, not for a time, since any rate and delay may be valid.
pub(crate) fn drive(mut fabric: Simulation) {
    congest(&mut fabric);
    for _ in 0..MOST_EVENTS {
        let next = fabric.next_event();
        if next <= Time::millis(1000) {
            fabric.run_until(next, |_, _, _| {});
        }
    }
    std::hint::black_box((fabric.snapshot(), fabric.accounting()));
}

/// The edits to the messages between a daemon and its agents: to the calls of one kind, or to their replies.
struct Tamper {
    are_calls: bool,
    call: &'static str,
    edits: Vec<u8>,
}

impl Tamper {
    fn pass<T: Serialize + DeserializeOwned>(
        &self,
        message: &T,
        call: &Call,
        is_call: bool,
    ) -> Option<T> {
        let is_meant = is_call == self.are_calls
            && serde_json::to_string(call)
                .unwrap()
                .replace("Request", "")
                .trim_start_matches(['{', '"', ':'])
                .starts_with(self.call);
        // A message with no reply would be waited for.
        let is_prompt = |message: &T| {
            is_call || serde_json::to_value(message).unwrap()["Status"][1].is_object()
        };
        is_meant.then(|| edited(message, &mut Unstructured::new(&self.edits))).filter(is_prompt)
    }
}

fn testbed(tamper: Tamper) {
    let (tables, tamper) = (Arc::new(RING.tables.clone()), Arc::new(tamper));
    let daemon = Box::new(|report: &Report| RING.update(report).map_err(std::io::Error::other));
    let (agents, live) = Agents::start(tables.clone(), |_| Some(0), daemon).unwrap();
    let join = |number: usize| {
        let sockets = tables.routers[number].ports.iter().map(|_| Socket::unplugged()).collect();
        let mechanisms = &Mechanisms::default();
        let options = AgentOptions {
            threads: 1,
            sockets,
            fabric: 0,
            mechanisms,
            label: |_| Some(0),
            cores: &[],
            is_busy: false,
        };
        let agent = Agent::start(tables.clone(), RouterId::new(number), options, |_| {}).unwrap();
        let (status, inbox) = (agent.status(), Arc::new(OnceLock::<Mutex<Inbox>>::new()));
        let (tamper, own) = (tamper.clone(), Arc::downgrade(&inbox));
        let caller = move |call: &Call| {
            let copy = || serde_json::from_value(serde_json::to_value(call)?);
            let tampered = tamper.pass(call, call, true).and_then(|call| agent.serve(call).ok());
            let message = tampered.map_or_else(|| agent.serve(copy()?), Ok)?;
            let message = tamper.pass(&message, call, false).unwrap_or(message);
            own.upgrade().unwrap().get().unwrap().lock().unwrap().put(message);
            Ok(())
        };
        let listen =
            |own| inbox.set(Mutex::new(own)).map_err(|_| std::io::ErrorKind::AlreadyExists.into());
        agents.join(RouterId::new(number), *status, Box::new(caller), 0, listen).unwrap();
        inbox
    };
    let inboxes = [0, 1, 2].map(join);

    let (link, ports) = tables.links().find(|(link, _)| link.ends()[1] == router(1)).unwrap();
    let run = RunSpec {
        duration: Time::millis(1),
        labels: 1,
        has_flows: true,
        interval: Time::micros(100),
        intervals: 2,
        ..RunSpec::default()
    };
    live.change(|fabric| {
        fabric.start_run(machine_time(Instant::now()), &run);
        fabric.add_flows(vec![flow(0, 1)]);
        fabric
            .retune(link, &[0, 1].map(|end| tables.routers[end].ports[ports[end].index()].clone()));
        fabric.set_condition(Target::Link(link), Condition::Down);
    })
    .unwrap();
    let mut fabric = live.lock().unwrap();
    let feeds = (fabric.capture((host(0), PortId::new(0))), fabric.report(1));
    std::hint::black_box((fabric.is_empty(), agents.closed_links(), fabric.halt().is_ok()));
    drop(fabric);
    agents.disconnect_all();
    drop((feeds, live, inboxes));
}
