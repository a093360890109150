//! The hello, with which the ends of a silent link find out whether it still works.

use super::own::{self, PREFIX_LEN};
use crate::LaneSet;

const ASKS: u8 = 1;
const DEAF: u8 = 2;

/// One hello. After the prefix it has a byte of flags, and one of lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hello {
    /// Whether the sender wants one back at once.
    pub asks: bool,
    /// Whether the sender has stopped hearing the receiver.
    pub is_deaf: bool,
    /// The lanes that the sender has paused. Any other resumes, in case that has been lost.
    pub paused: LaneSet,
}

impl Hello {
    /// Reads a frame's payload.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let &[flags, paused] = own::body(own::HELLO, payload)?.first_chunk()?;
        Some(Self {
            asks: flags & ASKS != 0,
            is_deaf: flags & DEAF != 0,
            paused: LaneSet::from_bits(paused),
        })
    }

    /// Writes the payload of a frame, of which the shortest has room.
    pub fn emit(&self, payload: &mut [u8]) {
        own::emit_prefix(own::HELLO, payload);
        payload[PREFIX_LEN] = (ASKS * u8::from(self.asks)) | (DEAF * u8::from(self.is_deaf));
        payload[PREFIX_LEN + 1] = self.paused.bits();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_it_wrote_and_nothing_else() {
        for (asks, is_deaf, flags) in [(false, false, 0), (true, false, 1), (true, true, 3)] {
            let (hello, mut payload) =
                (Hello { asks, is_deaf, paused: LaneSet::from_bits(9) }, [0; 4]);
            hello.emit(&mut payload);
            assert_eq!((payload, Hello::parse(&payload)), ([1, 7, flags, 9], Some(hello)));
        }
        assert!(
            [&[1, 7, 0][..], &[2, 7, 0, 0], &[1, 8, 0, 0]]
                .iter()
                .all(|p| Hello::parse(p).is_none())
        );
    }
}
