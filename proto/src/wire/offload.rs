//! The offloads that a NIC does for its host: it finishes checksums, segments long frames into packets, and merges
//! packets of one TCP stream. A `virtio_net_hdr` describes the work in both directions.
//!
//! All frames here have no tag.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::ethernet::{self, UNTAGGED_LEN};
use super::ip::{self, Packet, Shape, TCP, UDP, UDP_LEN};
use super::ipv4::{self, IDENTIFICATION, set_word, word};
use super::{checksum, ipv6};

/// The most bytes of headers in a merged frame.
pub const LONGEST_HEADERS: usize = UNTAGGED_LEN + ipv6::HEADER_LEN + 60;

const NEEDS_CHECKSUM: u8 = 1;
const CUT_NOTHING: u8 = 0;
const CUT_TCP_V4: u8 = 1;
const CUT_TCP_V6: u8 = 4;
const CUT_UDP: u8 = 5;
/// The flag that is added to the kind of segmentation if the first packet has CWR.
const WITH_ECN: u8 = 0x80;

const TCP_LEN: usize = 20;
const TCP_SEQUENCE: usize = 4;
const TCP_OFFSET: usize = 12;
const TCP_FLAGS: usize = 13;
const TCP_CHECKSUM: usize = 16;
const UDP_CHECKSUM: usize = 6;
const FIN: u8 = 0x01;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const ECE: u8 = 0x40;
const CWR: u8 = 0x80;

/// `virtio_net_hdr`: the work that is left to do on a frame. The default asks for none.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Work {
    flags: u8,
    cut: u8,
    headers_len: u16,
    segment_len: u16,
    checksum_start: u16,
    checksum_offset: u16,
}

/// The packets into which a host's frame is segmented. Most frames make one packet.
#[derive(Clone, Copy, Debug)]
pub struct Cut<'a> {
    work: Work,
    /// The headers that each packet repeats. They are empty if the frame stays whole.
    headers: &'a [u8],
    payload: &'a [u8],
    segment_len: usize,
}

impl<'a> Cut<'a> {
    /// Returns the segmentation of `frame`, or `None` if `work` does not fit `frame`, or is of a kind that hosts are
    /// not offered.
    #[inline]
    pub fn new(work: Work, frame: &'a [u8]) -> Option<Self> {
        let start = usize::from(work.checksum_start);
        if work.cut == CUT_NOTHING {
            let field_end = start + usize::from(work.checksum_offset) + 2;
            let fits = work.flags & NEEDS_CHECKSUM == 0 || field_end <= frame.len();
            let whole = Self { work, headers: &[], payload: frame, segment_len: frame.len() };
            return (fits && !frame.is_empty()).then_some(whole);
        }
        let transport_len = match work.cut & !WITH_ECN {
            CUT_TCP_V4 | CUT_TCP_V6 => tcp_header_len(frame.get(start..)?)?,
            CUT_UDP if work.cut == CUT_UDP => UDP_LEN,
            _ => return None,
        };
        let packet = Packet::parse(frame.get(UNTAGGED_LEN..)?)?;
        let ip_end = UNTAGGED_LEN + packet.total_len() - packet.payload().len();
        let (headers, payload) = frame.split_at_checked(start + transport_len)?;
        let segment_len = usize::from(work.segment_len);
        (start >= ip_end && segment_len > 0).then_some(Self { work, headers, payload, segment_len })
    }

    /// Returns the length of each packet's frame.
    #[inline]
    pub fn lens(&self) -> impl Iterator<Item = usize> {
        self.payload.chunks(self.segment_len).map(|segment| self.headers.len() + segment.len())
    }

