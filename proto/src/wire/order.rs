//! The shim that numbers the packets between two adapters, so that the destination can restore
//! their order after routers have chosen a path for each.
//!
//! ```text
//! IP | INT | the shim of rate control | this shim | repair's shim | the original payload
//! ```

use super::ip::{Packet, Shape};

/// The IP protocol that marks the shim. IANA lists it as "any local network".
pub const PROTOCOL: u8 = 63;
/// The bytes that the shim adds to a packet: its own protocol, and its sequence number.
pub const LEN: usize = 4;
/// Sequence numbers wrap here.
pub const SEQUENCES: u32 = 1 << 24;

/// Returns the sequence number of a packet whose IP header is followed by the shim.
pub fn sequence(packet: &Packet) -> Option<u32> {
    let shim = packet.payload().first_chunk().filter(|_| packet.protocol() == PROTOCOL)?;
    Some(u32::from_be_bytes(*shim) % SEQUENCES)
}

/// Returns the protocol of what follows the shim that starts `payload`.
pub fn inner_protocol(payload: &[u8]) -> Option<u8> {
    payload.first_chunk::<LEN>().map(|shim| shim[0])
}

/// Puts the shim into a packet. `buffer` is [`LEN`] bytes of room, then a parsed packet.
pub fn insert(buffer: &mut [u8], sequence: u32) {
    Shape::with(buffer[LEN], |shape| {
        let len = buffer.len();
        let start = &mut buffer[..shape.len + LEN];
        start.copy_within(LEN.., 0);
        let mut shim = sequence.to_be_bytes();
        shim[0] = shape.refit(start, len, Some(PROTOCOL));
        start[shape.len..].copy_from_slice(&shim);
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
