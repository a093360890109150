//! Waiting for flow control. A packet leaves only when it has both the link and a credit, so packets and
//! credits form a synchronised queue. A pause is taken as credit that has run out.

use std::collections::BTreeMap;

use xorfabric_proto::Lane;
use xorfabric_proto::settings::FlowControlKind;
use xorfabric_proto::table::Common;
use xorfabric_proto::wire::ethernet;

use super::curves::Term;

use super::network::{Network, Station};

/// A buffer that overflows more often than this changes the delays of the packets that it keeps.
const MOST_OVERFLOW: f64 = 1e-3;
/// Links that are held up more often than this slow each other down by more than the model knows.
const MOST_HELD: f64 = 0.1;
/// The mean of a link whose packets wait for credit more often than this is overrated by up to twice.
const MOST_FOR_CREDIT: f64 = 0.01;
/// How far a hold is followed upstream.
const ROUNDS: usize = 8;

/// The credit of one lane, counted in its mean frames.
struct Window {
    frames: f64,
    /// Those that are granted together.
    grant: f64,
    /// The time from a frame's start until its credit is back, if it does not wait.
    round_trip: f64,
    service: f64,
    load: f64,
}

impl Window {
    fn new(network: &Network, station: &Station, lane: Lane) -> Self {
        let (common, reverse) = (&network.tables.common, &network.stations[station.reverse]);
        let parts = || station.parts.iter().filter(|part| part.kind.queue.0 == lane);
        let rate: f64 = parts().map(|part| part.rate).sum();
        let len = parts().map(|part| part.rate * part.len as f64).sum::<f64>() / rate;
        let load: f64 = parts().map(|part| part.load()).sum();
        let behind = reverse.load.min(1.0) * reverse.longest / 2.0;
        let answer = behind + reverse.time_for(ethernet::MIN_FRAME) + 2.0 * station.delay;
        // Each other lane of a pool holds what is on its way, and a part that has not been granted again.
        let held = |other: Lane| {
            let parts = station.parts.iter().filter(|part| part.kind.queue.0 == other);
            let on_the_way: f64 =
                parts.map(|part| part.rate * part.len as f64 * (part.service + answer)).sum();
            ((on_the_way * 1.2) as u64)
                .min(station.table.buffers.buffer.get() / common.lossless.iter().count() as u64)
        };
        let ceiling = station
            .table
            .buffers
            .pooling
            .map_or(station.table.buffers.xoff.get(), |pooling| pooling.ceiling(lane, held));
        let (room, part) = (
            ceiling as f64 - common.max_frame() as f64,
            Common::credit_part(ceiling, common.max_frame()) as f64,
        );
        Self {
            frames: (room / len + 1e-9).floor() + 1.0,
            grant: (part / len - 1e-9).ceil(),
            round_trip: load / rate + answer,
            service: load / rate,
            load,
        }
    }

    /// The time for each frame, if they follow each other as fast as credit comes back.
    fn pace(&self) -> f64 {
        let whole_grants = (self.frames / self.grant).floor().max(1.0) * self.grant;
        (self.round_trip + (self.grant - 1.0) * self.service) / whole_grants
    }

    /// The frames that can wait at the far end before the sender runs out.
    fn spare(&self) -> f64 {
        (self.frames - (self.grant - 1.0) / 2.0 - self.round_trip / self.service).max(0.0)
    }
}

fn has_credits(common: &Common) -> bool {
    common.flow_control == FlowControlKind::Credit
}

fn lossless_lanes(common: &Common, station: &Station) -> impl Iterator<Item = Lane> {
    let used: xorfabric_proto::LaneSet =
        station.parts.iter().map(|part| part.kind.queue.0).collect();
    used.within(common.lossless).iter()
}

/// Slows the links whose credit does not cover a round trip, and those that carry the grants.
pub(super) fn limit_by_windows(network: &mut Network) {
    let common = &network.tables.common;
    for index in (0..network.stations.len()).filter(|_| has_credits(common)) {
        let (station, mut slowdown, mut odds) = (&network.stations[index], 1.0, 1.0);
        for window in
            lossless_lanes(common, station).map(|lane| Window::new(network, station, lane))
        {
            let busy = window.load * window.pace() / window.service;
            if busy > station.load * slowdown {
                (slowdown, odds) =
                    (busy / station.load, erlang_c(window.frames, busy.min(1.0)) / busy);
            }
        }
        let (reverse, grant) =
            (&network.stations[station.reverse], station.time_for(ethernet::MIN_FRAME));
        let grants =
            lossless_lanes(common, reverse).map(|lane| Window::new(network, reverse, lane));
        let granting: f64 =
            grants.map(|window| window.load / window.service / window.grant * grant).sum();
        let station = &mut network.stations[index];
        station.has_queue |= slowdown > 1.0;
        if slowdown > 1.0 && odds > MOST_FOR_CREDIT {
            station.caveat = Some(format!(
                "its mean is rough: the credit of {} does not cover its round trip",
                station.name()
            ));
        }
        (station.slowdown, station.credit_wait_odds) =
            (f64::max(slowdown, 1.0 / (1.0 - granting).max(0.01)), odds);
    }
}

