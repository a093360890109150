//! The frame of credit-based flow control. All its counts are cumulative and wrap, as in
//! InfiniBand, so the next frame makes up for any that was lost.

use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use super::own::{self, PREFIX_LEN};
use crate::{Lane, LaneSet};

const ASKS: u8 = 1;
/// The bytes of the prefix, the flags and the set of lanes. Two counts then follow for each lane in the set.
const HEADER_LEN: usize = PREFIX_LEN + 2;
type RawCounts = [U32; 2];

/// A credit frame, in which one end of a link reports on both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credits {
    /// Whether the sender wants a credit frame back at once.
    pub asks: bool,
    /// The lanes for which the frame has counts.
    pub lanes: LaneSet,
    /// For each lane, the total bytes that this frame's receiver may have sent.
    pub limit: [u32; Lane::COUNT],
    /// For each lane, the total bytes that this frame's sender has sent before it.
    pub sent: [u32; Lane::COUNT],
}

impl Credits {
    /// Parses a frame's payload. Returns `None` unless it is a complete credit message.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (&[flags, lanes], mut rest) = own::body(own::CREDIT, payload)?.split_first_chunk()?;
        let (asks, lanes) = (flags & ASKS != 0, LaneSet::from_bits(lanes));
        let mut credits = Self { asks, lanes, ..Self::default() };
        for lane in lanes.iter().map(Lane::index) {
            let (counts, after) = RawCounts::read_from_prefix(rest).ok()?;
            ([credits.limit[lane], credits.sent[lane]], rest) = (counts.map(U32::get), after);
        }
        Some(credits)
    }

    /// Returns the length in bytes of the credit frame's payload.
    pub fn payload_len(&self) -> usize {
        HEADER_LEN + self.lanes.iter().count() * size_of::<RawCounts>()
    }

    /// Writes the credit frame's payload, which takes [`Self::payload_len`] bytes.
    pub fn emit(&self, payload: &mut [u8]) {
        own::emit_prefix(own::CREDIT, payload);
        let (header, rest) = payload.split_at_mut(HEADER_LEN);
        header[PREFIX_LEN..].copy_from_slice(&[ASKS * u8::from(self.asks), self.lanes.bits()]);
        for (lane, place) in self.lanes.iter().zip(rest.chunks_mut(size_of::<RawCounts>())) {
            let counts = [self.limit[lane.index()], self.sent[lane.index()]].map(U32::new);
            place.copy_from_slice(counts.as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_it_wrote_unless_that_is_cut_short() {
        let (limit, sent) = ([0, 0x0102_0304, 0, 7, 0, 0, 0, 0], [0, 5, 0, u32::MAX, 0, 0, 0, 0]);
        let credits = Credits { asks: true, lanes: LaneSet::from_bits(0b1010), limit, sent };
        let mut payload = vec![0; credits.payload_len()];
        credits.emit(&mut payload);
        assert_eq!(payload[..12], [1, 8, 1, 10, 1, 2, 3, 4, 0, 0, 0, 5]);
        assert_eq!(Credits::parse(&payload), Some(credits));
        assert!((0..payload.len()).all(|len| Credits::parse(&payload[..len]).is_none()));
    }
}
