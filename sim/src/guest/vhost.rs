//! The back end of vhost-user for one virtio-net device, with kicks and interrupts as messages.
//!
//! An eventfd would arrive at a time of the machine's choosing. A message is answered before the guest goes on.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use super::memory::Memory;
use super::ring::Ring;
use super::{Patience, channel, violation};

/// The indices of the device's rings.
pub(super) const RECEIVE: usize = 0;
pub(super) const TRANSMIT: usize = 1;
/// The bytes of `virtio_net_hdr_v1`: the offload's work, and the number of buffers that a received frame fills.
pub(super) const HEADER_LEN: usize = 12;

const GET_FEATURES: u32 = 1;
const SET_MEM_TABLE: u32 = 5;
const SET_VRING_NUM: u32 = 8;
const SET_VRING_ADDR: u32 = 9;
const GET_PROTOCOL_FEATURES: u32 = 15;
const SET_BACKEND_REQ_FD: u32 = 21;
const VRING_KICK: u32 = 35;
const BACKEND_VRING_CALL: u32 = 4;

const VERSION: u32 = 1;
const IS_REPLY: u32 = 1 << 2;
const NEEDS_REPLY: u32 = 1 << 3;

/// Checksums and TCP segmentation with ECN in both directions, mergeable receive buffers, indirect descriptors,
/// protocol features, and version 1.
const FEATURES: u64 = bits(&[0, 1, 7, 8, 9, 11, 12, 13, 15, 28, 30, 32]);
/// Replies, the back end's own channel, and notifications as messages.
const PROTOCOL_FEATURES: u64 = bits(&[3, 5, 14]);

const fn bits(positions: &[u32]) -> u64 {
    match positions {
        [first, rest @ ..] => 1 << *first | bits(rest),
        [] => 0,
    }
}

pub(super) struct Device {
    pub(super) socket: UnixStream,
    /// The channel on which the guest is interrupted.
    back_channel: Option<OwnedFd>,
    memory: Option<Memory>,
    rings: [Ring; 2],
}

impl Device {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket, back_channel: None, memory: None, rings: Default::default() }
    }

    /// Returns the ring with this `index`, and the memory that it is in.
    #[inline]
    pub(super) fn ring(&mut self, index: usize) -> io::Result<(&mut Ring, &Memory)> {
        let ring = self.rings.get_mut(index);
        ring.zip(self.memory.as_ref()).ok_or_else(|| violation("a ring that it has not set up"))
    }

    /// Reads the request that has arrived, and answers it. For a kick, `on_kick` is called with the ring's index while
    /// the guest still waits.
    pub(super) fn serve(
        &mut self,
        on_kick: impl FnOnce(&mut Self, usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut words = [[0; 4]; 32];
        let bytes = words.as_flattened_mut();
        // Only before it has replies does the guest send a request without waiting, and then a second may follow.
        let is_lockstep = self.back_channel.is_some();
        let first = if is_lockstep { bytes.len() } else { 12 };
        let (_, descriptor) = channel::receive(&self.socket, &mut bytes[..first])?;
        if !is_lockstep && let len @ 1..=116 = usize::from(bytes[8]) {
            channel::receive(&self.socket, &mut bytes[12..][..len])?;
        }
        let [request, flags, _, payload @ ..] = words.map(u32::from_le_bytes);
        let long = |at: usize| u64::from(payload[at]) | u64::from(payload[at + 1]) << 32;
        let index = payload[0] as usize;

        let mut reply = (flags & NEEDS_REPLY != 0).then_some(0);
        match (request, descriptor) {
            (VRING_KICK, _) => on_kick(self, index)?,
            (GET_FEATURES, _) => reply = Some(FEATURES),
            (GET_PROTOCOL_FEATURES, _) => reply = Some(PROTOCOL_FEATURES),
            (SET_BACKEND_REQ_FD, descriptor) => self.back_channel = descriptor,
            (SET_MEM_TABLE, Some(file)) => {
                self.memory = Some(Memory::map(&file.into(), long(8), long(4), long(2))?);
            }
            (SET_VRING_NUM, _) => self.ring(index)?.0.size = payload[1] as u16,
            (SET_VRING_ADDR, _) => {
                let (ring, _) = self.ring(index)?;
                ring.descriptors = long(2);
                ring.used = long(4);
                ring.available = long(6);
            }
            _ => {}
        }
        reply.map_or(Ok(()), |value| send(&self.socket, request, IS_REPLY, value))
    }

    /// Interrupts the waiting guest for the ring with this `index`. Returns once the guest has asked for time to
    /// handle that.
    pub(super) fn interrupt(&self, index: usize, patience: &mut dyn Patience) -> io::Result<()> {
        let socket =
            self.back_channel.as_ref().ok_or_else(|| violation("no way to interrupt it"))?;
        send(socket, BACKEND_VRING_CALL, NEEDS_REPLY, index as u64)?;
        channel::wait([socket.as_fd()], patience)?;
        channel::receive(socket, &mut [0; 20]).map(drop)
    }
}

fn send(socket: impl AsFd, request: u32, flags: u32, value: u64) -> io::Result<()> {
    let words = [request, VERSION | flags, 8, value as u32, (value >> 32) as u32];
    channel::send(socket, words.map(u32::to_le_bytes).as_flattened(), &[])
}
