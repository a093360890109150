//! Restores the order of packets that routers have sent along different paths.
//!
//! The source's adapter numbers its packets for each destination and class. The destination's adapter holds a packet
//! until all earlier ones have arrived. It cannot tell a late packet from a lost one, so it gives up a gap after a
//! timeout. The timeout follows how late packets have been, with a wide margin while the path has not been seen to lose
//! anything. A packet that arrives after the timeout is delivered out of order.
//!
//! All frames here have a tagged header, and neither INT nor the shim of rate control.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::FxHashMap;
use xorfabric_proto::table::{Common, Parity, PathProfile, PathTable, Reordering};
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::order::{self, SEQUENCES};
use xorfabric_proto::{HostId, Lane, LaneSet, Time, address};

use crate::counters::DropReason;
use crate::node::{Env, Event, remove_shim};
use crate::pool::{Frame, Queue};

/// On a lossless class, a gap may stay open for twice the path's delay with full buffers, plus this many times the
/// longest recent gap. Pauses can hold a packet for longer than full buffers alone explain.
const PAUSE_FACTOR: u64 = 16;
/// A late packet is remembered for this many times the path's delay with full buffers.
const SKEW_MEMORY: u64 = 16;
/// After a loss, further losses count as likely for this many times the path's delay with full buffers.
const LOSS_MEMORY: u64 = 256;
/// A sequence number that is further than this from the expected one means that an adapter has restarted.
const WINDOW: u32 = SEQUENCES / 4;

/// The other host, and the lane on which the class enters the fabric.
type Peer = (HostId, Lane);

/// The packets of one source that wait behind a gap.
#[derive(Default)]
struct Held {
    /// An entry for each sequence number from the expected one on. The first entry is empty.
    frames: VecDeque<Option<Frame>>,
    /// The arrival time and sequence number of each packet, oldest first. Released ones are removed from the front.
    arrivals: VecDeque<(Time, u32)>,
}

/// What a destination knows of one source and class.
#[derive(Default)]
struct Source {
    expected: u32,
    held: Option<Box<Held>>,
    /// The longest that a gap has stayed open before it closed. `skew_seen_at` is when that happened.
    skew: Time,
    skew_seen_at: Time,
    /// When the gap that was last given up had opened.
    given_up_since: Time,
    /// Until when a gap is likely to be a loss.
    lossy_until: Time,
}

/// Returns by how much `sequence` is ahead of `expected`, modulo [`SEQUENCES`].
fn ahead(sequence: u32, expected: u32) -> u32 {
    sequence.wrapping_sub(expected) % SEQUENCES
}

impl Source {
    /// Returns since when the first gap has been open, if there is one.
    fn gap_since(&self) -> Option<Time> {
        self.held.as_ref()?.arrivals.front().map(|&(at, _)| at)
    }

    /// Notes that a packet has arrived `now`, `skew` after a later one. An old maximum is forgotten after `memory`.
    fn note_skew(&mut self, now: Time, skew: Time, memory: Time) {
        if skew >= self.skew || now > self.skew_seen_at + memory {
            self.skew = skew;
            self.skew_seen_at = now;
        }
    }
}

/// Both directions of resequencing at one adapter: it numbers outgoing packets and reorders incoming ones.
pub(super) struct Resequencer {
    host: HostId,
    host_count: usize,
    settings: Reordering,
    lossless: LaneSet,
    paths: PathTable,
    parity: Option<Parity>,
    /// The next sequence number for each destination.
    next: FxHashMap<Peer, u32>,
    sources: FxHashMap<Peer, Source>,
    /// For each source with a gap, a time no later than the gap's timeout. Some entries are stale.
    timers: BinaryHeap<Reverse<(Time, Peer)>>,
    #[expect(clippy::vec_box, reason = "they move to and from `sources`")]
    spare: Vec<Box<Held>>,
    /// When the routes last changed. Packets that waited at a failed link go on only then.
    rerouted_at: Time,
    held_bytes: u64,
    /// The most that `held_bytes` has been.
    pub(super) peak_bytes: u64,
    /// The packets that are back in order, each with its lane in its metadata.
    pub(super) released: Queue,
}

impl Resequencer {
    pub(super) fn new(
        common: &Common,
        settings: Reordering,
        host: HostId,
        paths: &PathTable,
    ) -> Self {
        Self {
            host,
            host_count: common.host_count,
            settings,
            lossless: common.lossless,
            paths: paths.clone(),
            parity: common.parity,
            next: FxHashMap::default(),
            sources: FxHashMap::default(),
            timers: BinaryHeap::new(),
            spare: Vec::new(),
            rerouted_at: Time::ZERO,
            held_bytes: 0,
            peak_bytes: 0,
            released: Queue::default(),
        }
    }

