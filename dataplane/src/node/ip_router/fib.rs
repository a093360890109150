//! Longest-prefix match.
//!
//! IPv4 takes one to three loads, in a trie with strides of 16, 8 and 8 bits. For IPv6 such a trie
//! could take 14 kB a route, so it has a tree bitmap.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};
use prefix_trie::PrefixMap;
use smallvec::SmallVec;
use xorfabric_proto::table::LONGEST_BURST;

const ROOT_BITS: u8 = 16;
const PLY_BITS: u8 = 8;
/// Marks an entry that is the position of another ply, and no value.
const DEEPER: u32 = 1 << 31;

/// Maps prefixes to numbers below 2³¹. An address that none covers has 0.
pub(super) struct Fib {
    /// The root, and then the plies. Every entry has the value of its longest prefix.
    v4: Vec<u32>,
    v6: PrefixMap<Ipv6Net, u32>,
}

impl Fib {
    /// Of equal prefixes, the last counts.
    pub(super) fn new(mut routes: Vec<(IpNet, u32)>) -> Self {
        let mut fib = Self { v4: vec![0; 1 << ROOT_BITS], v6: PrefixMap::new() };
        // With shorter prefixes first, each only has to overwrite the entries that it covers.
        routes.sort_by_key(|(prefix, _)| prefix.prefix_len());
        for (prefix, value) in routes {
            match prefix.trunc() {
                IpNet::V4(prefix) => fib.overwrite(prefix.addr(), prefix.prefix_len(), value),
                IpNet::V6(prefix) => _ = fib.v6.insert(prefix, value),
            }
        }
        fib
    }

    fn overwrite(&mut self, network: Ipv4Addr, prefix_len: u8, value: u32) {
        let (bits, mut depth) = (network.to_bits(), ROOT_BITS);
        let mut at = (bits >> ROOT_BITS) as usize;
        while depth < prefix_len {
            let entry = self.v4[at];
            if entry & DEEPER == 0 {
                self.v4[at] = DEEPER | self.v4.len() as u32;
                self.v4.extend([entry; 1 << PLY_BITS]);
            }
            depth += PLY_BITS;
            at = (self.v4[at] & !DEEPER) as usize + usize::from((bits >> (32 - depth)) as u8);
        }
        self.v4[at..][..1 << (depth - prefix_len)].fill(value);
    }

    /// Whether a lookup is likely to miss the core's caches.
    #[inline]
    pub(super) fn is_large(&self) -> bool {
        size_of_val(&self.v4[..]) > 1 << 20
    }

    /// Brings the entries for a batch of `addresses` into the cache, level by level. No load waits
    /// for another and nothing branches on one, so their misses overlap.
    pub(super) fn warm(&self, addresses: impl Iterator<Item = Ipv4Addr>) {
        let root =
            |[a, b, c, d]: [u8; 4]| (self.v4[usize::from(u16::from_be_bytes([a, b]))], [c, d]);
        let mut walks = SmallVec::<[_; LONGEST_BURST]>::new();
        walks.extend(addresses.take(LONGEST_BURST).map(|address| root(address.octets())));
        for level in 0..2 {
            for (entry, bytes) in &mut walks {
                // Where the walk has ended, this reads the root again to no purpose.
                let ply = (*entry & !DEEPER) * (*entry / DEEPER);
                *entry = self.v4[ply as usize + usize::from(bytes[level])];
            }
        }
        std::hint::black_box(&walks);
    }

    #[inline(always)]
    pub(super) fn get(&self, address: IpAddr) -> u32 {
        match address {
            IpAddr::V4(address) => {
                let [a, b, c, d] = address.octets();
                let deeper = |entry: u32, byte: u8| match entry & DEEPER {
                    0 => entry,
                    _ => self.v4[(entry & !DEEPER) as usize + usize::from(byte)],
                };
                deeper(deeper(self.v4[usize::from(u16::from_be_bytes([a, b]))], c), d)
            }
            IpAddr::V6(address) => self.get_v6(address),
        }
    }

    #[inline(never)]
    fn get_v6(&self, address: Ipv6Addr) -> u32 {
        self.v6.get_lpm(&address.into()).map_or(0, |(_, &value)| value)
    }
}

#[cfg(test)]
mod tests {

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// Few bits vary, so that prefixes often nest.
    fn address() -> impl Strategy<Value = IpAddr> {
        (any::<bool>(), any::<u32>()).prop_map(|(v6, bits)| match (v6, bits & 0x8101_8183) {
            (false, bits) => Ipv4Addr::from_bits(bits).into(),
            (true, bits) => Ipv6Addr::from_bits(u128::from(bits) << 96).into(),
        })
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn agrees_with_a_search(
            prefixes in prop::collection::vec((address(), 0..=32u8), 0..60),
            addresses in prop::collection::vec(address(), 200),
        ) {
            let prefixes = prefixes.into_iter().map(|(address, len)| IpNet::new(address, len).unwrap());
            let routes: Vec<_> = prefixes.zip(1..).collect();
            let fib = Fib::new(routes.clone());
            for address in addresses {
                let covering = routes.iter().filter(|(prefix, _)| prefix.contains(&address));
                let longest = covering.max_by_key(|(prefix, _)| prefix.prefix_len());
                prop_assert_eq!(fib.get(address), longest.map_or(0, |route| route.1));
            }
        }
    }
}
