//! The fast path, for a packet that is for a neighbour whose MAC is known, has no options, and fits the MTU. Any other
//! frame is left unchanged for [`super::slow`] to classify.

use xorfabric_proto::table::Int;
use xorfabric_proto::wire::ethernet::{
    self, ADDRESSES_LEN, Mac, TAG_LEN, TAGGED_LEN, UNTAGGED_LEN,
};
use xorfabric_proto::wire::int::foreign::Foreign;
use xorfabric_proto::wire::int::{SOURCE_LEN, Stack};
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::{Lane, PortId, Time};

use super::{Action, Forwarding, IntStack, IpRouter, Metadata, View, tag_packet, telemetry};

/// The arrival time, ingress port and port MAC, which all frames of a batch share.
#[derive(Clone, Copy)]
pub(super) struct Ingress {
    pub(super) now: Time,
    pub(super) port: PortId,
    pub(super) mac: Mac,
}

impl IpRouter {
    /// Prepares a frame for its queue, and returns its egress port and lane, or `None` if it needs the slow path. `INT`
    /// says whether the router has INT enabled.
    #[inline(always)]
    pub(super) fn forward<const INT: bool>(
        &mut self,
        view: &mut View,
        ingress: Ingress,
    ) -> Option<(PortId, Lane)> {
        let header = view.bytes().first_chunk::<UNTAGGED_LEN>()?;
        match u16::from_be_bytes([header[12], header[13]]) {
            _ if header[..6] != ingress.mac => None,
            ethernet::IPV4 => self.forward_version::<INT, false>(view, ingress),
            ethernet::IPV6 => self.forward_version::<INT, true>(view, ingress),
            _ => None,
        }
    }

    #[inline(always)]
    fn forward_version<const INT: bool, const V6: bool>(
        &mut self,
        view: &mut View,
        Ingress { now, port, .. }: Ingress,
    ) -> Option<(PortId, Lane)> {
        let (header, bytes) = view.bytes_mut().split_first_chunk_mut::<UNTAGGED_LEN>()?;
        let packet = Packet::parse_plain::<V6>(bytes)?;
        let stack = if INT { self.stack(&packet, port) } else { None };
        let neighbor = match self.action(&packet, stack) {
            _ if packet.ttl() <= 1 || !self.routes.may_forward_from(packet.source()) => {
                return None;
            }
            _ if INT && stack.is_none() && self.foreign(&packet, port).is_some() => return None,
            Action::Via(neighbor) => neighbor,
            Action::Attached(port) => self.neighbors.find((port, packet.destination()))?,
            _ => return None,
        };
        let (len, lane) = (packet.total_len(), self.lanes.entry(packet.class()));
        let way = self
            .neighbors
            .reach(neighbor)
            .filter(|way| way.fits(len, telemetry::added_len(stack)))?;
        let int = if INT {
            self.int_work(&packet, IntStack::ours_if(stack.is_some()), port, &way)
        } else {
            IntWork::None
        };

        // Headers that have just been written are slow to move, so the INT headers are inserted first.
        let starts_int = matches!(int, IntWork::Start(..));
        if !starts_int {
            ip::decrement_ttl(bytes);
            header[..ADDRESSES_LEN].copy_from_slice(&way.addresses);
        }
        // Inside a router, every packet follows the room for a tagged header.
        view.trim(0, UNTAGGED_LEN + len);
        view.grow_front(TAG_LEN);
        *view.metadata() = Metadata::new(now, port, lane);
        int.apply(view);
        if starts_int {
            ip::decrement_ttl(&mut view.bytes_mut()[TAGGED_LEN..]);
        }
        if starts_int || way.is_tagged {
            address(view, way);
        }
        Some((way.port, lane))
    }

    /// Returns our INT stack in a packet that came by `port`. A packet from an INT source port is a host's plain data,
    /// whatever it looks like.
    #[inline(always)]
    pub(super) fn stack<'a>(&self, packet: &Packet<'a>, port: PortId) -> Option<Stack<'a>> {
        let int = self.int.filter(|_| !self.interfaces[port.index()].table.int.source)?;
        Stack::parse(packet, int)
    }

    /// Like `stack`, but accepts an INT stack from any source, whatever metadata that source has asked for.
    #[inline(always)]
    pub(super) fn foreign<'a>(&self, packet: &Packet<'a>, port: PortId) -> Option<Foreign<'a>> {
        let int = self.int.filter(|_| !self.interfaces[port.index()].table.int.source)?;
        Foreign::parse(packet, int.udp_port)
    }

    /// Returns the action for `packet`. ECMP is resolved here, so the result is never [`Action::Spread`].
    #[inline(always)]
    pub(super) fn action(&self, packet: &Packet, stack: Option<Stack>) -> Action {
        match self.routes.get(packet.destination()) {
            Action::Spread(set) => {
                self.routes.pick(set, telemetry::flow_hash(packet, stack), &self.neighbors)
            }
            action => action,
        }
    }

    /// Returns the INT work for `packet`. INT is not started on a fragment, which has no place for a UDP header, and no
    /// packet is fragmented to make room for INT.
    #[inline(always)]
    pub(super) fn int_work(
        &self,
        packet: &Packet,
        carried: IntStack,
        port: PortId,
        way: &Forwarding,
    ) -> IntWork {
        let roles = |port: PortId| &self.interfaces[port.index()].table.int;
        let has_room = packet.is_whole() && way.fits(packet.total_len() + SOURCE_LEN, SOURCE_LEN);
        match self.int {
            Some(int) if roles(port).source && has_room => IntWork::Start(packet.flow_hash(), int),
            _ if roles(port).transit || roles(way.port).transit => IntWork::Stamp(carried),
            _ => IntWork::None,
        }
    }
}

/// The INT work that this router does on a packet.
#[derive(Clone, Copy)]
pub(super) enum IntWork {
    None,
    /// Stamp the INT stack that the packet carries, as the packet leaves.
    Stamp(IntStack),
    /// Add the INT headers with this flow hash, and then stamp the packet as it leaves.
    Start(u16, Int),
}

impl IntWork {
    /// Applies the INT work to a frame. The frame must be addressed afterwards.
    #[inline(always)]
    pub(super) fn apply(self, view: &mut View) {
        view.metadata().int = match self {
            Self::None => IntStack::None,
            Self::Stamp(carried) => carried,
            Self::Start(flow_hash, int) => {
                telemetry::encapsulate(view, flow_hash, int);
                IntStack::Ours
            }
        };
    }
}

/// Writes the Ethernet header of a frame whose metadata is set, so that the header ends where the packet starts.
#[inline(always)]
pub(super) fn address(view: &mut View, way: Forwarding) {
    let lane = view.metadata().lane;
    let bytes = view.bytes_mut();
    // The EtherType ends either kind of header.
    tag_packet(bytes, lane);
    let start = if way.is_tagged { 0 } else { TAG_LEN };
    bytes[..TAGGED_LEN][start..][..ADDRESSES_LEN].copy_from_slice(&way.addresses);
}
