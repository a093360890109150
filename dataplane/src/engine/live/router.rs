//! One router, live on interfaces that exist already.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use serde::Serialize;
use xorfabric_proto::ip_table::{IpTable, LinkState};
use xorfabric_proto::wire::ethernet::{TAG_LEN, TAGGED_LEN};
use xorfabric_proto::wire::int::foreign;

use super::clock::Clock;
use super::io_port::IoPort;
use super::poller::Poller;
use super::shared_port::SharedPort;
use super::siblings::Siblings;
use super::sleep::{cores_of, doorbell};
use super::threads::Threads;
use crate::engine::feed::{Feed, Publisher};
use crate::engine::request::{Observer, Request};
use crate::engine::router_stats::{RouterPart, RouterStats};
use crate::engine::shard::{POOL_BYTES, Shard};
use crate::pool::Pool;
use crate::port::{
    AnySocket, Backend, ControlSocket, InPlaceSocket, NetDevice, PacketGroup, Part, Socket,
    XdpProgram, context, umem_pool,
};

/// The bytes before a frame: room for a tag, and for INT's headers and a hop, or for the longest hop that another
/// source can ask for.
const HEADROOM: usize = TAG_LEN + foreign::LONGEST_HOP;

/// How a port's sockets are attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Attachment {
    /// AF_XDP, and the driver reads and writes our frames in place.
    ZeroCopy,
    /// AF_XDP in the driver, which copies.
    Native,
    /// AF_XDP behind the kernel's generic code, which on a NIC is slower.
    Generic,
    /// AF_PACKET.
    Packet,
}

/// Facts about a port that show only while the router runs.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// The port's IPv6 addresses that another node on its link has too. The router does not use them.
    pub duplicates: Vec<IpAddr>,
    /// Whether a frame has come whose sender left its TCP or UDP checksum unfinished.
    pub unfinished_checksums: bool,
    /// Whether busy polling runs the driver, which then needs no interrupts.
    pub polls_driver: bool,
}

/// A running router. Dropping it stops its threads and closes its sockets.
///
/// Each thread is a whole router for some of the receive queues of each port, and sends by a queue of its own. A flow
/// keeps to one receive queue, and so keeps its order. The threads share only what is in `SharedPort` and
/// `Siblings`.
pub struct LiveRouter {
    threads: Threads,
    attachments: Vec<Attachment>,
}

/// What all threads' sockets on one interface have in common.
enum Tap {
    Xdp(Arc<XdpProgram>),
    Packet(PacketGroup),
}

impl Tap {
    /// Opens the socket of one thread in its `pool`. `frames` has the longest frame of the pool, and that of the port.
    fn open(
        &mut self,
        nic: &NetDevice,
        part: Part,
        pool: &mut Pool,
        frames: [usize; 2],
    ) -> io::Result<(AnySocket, Attachment)> {
        match self {
            Self::Xdp(program) => {
                let socket = InPlaceSocket::open(nic, program, part, pool, frames[0])?;
                let attachment = match (socket.is_zero_copy, program.is_native) {
                    (true, _) => Attachment::ZeroCopy,
                    (_, true) => Attachment::Native,
                    _ => Attachment::Generic,
                };
                Ok((socket.into(), attachment))
            }
            Self::Packet(group) => {
                Ok((group.open(nic, part, frames[1])?.into(), Attachment::Packet))
            }
        }
    }
}

