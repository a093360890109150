//! Finding a neighbour's MAC: ARP (RFC 826), and solicitation and advertisement (RFC 4861).
//!
//! The two protocols carry the same information, so they parse to one [`Message`].

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::ethernet::{self, MIN_FRAME, Mac, UNTAGGED_LEN};
use super::icmp::{self, ICMPV6};
use super::ip::{self, Header, Packet};
use super::ipv6;

/// The fixed start of an ARP message: Ethernet and IPv4, the lengths of their addresses, and the upper byte of the
/// operation.
const ARP_START: [u8; 7] = [0, 1, 8, 0, 6, 4, 0];
const ARP_LEN: usize = 28;
const ARP_REQUEST: u8 = 1;
const ARP_REPLY: u8 = 2;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
/// The bytes of a solicitation or advertisement: type, code, checksum, flags, target, and one option with a MAC.
const DISCOVERY_LEN: usize = 4 + 4 + 16 + 8;
const FROM_ROUTER: u8 = 0x80;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
const SOURCE_MAC: u8 = 1;
const TARGET_MAC: u8 = 2;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);

/// A request for the MAC of an IP address, or the reply, in ARP or neighbour discovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// Whether the message is a request rather than a reply.
    pub is_question: bool,
    /// The IP address whose MAC the message announces. It is unspecified in a request that only checks that `other` is
    /// free.
    pub sender: IpAddr,
    /// The MAC of `sender`. IPv6 may leave it out.
    pub mac: Option<Mac>,
    /// The address that a request asks for, or that a reply goes to. It has the same IP version as `sender`.
    pub other: IpAddr,
    /// Whether `mac` replaces a MAC that the receiver already knows.
    pub overrides: bool,
}

impl Message {
    /// Returns the request from `sender` at `mac` for the MAC of `wanted`.
    pub fn question(sender: IpAddr, mac: Mac, wanted: IpAddr) -> Self {
        Self { is_question: true, sender, mac: Some(mac), other: wanted, overrides: true }
    }

    /// Returns the reply to this request, from a router that has the wanted address at `mac`.
    pub fn answer(&self, mac: Mac) -> Self {
        Self { is_question: false, ..Self::question(self.other, mac, self.sender) }
    }

    /// Parses the payload of an ARP frame.
    pub fn parse_arp(bytes: &[u8]) -> Option<Self> {
        let (&[start @ .., operation], rest) = bytes.split_first_chunk::<8>()?;
        let (&mac, rest) = rest.split_first_chunk::<6>()?;
        let (&sender, rest) = rest.split_first_chunk::<4>()?;
        let &other = rest.get(6..)?.first_chunk::<4>()?;
        let is_valid = start == ARP_START
            && matches!(operation, ARP_REQUEST | ARP_REPLY)
            && !ethernet::is_group(mac);
        let [sender, other] = [sender, other].map(|octets| Ipv4Addr::from(octets).into());
        let is_question = operation == ARP_REQUEST;
        is_valid.then_some(Self { is_question, ..Self::question(sender, mac, other) })
    }

    /// Returns whether `packet` claims to be a solicitation or an advertisement, valid or not.
    #[inline]
    pub fn is_discovery(packet: &Packet) -> bool {
        matches!(packet, Packet::V6(v6) if v6.protocol() == ICMPV6
            && matches!(v6.payload().first(), Some(&(SOLICITATION | ADVERTISEMENT))))
    }

