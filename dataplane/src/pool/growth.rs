//! A pool that takes more memory as it is needed, for as long as the machine has any.

use std::io;

use super::{CACHE_LINE, NONE, Pool};

/// The number of slots that a growing pool starts with.
const FIRST_CAPACITY: usize = 8192;
/// A pool doubles until a step would take this many bytes, and then grows by steps of that size.
const LARGEST_STEP: usize = 256 << 20;

impl Pool {
    /// Returns a pool like that of [`Self::new`], whose number of frames is limited only by the machine's memory.
    pub(crate) fn growing(headroom: usize, max_frame: usize) -> io::Result<Self> {
        Ok(Self { limit: NONE as usize, ..Self::new(FIRST_CAPACITY, headroom, max_frame)? })
    }

    /// Makes room for more slots. Returns false if the pool cannot grow, and never tries again after that.
    #[cold]
    pub(super) fn grow(&mut self) -> bool {
        let step = self.memory.len().min(LARGEST_STEP);
        let len = self.memory.len() + step;
        // The kernel grants any address space, and kills a process that then uses too much of it.
        let has_grown = len / CACHE_LINE < NONE as usize
            && available_memory().is_none_or(|bytes| bytes > 2 * step)
            && self.memory.grow(len).is_ok();
        if !has_grown {
            self.limit = self.slots.len();
        }
        has_grown
    }
}

/// Returns the bytes that the kernel could give out without swapping.
fn available_memory() -> Option<usize> {
    let all = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = all.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<usize>().ok()? * 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_keep_their_bytes_while_the_pool_grows() {
        let mut pool = Pool::growing(8, 1500).unwrap();
        pool.prefault(FIRST_CAPACITY / 2);
        let numbers = 0..5 * FIRST_CAPACITY as u32;
        let frames: Vec<_> =
            numbers.clone().map(|number| pool.copy_in(&number.to_be_bytes()).unwrap()).collect();
        assert!(numbers.zip(&frames).all(|(number, own)| pool.bytes(own) == number.to_be_bytes()));
    }
}
