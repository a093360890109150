//! What the tests of this crate share.

use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;
use xorfabric_control::Plan;
use xorfabric_proto::settings::{Drain, Settings};
use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::udp::Datagram;
use xorfabric_proto::{HostId, address};

use crate::Mechanisms;

pub(crate) fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// The tables of a 3×3 torus with INT and XOR coding, once `change` has had its say.
pub(crate) fn tables(change: impl FnOnce(&mut Settings)) -> Tables {
    let topology = toml::from_str("kind = 'torus'\ndims = [3, 3]").unwrap();
    let mut settings = Settings { topology, ..Default::default() };
    (settings.coding.drain, settings.telemetry.int) = (Drain::Xor, true);
    change(&mut settings);
    Plan::new(settings, &Default::default(), &Mechanisms::default()).unwrap().tables
}

/// A UDP packet of `len` bytes whose source port is `number`, and whose payload follows from that.
pub(crate) fn packet(from: usize, to: usize, number: u16, len: usize) -> Vec<u8> {
    let mut packet: Vec<u8> = (0..len).map(|i| (i as u16).wrapping_mul(number | 1) as u8).collect();
    let [from, to] = [from, to].map(|host| address::of_host(HostId::new(host)).to_bits());
    Datagram { source: (from, number), destination: (to, 9555), ttl: 64, ..Default::default() }
        .emit(&mut packet);
    packet
}

/// Lets h0 and h2 overload the link from r1 to r4 of a 3×3 torus, with 200 packets each.
pub(crate) fn congest(mut send: impl FnMut(usize, &[u8])) {
    for number in 0..200 {
        [0, 2]
            .into_iter()
            .for_each(|from| send(from, &packet(from, 4, number, 400 + 5 * usize::from(number))));
    }
}
