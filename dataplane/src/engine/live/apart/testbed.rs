//! The members of one fabric, as one engine.

use std::io;
use std::ops::Range;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant, SystemTime};

use xorfabric_proto::faults::{Condition, Health, LinkId, Target};
use xorfabric_proto::table::{PortTable, Tables};
use xorfabric_proto::{NodeId, PortId, RouterId, Time};

use super::remote::{Board, Caller, Line, Remote};
use super::taps::Sinks;
use super::words::{Answer, Request, Watch, Word};
use crate::counters::Counters;
use crate::engine::crew::{Crew, View};
use crate::engine::flows::flow_count;
use crate::engine::live::clock::machine_time;
use crate::engine::live::stewardship::{Stewardship, Wake};
use crate::engine::live::timing::{Stall, Timing, TimingSamples};
use crate::engine::snapshot::Portion;
use crate::engine::steward::{Daemon, Steward};
use crate::engine::{Capture, Census, Feed, FlowReport, History, Label, Meters, Snapshot};
use crate::node::{FlowOrder, Note};

/// A frame that one member has sent is taken to be in the next one's socket within this time.
const HANDOVER: Time = Time::millis(5);
const READ_EVERY: Duration = Duration::from_millis(20);

/// It has the methods of [`Live`](crate::Live), for those members that are present. Dropping it hangs up on them,
/// and they go on forwarding.
pub struct Testbed {
    staff: Stewardship,
    office: Arc<Mutex<Office>>,
    board: Arc<Mutex<Board>>,
    bell: Sender<Wake>,
    tables: Arc<Tables>,
}

struct Office {
    steward: Steward,
    remote: Remote,
    sinks: Sinks,
    /// Whether the steward is at work. While routers are still starting, their silence is no fault.
    is_watchful: bool,
    /// On the testbed's clock.
    watch: Watch,
    lives: Vec<u64>,
    restarted: Vec<RouterId>,
    lines: u64,
    flows: usize,
    /// What all links had carried when the fabric last seemed empty.
    carried: Option<u64>,
}

/// Takes what one member says. Dropping it says that its line has broken.
pub struct Seat {
    place: (usize, u64),
    answers: Option<Sender<Answer>>,
    board: Arc<Mutex<Board>>,
    office: Weak<Mutex<Office>>,
    bell: Sender<Wake>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Seat {
    /// Takes its next word.
    pub fn hear(&self, Word { sight, answer }: Word) {
        let mut board = lock(&self.board);
        board.post(self.place.0, self.place.1, sight);
        // The testbed may have gone, or hung up.
        _ = board.news_at != Time::NEVER && self.bell.send(Wake::News).is_ok();
        _ = answer.zip(self.answers.as_ref()).map(|(answer, to)| to.send(answer));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        // Whoever waits for an answer holds the office.
        self.answers = None;
        let (Some(office), (router, line)) = (self.office.upgrade(), self.place) else { return };
        let remote = &mut lock(&office).remote;
        if remote.lines[router].as_ref().is_none_or(|own| own.number == line) {
            remote.hang_up(router);
            // If it has died, its neighbours need not send it more until their hellos find that out.
            let ports = remote.tables.routers[router].ports.clone();
            let is_near = |other| ports.iter().any(|port| port.peer == RouterId::new(other).into());
            remote.ask(|other, _| is_near(other).then_some(Request::Doubt(RouterId::new(router))));
            let _ = self.bell.send(Wake::News);
        }
    }
}

impl Office {
    fn watch_of(watch: Watch, line: &Line) -> Request {
        let start = Time::nanos(watch.start.as_nanos().saturating_add_signed(line.lead));
        Request::Watch(Watch { start, ..watch })
    }

    /// Brings a member up to date that has just got its line, and then lets it open its links.
    fn take_in(&mut self, router: usize, life: u64, is_changed: bool) {
        let (known, now) = (std::mem::replace(&mut self.lives[router], life), self.remote.now());
        if known != life && known != 0 && self.is_watchful {
            self.restarted
                .extend(Some(RouterId::new(router)).filter(|id| !self.restarted.contains(id)));
        }
        if std::mem::take(&mut self.remote.is_outdated[router]) && known == life
            || is_changed && known != life
        {
            self.steward.distrust(now);
        }
        let (orders, watch) = (self.remote.standing_orders(router), self.watch);
        self.remote.ask(|one, _| (one == router).then(|| Request::Obey(orders.clone())));
        self.remote.ask(|one, line| (one == router).then(|| Self::watch_of(watch, line)));
        // Its own links open without waiting for any other that may have stalled.
        let meet = Request::Meet(self.lives.clone());
        self.remote.ask(|one, _| (one == router).then(|| meet.clone()));
        self.remote.ask(|one, _| (one != router).then(|| meet.clone()));
    }

