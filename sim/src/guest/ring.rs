//! The device's side of a split virtqueue (VIRTIO 1.2, section 2.7).

use std::io;

use super::memory::Memory;
use super::violation;

const HAS_NEXT: u16 = 1;
const IS_INDIRECT: u16 = 4;
/// The flag by which the guest declines interrupts, and the device kicks.
const NO_NOTIFICATIONS: u16 = 1;
/// The most buffers in one chain. A TCP frame has at most 19.
const LONGEST_CHAIN: usize = 256;
/// The most bytes in one chain: a virtio header, an Ethernet header and the longest IPv6 packet.
const MOST_BYTES: usize = 66_000;

/// A virtqueue, by the guest's addresses of its three parts.
#[derive(Default)]
pub(super) struct Ring {
    pub(super) size: u16,
    pub(super) descriptors: u64,
    pub(super) available: u64,
    pub(super) used: u64,
    next_available: u16,
    next_used: u16,
}

/// One buffer in the guest's memory.
pub(super) struct Descriptor {
    pub(super) address: u64,
    pub(super) len: usize,
    flags: u16,
    next: u16,
}

impl Descriptor {
    #[inline]
    fn read(memory: &Memory, table: u64, index: u16) -> io::Result<Self> {
        let all = u128::from_le_bytes(memory.read(table.wrapping_add(16 * u64::from(index)))?);
        Ok(Self {
            address: all as u64,
            len: (all >> 64) as u32 as usize,
            flags: (all >> 96) as u16,
            next: (all >> 112) as u16,
        })
    }
}

impl Ring {
    /// Returns the number of chains that the guest has offered, and that have not been taken.
    #[inline]
    pub(super) fn offered(&self, memory: &Memory) -> io::Result<u16> {
        let end = u16::from_le_bytes(memory.read(self.available.wrapping_add(2))?);
        if end.wrapping_sub(self.next_used) > self.size {
            return Err(violation("more buffers than its ring holds"));
        }
        Ok(end.wrapping_sub(self.next_available).min(self.size))
    }

    /// Returns the head of the chain that comes `later` places after the next one. It must be among those offered.
    #[inline]
    pub(super) fn peek(&self, memory: &Memory, later: u16) -> io::Result<u16> {
        let slot = u64::from(self.next_available.wrapping_add(later) % self.size.max(1));
        memory.read(self.available.wrapping_add(4 + 2 * slot)).map(u16::from_le_bytes)
    }

    /// Takes the next chain, and returns its head. It must have been offered.
    #[inline]
    pub(super) fn take(&mut self, memory: &Memory) -> io::Result<u16> {
        let head = self.peek(memory, 0)?;
        self.next_available = self.next_available.wrapping_add(1);
        Ok(head)
    }

    /// Returns the first buffer of the chain at `head`.
    #[inline]
    pub(super) fn buffer(&self, memory: &Memory, head: u16) -> io::Result<Descriptor> {
        Descriptor::read(memory, self.descriptors, head)
    }

    /// Adds the content of the whole chain at `head` to `bytes`.
    pub(super) fn gather(&self, memory: &Memory, head: u16, bytes: &mut Vec<u8>) -> io::Result<()> {
        let (mut table, mut index) = (self.descriptors, head);
        for _ in 0..LONGEST_CHAIN {
            let buffer = Descriptor::read(memory, table, index)?;
            if buffer.flags & IS_INDIRECT != 0 {
                (table, index) = (buffer.address, 0);
                continue;
            } else if bytes.len() + buffer.len > MOST_BYTES {
                break;
            }
            memory.append(buffer.address, buffer.len, bytes)?;
            if buffer.flags & HAS_NEXT == 0 {
                return Ok(());
            }
            index = buffer.next;
        }
        Err(violation("a frame that is too long"))
    }

    /// Gives the chain at `head` back to the guest, with `written` bytes in it.
    #[inline]
    pub(super) fn give_back(
        &mut self,
        memory: &Memory,
        head: u16,
        written: usize,
    ) -> io::Result<()> {
        let slot = u64::from(self.next_used % self.size.max(1));
        let entry = u64::from(head) | (written as u64) << 32;
        memory.write(self.used.wrapping_add(4 + 8 * slot), &entry.to_le_bytes())?;
        self.next_used = self.next_used.wrapping_add(1);
        memory.write(self.used.wrapping_add(2), &self.next_used.to_le_bytes())
    }

    /// Returns whether the guest wants an interrupt for the chains that it is given back.
    pub(super) fn wants_interrupt(&self, memory: &Memory) -> io::Result<bool> {
        Ok(u16::from_le_bytes(memory.read(self.available)?) & NO_NOTIFICATIONS == 0)
    }

    /// Tells the guest whether to kick the device when it offers chains.
    pub(super) fn ask_for_kicks(&self, memory: &Memory, is_asked: bool) -> io::Result<()> {
        memory.write(self.used, &if is_asked { 0 } else { NO_NOTIFICATIONS }.to_le_bytes())
    }
}
