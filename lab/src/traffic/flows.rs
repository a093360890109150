//! The flows of a run: when each starts, its ideal FCT, and its outcome.

use crate::jobs::JobResult;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::iter::Cycle;
use std::ops::Range;
use xorfabric_dataplane::{Rates, Watchlist};

use serde::{Deserialize, Serialize};
use xorfabric_dataplane::{Accounting, FlowReport, FlowSpec, RunSpec, add_each};
use xorfabric_proto::random::Rng;
use xorfabric_proto::table::Link;
use xorfabric_proto::wire::ethernet::{self, TAGGED_LEN};
use xorfabric_proto::wire::flow::HEADERS_LEN;
use xorfabric_proto::wire::int;
use xorfabric_proto::{FlowId, HostId, Rate, Time, nanos};

use super::completion::FlowResult;
use super::intervals::Intervals;
use super::multihoming::{Multihoming, Placement};
use super::open_loop::OpenLoop;
use super::tally::{Counts, TrafficResult, fairness};
use crate::import::LARGEST_FLOW;
use crate::map::Map;
use crate::scenario::{Case, Stream, Supply, decades};
use crate::workload::{Context, NewFlow, Workload};

/// A host's flows take these source ports in turn.
const PORTS: Range<u16> = 10_000..60_000;

/// Connections are numbered from here, far above all flows.
const FIRST_CONNECTION: u32 = 1 << 31;

#[derive(Clone, Copy, Debug)]
pub(crate) struct FlowRecord {
    pub(crate) stream: u16,
    /// The source and destination hosts. `adapters` has the adapter that the flow uses on each.
    pub(crate) ends: [HostId; 2],
    pub(crate) adapters: [HostId; 2],
    pub(crate) class: u8,
    pub(crate) port: u16,
    connection: Option<FlowId>,
    pub(super) placement: Placement,
    /// The destination port that a flow list gives the flow. It is only a label in the records.
    pub(crate) listed_port: Option<u16>,
    pub(crate) bytes: u64,
    pub(crate) start: Time,
    pub(super) stop: Time,
    /// The flow's FCT if it were alone in the fabric, or `None` if no path joins its hosts.
    pub(crate) ideal: Option<Time>,
    /// The FCT: the time from the flow's start until its source knew that all had arrived.
    pub(crate) completion: Option<Time>,
    /// Whether the flow was given up at its `stop`.
    pub(super) was_stopped: bool,
    /// The IP bytes that the destination accepted between the warm-up and the end of the duration.
    pub(super) watched_bytes: u64,
}

impl FlowRecord {
    /// Returns what the sender's adapter is told of the flow, which has this `id` in a run of `case`.
    pub(super) fn spec(&self, id: FlowId, case: &Case) -> FlowSpec {
        let stream = &case.streams[usize::from(self.stream)];
        FlowSpec {
            label: self.stream,
            transport: stream.flows().map_or(0, |flows| flows.transport),
            entropy: self.port,
            spray: stream.flows().map(|flows| flows.spray).unwrap_or_default(),
            connection: self.connection,
            class: self.class,
            start: self.start,
            stop: self.stop,
            ..FlowSpec::new(id, self.adapters, self.bytes, stream.size as u16)
        }
    }
    pub(crate) fn slowdown(&self) -> Option<f64> {
        Some((self.completion?.as_nanos() as f64 / self.ideal?.as_nanos().max(1) as f64).max(1.0))
    }
}

/// Returns the IP bytes that carry `payload` bytes in packets of up to `packet_len` IP bytes.
pub(super) fn ip_bytes(payload: u64, packet_len: usize) -> u64 {
    payload + payload.div_ceil((packet_len - HEADERS_LEN) as u64) * HEADERS_LEN as u64
}

