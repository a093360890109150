//! A large table of routes.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::net::Ipv4Addr;

use xorfabric_proto::random::Rng;

const COUNT: usize = 100_000;

/// Returns the `[[route]]` entries, all via 198.18.1.2, and an address within each, shuffled. The prefixes are random
/// and below 100.0.0.0: half of them /24, and the others from /16 to /32.
pub(crate) fn many() -> (String, Vec<Ipv4Addr>) {
    let (mut rng, mut seen) = (Rng::new(1, "routes", 0), BTreeSet::new());
    let (mut entries, mut addresses) = (String::new(), Vec::new());
    while addresses.len() < COUNT {
        let address = (1 << 24) + rng.below(99 << 24) as u32;
        let len = if rng.below(2) == 0 { 24 } else { 16 + rng.below(17) };
        let network = Ipv4Addr::from_bits(address & u32::MAX << (32 - len));
        if seen.insert((network, len)) {
            writeln!(entries, "[[route]]\nto = '{network}/{len}'\nvia = '198.18.1.2'").unwrap();
            addresses.push(Ipv4Addr::from_bits(address));
        }
    }
    (entries, addresses)
}
