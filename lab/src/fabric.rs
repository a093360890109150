//! A live fabric: an engine on sockets in a set of namespaces.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use xorfabric_dataplane::{
    Backend, Bell, CROSS_THREAD_WINDOW, Daemon, Fabric, FlowSpec, LiveFabric, RunSpec, Socket,
    Sockets, WorkerOptions, Workers, machine_time,
};
use xorfabric_deploy::agents::Agents;
use xorfabric_deploy::{
    Coordinator, HOST_INTERFACE, HostDrops, Namespaces, Privilege, Supervisor, router_interface,
};
use xorfabric_proto::table::Tables;
use xorfabric_proto::{HostId, NodeId, PortId, RouterId, address, settings};

use crate::agent_file::{self, AgentFile, Port};
use crate::registry::Registry;
use crate::scenario::{Engine, Wiring};
use crate::{Error, probe};

/// The time to allow for adding one flow to an adapter: in this process, and in an agent.
const PER_FLOW: [Duration; 2] = [Duration::from_micros(1), Duration::from_micros(20)];
/// The time to allow for announcing a run to one agent.
const PER_AGENT: Duration = Duration::from_millis(5);

/// The frames in a socket's ring between routers of one thread. It is small, since it is read after every batch.
const ROUTER_RING: usize = 128;
/// The range of frames in the ring of a host's socket. A host sends at any time, so its ring must absorb the engine's
/// stalls and TCP's bursts. In a large fabric each host has less of the machine, and gets a smaller ring.
const HOST_RINGS: std::ops::RangeInclusive<usize> = 512..=2048;
const ALL_HOST_RINGS: usize = 1 << 16;

/// The backend and wiring that a fabric really uses.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct EngineInUse {
    /// `af_xdp`, `af_packet`, or `memory` in a simulation.
    pub(crate) backend: String,
    /// `veth`, `memory`, or `testbed` where the links are the user's.
    pub(crate) wiring: String,
    /// On a testbed, the number of distinct clocks among its machines.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) clocks: Option<usize>,
}

impl EngineInUse {
    pub(crate) fn simulated() -> Self {
        Self::local("memory", Wiring::Memory)
    }

    fn local(backend: impl ToString, wiring: Wiring) -> Self {
        let wiring = if wiring == Wiring::Memory { "memory" } else { "veth" };
        Self { backend: backend.to_string(), wiring: wiring.into(), clocks: None }
    }
}

/// A live fabric, with what keeps its routers running.
pub(crate) struct Deployment {
    // The routers' processes end before their connections close.
    pub(crate) supervisor: Option<Supervisor>,
    pub(crate) _coordinator: Option<Coordinator>,
    /// The agents, if each router is a process of its own.
    pub(crate) agents: Option<Agents>,
    pub(crate) fabric: LiveFabric,
    pub(crate) in_use: EngineInUse,
}

impl Deployment {
    pub(crate) fn of_agents(
        fabric: LiveFabric,
        coordinator: Coordinator,
        supervisor: Option<Supervisor>,
        in_use: EngineInUse,
    ) -> Self {
        Self {
            supervisor,
            agents: Some(coordinator.agents().clone()),
            _coordinator: Some(coordinator),
            fabric,
            in_use,
        }
    }

    /// Announces a `run` with these `flows` to the routers. Returns the run's start, which is at least
    /// `notice` from now.
    pub(crate) fn start_run(
        &self,
        notice: Duration,
        run: &RunSpec,
        flows: Vec<FlowSpec>,
    ) -> io::Result<Instant> {
        let agents = self.agents.as_ref().map_or(0, |agents| agents.tables.routers.len() as u32);
        let start = Instant::now()
            + notice
            + PER_FLOW[usize::from(agents > 0)] * flows.len() as u32
            + PER_AGENT * agents;
        self.fabric.change(|fabric| {
            fabric.start_run(machine_time(start), run);
            fabric.add_flows(flows);
        })?;
        Ok(start)
    }
}

/// Gets the right to build a fabric. The process must not have started a thread yet.
pub(crate) fn acquire_privilege() -> Result<Privilege, Error> {
    crate::collector::prepare();
    xorfabric_deploy::acquire_privilege().map_err(not_allowed)
}