/// Returns the ideal FCT: the time until `bytes` in packets of `packet_len` have crossed idle `links`, and the last ACK
/// is back. Each router stores and forwards.
fn ideal(links: &[Link], bytes: u64, packet_len: usize, has_int: bool) -> Time {
    let payload = (packet_len - HEADERS_LEN) as u64;
    let (before, last_len) =
        ((bytes - 1) / payload, ((bytes - 1) % payload) as usize + 1 + HEADERS_LEN);
    let nanos = |link: &Link, len: usize| {
        let len = TAGGED_LEN + len;
        ethernet::wire_len(len) as f64 * 8e9 / link.top_rate(len).as_bps() as f64
    };
    // When the first and the last packet have left each link, without propagation; and the gap between full packets.
    let (mut first, mut last, mut gap, mut fixed) = (0.0, 0.0, 0f64, 0.0);
    for (routers, link) in links.iter().enumerate() {
        let added = if has_int { int::SOURCE_LEN + routers * int::HOP_LEN } else { 0 };
        let full = nanos(link, packet_len + added);
        (first, gap) = (first + full.ceil(), gap.max(full));
        let free = before.checked_sub(1).map_or(0.0, |others| first + others as f64 * gap);
        last = free.max(last) + nanos(link, last_len + added).ceil();
        fixed += nanos(&link.reversed(), HEADERS_LEN).ceil()
            + (link.delay + link.reversed().delay).as_nanos() as f64;
    }
    Time::nanos((last + fixed) as u64)
}

/// Gives each flow that a workload starts its adapters, its source port and its ideal FCT.
pub(super) struct FlowBuilder<'a> {
    case: &'a Case,
    map: Map<'a>,
    /// For each stream, the random numbers that choose among a host's adapters.
    rngs: Vec<Rng>,
    ports: Vec<Cycle<Range<u16>>>,
    /// The connection of each stream from one host to another.
    connections: FxHashMap<(u16, [HostId; 2]), Connection>,
}

/// What the messages of one connection have in common.
#[derive(Clone, Copy)]
struct Connection {
    id: FlowId,
    adapters: [HostId; 2],
    port: u16,
}

impl<'a> FlowBuilder<'a> {
    pub(super) fn new(case: &'a Case) -> Self {
        let map = Map::new(&case.plan);
        let rngs = case
            .streams
            .iter()
            .map(|stream| Rng::new(case.scenario.seed, &stream.name, u64::MAX - 1));
        Self {
            case,
            rngs: rngs.collect(),
            ports: vec![PORTS.cycle(); map.host_count()],
            map,
            connections: FxHashMap::default(),
        }
    }

    /// Returns why `new` cannot be sent, as the end of a sentence, if it cannot.
    pub(super) fn refusal(&self, new: &NewFlow) -> Option<String> {
        let NewFlow { source, destination, bytes, .. } = *new;
        if source == destination || source.max(destination).index() >= self.map.host_count() {
            Some(format!("from {source} to {destination}, which are not two hosts of the fabric"))
        } else if !(1..=LARGEST_FLOW).contains(&bytes) {
            Some(format!("of {bytes} bytes, not of 1 to {LARGEST_FLOW}"))
        } else {
            new.rate.filter(|rate| rate.as_bps() == 0).map(|_| "with a rate of 0".into())
        }
    }

