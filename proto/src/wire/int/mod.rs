//! INT-MD (P4.org INT specification 2.1) behind a new UDP header.
//!
//! ```text
//! IP | UDP | shim | INT-MD header | newest hop … oldest hop | the original payload
//! ```
//!
//! A packet grows and shrinks at its front, so only headers ever move. The functions that grow it
//! take a buffer that starts with the room to grow into. HPCC has a [`compact`] header of its own.

pub mod compact;
mod domain;
pub mod foreign;

use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use self::domain::{Meter, RateWord};
use super::ip::{self, Header, Packet, Shape, UDP_LEN};
pub use super::link_report::LinkReport;
use super::{ipv4, ipv6};
use crate::{NodeId, address};

/// The bytes that the INT source adds: the UDP header, the shim and the INT-MD header.
pub const SOURCE_LEN: usize = UDP_LEN + size_of::<Raw>();
/// The most bytes that a source adds, in either format.
pub const MOST_SOURCE_LEN: usize = compact::len(super::rate::MAX_LINKS as u8);
/// The bytes that each INT hop adds.
pub const HOP_LEN: usize = size_of::<RawHop>();
/// The bytes that each INT hop adds if it has a [`Meter`].
pub const METERED_HOP_LEN: usize = HOP_LEN + Meter::LEN;
/// The most hops that the shim's length field can count.
pub const MAX_HOPS: usize = MAX_STACK / HOP_LEN;
/// The most bytes of hops that the shim's length field can count.
pub const MAX_STACK: usize = (u8::MAX - HEADER_WORDS) as usize * 4;

/// Type 1 (INT-MD), and next protocol type 2 (the shim holds the original IP protocol).
const SHIM_TYPE: u8 = 1 << 4 | 2 << 2;
const VERSION: u8 = 2;
const DISCARD: u8 = 1 << 3;
const HOPS_EXCEEDED: u8 = 1 << 2;
const MTU_EXCEEDED: u8 = 1 << 1;
const HEADER_WORDS: u8 = 3;
/// The instructions of our sources: node id, ports, hop latency, and queue id with depth.
const INSTRUCTIONS: u16 = 0xf000;
const DEEPEST_QUEUE: u32 = (1 << 24) - 1;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    shim_type: u8,
    /// The length of the INT-MD header and the hops, in 4-byte words.
    words: u8,
    zero: u8,
    protocol: u8,
    version_and_flags: u8,
    reserved: u8,
    hop_words: u8,
    remaining_hops: u8,
    instructions: U16,
    domain_id: U16,
    domain_instructions: U16,
    domain_flags: U16,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawHop {
    node: U32,
    ingress_port: U16,
    egress_port: U16,
    latency: U32,
    queue: U32,
}

/// The INT metadata that one router adds to a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hop {
    /// The router's node id.
    pub node: u32,
    /// The port by which the packet arrived.
    pub ingress_port: u16,
    /// The port by which the packet left.
    pub egress_port: u16,
    /// The nanoseconds from the packet's arrival to the start of its departure. The field saturates at 4.29 s.
    pub latency_ns: u64,
    /// The priority of the lane on which the packet left.
    pub queue_id: u8,
    /// The bytes that waited on the egress lane as the packet left. The field saturates at 16.7 MB.
    pub queue_bytes: u64,
    /// The state of the egress link, if INT has meters and the router added one.
    pub meter: Option<Meter>,
}

impl Hop {
    /// Returns the hop's latency in nanoseconds and its queue depth in bytes. A value that the router has marked as not
    /// available is `None`.
    #[inline(always)]
    pub fn measurements(&self) -> [Option<u64>; 2] {
        let has_queue = (self.queue_id, self.queue_bytes) != (u8::MAX, DEEPEST_QUEUE.into());
        [
            (self.latency_ns != u64::from(u32::MAX)).then_some(self.latency_ns),
            has_queue.then_some(self.queue_bytes),
        ]
    }

    /// Returns the hop in its wire format, without its meter.
    pub(super) fn to_bytes(self) -> [u8; HOP_LEN] {
        zerocopy::transmute!(RawHop::of(&self))
    }

    pub(super) fn from_bytes(bytes: &[u8; HOP_LEN]) -> Self {
        RawHop::value(zerocopy::transmute_ref!(bytes))
    }
}

