//! What a driver can do with XDP, as the `netdev` family of generic netlink tells from Linux 6.3 on.

use std::os::fd::OwnedFd;

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

// From linux/genetlink.h and linux/netdev.h.
const CONTROLLER: u16 = 0x10;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;
const GET_DEVICE: u8 = 1;
const DEVICE_INDEX: u16 = 1;
const DEVICE_XDP_FEATURES: u16 = 3;
const REDIRECT: u64 = 1 << 1;
const ZERO_COPY: u64 = 1 << 3;
/// The bytes of netlink's header and generic netlink's.
const HEADERS_LEN: usize = 20;

/// What a driver offers AF_XDP.
#[derive(Clone, Copy, Debug)]
pub struct XdpFeatures {
    /// Whether the driver itself runs a program that redirects.
    pub is_native: bool,
    /// Whether the driver reads and writes a socket's frames in place.
    pub has_zero_copy: bool,
}

impl XdpFeatures {
    /// Returns the features of the interface with this `index`, or `None` if the kernel does not tell.
    pub(crate) fn of(index: u32) -> Option<Self> {
        let socket = socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            Some(netlink::GENERIC),
        )
        .ok()?;
        let family = ask(&socket, (CONTROLLER, GET_FAMILY), (FAMILY_NAME, b"netdev\0"), FAMILY_ID)?;
        let device = (DEVICE_INDEX, &index.to_ne_bytes()[..]);
        let bits = u64::from_ne_bytes(ask(
            &socket,
            (u16::from_ne_bytes(family), GET_DEVICE),
            device,
            DEVICE_XDP_FEATURES,
        )?);
        Some(Self { is_native: bits & REDIRECT != 0, has_zero_copy: bits & ZERO_COPY != 0 })
    }
}

/// Sends a `command` with one attribute to a `family`, and returns the `wanted` attribute of the reply.
fn ask<const N: usize>(
    socket: &OwnedFd,
    (family, command): (u16, u8),
    (kind, value): (u16, &[u8]),
    wanted: u16,
) -> Option<[u8; N]> {
    let len = HEADERS_LEN + 4 + value.len().next_multiple_of(4);
    let flags = libc::NLM_F_REQUEST as u16;
    let header = [
        &(len as u32).to_ne_bytes()[..],
        &family.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &[command, 1, 0, 0],
    ];
    let mut request =
        [&header.concat()[..], &(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value]
            .concat();
    request.resize(len, 0);
    send(socket, &request, SendFlags::empty()).ok()?;

    let mut reply = [0; 4096];
    let (len, _) = recv(socket, &mut reply, RecvFlags::empty()).ok()?;
    // An error has another type.
    let mut rest = reply.get(HEADERS_LEN..len).filter(|_| reply[4..6] == family.to_ne_bytes())?;
    loop {
        let (&[a, b, c, d], value) = rest.split_first_chunk()?;
        if u16::from_ne_bytes([c, d]) == wanted {
            return value.first_chunk().copied();
        }
        rest = rest.get(usize::from(u16::from_ne_bytes([a, b])).max(4).next_multiple_of(4)..)?;
    }
}
