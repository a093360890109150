//! HPCC's own telemetry (Li et al., 2019): a header of fixed length, with a slot of 8 bytes for each router.
//!
//! ```text
//! IP | the original protocol | the number of filled slots | slots, oldest first | the original payload
//! ```

use super::{Hop, Int, Stack};
use crate::wire::ip::{self, Packet, Shape};
use crate::wire::{rate, repair};
use crate::{Rate, Time};

/// The IP protocol that marks the header. IANA lists it as "any host internal protocol".
pub const PROTOCOL: u8 = 61;
/// The slots of a header, unless a path has more routers. With them it has 42 bytes, as in HPCC's simulator.
pub const USUAL_SLOTS: usize = 5;
const START_LEN: usize = 2;

/// Returns the length of a header with so many `slots`.
pub const fn len(slots: u8) -> usize {
    START_LEN + slots as usize * LinkReport::LEN
}

#[inline(never)]
pub(super) fn parse<'a>(packet: &Packet<'a>, settings: Int) -> Option<Stack<'a>> {
    let (header, payload) = packet.payload().split_at_checked(len(settings.max_hops))?;
    let (&[protocol, filled], slots) = header.split_first_chunk()?;
    let slots = slots.get(..usize::from(filled) * LinkReport::LEN)?;
    let word = |at: usize| payload.get(at..)?.first_chunk().copied().map(u16::from_be_bytes);
    let flow_hash = match protocol {
        // These shims start with the hash.
        rate::PROTOCOL | repair::PROTOCOL => word(0)?,
        ip::TCP | ip::UDP => packet.flow_hash_with(protocol, word(0).zip(word(2))),
        _ => packet.flow_hash_with(protocol, None),
    };
    let stack = Stack { flow_hash, protocol, added_len: header.len(), raw: None, hops: slots };
    (packet.protocol() == PROTOCOL && packet.is_whole()).then_some(stack)
}

/// Adds an empty header to a packet. `buffer` is the room for the header, and then a parsed packet that is whole.
#[inline(never)]
pub(super) fn encapsulate(buffer: &mut [u8], settings: Int) {
    let added = len(settings.max_hops);
    Shape::with(buffer[added], |shape| {
        let total = buffer.len();
        let start = &mut buffer[..shape.len + added];
        start.copy_within(added.., 0);
        start[shape.len..].fill(0);
        start[shape.len] = shape.refit(start, total, Some(PROTOCOL));
    });
}

/// Fills the next slot of a `packet` that has a parsed header, if the `hop` has a meter and a slot is left.
#[inline(never)]
pub fn stamp(packet: &mut [u8], settings: Int, hop: &Hop) {
    let at = ip::header_len(packet);
    let filled = packet[at + 1];
    if let Some(report) = LinkReport::of(hop).filter(|_| filled < settings.max_hops) {
        packet[at + len(filled)..][..LinkReport::LEN].copy_from_slice(&report.to_bytes());
        packet[at + 1] += 1;
    }
}

/// The state of one link as a packet left by it, in 64 bits.
///
/// From the highest on, there are 12 bits of id, 9 of rate, 9 of queue depth, and 17 each for the bytes that the link
/// could have sent and those that it has left unused. Both counts wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkReport(u64);

impl LinkReport {
    /// The length of a report on the wire, in bytes.
    pub const LEN: usize = 8;
    /// The bytes in one unit of the counts, which is about as coarse as in HPCC's simulator. With exact counts, the
    /// senders of an incast lock into phases in which some see a higher load than others for good.
    const UNIT: u64 = 256;
    /// The bytes in one unit of the queue depth, and the bit/s in one unit of the rate.
    const QUEUE_UNIT: u64 = 64;
    const RATE_UNIT: u64 = 1000;
    const COUNT_BITS: u32 = 17;
    const COUNT: u64 = (1 << Self::COUNT_BITS) - 1;

    /// Returns the report of the link with this `id` and `rate`, which could have sent `could` bytes so far, and has
    /// sent `sent`.
    pub fn new(id: u16, rate: Rate, queue_bytes: u64, [could, sent]: [u64; 2]) -> Self {
        let [could, unused] =
            [could, could.wrapping_sub(sent)].map(|bytes| (bytes / Self::UNIT) & Self::COUNT);
        let rate = to_float((rate.as_bps() / Self::RATE_UNIT).max(1));
        let queue = to_float(queue_bytes / Self::QUEUE_UNIT);
        Self(u64::from(id) << 52 | rate << 43 | queue << 34 | could << Self::COUNT_BITS | unused)
    }

    /// Returns the report for the egress link of `hop`, or `None` if the hop has no meter.
    #[inline]
    pub fn of(hop: &Hop) -> Option<Self> {
        // Links are told apart among those at the same place in a path, for which a short id is enough.
        let id = hop.node.wrapping_mul(67).wrapping_add(hop.egress_port.into()) as u16;
        hop.meter.map(|meter| Self::new(id, meter.rate(), hop.queue_bytes, meter.counts()))
    }

