//! The flows of a run: which start when, how long each would take alone, and what became of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xorfabric_dataplane::{Census, FlowOrder, FlowReport, add_each};
use xorfabric_proto::random::Rng;
use xorfabric_proto::table::Link;
use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN};
use xorfabric_proto::wire::int;
use xorfabric_proto::wire::reliable::HEADERS_LEN;
use xorfabric_proto::{HostId, Rate, Time, build};

use super::{Counts, FlowResult, Map, Schedule, TrafficResult, fairness};
use crate::Case;
use crate::import::Listed;
use crate::scenario::{Stream, Supply};

/// A host's flows take these source ports in turn.
const PORTS: std::ops::Range<u32> = 10_000..60_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    pub(crate) stream: u16,
    /// Its hosts, and the adapter of each that it uses.
    pub(crate) ends: [HostId; 2],
    pub(crate) adapters: [HostId; 2],
    pub(crate) class: u8,
    pub(crate) port: u16,
    /// The destination port that its list gives it. That only names it.
    pub(crate) listed_port: Option<u16>,
    pub(crate) bytes: u64,
    pub(crate) start: Time,
    pub(super) stop: Time,
    /// Its time alone, if a path joins its hosts.
    pub(crate) ideal: Option<Time>,
    /// From its start until its source knew that all had come.
    pub(crate) completion: Option<Time>,
    /// Whether it was given up at its `stop`.
    pub(super) was_stopped: bool,
    /// The IP bytes that its destination took between the warm-up and the end of the duration.
    pub(super) watched_bytes: u64,
}

impl Flow {
    pub(crate) fn slowdown(&self) -> Option<f64> {
        Some((self.completion?.as_nanos() as f64 / self.ideal?.as_nanos().max(1) as f64).max(1.0))
    }
}

/// The IP bytes that carry a `payload` in packets of `packet_len`.
pub(super) fn ip_bytes(payload: u64, packet_len: usize) -> u64 {
    payload + payload.div_ceil((packet_len - HEADERS_LEN) as u64) * HEADERS_LEN as u64
}

/// The time until `bytes` in packets of `packet_len` have crossed idle `links`, and the answer is back. Each
/// router stores and forwards.
fn ideal(links: &[Link], bytes: u64, packet_len: usize, has_int: bool) -> Time {
    let payload = (packet_len - HEADERS_LEN) as u64;
    let (before, last_len) =
        ((bytes - 1) / payload, ((bytes - 1) % payload) as usize + 1 + HEADERS_LEN);
    let nanos = |link: &Link, len: usize| {
        let len = TAGGED_LEN + len;
        ethernet::wire_len(len) as f64 * 8e9 / link.top_rate(len).as_bps() as f64
    };
    // When the first packet and the last have left each link, but for its delay; and the gap between full ones.
    let (mut first, mut last, mut gap, mut fixed) = (0.0, 0.0, 0f64, 0.0);
    for (routers, link) in links.iter().enumerate() {
        let added = if has_int { int::SOURCE_LEN + routers * int::HOP_LEN } else { 0 };
        let full = nanos(link, packet_len + added);
        (first, gap) = (first + full.ceil(), gap.max(full));
        let free = before.checked_sub(1).map_or(0.0, |others| first + others as f64 * gap);
        last = free.max(last) + nanos(link, last_len + added).ceil();
        fixed += nanos(link, HEADERS_LEN).ceil()
            + (link.delay + link.reversed().delay).as_nanos() as f64;
    }
    Time::nanos((last + fixed) as u64)
}

