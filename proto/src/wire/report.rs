//! What an INT sink tells a collector (P4.org Telemetry Report Format 2.0).
//!
//! ```text
//! group header | report header | INT contents, with no metadata | the packet's start, with its INT
//! ```

use zerocopy::network_endian::{U16, U32};
use zerocopy::{Immutable, IntoBytes};

use super::{ethernet, ip};

const VERSION: u32 = 2;
const SEQUENCES: u32 = 1 << 22;
const INT_REPORT: u8 = 1;
const INNER_IPV4: u8 = 4;
const INNER_IPV6: u8 = 5;
const TRACKED_FLOW: u8 = 0x20;
/// The words of the INT contents, which the report's length counts.
const CONTENTS_WORDS: usize = 2;
/// The most bytes of a packet that the report's length field can count, short of all ones.
const LONGEST_INNER: usize = (254 - CONTENTS_WORDS) * 4;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Raw {
    version_and_sequence: U32,
    node: U32,
    types: u8,
    words: u8,
    metadata_words: u8,
    flags: u8,
    /// Zero, because the sink adds no metadata of its own: every hop is in the packet.
    metadata_bits: U16,
    domain: [U16; 3],
}

/// Returns the payload of a datagram in which `node` reports the start of an IP `packet`, cut to whole 4-byte words.
pub fn emit(node: u32, sequence: u32, packet: &[u8]) -> Vec<u8> {
    let inner = &packet[..packet.len().min(LONGEST_INNER) / 4 * 4];
    let is_v6 = ip::ether_type(packet) == ethernet::IPV6;
    let raw = Raw {
        version_and_sequence: (VERSION << 28 | (sequence % SEQUENCES)).into(),
        node: node.into(),
        types: INT_REPORT << 4 | if is_v6 { INNER_IPV6 } else { INNER_IPV4 },
        words: (CONTENTS_WORDS + inner.len() / 4) as u8,
        metadata_words: 0,
        flags: TRACKED_FLOW,
        metadata_bits: U16::ZERO,
        domain: [U16::ZERO; 3],
    };
    [raw.as_bytes(), inner].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn has_the_layout_of_the_specification() {
        let report = emit(0x1_0007, SEQUENCES + 3, &[0x45; 43]);
        assert_eq!(report[..12], [0x20, 0, 0, 3, 0, 1, 0, 7, 0x14, 12, 0, 0x20]);
        assert_eq!(report[12..], [&[0; 8][..], &[0x45; 40]].concat());
        let long = emit(0, 0, &[0x60; 2000]);
        assert_eq!((long[8], long[9], long.len()), (0x15, 254, 12 + 254 * 4));
    }
}
