//! The codec's loop for AVX-512 with GFNI, where one instruction multiplies 64 bytes.
//!
//! Processors that have AVX-512 without GFNI lower their clock for it, so they are left to AVX2.

use std::arch::x86_64::*;

use super::field::multiply;

const LEN: usize = size_of::<__m512i>();

/// The bit matrix of each factor. Multiplying by a factor is linear in a byte's bits: byte 7 - i of the matrix picks
/// the input bits that sum to output bit i.
static MATRICES: [i64; 256] = {
    let (mut matrices, mut index) = ([0; 256], 0);
    while index < 256 * 64 {
        let (factor, to, from) = (index / 64, index / 8 % 8, index % 8);
        let bit = multiply(factor as u8, 1 << from) >> to & 1;
        matrices[factor] |= (bit as i64) << (8 * (7 - to) + from);
        index += 1;
    }
    matrices
};

#[inline]
pub(super) fn is_there() -> bool {
    is_x86_feature_detected!("gfni") && is_x86_feature_detected!("avx512bw")
}

#[target_feature(enable = "gfni,avx512bw")]
pub(super) fn add<const N: usize>(sums: [&mut [u8]; N], factors: [u8; N], source: &[u8]) {
    let sums = sums.map(|sum| sum[..source.len()].as_mut_ptr());
    let mut matrices = [_mm512_setzero_si512(); N];
    for n in 0..N {
        matrices[n] = _mm512_set1_epi64(MATRICES[usize::from(factors[n])]);
    }
    let add = |at: usize, mask: __mmask64| {
        // SAFETY: `mask` picks only bytes that `source` has from `at` on, and each sum is as long. All other bytes are
        // neither read nor written.
        unsafe {
            let chunk = _mm512_maskz_loadu_epi8(mask, source.as_ptr().add(at).cast());
            for n in 0..N {
                let sum = sums[n].add(at).cast();
                let product = _mm512_gf2p8affine_epi64_epi8::<0>(chunk, matrices[n]);
                let total = _mm512_xor_si512(_mm512_maskz_loadu_epi8(mask, sum), product);
                _mm512_mask_storeu_epi8(sum, mask, total);
            }
        }
    };
    let (whole, rest) = (source.len() / LEN, source.len() % LEN);
    for index in 0..whole {
        add(index * LEN, !0);
    }
    if rest > 0 {
        add(whole * LEN, (1 << rest) - 1);
    }
}
