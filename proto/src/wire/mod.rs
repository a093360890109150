//! Bytes on the wire, one file for each protocol.
//!
//! Each file has the raw layout, a `parse` that checks every length before it reads, and an `emit` into a buffer that
//! the caller has sized by the file's constants.

mod checksum;
pub mod coding;
pub mod credit;
pub mod ethernet;
pub mod filler;
pub mod flow;
pub mod fragment;
pub mod hello;
pub mod icmp;
pub mod int;
pub mod ip;
pub mod ipv4;
pub mod ipv6;
mod link_report;
pub mod mld;
pub mod neighbor;
pub mod offload;
pub mod options;
pub mod order;
pub mod original;
pub mod own;
pub mod parity;
pub mod pfc;
pub mod progress;
pub mod rate;
pub mod reduction;
pub mod repair;
pub mod report;
pub mod tcp;
pub mod udp;
pub mod uet;

#[cfg(test)]
pub(crate) mod testing {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    pub(crate) fn seeded() -> ProptestConfig {
        ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        }
    }

    /// Returns a strategy that yields `valid` with a few bytes changed and its end perhaps cut off. Pure noise would
    /// rarely pass a parser's first check.
    pub(crate) fn damaged(valid: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
        let changes = prop::collection::vec((0..valid.len(), any::<u8>()), 0..4);
        (changes, 0..valid.len() * 2).prop_map(move |(changes, keep)| {
            let mut bytes = valid.clone();
            changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            bytes.truncate(keep);
            bytes
        })
    }
}
