//! The codec beside Intel's ISA-L: two combinations of 16 packets of 1500 bytes, all in the cache.
//!
//! ISA-L gets its best case: its tables are made beforehand, and it has all packets at once. Ours clears
//! its sums each time, and takes one packet after another, as an adapter does.

#![expect(unsafe_code, reason = "ISA-L is a C library")]

use std::ffi::{CStr, c_int, c_void};
use std::hint::black_box;
use std::mem::transmute;
use std::time::Instant;

use xorfabric_dataplane::gf256::Sums;
use xorfabric_proto::random::Rng;

use crate::{ROUNDS, Target, report};

const PACKETS: usize = 16;
const ROWS: usize = 2;
const LEN: usize = 1500;
const SEGMENTS: usize = 20_000;
const TURNS: usize = 10;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Aligned([u8; LEN]);

type InitTables = unsafe extern "C" fn(c_int, c_int, *const u8, *mut u8);
type Encode =
    unsafe extern "C" fn(c_int, c_int, c_int, *const u8, *const *const u8, *const *mut u8);

/// Returns the address of the ISA-L symbol `name`. The library is loaded at run time, so the build does not need it.
fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: both names end in a zero, and the library is never unloaded.
    let found = unsafe {
        let library = libc::dlopen(c"libisal.so.2".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "ISA-L is not installed; use scripts/bench");
        libc::dlsym(library, name.as_ptr())
    };
    assert!(!found.is_null(), "ISA-L has no {name:?}");
    found
}

/// Returns our codec's coefficients, row by row. Each is found as the sum for a packet that is the single byte 1.
fn factors() -> Vec<u8> {
    let factor = |index: usize| {
        let mut sums = Sums::new(1);
        sums.reset(ROWS);
        sums.add_packet(index % PACKETS, &[1]);
        sums.row(index / PACKETS)[0]
    };
    (0..ROWS * PACKETS).map(factor).collect()
}

pub(crate) fn run() {
    let mut rng = Rng::new(1, "codec", 0);
    let packets =
        [(); PACKETS].map(|()| (0..LEN).map(|_| rng.below(256) as u8).collect::<Vec<_>>());
    let (mut sums, mut rows, mut tables) =
        (Sums::new(LEN), [Aligned([0; LEN]); ROWS], [0; 32 * PACKETS * ROWS]);
    // SAFETY: the types are those of erasure_code.h, which asks for 32 bytes for each factor.
    let encode = unsafe {
        let init = transmute::<*mut c_void, InitTables>(symbol(c"ec_init_tables"));
        init(PACKETS as c_int, ROWS as c_int, factors().as_ptr(), tables.as_mut_ptr());
        transmute::<*mut c_void, Encode>(symbol(c"ec_encode_data"))
    };
    let (sources, outputs) =
        (packets.each_ref().map(|p| p.as_ptr()), rows.each_mut().map(|r| r.0.as_mut_ptr()));
    // SAFETY: `encode` reads and writes `LEN` bytes of each packet and row, which nothing else touches meanwhile.
    let mut theirs = || unsafe {
        encode(
            LEN as c_int,
            PACKETS as c_int,
            ROWS as c_int,
            tables.as_ptr(),
            sources.as_ptr(),
            outputs.as_ptr(),
        );
    };
    let mut ours = || {
        sums.reset(ROWS);
        black_box(&packets)
            .iter()
            .enumerate()
            .for_each(|(column, packet)| sums.add_packet(column, packet));
        black_box(&mut sums);
    };

    let seconds = |work: &mut dyn FnMut()| {
        let started = Instant::now();
        (0..SEGMENTS).for_each(|_| work());
        started.elapsed().as_secs_f64()
    };
    let rounds = [(); ROUNDS].map(|()| {
        let turns = [(); TURNS].map(|()| [seconds(&mut ours), seconds(&mut theirs)]);
        [0, 1].map(|who| {
            (TURNS * SEGMENTS * PACKETS * LEN) as f64
                / 1e9
                / turns.iter().map(|turn| turn[who]).sum::<f64>()
        })
    });
    assert!((0..ROWS).all(|row| sums.row(row) == rows[row].0), "the two disagree");
    report("Ours (GB/s of packets)", rounds.map(|round| round[0]), 1, Target::None);
    report("ISA-L (GB/s of packets)", rounds.map(|round| round[1]), 1, Target::None);
    report("Times ISA-L", rounds.map(|round| round[0] / round[1]), 2, Target::AtLeast(1.0));
}