    /// Writes the packet with this `index` into `frame`, which must have the length that [`Self::lens`] returns for it.
    #[inline(always)]
    pub fn emit(&self, index: usize, frame: &mut [u8]) {
        let (offset, start) = (index * self.segment_len, usize::from(self.work.checksum_start));
        let (headers, payload) = frame.split_at_mut(self.headers.len());
        let is_last = offset + payload.len() == self.payload.len();
        headers.copy_from_slice(self.headers);
        payload.copy_from_slice(&self.payload[offset..][..payload.len()]);
        if self.headers.is_empty() {
            if self.work.flags & NEEDS_CHECKSUM != 0 {
                finish(&mut frame[start..], self.work.checksum_offset.into());
            }
            return;
        }

        let len = frame.len();
        let (packet, transport) = frame[UNTAGGED_LEN..].split_at_mut(start - UNTAGGED_LEN);
        set_len(packet, len - UNTAGGED_LEN, index as u16);
        let (protocol, field) = if self.work.cut == CUT_UDP {
            set_word(transport, 4, transport.len() as u16);
            (UDP, UDP_CHECKSUM)
        } else {
            let sequence = sequence(transport).wrapping_add(offset as u32);
            transport[TCP_SEQUENCE..][..4].copy_from_slice(&sequence.to_be_bytes());
            transport[TCP_FLAGS] &= if is_last { !0 } else { !(FIN | PSH) };
            transport[TCP_FLAGS] &=
                if index == 0 || self.work.cut & WITH_ECN == 0 { !0 } else { !CWR };
            (TCP, TCP_CHECKSUM)
        };
        set_word(transport, field, pseudo_sum(packet, protocol, transport.len()));
        finish(transport, field);
    }
}

/// Packets of one TCP stream that follow each other, and can be given to a host as one.
#[derive(Clone, Copy, Debug)]
pub struct Merge<'a> {
    first: Segment<'a>,
    count: u16,
    payload_len: usize,
    is_pushed: bool,
    is_closed: bool,
}

impl<'a> Merge<'a> {
    /// Starts a merge with `frame`. Returns `None` if no packet could be merged after it.
    #[inline]
    pub fn new(frame: &'a [u8]) -> Option<Self> {
        let first = Segment::parse(frame).filter(|first| first.tcp[TCP_FLAGS] & PSH == 0)?;
        let payload_len = first.payload.len();
        Some(Self { first, count: 1, payload_len, is_pushed: false, is_closed: false })
    }

    /// Returns the payload of the first frame.
    pub fn first_payload(&self) -> &'a [u8] {
        self.first.payload
    }

    /// Adds `frame` if it comes next in the stream, and returns its payload. The host checks no checksum of a merged
    /// frame, so a damaged packet is not merged.
    #[inline(always)]
    pub fn add(&mut self, frame: &'a [u8]) -> Option<&'a [u8]> {
        let (first, next) = (self.first, Segment::parse(frame).filter(|_| !self.is_closed)?);
        let len = first.ip.len() + first.tcp.len() + self.payload_len + next.payload.len();
        let follows = first.is_like(&next, self.count)
            && sequence(next.tcp) == sequence(first.tcp).wrapping_add(self.payload_len as u32)
            && next.payload.len() <= first.payload.len()
            && len <= u16::MAX.into();
        if !(follows && next.is_intact() && (self.count > 1 || first.is_intact())) {
            return None;
        }
        self.count += 1;
        self.payload_len += next.payload.len();
        self.is_pushed = next.tcp[TCP_FLAGS] & PSH != 0;
        self.is_closed = self.is_pushed || next.payload.len() < first.payload.len();
        Some(next.payload)
    }

    /// Writes the headers that go before all payloads. Returns the frame's [`Work`], and the headers' length in bytes.
    pub fn emit(&self, headers: &mut [u8; LONGEST_HEADERS]) -> (Work, usize) {
        let Segment { frame, ip, tcp, payload } = self.first;
        let (start, len) = (UNTAGGED_LEN + ip.len(), UNTAGGED_LEN + ip.len() + tcp.len());
        headers[..len].copy_from_slice(&frame[..len]);
        let (packet, transport) = headers[UNTAGGED_LEN..].split_at_mut(ip.len());
        set_len(packet, len - UNTAGGED_LEN + self.payload_len, 0);
        transport[TCP_FLAGS] |= if self.is_pushed { PSH } else { 0 };
        set_word(transport, TCP_CHECKSUM, pseudo_sum(packet, TCP, tcp.len() + self.payload_len));
        let work = Work {
            flags: NEEDS_CHECKSUM,
            cut: if ip.len() == ipv6::HEADER_LEN { CUT_TCP_V6 } else { CUT_TCP_V4 },
            headers_len: len as u16,
            segment_len: payload.len() as u16,
            checksum_start: start as u16,
            checksum_offset: TCP_CHECKSUM as u16,
        };
        (work, len)
    }
}

