//! What became of each stream's packets.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Range;
use xorfabric_dataplane::{Delivery, Rates, Watchlist};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize, Serializer};
use xorfabric_dataplane::{Accounting, Distribution, Recorder, add_each};
use xorfabric_proto::wire::udp::Datagram;
use xorfabric_proto::{HostId, Time, address};

use super::backlog::Backlog;
use super::{Ended, FlowResult, Sample, Seen};
use crate::jobs::ScheduleResult;
use crate::jobs::collective::CollectiveResult;
use crate::journey::Tail;
use crate::probe::Probe;
use crate::scenario::Stream;
use crate::traffic::Intervals;

/// The result of one traffic. What the kernel's TCP or a program hides is absent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TrafficResult {
    #[serde(flatten, serialize_with = "or_nulls")]
    pub(crate) counts: Option<Counts>,
    pub(crate) throughput_bps: Option<f64>,
    /// The throughput of a mean source, as a share of `host_rate`.
    #[serde(default)]
    pub(crate) accepted_load: Option<f64>,
    /// Whether the fabric fell ever further behind what was offered.
    #[serde(default)]
    pub(crate) saturated: Option<bool>,
    /// The backlog from which `saturated` is judged, for a traffic of packets.
    #[serde(skip)]
    pub(super) backlog: Backlog,
    /// Jain's index of the throughputs of the traffic's sources.
    pub(crate) fairness: Option<f64>,
    /// The throughput of each source in bits per second, in the order of the hosts.
    #[serde(skip)]
    pub(crate) shares: Vec<f64>,
    pub(crate) latency_ns: Option<Distribution>,
    /// The latency's CCDF: nanoseconds, each with the share of packets that took at least as long.
    #[serde(default)]
    pub(crate) latency_curve: Vec<(u64, f64)>,
    /// In a live run, the time in the fabric of the followed packets that no stall disturbed.
    #[serde(default)]
    pub(crate) latency_without_machine_ns: Option<Distribution>,
    /// The CCDF of `latency_without_machine_ns`, in the form of `latency_curve`.
    #[serde(default)]
    pub(crate) latency_without_machine_curve: Vec<(u64, f64)>,
    #[serde(default)]
    pub(crate) tail: Option<Tail>,
    /// The IP bytes that hosts received in each interval.
    #[serde(skip)]
    pub(crate) bytes_by_interval: Vec<u64>,
    /// What the flows of `report.flows` delivered in each interval.
    #[serde(skip)]
    pub(crate) rates: Rates,
    /// The percentiles of the latency of which the machine makes up a good part.
    pub(crate) noisy_percentiles: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) flows: Option<FlowResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) collective: Option<CollectiveResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) schedule: Option<ScheduleResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) commands: Option<Vec<Ended>>,
}

impl TrafficResult {
    /// Returns what follows the traffic's name or figures wherever they are shown. It is empty below saturation.
    pub(crate) fn saturation_remark(&self) -> &'static str {
        if self.saturated == Some(true) { " (saturated)" } else { "" }
    }
}

/// What a host measured of a packet that is followed through the fabric.
#[derive(Clone, Copy)]
pub(crate) struct Timed {
    /// The key of the notes on the packet.
    pub(crate) key: u64,
    pub(crate) due: Time,
    pub(crate) latency: Time,
}

/// The packet counts of one traffic. `offered = refused + sent`, and `sent = delivered + lost + stuck`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    pub(crate) offered: u64,
    pub(crate) refused: u64,
    pub(crate) sent: u64,
    pub(crate) delivered: u64,
    pub(crate) lost: u64,
    pub(crate) stuck: u64,
    /// Arrivals with a wrong byte. They are not delivered.
    pub(crate) corrupt: u64,
    /// Further arrivals of a packet that was delivered.
    pub(crate) duplicated: u64,
    /// Deliveries after that of a later packet between the same two hosts (RFC 4737).
    pub(crate) reordered: u64,
}