    fn host_at(&self, address: std::net::IpAddr) -> Option<HostId> {
        address::node_at(address)?.host().filter(|host| host.index() < self.host_count)
    }

    /// Gives a packet its sequence number as it leaves on `lane`, unless it may never reach another adapter.
    pub(super) fn number(&mut self, env: &mut Env, frame: &Frame, lane: Lane) {
        let packet = Packet::parse(&env.pool.bytes(frame)[TAGGED_LEN..]).filter(|packet| {
            packet.ttl() >= self.settings.least_ttl
                && self.host_at(packet.source()) == Some(self.host)
        });
        let Some(to) = packet.and_then(|packet| self.host_at(packet.destination())) else { return };
        let next = self.next.entry((to, lane)).or_default();
        let sequence = std::mem::replace(next, (*next + 1) % SEQUENCES);
        order::insert(&mut env.pool.grow_front(frame, order::LEN)[TAGGED_LEN..], sequence);
    }

    /// Handles a packet from the fabric. `lane` is the entry lane of the packet's class.
    pub(super) fn receive(&mut self, env: &mut Env, frame: Frame, lane: Lane) {
        env.pool.metadata_mut(&frame).lane = lane;
        let packet = Packet::parse(&env.pool.bytes(&frame)[TAGGED_LEN..]);
        let Some(packet) = packet.filter(|packet| packet.protocol() == order::PROTOCOL) else {
            return self.released.push(&mut env.pool, frame);
        };
        let len = TAGGED_LEN + packet.total_len();
        let Some((sequence, from)) = order::sequence(&packet).zip(self.host_at(packet.source()))
        else {
            return env.discard(frame, DropReason::Malformed);
        };
        env.pool.trim(&frame, 0, len);
        remove_shim(&mut env.pool, &frame, order::remove);

        let peer = (from, lane);
        let source = self.sources.entry(peer).or_default();
        if sequence == source.expected && source.held.is_none() {
            source.expected = (sequence + 1) % SEQUENCES;
            return self.released.push(&mut env.pool, frame);
        }
        self.receive_out_of_turn(env, peer, sequence, frame);
    }

    /// Handles a packet that opens a gap, falls into one or behind one, or arrives after its gap was given up.
    fn receive_out_of_turn(&mut self, env: &mut Env, peer: Peer, sequence: u32, frame: Frame) {
        let memory = self.paths.to(peer.0).loaded_delay * SKEW_MEMORY;
        let mut source = self.sources.remove(&peer).unwrap_or_default();
        if (WINDOW..SEQUENCES - WINDOW).contains(&ahead(sequence, source.expected)) {
            self.release_all(env, &mut source);
            source.expected = sequence;
        }
        let place = ahead(sequence, source.expected) as usize;
        let had_gap = source.gap_since();
        let is_taken = |held: &Held| held.frames.get(place).is_some_and(Option::is_some);
        if place >= WINDOW as usize || source.held.as_deref().is_some_and(is_taken) {
            // The packet was only late, so the gap was no loss. But a wait through a fault says nothing of the path.
            if source.given_up_since >= self.rerouted_at {
                source.lossy_until = Time::ZERO;
                source.note_skew(env.now, env.now - source.given_up_since, memory);
            }
            self.released.push(&mut env.pool, frame);
        } else {
            if let Some(since) = had_gap.filter(|_| place == 0) {
                source.note_skew(env.now, env.now - since, memory);
            }
            let held = source.held.get_or_insert_with(|| self.spare.pop().unwrap_or_default());
            held.frames.resize_with(held.frames.len().max(place + 1), || None);
            self.held_bytes += env.pool.len(&frame) as u64;
            held.frames[place] = Some(frame);
            held.arrivals.push_back((env.now, sequence));
            self.release_in_order(env, &mut source);
            while self.held_bytes > self.settings.buffer.get() && source.held.is_some() {
                self.give_up_gap(env, &mut source);
            }
            self.peak_bytes = self.peak_bytes.max(self.held_bytes);
            if had_gap.is_none() {
                self.arm(peer, &source);
            }
        }
        self.sources.insert(peer, source);
    }

