//! One run in virtual time.

use std::sync::mpsc::Receiver;
use std::thread::Scope;

use xorfabric_dataplane::{Capture, Final, FlowNews, Place};
use xorfabric_proto::Time;
use xorfabric_proto::wire::ethernet::UNTAGGED_LEN;
use xorfabric_sim::{Sharing, Simulation};

use super::packets::Packets;
use super::tails::Tails;
use crate::collector::Export;
use crate::console::Progress;
use crate::fabric::EngineInUse;
use crate::fidelity::Fidelity;
use crate::guests::{Guests, too_many_connections};
use crate::results::{Measured, Mode};
use crate::scenario::Scenario;
use crate::traffic::{self, Application, Driver, FlowList, Intervals, Program, Sample, Tally};
use crate::{Case, Error, probe};

/// The number of steps after which progress is shown and Ctrl-C is noticed.
const STEPS_PER_LOOK: usize = 4096;

/// Flows need no steps of the hosts, so progress is also shown each time the fastest host could have
/// sent this number of bytes.
const BYTES_PER_LOOK: u64 = 100_000;

/// A callback that takes the captured frames, and returns whether it wants more.
type Reader<'a> = &'a mut dyn FnMut(&mut Capture) -> bool;

pub(crate) fn run(
    case: &Case,
    progress: &Progress,
    application: Option<&mut dyn Application>,
) -> Result<Measured, Error> {
    std::thread::scope(|scope| run_within(scope, case, progress, application.map(|own| own as _)))
}

fn run_within<'a>(
    scope: &'a Scope<'a, '_>,
    case: &'a Case,
    progress: &'a Progress,
    application: Option<&'a mut dyn Application>,
) -> Result<Measured, Error> {
    let mut flow_list = FlowList::new(case);
    let is_observed = application.is_none();
    let sample = if is_observed { Sample::new(case, &flow_list, true) } else { Sample::default() };
    let watch = Watch {
        intervals: if is_observed { Intervals::of(case) } else { Intervals::NONE },
        sample: sample.clone(),
        has_readers: case.scenario.telemetry.collector.is_some(),
    };
    let mut hosts = Hosts::new(Some(scope), progress, &flow_list, application, watch)?;
    let export = Export::of(&case.scenario.telemetry, |every| Ok(hosts.fabric.report(every)))?;
    let follow = || Tails::start(case, hosts.fabric.follow(&sample.pick()), &sample, false);
    let tails = (!sample.is_empty()).then(follow).transpose()?;
    // The threads that have been started so far do not share the guests' core.
    hosts.guests = Guests::boot(&flow_list, progress)?;
    hosts.generate(!flow_list.flows.is_empty() || !hosts.driver.is_empty())?;
    if is_observed {
        hosts.drain()?;
        hosts.guests.iter_mut().try_for_each(|guests| guests.wind_down(hosts.fabric.now()))?;
    }
    hosts.check_memory()?;

    let Hosts { mut fabric, packets, driver, guests, .. } = hosts;
    if case.scenario.engine.threads > 1 {
        let Sharing { shared, critical } = fabric.shards.sharing();
        let [shared_seconds, critical_seconds] = [shared, critical].map(|time| time.as_secs_f64());
        tracing::debug!(shared_seconds, critical_seconds, "threads ran side by side");
    }
    let mut outcome = guests.map(Guests::finish);
    outcome.iter_mut().flat_map(|own| own.tcp.drain(..)).for_each(|part| flow_list.add(part));
    let Final { snapshot, meters, accounting, flows, series, .. } = fabric.halt()?;
    let overload = too_many_connections(&flow_list);
    let mut tally = packets.finish();
    let followed = std::mem::take(&mut tally.followed);
    let mut traffic = tally.finish(&accounting);
    let flows = flow_list.finish(driver.finish(), flows, &accounting, &mut traffic);
    let (guests, programs) = outcome.map(|own| (own.result, own.programs)).unzip();
    Program::report(case, programs.unwrap_or_default(), &mut traffic);
    let mut fidelity = Fidelity::simulated();
    overload.into_iter().for_each(|reason| fidelity.object(reason));
    guests
        .iter()
        .flat_map(|own| own.failures.iter().rev())
        .for_each(|failure| fidelity.object(failure.reason.clone()));
    traffic::judge_saturation(case, &flows, &snapshot.fabric, 0.0, &mut traffic);
    tails.into_iter().for_each(|tails| tails.finish(case, &followed, &mut traffic));
    export.into_iter().for_each(Export::finish);
    Ok(Measured {
        mode: Mode::Sim,
        engine: EngineInUse::simulated(),
        fidelity,
        guests,
        traffic,
        flows,
        series,
        snapshot,
        meters,
    })
}