impl Counts {
    /// Returns the counts with `refused`, `sent`, `stuck` and `lost` filled in from the `accounting` of this `stream`.
    pub(super) fn settled(self, accounting: &Accounting, stream: usize) -> Self {
        let (refused, stuck) = (accounting.refused[stream], accounting.in_flight[stream]);
        let sent = self.offered.saturating_sub(refused);
        Self { refused, sent, stuck, lost: sent.saturating_sub(self.delivered + stuck), ..self }
    }
}

fn or_nulls<S: Serializer>(counts: &Option<Counts>, serializer: S) -> Result<S::Ok, S::Error> {
    let Some(counts) = counts else {
        let fields = serde_json::json!(Counts::default());
        return serializer
            .collect_map(fields.as_object().into_iter().flatten().map(|(name, _)| (name, ())));
    };
    counts.serialize(serializer)
}

/// Returns Jain's index: 1 if all `shares` are equal, and 1/n if one of n has all. It is `None` if all are zero.
pub(crate) fn fairness<'a>(shares: impl IntoIterator<Item = &'a f64>) -> Option<f64> {
    let add = |[count, sum, squares]: [f64; 3], share: &f64| {
        [count + 1.0, sum + share, squares + share * share]
    };
    let [count, sum, squares] = shares.into_iter().fold([0.0; 3], add);
    (sum > 0.0).then(|| (sum * sum / (count * squares)).min(1.0))
}

#[derive(Serialize, Deserialize)]
struct StreamTally {
    size: usize,
    counts: Counts,
    /// For each sender, its deliveries within the window. A sender that neither offers nor delivers in it has no entry.
    in_window: FxHashMap<HostId, u64>,
    latency: Recorder,
    backlog: Backlog,
    bytes_by_interval: Vec<u64>,
    rates: Rates,
    #[serde(skip)]
    senders: FxHashMap<HostId, Sequences>,
    /// The host of each sender, which is an adapter.
    #[serde(skip)]
    owners: FxHashMap<HostId, HostId>,
}

/// The sequence numbers of one sender.
#[derive(Default)]
struct Sequences {
    /// The number of its next packet.
    next: u64,
    delivered: Seen,
    /// The highest number that each host has got, at least while a lower one may still come.
    highest: FxHashMap<HostId, u64>,
}

impl Sequences {
    /// Notes that the host `to` has got this `sequence` number, and returns whether it has got a higher one before.
    fn is_overtaken(&mut self, to: HostId, sequence: u64) -> bool {
        if self.highest.len() == self.highest.capacity() {
            let floor = self.delivered.floor().min(sequence);
            self.highest.retain(|_, highest| *highest > floor);
            self.highest.reserve(self.highest.len());
        }
        let highest = self.highest.entry(to).or_default();
        *highest = sequence.max(*highest);
        sequence < *highest
    }
}

/// What the hosts of one machine have counted.
#[derive(Serialize, Deserialize)]
pub(crate) struct Counted(Vec<StreamTally>);

pub(crate) struct Tally {
    streams: Vec<StreamTally>,
    host_count: usize,
    /// The measured time, from the end of the warm-up to the end of the traffic.
    window: Range<Time>,
    intervals: Intervals,
    watchlist: Watchlist,
    sample: Sample,
    /// The packets of `sample` that have arrived.
    pub(crate) followed: Vec<Timed>,
    /// The time, the latency, the stream and the source of each packet that has yet to leave its backlog.
    unsettled: Vec<(Time, Time, usize, HostId)>,
}

impl Tally {
    pub(crate) fn new(streams: &[Stream], host_count: usize, window: Range<Time>) -> Self {
        let tally = |stream: &Stream| StreamTally {
            size: stream.size,
            counts: Counts::default(),
            in_window: FxHashMap::default(),
            latency: Recorder::fine(),
            backlog: Backlog::new(stream, window.start),
            bytes_by_interval: Vec::new(),
            rates: Rates::default(),
            senders: FxHashMap::default(),
            owners: stream.senders.iter().map(|sender| (sender.host, sender.owner)).collect(),
        };
        let (streams, intervals, sample) =
            (streams.iter().map(tally).collect(), Intervals::NONE, Sample::default());
        Self {
            streams,
            host_count,
            window,
            intervals,
            watchlist: Watchlist::default(),
            sample,
            followed: Vec::new(),
            unsettled: Vec::new(),
        }
    }

