//! `status`: all fabrics, or one in full.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Serialize, Serializer};
use xorfabric_dataplane::Snapshot;
use xorfabric_proto::{NodeId, address};

use super::state::State;
use crate::Error;
use crate::api;
use crate::api::{COUNTERS, Counters};
use crate::fabric::EngineInUse;
use crate::fidelity::Fidelity;
use crate::{report, units};

/// The number of busiest links that the text shows. JSON has all links.
const SHOWN: usize = 10;

/// All fabrics that are up.
#[derive(Serialize)]
pub struct Overview {
    fabrics: Vec<Summary>,
}

#[derive(Serialize)]
struct Summary {
    name: String,
    host_count: usize,
    router_count: usize,
    running: bool,
}

impl Overview {
    /// Reads the manifests of all persistent fabrics.
    pub fn read() -> Result<Self, Error> {
        let summary = |name: String| {
            let manifest = State::open(&name)?.manifest()?;
            let host_count =
                manifest.namespaces.iter().filter(|name| name.node().host().is_some()).count();
            let running = manifest.engine.is_some_and(|engine| engine.is_running());
            Ok(Summary {
                name,
                host_count,
                router_count: manifest.namespaces.len() - host_count,
                running,
            })
        };
        // A fabric may go down between the listing and the reading.
        let summaries = State::names().into_iter().map(|name| (summary(name.clone()), name));
        let current = summaries.filter(|(summary, name): &(Result<_, Error>, _)| {
            summary.is_ok() || State::names().contains(name)
        });
        Ok(Self { fabrics: current.map(|(summary, _)| summary).collect::<Result<_, _>>()? })
    }
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.fabrics.is_empty() {
            return writeln!(f, "No fabric is up.");
        }
        let rows = self.fabrics.iter().map(|fabric| {
            let engine = if fabric.running { "running" } else { "not running" };
            vec![
                fabric.name.clone(),
                engine.into(),
                fabric.host_count.to_string(),
                fabric.router_count.to_string(),
            ]
        });
        f.write_str(&report::table(2, &["fabric", "engine", "hosts", "routers"], rows))
    }
}

/// One fabric, with its counters.
#[derive(Serialize)]
pub struct Status {
    name: String,
    #[serde(serialize_with = "by_name")]
    hosts: Vec<(NodeId, Addresses)>,
    engine: EngineInUse,
    pids: Pids,
    metrics: Option<SocketAddr>,
    fidelity: Fidelity,
    #[serde(flatten)]
    snapshot: Snapshot,
}

#[derive(Serialize)]
struct Pids {
    /// The engine's process id, or in a multi-process fabric that of each router's agent, in the routers' order.
    engine: Vec<u32>,
    /// In a multi-process fabric, the id of the process that starts the agents.
    #[serde(skip_serializing_if = "Option::is_none")]
    supervisor: Option<u32>,
    /// The control daemon's process id, or `None` if the daemon has died.
    control: Option<u32>,
}

#[derive(Serialize)]
struct Addresses {
    ipv4: IpAddr,
    ipv6: Option<IpAddr>,
}

fn by_name<S: Serializer>(hosts: &[(NodeId, Addresses)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(hosts.iter().map(|(name, addresses)| (name, addresses)))
}

impl Status {
    /// Fetches the status from the engine of the fabric called `name`.
    pub fn read(name: &str) -> Result<Self, Error> {
        let state = State::open(name)?;
        let manifest = state.manifest()?;
        let Counters { engine, ipv6: has_ipv6, metrics, routers, fidelity, snapshot } =
            state.ask_engine(COUNTERS, None)?;
        let own = manifest.engine.map(|process| process.id);
        let addressed = |node| {
            let [ipv4, ipv6] = address::both(node);
            (node, Addresses { ipv4, ipv6: has_ipv6.then_some(ipv6) })
        };
        Ok(Self {
            name: name.into(),
            hosts: manifest
                .namespaces
                .iter()
                .map(|name| name.node())
                .filter(|node| node.host().is_some())
                .map(addressed)
                .collect(),
            pids: Pids {
                supervisor: own.filter(|_| !routers.is_empty()),
                engine: if routers.is_empty() { own.into_iter().collect() } else { routers },
                control: manifest
                    .control
                    .filter(|process| process.is_running())
                    .map(|process| process.id),
            },
            engine,
            metrics,
            fidelity,
            snapshot,
        })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { engine, snapshot, .. } = self;
        let (fabric, counters) = (&snapshot.fabric, &snapshot.fabric.counters);
        let control = self.pids.control.map_or("not running".into(), |id| format!("process {id}"));
        let processes: Vec<_> = self.pids.engine.iter().map(u32::to_string).collect();
        writeln!(
            f,
            "fabric    {}{}",
            self.name,
            if fabric.deadlocked { " (DEADLOCKED)" } else { "" }
        )?;
        writeln!(f, "engine    {}, process {}", engine.backend, processes.join(", "))?;
        writeln!(f, "control   {control}")?;
        writeln!(f, "verdict   {}", api::headline(&self.fidelity))?;
        self.fidelity.reasons.iter().try_for_each(|reason| writeln!(f, "          {reason}"))?;
        self.metrics.iter().try_for_each(|at| writeln!(f, "metrics   http://{at}/metrics"))?;
        if let (Some((first, from)), Some((last, to))) = (self.hosts.first(), self.hosts.last()) {
            writeln!(f, "hosts     {first} ({}) to {last} ({})", from.ipv4, to.ipv4)?;
        }
        writeln!(
            f,
            "hops      {}; the deepest queue had {}",
            fabric.packet_hops,
            units::size(fabric.peak_queue_bytes)
        )?;
        writeln!(f, "pauses    {} frames", counters.pause_frames)?;
        writeln!(
            f,
            "coding    {} coded and {} recovery packets",
            counters.coded_packets, counters.recovery_packets
        )?;
        writeln!(
            f,
            "drops     {}; {} refused by adapters",
            report::drops(&counters.drops),
            counters.refused
        )?;

        f.write_str(&report::outages("outage", (&snapshot.outages, fabric, &snapshot.links)))?;

        let mut links: Vec<_> = snapshot.links.iter().filter(|link| link.packets > 0).collect();
        links.sort_by_key(|link| std::cmp::Reverse(link.bytes));
        let rows = links.iter().take(SHOWN).map(|link| {
            let name = format!("{} -> {}", link.from, link.to);
            vec![
                name,
                link.packets.to_string(),
                units::size(link.bytes),
                units::time(link.paused_ns),
            ]
        });
        match links.is_empty() {
            true => Ok(()),
            false => write!(
                f,
                "\n{}",
                report::table(1, &["busiest links", "packets", "bytes", "paused"], rows)
            ),
        }
    }
}
