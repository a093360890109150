//! The Internet checksum (RFC 1071).

/// The ones' complement sum of `parts`, of which only the last may have an odd length. Bytes that
/// include their own right checksum sum to 0xffff.
#[inline]
pub(super) fn sum<const N: usize>(parts: [&[u8]; N]) -> u16 {
    // The sum of swapped words is the swapped sum, so they are read as this machine has them.
    let of_part = |part: &[u8]| {
        let (words, tail) = part.as_chunks();
        let last = std::array::from_fn(|i| tail.get(i).copied().unwrap_or(0));
        let of_word = |&word| u64::from(u32::from_ne_bytes(word));
        words.iter().map(of_word).sum::<u64>() + of_word(&last)
    };
    u16::from_be(fold(parts.into_iter().map(of_part).sum()))
}

/// Adds the carries back in.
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
        let bytes: Vec<u8> = (0..70u8).map(|n| n.wrapping_mul(173)).collect();
        for len in 1..bytes.len() {
            assert_eq!(
                !super::sum([&bytes[..len]]),
                pnet_packet::util::checksum(&bytes[..len], 99)
            );
        }
    }
}
