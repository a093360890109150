//! The messages that a router sends by ICMP (RFC 792, RFC 1812 section 4.3) and ICMPv6 (RFC 4443).

use std::net::IpAddr;

use super::ip::{self, Header, Packet, is_one_host};
use super::{checksum, ipv4, ipv6};

const ICMP: u8 = 1;
pub(super) const ICMPV6: u8 = 58;
/// The bytes of an ICMP header: type, code, checksum, and four bytes that depend on the type.
const HEADER_LEN: usize = 8;
/// The length in bytes of the longest ICMP error over IPv4 (RFC 1812 section 4.3.2.3).
const LONGEST_V4_ERROR: usize = 576;

/// Why a packet was not delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Problem {
    /// The packet's TTL ran out.
    TimeExceeded,
    /// There is no route to the packet's destination.
    NoRoute,
    /// The packet's next hop did not reply to ARP or neighbour discovery.
    NoNeighbor,
    /// The packet is too long for a link with this MTU, and may not be fragmented.
    TooBig(u16),
    /// The packet's source address is valid on one link only.
    BeyondScope,
    /// The byte at this offset in the packet's header is invalid.
    BadHeader(u8),
    /// The packet was for the router itself, which has no open ports and no other protocol than ICMP.
    NoService,
}

impl Problem {
    /// Returns the type and code of the error about `packet`, and the four bytes after the error's checksum.
    fn encode(self, packet: &Packet) -> Option<([u8; 2], u32)> {
        let (v6, protocol) = match packet {
            Packet::V4(v4) => (false, Some(v4.protocol())),
            Packet::V6(v6) => (true, v6.upper_layer().map(|upper| upper.0)),
        };
        let (kinds, rest) = match self {
            Self::TimeExceeded => ([[11, 0], [3, 0]], 0),
            Self::NoRoute => ([[3, 0], [1, 0]], 0),
            Self::NoNeighbor => ([[3, 1], [1, 3]], 0),
            Self::TooBig(mtu) => ([[3, 4], [2, 0]], mtu.into()),
            Self::BeyondScope => ([[3, 13], [1, 2]], 0),
            Self::BadHeader(at) => ([[12, 0], [4, 0]], u32::from(at) << if v6 { 0 } else { 24 }),
            Self::NoService => match (v6, protocol?) {
                (false, ICMP) | (true, ICMPV6 | ipv6::NO_NEXT_HEADER) => return None,
                // This is how traceroute knows that it has arrived.
                (_, ip::UDP) | (true, ip::TCP) => ([[3, 3], [1, 4]], 0),
                // RFC 8200 section 4: the error points at the Next Header.
                (true, unknown) if unknown == packet.protocol() => ([[4, 1]; 2], 6),
                _ => ([[3, 2], [1, 4]], 0),
            },
        };
        Some((kinds[usize::from(v6)], rest))
    }
}

/// An ICMP error or echo reply that a router sends.
#[derive(Clone, Copy, Debug)]
pub struct Reply<'a> {
    header: Header,
    kind: [u8; 2],
    /// The four bytes after the checksum.
    rest: [u8; 4],
    body: &'a [u8],
}

impl<'a> Reply<'a> {
    fn header(packet: &Packet, source: IpAddr, ttl: u8) -> Header {
        let protocol = if source.is_ipv6() { ICMPV6 } else { ICMP };
        Header { addresses: [source, packet.source()], protocol, class: packet.class(), ttl }
    }

    /// Returns the ICMP error about the packet in `bytes`, cut to fit `mtu`. `source` must have the packet's IP
    /// version. Returns `None` where the standards forbid an error.
    pub fn error(
        bytes: &'a [u8],
        problem: Problem,
        source: IpAddr,
        ttl: u8,
        mtu: usize,
    ) -> Option<Self> {
        let packet = Packet::parse(bytes).filter(|packet| {
            may_draw_error(packet) && packet.source().is_ipv6() == source.is_ipv6()
        })?;
        let (kind, rest) = problem.encode(&packet)?;
        let (longest, header) = match source {
            IpAddr::V4(_) => (LONGEST_V4_ERROR, ipv4::MIN_HEADER_LEN),
            IpAddr::V6(_) => (ipv6::MIN_MTU, ipv6::HEADER_LEN),
        };
        let quoted = packet.total_len().min(longest.min(mtu).saturating_sub(header + HEADER_LEN));
        let header = Self::header(&packet, source, ttl);
        Some(Self { header, kind, rest: rest.to_be_bytes(), body: &bytes[..quoted] })
    }

