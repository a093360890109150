//! One run on a testbed. This process is the daemon; the routers' agents and the traffic generators are
//! other processes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use xorfabric_deploy::Coordinator;
use xorfabric_deploy::agents::Agents;
use xorfabric_deploy::rpc::endpoint::Endpoint;
use xorfabric_proto::settings::Backend;
use xorfabric_proto::{HostId, Time};

use super::gathering::Gathering;
use crate::collector::Export;
use crate::console::Progress;
use crate::fabric::{Deployment, EngineInUse};
use crate::results::Measured;
use crate::scenario::{Bundle, Kind};
use crate::testbed::Generators;
use crate::traffic::Intervals;
use crate::traffic::LOOK_EVERY;
use crate::traffic::{Driver, FlowList, Shared};
use crate::{Case, Error, probe};

/// The time that all machines get to learn of the run's start.
const NOTICE: Duration = Duration::from_millis(300);
/// How often the traffic generators are asked, during the drain, whether they are idle.
const ASK_EVERY: Duration = Duration::from_millis(50);
/// How often the traffic generators are polled before the drain, so that the loss of one ends a long run early.
const CALL_EVERY: Time = Time::millis(5000);

/// Returns for each stream the hosts that need a traffic generator, and the adapters that run its flows themselves.
fn ends(case: &Case, flow_list: &FlowList) -> Vec<[BTreeSet<HostId>; 2]> {
    let mut all = vec![[BTreeSet::new(), BTreeSet::new()]; case.streams.len()];
    for (stream, [generated, _]) in case.streams.iter().zip(&mut all) {
        for sender in stream.senders.iter().filter(|_| stream.flows().is_none()) {
            let targets =
                if matches!(stream.kind, Kind::Command { .. }) { 0 } else { sender.target_count() };
            generated.extend((0..targets).map(|index| sender.target(index)).chain([sender.host]));
        }
    }
    for (_, [_, adapters]) in case.streams.iter().zip(&mut all).filter(|(stream, _)| {
        stream.has_workload() || stream.is_in_adapters() && case.has_multihoming()
    }) {
        adapters.extend((0..case.plan.tables.adapters.len()).map(HostId::new));
    }
    for flow in &flow_list.flows {
        let stream = usize::from(flow.stream);
        let is_tcp = case.streams[stream].flows().is_some_and(|flows| flows.tcp.is_some());
        all[stream][usize::from(!is_tcp)].extend(flow.adapters);
    }
    all
}

pub(super) fn run(
    case: &Case,
    bundle: &Bundle,
    endpoint: &Endpoint,
    progress: &Progress,
) -> Result<Measured, Error> {
    let (scenario, tables) = (&case.scenario, &case.plan.tables);
    progress.stage("waiting")?;
    let (agents, fabric) = Agents::start(Arc::new(tables.clone()), probe::label, case.daemon())?;
    let coordinator = Coordinator::open(endpoint, agents, None)?;
    let flow_list = FlowList::new(case);
    let ends = ends(case, &flow_list);
    let needed = ends.iter().flat_map(|[generated, _]| generated).copied().collect();
    coordinator.await_all(&needed, || progress.advance(0.0))?;

    let (asked, used) = (scenario.engine.backend, coordinator.backends());
    if asked != Backend::Auto && serde_json::json!(asked) != used {
        let error = Error::failed(format!(
            "the routers use {used}, which is not the scenario's `engine.backend`"
        ));
        return Err(error.remedy(
            "on a testbed, `backend` in each router's file decides; leave the scenario's at `auto`",
        ));
    }

    progress.stage("building")?;
    let mut generators = Generators::prepare(coordinator.take_generators(), bundle)?;
    let clock_of_adapter = |&host: &HostId| coordinator.clock_of(tables.thread_of(host.into()));
    let has_one_clock = |[generated, adapters]: &[BTreeSet<HostId>; 2]| {
        let clocks = generated.iter().map(|&host| generators.clock_of(host));
        clocks.chain(adapters.iter().map(clock_of_adapter)).collect::<BTreeSet<_>>().len() <= 1
    };
    let has_one_clock: Vec<_> = ends.iter().map(has_one_clock).collect();
    let in_use = EngineInUse {
        backend: used,
        wiring: "testbed".into(),
        clocks: Some(coordinator.clock_count()),
    };
    let deployment = Deployment::of_agents(fabric, coordinator, None, in_use);
    let engine = &deployment.fabric;
    let mut driver = Driver::new(&flow_list, None)?;
    let start = deployment.start_run(
        NOTICE,
        &flow_list.run_spec(Intervals::of(case)),
        flow_list.specs(),
    )?;
    generators.start(start)?;

    progress.stage("sending")?;
    let export = Export::of(&scenario.telemetry, |every| Ok(engine.lock()?.report(every)))?;
    let now = || Time::from(start.elapsed());
    let mut call_at = CALL_EVERY;
    let shared = Shared::default();
    let of_workloads = driver.run_beside(engine, start, &shared, || {
        while now() < scenario.duration {
            shared.check()?;
            if now() >= call_at {
                generators.are_idle()?;
                call_at += CALL_EVERY;
            }
            progress.advance(now().as_secs() / scenario.duration.as_secs())?;
            std::thread::sleep(LOOK_EVERY.into());
        }
        progress.stage("draining")?;
        while now() < scenario.duration + scenario.drain_timeout
            && !(generators.are_idle()? && !shared.is_busy() && engine.lock()?.is_empty())
        {
            shared.check()?;
            progress.advance(1.0)?;
            std::thread::sleep(ASK_EVERY);
        }
        Ok(())
    })?;
    let mut gathering = Gathering::halt(&deployment, driver.finish(), of_workloads)?;
    gathering.reports = generators.finish()?;
    export.into_iter().for_each(Export::finish);

    let mut measured = gathering.measure(flow_list, deployment.in_use.clone())?;
    for (result, _) in
        measured.traffic.iter_mut().zip(has_one_clock).filter(|(_, has_one)| !has_one)
    {
        (result.latency_ns, result.latency_curve) = (None, Vec::new());
        result.noisy_percentiles.clear();
    }
    Ok(measured)
}
