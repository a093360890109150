//! The nodes of one thread, the wires between them, and their time.

use std::io;

use xorfabric_proto::ip_table::IpTable;
use xorfabric_proto::table::{Common, Tables};
use xorfabric_proto::wire::coding::MAX_OVERHEAD;
use xorfabric_proto::wire::ethernet::TAG_LEN;
use xorfabric_proto::wire::own;
use xorfabric_proto::{HostId, NodeId, PortId, RouterId, Time};

use super::arrivals::Arrivals;
use super::capture::Tap;
use super::deadlines::Deadlines;
use super::feed::Publishers;
use super::series::Sampler;
use crate::counters::Counters;
use crate::node::{
    Collector, Decoder, Encoder, Env, HOST_PORT, IpRouter, Journal, Label, Logic, Mechanisms, Node,
    Pick, Port, Router,
};
use crate::pool::{Batch, Pool};
use crate::port::Intake;

/// The bytes of address space for the frames of a standalone router. Only the part that is used becomes memory.
pub(super) const POOL_BYTES: usize = 4 << 30;
/// The number of frames for each port that packets from outside may not take, so that nodes can always pause,
/// acknowledge and receive.
const RESERVE_PER_PORT: usize = 64;
/// The number of other routers' ports for which a standalone router keeps separate INT statistics.
const COLLECTED_PORTS: usize = 256;

/// The fewest notes or reports that a simulation sends in one batch.
const FEED_BATCH: usize = 1024;

/// A node and one of its ports.
pub type Place = (NodeId, PortId);

/// Returns the bytes of room for all that a host's frame gains on its way, and for one more hop of any other frame.
fn headroom(common: &Common) -> usize {
    common.fabric_mtu - common.host_mtu + TAG_LEN + MAX_OVERHEAD
}

/// Returns the bytes of memory that each frame takes in a fabric, however short the frame is.
pub fn frame_memory(common: &Common) -> usize {
    Pool::slot_size(headroom(common), common.max_frame())
}

/// A port of a node, by the node's position in its shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct End {
    node: u32,
    port: PortId,
}

/// Where the frames of a port go.
#[derive(Clone, Copy)]
enum Wire {
    /// To another node, in memory.
    Inside(End),
    /// To the engine, by the I/O port with this index.
    Outside(u32),
}

/// Frames that have reached an I/O port.
pub(super) struct Output {
    pub(super) io_port: usize,
    pub(super) frames: Batch,
}

/// The nodes of one thread, the links between them, and their pending events.
pub struct Shard {
    pub(super) env: Env,
    pub(super) common: Common,
    pub(super) nodes: Vec<Node>,
    /// The name of each node, in order: routers, then adapters.
    pub(super) ids: Vec<NodeId>,
    /// The number of I/O ports, from the first on, that lead out of the fabric.
    pub(super) outer_io_ports: usize,
    pub(super) taps: Vec<(End, Tap)>,
    pub(super) publishers: Publishers,
    pub(super) sampler: Sampler,
    first_adapter: u32,
    wires: Vec<Vec<Wire>>,
    io_ports: Vec<End>,
    arrivals: Arrivals<(Wire, Batch)>,
    deadlines: Deadlines,
    reserve: usize,
}

