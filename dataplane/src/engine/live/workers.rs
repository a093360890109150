//! Shards on the threads of this process.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::hello::RouterIdentity;
use xorfabric_proto::{HostId, NodeId, PortId, RouterId, Time};

use super::bell::Bell;
use super::clock::{Clock, ENGINE_LAG};
use super::io_port::{IoPort, PeerKind};
use super::lockstep::{CROSS_THREAD_WINDOW, CrossThreadLink, Worker};
use super::poller::Poller;
use super::relay::Relay;
use super::sleep::{cores_of, doorbell};
use super::threads::Threads;
use crate::engine::neighbors::KnownRouters;
use crate::engine::request::{Request, Response};
use crate::engine::shard::Shard;
use crate::engine::shards::Shards;
use crate::engine::timing::{machine_instant, machine_time};
use crate::node::{Label, Mechanisms};
use crate::port::{Pipe, Socket};

/// What the threads of a live engine are started with, besides their tables and sockets.
pub struct WorkerOptions<'a> {
    /// The mechanisms that the tables name.
    pub mechanisms: &'a Mechanisms,
    /// The function that labels packets for the [`Accounting`](crate::Accounting).
    pub label: Label,
    /// The core of each thread in turn, or all cores of an agent's one thread. With none, the scheduler decides.
    pub cores: &'a [usize],
    /// The bell that is rung when a link state changes.
    pub bell: Bell,
}

/// The sockets of a whole fabric.
pub struct Sockets {
    /// For each host in order, a socket on the router's end of its link.
    pub hosts: Vec<Socket>,
    /// Sockets for both ends of links between routers. A link without them is joined in memory.
    pub routers: Vec<(RouterId, PortId, Socket)>,
}

/// Threads that each forward for one shard. Dropping them stops them, and closes their sockets.
pub struct Workers {
    threads: Threads,
    tables: Arc<Tables>,
    clock: Clock,
}

/// One thread's sockets.
#[derive(Default)]
struct Share {
    io_ports: Vec<IoPort>,
    /// The router ports of the sockets that do not lead to hosts.
    router_ports: Vec<(NodeId, PortId)>,
}

/// Returns each thread's sockets: the hosts', then those to other threads, then the rest. Returns `None` if the sockets
/// do not match the tables.
fn share_out(
    tables: &Tables,
    hosts: Vec<Socket>,
    routers: Vec<(RouterId, PortId, Socket)>,
) -> Option<Vec<Share>> {
    let mut shares: Vec<_> = (0..tables.thread_count()).map(|_| Share::default()).collect();
    (hosts.len() == tables.adapters.len()).then_some(())?;
    for (host, socket) in hosts.into_iter().enumerate() {
        let thread = tables.thread_of(HostId::new(host).into());
        shares[thread].io_ports.push(IoPort::new(socket, PeerKind::Outside));
    }

    let with_far_end = |(router, port, socket): (RouterId, PortId, _)| {
        let table = tables.routers.get(router.index())?.ports.get(port.index())?;
        let is_inner = tables.thread_of(router.into()) == tables.thread_of(table.peer);
        Some((is_inner, (router.into(), port), (table.peer, table.peer_port), socket))
    };
    let mut ends = routers.into_iter().map(with_far_end).collect::<Option<Vec<_>>>()?;
    ends.sort_by_key(|end| end.0);
    let mut numbers = HashMap::<(NodeId, _), _>::new();
    for &(_, near, ..) in &ends {
        let share = &mut shares[tables.thread_of(near.0)];
        numbers.insert(near, share.io_ports.len() + share.router_ports.len());
        share.router_ports.push(near);
    }
    let mut cross_links = HashMap::new();
    for (is_inner, near, far, socket) in ends {
        let far = match (*numbers.get(&far)?, cross_links.remove(&near)) {
            (number, _) if is_inner => PeerKind::Here(number),
            (_, Some(cross_link)) => PeerKind::Thread(cross_link),
            (_, None) => {
                let [ours, theirs] = CrossThreadLink::pair();
                cross_links.insert(far, theirs);
                PeerKind::Thread(ours)
            }
        };
        shares[tables.thread_of(near.0)].io_ports.push(IoPort::new(socket, far));
    }
    Some(shares)
}

/// Adds a pipe for each link between two threads that has no sockets among the `routers`'.
fn add_pipes(tables: &Tables, routers: &mut Vec<(RouterId, PortId, Socket)>) -> io::Result<()> {
    let wired: HashSet<_> = routers.iter().map(|&(router, port, _)| (router, port)).collect();
    for (link, ports) in tables.links() {
        let [near, far] = link.ends();
        if let Some((a, b)) = near.router().zip(far.router())
            && tables.thread_of(near) != tables.thread_of(far)
            && !wired.contains(&(a, ports[0]))
        {
            let [ours, theirs] =
                Pipe::pair([2 * CROSS_THREAD_WINDOW; 2])?.map(|end| Socket(end.into()));
            routers.extend([(a, ports[0], ours), (b, ports[1], theirs)]);
        }
    }
    Ok(())
}

fn mismatch() -> io::Error {
    io::Error::other("the sockets do not match the links in the tables")
}