    fn read_taps(&mut self) {
        let Some(wanted) = self.sinks.wanted() else { return };
        let began = self.remote.now() - self.watch.start;
        let answers = self.remote.ask(|_, _| Some(Request::Read(wanted.clone())));
        let reading = |(router, answer): (usize, Answer)| match answer {
            Answer::Reading(reading) => Some((reading, self.remote.lines[router].as_ref()?.lead)),
            _ => None,
        };
        self.sinks.pass_on(answers.into_iter().filter_map(reading).collect(), began);
    }

    /// Adds what members have counted that can no longer say so themselves.
    fn add_past(&self, counters: &mut Counters) {
        for notice in &self.remote.board().notices {
            counters.merge(&notice.past);
            if notice.line.is_none() {
                counters.merge(&notice.sight.counters);
            }
        }
    }

    fn snapshot(&self, portions: Vec<Portion>, is_deadlocked: bool) -> Snapshot {
        let mut snapshot = Snapshot::join(portions);
        self.add_past(&mut snapshot.fabric.counters);
        snapshot.fabric.deadlocked = is_deadlocked;
        self.steward.complete(snapshot, &self.remote)
    }
}

impl Testbed {
    /// One with no members yet, for these verified tables. The `daemon` answers faults.
    pub fn start(tables: Arc<Tables>, daemon: Option<Daemon>) -> io::Result<Self> {
        let (remote, (bell, wakes)) = (Remote::new(tables.clone()), mpsc::channel());
        let board = remote.board.clone();
        let office = Arc::new(Mutex::new(Office {
            steward: Steward::new(&tables, HANDOVER),
            watch: Watch { start: remote.now(), run: None },
            remote,
            sinks: Sinks::default(),
            is_watchful: false,
            lives: vec![0; tables.routers.len()],
            restarted: Vec::new(),
            lines: 0,
            flows: 0,
            carried: None,
        }));
        let (own, for_taps) = (office.clone(), Arc::downgrade(&office));
        let visit = move |wake: Wake| {
            let Office { steward, remote, is_watchful, .. } = &mut *lock(&own);
            Ok(match wake {
                _ if !*is_watchful => (None, Time::NEVER),
                Wake::Answer(_) if remote.has_stray() => Wake::Answer(None).step(steward, remote),
                _ => wake.step(steward, remote),
            })
        };
        std::thread::Builder::new().name("taps".into()).spawn(move || {
            while for_taps.upgrade().map(|office| lock(&office).read_taps()).is_some() {
                std::thread::sleep(READ_EVERY);
            }
        })?;
        let staff = Stewardship::start(visit, daemon, (bell.clone(), wakes))?;
        Ok(Self { staff, office, board, bell, tables })
    }

    /// Takes in a member that runs `router`, has said a `first` word, and whose clock has this `lead` in nanoseconds.
    /// `listen` must start to give the seat all further words, and return. It fails if another member has the router.
    pub fn join(
        &self,
        (router, first): (RouterId, Word),
        (caller, lead): (Caller, i64),
        listen: impl FnOnce(Seat) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut office, index, sight) = (lock(&self.office), router.index(), first.sight);
        let known = *office.lives.get(index).ok_or(io::ErrorKind::NotFound)?;
        let probe = |one, _: &Line| (one == index).then_some(Request::IsEmpty);
        if known != sight.life && !office.remote.ask(probe).is_empty() {
            return Err(io::Error::other(format!("another process is {router} already")));
        }
        office.lines += 1;
        let (number, (to_office, answers)) = (office.lines, mpsc::channel());
        let (life, is_changed) = (sight.life, sight.is_changed);
        office.remote.lines[index] = Some(Line { number, caller, answers, lead });
        let mut board = lock(&self.board);
        board.notices[index].line = Some(number);
        board.post(index, number, sight);
        board.note_news();
        // Nothing is asked of it until it is heard.
        let (own, bell) = (self.board.clone(), self.bell.clone());
        let seat = Seat {
            place: (index, number),
            answers: Some(to_office),
            board: own,
            office: Arc::downgrade(&self.office),
            bell,
        };
        drop((board, office));
        listen(seat)?;
        lock(&self.office).take_in(index, life, is_changed);
        self.staff.ring()
    }

