//! Backpressure: a queue that takes all the room of one of its inputs stops that input's link, by a pause
//! or for want of credit. Packets for other outputs then wait too, which is head-of-line blocking.

use std::collections::BTreeMap;

use xorfabric_proto::Lane;

use super::credit::{self, Window};
use super::curves::Term;
use super::network::Network;

/// A buffer that overflows more often than this changes the delays of the packets that it keeps.
const MOST_OVERFLOW: f64 = 1e-3;
/// Links that are stopped for more than this share of packets slow each other down by more than the model predicts.
const MOST_HELD: f64 = 0.1;
/// A lost pause frame or credit grant stalls a link for very long. At most this share of packets may meet such a stall.
const MOST_STALLED: f64 = 1e-5;
/// Where a link's BDP exceeds `xoff`, the backlog that follows one pause causes the next, and the link may never
/// recover. On such a link, at most this share of packets may meet a pause.
const MOST_PAUSED_ON_LONG_LINK: f64 = 1e-4;
/// The number of hops over which backpressure is followed upstream.
const ROUNDS: usize = 8;

/// The part of one input lane's buffer that the queue of one output occupies.
struct Claim {
    input: usize,
    lane: Lane,
    output: usize,
    /// The packets per second from the input lane to the output.
    rate: f64,
    /// The bytes per second from the input lane to the output.
    bytes: f64,
    /// The mean number of the input lane's packets that wait at the output.
    waiting: f64,
    /// The output's whole backlog.
    backlog: Term,
    /// The number of waiting packets at which the input is stopped.
    limit: f64,
    /// The shortest time for which the input is stopped, in seconds.
    shortest_stop: f64,
    /// Whether the input is under PFC and its BDP exceeds `xoff`.
    is_long_link: bool,
}

impl Claim {
    /// Returns the probability that `limit` packets wait, if the output's wait is exponential with mean `scale`. The
    /// waiting packets all arrived while the first of them waited, so their number is geometric.
    fn chance(&self, scale: f64) -> f64 {
        (1.0 + 1.0 / (scale * self.rate)).powf(-self.limit)
    }
}

/// How one [`Claim`] stops its input.
#[derive(Clone, Copy, Default)]
struct Stop {
    /// The seconds that the stop adds to the mean wait of the input's packets.
    mean: f64,
    /// A bound on the delay that the stop adds to one packet.
    delay: Term,
}

/// Adds the time that packets wait while a downstream queue fills their link's ingress buffer. Without flow control,
/// that queue would overflow instead.
pub(super) fn add_holds(network: &mut Network) {
    let claims = claims(network);
    let mut stops = vec![Stop::default(); claims.len()];
    // For each station, the mean wait that all claims on it add.
    let mut held = vec![0.0; network.stations.len()];
    for _ in 0..ROUNDS {
        for (claim, stop) in claims.iter().zip(&mut stops) {
            let scale = claim.backlog.scale + held[claim.output];
            let chance = claim.chance(scale);
            let mass = claim.backlog.mass.min(chance);
            stop.mean = (claim.waiting / claim.rate + held[claim.output]) * chance;
            stop.delay = Term { mass, start: claim.shortest_stop, scale };
        }
        held.fill(0.0);
        claims.iter().zip(&stops).for_each(|(claim, stop)| held[claim.input] += stop.mean);
    }

    // For each station, the share of its time in which it is stopped and has packets for other outputs.
    let mut wasted = vec![0.0; network.stations.len()];
    for (claim, stop) in claims.iter().zip(stops).filter(|(_, stop)| stop.delay.mass > 1e-9) {
        let cause = network.stations[claim.output].name();
        let control_loss = network.control_loss(&network.stations[claim.input]);
        let input = &mut network.stations[claim.input];
        let rate: f64 = input.parts.iter().map(|part| part.rate).sum();
        let others = (1.0 - claim.rate / rate).max(0.0);
        wasted[claim.input] += stop.delay.mass * others;
        // The queue that a stop leaves behind delays later packets too.
        let mass = stop.delay.mass * (1.0 + others * (input.persistence() - 1.0));
        input.holds.push((claim.output, stop.mean));
        input.extras.push(Term { mass: mass.min(1.0), ..stop.delay });
        if input.trouble.is_some() {
            continue;
        }
        let name = input.name();
        let spare = 1.0 - input.utilisation();
        if stop.delay.mass > MOST_HELD || wasted[claim.input] > spare {
            input.trouble = Some(format!(
                "the queue of {cause} often stops {name}, which needs a larger `flow_control.xoff` or `buffer`"
            ));
        } else if claim.is_long_link && stop.delay.mass > MOST_PAUSED_ON_LONG_LINK {
            input.trouble = Some(format!(
                "the queue of {cause} pauses {name}, whose RTT holds more than `flow_control.xoff`"
            ));
        } else if stop.delay.mass * control_loss > MOST_STALLED {
            input.trouble =
                Some(format!("the queue of {cause} stops {name}, which loses control frames"));
        }
    }
    find_overflows(network);
}