impl Workers {
    /// Starts all routers of these verified `tables`.
    pub fn start(
        tables: Arc<Tables>,
        mut sockets: Sockets,
        options: WorkerOptions,
    ) -> io::Result<Self> {
        let crosses_sockets = !sockets.routers.is_empty();
        add_pipes(&tables, &mut sockets.routers)?;
        let shares = share_out(&tables, sockets.hosts, sockets.routers).ok_or_else(mismatch)?;
        let count = shares.len();
        let clock = Clock::start();
        let mut threads = Threads::default();
        for (thread, (share, worker)) in shares.into_iter().zip(Worker::all(count)).enumerate() {
            let mut shard = Shard::new(
                &tables,
                options.mechanisms,
                thread,
                &share.router_ports,
                options.label,
            )?;
            shard.crosses_sockets = crosses_sockets;
            let core = options.cores.iter().copied().cycle().nth(thread);
            let (worker, doorbell) = (Some(worker).filter(|_| count > 1), doorbell()?);
            let poller = Poller::new(shard, share.io_ports, clock.clone(), worker, &doorbell)?;
            threads.add(core.as_slice(), doorbell, poller.reporting_to(options.bell.clone()))?;
        }
        Ok(Self { threads, tables, clock })
    }

    /// Starts the one router with this `identity` and its hosts' adapters, as an agent of a multi-process fabric. The
    /// agent has one of the `sockets` for each port, and deals those out to so many threads, which never sleep if it
    /// `is_busy`. Its links stay closed until [`Request::Meet`].
    pub fn start_agent(
        tables: Arc<Tables>,
        identity: RouterIdentity,
        mut sockets: Vec<Socket>,
        (count, is_busy): (usize, bool),
        options: WorkerOptions,
    ) -> io::Result<Self> {
        let count = count.min(sockets.len()).max(1);
        let start_relay = |thread| {
            let own = sockets.iter_mut().skip(thread - 1).step_by(count);
            Relay::start(
                own,
                tables.common.max_frame(),
                cores_of(options.cores, thread, count),
                is_busy,
            )
        };
        let relays = (1..count).map(start_relay).collect::<io::Result<_>>()?;
        let router = identity.router;
        let is_split = tables.common.is_multi_process()
            && tables.routers.iter().enumerate().all(|(index, table)| table.thread == index);
        let table = tables
            .routers
            .get(router.index())
            .filter(|table| is_split && table.ports.len() == sockets.len());
        // A shard's I/O ports are its hosts' in order, and then the router ports that it is given.
        let mut ends: Vec<_> =
            table.ok_or_else(mismatch)?.ports.iter().zip(0..).zip(sockets).collect();
        ends.sort_by_key(|((port, _), _)| (port.peer.router().is_some(), port.peer));
        let to_routers = ends.iter().filter(|((port, _), _)| port.peer.router().is_some());
        let places: Vec<_> =
            to_routers.map(|&((_, index), _)| (router.into(), PortId::new(index))).collect();
        let io_ports =
            ends.into_iter().map(|(_, socket)| IoPort::new(socket, PeerKind::Outside)).collect();

        let mut shard =
            Shard::new(&tables, options.mechanisms, router.index(), &places, options.label)?;
        let now = machine_time(Instant::now());
        shard.env.now = now;
        shard.env.origin = now;
        shard.env.window = now..Time::NEVER;
        let known_routers = KnownRouters::new(&mut shard, &tables, identity);
        let clock = Clock::of_machine();
        let mut threads = Threads::default();
        let doorbell = doorbell()?;
        let poller = Poller::new(shard, io_ports, clock.clone(), None, &doorbell)?;
        let poller = poller.for_agent(known_routers, is_busy, relays).reporting_to(options.bell);
        threads.add(cores_of(options.cores, 0, count), doorbell, poller)?;
        Ok(Self { threads, tables, clock })
    }
}

impl Shards for Workers {
    fn count(&self) -> usize {
        self.threads.len()
    }

    fn shard_of(&self, node: NodeId) -> usize {
        if self.count() == 1 { 0 } else { self.tables.thread_of(node) }
    }

    fn ask(&mut self, request: &mut dyn FnMut(usize) -> Option<Request>) -> Vec<(usize, Response)> {
        let send = |thread| {
            let request = request(thread)?;
            Some((thread, self.threads.send(thread, |poller| poller.serve(request))))
        };
        let pending: Vec<_> = (0..self.threads.len()).filter_map(send).collect();
        pending
            .into_iter()
            .filter_map(|(thread, response)| Some((thread, response.recv().ok()?)))
            .collect()
    }

    fn clock_at(&self, machine_time: Time) -> Option<Time> {
        Some(self.clock.fabric(self.clock.wall_at(machine_instant(machine_time))))
    }

    /// Returns the longest handover. It allows for the fault manager's clock being that of the thread furthest ahead.
    fn handover(&self) -> Time {
        (ENGINE_LAG.step + ENGINE_LAG.thread_lead) * 2
    }

    fn is_alive(&self) -> bool {
        self.threads.are_alive()
    }
}
