//! The hosts' UDP sockets in a live run.

use std::collections::BTreeSet;
use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::OwnedFd;

use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use rustix::net::sockopt;
use xorfabric_deploy::Namespaces;
use xorfabric_proto::wire::udp::Datagram;
use xorfabric_proto::{HostId, NodeId, Time};

use crate::probe::{self, Probe};
use crate::scenario::Stream;

/// The bytes of a receiving socket's buffer: half a second of full-size packets at 100 Mbit/s. Memory is used only as
/// the buffer fills.
const RECEIVE_BUFFER: usize = 8 << 20;
/// The most packets that are read from one socket before the senders get a turn.
const READ_BATCH: usize = 64;

/// One stream's socket on one host.
type Place = (usize, HostId);

pub(crate) struct Sockets {
    senders: FxHashMap<Place, UdpSocket>,
    receivers: Vec<(Place, UdpSocket)>,
    sizes: Vec<usize>,
    epoll: OwnedFd,
    buffer: Vec<u8>,
}

fn bind(address: SocketAddrV4, class: u8) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind(address)?;
    socket.set_nonblocking(true)?;
    sockopt::set_ip_tos(&socket, class << 5)?;
    xorfabric_deploy::disable_udp_checksum(&socket)?;
    Ok(socket)
}

impl Sockets {
    pub(crate) fn open(streams: &[Stream], namespaces: &Namespaces) -> io::Result<Self> {
        let (mut sending, mut receiving) = (Vec::new(), BTreeSet::new());
        for (index, stream) in streams.iter().enumerate().filter(|(_, stream)| stream.is_packets())
        {
            for sender in &stream.senders {
                sending.push((NodeId::from(sender.host), (index, sender.host)));
                let targets = (0..sender.target_count()).map(|target| sender.target(target));
                receiving.extend(targets.map(|host| (index, host)));
            }
        }
        sending.retain(|(node, _)| namespaces.has(*node));
        receiving.retain(|(_, host)| namespaces.has(*host));
        let receiving: Vec<_> = receiving.into_iter().map(|p| (NodeId::from(p.1), p)).collect();

        let senders = namespaces.run(&sending, |&(stream, host)| {
            let class = streams[stream].class.unwrap_or(0);
            Ok(((stream, host), bind(probe::source(stream, host), class)?))
        })?;
        let receivers = namespaces.run(&receiving, |&(stream, host)| {
            let socket = bind(probe::destination(stream, host), 0)?;
            // Only the machine's own root may go past `net.core.rmem_max`.
            sockopt::set_socket_recv_buffer_size_force(&socket, RECEIVE_BUFFER)
                .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER))?;
            Ok(((stream, host), socket))
        })?;

        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for (index, (_, socket)) in (0..).zip(&receivers) {
            epoll::add(&epoll, socket, epoll::EventData::new_u64(index), epoll::EventFlags::IN)?;
        }
        let sizes = streams.iter().map(|stream| stream.size).collect();
        Ok(Self {
            senders: senders.into_iter().collect(),
            receivers,
            sizes,
            epoll,
            buffer: vec![0; 1 << 16],
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.receivers.is_empty()
    }

    /// Sends a packet now. Returns false if the host's kernel did not take it.
    pub(crate) fn send(&mut self, probe: &Probe) -> bool {
        let payload = &mut self.buffer[..self.sizes[probe.stream] - Datagram::LEN];
        probe.emit_payload(payload);
        let socket = &self.senders[&(probe.stream, probe.from)];
        socket.send_to(payload, probe::destination(probe.stream, probe.to)).is_ok()
    }

    /// Calls `take` with the stream, the source address, the receiving host and the payload of each packet that has
    /// arrived. Returns the number of packets.
    pub(crate) fn receive(
        &mut self,
        mut take: impl FnMut(usize, Ipv4Addr, HostId, &[u8]),
    ) -> usize {
        let mut events = [MaybeUninit::uninit(); 64];
        let ready = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()));
        let mut count = 0;
        for event in ready.map_or(&[][..], |(ready, _)| ready) {
            let ((stream, host), socket) = &self.receivers[{ event.data }.u64() as usize];
            for _ in 0..READ_BATCH {
                let Ok((len, source)) = socket.recv_from(&mut self.buffer) else { break };
                if let IpAddr::V4(source) = source.ip() {
                    take(*stream, source, *host, &self.buffer[..len]);
                }
                count += 1;
            }
        }
        count
    }

    /// Sleeps until a packet arrives, or for `time`, which is under a second.
    pub(crate) fn wait(&self, time: Time) {
        let timeout = Timespec { tv_sec: 0, tv_nsec: time.as_nanos() as _ };
        // A signal only ends the sleep early.
        let _ = rustix::event::poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&timeout));
    }
}