impl RawHop {
    #[inline(always)]
    fn of(hop: &Hop) -> Self {
        let depth = hop.queue_bytes.min(DEEPEST_QUEUE.into()) as u32;
        Self {
            node: hop.node.into(),
            ingress_port: hop.ingress_port.into(),
            egress_port: hop.egress_port.into(),
            // All ones would mean "not available".
            latency: (hop.latency_ns.min(u64::from(u32::MAX - 1)) as u32).into(),
            queue: (u32::from(hop.queue_id) << 24 | depth).into(),
        }
    }

    #[inline(always)]
    fn value(&self) -> Hop {
        Hop {
            node: self.node.get(),
            ingress_port: self.ingress_port.get(),
            egress_port: self.egress_port.get(),
            latency_ns: self.latency.get().into(),
            queue_id: (self.queue.get() >> 24) as u8,
            queue_bytes: (self.queue.get() & DEEPEST_QUEUE).into(),
            meter: None,
        }
    }
}

/// The INT of a packet, with every length checked.
#[derive(Clone, Copy)]
pub struct Stack<'a> {
    flow_hash: u16,
    protocol: u8,
    added_len: usize,
    /// The INT-MD header, or `None` if the packet has HPCC's compact header instead.
    raw: Option<&'a Raw>,
    hops: &'a [u8],
}

impl<'a> Stack<'a> {
    /// Finds INT in `packet`, if it has the form that our sources make. Any other INT is [`foreign`].
    #[inline(always)]
    pub fn parse(packet: &Packet<'a>, settings: Int) -> Option<Self> {
        if settings.is_compact {
            return compact::parse(packet, settings);
        }
        let (udp, rest) = packet.payload().split_first_chunk::<UDP_LEN>()?;
        let (raw, rest) = Raw::ref_from_prefix(rest).ok()?;
        let ours = packet.protocol() == ip::UDP
            && udp[2..4] == settings.udp_port.to_be_bytes()
            && udp[6..] == [0, 0]
            && packet.is_whole()
            && raw.shim_type & 0xfc == SHIM_TYPE
            && raw.version_and_flags & (0xf0 | DISCARD) == VERSION << 4
            && usize::from(raw.hop_words & 0x1f) * 4 == settings.hop_len()
            && raw.instructions == INSTRUCTIONS;
        let len = usize::from(raw.words.checked_sub(HEADER_WORDS)?) * 4;
        let odd = if settings.has_meters { len % METERED_HOP_LEN } else { len % HOP_LEN };
        let hops = rest.get(..len).filter(|_| ours && odd == 0)?;
        Some(Self {
            flow_hash: u16::from_be_bytes([udp[0], udp[1]]),
            protocol: raw.protocol,
            added_len: SOURCE_LEN + len,
            raw: Some(raw),
            hops,
        })
    }

    /// Returns the [`Packet::flow_hash`] of the original packet.
    #[inline(always)]
    pub fn flow_hash(&self) -> u16 {
        self.flow_hash
    }

    /// Returns the protocol of the original packet.
    #[inline]
    pub fn protocol(&self) -> u8 {
        self.protocol
    }

    /// Returns the bytes that INT has added to the packet.
    #[inline]
    pub fn added_len(&self) -> usize {
        self.added_len
    }

    /// Returns whether the packet has HPCC's compact header, and not INT-MD.
    #[inline(always)]
    pub fn is_compact(&self) -> bool {
        self.raw.is_none()
    }

    /// Returns the reports of the links that have a meter, in the order of the path.
    pub fn links(&self) -> impl Iterator<Item = LinkReport> + use<'a> {
        let slots = if self.is_compact() { self.hops.as_chunks().0 } else { &[] };
        let of_hops = self.hops().rev().filter_map(|hop| LinkReport::of(&hop));
        slots.iter().copied().map(LinkReport::from_bytes).chain(of_hops)
    }

    /// Returns the hops of INT-MD, newest first.
    pub fn hops(&self) -> impl DoubleEndedIterator<Item = Hop> + use<'a> {
        let (hops, len) = self
            .raw
            .map_or((&[][..], HOP_LEN), |raw| (self.hops, usize::from(raw.hop_words & 0x1f) * 4));
        let each = hops.chunks_exact(len);
        each.filter_map(|bytes| RawHop::ref_from_prefix(bytes).ok())
            .map(|(raw, rest)| Hop { meter: Meter::parse(rest), ..raw.value() })
    }

    /// Returns the F-PFC rate that the previous node sends to this one, if there is any.
    #[inline]
    pub fn rate_word(&self) -> Option<RateWord> {
        RateWord::parse(self.raw.filter(|raw| raw.domain_id == domain::ID)?.domain_flags.get())
    }
}

