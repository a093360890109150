//! Transports: both ends of a reliable flow.
//!
//! As in a RoCE NIC, the adapter makes a flow's packets itself, each when the flow has its turn on the link. It
//! writes the common header, checks every payload byte, counts, and applies congestion control. A [`Transport`]
//! decides the rest: its own header, ACKs, retransmission, grants, and each packet's entropy.

mod go_back_n;
mod nic;
mod records;
mod table;
#[cfg(test)]
mod tests;
mod uet;

use smallvec::SmallVec;
use xorfabric_proto::settings::{FlowControlKind, Rccc, Spray};
use xorfabric_proto::table::{self as tables, Common, PathTable, PortTable};
use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN};
use xorfabric_proto::wire::flow::{COMMON_LEN, LONGEST_TRANSPORT_HEADER};
use xorfabric_proto::{FlowId, HostId, Rate, Time};

pub(crate) use self::go_back_n::GoBackN;
pub use self::nic::Nic;
pub use self::records::{FlowCounts, FlowEvent, FlowEventKind, FlowNews, FlowOutcome, FlowSpec};
pub(super) use self::table::{Action, Echo, FlowTable, Loss};
pub(crate) use self::uet::Uet;

/// The transport of one adapter. It is the sender of some flows and the receiver of others.
pub trait Transport: Send {
    /// Returns whether the receiver takes packets in any order. Adapters then never hold them to restore their order.
    fn takes_any_order(&self) -> bool {
        false
    }

    /// Starts sending a flow. Call [`Nic::request_turn`] if the flow may send at once.
    fn start_flow(&mut self, nic: &mut Nic, flow: &Flow);

    /// Returns the next packet of `flow`, whose turn on the link has come. With `None`, the flow has no more turns
    /// until it requests one.
    fn on_turn(&mut self, nic: &mut Nic, flow: FlowId) -> Option<Segment>;

    /// Takes a packet at the flow's receiver. Duplicates and packets with a wrong byte are not handed over.
    fn on_receive(&mut self, nic: &mut Nic, packet: &Packet);

    /// Takes a packet at the sender of a running flow: an ACK, a NAK or a grant.
    fn on_ack(&mut self, nic: &mut Nic, packet: &Packet);

    /// Frees the sender's state of a flow that has completed, or that the adapter has given up.
    fn end_flow(&mut self, flow: FlowId);

    /// Returns when [`Self::on_timer`] is due, or [`Time::NEVER`]. The adapter asks after every other call.
    fn timer(&self) -> Time {
        Time::NEVER
    }

    /// Does all that is due, so that the timer then lies in the future.
    fn on_timer(&mut self, _nic: &mut Nic) {}
}

/// What a transport is told of its adapter when it is made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// The adapter's host.
    pub host: HostId,
    /// The rate of the adapter's link. A link with no rate counts as 10 Gbit/s.
    pub line_rate: Rate,
    /// The longest IP packet.
    pub mtu: usize,
    /// The bytes by which an IP packet is longer on the last link of the longest path: its framing, and any INT.
    pub wire_overhead: usize,
    /// Whether routers trim the packets for which they have no room.
    pub has_trimming: bool,
    /// Whether senders have congestion control.
    pub has_congestion_control: bool,
    /// The keys of RCCC, if the scenario wants receivers to grant credit.
    pub rccc: Option<Rccc>,
    /// The scenario's seed.
    pub seed: u64,
    paths: PathTable,
    go_back_n: tables::Reliable,
}

impl AdapterInfo {
    pub(crate) fn new(common: &Common, host: HostId, port: &PortTable) -> Self {
        let stack = common.int.map_or(0, |int| match int.is_compact {
            true => int.source_len(),
            false => int.source_len() + usize::from(int.max_hops) * int.hop_len(),
        });
        let frame = TAGGED_LEN + common.host_mtu + stack.saturating_sub(common.detour_room);
        Self {
            host,
            wire_overhead: ethernet::wire_len(frame) as usize - common.host_mtu,
            has_trimming: common.flow_control == FlowControlKind::Trim,
            has_congestion_control: common.rate_control.is_some(),
            rccc: common.rccc,
            line_rate: port.link.nominal_rate(),
            mtu: common.host_mtu,
            seed: common.seed,
            paths: port.paths.clone(),
            go_back_n: common.reliable,
        }
    }

