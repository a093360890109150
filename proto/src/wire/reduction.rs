//! The packets of an in-network collective. Each is a UDP datagram between two neighbours on the collective's tree.
//!
//! A rank's buffer is cut into *chunks* of one packet each. A chunk is a vector of 32-bit little-endian integers, whose
//! sums wrap. Its last word may be cut short.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::ip::{self, Packet, UDP_LEN};
use super::udp::Datagram;
use crate::overlay::Group;
use crate::random::mix;
use crate::{NodeId, address};

/// The UDP port at both ends.
pub const PORT: u16 = 4792;
/// The bytes before a chunk, from the IP header on. A flow's packet has as many.
pub const HEADERS_LEN: usize = Datagram::LEN + size_of::<Raw>();
const VERSION: u8 = 1;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    version: u8,
    kind: u8,
    label: U16,
    chunk: U64,
    tree: U32,
    ranks: U16,
}

/// What a packet says about its chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The sum over all ranks below the sender, on its way up.
    Partial,
    /// The sum over all ranks, on its way down.
    Total,
    /// A request to the node below, whose partial sum is missing.
    Request,
}

/// The header that follows UDP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What the packet says.
    pub kind: Kind,
    /// The number of the collective's traffic.
    pub label: u16,
    /// The chunk's number, counted through all rounds.
    pub chunk: u64,
    /// The hash of the tree on which a router has made a partial sum.
    pub tree: u32,
    /// The number of ranks that are in the sum.
    pub ranks: u16,
}

impl Header {
    /// Returns the header of a collective's packet, and its chunk.
    #[inline]
    pub fn parse<'a>(packet: &Packet<'a>) -> Option<(Self, &'a [u8])> {
        packet.ports().filter(|&ports| ports == (PORT, PORT) && packet.protocol() == ip::UDP)?;
        let (raw, chunk) = Raw::ref_from_prefix(packet.payload().get(UDP_LEN..)?).ok()?;
        let header = Self {
            kind: *[Kind::Partial, Kind::Total, Kind::Request].get(usize::from(raw.kind))?,
            label: raw.label.get(),
            chunk: raw.chunk.get(),
            tree: raw.tree.get(),
            ranks: raw.ranks.get(),
        };
        (raw.version == VERSION).then_some((header, chunk))
    }

    /// Writes all headers of a `packet` between two neighbours, and returns the room for its chunk.
    #[inline]
    pub fn emit<'p>(&self, ends: [NodeId; 2], class: u8, packet: &'p mut [u8]) -> &'p mut [u8] {
        let [source, destination] = ends.map(|node| (address::of_node(node).to_bits(), PORT));
        Datagram { source, destination, class, ttl: 1, id: 0 }.emit(packet);
        let raw = Raw {
            version: VERSION,
            kind: self.kind as u8,
            label: self.label.into(),
            chunk: self.chunk.into(),
            tree: self.tree.into(),
            ranks: self.ranks.into(),
        };
        let (headers, chunk) = packet.split_at_mut(HEADERS_LEN);
        headers[Datagram::LEN..].copy_from_slice(raw.as_bytes());
        chunk
    }
}

/// Adds the vector `other` to `sum`, which grows if it is shorter.
pub fn add(sum: &mut Vec<u8>, other: &[u8]) {
    let len = sum.len().max(other.len());
    sum.resize(len.next_multiple_of(4), 0);
    let (words, tail) = other.as_chunks();
    let mut last = [0; 4];
    last[..tail.len()].copy_from_slice(tail);
    let add = |(own, word): (&mut [u8; 4], &[u8; 4])| {
        *own = u32::from_le_bytes(*own).wrapping_add(u32::from_le_bytes(*word)).to_le_bytes();
    };
    let (whole, rest) = sum.as_chunks_mut().0.split_at_mut(words.len());
    whole.iter_mut().zip(words).for_each(add);
    rest.iter_mut().zip([&last]).for_each(add);
    sum.truncate(len);
}

/// The vector of one rank, or the sum of those of several. Each word of each chunk has a pseudo-random odd number, which
/// a rank multiplies by a factor of its own. So a rank can check a total without making every other rank's vector.
#[derive(Clone, Copy, Debug)]
pub struct Vector {
    factor: u32,
}

impl Vector {
    /// Returns the vector of `rank`.
    pub fn of_rank(group: &Group, rank: u16) -> Self {
        Self { factor: mix(mix(1, group.label.into()), rank.into()) as u32 | 1 }
    }

    /// Returns the vector that each rank of `group` must end up with.
    pub fn total(group: &Group) -> Self {
        let ranks = 0..if group.is_broadcast { 1 } else { group.ranks };
        let factors = ranks.map(|rank| Self::of_rank(group, rank).factor);
        Self { factor: factors.fold(0, u32::wrapping_add) }
    }

    fn words(self, chunk: u64) -> impl Fn(usize) -> [u8; 4] {
        let key = mix(2, chunk);
        let [first, stride] = [key as u32 | 1, (key >> 32) as u32 & !1];
        move |at| {
            first
                .wrapping_add(stride.wrapping_mul(at as u32))
                .wrapping_mul(self.factor)
                .to_le_bytes()
        }
    }

    /// Writes the `bytes` of this `chunk`.
    pub fn fill(self, chunk: u64, bytes: &mut [u8]) {
        let (word_at, (words, tail)) = (self.words(chunk), bytes.as_chunks_mut());
        words.iter_mut().enumerate().for_each(|(at, word)| *word = word_at(at));
        tail.copy_from_slice(&word_at(words.len())[..tail.len()]);
    }

    /// Returns whether `bytes` are what [`Self::fill`] writes for this `chunk`.
    pub fn matches(self, chunk: u64, bytes: &[u8]) -> bool {
        let (word_at, (words, tail)) = (self.words(chunk), bytes.as_chunks());
        words.iter().enumerate().fold(true, |all, (at, word)| all & (*word == word_at(at)))
            && *tail == word_at(words.len())[..tail.len()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_sum_with_each_rank_once_is_the_total() {
        let group = Group { ranks: 3, ..Group::default() };
        for len in [3, 4, 1451] {
            let is_total = |ranks: &[u16]| {
                let (mut sum, mut own) = (Vec::new(), vec![0; len]);
                for &rank in ranks {
                    Vector::of_rank(&group, rank).fill(9, &mut own);
                    add(&mut sum, &own);
                }
                sum.len() == len && Vector::total(&group).matches(9, &sum)
            };
            assert!(is_total(&[2, 0, 1]));
            assert!(!is_total(&[0, 1]) && !is_total(&[0, 1, 2, 2]) && !is_total(&[0, 1, 1]));
        }
    }

    #[test]
    fn the_headers_are_as_long_as_a_flows() {
        assert_eq!(HEADERS_LEN, crate::wire::flow::HEADERS_LEN);
    }
}
