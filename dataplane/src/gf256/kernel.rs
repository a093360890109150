//! The one loop of the codec: adding multiples of a packet to some sums. It is written once for vectors,
//! and compiled for AVX2, SSSE3 and NEON. GFNI needs no tables, and has a loop of its own.

use super::field::PRODUCTS;
#[cfg(target_arch = "x86_64")]
use super::gfni;

/// An implementation of the codec's loop that this processor is known to support.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kernel(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Gfni,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Ssse3,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Scalar,
}

impl Kernel {
    /// Returns the kernels that this processor supports, the fastest first.
    #[inline]
    fn all() -> impl Iterator<Item = Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            gfni::is_there().then_some(Kind::Gfni),
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx2").then_some(Kind::Avx2),
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("ssse3").then_some(Kind::Ssse3),
            #[cfg(target_arch = "aarch64")]
            std::arch::is_aarch64_feature_detected!("neon").then_some(Kind::Neon),
            Some(Kind::Scalar),
        ];
        kinds.into_iter().flatten().map(Self)
    }

    #[inline]
    pub(super) fn best() -> Self {
        Self::all().next().unwrap_or(Self(Kind::Scalar))
    }

    /// XORs `source` into the start of `sum`, as far as both reach.
    #[inline]
    pub(super) fn xor(self, sum: &mut [u8], source: &[u8]) {
        match self.0 {
            // SAFETY: `all` has detected AVX2, or AVX-512, which includes it.
            #[cfg(target_arch = "x86_64")]
            Kind::Gfni | Kind::Avx2 => unsafe { x86::xor(sum, source) },
            _ => xor(sum, source),
        }
    }

    /// Adds `source` times `factors[n]` to the start of each `sums[n]`. No sum may be shorter than `source`.
    #[inline]
    pub(super) fn add<const N: usize>(self, sums: [&mut [u8]; N], factors: [u8; N], source: &[u8]) {
        match self.0 {
            // SAFETY: `all` has detected GFNI and AVX-512.
            #[cfg(target_arch = "x86_64")]
            Kind::Gfni => unsafe { gfni::add(sums, factors, source) },
            // SAFETY: `all` has detected AVX2.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => unsafe { x86::avx2(sums, factors, source) },
            // SAFETY: `all` has detected SSSE3.
            #[cfg(target_arch = "x86_64")]
            Kind::Ssse3 => unsafe { x86::ssse3(sums, factors, source) },
            // SAFETY: `all` has detected NEON.
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => unsafe { arm::neon(sums, factors, source) },
            Kind::Scalar => scalar(sums, factors, source),
        }
    }
}

/// The compiler turns this loop into whatever vectors its caller may use.
#[inline(always)]
fn xor(sum: &mut [u8], source: &[u8]) {
    sum.iter_mut().zip(source).for_each(|(sum, byte)| *sum ^= byte);
}

fn scalar<const N: usize>(sums: [&mut [u8]; N], factors: [u8; N], source: &[u8]) {
    for (sum, factor) in sums.into_iter().zip(factors) {
        let [low, high] = &PRODUCTS[usize::from(factor)];
        for (sum, byte) in sum[..source.len()].iter_mut().zip(source) {
            *sum ^= low[usize::from(byte & 15)] ^ high[usize::from(byte >> 4)];
        }
    }
}

/// Returns the two product tables of `factor`, each repeated to fill a vector.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn tables<const LEN: usize>(factor: u8) -> [[u8; LEN]; 2] {
    let mut tables = [[0; LEN]; 2];
    for (table, products) in tables.iter_mut().zip(&PRODUCTS[usize::from(factor)]) {
        table.as_chunks_mut().0.fill(*products);
    }
    tables
}

/// Returns the first `count` vectors of each of `sums`.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn chunks<'a, const N: usize, const LEN: usize>(
    sums: &'a mut [&mut [u8]; N],
    count: usize,
) -> [&'a mut [[u8; LEN]]; N] {
    sums.each_mut().map(|sum| &mut sum.as_chunks_mut().0[..count])
}

