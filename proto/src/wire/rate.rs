//! The shim of rate control, and its feedback (ACKs and CNPs). Both go from one adapter to another, under a protocol
//! number for experiments (RFC 3692).
//!
//! ```text
//! IP | INT | this shim | repair's shim | the original payload
//! ```

use smallvec::SmallVec;
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::ip::{self, Header, Packet, Shape};
use super::ipv4;
use super::link_report::LinkReport;
use crate::{HostId, Time, address};

/// The IP protocol that marks both the shim of rate control and its feedback.
pub const PROTOCOL: u8 = 254;
/// The bytes that the shim adds to a host's packet.
pub const LEN: usize = size_of::<Raw>();
/// The most links that one feedback packet reports, so that it fits the smallest MTU.
pub const MAX_LINKS: usize = 32;

const IS_FEEDBACK: u8 = 0x80;
/// The flag that asks for feedback in a shim, and echoes an ECN mark in feedback.
const SIGNAL: u8 = 0x40;

const ECN: u8 = 3;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    flow_hash: U16,
    flags: u8,
    protocol: u8,
    host: U16,
    ttl: u8,
    stamp: [u8; 5],
    sequence: U32,
}

/// A reading of one adapter's clock: nanoseconds in 40 bits, which wrap after 18 minutes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp(u64);

impl Stamp {
    const SPARE_BITS: u32 = 24;

    /// Returns the stamp of `time`, modulo 2^40 nanoseconds.
    #[inline]
    pub fn new(time: Time) -> Self {
        Self::wrap(time.as_nanos())
    }

    #[inline]
    fn wrap(nanos: u64) -> Self {
        Self(nanos & u64::MAX >> Self::SPARE_BITS)
    }

    /// Returns `self - other`, modulo 2^40. If the stamps are from two clocks, the result includes their offset.
    #[inline]
    pub fn minus(self, other: Self) -> Self {
        Self::wrap(self.0.wrapping_sub(other.0))
    }

    /// Returns the time by which this stamp is ahead of `other`, or `None` if it is behind.
    #[inline]
    pub fn lead(self, other: Self) -> Option<Time> {
        let lead = self.minus(other).0;
        ((lead << Self::SPARE_BITS) as i64 >= 0).then_some(Time::nanos(lead))
    }
}

/// The fields that identify a packet in its shim, and that feedback echoes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket {
    /// The flow hash by which routers choose a path (ECMP).
    pub flow_hash: u16,

    /// The host whose adapter wrote the ticket.
    pub host: HostId,
    /// The time at which the packet left its sender, on the sender's clock.
    pub stamp: Stamp,
    /// The bytes that the sender has sent under the packet's rate or window, up to the packet's end.
    pub sequence: u32,
}

impl Ticket {
    #[inline]
    fn parse<'a>(packet: &Packet<'a>) -> Option<(Self, &'a Raw, &'a [u8])> {
        let (raw, rest) = Raw::ref_from_prefix(packet.payload())
            .ok()
            .filter(|_| packet.protocol() == PROTOCOL)?;
        let [a, b, c, d, e] = raw.stamp;
        let ticket = Self {
            flow_hash: raw.flow_hash.get(),

            host: HostId::new(raw.host.get().into()),
            stamp: Stamp(u64::from_be_bytes([0, 0, 0, a, b, c, d, e])),
            sequence: raw.sequence.get(),
        };
        Some((ticket, raw, rest))
    }

    #[inline]
    fn raw(&self, flags: u8, protocol: u8, ttl: u8) -> Raw {
        let [_, _, _, stamp @ ..] = self.stamp.0.to_be_bytes();
        let (flow_hash, host) = (self.flow_hash.into(), (self.host.index() as u16).into());

        Raw { flow_hash, flags, protocol, host, ttl, stamp, sequence: self.sequence.into() }
    }
}

/// Returns the flow hash of a packet without INT that has a shim or is feedback.
#[inline]
pub fn flow_hash(packet: &Packet) -> Option<u16> {
    Ticket::parse(packet).map(|(ticket, ..)| ticket.flow_hash)
}

/// Returns whether a packet is feedback: an ACK or CNP of rate control.
#[inline(always)]
pub fn is_feedback(packet: &Packet) -> bool {
    packet.protocol() == PROTOCOL && packet.payload().get(2).is_some_and(|f| f & IS_FEEDBACK != 0)
}

/// Returns the protocol of the host's packet behind the shim that starts `payload`, or `None` for feedback.
#[inline]
pub fn inner_protocol(payload: &[u8]) -> Option<u8> {
    let (raw, _) = Raw::ref_from_prefix(payload).ok()?;
    (raw.flags & IS_FEEDBACK == 0).then_some(raw.protocol)
}