/// Adds the INT headers to a packet, as its source. `buffer` is [`Int::source_len`] bytes of room, then a parsed packet that
/// [is whole](Packet::is_whole).
#[inline(always)]
pub fn encapsulate(buffer: &mut [u8], flow_hash: u16, settings: Int) {
    if settings.is_compact {
        return compact::encapsulate(buffer, settings);
    }
    Shape::with(
        buffer[SOURCE_LEN],
        #[inline(always)]
        move |shape| {
            let (len, start) = (buffer.len(), &mut buffer[..shape.len + SOURCE_LEN]);
            start.copy_within(SOURCE_LEN.., 0);
            let raw = Raw {
                shim_type: SHIM_TYPE,
                words: HEADER_WORDS,
                zero: 0,
                protocol: shape.refit(start, len, Some(ip::UDP)),
                version_and_flags: VERSION << 4,
                reserved: 0,
                hop_words: (settings.hop_len() / 4) as u8,
                remaining_hops: settings.max_hops,
                instructions: INSTRUCTIONS.into(),
                domain_id: (domain::ID * u16::from(settings.has_meters)).into(),
                domain_instructions: (domain::METER * u16::from(settings.has_meters)).into(),
                domain_flags: U16::ZERO,
            };
            start[shape.len + UDP_LEN..].copy_from_slice(raw.as_bytes());
            ip::emit_udp(&mut buffer[shape.len..], flow_hash, settings.udp_port);
        },
    );
}

/// Puts `word` into a packet that has a parsed [`Stack`], in place of the previous node's word.
#[inline]
pub fn set_rate_word(packet: &mut [u8], word: Option<RateWord>) {
    if let Some(raw) = header_mut(packet, ip::header_len(packet)) {
        (raw.domain_id, raw.domain_flags) =
            (domain::ID.into(), word.map_or(0, RateWord::bits).into());
    }
}

/// Writes a packet that carries only a rate `word`, from the first of two `neighbors` to the second. The shortest frame
/// has room for the packet.
pub fn emit_rate_packet(payload: &mut [u8], neighbors: [NodeId; 2], settings: Int, word: RateWord) {
    let packet = &mut payload[..SOURCE_LEN + ipv4::MIN_HEADER_LEN];
    let addresses = neighbors.map(|node| address::both(node)[0]);
    Header { addresses, protocol: ipv6::NO_NEXT_HEADER, class: 0, ttl: 1 }
        .emit(&mut packet[SOURCE_LEN..]);
    encapsulate(packet, settings.udp_port, Int { max_hops: 0, ..settings });
    set_rate_word(packet, Some(word));
}

/// Returns whether a hop of `LEN` bytes may be added to `packet`, which has a parsed [`Stack`]. If not, sets the flag
/// that says why.
#[inline(always)]
pub fn admit_hop<const LEN: usize>(packet: &mut [u8], mtu: usize) -> bool {
    admit(packet, LEN, mtu)
}

#[inline(always)]
fn admit(packet: &mut [u8], len: usize, mtu: usize) -> bool {
    let (fits, header_len) = (packet.len() + len <= mtu, ip::header_len(packet));
    let Some(raw) = header_mut(packet, header_len) else { return false };
    let has_hops = raw.remaining_hops > 0 && raw.words <= u8::MAX - (len / 4) as u8;
    if !(has_hops && fits) {
        raw.version_and_flags |= if has_hops { MTU_EXCEEDED } else { HOPS_EXCEEDED };
    }
    has_hops && fits
}

/// Adds `hop` to a packet's INT, as a transit hop. `buffer` is `LEN` bytes of room, then a packet that [`admit_hop`]
/// has passed.
#[inline(always)]
pub fn push_hop<const LEN: usize>(buffer: &mut [u8], hop: &Hop) {
    let raw_hop = RawHop::of(hop);
    Shape::with(
        buffer[LEN],
        #[inline(always)]
        move |shape| {
            let (len, stack) = (buffer.len(), shape.len + SOURCE_LEN);
            let start = &mut buffer[..stack + LEN];
            start.copy_within(LEN.., 0);
            shape.refit(start, len, None);
            // Our sources give no UDP checksum, as the specification advises.
            let [a, b] = ((len - shape.len) as u16).to_be_bytes();
            start[shape.len + 4..shape.len + UDP_LEN].copy_from_slice(&[a, b, 0, 0]);
            if let Some(raw) = header_mut(start, shape.len) {
                raw.words += (LEN / 4) as u8;
                raw.remaining_hops -= 1;
            }
            start[stack..][..HOP_LEN].copy_from_slice(raw_hop.as_bytes());
            if LEN == METERED_HOP_LEN {
                start[stack + HOP_LEN..].copy_from_slice(&Meter::bytes(hop.meter));
            }
        },
    );
}