/// The flows of the stream with this `index`, with times counted from the start of the traffic.
fn arrivals(index: usize, stream: &Stream, seed: u64) -> Vec<Listed> {
    let cdf = match stream.flows().map(|flows| &flows.supply) {
        None => return Vec::new(),
        Some(Supply::Drawn(cdf)) => cdf,
        Some(Supply::Listed(all)) => {
            let moved = |flow: &Listed| Listed {
                start: stream.start + flow.start,
                stop: (stream.start + flow.stop).min(stream.give_up),
                ..*flow
            };
            return all.iter().map(moved).filter(|flow| flow.start < stream.stop).collect();
        }
    };
    let [mut sizes, mut targets] =
        [2, 3].map(|purpose| Rng::new(seed, &stream.name, u64::MAX - purpose));
    let mut draw = |ends, start| Listed {
        ends,
        class: None,
        port: None,
        bytes: cdf.size_at(sizes.fraction()),
        start,
        stop: stream.give_up,
    };
    if stream.bps.is_some() {
        return Schedule::of([(index, stream)].into_iter(), seed)
            .map(|due| draw([due.from, due.to], due.due))
            .collect();
    }
    let senders = stream.senders.iter().filter(|_| stream.start < stream.stop);
    senders
        .map(|sender| {
            draw(
                [sender.host, sender.target(targets.below(sender.target_count() as u64) as usize)],
                stream.start,
            )
        })
        .collect()
}

/// All flows of a run, in the order of their starts. It depends on the scenario alone.
pub(crate) struct Workload<'a> {
    pub(super) case: &'a Case,
    pub(crate) flows: Vec<Flow>,
    /// For each stream, the IP bytes that its TCP has received in each interval.
    pub(super) tcp_bytes: Vec<Vec<u64>>,
}

/// What the hosts of one machine know of the flows over TCP.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct TcpPart {
    /// The number of each, its completion if its source is there, and its watched bytes if its destination is.
    flows: Vec<(usize, Option<Time>, u64)>,
    bytes: Vec<Vec<u64>>,
}

impl<'a> Workload<'a> {
    pub(crate) fn tcp_part(&self) -> TcpPart {
        let known = self
            .flows
            .iter()
            .enumerate()
            .map(|(id, flow)| (id, flow.completion, flow.watched_bytes));
        let flows =
            known.filter(|&(_, completion, bytes)| completion.is_some() || bytes > 0).collect();
        TcpPart { flows, bytes: self.tcp_bytes.clone() }
    }

    pub(crate) fn add(&mut self, part: TcpPart) {
        for (id, completion, bytes) in part.flows {
            if let Some(flow) = self.flows.get_mut(id) {
                (flow.completion, flow.watched_bytes) =
                    (flow.completion.or(completion), flow.watched_bytes + bytes);
            }
        }
        self.tcp_bytes.iter_mut().zip(part.bytes).for_each(|(sums, own)| add_each(sums, &own));
    }

    pub(crate) fn new(case: &'a Case) -> Self {
        let (mut map, mut flows, seed) = (Map::new(&case.plan), Vec::new(), case.scenario.seed);
        for (index, stream) in case.streams.iter().enumerate() {
            let mut rng = Rng::new(seed, &stream.name, u64::MAX - 1);
            flows.extend(arrivals(index, stream, seed).into_iter().map(|listed| {
                let Listed { ends, class, port, bytes, start, stop } = listed;
                let adapters = map.adapters_between(ends, &mut rng);
                Flow {
                    stream: index as u16,
                    ends,
                    adapters,
                    class: stream.class.or(class).unwrap_or(0),
                    port: 0,
                    listed_port: port,
                    bytes,
                    start,
                    stop,
                    ideal: map
                        .paths(ends)
                        .map(|links| ideal(&links, bytes, stream.size, case.asks_for_int))
                        .min(),
                    completion: None,
                    was_stopped: false,
                    watched_bytes: 0,
                }
            }));
        }
        flows.sort_by_key(|flow| flow.start);
        let mut ports = vec![PORTS.cycle(); map.host_count()];
        for flow in &mut flows {
            flow.port = ports[flow.ends[0].index()].next().unwrap_or_default() as u16;
        }
        Self { case, flows, tcp_bytes: vec![Vec::new(); case.streams.len()] }
    }

