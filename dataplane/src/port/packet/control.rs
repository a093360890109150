//! A packet socket that only sends, for frames that must not wait behind those of a port's other sockets.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::SendFlags;

use super::raw_socket;
use crate::port::{context, index_of, sys};

/// `TC_PRIO_INTERACTIVE`, the highest priority that needs no privilege.
const PRIORITY: libc::c_int = 6;

/// A socket for pauses. While it is open, its interface also receives all multicast, such as pauses and neighbour
/// solicitations.
pub(crate) struct ControlSocket(OwnedFd);

impl ControlSocket {
    pub(crate) fn open(interface: &str) -> io::Result<Self> {
        let (socket, index) = (raw_socket()?, index_of(interface)?);
        let request = libc::packet_mreq {
            mr_ifindex: index as i32,
            mr_type: libc::PACKET_MR_ALLMULTI as u16,
            mr_alen: 0,
            mr_address: [0; 8],
        };
        sys::set_option(&socket, sys::PACKET_ADD_MEMBERSHIP, &request)
            .map_err(|error| context("cannot receive multicast", error))?;
        sys::set_option(&socket, sys::PRIORITY, &PRIORITY)?;
        sys::bind_packet(&socket, index, 0).map_err(|error| context("cannot bind", error))?;
        Ok(Self(socket))
    }

    /// Sends `frame` at once, and returns whether the interface took it.
    pub(crate) fn send(&self, frame: &[u8]) -> bool {
        rustix::net::send(&self.0, frame, SendFlags::DONTWAIT).is_ok()
    }
}
