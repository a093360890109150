//! What a router tells the watchdog of a neighbour whose lanes it blocks.

use super::own::{self, PREFIX_LEN};
use crate::{Lane, LaneSet};

/// A progress message, which tells a neighbour's watchdog whether the backlogs that block it still move. After the
/// prefix it has a byte for the set of lanes, and a byte of ticks for each of the eight lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The lanes that are blocked for a real backlog.
    pub lanes: LaneSet,
    /// For each lane, the watchdog's ticks since its backlog, or anything that the backlog waits for, last moved.
    pub ticks: [u8; Lane::COUNT],
}

impl Progress {
    /// Parses a frame's payload. Returns `None` unless it is a complete progress message.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (&lanes, rest) = own::body(own::PROGRESS, payload)?.split_first()?;
        Some(Self { lanes: LaneSet::from_bits(lanes), ticks: *rest.first_chunk()? })
    }

    /// Writes the message into a frame's payload. The shortest Ethernet frame has room for it.
    pub fn emit(&self, payload: &mut [u8]) {
        own::emit_prefix(own::PROGRESS, payload);
        payload[PREFIX_LEN] = self.lanes.bits();
        payload[PREFIX_LEN + 1..][..Lane::COUNT].copy_from_slice(&self.ticks);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_it_wrote_unless_that_is_cut_short() {
        let progress = Progress { lanes: LaneSet::from_bits(5), ticks: [3, 0, 9, 0, 0, 0, 0, 0] };
        let mut payload = [0; 11];
        progress.emit(&mut payload);
        assert_eq!(payload[..6], [1, 10, 5, 3, 0, 9]);
        assert_eq!(Progress::parse(&payload), Some(progress));
        assert!((0..payload.len()).all(|len| Progress::parse(&payload[..len]).is_none()));
    }
}
