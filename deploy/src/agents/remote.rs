//! The agents of one fabric, as its shards.
//!
//! The last change of each kind is kept, so that an agent which joins later is brought up to date.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use xorfabric_dataplane::{
    Bell, Change, Counters, Daemon, Fabric, FlowNews, Label, LiveFabric, Mismatch, Observer, Place,
    Request, Response, RunSpec, Shards, Status, Wake, machine_time,
};
use xorfabric_proto::faults::Health;
use xorfabric_proto::table::Tables;
use xorfabric_proto::{NodeId, RouterId, Time};

use super::connections::{Caller, Connection, Connections};
use super::feeds::Sinks;
use super::messages::{AgentStatus, Call, Message, Reply};
use super::statuses::Statuses;
use crate::lock;

/// A frame that one agent has sent is taken to be in the next one's socket within this time.
const HANDOVER: Time = Time::millis(5);
/// How often feeds are fetched.
const READ_EVERY: Duration = Duration::from_millis(20);
/// A note is taken to be complete, with all earlier notes of its packet, after this time.
const NOTES_LAG: Time = Time::millis(5);

/// The agents of a fabric, present or not. Clones share them.
#[derive(Clone)]
pub struct Agents {
    /// The fabric's tables.
    pub tables: Arc<Tables>,
    state: Arc<Mutex<State>>,
    /// The agents' statuses. They and `flow_events` have locks of their own, so that messages get through while a reply
    /// is awaited.
    statuses: Arc<Mutex<Statuses>>,
    flow_events: Arc<Mutex<Option<Sender<FlowNews>>>>,
    bell: Bell,
}

struct State {
    connections: Connections,
    last_connection: u64,
    routers: Vec<Router>,
    sinks: Sinks,
    /// When the traffic starts, on the daemon's clock.
    start: Time,
    run: Option<RunSpec>,
}

#[derive(Clone, Default)]
struct Router {
    /// The last change of each kind and place, in the order in which they must be applied.
    changes: BTreeMap<(u8, Option<Place>), Change>,
    /// Whether the agent has missed new routes.
    is_outdated: bool,
    /// Whether the agent has been told when the traffic starts.
    has_started: bool,
    /// The last incarnation that has joined, or 0.
    incarnation: u64,
    /// Whether the agent has restarted during a run.
    has_restarted: bool,
}

impl State {
    /// Keeps what later agents must be told of a `request` for `router`.
    fn remember(&mut self, router: usize, request: &Request) {
        match request {
            Request::Start(at, run) => {
                self.start = *at;
                self.routers[router].has_started = false;
                // An agent that joins later has missed some intervals, and so records none.
                self.run = run.clone().map(|run| RunSpec { intervals: 0, ..run });
            }
            Request::Apply(changes) => {
                for change in changes {
                    let key = match *change {
                        Change::Retune(place, _) => (0, Some(place)),
                        Change::Condition(place, ..) => (1, Some(place)),
                        Change::Routes(..) => (2, None),
                        Change::Coding { .. } => (3, None),
                        Change::Overlay(..) => (4, None),
                        Change::Hold(_) => (5, None),
                    };
                    self.routers[router].is_outdated |= matches!(change, Change::Routes(..));
                    self.routers[router].changes.insert(key, change.clone());
                }
            }
            _ => {}
        }
    }

    /// Brings the agent of `router` up to date, and then lets it open its links. Returns whether the fabric needs new
    /// tables, because that agent's tables may not mix safely with the others'.
    fn admit(&mut self, router: usize, status: &AgentStatus) -> bool {
        let own = &mut self.routers[router];
        let known = std::mem::replace(&mut own.incarnation, status.incarnation);
        let is_new = known != status.incarnation;
        own.has_restarted |= is_new && known != 0 && self.run.is_some();
        let is_outdated = std::mem::take(&mut own.is_outdated);
        // A second start would erase the agent's time series.
        let needs_start = !std::mem::replace(&mut own.has_started, true) || is_new;
        let start = needs_start.then(|| Request::Start(self.start, self.run.clone()));
        let changes = Request::Apply(own.changes.values().cloned().collect());
        let meet = || Request::Meet(self.routers.iter().map(|router| router.incarnation).collect());
        // The agent's own links open without waiting for any other agent, which may have stalled.
        for mut request in [Some(changes), start, Some(meet())] {
            self.connections.ask(|one| request.take_if(|_| one == router));
        }
        self.connections.ask(|one| (one != router).then(meet));
        if is_new { status.has_new_tables } else { is_outdated }
    }