/// A TCP packet with data and no special flag, in its parts.
#[derive(Clone, Copy, Debug)]
struct Segment<'a> {
    frame: &'a [u8],
    ip: &'a [u8],
    tcp: &'a [u8],
    payload: &'a [u8],
}

impl<'a> Segment<'a> {
    #[inline(always)]
    fn parse(frame: &'a [u8]) -> Option<Self> {
        let packet = packet_in(frame).filter(|p| p.protocol() == TCP && p.is_whole())?;
        let has_options = matches!(packet, Packet::V4(v4) if v4.has_options());
        let ip = &frame[UNTAGGED_LEN..][..packet.total_len() - packet.payload().len()];
        let (tcp, payload) =
            packet.payload().split_at_checked(tcp_header_len(packet.payload())?)?;
        let is_plain = !has_options && tcp[TCP_FLAGS] & !(PSH | ECE) == ACK && !payload.is_empty();
        is_plain.then_some(Self { frame, ip, tcp, payload })
    }

    /// Returns whether `other`, which comes `later` packets after this one, has the headers that segmentation would
    /// give it.
    #[inline(always)]
    fn is_like(&self, other: &Self, later: u16) -> bool {
        let ([a, b], [s, t]) = ([self.ip, other.ip], [self.tcp, other.tcp]);
        let same_ip = match (a.len(), b.len()) {
            (ipv6::HEADER_LEN, ipv6::HEADER_LEN) => a[..4] == b[..4] && a[6..40] == b[6..40],
            (ipv4::MIN_HEADER_LEN, ipv4::MIN_HEADER_LEN) => {
                (a[1] == b[1] && a[6..10] == b[6..10] && a[12..20] == b[12..20])
                    && word(b, IDENTIFICATION) == word(a, IDENTIFICATION).wrapping_add(later)
            }
            _ => false,
        };
        same_ip
            && (s[..4] == t[..4] && s[8..13] == t[8..13] && s[14..16] == t[14..16])
            && s[TCP_FLAGS] == t[TCP_FLAGS] & !PSH
            && s[18..] == t[18..]
    }

    #[inline(always)]
    fn is_intact(&self) -> bool {
        let len = self.tcp.len() + self.payload.len();
        let transport = &self.frame[UNTAGGED_LEN + self.ip.len()..][..len];
        checksum::sum([&pseudo_sum(self.ip, TCP, len).to_be_bytes(), transport]) == 0xffff
    }
}

/// Returns whether the sender of `frame` has left its TCP or UDP checksum to a NIC that was not there.
#[inline]
pub fn is_unfinished(frame: &[u8]) -> bool {
    let Some(packet) = packet_in(frame).filter(|packet| packet.ports().is_some()) else {
        return false;
    };
    let (transport, protocol) = (packet.payload(), packet.protocol());
    let field = if protocol == TCP { TCP_CHECKSUM } else { UDP_CHECKSUM };
    let pseudo = pseudo_sum(&frame[UNTAGGED_LEN..], protocol, transport.len()).to_be_bytes();
    transport.get(field..field + 2) == Some(&pseudo)
        && checksum::sum([&pseudo, transport]) != 0xffff
}

#[inline(always)]
fn packet_in(frame: &[u8]) -> Option<Packet<'_>> {
    let (header, packet) = frame.split_at_checked(UNTAGGED_LEN)?;
    Packet::parse(packet)
        .filter(|_| word(header, ethernet::ADDRESSES_LEN) == ip::ether_type(packet))
}

