//! Queue policies: what a router port does with each packet, and how it serves its classes.
//! ECN marking is the built-in policy.

use xorfabric_proto::congestion::Marking;
use xorfabric_proto::random::Rng;
use xorfabric_proto::table::PortTable;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::flow::Header;
use xorfabric_proto::wire::ip;
use xorfabric_proto::wire::original::Original;
use xorfabric_proto::{Bytes, FlowId, Lane, PortId, Rate, Time};

use super::{DropReason, Env, Frame, Port, Switch};
use crate::node::{coding, tag_packet};

/// The queue policy of one egress port of a router. Flow control and the buffer's limit still apply after it.
pub trait QueuePolicy: Send {
    /// Decides what becomes of a `packet` that is about to join `queue`.
    fn admit(&mut self, _packet: &QueuedPacket, _queue: &QueueState) -> Verdict {
        Verdict::Enqueue
    }

    /// Returns whether the packet that is leaving `queue` gets an ECN mark. It has waited there for `_sojourn`.
    fn should_mark(&mut self, _queue: &QueueState, _sojourn: Time) -> bool {
        false
    }

    /// Returns the classes that the port serves with strict priority, highest first, in place of `queue.priority`.
    fn priority(&self) -> Option<Vec<u8>> {
        None
    }

    /// Returns the share of the link that `_class` gets among the classes without priority, from 1 to 1,000.
    fn weight(&self, _class: u8) -> u32 {
        1
    }
}

/// A queue policy's decision on a packet. A class that is not among `flow_control.classes` means the first of them, and
/// a packet of a lossy class cannot move to a lossless one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The packet joins its queue.
    Enqueue,
    /// The packet joins its queue with an ECN mark, if it is ECN-capable.
    Mark,
    /// The packet travels on in the lanes of this class.
    MoveTo(u8),
    /// A flow's data packet loses its payload, and its headers travel on in this class. Any other packet is dropped.
    Trim(u8),
    /// The packet is dropped, and counted as `queue_policy`.
    Drop,
}

/// What a queue policy is told of its port when it is made.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PortInfo {
    /// The rate of the port's link. A link with no rate counts as 10 Gbit/s.
    pub rate: Rate,
    /// The bytes of lossy classes that may wait at the port.
    pub buffer: Bytes,
    /// Whether the link leads to a host.
    pub is_to_host: bool,
    /// A seed that follows from the scenario's, and that no other port has.
    pub seed: u64,
}

impl PortInfo {
    pub(crate) fn new(seed: u64, port: &PortTable) -> Self {
        let place = (port.peer.position(1 << 16) << 16 | port.peer_port.index()) as u64;
        let seed = Rng::new(seed, "queue policy", place).below(u64::MAX);
        Self {
            rate: port.link.nominal_rate(),
            buffer: port.buffers.buffer,
            is_to_host: port.peer.host().is_some(),
            seed,
        }
    }
}

/// One lane's queue at an egress port, without the packet that is being decided on.
#[derive(Clone, Copy)]
pub struct QueueState<'a> {
    pub(super) now: Time,
    pub(super) bytes: u64,
    pub(super) port: PortId,
    pub(super) ports: &'a [Port],
}

impl QueueState<'_> {
    /// Returns the time on the router's clock. Only differences between such times have a meaning.
    pub fn now(&self) -> Time {
        self.now
    }

    /// Returns the bytes that wait in this queue.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Returns the bytes that wait in all queues of the port.
    pub fn port_bytes(&self) -> u64 {
        self.ports[self.port.index()].depth.level()
    }

    /// Returns the bytes that wait in the whole router.
    pub fn switch_bytes(&self) -> u64 {
        self.ports.iter().map(|port| port.depth.level()).sum()
    }
}

/// A packet at a router, as its source sent it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QueuedPacket<'a> {
    /// The length of the packet's frame, with all that the fabric has added.
    pub len: usize,
    /// The class that the packet's source gave it.
    pub class: u8,
    /// The packet's reliable flow, or `None` for a host's own packet.
    pub flow: Option<FlowId>,
    /// Whether the packet has payload of a reliable flow. ACKs, grants and trimmed packets have none.
    pub is_flow_data: bool,
    /// The header that the flow's transport wrote.
    pub transport_header: &'a [u8],
}

/// RED-style ECN marking (RFC 3168), by the bytes that wait behind a packet as it leaves.
pub(super) struct Red {
    pub(super) settings: Marking,
    pub(super) rng: Rng,
}

impl QueuePolicy for Red {
    #[inline(never)]
    fn should_mark(&mut self, queue: &QueueState, _: Time) -> bool {
        let chance = self.settings.chance(queue.bytes());
        chance > 0.0 && self.rng.fraction() < chance
    }
}

/// Marks the packet in a tagged `frame`, and returns whether a plain packet has got a new mark. A coded frame takes
/// the mark for those of its packets that are ECN-capable.
pub(super) fn mark(frame: &mut [u8]) -> bool {
    if coding::is_ours(frame) {
        coding::envelope(frame).inspect(|envelope| envelope.mark(&mut frame[TAGGED_LEN..]));
        return false;
    }
    let packet = &mut frame[TAGGED_LEN..];
    let is_capable = !matches!(ip::ecn(packet), ip::NOT_ECT | ip::CE);
    if is_capable {
        ip::set_ecn(packet, ip::CE);
    }
    is_capable
}

impl Switch {
    /// Lets the policy of `port` decide on a packet for `lane`. Returns the packet with its lane, unless it is dropped.
    #[inline(never)]
    pub(in crate::node) fn apply_policy(
        &mut self,
        env: &mut Env,
        port: PortId,
        lane: Lane,
        frame: Frame,
    ) -> Option<(Lane, Frame)> {
        let bytes = env.pool.bytes(&frame);
        let egress = &mut self.egress[port.index()];
        let Some(policy) = &mut egress.policy else { return Some((lane, frame)) };
        let Some(original) = Original::parse(&bytes[TAGGED_LEN..], self.encapsulation) else {
            return Some((lane, frame));
        };
        let header = Header::of_original(&original);
        let packet = QueuedPacket {
            len: bytes.len(),
            class: original.class,
            flow: header.map(|header| header.flow),
            is_flow_data: header.is_some_and(|header| header.kind.is_data()),
            transport_header: header.map_or(&[], |header| header.transport_header),
        };
        let queue = QueueState {
            now: env.now,
            bytes: egress.queues[lane.index()].bytes(),
            port,
            ports: &self.ports,
        };
        let verdict = policy.admit(&packet, &queue);
        let class = match verdict {
            Verdict::Enqueue => return Some((lane, frame)),
            Verdict::Mark => {
                env.counters.marked_packets += u64::from(mark(env.pool.bytes_mut(&frame)));
                return Some((lane, frame));
            }
            Verdict::MoveTo(class) => class,
            Verdict::Trim(class) if self.trim(env, port, &frame, DropReason::QueuePolicy) => class,
            Verdict::Trim(_) | Verdict::Drop => {
                self.discard(env, frame, DropReason::QueuePolicy);
                return None;
            }
        };
        // The packet keeps its routing lane, so the proof of the routes holds for the new class too.
        let moved = self.lanes.of_class(class).nth(self.lanes.routing_lane(lane).unwrap_or(0));
        let lane = moved
            .filter(|&to| self.lossless.contains(lane) || !self.lossless.contains(to))
            .unwrap_or(lane);
        tag_packet(env.pool.bytes_mut(&frame), lane);
        Some((lane, frame))
    }
}
