//! HPCC's own telemetry (Li et al., 2019): a header of fixed length, with a slot of 8 bytes for each router.
//!
//! ```text
//! IP | the original protocol | the number of filled slots | slots, oldest first | the original payload
//! ```

use super::{Hop, Int, Stack};
use crate::wire::ip::{self, Packet, Shape};
use crate::wire::link_report::LinkReport;
use crate::wire::{rate, repair};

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

impl LinkReport {
    /// Returns the report for the egress link of `hop`, or `None` if the hop has no meter.
    #[inline]
    pub fn of(hop: &Hop) -> Option<Self> {
        // Links are told apart among those at the same place in a path, for which a short id is enough.
        let id = hop.node.wrapping_mul(67).wrapping_add(hop.egress_port.into()) as u16;
        hop.meter.map(|meter| Self::new(id, meter.rate(), hop.queue_bytes, meter.counts()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Rate;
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
