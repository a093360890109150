//! Runs the workloads and the multihoming that react to flows, in virtual time or beside a live fabric.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::time::Instant;

use xorfabric_dataplane::{FlowEvent, FlowNews, FlowSpec, LiveFabric, Recorder, StallLog};

use xorfabric_proto::{FlowId, Rate, Time};

use super::flows::{FlowBuilder, FlowList, FlowRecord, Started};
use super::multihoming::{Multihoming, Orders};
use super::tcp::Lateness;
use crate::error::Error;
use crate::jobs::Job;
use crate::jobs::collective::Rounds;
use crate::jobs::goal::Replay;
use crate::jobs::triggers::Triggers;
use crate::scenario::{Case, Stream, Supply};
use crate::workload::{Context, MOST_FLOWS, NewFlow, Workload};

/// The longest that a live driver's thread waits before it checks whether the run is over.
const LONGEST_WAIT: Time = Time::millis(10);

/// A workload with an end of its own, such as the timing of a broadcast. It drives the case's last stream, and the run
/// ends without a drain once it is done.
pub(crate) trait Application: Workload {
    /// Returns the share of the work that is done.
    fn progress(&self) -> f64;

    fn is_done(&self) -> bool;
}

/// The workloads of one run that react to their flows.
pub(crate) struct Driver<'a> {
    case: &'a Case,
    builder: FlowBuilder<'a>,
    /// The id of the first flow of these workloads. The open-loop flows have the ids below it.
    first_id: usize,
    flows: Vec<FlowRecord>,
    running: Vec<Running<'a>>,
    multihoming: Option<Multihoming<'a>>,
    application: Option<&'a mut dyn Application>,
    /// When [`Self::step`] has work, unless there is a flow event before.
    pub(crate) deadline: Time,
}

/// What starts the flows of one stream.
enum Starter<'a> {
    Registered(Box<dyn Workload>),
    Job(Box<dyn Job + 'a>),
    Application,
}

struct Running<'a> {
    stream: u16,
    starter: Starter<'a>,
    /// No flow starts from this time on. Only a job goes on through the drain.
    stop: Time,
    has_started: bool,
}

impl<'a> Running<'a> {
    /// Returns the workload of the `case`'s stream with this `number`, if it has one that ever starts.
    fn new(case: &'a Case, number: u16, stream: &'a Stream) -> Result<Option<Self>, Error> {
        let scenario = &case.scenario;
        let starter = match stream.flows().map(|flows| &flows.supply) {
            Some(Supply::Workload(Some(workload))) => {
                let (chosen, info) = &**workload;
                let built =
                    case.registry.workloads.build(&chosen.name, &mut chosen.keys.clone(), info);
                Starter::Registered(built.map_err(Error::failed)?)
            }
            Some(Supply::Workload(None)) => Starter::Application,
            Some(Supply::Triggered(matrix)) => Starter::Job(Box::new(Triggers::new(matrix))),
            Some(Supply::Goal(placed)) => Starter::Job(Box::new(Replay::new(placed))),
            Some(Supply::Collective(collective, _)) => {
                let links = collective
                    .hosts
                    .iter()
                    .map(|host| case.plan.tables.adapters[host.index()].link);
                let line_rate =
                    links.map(|link| link.nominal_rate()).max().unwrap_or(Rate::UNLIMITED);
                Starter::Job(Box::new(Rounds::new(
                    collective,
                    line_rate,
                    scenario.warmup,
                    stream.stop,
                )))
            }
            _ => return Ok(None),
        };
        let stop = match starter {
            Starter::Job(_) if stream.start < stream.stop => {
                stream.give_up.min(scenario.duration + scenario.drain_timeout)
            }
            _ => stream.stop,
        };
        Ok(Some(Self { stream: number, starter, stop, has_started: false }))
    }

    fn job(&self) -> Option<&dyn Job> {
        if let Starter::Job(job) = &self.starter { Some(&**job) } else { None }
    }
}

/// What a live driver shares with the thread that runs the hosts.
#[derive(Default)]
pub(crate) struct Shared {
    /// The application's progress, as the bits of an `f64`.
    progress: AtomicU64,
    /// Whether the application is done.
    pub(crate) is_done: AtomicBool,
    /// Whether a job has yet to end, or a flow may have to move. The drain waits for that.
    is_busy: AtomicBool,
    /// Whether the driver's thread or the hosts have ended, so that the other must end too.
    is_stopping: AtomicBool,
}

/// A guard that sets its flag when it is dropped, even by a panic.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Shared {
    /// Fails if the driver has failed. [`Driver::run_beside`] then returns the cause.
    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.is_stopping.load(Relaxed) {
            Err(Error::failed("a workload has failed"))
        } else {
            Ok(())
        }
    }
    pub(crate) fn is_busy(&self) -> bool {
        self.is_busy.load(Relaxed)
    }

    pub(crate) fn progress(&self) -> f64 {
        f64::from_bits(self.progress.load(Relaxed))
    }
}

