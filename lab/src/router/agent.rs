//! `router` as an agent in a fabric. It gets its tables from a daemon, and keeps forwarding if the daemon goes away.

use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::Builder;

use serde::Serialize;
use xorfabric_dataplane::{Backend, FabricStats, LinkStats, RELAYED_FRAMES, Socket};
use xorfabric_deploy::agents::{Agent, AgentOptions, Call, Message};
use xorfabric_deploy::handshake::{self, JoinReply, Readiness, Role};
use xorfabric_deploy::rpc::channel::{Receiver, Sender};
use xorfabric_deploy::rpc::endpoint::Dialer;
use xorfabric_deploy::{Interface, InterfaceGuard, lock};
use xorfabric_proto::table::Tables;
use xorfabric_proto::{Bytes, Invalid, NodeId, RouterId};

use super::checks;
use super::events::{Event, Events};
use super::process::{self, RouterOptions};
use crate::agent_file::{self, AgentFile};
use crate::document::{self, Document};
use crate::joining::{self, Disconnect};
use crate::{Error, Registry, console, cores, fabric, metrics, probe, report, units};

struct Process {
    registry: Registry,
    router: RouterId,
    file: AgentFile,
    document: Document,
    dialer: Dialer,
    running: Mutex<Option<Running>>,
    /// The channel for notifications to the daemon, while one is connected.
    sender: Arc<Mutex<Option<Sender>>>,
}

/// The engine for one fabric.
struct Running {
    fabric: u64,
    backend: Backend,
    interfaces: Vec<Interface>,
    // The sockets must close before the guards restore their interfaces.
    agent: Agent,
    guards: Vec<InterfaceGuard>,
}

impl Running {
    /// Raises each MTU that someone has lowered, since it would make its link a black hole for long frames.
    fn keep_mtus(&self) {
        for (Interface { name, .. }, guard) in self.interfaces.iter().zip(&self.guards) {
            match guard.keep_mtu() {
                Ok(false) => {}
                Ok(true) => tracing::warn!(
                    "{name}: its MTU was too low for the fabric, and has been raised again"
                ),
                Err(error) => tracing::warn!("{name}: {error}"),
            }
        }
    }
}

/// Runs the router of a `document` at `path` that names a daemon, until a signal ends it.
pub(crate) fn serve_agent(
    registry: &Registry,
    path: &Path,
    document: Document,
    written: toml::Table,
    options: &RouterOptions,
) -> Result<(), Error> {
    let blame = |invalid| document.blame(&invalid, &[] as &[(String, &str)]);
    let file: AgentFile =
        document::interpret(written, agent_file::FORMAT, |key| AgentFile::TOP_KEYS.contains(&key))
            .map_err(blame)?;
    let router = file.router().map_err(blame)?;
    let certificates = [options.certificates.as_deref(), file.certificates.as_deref()];
    let dialer = agent_file::dialer(path, &file.control, certificates).map_err(blame)?;
    cores::check("cpus", &file.cpus).map_err(blame)?;
    let (running, sender) = Default::default();
    let process = Arc::new(Process {
        registry: registry.clone(),
        router,
        file,
        document,
        dialer,
        running,
        sender,
    });
    process.interfaces()?;

    let events = Events::catch()?;
    let own = process.clone();
    metrics::export(
        registry,
        options.metrics.as_deref().map(metrics::address).transpose()?,
        move || {
            let meters = own.with_running(|running| running.agent.meters())?;
            metrics::publish_fabric(vec![("fabric", own.router.to_string())], &meters);
            Ok(())
        },
    )?;
    let (own, json, mut is_ready) = (process.clone(), options.json, false);
    events.beside(move || {
        joining::keep_joining(&own.dialer, |sender, receiver, is_in| {
            let disconnect = own.visit(sender, receiver, || {
                *is_in = true;
                (!std::mem::replace(&mut is_ready, true)).then(|| process::say_ready(json));
            });
            *lock(&own.sender) = None;
            // An engine that a run has halted cannot be used again.
            lock(&own.running).take_if(|running| !running.agent.detach());
            disconnect
        })
    })?;

    let outcome = loop {
        match events.next() {
            Event::Show => drop(io::stderr().write_all(process.render(json)?.as_bytes())),
            Event::End(outcome) => break outcome,
            // A supervisor could not create a lost interface again, so its agents do not check.
            Event::Look if options.parent.is_some() => {}
            Event::Look => {
                let running = lock(&process.running);
                if let Err(gone) =
                    process::check_present(running.iter().flat_map(|own| &own.interfaces))
                {
                    break Err(gone);
                }
                running.iter().for_each(Running::keep_mtus);
            }
        }
    };
    let counters = process.render(json);
    let mut running = lock(&process.running);
    *running = None;
    // The lock stays held, so that the other thread cannot start an engine whose interfaces nobody would restore.
    std::mem::forget(running);
    outcome.and_then(|()| console::print(counters?))
}

