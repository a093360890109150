//! A standalone router with no sockets and in virtual time, for our own tests and benchmarks. It is no part of the
//! crate's interface.

use std::io;

use xorfabric_proto::ip_table::{IpTable, LinkState};
use xorfabric_proto::{PortId, Time};

use super::router_stats::{RouterPart, RouterStats};
use super::shard::{POOL_BYTES, Shard};
use super::wires::Output;
use crate::port::{Part, umem_pool};

/// A standalone router and its queue of events.
pub struct RouterHarness {
    shard: Shard,
}

impl RouterHarness {
    /// Returns a router for `table`. Its frames are laid out as under AF_XDP, which is the harder case for the caches.
    pub fn new(table: &IpTable) -> io::Result<Self> {
        let pool = umem_pool(&[], Part::WHOLE, POOL_BYTES, table.common.max_frame())?;
        Ok(Self { shard: Shard::standalone(table, 0, pool) })
    }

    /// Lets `frames` arrive together at `port`, now.
    pub fn send<'a>(&mut self, port: usize, frames: impl IntoIterator<Item = &'a [u8]>) {
        let mut intake = self.shard.intake(port);
        frames.into_iter().for_each(|frame| intake.copy(frame));
        if let Some(frames) = intake.finish() {
            self.shard.inject(Time::ZERO, port, frames);
        }
    }

    /// Runs for a `span` of time, and calls `seen` with the time, the port and the bytes of each frame that leaves.
    pub fn run_for(&mut self, span: Time, mut seen: impl FnMut(Time, usize, &[u8])) {
        let end = self.shard.env.now + span;
        while let Some(Output { io_port, mut frames }) = self.shard.advance(end) {
            let env = &mut self.shard.env;
            while let Some(frame) = frames.pop(&env.pool) {
                seen(env.now, io_port, env.pool.bytes(&frame));
                env.pool.free(frame);
            }
        }
    }

    /// Keeps a port's packets in their queues, as a full ring does, or lets them go.
    pub fn set_stalled(&mut self, port: usize, is_stalled: bool) {
        self.shard.hold(port, if is_stalled { Time::NEVER } else { Time::ZERO });
    }

    /// Tells the router the `state` that the interface of `port` now has.
    pub fn follow(&mut self, port: usize, state: LinkState) {
        self.shard.with_ip_router(|router, env| router.follow(env, PortId::new(port), state));
    }

    /// Returns the number of the pool's frames that are in use.
    pub fn frames_in_use(&self) -> usize {
        self.shard.env.pool.in_use()
    }

    /// Returns the router's current counters.
    pub fn stats(&self) -> RouterStats {
        RouterStats::of(vec![RouterPart::of(&self.shard)])
    }
}