/// Removes the INT from a packet, as its sink. `packet` has a parsed [`Stack`] with this `added_len` and
/// `protocol`. Afterwards the original packet starts that many bytes in.
#[inline]
pub fn decapsulate(packet: &mut [u8], added_len: usize, protocol: u8) {
    Shape::with(
        packet[0],
        #[inline(always)]
        |shape| {
            let len = packet.len() - added_len;
            packet.copy_within(..shape.len, added_len);
            shape.refit(&mut packet[added_len..][..shape.len], len, Some(protocol));
        },
    );
}

#[inline(always)]
fn header_mut(packet: &mut [u8], ip_header_len: usize) -> Option<&mut Raw> {
    Raw::mut_from_prefix(packet.get_mut(ip_header_len + UDP_LEN..)?).ok().map(|(raw, _)| raw)
}

/// How packets carry INT.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Int {
    /// The UDP destination port that marks a packet as carrying INT.
    pub udp_port: u16,
    /// The most routers that may add a hop to a packet.
    pub max_hops: u8,
    /// Whether each router also adds the [`Meter`] of its egress link.
    pub has_meters: bool,
    /// Whether packets have HPCC's [`compact`] header with `max_hops` slots, in place of INT-MD.
    pub is_compact: bool,
}

impl Int {
    /// Returns the bytes that the source adds to a packet.
    #[inline(always)]
    pub fn source_len(&self) -> usize {
        if self.is_compact { compact::len(self.max_hops) } else { SOURCE_LEN }
    }

    /// Returns the bytes that each router adds to a packet.
    #[inline(always)]
    pub fn hop_len(&self) -> usize {
        match (self.is_compact, self.has_meters) {
            (true, _) => 0,
            (false, true) => METERED_HOP_LEN,
            (false, false) => HOP_LEN,
        }
    }
}

#[cfg(test)]
mod tests {
    use pnet_packet::udp::UdpPacket;
    use proptest::prelude::*;

    use super::*;
    use crate::wire::ipv4::tests::datagram;
    use crate::wire::testing::{damaged, seeded};
    use crate::{Lane, Rate};

    const PORT: u16 = 9555;
    const PLAIN: Int = Int { udp_port: PORT, max_hops: 0, has_meters: false, is_compact: false };

    fn grown(packet: &[u8], room: usize) -> Vec<u8> {
        [&vec![0; room], packet].concat()
    }

    fn hop(node: u32) -> Hop {
        Hop {
            node,
            ingress_port: 1,
            egress_port: 2,
            latency_ns: 300,
            queue_id: 5,
            queue_bytes: 1500,
            meter: None,
        }
    }

    /// Returns `original` after it has passed a source that allows `max_hops`, and then `hops` routers.
    fn carried(original: &[u8], max_hops: u8, hops: u32, mtu: usize) -> Vec<u8> {
        let mut packet = grown(original, SOURCE_LEN);
        encapsulate(&mut packet, 0xc123, Int { max_hops, ..PLAIN });
        for node in 0..hops {
            if admit_hop::<HOP_LEN>(&mut packet, mtu) {
                packet = grown(&packet, HOP_LEN);
                push_hop::<HOP_LEN>(&mut packet, &hop(node));
            }
        }
        packet
    }