    /// Reads a solicitation or an advertisement, with the checks of RFC 4861 section 7.1.
    pub fn parse_discovery(packet: &Packet) -> Option<Self> {
        // Only a sender on the link can have left the hop limit at its highest.
        let is_near = Self::is_discovery(packet) && packet.ttl() == u8::MAX;
        let kind = *packet.payload().first().filter(|_| is_near)?;
        let (&[flags, ..], rest) = icmp::message(packet, kind)?.split_first_chunk::<4>()?;
        let (&target, mut options) = rest.split_first_chunk::<16>()?;
        let (target, is_question) = (IpAddr::from(target), kind == SOLICITATION);

        let mut mac = None;
        while !options.is_empty() {
            let units = usize::from(*options.get(1).filter(|&&units| units > 0)?);
            let (option, rest) = options.split_at_checked(units * 8)?;
            if option[0] == if is_question { SOURCE_MAC } else { TARGET_MAC } {
                mac = Some(option[2..].try_into().ok().filter(|&mac| !ethernet::is_group(mac))?);
            }
            options = rest;
        }

        let (source, to_many) = (packet.source(), packet.destination().is_multicast());
        let is_consistent = match is_question {
            true => !source.is_unspecified() || to_many && mac.is_none(),
            false => !to_many || flags & SOLICITED == 0,
        };
        let [sender, other] =
            if is_question { [source, target] } else { [target, packet.destination()] };
        let overrides = is_question || flags & OVERRIDE != 0;
        (is_consistent && !target.is_multicast() && !source.is_multicast()).then_some(Self {
            is_question,
            sender,
            mac,
            other,
            overrides,
        })
    }

    /// Returns the length in bytes of the message's frame.
    pub fn frame_len(&self) -> usize {
        match self.sender {
            IpAddr::V4(_) => MIN_FRAME,
            // A solicitation without a source address may not name a MAC.
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => {
                UNTAGGED_LEN + ipv6::HEADER_LEN + DISCOVERY_LEN - 8
            }
            IpAddr::V6(_) => UNTAGGED_LEN + ipv6::HEADER_LEN + DISCOVERY_LEN,
        }
    }

    /// Writes the whole frame over [`Self::frame_len`] zeros. The frame goes to the MAC `to`, or is broadcast or
    /// multicast if `to` is `None`.
    pub fn emit(&self, frame: &mut [u8], to: Option<Mac>) {
        let mac = self.mac.unwrap_or_default();
        let (header, payload) = frame.split_at_mut(UNTAGGED_LEN);
        let (ether_type, to) = match (self.sender, self.other) {
            (IpAddr::V4(sender), IpAddr::V4(other)) => {
                let operation = if self.is_question { ARP_REQUEST } else { ARP_REPLY };
                let other_mac = to.filter(|_| !self.is_question).unwrap_or_default();
                let (sender, other) = (sender.octets(), other.octets());
                let fields = [&ARP_START[..], &[operation], &mac, &sender, &other_mac, &other];
                fill(&mut payload[..ARP_LEN], fields);
                (ethernet::ARP, to.unwrap_or(ethernet::BROADCAST))
            }
            _ => (ethernet::IPV6, self.emit_discovery(payload, mac, to)),
        };
        ethernet::emit_addresses(header, to, mac);
        ethernet::emit_untagged(header, ether_type);
    }

    /// Writes the solicitation or advertisement into `packet`, and returns the MAC to which it goes.
    fn emit_discovery(&self, packet: &mut [u8], mac: Mac, to: Option<Mac>) -> Mac {
        let other = Ipv6Addr::from(ip::octets(self.other));
        let destination = match to {
            _ if other.is_unspecified() => ALL_NODES,
            None if self.is_question => solicited_group(other),
            _ => other,
        };
        let solicited = if destination.is_multicast() { 0 } else { SOLICITED };
        let (kind, flags, target, option) = match self.is_question {
            true => (SOLICITATION, 0, self.other, SOURCE_MAC),
            false => (ADVERTISEMENT, FROM_ROUTER | solicited | OVERRIDE, self.sender, TARGET_MAC),
        };
        let addresses = [self.sender, destination.into()];
        let message = Header { addresses, protocol: ICMPV6, class: 0, ttl: u8::MAX }.emit(packet);
        let start = [kind, 0, 0, 0, flags, 0, 0, 0];
        fill(message, [&start[..], &ip::octets(target), &[option, 1], &mac]);
        icmp::seal(addresses, message);

        to.filter(|_| !destination.is_multicast()).unwrap_or(ipv6::multicast_mac(destination))
    }
}