/// The chance that all of so many `credits` are in use, if each is for this share of the time.
fn erlang_c(credits: f64, busy: f64) -> f64 {
    let offered = credits * busy;
    let lost = (1..=credits as u32)
        .fold(1.0, |lost, count| offered * lost / (f64::from(count) + offered * lost));
    lost / (1.0 - busy * (1.0 - lost))
}

/// One station's claim on the room of one of its inputs.
struct Claim {
    input: usize,
    output: usize,
    /// The output's backlog at which the input is stopped.
    limit: f64,
    /// The output's own backlog.
    backlog: Term,
    /// The mean wait there of what comes from the input.
    wait: f64,
}

/// Adds what packets wait while a queue further on has taken all their link's room. Where there is no
/// flow control, that queue would overflow instead.
pub(super) fn add_holds(network: &mut Network) {
    let claims: Vec<_> =
        (0..network.stations.len()).flat_map(|index| claims(network, index)).collect();
    // The mean time for which each claim holds its input, and all claims together hold each station.
    let (mut holds, mut held) =
        (vec![(0.0, Term::default()); claims.len()], vec![0.0; network.stations.len()]);
    for _ in 0..ROUNDS {
        for (claim, hold) in claims.iter().zip(&mut holds) {
            let scale = claim.backlog.scale + held[claim.output];
            let beyond = (-claim.limit / scale).exp();
            let excess = Term { mass: claim.backlog.mass.min(beyond), start: 0.0, scale };
            *hold = ((claim.wait + held[claim.output]) * beyond, excess);
        }
        held.fill(0.0);
        claims.iter().zip(&holds).for_each(|(claim, hold)| held[claim.input] += hold.0);
    }
    for (claim, (wait, excess)) in claims.iter().zip(holds).filter(|(_, hold)| hold.1.mass > 1e-9) {
        let cause = network.stations[claim.output].name();
        let input = &mut network.stations[claim.input];
        input.holds.push((claim.output, wait));
        input.extras.push(excess);
        if excess.mass > MOST_HELD {
            input.trouble = Some(format!(
                "the queue of {cause} often stops {}, which needs a larger `flow_control.xoff` or `buffer`",
                input.name()
            ));
        }
    }
    find_overflows(network);
}

fn claims(network: &Network, output: usize) -> Vec<Claim> {
    let (common, station) = (&network.tables.common, &network.stations[output]);
    let backlog = station.backlog();
    if station.trouble.is_some() || backlog.mass == 0.0 {
        return Vec::new();
    }
    // The packets in a second from each input and lane, their bytes, and the sum of their waits.
    let mut inputs = BTreeMap::<_, [f64; 3]>::new();
    for part in &station.parts {
        if let Some(input) = part.kind.input.filter(|input| common.lossless.contains(input.1)) {
            let (sums, own) = (inputs.entry(input).or_default(), [1.0, part.len as f64, part.wait]);
            sums.iter_mut().zip(own).for_each(|(sum, own)| *sum += part.rate * own);
        }
    }
    let claim = |((input, lane), [rate, bytes, waits]): ((usize, Lane), [f64; 3])| {
        let frames = match has_credits(common) {
            true => Window::new(network, &network.stations[input], lane).spare(),
            false => {
                (station.table.buffers.xoff + station.table.buffers.xon).get() as f64 / 2.0 * rate
                    / bytes
            }
        };
        let limit = frames / rate * station.utilisation();
        Claim { input, output, limit, backlog, wait: waits / rate }
    };
    inputs.into_iter().map(claim).collect()
}

/// Marks the stations whose packets are often refused or dropped.
fn find_overflows(network: &mut Network) {
    let common = &network.tables.common;
    for station in network.stations.iter_mut().filter(|station| station.trouble.is_none()) {
        let is_lossy =
            station.parts.iter().any(|part| !common.lossless.contains(part.kind.queue.0));
        let (key, bytes) = match station.ends[0].host() {
            Some(_) => ("adapter.buffer", common.adapter_buffer),
            None if is_lossy => ("flow_control.buffer", station.table.buffers.buffer),
            None => continue,
        };
        let limit = bytes.get() as f64 * station.mean(|part| part.service / part.len as f64);
        if station.backlog().tail(limit) > MOST_OVERFLOW {
            station.no_mean =
                Some(format!("no mean: the queue of {} often overflows `{key}`", station.name()));
        }
    }
}
