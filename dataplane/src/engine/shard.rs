//! The nodes of one thread, the wires between them, and their time.

use std::io;

use xorfabric_proto::ip_table::IpTable;
use xorfabric_proto::table::{Common, PortTable, Tables};
use xorfabric_proto::wire::coding::MAX_OVERHEAD;
use xorfabric_proto::wire::ethernet::TAG_LEN;
use xorfabric_proto::wire::own;
use xorfabric_proto::{HostId, NodeId, PortId, RouterId, Time};

use super::capture::Tap;
use super::deadlines::Deadlines;
use super::feed::Publishers;
use super::inbox::{Arrival, Due, Inbox};
use super::mail::Mail;
use super::sampler::Sampler;
use super::timed::TimedQueue;
use super::wires::{End, Lookahead, Output, Wire};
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

const FIRST_OUTPUTS: usize = 8192;

/// A node and one of its ports.
pub type Place = (NodeId, PortId);

/// Returns the bytes of room for all that a host's frame gains on its way, and for one more hop of any other frame.
fn headroom(common: &Common) -> usize {
    common.fabric_mtu - common.host_mtu + TAG_LEN + MAX_OVERHEAD
}

/// Returns the headroom of a fabric whose frames are hollow, and so never coded.
fn hollow_headroom(common: &Common) -> usize {
    headroom(common) - MAX_OVERHEAD
}

/// Returns the bytes of memory that each frame on a link takes. That depends only on whether it `has_payload`.
pub fn frame_memory(common: &Common, has_payload: bool) -> usize {
    let full = Pool::slot_size(headroom(common), common.max_frame());
    let slot = if has_payload { full } else { full.min(Pool::small_size(hollow_headroom(common))) };
    // Lists grow by doubling.
    slot + Pool::RECORD + 2 * size_of::<Arrival>()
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
    /// Whether frames pass through the kernel from one router to another.
    pub(super) crosses_sockets: bool,
    pub(super) taps: Vec<(End, Tap)>,
    pub(super) publishers: Publishers,
    pub(super) samplers: Vec<Sampler>,
    pub(super) first_adapter: usize,
    pub(super) wires: Vec<Vec<Wire>>,
    io_ports: Vec<End>,
    /// For each node, the frames on their way to it, when its next event is due, and how far it can run ahead.
    pub(super) inboxes: Vec<Inbox>,
    pub(super) deadlines: Deadlines,
    pub(super) lookaheads: Vec<Lookahead>,
    /// The number of batches in all inboxes.
    pub(super) in_inboxes: usize,
    pub(super) due: Due,
    /// The frames on their way to I/O ports, and in a simulation those that are there.
    pub(super) outputs: TimedQueue<Output>,
    pub(super) received: Vec<(Time, Output)>,
    /// The frames for each other shard of a simulation, and the least delay of the links that lead there.
    pub(super) outboxes: Vec<Mail>,
    pub(super) mail_delay: Time,
    reserve: usize,
}

impl Shard {
    /// Builds the nodes of verified `tables` that a live `thread` runs. The first I/O ports are the hosts', in order,
    /// and `router_io_ports` follow. All other ports are joined in memory.
    pub fn new(
        tables: &Tables,
        mechanisms: &Mechanisms,
        thread: usize,
        router_io_ports: &[Place],
        label: Label,
    ) -> io::Result<Self> {
        let is_ours = |id| tables.thread_of(id) == thread;
        Self::build(tables, mechanisms, label, is_ours, router_io_ports, |_, _| None)
    }

    /// Builds the shard with the number `own` of a simulation. `shards` has the nodes of each shard, in order. The I/O
    /// ports are the hosts', in order.
    pub fn simulated(
        tables: &Tables,
        mechanisms: &Mechanisms,
        label: Label,
        shards: &[Vec<NodeId>],
        own: usize,
    ) -> io::Result<Self> {
        let is_ours = |id| shards[own].binary_search(&id).is_ok();
        let remote = |id, port| {
            let place = |nodes: &Vec<NodeId>| nodes.binary_search(&id).ok();
            let (shard, node) =
                (0..).zip(shards).find_map(|(shard, all)| Some((shard, place(all)?)))?;
            Some(Wire::Remote(shard, End { node: node as u32, port }))
        };
        let mut shard = Self::build(tables, mechanisms, label, is_ours, &[], remote)?;
        shard.outboxes.resize_with(shards.len(), Mail::default);
        shard.env.pool.prefer_huge_pages();
        Ok(shard)
    }