fn fill<const N: usize>(bytes: &mut [u8], fields: [&[u8]; N]) {
    bytes.iter_mut().zip(fields.into_iter().flatten()).for_each(|(to, from)| *to = *from);
}

/// Returns the multicast group in which the MAC of `address` is asked for.
pub fn solicited_group(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(SOLICITED_NODES.to_bits() | address.to_bits() & 0xff_ffff)
}

/// Returns the link-local address of the interface with this MAC (RFC 4291 appendix A).
pub fn link_local([a, b, c, d, e, f]: Mac) -> Ipv6Addr {
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into()
}

#[cfg(test)]
mod tests {
    use pnet_packet::arp::ArpPacket;
    use pnet_packet::icmpv6::ndp::NeighborAdvertPacket;
    use proptest::prelude::*;

    use super::*;
    use crate::wire::testing::{damaged, seeded};

    const ASKER: Mac = [0xa; 6];
    const ROUTER: Mac = [2; 6];

    fn question(sender: &str, wanted: &str) -> Message {
        Message::question(sender.parse().unwrap(), ASKER, wanted.parse().unwrap())
    }

    fn frame(message: Message, to: Option<Mac>) -> Vec<u8> {
        let mut frame = vec![0; message.frame_len()];
        message.emit(&mut frame, to);
        frame
    }

    fn parse(frame: &[u8]) -> Option<Message> {
        let payload = frame.get(UNTAGGED_LEN..)?;
        Message::parse_arp(payload).or_else(|| Message::parse_discovery(&Packet::parse(payload)?))
    }

    #[test]
    fn questions_and_answers_read_back() {
        for (question, group) in [
            (question("198.18.0.1", "198.18.0.2"), [0xff; 6]),
            (question("2001:2::1", "2001:2::12:3456"), [0x33, 0x33, 0xff, 0x12, 0x34, 0x56]),
        ] {
            let (asked, answer) = (frame(question, None), question.answer(ROUTER));
            assert_eq!((parse(&asked), &asked[..6]), (Some(question), &group[..]));
            assert_eq!(parse(&frame(answer, Some(ASKER))), Some(answer));
            assert!((0..42).all(|len| parse(&asked[..len]).is_none()));
        }
    }

    #[test]
    fn another_parser_reads_our_answers() {
        let bytes = frame(question("198.18.0.1", "198.18.0.2").answer(ROUTER), Some(ASKER));
        let arp = ArpPacket::new(&bytes[UNTAGGED_LEN..]).unwrap();
        assert_eq!((arp.get_operation().0, arp.get_sender_hw_addr().octets()), (2, ROUTER));
        assert_eq!(arp.get_target_proto_addr(), Ipv4Addr::new(198, 18, 0, 1));

        // A node that only checks that the address is free has no address of its own to reply to.
        for (asker, flags, to) in [("2001:2::1", 0xe0, ASKER), ("::", 0xa0, [51, 51, 0, 0, 0, 1])] {
            let bytes = frame(question(asker, "2001:2::2").answer(ROUTER), Some(ASKER));
            let theirs = NeighborAdvertPacket::new(&bytes[54..]).unwrap();
            assert_eq!((theirs.get_flags(), &bytes[..6]), (flags, &to[..]));
            assert_eq!(theirs.get_target_addr().to_string(), "2001:2::2");
        }
    }

    #[test]
    fn a_solicitation_from_beyond_the_link_is_refused() {
        let mut bytes = frame(question("2001:2::1", "2001:2::2"), None);
        ip::decrement_ttl(&mut bytes[UNTAGGED_LEN..]);
        assert_eq!(parse(&bytes), None);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn whatever_parses_can_be_answered(bytes in prop_oneof![
            damaged(frame(question("198.18.0.1", "198.18.0.2"), None)),
            damaged(frame(question("2001:2::1", "2001:2::2"), None)),
        ]) {
            if let Some(message) = parse(&bytes) {
                let answer = parse(&frame(message.answer(ROUTER), Some(ASKER)));
                prop_assert_eq!(answer.map(|answer| answer.sender), Some(message.other));
            }
        }
    }
}