    fn read_feeds(&mut self) {
        let Some(wanted) = self.sinks.wanted() else { return };
        let began = machine_time(Instant::now()) - self.start;
        for (router, reply) in self.connections.call(|_| Some(Call::Read(wanted.clone()))) {
            if let (Reply::Reading(reading), Some(connection)) =
                (reply, &self.connections.routers[router])
            {
                self.sinks.take(reading, connection.lead);
            }
        }
        self.sinks.end_round(began - NOTES_LAG);
    }
}

impl Agents {
    /// Returns the agents for these verified `tables`, of which none has joined yet, and their fabric. The agents must
    /// label packets with the same `label`. The `daemon` answers faults with new tables.
    pub fn start(
        tables: Arc<Tables>,
        label: Label,
        daemon: Daemon,
    ) -> io::Result<(Self, LiveFabric)> {
        let count = tables.routers.len();
        let statuses = Arc::new(Mutex::new(Statuses::new(count)));
        let state = Arc::new(Mutex::new(State {
            connections: Connections {
                tables: tables.clone(),
                statuses: statuses.clone(),
                routers: (0..count).map(|_| None).collect(),
            },
            last_connection: 0,
            routers: vec![Router::default(); count],
            sinks: Sinks::default(),
            start: machine_time(Instant::now()),
            run: None,
        }));
        let reader = Arc::downgrade(&state);
        std::thread::Builder::new().name("feeds".into()).spawn(move || {
            while reader.upgrade().map(|state| lock(&state).read_feeds()).is_some() {
                std::thread::sleep(READ_EVERY);
            }
        })?;
        let (bell, wakes) = Bell::new();
        let agents =
            Self { tables, state, statuses, flow_events: Arc::default(), bell: bell.clone() };
        let fabric = Fabric::new(&agents.tables, label, agents.clone());
        Ok((agents, LiveFabric::start(fabric, daemon, (bell, wakes))?))
    }

    /// Admits the agent of `router`, which has this `status` and whose clock is ahead by `lead` nanoseconds. `listen`
    /// must start putting all that agent's messages into the inbox, and return. Fails if another agent has the router.
    pub fn join(
        &self,
        router: RouterId,
        status: AgentStatus,
        caller: Caller,
        lead: i64,
        listen: impl FnOnce(Inbox) -> io::Result<()>,
    ) -> io::Result<()> {
        let index = router.index();
        let mut state = lock(&self.state);
        let known = state.routers.get(index).ok_or(io::ErrorKind::NotFound)?.incarnation;
        let probe = |one| (one == index).then_some(Request::IsEmpty);
        if known != status.incarnation && !state.connections.ask(probe).is_empty() {
            return Err(io::Error::other(format!("another process is {router} already")));
        }
        state.last_connection += 1;
        let number = state.last_connection;
        let (reply_sender, replies) = mpsc::channel();
        state.connections.routers[index] = Some(Connection { number, caller, replies, lead });
        let mut statuses = lock(&self.statuses);
        statuses.routers[index].connection = Some(number);
        statuses.update(index, number, status.clone());
        statuses.note_change();
        drop((statuses, state));

        listen(Inbox {
            agents: self.clone(),
            router,
            connection: number,
            replies: Some(reply_sender),
        })?;
        let needs_tables = lock(&self.state).admit(index, &status);
        lock(&self.statuses).has_unknown_tables |= needs_tables;
        self.bell.ring(Wake::Change);
        Ok(())
    }

    /// Closes all connections. The agents go on forwarding.
    pub fn disconnect_all(&self) {
        let mut state = lock(&self.state);
        (0..self.count()).for_each(|router| state.connections.disconnect(router));
    }

    /// Returns the routers whose agents are absent.
    pub fn absent(&self) -> Vec<RouterId> {
        let statuses = lock(&self.statuses);
        (0..self.count())
            .filter(|&router| statuses.routers[router].connection.is_none())
            .map(RouterId::new)
            .collect()
    }

    /// Returns the routers whose agents have restarted during the run.
    pub fn restarted(&self) -> Vec<RouterId> {
        let state = lock(&self.state);
        (0..self.count())
            .filter(|&router| state.routers[router].has_restarted)
            .map(RouterId::new)
            .collect()
    }

