//! INT-MD as other sources may send it: with any instructions, behind a new UDP header or the packet's own, and with a
//! UDP checksum. Only a standalone router receives such packets.

use zerocopy::{FromBytes, IntoBytes};

use super::{
    DISCARD, HEADER_WORDS, HOP_LEN, Hop, Raw, RawHop, SHIM_TYPE, SOURCE_LEN, VERSION, header_mut,
};
use crate::wire::checksum;
use crate::wire::ip::{self, Packet, Shape, UDP_LEN};

/// The most bytes that a hop can be asked to add.
pub const LONGEST_HOP: usize = 0x1f * 4;

/// Type 1 (INT-MD), and next protocol type 1 (the shim holds the original UDP port).
const IN_OWN_UDP: u8 = 1 << 4 | 1 << 2;
const NODE_ID: u16 = 0x8000;
/// The instructions whose values take two words.
const WIDE: u16 = 0x0e00;

/// The INT-MD of another source in a packet, with every length checked.
#[derive(Clone, Copy)]
pub struct Foreign<'a> {
    raw: &'a Raw,
    stack: &'a [u8],
}

/// Returns the offset in our hop format of each word that these `instructions` ask for.
fn asked_of_us(instructions: u16) -> impl Iterator<Item = usize> {
    (0..HOP_LEN / 4).filter(move |bit| instructions & NODE_ID >> bit != 0).map(|bit| 4 * bit)
}

impl<'a> Foreign<'a> {
    /// Finds INT-MD of version 2 in a `packet` whose UDP destination port is `udp_port`.
    pub fn parse(packet: &Packet<'a>, udp_port: u16) -> Option<Self> {
        let (udp, rest) = packet.payload().split_first_chunk::<UDP_LEN>()?;
        let (raw, rest) = Raw::ref_from_prefix(rest).ok()?;
        let is_int = packet.protocol() == ip::UDP
            && udp[2..4] == udp_port.to_be_bytes()
            && packet.is_whole()
            && matches!(raw.shim_type & 0xfc, SHIM_TYPE | IN_OWN_UDP)
            && raw.version_and_flags >> 4 == VERSION;
        let stack = rest.get(..usize::from(raw.words.checked_sub(HEADER_WORDS)?) * 4)?;
        is_int.then_some(Self { raw, stack })
    }

    fn has_new_udp(&self) -> bool {
        self.raw.shim_type & 0xfc == SHIM_TYPE
    }

    /// Returns the bytes that INT has added to the packet.
    pub fn added_len(&self) -> usize {
        size_of::<Raw>() + self.stack.len() + if self.has_new_udp() { UDP_LEN } else { 0 }
    }

    /// Returns whether the packet is a copy or a probe, which ends at its sink.
    pub fn is_for_the_sink(&self) -> bool {
        self.raw.version_and_flags & DISCARD != 0
    }

    /// Returns the bytes that each hop adds, or `None` if that is too few for what the instructions ask.
    pub fn hop_len(&self) -> Option<usize> {
        let (instructions, words) = (self.raw.instructions.get(), self.raw.hop_words & 0x1f);
        let least = instructions.count_ones() + (instructions & WIDE).count_ones();
        (u32::from(words) >= least.max(1)).then_some(usize::from(words) * 4)
    }

    /// Returns the hops, newest first, with all ones for the values that they lack. Returns no hops if they do not name
    /// their nodes, or if a domain's instructions may have put anything else among them.
    pub fn hops(&self) -> impl Iterator<Item = Hop> + use<'a> {
        let (instructions, stack) = (self.raw.instructions.get(), self.stack);
        let is_legible = instructions & NODE_ID != 0 && self.raw.domain_instructions == 0;
        let each = self
            .hop_len()
            .filter(|_| is_legible)
            .into_iter()
            .flat_map(|len| stack.chunks_exact(len));
        each.map(move |theirs| {
            let mut ours = [0xff; HOP_LEN];
            asked_of_us(instructions)
                .zip(theirs.chunks(4))
                .for_each(|(at, word)| ours[at..at + 4].copy_from_slice(word));
            Hop::from_bytes(&ours)
        })
    }
}

