//! Memory that a guest shares with the simulator.
//!
//! The guest may hold any bytes there and change them at any time. So each access is checked, and is a copy.

use std::fs::File;
use std::io;

use memmap2::{MmapOptions, MmapRaw};

use super::violation;

pub(super) struct Memory {
    map: MmapRaw,
    /// The guest's address of the first byte.
    base: u64,
}

impl Memory {
    /// Maps `len` bytes of `file` from `offset` on. The guest has them at the address `base`.
    pub(super) fn map(file: &File, offset: u64, len: u64, base: u64) -> io::Result<Self> {
        if offset.saturating_add(len) > file.metadata()?.len() {
            return Err(violation("memory that its file does not have"));
        }
        Ok(Self { map: MmapOptions::new().offset(offset).len(len as usize).map_raw(file)?, base })
    }

    /// Returns a pointer to the `len` bytes at the guest's `address`.
    #[inline]
    fn find(&self, address: u64, len: usize) -> io::Result<*mut u8> {
        let offset = address.wrapping_sub(self.base) as usize;
        match offset.checked_add(len) {
            Some(end) if end <= self.map.len() => Ok(self.map.as_mut_ptr().wrapping_add(offset)),
            _ => Err(violation("an address outside its memory")),
        }
    }

    #[inline]
    pub(super) fn read<const N: usize>(&self, address: u64) -> io::Result<[u8; N]> {
        let from = self.find(address, N)?;
        // SAFETY: the bytes are within the mapping, and need no alignment.
        Ok(unsafe { from.cast::<[u8; N]>().read() })
    }

    /// Adds the `len` bytes at `address` to the end of `bytes`.
    #[inline]
    pub(super) fn append(&self, address: u64, len: usize, bytes: &mut Vec<u8>) -> io::Result<()> {
        let from = self.find(address, len)?;
        bytes.reserve(len);
        // SAFETY: the source is within the mapping, and the vector has room for the bytes that it then counts.
        unsafe {
            from.copy_to_nonoverlapping(bytes.as_mut_ptr().add(bytes.len()), len);
            bytes.set_len(bytes.len() + len);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let to = self.find(address, bytes.len())?;
        // SAFETY: the target is within the mapping, into which no reference points.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}
