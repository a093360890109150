//! The NIC's rings, with a guest's memory made up here. `tests/guests/` runs real guests.

use std::fs::File;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::{MemfdFlags, memfd_create};

use super::memory::Memory;
use super::ring::Ring;
use super::*;

const LEN: u64 = 4096;
const AVAILABLE: u64 = 512;
const USED: u64 = 1024;

/// Returns a ring of 8 descriptors, and its memory.
fn ring() -> (Ring, Memory) {
    let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(LEN).unwrap();
    assert!(Memory::map(&file, 0, LEN + 1, 0).is_err());
    let mut ring = Ring::default();
    ring.size = 8;
    ring.available = AVAILABLE;
    ring.used = USED;
    (ring, Memory::map(&file, 0, LEN, 0).unwrap())
}

/// Offers the chains of `descriptors`, each given as its address, its length, its flags and the next one's index.
fn offer(memory: &Memory, descriptors: &[(u64, u32, u16, u16)], count: u16) {
    for (index, &(address, len, flags, next)) in (0u16..).zip(descriptors) {
        let entry = [
            &address.to_le_bytes()[..],
            &len.to_le_bytes(),
            &flags.to_le_bytes(),
            &next.to_le_bytes(),
        ];
        memory.write(16 * u64::from(index), &entry.concat()).unwrap();
        memory.write(AVAILABLE + 4 + 2 * u64::from(index), &index.to_le_bytes()).unwrap();
    }
    memory.write(AVAILABLE + 2, &count.to_le_bytes()).unwrap();
}

#[test]
fn a_frame_waits_until_the_ring_has_room_for_all_of_it() {
    let ((mut ring, memory), mut receiver) = (ring(), Receiver::new(Time::ZERO));
    let frame: Vec<u8> = (0..150).collect();
    receiver.on_frame(Time::ZERO, &frame);
    let buffers = [(2000, 100, 2, 0), (3000, 100, 2, 0)];
    offer(&memory, &buffers, 1);
    assert!(!receiver.deliver(INTERRUPT_LATENCY, &mut ring, &memory).unwrap());
    assert_eq!(receiver.interrupt_at, Time::NEVER);

    offer(&memory, &buffers, 2);
    receiver.on_kick(Time::micros(7));
    assert_eq!(receiver.interrupt_at, Time::micros(7) + INTERRUPT_LATENCY);
    assert!(receiver.deliver(receiver.interrupt_at, &mut ring, &memory).unwrap());
    let written =
        [&memory.read::<100>(2000).unwrap()[..], &memory.read::<62>(3000).unwrap()].concat();
    assert_eq!(written, [&[0; 10][..], &[2, 0], &frame].concat());
    assert_eq!(
        memory.read(USED + 2).unwrap(),
        [2, 0, 0, 0, 0, 0, 100, 0, 0, 0, 1, 0, 0, 0, 62, 0, 0, 0]
    );
}

#[test]
fn a_chain_that_loops_or_leaves_the_memory_is_an_error() {
    for descriptor in [
        (2000, 0, 1, 0),
        (0, 16, 4, 0),
        (LEN - 1, 2, 0, 0),
        (u64::MAX, 2, 0, 0),
        (0, u32::MAX, 0, 0),
    ] {
        let (ring, memory) = ring();
        offer(&memory, &[descriptor], 1);
        let error = ring.gather(&memory, 0, &mut Vec::new()).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{descriptor:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_ring_is_served_or_refused(
        descriptors in prop::collection::vec((0..2 * LEN, 0..300u32, 0..8u16, 0..12u16), 8),
        count in 0..12u16,
    ) {
        let [(mut sending, memory), (mut receiving, other)] = [ring(), ring()];
        offer(&memory, &descriptors, count);
        offer(&other, &descriptors, count);
        let mut transmitter = Transmitter::new(HostId::new(0), Rate::UNLIMITED, Time::ZERO);
        let sent = transmitter.on_kick(Time::ZERO, &mut sending, &memory);
        let mut receiver = Receiver::new(Time::ZERO);
        receiver.on_frame(Time::ZERO, &[7; 400]);
        let received = receiver.deliver(INTERRUPT_LATENCY, &mut receiving, &other);
        prop_assert!(count <= 8 || sent.is_err() && received.is_err());
        prop_assert!(sent.is_err() || (transmitter.deadline() == Time::NEVER) == (count == 0));
    }
}