fn not_allowed(error: io::Error) -> Error {
    let message = format!("a live fabric needs root or a user namespace: {error}");
    Error::failed(message).remedy("run this with `sudo`, or add `--sim` to run in virtual time")
}

/// Makes the namespaces and links for `tables`.
pub(crate) fn build_namespaces(tables: &Tables, settings: &Engine) -> Result<Namespaces, Error> {
    Namespaces::build(tables, settings.wiring == Wiring::Veth).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => not_allowed(error),
        _ => Error::failed(error)
            .remedy("`xorfabric doctor` says what this machine can do; `--sim` needs none of it"),
    })
}

/// Returns the name and content of each file that programs on the nodes see in place of the one in `/etc`.
pub(crate) fn etc_files(tables: &Tables, has_ipv6: bool) -> [(String, String); 2] {
    let versions = if has_ipv6 { 2 } else { 1 };
    let lines = |(node, _)| {
        address::both(node)
            .into_iter()
            .take(versions)
            .map(move |address| format!("{address} {node}\n"))
    };
    let hosts =
        ["127.0.0.1 localhost\n".to_owned()].into_iter().chain(tables.nodes().flat_map(lines));
    // A name means its IPv4 address, unless a program asks for IPv6.
    [
        ("hosts".into(), hosts.collect()),
        ("gai.conf".into(), "precedence ::ffff:0:0/96 100\n".into()),
    ]
}

/// Calls `start` with the chosen backend, and returns the backend used and the result. Only `auto` falls back to
/// af_packet, with a warning.
pub(crate) fn with_backend<T>(
    choice: settings::Backend,
    start: impl Fn(Backend) -> io::Result<T>,
) -> (Backend, io::Result<T>) {
    let first =
        if choice == settings::Backend::AfPacket { Backend::AfPacket } else { Backend::AfXdp };
    match start(first) {
        // A packet socket would get nothing from an interface that another XDP program has.
        Err(error)
            if choice == settings::Backend::Auto && error.kind() != io::ErrorKind::ResourceBusy =>
        {
            tracing::warn!("using af_packet, because af_xdp is not available: {error}");
            (Backend::AfPacket, start(Backend::AfPacket))
        }
        outcome => (first, outcome),
    }
}

/// Opens the sockets and starts forwarding. The `daemon` supplies new tables after a fault.
pub(crate) fn start(
    tables: Arc<Tables>,
    registry: &Registry,
    namespaces: &Namespaces,
    settings: &Engine,
    daemon: Daemon,
) -> Result<Deployment, Error> {
    if tables.common.is_multi_process() {
        return start_agents(tables, namespaces, settings, daemon);
    }
    let (backend, sockets) = with_backend(settings.backend, |backend| {
        open_sockets(&tables, namespaces, settings.wiring, backend)
    });
    let sockets = sockets.map_err(unusable(backend))?;
    // With offloads and memory wiring, no socket may be of the backend that was asked for.
    let is_unused = tables.common.offload && sockets.routers.is_empty();
    let backend = if is_unused { Backend::AfPacket } else { backend };
    let (bell, wakes) = Bell::new();
    let options = WorkerOptions {
        mechanisms: &registry.nodes,
        label: probe::label,
        cores: &settings.cpus,
        bell: bell.clone(),
    };
    let workers = Workers::start(tables.clone(), sockets, options)
        .map_err(Error::during("start the engine"))?;
    let fabric =
        LiveFabric::start(Fabric::new(&tables, probe::label, workers), daemon, (bell, wakes))?;
    let (routers, hosts, threads) = (tables.routers.len(), tables.adapters.len(), settings.threads);
    tracing::debug!(%backend, routers, hosts, threads, "engine started");
    Ok(Deployment {
        supervisor: None,
        _coordinator: None,
        agents: None,
        fabric,
        in_use: EngineInUse::local(backend, settings.wiring),
    })
}

