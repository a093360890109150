//! Tests of a standalone router, in virtual time. Port 0 has 198.18.0.1/24 and an MTU of 1500, and port 1 has
//! 198.18.1.1/24 and an MTU of 1400. Frames are made and read with another implementation.

mod foreign_int;
mod forwarding;
mod link_state;
mod neighbors;
mod queues;

use std::net::IpAddr;

use pnet_packet::ipv4::{self, Ipv4Packet};
use pnet_packet::{icmp, icmpv6};
use xorfabric_control::RouterFile;
use xorfabric_proto::Time;
use xorfabric_proto::wire::ethernet::Mac;
use xorfabric_proto::wire::ip::Packet;

use crate::RouterHarness;

const PORTS: [Mac; 2] = [[2, 0, 0, 0, 0, 0xa], [2, 0, 0, 0, 0, 0xb]];
/// The MACs of the hosts with the number 2 on each port. The router has both as static neighbours.
const HOSTS: [Mac; 2] = [[4, 0, 0, 0, 0, 2], [4, 0, 0, 0, 1, 2]];
const SOON: Time = Time::millis(10);
/// The IPv4 addresses of the host on port 0, the router on that port, and the host on port 1.
const V4: [&str; 3] = ["198.18.0.2", "198.18.0.1", "198.18.1.2"];
const V6: [&str; 3] = ["2001:2::2", "2001:2::1", "2001:2:1::2"];

/// Returns the test router, with these further keys at the top of its file and on each port.
fn router(top: &str, [first, second]: [&str; 2]) -> RouterHarness {
    let known = [V4, V6].map(|[near, _, far]| {
        format!(
            "[[neighbor]]\naddress = '{near}'\nmac = '04:00:00:00:00:02'\n\
             [[neighbor]]\naddress = '{far}'\nmac = '04:00:00:00:01:02'\n"
        )
    });
    let text = format!(
        "{top}\n{}\
         [[port]]\ninterface = 'a'\naddress = ['198.18.0.1/24', '2001:2::1/64']\n{first}\n\
         [[port]]\ninterface = 'b'\naddress = ['198.18.1.1/24', '2001:2:1::1/64']\n{second}",
        known.concat()
    );
    let file: RouterFile = toml::from_str(&text).unwrap();
    RouterHarness::new(&file.table(&[(PORTS[0], 1500), (PORTS[1], 1400)]).unwrap()).unwrap()
}

/// Returns a frame for port 0 with an IP packet of `len` bytes, which has a TTL of 64 and no DF.
fn packet(from: &str, to: &str, protocol: u8, len: usize) -> Vec<u8> {
    let [[a, b], [c, d]] = [len, len.saturating_sub(40)].map(|len| (len as u16).to_be_bytes());
    let header = match (from.parse().unwrap(), to.parse().unwrap()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => [
            &[8, 0, 0x45, 0, a, b, 0, 1, 0, 0, 64, protocol, 0, 0][..],
            &from.octets(),
            &to.octets(),
        ]
        .concat(),
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            [&[0x86, 0xdd, 0x60, 0, 0, 0, c, d, protocol, 64][..], &from.octets(), &to.octets()]
                .concat()
        }
        _ => panic!("{from} and {to} differ in version"),
    };
    let mut frame = [&PORTS[0][..], &HOSTS[0], &header].concat();
    frame.extend((frame.len()..14 + len).map(|at| at as u8));
    changed(frame, |_| {})
}

fn udp(from: &str, to: &str, len: usize) -> Vec<u8> {
    packet(from, to, 17, len)
}

/// Returns a frame with an ICMP message of this `kind`.
fn message(from: &str, to: &str, kind: u8) -> Vec<u8> {
    let (protocol, start) = if from.contains(':') { (58, 54) } else { (1, 34) };
    let mut frame = packet(from, to, protocol, 100);
    frame[start..start + 2].copy_from_slice(&[kind, 0]);
    let checksum = icmp_checksum(&frame);
    frame[start + 2..start + 4].copy_from_slice(&checksum);
    frame
}

fn icmp_checksum(frame: &[u8]) -> [u8; 2] {
    let checksum = match ip(frame) {
        Packet::V6(v6) => {
            let message = icmpv6::Icmpv6Packet::new(v6.payload()).unwrap();
            icmpv6::checksum(&message, &v6.source(), &v6.destination())
        }
        v4 => icmp::checksum(&icmp::IcmpPacket::new(v4.payload()).unwrap()),
    };
    checksum.to_be_bytes()
}

/// Returns `frame` with `change` applied to its packet, and the IPv4 checksum recomputed.
fn changed(mut frame: Vec<u8>, change: impl FnOnce(&mut [u8])) -> Vec<u8> {
    change(&mut frame[14..]);
    if frame[12] == 8 {
        let checksum = ipv4::checksum(&Ipv4Packet::new(&frame[14..]).unwrap());
        frame[24..26].copy_from_slice(&checksum.to_be_bytes());
    }
    frame
}

fn with_ttl(frame: Vec<u8>, ttl: u8) -> Vec<u8> {
    changed(frame, |packet| packet[if packet[0] >> 4 == 6 { 7 } else { 8 }] = ttl)
}

/// Returns port 1, and `frame` as it should leave by that port for `mac`.
fn forwarded(frame: &[u8], mac: Mac) -> (usize, Vec<u8>) {
    (1, with_ttl([&mac[..], &PORTS[1], &frame[12..]].concat(), ip(frame).ttl() - 1))
}

fn ip(frame: &[u8]) -> Packet<'_> {
    Packet::parse(&frame[14..]).unwrap()
}

/// Runs the router for `span`, and returns each frame that leaves, with its port.
fn output(harness: &mut RouterHarness, span: Time) -> Vec<(usize, Vec<u8>)> {
    let mut frames = Vec::new();
    harness.run_for(span, |_, port, frame| frames.push((port, frame.to_vec())));
    frames
}

fn exchange(harness: &mut RouterHarness, port: usize, frame: &[u8]) -> Vec<(usize, Vec<u8>)> {
    harness.send(port, [frame]);
    output(harness, SOON)
}

/// Checks that a frame is an intact ICMP message to the host on port 0. Returns the message's source, and its first
/// eight bytes without the checksum.
fn icmp_to_host((port, frame): &(usize, Vec<u8>)) -> (String, [u8; 6]) {
    let (packet, message) = (ip(frame), ip(frame).payload());
    assert_eq!((*port, &frame[..12]), (0, &[HOSTS[0], PORTS[0]].concat()[..]));
    assert_eq!(message[2..4], icmp_checksum(frame));
    (packet.source().to_string(), [0, 1, 4, 5, 6, 7].map(|at| message[at]))
}

/// Returns the reasons for which anything was dropped, with their counts.
fn drops(harness: &RouterHarness) -> Vec<(&'static str, u64)> {
    harness.stats().counters.drops.iter().filter(|&(_, count)| count > 0).collect()
}
