//! The one interface to a running fabric: simulated, on threads, or in processes on any machines.

use std::io;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant, SystemTime};
use xorfabric_proto::{FlowId, HostId};

use xorfabric_proto::Time;
use xorfabric_proto::faults::{Condition, LinkId, Report, Target, Update};
use xorfabric_proto::table::{Common, PortTable, Tables};

use super::accounting::Accounting;
use super::capture::Capture;
use super::faults::FaultManager;
use super::feed::{Feed, Publisher};
use super::flows::FlowReport;
use super::meters::Meters;
use super::request::{CarrierStep, Observer, Request, RunSpec};
use super::series::TimeSeries;
use super::shard::Place;
use super::shards::{Gather, Shards};
use super::snapshot::{RawSnapshot, Snapshot};
use super::status::Occupancy;
use super::timing::{TimingSamples, machine_time};
use crate::node::{FlowNews, FlowSpec, Label, Note, Pick};

/// A running fabric: its shards, and the fault manager that looks after them.
pub struct Fabric<S: ?Sized> {
    common: Common,
    label: Label,
    faults: FaultManager,
    /// When the traffic started, on the shards' clock.
    origin: Time,
    /// The occupancy that the last call of [`Self::is_empty`] found.
    last_look: Option<Occupancy>,
    /// The shards.
    pub shards: S,
}

/// All results of a fabric that has stopped.
pub struct Final {
    /// The snapshot of all counters.
    pub snapshot: Snapshot,
    /// The counters that metrics are made of.
    pub meters: Meters,
    /// The packets that were refused, and those that were still in flight.
    pub accounting: Accounting,
    /// What became of the flows.
    pub flows: FlowReport,
    /// The sampling intervals of the run.
    pub series: TimeSeries,
    /// How well a live engine has kept up with the wall clock.
    pub timing: TimingSamples,
}

impl<S: Shards> Fabric<S> {
    /// Returns the fabric of `shards`, which were made from these verified `tables` and with this `label`.
    pub fn new(tables: &Tables, label: Label, shards: S) -> Self {
        let faults = FaultManager::new(tables, shards.handover());
        Self {
            common: tables.common.clone(),
            label,
            faults,
            origin: Time::ZERO,
            last_look: None,
            shards,
        }
    }
}

impl<S: Shards + ?Sized> Fabric<S> {
    /// Announces a `run` whose traffic starts `at` this time, and injects the tables' faults from then on. In a live
    /// fabric, the time is a [`machine_time`].
    pub fn start_run(&mut self, at: Time, run: &RunSpec) {
        self.shards.tell_all(|| Request::Start(at, Some(run.clone())));
        self.start_faults(at);
    }

    /// Starts injecting the tables' faults, with their time zero `at` this time. Until this call nothing reacts to a
    /// silent link, since routers may still be starting.
    pub fn start_faults(&mut self, at: Time) {
        self.origin = self.shards.clock_at(at).unwrap_or(at);
        self.faults.start(self.origin);
    }

    /// Returns the time since the start of the traffic on the clock of a live fabric, or `None` in a simulation.
    pub fn elapsed(&self) -> Option<Time> {
        Some(self.shards.clock_at(machine_time(Instant::now()))? - self.origin)
    }

    /// Lets the adapters send these `flows`, which must [fit](FlowSpec::fits) the tables and the run.
    pub fn add_flows(&mut self, flows: Vec<FlowSpec>) {
        assert!(flows.iter().all(|flow| flow.fits(&self.common)), "a flow does not fit the fabric");
        self.shards.distribute(flows, |flow| Some(flow.source.into()), Request::AddFlows);
    }

    /// Stops these `flows` of an `adapter`. Each that had not ended is reported as [`FlowNews::Recalled`].
    pub fn recall_flows(&mut self, adapter: HostId, flows: Vec<FlowId>) {
        let own = self.shards.shard_of(adapter.into());
        self.shards
            .ask(&mut |shard| (shard == own).then(|| Request::Recall(adapter, flows.clone())));
    }

    /// Returns the events of the flows of the run's workloads, from now on.
    pub fn flow_events(&mut self) -> Receiver<FlowNews> {
        let (sender, events) = mpsc::channel();
        self.shards.tell_all(|| Request::Observe(Observer::FlowEvents(sender.clone())));
        events
    }

    /// Returns a feed of notes on the packets that `pick` chooses, and ends any earlier feed of notes.
    pub fn follow(&mut self, pick: &Pick) -> Feed<Note> {
        let (publisher, feed) = Publisher::new(self.elapsed().is_some());
        self.shards.tell_all(|| Request::Observe(Observer::Notes(pick.clone(), publisher.clone())));
        feed
    }

    /// Returns a feed of telemetry reports. Each INT sink reports one packet in `every`.
    pub fn report(&mut self, every: u32) -> Feed<Vec<u8>> {
        let (publisher, feed) = Publisher::new(self.elapsed().is_some());
        self.shards.tell_all(|| Request::Observe(Observer::Reports(every, publisher.clone())));
        feed
    }

    /// Starts copying the frames that cross the link at `place`, in both directions. In a simulation, time zero is
    /// the Unix epoch.
    pub fn capture(&mut self, place: Place) -> io::Result<Capture> {
        let link = self
            .faults
            .link_at(place)
            .ok_or_else(|| io::Error::other(format!("{} has no {}", place.0, place.1)))?;
        let clock = self.shards.clock_at(machine_time(Instant::now()));
        let mut capture = Capture::new(
            clock.map_or(SystemTime::UNIX_EPOCH, |now| SystemTime::now() - Duration::from(now)),
        );
        let mut ends = Vec::from_iter(self.faults.ends(link));
        ends.sort_by_key(|&end| end != place);
        for end in ends {
            self.shards.tell(end.0, Request::Observe(Observer::Frames(end, capture.tap())));
        }
        Ok(capture)
    }

