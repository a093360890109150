//! One run with real packets, in namespaces of its own.

use std::sync::Arc;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use xorfabric_dataplane::{LiveFabric, pin_to_current_core};
use xorfabric_deploy::HOST_INTERFACE;

use super::gathering::Gathering;
use super::tails::Tails;
use crate::collector::Export;
use crate::console::Progress;
use crate::results::Measured;
use crate::scenario::Engine;
use crate::traffic::Hosts;
use crate::traffic::Intervals;
use crate::traffic::{Application, Driver, FlowList, Sample, Shared, Tally, Tcp};
use crate::{Case, Error, fabric};

/// The wait before the traffic starts, in which the threads that built the fabric exit.
const SETTLE: Duration = Duration::from_millis(50);

pub(crate) fn run(
    case: &Case,
    progress: &Progress,
    application: Option<&mut dyn Application>,
) -> Result<Measured, Error> {
    let (scenario, streams) = (&case.scenario, &case.streams[..]);
    progress.stage("building")?;
    let tables = Arc::new(case.plan.tables.clone());
    let namespaces = fabric::build_namespaces(&tables, &scenario.engine)?;
    let deployment = progress.suspend(|| {
        fabric::start(tables.clone(), &case.registry, &namespaces, &scenario.engine, case.daemon())
    })?;
    let engine = &deployment.fabric;
    let is_one_process = deployment.agents.is_none();
    let has_application = application.is_some();

    let flow_list = FlowList::new(case);
    let mut driver = Driver::new(&flow_list, application.map(|own| own as _))?;
    let intervals = if has_application { Intervals::NONE } else { Intervals::of(case) };
    let (run, specs) = (flow_list.run_spec(intervals), flow_list.specs());
    // Notes from other processes would cost the machine more than the packets do.
    let sample = if is_one_process && !has_application {
        Sample::new(case, &flow_list, false)
    } else {
        Sample::default()
    };
    let tcp = Tcp::open(flow_list.tcp_plan(|_| true), &namespaces)?;
    let tally = Tally::new(streams, tables.adapters.len(), scenario.warmup..scenario.duration)
        .observing(intervals, &case.watched.flows, sample.clone());
    let shared = Shared::default();
    let interface_of = |_| HOST_INTERFACE.into();
    let mut hosts = Hosts::open(
        case,
        (&namespaces, &interface_of),
        tally,
        has_application.then_some(&shared.is_done),
    )?;

    let start = deployment.start_run(SETTLE, &run, specs)?;
    progress.stage("sending")?;
    let own_core = is_one_process.then(|| OwnCore::beside(engine, &scenario.engine)).flatten();
    // The threads that start from here on keep to the hosts' core too.
    let follow = || Tails::start(case, engine.lock()?.follow(&sample.pick()), &sample, true);
    let tails = (!sample.is_empty()).then(follow).transpose()?;
    let export = Export::of(&scenario.telemetry, |every| Ok(engine.lock()?.report(every)))?;
    let look = |share| {
        shared.check()?;
        progress.advance(if has_application { shared.progress() } else { share })
    };
    let of_workloads = driver.run_beside(engine, start, &shared, || {
        hosts.run((tcp, start), &look, |is_idle| {
            progress.stage("draining")?;
            shared.check()?;
            Ok(is_idle && !shared.is_busy() && engine.lock()?.is_empty())
        })
    })?;
    let mut gathering = Gathering::halt(&deployment, driver.finish(), of_workloads)?;
    drop(own_core);

    // A finished run is kept, so Ctrl-C is not heeded from here on.
    let (report, timed) = hosts.finish()?;
    gathering.reports.push(report);
    gathering.followed = tails.map(|tails| tails.collect(case, &timed));
    let measured = gathering.measure(flow_list, deployment.in_use.clone());
    export.into_iter().for_each(Export::finish);
    measured
}

/// A guard that pins the engine and the calling thread to separate cores. The scheduler would at times put both on one,
/// since each wakes the other. Also, a thread that moves can overtake its own frames, which the kernel queues per core.
struct OwnCore {
    allowed: CpuSet,
}

impl OwnCore {
    /// Pins the threads. Returns `None` if the engine leaves no core free; the verdict shows whether that mattered.
    fn beside(engine: &LiveFabric, settings: &Engine) -> Option<Self> {
        let allowed = sched_getaffinity(None).ok().filter(|cores| cores.count() > 1)?;
        let (restore, mut others) = (Self { allowed }, allowed);
        settings.cpus.iter().take(settings.threads).for_each(|&core| others.unset(core));
        if settings.cpus.is_empty() && settings.threads == 1 {
            others.unset(engine.lock().ok()?.pin()?);
        }
        sched_setaffinity(None, &others).ok()?;
        pin_to_current_core().ok().map(|_| restore)
    }
}

impl Drop for OwnCore {
    fn drop(&mut self) {
        // If this fails, the next run has only one core, and its verdict shows the effect.
        let _ = sched_setaffinity(None, &self.allowed);
    }
}