impl Shard {
    /// Builds the nodes of verified `tables` that a `thread` runs, or all nodes if it is `None`. The first I/O ports
    /// are the hosts', in order, and `router_io_ports` follow. All other ports are joined in memory.
    pub fn new(
        tables: &Tables,
        mechanisms: &Mechanisms,
        thread: Option<usize>,
        router_io_ports: &[Place],
        label: Label,
    ) -> io::Result<Self> {
        let common = &tables.common;
        let is_ours = |id| thread.is_none_or(|thread| tables.thread_of(id) == thread);
        let own: Vec<_> = tables.nodes().filter(|&(id, _)| is_ours(id)).collect();
        let ids: Vec<_> = own.iter().map(|&(id, _)| id).collect();
        let build = |id: &NodeId| match id.router() {
            Some(id) => mechanisms.router(common, id, &tables.routers[id.index()]).map(Node::from),
            None => mechanisms
                .adapter(common, HostId::new(id.position(0)), &tables.adapters[id.position(0)])
                .map(Node::from),
        };
        let nodes = ids.iter().map(build).collect::<Result<_, _>>().map_err(io::Error::other)?;

        let end = |id, port| Some(End { node: ids.binary_search(&id).ok()? as u32, port });
        let mut wires: Vec<Vec<_>> = (own.iter())
            .map(|(_, ports)| ports.iter().map(|p| end(p.peer, p.peer_port).map(Wire::Inside)))
            .map(Iterator::collect)
            .collect();
        let hosts = ids.iter().filter(|id| id.host().is_some()).map(|&id| (id, HOST_PORT));
        let io_ports = hosts.chain(router_io_ports.iter().copied()).map(|(id, port)| end(id, port));
        let mismatch = || io::Error::other("the sockets do not match the links in the tables");
        let io_ports: Vec<_> = io_ports.collect::<Option<_>>().ok_or_else(mismatch)?;
        for (number, io_port) in (0..).zip(&io_ports) {
            let ports = &mut wires[io_port.node as usize];
            ports.resize(ports.len().max(io_port.port.index() + 1), None);
            ports[io_port.port.index()] = Some(Wire::Outside(number));
        }
        let wires = wires.into_iter().map(|ports| ports.into_iter().collect());
        let wires = wires.collect::<Option<_>>().ok_or_else(mismatch)?;

        let stamping = tables.routers.iter().filter(|_| common.int_md().is_some());
        let collector = Collector::new(stamping.map(|router| router.ports.len()).sum());
        let pool = Pool::growing(headroom(common), common.max_frame())?;
        let env = Env::new(pool, collector, label);
        if thread.is_none() {
            env.pool.prefer_huge_pages();
        }
        let outer_io_ports = io_ports.len() - router_io_ports.len();
        let links = own.iter().flat_map(|(_, ports)| *ports).map(|port| port.link);
        let mut crossings: Vec<_> =
            links.map(|link| link.longest_crossing(common.max_frame())).collect();
        crossings.sort();
        let arrivals =
            Arrivals::new(crossings.get(crossings.len() / 2).copied().unwrap_or_default());
        let mut shard =
            Self { ids, outer_io_ports, arrivals, ..Self::of(env, common, nodes, wires, io_ports) };
        shard.start_links(tables);
        Ok(shard)
    }

    /// Starts the nodes' timers, and tells them of the faults that are there from the start.
    fn start_links(&mut self, tables: &Tables) {
        let conditions = tables.first_conditions();
        for (link, ports) in tables.links() {
            for (id, port) in link.ends().into_iter().zip(ports) {
                self.with_port((id, port), |port, env| {
                    port.set_condition(env, conditions.of(link), true);
                    port.set_storm(conditions.storms(id, link));
                });
            }
        }
    }

    /// Does `work` on a node between two events, if the node is in this shard.
    pub(super) fn with_node(&mut self, id: NodeId, work: impl FnOnce(&mut Node, &mut Env)) {
        if let Ok(node) = self.ids.binary_search(&id) {
            work(&mut self.nodes[node], &mut self.env);
            self.follow_up(node);
        }
    }

    pub(super) fn with_each_node(&mut self, mut work: impl FnMut(&mut Node, &mut Env)) {
        (0..self.ids.len()).for_each(|index| self.with_node(self.ids[index], &mut work));
    }

    pub(super) fn with_router(&mut self, id: RouterId, work: impl FnOnce(&mut Router, &mut Env)) {
        self.with_node(id.into(), |node, env| {
            if let Node::Router(router) = node {
                work(router, env);
            }
        });
    }

    /// Does `work` on a port between two events, if its node is in this shard. The work may change the port's health.
    pub(super) fn with_port(
        &mut self,
        (id, port): (NodeId, PortId),
        work: impl FnOnce(&mut Port, &mut Env),
    ) {
        self.with_node(id, |node, env| node.change_port(env, port, work));
    }

