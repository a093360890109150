//! The fault manager. It injects faults, reports to the daemon what the nodes detect, and installs the daemon's update
//! safely. Like a node, it has no clock and no sockets.
//!
//! Two safe tables can deadlock when mixed. Unless the daemon has proven the mixture, the fault manager
//! holds the adapters until the routers are empty, and only then swaps. Under parity few packets take the routes, so it
//! first looks whether any do.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use xorfabric_proto::faults::{
    Condition, Conditions, Degradation, Fault, Health, LinkId, Links, Report, Target, Update,
};
use xorfabric_proto::table::{Common, PortTable, Tables};
use xorfabric_proto::{NodeId, PortId, RouterId, Time};

use super::outages::{Cause, Ledger, Situation};
use super::request::{Change, Request};
use super::shard::Place;
use super::shards::{Gather, Shards};
use super::snapshot::Snapshot;
use super::status::{Occupancy, Status};

/// The function by which an engine asks its daemon for new tables. The update must fit the engine's tables.
pub type Daemon = Box<dyn FnMut(&Report) -> io::Result<Update> + Send>;

/// The time after which a daemon that did not answer is asked again.
const RETRY: Time = Time::millis(100);
/// The most sets of tables that a report lists as installed. The daemon has the fabric drained before it would need to
/// know of more.
const REMEMBERED_TABLES: usize = 5;
/// The number of checks without a moving packet after which a drain is given up. The drain is tried again after ten
/// times as long. Only a fault that no node can detect stalls a drain like that.
const STALLED_LOOKS: u64 = 1000;

/// An update that waits for the routers to empty.
struct Drain {
    update: Update,
    /// Since when the adapters have been held, if they are.
    since: Option<Time>,
    is_first_look: bool,
    look_at: Time,
    /// The number of frames with a packet that all links had carried at the last check. `was_empty` says whether the
    /// routers were empty then.
    carried: u64,
    was_empty: bool,
    /// The number of checks since any packet has moved.
    still: u64,
}

pub(super) struct FaultManager {
    common: Common,
    links: BTreeMap<LinkId, [PortId; 2]>,
    reaction: Time,
    hello_interval: Time,
    /// The longest time that a frame spends on any link.
    longest_flight: Time,
    /// The longest time that a frame spends on the median link.
    usual_flight: Time,
    handover: Time,
    has_watchdog: bool,

    script: VecDeque<Fault>,
    /// Time zero of the fault script, on the shards' clock.
    origin: Time,
    is_running: bool,
    conditions: Conditions,
    without_carrier: Links,
    degradations: BTreeMap<Target, Degradation>,
    /// The tables of both ends of each link that the script degrades, as they are without that.
    degradable: BTreeMap<LinkId, Vec<(Place, PortTable)>>,

    /// The link states that the nodes see now, and the tables that are installed.
    report: Report,
    /// Each changed report, with the time at which it reaches the daemon. `arrived` is the latest that has reached it.
    on_the_way: VecDeque<(Time, Report)>,
    arrived: Report,
    ask_at: Time,
    /// The tables that were installed when the daemon was asked, until the daemon answers.
    asked_with: Option<Vec<Links>>,
    drain: Option<Drain>,
    unreachable_pairs: usize,

    ledger: Ledger,
    swaps: u64,
    held: Time,
    saw_deadlock: bool,
    /// What the shards last reported.
    status: Status,
    /// The time of the first link-state change that has yet to be acted on.
    link_changed_at: Time,
}