    /// Releases the packets up to the next gap.
    fn release_in_order(&mut self, env: &mut Env, source: &mut Source) {
        let Some(held) = &mut source.held else { return };
        while let Some(frame) = held.frames.pop_front_if(|first| first.is_some()).flatten() {
            source.expected = (source.expected + 1) % SEQUENCES;
            self.held_bytes -= env.pool.len(&frame) as u64;
            env.note(&frame, |_| Event::PutInOrder);
            self.released.push(&mut env.pool, frame);
        }
        let has_left = |&mut (_, sequence): &mut (Time, u32)| {
            ahead(sequence, source.expected) as usize >= held.frames.len()
        };
        while held.arrivals.pop_front_if(has_left).is_some() {}
        if held.frames.is_empty() {
            self.spare.extend(source.held.take());
        }
    }

    /// Stops waiting for the packets of the first gap.
    fn give_up_gap(&mut self, env: &mut Env, source: &mut Source) {
        source.given_up_since = source.gap_since().unwrap_or(env.now);
        let Some(held) = &mut source.held else { return };
        while held.frames.pop_front_if(|first| first.is_none()).is_some() {
            source.expected = (source.expected + 1) % SEQUENCES;
        }
        self.release_in_order(env, source);
    }

    fn release_all(&mut self, env: &mut Env, source: &mut Source) {
        while source.held.is_some() {
            self.give_up_gap(env, source);
        }
    }

    /// Returns for how long a gap stays open on a path that has not been seen to lose anything.
    fn longest_wait(&self, (_, lane): Peer, path: PathProfile, skew: Time) -> Time {
        match self.lossless.contains(lane) {
            true => path.loaded_delay * 2 + skew * PAUSE_FACTOR,
            false => path.loaded_delay.max(skew * 2),
        }
    }

    /// Returns when the first gap of `source` is given up, if it has one.
    fn deadline_of(&self, peer: Peer, source: &Source) -> Option<Time> {
        let since = source.gap_since()?;
        let path = self.paths.to(peer.0);
        let longest = self.longest_wait(peer, path, source.skew);
        let is_loss_likely = path.is_lossy || since < source.lossy_until;
        let usual = (path.idle_delay + source.skew) * 2;
        let brief = since.max(self.rerouted_at) + usual;
        // Parity closes a gap once the segment has ended, and its slowest piece has come.
        let repair =
            self.parity.map_or(Time::ZERO, |own| own.repair.longest_wait(path) + own.longest_delay);
        Some(repair + if is_loss_likely { brief.min(since + longest) } else { since + longest })
    }

    fn arm(&mut self, peer: Peer, source: &Source) {
        // Most gaps close at once, so their timers are cleared out before the heap would grow.
        if self.timers.len() == self.timers.capacity() {
            let mut timers = std::mem::take(&mut self.timers);
            timers.clear();
            let due = |(&peer, source)| Some(Reverse((self.deadline_of(peer, source)?, peer)));
            timers.extend(self.sources.iter().filter_map(due));
            timers.reserve(self.sources.len() + 64);
            self.timers = timers;
        }
        let deadline = self.deadline_of(peer, source);
        self.timers.extend(deadline.map(|at| Reverse((at, peer))));
    }

    /// Returns a time no later than when [`Self::poll`] has work.
    pub(super) fn deadline(&self) -> Time {
        self.timers.peek().map_or(Time::NEVER, |Reverse((at, _))| *at)
    }

    /// Gives up the gaps that have timed out.
    pub(super) fn poll(&mut self, env: &mut Env) {
        while self.deadline() <= env.now
            && let Some(Reverse((_, peer))) = self.timers.pop()
        {
            let Some(mut source) = self.sources.remove(&peer) else { continue };
            while self.deadline_of(peer, &source).is_some_and(|at| at <= env.now) {
                source.lossy_until = env.now + self.paths.to(peer.0).loaded_delay * LOSS_MEMORY;
                self.give_up_gap(env, &mut source);
            }
            self.arm(peer, &source);
            self.sources.insert(peer, source);
        }
    }

    /// Notes that a fault has just been routed around or repaired, so a gap that opens about `now` is probably a loss.
    pub(super) fn expect_loss(&mut self, now: Time) {
        self.rerouted_at = now;
        let mut sources = std::mem::take(&mut self.sources);
        for (&peer, source) in &mut sources {
            let until = now + self.paths.to(peer.0).loaded_delay;
            source.lossy_until = source.lossy_until.max(until);
            let deadline = self.deadline_of(peer, source);
            self.timers.extend(deadline.map(|at| Reverse((at, peer))));
        }
        self.sources = sources;
    }