    /// Returns a line for each end of a link between present agents that carries nothing, though the scenario has no
    /// fault there from the start. Lines with a known cause come first.
    pub fn closed_links(&self) -> Vec<String> {
        let statuses = lock(&self.statuses);
        let conditions = self.tables.first_conditions();
        let mut closed = Vec::new();
        for (link, ports) in
            self.tables.links().filter(|(link, _)| !conditions.of(*link).has_failed())
        {
            let [a, b] = link.ends();
            let ends = [(a, ports[0]), (b, ports[1])].map(|end| statuses.port(&self.tables, end));
            for (end, peer) in ends.into_iter().zip([b, a]) {
                let end = end.filter(|end| {
                    end.health != Health::Up && (end.mismatch.is_some() || !ends.contains(&None))
                });
                closed.extend(end.map(|end| (end.place.0, peer, end.mismatch)));
            }
        }
        closed.sort_by_key(|(.., mismatch)| mismatch.is_none());
        let line = |(router, peer, mismatch): (NodeId, NodeId, Option<Mismatch>)| match mismatch {
            Some(mismatch) => format!("{router}: the link to {peer} stays closed: {mismatch}"),
            None => format!(
                "{router}: the link to {peer} is silent; unless it has been set down, check its cable or tunnel, and both ends' `interface`"
            ),
        };
        closed.into_iter().map(line).collect()
    }
}

impl Shards for Agents {
    fn count(&self) -> usize {
        self.tables.routers.len()
    }

    fn shard_of(&self, node: NodeId) -> usize {
        self.tables.thread_of(node)
    }

    fn ask(&mut self, request: &mut dyn FnMut(usize) -> Option<Request>) -> Vec<(usize, Response)> {
        let state = &mut *lock(&self.state);
        let mut requests = Vec::new();
        let mut has_observer = false;
        for router in 0..self.count() {
            match request(router) {
                Some(Request::Observe(Observer::FlowEvents(sender))) => {
                    *lock(&self.flow_events) = Some(sender)
                }
                Some(Request::Observe(observer)) => {
                    state.sinks.add(observer);
                    has_observer = true;
                }
                Some(request) => {
                    state.remember(router, &request);
                    requests.resize_with(router, || None);
                    requests.push(Some(request));
                }
                None => {}
            }
        }
        let is_stop = matches!(requests.first(), Some(Some(Request::Stop)));
        let is_start = requests.iter().any(|request| matches!(request, Some(Request::Start(..))));
        let is_apply = requests.iter().any(|request| matches!(request, Some(Request::Apply(_))));
        if has_observer {
            state.read_feeds();
        }
        let responses = state.connections.ask(|router| requests.get_mut(router)?.take());
        if is_stop {
            // Stopping has flushed the agents' feeds.
            state.read_feeds();
            state.sinks = Sinks::default();
        }
        for &(router, _) in &responses {
            state.routers[router].is_outdated &= !is_apply;
            state.routers[router].has_started |= is_start;
        }
        responses
    }

    fn clock_at(&self, machine_time: Time) -> Option<Time> {
        Some(machine_time)
    }

    fn handover(&self) -> Time {
        HANDOVER
    }

    fn status(&mut self) -> Status {
        lock(&self.statuses).take()
    }

    fn departed_counters(&self) -> Counters {
        lock(&self.statuses).departed_counters()
    }

    fn has_stray(&self) -> bool {
        let absent = self.absent();
        let statuses = lock(&self.statuses);
        absent.iter().any(|router| {
            statuses.seen_by_neighbors(&self.tables, router.index()) == Some(Health::Up)
        })
    }
}

/// Takes the messages of one agent. Dropping it signals that the agent's connection has broken.
pub struct Inbox {
    agents: Agents,
    router: RouterId,
    connection: u64,
    replies: Option<Sender<Reply>>,
}

impl Inbox {
    /// Takes the agent's next message. A message that nobody waits for any more is dropped.
    pub fn put(&self, message: Message) {
        match message {
            Message::FlowNews(event) => {
                _ = lock(&self.agents.flow_events).as_ref().map(|sender| sender.send(event))
            }
            Message::Status(status, reply) => {
                let mut statuses = lock(&self.agents.statuses);
                statuses.update(self.router.index(), self.connection, *status);
                if statuses.changed_at.is_some() {
                    self.agents.bell.ring(Wake::Change);
                }
                let _ = reply.zip(self.replies.as_ref()).map(|(reply, sender)| sender.send(reply));
            }
        }
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        // Whoever waits for a reply holds the state's lock.
        self.replies = None;
        let index = self.router.index();
        let connections = &mut lock(&self.agents.state).connections;
        if connections.routers[index].as_ref().is_none_or(|own| own.number == self.connection) {
            connections.disconnect(index);
            // If the agent has died, its neighbours can stop sending to it now, before their hellos find that out.
            let ports = &self.agents.tables.routers[index].ports;
            let is_neighbor =
                |other| ports.iter().any(|port| port.peer == RouterId::new(other).into());
            connections.ask(|other| is_neighbor(other).then_some(Request::Suspect(self.router)));
            self.agents.bell.ring(Wake::Change);
        }
    }
}
