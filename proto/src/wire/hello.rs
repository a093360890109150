//! The hello, with which the ends of a silent link find out whether it still works.

use super::own::{self, PREFIX_LEN};

const ASKS: u8 = 1;
const DEAF: u8 = 2;

/// One hello. It has a byte of flags after the prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hello {
    /// Whether the sender wants one back at once.
    pub asks: bool,
    /// Whether the sender has stopped hearing the receiver.
    pub is_deaf: bool,
}

impl Hello {
    /// Reads a frame's payload.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let flags = own::body(own::HELLO, payload)?.first()?;
        Some(Self { asks: flags & ASKS != 0, is_deaf: flags & DEAF != 0 })
    }

    /// Writes the payload of a frame, of which the shortest has room.
    pub fn emit(&self, payload: &mut [u8]) {
        own::emit_prefix(own::HELLO, payload);
        payload[PREFIX_LEN] = (ASKS * u8::from(self.asks)) | (DEAF * u8::from(self.is_deaf));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_it_wrote_and_nothing_else() {
        for (asks, is_deaf, flags) in [(false, false, 0), (true, false, 1), (true, true, 3)] {
            let (hello, mut payload) = (Hello { asks, is_deaf }, [0; 3]);
            hello.emit(&mut payload);
            assert_eq!((payload, Hello::parse(&payload)), ([1, 7, flags], Some(hello)));
        }
        assert!([&[1, 7][..], &[2, 7, 0], &[1, 8, 0]].iter().all(|p| Hello::parse(p).is_none()));
    }
}