/// Simulates `case` only to capture the link at `place`, for as long as `reader` wants more frames.
pub(crate) fn capture(
    case: &Case,
    progress: &Progress,
    place: Place,
    reader: Reader,
) -> Result<(), Error> {
    let flow_list = FlowList::new(case);
    let watch = Watch { intervals: Intervals::NONE, sample: Sample::default(), has_readers: true };
    let mut hosts = Hosts::new(None, progress, &flow_list, None, watch)?;
    hosts.guests = Guests::boot(&flow_list, progress)?;
    hosts.tap = Some((hosts.fabric.capture(place)?, reader as _));
    let ended = hosts.generate(true).and_then(|()| hosts.drain()).and_then(|()| hosts.look(0, 1.0));
    ended.or_else(|error| if hosts.tap.is_some() { Err(error) } else { Ok(()) })
}

/// What is watched of a run.
struct Watch {
    intervals: Intervals,
    sample: Sample,
    /// Whether a capture or a collector reads frames as they pass.
    has_readers: bool,
}

struct Hosts<'a> {
    case: &'a Case,
    progress: &'a Progress,
    fabric: Simulation,
    packets: Packets<'a>,
    driver: Driver<'a>,
    events: Receiver<FlowNews>,

    tap: Option<(Capture, Reader<'a>)>,
    guests: Option<Guests<'a>>,
    /// Whether hosts may send their packets before they are due, since nothing that happens could change them.
    sends_ahead: bool,
    /// Whether nodes may run ahead of the clock, since nothing looks at them meanwhile.
    runs_ahead: bool,
}

impl<'a> Hosts<'a> {
    fn new(
        scope: Option<&'a Scope<'a, '_>>,
        progress: &'a Progress,
        flow_list: &FlowList<'a>,
        application: Option<&'a mut dyn Application>,
        Watch { intervals, sample, has_readers }: Watch,
    ) -> Result<Self, Error> {
        let case = flow_list.case;
        let (scenario, tables) = (&case.scenario, &case.plan.tables);
        let has_guests = case.has_guests();
        let sends_ahead = !has_guests && application.is_none();
        let runs_ahead = sends_ahead && !has_readers;
        let threads = if runs_ahead { scenario.engine.threads } else { 1 };
        let mut fabric = Simulation::on_threads(
            tables,
            &case.registry.nodes,
            probe::label,
            &flow_list.run_spec(intervals),
            threads,
        )
        .map_err(Error::during("reserve memory for the simulation"))?
        .with_daemon(case.daemon());
        let tally =
            Tally::new(&case.streams, tables.adapters.len(), scenario.warmup..scenario.duration)
                .observing(intervals, &case.watched.flows, sample);
        let has_payloads = case.needs_payloads() || has_readers || application.is_some();
        if !has_payloads {
            fabric.omit_payloads();
        }
        fabric.add_flows(flow_list.specs());
        Ok(Self {
            case,
            progress,
            events: fabric.flow_events(),
            fabric,
            packets: Packets::new(
                case,
                tally,
                has_payloads,
                sends_ahead,
                scope.filter(|_| threads > 1),
            )?,
            driver: Driver::new(flow_list, application)?,
            tap: None,
            guests: None,
            sends_ahead,
            runs_ahead,
        })
    }

    /// Fails if the simulator itself has lost a frame, since the result would blame the fabric for that.
    fn check_memory(&self) -> Result<(), Error> {
        if self.fabric.is_out_of_memory() { Err(Error::out_of_frames()) } else { Ok(()) }
    }

    /// Checks memory, feeds the capture and shows progress after a `step`, at this `share` of the run. Fails on Ctrl-C,
    /// and once the capture's reader has enough.
    #[inline]
    fn look(&mut self, step: usize, share: f64) -> Result<(), Error> {
        self.check_memory()?;
        if self.tap.take_if(|(capture, reader)| !reader(capture)).is_some() {
            return Err(Error::interrupted());
        }
        // A step of a guest takes far longer than one of the fabric.
        if !step.is_multiple_of(if self.guests.is_some() {
            STEPS_PER_LOOK / 64
        } else {
            STEPS_PER_LOOK
        }) {
            return Ok(());
        }
        if self.guests.is_some() {
            let Scenario { duration, drain_timeout, .. } = *self.case.scenario;
            self.progress.pace(self.fabric.now(), duration, duration + drain_timeout);
        }
        self.progress.advance(self.driver.application().map_or(share, Application::progress))
    }

