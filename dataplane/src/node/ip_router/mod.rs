//! A standalone IP router on Ethernet: it routes by prefix, and resolves its neighbours itself.
//!
//! The usual packet takes the [`fast`] path on arrival, waits in the same [`Switch`] as in a fabric,
//! and leaves by `serve`. ARP, neighbour discovery and other frames for the link are in
//! [`link_layer`], and all other packets take the [`slow`] path.

mod fast;
mod fib;
mod link_layer;
mod link_state;
mod neighbors;
mod routes;
mod slow;
#[cfg(test)]
mod tests;

use serde::Serialize;
use xorfabric_proto::ip_table::{IpPort, IpTable};
use xorfabric_proto::table::{Int, Link, PortTable};
use xorfabric_proto::wire::ethernet::{ADDRESSES_LEN, TAG_LEN, TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::wire::ipv4;
use xorfabric_proto::{LanePlan, LaneSet, NodeId, PortId, Rate, Time};

use self::fast::Ingress;
use self::link_state::Presence;
pub use self::neighbors::NeighborStats;
use self::neighbors::Neighbors;
use self::routes::{Action, Routes};
use super::flow_control::FlowControl;
use super::link::FrameKind;
use super::responder::Responder;
use super::switch::{Run, Switch};
use super::{Collector, Env, LaneStats, Logic, Port, tag_packet, telemetry};
use crate::counters::DropReason;
use crate::measure::Distribution;
use crate::pool::{Batch, Frame, IntStack, Metadata, Queue, View};

/// A paced port sends as many frames at once as could be full ones within this time. No thread could space them finer.
const BURST_TIME: Time = Time::micros(8);

pub(crate) struct IpRouter {
    lanes: LanePlan,
    int: Option<Int>,
    routes: Routes,
    neighbors: Neighbors,
    switch: Switch,
    responder: Responder,
    /// The IP interface of each port.
    interfaces: Vec<Interface>,
    /// Whether this thread's router makes the announcements for all threads.
    speaks: bool,
    /// When the first probation of a port's addresses ends.
    probation_at: Time,
    /// If the router has several threads, the frames that the others have yet to be told of.
    heard: Option<Vec<(PortId, Vec<u8>)>>,
}

struct Interface {
    table: IpPort,
    /// The ARP and neighbour discovery messages that wait to be sent. Like pauses, they bypass the lanes.
    messages: Queue,
    presence: Presence,
    /// Whether the MAC has changed since the link was last told.
    has_moved: bool,
    received: u64,
    taken: u64,
}

/// The counters of one port of a standalone router.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct PortStats {
    /// The number of frames that arrived.
    pub received: u64,
    /// The number of arriving frames that the router itself consumed: pings, pauses, ARP and neighbour discovery.
    pub taken: u64,
    /// The number of frames with an IP packet that left, including the router's own ICMP.
    pub packets: u64,
    /// The bytes of the frames counted in `packets`, from the Ethernet header on.
    pub bytes: u64,
    /// The number of pause, ARP and neighbour discovery frames that left.
    pub control_frames: u64,
    /// The nanoseconds for which any lane was paused.
    pub paused_ns: u64,
    /// The bytes that were queued for the link on all lanes, over time.
    pub queue_bytes: Distribution,
    /// The counts of each priority that has any.
    pub lanes: Vec<LaneStats>,
}

impl PortStats {
    /// Adds the counters of another thread. All threads are paused together, and each has queues of its own.
    pub(crate) fn merge(&mut self, other: Self) {
        self.received += other.received;
        self.taken += other.taken;
        self.packets += other.packets;
        self.bytes += other.bytes;
        self.control_frames += other.control_frames;
        self.paused_ns = self.paused_ns.max(other.paused_ns);
        if other.queue_bytes.max >= self.queue_bytes.max {
            self.queue_bytes = other.queue_bytes;
        }
        for lane in other.lanes {
            match self.lanes.binary_search_by_key(&lane.priority, |own| own.priority) {
                Ok(at) => {
                    let sum = &mut self.lanes[at];
                    sum.packets += lane.packets;
                    sum.bytes += lane.bytes;
                    sum.pauses_received += lane.pauses_received;
                    sum.pauses_sent += lane.pauses_sent;
                }
                Err(at) => self.lanes.insert(at, lane),
            }
        }
    }
}

