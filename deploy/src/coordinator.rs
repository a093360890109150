//! The daemon's coordinator. It admits agents and traffic generators as they join, and knows which are missing.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};
use tokio::sync::oneshot;
use xorfabric_proto::{HostId, RouterId};

use crate::agents::{Agents, Call, Inbox, Message};
use crate::handshake::{self, Greeting, JoinReply, Readiness, Role};
use crate::rpc::channel::{self, Receiver, Sender};
use crate::rpc::endpoint::Endpoint;
use crate::rpc::http;
use crate::{during, lock};

const LOOK_EVERY: Duration = Duration::from_millis(10);
/// The time until the coordinator first logs which processes it waits for. Later reminders wait six times as long.
const REMIND_EVERY: Duration = Duration::from_secs(5);
/// The time that links have to open once all processes have joined: a fixed time, plus a number of hello intervals.
const TO_OPEN: (Duration, u32) = (Duration::from_secs(3), 50);
/// The most entries of a list that a message shows.
const SHOWN: usize = 8;

/// A process that generates the traffic of some hosts, and has joined the daemon.
pub struct Generator {
    /// The hosts, of which there is at least one.
    pub hosts: Vec<HostId>,
    /// The name of the process's clock.
    pub clock: String,
    /// By how many nanoseconds the process's clock is ahead of the daemon's.
    pub lead: i64,
    /// Sends the process its commands.
    pub sender: Sender,
    /// Receives the process's answers.
    pub receiver: Receiver,
}

/// Admits agents and traffic generators to a daemon. Dropping it disconnects them all.
pub struct Coordinator {
    shared: Arc<Shared>,
    server: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

struct Shared {
    agents: Agents,
    fabric: u64,
    /// Whether the coordinator serves a single run, and so need not log each process that joins or leaves.
    is_for_run: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By how many nanoseconds each named clock is ahead of the daemon's.
    leads: BTreeMap<String, i64>,
    /// The clock and the backend of each router that has joined.
    routers: BTreeMap<usize, [String; 2]>,
    generators: Vec<Generator>,
    /// Why routers could not take part.
    failures: BTreeMap<RouterId, String>,
    is_closing: bool,
}

fn listed(names: impl IntoIterator<Item = impl ToString>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    match names.len().checked_sub(SHOWN) {
        Some(more @ 1..) => format!("{} and {more} more", names[..SHOWN].join(", ")),
        _ => names.join(", "),
    }
}

impl Coordinator {
    /// Listens at `endpoint` for these `agents`. A persistent daemon also serves an `api`, and agents that have its
    /// tables go on as they are. Without an `api`, all agents start afresh.
    pub fn open(
        endpoint: &Endpoint,
        agents: Agents,
        api: Option<axum::Router>,
    ) -> io::Result<Self> {
        let is_for_run = api.is_none();
        let listener =
            endpoint.open().map_err(during(format!("listen at {}", endpoint.address())))?;
        let digest = Sha256::digest(serde_json::to_vec(&*agents.tables)?);
        let hash = digest.iter().take(8).fold(0, |all, &byte| all << 8 | u64::from(byte));
        let fabric = if is_for_run { RandomState::new().hash_one(hash) } else { hash };
        let shared = Arc::new(Shared { agents, fabric, is_for_run, state: Mutex::default() });

        let (own, (stop, stopped)) = (Arc::downgrade(&shared), oneshot::channel());
        let api = api.unwrap_or_default().merge(channel::api(move |sender, receiver| {
            if let Some(Err(error)) = own.upgrade().map(|shared| shared.welcome(sender, receiver)) {
                tracing::debug!(%error, "a process did not join");
            }
        }));
        let runtime = http::runtime()?;
        let server = Builder::new().name("coordinator".into()).spawn(move || {
            let served = runtime.block_on(listener.serve(api, async { _ = stopped.await }));
            served.unwrap_or_else(|error| tracing::warn!("no router can join: {error}"));
            runtime.shutdown_background();
        })?;
        Ok(Self { shared, server: Some((stop, server)) })
    }