    pub(super) fn stream(&self, flow: &Flow) -> &'a Stream {
        &self.case.streams[usize::from(flow.stream)]
    }

    /// The kernel's congestion control for a flow, if it is TCP.
    pub(super) fn congestion(&self, flow: &Flow) -> Option<&'a str> {
        self.stream(flow).flows()?.tcp.as_deref()
    }

    /// Those that the adapters send.
    pub(crate) fn orders(&self) -> Vec<FlowOrder> {
        let order = |(id, flow): (u32, &Flow)| {
            let Flow { port, class, bytes, start, stop, .. } = *flow;
            let packet_len = self.stream(flow).size as u16;
            build!(FlowOrder {
                id,
                label: flow.stream,
                ends: flow.adapters,
                port,
                class,
                bytes,
                packet_len,
                start,
                stop
            })
        };
        (0..)
            .zip(&self.flows)
            .filter(|(_, flow)| self.congestion(flow).is_none())
            .map(order)
            .collect()
    }

    /// Takes the adapters' `report`, and replaces the `results` of all streams of flows.
    pub(crate) fn finish(
        mut self,
        report: &FlowReport,
        census: &Census,
        results: &mut [TrafficResult],
    ) -> Vec<Flow> {
        let (scenario, streams) = (&self.case.scenario, &self.case.streams);
        let is_reliable = |stream: &Stream| stream.flows().is_some_and(|flows| flows.tcp.is_none());
        for (flow, outcome) in self.flows.iter_mut().zip(&report.outcomes) {
            if is_reliable(&streams[usize::from(flow.stream)]) {
                (flow.completion, flow.watched_bytes) =
                    (outcome.finished.map(|at| at - flow.start), outcome.watched_bytes);
            }
        }
        let end = scenario.duration + scenario.drain_timeout;
        for flow in &mut self.flows {
            flow.was_stopped = flow.completion.is_none() && flow.stop <= end;
        }
        let mut by_stream = vec![Vec::new(); streams.len()];
        self.flows.iter().for_each(|flow| by_stream[usize::from(flow.stream)].push(flow));

        let bps = |bytes: u64| bytes as f64 * 8.0 / (scenario.duration - scenario.warmup).as_secs();
        for (index, (stream, own)) in streams.iter().zip(by_stream).enumerate() {
            let Some(flows) = stream.flows() else { continue };
            let (mut by_source, mut offered) = (BTreeMap::<_, u64>::new(), 0);
            for flow in
                own.iter().filter(|flow| flow.start >= scenario.warmup || flow.watched_bytes > 0)
            {
                *by_source.entry(flow.ends[0]).or_default() += flow.watched_bytes;
                offered += if flow.start >= scenario.warmup {
                    ip_bytes(flow.bytes, stream.size)
                } else {
                    0
                };
            }
            let (shares, delivered) = (
                by_source.values().copied().map(bps).collect::<Vec<_>>(),
                by_source.values().sum(),
            );
            let host_rate = scenario
                .topology
                .host_rate
                .filter(|&rate| rate != Rate::UNLIMITED && stream.source_count() > 0);
            let load = |bytes| {
                host_rate
                    .map(|rate| bps(bytes) / rate.as_bps() as f64 / stream.source_count() as f64)
            };
            let packets = report.packets.get(index).filter(|_| is_reliable(stream));
            let counts = packets.map(|packets| {
                let (delivered, corrupt, duplicated, reordered) =
                    (packets.delivered, packets.corrupt, packets.duplicated, packets.reordered);
                Counts {
                    offered: packets.sent,
                    delivered,
                    corrupt,
                    duplicated,
                    reordered,
                    ..Counts::default()
                }
                .settled(census, index)
            });
            results[index] = TrafficResult {
                counts,
                throughput_bps: Some(bps(delivered)),
                fairness: fairness(&shares),
                shares,
                latency_ns: packets.map(|packets| packets.latency_ns),
                latency_curve: report.curves.get(index).cloned().unwrap_or_default(),
                bytes_by_interval: std::mem::take(&mut self.tcp_bytes[index]),
                flows: Some(FlowResult {
                    offered_load: load(offered),
                    achieved_load: load(delivered),
                    retransmitted: packets.map(|packets| packets.retransmitted),
                    stopped: own.iter().filter(|flow| flow.was_stopped).count(),
                    ..FlowResult::of(&own, scenario.warmup, &flows.buckets)
                }),
                ..TrafficResult::default()
            };
        }
        self.flows
    }
}
