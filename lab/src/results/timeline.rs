//! Queues, pauses and throughput over the time of a run.

use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use xorfabric_dataplane::{Interval, LinkStats, TimeSeries};
use xorfabric_proto::NodeId;
use xorfabric_proto::Rate;

use crate::Case;
use crate::traffic::Intervals;

/// The number of links that get a time series for having the deepest queues, and again for being paused the most.
const LINKS_OF_A_KIND: usize = 3;
const MOST_TRAFFICS: usize = 32;

/// The time series of a run, each with one value per interval. `docs/results.md` describes every field.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Timeline {
    pub(crate) interval_ns: u64,
    pub(crate) traffic: Vec<TrafficSeries>,
    pub(crate) links: Vec<LinkSeries>,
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

fn rounded(share: f64) -> f64 {
    (share * 1e4).round() / 1e4
}

fn sum(intervals: &[Interval], figure: fn(&Interval) -> f32) -> f64 {
    intervals.iter().map(|interval| f64::from(figure(interval))).sum()
}

impl Timeline {
    /// Builds the timeline, and fills in the load and paused share of all `links`. `bytes` has what hosts received for
    /// each stream and interval. Returns `None` if no interval was sampled.
    pub(crate) fn new(
        case: &Case,
        sampled: &TimeSeries,
        bytes: impl Iterator<Item = Vec<u64>>,
        links: &mut [LinkStats],
    ) -> Option<Self> {
        let of_links: Vec<_> = sampled.links.iter().map(|(_, intervals)| intervals).collect();
        let (length, count) =
            (Intervals::of(case).length, Some(of_links.first()?.len()).filter(|&n| n > 0)?);
        let first =
            (case.scenario.warmup.as_nanos().div_ceil(length.as_nanos()) as usize).min(count - 1);
        let ports = case
            .plan
            .tables
            .nodes()
            .flat_map(|(node, all)| all.iter().map(move |port| (node, port)));
        let unpaced: BTreeSet<_> = ports
            .filter(|(_, port)| port.link.rate == Rate::UNLIMITED)
            .map(|(node, port)| (node, port.peer))
            .collect();
        for (link, intervals) in links.iter_mut().zip(&of_links) {
            let mean = |figure| rounded(sum(&intervals[first..], figure) / (count - first) as f64);
            let is_paced = link.packets == 0 || !unpaced.contains(&(link.from, link.to));
            (link.load, link.paused_share) =
                (is_paced.then(|| mean(|one| one.load)), Some(mean(|one| one.paused)));
        }

        let of_routers = || (0..links.len()).filter(|&at| links[at].from.router().is_some());
        let top = |mut candidates: Vec<usize>, figure: fn(&Interval) -> f32| {
            candidates.retain(|&at| sum(of_links[at], figure) > 0.0);
            candidates
                .sort_by_cached_key(|&at| std::cmp::Reverse(sum(of_links[at], figure).to_bits()));
            candidates.into_iter().take(LINKS_OF_A_KIND)
        };
        let mut shown: Vec<_> =
            top(of_routers().collect(), |one| one.peak_queue_bytes as f32).collect();
        shown.extend(Vec::from_iter(
            top((0..links.len()).collect(), |one| one.paused).filter(|at| !shown.contains(at)),
        ));
        let series = |at: usize| {
            let each = || of_links[at].iter();
            LinkSeries {
                from: links[at].from,
                to: links[at].to,
                peak_queue_bytes: each().map(|one| one.peak_queue_bytes).collect(),
                paused: each().map(|one| rounded(one.paused.into())).collect(),
                load: each().map(|one| rounded(one.load.into())).collect(),
            }
        };

        let streams = case.streams.iter().zip(bytes).enumerate();
        let has_bytes =
            |stream: &crate::scenario::Stream| stream.is_packets() || stream.flows().is_some();
        let traffic =
            streams.filter(|(_, (stream, _))| has_bytes(stream)).map(|(label, (stream, bytes))| {
                let taken = |end: usize| {
                    end.checked_sub(1)
                        .and_then(|at| sampled.accepted_bytes.get(at)?.get(label))
                        .map_or(0, |&sum| sum)
                };
                let within =
                    |at: usize| bytes.get(at).map_or(0, |&sum| sum) + taken(at + 1) - taken(at);
                let throughput_bps =
                    (0..count).map(|at| (within(at) as f64 * 8.0 / length.as_secs()).round());
                TrafficSeries {
                    name: stream.name.clone(),
                    throughput_bps: throughput_bps.collect(),
                }
            });
        let deepest =
            |at: usize| of_routers().map(|link| of_links[link][at].peak_queue_bytes).max();
        let paused =
            |at: usize| rounded(of_links.iter().map(|link| f64::from(link[at].paused)).sum());
        Some(Self {
            interval_ns: length.as_nanos(),
            traffic: traffic.take(MOST_TRAFFICS).collect(),
            links: shown.into_iter().map(series).collect(),
            peak_queue_bytes: (0..count).map(|at| deepest(at).unwrap_or(0)).collect(),
            paused_links: (0..count).map(paused).collect(),
        })
    }
}
