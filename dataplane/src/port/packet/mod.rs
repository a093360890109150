//! AF_PACKET: a TPACKET_V2 ring for receiving, as in the kernel's `packet_mmap` document, and
//! `sendmmsg` straight from the pool.
//!
//! V3 would hold frames back until its block timer fires. A ring for sending would stall for good at
//! one frame that the interface drops, and a veth's peer copies each of its frames to a new page.

mod carrier;
mod control;
mod outbox;
mod ring;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, socket_with};
use xorfabric_proto::wire::ethernet::ADDRESSES_LEN;
use xorfabric_proto::wire::offload::{Cut, Work};
use zerocopy::FromBytes;

use self::carrier::Carrier;
pub(crate) use self::control::ControlSocket;
use self::outbox::Outbox;
use self::ring::{Received, Ring};
use super::{
    BATCH, Dropped, Flushed, Intake, NetDevice, Part, Rings, advise, bpf, context, index_of, sys,
};
use crate::counters::DropReason;
use crate::pool::{Frame, Pool};

/// The length in bytes of the longest frame that a host with offloads sends, with its [`Work`] and a margin.
const LONGEST_OFFLOADED: usize = (1 << 16) + 128;
/// The bytes of socket buffer for offloaded frames: more than the largest window of a default TCP.
const OFFLOADED_BUFFER: libc::c_int = 16 << 20;

pub(crate) struct PacketSocket {
    /// The receive ring. It is declared first, so that it is unmapped before the socket closes.
    ring: Ring,
    socket: OwnedFd,
    outbox: Outbox,
    /// With offloads, room for a frame that is too long for the ring.
    long_frame: Option<Box<[u8]>>,
    overflowed: u64,
    full_batches: u16,
    /// The check of the interface's carrier. It is `None` on the engine's own links, whose carrier changes the engine
    /// is told of.
    carrier: Option<Carrier>,
    _shield: Option<bpf::Shield>,
}

fn raw_socket() -> io::Result<OwnedFd> {
    // With no protocol, the socket receives nothing until it is bound to one interface.
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)
        .map_err(|error| context("cannot open an AF_PACKET socket", error))
}

pub(super) fn check() -> io::Result<()> {
    raw_socket().map(drop)
}

/// The sockets on one NIC, among which the kernel deals out its flows. It has their group's id once the first is open.
#[derive(Default)]
pub(crate) struct PacketGroup(Option<u16>);

impl PacketGroup {
    /// Opens the socket of one thread. A packet socket only gets a copy of each frame, so where possible the first also
    /// keeps the original from the kernel's IP stack, as XDP does.
    pub(crate) fn open(
        &mut self,
        nic: &NetDevice,
        part: Part,
        max_frame: usize,
    ) -> io::Result<PacketSocket> {
        let mut socket = PacketSocket::open(&nic.name, max_frame, nic.ring)?;
        socket.carrier = Some(Carrier::new(&nic.name));
        if part.thread == 0 {
            socket._shield = bpf::Shield::attach(index_of(&nic.name)?).ok();
        }
        if part.threads > 1 {
            let id = self.0.map_or(libc::PACKET_FANOUT_FLAG_UNIQUEID << 16, u32::from);
            sys::set_option(
                &socket.socket,
                sys::PACKET_FANOUT,
                &(libc::PACKET_FANOUT_HASH << 16 | id),
            )
            .map_err(|error| context("cannot share the interface among threads", error))?;
            self.0 = Some(sys::fanout_id(&socket.socket));
        }
        Ok(socket)
    }
}

impl PacketSocket {
    pub(super) fn open(interface: &str, max_frame: usize, slots: usize) -> io::Result<Self> {
        Self::bind(raw_socket()?, interface, max_frame, slots, false)
    }

    /// Opens a socket toward a host with offloads. A frame that is too long for the ring leaves its start there, and
    /// waits whole in the socket's own queue. So the order is kept, and a TCP ACK takes no slot of 64 kB.
    pub(super) fn open_offloading(
        interface: &str,
        max_frame: usize,
        slots: usize,
    ) -> io::Result<Self> {
        let socket = raw_socket()?;
        for option in [sys::PACKET_VNET_HDR, sys::PACKET_COPY_THRESH] {
            sys::set_option(&socket, option, &1)
                .map_err(|error| context("cannot take over the host's offloads", error))?;
        }
        // Only root may exceed `net.core.rmem_max`.
        sys::set_option(&socket, sys::RCVBUFFORCE, &OFFLOADED_BUFFER)
            .or_else(|_| sys::set_option(&socket, sys::RCVBUF, &OFFLOADED_BUFFER))?;
        Self::bind(socket, interface, max_frame, slots, true)
    }