/// Returns the claims of all queues on their lossless inputs.
fn claims(network: &Network) -> Vec<Claim> {
    let mut claims = Vec::new();
    for (output, station) in network.stations.iter().enumerate() {
        let backlog = station.shaped_backlog();
        if station.trouble.is_some() || backlog.mass == 0.0 {
            continue;
        }
        let margin = (1.0 - station.utilisation()) / (1.0 - credit::worst_utilisation(station));
        let backlog = Term { scale: backlog.scale * margin, ..backlog };
        let mut own = BTreeMap::new();
        for part in &station.parts {
            let is_lossless =
                |&(_, lane): &(usize, Lane)| network.tables.common.lossless.contains(lane);
            let Some((input, lane)) = part.kind.input.filter(is_lossless) else { continue };
            let claim = own.entry((input, lane)).or_insert(Claim {
                input,
                lane,
                output,
                rate: 0.0,
                bytes: 0.0,
                waiting: 0.0,
                backlog,
                limit: 0.0,
                shortest_stop: 0.0,
                is_long_link: false,
            });
            claim.rate += part.rate;
            claim.bytes += part.rate * part.len as f64;
            claim.waiting += part.rate * part.wait;
        }
        claims.extend(own.into_values().filter(|claim| claim.rate > 0.0));
    }

    // The bytes of each input and lane that wait at all outputs together, in the mean.
    let mut charged = BTreeMap::<_, f64>::new();
    for claim in &claims {
        *charged.entry((claim.input, claim.lane)).or_default() +=
            claim.waiting * claim.bytes / claim.rate;
    }
    for claim in &mut claims {
        let len = claim.bytes / claim.rate;
        let elsewhere = charged[&(claim.input, claim.lane)] - claim.waiting * len;
        let input = &network.stations[claim.input];
        let room = if credit::is_on(network) {
            Window::new(network, input, claim.lane).spare_bytes(1.0 / claim.backlog.scale)
        } else {
            let buffers = network.ingress(input);
            let hysteresis = (buffers.xoff.get() - buffers.xon.get()) as f64;
            claim.shortest_stop = pause_time(network, claim, hysteresis);
            claim.is_long_link = network.rtt(input) > input.time_for(buffers.xoff.get() as usize);
            buffers.xoff.get() as f64 - hysteresis / 2.0
        };
        claim.limit = (room - elsewhere).max(0.0) / len;
    }
    claims
}

/// Returns the seconds that a pause lasts, which is until `bytes` of the input have left the output's queue. For one
/// RTT the input goes on sending, and only the output's spare rate drains that queue.
fn pause_time(network: &Network, claim: &Claim, bytes: f64) -> f64 {
    let input = &network.stations[claim.input];
    let busy = network.stations[claim.output].utilisation();
    let rtt = network.rtt(input) + input.longest;
    // When an input reaches its limit, it has been sending faster than usual.
    let rate = (claim.rate + 1.0 / claim.backlog.scale) * claim.bytes / claim.rate;
    let draining = bytes / rate;
    draining + rtt.min(draining * busy / (1.0 - busy))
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