    pub(crate) fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        Self(u64::from_be_bytes(bytes))
    }

    pub(crate) fn to_bytes(self) -> [u8; Self::LEN] {
        self.0.to_be_bytes()
    }

    /// Returns the link's id, which two links of a large fabric may share.
    pub fn id(self) -> u16 {
        (self.0 >> 52) as u16
    }

    /// Returns the link's rate, to within 4%.
    pub fn rate(self) -> Rate {
        Rate::bps(from_float(self.0 >> 43).max(1) * Self::RATE_UNIT)
    }

    /// Returns the bytes that waited on the packet's lane, to within 4%.
    pub fn queue_bytes(self) -> u64 {
        from_float(self.0 >> 34) * Self::QUEUE_UNIT
    }

    /// Returns the bytes that the link could have sent since an `earlier` report, and the bytes that it has sent.
    /// Returns `None` if `earlier` is not earlier.
    pub fn since(self, earlier: Self) -> Option<[u64; 2]> {
        let lead = |shift: u32| (self.0 >> shift).wrapping_sub(earlier.0 >> shift) & Self::COUNT;
        let could = lead(Self::COUNT_BITS);
        // Rounding can make the unused bytes fall a little. Ignoring that would favour the senders with the most reports.
        let sent = could.wrapping_sub(lead(0)) & Self::COUNT;
        let sent = if sent > Self::COUNT / 2 { 0 } else { sent.min(could + 1) };
        (1..Self::COUNT / 2).contains(&could).then(|| [could, sent].map(|count| count * Self::UNIT))
    }

    /// Returns the longest time over which two reports of this link can be compared.
    pub fn lifetime(self) -> Time {
        self.rate().time_for(Self::COUNT / 3 * Self::UNIT)
    }
}

/// Returns the nearest floating-point number with 5 bits of exponent, and 4 of fraction behind an implied one.
fn to_float(value: u64) -> u64 {
    let shift = (value | 1).ilog2().saturating_sub(4);
    ((u64::from(shift) << 4) + ((value + (1 << shift >> 1)) >> shift)).min(511)
}

/// Returns the value of the floating-point number in the low 9 of these `bits`.
fn from_float(bits: u64) -> u64 {
    let code = bits & 511;
    let shift = (code >> 4).saturating_sub(1);
    (code - (shift << 4)) << shift
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::int::{self, Meter};
    use crate::wire::testing::{damaged, seeded};

    const SETTINGS: Int = Int { udp_port: 9555, max_hops: 5, has_meters: true, is_compact: true };
    const RATE: Rate = Rate::bps(100_000_000_000);

    /// Returns a packet as its host sent it, and the same after so many `routers`.
    fn after(v6: bool, routers: u32) -> [Vec<u8>; 2] {
        let original = ip::tests::packet(v6, ip::UDP, &[1; 4], 60);
        let mut packet = [&[0; 42], &original[..]].concat();
        int::encapsulate(&mut packet, 0, SETTINGS);
        for node in 0..routers {
            let meter = Some(Meter::new(RATE, 0, 0));
            stamp(&mut packet, SETTINGS, &Hop { node, queue_bytes: 640, meter, ..Hop::default() });
        }
        [original, packet]
    }

    #[test]
    fn it_takes_42_bytes_keeps_the_hash_and_comes_off_again() {
        for (v6, routers) in [(false, 3), (true, 7)] {
            let [original, mut packet] = after(v6, routers);
            let stack = Stack::parse(&Packet::parse(&packet).unwrap(), SETTINGS).unwrap();
            assert_eq!(stack.flow_hash(), Packet::parse(&original).unwrap().flow_hash());
            let queues: Vec<_> = stack.links().map(LinkReport::queue_bytes).collect();
            assert_eq!((stack.added_len(), queues), (42, vec![640; routers.min(5) as usize]));
            int::decapsulate(&mut packet, 42, ip::UDP);
            assert_eq!(packet[42..], original);
        }
    }

    #[test]
    fn reports_are_close_and_are_compared_across_their_wrapping() {
        let at = |bytes: u64| LinkReport::new(7, RATE, 1_000_000, [bytes, bytes / 2]);
        let (first, second) = (at((1 << 26) - 1280), at((1 << 26) + 1280));
        assert_eq!(second.since(first), Some([2560, 1280]));
        assert_eq!((first.since(second), first.since(first)), (None, None));
        assert!(first.queue_bytes().abs_diff(1_000_000) < 40_000 && first.id() == 7);
        assert!(first.rate().as_bps().abs_diff(RATE.as_bps()) < RATE.as_bps() / 25);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_parses_can_be_stamped(mut bytes in damaged(after(false, 2)[1].clone())) {
            let count = |bytes: &[u8]| Some(Stack::parse(&Packet::parse(bytes)?, SETTINGS)?.links().count());
            if let Some(before) = count(&bytes) {
                stamp(&mut bytes, SETTINGS, &Hop { meter: Some(Meter::new(RATE, 0, 0)), ..Hop::default() });
                prop_assert_eq!(count(&bytes), Some((before + 1).min(5)));
            }
        }
    }
}