    /// Returns a tally that also keeps what a report needs: the bytes in these `intervals`, those of the flows on
    /// the `watchlist`, and the `sample`'s latencies.
    pub(crate) fn observing(
        self,
        intervals: Intervals,
        watchlist: &Watchlist,
        sample: Sample,
    ) -> Self {
        Self { intervals, watchlist: watchlist.clone(), sample, ..self }
    }

    /// Accepts any sequence number from senders that are not `here`, since this tally does not see what they send.
    pub(crate) fn trust_others(&mut self, streams: &[Stream], here: impl Fn(HostId) -> bool) {
        for (tally, stream) in self.streams.iter_mut().zip(streams) {
            let others =
                stream.senders.iter().map(|sender| sender.host).filter(|&host| !here(host));
            let trusted = || Sequences { next: u64::MAX, ..Sequences::default() };
            tally.senders.extend(others.map(|host| (host, trusted())));
        }
    }

    pub(crate) fn into_counted(self) -> Counted {
        Counted(self.streams)
    }

    pub(crate) fn add(&mut self, Counted(streams): Counted) {
        for (sum, own) in self.streams.iter_mut().zip(streams) {
            let Counts { offered, delivered, corrupt, duplicated, reordered, .. } = &mut sum.counts;
            (*offered, *delivered) =
                (*offered + own.counts.offered, *delivered + own.counts.delivered);
            (*corrupt, *duplicated) =
                (*corrupt + own.counts.corrupt, *duplicated + own.counts.duplicated);
            *reordered += own.counts.reordered;
            own.in_window
                .into_iter()
                .for_each(|(host, count)| *sum.in_window.entry(host).or_default() += count);
            sum.latency.merge(&own.latency);
            sum.backlog.add(&own.backlog);
            add_each(&mut sum.bytes_by_interval, &own.bytes_by_interval);
            sum.rates.merge(&own.rates);
        }
    }

    pub(crate) fn offer(&mut self, probe: &Probe) {
        let stream = &mut self.streams[probe.stream];
        stream.counts.offered += 1;
        stream.backlog.offer(probe.from, probe.due);
        if self.window.contains(&probe.due) {
            stream.in_window.entry(probe.from).or_default();
        }
        stream.senders.entry(probe.from).or_default().next = probe.sequence + 1;
    }

    /// Counts a UDP payload that arrived at the port of `stream` on the host `to`.
    pub(crate) fn receive(
        &mut self,
        now: Time,
        stream: usize,
        from: Ipv4Addr,
        to: HostId,
        payload: &[u8],
    ) {
        let Some(tally) = self.streams.get(stream) else { return };
        let probe = address::host_at(from, self.host_count)
            .filter(|_| Datagram::LEN + payload.len() == tally.size)
            .and_then(|from| Probe::parse(stream, from, to, payload));
        self.count(now, stream, probe);
        self.settle();
    }

    /// Counts a packet of `stream` that has arrived `now`. Its `probe` is `None` if it is damaged. Packets for
    /// different hosts may be counted in any order, and [`Self::settle`] must follow.
    pub(crate) fn count(&mut self, now: Time, stream: usize, probe: Option<Probe>) {
        let tally = &mut self.streams[stream];
        // A packet that was never sent cannot be intact either.
        let sender = probe.and_then(|probe| {
            tally.senders.get_mut(&probe.from).filter(|sender| probe.sequence < sender.next)
        });
        let Some((probe, sender)) = probe.zip(sender) else {
            tally.counts.corrupt += 1;
            return;
        };
        if !sender.delivered.insert(probe.sequence) {
            tally.counts.duplicated += 1;
            return;
        }
        let latency = now - probe.due;
        tally.counts.delivered += 1;
        self.unsettled.push((now, latency, stream, probe.from));
        tally.counts.reordered += u64::from(sender.is_overtaken(probe.to, probe.sequence));
        if self.window.contains(&now) {
            *tally.in_window.entry(probe.from).or_default() += 1;
        }
        // The due time decides, so that a packet that arrives only during the drain counts too.
        if probe.due >= self.window.start {
            tally.latency.record(latency.as_nanos());
            let key = self.sample.key_of_probe(stream, probe.from, probe.sequence);
            self.followed.extend(key.map(|key| Timed { key, due: probe.due, latency }));
        }
        let bytes = tally.size as u64;
        self.intervals.add(&mut tally.bytes_by_interval, now, bytes);
        if !self.watchlist.is_empty()
            && let Some(interval) = self.intervals.at(now)
        {
            let delivery = Delivery {
                label: stream as u16,
                flow: None,
                ends: [probe.from, probe.to],
                interval,
                bytes,
            };
            self.watchlist.record(&mut tally.rates, delivery);
        }
    }