    /// Sends each packet when it is due and runs the workloads, until the scenario's duration is over or the
    /// application is done. If the fabric `is_busy` by itself, progress is shown in between too.
    fn generate(&mut self, is_busy: bool) -> Result<(), Error> {
        self.progress.stage("sending")?;
        let duration = self.case.scenario.duration;
        let links = self.case.plan.tables.adapters.iter();
        let is_busy = is_busy || self.sends_ahead;
        let fastest = links.map(|port| port.link.nominal_rate()).max().filter(|_| is_busy);
        let slice = fastest.map(|rate| rate.time_for(BYTES_PER_LOOK));
        if self.runs_ahead {
            self.fabric.run_ahead_until(duration);
        }
        for step in 0.. {
            let next = self.fabric.next_event().min(self.packets.next_due());
            let look_at = slice.map_or(Time::NEVER, |slice| next + slice);
            let until = self.send_ahead(duration.min(look_at));
            let now = self.run_until(until.min(self.driver.deadline));
            self.drive(now)?;
            if self.packets.next_due() <= now {
                self.send_due();
            } else if now >= duration || self.driver.application().is_some_and(Application::is_done)
            {
                break;
            }
            self.look(if now == look_at { 0 } else { step }, now.as_secs() / duration.as_secs())?;
        }
        Ok(())
    }

    /// Sends more packets if that may be done ahead, and any is due by `time`. Returns how far towards `time` the fabric
    /// can run before the next are sent.
    fn send_ahead(&mut self, time: Time) -> Time {
        if !self.sends_ahead {
            return time.min(self.packets.next_due());
        } else if self.packets.next_due() <= time {
            self.packets.send_more(&mut self.fabric, |_, _| {});
        }
        time.min(self.packets.next_due() - Time::nanos(1))
    }

    /// Gives the workloads their turn.
    #[inline]
    fn drive(&mut self, now: Time) -> Result<(), Error> {
        if !self.driver.is_empty() {
            let orders = self.driver.step(now, self.events.try_iter())?;
            if !orders.is_empty() {
                orders.give(&mut self.fabric);
            }
        }
        Ok(())
    }

    /// Runs until the fabric is empty, the guests are idle and the jobs have ended, or `drain_timeout` is over.
    fn drain(&mut self) -> Result<(), Error> {
        self.progress.stage("draining")?;
        let deadline = self.case.scenario.duration + self.case.scenario.drain_timeout;
        for step in 0.. {
            let sure = if self.runs_ahead { self.fabric.busy_until() } else { Time::ZERO };
            let next = self.fabric.next_event().max(sure).min(self.driver.deadline);
            let next = self.guests.iter().fold(next, |next, guests| next.min(guests.next_event()));
            if self.guests.as_ref().is_none_or(Guests::are_idle)
                && self.fabric.is_empty()
                && !self.driver.is_busy(self.fabric.now())
            {
                break;
            }
            self.fabric.run_ahead_until(sure.min(deadline));
            let now = self.run_until(next.min(deadline));
            self.drive(now)?;
            if now == deadline {
                break;
            }
            self.look(if now == sure { 0 } else { step }, 1.0)?;
        }
        Ok(())
    }

    /// Runs until `time`, or until a workload or a guest must have a turn. Returns the time then.
    fn run_until(&mut self, time: Time) -> Time {
        let Self { fabric, packets, guests, driver, .. } = self;
        let time = guests.iter().fold(time, |time, guests| time.min(guests.horizon(fabric)));
        let now = fabric.run_until(time, |now, host, frame| {
            if !packets.receive(now, host, &frame[UNTAGGED_LEN..]) {
                guests.iter_mut().for_each(|guests| guests.on_frame(now, host, frame));
            }
        });
        packets.settle();
        // A workload may start a flow at any event.
        let next_send = || if driver.is_empty() { packets.next_due() } else { now };
        guests.iter_mut().for_each(|guests| guests.step(fabric, next_send()));
        now
    }

    /// Sends the packets that are due now.
    fn send_due(&mut self) {
        let Self { case, fabric, packets, guests, .. } = self;
        packets.send_more(fabric, |fabric, probe| {
            let stream = &case.streams[probe.stream];
            if let Some(guest) = guests.as_mut().and_then(|guests| guests.of(probe.from)) {
                guest.on_generated(fabric, probe.to, stream.class.unwrap_or(0), stream.size);
            }
        });
    }
}
