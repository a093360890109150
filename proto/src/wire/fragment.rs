//! Cutting an IPv4 packet into fragments (RFC 791 section 3.2).

use std::ops::Range;

use super::ipv4::{self, FRAGMENT, MORE_FRAGMENTS, OFFSET, Packet};
use super::options;

/// The unit of fragment offsets, in bytes.
const UNIT: usize = 8;

/// A part of a packet's payload, under a copy of its header.
#[derive(Clone, Debug)]
pub struct Fragment {
    header_len: usize,
    payload: Range<usize>,
    /// The header's word with the flags and the offset.
    place: u16,
}

impl Fragment {
    /// Returns the fewest fragments of `packet` that each fit `mtu`, in order. Returns `None` if the packet's offset
    /// puts its end beyond the longest IP packet, or the MTU leaves no room for 8 bytes of payload.
    pub fn cut(packet: &Packet, mtu: usize) -> Option<impl Iterator<Item = Self> + use<>> {
        let (len, place) = (packet.payload().len(), packet.fragment_word());
        let header_len = packet.total_len() - len;
        let step = mtu.saturating_sub(header_len) / UNIT * UNIT;
        let fits = usize::from(place & OFFSET) * UNIT + packet.total_len() <= u16::MAX.into();
        let starts = (fits && step > 0).then(|| (0..len).step_by(step))?;
        Some(starts.map(move |start| Self {
            header_len,
            payload: start..len.min(start + step),
            place: (place + (start / UNIT) as u16)
                | if start + step < len { MORE_FRAGMENTS } else { 0 },
        }))
    }

    /// Returns the length in bytes of the fragment's header and payload.
    pub fn total_len(&self) -> usize {
        self.header_len + self.payload.len()
    }

    /// Writes this fragment of `original` into `packet`, which has [`Self::total_len`] bytes.
    pub fn emit(&self, original: &[u8], packet: &mut [u8]) {
        let (header, payload) = packet.split_at_mut(self.header_len);
        header.copy_from_slice(&original[..self.header_len]);
        payload.copy_from_slice(&original[self.header_len..][self.payload.clone()]);
        if self.payload.start > 0 {
            options::keep_copied(header);
        }
        ipv4::set_word(header, FRAGMENT, self.place);
        ipv4::set_word(header, ipv4::TOTAL_LEN, self.total_len() as u16);
        ipv4::seal(header);
    }
}

#[cfg(test)]
mod tests {
    use pnet_packet::ipv4::Ipv4Packet;
    use proptest::prelude::*;

    use super::*;
    use crate::wire::options::tests::with_options;
    use crate::wire::testing::seeded;

    fn fragments(packet: &[u8], mtu: usize) -> Option<Vec<Vec<u8>>> {
        let emit = |fragment: Fragment| {
            let mut bytes = vec![0; fragment.total_len()];
            fragment.emit(packet, &mut bytes);
            bytes
        };
        Some(Fragment::cut(&Packet::parse(packet)?, mtu)?.map(emit).collect())
    }

    #[test]
    fn a_fragment_that_ends_beyond_any_packet_is_not_cut() {
        let mut packet = with_options(&[], 1500);
        ipv4::set_word(&mut packet, FRAGMENT, OFFSET - 100);
        ipv4::seal(&mut packet[..20]);
        assert_eq!(fragments(&packet, 576), None);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn fragments_of_fragments_make_up_the_packet(len in 40..3000usize, wide in 68..1500usize, narrow in 68..600usize) {
            let original = with_options(&[7, 3, 4, 1, 148, 4, 0, 0], len);
            let mut payload: Vec<u8> = Vec::new();
            for bytes in fragments(&original, wide).unwrap().iter().flat_map(|f| fragments(f, narrow).unwrap()) {
                let theirs = Ipv4Packet::new(&bytes).unwrap();
                prop_assert!(bytes.len() <= wide.min(narrow) && Packet::parse(&bytes).is_some());
                prop_assert_eq!(usize::from(theirs.get_fragment_offset()) * 8, payload.len());
                prop_assert_eq!((bytes[20], bytes[24]), (if payload.is_empty() { 7 } else { 1 }, 148));
                payload.extend(&bytes[28..]);
                prop_assert_eq!(theirs.get_flags() & 1 == 1, payload.len() < len - 28);
            }
            prop_assert_eq!(&payload[..], &original[28..]);
        }
    }
}
