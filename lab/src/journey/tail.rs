//! Where the time of the slowest packets went.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use xorfabric_dataplane::{DropReason, Event, Note};
use xorfabric_proto::table::{Link, Tables};
use xorfabric_proto::wire::coding::FOLLOWER_LEN;
use xorfabric_proto::{NodeId, Time};

use crate::units;

/// A part that is less than this share of the latency is left out of the summary sentence.
const NOTABLE: f64 = 0.005;
/// The worst hop is named if it accounts for at least this share of the latency.
const TELLING_HOP: f64 = 0.1;

/// A latency in nanoseconds, split by what the time was spent on. `docs/observing.md` defines each part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Parts {
    source_ns: u64,
    queueing_ns: u64,
    paused_ns: u64,
    decoding_ns: u64,
    wire_ns: u64,
    lateness_ns: u64,
}

impl Parts {
    /// For each part, its name in results and its description in words.
    pub(crate) const NAMES: [(&str, &str); 6] = [
        ("source", "waiting at the source"),
        ("queueing", "queueing"),
        ("paused", "paused"),
        ("decoding", "decoding"),
        ("wire", "on the wire"),
        ("lateness", "the machine's lateness"),
    ];

    pub(crate) fn all(mut self) -> [u64; 6] {
        self.all_mut().map(|part| *part)
    }

    fn all_mut(&mut self) -> [&mut u64; 6] {
        let Self { source_ns, queueing_ns, paused_ns, decoding_ns, wire_ns, lateness_ns } = self;
        [source_ns, queueing_ns, paused_ns, decoding_ns, wire_ns, lateness_ns]
    }

    fn add(&mut self, other: Self) {
        self.all_mut().into_iter().zip(other.all()).for_each(|(sum, part)| *sum += part);
    }

    /// Returns the parts that a packet spent waiting.
    fn waits_mut(&mut self) -> [&mut u64; 4] {
        [&mut self.source_ns, &mut self.queueing_ns, &mut self.paused_ns, &mut self.decoding_ns]
    }

    fn over(mut self, count: usize) -> Self {
        self.all_mut().into_iter().for_each(|part| *part /= count as u64);
        self
    }
}

/// One packet's time in the fabric, hop by hop. A hop has the wait for its link, the link, and any decoding behind it.
pub(crate) struct Split {
    pub(crate) started: Time,
    pub(crate) took: Time,
    hops: SmallVec<[([NodeId; 2], Parts); 1]>,
    /// The part of the packet's queueing that it spent in the last adapter, waiting for earlier packets.
    reordering: Time,
}

impl Split {
    /// Returns the split of a journey from its `notes`, or `None` unless they lead from a source host to delivery. Time
    /// counts as the machine's lateness only if the fabric `is_live`.
    pub(crate) fn of(notes: &[Note], tables: &Tables, is_live: bool) -> Option<Self> {
        let first = notes.first().filter(|first| first.node.host().is_some())?;
        let end = notes.iter().position(|note| note.event == Event::Delivered)?;
        matches!(first.event, Event::Entered { .. } | Event::Left(..)).then_some(())?;

        let mut hops = SmallVec::<[([NodeId; 2], Parts); 1]>::new();
        // What the packet has waited at its current node, and the time up to which it has been accounted for.
        let (mut waited, mut until, mut paused_before) = (Parts::default(), first.at, Time::ZERO);
        // While the packet is on a link: the longest that the crossing can take, and whether the link lost it.
        let (mut crossing, mut is_lost) = (None, false);
        let mut reordering = Time::ZERO;
        for note in &notes[..=end] {
            if let (Event::PutInOrder, Some((_, hop))) = (note.event, hops.last_mut()) {
                reordering = note.at - std::mem::replace(&mut until, note.at);
                hop.queueing_ns += reordering.as_nanos();
            }
            let came = match note.event {
                Event::Queued { held, .. } => Some(note.at - held),
                Event::Arrived | Event::Delivered => Some(note.at),
                _ => None,
            };
            if let Some((came, (_, hop))) = came.zip(hops.last_mut()) {
                if let Some(longest) = crossing.take() {
                    let took = (came - until).as_nanos();
                    let excess = took.saturating_sub(longest);
                    hop.wire_ns += took - excess;
                    *match (std::mem::take(&mut is_lost), is_live) {
                        (true, _) => &mut hop.decoding_ns,
                        (_, true) => &mut hop.lateness_ns,
                        _ => &mut hop.wire_ns,
                    } += excess;
                    until = until.max(came);
                }
                hop.decoding_ns += (note.at - until).as_nanos();
                until = note.at;
            }
            match note.event {
                Event::Queued { way, .. } => paused_before = way.paused_time,
                Event::Withdrawn(way) | Event::Left(way, _) => {
                    let wait = (note.at - std::mem::replace(&mut until, note.at)).as_nanos();
                    if note.node.host().is_some() {
                        waited.source_ns += wait;
                    } else {
                        let paused = (way.paused_time - paused_before).as_nanos().min(wait);
                        waited.add(Parts {
                            paused_ns: paused,
                            queueing_ns: wait - paused,
                            ..Parts::default()
                        });
                    }
                }
                // Only repair gets a packet past a drop, so the rest of its path counts as decoding.
                Event::Dropped(_) => (is_lost, crossing) = (true, crossing.or(Some(0))),
                _ => {}
            }
            if let Event::Left(way, len) = note.event {
                hops.push(([note.node, way.to], std::mem::take(&mut waited)));
                crossing = Some(longest_crossing(
                    tables,
                    [note.node, way.to],
                    usize::from(len) + FOLLOWER_LEN,
                )?);
            } else if let (Event::Grouped(..), Some((ends, _))) = (note.event, hops.last()) {
                crossing = Some(longest_crossing(tables, *ends, tables.common.max_frame())?);
            }
        }
        Some(Self { started: first.at, took: notes[end].at - first.at, hops, reordering })
    }