    #[test]
    fn has_the_layout_of_the_specification() {
        let packet = carried(&datagram(1, 9, 40), 5, 1, 1500);
        let udp = UdpPacket::new(&packet[20..]).unwrap();
        assert_eq!((udp.get_source(), udp.get_destination(), udp.get_length()), (0xc123, PORT, 60));
        assert_eq!(packet[28..32], [0x18, 7, 0, 17]);
        assert_eq!(packet[32..44], [0x20, 0, 4, 4, 0xf0, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(packet[44..60], [0, 0, 0, 0, 0, 1, 0, 2, 0, 0, 1, 44, 5, 0, 5, 0xdc]);
    }

    /// The specification's example has a new UDP header before TCP, and shows the shim and header after two of at most
    /// eight hops. The example asks for two words of each hop, and we ask for four.
    #[test]
    fn differs_from_the_example_of_the_specification_only_in_what_it_asks_for() {
        let example = [0x18, 7, 0, 6, 0x20, 0, 2, 6, 0x90, 0, 0, 0, 0, 0, 0, 0];
        let mut ours = carried(&ip::tests::packet(false, ip::TCP, &[], 60), 8, 2, 1500);
        let differing: Vec<_> = (0..16)
            .filter(|&at| ours[28 + at] != example[at])
            .map(|at| (at, ours[28 + at]))
            .collect();
        assert_eq!(differing, [(1, 3 + 2 * 4), (6, 4), (8, 0xf0)]);
        ours[28..44].copy_from_slice(&example);
        assert!(Stack::parse(&Packet::parse(&ours).unwrap(), PLAIN).is_none());
    }

    #[test]
    fn our_own_fields_are_domain_specific() {
        let (rate, settings) = (Rate::bps(12_800), Int { max_hops: 5, has_meters: true, ..PLAIN });
        let hops = [Hop { meter: Some(Meter::new(rate, 16, 8)), ..hop(1) }, hop(2)];
        let mut packet = grown(&datagram(1, 9, 40), SOURCE_LEN);
        encapsulate(&mut packet, 0xc123, settings);
        for hop in hops.iter().rev() {
            assert!(admit_hop::<METERED_HOP_LEN>(&mut packet, 1500));
            packet = grown(&packet, METERED_HOP_LEN);
            push_hop::<METERED_HOP_LEN>(&mut packet, hop);
        }
        let word = Some(RateWord::new(Lane::new(3), rate));
        set_rate_word(&mut packet, word);
        assert_eq!(packet[32..44], [0x20, 0, 6, 3, 0xf0, 0, b'x', b'f', 0x80, 0, 0x60, 0x80]);
        assert_eq!(packet[60..68], [0, 0x80, 0, 0, 2, 0, 0, 1]);

        let parsed = Packet::parse(&packet).unwrap();
        let stack = Stack::parse(&parsed, settings).unwrap();
        assert!(stack.hops().eq(hops) && stack.rate_word() == word);
        assert!(Stack::parse(&parsed, PLAIN).is_none());
    }

    #[test]
    fn a_hop_that_cannot_add_its_words_says_why() {
        let original = datagram(1, 9, 40);
        let no_hops_left = carried(&original, 1, 2, 1500);
        assert_eq!((no_hops_left.len(), no_hops_left[32]), (80, 0x24));
        let no_room = carried(&original, 5, 2, 95);
        assert_eq!((no_room.len(), no_room[32]), (80, 0x22));
        assert_eq!(carried(&original, 255, 70, 9000).len(), 64 + MAX_HOPS * HOP_LEN);
    }

    proptest! {
        #![proptest_config(seeded())]

        // The original is addressed to the INT port itself, which must not confuse the sink.
        #[test]
        fn the_sink_restores_every_byte(v6: bool, len in 48..200usize, hops in 0..8u32) {
            let original = ip::tests::packet(v6, ip::UDP, [7, PORT].map(u16::to_be_bytes).as_flattened(), len);
            let mut packet = carried(&original, 8, hops, 1500);
            let stack = Stack::parse(&Packet::parse(&packet).unwrap(), PLAIN).unwrap();
            prop_assert!(stack.hops().eq((0..hops).rev().map(hop)) && stack.raw.unwrap().version_and_flags == VERSION << 4);
            let (added, protocol) = (stack.added_len(), stack.protocol());
            decapsulate(&mut packet, added, protocol);
            prop_assert_eq!(&packet[added..], &original[..]);
        }

        #[test]
        fn what_parses_can_be_stripped(
            mut bytes in damaged(carried(&datagram(1, 9, 40), 5, 2, 1500)),
        ) {
            let stack = Packet::parse(&bytes).and_then(|packet| Stack::parse(&packet, PLAIN));
            if let Some(added) = stack.map(|stack| stack.added_len()) {
                decapsulate(&mut bytes, added, ip::UDP);
                prop_assert!(Packet::parse(&bytes[added..]).is_some());
            }
        }
    }
}
