//! The effect of coded draining on delay. Draining cuts a queue off at its threshold. In return, a group waits in the
//! decoder for its slowest piece, which is a synchronised queue, and then leaves as a burst.

use xorfabric_proto::settings::Drain;
use xorfabric_proto::spans::{DecodingPath, STANDING};
use xorfabric_proto::table::Coding;
use xorfabric_proto::wire::coding::MAX_SPAN_TURNS;
use xorfabric_proto::{PortId, RouterId};

use super::curves::Term;
use super::network::{Network, Station};

/// The highest load that a decoding path's own traffic and recovery packets may have together. Pieces wait for gaps, so
/// above this load an encoder often finds the path over budget.
const MOST_PATH_LOAD: f64 = 0.75;
/// Recovery packets get only the gaps of a decoding path. Draining is relied on only if no decoding path
/// has more than this load of its own.
const MOST_OWN_LOAD: f64 = 0.25;
/// From this load on, draining shortens the tail of a link that is not overloaded.
const LEAST_DRAINED_LOAD: f64 = 0.9;
/// The utilisation to which a busy but not overloaded link is assumed to be drained. Its decoding paths
/// could drain far more.
const DRAINED_UTILISATION: f64 = 0.82;
/// The highest probability of coding that is allowed for a link whose decoded bursts start coding at the next link.
const MOST_CASCADING: f64 = 1e-3;
/// The share of its link's rate by which a backlog shrinks at least, once it is drained.
const SPARE_AT_LEAST: f64 = 0.25;
/// The size of a usual group, as a share of the packets that the threshold holds. The value comes from simulation.
const GROUP_OF_THRESHOLD: f64 = 0.7;

/// Returns each decoding path around the link of `station` that an encoder would use, with its stations.
fn usable<'a>(
    network: &'a Network,
    station: &'a Station,
) -> impl Iterator<Item = (Vec<usize>, &'a DecodingPath)> {
    let is_greedy = network.tables.common.coding.is_some_and(|settings| settings.is_greedy);
    let with_stations = |path: &'a DecodingPath| {
        let stations = path.exits.iter().map(|&(router, port)| network.index(router.into(), port));
        (stations.collect::<Vec<_>>(), path)
    };
    let paths = station.table.coding.spans.iter().take(1).flat_map(|span| &span.paths);
    paths
        .map(with_stations)
        .filter(move |(path, _)| is_greedy || path_load(network, path, false) == 0.0)
}

/// Returns the stations of each [usable] decoding path around the link of `station`.
pub(super) fn paths<'a>(
    network: &'a Network,
    station: &'a Station,
) -> impl Iterator<Item = Vec<usize>> {
    usable(network, station).map(|(stations, _)| stations)
}

/// Returns whether the packets from the station at `index` meet others on a link of the next router.
fn merges(network: &Network, index: usize) -> bool {
    network.stations.iter().any(|next| {
        let is_own = || next.parts.iter().map(|part| part.input() == Some(index));
        is_own().any(|is_own| is_own) && !is_own().all(|is_own| is_own)
    })
}

/// Returns the highest load on a `path`, with or without that of recovery packets.
fn path_load(network: &Network, path: &[usize], recovery: bool) -> f64 {
    let load =
        |station: &Station| station.load + if recovery { station.recovery_load } else { 0.0 };
    path.iter().map(|&index| load(&network.stations[index])).fold(0.0, f64::max)
}

/// Returns how many times faster the link of `other` is than the link of `station`.
fn speed(station: &Station, other: &Station) -> f64 {
    station.time_for(1000) / other.time_for(1000)
}