    /// Resets the sequence numbers for the `hosts` whose adapters have restarted, and releases their held packets.
    pub(super) fn forget(&mut self, env: &mut Env, hosts: impl Fn(HostId) -> bool) {
        self.next.retain(|peer, _| !hosts(peer.0));
        let mut sources = std::mem::take(&mut self.sources);
        for (_, mut source) in sources.extract_if(|peer, _| hosts(peer.0)) {
            self.release_all(env, &mut source);
        }
        self.sources = sources;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use xorfabric_proto::Bytes;
    use xorfabric_proto::wire::udp::Datagram;

    use super::*;
    use crate::testing::seeded;

    const LANE: Lane = Lane::new(0);
    const IDLE: Time = Time::micros(10);
    const LOADED: Time = Time::millis(1);
    const LEN: usize = TAGGED_LEN + 100;

    /// Two adapters, and the numbered packets that the first has sent.
    struct Pair {
        env: Env,
        receiver: Resequencer,
        sent: Vec<Option<Frame>>,
    }

    impl Pair {
        fn new(count: u8, frames_held: usize) -> Self {
            let common = Common { host_count: 2, lossless: LaneSet::ALL, ..Default::default() };
            let settings =
                Reordering { buffer: Bytes::new((frames_held * LEN) as u64), ..Default::default() };
            let usual =
                PathProfile { idle_delay: IDLE, loaded_delay: LOADED, ..Default::default() };
            let paths = PathTable { usual, ..Default::default() };
            let hosts = [0, 1].map(HostId::new);
            let [mut sender, receiver] =
                hosts.map(|host| Resequencer::new(&common, settings, host, &paths));
            let [source, destination] = hosts.map(|host| (address::of_host(host).to_bits(), 9));
            let mut env = Env::for_tests();
            let mut send = |index: u8| {
                let frame = env.blank_frame(LEN).unwrap();
                let bytes = env.pool.bytes_mut(&frame);
                Datagram { source, destination, ttl: 64, ..Default::default() }
                    .emit(&mut bytes[TAGGED_LEN..]);
                bytes[LEN - 1] = index;
                sender.number(&mut env, &frame, LANE);
                Some(frame)
            };
            let sent = (0..count).map(&mut send).collect();
            Self { env, receiver, sent }
        }

        /// Advances the time by `after`, lets the packets with these `indices` arrive, and returns the released ones.
        fn arrive(&mut self, after: Time, indices: &[u8]) -> Vec<u8> {
            self.env.now += after;
            self.receiver.poll(&mut self.env);
            for &index in indices {
                let frame = self.sent[usize::from(index)].take().unwrap();
                self.receiver.receive(&mut self.env, frame, LANE);
            }
            std::iter::from_fn(|| self.receiver.released.pop(&self.env.pool))
                .map(|frame| self.env.pool.bytes(&frame)[LEN - 1])
                .collect()
        }
    }

    #[test]
    fn the_first_loss_is_waited_for_long_and_the_next_briefly() {
        let mut pair = Pair::new(6, 10);
        assert_eq!(pair.arrive(Time::ZERO, &[0, 2]), [0]);
        assert!(pair.arrive(LOADED * 2 - Time::nanos(1), &[]).is_empty());
        assert_eq!(pair.arrive(Time::nanos(1), &[4]), [2]);
        assert_eq!(pair.arrive(IDLE * 2, &[]), [4]);
        assert_eq!(pair.arrive(IDLE, &[3, 5]), [3, 5]);
    }

    #[test]
    fn new_routes_end_the_long_wait() {
        let mut pair = Pair::new(2, 10);
        assert!(pair.arrive(Time::ZERO, &[1]).is_empty());
        pair.receiver.expect_loss(Time::ZERO);
        assert_eq!(pair.arrive(IDLE * 2, &[]), [1]);
    }

    #[test]
    fn a_full_buffer_gives_up_the_gap_and_drops_nothing() {
        let mut pair = Pair::new(5, 3);
        assert!(pair.arrive(Time::ZERO, &[1, 2, 3]).is_empty());
        assert_eq!(pair.arrive(Time::ZERO, &[4, 0]), [1, 2, 3, 4, 0]);
        assert_eq!(pair.receiver.peak_bytes, 3 * LEN as u64);
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn any_order_is_restored(order in Just(Vec::from_iter(0..40u8)).prop_shuffle()) {
            let mut pair = Pair::new(40, 40);
            let released: Vec<_> = order.iter().flat_map(|&index| pair.arrive(IDLE, &[index])).collect();
            prop_assert_eq!(released, Vec::from_iter(0..40u8));
            prop_assert_eq!(pair.receiver.held_bytes, 0);
        }
    }
}