/// Starts an agent process for each router. The agents take the cores of `engine.cpus` in turn.
fn start_agents(
    tables: Arc<Tables>,
    namespaces: &Namespaces,
    settings: &Engine,
    daemon: Daemon,
) -> Result<Deployment, Error> {
    let (backend, usable) =
        with_backend(settings.backend, |backend| backend.check(tables.common.max_frame()));
    usable.map_err(unusable(backend))?;
    let file_of = |router: RouterId, control: &str| {
        let peers = tables.routers[router.index()].ports.iter().map(|port| port.peer);
        let file = AgentFile {
            format: agent_file::FORMAT,
            name: router.into(),
            control: control.into(),
            certificates: None,
            backend: if backend == Backend::AfXdp {
                settings::Backend::AfXdp
            } else {
                settings::Backend::AfPacket
            },
            cpus: settings.cpus.iter().copied().cycle().nth(router.index()).into_iter().collect(),
            threads: None,
            busy_poll: false,
            port: peers.map(|peer| Port { interface: router_interface(peer), peer }).collect(),
        };
        toml::to_string(&file).map_err(io::Error::other)
    };
    let (agents, fabric) = Agents::start(tables.clone(), probe::label, daemon)?;
    let (supervisor, coordinator) = Supervisor::start(agents, namespaces, file_of)?;
    Ok(Deployment::of_agents(
        fabric,
        coordinator,
        Some(supervisor),
        EngineInUse::local(backend, Wiring::Veth),
    ))
}

fn unusable(backend: Backend) -> impl FnOnce(io::Error) -> Error {
    move |error| {
        Error::failed(format!("cannot use {backend}: {error}")).remedy(match backend {
            Backend::AfXdp => {
                "af_xdp needs root; `--set engine.backend=auto` falls back to af_packet"
            }
            _ => "`xorfabric doctor` says what this machine can do",
        })
    }
}

fn open_sockets(
    tables: &Tables,
    namespaces: &Namespaces,
    wiring: Wiring,
    backend: Backend,
) -> io::Result<Sockets> {
    let (frame, hosts) = (tables.common.max_frame(), tables.adapters.len());
    backend.check(frame)?;
    let host_ring =
        (ALL_HOST_RINGS / hosts.next_power_of_two()).clamp(*HOST_RINGS.start(), *HOST_RINGS.end());

    // Every socket is in a router's namespace: an adapter takes the router's end of its host's veth.
    let to_hosts = tables.adapters.iter().enumerate();
    let mut jobs: Vec<(NodeId, _)> =
        to_hosts.map(|(i, port)| (port.peer, (HostId::new(i).into(), host_ring))).collect();
    let mut ends = Vec::new();
    for (index, router) in tables.routers.iter().enumerate() {
        let node = NodeId::from(RouterId::new(index));
        for (port, peer) in router.ports.iter().map(|port| port.peer).enumerate() {
            if peer.router().is_some() && wiring == Wiring::Veth {
                let is_inner = tables.thread_of(node) == tables.thread_of(peer);
                jobs.push((
                    node,
                    (peer, if is_inner { ROUTER_RING } else { 2 * CROSS_THREAD_WINDOW }),
                ));
                ends.push((RouterId::new(index), PortId::new(port)));
            }
        }
    }
    let mut host_sockets = namespaces.run(&jobs, |&(peer, ring)| {
        match peer.host().is_some() && tables.common.offload {
            true => Socket::open_offloading(&router_interface(peer), frame, ring),
            false => {
                Socket::open(backend, &router_interface(peer), frame, ring, peer.router().is_some())
            }
        }
    })?;
    let router_sockets = ends
        .into_iter()
        .zip(host_sockets.split_off(hosts))
        .map(|((r, port), socket)| (r, port, socket));
    Ok(Sockets { routers: router_sockets.collect(), hosts: host_sockets })
}

/// Returns the kernel's drop counts on each of the first `hosts` hosts.
pub(crate) fn host_drops(namespaces: &Namespaces, hosts: usize) -> io::Result<Vec<HostDrops>> {
    let jobs: Vec<_> = (0..hosts).map(|host| (HostId::new(host).into(), ())).collect();
    namespaces.run(&jobs, |()| xorfabric_deploy::host_drops(HOST_INTERFACE))
}
