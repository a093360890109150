//! The calls on sockets that rustix lacks.
#![expect(unsafe_code, reason = "they have no safe wrapper")]

use std::io::{self, IoSlice};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{SOL_PACKET, SOL_SOCKET, c_int, socklen_t};
use rustix::io::Errno;
use smallvec::SmallVec;

use super::BATCH;

fn outcome(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// A socket option whose value is a `T`. Only this module defines options, and no value holds a pointer that the kernel
/// would follow.
pub(super) struct SocketOption<T> {
    level: c_int,
    name: c_int,
    value: PhantomData<T>,
}

const fn option<T>(level: c_int, name: c_int) -> SocketOption<T> {
    SocketOption { level, name, value: PhantomData }
}

pub(super) const RCVBUF: SocketOption<c_int> = option(SOL_SOCKET, libc::SO_RCVBUF);
pub(super) const PRIORITY: SocketOption<c_int> = option(SOL_SOCKET, libc::SO_PRIORITY);
pub(super) const PACKET_FANOUT: SocketOption<u32> = option(SOL_PACKET, libc::PACKET_FANOUT);
pub(super) const RCVBUFFORCE: SocketOption<c_int> = option(SOL_SOCKET, libc::SO_RCVBUFFORCE);
pub(super) const PREFER_BUSY_POLL: SocketOption<c_int> =
    option(SOL_SOCKET, libc::SO_PREFER_BUSY_POLL);
pub(super) const BUSY_POLL: SocketOption<c_int> = option(SOL_SOCKET, libc::SO_BUSY_POLL);
pub(super) const BUSY_POLL_BUDGET: SocketOption<c_int> =
    option(SOL_SOCKET, libc::SO_BUSY_POLL_BUDGET);
pub(super) const PACKET_VERSION: SocketOption<c_int> = option(SOL_PACKET, libc::PACKET_VERSION);
pub(super) const PACKET_IGNORE_OUTGOING: SocketOption<c_int> =
    option(SOL_PACKET, libc::PACKET_IGNORE_OUTGOING);
pub(super) const PACKET_VNET_HDR: SocketOption<c_int> = option(SOL_PACKET, libc::PACKET_VNET_HDR);
pub(super) const PACKET_COPY_THRESH: SocketOption<c_int> =
    option(SOL_PACKET, libc::PACKET_COPY_THRESH);
pub(super) const PACKET_RX_RING: SocketOption<libc::tpacket_req> =
    option(SOL_PACKET, libc::PACKET_RX_RING);
pub(super) const PACKET_ADD_MEMBERSHIP: SocketOption<libc::packet_mreq> =
    option(SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP);
/// The socket option for the most frames that one kick (`send` call) sends, on Linux 6.17 and later.
pub(super) const XDP_MAX_TX_SKB_BUDGET: SocketOption<u32> = option(libc::SOL_XDP, 9);

pub(super) fn set_option<T>(
    socket: &OwnedFd,
    option: SocketOption<T>,
    value: &T,
) -> io::Result<()> {
    let SocketOption { level, name, .. } = option;
    let (value, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as socklen_t);
    // SAFETY: for these options the kernel only reads `value`, and no more of it than its size.
    outcome(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) }).map(drop)
}

/// Returns the number of frames that a packet socket's ring has had no room for since the last call.
pub(super) fn take_packet_drops(socket: &OwnedFd) -> u32 {
    let mut stats = libc::tpacket_stats { tp_packets: 0, tp_drops: 0 };
    let mut len = size_of_val(&stats) as socklen_t;
    let (socket, value) = (socket.as_raw_fd(), (&raw mut stats).cast());
    // SAFETY: the kernel writes no more than `len` bytes of `stats`.
    unsafe {
        libc::getsockopt(socket, libc::SOL_PACKET, libc::PACKET_STATISTICS, value, &raw mut len)
    };
    stats.tp_drops
}

/// Returns the value of an option that is one word, or 0 if the socket does not have it.
fn word_option(socket: &OwnedFd, level: c_int, name: c_int) -> u32 {
    let (mut value, mut len) = (0u32, size_of::<u32>() as socklen_t);
    // SAFETY: the kernel writes no more than `len` bytes of `value`.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut value).cast(), &raw mut len)
    };
    value
}

/// Returns the NAPI id by which the kernel polls the driver for this socket, or 0 if it cannot poll.
pub(super) fn napi_id(socket: &OwnedFd) -> u32 {
    word_option(socket, SOL_SOCKET, libc::SO_INCOMING_NAPI_ID)
}

/// Returns the id of the fanout group of a packet socket.
pub(super) fn fanout_id(socket: &OwnedFd) -> u16 {
    word_option(socket, SOL_PACKET, libc::PACKET_FANOUT) as u16
}

/// Returns false if the `interface` with this name, in the socket's namespace, is known to pass no frames.
pub(super) fn may_be_running(socket: &OwnedFd, interface: &str) -> bool {
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(interface.bytes())
        .for_each(|(to, byte)| *to = byte as _);
    let mut request =
        libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: 0 } };
    // SAFETY: the kernel reads the name, which ends in a zero, and writes only within `request`. The union's flags
    // field is initialized.
    unsafe {
        libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFFLAGS as _, &raw mut request) < 0
            || c_int::from(request.ifr_ifru.ifru_flags) & libc::IFF_RUNNING != 0
    }
}

/// Binds a packet socket to the frames of this `protocol` on the interface with this `index`. No frame has protocol 0.
pub(super) fn bind_packet(socket: &OwnedFd, index: u32, protocol: c_int) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (protocol as u16).to_be(),
        sll_ifindex: index as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let len = size_of_val(&address) as socklen_t;
    // SAFETY: the kernel only reads `address`, and no more of it than its size.
    outcome(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) }).map(drop)
}

/// Sends `messages`, each a list of parts, in order, and returns how many were sent. An error means that the first
/// message failed.
#[inline]
pub(super) fn send_messages<'a>(
    socket: &OwnedFd,
    messages: impl Iterator<Item = &'a [IoSlice<'a>]>,
) -> Result<usize, Errno> {
    let header = |parts: &[IoSlice]| {
        // SAFETY: all fields of `mmsghdr` are numbers or pointers, so zeros are valid. Some are private on some
        // systems.
        let mut header: libc::mmsghdr = unsafe { std::mem::zeroed() };
        header.msg_hdr.msg_iov = parts.as_ptr().cast_mut().cast();
        header.msg_hdr.msg_iovlen = parts.len() as _;
        header
    };
    let mut headers = SmallVec::<[_; 2 * BATCH]>::new();
    headers.extend(messages.map(header));
    // SAFETY: an `IoSlice` is an `iovec`. The kernel only reads those, and what they point at.
    let sent =
        unsafe { libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), headers.len() as _, 0) };
    outcome(sent).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
}
