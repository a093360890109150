//! The half of a guest's NIC that receives. It merges the packets of a TCP burst into one frame, as a NIC with LRO does.
//!
//! Only a TCP packet without PSH waits for others, so no message's end is delayed.

use std::collections::VecDeque;
use std::io;

use xorfabric_proto::Time;
use xorfabric_proto::wire::ethernet::UNTAGGED_LEN;
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::offload::{LONGEST_HEADERS, Merge, Work};
use zerocopy::IntoBytes;

use super::memory::Memory;
use super::ring::Ring;
use super::vhost::HEADER_LEN;

/// The time that an interrupt takes to reach a guest. A guest can run so far ahead of the fabric.
pub const INTERRUPT_LATENCY: Time = Time::nanos(500);
/// The longest that a TCP packet waits for the rest of its burst.
const LONGEST_MERGE: Time = Time::micros(8);
/// The most packets that wait in the NIC, which is the largest receive ring of common NICs.
const MOST_WAITING: usize = 8192;
/// The most packets that are searched for the next one of a TCP stream.
const MERGE_WINDOW: usize = 64;

struct Arrival {
    /// When the host has done the work for the packet.
    ready_at: Time,
    /// Whether the packet is TCP's, with more of its burst to come.
    may_wait: bool,
    flow: Option<u16>,
    /// The frame. It is empty once the guest has it.
    bytes: Vec<u8>,
}

impl Arrival {
    fn interrupt_at(&self) -> Time {
        self.ready_at + INTERRUPT_LATENCY + if self.may_wait { LONGEST_MERGE } else { Time::ZERO }
    }
}

pub(super) struct Receiver {
    packet_cost: Time,
    busy_until: Time,
    waiting: VecDeque<Arrival>,
    /// When the guest is next given packets.
    pub(super) interrupt_at: Time,
    /// The number of packets that found the NIC full.
    pub(super) dropped: u64,
    spare: Vec<Vec<u8>>,
}

impl Receiver {
    pub(super) fn new(packet_cost: Time) -> Self {
        Self {
            packet_cost,
            busy_until: Time::ZERO,
            waiting: VecDeque::new(),
            interrupt_at: Time::NEVER,
            dropped: 0,
            spare: Vec::new(),
        }
    }

    pub(super) fn on_frame(&mut self, now: Time, frame: &[u8]) {
        if self.waiting.len() >= MOST_WAITING {
            self.dropped += 1;
            return;
        }
        let mut bytes = self.spare.pop().unwrap_or_default();
        bytes.extend_from_slice(frame);
        self.busy_until = self.busy_until.max(now) + self.packet_cost;
        let arrival = Arrival {
            ready_at: self.busy_until,
            may_wait: Merge::new(frame).is_some(),
            flow: frame
                .get(UNTAGGED_LEN..)
                .and_then(Packet::parse)
                .map(|packet| packet.flow_hash()),
            bytes,
        };
        self.interrupt_at = self.interrupt_at.min(arrival.interrupt_at());
        self.waiting.push_back(arrival);
    }

    /// Notes that the guest has offered buffers at `time`, after it had run out of them.
    pub(super) fn on_kick(&mut self, time: Time) {
        if let Some(first) = self.waiting.front() {
            self.interrupt_at = self.interrupt_at.min(time.max(first.ready_at) + INTERRUPT_LATENCY);
        }
    }

    /// Puts the packets that are due into the guest's `ring`. Returns whether there were any.
    pub(super) fn deliver(
        &mut self,
        now: Time,
        ring: &mut Ring,
        memory: &Memory,
    ) -> io::Result<bool> {
        let all = self.waiting.make_contiguous();
        let ready = all.partition_point(|arrival| arrival.ready_at <= now);
        // The start of the next burst stays, to be merged with its rest.
        let due = all[..ready]
            .iter()
            .rposition(|arrival| !arrival.may_wait)
            .map_or(ready, |last| last + 1);
        let (mut done, mut members) = (0, Vec::new());
        while done < due
            && (all[done].bytes.is_empty() || give(&all[done..due], &mut members, ring, memory)?)
        {
            members.drain(..).for_each(|later| all[done + later].bytes.clear());
            done += 1;
        }
        self.spare.extend(self.waiting.drain(..done).map(|arrival| arrival.bytes));

        // A guest that has run out of buffers kicks when it has more.
        let is_starved = done < due;
        ring.ask_for_kicks(memory, is_starved)?;
        self.interrupt_at = Time::NEVER;
        for arrival in self.waiting.iter().filter(|_| !is_starved) {
            if arrival.ready_at >= self.interrupt_at {
                break;
            }
            self.interrupt_at =
                self.interrupt_at.min(arrival.interrupt_at().max(now + INTERRUPT_LATENCY));
        }
        Ok(done > 0)
    }
}

/// Gives the guest the first of these `arrivals`, merged with those that continue it, and lists them all in `members`.
/// Returns `false`, and lists none, if the ring lacks room.
fn give(
    arrivals: &[Arrival],
    members: &mut Vec<usize>,
    ring: &mut Ring,
    memory: &Memory,
) -> io::Result<bool> {
    let first = &arrivals[0];
    let (mut header, mut headers) = ([0; HEADER_LEN], [0; LONGEST_HEADERS]);
    let mut parts = vec![&first.bytes[..]];
    members.push(0);
    if let Some(mut merge) = Merge::new(&first.bytes) {
        let others = arrivals.iter().enumerate().skip(1).take(MERGE_WINDOW);
        for (index, next) in others.filter(|(_, next)| next.flow == first.flow) {
            let Some(payload) = merge.add(&next.bytes) else { break };
            parts.push(payload);
            members.push(index);
        }
        if parts.len() > 1 {
            let (work, len) = merge.emit(&mut headers);
            header[..size_of::<Work>()].copy_from_slice(work.as_bytes());
            parts.splice(..1, [&headers[..len], merge.first_payload()]);
        }
    }

    let (len, offered) =
        (HEADER_LEN + parts.iter().map(|part| part.len()).sum::<usize>(), ring.offered(memory)?);
    let (mut buffers, mut room) = (0, 0);
    while room < len {
        if buffers == offered {
            members.clear();
            return Ok(false);
        }
        room += ring.buffer(memory, ring.peek(memory, buffers)?)?.len;
        buffers += 1;
    }
    header[size_of::<Work>()..].copy_from_slice(&buffers.to_le_bytes());

    let (mut part, mut parts) = (&header[..], parts.into_iter());
    for _ in 0..buffers {
        let head = ring.take(memory)?;
        let (buffer, mut written) = (ring.buffer(memory, head)?, 0);
        while written < buffer.len {
            let (piece, rest) = part.split_at(part.len().min(buffer.len - written));
            memory.write(buffer.address.wrapping_add(written as u64), piece)?;
            written += piece.len();
            let Some(next) = Some(rest).filter(|rest| !rest.is_empty()).or_else(|| parts.next())
            else {
                break;
            };
            part = next;
        }
        ring.give_back(memory, head, written)?;
    }
    Ok(true)
}
