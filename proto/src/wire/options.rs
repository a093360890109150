//! IPv4's options, as a router treats them (RFC 1812 section 4.2.2.1).

use std::net::Ipv4Addr;
use std::ops::Range;

use super::ip;
use super::ipv4::{self, MIN_HEADER_LEN};

const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const RECORD_ROUTE: u8 = 7;
const TIMESTAMP: u8 = 68;
const LOOSE_SOURCE_ROUTE: u8 = 131;
const STRICT_SOURCE_ROUTE: u8 = 137;
/// The bit in an option's type that says to copy the option into every fragment.
const COPIED: u8 = 0x80;
/// The bit that marks a timestamp as not counting from midnight.
const NONSTANDARD_TIME: u32 = 1 << 31;

/// Why a packet's options keep it from being forwarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptionError {
    /// The byte at this offset in the header is invalid.
    Malformed(u8),
    /// The packet has a source route option, which RFC 7126 section 4.3 advises against allowing.
    SourceRoute,
}

/// Returns the range of the first option from `at` on. The error has the offset of a length that does not fit.
fn next_option(header: &[u8], at: usize) -> Result<Option<Range<usize>>, OptionError> {
    let start = (at..header.len()).find(|&at| header[at] != NO_OPERATION);
    let Some(start) = start.filter(|&at| header[at] != END) else { return Ok(None) };
    match header.get(start + 1).map(|&len| start + usize::from(len)) {
        Some(end) if (start + 2..=header.len()).contains(&end) => Ok(Some(start..end)),
        _ => Err(OptionError::Malformed((start + 1).min(header.len() - 1) as u8)),
    }
}

/// Checks the options of a parsed packet that a router forwards, and adds the router's `address` and the time in
/// `millis` where the options ask for them. After an error the packet is unchanged.
pub fn process(packet: &mut [u8], address: Ipv4Addr, millis: u32) -> Result<(), OptionError> {
    let original = &packet[..ip::header_len(packet)];
    let mut copy = [0; 60];
    let header = &mut copy[..original.len()];
    header.copy_from_slice(original);

    let mut at = MIN_HEADER_LEN;
    while let Some(place) = next_option(header, at)? {
        let option = &mut header[place.clone()];
        let outcome = match option[0] {
            LOOSE_SOURCE_ROUTE | STRICT_SOURCE_ROUTE => return Err(OptionError::SourceRoute),
            RECORD_ROUTE => room(option, 3, 4).map(|room| {
                room.into_iter().for_each(|at| record(option, at, &[address.octets()]));
            }),
            TIMESTAMP => timestamp(option, address, millis),
            _ => Ok(()),
        };
        outcome.map_err(|offset| OptionError::Malformed(place.start as u8 + offset))?;
        at = place.end;
    }
    ipv4::seal(header);
    packet[..header.len()].copy_from_slice(header);
    Ok(())
}

/// Returns the error that [`process`] would find in a parsed packet of either IP version, without changing the packet.
pub fn check(packet: &[u8]) -> Result<(), OptionError> {
    let (len, mut copy) = (ip::header_len(packet), [0; 60]);
    copy[..len].copy_from_slice(&packet[..len]);
    if packet[0] >> 4 == 4 { process(&mut copy, Ipv4Addr::UNSPECIFIED, 0) } else { Ok(()) }
}

/// Returns the offset for an entry of `len` bytes in an option whose entries begin at `first`, or `None` if the option
/// is full. The error is the offset of the byte that is wrong.
fn room(option: &[u8], first: usize, len: usize) -> Result<Option<usize>, u8> {
    // The pointer counts from 1.
    match option.get(2).filter(|_| option.len() >= first).map(|&pointer| usize::from(pointer)) {
        None => Err(1),
        Some(pointer) if pointer > option.len() => Ok(None),
        Some(pointer) if pointer > first && pointer - 1 + len <= option.len() => {
            Ok(Some(pointer - 1))
        }
        Some(_) => Err(2),
    }
}

fn record(option: &mut [u8], at: usize, words: &[[u8; 4]]) {
    let entry = words.as_flattened();
    option[at..at + entry.len()].copy_from_slice(entry);
    option[2] += entry.len() as u8;
}

