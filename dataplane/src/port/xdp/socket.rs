//! One AF_XDP socket: the four rings of one queue of an interface.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::xdp::{
    self, SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem, XdpOptionsFlags,
    XdpUmemReg, XdpUmemRegFlags,
};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, socket_with, sockopt,
};
use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::MOST_PARTS;
use super::ring::Ring;
use crate::port::{BATCH, Dropped, Flushed, advise, context, sys};

/// `XDP_PKT_CONTD`: the frame goes on in the next descriptor.
const CONTINUES: u32 = 1;
/// The most frames that one kick (`send` call) sends where the kernel has no `XDP_MAX_TX_SKB_BUDGET`.
const SMALLEST_BUDGET: usize = 32;
/// How long to retry binding a busy queue. A queue stays taken for some milliseconds after its last socket has closed.
const BIND_PATIENCE: Duration = Duration::from_secs(2);

/// `xdp_desc`: a frame in the UMEM, or a part of one.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Descriptor {
    pub(super) address: u64,
    pub(super) len: u32,
    options: u32,
}

impl Descriptor {
    #[inline]
    pub(super) fn is_last(&self) -> bool {
        self.options & CONTINUES == 0
    }
}

/// The UMEM in which a socket's frames lie.
#[derive(Clone, Copy)]
pub(super) enum Umem<'a> {
    /// A new UMEM in the `region` with this address and length, in chunks of `chunk` bytes. With `fragments`, a frame
    /// may take several chunks. Unless the XDP program `is_native`, the kernel must copy: a driver may accept zero copy
    /// without a native program, and then never send.
    New { region: (u64, usize), chunk: usize, fragments: bool, is_native: bool },
    /// The UMEM of another queue of the same interface.
    Of(&'a XdpQueue),
}

/// The sizes of a socket's rings. All but `fill` are powers of two.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub(super) fill: usize,
    pub(super) receive: usize,
    pub(super) send: usize,
}

pub(super) struct XdpQueue {
    pub(super) fill: Ring<u64>,
    pub(super) received: Ring<Descriptor>,
    to_send: Ring<Descriptor>,
    completed: Ring<u64>,
    pub(super) socket: OwnedFd,
    /// The number of descriptors that may still be sent before any is completed.
    room: usize,
    /// The descriptors that have not been completed, and how many of those the kernel has been told of.
    uncompleted: usize,
    published: usize,
    /// For each frame that the kernel has not yet taken in full, its number of descriptors. `unflushed_descriptors` is
    /// their sum.
    unflushed: VecDeque<u8>,
    unflushed_descriptors: usize,
    refused: u64,
    /// Whether the last kick found the interface down. What is in the ring stays there until it is up.
    is_down: bool,
}

pub(super) fn raw_socket() -> io::Result<OwnedFd> {
    socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)
        .map_err(|error| context("cannot open an AF_XDP socket", error))
}

/// Returns a message for each feature that this kernel's AF_XDP sockets lack, with its consequence.
pub(super) fn shortcomings() -> io::Result<Vec<String>> {
    // The kernel accepts the option only once the socket has a TX ring.
    let socket = raw_socket()?;
    sockopt::set_xdp_tx_ring_size(&socket, BATCH as u32)?;
    let budget = sys::set_option(&socket, sys::XDP_MAX_TX_SKB_BUDGET, &(BATCH as u32));
    let lacks = |_| {
        format!(
            "this kernel has no XDP_MAX_TX_SKB_BUDGET (Linux 6.17), so a system call sends at most {SMALLEST_BUDGET} frames"
        )
    };
    Ok(budget.err().map(lacks).into_iter().collect())
}

impl XdpQueue {
    /// Opens a socket whose rings have so many `slots`. [`Self::bind`] must follow, once the fill ring has been stocked.
    pub(super) fn new(umem: Umem, slots: Slots) -> io::Result<Self> {
        let Slots { fill, receive: receive_slots, send: send_slots } = slots;
        let fill_slots = fill.next_power_of_two();
        let socket = raw_socket()?;
        if let Umem::New { region: (addr, len), chunk, .. } = umem {
            let region = XdpUmemReg {
                addr,
                len: len as u64,
                chunk_size: chunk as u32,
                headroom: 0,
                flags: XdpUmemRegFlags::empty(),
                tx_metadata_len: 0,
            };
            sockopt::set_xdp_umem_reg(&socket, region).map_err(|error| {
                let remedy =
                    format!("it locks {} MB, so raise `ulimit -l`", len.div_ceil(1_000_000));
                advise(context("cannot register the UMEM", error), remedy)
            })?;
        }
        sockopt::set_xdp_umem_fill_ring_size(&socket, fill_slots as u32)?;
        sockopt::set_xdp_rx_ring_size(&socket, receive_slots as u32)?;
        sockopt::set_xdp_tx_ring_size(&socket, send_slots as u32)?;
        sockopt::set_xdp_umem_completion_ring_size(&socket, send_slots as u32)?;
        let _ = sys::set_option(&socket, sys::XDP_MAX_TX_SKB_BUDGET, &(send_slots as u32));

        let at = sockopt::xdp_mmap_offsets(&socket)?;
        let fill = Ring::map(&socket, xdp::XDP_UMEM_PGOFF_FILL_RING, &at.fr, fill_slots)?;
        let received = Ring::map(&socket, xdp::XDP_PGOFF_RX_RING, &at.rx, receive_slots)?;
        let to_send = Ring::map(&socket, xdp::XDP_PGOFF_TX_RING, &at.tx, send_slots)?;
        let completed =
            Ring::map(&socket, xdp::XDP_UMEM_PGOFF_COMPLETION_RING, &at.cr, send_slots)?;
        Ok(Self::over(socket, [fill, completed], [received, to_send], send_slots))
    }

