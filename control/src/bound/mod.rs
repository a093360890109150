//! Predicts delay without a run: means by queue decomposition, and tails by stochastic network calculus.
//!
//! [`predict`] names the stages. `docs/bounds.md` has the model and what it assumes. All times here are in seconds, and
//! all loads are shares of a link's time.

mod accuracy;
mod backpressure;
mod coded;
mod credit;
mod curves;
mod mean;
mod mixture;
mod network;
mod scope;
mod tail;

use std::ops::Range;

use serde::Serialize;
use xorfabric_proto::faults::Links;
use xorfabric_proto::random::{mix, reduce};
use xorfabric_proto::table::Tables;
use xorfabric_proto::{HostId, NodeId, Time};

use self::accuracy::Uncertainty;
use self::mixture::Mixture;
use self::network::{Hop, Network};

/// The load that one traffic offers.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    /// The traffic class of the packets.
    pub class: u8,
    /// The IP bytes of each packet.
    pub size: usize,
    /// Whether packets arrive as a Poisson process. Otherwise the packets of each pair are evenly spaced.
    pub is_poisson: bool,
    /// Whether the rate holds for only part of the time, or a source takes turns among its targets.
    pub has_bursts: bool,
    /// The interval in which the traffic is both offered and measured.
    pub time: Range<Time>,
    /// When the traffic starts, which may be in the warm-up.
    pub start: Time,
    /// The pairs of hosts between which the traffic flows.
    pub pairs: Vec<Pair>,
}

/// The part of a [`Demand`] that goes from one host to another.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pair {
    /// The source host.
    pub from: HostId,
    /// The destination host.
    pub to: HostId,
    /// The hash by which routers pick the pair's path, as in ECMP.
    pub flow_hash: u16,
    /// The offered rate, in packets per second.
    pub rate: f64,
}

/// The one-way delay of a [`Demand`]'s packets. If a figure is absent, `reason` says why.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Prediction {
    /// The mean delay on an empty fabric: transmission and propagation. All other delays here include it.
    pub fixed_ns: Option<u64>,
    /// An estimate of the mean delay.
    pub mean_ns: Option<u64>,
    /// An upper bound on the 99th percentile of the delay.
    pub p99_ns: Option<u64>,
    /// An upper bound on the 99.9th percentile of the delay.
    pub p999_ns: Option<u64>,
    /// What `p99_ns` would be as the sum of a bound for each hop.
    pub p99_by_hop_ns: Option<u64>,
    /// The link with the highest load on the demand's paths.
    pub busiest_link: Option<[NodeId; 2]>,
    /// The load that is offered to `busiest_link`, as a share of its rate on the wire.
    pub highest_load: Option<f64>,
    /// Why the model leaves out some or all of the figures.
    pub reason: Option<String>,
    /// Always `None`: a figure that would need a caveat is left out. Programs that read the JSON know this field.
    pub caveat: Option<String>,
}

/// If a demand has more pairs than this, its tails are computed from a sample of about this many.
const MOST_TAILS: u64 = 1 << 14;
/// A run rounds its percentiles up by at most this share, so the bounds leave room for that.
const PERCENTILE_ROUNDING: f64 = 1e-3;

/// Returns a prediction for each of the `demands`, on a fabric whose `failed` links are down from the start.
pub(crate) fn predict(tables: &Tables, failed: &Links, demands: &[Demand]) -> Vec<Prediction> {
    if let Some(reason) = scope::of_fabric(tables) {
        return vec![Prediction { reason: Some(reason), ..Prediction::default() }; demands.len()];
    }
    let mut network = Network::new(tables, failed, demands);
    credit::slow_links(&mut network);
    coded::drain_overloads(&mut network);
    scope::find_overloads(&mut network);
    mean::set_waits(&mut network);
    coded::add_decoding(&mut network);
    backpressure::add_holds(&mut network);
    scope::spread_trouble(&mut network);
    (0..demands.len()).map(|demand| of_demand(&network, demand)).collect()
}

/// Returns the prediction for one demand. Each figure covers the packets of all the demand's pairs.
fn of_demand(network: &Network, demand: usize) -> Prediction {
    let (mut found, mut path) = (Prediction::default(), Vec::new());
    let (mut rate, mut fixed, mut waits) = (0.0, 0.0, 0.0);
    let mut tails: [Mixture; 2] = Default::default();
    let mut trouble = None;
    let mut no_mean = None;
    let mut uncertainty = Uncertainty::default();
    let pairs = &network.demands[demand].pairs;
    for (number, pair) in (0..).zip(pairs) {
        if let Err(reason) = network.path(demand, pair, &mut path) {
            return Prediction { reason: Some(reason), ..Prediction::default() };
        }
        for Hop { station, .. } in &path {
            if Some(station.load) > found.highest_load {
                (found.highest_load, found.busiest_link) = (Some(station.load), Some(station.ends));
            }
            trouble = trouble.or(station.trouble.as_ref());
            no_mean = no_mean.or(station.no_mean.as_ref());
        }
        let own_fixed: f64 = path.iter().map(Hop::crossing).sum();
        let share = path.last().map_or(0.0, |hop| pair.rate * hop.survival);
        (rate, fixed) = (rate + share, fixed + share * own_fixed);
        if trouble.is_some() {
            continue;
        }
        waits += share * mean::along(&path);
        uncertainty.add(&path, share);
        if reduce(mix(0, number), pairs.len() as u64) < MOST_TAILS {
            let own = tail::along(&path, pair.rate, network.demands[demand].is_poisson);
            for (all, own) in tails.iter_mut().zip(own) {
                all.add(share, own.map(|wait| own_fixed + wait));
            }
        }
    }
    if rate == 0.0 {
        return Prediction { reason: Some("none of its packets would arrive".into()), ..found };
    }

    let nanos = |seconds: f64| Some((seconds * 1e9).round() as u64);
    found.fixed_ns = nanos(fixed / rate);
    if trouble.is_some() {
        return Prediction { reason: trouble.cloned(), ..found };
    }
    let bound = |tail: &Mixture, odds| nanos(tail.quantile(odds) * (1.0 + PERCENTILE_ROUNDING));
    found.p99_ns = bound(&tails[0], tail::ODDS[0]);
    found.p999_ns = bound(&tails[0], tail::ODDS[1]);
    found.p99_by_hop_ns = bound(&tails[1], tail::ODDS[0]);

    let time = &network.demands[demand].time;
    let measured = (time.end - time.start).as_secs();
    found.reason =
        no_mean.cloned().or_else(|| uncertainty.verdict(network, measured, fixed, waits));
    found.mean_ns = nanos((fixed + waits) / rate).filter(|_| found.reason.is_none());
    found
}
