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

/// An age is a number of nanoseconds with two significant decimal digits. The codes up to 99 stand for themselves, and
/// each further power of ten takes this many codes. So an age is rounded alike at every scale of time.
const CODES_PER_DECADE: u64 = 90;
const LARGEST_CODE: u64 = 999;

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
    let exponent = code.saturating_sub(10) / CODES_PER_DECADE;
    Some(Time::nanos((code - exponent * CODES_PER_DECADE) * 10u64.pow(exponent as u32)))
}

/// Writes `age` into the shim that starts `shim`. The age is rounded to two digits, and saturates at 990 s.
pub fn set_age(shim: &mut [u8], age: Time) {
    let Some(word) = word(shim) else { return };
    let nanos = age.as_nanos().min(u64::MAX / 2);
    let exponent = (nanos | 1).ilog10().saturating_sub(1);
    let unit = 10u64.pow(exponent);
    let digits = (nanos + unit / 2) / unit;
    let code = (u64::from(exponent) * CODES_PER_DECADE + digits).min(LARGEST_CODE) as u32;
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
        for nanos in 0..100 {
            assert_eq!(read_back(nanos), nanos);
        }
        for scale in (0..9).map(|exponent| 10u64.pow(exponent)) {
            for (nanos, rounded) in [(100, 100), (104, 100), (105, 110), (994, 990), (995, 1000)] {
                assert_eq!(read_back(nanos * scale), rounded * scale);
            }
        }
        assert_eq!(read_back(u64::MAX), 990_000_000_000);
    }
}
