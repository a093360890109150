//! An interface that exists already, and how many frames the kernel holds for it.

use super::BATCH;

/// The fewest ring slots for one queue, when several queues divide an interface's ring among them.
const SMALLEST_RING: usize = 512;

/// An interface that exists already, in the calling thread's network namespace.
#[derive(Clone, Debug, Default)]
pub struct NetDevice {
    /// The interface's name.
    pub name: String,
    /// Whether the interface is a veth. A veth has no zero copy, and for long frames its native XDP is slower than the
    /// kernel's generic XDP.
    pub is_veth: bool,
    /// The number of the interface's receive queues. AF_XDP binds them all.
    pub queues: usize,
    /// The number of frames that may wait to be read: a power of two.
    pub ring: usize,
    /// The descriptors in the card's own ring for each receive queue, or 0 if it has none.
    pub card_ring: usize,
    /// Whether AF_XDP sockets run the driver themselves, in place of its interrupts.
    pub busy_poll: bool,
}

impl NetDevice {
    /// Returns the slots of our receive ring for one queue.
    pub(super) fn queue_ring(&self) -> usize {
        (self.ring / self.queues.next_power_of_two()).max(SMALLEST_RING.min(self.ring))
    }

    /// Returns the buffers that the fill ring of one queue is stocked with. With zero copy the card takes its own from
    /// there, and must not run out while our ring has room.
    pub(super) fn queue_buffers(&self) -> usize {
        self.queue_ring() + self.card_ring.next_multiple_of(BATCH)
    }

    /// Returns the bytes that a buffer must hold to receive frames of `max_frame` bytes. A card such as igb counts its
    /// buffers in whole kilobytes, and would cut a longer frame in two.
    pub(crate) fn buffer_len(&self, max_frame: usize) -> usize {
        if self.is_veth { max_frame } else { max_frame.next_multiple_of(1024) }
    }

    /// Returns how many more frames than `ring` can wait in the card and the kernel, for any one of so many `threads`.
    /// Headroom must cover them.
    pub fn frames_beyond_ring(&self, threads: usize) -> usize {
        (self.queue_buffers() * self.queues.div_ceil(threads)).max(self.ring + self.card_ring)
            - self.ring
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fill_ring_covers_the_cards_ring_and_ours() {
        let card = NetDevice { queues: 8, ring: 2048, card_ring: 4078, ..NetDevice::default() };
        assert_eq!((card.queue_ring(), card.queue_buffers()), (512, 512 + 4096));
        assert_eq!(card.frames_beyond_ring(2), 4 * (512 + 4096) - 2048);
        let veth = NetDevice { queues: 1, card_ring: 0, ..card };
        assert_eq!((veth.queue_buffers(), veth.frames_beyond_ring(1)), (2048, 0));
    }
}
