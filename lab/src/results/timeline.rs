//! Queues, pauses and throughput over the time of a run.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xorfabric_dataplane::{Interval, LinkStats, add_each};
use xorfabric_proto::{NodeId, Rate};

use super::names::Names;
use crate::Case;
use crate::scenario::Stream;
use crate::traffic::{Intervals, TrafficResult};

/// The number of links that get a time series for having the deepest queues, and again for being paused the most.
const LINKS_OF_A_KIND: usize = 3;
const MOST_TRAFFICS: usize = 32;

/// The time series of a run, each with one value per interval. `docs/results.md` describes every field.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Timeline {
    #[serde(default)]
    pub(crate) start_ns: u64,
    pub(crate) interval_ns: u64,
    pub(crate) traffic: Vec<TrafficSeries>,
    pub(crate) links: Vec<LinkSeries>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) flows: Vec<FlowSeries>,
    pub(crate) peak_queue_bytes: Vec<u32>,
    paused_links: Vec<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TrafficSeries {
    pub(crate) name: String,
    pub(crate) throughput_bps: Vec<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LinkSeries {
    pub(crate) from: NodeId,
    pub(crate) to: NodeId,
    pub(crate) peak_queue_bytes: Vec<u32>,
    pub(crate) paused: Vec<f64>,
    load: Vec<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FlowSeries {
    pub(crate) traffic: String,
    /// The flow's number, or `None` for all that the traffic sends between the two hosts.
    pub(crate) flow: Option<u32>,
    pub(crate) from: NodeId,
    pub(crate) to: NodeId,
    pub(crate) throughput_bps: Vec<f64>,
}

fn rounded(share: f64) -> f64 {
    (share * 1e4).round() / 1e4
}

fn sum(intervals: &[Interval], figure: fn(&Interval) -> f32) -> f64 {
    intervals.iter().map(|interval| f64::from(figure(interval))).sum()
}

/// Fills in the shares of the measured time for which a `link` with these `intervals` sent, and was paused. The link
/// must still have the names of the tables.
pub(super) fn set_shares(case: &Case, link: &mut LinkStats, intervals: &[Interval]) {
    let Intervals { start, length, measured, .. } = Intervals::of(case);
    let Some(last) = measured.min(intervals.len()).checked_sub(1) else { return };
    let warmup = case.scenario.warmup;
    let first = ((warmup - start).as_nanos().div_ceil(length.as_nanos()) as usize).min(last);
    // Nothing is sent before the first interval.
    let count = (last + 1 - first) as f64 + (start - warmup).as_secs() / length.as_secs();
    let mean = |figure| rounded(sum(&intervals[first..=last], figure) / count);
    let tables = &case.plan.tables;
    let ports = match link.from.host() {
        Some(host) => std::slice::from_ref(&tables.adapters[host.index()]),
        None => &tables.routers[link.from.position(0)].ports,
    };
    let is_unpaced =
        ports.iter().any(|port| port.peer == link.to && port.link.rate == Rate::UNLIMITED);
    link.load = (link.packets == 0 || !is_unpaced).then(|| mean(|one| one.load));
    link.paused_share = Some(mean(|one| one.paused));
}

/// A link with its intervals.
type Sampled = (LinkStats, Vec<Interval>);

/// Returns the links whose series are kept: the chosen ones, or else those with the deepest queues and the most pauses.
fn kept<'a>(case: &Case, links: &'a [Sampled]) -> Vec<&'a Sampled> {
    if !case.watched.links.is_empty() {
        let find =
            |ends: &[NodeId; 2]| links.iter().find(|(link, _)| [link.from, link.to] == *ends);
        return case.watched.links.iter().filter_map(find).collect();
    }
    let top = |mut candidates: Vec<usize>, figure: fn(&Interval) -> f32| {
        candidates.retain(|&at| sum(&links[at].1, figure) > 0.0);
        candidates.sort_by_cached_key(|&at| std::cmp::Reverse(sum(&links[at].1, figure).to_bits()));
        candidates.into_iter().take(LINKS_OF_A_KIND)
    };
    let of_routers = (0..links.len()).filter(|&at| links[at].0.from.router().is_some());
    let mut kept: Vec<_> = top(of_routers.collect(), |one| one.peak_queue_bytes as f32).collect();
    let paused: Vec<_> =
        top((0..links.len()).collect(), |one| one.paused).filter(|at| !kept.contains(at)).collect();
    kept.extend(paused);
    kept.into_iter().map(|at| &links[at]).collect()
}

