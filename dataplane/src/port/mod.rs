//! Sockets on network interfaces: AF_XDP, and AF_PACKET with a TPACKET_V2 ring.
//!
//! In a fabric each socket has small rings of its own, and frames are copied between the rings and the pool. A UMEM
//! shared by a whole fabric would cost the kernel 136 bytes per chunk for every socket, and a copy is small beside the
//! kernel's work on a veth. A standalone router has few ports, so its AF_XDP sockets work in its pool.

mod bpf;
mod device;
mod intake;
mod packet;
mod pipe;
mod relayed;
mod sys;
#[cfg(feature = "fuzzing")]
mod unplugged;
mod xdp;

use std::os::fd::BorrowedFd;
use std::{fmt, io};

use enum_dispatch::enum_dispatch;
use xorfabric_proto::table::LONGEST_BURST;

pub use self::device::NetDevice;
pub(crate) use self::intake::Intake;
use self::packet::PacketSocket;
pub(crate) use self::packet::{ControlSocket, PacketGroup};
pub(crate) use self::pipe::Pipe;
pub use self::relayed::RELAYED_FRAMES;
pub(crate) use self::relayed::Relayed;
use self::xdp::CopyingSocket;
#[cfg(test)]
pub(crate) use self::xdp::LateDriver;
pub(crate) use self::xdp::{InPlaceSocket, XdpProgram, umem_pool};
use crate::pool::{Frame, Pool};

/// The most frames that are read from a socket at once. A socket is flushed once it has been passed this many frames to
/// send, so it must hold twice as many.
pub(crate) const BATCH: usize = LONGEST_BURST;

/// The kinds of socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// AF_XDP, behind our own XDP program. This backend needs root.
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
    /// Returns a message for each feature that the backend lacks on this kernel. A missing feature costs only speed.
    pub fn shortcomings(self) -> Vec<String> {
        if self == Self::AfXdp { xdp::shortcomings() } else { Vec::new() }
    }

    /// Checks that this process can use the backend for frames of `max_frame` bytes. The error says why it cannot.
    pub fn check(self, max_frame: usize) -> io::Result<()> {
        match self {
            Self::AfXdp => xdp::check(max_frame),
            Self::AfPacket => packet::check(),
        }
    }
}

/// The part of an interface's receive queues that one thread reads.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub(crate) thread: usize,
    pub(crate) threads: usize,
}

impl Part {
    pub(crate) const WHOLE: Self = Self { thread: 0, threads: 1 };

    fn queues(self, nic: &NetDevice) -> impl ExactSizeIterator<Item = u32> + use<> {
        (self.thread as u32..nic.queues as u32).step_by(self.threads)
    }
}

/// The operations that an engine needs from a socket. None of them blocks.
#[enum_dispatch]
pub(crate) trait Rings {
    /// Reads at most about a [`BATCH`] of frames into `intake`, and returns how many were read.
    fn receive(&mut self, intake: &mut Intake) -> usize;

    /// Queues a frame, which leaves on [`Self::flush`]. If the socket is full, the frame comes back as the error.
    fn send(&mut self, pool: &mut Pool, frame: Frame) -> Result<(), Frame>;

    /// Does what [`Self::send`] does, but also if the interface has all the frames that it may hold.
    fn send_urgent(&mut self, pool: &mut Pool, frame: Frame) -> Result<(), Frame> {
        self.send(pool, frame)
    }

    /// Returns whether the caller may sleep until one of the [`Self::descriptors`] is readable. Call it before each
    /// sleep.
    fn may_sleep(&mut self) -> bool {
        true
    }

    /// Sends the queued frames. Frames that must wait are tried again by the next flush.
    fn flush(&mut self, pool: &mut Pool) -> Flushed;

    /// Returns whether any frame still waits for another flush.
    fn has_unsent(&self) -> bool;

    /// Returns the counts of frames that the kernel has dropped at this socket so far.
    fn dropped(&mut self) -> Dropped;

    /// Returns the file descriptors to poll. One of them becomes readable when a frame arrives.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
}

