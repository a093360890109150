//! Longest-prefix match.
//!
//! IPv4 takes one to three loads, in a trie with strides of 16, 8 and 8 bits. For IPv6 such a trie
//! could take 14 kB a route. So its prefixes cut the addresses into ranges, of which a binary search
//! finds one (Lampson, Srinivasan and Varghese, 1999). That takes at most 40 bytes a route.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv6Net};
use smallvec::SmallVec;
use xorfabric_proto::table::LONGEST_BURST;

const ROOT_BITS: u8 = 16;
const PLY_BITS: u8 = 8;
/// Marks a trie entry that holds the position of a deeper level (a ply) instead of a value.
const DEEPER: u32 = 1 << 31;

/// Maps prefixes to numbers below 2³¹. An address that no prefix covers maps to 0.
pub(super) struct Fib {
    /// The IPv4 trie: the root, and then the plies. Every entry has the value of its longest prefix.
    v4: Vec<u32>,
    /// The first address of each IPv6 range, in order from `::` on, and the value of each range.
    v6: (Vec<u128>, Vec<u32>),
}

impl Fib {
    /// Builds the table from prefixes and their values. If a prefix is given twice, the last value counts.
    pub(super) fn new(mut routes: Vec<(IpNet, u32)>) -> Self {
        let mut fib = Self { v4: vec![0; 1 << ROOT_BITS], v6: Default::default() };
        let mut ranges = BTreeMap::from([(0, 0)]);
        // With shorter prefixes first, each only has to overwrite the entries that it covers.
        routes.sort_by_key(|(prefix, _)| prefix.prefix_len());
        for (prefix, value) in routes {
            match prefix.trunc() {
                IpNet::V4(prefix) => fib.overwrite(prefix.addr(), prefix.prefix_len(), value),
                IpNet::V6(prefix) => cut(&mut ranges, prefix, value),
            }
        }
        Self { v6: ranges.into_iter().unzip(), ..fib }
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

    /// Returns whether a lookup is likely to miss the core's caches.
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
            IpAddr::V6(address) => {
                let ((starts, values), bits) = (&self.v6, address.to_bits());
                values[starts.partition_point(|&start| start <= bits) - 1]
            }
        }
    }
}

/// Gives `prefix` a range of its own, cut out of the range that contains it.
fn cut(ranges: &mut BTreeMap<u128, u32>, prefix: Ipv6Net, value: u32) {
    let [first, last] = [prefix.network(), prefix.broadcast()].map(|end| end.to_bits());
    let around = ranges.range(..=first).next_back().map_or(0, |(_, &value)| value);
    if let Some(next) = last.checked_add(1) {
        ranges.entry(next).or_insert(around);
    }
    ranges.insert(first, value);
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// Generates addresses in which few bits vary, so that prefixes often nest.
    fn address() -> impl Strategy<Value = IpAddr> {
        (any::<bool>(), any::<u32>()).prop_map(|(v6, bits)| match (v6, bits & 0x8101_8183) {
            (false, bits) => Ipv4Addr::from_bits(bits).into(),
            (true, bits) => Ipv6Addr::from_bits(u128::from(bits) << 96).into(),
        })
    }

    #[test]
    fn an_ipv6_prefix_reaches_from_its_first_address_to_its_last() {
        let prefixes = ["::/128", "2001::/64", "2001::8/126", "2001::c/126", "ffff::/16"];
        let fib =
            Fib::new(prefixes.map(|text| text.parse().unwrap()).into_iter().zip(1..).collect());
        let addresses = ":: ::1 2001:: 2001::7 2001::8 2001::b 2001::c 2001::f 2001::10 \
            2001::ffff:ffff:ffff:ffff 2001:0:0:1:: ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff";
        let values: Vec<_> =
            addresses.split(' ').map(|text| fib.get(text.parse().unwrap())).collect();
        assert_eq!(values, [1, 0, 2, 2, 3, 3, 4, 4, 2, 2, 0, 5]);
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