/// Moves what links are offered beyond their rates to their decoding paths, if those have room.
pub(super) fn drain_overloads(network: &mut Network) {
    let Some(settings) = network.tables.common.coding else { return };
    let can_drain = |index: &usize| {
        let station = &network.stations[*index];
        station.load >= 1.0 && paths(network, station).next().is_some()
    };
    let hot: Vec<_> = (0..network.stations.len()).filter(can_drain).collect();
    let pieces = settings.group as f64 - f64::from(!settings.protect);
    let room = |network: &Network, station: &Station, path: &[usize], recovery| {
        let slowest = path
            .iter()
            .map(|&index| speed(station, &network.stations[index]))
            .fold(f64::MAX, f64::min);
        (MOST_PATH_LOAD - path_load(network, path, recovery)).max(0.0) * slowest
    };

    for &index in &hot {
        let station = &network.stations[index];
        let paths: Vec<_> = paths(network, station)
            .map(|path| (room(network, station, &path, false), path))
            .collect();
        let excess = (station.load - 1.0) * pieces / (settings.group - 1) as f64;
        let whole = paths.iter().map(|path| path.0).sum::<f64>().max(f64::MIN_POSITIVE);
        for (room, other) in
            paths.iter().flat_map(|(room, path)| path.iter().map(move |&other| (room, other)))
        {
            let speed = speed(&network.stations[index], &network.stations[other]);
            network.stations[other].recovery_load += excess * room / whole / speed;
        }
    }
    for &index in &hot {
        let station = &network.stations[index];
        let used: Vec<_> = paths(network, station)
            .filter(|path| room(network, station, path, false) > 0.0)
            .collect();
        let spare = used.iter().map(|path| room(network, station, path, true));
        // No host is sent more than the link alone could bring it, and a group is not always full.
        let most = (1.0 + (settings.group - 1) as f64 / 2.0).min(2.0);
        let speedup = match spare.clone().all(|spare| spare > 0.0) {
            true if !used.is_empty() => (station.load + spare.sum::<f64>()).min(most),
            _ => 1.0,
        };
        let is_reliable = is_reliable(network, station, settings)
            && (settings.is_greedy || !merges(network, index));
        let backlog = first_backlog(network, station, settings, hot.len());
        let pauses = backlog + station.table.coding.onset.get() as f64
            > network.ingress(station).xoff.get() as f64;
        let station = &mut network.stations[index];
        if is_reliable && !pauses && speedup > station.load * 1.05 {
            station.latency +=
                backlog / station.mean(|part| part.len as f64) * station.mean(|part| part.service);
            station.slowdown = 1.0 / speedup;
            station.is_drained = true;
            station.no_mean = Some(format!(
                "no mean: {} is overloaded, and how long its queue is depends on the groups that coding finds",
                station.name()
            ));
        }
    }
    release_bursts(network);
}

/// Returns the bytes that pile up at an overloaded `station` before draining begins, or 0 if they are gone before
/// anything is measured. The `hot` links may have to begin one after another.
fn first_backlog(network: &Network, station: &Station, settings: Coding, hot: usize) -> f64 {
    let len = station.mean(|part| part.len as f64);
    let (service, excess) = (station.mean(|part| part.service), station.load - 1.0);
    let frames = f64::from(STANDING) + 2.0 * settings.budget.as_secs() / service;
    // The queue must first grow long, and at last what has piled up must be drained.
    let growing = station.table.coding.onset.get() as f64 / len / excess;
    let lasts = (growing + frames * (1.0 + excess / SPARE_AT_LEAST)) * service * hot as f64;
    let start = network.demands.iter().map(|demand| demand.start).max().unwrap_or_default();
    let is_over =
        network.demands.iter().all(|demand| (demand.time.start - start).as_secs() >= lasts);
    if settings.is_greedy || is_over { 0.0 } else { frames * excess * len }
}

/// Returns whether coding can be relied on to drain the queue of `station`. Without slack in `xoff` and
/// `budget`, or with busy decoding paths, a drain that has fallen behind once stays behind.
fn is_reliable(network: &Network, station: &Station, settings: Coding) -> bool {
    let rtt = station.table.link.delay + network.stations[station.reverse].table.link.delay;
    let needed = settings.congested + station.table.link.rate.bytes_in(rtt * 2);
    let all_paths = station.table.coding.spans.iter().flat_map(|span| &span.paths);
    let mut exits = all_paths.flat_map(|path| &path.exits);
    let load = |&(router, port): &(RouterId, PortId)| {
        network.stations[network.index(router.into(), port)].load
    };
    !settings.protect
        && station.slowdown < 1.1
        && needed <= network.ingress(station).xoff
        && (!settings.is_greedy || exits.all(|exit| load(exit) <= MOST_OWN_LOAD))
        && Decoding::new(network, station, settings)
            .is_some_and(|decoding| decoding.most < settings.budget.as_secs())
}

/// Notes that a drained link does not space packets out for the next: its decoder releases them in bursts.
fn release_bursts(network: &mut Network) {
    let is_drained: Vec<_> = network.stations.iter().map(|station| station.is_drained).collect();
    for station in &mut network.stations {
        let mut inputs = station.parts.iter().filter_map(|part| part.input());
        station.has_queue |= inputs.any(|input| is_drained[input]);
        if let Some((_, pace)) = station.main_input.as_mut().filter(|main| is_drained[main.0]) {
            *pace = f64::INFINITY;
        }
    }
}