    /// Puts the frames that `node` has sent on their links, and updates the node's deadline.
    #[inline(always)]
    fn follow_up(&mut self, node: usize) {
        for departure in self.env.departures.drain(..) {
            let wire = self.wires[node][departure.port.index()];
            self.arrivals.push(departure.arrives, (wire, departure.frames));
        }
        self.deadlines.set(self.env.now, node, self.nodes[node].deadline());
        if let Some(journal) = &mut self.env.journal {
            journal.sign(self.ids[node], self.env.origin);
        }
    }

    /// Returns a journal of the packets that `pick` chooses.
    pub(super) fn journal(&self, pick: Pick) -> Journal {
        Journal::new(pick, &self.common, self.io_ports.len() > self.outer_io_ports)
    }

    /// Returns all ports in the order of their places.
    pub(super) fn ports(&self) -> impl Iterator<Item = (Place, &Port)> {
        self.ids.iter().zip(&self.nodes).flat_map(|(&id, node)| {
            node.ports()
                .iter()
                .enumerate()
                .map(move |(index, port)| ((id, PortId::new(index)), port))
        })
    }

    /// Returns the port at `place`, if its node is in this shard.
    pub(super) fn port(&self, place: Place) -> Option<&Port> {
        self.nodes[self.end(place)?.node as usize].ports().get(place.1.index())
    }

    /// Returns the encoder and the decoder at a router's port, if the fabric codes.
    pub(super) fn coder(&self, place: Place) -> Option<(&Encoder, &Decoder)> {
        match &self.nodes[self.end(place)?.node as usize] {
            Node::Router(router) => router.coder(place.1),
            _ => None,
        }
    }

    /// Stops writing and checking the payloads of flows, unless a mechanism computes with them. Call it before any
    /// traffic, and only if no frame leaves this process or is captured.
    pub fn omit_payloads(&mut self) {
        self.env.has_payloads = self.common.coding.is_some() || self.common.repair.is_some();
    }

    /// Returns the time on the shard's clock.
    #[inline]
    pub fn now(&self) -> Time {
        self.env.now
    }

    /// Returns the shard's totals.
    #[inline]
    pub fn counters(&self) -> &Counters {
        &self.env.counters
    }

    /// Returns whether a link state has changed since the last [`Request::Status`](super::Request::Status).
    #[inline]
    pub fn has_link_change(&self) -> bool {
        self.env.link_changed_at != Time::NEVER
    }

    /// Returns whether the shard has no unfinished flow, and holds no frame but hellos, pauses and credits.
    pub fn is_empty(&self) -> bool {
        let (pool, mut messages) = (&self.env.pool, 0);
        let frames = || self.arrivals.iter().flat_map(|(_, frames)| frames.iter(pool));
        self.env.unfinished == 0
            && pool.in_use() <= self.arrivals.len()
            && frames().inspect(|_| messages += 1).all(own::is_for_next_node)
            && messages == pool.in_use()
    }

    /// Returns the IP bytes in the queue of `host`'s adapter for packets of this `class` that go `to` a node, and the
    /// most that the queue takes. The shard must have all nodes.
    pub fn host_backlog(&self, host: HostId, to: Option<NodeId>, class: u8) -> (u64, u64) {
        let queued = match self.nodes.get(self.first_adapter as usize + host.index()) {
            Some(Node::Adapter(adapter)) => adapter.backlog(to, class),
            _ => 0,
        };
        (queued, self.common.adapter_buffer.get())
    }

    /// Returns whether the link at `io_port` has yet to open, and so carries no packet.
    pub(super) fn is_closed(&self, io_port: usize) -> bool {
        let End { node, port } = self.io_ports[io_port];
        self.nodes[node as usize].ports().get(port.index()).is_some_and(Port::is_closed)
    }

