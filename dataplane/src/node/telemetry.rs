//! INT on frames: the source, the transit hop, and the sink with its statistics.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use xorfabric_proto::table::Int;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::wire::int::foreign::{self, Foreign};
use xorfabric_proto::wire::int::{self, Hop, Stack};
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::report;

use crate::measure::{Distribution, Recorder};
use crate::pool::View;

// All frames here have room for a tagged header before their packet.

/// Returns the hash of a packet's flow. INT carries the original packet's hash, so enabling INT moves no flow.
#[inline(always)]
pub(super) fn flow_hash(packet: &Packet, stack: Option<Stack>) -> u16 {
    match stack {
        Some(stack) => stack.flow_hash(),
        None => packet.flow_hash(),
    }
}

/// Returns the number of bytes that INT has added to a packet.
#[inline(always)]
pub(super) fn added_len(stack: Option<Stack>) -> usize {
    stack.map_or(0, |stack| stack.added_len())
}

/// Adds the INT headers to an unfragmented packet that has this `flow_hash`. They overwrite its Ethernet header.
#[inline(always)]
pub(super) fn encapsulate(view: &mut View, flow_hash: u16, settings: Int) {
    view.grow_front(settings.source_len());
    let buffer = &mut view.bytes_mut()[TAGGED_LEN..];
    int::encapsulate(buffer, flow_hash, settings);
}

/// Adds `hop` to a packet that carries INT, if the packet then still fits `mtu`. The Ethernet header
/// moves along.
#[inline(always)]
pub(super) fn stamp(view: View, mtu: usize, hop: &Hop, settings: Int) {
    match settings.has_meters {
        true => stamp_with_meter(view, mtu, hop, settings),
        false => push::<{ int::HOP_LEN }>(view, mtu, hop),
    }
}

#[inline(never)]
fn stamp_with_meter(mut view: View, mtu: usize, hop: &Hop, settings: Int) {
    match settings.is_compact {
        true => int::compact::stamp(&mut view.bytes_mut()[TAGGED_LEN..], settings, hop),
        false => push::<{ int::METERED_HOP_LEN }>(view, mtu, hop),
    }
}

#[inline(always)]
fn push<const LEN: usize>(mut view: View, mtu: usize, hop: &Hop) {
    if int::admit_hop::<LEN>(&mut view.bytes_mut()[TAGGED_LEN..], mtu) {
        view.grow_front(LEN);
        let bytes = view.bytes_mut();
        bytes[..LEN + TAGGED_LEN].copy_within(LEN.., 0);
        int::push_hop::<LEN>(&mut bytes[TAGGED_LEN..], hop);
    }
}

/// Returns the INT stack, from any source, of a frame whose metadata says that it has one.
pub(super) fn foreign_of(frame: &[u8]) -> Option<Foreign<'_>> {
    let packet = Packet::parse(&frame[TAGGED_LEN..])?;
    Foreign::parse(&packet, packet.ports()?.1)
}

/// Like [`stamp`], but for an INT stack that a foreign source has started.
#[cold]
#[inline(never)]
pub(super) fn stamp_foreign(mut view: View, mtu: usize, hop: Hop) {
    let Some(len) = foreign_of(view.bytes()).and_then(|int| int.hop_len()) else { return };
    if foreign::admit_hop(&mut view.bytes_mut()[TAGGED_LEN..], len, mtu) {
        view.grow_front(len);
        let bytes = view.bytes_mut();
        bytes.copy_within(len..len + TAGGED_LEN, 0);
        foreign::push_hop(&mut bytes[TAGGED_LEN..], len, &hop);
    }
}

/// Like [`remove`], but for an INT stack that a foreign source has started.
#[cold]
pub(super) fn remove_foreign(view: &mut View, seen: impl FnMut(Hop)) {
    let Some(int) = foreign_of(view.bytes()) else { return };
    int.hops().for_each(seen);
    let (added, bytes) = (int.added_len(), view.bytes_mut());
    foreign::decapsulate(&mut bytes[TAGGED_LEN..], added);
    bytes.copy_within(..TAGGED_LEN, added);
    view.trim(added, view.len() - added);
}

/// Removes INT from `packet` if it has any, and calls `seen` with it. Returns the offset at which the original
/// packet then starts.
#[inline]
pub(crate) fn strip(packet: &mut [u8], settings: Int, seen: impl FnOnce(Stack)) -> usize {
    let Some(stack) = Packet::parse(packet).and_then(|packet| Stack::parse(&packet, settings))
    else {
        return 0;
    };
    seen(stack);
    let (added, protocol) = (stack.added_len(), stack.protocol());
    int::decapsulate(packet, added, protocol);
    added
}

/// Like [`strip`], for a frame without padding. The Ethernet header moves along.
#[inline]
pub(super) fn remove(view: &mut View, settings: Int, seen: impl FnOnce(Stack)) {
    let bytes = view.bytes_mut();
    let added = strip(&mut bytes[TAGGED_LEN..], settings, seen);
    bytes.copy_within(..TAGGED_LEN, added);
    view.trim(added, view.len() - added);
}

