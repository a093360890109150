//! Mean waits, one station at a time.
//!
//! A packet that arrives at random finds a station's mean backlog V. One that has come over a link finds
//! less, by a *deficit* d, because that link has already spaced out the packets before it. Little's law
//! gives V = Σ ρ (V − d + S/2) over all parts, so the deficits settle every wait. With none, that is
//! Pollaczek and Khinchine's formula.

use std::collections::BTreeMap;

use super::network::{Hop, Network, Part, Station};

// Theory gives a deficit in light and in heavy traffic. These exponents shape the curve between the two, and are fitted
// to simulated lines of routers.
const SPACING_POWER: f64 = 1.6;
const FADING_POWER: f64 = 1.2;
const FADING_PER_HOP: f64 = 1.5;

/// Returns the mean queueing of a pair's packets on `path`.
pub(super) fn along(path: &[Hop]) -> f64 {
    (0..path.len()).map(|place| path[place].part.wait + held(path, place)).sum()
}

/// Returns the mean seconds for which flow control stops a packet at this `place` of its `path` because of queues that
/// it will not enter. A stop that the packet's own next link causes does not count: it shortens the wait there.
pub(super) fn held(path: &[Hop], place: usize) -> f64 {
    let next = path.get(place + 1).map(|next| next.index);
    let holds = path[place].station.holds.iter().filter(|hold| Some(hold.0) != next);
    holds.map(|hold| hold.1).sum()
}

/// Sets each part's `wait`, except at stations that are outside the model or keep up only by draining.
pub(super) fn set_waits(network: &mut Network) {
    for index in 0..network.stations.len() {
        let (all, station) = (&network.stations, &network.stations[index]);
        if station.trouble.is_some() || station.load >= 1.0 {
            continue;
        }
        let mut waits = at_speed(all, station, false);
        let unhindered = waits.clone();
        if station.slowdown > 1.0 {
            for (wait, slowed) in waits.iter_mut().zip(at_speed(all, station, true)) {
                *wait += (slowed - *wait).max(0.0) * station.credit_wait_odds;
            }
        }
        let in_fifo = waits.clone();
        take_turns(station, &mut waits);
        let is_window_limited = station.credit_wait_odds < 1.0;
        for (at, part) in network.stations[index].parts.iter_mut().enumerate() {
            part.wait = waits[at];
            part.round_robin_wait = waits[at] - in_fifo[at];
            part.credit_wait = if is_window_limited { in_fifo[at] - unhindered[at] } else { 0.0 };
        }
    }
}

/// Packets of one size and source, as one queue sees them.
#[derive(Clone, Copy)]
struct Aggregate {
    rate: f64,
    service: f64,
    /// The load of each pair of hosts in the aggregate if their sources are constant, and otherwise zero.
    constant_load: f64,
}

impl Aggregate {
    fn new(part: &Part, service: f64) -> Self {
        let constant_load = if part.is_constant { part.rate * service / part.pairs } else { 0.0 };
        Self { rate: part.rate, service, constant_load }
    }

    fn load(&self) -> f64 {
        self.rate * self.service
    }

    /// Returns the deficit that the aggregate has because it is evenly spaced, at a queue with this `memory`.
    fn spacing(&self, memory: f64) -> f64 {
        let memory = memory.powf(SPACING_POWER);
        self.service / 2.0 * self.constant_load * memory
            / (1.0 + self.constant_load * (memory - 1.0))
    }
}

fn load(flows: &[Aggregate]) -> f64 {
    flows.iter().map(Aggregate::load).sum()
}

/// Returns the mean wait of each of a queue's `flows`, given their `deficits`.
fn solve(flows: &[Aggregate], deficits: &[f64]) -> Vec<f64> {
    let brought = flows
        .iter()
        .zip(deficits)
        .map(|(flow, deficit)| flow.load() * (flow.service / 2.0 - deficit));
    let backlog = brought.sum::<f64>() / (1.0 - load(flows));
    deficits.iter().map(|deficit| (backlog - deficit).max(0.0)).collect()
}

/// Returns the deficits of `flows` that come straight from their sources.
fn source_deficits(flows: &[Aggregate]) -> Vec<f64> {
    let idle = 1.0 - load(flows);
    flows.iter().map(|flow| flow.spacing((1.0 - flow.constant_load) / idle)).collect()
}

