//! The destination's part of repair: delivers each segment in order, and restores missing packets.
//!
//! The receiver keeps no packet that it has delivered. It adds each to the same sums as the source did, so that a
//! repair packet, once added too, leaves a combination of only the missing ones.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use xorfabric_proto::table::{self, Common, PathTable};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::{self, Marks, Packet};
use xorfabric_proto::wire::repair::{self, MAX_PACKETS, MAX_ROWS, Part, Place, SHIM_LEN, Shim};
use xorfabric_proto::{HostId, Lane, Time};

use super::loss::{Meter, Sequence};
use super::{
    DropReason, Env, FlowKey, Frame, MOST_FLOWS, MOST_OPEN, Output, Peer, Timers, add_packet,
    own_packet,
};
use crate::gf256::Sums;
use crate::node::{remove_shim, tag_packet};

/// A segment is forgotten after this many repair budgets. Until then its packets may only have been paused.
const LIFETIME: u64 = 4;
/// Restored packets are remembered for this many segments of a source, in case the originals were only late. The number
/// of an older segment would be mistaken for a new one.
const REMEMBERED: u64 = 1 << 15;
/// No packet is overtaken by this many segments. If one seems to be, the segment number has wrapped in an outage.
const OUTDATED: u64 = 1 << 10;
/// The initial unwrapped segment number. It is high enough that no earlier segment falls below 0.
const FIRST: u64 = 1 << 16;

/// The fingerprint of each packet that was restored, by its segment and index. After a long outage, new
/// packets come with old numbers.
type Restored = FxHashMap<(u64, usize), u64>;

/// Returns the hash of the IP payload in a frame that has no shim.
fn fingerprint(frame: &[u8]) -> u64 {
    FxBuildHasher.hash_one(Packet::parse(&frame[TAGGED_LEN..]).map(|packet| packet.payload()))
}

struct Source {
    meter: Meter,
    /// The highest segment number seen so far, unwrapped to 64 bits.
    newest: u64,
    /// No segment up to this number is opened, because some of its packets may already have been delivered.
    forgotten: u64,
    restored: Restored,
}

impl Default for Source {
    fn default() -> Self {
        Self {
            meter: Meter::default(),
            newest: FIRST,
            forgotten: FIRST - 1,
            restored: FxHashMap::default(),
        }
    }
}

impl Source {
    fn unwrap(&mut self, number: u16) -> u64 {
        let segment = self
            .newest
            .wrapping_add_signed((number.wrapping_sub(self.newest as u16) as i16).into());
        self.newest = self.newest.max(segment);
        segment
    }
}

/// The latest segment of one flow.
struct Segment {
    number: u64,
    sums: Sums,
    /// A bit for each packet that has come or has been restored.
    seen: u64,
    /// The packets before this index have been delivered or given up. Later ones are held.
    next: usize,
    held: [Option<Frame>; MAX_PACKETS],
    /// The rows whose repair packets have arrived. `count` and `marks` are from the latest of those packets.
    rows: SmallVec<[u8; MAX_ROWS]>,
    count: u8,
    marks: Marks,
}

impl Segment {
    fn restart(&mut self, number: u64, rows: u8) {
        self.sums.reset(rows.into());
        self.rows.clear();
        (self.number, self.seen, self.next, self.count) = (number, 0, 0, 0);
    }

    fn is_holding(&self) -> bool {
        self.seen.unbounded_shr(self.next as u32) != 0
    }

    /// Takes a packet that the segment has not seen, and delivers all packets that are then in order. A packet that has
    /// been given up is delivered at once.
    fn place(&mut self, env: &mut Env, index: usize, frame: Frame, output: &mut Output) {
        self.seen |= 1 << index;
        match index < self.next {
            true => output.to_host.push(&mut env.pool, frame),
            false => self.held[index] = Some(frame),
        }
        while let Some(frame) = self.held.get_mut(self.next).and_then(Option::take) {
            output.to_host.push(&mut env.pool, frame);
            self.next += 1;
        }
    }

    /// Delivers all held packets, and so gives up the gaps before them.
    fn flush(&mut self, env: &mut Env, output: &mut Output) {
        let end = (u64::BITS - self.seen.leading_zeros()) as usize;
        let held = self.held.iter_mut().take(end).skip(self.next).filter_map(Option::take);
        held.for_each(|frame| output.to_host.push(&mut env.pool, frame));
        self.next = self.next.max(end);
    }

