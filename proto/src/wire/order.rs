//! The shim that numbers the packets between two adapters, so that the destination can restore
//! their order after routers have chosen a path for each.
//!
//! ```text
//! IP | INT | the shim of rate control | this shim | repair's shim | the original payload
//! ```
//!
//! The shim also carries the packet's age: the time that it has waited in routers so far. Each router adds
//! its own wait, so their clocks need not agree.

use super::ip::{Packet, Shape};
use crate::Time;

/// The IP protocol that marks the shim. IANA lists it as "any local network".
pub const PROTOCOL: u8 = 63;
/// The bytes that the shim adds to a packet: 8 bits of original protocol, 10 of age and 22 of sequence number.
pub const LEN: usize = 5;
/// The modulus at which sequence numbers wrap.
pub const SEQUENCES: u32 = 1 << 22;

/// The bits of fraction in an age, which is a floating-point number of nanoseconds with 5 bits of exponent.
const FRACTION_BITS: u32 = 5;
const LARGEST_AGE: u64 = 1023;

fn word(shim: &[u8]) -> Option<u32> {
    shim.get(1..)?.first_chunk().copied().map(u32::from_be_bytes)
}

/// Returns the sequence number of a packet whose IP header is followed by the shim.
pub fn sequence(packet: &Packet) -> Option<u32> {
    word(packet.payload()).filter(|_| packet.protocol() == PROTOCOL).map(|word| word % SEQUENCES)
}

/// Returns the age in the shim that starts `shim`.
pub fn age(shim: &[u8]) -> Option<Time> {
    let code = u64::from(word(shim)? / SEQUENCES);
    let shift = (code >> FRACTION_BITS).saturating_sub(1);
    Some(Time::nanos((code - (shift << FRACTION_BITS)) << shift))
}

/// Writes `age` into the shim that starts `shim`. The age is rounded by up to 1.6%, and saturates at 67 s.
pub fn set_age(shim: &mut [u8], age: Time) {
    let Some(word) = word(shim) else { return };
    let nanos = age.as_nanos().min(u64::MAX / 2);
    let shift = (nanos | 1).ilog2().saturating_sub(FRACTION_BITS);
    let rounded = (nanos + (1 << shift >> 1)) >> shift;
    let code = ((u64::from(shift) << FRACTION_BITS) + rounded).min(LARGEST_AGE) as u32;
    shim[1..LEN].copy_from_slice(&(code * SEQUENCES + word % SEQUENCES).to_be_bytes());
}

/// Returns the protocol of what follows the shim that starts `payload`.
pub fn inner_protocol(payload: &[u8]) -> Option<u8> {
    payload.first_chunk::<LEN>().map(|shim| shim[0])
}

/// Puts the shim into a packet, with an age of zero. `buffer` is [`LEN`] bytes of room, then a parsed packet.
pub fn insert(buffer: &mut [u8], sequence: u32) {
    Shape::with(buffer[LEN], |shape| {
        let len = buffer.len();
        let start = &mut buffer[..shape.len + LEN];
        start.copy_within(LEN.., 0);
        start[shape.len] = shape.refit(start, len, Some(PROTOCOL));
        start[shape.len + 1..].copy_from_slice(&(sequence % SEQUENCES).to_be_bytes());
    });
}

/// Takes the shim out of a packet that has no padding. Returns the bytes by which the packet's start
/// has moved: [`LEN`], or 0 if it had no shim.
pub fn remove(packet: &mut [u8]) -> usize {
    let shimmed = Packet::parse(packet).filter(|packet| packet.protocol() == PROTOCOL);
    let Some(protocol) = shimmed.and_then(|packet| inner_protocol(packet.payload())) else {
        return 0;
    };
    Shape::with(packet[0], |shape| {
        packet.copy_within(..shape.len, LEN);
        let original = &mut packet[LEN..];
        shape.refit(original, original.len(), Some(protocol));
    });
    LEN
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_reads_back_closely_and_leaves_the_rest_of_the_shim_alone() {
        let read_back = |nanos| {
            let mut shim = [17, 0x3f, 0xff, 0xff, 0xff];
            set_age(&mut shim, Time::nanos(nanos));
            assert_eq!((shim[0], word(&shim).unwrap() % SEQUENCES), (17, SEQUENCES - 1));
            age(&shim).unwrap().as_nanos()
        };
        for nanos in (0..200).chain((8..36).flat_map(|bits| [(1 << bits) - 1, 3 << (bits - 1)])) {
            assert!(read_back(nanos).abs_diff(nanos) <= nanos / 64, "{nanos}");
        }
        assert_eq!(read_back(u64::MAX), 63 << 30);
    }
}
