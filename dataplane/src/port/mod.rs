//! Sockets on network interfaces: AF_XDP, and AF_PACKET with a TPACKET_V2 ring.
//!
//! In a fabric each has small rings of its own, and frames are copied between those and the pool. A
//! UMEM shared by a whole fabric would cost the kernel 136 bytes per chunk for every socket, and a
//! copy is small beside the kernel's work on a veth. A router that stands alone has few ports, so
//! its AF_XDP sockets work in its pool.

mod bpf;
mod intake;
mod packet;
mod sys;
#[cfg(feature = "fuzzing")]
mod unplugged;
mod xdp;

use std::os::fd::BorrowedFd;
use std::{fmt, io};

use enum_dispatch::enum_dispatch;
use xorfabric_proto::table::LONGEST_BURST;

pub(crate) use self::intake::Intake;
pub(crate) use self::packet::PacketSocket;
use self::xdp::CopyingSocket;
pub(crate) use self::xdp::{InPlaceSocket, umem_pool};
use crate::pool::{Frame, Pool};

/// The most frames that are read from a socket at once. A socket is flushed once it has been given
/// so many, so it must hold twice that.
pub(crate) const BATCH: usize = LONGEST_BURST;

/// The kinds of socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// AF_XDP, behind our own XDP program. It needs root.
    AfXdp,
    /// AF_PACKET, which also works in a user namespace.
    AfPacket,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::AfXdp => "af_xdp",
            Self::AfPacket => "af_packet",
        })
    }
}

impl Backend {
    /// What it must do without on this kernel. That costs only speed.
    pub fn shortcomings(self) -> Vec<String> {
        if self == Self::AfXdp { xdp::shortcomings() } else { Vec::new() }
    }

    /// Why this backend cannot carry frames of `max_frame` bytes for this process, if it cannot.
    pub fn check(self, max_frame: usize) -> io::Result<()> {
        match self {
            Self::AfXdp => xdp::check(max_frame),
            Self::AfPacket => packet::check(),
        }
    }
}

/// An interface that exists already, in the calling thread's network namespace.
#[derive(Clone, Debug, Default)]
pub struct NetDevice {
    /// Its name.
    pub name: String,
    /// Whether it is a veth. That has no zero copy, and for long frames its own XDP code is slower than
    /// the kernel's generic one.
    pub is_veth: bool,
    /// Its receive queues. AF_XDP binds them all.
    pub queues: usize,
    /// The frames that may wait to be read: a power of two.
    pub ring: usize,
    /// Whether AF_XDP sockets run the driver themselves, in place of its interrupts.
    pub busy_poll: bool,
}

/// What an engine asks of a socket. Nothing blocks.
#[enum_dispatch]
pub(crate) trait Rings {
    /// Gives `intake` about a [`BATCH`] of frames at most, and says how many it has read.
    fn receive(&mut self, intake: &mut Intake) -> usize;

    /// Takes a frame, unless it is full. The frame leaves on [`Self::flush`].
    fn send(&mut self, pool: &mut Pool, frame: Frame) -> Result<(), Frame>;

    /// Frames that must wait are tried again next time.
    fn flush(&mut self, pool: &mut Pool) -> Flushed;

    /// Whether any frame must be tried again.
    fn has_unsent(&self) -> bool;

    /// The frames that the kernel has dropped at this socket so far.
    fn dropped(&mut self) -> Dropped;

    /// One of them becomes readable when a frame arrives.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
}

/// The frames that one flush is done with.
#[derive(Clone, Copy, Default)]
pub(crate) struct Flushed {
    pub(crate) sent: usize,
    pub(crate) refused: usize,
}

impl Flushed {
    pub(crate) fn total(self) -> usize {
        self.sent + self.refused
    }
}

/// Frames that the kernel has dropped.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dropped {
    /// On their way in, for want of room.
    pub(crate) overflowed: u64,
    /// On their way out, because the interface refused them.
    pub(crate) refused: u64,
}

#[enum_dispatch(Rings)]
pub(crate) enum AnySocket {
    Copying(CopyingSocket),
    InPlace(InPlaceSocket),
    Packet(PacketSocket),
    #[cfg(feature = "fuzzing")]
    Unplugged(unplugged::Unplugged),
}

/// A socket that takes all frames of a veth in a fabric.
pub struct Socket(pub(crate) AnySocket);

impl Socket {
    /// Opens `interface` in the calling thread's network namespace, for frames of up to `max_frame`
    /// bytes, with a ring for at least `receive_slots` of them.
    pub fn open(
        backend: Backend,
        interface: &str,
        max_frame: usize,
        receive_slots: usize,
    ) -> io::Result<Self> {
        let slots = receive_slots.max(2 * BATCH).next_power_of_two();
        let socket = match backend {
            Backend::AfXdp => CopyingSocket::open(interface, max_frame, slots).map(Into::into),
            Backend::AfPacket => PacketSocket::open(interface, max_frame, slots).map(Into::into),
        };
        socket.map(Self).map_err(|error| context(interface, error))
    }

    /// Like [`Self::open`] with AF_PACKET, toward a host that keeps its offloads.
    pub fn open_offloading(
        interface: &str,
        max_frame: usize,
        receive_slots: usize,
    ) -> io::Result<Self> {
        let slots = receive_slots.max(2 * BATCH).next_power_of_two();
        let socket = PacketSocket::open_offloading(interface, max_frame, slots);
        socket.map(|socket| Self(socket.into())).map_err(|error| context(interface, error))
    }

    /// Closes many sockets at once. Each waits for an RCU grace period, of about 15 ms.
    pub(crate) fn close_all(mut sockets: Vec<Self>) {
        let share = sockets.len().div_ceil(128);
        std::thread::scope(|scope| {
            while !sockets.is_empty() {
                let some = sockets.split_off(sockets.len().saturating_sub(share));
                // If no thread can be had, they are closed right here.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || drop(some));
            }
        });
    }
}

/// `error`, saying what it happened to.
pub(crate) fn context(what: impl fmt::Display, error: impl Into<io::Error>) -> io::Error {
    let error = error.into();
    io::Error::new(error.kind(), format!("{what}: {error}"))
}

/// `error`, and what to do about it.
fn advise(error: io::Error, remedy: impl fmt::Display) -> io::Error {
    io::Error::new(error.kind(), format!("{error}; {remedy}"))
}

/// The index of an interface in the calling thread's network namespace.
fn index_of(interface: &str) -> io::Result<u32> {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};
    let any = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    Ok(netdevice::name_to_index(&any, interface)?)
}