/// Returns the mean wait of each part in one FIFO. If `slowed`, service times include each link's `slowdown`; otherwise
/// they are the times on the wire.
fn at_speed(all: &[Station], station: &Station, slowed: bool) -> Vec<f64> {
    let slowdown = |station: &Station| if slowed { station.slowdown.max(1.0) } else { 1.0 };
    let flows: Vec<_> = station
        .parts
        .iter()
        .map(|part| Aggregate::new(part, part.service * slowdown(station)))
        .collect();
    let mut inputs = BTreeMap::<_, Vec<usize>>::new();
    for (at, part) in station.parts.iter().enumerate() {
        part.pacer().into_iter().for_each(|input| inputs.entry(input).or_default().push(at));
    }
    let mut deficits = source_deficits(&flows);
    for (input, places) in inputs {
        let input = &all[input];
        // Draining makes a link as fast as it must be.
        let pace = slowdown(input) * (0.999 / input.load).min(1.0);
        let parts = || places.iter().map(|&at| &station.parts[at]);
        let before: Vec<_> =
            parts().map(|part| Aggregate::new(part, part.service_before * pace)).collect();
        let here: Vec<_> = places.iter().map(|&at| flows[at]).collect();
        let hops = parts().map(|part| part.kind.hops).min().unwrap_or(1);
        let own = link_deficits([&before, &here], [input.load * pace, load(&flows)], hops);
        places.iter().zip(own).for_each(|(&at, deficit)| deficits[at] = deficit);
    }
    solve(&flows, &deficits)
}

/// Returns the deficits of flows that arrive over one link. `before` describes the flows on that link, and `here` on
/// this one. `loads` has the total loads of the two links, and the flows have travelled together for `hops` hops.
fn link_deficits([before, here]: [&[Aggregate]; 2], loads: [f64; 2], hops: usize) -> Vec<f64> {
    // If the flows had this link to themselves, only its lower rate or their different sizes would make them wait.
    let [paid, due] = [before, here].map(|flows| solve(flows, &source_deficits(flows)));
    let alone =
        |at: usize| (due[at] - paid[at]).max(0.0) + catching_up([before, here], at, loads[0], hops);
    let alone: Vec<_> = (0..here.len()).map(alone).collect();
    let backlog: f64 =
        here.iter().zip(&alone).map(|(flow, wait)| flow.load() * (wait + flow.service / 2.0)).sum();

    // Other flows lengthen the queue's memory, and spacing counts for less over a longer time. For all of a link's
    // traffic the deficit falls in just that proportion. A link that was busier than these flows made it has spaced
    // them out for longer, and a slower one has spaced them further.
    let memory = (1.0 - load(here)) / (1.0 - loads[1]);
    let fading = ((1.0 - loads[0]) / (1.0 - load(here)))
        .min(1.0)
        .powf(FADING_POWER + FADING_PER_HOP * (hops as f64).ln());
    let slower = memory / (1.0 + (load(here) / load(before)).min(1.0) * (memory - 1.0));
    let kept = slower / (1.0 + (memory - 1.0) * fading);
    let deficit = |(flow, wait): (&Aggregate, f64)| {
        let spacing = flow.spacing(memory) - flow.spacing(1.0) * kept;
        kept * (backlog - wait) + spacing.max(0.0)
    };
    here.iter().zip(alone).map(deficit).collect()
}

/// Returns the seconds that the flow with index `at` waits for longer frames from its own link. Routers store and
/// forward, so a short frame catches up with a long one that is near, and stays behind it.
fn catching_up([before, here]: [&[Aggregate]; 2], at: usize, load_before: f64, hops: usize) -> f64 {
    let lead = |other: usize| before[other].service.min(here[other].service) - before[at].service;
    let longer = || (0..here.len()).filter(|&other| lead(other) > 0.0);
    let longer_load: f64 = longer().map(|other| before[other].load()).sum();
    if longer_load == 0.0 {
        return 0.0;
    }
    let lead = longer().map(|other| before[other].load() * lead(other)).sum::<f64>() / longer_load;
    let rate: f64 = longer().map(|other| before[other].rate).sum();
    let is_free = (1.0 - load_before) / (1.0 - load_before + longer_load);
    lead * (1.0 - is_free * (-rate * lead * (hops as f64 - 0.5)).exp())
}

/// Adjusts FIFO `waits` for round robin among the queues of `station`. The total wait stays the same, but a light queue
/// passes the backlog of a heavy one (Boxma and Meister, 1987). No queue passes the frame that is being sent.
fn take_turns(station: &Station, waits: &mut [f64]) {
    let (mut queues, mut inputs) = (BTreeMap::<_, f64>::new(), BTreeMap::<_, f64>::new());
    for part in &station.parts {
        *queues.entry(part.kind.queue).or_default() += part.load();
        *inputs.entry(part.input()).or_default() += part.load() * part.service / 2.0;
    }
    let residual: f64 = inputs.values().sum();
    let split = |part: &Part, wait: f64| {
        let least = wait.min(residual - part.input().map_or(0.0, |_| inputs[&part.input()]));
        (least, wait - least, 1.0 - station.load + queues[&part.kind.queue])
    };
    let splits: Vec<_> =
        station.parts.iter().zip(&*waits).map(|(part, &wait)| split(part, wait)).collect();
    let add = |(plain, weighted), (part, &(_, rest, weight)): (&Part, &(f64, f64, f64))| {
        (plain + part.load() * rest, weighted + part.load() * rest * weight)
    };
    let (plain, weighted) = station.parts.iter().zip(&splits).fold((0.0, 0.0), add);
    for (wait, (least, rest, weight)) in waits.iter_mut().zip(splits).filter(|_| weighted > 0.0) {
        *wait = least + rest * weight * plain / weighted;
    }
}