/// How a packet gets to a neighbour.
#[derive(Clone, Copy)]
struct Forwarding {
    /// The neighbour's MAC, and then the port's.
    addresses: [u8; ADDRESSES_LEN],
    port: PortId,
    mtu: u16,
    is_tagged: bool,
    is_sink: bool,
}

impl Forwarding {
    /// Returns whether a packet of `len` bytes, `int_len` of them INT, fits the MTU. A sink removes the INT bytes.
    #[inline(always)]
    fn fits(&self, len: usize, int_len: usize) -> bool {
        len - if self.is_sink { int_len } else { 0 } <= self.mtu.into()
    }
}

impl Logic for IpRouter {
    fn on_frames(&mut self, env: &mut Env, port: PortId, frames: Batch) {
        self.switch.wake_watchdog(env.now);
        if self.routes.fib.is_large() {
            let packets = frames.iter(&env.pool).filter_map(|frame| frame.get(UNTAGGED_LEN..));
            self.routes.fib.warm(packets.filter_map(ipv4::peek_destination));
        }
        let ingress = Ingress { now: env.now, port, mac: self.interfaces[port.index()].table.mac };
        self.interfaces[port.index()].received += match self.int {
            Some(_) => self.receive::<true>(env, ingress, frames),
            None => self.receive::<false>(env, ingress, frames),
        };
    }

    fn poll(&mut self, env: &mut Env) {
        if self.neighbors.deadline() <= env.now {
            self.run_neighbor_timers(env);
        }
        if self.probation_at <= env.now {
            self.end_probations(env);
        }
        self.switch.run_watchdog(env);
        while let Some(port) = self.switch.next_due(env.now) {
            self.serve(env, port);
            self.switch.reschedule(port);
        }
    }

    #[inline]
    fn deadline(&self) -> Time {
        self.switch.deadline().min(self.neighbors.deadline()).min(self.probation_at)
    }

    fn ports_mut(&mut self) -> &mut [Port] {
        &mut self.switch.ports
    }

    fn ports(&self) -> &[Port] {
        &self.switch.ports
    }
}

impl IpRouter {
    /// Returns the router of one `thread`.
    pub(crate) fn new(table: &IpTable, thread: usize) -> Self {
        let common = &table.common;
        let ports = table.ports.iter().enumerate().map(|(index, own)| {
            let mut port = Port::new(common, NodeId::default(), PortId::new(index), &own.table);
            port.mac = own.mac;
            let link = own.table.link;
            if link.rate != Rate::UNLIMITED {
                let unpaced =
                    PortTable { link: Link { rate: Rate::UNLIMITED, ..link }, ..own.table.clone() };
                let fitting =
                    link.rate.bytes_in(BURST_TIME).get() as usize / (link.mtu + TAGGED_LEN);
                port.link.burst = fitting.clamp(1, common.burst(&unpaced));
            }
            (port, &own.table, if own.int.sink { usize::MAX } else { own.table.link.mtu })
        });
        let interface = |table| Interface {
            table,
            messages: Queue::default(),
            presence: Presence::default(),
            has_moved: false,
            received: 0,
            taken: 0,
        };
        let mut neighbors = Neighbors::new(table);
        Self {
            lanes: common.lanes.clone(),
            int: common.int,
            routes: Routes::new(table, &mut neighbors),
            neighbors,
            switch: Switch::new(common, table.node_id, None, ports),
            responder: Responder::new(common),
            interfaces: table.ports.iter().cloned().map(interface).collect(),
            speaks: thread == 0,
            probation_at: Time::NEVER,
            heard: (table.threads > 1).then(Vec::new),
        }
    }

