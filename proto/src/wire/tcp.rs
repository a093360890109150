//! The reset with which a host refuses a TCP connection (RFC 9293 section 3.10.7.1).

use super::ip::{self, Header, Packet, TCP};
use super::{checksum, ipv4, ipv6};

const HEADER_LEN: usize = 20;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

/// Returns the IP packet that refuses `packet`, if that opens a TCP connection.
pub fn refusal(packet: &Packet, ttl: u8) -> Option<Vec<u8>> {
    let (from, to) = packet.ports().filter(|_| packet.protocol() == TCP)?;
    let syn = packet
        .payload()
        .first_chunk::<HEADER_LEN>()
        .filter(|syn| syn[13] & (SYN | RST | ACK) == SYN)?;
    let next = u32::from_be_bytes([syn[4], syn[5], syn[6], syn[7]]).wrapping_add(1);

    let addresses = [packet.destination(), packet.source()];
    let ip_len = if addresses[0].is_ipv6() { ipv6::HEADER_LEN } else { ipv4::MIN_HEADER_LEN };
    let mut reply = vec![0; ip_len + HEADER_LEN];
    let reset = Header { addresses, protocol: TCP, class: packet.class(), ttl }.emit(&mut reply);
    reset[..4].copy_from_slice([to, from].map(u16::to_be_bytes).as_flattened());
    reset[8..12].copy_from_slice(&next.to_be_bytes());
    reset[12..14].copy_from_slice(&[(HEADER_LEN as u8 / 4) << 4, RST | ACK]);
    let sum = checksum::sum([
        addresses.map(ip::octets).as_flattened(),
        &[0, TCP, 0, HEADER_LEN as u8],
        reset,
    ]);
    reset[16..18].copy_from_slice(&(!sum).to_be_bytes());
    Some(reply)
}