    /// Returns the flow that the workload of a `stream` has asked for, sent by this `adapter` if that is fit for it.
    pub(super) fn build(
        &mut self,
        stream: u16,
        new: &NewFlow,
        adapter: Option<HostId>,
    ) -> FlowRecord {
        let own = &self.case.streams[usize::from(stream)];
        let ends = [new.source, new.destination];
        let rng = &mut self.rngs[usize::from(stream)];
        let pins = own.flows().map(|flows| &flows.pins);
        let pinned = ends.map(|host| pins.and_then(|pins| pins.of(host)));
        let pinned = if new.adapter.is_some() { [new.adapter, None] } else { pinned };
        let mut connection =
            self.connections.get(&(stream, ends)).copied().filter(|_| new.is_on_connection);
        let known = new.path.or(connection.map(|own| (own.adapters, own.port)));
        let adapters = match (known, adapter) {
            (Some((adapters, _)), _) => adapters,
            _ if pinned != [None; 2] => self.map.pinned_adapters(ends, pinned, rng),
            (_, Some(adapter)) if self.map.serves(adapter, new.destination) => {
                [adapter, self.map.nearest_adapter(adapter, new.destination, rng)]
            }
            _ => self.map.adapters_between(ends, rng),
        };
        let port = known.map_or_else(|| self.next_port(new.source), |(_, entropy)| entropy);
        if new.is_on_connection && connection.is_none() {
            let id = FlowId(FIRST_CONNECTION + self.connections.len() as u32);
            self.connections
                .insert((stream, ends), *connection.insert(Connection { id, adapters, port }));
        }
        let placement = match pins.is_some_and(|pins| pins.is_striped) && new.adapter.is_none() {
            _ if new.path.is_some() => Placement::Fixed,
            true => Placement::Striped,
            false => Placement::Movable,
        };
        let time = |links: &[_], bytes| ideal(links, bytes, own.size, self.case.asks_for_int);
        let mut ideals: Vec<_> =
            self.map.paths(ends).map(|links| time(&links, new.bytes)).collect();
        if placement == Placement::Striped {
            // Each stripe carries a share of the bytes by its rate, so the flow cannot end before any of them.
            let stripes = self.map.stripes(adapters);
            let rate = |links: &[Link]| {
                links.iter().map(|link| link.nominal_rate().as_bps()).min().unwrap_or(1) as f64
            };
            let total: f64 = stripes.iter().map(|links| rate(links)).sum();
            let bytes = |links| (new.bytes as f64 * rate(links) / total).ceil() as u64;
            ideals.extend(stripes.iter().map(|links| time(links, bytes(links))).max());
        }
        FlowRecord {
            ideal: ideals.into_iter().min(),
            stream,
            ends,
            adapters,
            class: own.class.or(new.class).unwrap_or(0),
            port,
            connection: connection.map(|own| own.id),
            placement,
            listed_port: new.listed_port,
            bytes: new.bytes,
            start: new.start,
            stop: new.stop.min(own.give_up),
            completion: None,
            was_stopped: false,
            watched_bytes: 0,
        }
    }

    fn next_port(&mut self, host: HostId) -> u16 {
        self.ports[host.index()].next().unwrap_or_default()
    }
}

/// What the workloads of a run have done.
pub(crate) struct Started<'a> {
    /// Their flows, in the order of their ids.
    pub(super) flows: Vec<FlowRecord>,
    pub(super) multihoming: Option<Multihoming<'a>>,
    /// The result of each job, with the number of its stream.
    pub(super) jobs: Vec<(usize, JobResult)>,
}

/// The open-loop flows of a run, in the order of their starts. They depend on the scenario alone.
pub(crate) struct FlowList<'a> {
    pub(crate) case: &'a Case,
    pub(crate) flows: Vec<FlowRecord>,
    /// For each stream, the IP bytes that its TCP has received in each interval.
    tcp_bytes: Vec<Vec<u64>>,
    /// For each stream over TCP, what the flows of the watchlist have delivered.
    tcp_rates: Vec<Rates>,
}

/// A flow over TCP, as the hosts at its ends know it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct TcpFlow {
    pub(super) id: usize,
    pub(super) stream: u16,
    pub(super) adapters: [HostId; 2],
    pub(super) class: u8,
    pub(super) port: u16,
    pub(super) bytes: u64,
    pub(super) start: Time,
    #[serde(with = "nanos")]
    pub(super) stop: Time,
}

/// The flows over TCP that start or end on one machine, in the order of their starts, and how they are measured.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TcpPlan {
    pub(super) flows: Vec<TcpFlow>,
    /// For each stream that uses TCP, the kernel's congestion control.
    pub(super) congestion: Vec<Option<String>>,
    pub(super) warmup: Time,
    pub(crate) duration: Time,
    pub(super) mtu: usize,
    pub(super) intervals: Intervals,
    pub(super) watchlist: Watchlist,
}

