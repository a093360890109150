//! One router, live on interfaces that exist already.

use std::io;

use serde::Serialize;
use xorfabric_proto::ip_table::IpTable;
use xorfabric_proto::wire::ethernet::{TAG_LEN, TAGGED_LEN};
use xorfabric_proto::wire::int::foreign;

use super::clock::Clock;
use super::io_port::{IoPort, PeerKind};
use super::poller::Poller;
use super::threads::Threads;
use crate::engine::feed::{Feed, Publisher};
use crate::engine::request::{Observer, Request};
use crate::engine::router_stats::RouterStats;
use crate::engine::shard::{POOL_BYTES, Shard};
use crate::pool::Pool;
use crate::port::{
    AnySocket, Backend, InPlaceSocket, NetDevice, PacketSocket, Socket, context, umem_pool,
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
#[derive(Clone, Copy, Debug, Default)]
pub struct Findings {
    /// Whether a frame has come whose sender left its TCP or UDP checksum unfinished.
    pub unfinished_checksums: bool,
    /// Whether busy polling runs the driver, which then needs no interrupts.
    pub polls_driver: bool,
}

/// A running router. Dropping it stops its thread and closes its sockets.
pub struct LiveRouter {
    threads: Threads,
    attachments: Vec<Attachment>,
}

impl LiveRouter {
    /// Starts forwarding by a verified `table` between `nics`, one for each port of the table. The router's thread is
    /// pinned to these `cores`, if any are given.
    pub fn start(
        table: &IpTable,
        backend: Backend,
        nics: &[NetDevice],
        cores: &[usize],
    ) -> io::Result<Self> {
        let max_frame = table.common.max_frame();
        let mut pool = match backend {
            Backend::AfXdp => umem_pool(nics, POOL_BYTES, max_frame)?,
            Backend::AfPacket => {
                Pool::new(POOL_BYTES / (HEADROOM + max_frame), HEADROOM, max_frame)?
            }
        };
        let mut open = |nic: &NetDevice, longest| match backend {
            Backend::AfXdp => {
                let socket = InPlaceSocket::open(nic, &mut pool, [max_frame, longest])?;
                let attachment = match (socket.is_zero_copy, socket.is_native) {
                    (true, _) => Attachment::ZeroCopy,
                    (_, true) => Attachment::Native,
                    _ => Attachment::Generic,
                };
                io::Result::Ok((socket.into(), attachment))
            }
            Backend::AfPacket => {
                Ok((PacketSocket::open_nic(nic, longest)?.into(), Attachment::Packet))
            }
        };
        let (mut io_ports, mut attachments) = (Vec::new(), Vec::new());
        for (nic, port) in nics.iter().zip(&table.ports) {
            let (socket, attachment) = open(nic, port.table.link.mtu + TAGGED_LEN)
                .map_err(|error| context(&nic.name, error))?;
            io_ports.push(IoPort::new(Socket(socket), PeerKind::Outside));
            attachments.push(attachment);
        }
        if io_ports.len() != table.ports.len() {
            return Err(io::Error::other("the interfaces do not match the ports in the table"));
        }

        let (shard, mut threads) = (Shard::standalone(table, pool), Threads::default());
        threads.add(cores, |doorbell| {
            let poller = Poller::new(shard, io_ports, Clock::start(), None, doorbell)?;
            Ok(poller.stand_alone(nics.iter().any(|nic| nic.busy_poll)))
        })?;
        Ok(Self { threads, attachments })
    }

    /// Returns how the sockets of each port are attached.
    pub fn attachments(&self) -> &[Attachment] {
        &self.attachments
    }

    /// Returns the findings of each port.
    pub fn findings(&self) -> io::Result<Vec<Findings>> {
        let of_one = |io_port: &IoPort| Findings {
            unfinished_checksums: io_port.saw_unfinished,
            polls_driver: matches!(&io_port.socket.0, AnySocket::InPlace(socket) if socket.polls_driver()),
        };
        self.threads.call_one(0, move |poller| poller.io_ports.iter().map(of_one).collect())
    }

    /// Returns a feed of telemetry reports. Each of the router's INT sinks reports one packet in `every`.
    pub fn report(&self, every: u32) -> io::Result<Feed<Vec<u8>>> {
        let (publisher, feed) = Publisher::new(true);
        self.threads.call_one(0, move |poller| {
            poller.serve(Request::Observe(Observer::Reports(every, publisher)))
        })?;
        Ok(feed)
    }

    /// Returns the router's current counters.
    pub fn stats(&self) -> io::Result<RouterStats> {
        self.threads.call_one(0, |poller| {
            let mut stats = RouterStats::of(&poller.shard);
            poller.add_kernel_drops(&mut stats.counters.drops);
            stats
        })
    }
}