/// The numbers of frames that one flush has sent, and that the interface has refused.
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

/// The numbers of frames that the kernel has dropped at a socket.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dropped {
    /// Incoming frames that were dropped for lack of room.
    pub(crate) overflowed: u64,
    /// Outgoing frames that the interface refused.
    pub(crate) refused: u64,
}

impl std::iter::Sum for Dropped {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, one| Self {
            overflowed: sum.overflowed + one.overflowed,
            refused: sum.refused + one.refused,
        })
    }
}

#[enum_dispatch(Rings)]
pub(crate) enum AnySocket {
    Copying(CopyingSocket),
    InPlace(InPlaceSocket),
    Packet(PacketSocket),
    Pipe(Pipe),
    Relayed(Relayed),
    #[cfg(feature = "fuzzing")]
    Unplugged(unplugged::Unplugged),
}

/// A socket that takes all frames of an interface in a fabric.
pub struct Socket(pub(crate) AnySocket);

impl Socket {
    /// Opens a veth of our own making in the calling thread's network namespace, for frames of up to `max_frame` bytes,
    /// with a ring for at least `receive_slots` frames. It `is_inner` if it leads to another router of this process.
    pub fn open(
        backend: Backend,
        interface: &str,
        max_frame: usize,
        receive_slots: usize,
        is_inner: bool,
    ) -> io::Result<Self> {
        let nic = NetDevice {
            name: interface.into(),
            is_veth: true,
            queues: 1,
            ring: receive_slots,
            ..NetDevice::default()
        };
        Self::open_as(backend, &nic, max_frame, is_inner)
    }

    /// Opens all receive queues of any `nic`, for frames of up to `max_frame` bytes.
    pub fn open_nic(backend: Backend, nic: &NetDevice, max_frame: usize) -> io::Result<Self> {
        Self::open_as(backend, nic, max_frame, false)
    }

    fn open_as(
        backend: Backend,
        nic: &NetDevice,
        max_frame: usize,
        is_inner: bool,
    ) -> io::Result<Self> {
        let nic = NetDevice { ring: nic.ring.max(2 * BATCH).next_power_of_two(), ..nic.clone() };
        let socket = match backend {
            Backend::AfXdp => CopyingSocket::open(&nic, max_frame, is_inner).map(Into::into),
            Backend::AfPacket => PacketSocket::open(&nic.name, max_frame, nic.ring).map(Into::into),
        };
        socket.map(Self).map_err(|error| context(&nic.name, error))
    }

    /// Opens an AF_PACKET socket like [`Self::open`], toward a host that keeps its checksum and segmentation offloads.
    pub fn open_offloading(
        interface: &str,
        max_frame: usize,
        receive_slots: usize,
    ) -> io::Result<Self> {
        let slots = receive_slots.max(2 * BATCH).next_power_of_two();
        let socket = PacketSocket::open_offloading(interface, max_frame, slots);
        socket.map(|socket| Self(socket.into())).map_err(|error| context(interface, error))
    }

    /// Closes many sockets in parallel, because each close waits for an RCU grace period of about 15 ms.
    pub(crate) fn close_all(mut sockets: Vec<Self>) {
        let share = sockets.len().div_ceil(128);
        std::thread::scope(|scope| {
            while !sockets.is_empty() {
                let some = sockets.split_off(sockets.len().saturating_sub(share));
                // If no thread can be spawned, these sockets are closed right here.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || drop(some));
            }
        });
    }
}

/// Returns `error` with `what` put before its message.
pub(crate) fn context(what: impl fmt::Display, error: impl Into<io::Error>) -> io::Error {
    let error = error.into();
    io::Error::new(error.kind(), format!("{what}: {error}"))
}

/// Returns `error` with `remedy` appended to its message.
fn advise(error: io::Error, remedy: impl fmt::Display) -> io::Error {
    io::Error::new(error.kind(), format!("{error}; {remedy}"))
}

/// Returns the index of an interface in the calling thread's network namespace.
fn index_of(interface: &str) -> io::Result<u32> {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};
    let any = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    Ok(netdevice::name_to_index(&any, interface)?)
}