    /// Finishes counting the packets so far. No packet that arrived earlier may be counted after this.
    #[inline]
    pub(crate) fn settle(&mut self) {
        let needs_order = |&(_, latency, stream, source): &(_, _, usize, _)| {
            self.streams[stream].backlog.is_quickest(source, latency)
        };
        if self.unsettled.len() > 1 && self.unsettled.iter().any(needs_order) {
            self.unsettled.sort_unstable();
        }
        for (now, latency, stream, source) in self.unsettled.drain(..) {
            self.streams[stream].backlog.deliver(source, now, latency);
        }
    }

    /// Returns the result of each stream, given the `accounting` of the packets that were refused or
    /// are still in flight.
    pub(crate) fn finish(self, accounting: &Accounting) -> Vec<TrafficResult> {
        let seconds = (self.window.end - self.window.start).as_secs();
        let result = |(index, tally): (usize, StreamTally)| {
            let bps = |packets: u64| (packets * tally.size as u64 * 8) as f64 / seconds;
            let mut by_host = BTreeMap::<_, u64>::new();
            for (sender, packets) in &tally.in_window {
                *by_host.entry(tally.owners.get(sender).unwrap_or(sender)).or_default() += packets;
            }
            let shares: Vec<_> = by_host.into_values().map(bps).collect();
            TrafficResult {
                counts: Some(tally.counts.settled(accounting, index)),
                throughput_bps: Some(bps(tally.in_window.values().sum())),
                fairness: fairness(&shares),
                shares,
                backlog: tally.backlog,
                latency_ns: Some(tally.latency.distribution()),
                latency_curve: tally.latency.curve(),
                bytes_by_interval: tally.bytes_by_interval,
                rates: tally.rates,
                ..TrafficResult::default()
            }
        };
        self.streams.into_iter().enumerate().map(result).collect()
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::scenario::testing::streams;

    #[test]
    fn each_kind_of_harm_is_counted_exactly() {
        let streams = streams("from='h0', to='h1', rate='1M', size=100");
        let mut tally = Tally::new(&streams, 4, Time::millis(2)..Time::millis(12));
        let (from, to) = (HostId::new(0), HostId::new(1));
        let probe = |sequence| Probe { stream: 0, from, to, sequence, due: Time::millis(sequence) };
        (0..10).for_each(|sequence| tally.offer(&probe(sequence)));

        // 2 and 3 are overtaken, 4 comes twice, 5 is damaged, 6 is lost, and 7 comes in the drain.
        for (at, sequence) in [(1, 0), (3, 1), (5, 4), (6, 2), (7, 3), (8, 4), (9, 5), (17, 7)] {
            let mut payload = [0; 72];
            probe(sequence).emit_payload(&mut payload);
            payload[40] ^= u8::from(sequence == 5);
            tally.receive(Time::millis(at), 0, address::of_host(from), to, &payload);
        }
        let mut accounting = Accounting::default();
        accounting.refused.push(1);
        accounting.in_flight.push(1);
        let result = tally.finish(&accounting).remove(0);
        let (found, latency) = (result.counts.unwrap(), result.latency_ns.unwrap());
        assert_eq!(
            (found.offered, found.sent, found.delivered, found.lost, found.stuck),
            (10, 9, 6, 2, 1)
        );
        assert_eq!((found.corrupt, found.duplicated, found.reordered), (1, 1, 2));
        assert_eq!(result.throughput_bps, Some(4.0 * 800.0 / 0.01));
        assert_eq!((latency.samples, latency.max), (4, Some(10_000_000)));
    }
}