    /// Restores the missing packets if enough repair packets have arrived, and adds them to `record`. Returns whether
    /// any packet was restored.
    fn restore(
        &mut self,
        env: &mut Env,
        lane: Lane,
        record: &mut Restored,
        output: &mut Output,
    ) -> bool {
        let lacking = !self.seen & !u64::MAX.unbounded_shl(self.count.into());
        if !(1..=self.rows.len()).contains(&(lacking.count_ones() as usize)) {
            return false;
        }
        let missing: SmallVec<[u8; MAX_ROWS]> =
            (0..self.count).filter(|index| lacking >> index & 1 == 1).collect();
        let Some(solution) = self.sums.solve(&missing, &self.rows[..missing.len()]) else {
            return false;
        };
        let mut restored = SmallVec::<[_; MAX_ROWS]>::new();
        // Packets that have been given up are not restored, since they would come out of order.
        for (place, &index) in
            missing.iter().enumerate().filter(|&(_, &index)| usize::from(index) >= self.next)
        {
            let Some(frame) = env.blank_frame(TAGGED_LEN + self.sums.row(0).len()) else {
                continue;
            };
            let bytes = env.pool.bytes_mut(&frame);
            solution.write(place, &mut bytes[TAGGED_LEN..]);
            self.marks.put(&mut bytes[TAGGED_LEN..]);
            tag_packet(bytes, lane);
            match Packet::parse(&bytes[TAGGED_LEN..]).map(|packet| packet.total_len()) {
                Some(len) => {
                    env.pool.trim(&frame, 0, TAGGED_LEN + len);
                    restored.push((usize::from(index), frame));
                }
                None => env.discard(frame, DropReason::Undecodable),
            }
        }
        // The sums do not have the restored packets, so they are of no more use.
        self.count = 0;
        self.sums.reset(0);
        env.counters.repaired_packets += restored.len() as u64;
        let has_restored = !restored.is_empty();
        for (index, frame) in restored {
            record.insert((self.number, index), fingerprint(env.pool.bytes(&frame)));
            self.place(env, index, frame, output);
        }
        has_restored
    }
}

pub(super) struct Receiver {
    host: HostId,
    ttl: u8,
    settings: table::Repair,
    sources: FxHashMap<Peer, Source>,
    sequences: FxHashMap<FlowKey, Sequence>,
    open: FxHashMap<FlowKey, Box<Segment>>,
    holding: Timers,
    expiring: Timers,
    #[expect(clippy::vec_box, reason = "they move to and from `open`")]
    spare: Vec<Box<Segment>>,
}

impl Receiver {
    pub(super) fn new(
        common: &Common,
        settings: table::Repair,
        host: HostId,
        paths: &PathTable,
    ) -> Self {
        let (sources, sequences, open, spare) = Default::default();
        let holding = Timers::new(settings, paths, 4);
        let expiring = Timers::new(settings, paths, 4 * LIFETIME);
        Self {
            host,
            ttl: common.host_ttl,
            settings,
            sources,
            sequences,
            open,
            holding,
            expiring,
            spare,
        }
    }

