//! A host's packet as it was sent, read through the INT and the shims that the fabric has put into it.

use std::net::IpAddr;

use super::int::Stack;
use super::ip::{self, Packet};
use super::order;
use super::parity;
use super::rate;
use super::repair;
use crate::table::{Common, Int};

/// The parts of a host's packet that stay the same along its whole path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Original<'a> {
    /// The packet's source and destination addresses.
    pub addresses: [IpAddr; 2],
    /// The packet's original IP protocol.
    pub protocol: u8,
    /// The packet's class.
    pub class: u8,
    /// The packet's IPv4 identification, or 0.
    pub id: u16,
    /// The bytes that followed the IP header when the host sent the packet.
    pub payload: &'a [u8],
}

/// The headers that the fabric may have put into a packet: INT and the shims.
#[derive(Clone, Copy, Debug, Default)]
pub struct Encapsulation {
    int: Option<Int>,
    /// Whether hosts' own packets get the shim of rate control.
    pub has_rate_shim: bool,
    has_order_shim: bool,
    has_repair_shim: bool,
    has_parity_shim: bool,
}

impl Encapsulation {
    /// Returns the encapsulation of packets between the nodes of a fabric. The default has no headers, as at a host.
    pub fn of(common: &Common) -> Self {
        Self {
            int: common.int,
            has_rate_shim: common.rate_control.is_some(),
            has_order_shim: common.reordering.is_some(),
            has_repair_shim: common.repair.is_some(),
            has_parity_shim: common.parity.is_some(),
        }
    }
}

impl Encapsulation {
    /// Returns the protocol and the bytes that follow a packet's INT.
    fn peel_int<'a>(self, packet: &Packet<'a>) -> Option<(u8, &'a [u8])> {
        match self.int.and_then(|int| Stack::parse(packet, int)) {
            Some(stack) => Some((stack.protocol(), packet.payload().get(stack.added_len()..)?)),
            None => Some((packet.protocol(), packet.payload())),
        }
    }

    /// Returns where parity's shim starts in an IP packet, if the packet has one.
    pub fn parity_shim_offset(self, bytes: &[u8]) -> Option<usize> {
        let packet = Some(bytes).filter(|_| self.has_parity_shim).and_then(Packet::parse)?;
        let (protocol, payload) = self.peel_int(&packet).filter(|_| packet.is_whole())?;
        (protocol == parity::PROTOCOL).then(|| packet.total_len() - payload.len())
    }

    /// Returns whether an adapter has summed an IP packet as it is, so that routers must leave its payload alone.
    pub fn is_summed(self, bytes: &[u8]) -> bool {
        self.repair_shim_offset(bytes).or(self.parity_shim_offset(bytes)).is_some()
    }

    /// Returns the protocol and the bytes that follow a packet's INT and its shims of parity and of rate control.
    /// Returns `None` for the feedback of rate control, and for the pieces that parity adds.
    fn peel_outer<'a>(self, packet: &Packet<'a>) -> Option<(u8, &'a [u8])> {
        let (mut protocol, mut payload) = self.peel_int(packet)?;
        if self.has_parity_shim && protocol == parity::PROTOCOL {
            (protocol, payload) = parity::inner(payload)?;
        }
        if self.has_rate_shim && protocol == rate::PROTOCOL {
            protocol = rate::inner_protocol(payload)?;
            payload = payload.get(rate::LEN..)?;
        }
        Some((protocol, payload))
    }

    /// Returns where the shim with the sequence number starts in an IP packet, if the packet has one.
    pub fn order_shim_offset(self, bytes: &[u8]) -> Option<usize> {
        let packet =
            Packet::parse(bytes).filter(|packet| self.has_order_shim && packet.is_whole())?;
        let (protocol, payload) = self.peel_outer(&packet)?;
        (protocol == order::PROTOCOL).then(|| packet.total_len() - payload.len())
    }

    /// Returns the protocol and the bytes that follow a packet's INT and all shims but repair's.
    fn peel<'a>(self, packet: &Packet<'a>) -> Option<(u8, &'a [u8])> {
        let (mut protocol, mut payload) = self.peel_outer(packet)?;
        if self.has_order_shim && protocol == order::PROTOCOL {
            protocol = order::inner_protocol(payload)?;
            payload = &payload[order::LEN..];
        }
        Some((protocol, payload))
    }

    /// Returns where repair's shim starts in an IP packet, if the packet has one.
    pub fn repair_shim_offset(self, bytes: &[u8]) -> Option<usize> {
        let packet = Packet::parse(bytes).filter(|_| self.has_repair_shim)?;
        let (protocol, payload) = self.peel(&packet)?;
        (protocol == repair::PROTOCOL).then(|| packet.total_len() - payload.len())
    }
}

impl<'a> Original<'a> {
    /// Parses an IP packet through its `encapsulation`. Returns `None` if it is malformed, or is an adapter's own
    /// feedback or repair packet.
    pub fn parse(bytes: &'a [u8], encapsulation: Encapsulation) -> Option<Self> {
        let packet = Packet::parse(bytes)?;
        let (mut protocol, mut payload) = encapsulation.peel(&packet)?;
        if encapsulation.has_repair_shim && protocol == repair::PROTOCOL {
            (protocol, payload) =
                (repair::inner_protocol(payload)?, payload.get(repair::SHIM_LEN..)?);
        }
        let addresses = [packet.source(), packet.destination()];
        Some(Self { addresses, protocol, class: packet.class(), id: packet.id(), payload })
    }

    /// Returns the source and destination ports of a UDP or TCP packet.
    #[inline]
    pub fn ports(&self) -> Option<[u16; 2]> {
        let &[a, b, c, d] = self.payload.first_chunk()?;
        matches!(self.protocol, ip::UDP | ip::TCP).then(|| [[a, b], [c, d]].map(u16::from_be_bytes))
    }
}