/// Removes a frame's INT, and records its hops in `collector` if `is_watched`.
#[inline(never)]
pub(super) fn sink(mut view: View, collector: &mut Collector, is_watched: bool, settings: Int) {
    remove(&mut view, settings, |stack| {
        if is_watched {
            stack.hops().for_each(|hop| collector.record(&hop));
        }
    });
}

/// The INT statistics of one egress port, as collected by the sinks of the packets that left by it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IntStats {
    /// The nanoseconds from a packet's arrival at the router to the start of its departure.
    pub hop_latency_ns: Distribution,
    /// The bytes that were queued on the packet's lane as it left.
    pub queue_bytes: Distribution,
}

/// Makes the telemetry reports of a thread's sinks.
#[derive(Clone)]
pub(crate) struct Reporter {
    every: u32,
    /// The number of packets with INT that each sink has received.
    counts: FxHashMap<u32, u64>,
    pub(crate) reports: Vec<Vec<u8>>,
}

impl Reporter {
    /// The bytes after the INT stack that a report keeps: enough for the shims and a transport header.
    const KEPT_BYTES: usize = 64;

    /// Creates a reporter in which each sink reports one packet in `every`.
    pub(crate) fn new(every: u32) -> Self {
        Self { every: every.max(1), counts: FxHashMap::default(), reports: Vec::new() }
    }

    /// Counts a `frame` that has reached the sink with this `node` id, and reports it if it is sampled.
    #[inline(never)]
    pub(super) fn report(&mut self, node: u32, frame: &[u8], settings: Int) {
        let bytes = &frame[TAGGED_LEN..];
        let Some(packet) = Packet::parse(bytes) else { return };
        // `Foreign::parse` accepts our own INT stacks too.
        let Some(stack) = Foreign::parse(&packet, settings.udp_port) else { return };
        let (count, every) = (self.counts.entry(node).or_default(), u64::from(self.every));
        if count.is_multiple_of(every) {
            let left_out =
                packet.payload().len().saturating_sub(stack.added_len() + Self::KEPT_BYTES);
            let start = &bytes[..packet.total_len() - left_out];
            self.reports.push(report::emit(node, (*count / every) as u32, start));
        }
        *count += 1;
    }
}

/// The hops that a thread's sinks have seen, by router and egress port.
#[derive(Clone, Default)]
pub(crate) struct Collector {
    places: FxHashMap<(u32, u16), usize>,
    /// The latency and queue recorders of each port. The recorders that no port uses yet come last.
    recorders: Vec<[Recorder; 2]>,
    pub(crate) reporter: Option<Box<Reporter>>,
}

/// The contents of a `Collector`, in the form that is sent between processes.
pub(crate) type Collected = Vec<((u32, u16), [Recorder; 2])>;

impl From<Collected> for Collector {
    fn from(collected: Collected) -> Self {
        let (places, recorders): (Vec<_>, _) = collected.into_iter().unzip();
        Self { places: places.into_iter().zip(0..).collect(), recorders, reporter: None }
    }
}

impl Collector {
    pub(crate) fn collected(&self) -> Collected {
        self.places.iter().map(|(&place, &index)| (place, self.recorders[index].clone())).collect()
    }

    /// Creates a collector with room for `ports` egress ports. Any that it hears of beyond those are ignored.
    pub(crate) fn new(ports: usize) -> Self {
        Self {
            places: FxHashMap::with_capacity_and_hasher(ports, Default::default()),
            recorders: vec![[Recorder::coarse(), Recorder::coarse()]; ports],
            reporter: None,
        }
    }

    #[inline]
    fn recorders(&mut self, place: (u32, u16)) -> Option<&mut [Recorder; 2]> {
        let next = self.places.len();
        let index = match self.places.get(&place) {
            Some(&index) => index,
            None if next < self.recorders.len() => *self.places.entry(place).or_insert(next),
            None => return None,
        };
        self.recorders.get_mut(index)
    }

    #[inline]
    pub(super) fn record(&mut self, hop: &Hop) {
        if let Some([latencies, queues]) = self.recorders((hop.node, hop.egress_port)) {
            let [latency, queue] = hop.measurements();
            latency.into_iter().for_each(|latency| latencies.record(latency));
            queue.into_iter().for_each(|queue| queues.record(queue));
        }
    }

    /// Returns the router and egress port of all recorded hops, sorted.
    pub(crate) fn places(&self) -> Vec<(u32, u16)> {
        let mut places: Vec<_> = self.places.keys().copied().collect();
        places.sort_unstable();
        places
    }

    /// Returns the statistics of one router port, merged over `all` collectors.
    pub(crate) fn stats<'a>(all: impl Iterator<Item = &'a Self>, place: (u32, u16)) -> IntStats {
        let mut sums = [Recorder::coarse(), Recorder::coarse()];
        for seen in all.filter_map(|one| one.recorders.get(*one.places.get(&place)?)) {
            sums.iter_mut().zip(seen).for_each(|(sum, seen)| sum.merge(seen));
        }
        let [hop_latency_ns, queue_bytes] = sums.map(|sum| sum.distribution());
        IntStats { hop_latency_ns, queue_bytes }
    }
}