    /// Returns the adapters at which the packet's journey began and ended.
    pub(crate) fn ends(&self) -> Option<[NodeId; 2]> {
        Some([self.hops.first()?.0[0], self.hops.last()?.0[1]])
    }

    /// Returns each link of the packet's path with the time lost there: its wait in the link's queue while that was not
    /// paused, and what its transmission took beyond that on the path's fastest link.
    pub(crate) fn excess(&self, tables: &Tables) -> impl Iterator<Item = ([NodeId; 2], Time)> {
        let sending = |&(ends, hop): &(_, Parts)| {
            Time::nanos(hop.wire_ns)
                - link_between(tables, ends).map_or(Time::ZERO, |link| link.delay)
        };
        // A frame's time is rounded to nanoseconds, up at one link and down at another.
        let usual = self.hops.iter().map(sending).min().unwrap_or_default() + Time::nanos(2);
        let last = self.hops.len();
        (1..).zip(&self.hops).map(move |(number, own @ (ends, hop))| {
            let reordering = if number == last { self.reordering } else { Time::ZERO };
            (*ends, Time::nanos(hop.queueing_ns) - reordering + (sending(own) - usual))
        })
    }

    /// Returns the time that the packet waited in adapters, queues and decoders.
    pub(crate) fn waited(&self) -> Time {
        let waits = |&(_, mut hop): &(_, Parts)| hop.waits_mut().map(|wait| *wait);
        Time::nanos(self.hops.iter().flat_map(waits).sum())
    }

    /// Returns the time that the packet was being sent or propagated.
    pub(crate) fn on_wires(&self) -> Time {
        Time::nanos(self.hops.iter().map(|(_, hop)| hop.wire_ns).sum())
    }

    /// Counts what the packet waited beyond `longest` as the machine's lateness, taking from each wait alike.
    pub(crate) fn blame_machine_beyond(&mut self, longest: Time) {
        let waited = self.waited();
        let share = (waited - longest).as_nanos() as f64 / waited.as_nanos().max(1) as f64;
        for (_, hop) in &mut self.hops {
            let mut moved = 0;
            for wait in hop.waits_mut() {
                let part = (*wait as f64 * share) as u64;
                *wait -= part;
                moved += part;
            }
            hop.lateness_ns += moved;
        }
    }
}

/// A followed packet that a link has lost.
pub(crate) struct Loss {
    pub(crate) started: Time,
    pub(crate) source: NodeId,
    pub(crate) link: [NodeId; 2],
}

impl Loss {
    /// Returns the loss with which the `notes` of a journey end, if they do.
    pub(crate) fn of(notes: &[Note]) -> Option<Self> {
        let Event::Dropped(DropReason::LinkLoss | DropReason::LinkDown) = notes.last()?.event
        else {
            return None;
        };
        let link = notes.iter().rev().find_map(|note| match note.event {
            Event::Left(way, _) | Event::Queued { way, .. } => Some([note.node, way.to]),
            _ => None,
        })?;
        Some(Self { started: notes[0].at, source: notes[0].node, link })
    }
}

fn longest_crossing(tables: &Tables, ends: [NodeId; 2], len: usize) -> Option<u64> {
    let link = link_between(tables, ends)?.degraded(tables.worst_degradation(ends.into()));
    Some(link.longest_crossing(len).as_nanos())
}