impl<'a> Driver<'a> {
    /// Builds the workloads of the case that `open_loop` belongs to.
    pub(crate) fn new(
        open_loop: &FlowList<'a>,
        application: Option<&'a mut dyn Application>,
    ) -> Result<Self, Error> {
        let case = open_loop.case;
        let mut running = Vec::new();
        for (stream, own) in (0..).zip(&case.streams) {
            running.extend(Running::new(case, stream, own)?);
        }
        let multihoming = case
            .has_multihoming()
            .then(|| Multihoming::new(case, open_loop.in_adapters().collect()));
        let starts = running.iter().map(|own| case.streams[usize::from(own.stream)].start);
        let deadline = starts
            .chain(multihoming.as_ref().map(Multihoming::deadline))
            .min()
            .unwrap_or(Time::NEVER);
        Ok(Self {
            case,
            builder: FlowBuilder::new(case),
            first_id: open_loop.flows.len(),
            flows: Vec::new(),
            running,
            multihoming,
            application,
            deadline,
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.running.is_empty() && self.multihoming.is_none()
    }

    pub(crate) fn application(&self) -> Option<&dyn Application> {
        self.application.as_deref()
    }

    /// Returns whether more flows may have to be started after `now`, though the duration is over.
    pub(crate) fn is_busy(&self, now: Time) -> bool {
        let is_under_way = |own: &Running| {
            now < own.stop && own.job().is_some_and(|job| !own.has_started || !job.is_done())
        };
        self.running.iter().any(is_under_way)
            || self.multihoming.as_ref().is_some_and(Multihoming::is_busy)
    }

    pub(crate) fn finish(self) -> Started<'a> {
        let results =
            self.running.iter().filter_map(|own| Some((own.stream.into(), own.job()?.result())));
        Started { jobs: results.collect(), flows: self.flows, multihoming: self.multihoming }
    }

    /// Tells the workloads of the adapters' `news`, and runs their timers. Returns what the adapters are to do.
    pub(crate) fn step(
        &mut self,
        now: Time,
        news: impl IntoIterator<Item = FlowNews>,
    ) -> Result<Orders, Error> {
        let (mut orders, mut events) = (Orders::default(), Vec::new());
        for news in news {
            match (&mut self.multihoming, news) {
                (Some(multihoming), _) => {
                    multihoming.on_news(now, news, &mut events, &mut orders)?
                }
                (None, FlowNews::Event(event)) => events.push(event),
                (None, _) => {}
            }
        }
        let specs = self.run_workloads(now, events)?;
        let Some(multihoming) = &mut self.multihoming else {
            return Ok(Orders { flows: specs, ..orders });
        };
        multihoming.poll(now, &mut orders)?;
        for spec in specs {
            multihoming.start(
                spec,
                self.flows[spec.id.0 as usize - self.first_id].placement,
                &mut orders,
            )?;
        }
        self.deadline = self.deadline.min(multihoming.deadline());
        Ok(orders)
    }

    /// Tells the workloads of these `events`, and runs their timers. Returns the flows that they have started.
    fn run_workloads(&mut self, now: Time, events: Vec<FlowEvent>) -> Result<Vec<FlowSpec>, Error> {
        let mut specs = Vec::new();
        for event in events {
            // An event from an agent may name any flow, so its id is checked.
            let flow = (event.flow.0 as usize)
                .checked_sub(self.first_id)
                .and_then(|index| self.flows.get(index));
            if let Some(index) =
                flow.and_then(|flow| self.running.iter().position(|own| own.stream == flow.stream))
            {
                self.call(index, now, &mut specs, |workload, context| {
                    workload.on_flow_event(context, event)
                })?;
            }
        }
        self.deadline = Time::NEVER;
        for index in 0..self.running.len() {
            let stream = &self.case.streams[usize::from(self.running[index].stream)];
            let mut timer = stream.start;
            let stop = self.running[index].stop;
            if now >= stop {
                continue;
            } else if now >= stream.start {
                let has_started = std::mem::replace(&mut self.running[index].has_started, true);
                self.call(index, now, &mut specs, |workload, context| {
                    if !has_started {
                        workload.start(context);
                    }
                    if workload.timer() <= now {
                        workload.on_timer(context);
                    }
                    timer = workload.timer();
                })?;
            }
            if timer <= now {
                return Err(Error::failed(format!(
                    "the workload of `{}` has left its timer in the past",
                    stream.name
                )));
            } else if timer < stop {
                self.deadline = self.deadline.min(timer);
            }
            if let Some(stall) =
                self.running[index].job().filter(|_| now >= stream.start).and_then(Job::stall)
            {
                return Err(stall);
            }
        }
        Ok(specs)
    }

    /// Calls `work` with the workload at `index`, and adds the flows that the workload starts to `specs`.
    fn call(
        &mut self,
        index: usize,
        now: Time,
        specs: &mut Vec<FlowSpec>,
        work: impl FnOnce(&mut dyn Workload, &mut Context),
    ) -> Result<(), Error> {
        let Self { case, builder, first_id, flows, running, application, .. } = self;
        let Running { stream: number, starter, stop, .. } = &mut running[index];
        let stream = &case.streams[usize::from(*number)];
        let mut refusal = None;
        let mut add = |mut new: NewFlow| {
            let id = FlowId((*first_id + flows.len()) as u32);
            let earlier = new.after.map(|after| {
                (after.0 as usize).checked_sub(*first_id).and_then(|index| flows.get(index))
            });
            let cause = match earlier {
                _ if f64::from(id.0) >= MOST_FLOWS => {
                    Some(format!("beyond the limit of {MOST_FLOWS} flows"))
                }
                Some(earlier)
                    if earlier
                        .is_none_or(|own| own.stream != *number || own.ends[0] != new.source) =>
                {
                    Some("after one that is not of the same workload and source".into())
                }
                _ => builder.refusal(&new),
            };
            if let Some(cause) = cause {
                refusal.get_or_insert(cause);
                return id;
            }
            new.rate.take_if(|rate| *rate == Rate::UNLIMITED);
            let flow =
                builder.build(*number, &new, earlier.flatten().map(|earlier| earlier.adapters[0]));
            specs.push(FlowSpec {
                rate: new.rate,
                after: new.after,
                patience: new.patience,
                ..flow.spec(id, case)
            });
            flows.push(flow);
            id
        };
        let context = &mut Context { now, stop: *stop, add: &mut add };
        match (starter, application) {
            (Starter::Registered(workload), _) => work(&mut **workload, context),
            (Starter::Job(job), _) => work(&mut **job, context),
            (Starter::Application, Some(application)) => work(&mut **application, context),
            (Starter::Application, None) => {}
        }
        refusal.map_or(Ok(()), |cause| {
            Err(Error::failed(format!(
                "the workload of `{}` has started a flow {cause}",
                stream.name
            )))
        })
    }

    /// Runs the workloads on a thread of their own beside `work`, for a live `fabric` whose traffic begins at `start`.
    /// Returns how late they reacted.
    pub(crate) fn run_beside(
        &mut self,
        fabric: &LiveFabric,
        start: Instant,
        shared: &Shared,
        work: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Lateness, Error> {
        if self.is_empty() {
            return work()
                .map(|()| Lateness { lateness: Recorder::fine(), stalls: StallLog::default() });
        }
        let events = fabric.lock()?.flow_events();
        shared.is_busy.store(self.is_busy(Time::ZERO), Relaxed);
        std::thread::scope(|scope| {
            let driver = std::thread::Builder::new().name("workloads".into()).spawn_scoped(
                scope,
                move || {
                    let _stop = SetOnDrop(&shared.is_stopping);
                    std::thread::sleep(start.saturating_duration_since(Instant::now()));
                    self.run_live(fabric, &events, shared)
                },
            )?;
            let stop = SetOnDrop(&shared.is_stopping);
            let worked = work();
            drop(stop);
            let lateness =
                driver.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            worked.map(|()| lateness)
        })
    }

    fn run_live(
        &mut self,
        fabric: &LiveFabric,
        events: &Receiver<FlowNews>,
        shared: &Shared,
    ) -> Result<Lateness, Error> {
        // The default slack would make every timer 50 µs late.
        let _ = rustix::thread::set_current_timer_slack(1.try_into().ok());
        let now = || fabric.lock().map(|fabric| fabric.elapsed().unwrap_or_default());
        let mut punctuality =
            Lateness { lateness: Recorder::fine(), stalls: StallLog::recording() };
        while !shared.is_stopping.load(Relaxed) {
            let first = events.recv_timeout((self.deadline - now()?).min(LONGEST_WAIT).into()).ok();
            let due = match first {
                Some(FlowNews::Event(event)) => event.at.min(self.deadline),
                _ => self.deadline.min(now()?),
            };
            let batch: Vec<_> = first.into_iter().chain(events.try_iter()).collect();
            let began = now()?;
            let orders = self.step(began, batch)?;
            // A flow that is handed over before its start is not late.
            let starts = orders.flows.iter().map(|flow| flow.start).min();
            if !orders.is_empty() {
                orders.give(&mut *fabric.lock()?);
            }
            if let Some(start) = starts {
                let (due, done) = (if start > began { start } else { due }, now()?);
                punctuality.stalls.record(due.min(done), done);
                if due >= self.case.scenario.warmup {
                    punctuality.lateness.record((done - due).as_nanos());
                }
            }
            shared.is_busy.store(self.is_busy(began), Relaxed);
            if let Some(application) = self.application() {
                shared.progress.store(application.progress().to_bits(), Relaxed);
                shared.is_done.store(application.is_done(), Relaxed);
            }
        }
        Ok(punctuality)
    }
}