    fn bind(
        socket: OwnedFd,
        interface: &str,
        max_frame: usize,
        slots: usize,
        offloads: bool,
    ) -> io::Result<Self> {
        let ring = Ring::map(&socket, max_frame, slots).map_err(|error| {
            advise(context("cannot set up the AF_PACKET ring", error), "free some memory")
        })?;
        sys::bind_packet(&socket, index_of(interface)?, libc::ETH_P_ALL)
            .map_err(|error| context("cannot bind", error))?;
        Ok(Self {
            ring,
            socket,
            outbox: Outbox::new(offloads),
            long_frame: offloads.then(|| vec![0; LONGEST_OFFLOADED].into()),
            overflowed: 0,
            full_batches: 0,
            carrier: None,
            _shield: None,
        })
    }
}

/// Does the offloaded `work` that a host has left on `frame`, and passes the packets to `intake`. Returns the number of
/// packets.
#[inline]
fn take_cut(intake: &mut Intake, work: Work, frame: &[u8]) -> usize {
    let Some(cut) = Cut::new(work, frame) else {
        intake.count_drop(DropReason::Malformed);
        return 1;
    };
    let packets = cut.lens().enumerate();
    packets.map(|(index, len)| intake.write(len, |bytes| cut.emit(index, bytes))).count().max(1)
}

impl Rings for PacketSocket {
    #[inline]
    fn receive(&mut self, intake: &mut Intake) -> usize {
        let mut count = 0;
        while count < BATCH
            && let Some(Received { before, frame, is_whole, is_outgoing, is_queued, tag }) =
                self.ring.peek()
        {
            let mut packets = 1;
            // A host's priority tag has no VLAN, and says nothing that its adapter needs.
            let is_in_vlan = tag.is_some_and(|[.., high, low]| high & 0x0f != 0 || low != 0);
            match &mut self.long_frame {
                _ if is_outgoing => {}
                Some(buffer) if is_queued => {
                    let mut recv =
                        || rustix::net::recv(&self.socket, &mut buffer[..], RecvFlags::DONTWAIT);
                    // An interface that has been down leaves that error once, in place of a frame.
                    let read = recv()
                        .or_else(|error| if error == Errno::NETDOWN { recv() } else { Err(error) });
                    match read.ok().and_then(|(len, _)| Work::read_from_prefix(&buffer[..len]).ok())
                    {
                        Some(_) if is_in_vlan => intake.count_drop(DropReason::Unsupported),
                        Some((work, frame)) => packets = take_cut(intake, work, frame),
                        None => self.overflowed += 1,
                    }
                }
                Some(_) if !is_whole => self.overflowed += 1,
                Some(_) if !is_in_vlan => {
                    let work = Work::read_from_suffix(before).map(|(_, work)| work);
                    packets = take_cut(intake, work.unwrap_or_default(), frame);
                }
                _ if !is_whole => intake.count_drop(DropReason::Mtu),
                _ => match tag.zip(frame.split_at_checked(ADDRESSES_LEN)) {
                    Some((tag, (addresses, rest))) => intake.gather(&[addresses, &tag, rest]),
                    None => intake.copy(frame),
                },
            }
            self.ring.release();
            count += packets;
            // A long frame travels as one burst, so that it can be merged whole. More may wait.
            if packets > BATCH / 2 {
                return count.max(BATCH);
            }
        }
        // The kernel counts drops in 32 bits, so read the count before it wraps. Only a ring that yields full batches
        // has any drops.
        if count >= BATCH {
            self.full_batches = self.full_batches.wrapping_add(1);
            if self.full_batches.is_multiple_of(4096) {
                self.dropped();
            }
        }
        count
    }

    #[inline]
    fn send(&mut self, _: &mut Pool, frame: Frame) -> Result<(), Frame> {
        self.outbox.push(frame, false)
    }

    fn send_urgent(&mut self, _: &mut Pool, frame: Frame) -> Result<(), Frame> {
        self.outbox.push(frame, true)
    }

    #[inline]
    fn flush(&mut self, pool: &mut Pool) -> Flushed {
        let is_lost = |carrier: &mut Carrier| !carrier.is_there(&self.socket);
        match !self.outbox.is_empty() && self.carrier.as_mut().is_some_and(is_lost) {
            true => self.outbox.refuse_all(pool),
            false => self.outbox.flush(&self.socket, pool),
        }
    }

    fn has_unsent(&self) -> bool {
        !self.outbox.is_empty()
    }

    fn dropped(&mut self) -> Dropped {
        self.overflowed += u64::from(sys::take_packet_drops(&self.socket));
        Dropped { overflowed: self.overflowed, refused: self.outbox.refused }
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.socket.as_fd()]
    }
}