    /// Returns the base RTT to `peer`. It is at least that of the longest path over the topology's usual links.
    pub fn base_rtt(&self, peer: HostId) -> Time {
        self.paths.to(peer).base_rtt
    }

    /// Returns the base RTT of the longest path over the topology's usual links. No peer has a shorter one.
    pub fn least_base_rtt(&self) -> Time {
        self.paths.usual.base_rtt
    }

    /// Returns how long a packet to `peer` waits if it meets a full buffer at every hop.
    pub fn longest_queueing(&self, peer: HostId) -> Time {
        let path = self.paths.to(peer);
        path.loaded_delay - path.idle_delay
    }
}

/// A flow, as its sender's transport is told of it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Flow {
    /// The flow's number.
    pub id: FlowId,
    /// The adapter that receives the flow.
    pub destination: HostId,
    /// The bytes of payload.
    pub bytes: u64,
    /// The IP bytes of a full packet.
    pub packet_len: usize,
    /// Whether flow control keeps the flow's class lossless.
    pub is_lossless: bool,
    /// The traffic's `spray`.
    pub spray: Spray,
    /// The number that the flow shares with all others of its connection, if it has one. No flow has that number.
    pub connection: Option<FlowId>,
}

impl Flow {
    /// Returns the payload of a full packet whose transport header has `header_len` bytes.
    pub fn max_payload(&self, header_len: usize) -> u64 {
        self.packet_len.saturating_sub(COMMON_LEN + header_len).max(1) as u64
    }
}

/// A packet that a sender's transport wants to send.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Segment {
    header: SmallVec<[u8; 32]>,
    /// The bytes of payload, or `None` for a message such as a probe.
    payload: Option<usize>,
    /// Whether the payload has been sent before.
    pub is_retransmission: bool,
    /// The UDP source port, which routers hash to choose a path. By default it is the same for the whole flow.
    pub entropy: Option<u16>,
    /// Whether the flow wants another turn after this one.
    pub has_more: bool,
}

impl Segment {
    /// Returns a data packet with the transport's `header`, of up to 128 bytes, and so many bytes of `payload`.
    /// The whole packet must fit the MTU: see [`Flow::max_payload`].
    #[inline]
    pub fn data(header: &[u8], payload: u64) -> Self {
        Self { payload: Some(payload as usize), ..Self::message(header) }
    }

    /// Returns a packet with only the transport's `header`. It queues behind the flow's data.
    #[inline]
    pub fn message(header: &[u8]) -> Self {
        assert!(header.len() <= LONGEST_TRANSPORT_HEADER, "a transport's header is too long");
        let header = SmallVec::from_slice(header);
        Self { header, payload: None, is_retransmission: false, entropy: None, has_more: false }
    }
}

/// A packet of a flow that has arrived.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// The packet's flow.
    pub flow: FlowId,
    /// The adapter that sent the packet.
    pub peer: HostId,
    /// The header that the peer's transport wrote.
    pub header: &'a [u8],
    /// The bytes of payload, or `None` for a message, an ACK or a trimmed packet.
    pub payload: Option<u64>,
    /// Whether a router has cut the payload off.
    pub is_trimmed: bool,
    /// Whether the last router of the path has done so.
    pub is_last_hop: bool,
    /// Whether a data packet has an ECN mark, or an ACK echoes one.
    pub is_marked: bool,
    /// Whether congestion control needs this data packet to be answered at once, by [`Nic::reply`].
    pub wants_ack: bool,
    /// For the answer to a data packet, that packet's RTT.
    pub rtt: Option<Time>,
}

/// Any transport. The built-in ones need no indirect call.
#[expect(clippy::large_enum_variant, reason = "a box would cost each packet an indirection")]
pub(crate) enum AnyTransport {
    GoBackN(GoBackN),
    Uet(Box<Uet>),
    Custom(Box<dyn Transport>),
}

/// Evaluates `$call` with `$own` bound to the transport in an [`AnyTransport`].
macro_rules! with_transport {
    ($any:expr, |$own:ident| $call:expr) => {
        match $any {
            AnyTransport::GoBackN($own) => $call,
            AnyTransport::Uet($own) => $call,
            AnyTransport::Custom($own) => $call,
        }
    };
}
pub(super) use with_transport;
