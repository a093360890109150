//! How the threads of a standalone router pass on what concerns them all: pauses, and what neighbours say of themselves.
//! Each such frame reaches only the thread that has its receive queue.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, SyncSender};

use xorfabric_proto::PortId;

use super::sleep::ring;
use crate::engine::shard::Shard;

/// The most frames that wait for one thread. Only a flood of them can be more, and the rest are then left out.
const MOST_WAITING: usize = 4096;

type Heard = (PortId, Vec<u8>);

/// One thread's connection to the others.
pub(super) struct Siblings {
    others: Vec<(SyncSender<Heard>, OwnedFd)>,
    inbox: Receiver<Heard>,
}

impl Siblings {
    /// Connects the threads that have these `doorbells`.
    pub(super) fn all(doorbells: &[OwnedFd]) -> io::Result<Vec<Self>> {
        let (senders, inboxes): (Vec<_>, Vec<_>) =
            doorbells.iter().map(|_| mpsc::sync_channel(MOST_WAITING)).unzip();
        let connect = |(own, inbox)| {
            let others = (0..doorbells.len()).filter(|&other| other != own);
            let others =
                others.map(|other| Ok((senders[other].clone(), doorbells[other].try_clone()?)));
            Ok(Self { others: others.collect::<io::Result<_>>()?, inbox })
        };
        inboxes.into_iter().enumerate().map(connect).collect()
    }

    /// Passes on what the router of `shard` has heard.
    #[inline]
    pub(super) fn tell(&self, shard: &mut Shard) {
        for heard in shard.ip_router_mut().into_iter().flat_map(|router| router.take_heard()) {
            for (sender, doorbell) in &self.others {
                if sender.try_send(heard.clone()).is_ok() {
                    ring(doorbell);
                }
            }
        }
    }

    /// Tells the router of `shard` what the others have heard.
    #[inline]
    pub(super) fn listen(&self, shard: &mut Shard) {
        for (port, frame) in self.inbox.try_iter().take(MOST_WAITING) {
            shard.with_ip_router(|router, env| router.overhear(env, port, &frame));
        }
    }
}