impl Process {
    fn blame(&self, invalid: Invalid) -> Error {
        self.document.blame(&invalid, &[] as &[(String, &str)])
    }

    /// Returns the current state of the ports' interfaces, in the order of the file.
    fn interfaces(&self) -> Result<Vec<Interface>, Error> {
        let names = self.file.port.iter().map(|port| &port.interface[..]);
        process::find_interfaces(names, &Interface::all()?).map_err(|invalid| self.blame(invalid))
    }

    /// Serves one connection to the daemon until it ends. Calls `taken_in` whenever it responds with a status that says
    /// that the router is admitted.
    fn visit(
        &self,
        sender: &Sender,
        receiver: &mut Receiver,
        mut taken_in: impl FnMut(),
    ) -> Result<(), Disconnect> {
        let role =
            Role::Router(self.router, lock(&self.running).as_ref().map(|running| running.fabric));
        let started = match handshake::greet(sender, receiver, role)? {
            JoinReply::Fabric(fabric, tables) => {
                tables.map_or(Ok(()), |tables| self.start(fabric, tables.into()))
            }
            JoinReply::Refused(cause) => return Err(Disconnect::turned_away(&self.dialer, cause)),
            _ => return Err(io::Error::from(io::ErrorKind::InvalidData).into()),
        };
        if let Err(error) = started {
            sender.send(&Readiness::Err(error.in_one_line()))?;
            return Err(Disconnect::Refused(error));
        }
        let first = self.with_running(|own| Ok((own.backend.to_string(), own.agent.status())))?;
        sender.send(&Readiness::Ok(first))?;
        *lock(&self.sender) = Some(sender.clone());
        loop {
            let call: Result<Call, String> = receiver.receive()?;
            let call = call.map_err(|cause| Disconnect::turned_away(&self.dialer, cause))?;
            let message = self.with_running(|own| own.agent.serve(call))?;
            sender.send(&message)?;
            if matches!(message, Message::Status(status, _) if status.is_admitted) {
                taken_in();
            }
        }
    }

    fn with_running<R>(&self, work: impl FnOnce(&Running) -> io::Result<R>) -> io::Result<R> {
        work(lock(&self.running).as_ref().ok_or(io::ErrorKind::NotConnected)?)
    }

    /// Replaces the engine with one for these `tables`.
    fn start(&self, fabric: u64, tables: Arc<Tables>) -> Result<(), Error> {
        tables.verify().map_err(Error::failed)?;
        let table = tables
            .routers
            .get(self.router.index())
            .ok_or_else(|| Error::failed("the tables lack this router"))?;
        let peers: Vec<_> = table.ports.iter().map(|port| port.peer).collect();
        let places = self.file.places(&peers).map_err(|invalid| self.blame(invalid))?;
        let mut running = lock(&self.running);
        *running = None;
        let all = self.interfaces()?;
        checks::check_pauses(&tables.common, &all).map_err(|invalid| self.blame(invalid))?;
        let interfaces: Vec<_> = places.into_iter().map(|at| all[at].clone()).collect();
        let (backend, opened) = fabric::with_backend(self.file.backend, |backend| {
            open(&tables, &peers, &interfaces, backend)
        });
        let (guards, sockets, beyond_ring): (_, _, Vec<_>) =
            opened.map_err(process::unusable(backend))?.into_iter().collect();
        // The daemon has planned the headroom for `ring`, and knows nothing of the cards.
        let mut tables = tables;
        let relayed = if self.file.threads > Some(1) { RELAYED_FRAMES } else { 0 };
        for (port, frames) in beyond_ring
            .into_iter()
            .map(|own: usize| own + relayed)
            .enumerate()
            .filter(|&(_, frames)| frames > 0)
        {
            let bytes = Bytes::new((frames * tables.common.max_frame()) as u64);
            let port = &mut Arc::make_mut(&mut tables).routers[self.router.index()].ports[port];
            port.headroom += bytes;
        }
        process::tell_shortcomings(backend);
        let mechanisms = &self.registry.nodes;
        let options = AgentOptions {
            sockets,
            fabric,
            mechanisms,
            label: probe::label,
            cores: &self.file.cpus,
            threads: self.file.threads.unwrap_or(1),
            is_busy: self.file.busy_poll,
        };
        let ends = interfaces.iter().map(|interface| interface.name.clone()).zip(peers).collect();
        let agent = Agent::start(tables, self.router, options, notifier(self.sender.clone(), ends))
            .map_err(Error::during("start the engine"))?;
        *running = Some(Running { fabric, backend, interfaces, agent, guards });
        Ok(())
    }