    /// Forwards a batch of frames from one port, and returns how many there were.
    #[inline(never)]
    fn receive<const INT: bool>(
        &mut self,
        env: &mut Env,
        ingress: Ingress,
        mut frames: Batch,
    ) -> u64 {
        let (mut run, mut count) = (Run::NONE, 0);
        while let Some(frame) = frames.pop_to_read(&env.pool) {
            count += 1;
            let mut view = env.pool.view(&frame);
            let Some(to) = self.forward::<INT>(&mut view, ingress) else {
                self.switch.finish(env, std::mem::replace(&mut run, Run::NONE));
                self.receive_rare(env, ingress.port, frame);
                continue;
            };
            if let Err(frame) = run.join(&mut view, to, frame) {
                run = self.switch.accept(env, run, to, frame);
            }
        }
        self.switch.finish(env, run);
        count
    }

    /// Starts at most one frame or burst on a port whose link is free.
    #[inline]
    fn serve(&mut self, env: &mut Env, port: PortId) {
        let Interface { table, messages, .. } = &mut self.interfaces[port.index()];
        if self.switch.send_control(env, port) {
            return;
        } else if let Some(message) = messages.pop(&env.pool) {
            self.switch.ports[port.index()].link.send_one(env, message, FrameKind::Control);
            let next = if messages.is_empty() { Time::NEVER } else { Time::ZERO };
            return self.switch.set_own_work(port, next);
        }
        let sink = self.int.filter(|_| table.int.sink);
        let unused = if table.priority_tag { 0 } else { TAG_LEN };
        let node_id = self.switch.node_id;
        self.switch.send_packets(env, port, |view, collector| {
            if let Some(int) = sink.filter(|_| view.metadata().int != IntStack::None) {
                end_int(view, collector, node_id, int);
            }
            view.trim(unused, view.len() - unused);
        });
    }

    /// Keeps packets in the queues of `port` up to `until`, because its interface takes none before then. Pauses still leave.
    pub(crate) fn hold(&mut self, port: PortId, until: Time) {
        self.switch.ports[port.index()].hold(until == Time::NEVER);
        self.delay(port, if until == Time::NEVER { Time::ZERO } else { until });
    }

    /// Keeps the link of `port` busy at least up to `until`.
    pub(crate) fn delay(&mut self, port: PortId, until: Time) {
        self.switch.ports[port.index()].link.delay_to(until);
        self.switch.reschedule(port);
    }

    /// Counts the pauses of these `lanes` that another thread has added to a frame of this one.
    pub(crate) fn count_pauses(&mut self, port: usize, lanes: LaneSet) {
        self.switch.ports[port].count_pauses_sent(lanes);
    }

    /// Removes and returns the frames that the routers of the other threads must [overhear](Self::overhear).
    #[inline]
    pub(crate) fn take_heard(&mut self) -> impl Iterator<Item = (PortId, Vec<u8>)> {
        self.heard.iter_mut().flat_map(|heard| heard.drain(..))
    }

    pub(crate) fn stats(&self, env: &Env) -> (Vec<PortStats>, Vec<NeighborStats>) {
        let ports = self.interfaces.iter().zip(&self.switch.ports).map(|(own, port)| PortStats {
            received: own.received,
            taken: own.taken,
            packets: port.link.packets,
            bytes: port.link.bytes,
            control_frames: port.link.control_frames,
            paused_ns: port.flow.paused_time(env.now).as_nanos(),
            queue_bytes: port.depth.distribution(env.now, &env.window),
            lanes: port.lane_stats(),
        });
        (ports.collect(), self.neighbors.stats())
    }
}

/// Acts as the INT sink with this `node_id` for a frame that has INT: reports, records and removes its stack.
#[inline(always)]
fn end_int(view: &mut View, collector: &mut Collector, node_id: u32, int: Int) {
    if let Some(reporter) = &mut collector.reporter {
        reporter.report(node_id, view.bytes(), int);
    }
    match view.metadata().int {
        IntStack::Foreign => telemetry::remove_foreign(view, |hop| collector.record(&hop)),
        _ => telemetry::sink(view.again(), collector, true, int),
    }
}