/// The size of one station's coded groups, and the delay of their pieces.
struct Decoding {
    /// The number of packets in a usual group.
    group: f64,
    /// The seconds by which the last piece arrives after the coded frame: `mean` on average, and `most` at worst.
    mean: f64,
    most: f64,
}

impl Decoding {
    fn new(network: &Network, station: &Station, settings: Coding) -> Option<Self> {
        let service = station.mean(|part| part.service);
        let queued = settings.threshold.get() as f64 / station.mean(|part| part.len as f64);
        let group = (settings.group as f64).min(queued * GROUP_OF_THRESHOLD).max(2.0);

        let delay = |(path, table): (Vec<usize>, &DecodingPath)| {
            let gaps = path.iter().map(|&index| &network.stations[index]).map(|other| {
                other.load * other.longest / (2.0 * (1.0 - other.load).max(0.01).powi(2))
            });
            let frames = table.exits.len() as f64 - 1.0;
            let shorter = frames * (table.frame_time.as_secs() - service).max(0.0);
            (
                table.extra_delay.as_secs() - shorter,
                gaps.sum::<f64>(),
                1.0 - path_load(network, &path, false),
            )
        };
        let budget = settings.budget.as_secs();
        let paths: Vec<_> = usable(network, station)
            .map(delay)
            .filter(|path| path.2 > 0.0 && path.0 + path.1 < budget)
            .collect();
        let rate: f64 = paths.iter().map(|path| path.2).sum();
        let first = paths.iter().map(|path| path.2 * (path.0 + path.1)).sum::<f64>() / rate;
        let pieces = group - f64::from(!settings.protect);
        let mean = first + (pieces / rate - 1.0).max(0.0) * service;
        let slowest = paths.iter().map(|path| path.0 + 8.0 * path.1).reduce(f64::max)?;
        let most = slowest + settings.group as f64 * station.longest;
        Some(Self { group, mean: mean.min(budget), most: most.min(budget) })
    }
}