impl FaultManager {
    /// Returns a manager that does nothing until [`Self::start`]. A shard has each frame within `handover` of when
    /// its link delivers it.
    pub(super) fn new(tables: &Tables, handover: Time) -> Self {
        let ports = tables.nodes().flat_map(|(_, ports)| ports);
        let mut flights: Vec<_> = ports.map(|port| flight(port, &tables.common)).collect();
        flights.sort_unstable();
        let mut degradable = BTreeMap::<_, Vec<_>>::new();
        let degrades = |fault: &&Fault| fault.action == Condition::Degrade;
        let targets: Vec<_> = tables.faults.iter().filter(degrades).map(|own| own.target).collect();
        for (node, ports) in tables.nodes().filter(|_| !targets.is_empty()) {
            for (index, port) in ports.iter().enumerate() {
                let link = LinkId::from([node, port.peer]);
                if targets.iter().any(|target| target.covers(link)) {
                    degradable
                        .entry(link)
                        .or_default()
                        .push(((node, PortId::new(index)), port.clone()));
                }
            }
        }
        Self {
            common: tables.common.clone(),
            links: tables.links().collect(),
            reaction: tables.common.reaction,
            hello_interval: tables.common.hellos.map_or(Time::ZERO, |hellos| hellos.interval),
            handover,
            has_watchdog: tables.common.watchdog.is_some(),
            longest_flight: flights.last().copied().unwrap_or_default(),
            usual_flight: flights.get(flights.len() / 2).copied().unwrap_or_default(),
            script: tables.faults.iter().copied().collect(),
            origin: Time::NEVER,
            is_running: false,
            conditions: Conditions::default(),
            without_carrier: Links::new(),
            degradations: BTreeMap::new(),
            degradable,
            report: Report {
                installed: vec![tables.avoided.clone()],
                down: Default::default(),
                suspected: Default::default(),
            },
            on_the_way: VecDeque::new(),
            arrived: Report::default(),
            ask_at: Time::NEVER,
            asked_with: None,
            drain: None,
            unreachable_pairs: tables.unreachable_pairs,
            ledger: Ledger::default(),
            swaps: 0,
            held: Time::ZERO,
            saw_deadlock: false,
            status: Status::default(),
            link_changed_at: Time::NEVER,
        }
    }

    /// Starts managing faults, with time zero of the tables' faults at `origin`.
    pub(super) fn start(&mut self, origin: Time) {
        self.origin = origin;
        self.is_running = true;
    }

    pub(super) fn stop(&mut self) {
        self.is_running = false;
    }

    /// Returns the shards' time at their last status.
    pub(super) fn now(&self) -> Time {
        self.status.now
    }

    fn refresh(&mut self, shards: &mut (impl Shards + ?Sized)) {
        self.status = shards.status();
        self.link_changed_at =
            self.link_changed_at.min(self.status.changed_at.unwrap_or(Time::NEVER));
        if self.status.has_unknown_tables {
            self.report.installed.clear();
            self.ask_at = self.ask_at.min(self.now());
        }
    }

    #[inline]
    fn next_fault(&self) -> Time {
        let due =
            |fault: &Fault| if fault.at == Time::ZERO { fault.at } else { self.origin + fault.at };
        self.script.front().map_or(Time::NEVER, due)
    }

    /// Returns when [`Self::step`] next has work, unless a link state changes before.
    #[inline]
    pub(super) fn deadline(&self) -> Time {
        if !self.is_running {
            return Time::NEVER;
        }
        let ask_at = if self.asked_with.is_some() { Time::NEVER } else { self.ask_at };
        let ask_at = self.on_the_way.front().map_or(ask_at, |&(at, _)| at.min(ask_at));
        self.next_fault()
            .min(ask_at)
            .min(self.link_changed_at)
            .min(self.drain.as_ref().map_or(Time::NEVER, |drain| drain.look_at))
    }

    /// Does all work that is due. If it returns a report for the daemon, [`Self::on_update`] must follow.
    pub(super) fn step(&mut self, shards: &mut (impl Shards + ?Sized)) -> Option<Report> {
        // The status re-arms the link-state notification, which must happen even if nothing follows from it.
        self.refresh(shards);
        if !self.is_running {
            return None;
        }
        let now = self.now();
        while self.next_fault() <= now
            && let Some(fault) = self.script.pop_front()
        {
            if fault.action == Condition::Degrade {
                self.degradations.insert(fault.target, fault.degradation);
            }
            self.set_condition(shards, fault.target, fault.action, fault.at == Time::ZERO);
        }
        self.on_link_changes(shards);
        while let Some((_, report)) = self.on_the_way.pop_front_if(|(at, _)| *at <= now) {
            (self.arrived, self.ask_at) = (report, now);
        }
        self.look_at_drain(shards);
        self.review(shards);
        (self.ask_at <= now && self.asked_with.is_none()).then(|| {
            (self.ask_at, self.asked_with) = (Time::NEVER, Some(self.report.installed.clone()));
            self.arrived.installed.clone_from(&self.report.installed);
            self.arrived.clone()
        })
    }