#[inline]
fn tcp_header_len(tcp: &[u8]) -> Option<usize> {
    Some(usize::from(tcp.get(TCP_OFFSET)? >> 4) * 4).filter(|&len| len >= TCP_LEN)
}

#[inline(always)]
fn sequence(tcp: &[u8]) -> u32 {
    u32::from(word(tcp, TCP_SEQUENCE)) << 16 | u32::from(word(tcp, TCP_SEQUENCE + 2))
}

/// Sets the total length of the IP header at the start of `packet`, and advances IPv4's identification by `later`.
#[inline(always)]
fn set_len(packet: &mut [u8], len: usize, later: u16) {
    if ip::ether_type(packet) == ethernet::IPV6 {
        return set_word(packet, ipv6::PAYLOAD_LEN, (len - ipv6::HEADER_LEN) as u16);
    }
    set_word(packet, ipv4::TOTAL_LEN, len as u16);
    set_word(packet, IDENTIFICATION, word(packet, IDENTIFICATION).wrapping_add(later));
    Shape::with(packet[0], |shape| ipv4::seal(&mut packet[..shape.len]));
}

/// Returns the sum of the pseudo-header, which is what a host leaves in a checksum that is to be finished.
#[inline(always)]
fn pseudo_sum(packet: &[u8], protocol: u8, len: usize) -> u16 {
    let [a, b] = (len as u16).to_be_bytes();
    match ip::ether_type(packet) {
        ethernet::IPV6 => checksum::sum([&packet[8..40], &[0, protocol, a, b]]),
        _ => checksum::sum([&packet[12..20], &[0, protocol, a, b]]),
    }
}

#[inline(always)]
fn finish(transport: &mut [u8], field: usize) {
    // To UDP, zero would mean that there is no checksum.
    let checksum = Some(!checksum::sum([transport])).filter(|&sum| sum != 0).unwrap_or(0xffff);
    set_word(transport, field, checksum);
}

#[cfg(test)]
mod tests {
    use pnet_packet::{tcp, udp};
    use proptest::prelude::*;

    use super::*;
    use crate::wire::ip::tests::packet;
    use crate::wire::testing::{damaged, seeded};

    /// Returns a frame as a host hands it over, with 12 bytes of TCP options.
    fn long_frame(v6: bool, protocol: u8, payload: usize, segment_len: u16) -> (Work, Vec<u8>) {
        let tcp = [0, 7, 0, 9, 255, 255, 255, 0, 0, 0, 0, 1, 0x80, ACK | PSH, 1, 0, 0, 0, 0, 0];
        let (ip_len, cut) = if v6 { (40, CUT_TCP_V6) } else { (20, CUT_TCP_V4) };
        let (len, field, cut) =
            if protocol == TCP { (32, TCP_CHECKSUM, cut) } else { (8, UDP_CHECKSUM, CUT_UDP) };
        let mut packet = packet(v6, protocol, &tcp[..len.min(20)], ip_len + len + payload);
        let pseudo = pseudo_sum(&packet, protocol, len + payload);
        set_word(&mut packet, ip_len + field, pseudo);
        let work = Work {
            flags: NEEDS_CHECKSUM,
            cut,
            headers_len: (14 + ip_len + len) as u16,
            segment_len,
            checksum_start: 14 + ip_len as u16,
            checksum_offset: field as u16,
        };
        (work, [&[0; 12][..], &ip::ether_type(&packet).to_be_bytes(), &packet].concat())
    }

    fn cut(work: Work, frame: &[u8]) -> Vec<Vec<u8>> {
        let Some(cut) = Cut::new(work, frame) else { return Vec::new() };
        let emit = |(index, len)| {
            let mut frame = vec![0; len];
            cut.emit(index, &mut frame);
            frame
        };
        cut.lens().enumerate().map(emit).collect()
    }

