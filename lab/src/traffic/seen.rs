//! Which of a sender's sequence numbers have arrived.

use std::collections::VecDeque;

/// The most 64-bit words that are kept. An older gap is forgotten, and a packet that fills it counts as a duplicate.
const MOST_WORDS: usize = 1 << 20;

/// The set of sequence numbers that have arrived, as a bitmap that starts at the first missing number.
#[derive(Default)]
pub(crate) struct Seen {
    first_word: u64,
    words: VecDeque<u64>,
}

impl Seen {
    /// Returns a number below which no sequence number can be new.
    pub(crate) fn floor(&self) -> u64 {
        self.first_word * 64
    }

    /// Adds `sequence` to the set, and returns whether it was new.
    pub(crate) fn insert(&mut self, sequence: u64) -> bool {
        let first_word = (sequence / 64 + 1).saturating_sub(MOST_WORDS as u64);
        if first_word > self.first_word {
            self.words.drain(..self.words.len().min((first_word - self.first_word) as usize));
            self.first_word = first_word;
        }
        let Some(at) = (sequence / 64).checked_sub(self.first_word).map(|at| at as usize) else {
            return false;
        };
        if at >= self.words.len() {
            self.words.resize(at + 1, 0);
        }
        let is_new = self.words[at] & 1 << (sequence % 64) == 0;
        self.words[at] |= 1 << (sequence % 64);
        while self.words.pop_front_if(|word| *word == u64::MAX).is_some() {
            self.first_word += 1;
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_nothing_before_the_first_gap() {
        let mut seen = Seen::default();
        assert!(
            (0..6400).filter(|&sequence| sequence != 6000).all(|sequence| seen.insert(sequence))
        );
        assert_eq!(seen.words.len(), 7);
        assert_eq!(
            [5, 6001, 6000, 6000].map(|sequence| seen.insert(sequence)),
            [false, false, true, false]
        );
        assert!(seen.words.is_empty() && seen.insert(u64::MAX) && seen.words.len() == MOST_WORDS);
    }
}