impl LiveRouter {
    /// Starts forwarding by a verified `table` between `nics`, one for each port of the table, on the table's number of
    /// threads. They take the `cores` in turn, or one thread takes any of them.
    pub fn start(
        table: &IpTable,
        backend: Backend,
        nics: &[NetDevice],
        cores: &[usize],
    ) -> io::Result<Self> {
        if nics.len() != table.ports.len() {
            return Err(io::Error::other("the interfaces do not match the ports in the table"));
        }
        let (max_frame, count) = (table.common.max_frame(), table.threads);
        let max_frame =
            nics.iter().map(|nic| nic.buffer_len(max_frame)).fold(max_frame, usize::max);
        let mut ports = Vec::new();
        for (nic, port) in nics.iter().zip(&table.ports) {
            let longest = port.table.link.mtu + TAGGED_LEN;
            let prepare = || {
                let tap = match backend {
                    // Generic XDP on a veth does not keep the sender's queues apart.
                    Backend::AfXdp => Tap::Xdp(
                        XdpProgram::attach(nic, longest, nic.is_veth && count == 1)?.into(),
                    ),
                    Backend::AfPacket => Tap::Packet(PacketGroup::default()),
                };
                let control = ControlSocket::open(&nic.name)?;
                let express = Box::new(move |frame: &[u8]| control.send(frame));
                let shared = SharedPort::new(
                    express,
                    table.common.pause_encoding,
                    port.table.link.rate,
                    count,
                );
                io::Result::Ok((tap, Arc::new(shared), longest))
            };
            ports.push(prepare().map_err(|error| context(&nic.name, error))?);
        }

        let (clock, mut threads, mut attachments) =
            (Clock::start(), Threads::default(), Vec::new());
        let doorbells = (0..count).map(|_| doorbell()).collect::<io::Result<Vec<_>>>()?;
        let mut pollers = Vec::new();
        for (thread, siblings) in Siblings::all(&doorbells)?.into_iter().enumerate() {
            let part = Part { thread, threads: count };
            let mut pool = match backend {
                Backend::AfXdp => umem_pool(nics, part, POOL_BYTES, max_frame)?,
                Backend::AfPacket => {
                    Pool::new(POOL_BYTES / (HEADROOM + max_frame), HEADROOM, max_frame)?
                }
            };
            let mut io_ports = Vec::new();
            attachments.clear();
            for (nic, (tap, shared, longest)) in nics.iter().zip(&mut ports) {
                let (socket, attachment) = tap
                    .open(nic, part, &mut pool, [max_frame, *longest])
                    .map_err(|error| context(&nic.name, error))?;
                io_ports.push(IoPort::standalone(Socket(socket), shared.clone(), thread));
                attachments.push(attachment);
            }
            let shard = Shard::standalone(table, thread, pool);
            let poller = Poller::new(shard, io_ports, clock.apart(), None, &doorbells[thread])?;
            pollers.push(poller.stand_alone(
                nics.iter().any(|nic| nic.busy_poll),
                Some(siblings).filter(|_| count > 1),
            ));
        }
        for (thread, (poller, doorbell)) in pollers.into_iter().zip(doorbells).enumerate() {
            threads.add(cores_of(cores, thread, count), doorbell, poller)?;
        }
        Ok(Self { threads, attachments })
    }

    /// Returns how the sockets of each port are attached.
    pub fn attachments(&self) -> &[Attachment] {
        &self.attachments
    }

    /// Tells the router the `state` that the interface of `port` now has.
    pub fn follow(&self, port: usize, state: LinkState) -> io::Result<()> {
        // The first thread tells the link, and the others must be ready for the answers by then.
        let tell = |thread| self.threads.call_one(thread, move |poller| poller.follow(port, state));
        (0..self.threads.len()).rev().try_for_each(tell)
    }

    /// Returns the findings of each port.
    pub fn findings(&self) -> io::Result<Vec<Findings>> {
        let all = self.threads.call_all(|poller| {
            let router = poller.shard.ip_router_mut().map(|router| &*router);
            let of_one = |(port, io_port): (usize, &IoPort)| Findings {
                unfinished_checksums: io_port.saw_unfinished,
                polls_driver: matches!(&io_port.socket.0, AnySocket::InPlace(socket) if socket.polls_driver()),
                duplicates: router.map_or(Vec::new(), |router| router.duplicates(port)),
            };
            poller.io_ports.iter().enumerate().map(of_one).collect::<Vec<_>>()
        })?;
        let of_port = |port: usize| Findings {
            unfinished_checksums: all.iter().any(|own| own[port].unfinished_checksums),
            polls_driver: all.iter().all(|own| own[port].polls_driver),
            duplicates: all[0][port].duplicates.clone(),
        };
        Ok((0..self.attachments.len()).map(of_port).collect())
    }

    /// Returns a feed of telemetry reports. Each of the router's INT sinks reports one packet in `every`.
    pub fn report(&self, every: u32) -> io::Result<Feed<Vec<u8>>> {
        let (publisher, feed) = Publisher::new(true);
        self.threads.call_all(move |poller| {
            poller.serve(Request::Observe(Observer::Reports(every, publisher)))
        })?;
        Ok(feed)
    }

    /// Returns the router's current counters.
    pub fn stats(&self) -> io::Result<RouterStats> {
        let parts = self.threads.call_all(|poller| {
            let mut part = RouterPart::of(&poller.shard);
            poller.add_kernel_drops(&mut part.counters.drops);
            part
        })?;
        Ok(RouterStats::of(parts))
    }
}
