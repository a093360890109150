//! The simulator. It jumps from one event of the dataplane's nodes to the next, so its results are exact and repeat.

mod guest;
mod partitions;
mod placement;
#[cfg(test)]
#[expect(dead_code, reason = "the dataplane's tests use the rest")]
#[path = "../../dataplane/src/testing.rs"]
mod testing;
#[cfg(test)]
mod tests;
mod worker;

use std::io;
use std::ops::{Deref, DerefMut};

use xorfabric_dataplane::{Daemon, Fabric, Label, Mechanisms, RunSpec};
use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::ethernet::{self, UNTAGGED_LEN};
use xorfabric_proto::wire::ip;
use xorfabric_proto::{HostId, Time};

pub use self::guest::{Guest, GuestSockets, INTERRUPT_LATENCY, NicSpec, Patience};
pub use self::partitions::{Partitions, Sharing};

/// A [`Fabric`] in virtual time, whose caller stands in for the hosts.
pub struct Simulation {
    fabric: Fabric<Partitions>,
    daemon: Option<Daemon>,
    /// The time up to which nodes may run ahead.
    lead: Time,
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
        Self::on_threads(tables, mechanisms, label, run, 1)
    }

    /// Returns a fabric like that of [`Self::new`], which runs on so many `threads` while it [may run
    /// ahead](Self::run_ahead_until). It can have no guests, captures or INT reports.
    pub fn on_threads(
        tables: &Tables,
        mechanisms: &Mechanisms,
        label: Label,
        run: &RunSpec,
        threads: usize,
    ) -> io::Result<Self> {
        let has_workloads = !run.workload_labels.is_empty();
        let shards = Partitions::new(tables, mechanisms, label, threads, has_workloads)?;
        let mut fabric = Fabric::new(tables, label, shards);
        fabric.start_run(Time::ZERO, run);
        Ok(Self { fabric, daemon: None, lead: Time::ZERO })
    }

    /// Keeps only the headers and the length of each packet of a flow, and of those that [`Self::send_at`] sends. Call
    /// it before any traffic, and only if no mechanism, host or observer reads payloads.
    pub fn omit_payloads(&mut self) {
        self.shards.omit_payloads();
    }

    /// Lets nodes run ahead of the clock up to `time`, which is much faster and changes no result. Until the clock has
    /// got there, the caller may only send packets, and add or recall the flows of workloads. Frames then reach
    /// different hosts in any order.
    pub fn run_ahead_until(&mut self, time: Time) {
        self.lead = time;
    }

    /// Lets `daemon` answer faults with new tables. Without a daemon, the first tables stay.
    pub fn with_daemon(self, daemon: Daemon) -> Self {
        Self { daemon: Some(daemon), ..self }
    }

    /// Lets the adapter `host` take an IP packet of `len` bytes from its host now. `write` fills the packet in.
    pub fn send(&mut self, host: HostId, len: usize, write: impl FnOnce(&mut [u8])) {
        self.send_at(Time::ZERO, host, [len; 2], write);
    }

    /// Does what [`Self::send`] does `at` a later time. `write` must keep to the first `written` bytes of the packet. If
    /// payloads are [omitted](Self::omit_payloads), the other bytes are not stored.
    #[inline]
    pub fn send_at(
        &mut self,
        at: Time,
        host: HostId,
        [len, written]: [usize; 2],
        write: impl FnOnce(&mut [u8]),
    ) {
        let (shard, io_port) = self.shards.io_port(host);
        shard.inject_one(at, io_port, [len, written].map(|len| UNTAGGED_LEN + len), |bytes| {
            write(&mut bytes[UNTAGGED_LEN..]);
            ethernet::emit_addresses(bytes, [0; 6], [0; 6]);
            ethernet::emit_untagged(bytes, ip::ether_type(&bytes[UNTAGGED_LEN..]));
        });
    }

    /// Runs until `time`, or until there are [flow events](Fabric::flow_events), and returns the time then. Calls
    /// `receive` with the time, the host and the bytes of each Ethernet frame that reaches a host.
    pub fn run_until(&mut self, time: Time, mut receive: impl FnMut(Time, HostId, &[u8])) -> Time {
        let mut receive = |now, host, frame: &[u8]| receive(now, HostId::new(host), frame);
        let mut time = time;
        loop {
            let faults_at = self.fault_deadline();
            let lead = self.lead.min(faults_at);
            let has_events = self.shards.step(time.min(faults_at), lead, &mut receive);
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
    pub fn is_empty(&mut self) -> bool {
        self.shards.is_empty()
    }

    /// Returns a time before which the fabric is sure not to be empty.
    pub fn busy_until(&self) -> Time {
        self.shards.busy_until()
    }

    /// Returns whether a frame was lost because the machine had no memory for it. No result is valid after that.
    pub fn is_out_of_memory(&self) -> bool {
        self.shards.is_out_of_memory()
    }

    /// Returns the virtual time.
    #[inline]
    pub fn now(&self) -> Time {
        self.shards.now()
    }

    /// Returns a time no later than the next event.
    pub fn next_event(&self) -> Time {
        self.shards.next_event().min(self.fault_deadline())
    }
}

impl Deref for Simulation {
    type Target = Fabric<Partitions>;

    fn deref(&self) -> &Self::Target {
        &self.fabric
    }
}

impl DerefMut for Simulation {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.fabric
    }
}
