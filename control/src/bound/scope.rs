//! What the model does not cover. It gives no figure there, and says why.

use petgraph::unionfind::UnionFind;
use xorfabric_proto::Time;
use xorfabric_proto::faults::Condition;
use xorfabric_proto::settings::FlowControlKind;
use xorfabric_proto::table::{Selection, Tables};

use super::coded;
use super::network::{Kind, Network, Part, Station};

/// The least `xoff` under which a frame may arrive while another leaves, and nothing is paused.
const FEWEST_FRAMES: u64 = 3;
/// Above this load, the model knows the mean wait of all lanes better than that of each.
const MOST_FOR_TURNS: f64 = 0.5;
/// Beyond this many links, the model overrates what long packets wait for short or slow ones.
const MOST_FOR_SIZES: usize = 2;

/// Why no traffic on this fabric can be predicted.
pub(super) fn of_fabric(tables: &Tables) -> Option<String> {
    let common = &tables.common;
    let pauses = common.flow_control != FlowControlKind::Credit && !common.lossless.is_empty();
    let reason = if !matches!(common.steering.selection, Selection::Fixed | Selection::Hash) {
        "adaptive routing has no fixed paths; `dor`, `ecmp` and `up-down` have"
    } else if tables.faults.iter().any(|fault| fault.at > Time::ZERO) {
        "a fault with an `at` changes the fabric during the run"
    } else if pauses
        && tables
            .ports()
            .any(|port| port.buffers.xoff.get() < FEWEST_FRAMES * common.max_frame() as u64)
    {
        "`flow_control.xoff` holds so few frames that even an idle path pauses"
    } else if common.rate_control.is_some() {
        "`[rate_control]` holds packets back by its feedback"
    } else if tables.ports().any(|port| port.fine_pfc.is_some()) {
        "F-PFC slows senders down as soon as a few frames wait"
    } else if tables.faults.iter().any(|fault| fault.action == Condition::PauseStorm) {
        "a pause storm blocks lanes whatever they hold"
    } else if common.repair.is_some() {
        "`[repair]` adds packets and holds others back"
    } else {
        return None;
    };
    Some(reason.into())
}

/// Marks the stations that have no steady state, or none that the model knows.
pub(super) fn find_overloads(network: &mut Network) {
    let demands = network.demands;
    for station in network.stations.iter_mut().filter(|station| !station.parts.is_empty()) {
        let (name, time) = (station.name(), &demands[station.parts[0].kind.demand].time);
        let mut own = station.parts.iter().map(|part| &demands[part.kind.demand]);
        let is_steady = own.all(|demand| !demand.has_bursts && demand.time == *time);
        if !is_steady {
            station.no_mean = Some(format!(
                "no mean: what crosses {name} has bursts, turns among targets, or different starts or stops"
            ));
        }
        let first = &station.parts[0].kind;
        let differs =
            |how: fn(&Kind, &Kind) -> bool| station.parts.iter().any(|part| how(&part.kind, first));
        if station.load > MOST_FOR_TURNS
            && differs(|a, b| a.queue.0 != b.queue.0)
            && differs(|a, b| a.demand != b.demand)
        {
            station.caveat =
                Some(format!("its mean is rough: lanes take turns at {name}, which is busy"));
        }
        if station.parts.iter().any(|part| station.round(part) > station.queue_count as f64 * 1.2) {
            station.caveat =
                Some(format!("its mean is rough: packets of unlike sizes take turns at {name}"));
        }
        if station.parts.iter().any(|part| is_outpaced(station, part)) {
            station.caveat = Some(format!(
                "its mean may be high: it has come far, and meets packets of a very different size or pace at {name}"
            ));
        }
        if station.table.link.jitter > Time::ZERO {
            station.trouble = Some(format!("{name} has jitter"));
        } else if station.utilisation() >= 1.0 {
            let when = if is_steady { "" } else { " while all its sources are on" };
            let rate = if station.load < 1.0 { "what its credits allow" } else { "its rate" };
            let percent =
                100.0 * if station.load < 1.0 { station.utilisation() } else { station.load };
            let overload = format!("{name} is overloaded{when}, with {percent:.0}% of {rate}");
            station.trouble = Some(overload + &station.trouble.take().unwrap_or_default());
        }
    }
    spread_trouble(network);
}

/// Whether `part` has come far, and is unlike the others at a `station`. The deficits are fitted to
/// packets that take equal times.
fn is_outpaced(station: &Station, part: &Part) -> bool {
    let is_unlike = |other: &Part| {
        other.service * 2.0 < part.service
            || other.input().is_some() && other.service_before > other.service * 1.2
    };
    part.kind.hops > MOST_FOR_SIZES && station.has_queue && station.parts.iter().any(is_unlike)
}

/// Trouble reaches all traffic that meets it, and all that meets that: by pauses upstream, and by the
/// bursts that follow downstream.
pub(super) fn spread_trouble(network: &mut Network) {
    let mut sets = UnionFind::new(network.stations.len());
    for (index, station) in network.stations.iter().enumerate() {
        let detours = coded::paths(network, station).filter(|_| station.load >= 1.0).flatten();
        station
            .parts
            .iter()
            .filter_map(|part| part.input())
            .chain(detours)
            .for_each(|other| _ = sets.union(index, other));
    }
    let sets = sets.into_labeling();
    let mut spread = |reason: for<'a> fn(&'a mut Station) -> &'a mut Option<String>| {
        // That of the busiest station is the likeliest root.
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
    spread(|station| &mut station.caveat);

    let mut constants = vec![0.0; sets.len()];
    for (station, &set) in network.stations.iter().zip(&sets) {
        let starting =
            station.parts.iter().filter(|part| part.is_constant && part.input().is_none());
        constants[set] += starting.map(|part| part.pairs).sum::<f64>();
    }
    for (station, _) in
        network.stations.iter_mut().zip(&sets).filter(|(_, set)| constants[**set] > 1.0)
    {
        station.caveat = Some("its mean is rough: how constant sources meet depends on their phases, which the seed sets".into());
    }
}