    /// Returns whether another implementation agrees with the frame's checksum.
    fn is_right(frame: &[u8]) -> bool {
        let packet = packet_in(frame).unwrap();
        let [as_tcp, as_udp] = [packet.payload(); 2];
        let (tcp, udp) =
            (|| tcp::TcpPacket::new(as_tcp).unwrap(), || udp::UdpPacket::new(as_udp).unwrap());
        match (packet, packet.protocol()) {
            (Packet::V4(p), TCP) => {
                tcp::ipv4_checksum(&tcp(), &p.source(), &p.destination())
                    == tcp().get_checksum() % 0xffff
            }
            (Packet::V6(p), TCP) => {
                tcp::ipv6_checksum(&tcp(), &p.source(), &p.destination())
                    == tcp().get_checksum() % 0xffff
            }
            (Packet::V4(p), _) => {
                udp::ipv4_checksum(&udp(), &p.source(), &p.destination()) == udp().get_checksum()
            }
            (Packet::V6(p), _) => {
                udp::ipv6_checksum(&udp(), &p.source(), &p.destination()) == udp().get_checksum()
            }
        }
    }

    #[test]
    fn a_short_frame_gets_its_checksum_and_is_known_without_it() {
        for (v6, protocol) in [(false, TCP), (true, TCP), (false, UDP), (true, UDP)] {
            let (work, frame) = long_frame(v6, protocol, 33, 0);
            let finished = &cut(Work { cut: CUT_NOTHING, ..work }, &frame)[0];
            assert!(is_unfinished(&frame) && !is_unfinished(finished) && is_right(finished));
        }
    }

    #[test]
    fn a_gap_or_a_damaged_packet_is_not_merged() {
        let (work, frame) = long_frame(false, TCP, 4000, 1000);
        let mut frames = cut(work, &frame);
        frames[2][500] ^= 1;
        let mut merge = Merge::new(&frames[0]).unwrap();
        let added = [3, 1, 2, 3].map(|index| merge.add(&frames[index]).is_some());
        assert_eq!(added, [false, true, false, false]);
        assert!(Merge::new(&frames[2]).unwrap().add(&frames[3]).is_none());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn merging_undoes_cutting(v6: bool, len in 1500..20_000usize, segment_len in 88..1449u16) {
            let (work, frame) = long_frame(v6, TCP, len, segment_len);
            let frames = cut(work, &frame);
            prop_assert!(frames.len() == len.div_ceil(segment_len.into()) && frames.iter().all(|f| is_right(f)));

            let (mut merge, mut headers) = (Merge::new(&frames[0]).unwrap(), [0; LONGEST_HEADERS]);
            let mut payload = merge.first_payload().to_vec();
            frames[1..].iter().for_each(|frame| payload.extend(merge.add(frame).unwrap()));
            let (merged, len) = merge.emit(&mut headers);
            prop_assert_eq!((merged, [&headers[..len], &payload].concat()), (work, frame));
        }

        #[test]
        fn datagrams_are_cut_apart(v6: bool, len in 1..5000usize) {
            let (work, frame) = long_frame(v6, UDP, len, 700);
            let frames = cut(work, &frame);
            let datagrams = frames.iter().map(|frame| packet_in(frame).unwrap().payload());
            prop_assert!(datagrams.clone().all(|udp| usize::from(word(udp, 4)) == udp.len()));
            prop_assert!(frames.iter().all(|frame| is_right(frame)));
            prop_assert!(datagrams.flat_map(|udp| &udp[8..]).eq(&frame[work.headers_len.into()..]));
        }

        #[test]
        fn no_request_causes_a_panic(
            bytes in any::<bool>().prop_flat_map(|v6| {
                let (work, frame) = long_frame(v6, TCP, 40, 16);
                damaged([work.as_bytes(), &frame].concat())
            }),
        ) {
            if let Ok((work, frame)) = Work::read_from_prefix(&bytes) {
                let frames = cut(work, frame);
                prop_assert!(frames.iter().all(|packet| packet.len() <= frame.len()));
                let mut merge = Merge::new(frame);
                frames.iter().for_each(|frame| _ = merge.as_mut().map(|merge| merge.add(frame)));
            }
        }
    }
}
