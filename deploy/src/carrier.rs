//! Finds out when a veth of a fabric loses its carrier, and when it has it back.
//!
//! A veth has its carrier while both its ends are up. The kernel announces that an end has gone down
//! at once, but the carrier itself up to a second later.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;

use futures_util::TryStreamExt;
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, bind, recv, socket_with};
use xorfabric_proto::NodeId;
use xorfabric_proto::faults::Links;
use xorfabric_proto::table::Tables;

use crate::{HOST_INTERFACE, Namespaces, during, netlink, router_interface};

/// Watches the interfaces of all nodes of a fabric.
pub struct Carriers {
    nodes: Vec<Watched>,
    /// The ends that are down or gone: a node, and the one to which its interface leads.
    down: BTreeSet<[NodeId; 2]>,
}

struct Watched {
    node: NodeId,
    /// The netlink socket that is notified of changes to the node's interfaces.
    socket: OwnedFd,
    /// The interfaces that the node had at first, each with the node to which it leads.
    interfaces: Vec<(String, NodeId)>,
    /// Whether the interfaces have yet to be read since the last notification.
    is_stale: bool,
}

impl Carriers {
    /// Starts to watch the fabric of these `tables`. All its links must have their carrier.
    pub fn watch(namespaces: &Namespaces, tables: &Tables) -> io::Result<Self> {
        let jobs: Vec<_> = tables.nodes().map(|(node, ports)| (node, (node, ports))).collect();
        let nodes = namespaces.run(&jobs, |&(node, ports)| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
            bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32))?;
            let name = |peer| {
                node.host().map_or_else(|| router_interface(peer), |_| HOST_INTERFACE.into())
            };
            let (named, up) =
                (ports.iter().map(|port| (name(port.peer), port.peer)), names_that_are_up()?);
            Ok(Watched {
                node,
                socket,
                interfaces: named.filter(|(name, _)| up.contains(name)).collect(),
                is_stale: false,
            })
        });
        Ok(Self { nodes: nodes.map_err(during("watch the interfaces"))?, down: BTreeSet::new() })
    }

    /// Waits until any interface may have changed, or until it is time to retry a node that could not be read.
    pub fn wait(&self) -> io::Result<()> {
        let mut sockets: Vec<_> =
            self.nodes.iter().map(|one| PollFd::new(&one.socket, PollFlags::IN)).collect();
        let retry =
            self.nodes.iter().any(|one| one.is_stale).then_some(Timespec { tv_sec: 1, tv_nsec: 0 });
        Ok(retry_on_intr(|| poll(&mut sockets, retry.as_ref())).map(drop)?)
    }

    /// Returns the links that have no carrier now.
    pub fn lost(&mut self, namespaces: &Namespaces) -> io::Result<Links> {
        // A notification may be out of date, and some may have been dropped, so their contents are ignored.
        let has_event = |socket: &OwnedFd| {
            let read = || recv(socket, &mut [0; 1], RecvFlags::empty()).map(drop);
            std::iter::repeat_with(read)
                .take_while(|read| matches!(read, Ok(()) | Err(Errno::NOBUFS)))
                .count()
                > 0
        };
        self.nodes.iter_mut().for_each(|one| one.is_stale |= has_event(&one.socket));
        for Watched { node, interfaces, is_stale, .. } in
            self.nodes.iter_mut().filter(|one| one.is_stale)
        {
            let up = namespaces.run(&[(*node, ())], |()| names_that_are_up())?.remove(0);
            let down = interfaces.iter().filter(|(name, _)| !up.contains(name));
            self.down.retain(|end| end[0] != *node);
            self.down.extend(down.map(|&(_, peer)| [*node, peer]));
            *is_stale = false;
        }
        Ok(self.down.iter().map(|&ends| ends.into()).collect())
    }
}

/// Returns the names of the interfaces that are up in the calling thread's namespace.
fn names_that_are_up() -> io::Result<BTreeSet<String>> {
    let all: Vec<LinkMessage> =
        netlink::connected(async |handle| handle.link().get().execute().try_collect().await)?;
    let up = all.into_iter().filter(|link| link.header.flags.contains(LinkFlags::Up));
    let names = up.flat_map(|link| link.attributes).filter_map(|attribute| match attribute {
        LinkAttribute::IfName(name) => Some(name),
        _ => None,
    });
    Ok(names.collect())
}