    /// Sets the condition of a link or router. [`Self::step`] must follow.
    pub(super) fn set_condition(
        &mut self,
        shards: &mut (impl Shards + ?Sized),
        target: Target,
        condition: Condition,
        is_from_start: bool,
    ) {
        let cause = match condition {
            Condition::Up | Condition::Degrade | Condition::PauseStorm => None,
            Condition::Blackhole => Some(Cause::Blackhole),
            _ => Some(Cause::Down),
        };
        let before = self.conditions.set(target, condition);
        if condition == Condition::Degrade || self.degradations.remove(&target).is_some() {
            self.degrade(shards, target);
        }
        self.change(shards, target, before.has_failed(), cause, is_from_start);
    }

    /// Gives each link of `target` the worst degradation of itself and its routers, which may be none.
    fn degrade(&mut self, shards: &mut (impl Shards + ?Sized), target: Target) {
        let mut changes = Vec::new();
        for (&link, ends) in self.degradable.iter().filter(|(link, _)| target.covers(**link)) {
            let own = self.degradations.iter().filter(|(target, _)| target.covers(link));
            let worst = own.fold(Degradation::default(), |worst, (_, &own)| worst.worst(own));
            for (end, table) in ends {
                let table = table.degraded(&self.common, worst);
                self.longest_flight = self.longest_flight.max(flight(&table, &self.common));
                changes.push(Change::Retune(*end, table.into()));
            }
        }
        shards.apply_changes(changes);
    }

    /// Notes that the interfaces of `link` have lost their carrier, or have it back.
    pub(super) fn set_carrier(
        &mut self,
        shards: &mut (impl Shards + ?Sized),
        link: LinkId,
        has_carrier: bool,
    ) {
        let had_none = self.without_carrier.remove(&link);
        self.without_carrier.extend((!has_carrier).then_some(link));
        self.change(
            shards,
            Target::Link(link),
            had_none,
            (!has_carrier).then_some(Cause::NoCarrier),
            false,
        );
        if has_carrier {
            self.ledger.repair(Target::Link(link), &[Cause::NoCarrier], self.now() - self.origin);
        }
    }

    fn change(
        &mut self,
        shards: &mut (impl Shards + ?Sized),
        target: Target,
        had_failed: bool,
        cause: Option<Cause>,
        is_from_start: bool,
    ) {
        // The change may break a deadlock, which has happened all the same.
        self.saw_deadlock = self.saw_deadlock || shards.is_deadlocked();
        self.review(shards);
        let links: Vec<_> =
            self.links.keys().copied().filter(|&link| target.covers(link)).collect();
        let of_link = |&link: &LinkId| {
            let (condition, all) = (self.condition(link), &self.conditions);
            self.ends(link)
                .map(move |end| Change::Condition(end, condition, all.storms(end.0, link)))
        };
        shards.apply_changes(links.iter().flat_map(of_link).collect());
        self.refresh(shards);
        let at = if is_from_start { Time::ZERO } else { self.now() - self.origin };
        match cause {
            Some(cause) if !had_failed => {
                let unreachable_before = if is_from_start { 0 } else { self.unreachable_pairs };
                self.ledger.open(target, links, cause, at, unreachable_before);
            }
            None if !self.conditions.of_target(target).has_failed() => {
                self.ledger.repair(target, &[Cause::Down, Cause::Blackhole], at);
            }
            _ => {}
        }
    }

    /// Gives both ends of `link` new tables, in the order of its ends.
    pub(super) fn retune(
        &mut self,
        shards: &mut (impl Shards + ?Sized),
        link: LinkId,
        tables: &[PortTable; 2],
    ) {
        self.longest_flight = self.longest_flight.max(flight(&tables[0], &self.common));
        let orders = self.ends(link).zip(tables.clone());
        if let Some(ends) = self.degradable.get_mut(&link) {
            *ends = orders.collect();
            return self.degrade(shards, Target::Link(link));
        }
        shards
            .apply_changes(orders.map(|(end, table)| Change::Retune(end, table.into())).collect());
    }