    /// Returns the index of the I/O port at `place`, if that port is in this shard and has one.
    pub(super) fn io_port_at(&self, place: Place) -> Option<usize> {
        let end = self.end(place)?;
        self.io_ports.iter().position(|&io_port| io_port == end)
    }

    /// Returns a shard of one standalone router with a verified `table`. Each of the router's ports is an I/O port.
    pub(super) fn standalone(table: &IpTable, pool: Pool) -> Self {
        let has_sink = table.ports.iter().any(|port| port.int.sink);
        let collector = Collector::new(if has_sink { COLLECTED_PORTS } else { 0 });
        let ports = 0..table.ports.len();
        Self::of(
            Env::new(pool, collector, |_| None),
            &table.common,
            vec![IpRouter::new(table).into()],
            vec![ports.clone().map(|port| Wire::Outside(port as u32)).collect()],
            ports.map(|port| End { node: 0, port: PortId::new(port) }).collect(),
        )
    }

    fn of(
        env: Env,
        common: &Common,
        nodes: Vec<Node>,
        wires: Vec<Vec<Wire>>,
        io_ports: Vec<End>,
    ) -> Self {
        let ports: usize = wires.iter().map(Vec::len).sum();
        Self {
            reserve: (ports * RESERVE_PER_PORT).min(env.pool.available() / 4),
            env,
            common: common.clone(),
            deadlines: Deadlines::new(nodes.len()),
            first_adapter: nodes.partition_point(|node| !matches!(node, Node::Adapter(_))) as u32,
            nodes,
            ids: Vec::new(),
            outer_io_ports: io_ports.len(),
            taps: Vec::new(),
            publishers: Publishers::default(),
            sampler: Sampler::default(),
            wires,
            io_ports,
            arrivals: Arrivals::new(Time::LONGEST),
        }
    }

    /// Returns the [`End`] of a node's port, if the node is in this shard.
    pub(super) fn end(&self, (node, port): Place) -> Option<End> {
        Some(End { node: self.ids.binary_search(&node).ok()? as u32, port })
    }

    /// Returns when the next event is due.
    #[inline]
    pub fn next_event(&self) -> Time {
        self.arrivals.next_time().min(self.deadlines.earliest().0)
    }