/// The shim of rate control on a host's packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shim {
    /// The fields that identify the packet.
    pub ticket: Ticket,
    /// Whether the sender wants feedback for the packet.
    pub asks: bool,
    /// The packet's TTL as it left the sender.
    pub ttl: u8,
}

impl Shim {
    /// Reads the shim of a packet without INT.
    #[inline]
    pub fn parse(packet: &Packet) -> Option<Self> {
        let (ticket, raw, _) = Ticket::parse(packet).filter(|_| !is_feedback(packet))?;
        Some(Self { ticket, asks: raw.flags & SIGNAL != 0, ttl: raw.ttl })
    }

    /// Puts the shim into a packet, and makes the packet ECN-capable if `wants_marks` is set. `buffer` is [`LEN`] bytes
    /// of room, then a parsed packet.
    #[inline]
    pub fn insert(&self, buffer: &mut [u8], wants_marks: bool) {
        let ecn = ip::ecn(&buffer[LEN..]);
        Shape::with(buffer[LEN], |shape| {
            let (len, start) = (buffer.len(), &mut buffer[..shape.len + LEN]);
            start.copy_within(LEN.., 0);
            let protocol = shape.refit(start, len, Some(PROTOCOL));
            let raw = self.ticket.raw((SIGNAL * u8::from(self.asks)) | ecn, protocol, self.ttl);
            start[shape.len..].copy_from_slice(raw.as_bytes());
        });
        if wants_marks && ecn == ip::NOT_ECT {
            ip::set_ecn(buffer, ip::ECT);
        }
    }
}

/// Takes the shim out of a host's packet that has no padding. An ECN mark stays unless the host's own packet was not
/// ECN-capable. Returns the bytes by which the packet's start has moved: [`LEN`], or 0 for any other packet.
#[inline]
pub fn remove(packet: &mut [u8]) -> usize {
    let raw = Packet::parse(packet).as_ref().and_then(Ticket::parse).map(|found| found.1);
    let Some(&Raw { flags, protocol, .. }) = raw.filter(|raw| raw.flags & IS_FEEDBACK == 0) else {
        return 0;
    };
    Shape::with(packet[0], |shape| {
        packet.copy_within(..shape.len, LEN);
        let original = &mut packet[LEN..];
        shape.refit(original, original.len(), Some(protocol));
    });
    if flags & ECN == ip::NOT_ECT && ip::ecn(&packet[LEN..]) != ip::NOT_ECT {
        ip::set_ecn(&mut packet[LEN..], ip::NOT_ECT);
    }
    LEN
}

/// What a receiver has measured of one packet. It follows the header of the shim's feedback, or of a flow's ACK:
/// 4 bytes of queueing delay, and 8 for each link.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Measurement {
    /// The time by which the packet took longer than the quickest like it. The field saturates at 4.29 s.
    pub queueing_delay: Time,
    /// The INT metadata of the packet's links.
    pub links: SmallVec<[LinkReport; MAX_LINKS]>,
}

impl Measurement {
    /// Returns the bytes that a measurement with `links` link reports takes.
    pub fn len_with(links: usize) -> usize {
        size_of::<U32>() + links * LinkReport::LEN
    }

    /// Reads the measurement that fills `bytes`.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (delay, rest) = U32::read_from_prefix(bytes).ok()?;
        let (links, []) = rest.as_chunks() else { return None };
        let links = links.iter().copied().map(LinkReport::from_bytes);
        Some(Self {
            queueing_delay: Time::nanos(delay.get().into()),
            links: links.take(MAX_LINKS).collect(),
        })
    }

    /// Fills `bytes` with the queueing delay and as many links as fit.
    pub fn emit(&self, bytes: &mut [u8]) {
        let delay = u32::try_from(self.queueing_delay.as_nanos()).unwrap_or(u32::MAX);
        let (start, rest) = bytes.split_at_mut(size_of::<U32>());
        start.copy_from_slice(&delay.to_be_bytes());
        for (link, place) in self.links.iter().zip(rest.as_chunks_mut().0) {
            *place = link.to_bytes();
        }
    }
}

/// The ACK or CNP for a packet with the shim. Its header is like the shim's, and a [`Measurement`] follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feedback {
    /// The packet's ticket, but with the receiver as its host, and with a hash of both hosts.
    pub ticket: Ticket,
    /// Whether the packet had an ECN mark.
    pub is_marked: bool,
}

impl Feedback {
    /// Returns the length in bytes of a feedback packet with `links` link reports.
    pub fn packet_len(links: usize) -> usize {
        ipv4::MIN_HEADER_LEN + LEN + Measurement::len_with(links)
    }