    fn build(
        tables: &Tables,
        mechanisms: &Mechanisms,
        label: Label,
        is_ours: impl Fn(NodeId) -> bool,
        router_io_ports: &[Place],
        remote: impl Fn(NodeId, PortId) -> Option<Wire>,
    ) -> io::Result<Self> {
        let common = &tables.common;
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
        let wire = |port: &PortTable| {
            let inside = end(port.peer, port.peer_port).map(Wire::Inside);
            inside.or_else(|| remote(port.peer, port.peer_port))
        };
        let mut wires: Vec<Vec<_>> =
            own.iter().map(|(_, ports)| ports.iter().map(wire).collect()).collect();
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

        let outer_io_ports = io_ports.len() - router_io_ports.len();
        let mut shard = Self {
            ids,
            outer_io_ports,
            crosses_sockets: !router_io_ports.is_empty(),
            ..Self::of(env, common, nodes, wires, io_ports)
        };
        shard.start_links(tables);
        shard.find_lookaheads();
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
            self.samplers[node].catch_up(&mut self.nodes[node], self.env.now);
            work(&mut self.nodes[node], &mut self.env);
            self.follow_up(node, self.nodes[node].deadline());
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

    /// Returns a journal of the packets that `pick` chooses.
    pub(super) fn journal(&self, pick: Pick) -> Journal {
        Journal::new(pick, &self.common, self.crosses_sockets)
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

    /// Stops storing, writing and checking the payloads of flows. Call it before any traffic, and only if nothing reads
    /// them: no coding, repair, capture or real host.
    pub fn omit_payloads(&mut self) {
        self.env.has_payloads = false;
        self.env.pool.allow_hollow(hollow_headroom(&self.common));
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
        let mut messages = 0;
        self.env.unfinished == 0
            && self.env.pool.in_use() <= self.in_inboxes + self.outputs.len()
            && self.frames_on_links().inspect(|_| messages += 1).all(own::is_for_next_node)
            && messages == self.env.pool.in_use()
    }

    /// Returns the bytes of all frames on their way to a node or an I/O port, in no order.
    pub(super) fn frames_on_links(&self) -> impl Iterator<Item = &[u8]> {
        let outputs = self.outputs.iter().map(|output| &output.frames);
        let batches = self.inboxes.iter().flat_map(Inbox::iter).chain(outputs);
        batches.flat_map(|frames| frames.iter(&self.env.pool))
    }

    /// Returns the IP bytes in the queue of `host`'s adapter for packets of this `class` that go `to` a node, and the
    /// most that the queue takes. The shard must have all nodes.
    pub fn host_backlog(&self, host: HostId, to: Option<NodeId>, class: u8) -> (u64, u64) {
        let queued = match self.nodes.get(self.first_adapter + host.index()) {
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
    pub(super) fn standalone(table: &IpTable, thread: usize, pool: Pool) -> Self {
        let has_sink = table.ports.iter().any(|port| port.int.sink);
        let collector = Collector::new(if has_sink { COLLECTED_PORTS } else { 0 });
        let ports = 0..table.ports.len();
        Self::of(
            Env::new(pool, collector, |_| None),
            &table.common,
            vec![IpRouter::new(table, thread).into()],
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
            first_adapter: nodes.partition_point(|node| !matches!(node, Node::Adapter(_))),
            samplers: nodes.iter().map(|_| Sampler::NONE).collect(),
            inboxes: nodes.iter().map(|_| Inbox::new()).collect(),
            lookaheads: Vec::new(),
            in_inboxes: 0,
            due: Due::default(),
            nodes,
            ids: Vec::new(),
            outer_io_ports: io_ports.len(),
            crosses_sockets: false,
            taps: Vec::new(),
            publishers: Publishers::default(),

            wires,
            io_ports,
            outputs: TimedQueue::with_capacity(FIRST_OUTPUTS),
            received: Vec::new(),
            outboxes: Vec::new(),
            mail_delay: Time::NEVER,
        }
    }

    /// Returns the [`End`] of a node's port, if the node is in this shard.
    pub(super) fn end(&self, (node, port): Place) -> Option<End> {
        Some(End { node: self.ids.binary_search(&node).ok()? as u32, port })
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
        self.send_to(self.io_ports[io_port], at.max(self.env.now), frames);
    }

    /// Lets in one frame of `len` bytes `at` this time, or at once if that has passed. `write` fills the frame in, and
    /// must keep to the first `written` bytes.
    #[inline]
    pub fn inject_one(
        &mut self,
        at: Time,
        io_port: usize,
        [len, written]: [usize; 2],
        write: impl FnOnce(&mut [u8]),
    ) {
        let mut intake = self.intake(io_port);
        intake.write_headers(len, written, write);
        if let Some(frames) = intake.finish() {
            self.inject(at, io_port, frames);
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

    /// Returns the shard's standalone router, if it has one. To give that any work, use [`Self::with_ip_router`].
    #[inline]
    pub(super) fn ip_router_mut(&mut self) -> Option<&mut IpRouter> {
        if let [Node::IpRouter(router)] = &mut self.nodes[..] { Some(router) } else { None }
    }

    /// Does `work` on the shard's standalone router between two events. Returns whether it has one.
    #[inline]
    pub(super) fn with_ip_router(&mut self, work: impl FnOnce(&mut IpRouter, &mut Env)) -> bool {
        let [Node::IpRouter(router)] = &mut self.nodes[..] else { return false };
        work(router, &mut self.env);
        let deadline = router.deadline();
        self.follow_up(0, deadline);
        true
    }

    /// Makes a standalone router keep its packets for `io_port` `until` this time, which ends any earlier hold. Returns
    /// `false`, and does nothing, for any other node.
    pub(super) fn hold(&mut self, io_port: usize, until: Time) -> bool {
        self.with_ip_router(|router, _| router.hold(PortId::new(io_port), until))
    }

    /// Keeps the link at `io_port` of a standalone router busy at least `until` this time.
    pub(super) fn delay(&mut self, io_port: usize, until: Time) {
        self.with_ip_router(|router, _| router.delay(PortId::new(io_port), until));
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

    /// Publishes the flow events, and returns whether there were any.
    #[inline]
    pub fn publish_flow_events(&mut self) -> bool {
        self.publishers.publish_flow_events(&mut self.env)
    }
}