/// Returns the series of `report.flows`, with the rates that `throughput` makes of their bytes in each interval.
fn flows(
    case: &Case,
    names: &Names,
    results: &[TrafficResult],
    throughput: impl Fn(&[u64]) -> Vec<f64>,
) -> Vec<FlowSeries> {
    let mut by_hosts = BTreeMap::<(usize, Option<u32>, [NodeId; 2]), Vec<u64>>::new();
    for (label, result) in results.iter().enumerate() {
        for series in &result.rates.0 {
            let ends = series.ends.map(|end| names.of(end.into()));
            add_each(
                by_hosts.entry((label, series.flow.map(|flow| flow.0), ends)).or_default(),
                &series.bytes,
            );
        }
    }
    let wanted = &case.watched.flows;
    for flow in
        wanted.flows.iter().filter(|flow| by_hosts.keys().all(|(_, own, _)| *own != Some(flow.0)))
    {
        tracing::warn!(
            "report.flows: flow {} has no series, since no such flow delivered anything",
            flow.0
        );
    }
    let pairs = wanted
        .pairs
        .iter()
        .filter(|pair| pair.label.is_none())
        .map(|pair| pair.ends.map(|end| names.of(end.into())));
    for [from, to] in pairs.collect::<BTreeSet<_>>() {
        if by_hosts.keys().all(|(.., ends)| *ends != [from, to]) {
            tracing::warn!(
                "report.flows: {from} to {to} has no series, since no flow or packet was delivered between them"
            );
        }
    }
    let series =
        |((label, flow, [from, to]), bytes): ((usize, _, [NodeId; 2]), Vec<u64>)| FlowSeries {
            traffic: case.streams[label].name.clone(),
            flow,
            from,
            to,
            throughput_bps: throughput(&bytes),
        };
    by_hosts.into_iter().map(series).collect()
}

impl Timeline {
    /// Builds the timeline of a run that took `elapsed_ns`. `accepted` has the bytes that the receivers of each traffic's
    /// flows had accepted by the end of each interval. Returns `None` if no interval was sampled.
    pub(super) fn new(
        case: &Case,
        names: &Names,
        links: &[Sampled],
        accepted: &[Vec<u64>],
        results: &[TrafficResult],
        elapsed_ns: u64,
    ) -> Option<Self> {
        let count = Some(links.first()?.1.len()).filter(|&count| count > 0)?;
        let Intervals { start, length, most, .. } = Intervals::of(case);
        if !case.watched.is_empty()
            && count == most
            && (start + length * (most as u64 + 1)).as_nanos() < elapsed_ns
        {
            let end = start + length * most as u64;
            tracing::warn!(
                "the time series end at {end}, before the drain does; lower `report.intervals` to see all of it"
            );
        }
        let throughput = |bytes: &[u64]| {
            let all = bytes.iter().copied().chain(std::iter::repeat(0)).take(count);
            all.map(|bytes| (bytes as f64 * 8.0 / length.as_secs()).round()).collect::<Vec<_>>()
        };
        let of_traffic = |(label, (stream, result)): (usize, (&Stream, &TrafficResult))| {
            let so_far = |at: Option<usize>| {
                at.and_then(|at| accepted.get(at)?.get(label)).map_or(0, |&sum| sum)
            };
            let mut bytes: Vec<_> =
                (0..count).map(|at| so_far(Some(at)) - so_far(at.checked_sub(1))).collect();
            add_each(&mut bytes, &result.bytes_by_interval);
            let has_bytes = stream.is_packets() || stream.flows().is_some();
            has_bytes.then(|| TrafficSeries {
                name: stream.name.clone(),
                throughput_bps: throughput(&bytes),
            })
        };
        let of_link = |(link, intervals): &Sampled| LinkSeries {
            from: link.from,
            to: link.to,
            peak_queue_bytes: intervals.iter().map(|one| one.peak_queue_bytes).collect(),
            paused: intervals.iter().map(|one| rounded(one.paused.into())).collect(),
            load: intervals.iter().map(|one| rounded(one.load.into())).collect(),
        };
        let of_routers = || links.iter().filter(|(link, _)| link.from.router().is_some());
        let deepest =
            |at: usize| of_routers().map(|(_, intervals)| intervals[at].peak_queue_bytes).max();
        let paused = |at: usize| {
            rounded(links.iter().map(|(_, intervals)| f64::from(intervals[at].paused)).sum())
        };
        Some(Self {
            start_ns: start.as_nanos(),
            interval_ns: length.as_nanos(),
            traffic: case
                .streams
                .iter()
                .zip(results)
                .enumerate()
                .filter_map(of_traffic)
                .take(MOST_TRAFFICS)
                .collect(),
            links: kept(case, links).into_iter().map(of_link).collect(),
            flows: flows(case, names, results, throughput),
            peak_queue_bytes: (0..count).map(|at| deepest(at).unwrap_or(0)).collect(),
            paused_links: (0..count).map(paused).collect(),
        })
    }
}
