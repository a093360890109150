//! Tests that connect the parity of two adapters directly.

use proptest::prelude::*;
use xorfabric_proto::settings::{PathCount, Scheme};
use xorfabric_proto::wire::ip;

use super::*;
use crate::testing::{packet, seeded, tables};

const LANE: Lane = Lane::new(0);
/// A 3×3 torus has this many paths between any two routers.
const PATHS: u8 = 4;

struct Pair {
    env: Env,
    ends: [Parity; 2],
    sent: Vec<Vec<u8>>,
    /// The packets that h1 has passed on.
    delivered: Vec<Vec<u8>>,
}

fn shim_of(frame: &[u8]) -> Shim {
    Shim::parse(Packet::parse(&frame[TAGGED_LEN..]).unwrap().payload()).unwrap().0
}

impl Pair {
    fn new(scheme: Scheme) -> Self {
        let tables = tables(|settings| {
            (settings.repair.paths, settings.repair.scheme) = (PathCount::All, scheme);
        });
        let (common, settings) = (&tables.common, tables.common.parity.unwrap());
        let ends = [0, 1]
            .map(|host| Parity::new(common, settings, HostId::new(host), &tables.adapters[host]));
        Self { env: Env::for_tests(), ends, sent: Vec::new(), delivered: Vec::new() }
    }

    fn take(&mut self, frame: Frame) -> Vec<u8> {
        let bytes = self.env.pool.bytes(&frame).to_vec();
        self.env.pool.free(frame);
        bytes
    }

    fn own_pieces(&mut self, end: usize) -> Vec<Vec<u8>> {
        (0..)
            .map_while(|_| self.ends[end].pop_own(&self.env).map(|frame| self.take(frame)))
            .collect()
    }

    /// Sends a packet of `len` bytes, every other of which is ECN-capable, and returns the pieces that follow from it.
    fn send(&mut self, len: usize, is_last: bool) -> Vec<Vec<u8>> {
        let mut packet = packet(0, 1, self.sent.len() as u16, len);
        if self.sent.len() % 2 == 1 {
            Marks::take(&mut packet);
            Marks::capable(50).put(&mut packet);
        }
        let frame = self.env.pool.copy_in(&[&[0; TAGGED_LEN], &packet[..]].concat()).unwrap();
        self.sent.push(packet);
        self.ends[0].protect(&mut self.env, &frame, LANE, is_last);
        [vec![self.take(frame)], self.own_pieces(0)].concat()
    }

    fn deliver(&mut self, end: usize, piece: &[u8]) {
        let frame = self.env.pool.copy_in(piece).unwrap();
        for frame in self.ends[end].receive(&mut self.env, frame, LANE).into_iter().flatten() {
            let bytes = self.take(frame);
            self.delivered.push(bytes[TAGGED_LEN..].to_vec());
        }
    }
}

#[test]
fn a_restored_packet_gets_the_ttl_and_the_mark_of_the_paritys_path() {
    for (lost, expected) in [(0, (61, ip::NOT_ECT)), (1, (47, ip::CE))] {
        let mut pair = Pair::new(Scheme::Code);
        let mut pieces = [100, 900, 300].map(|len| pair.send(len, false)).concat();
        pieces.remove(lost);
        for mut piece in pieces {
            let packet = &mut piece[TAGGED_LEN..];
            Marks::take(packet).after(3, true).put(packet);
            pair.deliver(1, &piece);
        }
        let restored = pair.delivered.last().unwrap();
        assert_eq!((Marks::of(restored).ttl(), ip::ecn(restored)), expected);
        assert_eq!(restored[20..], pair.sent[lost][20..]);
    }
}

#[test]
fn a_silent_path_soon_carries_only_parity_and_gets_packets_again_once_it_works() {
    let mut pair = Pair::new(Scheme::Code);
    let mut packets_on_it = |works: bool| {
        let mut count = 0;
        for _ in 0..600 {
            for piece in pair.send(100, false) {
                let shim = shim_of(&piece);
                count += usize::from(shim.path == 2 && shim.kind == Kind::Data);
                if works || shim.path != 2 {
                    pair.deliver(1, &piece);
                }
            }
            pair.own_pieces(1).iter().for_each(|report| pair.deliver(0, report));
        }
        count
    };
    assert!((1..8).contains(&packets_on_it(false)));
    assert_eq!(packets_on_it(false), 0);
    assert!(packets_on_it(true) > 0);
    assert_eq!(pair.delivered.len(), 1800);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn each_packet_comes_once_in_any_order_of_pieces_without_any_one_path(
        packets in prop::collection::vec((28..1500usize, prop::bool::weighted(0.2)), 1..60),
        delays in prop::collection::vec(0..200usize, 200),
        dead in 0..=PATHS,
        is_duplicate: bool,
    ) {
        let mut pair = Pair::new(if is_duplicate { Scheme::Duplicate } else { Scheme::Code });
        let mut pieces: Vec<_> = packets.iter().flat_map(|&(len, is_last)| pair.send(len, is_last)).collect();
        pair.env.now = Time::millis(1000);
        pair.ends[0].poll(&mut pair.env);
        pieces.extend(pair.own_pieces(0));
        let mut arrivals: Vec<_> = delays.iter().zip(pieces).filter(|(_, piece)| shim_of(piece).path != dead).collect();
        arrivals.sort();
        arrivals.iter().for_each(|(_, piece)| pair.deliver(1, piece));
        pair.own_pieces(1);

        pair.sent.sort();
        pair.delivered.sort();
        prop_assert_eq!(&pair.delivered, &pair.sent);
        prop_assert_eq!((pair.env.pool.in_use(), pair.env.unfinished), (0, 0));
    }
}
