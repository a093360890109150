//! The simulated engine: it jumps from one event to the next, so its results are exact and repeat.

use std::io;
use std::ops::Range;
use std::time::SystemTime;

use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::ethernet::{self, UNTAGGED_LEN};
use xorfabric_proto::wire::ip;
use xorfabric_proto::{HostId, NodeId, PortId, Time};

use super::crew::Hands;
use super::network::{Network, Output};
use super::steward::{Daemon, Steward};
use super::whole::Whole;
use super::{Capture, Census, Feed, FlowReport, History, Label, Snapshot, outlets};
use crate::counters::DropReason;
use crate::node::{FlowOrder, Note, Pick};

/// Notes and reports are sent in batches of at least so many.
const BATCH: usize = 1024;

/// A fabric in virtual time, whose caller plays the hosts.
pub struct Simulation {
    pub(super) network: Network,
    steward: Steward,
    /// When the steward has work.
    steward_at: Time,

    daemon: Option<Daemon>,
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
        let (mut network, mut steward) =
            (Network::new(tables, None, &[], label, labels)?, Steward::new(tables, Time::ZERO));
        network.env.window = window;
        network.env.pool.prefer_huge_pages();
        steward.start_script(Time::ZERO);
        Ok(Self { network, steward_at: steward.deadline(), steward, daemon: None })
    }

    /// Lets `daemon` answer faults with new tables. Without one, the first tables stay.
    pub fn with_daemon(self, daemon: Daemon) -> Self {
        Self { daemon: Some(daemon), ..self }
    }

    /// Lets the adapters send these flows, which must fit the tables. Call it once, before time passes.
    pub fn post(&mut self, orders: &[FlowOrder]) {
        self.network.post(orders, super::flows::flow_count(orders));
    }

    /// What has become of those so far.
    pub fn flows(&self) -> FlowReport {
        FlowReport::of(Whole(&[&self.network]))
    }

    /// Takes notes on the packets that `pick` chooses, until [`Self::close_feeds`].
    pub fn follow(&mut self, pick: &Pick) -> Feed<Note> {
        outlets::follow([&mut self.network].into_iter(), pick, false)
    }

    /// Likewise lets each INT sink make a telemetry report of one in `every` so many packets.
    pub fn report(&mut self, every: u32) -> Feed<Vec<u8>> {
        outlets::report([&mut self.network].into_iter(), every, false)
    }

    /// Sends the last of both.
    pub fn close_feeds(&mut self) {
        self.network.close_outlets();
    }

    /// Starts copying the frames that cross the link at a node's port, if it has one. Time zero is the Unix epoch.
    pub fn capture(&mut self, node: NodeId, port: PortId) -> Option<Capture> {
        let ends = [(node, port), Whole(&[&self.network]).port((node, port))?.peer];
        Some(Capture::start([&mut self.network].into_iter(), ends, SystemTime::UNIX_EPOCH))
    }

    /// Records so many intervals. Call it before time passes.
    pub fn keep_history(&mut self, interval: Time, count: usize) {
        self.network.keep_history(interval, count);
    }

    /// Those that are over.
    pub fn take_history(&mut self) -> History {
        History::take([&mut self.network].into_iter())
    }

    /// Lets `host` send an IP packet of `len` bytes now, which `write` fills in.
    pub fn send(&mut self, host: HostId, len: usize, write: impl FnOnce(&mut [u8])) {
        assert!(host.index() < self.network.common.host_count, "there is no host {host}");
        self.network.inject_one(host.index(), UNTAGGED_LEN + len, |bytes| {
            write(&mut bytes[UNTAGGED_LEN..]);
            ethernet::emit_addresses(bytes, [0; 6], [0; 6]);
            ethernet::emit_untagged(bytes, ip::ether_type(&bytes[UNTAGGED_LEN..]));
        });
    }

    /// Lets any `frame` arrive now at the port of a node.
    #[cfg(feature = "fuzzing")]
    pub fn intrude(&mut self, (node, port): (NodeId, PortId), frame: &[u8]) {
        let mut intake = self.network.intake(0);
        intake.copy(frame);
        if let Some(frames) = intake.finish() {
            self.network.with_node(node, |node, env| {
                crate::node::Logic::handle_frames(node, env, port, frames)
            });
        }
    }

    /// Runs until `time`, and shows `receive` each packet that reaches a host, with when and where.
    pub fn run_until(&mut self, time: Time, mut receive: impl FnMut(Time, HostId, &[u8])) {
        self.run_until_reply(time, |now, host, packet| {
            receive(now, host, packet);
            false
        });
    }

    /// The same, but it stops early once `receive` says that a host may want to reply. Gives the time then.
    pub fn run_until_reply(
        &mut self,
        mut time: Time,
        mut receive: impl FnMut(Time, HostId, &[u8]) -> bool,
    ) -> Time {
        loop {
            let mut stop = time.min(self.steward_at).min(self.network.chronicle.due);
            while let Some(Output { exit, mut frames }) = self.network.advance_to_news(stop) {
                let env = &mut self.network.env;
                while let Some(frame) = frames.pop(&env.pool) {
                    let packet = &env.pool.bytes(&frame)[UNTAGGED_LEN..];
                    if receive(env.now, HostId::new(exit), packet) {
                        (time, stop) = (env.now, env.now);
                    }
                    env.pool.free(frame);
                }
            }
            if self.network.chronicle.due <= self.network.env.now {
                self.network.turn_page();
            }
            self.network.publish(BATCH);
            if self.steward_at <= self.network.env.now || self.network.env.news_at != Time::NEVER {
                self.run_steward();
            } else if stop == time {
                return time;
            }
        }
    }

    #[cold]
    fn run_steward(&mut self) {
        let crew = &mut Hands(vec![&mut self.network]);
        while let Some(report) = self.steward.step(crew) {
            let answer = self.daemon.as_mut().and_then(|daemon| daemon(&report).ok());
            self.steward.handle_answer(crew, answer);
        }
        self.steward_at = self.steward.deadline();
    }

    /// Whether the fabric holds no frame, but for those that keep a link going.
    pub fn is_empty(&self) -> bool {
        self.network.is_empty()
    }

    /// Whether a frame was lost because the machine had no memory left for it. No result is valid after that.
    pub fn is_out_of_memory(&self) -> bool {
        self.network.env.counters.drops[DropReason::Pool] > 0
    }

    /// When the next thing happens.
    pub fn next_event(&self) -> Time {
        self.network.next_event().min(self.steward_at)
    }

    /// The counters as they are now.
    pub fn snapshot(&self) -> Snapshot {
        let whole = Whole(&[&self.network]);
        self.steward.complete(Snapshot::of(whole), &whole)
    }

    /// The packets that were refused, and those that are still inside.
    pub fn census(&self) -> Census {
        Census::of(Whole(&[&self.network]))
    }
}
