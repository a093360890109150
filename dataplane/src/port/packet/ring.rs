//! The TPACKET_V2 ring in which a packet socket receives.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Release};

use xorfabric_proto::wire::ethernet::VLAN;
use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::memory::Shared;
use crate::port::sys;

/// The size of a ring block in bytes: a multiple of every page size, and of every slot size.
const BLOCK: usize = 1 << 16;
/// An upper bound on the bytes that the kernel puts before a frame in a slot.
const OVERHEAD: usize = 112;
const STATUS_LEN: usize = size_of::<u32>();

/// `tpacket2_hdr`, after its status word.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct SlotHeader {
    len: u32,
    captured: u32,
    frame_offset: u16,
    _network_offset: u16,
    _time: [u32; 2],
    vlan_tag: u16,
    vlan_type: u16,
    _padding: [u8; 4],
    /// The start of the `sockaddr_ll` that follows the header.
    _address: [u8; 10],
    packet_type: u8,
}

/// The contents of one slot of the receive ring.
pub(super) struct Received<'a> {
    /// The slot's bytes before the frame.
    pub(super) before: &'a [u8],
    /// The bytes of the frame that fitted the slot.
    pub(super) frame: &'a [u8],
    pub(super) is_whole: bool,
    /// Whether another socket has sent the frame. A fanout group gets those too.
    pub(super) is_outgoing: bool,
    /// Whether the whole frame waits in the socket's own queue.
    pub(super) is_queued: bool,
    /// The frame's VLAN tag, which the kernel takes out of the frame even with offloads off.
    pub(super) tag: Option<[u8; 4]>,
}

pub(super) struct Ring {
    memory: Shared,
    slot_size: usize,
    len: usize,
    /// The offset of the next slot.
    cursor: usize,
}

impl Ring {
    /// Sets up and maps the receive ring of `socket`, which is not bound yet. `slots` must be a power of two.
    pub(super) fn map(socket: &OwnedFd, max_frame: usize, slots: usize) -> io::Result<Self> {
        let slot_size = (OVERHEAD + max_frame).next_power_of_two().max(2048);
        let len = slots * slot_size;
        let request = libc::tpacket_req {
            tp_block_size: BLOCK as u32,
            tp_block_nr: (len / BLOCK) as u32,
            tp_frame_size: slot_size as u32,
            tp_frame_nr: slots as u32,
        };
        let version = libc::tpacket_versions::TPACKET_V2 as libc::c_int;
        sys::set_option(socket, sys::PACKET_VERSION, &version)?;
        sys::set_option(socket, sys::PACKET_IGNORE_OUTGOING, &1)?;
        sys::set_option(socket, sys::PACKET_RX_RING, &request)?;
        Ok(Self { memory: Shared::of_socket(socket, 0, len)?, slot_size, len, cursor: 0 })
    }

    /// Returns the next frame, if there is one. [`Self::release`] must follow.
    #[inline]
    pub(super) fn peek(&self) -> Option<Received<'_>> {
        let status = self.memory.word(self.cursor).load(Acquire);
        if status & libc::TP_STATUS_USER == 0 {
            return None;
        }
        #[expect(unsafe_code, reason = "the ring is shared with the kernel")]
        // SAFETY: the status says that the slot is ours. It stays so until `release`, which ends this borrow.
        let slot =
            unsafe { self.memory.bytes(self.cursor + STATUS_LEN, self.slot_size - STATUS_LEN) };
        let (header, _) = SlotHeader::ref_from_prefix(slot).ok()?;
        let (before, rest) = slot.split_at(usize::from(header.frame_offset) - STATUS_LEN);
        let tag = (status & libc::TP_STATUS_VLAN_VALID != 0).then(|| {
            let is_typed = status & libc::TP_STATUS_VLAN_TPID_VALID != 0;
            let kind = if is_typed { header.vlan_type } else { VLAN };
            (u32::from(kind) << 16 | u32::from(header.vlan_tag)).to_be_bytes()
        });
        Some(Received {
            before,
            frame: &rest[..header.captured as usize],
            is_whole: header.captured == header.len,
            is_outgoing: header.packet_type == libc::PACKET_OUTGOING,
            is_queued: status & libc::TP_STATUS_COPY != 0,
            tag,
        })
    }

    /// Hands the slot of the frame that `peek` returned back to the kernel.
    #[inline]
    pub(super) fn release(&mut self) {
        self.memory.word(self.cursor).store(libc::TP_STATUS_KERNEL, Release);
        self.cursor = (self.cursor + self.slot_size) & (self.len - 1);
    }
}
