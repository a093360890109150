//! End-to-end repair, which is FEC: the source's adapter follows each segment of a flow with combinations of its
//! packets, from which the destination's adapter restores lost packets. `docs/repair.md` has the protocol.
//!
//! All frames here have a tagged header, and no INT.

mod loss;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use xorfabric_proto::table::{self, Common, PathTable};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::{Marks, Packet};
use xorfabric_proto::wire::repair::{self, MAX_OVERHEAD, Shim};
use xorfabric_proto::{HostId, Lane, PortId, Time, address};

use self::receiver::Receiver;
use self::sender::Sender;
use crate::counters::DropReason;
use crate::gf256::Sums;
use crate::node::{Env, tag_packet};
use crate::pool::{Frame, Metadata, Queue};

/// The most segments that an adapter has open in each direction. Other flows go unprotected.
const MOST_OPEN: usize = 1024;
/// The most flows whose sequence numbers an adapter keeps. At this limit it forgets them all, which counts as no loss.
const MOST_FLOWS: usize = 1 << 16;

/// The other host, and the lane of a class.
type Peer = (HostId, Lane);
/// A peer, and the hash of a flow.
type FlowKey = (Peer, u16);

/// The frames that repair is done with.
#[derive(Default)]
pub(super) struct Output {
    /// Packets for the host, in order.
    pub(super) to_host: Queue,
    /// The adapter's own packets, each with its lane in its metadata. They are sent before all queued packets.
    pub(super) to_fabric: Queue,
}

/// Both directions of end-to-end repair at one adapter.
pub(super) struct Repair {
    sender: Sender,
    receiver: Receiver,
    host_count: usize,
    pub(super) output: Output,
}

impl Repair {
    pub(super) fn new(
        common: &Common,
        settings: table::Repair,
        host: HostId,
        paths: &PathTable,
    ) -> Self {
        Self {
            sender: Sender::new(common, settings, host, paths),
            receiver: Receiver::new(common, settings, host, paths),
            host_count: common.host_count,
            output: Output::default(),
        }
    }

    /// Adds a host's packet to its flow's segment, as the packet leaves on `lane`.
    pub(super) fn protect(&mut self, env: &mut Env, frame: &Frame, lane: Lane) {
        self.sender.protect(env, frame, lane, &mut self.output);
    }

    /// Handles a packet from the fabric. `lane` is the entry lane of the packet's class.
    pub(super) fn receive(&mut self, env: &mut Env, frame: Frame, lane: Lane) {
        let packet = Packet::parse(&env.pool.bytes(&frame)[TAGGED_LEN..]);
        let Some(packet) = packet.filter(|packet| packet.protocol() == repair::PROTOCOL) else {
            return self.output.to_host.push(&mut env.pool, frame);
        };
        let source = address::node_at(packet.source()).and_then(|node| node.host());
        let (len, shim) = (TAGGED_LEN + packet.total_len(), Shim::parse(&packet));
        env.pool.trim(&frame, 0, len);
        match (shim, source.filter(|host| host.index() < self.host_count)) {
            (Some(Shim::Packet(place, part)), Some(host)) => {
                self.receiver.receive(env, (host, lane), place, part, frame, &mut self.output);
            }
            (Some(Shim::Report(loss)), Some(host)) => {
                self.sender.set_loss((host, lane), loss);
                env.pool.free(frame);
            }
            _ => env.discard(frame, DropReason::Malformed),
        }
    }

    /// Forgets the state of the `hosts` whose adapters have restarted, and so number their segments from 0 again.
    pub(super) fn forget(&mut self, env: &mut Env, hosts: impl Fn(HostId) -> bool) {
        self.receiver.forget(env, hosts, &mut self.output);
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.sender.deadline().min(self.receiver.deadline())
    }

    pub(super) fn poll(&mut self, env: &mut Env) {
        self.sender.poll(env, &mut self.output);
        self.receiver.poll(env, &mut self.output);
    }
}

/// Timers, each for one segment of a flow. None is cancelled: whoever takes one checks that the
/// segment is still there.
struct Timers {
    settings: table::Repair,
    paths: PathTable,
    /// The length of a timer, in quarters of the longest wait on its flow's path.
    quarters: u64,
    due: BinaryHeap<Reverse<(Time, FlowKey, u64)>>,
}

impl Timers {
    fn new(settings: table::Repair, paths: &PathTable, quarters: u64) -> Self {
        Self { settings, paths: paths.clone(), quarters, due: BinaryHeap::new() }
    }

    fn start(&mut self, now: Time, flow: FlowKey, segment: u64) {
        let ((host, _), _) = flow;
        let after = self.settings.longest_wait(self.paths.to(host)) * self.quarters / 4;
        self.due.push(Reverse((now + after, flow, segment)));
    }

    fn deadline(&self) -> Time {
        self.due.peek().map_or(Time::NEVER, |Reverse((at, ..))| *at)
    }

    fn pop(&mut self, now: Time) -> Option<(FlowKey, u64)> {
        let Reverse((_, flow, segment)) = (self.deadline() <= now).then(|| self.due.pop())??;
        Some((flow, segment))
    }
}

/// Adds a host's packet to `sums` without the fields that routers change, and returns those fields.
fn add_packet(sums: &mut Sums, index: u8, packet: &mut [u8]) -> Marks {
    let marks = Marks::take(packet);
    sums.add_packet(index.into(), packet);
    marks.put(packet);
    marks
}

/// Builds one of the adapter's own packets, a repair packet or a loss report, from `host` to `peer`.
fn own_packet(
    env: &mut Env,
    host: HostId,
    (peer, lane): Peer,
    shim: Shim,
    (class, marks): (u8, Marks),
    payload: &[u8],
) -> Option<Frame> {
    let frame = env.blank_frame(TAGGED_LEN + MAX_OVERHEAD + payload.len())?;
    let bytes = env.pool.bytes_mut(&frame);
    shim.emit([host, peer], class, marks, payload, &mut bytes[TAGGED_LEN..]);
    tag_packet(bytes, lane);
    *env.pool.metadata_mut(&frame) =
        Metadata { is_own: true, ..Metadata::new(env.now, PortId::default(), lane) };
    Some(frame)
}
