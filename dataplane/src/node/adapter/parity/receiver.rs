//! The destination's part of parity: passes each packet on once, and restores a missing one as soon as it can.
//!
//! The receiver keeps no packet. It XORs all pieces of a segment as they come, which leaves the missing packet once
//! all other pieces are in. It has no timer, since a packet that is only late is restored just like a lost one.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use xorfabric_proto::HostId;
use xorfabric_proto::overlay::MAX_DISJOINT;
use xorfabric_proto::table;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::{self, Marks, Packet};
use xorfabric_proto::wire::parity::{self, Kind, Shim};

use super::{DropReason, Env, Frame, Peer, add};
use crate::node::{remove_shim, tag_packet};

/// The most unfinished segments of one source that are kept. The oldest is given up first.
const MOST_OPEN: usize = 4096;
/// The most missing packets of one source that are remembered. An older one would be taken for a duplicate.
const MOST_MISSING: u64 = 1 << 17;
/// A path is silent if this many pieces for each path have come since its last.
const SILENT_AFTER: u64 = 3;
/// Reports are this many pieces for each path apart.
const REPORT_EVERY: u64 = 16;

/// The pieces of one segment that have come.
#[derive(Default)]
struct Segment {
    sum: Vec<u8>,
    /// A bit for each packet in the sum.
    seen: u32,
    /// Once the parity is in the sum: the segment's packets, the routers that it passed, and whether any marked it.
    parity: Option<(u8, u8, bool)>,
}

#[derive(Default)]
struct Source {
    /// The sequence number after the highest that is known to have been sent. It is unwrapped to 64 bits, and `None`
    /// before the first piece.
    next: Option<u64>,
    missing: BTreeSet<u64>,
    /// The segments that may yet have a packet to restore, by the sequence number of their first.
    open: BTreeMap<u64, Segment>,
    /// The pieces so far, that count at each path's latest piece, and that count when the next report may go.
    pieces: u64,
    heard: [u64; MAX_DISJOINT],
    report_at: u64,
}

impl Source {
    fn unwrap(&self, sequence: u32) -> u64 {
        let next = self.next.unwrap_or(1 << 32);
        next.wrapping_add_signed((sequence.wrapping_sub(next as u32) as i32).into())
    }

    /// Notes that all packets before `end` have been sent.
    fn expect(&mut self, end: u64) {
        let next = self.next.unwrap_or(0);
        if end > next {
            // A sender starts at 0, unless it is this adapter that has restarted.
            let first = if self.next.is_none() && end >> 32 > 0 { 1 << 32 } else { next };
            self.missing.extend(first.max(end.saturating_sub(MOST_MISSING))..end);
            self.next = Some(end);
        }
        while self.missing.len() as u64 > MOST_MISSING {
            self.missing.pop_first();
        }
    }

    /// Returns whether the segment that starts with the packet `first` lacks nothing. Only its parity says how long it
    /// is. But if the packet after those in the sum has come, that one is of the next segment.
    fn is_whole(&self, first: u64, segment: &Segment) -> bool {
        let after = first + u64::from(segment.seen.trailing_ones());
        segment.parity.is_some_and(|(count, ..)| after >= first + u64::from(count))
            || Some(after) < self.next && !self.missing.contains(&after)
    }
}

#[derive(Default)]
pub(super) struct Receiver {
    sources: FxHashMap<Peer, Source>,
    spare: Vec<Vec<u8>>,
}

impl Receiver {
    /// Notes a piece on `path`, which is one of so many `paths`. Returns a silent path, if that is to be reported now.
    pub(super) fn hear(&mut self, peer: Peer, path: u8, paths: u8) -> Option<u8> {
        let (source, count) = (self.sources.entry(peer).or_default(), u64::from(paths));
        source.pieces += 1;
        source.heard[usize::from(path)] = source.pieces;
        if source.pieces < source.report_at {
            return None;
        }
        let (silent, heard) = (0..paths).zip(source.heard).min_by_key(|&(_, heard)| heard)?;
        let is_silent = source.pieces - heard > SILENT_AFTER * count;
        source.report_at = source.pieces + count * if is_silent { REPORT_EVERY } else { 1 };
        is_silent.then_some(silent)
    }

    pub(super) fn has(&self, peer: Peer, sequence: u32) -> bool {
        self.sources.get(&peer).is_some_and(|source| {
            let sequence = source.unwrap(sequence);
            Some(sequence) < source.next && !source.missing.contains(&sequence)
        })
    }

    pub(super) fn forget(&mut self, hosts: impl Fn(HostId) -> bool) {
        self.sources.retain(|peer, _| !hosts(peer.0));
    }

