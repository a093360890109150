//! The pause frame of priority flow control (IEEE 802.1Qbb; IEEE 802.3 annex 31D).

use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::ethernet::{self, Header, Mac, UNTAGGED_LEN};
use super::own;
use crate::settings::PauseEncoding;
use crate::{Lane, LaneSet};

/// The pause quantum in bytes, which is 512 bit times.
pub(crate) const QUANTUM_BYTES: u64 = 64;
const OPCODE: u16 = 0x0101;
/// The opcode of IEEE 802.3x, which pauses the whole link.
const LINK_OPCODE: [u8; 2] = [0, 1];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    opcode: U16,
    class_vector: U16,
    quanta: [U16; Lane::COUNT],
}

/// A request to pause or resume some lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pause {
    /// The lanes that the frame pauses or resumes.
    pub lanes: LaneSet,
    /// The pause time of each lane in `lanes`, in quanta. Zero resumes the lane.
    pub quanta: [u16; Lane::COUNT],
}

impl Pause {
    /// Reads the payload of a MAC control frame.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (raw, _padding) = Raw::ref_from_prefix(payload).ok()?;
        (raw.opcode == OPCODE).then(|| Self {
            // The vector's high octet is reserved.
            lanes: LaneSet::from_bits(raw.class_vector.get() as u8),
            quanta: raw.quanta.map(U16::get),
        })
    }

    /// Parses a whole pause frame in either encoding. A frame to another address may have crossed a bridge, and is no
    /// pause.
    pub fn of_frame(frame: &[u8]) -> Option<Self> {
        let header = Header::parse(frame).filter(|header| header.lane.is_none())?;
        match header.ether_type {
            ethernet::MAC_CONTROL if frame.starts_with(&ethernet::PAUSE_DESTINATION) => {
                Self::parse(&frame[UNTAGGED_LEN..])
            }
            ethernet::XORFABRIC if frame.starts_with(&own::NEXT_NODE) => {
                Self::parse(own::body(own::PAUSE, &frame[UNTAGGED_LEN..])?)
            }
            _ => None,
        }
    }

    /// Parses a whole 802.3x pause frame, which pauses all lanes.
    pub fn of_link(frame: &[u8]) -> Option<Self> {
        let header = Header::parse(frame).filter(|header| header.lane.is_none())?;
        let is_pause = header.ether_type == ethernet::MAC_CONTROL
            && frame.starts_with(&ethernet::PAUSE_DESTINATION);
        let quanta = *frame[UNTAGGED_LEN..]
            .strip_prefix(&LINK_OPCODE)
            .filter(|_| is_pause)?
            .first_chunk()?;
        Some(Self { lanes: LaneSet::ALL, quanta: [u16::from_be_bytes(quanta); Lane::COUNT] })
    }

    /// Writes the whole pause frame, from the MAC `source` and in this `encoding`.
    pub fn emit(
        &self,
        source: Mac,
        encoding: PauseEncoding,
        frame: &mut [u8; ethernet::MIN_FRAME],
    ) {
        let raw = Raw {
            opcode: OPCODE.into(),
            class_vector: u16::from(self.lanes.bits()).into(),
            quanta: self.quanta.map(U16::new),
        };
        frame.fill(0);
        let (destination, ether_type, start) = match encoding {
            PauseEncoding::Ieee => {
                (ethernet::PAUSE_DESTINATION, ethernet::MAC_CONTROL, UNTAGGED_LEN)
            }
            PauseEncoding::Private => {
                own::emit_prefix(own::PAUSE, &mut frame[UNTAGGED_LEN..]);
                (own::NEXT_NODE, ethernet::XORFABRIC, UNTAGGED_LEN + own::PREFIX_LEN)
            }
        };
        ethernet::emit_addresses(frame, destination, source);
        ethernet::emit_untagged(frame, ether_type);
        frame[start..][..size_of::<Raw>()].copy_from_slice(raw.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn has_the_layout_of_the_standard() {
        let pause =
            Pause { lanes: LaneSet::from_bits(0b1010), quanta: [0, 0x1234, 0, 0, 0, 0, 0, 0] };
        let mut frame = [0xff; 60];
        pause.emit([2, 0, 0, 0, 0, 9], PauseEncoding::Ieee, &mut frame);
        let start =
            [1, 0x80, 0xc2, 0, 0, 1, 2, 0, 0, 0, 0, 9, 0x88, 8, 1, 1, 0, 10, 0, 0, 0x12, 0x34];
        assert_eq!(frame[..22], start);
        assert_eq!(frame[22..], [0; 38]);
        assert_eq!(Pause::parse(&frame[14..]), Some(pause));
        assert!((14..34).all(|end| Pause::parse(&frame[14..end]).is_none()));

        let mut private = [0xff; 60];
        pause.emit([2, 0, 0, 0, 0, 9], PauseEncoding::Private, &mut private);
        assert_eq!((&private[12..16], &private[16..]), (&[0x88, 0xb5, 1, 11][..], &frame[14..58]));
        assert_eq!([frame, private].map(|frame| Pause::of_frame(&frame)), [Some(pause); 2]);
        assert_eq!(
            [frame, private].map(|frame| Pause::of_frame(&[&[0xff; 6], &frame[6..]].concat())),
            [None; 2]
        );
    }

    #[test]
    fn a_whole_link_pause_is_not_pfc() {
        let mut payload = [0; 46];
        payload[..4].copy_from_slice(&[0, 1, 0xff, 0xff]);
        assert_eq!(Pause::parse(&payload), None);
    }
}
