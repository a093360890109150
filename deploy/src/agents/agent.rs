//! One router of a fabric and its hosts' adapters, in a process of their own.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use xorfabric_dataplane::{
    Bell, Change, Fabric, Label, Mechanisms, Meters, Request, Shards, Snapshot, Socket, Wake,
    WorkerOptions, Workers,
};
use xorfabric_proto::RouterId;
use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::hello::RouterIdentity;

use super::feeds::Sources;
use super::messages::{AgentStatus, Call, Message, Reply};
use crate::lock;

/// An agent sends its status at least this often, so that the daemon has its counters up to then if it dies.
const STATUS_EVERY: Duration = Duration::from_secs(1);

/// What an agent is started with, besides its tables.
pub struct AgentOptions<'a> {
    /// A socket for each port of the router, in order.
    pub sockets: Vec<Socket>,
    /// A number that tells this fabric from any with other tables.
    pub fabric: u64,
    /// The mechanisms that the tables name.
    pub mechanisms: &'a Mechanisms,
    /// The function that labels each packet with its traffic.
    pub label: Label,
    /// The cores on which the agent may forward. With none, the scheduler decides.
    pub cores: &'a [usize],
    /// The number of threads among which the sockets are dealt out.
    pub threads: usize,
    /// Whether the agent never sleeps.
    pub is_busy: bool,
}

/// A running agent. Its links stay closed until a daemon has admitted it. Dropping it closes its sockets.
pub struct Agent {
    state: Arc<Mutex<State>>,
    bell: Bell,
    notifier: Option<JoinHandle<()>>,
}

struct State {
    tables: Arc<Tables>,
    /// The agent's one shard. The daemon manages its faults.
    fabric: Fabric<Workers>,
    sources: Sources,
    last_status: AgentStatus,
    is_stopped: bool,
}

fn engine_stopped() -> io::Error {
    io::Error::other("the engine has stopped")
}

impl State {
    fn ask(&mut self, request: Request) -> io::Result<Reply> {
        let mut request = Some(request);
        let (_, response) =
            self.fabric.shards.ask(&mut |_| request.take()).pop().ok_or_else(engine_stopped)?;
        Ok(Reply::Response(response))
    }

    fn status(&mut self) -> Box<AgentStatus> {
        self.last_status.sequence += 1;
        Box::new(AgentStatus { shard: self.fabric.shards.status(), ..self.last_status.clone() })
    }
}

impl Agent {
    /// Starts `router` of these verified `tables`. The agent calls `notify` with each flow event, and with its status
    /// when a link state changes and once a second.
    pub fn start(
        tables: Arc<Tables>,
        router: RouterId,
        options: AgentOptions,
        notify: impl Fn(&Message) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let AgentOptions { sockets, fabric, mechanisms, label, cores, threads, is_busy } = options;
        let incarnation = RandomState::new().hash_one(Instant::now()).max(1);
        let identity = RouterIdentity { router, fabric, incarnation, knows: 0, accepts: false };
        let (bell, wakes) = Bell::new();
        let options = WorkerOptions { mechanisms, label, cores, bell: bell.clone() };
        let workers =
            Workers::start_agent(tables.clone(), identity, sockets, (threads, is_busy), options)?;
        let mut fabric = Fabric::new(&tables, label, workers);

        let (events, notify_event) = (fabric.flow_events(), notify.clone());
        Builder::new().name("flow events".into()).spawn(move || {
            events.iter().for_each(|event| notify_event(&Message::FlowNews(event)))
        })?;
        let last_status = AgentStatus { incarnation, ..AgentStatus::default() };
        let state = Arc::new(Mutex::new(State {
            tables,
            fabric,
            sources: Sources::default(),
            last_status,
            is_stopped: false,
        }));
        let own = state.clone();
        let notifier = Builder::new().name("notifier".into()).spawn(move || {
            while !matches!(wakes.recv_timeout(STATUS_EVERY), Ok(Wake::Stop))
                && lock(&own).fabric.shards.is_alive()
            {
                let status = lock(&own).status();
                notify(&Message::Status(status, None));
            }
        })?;
        Ok(Self { state, bell, notifier: Some(notifier) })
    }

    /// Returns the agent's status.
    pub fn status(&self) -> Box<AgentStatus> {
        lock(&self.state).status()
    }

    /// Serves a daemon's `call`, and returns the message for that daemon. It fails if the call does not fit the tables.
    pub fn serve(&self, call: Call) -> io::Result<Message> {
        let state = &mut *lock(&self.state);
        let reply = match call {
            Call::Read(wanted) => {
                // Asking for its status makes the shard publish what it holds.
                let status = state.status();
                let reading = state.sources.read(&mut state.fabric, wanted);
                return Ok(Message::Status(status, Some(Reply::Reading(reading))));
            }
            Call::Request(request) if !request.fits(&state.tables) => {
                return Err(io::Error::other("a call does not fit the tables"));
            }
            Call::Request(request) => {
                let is_table = |change: &Change| {
                    matches!(
                        change,
                        Change::Routes(..) | Change::Coding { .. } | Change::Overlay(..)
                    )
                };
                match &request {
                    Request::Apply(changes) => {
                        state.last_status.has_new_tables |= changes.iter().any(is_table)
                    }
                    Request::Meet(_) => state.last_status.is_admitted = true,
                    Request::Stop => state.is_stopped = true,
                    _ => {}
                }
                state.ask(request)?
            }
        };
        Ok(Message::Status(state.status(), Some(reply)))
    }

    /// Goes on without a daemon: lets the adapters send, and closes the feeds. Returns whether the agent still
    /// forwards.
    pub fn detach(&self) -> bool {
        let mut state = lock(&self.state);
        state.sources = Sources::default();
        !state.is_stopped && state.ask(Request::Apply(vec![Change::Hold(false)])).is_ok()
    }

    /// Returns the counters of the agent's own nodes and links.
    pub fn snapshot(&self) -> io::Result<Snapshot> {
        self.read(Fabric::snapshot)
    }

    /// Returns the agent's counters that are cheap to read.
    pub fn meters(&self) -> io::Result<Meters> {
        self.read(Fabric::meters)
    }

    /// Returns what `read` gets from the shard. Fails if the shard has died, since its counters would read as zeros.
    fn read<T>(&self, read: impl FnOnce(&mut Fabric<Workers>) -> T) -> io::Result<T> {
        let fabric = &mut lock(&self.state).fabric;
        let counters = read(fabric);
        fabric.shards.is_alive().then_some(counters).ok_or_else(engine_stopped)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.bell.ring(Wake::Stop);
        // A panic of the notifier thread has been printed.
        let _ = self.notifier.take().map(JoinHandle::join);
    }
}