impl TcpPlan {
    pub(crate) fn is_empty(&self) -> bool {
        self.flows.is_empty()
    }
}

/// What the hosts of one machine know of the flows over TCP.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct TcpPart {
    /// For each flow: its id, its FCT if its source is on the machine, and its `watched_bytes` if its destination is.
    pub(super) flows: Vec<(usize, Option<Time>, u64)>,
    pub(super) bytes: Vec<Vec<u64>>,
    /// For each stream, what the flows of the watchlist have delivered.
    pub(super) rates: Vec<Rates>,
}

impl<'a> FlowList<'a> {
    /// Returns the plan of the flows over TCP that have an end which `is_here`.
    pub(crate) fn tcp_plan(&self, is_here: impl Fn(HostId) -> bool) -> TcpPlan {
        let Case { scenario, streams, plan, .. } = self.case;
        let own = self.flows.iter().enumerate().filter(|(_, flow)| {
            self.congestion(flow).is_some() && flow.adapters.into_iter().any(&is_here)
        });
        let flows =
            own.map(
                |(id, &FlowRecord { stream, adapters, class, port, bytes, start, stop, .. })| {
                    TcpFlow { id, stream, adapters, class, port, bytes, start, stop }
                },
            );
        TcpPlan {
            flows: flows.collect(),
            congestion: streams.iter().map(|stream| stream.flows()?.tcp.clone()).collect(),
            warmup: scenario.warmup,
            duration: scenario.duration,
            mtu: plan.tables.common.host_mtu,
            intervals: Intervals::of(self.case),
            watchlist: self.case.watched.flows.clone(),
        }
    }

    pub(crate) fn add(&mut self, part: TcpPart) {
        for (id, completion, bytes) in part.flows {
            if let Some(flow) = self.flows.get_mut(id) {
                (flow.completion, flow.watched_bytes) =
                    (flow.completion.or(completion), flow.watched_bytes.saturating_add(bytes));
            }
        }
        self.tcp_rates.iter_mut().zip(&part.rates).for_each(|(sums, own)| sums.merge(own));
        self.tcp_bytes.iter_mut().zip(part.bytes).for_each(|(sums, own)| add_each(sums, &own));
    }

    pub(crate) fn new(case: &'a Case) -> Self {
        let mut builder = FlowBuilder::new(case);
        let mut flows = Vec::new();
        for (index, stream) in case.streams.iter().enumerate() {
            // The flows get their ids once they are sorted. An open-loop workload has no use for ids.
            let add = &mut |new| {
                flows.push(builder.build(index as u16, &new, None));
                FlowId(0)
            };
            OpenLoop { index, stream, seed: case.scenario.seed }.start(&mut Context {
                now: stream.start,
                stop: stream.stop,
                add,
            });
        }
        flows.sort_by_key(|flow| flow.start);
        builder.ports.fill(PORTS.cycle());
        flows.iter_mut().for_each(|flow| flow.port = builder.next_port(flow.ends[0]));
        let count = case.streams.len();
        Self {
            case,
            flows,
            tcp_bytes: vec![Vec::new(); count],
            tcp_rates: vec![Rates::default(); count],
        }
    }

