//! The Internet checksum (RFC 1071).

/// The bytes in one SIMD vector.
const BLOCK: usize = 32;

/// Returns the ones' complement sum of `parts`. Only the last part may have an odd length, and none may be longer than
/// an IP packet. Bytes that include their own correct checksum sum to 0xffff.
#[inline(always)]
pub(super) fn sum<const N: usize>(parts: [&[u8]; N]) -> u16 {
    // The sum of swapped words is the swapped sum, so the words are read in native byte order.
    let mut total = 0;
    for part in parts {
        total += if part.len() <= 2 * BLOCK { short_sum(part) } else { long_sum(part) };
    }
    u16::from_be(fold(total))
}

#[inline(always)]
fn short_sum(bytes: &[u8]) -> u64 {
    let (words, tail) = bytes.as_chunks();
    let last = match *tail {
        [a] => [a, 0, 0, 0],
        [a, b] => [a, b, 0, 0],
        [a, b, c] => [a, b, c, 0],
        _ => [0; 4],
    };
    let of_word = |sum, &word| sum + u64::from(u32::from_ne_bytes(word));
    words.iter().fold(of_word(0, &last), of_word)
}

#[inline]
fn long_sum(bytes: &[u8]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide_sum(bytes: &[u8]) -> u64 {
            vector_sum(bytes)
        }
        #[expect(unsafe_code, reason = "the build does not assume AVX2")]
        // SAFETY: this processor has AVX2, as checked above.
        return unsafe { wide_sum(bytes) };
    }
    vector_sum(bytes)
}

/// Returns the unfolded sum of `bytes`, in code that compiles to three vector instructions for each load. The wrapped
/// sum of the words, less what their upper halves contributed, is the sum of their lower halves.
#[inline(always)]
fn vector_sum(bytes: &[u8]) -> u64 {
    let (blocks, tail) = bytes.as_chunks::<BLOCK>();
    let (mut whole, mut upper) = (0u32, 0u32);
    for &word in blocks.as_flattened().as_chunks().0 {
        let word = u32::from_ne_bytes(word);
        (whole, upper) = (whole.wrapping_add(word), upper.wrapping_add(word >> 16));
    }
    u64::from(whole.wrapping_sub(upper << 16)) + u64::from(upper) + short_sum(tail)
}

/// Folds `sum` to 16 bits by adding the carries back in.
#[inline]
pub(super) fn fold(sum: u64) -> u16 {
    // The upper half of a number plus its rotation is the sum of its halves, carry included.
    let half = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
}

#[cfg(test)]
mod tests {
    #[test]
    fn agrees_with_another_implementation_at_every_length() {
        assert_eq!(super::sum([&[0xff; 65_534][..], &[0xff]]), 0xff00);
        let bytes: Vec<u8> = (0..200u8).map(|n| n.wrapping_mul(173)).collect();
        for len in 1..bytes.len() {
            assert_eq!(
                !super::sum([&bytes[..len]]),
                pnet_packet::util::checksum(&bytes[..len], 999)
            );
        }
    }
}
