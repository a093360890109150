//! One run in virtual time.

use xorfabric_dataplane::{Capture, Simulation};
use xorfabric_proto::wire::ip::UDP_LEN;
use xorfabric_proto::wire::ipv4::{Datagram, Packet};
use xorfabric_proto::{HostId, NodeId, PortId, Time};

use super::Intervals;
use super::fidelity::Fidelity;
use super::result::{Measured, Mode};
use super::tails::Tails;
use crate::collector::Export;
use crate::console::Progress;
use crate::fabric::EngineInUse;
use crate::traffic::{self, Application, Sample, Schedule, Tally, Workload, application, probe};
use crate::{Case, Error};

/// Progress is shown, and Ctrl-C noticed, after this many steps.
const STEPS_PER_LOOK: usize = 4096;
/// Flows need no steps of ours, so they are looked at whenever the fastest host could have sent so many bytes.
const BYTES_PER_LOOK: u64 = 100_000;

/// Takes what has been captured, and says whether it wants more.
type Reader<'a> = &'a mut dyn FnMut(&mut Capture) -> bool;

pub(crate) fn run(
    case: &Case,
    progress: &Progress,
    application: Option<&mut dyn Application>,
) -> Result<Measured, Error> {
    let workload = Workload::new(case);
    let mut hosts = Hosts::new(case, progress, &workload)?;
    let export = Export::of(&case.scenario.telemetry, |every| Ok(hosts.fabric.report(every)))?;
    let mut tails = None;
    if let Some(application) = application {
        hosts.play_beside(application)?;
    } else {
        let (intervals, sample) = (Intervals::of(case), Sample::new(case, &workload));
        hosts.fabric.keep_history(intervals.length, intervals.count);
        let follow = || Tails::start(case, hosts.fabric.follow(&sample.pick()), false);
        tails = (!sample.is_empty()).then(follow).transpose()?;
        hosts.tally = hosts.tally.observing(intervals, sample);
        hosts.play(!workload.flows.is_empty())?;
        hosts.drain()?;
    }

    hosts.check_memory()?;
    let Hosts { mut fabric, mut tally, .. } = hosts;
    fabric.close_feeds();
    let (snapshot, census) = (fabric.snapshot(), fabric.census());
    let followed = std::mem::take(&mut tally.followed);
    let mut traffic = tally.finish(&census);
    let flows = workload.finish(&fabric.flows(), &census, &mut traffic);
    traffic::judge_saturation(case, &flows, &snapshot.fabric, 0.0, &mut traffic);
    tails.into_iter().for_each(|tails| tails.finish(case, &followed, &mut traffic));
    export.into_iter().for_each(Export::finish);
    Ok(Measured {
        mode: Mode::Sim,
        engine: EngineInUse::simulated(),
        fidelity: Fidelity::simulated(),
        traffic,
        flows,
        history: fabric.take_history(),
        snapshot,
    })
}

/// Plays a run only for the frames on the link at one port, for as long as their `reader` wants more.
pub(crate) fn capture(
    case: &Case,
    progress: &Progress,
    (node, port): (NodeId, PortId),
    reader: Reader,
) -> Result<(), Error> {
    let mut hosts = Hosts::new(case, progress, &Workload::new(case))?;
    hosts.tap = hosts.fabric.capture(node, port).map(|capture| (capture, reader as _));
    let played = hosts.play(true).and_then(|()| hosts.drain()).and_then(|()| hosts.look(0, 1.0));
    played.or_else(|error| if hosts.tap.is_some() { Err(error) } else { Ok(()) })
}

struct Hosts<'a> {
    case: &'a Case,
    progress: &'a Progress,
    fabric: Simulation,
    schedule: Schedule<'a>,
    tally: Tally,
    tap: Option<(Capture, Reader<'a>)>,
}

impl<'a> Hosts<'a> {
    fn new(case: &'a Case, progress: &'a Progress, workload: &Workload) -> Result<Self, Error> {
        let (scenario, tables, streams) = (&case.scenario, &case.plan.tables, &case.streams[..]);
        let window = scenario.warmup..scenario.duration;
        let mut fabric = Simulation::new(tables, traffic::stream_of, streams.len(), window.clone())
            .map_err(Error::during("reserve memory for the simulation"))?
            .with_daemon(case.daemon());
        fabric.post(&workload.orders());
        progress.stage("sending")?;
        let (schedule, tally) = (
            Schedule::new(streams, scenario.seed),
            Tally::new(streams, tables.adapters.len(), window),
        );
        Ok(Self { case, progress, fabric, schedule, tally, tap: None })
    }