    /// Returns the echo reply to `packet`, if `packet` is an echo request.
    pub fn echo(packet: &Packet<'a>, ttl: u8) -> Option<Self> {
        let (request, reply) = if packet.source().is_ipv6() { (128, 129) } else { (8, 0) };
        let (&rest, body) = message(packet, request)
            .filter(|_| is_one_host(packet.source()))?
            .split_first_chunk()?;
        let header = Self::header(packet, packet.destination(), ttl);
        Some(Self { header, kind: [reply, 0], rest, body })
    }

    /// Returns the length in bytes of the whole IP packet.
    pub fn total_len(&self) -> usize {
        let header =
            if self.header.protocol == ICMPV6 { ipv6::HEADER_LEN } else { ipv4::MIN_HEADER_LEN };
        header + HEADER_LEN + self.body.len()
    }

    /// Writes the IP packet into `packet`, which has [`Self::total_len`] bytes.
    pub fn emit(&self, packet: &mut [u8]) {
        let message = self.header.emit(packet);
        let [kind, code] = self.kind;
        message[..HEADER_LEN].copy_from_slice([[kind, code, 0, 0], self.rest].as_flattened());
        message[HEADER_LEN..].copy_from_slice(self.body);
        seal(self.header.addresses, message);
    }
}

/// Fills in the checksum of an ICMP `message`, whose checksum field must be zero.
pub(super) fn seal(addresses: [IpAddr; 2], message: &mut [u8]) {
    let checksum = !sum(addresses, message);
    message[2..4].copy_from_slice(&checksum.to_be_bytes());
}

/// Returns the ones' complement sum of a message, which for ICMPv6 covers a pseudo-header too.
pub(super) fn sum(addresses: [IpAddr; 2], message: &[u8]) -> u16 {
    if addresses[0].is_ipv4() {
        return checksum::sum([message]);
    }
    let [a, b] = (message.len() as u16).to_be_bytes();
    checksum::sum([addresses.map(ip::octets).as_flattened(), &[a, b, 0, ICMPV6], message])
}

/// Returns the bytes after the checksum, at least four, if `packet` is an intact ICMP message of the type `kind` and
/// code 0.
pub(super) fn message<'a>(packet: &Packet<'a>, kind: u8) -> Option<&'a [u8]> {
    let (message, addresses) = (packet.payload(), [packet.source(), packet.destination()]);
    let is_icmp = packet.is_whole()
        && packet.protocol() == if addresses[0].is_ipv6() { ICMPV6 } else { ICMP };
    let is_intact = || {
        message.len() >= HEADER_LEN
            && message[..2] == [kind, 0]
            && sum(addresses, message) == 0xffff
    };
    (is_icmp && is_intact()).then(|| &message[4..])
}

/// Returns whether an ICMP error may be sent about `packet`. RFC 1812 section 4.3.2.7 and RFC 4443 section 2.4 (e)
/// forbid one about an error, a later fragment of IPv4, or a packet that is not between two single hosts.
fn may_draw_error(packet: &Packet) -> bool {
    let is_no_error = match packet {
        // Of the types that are known, these are queries and their replies.
        Packet::V4(v4) if v4.protocol() == ICMP && v4.starts_payload() => {
            matches!(v4.payload().first(), Some(0 | 8..=10 | 13..=18))
        }
        Packet::V4(v4) => v4.starts_payload(),
        // 137 is a redirect.
        Packet::V6(v6) => v6.upper_layer().is_none_or(|(protocol, message)| {
            protocol != ICMPV6 || message.first().is_some_and(|&kind| kind >= 128 && kind != 137)
        }),
    };
    is_no_error && is_one_host(packet.source()) && is_one_host(packet.destination())
}

#[cfg(test)]
mod tests {

    use pnet_packet::{icmp, icmpv6};
    use proptest::prelude::*;

    use super::*;
    use crate::wire::ip::tests::packet;
    use crate::wire::testing::{damaged, seeded};

    fn router() -> [IpAddr; 2] {
        ["198.19.0.1", "2001:2::1:1"].map(|text| text.parse().unwrap())
    }

    /// Returns the reply's bytes, after checking its checksum against another implementation.
    fn emitted(reply: Reply) -> Vec<u8> {
        let mut bytes = vec![0; reply.total_len()];
        reply.emit(&mut bytes);
        let packet = Packet::parse(&bytes).unwrap();
        let theirs = match packet {
            Packet::V4(v4) => icmp::checksum(&icmp::IcmpPacket::new(v4.payload()).unwrap()),
            Packet::V6(v6) => icmpv6::checksum(
                &icmpv6::Icmpv6Packet::new(v6.payload()).unwrap(),
                &v6.source(),
                &v6.destination(),
            ),
        };
        assert_eq!(packet.payload()[2..4], theirs.to_be_bytes());
        bytes
    }