    /// Returns an intake that gathers frames for [`Self::inject`] at `io_port`.
    #[inline]
    pub(super) fn intake(&mut self, io_port: usize) -> Intake<'_> {
        let reserve = if io_port < self.outer_io_ports { self.reserve } else { 0 };
        let Env { pool, counters, .. } = &mut self.env;
        Intake::new(pool, &mut counters.drops, self.common.max_frame(), reserve)
    }

    /// Lets `frames` in by `io_port` `at` this time, or at once if the time has passed.
    #[inline]
    pub(super) fn inject(&mut self, at: Time, io_port: usize, frames: Batch) {
        self.arrivals.push(at.max(self.env.now), (Wire::Inside(self.io_ports[io_port]), frames));
    }

    /// Lets in one frame of `len` bytes now, which `write` fills in.
    #[inline]
    pub fn inject_one(&mut self, io_port: usize, len: usize, write: impl FnOnce(&mut [u8])) {
        let mut intake = self.intake(io_port);
        intake.write(len, write);
        if let Some(frames) = intake.finish() {
            self.inject(Time::ZERO, io_port, frames);
        }
    }

    /// Lets any `frame` arrive now at the port of a node.
    #[cfg(feature = "fuzzing")]
    pub fn intrude(&mut self, (node, port): Place, frame: &[u8]) {
        let mut intake = self.intake(0);
        intake.copy(frame);
        if let Some(frames) = intake.finish() {
            self.with_node(node, |node, env| node.on_frames(env, port, frames));
        }
    }

    /// Makes a standalone router keep its frames for `io_port` `until` this time. Returns `false`, and does nothing,
    /// for any other node.
    pub(super) fn hold(&mut self, io_port: usize, until: Time) -> bool {
        let End { node, port } = self.io_ports[io_port];
        let Node::IpRouter(router) = &mut self.nodes[node as usize] else { return false };
        router.hold(port, until.max(self.env.now));
        self.deadlines.set(self.env.now, node as usize, router.deadline());
        true
    }

    /// Keeps a router's packets for `io_port` in its queues while the socket there `is_full`. Returns `false` if the
    /// router shares its process with other routers, and so has only sockets that always have room.
    pub(super) fn set_full(&mut self, io_port: usize, is_full: bool) -> bool {
        if !self.common.is_multi_process() {
            return self.hold(io_port, if is_full { Time::NEVER } else { Time::ZERO });
        }
        let End { node, port } = self.io_ports[io_port];
        let place = match &self.nodes[node as usize] {
            Node::Adapter(adapter) => adapter.ports()[0].peer,
            _ => (self.ids[node as usize], port),
        };
        self.with_port(place, |port, _| port.hold(is_full));
        true
    }

    /// Runs until frames reach an I/O port, and returns them. Returns `None` at `horizon`, which must be finite. At one
    /// instant, all frames arrive before any node decides what to send.
    #[inline]
    pub(super) fn advance(&mut self, horizon: Time) -> Option<Output> {
        self.advance_to(|_| horizon)
    }

    /// Runs in virtual time until `stop`, which must be finite. The run ends early after the instant of a link-state
    /// change, a flow event or a sample. Calls `receive` with the time, the I/O port and the bytes of each frame that
    /// leaves. Returns whether flow events were published.
    pub fn run_until(&mut self, stop: Time, receive: &mut dyn FnMut(Time, usize, &[u8])) -> bool {
        let stop = stop.min(self.sampler.due);
        while let Some(Output { io_port, mut frames }) =
            self.advance_to(|env| stop.min(env.interrupt_at))
        {
            while let Some(frame) = frames.pop(&self.env.pool) {
                receive(self.env.now, io_port, self.env.pool.bytes(&frame));
                self.env.pool.free(frame);
            }
        }
        self.publishers.publish(&mut self.env, FEED_BATCH);
        self.end_step()
    }

    /// Takes the sample that is due, if any, and publishes the flow events. Returns whether there were such events.
    #[inline]
    pub(super) fn end_step(&mut self) -> bool {
        if self.sampler.due <= self.env.now {
            self.sampler.sample(&mut self.nodes, &self.env);
        }
        self.publishers.publish_flow_events(&mut self.env)
    }

    #[inline(always)]
    fn advance_to(&mut self, horizon: impl Fn(&Env) -> Time) -> Option<Output> {
        loop {
            let horizon = horizon(&self.env);
            let (arrival, (deadline, waiting)) =
                (self.arrivals.next_time(), self.deadlines.earliest());
            self.env.now = arrival.min(deadline).min(horizon).max(self.env.now);
            let node = if arrival <= self.env.now {
                // Routers read only headers.
                let foresee = |(wire, frames): &(Wire, Batch)| {
                    let is_for_router =
                        matches!(wire, Wire::Inside(end) if end.node < self.first_adapter);
                    frames.prefetch(&self.env.pool, !is_for_router && self.env.has_payloads);
                };
                match self.arrivals.pop(foresee)? {
                    (Wire::Outside(io_port), frames) => {
                        return Some(Output { io_port: io_port as usize, frames });
                    }
                    (Wire::Inside(end), frames) => self.hand_over(end, frames),
                }
            } else if deadline <= self.env.now {
                self.nodes[waiting].poll(&mut self.env);
                waiting
            } else {
                return None;
            };
            self.follow_up(node);
        }
    }

    #[inline]
    fn hand_over(&mut self, end: End, frames: Batch) -> usize {
        for (_, tap) in self.taps.iter_mut().filter(|(tapped, _)| *tapped == end) {
            frames.iter(&self.env.pool).for_each(|frame| tap.observe(self.env.now, frame));
        }
        self.nodes[end.node as usize].on_frames(&mut self.env, end.port, frames);
        end.node as usize
    }
}
