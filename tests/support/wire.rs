//! Frames, and a socket that sends and receives them as they are.
#![expect(unsafe_code, reason = "packet sockets have no safe wrapper")]

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use pnet_packet::ipv4::{self, MutableIpv4Packet};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, netdevice, socket_with};

use crate::netns::Netns;

pub(crate) struct Wire(pub(crate) OwnedFd);

impl Wire {
    /// What it sends is seen by no other socket on `interface`. It receives only if it `listens`.
    pub(crate) fn open(netns: &Netns, interface: &str, listens: bool) -> Self {
        Self::bind(netns, interface, listens, true)
    }

    /// Opens a wire that only sends. It picks the interface's queue by each frame's flow, and not by the sending core.
    pub(crate) fn by_flow(netns: &Netns, interface: &str) -> Self {
        Self::bind(netns, interface, false, false)
    }

    fn bind(netns: &Netns, interface: &str, listens: bool, bypasses: bool) -> Self {
        let open =
            || socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None);
        let socket = netns.inside(open).unwrap();
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: if listens { (libc::ETH_P_ALL as u16).to_be() } else { 0 },
            sll_ifindex: netdevice::name_to_index(&socket, interface).unwrap() as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let (fd, on, len) =
            (socket.as_raw_fd(), libc::c_int::from(bypasses), size_of_val(&address) as _);
        // SAFETY: the kernel only reads these two, and no more of them than their sizes.
        let results = unsafe {
            let option = libc::PACKET_QDISC_BYPASS;
            let set = libc::setsockopt(fd, libc::SOL_PACKET, option, (&raw const on).cast(), 4);
            [set, libc::bind(fd, (&raw const address).cast(), len)]
        };
        assert_eq!(results, [0; 2], "{}", std::io::Error::last_os_error());
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 64 << 20).unwrap();
        Self(socket)
    }

    #[track_caller]
    pub(crate) fn send(&self, frame: &[u8]) {
        rustix::net::send(&self.0, frame, SendFlags::empty()).unwrap();
    }
}

/// A UDP datagram in a frame of `len` bytes, from 02:00:00:00:00:99.
#[derive(Clone, Copy)]
pub(crate) struct Udp {
    pub(crate) mac: [u8; 6],
    pub(crate) from: (Ipv4Addr, u16),
    pub(crate) to: Ipv4Addr,
    pub(crate) class: u8,
    pub(crate) ttl: u8,
    pub(crate) len: usize,
}

impl Udp {
    pub(crate) fn frame(&self) -> Vec<u8> {
        let mut frame = [&self.mac[..], &[2, 0, 0, 0, 0, 0x99, 8, 0]].concat();
        frame.resize(self.len, 0);
        let udp = [self.from.1, 9, self.len as u16 - 34].map(u16::to_be_bytes);
        frame[34..40].copy_from_slice(udp.as_flattened());
        let mut packet = MutableIpv4Packet::new(&mut frame[14..]).unwrap();
        packet.set_version(4);
        packet.set_header_length(5);
        packet.set_dscp(self.class << 3);
        packet.set_total_length(self.len as u16 - 14);
        packet.set_ttl(self.ttl);
        packet.set_next_level_protocol(pnet_packet::ip::IpNextHeaderProtocols::Udp);
        packet.set_source(self.from.0);
        packet.set_destination(self.to);
        packet.set_checksum(ipv4::checksum(&packet.to_immutable()));
        frame
    }
}