    /// Returns the agents that the coordinator admits.
    pub fn agents(&self) -> &Agents {
        &self.shared.agents
    }

    /// Waits until all routers have joined and opened their links, and these `hosts` have traffic generators. An error
    /// from `check` ends the wait.
    pub fn await_all<E: From<io::Error>>(
        &self,
        hosts: &BTreeSet<HostId>,
        check: impl Fn() -> Result<(), E>,
    ) -> Result<(), E> {
        let interval =
            self.agents().tables.common.hellos.map(|hellos| Duration::from(hellos.interval));
        let to_open = TO_OPEN.0 + interval.unwrap_or_default() * TO_OPEN.1;
        let (mut incomplete_at, mut remind_at) = (Instant::now(), Instant::now() + REMIND_EVERY);
        loop {
            check()?;
            let (absent, now, mut state) =
                (self.agents().absent(), Instant::now(), lock(&self.shared.state));
            if let Some((router, cause)) = state.failures.pop_first() {
                return Err(io::Error::other(format!("{router} cannot take part: {cause}")).into());
            }
            let is_unplayed = |host: &&HostId| {
                state.generators.iter().all(|generator| !generator.hosts.contains(host))
            };
            let mut missing: Vec<_> = absent.iter().map(ToString::to_string).collect();
            missing.extend(hosts.iter().filter(is_unplayed).map(ToString::to_string));
            drop(state);
            let closed = self.agents().closed_links();
            if missing.is_empty() && closed.is_empty() {
                return Ok(());
            } else if missing.is_empty() && now > incomplete_at + to_open {
                let shown = closed[..closed.len().min(SHOWN)].join("\n");
                return Err(io::Error::other(format!("not all links have opened:\n{shown}")).into());
            } else if !missing.is_empty() {
                incomplete_at = now;
                if now >= remind_at {
                    tracing::info!("waiting for {}", listed(missing));
                    remind_at = now + REMIND_EVERY * 6;
                }
            }
            std::thread::sleep(LOOK_EVERY);
        }
    }

    /// Returns a line for the routers that are absent, and a line for each closed link.
    pub fn troubles(&self) -> Vec<String> {
        let absent = Some(self.agents().absent()).filter(|absent| !absent.is_empty());
        let absent = absent.map(|absent| format!("going on without {}", listed(absent)));
        absent.into_iter().chain(self.agents().closed_links()).collect()
    }

    /// Removes and returns the traffic generators that have joined.
    pub fn take_generators(&self) -> Vec<Generator> {
        std::mem::take(&mut lock(&self.shared.state).generators)
    }

    /// Returns the name of the clock of a router that has joined.
    pub fn clock_of(&self, router: usize) -> String {
        lock(&self.shared.state).routers.get(&router).map(|own| own[0].clone()).unwrap_or_default()
    }

    /// Returns the number of different clocks among the processes that have joined.
    pub fn clock_count(&self) -> usize {
        lock(&self.shared.state).leads.len()
    }