    /// Handles a frame without padding from `peer`. `place` and `part` are from the packet's repair shim.
    pub(super) fn receive(
        &mut self,
        env: &mut Env,
        peer: Peer,
        place: Place,
        part: Part,
        frame: Frame,
        output: &mut Output,
    ) {
        let source = self.sources.entry(peer).or_default();
        let (flow, number) = ((peer, place.flow_hash), source.unwrap(place.segment));
        if self.sequences.len() == MOST_FLOWS {
            self.sequences.clear();
        }
        if let Part::Data { met_congestion, .. } = part {
            source.meter.note_congestion(met_congestion);
        }
        let known = self
            .sequences
            .entry(flow)
            .and_modify(|known| source.meter.count(known, place.sequence));
        known.or_insert(Sequence::after(place.sequence));
        if let Some(loss) = source.meter.report(env.now, self.settings.report_every, place.rows > 0)
        {
            let class = Packet::parse(&env.pool.bytes(&frame)[TAGGED_LEN..])
                .map_or(0, |packet| packet.class());
            let report = own_packet(
                env,
                self.host,
                peer,
                Shim::Report(loss),
                (class, Marks::new(self.ttl)),
                &[],
            );
            report.into_iter().for_each(|report| output.to_fabric.push(&mut env.pool, report));
        }
        self.advance(env, flow, number, place.rows, output);

        let source = self.sources.entry(peer).or_default();
        let segment =
            self.open.get_mut(&flow).filter(|segment| segment.number == number && place.rows > 0);
        let was_holding = segment.as_ref().is_some_and(|segment| segment.is_holding());
        let longest = self.settings.longest_packet;
        let segment = match (part, segment) {
            (Part::Data { index, .. }, segment) => {
                let len = remove_shim(&mut env.pool, &frame, repair::remove);
                let was_restored = || {
                    let known = source.restored.get(&(number, index.into()));
                    known.is_some_and(|&known| known == fingerprint(env.pool.bytes(&frame)))
                };
                if segment.as_ref().map_or_else(
                    || place.rows > 0 && was_restored(),
                    |open| open.seen >> index & 1 == 1,
                ) {
                    return env.discard(frame, DropReason::Duplicate);
                }
                let Some(segment) = segment.filter(|_| len <= longest) else {
                    return output.to_host.push(&mut env.pool, frame);
                };
                add_packet(&mut segment.sums, index, &mut env.pool.bytes_mut(&frame)[TAGGED_LEN..]);
                segment.place(env, index.into(), frame, output);
                segment
            }
            (Part::Repair { row, count }, Some(segment))
                if usize::from(row) < segment.sums.rows() && !segment.rows.contains(&row) =>
            {
                let packet = &mut env.pool.bytes_mut(&frame)[TAGGED_LEN..];
                let (marks, start) = (Marks::take(packet), ip::header_len(packet) + SHIM_LEN);
                if packet.len() - start > longest {
                    return env.discard(frame, DropReason::Malformed);
                }
                segment.sums.add_combination(row.into(), &packet[start..]);
                segment.rows.push(row);
                (segment.count, segment.marks) = (count, marks);
                env.pool.free(frame);
                segment
            }
            _ => return env.pool.free(frame),
        };

        if !segment.restore(env, peer.1, &mut source.restored, output)
            && matches!(part, Part::Repair { row, .. } if row + 1 == place.rows)
        {
            segment.flush(env, output);
        }
        if source.restored.len() as u64 > 2 * REMEMBERED * MAX_ROWS as u64 {
            source.restored.retain(|old, _| old.0 + REMEMBERED >= source.newest);
        }
        if segment.is_holding() && !was_holding {
            self.holding.start(env.now, flow, number);
        }
    }

    /// Ends the flow's open segment if segment `number` is later, and opens segment `number` if it has repair `rows`.
    fn advance(
        &mut self,
        env: &mut Env,
        flow: FlowKey,
        number: u64,
        rows: u8,
        output: &mut Output,
    ) {
        let (source, has_room) =
            (self.sources.entry(flow.0).or_default(), self.open.len() < MOST_OPEN);
        let may_begin = rows > 0 && number > source.forgotten;
        match self.open.get_mut(&flow) {
            Some(segment) if segment.number < number => {
                segment.flush(env, output);
                segment.next = MAX_PACKETS;
                if !may_begin {
                    return;
                }
                segment.restart(number, rows);
            }
            Some(segment) if number + OUTDATED < segment.number => {
                segment.flush(env, output);
                source.forgotten = source.forgotten.max(segment.number);
                return self.spare.extend(self.open.remove(&flow));
            }
            None if may_begin && has_room => {
                let mut segment = self.spare.pop().unwrap_or_else(|| {
                    let (sums, held) =
                        (Sums::new(self.settings.longest_packet), [const { None }; MAX_PACKETS]);
                    let (rows, marks) = Default::default();
                    Box::new(Segment {
                        number,
                        sums,
                        seen: 0,
                        next: 0,
                        held,
                        rows,
                        count: 0,
                        marks,
                    })
                });
                segment.restart(number, rows);
                self.open.insert(flow, segment);
            }
            None if may_begin => return source.forgotten = number,
            _ => return,
        }
        self.expiring.start(env.now, flow, number);
    }

    pub(super) fn forget(
        &mut self,
        env: &mut Env,
        hosts: impl Fn(HostId) -> bool,
        output: &mut Output,
    ) {
        self.sources.retain(|peer, _| !hosts(peer.0));
        self.sequences.retain(|(peer, _), _| !hosts(peer.0));
        for (_, mut segment) in self.open.extract_if(|(peer, _), _| hosts(peer.0)) {
            segment.flush(env, output);
            self.spare.push(segment);
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.holding.deadline().min(self.expiring.deadline())
    }

    pub(super) fn poll(&mut self, env: &mut Env, output: &mut Output) {
        while let Some((flow, number)) = self.holding.pop(env.now) {
            if let Some(segment) =
                self.open.get_mut(&flow).filter(|segment| segment.number == number)
            {
                segment.flush(env, output);
            }
        }
        while let Some((flow, number)) = self.expiring.pop(env.now) {
            if self.open.get(&flow).is_some_and(|segment| segment.number == number)
                && let Some(mut segment) = self.open.remove(&flow)
            {
                segment.flush(env, output);
                let source = self.sources.entry(flow.0).or_default();
                source.forgotten = source.forgotten.max(number);
                self.spare.push(segment);
            }
        }
    }
}