    fn error_about(bytes: &[u8]) -> Option<Vec<u8>> {
        let about = |source| Reply::error(bytes, Problem::TimeExceeded, source, 64, 1500);
        router().into_iter().find_map(about).map(emitted)
    }

    /// Returns an ICMP message from the first host to the second.
    fn request(v6: bool, kind: u8, ttl: u8, body: &[u8]) -> Vec<u8> {
        let other = packet(v6, 0, &[], 60);
        let other = Packet::parse(&other).unwrap();
        let mut header = Reply::header(&other, other.source(), ttl);
        header.addresses[1] = other.destination();
        let (&rest, body) = body.split_first_chunk().unwrap();
        emitted(Reply { header, kind: [kind, 0], rest, body })
    }

    #[test]
    fn an_error_quotes_as_much_as_fits() {
        for (v6, header, longest, kind) in [(false, 20, 576, 11), (true, 40, 1280, 3)] {
            for len in [61, 1500] {
                let original = packet(v6, ip::UDP, &[], len);
                let error = error_about(&original).unwrap();
                assert_eq!((error.len(), error[header]), ((header + 8 + len).min(longest), kind));
                assert!(original.starts_with(&error[header + 8..]));
                let [original, error] =
                    [&original, &error].map(|bytes| Packet::parse(bytes).unwrap());
                assert_eq!(
                    (error.source(), error.destination()),
                    (router()[usize::from(v6)], original.source())
                );
            }
        }
    }

    #[test]
    fn no_error_is_sent_about_an_error_or_multicast() {
        for v6 in [false, true] {
            let about_echo =
                error_about(&request(v6, if v6 { 128 } else { 8 }, 1, &[0; 4])).unwrap();
            assert_eq!(error_about(&about_echo), None);
        }
        let fragment = |start: &[u8]| error_about(&packet(true, 44, start, 100)).is_some();
        assert!(
            fragment(&[17, 0, 0, 1])
                && fragment(&[17, 0, 0, 9])
                && !fragment(&[58, 0, 0, 1, 0, 0, 0, 0, 3])
        );
        let mut multicast = packet(true, ip::UDP, &[], 100);
        multicast[24] = 0xff;
        assert_eq!(error_about(&multicast), None);
    }

    #[test]
    fn an_echo_comes_back_unless_it_is_damaged() {
        for (v6, kind, answer) in [(false, 8, 0), (true, 128, 129)] {
            let mut bytes = request(v6, kind, 9, b"idsq and an odd payload");
            let reply = emitted(Reply::echo(&Packet::parse(&bytes).unwrap(), 64).unwrap());
            assert!(
                reply.ends_with(b"idsq and an odd payload")
                    && Packet::parse(&reply).unwrap().payload()[0] == answer
            );
            *bytes.last_mut().unwrap() ^= 1;
            assert!(Reply::echo(&Packet::parse(&bytes).unwrap(), 64).is_none());
        }
    }

    #[test]
    fn an_unknown_next_header_is_pointed_at() {
        let about = |protocol| {
            let original = packet(true, protocol, &[], 60);
            Reply::error(&original, Problem::NoService, router()[1], 64, 1500)
                .map(|error| (error.kind, error.rest[3]))
        };
        assert_eq!([200, ip::UDP, 59].map(about), [Some(([4, 1], 6)), Some(([1, 4], 0)), None]);
    }

    #[test]
    fn too_big_has_the_mtu_where_each_version_looks_for_it() {
        for (v6, start) in [(false, [3, 4]), (true, [2, 0])] {
            let (original, source) = (packet(v6, ip::TCP, &[], 1500), router()[usize::from(v6)]);
            let error = Reply::error(&original, Problem::TooBig(1400), source, 64, 1500);
            let error = emitted(error.unwrap());
            let message = Packet::parse(&error).unwrap().payload();
            assert_eq!((&message[..2], &message[4..8]), (&start[..], &[0, 0, 5, 0x78][..]));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn whatever_is_answered_is_answered_validly(
            bytes in prop_oneof![damaged(request(true, 128, 9, &[0; 4])),  damaged(request(false, 8, 9, &[0; 4])), damaged(packet(true, 0, &[60, 0], 60))],
        ) {
            let packet = Packet::parse(&bytes);
            let echo = packet.and_then(|packet| Reply::echo(&packet, 64)).map(emitted);
            for reply in echo.into_iter().chain(error_about(&bytes)) {
                prop_assert_eq!(Packet::parse(&reply).map(|reply| reply.destination()), packet.map(|packet| packet.source()));
            }
        }
    }
}
