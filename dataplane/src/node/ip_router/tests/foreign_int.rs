//! INT that a foreign source has started. The headers are written out as in section "INT over TCP/UDP"
//! of the specification.

use pnet_packet::udp::{self, UdpPacket};

use super::*;

const HOST_PORT: [u8; 2] = [0x12, 0x34];
const INT_PORT: [u8; 2] = 9555u16.to_be_bytes();
const NODE: [u8; 4] = [198, 18, 0, 1];
const ABSENT: [u8; 4] = [0xff; 4];

/// Returns a frame with a UDP datagram whose checksum is correct.
fn datagram([from, _, to]: [&str; 3], port: [u8; 2], payload: &[u8]) -> Vec<u8> {
    let start = if from.contains(':') { 40 } else { 20 };
    let mut frame = udp(from, to, start + 8 + payload.len());
    let len = (8 + payload.len() as u16).to_be_bytes();
    frame[14 + start..]
        .copy_from_slice(&[[[0, 7], port, len, [0, 0]].as_flattened(), payload].concat());
    let whole = UdpPacket::new(&frame[14 + start..]).unwrap();
    let checksum = match ip(&frame) {
        Packet::V4(v4) => udp::ipv4_checksum(&whole, &v4.source(), &v4.destination()),
        Packet::V6(v6) => udp::ipv6_checksum(&whole, &v6.source(), &v6.destination()),
    };
    frame[14 + start + 6..][..2].copy_from_slice(&checksum.to_be_bytes());
    frame
}

/// Returns a frame with a host's own datagram, with INT after its UDP header.
fn carrying(
    ends: [&str; 3],
    [flags, words, remaining]: [u8; 3],
    instructions: u16,
    stack: &[[u8; 4]],
) -> Vec<u8> {
    let ([a, b], [c, d]) = (HOST_PORT, instructions.to_be_bytes());
    let start = [
        [0x14, 3 + stack.len() as u8, a, b],
        [0x20 | flags, 0, words, remaining],
        [c, d, 0, 0],
        [0; 4],
    ];
    datagram(ends, INT_PORT, &[start.as_flattened(), stack.as_flattened(), b"odd"].concat())
}

#[test]
fn a_transit_hop_adds_what_it_has_and_all_ones_for_the_rest() {
    let earlier = [[0, 0, 0, 9]; 5];
    for ends in [V4, V6] {
        let mut harness = router("telemetry.int = true", ["", ""]);
        for (instructions, added) in [
            (0x9000, &[NODE, [0; 4]][..]),
            (0x4801, &[[0, 0, 0, 1], ABSENT, ABSENT, ABSENT]),
            (0x8000, &[NODE, ABSENT, ABSENT]),
            (0xf000, &[NODE, [0, 0, 0, 1], [0; 4], [0; 4]]),
            (0, &[ABSENT; 31]),
        ] {
            let words = added.len() as u8;
            let after = carrying(ends, [0, words, 5], instructions, &[added, &earlier].concat());
            let sent = carrying(ends, [0, words, 6], instructions, &earlier);
            assert_eq!(
                exchange(&mut harness, 0, &sent),
                [forwarded(&after, HOSTS[1])],
                "{instructions:x}"
            );
        }
        let [spent, exceeded] = [0, 4].map(|flags| carrying(ends, [flags, 2, 0], 0x9000, &[]));
        assert_eq!(exchange(&mut harness, 0, &spent), [forwarded(&exceeded, HOSTS[1])]);
        let cramped = carrying(ends, [0, 1, 6], 0x9000, &[]);
        assert_eq!(exchange(&mut harness, 0, &cramped), [forwarded(&cramped, HOSTS[1])]);
    }
}

#[test]
fn a_sink_restores_the_packet_and_collects_only_real_values() {
    for ends in [V4, V6] {
        let mut harness = router("", ["int = 'transit'", "int = 'sink'"]);
        let (stack, original) =
            ([[0, 0, 0, 9], ABSENT, [1, 0, 0, 70]], datagram(ends, HOST_PORT, b"odd"));
        let [stamped, probe] = [0, 8].map(|flags| carrying(ends, [flags, 3, 6], 0xb000, &stack));
        assert_eq!(exchange(&mut harness, 0, &stamped), [forwarded(&original, HOSTS[1])]);
        assert_eq!((exchange(&mut harness, 0, &probe), drops(&harness)), (vec![], vec![]));
        let seen = harness.stats().int.remove(0);
        let (latency, queue) = (seen.stats.hop_latency_ns, seen.stats.queue_bytes);
        assert_eq!((seen.node_id, latency.samples, queue.samples, queue.max), (9, 0, 2, Some(70)));

        let mut damaged = [stamped, original];
        damaged.iter_mut().for_each(|frame| *frame.last_mut().unwrap() ^= 1);
        assert_eq!(exchange(&mut harness, 0, &damaged[0]), [forwarded(&damaged[1], HOSTS[1])]);

        // The specification's example of a new UDP header before TCP.
        let tcp = packet(ends[0], ends[2], 6, 100);
        let start = [0x18, 7, 0, 6, 0x20, 0, 2, 6, 0x90, 0, 0, 0, 0, 0, 0, 0];
        let wrapped = datagram(ends, INT_PORT, &[&start, &[1; 16], ip(&tcp).payload()].concat());
        assert_eq!(exchange(&mut harness, 0, &wrapped), [forwarded(&tcp, HOSTS[1])]);
        let expired = exchange(&mut harness, 0, &with_ttl(wrapped, 1));
        assert!(expired[0].1.ends_with(&with_ttl(tcp, 1)[14..]));
    }
}