    pub(super) fn over(
        socket: OwnedFd,
        [fill, completed]: [Ring<u64>; 2],
        [received, to_send]: [Ring<Descriptor>; 2],
        send_slots: usize,
    ) -> Self {
        Self {
            fill,
            received,
            to_send,
            completed,
            socket,
            room: send_slots,
            uncompleted: 0,
            published: 0,
            unflushed: VecDeque::with_capacity(send_slots),
            unflushed_descriptors: 0,
            refused: 0,
            is_down: false,
        }
    }

    /// Binds the socket to a `queue` of the interface with this `index`, with zero copy if the driver supports it.
    pub(super) fn bind(&self, umem: Umem, index: u32, queue: u32) -> io::Result<()> {
        self.fill.publish();
        let bind = || match umem {
            Umem::New { fragments, is_native, .. } => {
                let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
                flags.set(SocketAddrXdpFlags::XDP_USE_SG, fragments);
                flags.set(SocketAddrXdpFlags::XDP_COPY, !is_native);
                rustix::net::bind(&self.socket, &SocketAddrXdp::new(flags, index, queue))
            }
            // All other flags are those of the first socket, and may not be repeated.
            Umem::Of(first) => {
                let addr = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_SHARED_UMEM, index, queue);
                let shared_umem_fd = first.socket.as_fd();
                rustix::net::bind(
                    &self.socket,
                    &SocketAddrXdpWithSharedUmem { addr, shared_umem_fd },
                )
            }
        };
        let started = Instant::now();
        loop {
            let Err(error) = bind() else { return Ok(()) };
            let remedy = match (error, umem) {
                (Errno::BUSY, _) if started.elapsed() < BIND_PATIENCE => {
                    std::thread::sleep(Duration::from_millis(2));
                    continue;
                }
                (Errno::BUSY, _) => "another AF_XDP socket has the queue, so end its program",
                (_, Umem::New { fragments: true, .. }) => {
                    "an MTU above 3482 needs Linux 6.6, so lower it or use af_packet"
                }
                _ => "give the interface fewer queues with `ethtool -L`, or use af_packet",
            };
            return Err(advise(context("cannot bind", error), remedy));
        }
    }

    /// Returns whether the driver reads and writes the UMEM itself.
    pub(super) fn is_zero_copy(&self) -> bool {
        sockopt::xdp_options(&self.socket)
            .is_ok_and(|options| options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY))
    }

    /// Lets [`Self::wake_receiver`] run the driver, in place of its interrupts.
    pub(super) fn prefer_busy_polling(&self) -> io::Result<()> {
        const MICROSECONDS: usize = 20;
        let options = [
            (sys::PREFER_BUSY_POLL, 1),
            (sys::BUSY_POLL, MICROSECONDS),
            (sys::BUSY_POLL_BUDGET, BATCH),
        ];
        options.into_iter().try_for_each(|(name, value)| {
            sys::set_option(&self.socket, name, &(value as libc::c_int)).map_err(|error| {
                advise(context("cannot busy-poll", error), "that needs root and Linux 5.11")
            })
        })
    }

    /// Tells the driver that the fill ring has chunks again, or runs the driver under busy polling.
    pub(super) fn wake_receiver(&self) {
        // If the interface is down, there is nothing to wake.
        let _ = rustix::net::recv(&self.socket, &mut [0u8; 0], RecvFlags::DONTWAIT);
    }

    /// Pops the rest of the frame that starts with `first`, and returns all its parts. The kernel publishes them
    /// together.
    #[cold]
    pub(super) fn pop_parts(&mut self, first: Descriptor) -> SmallVec<[Descriptor; MOST_PARTS]> {
        let rest = |before: &Descriptor| {
            (!before.is_last() && self.received.waiting() > 0).then(|| self.received.pop())
        };
        std::iter::successors(Some(first), rest).collect()
    }

    /// Returns whether a frame that takes `parts` descriptors can be sent.
    #[inline]
    pub(super) fn has_room(&self, parts: usize) -> bool {
        parts <= self.room && !(self.is_down && self.has_unsent())
    }

    /// Returns whether the driver still holds frames, and has a [`BATCH`] of them if each takes so many `parts`. More
    /// would wait where PFC, ECN and INT cannot see them. Calls `done` as [`Self::flush`] does.
    #[inline]
    pub(super) fn is_saturated(&mut self, parts: usize, done: impl FnMut(u64)) -> bool {
        let seems_so = |own: &Self| own.published > 0 && own.uncompleted >= BATCH * parts;
        seems_so(self) && {
            self.reap(done);
            seems_so(self)
        }
    }

    #[inline]
    fn reap(&mut self, mut done: impl FnMut(u64)) {
        let completed = self.completed.waiting();
        if completed > 0 {
            (0..completed).for_each(|_| done(self.completed.pop()));
            self.completed.release();
            self.room += completed;
            self.uncompleted -= completed;
            self.published -= completed;
        }
    }

    /// Adds a frame to the TX ring, as the address and length of each part. The ring must have room.
    #[inline]
    pub(super) fn push_frame(&mut self, parts: impl ExactSizeIterator<Item = (u64, usize)>) {
        let count = parts.len();
        for (index, (address, len)) in parts.enumerate() {
            let options = if index + 1 < count { CONTINUES } else { 0 };
            self.to_send.push(Descriptor { address, len: len as u32, options });
        }
        self.unflushed.push_back(count as u8);
        self.unflushed_descriptors += count;
        self.room -= count;
        self.uncompleted += count;
    }

    /// Sends the frames that were pushed, and calls `done` with the address of each part that the kernel has completed.
    #[inline]
    pub(super) fn flush(&mut self, done: impl FnMut(u64)) -> Flushed {
        self.published = self.uncompleted;
        let before = self.unflushed.len();
        self.to_send.publish();
        let refused = if before > 0 && self.to_send.needs_wakeup() { self.kick(before) } else { 0 };
        let left = self.to_send.unconsumed();
        if left == 0 {
            self.unflushed.clear();
            self.unflushed_descriptors = 0;
        }
        while let Some(parts) = self
            .unflushed
            .pop_front_if(|parts| usize::from(*parts) + left <= self.unflushed_descriptors)
        {
            self.unflushed_descriptors -= usize::from(parts);
        }
        self.refused += refused as u64;
        self.reap(done);
        Flushed { sent: (before - self.unflushed.len()).saturating_sub(refused), refused }
    }

    /// Takes back all frames that wait if the interface is down, since they would be stale when it is up again. Calls
    /// `done` as [`Self::flush`] does, and returns their number. The kernel must copy, and so read the ring only in a
    /// kick, and no kick may have found the interface up since the first of them was pushed.
    pub(super) fn withdraw(&mut self, mut done: impl FnMut(u64)) -> usize {
        if !self.is_down {
            return 0;
        }
        let descriptors = std::mem::take(&mut self.unflushed_descriptors);
        (0..descriptors).for_each(|_| done(self.to_send.unpush().address));
        self.to_send.publish();
        self.room += descriptors;
        self.uncompleted -= descriptors;
        self.published -= descriptors;
        let frames = self.unflushed.drain(..).count();
        self.refused += frames as u64;
        frames
    }

    /// Makes the kernel send the `frames` that wait, and returns how many the interface has refused. Only the results
    /// of the system calls show progress: before Linux 6.17 the ring's index moves when all frames are sent.
    #[inline]
    fn kick(&mut self, frames: usize) -> usize {
        let (mut kicks, mut refused) = (self.unflushed_descriptors / SMALLEST_BUDGET + 1, 0);
        while kicks > 0 {
            let outcome = rustix::net::send(&self.socket, &[], SendFlags::DONTWAIT);
            self.is_down = outcome == Err(Errno::NETDOWN);
            match outcome {
                // The kernel has stopped after a frame that the interface dropped.
                Err(Errno::BUSY) if refused < frames => refused += 1,
                // The kernel's budget is spent, or the interface is full.
                Err(Errno::AGAIN) => kicks -= 1,
                _ => break,
            }
        }
        refused
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.unflushed.is_empty()
    }

    pub(super) fn dropped(&self) -> Dropped {
        sockopt::xdp_statistics(&self.socket).map_or(Dropped::default(), |stats| Dropped {
            overflowed: stats.rx_dropped + stats.rx_invalid_descs + stats.rx_ring_full.unwrap_or(0),
            refused: self.refused + stats.tx_invalid_descs,
        })
    }
}