    /// Fails if the simulator itself has lost a frame, since the result would blame the fabric for that.
    fn check_memory(&self) -> Result<(), Error> {
        if self.fabric.is_out_of_memory() { Err(Error::out_of_frames()) } else { Ok(()) }
    }

    /// Ends a `step`, after this `share` of the run. It fails on Ctrl-C, and once the tap's reader has enough.
    #[inline]
    fn look(&mut self, step: usize, share: f64) -> Result<(), Error> {
        self.check_memory()?;
        if self.tap.take_if(|(capture, reader)| !reader(capture)).is_some() {
            return Err(Error::interrupted());
        }
        if step.is_multiple_of(STEPS_PER_LOOK) { self.progress.advance(share) } else { Ok(()) }
    }

    /// Sends each packet when it is due, until the scenario's duration is over. If the fabric `is_busy` by itself,
    /// it is looked at in between too.
    fn play(&mut self, is_busy: bool) -> Result<(), Error> {
        let (links, duration) = (&self.case.plan.tables.adapters, self.case.scenario.duration);
        let fastest = links.iter().map(|port| port.link.nominal_rate()).max().filter(|_| is_busy);
        let slice = fastest.map_or(Time::NEVER, |rate| rate.time_for(BYTES_PER_LOOK));
        for step in 0.. {
            let time = self.schedule.next_due().min(duration);
            while slice != Time::NEVER
                && let look_at = self.fabric.next_event() + slice
                && look_at < time
            {
                self.run_until(look_at);
                self.look(0, look_at.as_secs() / duration.as_secs())?;
            }
            self.run_until(time);
            if !self.send_next() {
                break;
            }
            self.look(step, time.as_secs() / duration.as_secs())?;
        }
        Ok(())
    }

    /// The same, but only until an `application` is done.
    fn play_beside(&mut self, application: &mut dyn Application) -> Result<(), Error> {
        let (duration, mut datagram) = (self.case.scenario.duration, Vec::new());
        let header = [application.class(), self.case.plan.tables.common.host_ttl];
        for step in 0.. {
            let time = self.schedule.next_due().min(application.deadline()).min(duration);
            let now = self.fabric.run_until_reply(time, |now, to, packet| {
                let Some((from, payload)) = application::parse(packet) else {
                    receive(&mut self.tally, now, to, packet);
                    return false;
                };
                application.handle_datagram(now, [from, to], payload);
                true
            });
            if self.schedule.next_due() <= now {
                self.send_next();
            }
            while application.deadline() <= now {
                if let Some(ends) = application.poll(now, &mut datagram) {
                    self.fabric.send(ends[0], Datagram::LEN + datagram.len(), |packet| {
                        application::emit(ends, header, &datagram, packet)
                    });
                }
            }
            if application.is_done() || now >= duration {
                break;
            }
            self.look(step, application.progress())?;
        }
        Ok(())
    }

    /// Runs until the fabric is empty, or the time for that is over.
    fn drain(&mut self) -> Result<(), Error> {
        self.progress.stage("draining")?;
        let deadline = self.case.scenario.duration + self.case.scenario.drain_timeout;
        for step in 0.. {
            let next = self.fabric.next_event().min(deadline);
            if self.fabric.is_empty() {
                break;
            }
            self.run_until(next);
            if next == deadline {
                break;
            }
            self.look(step, 1.0)?;
        }
        Ok(())
    }

    fn run_until(&mut self, time: Time) {
        self.fabric
            .run_until(time, |now, host, packet| receive(&mut self.tally, now, host, packet));
    }

    /// Sends the next packet of the schedule now, if it has one.
    fn send_next(&mut self) -> bool {
        let Some(probe) = self.schedule.next() else { return false };
        let (stream, ttl) =
            (&self.case.streams[probe.stream], self.case.plan.tables.common.host_ttl);
        self.fabric.send(probe.from, stream.size, |packet| {
            probe.emit_packet(stream.class.unwrap_or(0), ttl, packet)
        });
        self.tally.offer(&probe);
        true
    }
}

/// Plays the kernel of a host that receives.
fn receive(tally: &mut Tally, now: Time, host: HostId, bytes: &[u8]) {
    if let Some((stream, packet)) = probe::stream_of(bytes).zip(Packet::parse(bytes)) {
        let payload = packet.payload().get(UDP_LEN..).unwrap_or_default();
        tally.receive(now, stream, packet.source(), host, payload);
    }
}