    /// Returns the backends that the routers use, joined by `+`.
    pub fn backends(&self) -> String {
        let state = lock(&self.shared.state);
        Vec::from_iter(state.routers.values().map(|own| &own[1][..]).collect::<BTreeSet<_>>())
            .join("+")
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        lock(&self.shared.state).is_closing = true;
        if let Some((stop, server)) = self.server.take() {
            drop(stop);
            // A panic of the server thread has been printed.
            let _ = server.join();
        }
        self.agents().disconnect_all();
    }
}

impl Shared {
    fn welcome(self: Arc<Self>, sender: Sender, mut receiver: Receiver) -> io::Result<()> {
        let Greeting { clock, role } = receiver.receive()?;
        let known = lock(&self.state).leads.get(&clock).copied();
        let lead = match known.or((clock == handshake::own_clock()).then_some(0)) {
            Some(lead) => lead,
            None => handshake::measure_lead(&sender, &mut receiver)?,
        };
        // All processes that share a clock must be told the same times.
        let lead = *lock(&self.state).leads.entry(clock.clone()).or_insert(lead);
        match role {
            Role::Router(router, running) => {
                self.take_router((sender, receiver), (router, running), (clock, lead))
            }
            Role::Hosts(mut hosts) => {
                sender.send(&JoinReply::<()>::Wait)?;
                hosts.retain(|host| host.index() < self.agents.tables.adapters.len());
                let generators = &mut lock(&self.state).generators;
                generators.retain(|other| other.hosts.iter().all(|host| !hosts.contains(host)));
                generators.extend((!hosts.is_empty()).then_some(Generator {
                    hosts,
                    clock,
                    lead,
                    sender,
                    receiver,
                }));
                Ok(())
            }
        }
    }

    fn take_router(
        self: Arc<Self>,
        (sender, mut receiver): (Sender, Receiver),
        (router, running): (RouterId, Option<u64>),
        (clock, lead): (String, i64),
    ) -> io::Result<()> {
        let refuse = |cause: String| sender.send(&JoinReply::<()>::Refused(cause));
        if router.index() >= self.agents.tables.routers.len() {
            return refuse(format!(
                "its fabric has no {router}, but only r0 to r{}",
                self.agents.tables.routers.len() - 1
            ));
        }
        sender.send(&JoinReply::Fabric(
            self.fabric,
            (running != Some(self.fabric)).then_some(&*self.agents.tables),
        ))?;
        let (backend, status) = match receiver.receive::<Readiness>()? {
            Ok(ready) => ready,
            Err(cause) => {
                let is_new = lock(&self.state).failures.insert(router, cause.clone()).as_ref()
                    != Some(&cause);
                if is_new && !self.is_for_run {
                    tracing::warn!("{router} cannot take part: {cause}");
                }
                return Ok(());
            }
        };
        let earlier = {
            let mut state = lock(&self.state);
            state.failures.remove(&router);
            state.routers.insert(router.index(), [clock, backend.clone()])
        };
        let (own, calls) = (self.clone(), sender.clone());
        let listen = |inbox| {
            Builder::new()
                .name(router.to_string())
                .spawn(move || listen(router, receiver, inbox, &own))
                .map(drop)
        };
        let caller = Box::new(move |call: &Call| calls.send(&Ok::<_, String>(call)));
        match self.agents.join(router, *status, caller, lead, listen) {
            Ok(()) if self.is_for_run => tracing::debug!(%router, backend, "joined"),
            Ok(()) => tracing::info!("{router} has joined, on {backend}"),
            Err(error) => {
                lock(&self.state).routers.extend(earlier.map(|earlier| (router.index(), earlier)));
                return sender.send(&Err::<(), _>(error.to_string()));
            }
        }
        Ok(())
    }
}

/// Puts all messages of a router's agent into its `inbox`, and warns of each new mismatch.
fn listen(router: RouterId, mut receiver: Receiver, inbox: Inbox, shared: &Shared) {
    let mut known = Vec::new();
    let error = loop {
        let message = match receiver.receive() {
            Ok(message) => message,
            Err(error) => break error,
        };
        if let Message::Status(status, _) = &message
            && !shared.is_for_run
        {
            let before = std::mem::replace(&mut known, status.mismatches());
            for (port, mismatch) in known.iter().filter(|found| !before.contains(found)) {
                if let Some(table) =
                    shared.agents.tables.routers[router.index()].ports.get(port.index())
                {
                    tracing::warn!("{router}: the link to {} stays closed: {mismatch}", table.peer);
                }
            }
        }
        inbox.put(message);
    };
    drop(inbox);
    if !shared.is_for_run && !lock(&shared.state).is_closing {
        tracing::warn!("{router} has left: {error}");
    }
}