    /// The routers whose members are absent.
    pub fn absent(&self) -> Vec<RouterId> {
        let board = lock(&self.board);
        let absent = board.notices.iter().enumerate().filter(|(_, notice)| notice.line.is_none());
        absent.map(|(index, _)| RouterId::new(index)).collect()
    }

    /// Those that have started again since [`Self::play_faults`].
    pub fn restarted(&self) -> Vec<RouterId> {
        lock(&self.office).restarted.clone()
    }

    /// The ends of the links between members that are present which carry nothing, though no fault has been there
    /// from the start: the router that says so, its peer, and the mismatch unless it hears none.
    pub fn closed_links(&self) -> Vec<([NodeId; 2], Option<crate::Mismatch>)> {
        let (board, tables, conditions) =
            (lock(&self.board), &*self.tables, self.tables.first_conditions());
        let mut closed = Vec::new();
        for (link, ports) in tables.links().filter(|(link, _)| !conditions.of(*link).has_failed()) {
            let ([a, b], ends) = (link.ends(), link.ends().into_iter().zip(ports));
            let sights: Vec<_> = ends.map(|end| board.port(tables, end)).collect();
            let is_shown =
                |mismatch: Option<_>| mismatch.is_some() || sights.iter().all(Option::is_some);
            for (ends, sight) in [[a, b], [b, a]].into_iter().zip(&sights) {
                let sight = sight.filter(|own| own.health != Health::Up && is_shown(own.mismatch));
                closed.extend(sight.map(|own| (ends, own.mismatch)));
            }
        }
        closed
    }

    fn change(&self, work: impl FnOnce(&mut Steward, &mut Remote)) -> io::Result<()> {
        let Office { steward, remote, .. } = &mut *lock(&self.office);
        work(steward, remote);
        self.staff.ring()
    }

    /// Plays the faults of the tables, with their time zero at `start`. From now on, silence is a fault too.
    pub fn play_faults(&self, start: Instant) -> io::Result<()> {
        lock(&self.office).is_watchful = true;
        self.change(|steward, _| steward.start_script(machine_time(start)))
    }

    /// Sets the condition of a link or router now, as a fault would.
    pub fn set_condition(&self, target: Target, condition: Condition) -> io::Result<()> {
        self.change(|steward, remote| steward.apply(remote, target, condition, false))
    }

    /// Tells the ends of `link` that its interfaces have lost their carrier, or have it back.
    pub fn set_carrier(&self, link: LinkId, has_carrier: bool) -> io::Result<()> {
        self.change(|steward, remote| steward.set_carrier(remote, link, has_carrier))
    }

    /// Gives `link` another rate, delay, jitter or loss, by new `tables` for its ends in their order.
    pub fn retune(&self, link: LinkId, tables: [PortTable; 2]) -> io::Result<()> {
        self.change(|steward, remote| steward.retune(remote, link, &tables))
    }

    /// Announces traffic with so many `labels` at `start`. Distributions cover `window`, counted from then.
    pub fn watch(&self, start: Instant, window: Range<Time>, labels: usize) {
        let watch =
            Watch { start: machine_time(start), run: Some(([window.start, window.end], labels)) };
        let mut office = lock(&self.office);
        office.watch = watch;
        office.remote.ask(|_, line| Some(Office::watch_of(watch, line)));
    }

    /// Lets the adapters send these flows. Call it once, after [`Self::watch`].
    pub fn post(&self, orders: &[FlowOrder]) {
        let (mut office, flows) = (lock(&self.office), flow_count(orders));
        let mut shares = vec![Vec::new(); self.tables.routers.len()];
        orders
            .iter()
            .for_each(|order| shares[self.tables.thread_of(order.ends[0].into())].push(*order));
        office.flows = flows;
        office
            .remote
            .ask(|router, _| Some(Request::Post(std::mem::take(&mut shares[router]), flows)));
    }

    /// Whether no member holds a frame, and none has sent a packet since the last call found the same. Leave a
    /// frame time to cross any link between two calls.
    pub fn is_empty(&self) -> bool {
        let mut office = lock(&self.office);
        let (is_empty, carried) = office.remote.emptiness(&Request::IsEmpty);
        std::mem::replace(&mut office.carried, is_empty.then_some(carried)) == Some(carried)
            && is_empty
    }

    /// The counters as they are now. Those of a router's links start again when it does.
    pub fn snapshot(&self) -> Snapshot {
        let mut office = lock(&self.office);
        let is_deadlocked = office.remote.is_deadlocked();
        let portion =
            |answer| if let Answer::Portion(portion) = answer { Some(*portion) } else { None };
        let portions = office.remote.ask_all(&Request::Portion).filter_map(portion).collect();
        office.snapshot(portions, is_deadlocked)
    }