    /// Sets the condition of a link or a router now, as a fault would.
    pub fn set_condition(&mut self, target: Target, condition: Condition) {
        self.faults.set_condition(&mut self.shards, target, condition, false);
    }

    /// Tells the ends of `link` that its interfaces have lost their carrier, or have it back.
    pub fn set_carrier(&mut self, link: LinkId, has_carrier: bool) {
        if has_carrier {
            self.step_carrier(link, CarrierStep::Flush);
            self.step_carrier(link, CarrierStep::Regain);
        }
        self.faults.set_carrier(&mut self.shards, link, has_carrier);
        if !has_carrier {
            self.step_carrier(link, CarrierStep::Lose);
        }
    }

    fn step_carrier(&mut self, link: LinkId, step: CarrierStep) {
        self.faults.ends(link).for_each(|end| self.shards.tell(end.0, Request::Carrier(end, step)));
    }

    /// Gives `link` another rate, delay, jitter or loss, by new `tables` for its ends in their order.
    pub fn retune(&mut self, link: LinkId, tables: &[PortTable; 2]) {
        self.faults.retune(&mut self.shards, link, tables);
    }

    /// Returns when [`Self::manage_faults`] next has work, on the shards' clock, unless a link state changes before.
    #[inline]
    pub fn fault_deadline(&self) -> Time {
        self.faults.deadline()
    }

    /// Injects the faults that are due, and goes on with a swap of tables. If it returns a report for the daemon,
    /// [`Self::on_update`] must follow.
    pub fn manage_faults(&mut self) -> Option<Report> {
        self.faults.step(&mut self.shards)
    }

    /// Takes the daemon's answer to a report, or the lack of one. [`Self::manage_faults`] must follow.
    pub fn on_update(&mut self, update: Option<Update>) {
        let update = update.filter(|_| !self.shards.has_stray());
        self.faults.on_update(&mut self.shards, update);
    }

    /// Returns the time from the shards' last status until [`Self::manage_faults`] next has work.
    pub(super) fn fault_idle_time(&self) -> Time {
        self.faults.deadline() - self.faults.now()
    }

    /// Pins the first thread of a live fabric to its current core, and returns that core.
    pub fn pin(&mut self) -> Option<usize> {
        let (_, response) =
            self.shards.ask(&mut |shard| (shard == 0).then_some(Request::Pin)).pop()?;
        Vec::<usize>::try_from(response).ok()?.pop()
    }

    /// Returns whether no shard holds a packet, and none has sent one since the last call found the same. Between two
    /// calls, leave enough time for a frame to pass from one shard to the next.
    pub fn is_empty(&mut self) -> bool {
        let look: Occupancy = self.shards.gather(|| Request::IsEmpty);
        self.last_look.replace(look) == Some(look) && !look.has_packets
    }

    /// Returns all counters. The counters of an agent's links restart when the agent does.
    pub fn snapshot(&mut self) -> Snapshot {
        let is_deadlocked = self.shards.is_deadlocked();
        self.snapshot_with(is_deadlocked)
    }

    fn snapshot_with(&mut self, is_deadlocked: bool) -> Snapshot {
        let mut snapshot = self.shards.gather::<RawSnapshot>(|| Request::Snapshot).summarise();
        snapshot.fabric.counters.merge(&self.shards.departed_counters());
        snapshot.fabric.deadlocked = is_deadlocked;
        self.faults.complete(&mut self.shards, snapshot)
    }

    /// Returns the counters that are cheap to read.
    pub fn meters(&mut self) -> Meters {
        let mut meters: Meters = self.shards.gather(|| Request::Meters);
        meters.counters.merge(&self.shards.departed_counters());
        meters
    }

    /// Returns the packets that were refused, and those in flight. A live fabric must have stopped.
    pub fn accounting(&mut self) -> Accounting {
        let accounting: Accounting = self.shards.gather(|| Request::Accounting);
        accounting.decode(&self.common, self.label, |frames| {
            self.shards.gather(|| Request::IsDecoded(frames.to_vec()))
        })
    }

    /// Returns how well a live engine has kept up since the last call. Outside a run, the first call starts the
    /// measurement.
    pub fn take_timing(&mut self) -> TimingSamples {
        self.shards.gather(|| Request::Timing)
    }

    /// Stops forwarding for good, closes the feeds, and returns all results. It fails if a shard is absent.
    pub fn halt(&mut self) -> io::Result<Final> {
        self.faults.stop();
        // Once the shards have stopped, no queue moves, whether or not it is in a deadlock.
        let is_deadlocked = self.shards.is_deadlocked();
        let stopped = self.shards.ask(&mut |_| Some(Request::Stop));
        let results = Final {
            timing: self.take_timing(),
            accounting: self.accounting(),
            flows: self.shards.gather(|| Request::Flows),
            series: self.shards.gather(|| Request::TimeSeries),
            snapshot: self.snapshot_with(is_deadlocked),
            meters: self.meters(),
        };
        // A shard that answers the first request and the last has answered all of them: an agent that has stopped does not
        // join again.
        let present = self.shards.ask(&mut |_| Some(Request::Stop));
        let is_absent = |node| {
            let own = self.shards.shard_of(node);
            [&stopped, &present].iter().any(|all| all.iter().all(|(shard, _)| *shard != own))
        };
        match self.faults.nodes().find(|&node| is_absent(node)) {
            Some(node) => {
                Err(io::Error::other(format!("{node} has gone, and its counters with it")))
            }
            None => Ok(results),
        }
    }
}