/// Returns the ones' complement sum of a UDP datagram and its pseudo-header, or `None` if the datagram has no checksum.
fn udp_sum(packet: &[u8]) -> Option<u16> {
    let packet = Packet::parse(packet)?;
    let (addresses, udp) =
        ([packet.source(), packet.destination()].map(ip::octets), packet.payload());
    let [a, b] = (udp.len() as u16).to_be_bytes();
    // The prefix of a mapped IPv4 address adds all ones, which is zero in ones' complement.
    (udp.get(6..UDP_LEN)? != [0, 0])
        .then(|| checksum::sum([addresses.as_flattened(), &[0, ip::UDP, a, b], udp]))
}

/// Updates the UDP length of a changed `packet`, and sets its checksum to restore the `sum` that it had. So a packet
/// that arrived damaged still fails its check.
fn mend_udp(packet: &mut [u8], sum: Option<u16>) {
    let start = ip::header_len(packet);
    let len = (packet.len() - start) as u16;
    packet[start + 4..start + 6].copy_from_slice(&len.to_be_bytes());
    if let Some((before, after)) = sum.zip(udp_sum(packet)) {
        let field = &mut packet[start + 6..start + UDP_LEN];
        let terms = [u16::from_be_bytes([field[0], field[1]]), before, !after];
        field.copy_from_slice(&checksum::fold(terms.map(u64::from).iter().sum()).to_be_bytes());
    }
}

/// Returns whether a hop of `len` bytes may be added to a `packet` that has [`Foreign`] INT. If not, sets the flag that
/// says why.
pub fn admit_hop(packet: &mut [u8], len: usize, mtu: usize) -> bool {
    let (sum, is_admitted) = (udp_sum(packet), super::admit(packet, len, mtu));
    mend_udp(packet, sum);
    is_admitted
}

/// Adds `hop` to a packet's INT, as a transit hop. `buffer` is `len` bytes of room, then a packet that [`admit_hop`]
/// has passed.
pub fn push_hop(buffer: &mut [u8], len: usize, hop: &Hop) {
    let (sum, total_len, ours) = (udp_sum(&buffer[len..]), buffer.len(), RawHop::of(hop));
    Shape::with(buffer[len], |shape| {
        let stack = shape.len + SOURCE_LEN;
        buffer.copy_within(len..len + stack, 0);
        shape.refit(buffer, total_len, None);
        let Some(raw) = header_mut(buffer, shape.len) else { return };
        (raw.words, raw.remaining_hops) = (raw.words + (len / 4) as u8, raw.remaining_hops - 1);
        let (instructions, words) = (raw.instructions.get(), &mut buffer[stack..stack + len]);
        // All ones stands for each value that we do not have.
        words.fill(0xff);
        for (word, at) in words.chunks_mut(4).zip(asked_of_us(instructions)) {
            word.copy_from_slice(&ours.as_bytes()[at..at + 4]);
        }
    });
    mend_udp(buffer, sum);
}

/// Removes the INT from a packet, as its sink. `packet` has [`Foreign`] INT of `added_len` bytes, and afterwards the
/// original packet starts that many bytes in.
pub fn decapsulate(packet: &mut [u8], added_len: usize) {
    let (start, sum) = (ip::header_len(packet), udp_sum(packet));
    let own_udp = header_mut(packet, start).filter(|raw| raw.shim_type & 0xfc == IN_OWN_UDP);
    let Some(port) = own_udp.map(|raw| [raw.zero, raw.protocol]) else {
        let protocol = header_mut(packet, start).map_or(0, |raw| raw.protocol);
        return super::decapsulate(packet, added_len, protocol);
    };
    packet.copy_within(..start + UDP_LEN, added_len);
    let original = &mut packet[added_len..];
    original[start + 2..start + 4].copy_from_slice(&port);
    let len = original.len();
    Shape::with(original[0], |shape| shape.refit(original, len, None));
    mend_udp(original, sum);
}