    /// Returns the nodes at the ends of all links. A router comes before its hosts.
    pub(super) fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.links.keys().flat_map(|link| link.ends())
    }

    /// Returns the link that has an end at `place`.
    pub(super) fn link_at(&self, place: Place) -> Option<LinkId> {
        self.links.keys().copied().find(|&link| self.ends(link).any(|end| end == place))
    }

    /// Returns the nodes and ports at the ends of `link`, if there is such a link.
    pub(super) fn ends(&self, link: LinkId) -> impl Iterator<Item = Place> + use<> {
        link.ends().into_iter().zip(self.links.get(&link).copied().into_iter().flatten())
    }

    fn condition(&self, link: LinkId) -> Condition {
        if self.without_carrier.contains(&link) {
            Condition::Down
        } else {
            self.conditions.of(link)
        }
    }

    fn on_link_changes(&mut self, shards: &mut (impl Shards + ?Sized)) {
        let since = std::mem::replace(&mut self.link_changed_at, Time::NEVER);
        if since == Time::NEVER {
            return;
        }
        // A PFC watchdog may be about to break a deadlock.
        self.saw_deadlock = self.saw_deadlock || self.has_watchdog && shards.is_deadlocked();
        let (mut down, mut suspected) = (Links::new(), Links::new());
        for &link in self.links.keys() {
            match self.ends(link).filter_map(|end| Some(self.status.port(end)?.health)).max() {
                Some(Health::Down) => down.insert(link),
                Some(Health::Suspected) => suspected.insert(link),
                _ => false,
            };
        }
        if (&down, &suspected) != (&self.report.down, &self.report.suspected) {
            let lag = self.hello_interval * 2 + self.longest_flight * 2;
            self.ledger.notice(
                &(&down | &suspected),
                since - self.origin,
                lag,
                self.unreachable_pairs,
            );
            (self.report.down, self.report.suspected) = (down, suspected);
            self.on_the_way.push_back((since + self.reaction, self.report.clone()));
        }
    }

    /// Takes the daemon's answer, or the lack of one. [`Self::step`] must follow.
    pub(super) fn on_update(
        &mut self,
        shards: &mut (impl Shards + ?Sized),
        answer: Option<Update>,
    ) {
        self.refresh(shards);
        let now = self.now();
        let is_current = self.asked_with.take().as_ref() == Some(&self.report.installed);
        let mut update = match answer {
            Some(update) if is_current => update,
            Some(_) => return self.ask_at = now,
            None => return self.ask_at = self.ask_at.min(now + RETRY),
        };
        let overlays =
            std::mem::take(&mut update.overlays).into_iter().zip((0..).map(RouterId::new));
        shards.apply_changes(overlays.map(|(overlay, id)| Change::Overlay(id, overlay)).collect());
        if update.needs_drain {
            install_coding(shards, &update, false);
            let since = self.drain.take().and_then(|drain| drain.since);
            self.drain = Some(Drain {
                update,
                since,
                is_first_look: true,
                look_at: now,
                carried: 0,
                was_empty: false,
                still: 0,
            });
            if self.common.parity.is_none() {
                self.hold_adapters(shards);
            }
        } else {
            self.install(shards, update);
        }
    }

    fn hold_adapters(&mut self, shards: &mut (impl Shards + ?Sized)) {
        let now = self.now();
        if let Some(drain) = self.drain.as_mut().filter(|drain| drain.since.is_none()) {
            drain.since = Some(now);
            shards.apply_changes(vec![Change::Hold(true)]);
        }
    }

    /// Checks the drain if that is due. The fabric has drained if its routers and links are empty at two checks in a
    /// row, with no packet sent between them.
    fn look_at_drain(&mut self, shards: &mut (impl Shards + ?Sized)) {
        let now = self.now();
        if self.drain.as_ref().is_none_or(|drain| drain.look_at > now) {
            return;
        }
        let Occupancy { has_packets, carried } = shards.gather(|| Request::Drain);
        let is_empty = !has_packets && !shards.has_stray();
        self.refresh(shards);
        let now_after = self.now();
        let Some(drain) = &mut self.drain else { return };
        // While nothing moves, the checks slow down to the pace of the longest link.
        let interval =
            (self.usual_flight * (1 << (drain.still / 8).min(40))).min(self.longest_flight);
        // Under parity a check does not see what is on a link.
        let interval = if self.common.parity.is_some() { self.longest_flight } else { interval };
        let is_first_look = std::mem::take(&mut drain.is_first_look);
        // The time must not be from before this check, or the next check could come too soon.
        drain.look_at = now_after + interval + self.handover;
        drain.still = if std::mem::replace(&mut drain.carried, carried) == carried {
            drain.still + 1
        } else {
            0
        };
        if std::mem::replace(&mut drain.was_empty, is_empty) && is_empty && drain.still > 0 {
            let update = std::mem::take(&mut drain.update);
            self.report.installed.clear();
            self.install(shards, update);
        } else if drain.still == STALLED_LOOKS {
            self.ask_at = self.ask_at.min(now + (drain.look_at - now) * STALLED_LOOKS * 10);
            self.end_drain(shards);
        } else if !is_empty || drain.still == 0 && !is_first_look {
            self.hold_adapters(shards);
        }
    }

    fn end_drain(&mut self, shards: &mut (impl Shards + ?Sized)) {
        self.held = self.held(self.now());
        self.drain = None;
        shards.apply_changes(vec![Change::Hold(false)]);
    }

    /// Returns for how long the adapters have been held so far.
    fn held(&self, now: Time) -> Time {
        self.held
            + self
                .drain
                .as_ref()
                .and_then(|drain| drain.since)
                .map_or(Time::ZERO, |since| now - since)
    }

    fn install(&mut self, shards: &mut (impl Shards + ?Sized), mut update: Update) {
        if let Some(routes) = update.routes.take() {
            let routers = (0..).map(RouterId::new);
            shards.apply_changes(
                routes.into_iter().zip(routers).map(|(all, id)| Change::Routes(id, all)).collect(),
            );
            let installed = &mut self.report.installed;
            installed.retain(|links| *links != update.avoided);
            installed.push(update.avoided.clone());
            installed.drain(..installed.len().saturating_sub(REMEMBERED_TABLES));
            self.swaps += 1;
        }
        install_coding(shards, &update, true);
        self.unreachable_pairs = update.unreachable_pairs;
        self.end_drain(shards);
    }

    fn review(&mut self, shards: &mut (impl Shards + ?Sized)) {
        self.refresh(shards);
        let mut ledger = std::mem::take(&mut self.ledger);
        self.account(&mut ledger);
        self.ledger = ledger;
    }

    fn account(&self, ledger: &mut Ledger) {
        let lost_at = |link| {
            self.ends(link)
                .filter_map(|end| Some(self.status.port(end)?.lost))
                .fold(0, u64::saturating_add)
        };
        let is_waiting =
            !self.on_the_way.is_empty() || self.ask_at != Time::NEVER || self.asked_with.is_some();
        ledger.review(&Situation {
            now: self.now() - self.origin,
            report: &self.report,
            is_swapping: self.drain.is_some(),
            is_waiting,
            unreachable_pairs: self.unreachable_pairs,
            has_failed: &|link| self.condition(link) != Condition::Up,
            lost_at: &lost_at,
            held: self.held(self.now()),
            counters: self.status.counters.clone(),
        });
    }

    /// Returns `snapshot` with the outages and the counters of faults added.
    pub(super) fn complete(
        &mut self,
        shards: &mut (impl Shards + ?Sized),
        mut snapshot: Snapshot,
    ) -> Snapshot {
        self.refresh(shards);
        let mut ledger = self.ledger.clone();
        self.account(&mut ledger);

        let fabric = &mut snapshot.fabric;
        (fabric.table_swaps, fabric.held_ns) = (self.swaps, self.held(self.now()).as_nanos());
        fabric.unreachable_pairs = self.unreachable_pairs;
        fabric.deadlocked |= self.saw_deadlock;
        snapshot.outages = ledger.into_outages();
        snapshot
    }
}

fn install_coding(shards: &mut (impl Shards + ?Sized), update: &Update, has_routes: bool) {
    let order = |(index, ports): (usize, &Vec<_>)| {
        let (router, failed) = (RouterId::new(index), update.failed_exits.clone());
        Change::Coding { router, ports: ports.clone(), failed, has_routes }
    };
    shards.apply_changes(update.coding.iter().enumerate().map(order).collect());
}

/// Returns the longest time that a burst spends on the link at `port`, with some room for rounding.
fn flight(port: &PortTable, common: &Common) -> Time {
    let link = &port.link;
    let frame = common.max_frame();
    link.longest_crossing(frame)
        + link.frame_time(frame) * (common.burst(port) as u64 - 1)
        + Time::nanos(2)
}