fn timestamp(option: &mut [u8], address: Ipv4Addr, millis: u32) -> Result<(), u8> {
    const ONLY_TIMES: u8 = 0;
    const WITH_ADDRESSES: u8 = 1;
    const OF_GIVEN_ADDRESSES: u8 = 3;
    let form = option.get(3).ok_or(1)? & 0xf;
    let entry = [address.octets(), (millis | NONSTANDARD_TIME).to_be_bytes()];
    let entry = &entry[usize::from(form == ONLY_TIMES)..];
    match (room(option, 4, 4 * entry.len())?, form) {
        (Some(at), OF_GIVEN_ADDRESSES) if option[at..at + 4] != entry[0] => {}
        (Some(at), ONLY_TIMES | WITH_ADDRESSES | OF_GIVEN_ADDRESSES) => record(option, at, entry),
        // The upper half of this byte counts the routers that found no room.
        (None, ONLY_TIMES | WITH_ADDRESSES) => option[3] = option[3].checked_add(0x10).ok_or(3)?,
        _ => {}
    }
    Ok(())
}

/// Blanks the options of `header` that belong in a first fragment only.
pub(super) fn keep_copied(header: &mut [u8]) {
    let mut at = MIN_HEADER_LEN;
    while let Ok(Some(place)) = next_option(header, at) {
        at = place.end;
        if header[place.start] & COPIED == 0 {
            header[place].fill(NO_OPERATION);
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::ipv4::tests::datagram;
    use crate::wire::testing::seeded;

    /// Returns a packet of `len` bytes with these options, whose length is a multiple of four.
    pub(in crate::wire) fn with_options(options: &[u8], len: usize) -> Vec<u8> {
        let mut packet = datagram(1, 9, len);
        packet[0] += options.len() as u8 / 4;
        packet[20..20 + options.len()].copy_from_slice(options);
        ipv4::seal(&mut packet[..20 + options.len()]);
        packet
    }

    fn processed(options: &[u8]) -> Result<Vec<u8>, OptionError> {
        let mut packet = with_options(options, 80);
        let outcome = process(&mut packet, Ipv4Addr::new(9, 8, 7, 6), 5);
        assert!(ipv4::Packet::parse(&packet).is_some());
        assert!(outcome.is_ok() || packet == with_options(options, 80));
        outcome.map(|()| packet[20..20 + options.len()].to_vec())
    }

    #[test]
    fn a_router_adds_itself_while_there_is_room() {
        let cases: [(&[u8], &[u8]); 6] = [
            (&[1, 7, 7, 4, 0, 0, 0, 0], &[1, 7, 7, 8, 9, 8, 7, 6]),
            (&[7, 7, 8, 1, 1, 1, 1, 0], &[7, 7, 8, 1, 1, 1, 1, 0]),
            (&[68, 8, 5, 0, 0, 0, 0, 0], &[68, 8, 9, 0, 128, 0, 0, 5]),
            (&[68, 8, 9, 0x10, 1, 1, 1, 1], &[68, 8, 9, 0x20, 1, 1, 1, 1]),
            (&[68, 12, 5, 1, 0, 0, 0, 0, 0, 0, 0, 0], &[68, 12, 13, 1, 9, 8, 7, 6, 128, 0, 0, 5]),
            (&[148, 4, 0, 0, 0, 131, 0, 0], &[148, 4, 0, 0, 0, 131, 0, 0]),
        ];
        for (before, after) in cases {
            assert_eq!(processed(before).unwrap(), after);
        }
    }

    #[test]
    fn an_objection_points_at_its_cause() {
        for (options, objection) in [
            ([1, 131, 3, 4], OptionError::SourceRoute),
            ([148, 5, 0, 0], OptionError::Malformed(21)),
            ([1, 1, 1, 148], OptionError::Malformed(23)),
            ([7, 4, 4, 0], OptionError::Malformed(22)),
            ([68, 4, 5, 0xf0], OptionError::Malformed(23)),
        ] {
            assert_eq!(processed(&options), Err(objection));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_options_leave_a_valid_packet(options in prop::collection::vec(
            prop_oneof![Just(7), Just(68), 0..16u8, any::<u8>()], 40,
        )) {
            prop_assert!(processed(&options).map_or(true, |after| after[..2] == options[..2]));
        }
    }
}