    fn render(&self, json: bool) -> Result<String, Error> {
        let read = |own: &Running| Ok((own.backend, own.agent.snapshot()));
        let (backend, fabric, links) = match self.with_running(read) {
            Ok((backend, snapshot)) => {
                let snapshot = snapshot?;
                (Some(backend.to_string()), snapshot.fabric, snapshot.links)
            }
            Err(_) => Default::default(),
        };
        let report =
            Report { format: agent_file::FORMAT, name: self.router.into(), backend, fabric, links };
        if json { console::to_json(&report) } else { Ok(report.text()) }
    }
}

/// Opens a socket for each of the `peers`, on these `interfaces`. They are opened in parallel, since each is slow.
/// With each comes the number of frames beyond `ring` that can wait for it.
fn open(
    tables: &Tables,
    peers: &[NodeId],
    interfaces: &[Interface],
    backend: Backend,
) -> io::Result<Vec<(InterfaceGuard, Socket, usize)>> {
    let common = &tables.common;
    let (frame, ring) = (common.max_frame(), common.ring.unwrap_or_default());
    backend.check(frame)?;
    let open_one = |peer: &NodeId, interface: &Interface| {
        let offloads = peer.host().is_some() && common.offload;
        let named =
            |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", interface.name));
        let mut guard = interface.borrow(backend == Backend::AfXdp && !offloads).map_err(named)?;
        guard
            .suit_to_fabric(if peer.host().is_some() { common.host_mtu } else { common.fabric_mtu })
            .map_err(named)?;
        // A host's link need only keep the order of each flow, as a card's queues do.
        let queues = if peer.host().is_some() {
            interface.queues
        } else {
            guard.keep_order(backend == Backend::AfXdp).map_err(named)?
        };
        let mut interface = interface.clone();
        interface.queues = queues;
        if let Some(cause) =
            checks::too_many_queues(&interface, 1).filter(|_| backend == Backend::AfXdp)
        {
            return Err(io::Error::other(cause));
        }
        let nic = interface.device(ring, false);
        let socket = match offloads {
            true => Socket::open_offloading(&interface.name, frame, ring),
            false => Socket::open_nic(backend, &nic, frame),
        };
        Ok((guard, socket?, nic.frames_beyond_ring(1)))
    };
    std::thread::scope(|scope| {
        let spawn = |(peer, interface)| {
            Builder::new().spawn_scoped(scope, move || open_one(peer, interface))
        };
        let all = peers.iter().zip(interfaces).map(spawn).collect::<io::Result<Vec<_>>>()?;
        all.into_iter()
            .map(|one| one.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// Returns a function that forwards an agent's messages to its daemon, and warns of each new mismatch. `ends` has the
/// interface and the peer of each of the agent's ports.
fn notifier(
    sender: Arc<Mutex<Option<Sender>>>,
    ends: Arc<[(String, NodeId)]>,
) -> impl Fn(&Message) + Clone + Send {
    let known = Arc::new(Mutex::new(Vec::new()));
    move |message| {
        if let Message::Status(status, _) = message {
            let mut known = lock(&known);
            let before = std::mem::replace(&mut *known, status.mismatches());
            for (port, mismatch) in known.iter().filter(|found| !before.contains(found)) {
                let (interface, peer) = &ends[port.index()];
                tracing::warn!("{interface}: the link to {peer} stays closed: {mismatch}");
            }
        }
        // The receiving thread finds out if the daemon has gone.
        lock(&sender).iter().for_each(|sender| drop(sender.send(message)));
    }
}

/// The counters of the router, of its hosts' adapters, and of their links.
#[derive(Serialize)]
struct Report {
    format: i64,
    name: NodeId,
    /// The socket backend, or `None` while the router is in no fabric.
    backend: Option<String>,
    #[serde(flatten)]
    fabric: FabricStats,
    links: Vec<LinkStats>,
}

impl Report {
    fn text(&self) -> String {
        let row = |link: &LinkStats| {
            let (name, health) = (
                format!("{} -> {}", link.from, link.to),
                format!("{:?}", link.health).to_lowercase(),
            );
            vec![
                name,
                health,
                link.packets.to_string(),
                units::size(link.bytes),
                units::time(link.paused_ns),
            ]
        };
        let table = report::table(
            2,
            &["link", "health", "packets", "bytes", "paused"],
            self.links.iter().map(row),
        );
        format!("{table}Dropped: {}\n", report::drops(&self.fabric.counters.drops))
    }
}
