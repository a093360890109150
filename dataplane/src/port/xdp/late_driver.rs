//! A model of a zero-copy driver, for tests. It takes descriptors when it is run, and completes them only when told to.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::CopyingSocket;
use super::ring::Ring;
use super::socket::{Descriptor, XdpQueue};
use crate::memory::Shared;
use crate::port::Socket;

const SLOTS: usize = 512;
const CHUNK: usize = 2048;

pub(crate) struct LateDriver {
    to_send: Ring<Descriptor>,
    completed: Ring<u64>,
    umem: Shared,
    /// The frames in the card's ring.
    in_card: VecDeque<Descriptor>,
}

/// Returns two mappings of the same `len` bytes, and their file.
fn twice(len: usize) -> ([Shared; 2], OwnedFd) {
    let file = memfd_create("driver", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, len as u64).unwrap();
    ([(); 2].map(|()| Shared::of_socket(&file, 0, len).unwrap()), file)
}

/// Returns both sides of a ring.
fn ring<T: FromBytes + IntoBytes + Immutable>() -> [Ring<T>; 2] {
    twice(256 + SLOTS * size_of::<T>()).0.map(|memory| Ring::over(memory, [0, 64, 256, 128], SLOTS))
}

impl LateDriver {
    /// Returns a driver, and the socket that sends by it.
    pub(crate) fn new() -> (Self, Socket) {
        let ([our_send, to_send], [our_completed, completed]) = (ring(), ring());
        let ([fill, _], [received, _]) = (ring(), ring());
        let ([our_umem, umem], file) = twice(SLOTS * CHUNK);
        let queue = XdpQueue::over(file, [fill, our_completed], [received, our_send], SLOTS);
        let chunks = (0..SLOTS).map(|chunk| (chunk * CHUNK) as u64).collect();
        let socket = CopyingSocket::over(vec![queue], our_umem, CHUNK, chunks);
        (Self { to_send, completed, umem, in_card: VecDeque::new() }, Socket(socket.into()))
    }

    /// Moves all new descriptors into the card's ring, and returns the number of frames there.
    pub(crate) fn run(&mut self) -> usize {
        self.in_card.extend((0..self.to_send.waiting()).map(|_| self.to_send.pop()));
        self.to_send.release();
        self.in_card.len()
    }

    /// Puts up to `count` frames on the wire, and returns them.
    pub(crate) fn complete(&mut self, count: usize) -> Vec<Vec<u8>> {
        let send = |frame: Descriptor| {
            self.completed.push(frame.address);
            (0..frame.len as usize).map(|at| self.umem.read(frame.address as usize + at)).collect()
        };
        let frames = self.in_card.drain(..count.min(self.in_card.len())).map(send).collect();
        self.completed.publish();
        frames
    }
}
