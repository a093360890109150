//! The hello, with which the ends of a silent link find out whether it still works, and routers in separate processes
//! find out which router they are wired to.

use zerocopy::network_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::own::{self, PREFIX_LEN};
use crate::{LaneSet, RouterId};

const ASKS: u8 = 1;
const LOST_PEER: u8 = 2;
const HAS_IDENTITY: u8 = 4;
const ACCEPTS: u8 = 8;

/// One hello. After the prefix it has a byte of flags, a byte of lanes, and then perhaps a [`RouterIdentity`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hello {
    /// Whether the sender wants a hello back at once.
    pub asks: bool,
    /// Whether the sender has stopped hearing the receiver.
    pub has_lost_peer: bool,
    /// The lanes that the sender has paused. Every other lane resumes, in case its resume frame was lost.
    pub paused: LaneSet,
    /// The sender's identity, if the sender is a process of its own.
    pub identity: Option<RouterIdentity>,
}

/// The identity that a router announces to a neighbour in its hellos.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RouterIdentity {
    /// The id of the sending router.
    pub router: RouterId,
    /// A hash of the fabric's tables.
    pub fabric: u64,
    /// The sender's incarnation: a number that it draws each time it starts. It is never 0.
    pub incarnation: u64,
    /// The receiver's incarnation that the sender has last heard from, or 0.
    pub knows: u64,
    /// Whether the sender has found nothing wrong with the incarnation in `knows`, and all trial frames have arrived.
    pub accepts: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawIdentity {
    router: U16,
    fabric: U64,
    incarnation: U64,
    knows: U64,
}

impl Hello {
    /// Parses a frame's payload. Returns `None` unless it is a complete hello.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (&[flags, paused], rest) = own::body(own::HELLO, payload)?.split_first_chunk()?;
        let identity = |(raw, _): (RawIdentity, _)| RouterIdentity {
            router: RouterId::new(raw.router.get().into()),
            fabric: raw.fabric.get(),
            incarnation: raw.incarnation.get(),
            knows: raw.knows.get(),
            accepts: flags & ACCEPTS != 0,
        };
        let identity =
            (flags & HAS_IDENTITY != 0).then(|| RawIdentity::read_from_prefix(rest).map(identity));
        Some(Self {
            asks: flags & ASKS != 0,
            has_lost_peer: flags & LOST_PEER != 0,
            paused: LaneSet::from_bits(paused),
            identity: identity.transpose().ok()?,
        })
    }

    /// Writes the hello into a frame's payload. The shortest Ethernet frame has room for it.
    pub fn emit(&self, payload: &mut [u8]) {
        own::emit_prefix(own::HELLO, payload);
        payload[PREFIX_LEN] =
            (ASKS * u8::from(self.asks)) | (LOST_PEER * u8::from(self.has_lost_peer));
        payload[PREFIX_LEN + 1] = self.paused.bits();
        if let Some(RouterIdentity { router, fabric, incarnation, knows, accepts }) = self.identity
        {
            payload[PREFIX_LEN] |= HAS_IDENTITY | (ACCEPTS * u8::from(accepts));
            let [fabric, incarnation, knows] = [fabric, incarnation, knows].map(U64::new);
            let raw =
                RawIdentity { router: U16::new(router.index() as u16), fabric, incarnation, knows };
            payload[PREFIX_LEN + 2..][..size_of::<RawIdentity>()].copy_from_slice(raw.as_bytes());
        }
    }
}

/// Turns a payload of zeros into a trial: a message that only shows that a frame of its length gets through, with its
/// tag.
pub fn emit_trial(payload: &mut [u8]) {
    own::emit_prefix(own::TRIAL, payload);
}

/// Returns whether a frame's payload is a trial, as [`emit_trial`] writes it.
pub fn is_trial(payload: &[u8]) -> bool {
    own::body(own::TRIAL, payload).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_it_wrote_and_nothing_else() {
        for (asks, has_lost_peer, flags) in [(false, false, 0), (true, false, 1), (true, true, 3)] {
            let (hello, mut payload) = (
                Hello { asks, has_lost_peer, paused: LaneSet::from_bits(9), identity: None },
                [0; 4],
            );
            hello.emit(&mut payload);
            assert_eq!((payload, Hello::parse(&payload)), ([1, 7, flags, 9], Some(hello)));
        }
        assert!(
            [&[1, 7, 0][..], &[2, 7, 0, 0], &[1, 8, 0, 0]]
                .iter()
                .all(|p| Hello::parse(p).is_none())
        );
    }

    #[test]
    fn an_identity_is_read_only_in_full() {
        let identity = RouterIdentity {
            router: RouterId::new(258),
            fabric: 3,
            incarnation: 4,
            knows: 5,
            accepts: true,
        };
        let (hello, mut payload) =
            (Hello { identity: Some(identity), ..Hello::default() }, [0; 30]);
        hello.emit(&mut payload);
        assert_eq!(payload[..6], [1, 7, 12, 0, 1, 2]);
        assert_eq!([payload[13], payload[21], payload[29]], [3, 4, 5]);
        assert_eq!((Hello::parse(&payload), Hello::parse(&payload[..29])), (Some(hello), None));
    }
}
