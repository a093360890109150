//! The simulator. It jumps from one event of the dataplane's nodes to the next, so its results are exact and repeat.

mod guest;
#[cfg(test)]
#[expect(dead_code, reason = "the dataplane's tests use the rest")]
#[path = "../../dataplane/src/testing.rs"]
mod testing;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::{Deref, DerefMut};

use xorfabric_dataplane::{Daemon, DropReason, Fabric, Label, Mechanisms, RunSpec, Shard};
use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::ethernet::{self, UNTAGGED_LEN};
use xorfabric_proto::wire::ip;
use xorfabric_proto::{HostId, Time};

pub use self::guest::{Guest, GuestSockets, INTERRUPT_LATENCY, NicSpec, Patience};

/// A [`Fabric`] in virtual time, whose caller stands in for the hosts.
pub struct Simulation {
    fabric: Fabric<Shard>,
    daemon: Option<Daemon>,
}

impl Simulation {
    /// Returns a fabric with these verified `tables`, at time zero of `run`. `label` labels each packet with its
    /// traffic.
    pub fn new(
        tables: &Tables,
        mechanisms: &Mechanisms,
        label: Label,
        run: &RunSpec,
    ) -> io::Result<Self> {
        let mut fabric =
            Fabric::new(tables, label, Shard::new(tables, mechanisms, None, &[], label)?);
        fabric.start_run(Time::ZERO, run);
        Ok(Self { fabric, daemon: None })
    }

    /// Lets `daemon` answer faults with new tables. Without a daemon, the first tables stay.
    pub fn with_daemon(self, daemon: Daemon) -> Self {
        Self { daemon: Some(daemon), ..self }
    }

    /// Lets the adapter `host` take an IP packet of `len` bytes from its host now. `write` fills the packet in.
    pub fn send(&mut self, host: HostId, len: usize, write: impl FnOnce(&mut [u8])) {
        self.shards.inject_one(host.index(), UNTAGGED_LEN + len, |bytes| {
            write(&mut bytes[UNTAGGED_LEN..]);
            ethernet::emit_addresses(bytes, [0; 6], [0; 6]);
            ethernet::emit_untagged(bytes, ip::ether_type(&bytes[UNTAGGED_LEN..]));
        });
    }

    /// Runs until `time`, or until there are [flow events](Fabric::flow_events), and returns the time then. Calls
    /// `receive` with the time, the host and the bytes of each Ethernet frame that reaches a host.
    pub fn run_until(&mut self, time: Time, mut receive: impl FnMut(Time, HostId, &[u8])) -> Time {
        let mut receive = |now, io_port, frame: &[u8]| receive(now, HostId::new(io_port), frame);
        let mut time = time;
        loop {
            let faults_at = self.fault_deadline();
            let has_events = self.shards.run_until(time.min(faults_at), &mut receive);
            let now = self.shards.now();
            if has_events {
                time = now;
            }
            if faults_at <= now || self.shards.has_link_change() {
                self.manage_faults();
            } else if now >= time {
                return now;
            }
        }
    }

    /// Does the fault manager's work. The daemon's reaction time is in the tables, so the daemon answers at once.
    #[cold]
    fn manage_faults(&mut self) {
        while let Some(report) = self.fabric.manage_faults() {
            let update = self.daemon.as_mut().and_then(|daemon| daemon(&report).ok());
            self.fabric.on_update(update);
        }
    }

    /// Returns whether the fabric has no unfinished flow, and holds no frame but hellos, pauses and credits.
    pub fn is_empty(&self) -> bool {
        self.shards.is_empty()
    }

    /// Returns whether a frame was lost because the machine had no memory for it. No result is valid after that.
    pub fn is_out_of_memory(&self) -> bool {
        self.shards.counters().drops[DropReason::Pool] > 0
    }

    /// Returns the virtual time.
    #[inline]
    pub fn now(&self) -> Time {
        self.shards.now()
    }

    /// Returns when the next event is due.
    pub fn next_event(&self) -> Time {
        self.shards.next_event().min(self.fault_deadline())
    }
}

impl Deref for Simulation {
    type Target = Fabric<Shard>;

    fn deref(&self) -> &Self::Target {
        &self.fabric
    }
}

impl DerefMut for Simulation {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.fabric
    }
}
