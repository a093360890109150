//! The half of a guest's NIC that sends. It cuts long frames into packets, and passes those to the host's adapter as
//! that has room.
//!
//! The guest gets a frame's buffers back only when the frame has left the adapter. That is what holds its sockets back.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use xorfabric_proto::wire::ethernet::UNTAGGED_LEN;
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::offload::{Cut, Work};
use xorfabric_proto::{HostId, NodeId, Rate, Time, address};
use zerocopy::FromBytes;

use super::memory::Memory;
use super::ring::Ring;
use super::vhost::HEADER_LEN;
use crate::Simulation;

/// The shortest time after which the NIC looks again at what has left.
const SHORTEST_CHECK: Time = Time::nanos(500);

/// What chooses a packet's queue in the adapter: the node that it is for, and its class. A frame that is not IP has none.
type QueueKey = Option<(Option<NodeId>, u8)>;

/// A frame that the guest has sent.
struct Frame {
    head: u16,
    /// The virtio header, and then the frame.
    bytes: Vec<u8>,
    /// The number of its packets that the adapter has been given.
    passed: usize,
}

impl Frame {
    fn cut(&self) -> Option<Cut<'_>> {
        Cut::new(Work::read_from_prefix(&self.bytes).ok()?.0, self.bytes.get(HEADER_LEN..)?)
    }

    fn queue(&self) -> QueueKey {
        let packet = Packet::parse(self.bytes.get(HEADER_LEN + UNTAGGED_LEN..)?)?;
        Some((address::node_at(packet.destination()), packet.class()))
    }
}

/// The guest's frames for one queue of the adapter. A queue that is paused holds up no other, until its frames fill
/// the guest's ring.
#[derive(Default)]
struct Backlog {
    waiting: VecDeque<Frame>,
    /// The head of each frame that is in the adapter, with the value of `passed_bytes` after its last packet.
    passed: VecDeque<(u16, u64)>,
    /// The IP bytes that the adapter's queue has taken, from the guest and from the host's generated traffic.
    passed_bytes: u64,
}

pub(super) struct Transmitter {
    host: HostId,
    rate: Rate,
    packet_cost: Time,
    /// When the host has done the work for the frames so far.
    busy_until: Time,
    /// The frames that the NIC has yet to see, each with the time at which it does. A guest runs ahead of the fabric.
    announced: VecDeque<(Time, Frame)>,
    backlogs: BTreeMap<QueueKey, Backlog>,
    /// When the NIC next looks at what has left.
    pub(super) check_at: Time,
    /// The heads of the frames that have left, which the guest has yet to get back.
    pub(super) completed: Vec<u16>,
    spare: Vec<Vec<u8>>,
}

impl Transmitter {
    pub(super) fn new(host: HostId, rate: Rate, packet_cost: Time) -> Self {
        Self {
            host,
            rate,
            packet_cost,
            busy_until: Time::ZERO,
            announced: VecDeque::new(),
            backlogs: BTreeMap::new(),
            check_at: Time::NEVER,
            completed: Vec::new(),
            spare: Vec::new(),
        }
    }

    /// Returns when [`Self::poll`] has work.
    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.announced.front().map_or(self.check_at, |(at, _)| self.check_at.min(*at))
    }

    /// Takes the frames that the guest has put in its `ring` at `time`.
    pub(super) fn on_kick(
        &mut self,
        time: Time,
        ring: &mut Ring,
        memory: &Memory,
    ) -> io::Result<()> {
        for _ in 0..ring.offered(memory)? {
            let mut frame = Frame {
                head: ring.take(memory)?,
                bytes: self.spare.pop().unwrap_or_default(),
                passed: 0,
            };
            frame.bytes.clear();
            ring.gather(memory, frame.head, &mut frame.bytes)?;
            let packets = frame.cut().map_or(0, |cut| cut.lens().count());
            self.busy_until = self.busy_until.max(time) + self.packet_cost * packets as u64;
            self.announced.push_back((self.busy_until, frame));
        }
        Ok(())
    }

    /// Notes that the host's generated traffic is about to give the adapter a packet of `len` IP bytes.
    pub(super) fn on_generated(&mut self, fabric: &Simulation, to: HostId, class: u8, len: u64) {
        if let Some(backlog) = self.backlogs.get_mut(&Some((Some(to.into()), class))) {
            let (queued, limit) = fabric.shards.host_backlog(self.host, Some(to.into()), class);
            backlog.passed_bytes += if queued + len <= limit { len } else { 0 };
        }
    }

    /// Notes which frames have left the adapter, and gives it more. Returns the IP bytes that it was given. The `fabric`
    /// must have done all that is due.
    pub(super) fn poll(&mut self, fabric: &mut Simulation) -> u64 {
        let now = fabric.now();
        while let Some((_, frame)) = self.announced.pop_front_if(|(at, _)| *at <= now) {
            self.backlogs.entry(frame.queue()).or_default().waiting.push_back(frame);
        }
        // The adapter counts new packets only once the fabric has run, and two backlogs may share one of its queues.
        let mut uncounted = 0;
        self.check_at = Time::NEVER;
        self.backlogs.retain(|key, backlog| {
            let (mut queued, limit) = key.map_or((0, u64::MAX), |(to, class)| {
                fabric.shards.host_backlog(self.host, to, class)
            });
            backlog.passed_bytes = backlog.passed_bytes.max(queued);
            let left = backlog.passed_bytes - queued;
            while let Some((head, _)) = backlog.passed.pop_front_if(|(_, end)| *end <= left) {
                self.completed.push(head);
            }
            let (before, mut room) =
                (backlog.passed_bytes, limit.saturating_sub(queued + uncounted));
            while let Some(frame) = backlog.waiting.front_mut() {
                let (mut passed, mut is_whole) = (frame.passed, true);
                for (cut, len) in frame
                    .cut()
                    .iter()
                    .flat_map(|cut| cut.lens().map(move |len| (cut, len)))
                    .skip(passed)
                {
                    let ip_len = len.saturating_sub(UNTAGGED_LEN) as u64;
                    // The adapter drops a packet that could never fit, and counts that.
                    if ip_len > room && ip_len <= limit {
                        is_whole = false;
                        break;
                    }
                    let (shard, io_port) = fabric.shards.io_port(self.host);
                    shard.inject_one(Time::ZERO, io_port, [len; 2], |packet| {
                        cut.emit(passed, packet)
                    });
                    room = room.saturating_sub(ip_len);
                    backlog.passed_bytes += ip_len;
                    passed += 1;
                }
                frame.passed = passed;
                let Some(frame) = backlog.waiting.pop_front_if(|_| is_whole) else { break };
                backlog.passed.push_back((frame.head, backlog.passed_bytes));
                self.spare.push(frame.bytes);
            }
            queued += backlog.passed_bytes - before;
            uncounted += backlog.passed_bytes - before;
            let is_busy = !(backlog.passed.is_empty() && backlog.waiting.is_empty());
            if is_busy {
                // With half of the queue left, the link cannot run dry before the guest has sent more. With one frame
                // left, the check is when that has been sent.
                let bytes = if backlog.passed.len() + backlog.waiting.len() > 1 {
                    queued / 2
                } else {
                    queued
                };
                self.check_at =
                    self.check_at.min(now + self.rate.time_for(bytes).max(SHORTEST_CHECK));
            }
            is_busy
        });
        uncounted
    }
}
