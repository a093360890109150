//! The simulated engine: it jumps from one event to the next, so its results are exact and repeat.

use std::io;
use std::ops::Range;

use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::ethernet::{self, UNTAGGED_LEN};
use xorfabric_proto::wire::ip;
use xorfabric_proto::{HostId, Time};

use super::network::{Network, Output, Whole};
use super::{Census, Label, Snapshot};

/// A fabric in virtual time, whose caller plays the hosts.
pub struct Simulation {
    pub(super) network: Network,
}

impl Simulation {
    /// A fabric with these verified tables, at time zero. `label` sorts packets into `labels`
    /// kinds for the [`Census`], and distributions cover `window`.
    pub fn new(
        tables: &Tables,
        label: Label,
        labels: usize,
        window: Range<Time>,
    ) -> io::Result<Self> {
        let mut network = Network::new(tables, None, &[], label, labels)?;
        network.env.window = window;
        Ok(Self { network })
    }

    /// Lets `host` send an IP packet of `len` bytes now, which `write` fills in.
    pub fn send(&mut self, host: HostId, len: usize, write: impl FnOnce(&mut [u8])) {
        assert!(host.index() < self.network.common.host_count, "there is no host {host}");
        self.network.inject_one(host.index(), UNTAGGED_LEN + len, |bytes| {
            write(&mut bytes[UNTAGGED_LEN..]);
            ethernet::emit_untagged(bytes, ip::ether_type(&bytes[UNTAGGED_LEN..]));
        });
    }

    /// Runs until `time`, and shows `receive` each packet that reaches a host, with when and where.
    pub fn run_until(&mut self, time: Time, mut receive: impl FnMut(Time, HostId, &[u8])) {
        while let Some(Output { exit, mut frames }) = self.network.advance(time) {
            let env = &mut self.network.env;
            while let Some(frame) = frames.pop(&env.pool) {
                receive(env.now, HostId::new(exit), &env.pool.bytes(&frame)[UNTAGGED_LEN..]);
                env.pool.free(frame);
            }
        }
    }

    /// Whether the fabric holds no frame.
    pub fn is_empty(&self) -> bool {
        self.network.env.pool.in_use() == 0
    }

    /// When the next thing happens.
    pub fn next_event(&self) -> Time {
        self.network.next_event()
    }

    /// The counters as they are now.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::of(Whole(&[&self.network]))
    }

    /// The packets that were refused, and those that are still inside.
    pub fn census(&self) -> Census {
        Census::of(Whole(&[&self.network]))
    }
}