    /// The counters that are cheap to read.
    pub fn meters(&self) -> Meters {
        let mut office = lock(&self.office);
        let part = |answer| if let Answer::Meters(meters) = answer { Some(*meters) } else { None };
        let parts = office.remote.ask_all(&Request::Meters).filter_map(part).collect();
        let mut meters = Meters::join(parts, office.remote.now() - office.watch.start);
        office.add_past(&mut meters.counters);
        meters
    }

    fn open_tap<R>(&self, open: impl FnOnce(&mut Sinks) -> R) -> R {
        let mut office = lock(&self.office);
        let opened = open(&mut office.sinks);
        office.read_taps();
        opened
    }

    /// Starts copying the frames that cross the link at a node's port, in both directions.
    pub fn capture(&self, node: NodeId, port: PortId) -> io::Result<Capture> {
        let table =
            self.tables.nodes().find(|own| own.0 == node).and_then(|own| own.1.get(port.index()));
        let table = table.ok_or_else(|| io::Error::other(format!("{node} has no {port}")))?;
        let epoch = SystemTime::now() - Duration::from(machine_time(Instant::now()));
        Ok(self
            .open_tap(|sinks| sinks.capture([(node, port), (table.peer, table.peer_port)], epoch)))
    }

    /// Takes notes on the packets that the members' pickers choose by `pick`. Their times are only as comparable as
    /// the members' clocks.
    pub fn follow(&self, pick: String) -> Feed<Note> {
        self.open_tap(|sinks| sinks.follow(pick))
    }

    /// Lets each INT sink make a telemetry report of one in `every` so many packets.
    pub fn report(&self, every: u32) -> Feed<Vec<u8>> {
        self.open_tap(|sinks| sinks.report(every))
    }

    /// Records so many intervals from the start of the traffic. Call it after [`Self::watch`].
    pub fn keep_history(&self, interval: Time, count: usize) {
        lock(&self.office).remote.tell_all(&Request::KeepHistory(interval, count));
    }

    /// Those that are over, if every member has recorded them.
    pub fn take_history(&self) -> History {
        let pages = |answer| if let Answer::Pages(pages) = answer { Some(pages) } else { None };
        let history =
            History::join(lock(&self.office).remote.ask_all(&Request::Pages).filter_map(pages));
        let is_whole = history.links.len() == 2 * self.tables.links().count();
        if is_whole { history } else { History::default() }
    }

    /// Removes and returns the stalls of all members since the start that [`Self::watch`] announced.
    pub fn take_stalls(&self) -> Vec<Stall> {
        let stalls = |answer| if let Answer::Stalls(own) = answer { own } else { Vec::new() };
        lock(&self.office).remote.ask_all(&Request::Stalls).flat_map(stalls).collect()
    }

    /// Returns how well the members have kept up since the last call. The first call starts the measurement.
    pub fn take_timing(&self) -> TimingSamples {
        let mut samples = TimingSamples::default();
        for answer in lock(&self.office).remote.ask_all(&Request::Timing) {
            if let Answer::Timing(own) = answer {
                samples.add_concurrent(&own);
            }
        }
        samples
    }

    /// Stops all members for good, and gives the final counts. It fails if any is absent. The `label` must be theirs.
    pub fn halt(&self, label: Label) -> io::Result<(Snapshot, Census, FlowReport, Timing)> {
        let mut office = lock(&self.office);
        office.read_taps();
        (office.sinks, office.is_watchful) = (Sinks::default(), false);
        let is_deadlocked = office.remote.is_deadlocked();
        let (mut portions, mut remains, mut flows, mut halted) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut samples = TimingSamples::default();
        for (router, answer) in office.remote.ask(|_, _| Some(Request::Halt)) {
            let Answer::Ending(ending) = answer else { continue };
            samples.add_concurrent(&ending.timing);
            portions.push(ending.portion);
            remains.push(ending.remains);
            flows.push(ending.flows);
            halted.push(router);
        }
        if let Some(absent) = (0..self.tables.routers.len()).find(|router| !halted.contains(router))
        {
            return Err(io::Error::other(format!(
                "{} has gone, and its counters with it",
                RouterId::new(absent)
            )));
        }
        let labels = office.watch.run.map_or(0, |run| run.1);
        Ok((
            office.snapshot(portions, is_deadlocked),
            Census::join(&self.tables.common, label, &remains),
            FlowReport::join(&flows, office.flows, labels),
            samples.timing(),
        ))
    }
}