    pub(super) fn stream(&self, flow: &FlowRecord) -> &'a Stream {
        &self.case.streams[usize::from(flow.stream)]
    }

    /// Returns the kernel's congestion control for `flow`, if the flow uses TCP.
    pub(crate) fn congestion(&self, flow: &FlowRecord) -> Option<&'a str> {
        self.stream(flow).flows()?.tcp.as_deref()
    }

    /// Returns the flows that adapters send, which are all but those over TCP.
    pub(super) fn in_adapters(&self) -> impl Iterator<Item = (FlowSpec, Placement)> {
        let reliable = (0..).zip(&self.flows).filter(|(_, flow)| self.congestion(flow).is_none());
        reliable.map(|(id, flow)| (flow.spec(FlowId(id), self.case), flow.placement))
    }

    /// Returns the flows that adapters are given before the run. With multihoming, they get each when it is due.
    pub(crate) fn specs(&self) -> Vec<FlowSpec> {
        let are_held = self.case.has_multihoming();
        self.in_adapters().filter(|_| !are_held).map(|(spec, _)| spec).collect()
    }

    /// Returns what the fabric is to measure of the run, in these `intervals`.
    pub(crate) fn run_spec(&self, intervals: Intervals) -> RunSpec {
        let Case { scenario, streams, .. } = self.case;
        let has_multihoming = self.case.has_multihoming();
        let with_workload = (0..).zip(streams).filter(|(_, stream)| {
            stream.has_workload() || has_multihoming && stream.is_in_adapters()
        });
        let workload_labels: Vec<_> = with_workload.map(|(label, _)| label).collect();
        RunSpec {
            warmup: scenario.warmup,
            duration: scenario.duration,
            labels: streams.len(),
            has_flows: !workload_labels.is_empty()
                || self.flows.iter().any(|flow| self.congestion(flow).is_none()),
            workload_labels,
            first_interval: intervals.start,
            interval: intervals.length,
            intervals: intervals.most,
            watchlist: self.case.watched.flows.clone(),
        }
    }

    /// Merges in the flows that workloads have `started` during the run, and the adapters' `report`. Replaces the
    /// `results` of all streams of flows, and returns all flows in the order of their starts.
    pub(crate) fn finish(
        mut self,
        started: Started,
        mut report: FlowReport,
        accounting: &Accounting,
        results: &mut [TrafficResult],
    ) -> Vec<FlowRecord> {
        self.flows.extend(started.flows);
        started.multihoming.iter().for_each(|own| own.merge_parts(&mut report));
        let (scenario, streams) = (&self.case.scenario, &self.case.streams);

        for (id, outcome) in &report.outcomes {
            if let Some(flow) = self.flows.get_mut(id.0 as usize) {
                flow.completion = flow.completion.or(outcome.finished.map(|at| at - flow.start));
                flow.watched_bytes = flow.watched_bytes.saturating_add(outcome.watched_bytes);
            }
        }
        self.flows.sort_by_key(|flow| flow.start);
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
            let packets = stream
                .is_in_adapters()
                .then(|| report.counts.get(index).cloned().unwrap_or_default());
            let packets = packets.as_ref();
            let buckets = match flows.supply {
                Supply::Workload(_) | Supply::Collective(..) => {
                    decades(own.iter().map(|flow| flow.bytes).max().unwrap_or(0))
                }
                _ => flows.buckets.clone(),
            };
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
                .settled(accounting, index)
            });
            results[index] = TrafficResult {
                counts,
                throughput_bps: Some(bps(delivered)),
                fairness: fairness(&shares),
                shares,
                latency_ns: packets.map(|packets| packets.latency.distribution()),
                latency_curve: packets.map(|packets| packets.latency.curve()).unwrap_or_default(),
                bytes_by_interval: std::mem::take(&mut self.tcp_bytes[index]),
                rates: packets.map_or(&self.tcp_rates[index], |packets| &packets.rates).clone(),
                flows: Some(FlowResult {
                    offered_load: load(offered),
                    achieved_load: load(delivered),
                    retransmitted: packets.map(|packets| packets.retransmitted),
                    stopped: own.iter().filter(|flow| flow.was_stopped).count(),
                    ..FlowResult::of(&own, scenario.warmup, &buckets)
                }),
                ..TrafficResult::default()
            };
        }
        for (index, job) in started.jobs {
            let result = &mut results[index];
            let is_cut_off = match job {
                JobResult::Collective(own) => result.collective.insert(own).is_cut_off,
                JobResult::Schedule(own) => result.schedule.insert(own).completion_ns.is_none(),
            };
            // The last flow of such a job has not even started.
            if let Some(flows) = result.flows.as_mut().filter(|_| is_cut_off) {
                flows.last_end_ns = None;
            }
        }
        self.flows
    }
}
