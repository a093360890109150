//! One run on a testbed. This process is the daemon, and others are the routers and play the hosts.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use xorfabric_control::endpoint::Door;
use xorfabric_proto::settings::Backend;
use xorfabric_proto::{HostId, Time};

use super::Intervals;
use super::gathering::Gathering;
use super::hosts::LOOK_EVERY;
use super::result::Measured;
use crate::collector::Export;
use crate::console::Progress;
use crate::fabric::{EngineInUse, Forwarding};
use crate::scenario::{Kind, Parcel};
use crate::testbed::{Hub, Players};
use crate::traffic::Workload;
use crate::{Case, Error};

/// Time for all machines to hear of the start.
const NOTICE: Duration = Duration::from_millis(300);
/// How often the machines are asked whether they are done.
const ASK_EVERY: Duration = Duration::from_millis(50);
/// And before that, so that one which has gone ends a long run.
const CALL_EVERY: Time = Time::millis(5000);

/// For each stream: the hosts that a process must play, and the adapters that send and receive for it themselves.
fn ends(case: &Case, workload: &Workload) -> Vec<[BTreeSet<HostId>; 2]> {
    let mut all = vec![[BTreeSet::new(), BTreeSet::new()]; case.streams.len()];
    for (stream, [played, _]) in case.streams.iter().zip(&mut all) {
        for sender in stream.senders.iter().filter(|_| stream.flows().is_none()) {
            let targets =
                if matches!(stream.kind, Kind::Command(_)) { 0 } else { sender.target_count() };
            played.extend((0..targets).map(|index| sender.target(index)).chain([sender.host]));
        }
    }
    for flow in &workload.flows {
        let stream = usize::from(flow.stream);
        let is_tcp = case.streams[stream].flows().is_some_and(|flows| flows.tcp.is_some());
        all[stream][usize::from(!is_tcp)].extend(flow.adapters);
    }
    all
}

pub(super) fn run(
    case: &Case,
    parcel: &Parcel,
    door: &Door,
    progress: &Progress,
) -> Result<Measured, Error> {
    let (scenario, tables) = (&case.scenario, &case.plan.tables);
    progress.stage("waiting")?;
    let hub = Hub::open(door, Arc::new(tables.clone()), Some(case.daemon()))?;
    let mut workload = Workload::new(case);
    let ends = ends(case, &workload);
    let needed = ends.iter().flat_map(|[played, _]| played).copied().collect();
    hub.await_all(&needed, &|| progress.advance(0.0))?;

    let (asked, used) = (scenario.engine.backend, hub.backends());
    if asked != Backend::Auto && serde_json::json!(asked) != used {
        let error = Error::failed(format!(
            "the routers use {used}, which is not the scenario's `engine.backend`"
        ));
        return Err(error.remedy(
            "on a testbed, `backend` in each router's file decides; leave the scenario's at `auto`",
        ));
    }

    progress.stage("building")?;
    let mut players = Players::prepare(hub.take_players(), parcel)?;
    let clock_of_adapter = |&host: &HostId| hub.clock_of(tables.thread_of(host.into()));
    let has_one_clock = |[played, adapters]: &[BTreeSet<HostId>; 2]| {
        let clocks = played.iter().map(|&host| players.clock_of(host));
        clocks.chain(adapters.iter().map(clock_of_adapter)).collect::<BTreeSet<_>>().len() <= 1
    };
    let has_one_clock: Vec<_> = ends.iter().map(has_one_clock).collect();
    let in_use =
        EngineInUse { backend: used, wiring: "testbed".into(), clocks: Some(hub.clock_count()) };
    let engine = Forwarding::Apart(None, hub);
    let start = engine.announce(case, NOTICE, workload.orders(), Intervals::of(case))?;
    players.start(start)?;

    progress.stage("sending")?;
    let export = Export::of(&scenario.telemetry, |every| engine.report(every))?;
    let now = || Time::from(start.elapsed());
    let mut call_at = CALL_EVERY;
    while now() < scenario.duration {
        if now() >= call_at {
            players.are_idle()?;
            call_at += CALL_EVERY;
        }
        progress.advance(now().as_secs() / scenario.duration.as_secs())?;
        std::thread::sleep(LOOK_EVERY.into());
    }
    progress.stage("draining")?;
    while now() < scenario.duration + scenario.drain_timeout
        && !(players.are_idle()? && engine.is_empty()?)
    {
        progress.advance(1.0)?;
        std::thread::sleep(ASK_EVERY);
    }
    let mut gathering = Gathering::halt(&engine)?;
    for (played, tcp) in players.finish()? {
        gathering.played.push(played);
        workload.add(tcp);
    }
    export.into_iter().for_each(Export::finish);

    let mut measured = gathering.measure(case, workload, in_use)?;
    for (result, _) in
        measured.traffic.iter_mut().zip(has_one_clock).filter(|(_, has_one)| !has_one)
    {
        (result.latency_ns, result.latency_curve) = (None, Vec::new());
        result.noisy_percentiles.clear();
    }
    Ok(measured)
}