    /// Reads a feedback packet.
    #[inline]
    pub fn parse(packet: &Packet) -> Option<(Self, Measurement)> {
        let (ticket, raw, rest) = Ticket::parse(packet).filter(|_| is_feedback(packet))?;
        Some((Self { ticket, is_marked: raw.flags & SIGNAL != 0 }, Measurement::parse(rest)?))
    }

    /// Writes the feedback for the host `to` into `packet`, which has [`Self::packet_len`] bytes.
    pub fn emit(
        &self,
        to: HostId,
        [class, ttl]: [u8; 2],
        measurement: &Measurement,
        packet: &mut [u8],
    ) {
        let addresses = [self.ticket.host, to].map(|host| address::of_host(host).into());
        let payload = Header { addresses, protocol: PROTOCOL, class, ttl }.emit(packet);
        let flags = IS_FEEDBACK | (SIGNAL * u8::from(self.is_marked));
        payload[..LEN].copy_from_slice(self.ticket.raw(flags, 0, 0).as_bytes());
        measurement.emit(&mut payload[LEN..]);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Rate;
    use crate::wire::testing::{damaged, seeded};

    const TICKET: Ticket = Ticket {
        flow_hash: 0xc102,

        host: HostId::new(0x0304),
        stamp: Stamp(0x05_0607_0809),
        sequence: 0x0a0b_0c0d,
    };
    const SHIM: Shim = Shim { ticket: TICKET, asks: true, ttl: 64 };

    fn with_shim(packet: &[u8]) -> Vec<u8> {
        let mut buffer = [&[0; LEN], packet].concat();
        SHIM.insert(&mut buffer, true);
        buffer
    }

    fn feedback() -> (Feedback, Measurement, Vec<u8>) {
        let feedback = Feedback { ticket: TICKET, is_marked: true };
        let links = [7, 9]
            .map(|id| LinkReport::new(id, Rate::bps(1 << 30), 1500, [800, 80]))
            .into_iter()
            .collect();
        let measurement = Measurement { queueing_delay: Time::micros(3), links };
        let mut packet = vec![0; Feedback::packet_len(2)];
        feedback.emit(HostId::new(1), [3, 64], &measurement, &mut packet);
        (feedback, measurement, packet)
    }

    #[test]
    fn a_host_gets_its_packet_back_and_a_mark_only_if_it_takes_part() {
        for (v6, ecn, is_marked) in (0..16).map(|case| (case & 8 != 0, case & 3, case & 4 != 0)) {
            let mut original = ip::tests::packet(v6, ip::UDP, &[1; 4], 60);
            ip::set_ecn(&mut original, ecn);
            let mut packet = with_shim(&original);
            assert_ne!(ip::ecn(&packet), ip::NOT_ECT);
            let parsed = Packet::parse(&packet).unwrap();
            let start = [0xc1, 2, 0x40 | ecn, 17, 3, 4, 64, 5, 6, 7, 8, 9, 10, 11, 12, 13];
            assert_eq!((&parsed.payload()[..LEN], Shim::parse(&parsed)), (&start[..], Some(SHIM)));
            if is_marked {
                ip::set_ecn(&mut packet, ip::CE);
                ip::set_ecn(&mut original, if ecn == ip::NOT_ECT { ecn } else { ip::CE });
            }
            assert_eq!((remove(&mut packet), &packet[LEN..]), (LEN, &original[..]));
        }
    }

    #[test]
    fn feedback_is_read_as_it_was_written_and_is_no_shim() {
        let (feedback, measurement, mut bytes) = feedback();
        let packet = Packet::parse(&bytes).unwrap();
        assert_eq!(
            (Feedback::parse(&packet), Shim::parse(&packet)),
            (Some((feedback, measurement)), None)
        );
        assert_eq!((packet.class(), remove(&mut bytes)), (3, 0));
    }

    #[test]
    fn stamps_are_compared_across_their_wrapping() {
        let [before, after] = [(1 << 40) - 5, (1 << 40) + 7].map(|at| Stamp::new(Time::nanos(at)));
        assert_eq!((after.lead(before), before.lead(after)), (Some(Time::nanos(12)), None));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_parses_can_be_used(
            mut shimmed in damaged(with_shim(&ip::tests::packet(true, ip::UDP, &[1; 4], 60))),
            feedback in damaged(feedback().2),
        ) {
            let len = Packet::parse(&shimmed).map_or(0, |packet| packet.total_len());
            if remove(&mut shimmed[..len]) == LEN {
                prop_assert!(Packet::parse(&shimmed[LEN..]).is_some());
            }
            let links = Packet::parse(&feedback).as_ref().and_then(Feedback::parse);
            prop_assert!(links.map_or(0, |(_, read)| read.links.len()) <= 2);
        }
    }
}
