//! The payload of generated traffic. It follows from a key, so that a receiver can check every byte.

/// Returns a function from an index to that word of the payload with this `key`.
fn words_of(key: u64) -> impl Fn(usize) -> u64 {
    let stride = key.rotate_left(32) | 1;
    move |index| key.wrapping_add(stride.wrapping_mul(index as u64))
}

/// Writes the `payload` that belongs to `key`.
pub fn fill(key: u64, payload: &mut [u8]) {
    let word_at = words_of(key);
    let (words, tail) = payload.as_chunks_mut();
    words.iter_mut().enumerate().for_each(|(index, word)| *word = word_at(index).to_le_bytes());
    tail.copy_from_slice(&word_at(words.len()).to_le_bytes()[..tail.len()]);
}

/// Returns whether `payload` is what [`fill`] wrote for `key`.
pub fn is_intact(key: u64, payload: &[u8]) -> bool {
    let word_at = words_of(key);
    let (words, tail) = payload.as_chunks();
    let difference = |(index, word): (usize, &[u8; 8])| u64::from_le_bytes(*word) ^ word_at(index);
    // Without an early exit, the compiler can compare many words at once.
    words.iter().enumerate().map(difference).fold(0, |all, one| all | one) == 0
        && *tail == word_at(words.len()).to_le_bytes()[..tail.len()]
}