/// Defines the loop for a vector of `$len` bytes, from that type's few operations.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! kernel {
    ($name:ident, $feature:literal, $vector:ty, $len:literal, $and:ident, $xor:ident, $look_up:ident, $shift:expr) => {
        #[target_feature(enable = $feature)]
        pub(super) fn $name<const N: usize>(
            mut sums: [&mut [u8]; N],
            factors: [u8; N],
            source: &[u8],
        ) {
            let Some(last) = source.last_chunk::<$len>() else {
                return super::scalar(sums, factors, source);
            };
            let vector = |bytes: [u8; $len]| {
                // SAFETY: both types have `$len` bytes, and any bytes are a value of either.
                unsafe { std::mem::transmute::<[u8; $len], $vector>(bytes) }
            };
            let bytes = |vector: $vector| {
                // SAFETY: both types have `$len` bytes, and any bytes are a value of either.
                unsafe { std::mem::transmute::<$vector, [u8; $len]>(vector) }
            };
            let add = |sum: &mut [u8; $len], [low, high]: [$vector; 2], source: $vector| {
                let half = vector([15; $len]);
                let (low, high) =
                    ($look_up(low, $and(source, half)), $look_up(high, $and($shift(source), half)));
                *sum = bytes($xor(vector(*sum), $xor(low, high)));
            };
            // These are plain loops, since a closure with the target feature is not inlined into an iterator without
            // it.
            let mut tables = [[vector([0; $len]); 2]; N];
            for n in 0..N {
                let [low, high] = super::tables(factors[n]);
                tables[n] = [vector(low), vector(high)];
            }

            let (whole, rest) = source.as_chunks::<$len>();
            let parts = super::chunks::<N, $len>(&mut sums, whole.len());
            // Row 0 is the XOR, which needs no table.
            if factors[0] == 1 {
                for index in 0..whole.len() {
                    let chunk = vector(whole[index]);
                    parts[0][index] = bytes($xor(vector(parts[0][index]), chunk));
                    for n in 1..N {
                        add(&mut parts[n][index], tables[n], chunk);
                    }
                }
            } else {
                for index in 0..whole.len() {
                    let chunk = vector(whole[index]);
                    for n in 0..N {
                        add(&mut parts[n][index], tables[n], chunk);
                    }
                }
            }
            // The last vector overlaps bytes that are already done. The mask zeroes those, so they add nothing.
            const MASKS: [[u8; $len]; 2] = [[0; $len], [0xff; $len]];
            for n in 0..N {
                let mask = MASKS.as_flattened()[rest.len()..].first_chunk();
                if let Some((&mask, sum)) = mask.zip(sums[n][..source.len()].last_chunk_mut()) {
                    add(sum, tables[n], $and(vector(*last), vector(mask)));
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx2")]
    pub(super) fn xor(sum: &mut [u8], source: &[u8]) {
        super::xor(sum, source);
    }

    kernel! { avx2, "avx2", __m256i, 32, _mm256_and_si256, _mm256_xor_si256, _mm256_shuffle_epi8, _mm256_srli_epi16::<4> }
    kernel! { ssse3, "ssse3", __m128i, 16, _mm_and_si128, _mm_xor_si128, _mm_shuffle_epi8, _mm_srli_epi16::<4> }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    kernel! { neon, "neon", uint8x16_t, 16, vandq_u8, veorq_u8, vqtbl1q_u8, vshrq_n_u8::<4> }
}

#[cfg(test)]
mod tests {
    use super::super::field::multiply;
    use super::super::tests::noise;
    use super::*;

    #[test]
    fn each_kernel_agrees_with_the_scalar_one_and_that_with_the_field() {
        let (mut below, kernels) = (noise(), Kernel::all().collect::<Vec<_>>());
        println!("{kernels:?}");
        // No package can supply GFNI, and QEMU has no AVX-512. Writing to stderr directly bypasses the test harness's
        // capture of output.
        #[cfg(target_arch = "x86_64")]
        if !gfni::is_there() {
            let notice =
                b"NOT RUN: the test of the GFNI kernel needs a processor with GFNI and AVX-512\n";
            std::io::Write::write_all(&mut std::io::stderr(), notice).unwrap();
        }
        assert!(kernels.len() > 1 || !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")));
        for (factor, len) in
            (0..=255).flat_map(|factor| (0..140).chain([1500]).map(move |len| (factor, len)))
        {
            let [source, before] = [len + 3, len + 40]
                .map(|len| (0..len).map(|_| below(256) as u8).collect::<Vec<_>>());
            let (source, factors) = (&source[below(4)..][..len], [factor, !factor]);
            let run = |kernel: &Kernel| {
                let [mut a, mut b, mut alone] = [(); 3].map(|()| before.clone());
                kernel.add([&mut a[1..], &mut b[1..]], factors, source);
                kernel.add([&mut alone[1..]], [factor], source);
                [a, b, alone]
            };
            let expected = run(&Kernel(Kind::Scalar));
            assert!(
                (0..len).all(|i| expected[0][1 + i] == before[1 + i] ^ multiply(factor, source[i]))
            );
            assert!(kernels.iter().all(|kernel| run(kernel) == expected), "{factor} {len}");
        }
    }
}
