//! Finds the cases that the model does not cover. Such a case gets a reason instead of a figure.

use petgraph::unionfind::UnionFind;
use xorfabric_proto::Time;
use xorfabric_proto::faults::Condition;
use xorfabric_proto::settings::FlowControlKind;
use xorfabric_proto::table::{Selection, Tables};

use super::coded;
use super::network::{Network, Station};

/// The least `xoff`, in frames, at which a frame may arrive while another leaves without causing a pause.
const FEWEST_FRAMES: u64 = 3;
/// A link that is suspected in a larger share of its hello intervals than this shows in the tail.
const MOST_SUSPECTED: f64 = 1e-6;
/// Above this load, the bursts of a link with an unlimited rate show in the mean.
const MOST_FOR_BURSTS: f64 = 0.1;

/// Returns why no traffic on this fabric can be predicted, or `None` if the fabric is within the model.
pub(super) fn of_fabric(tables: &Tables) -> Option<String> {
    let common = &tables.common;
    let reason = if !matches!(common.steering.selection, Selection::Fixed | Selection::Hash) {
        "adaptive routing and packet spraying have no fixed paths; `dor`, `up-down` and per-flow `ecmp` have"
    } else if tables.faults.iter().any(|fault| fault.at > Time::ZERO) {
        "a fault with an `at` changes the fabric during the run"
    } else if common.rate_control.is_some() {
        "`[rate_control]` holds packets back by its feedback"
    } else if tables.ports().any(|port| port.fine_pfc.is_some()) {
        "F-PFC slows senders down as soon as a few frames wait"
    } else if tables.faults.iter().any(|fault| fault.action == Condition::PauseStorm) {
        "a pause storm blocks lanes whatever they hold"
    } else if tables.faults.iter().any(|fault| fault.action == Condition::Degrade) {
        "the model takes a link's rate and loss from `[[topology.link]]`, and not from a fault"
    } else if common.flow_control == xorfabric_proto::settings::FlowControlKind::Trim {
        "the model has no queue for headers"
    } else if !common.priority.is_empty() || common.queue_policy.is_some() {
        "the model has neither strict priorities nor a queue policy"
    } else if common.restores_packets() {
        "`[repair]` adds packets and holds others back"
    } else {
        return None;
    };
    Some(reason.into())
}

/// Marks the stations that have no steady state, or none that the model knows.
pub(super) fn find_overloads(network: &mut Network) {
    let demands = network.demands;
    for index in 0..network.stations.len() {
        if let Some(reason) = of_link(network, &network.stations[index]) {
            network.stations[index].trouble = Some(reason);
        }
    }
    for station in network.stations.iter_mut().filter(|station| !station.parts.is_empty()) {
        let (name, time) = (station.name(), &demands[station.parts[0].kind.demand].time);
        let mut own = station.parts.iter().map(|part| &demands[part.kind.demand]);
        let is_steady = own.all(|demand| !demand.has_bursts && demand.time == *time);
        if !is_steady {
            station.no_mean = Some(format!(
                "no mean: what crosses {name} has bursts, turns among targets, or different starts or stops"
            ));
        }
        // A link with an unlimited rate sends what waits as one burst, whose frames all arrive with the last.
        let burst = network.tables.common.burst(station.table);
        station.latency += (burst - 1) as f64 * station.longest;
        if burst > 1 && station.load > MOST_FOR_BURSTS {
            station.no_mean =
                Some(format!("no mean: {name} has no rate, and often sends frames in bursts"));
        }
        if station.utilisation() >= 1.0 && station.trouble.is_none() {
            let when = if is_steady { "" } else { " while all its sources are on" };
            let rate = if station.load < 1.0 { "what its credits allow" } else { "its rate" };
            let percent =
                100.0 * if station.load < 1.0 { station.utilisation() } else { station.load };
            let coding = match network.tables.common.coding {
                Some(_) if station.load >= 1.0 && !station.table.coding.spans.is_empty() => {
                    ", which coding cannot be relied on to drain"
                }
                _ => "",
            };
            station.trouble =
                Some(format!("{name} is overloaded{when}, with {percent:.0}% of {rate}{coding}"));
        }
    }
    spread_trouble(network);
}

/// Returns why the link of `station` is outside the model at any load, if it carries traffic.
fn of_link(network: &Network, station: &Station) -> Option<String> {
    let common = &network.tables.common;
    let is_lossless = station.parts.iter().any(|part| common.lossless.contains(part.kind.queue.0));
    let has_credits = is_lossless && common.flow_control == FlowControlKind::Credit;
    let has_pauses = is_lossless && !has_credits && station.ends[1].router().is_some();
    let control_loss = network.control_loss(station);
    let suspected = common.hellos.map_or(0.0, |hellos| control_loss.powi(hellos.misses.into()));

    let what = if station.parts.is_empty() {
        return None;
    } else if station.table.link.jitter > Time::ZERO {
        "has jitter"
    } else if has_credits && network.stations[station.reverse].table.link.jitter > Time::ZERO {
        "gets its credits back with jitter"
    } else if has_pauses
        && network.ingress(station).xoff.get() < FEWEST_FRAMES * common.max_frame() as u64
    {
        "has a `flow_control.xoff` of so few frames that even an idle path pauses"
    } else if suspected > MOST_SUSPECTED {
        "loses so many hellos that it will be taken for failed"
    } else {
        return None;
    };
    Some(format!("{} {what}", station.name()))
}

/// Copies each station's `trouble` and `no_mean` to all stations that share traffic with it, directly or not. Pauses
/// carry the effect upstream, and the bursts that follow carry it downstream.
pub(super) fn spread_trouble(network: &mut Network) {
    let mut sets = UnionFind::new(network.stations.len());
    for (index, station) in network.stations.iter().enumerate() {
        let detours = coded::paths(network, station)
            .filter(|_| station.load >= 1.0 || station.is_drained)
            .flatten();
        station
            .parts
            .iter()
            .filter_map(|part| part.input())
            .chain(detours)
            .for_each(|other| _ = sets.union(index, other));
    }
    let sets = sets.into_labeling();
    let mut spread = |reason: for<'a> fn(&'a mut Station) -> &'a mut Option<String>| {
        // The reason of the busiest station is the likeliest root cause.
        let mut roots: Vec<Option<(f64, String)>> = vec![None; sets.len()];
        for (station, &set) in network.stations.iter_mut().zip(&sets) {
            if roots[set].as_ref().is_none_or(|root| root.0 < station.load) {
                let load = station.load;
                roots[set] = reason(station).take().map(|own| (load, own)).or(roots[set].take());
            }
        }
        for (station, &set) in network.stations.iter_mut().zip(&sets) {
            *reason(station) = roots[set].as_ref().map(|root| root.1.clone());
        }
    };
    spread(|station| &mut station.trouble);
    spread(|station| &mut station.no_mean);
}