/// Cuts the waits of the stations that drain, and adds what decoding costs there and further on.
pub(super) fn add_decoding(network: &mut Network) {
    let Some(settings) = network.tables.common.coding else { return };
    // For each station, its decoder's bursts: their share of its packets, the packets in one, and their longest time.
    let mut bursts = vec![(0.0, 0.0, Term::default()); network.stations.len()];
    let mut feeds_encoder = vec![false; network.stations.len()];
    for station in &network.stations {
        if paths(network, station).next().is_some() {
            let inputs = station.parts.iter().filter_map(|part| part.input());
            inputs.for_each(|input| feeds_encoder[input] = true);
        }
    }
    for (index, burst) in bursts.iter_mut().enumerate() {
        let station = &network.stations[index];
        // The queue of a link that is not overloaded seldom stands for long enough to be drained.
        let can_code = station.has_queue
            && station.trouble.is_none()
            && (settings.is_greedy || station.is_drained);
        let Some(decoding) = Decoding::new(network, station, settings).filter(|_| can_code) else {
            continue;
        };
        let is_lossy = |index: usize| network.stations[index].table.link.loss > 0.0;
        let has_loss = is_lossy(index) || paths(network, station).flatten().any(is_lossy);
        // Segments need several packets of one flow in the queue, so they may not form.
        let is_relieved = (LEAST_DRAINED_LOAD..1.0).contains(&station.load)
            && settings.drain != Drain::Segment
            && is_reliable(network, station, settings);

        let station = &mut network.stations[index];
        let (service, load) = (station.mean(|part| part.service), station.load);
        let threshold = settings.threshold.get() as f64 / station.mean(|part| part.len as f64);
        let (wait, drained) =
            cut_off(station, (threshold - (decoding.group - 1.0) / 2.0) * service);
        // The groups per frame on the link. A packet that follows a group waits for the rest of that group's delay.
        let groups = (drained / (decoding.group - 1.0)).min(1.0);
        let followers = (decoding.mean / service * load.min(1.0)).min(1.0 / groups - 1.0);
        let waiting = groups
            * (decoding.group * decoding.mean
                + followers * (decoding.mean - followers * service / 2.0).max(0.0));
        let plain = station.mean(|part| part.wait);
        for part in &mut station.parts {
            let queueing = if plain > 0.0 { part.wait * wait / plain } else { wait };
            part.add_coding_wait(queueing + waiting / load - part.wait);
        }

        let odds =
            if load >= 1.0 { 1.0 } else { station.backlog().tail((threshold - 1.0) * service) };
        station.extras.push(Term { mass: odds, start: decoding.most, scale: 0.0 });
        if is_relieved {
            station.slowdown *= DRAINED_UTILISATION / load;
            station.is_drained = true;
        }
        if station.is_drained {
            // After a lull, draining begins again only at the onset.
            let onset =
                station.table.coding.onset.get() as f64 / station.mean(|part| part.len as f64);
            station.latency += (if settings.is_greedy { threshold } else { onset } + 1.0) * service;
        }
        let longest = Term {
            mass: odds,
            start: settings.group as f64 * service
                + if load >= 1.0 { decoding.most * load } else { 0.0 },
            scale: 0.0,
        };
        *burst = (groups * decoding.group / load, decoding.group, longest);
        if has_loss && odds > 1e-4 {
            station.trouble =
                Some(format!("groups of {} would wait for pieces that are lost", station.name()));
        } else if feeds_encoder[index]
            && decoding.mean * load > threshold * service
            && odds > MOST_CASCADING
        {
            station.trouble = Some(format!(
                "the decoding paths of {} are so long that each decoded burst starts coding at the next link",
                station.name()
            ));
        }
    }

    release_bursts(network);

    // The groups of a drained overload may ride on, and burst from any router of a far span.
    for _ in 0..MAX_SPAN_TURNS {
        for (index, station) in network.stations.iter().enumerate() {
            let inputs = station.parts.iter().filter_map(|part| part.input());
            let passing = inputs.filter(|&input| bursts[input].2.mass >= 1.0);
            let longest =
                passing.map(|input| bursts[input].2).max_by(|a, b| a.start.total_cmp(&b.start));
            if let Some(longest) = longest.filter(|_| bursts[index].2.mass < 1.0) {
                bursts[index].2 = longest;
            }
        }
    }
    for index in 0..network.stations.len() {
        let station = &network.stations[index];
        let mut inputs: Vec<_> = station.parts.iter().filter_map(|part| part.input()).collect();
        inputs.sort_unstable();
        inputs.dedup();
        for input in inputs.into_iter().filter(|&input| bursts[input].2.mass > 0.0) {
            let ((in_bursts, group, longest), from) = (bursts[input], &network.stations[input]);
            let (whole, speed) = (from.load, speed(from, &network.stations[index]));
            let station = &mut network.stations[index];
            let load: f64 = station
                .parts
                .iter()
                .filter(|part| part.input() == Some(input))
                .map(|part| part.load())
                .sum();
            let service = station.mean(|part| part.service);
            let ahead = in_bursts * (group - 1.0) * (load * speed / whole).min(1.0) * service / 2.0;
            let added = ahead * load / station.load * station.persistence();
            station.parts.iter_mut().for_each(|part| part.add_coding_wait(added));
            station.extras.push(longest.times(1.0 / speed));
        }
        // A recovery packet is not preempted once it has started, and the recovery lane has a small guaranteed share.
        let station = &mut network.stations[index];
        if station.recovery_load > 0.0 {
            let frame = station.time_for(network.tables.common.max_frame());
            let added = station.recovery_load * frame / 2.0 * station.persistence();
            station.parts.iter_mut().for_each(|part| part.add_coding_wait(added));
            station.latency += 2.0 * frame;
        }
    }
}

/// Returns the mean wait at a `station` whose backlog is kept within `limit` seconds, and the share of
/// the link's rate that is drained to keep it there. Below the limit the backlog keeps the exponential
/// shape of a diffusion, which rises in overload.
fn cut_off(station: &Station, limit: f64) -> (f64, f64) {
    let load = station.load;
    let decay = if load < 1.0 {
        load / station.mean(|part| part.wait).max(f64::MIN_POSITIVE)
    } else {
        let random = station.parts.iter().filter(|part| !part.is_constant);
        2.0 * (1.0 - load)
            / random.map(|part| part.load() * part.service).sum::<f64>().max(f64::MIN_POSITIVE)
    };
    let x = (decay * limit).clamp(-500.0, 500.0);
    let mean = if x.abs() < 1e-6 { 0.5 } else { 1.0 / x - 1.0 / x.exp_m1() };
    if load < 1.0 {
        let beyond = load * (-x).exp();
        let wait = if x < 500.0 { load * mean * limit } else { station.mean(|part| part.wait) };
        (wait, (1.0 - load) * beyond / (1.0 - beyond))
    } else {
        (mean * limit / load, load - 1.0)
    }
}