fn link_between(tables: &Tables, [from, to]: [NodeId; 2]) -> Option<Link> {
    let port = match from.host() {
        Some(adapter) => tables.adapters.get(adapter.index())?,
        None => tables.routers.get(from.position(0))?.ports.iter().find(|port| port.peer == to)?,
    };
    Some(port.link)
}

/// The means over the slowest 1% of a traffic's packets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tail {
    /// The number of packets that were followed to their end. `packets` is the number of them that make the tail.
    pub(crate) followed: usize,
    pub(crate) packets: usize,
    /// The mean latency of the tail's packets, as measured independently of the parts.
    pub(crate) latency_ns: u64,
    #[serde(flatten)]
    pub(crate) parts: Parts,
    /// The part of the queueing that was spent in the last adapter, to restore the order.
    #[serde(default)]
    reordering_ns: u64,
    pub(crate) worst_hop: WorstHop,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct WorstHop {
    pub(crate) from: NodeId,
    pub(crate) to: NodeId,
    /// All the nanoseconds that the hop cost. `cause` names the largest part of them, and `cause_ns` is its size.
    total_ns: u64,
    cause: String,
    cause_ns: u64,
}

impl Tail {
    /// Returns the tail of `all` packets that were followed, each with its measured latency. In a live run, latency
    /// beyond the time in the fabric counts as the machine's lateness. `named` gives a hop's ends as results show them.
    pub(crate) fn of(
        mut all: Vec<(Time, Split)>,
        is_live: bool,
        named: impl Fn([NodeId; 2]) -> [NodeId; 2],
    ) -> Option<Self> {
        all.sort_by_key(|(latency, split)| (std::cmp::Reverse(*latency), split.started));
        let (slowest, mut parts) = (&all[..all.len().div_ceil(100)], Parts::default());
        let mut hops = BTreeMap::<_, Parts>::new();
        for (latency, split) in slowest {
            for &(ends, hop) in &split.hops {
                parts.add(hop);
                hops.entry(named(ends)).or_default().add(hop);
            }
            parts.lateness_ns += (*latency - split.took).as_nanos() * u64::from(is_live);
        }
        let total = |hop: &Parts| hop.all().iter().sum::<u64>();
        let ([from, to], hop) = hops.into_iter().rev().max_by_key(|(_, hop)| total(hop))?;
        let (packets, hop) = (slowest.len(), hop.over(slowest.len()));
        let (cause_ns, (cause, _)) = hop.all().into_iter().zip(Parts::NAMES).max()?;
        Some(Self {
            followed: all.len(),
            packets,
            latency_ns: slowest.iter().map(|packet| packet.0.as_nanos()).sum::<u64>()
                / packets as u64,
            parts: parts.over(packets),
            reordering_ns: (slowest.iter().map(|(_, split)| split.reordering.as_nanos()))
                .sum::<u64>()
                .min(parts.queueing_ns)
                / packets as u64,
            worst_hop: WorstHop { from, to, total_ns: total(&hop), cause: cause.into(), cause_ns },
        })
    }

    /// Returns the summary that follows the traffic's name, with `arrow` between the ends of a hop.
    pub(crate) fn sentence(&self, arrow: &str) -> String {
        let share = |nanos: u64| nanos as f64 / self.latency_ns.max(1) as f64;
        let mut parts: Vec<_> = self.parts.all().into_iter().zip(Parts::NAMES).collect();
        parts.retain(|part| share(part.0) >= NOTABLE);
        parts.sort_by_key(|part| std::cmp::Reverse(part.0));
        let parts =
            parts.iter().map(|(nanos, name)| format!("{:.0}% {}", share(*nanos) * 100.0, name.1));
        let WorstHop { from, to, total_ns, cause, cause_ns } = &self.worst_hop;
        let cause = match &cause[..] {
            "paused" => "pauses",
            "source" => "the wait at the source",
            "wire" => "the wire",
            "lateness" => "the machine's lateness",
            other => other,
        };
        let [latency, own, total] = [self.latency_ns, *cause_ns, *total_ns].map(units::time);
        let reordering = (share(self.reordering_ns) >= NOTABLE).then(|| {
            let time = units::time(self.reordering_ns);
            format!(" Of the queueing, {time} was at the last adapter, to restore the order.")
        });
        let hop = (share(*total_ns) >= TELLING_HOP).then(|| {
            format!(" Worst hop: {cause} at {from} {arrow} {to} ({own} of that hop's {total}).")
        });
        format!(
            "the slowest 1% took {latency}: {}.{}{}",
            parts.collect::<Vec<_>>().join(", "),
            reordering.unwrap_or_default(),
            hop.unwrap_or_default()
        )
    }
}
