//! The system calls that have no safe wrapper.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::UnshareFlags;

// From linux/ethtool.h.
const GET_DRIVER: u32 = 0x03;
const GET_RINGS: u32 = 0x10;
const GET_PAUSE: u32 = 0x12;
const GET_STRINGS: u32 = 0x1b;
const GET_STRING_SET_INFO: u32 = 0x37;
const GET_FEATURES: u32 = 0x3a;
const SET_FEATURES: u32 = 0x3b;
const GET_CHANNELS: u32 = 0x3c;
const SET_CHANNELS: u32 = 0x3d;
const FEATURE_STRINGS: u32 = 4;

/// Moves the calling thread into new namespaces of these kinds.
pub(crate) fn unshare(kinds: UnshareFlags) -> io::Result<()> {
    assert!(!kinds.contains(UnshareFlags::FILES));
    // SAFETY: the one danger is a table of descriptors that other threads do not share.
    Ok(unsafe { rustix::thread::unshare_unsafe(kinds) }?)
}

fn any_socket() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?)
}

pub(crate) fn index_of(interface: &str) -> io::Result<u32> {
    Ok(rustix::net::netdevice::name_to_index(any_socket()?, interface)?)
}

/// What [`ethtool`] can ask.
pub(crate) enum Request<'a> {
    /// Returns `ethtool_sset_info`.
    FeatureCount,
    /// Returns `ethtool_gstrings`, with the names of all features.
    FeatureNames,
    /// Returns `ethtool_gfeatures`, with this number of blocks.
    Features(u8),
    /// Sets features. Each block has the features that are to change, and their new states.
    SetFeatures(&'a [[u32; 2]]),
    /// Returns `ethtool_channels`.
    Channels,
    /// Sets the channels that only receive, that only send, that do other work, and that receive and send.
    SetChannels([u32; 4]),
    /// Returns `ethtool_drvinfo`.
    Driver,
    /// Returns `ethtool_ringparam`.
    Rings,
    /// Returns `ethtool_pauseparam`.
    Pause,
}

/// Makes an ethtool `request`, and returns the words of its structure as the kernel has left them.
pub(crate) fn ethtool(interface: &str, request: Request) -> io::Result<Vec<u32>> {
    let (start, room): (&[u32], _) = match request {
        Request::FeatureCount => {
            let mask = (1u64 << FEATURE_STRINGS).to_ne_bytes();
            let half = |at: usize| u32::from_ne_bytes(std::array::from_fn(|i| mask[at + i]));
            (&[GET_STRING_SET_INFO, 0, half(0), half(4)], 1)
        }
        Request::FeatureNames => {
            // The kernel writes all names, however many it is asked for. Their number is a constant of the kernel.
            let count = ethtool(interface, Request::FeatureCount)?[4];
            (&[GET_STRINGS, FEATURE_STRINGS, count], 8 * count as usize)
        }
        Request::Features(blocks) => (&[GET_FEATURES, blocks.into()], 4 * usize::from(blocks)),
        Request::SetFeatures(blocks) => {
            (&[&[SET_FEATURES, blocks.len() as u32], blocks.as_flattened()].concat(), 0)
        }
        Request::Channels => (&[GET_CHANNELS], 8),
        Request::SetChannels([rx, tx, other, combined]) => {
            (&[SET_CHANNELS, 0, 0, 0, 0, rx, tx, other, combined], 0)
        }
        Request::Driver => (&[GET_DRIVER], 48),
        Request::Rings => (&[GET_RINGS], 8),
        Request::Pause => (&[GET_PAUSE], 3),
    };
    let mut words = [start, &vec![0; room]].concat();
    let mut name = [0; libc::IFNAMSIZ];
    name[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(interface.bytes())
        .for_each(|(to, from)| *to = from as _);
    let data = libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut_ptr().cast() };
    let (socket, mut call) = (any_socket()?, libc::ifreq { ifr_name: name, ifr_ifru: data });
    // SAFETY: the name ends in a zero, and `words` has room for all that its command writes.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut call) } {
        0.. => Ok(words),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Makes a UDP socket send its datagrams without a checksum.
pub fn disable_udp_checksum(socket: &std::net::UdpSocket) -> io::Result<()> {
    let (on, len) = (1 as libc::c_int, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the kernel only reads `on`, and no more of it than its size.
    match unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_NO_CHECK,
            (&raw const on).cast(),
            len,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// What the kernel knows of the sending half of a TCP connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpState {
    /// The number of segments that were retransmitted.
    pub retransmits: u64,
    /// The congestion window.
    pub cwnd_bytes: u64,
    /// The window that the receiver has advertised. It is 0 before Linux 5.4.
    pub receiver_window_bytes: u64,
    /// The smoothed RTT.
    pub rtt_us: u64,
    /// The mean deviation of the RTT.
    pub rtt_variation_us: u64,
    /// The path MTU.
    pub path_mtu: u64,
}

/// Returns the state of `socket`, if it is a TCP connection.
pub fn tcp_state(socket: &impl AsRawFd) -> Option<TcpState> {
    // The C library's `tcp_info` ends before `tcpi_snd_wnd`, so the kernel's is read as 32-bit words.
    const SND_WND_OFFSET: usize = 228;
    let mut words = [0u32; SND_WND_OFFSET / 4 + 1];
    let (place, mut len) = (words.as_mut_ptr().cast(), size_of_val(&words) as libc::socklen_t);
    // SAFETY: the kernel writes no more than `len` bytes.
    let code = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, place, &raw mut len)
    };
    let at = |offset: usize| u64::from(words[offset / 4]);
    (code == 0).then(|| TcpState {
        retransmits: at(offset_of!(libc::tcp_info, tcpi_total_retrans)),
        cwnd_bytes: at(offset_of!(libc::tcp_info, tcpi_snd_cwnd))
            * at(offset_of!(libc::tcp_info, tcpi_snd_mss)),
        receiver_window_bytes: at(SND_WND_OFFSET),
        rtt_us: at(offset_of!(libc::tcp_info, tcpi_rtt)),
        rtt_variation_us: at(offset_of!(libc::tcp_info, tcpi_rttvar)),
        path_mtu: at(offset_of!(libc::tcp_info, tcpi_pmtu)),
    })
}