    /// Handles a piece without padding. Returns its packet unless that has come before, and any that is now restored.
    pub(super) fn receive(
        &mut self,
        env: &mut Env,
        settings: table::Parity,
        peer: Peer,
        shim: Shim,
        frame: Frame,
    ) -> [Option<Frame>; 2] {
        let source = self.sources.entry(peer).or_default();
        let (sequence, index) = (source.unwrap(shim.sequence), u64::from(shim.index));
        let is_parity = shim.kind == Kind::Parity;
        let (first, end) = if is_parity {
            (sequence, sequence + index)
        } else {
            (sequence.saturating_sub(index), sequence + 1)
        };
        source.expect(end);
        let is_news = match shim.kind {
            Kind::Parity => source.missing.range(first..end).next().is_some(),
            _ => source.missing.remove(&sequence),
        };
        if !is_news && shim.kind == Kind::Data {
            env.discard(frame, DropReason::Duplicate);
            return [None, None];
        }

        let (mut packet, mut restored) = (None, None);
        if !is_news {
            env.pool.free(frame);
            self.spare.extend(source.open.remove(&first).map(|segment| segment.sum));
        } else if shim.kind == Kind::Copy || settings.is_duplicate {
            env.counters.repaired_packets += u64::from(shim.kind == Kind::Copy);
            remove_shim(&mut env.pool, &frame, parity::remove);
            packet = Some(frame);
        } else {
            let segment = source.open.entry(first).or_insert_with(|| {
                let mut sum = self.spare.pop().unwrap_or_default();
                sum.clear();
                Segment { sum, ..Segment::default() }
            });
            packet = segment.add(env, shim, frame);
            if let Some((index, frame)) = segment.restore(env, peer) {
                match source.missing.remove(&(first + index)) {
                    true => restored = Some(frame),
                    false => env.pool.free(frame),
                }
                env.counters.repaired_packets += u64::from(restored.is_some());
            }
        }

        // This piece may also have shown where the segment before its own ends.
        let earlier = source.open.range(..first).next_back().map(|(&first, _)| first);
        for first in [first].into_iter().chain(earlier) {
            if source.open.get(&first).is_some_and(|segment| source.is_whole(first, segment)) {
                self.spare.extend(source.open.remove(&first).map(|segment| segment.sum));
            }
        }
        if source.open.len() > MOST_OPEN {
            source.open.pop_first();
        }
        [packet, restored]
    }
}

impl Segment {
    /// Adds a piece to the sum as it left its adapter. Returns the piece's packet without the shim, unless it is parity.
    fn add(&mut self, env: &mut Env, shim: Shim, frame: Frame) -> Option<Frame> {
        if shim.kind == Kind::Parity {
            let bytes = &env.pool.bytes(&frame)[TAGGED_LEN..];
            if let Some(packet) = Packet::parse(bytes).filter(|_| self.parity.is_none())
                && let Some((_, sum)) = Shim::parse(packet.payload())
            {
                add(&mut self.sum, sum);
                let routers = shim.marks.ttl().saturating_sub(packet.ttl());
                self.parity = Some((shim.index, routers, ip::ecn(bytes) == ip::CE));
            }
            env.pool.free(frame);
            return None;
        }
        remove_shim(&mut env.pool, &frame, parity::remove);
        let packet = &mut env.pool.bytes_mut(&frame)[TAGGED_LEN..];
        let marks = Marks::take(packet);
        shim.marks.put(packet);
        add(&mut self.sum, packet);
        Marks::take(packet);
        marks.put(packet);
        self.seen |= 1 << shim.index;
        Some(frame)
    }

    /// Returns the one packet that is missing, if all other pieces are in, with its position. It gets the marks that it
    /// would have got on the parity's path.
    fn restore(&mut self, env: &mut Env, (_, lane): Peer) -> Option<(u64, Frame)> {
        let (count, routers, is_marked) = self.parity?;
        let lacking = !self.seen & !(u32::MAX << count);
        if lacking.count_ones() != 1 {
            return None;
        }
        self.seen |= lacking;
        let len = Packet::parse(&self.sum)?.total_len();
        let frame = env.blank_frame(TAGGED_LEN + len)?;
        let bytes = env.pool.bytes_mut(&frame);
        let packet = &mut bytes[TAGGED_LEN..];
        packet.copy_from_slice(&self.sum[..len]);
        Marks::take(packet).after(routers, is_marked).put(packet);
        tag_packet(bytes, lane);
        Some((lacking.trailing_zeros().into(), frame))
    }
}
