//! One run with real packets, in namespaces of its own.

use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use xorfabric_control::daemon;
use xorfabric_dataplane::{Live, pin_to_current_core};
use xorfabric_deploy::HOST_INTERFACE;

use super::Intervals;
use super::gathering::Gathering;
use super::hosts::Hosts;
use super::result::Measured;
use super::tails::Tails;
use crate::collector::Export;
use crate::console::Progress;
use crate::scenario::Engine;
use crate::traffic::{Application, Sample, Tally, Tcp, Workload};
use crate::{Case, Error, fabric};

/// Time for the threads that built the fabric to be gone before the traffic starts.
const SETTLE: Duration = Duration::from_millis(50);

pub(crate) fn run(
    case: &Case,
    progress: &Progress,
    application: Option<&mut dyn Application>,
) -> Result<Measured, Error> {
    let (scenario, streams) = (&case.scenario, &case.streams[..]);
    progress.stage("building")?;
    let tables = daemon::fetch_tables_from_own(case.plan.clone())
        .map_err(Error::during("install the tables"))?;
    let namespaces = fabric::build_namespaces(&tables, &scenario.engine)?;
    let (engine, in_use) = progress.suspend(|| {
        fabric::start(&tables, &namespaces, &scenario.engine, streams.len(), Some(case.daemon()))
    })?;
    let mut workload = Workload::new(case);
    let orders = workload.orders();
    let intervals = if application.is_some() { Intervals::NONE } else { Intervals::of(case) };
    // Notes from other processes would cost the machine more than the packets do.
    let follows = engine.shared().filter(|_| application.is_none());
    let sample = follows.map(|_| Sample::new(case, &workload)).unwrap_or_default();
    let tcp = Tcp::open(&mut workload, &namespaces)?;
    let tally = Tally::new(streams, tables.adapters.len(), scenario.warmup..scenario.duration);
    let (tally, interface_of) =
        (tally.observing(intervals, sample.clone()), |_| HOST_INTERFACE.into());
    let application = application.map(|application| application as _);
    let mut hosts = Hosts::open(case, (&namespaces, &interface_of), tally, application)?;
    let start = engine.announce(case, SETTLE, orders, intervals)?;

    progress.stage("sending")?;
    let own_core = engine.shared().and_then(|engine| OwnCore::beside(engine, &scenario.engine));
    // Their threads keep to the hosts' core too.
    let follow = |engine: &Live| Tails::start(case, engine.follow(sample.pick())?, true);
    let tails = follows.filter(|_| !sample.is_empty()).map(follow).transpose()?;
    let export = Export::of(&scenario.telemetry, |every| engine.report(every))?;
    hosts.perform((tcp, start), &|share| progress.advance(share), |is_idle| {
        progress.stage("draining")?;
        Ok(is_idle && engine.is_empty()?)
    })?;
    let mut gathering = Gathering::halt(&engine)?;
    drop(own_core);

    // A finished run is kept, so Ctrl-C is not heeded from here on.
    let (played, timed) = hosts.finish()?;
    gathering.played.push(played);
    gathering.followed = tails.map(|tails| tails.collect(case, &timed));
    let measured = gathering.measure(case, workload, in_use);
    export.into_iter().for_each(Export::finish);
    measured
}

/// While it lives, the engine and the calling thread each keep to a core of their own. The scheduler
/// would at times put both on one, since each wakes the other. And a thread that moves can overtake
/// its own frames, which the kernel queues for each core.
struct OwnCore {
    allowed: CpuSet,
}

impl OwnCore {
    /// `None` if the engine leaves no core free. The run's verdict then shows whether that mattered.
    fn beside(engine: &Live, settings: &Engine) -> Option<Self> {
        let allowed = sched_getaffinity(None).ok().filter(|cores| cores.count() > 1)?;
        let (restore, mut others) = (Self { allowed }, allowed);
        settings.cpus.iter().take(settings.threads).for_each(|&core| others.unset(core));
        if settings.cpus.is_empty() && settings.threads == 1 {
            others.unset(engine.pin().ok()?);
        }
        sched_setaffinity(None, &others).ok()?;
        pin_to_current_core().ok().map(|_| restore)
    }
}

impl Drop for OwnCore {
    fn drop(&mut self) {
        // If this fails, the next run finds one core and says how that went.
        let _ = sched_setaffinity(None, &self.allowed);
    }
}
