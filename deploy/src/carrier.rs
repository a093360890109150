//! Finds out when a veth between two routers loses its carrier, and when it has it back.
//!
//! A veth has its carrier while both its ends are up. The kernel announces that an end has gone down
//! at once, but the carrier itself up to a second later.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;

use futures_util::TryStreamExt;
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, bind, recv, socket_with};
use xorfabric_proto::NodeId;
use xorfabric_proto::faults::Links;

use crate::{Namespaces, during, netlink};

/// Watches the interfaces of all routers of a fabric.
pub struct Carriers {
    /// For each router, a socket that hears of its interfaces, and those that led to routers at first.
    routers: Vec<(NodeId, OwnedFd, BTreeSet<NodeId>)>,
    /// The ends that are down or gone: a router, and the one to which the interface leads.
    down: BTreeSet<[NodeId; 2]>,
}

impl Carriers {
    /// Starts to watch. All links must have their carrier.
    pub fn watch(namespaces: &Namespaces) -> io::Result<Self> {
        let nodes = namespaces.all.iter().map(|&(node, _)| (node, node));
        let jobs: Vec<_> = nodes.filter(|(node, _)| node.router().is_some()).collect();
        let routers = namespaces.run(&jobs, |&router| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
            bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32))?;
            Ok((router, socket, peers_that_are_up()?))
        });
        Ok(Self {
            routers: routers.map_err(during("watch the interfaces"))?,
            down: BTreeSet::new(),
        })
    }

    /// Waits until any interface may have changed.
    pub fn wait(&self) -> io::Result<()> {
        let mut sockets: Vec<_> =
            self.routers.iter().map(|r| PollFd::new(&r.1, PollFlags::IN)).collect();
        Ok(retry_on_intr(|| poll(&mut sockets, None)).map(drop)?)
    }

    /// The links that have no carrier now.
    pub fn lost(&mut self, namespaces: &Namespaces) -> io::Result<Links> {
        // What a message says may be out of date, and some may have been dropped.
        let has_news = |socket: &OwnedFd| {
            let read = || recv(socket, &mut [0; 1], RecvFlags::empty()).map(drop);
            std::iter::repeat_with(read)
                .take_while(|read| matches!(read, Ok(()) | Err(Errno::NOBUFS)))
                .count()
                > 0
        };
        for (router, _, peers) in self.routers.iter().filter(|router| has_news(&router.1)) {
            let up = namespaces.run(&[(*router, ())], |()| peers_that_are_up())?.remove(0);
            self.down.retain(|end| end[0] != *router);
            self.down.extend(peers.difference(&up).map(|&peer| [*router, peer]));
        }
        Ok(self.down.iter().map(|&ends| ends.into()).collect())
    }
}

/// The routers after which interfaces of the calling thread's namespace are named, if those are up.
fn peers_that_are_up() -> io::Result<BTreeSet<NodeId>> {
    let all: Vec<LinkMessage> =
        netlink::connected(async |handle| handle.link().get().execute().try_collect().await)?;
    let up = all.iter().filter(|link| link.header.flags.contains(LinkFlags::Up));
    let peers = up.flat_map(|link| &link.attributes).filter_map(|attribute| match attribute {
        LinkAttribute::IfName(name) => name.parse::<NodeId>().ok(),
        _ => None,
    });
    Ok(peers.filter(|peer| peer.router().is_some()).collect())
}
