//! A bound on one pair's queueing from end to end.
//!
//! A FIFO link offers the pair a service curve: a rate, which is what the others' arrival curve leaves,
//! after a latency, which is their backlog. Concatenated, the rates give their least and the latencies
//! add up. So the pair's own burst is paid once, and the latencies, being independent, are not all long
//! at the same time.

use super::curves::{self, SHAPING_WEIGHTS, Term};
use super::mixture::{Ladder, RUNGS};
use super::network::{Batch, Hop, Station};

/// The tail probabilities at which p99 and p99.9 are bounded. They are a twentieth of what those percentiles allow, so
/// by Markov's inequality the bounds hold in at least 19 runs of 20, however short.
pub(super) const ODDS: [f64; 2] = [0.01 / 20.0, 0.001 / 20.0];
/// The shares of the spare rate that are tried for the pair itself. The cross traffic's curves get the rest.
const SPLITS: [f64; 9] = [0.003, 0.02, 0.06, 0.15, 0.3, 0.5, 0.7, 0.9, 1.0];
/// A constant source's phase drifts, so that a gap is shorter than the mean by up to this share.
pub(super) const DRIFT: f64 = 0.05;
/// The largest share of a link's spare rate that is set aside for the drift of constant sources.
const SPARE_FOR_DRIFT: f64 = 0.1;
/// The seconds that rounding may add at a hop: a queued frame may start between two nanoseconds, and
/// its arrival is rounded up.
const ROUNDING: f64 = 1e-9;

/// A station at which the pair can meet a queue.
#[derive(Clone, Copy)]
struct Server<'a> {
    hop: Hop<'a>,
    /// The pair's packets per second.
    rate: f64,
    /// Whether the pair's queue is modelled in isolation: it gets only its guaranteed turns, whatever
    /// other queues hold.
    is_isolated: bool,
    /// Whether the main input counts as limited by its link's rate.
    is_shaped: bool,
}

impl<'a> Server<'a> {
    fn new(hop: Hop<'a>, rate: f64) -> Self {
        let shared = Self { hop, rate: rate * hop.survival, is_isolated: false, is_shaped: true };
        let apart = Self { is_isolated: true, ..shared };
        let wait = |server: Self| {
            let turns = if server.is_isolated { server.turns().start } else { 0.0 };
            server.backlog(true, 0.0).map_or(f64::MAX, |term| term.quantile(ODDS[0]) + turns)
        };
        let can_part = hop.station.queue_count > 1 && hop.station.batch(hop.part).queue.is_some();
        if can_part && wait(apart) < wait(shared) { apart } else { shared }
    }

    /// Returns the ratio of a packet's service time at this server to its time on the wire.
    fn slowdown(&self) -> f64 {
        self.hop.station.slowdown
            * if self.is_isolated { self.hop.station.round(self.hop.part) } else { 1.0 }
    }

    fn service(&self) -> f64 {
        self.hop.part.service * self.slowdown()
    }

    /// Returns how many times longer than in one FIFO a backlog delays the pair.
    fn stretch(&self) -> f64 {
        if self.is_isolated { 1.0 } else { 1.0 / self.hop.part.share }
    }

    /// Returns each batch that the server serves, with its service time and its rate. The pair's own
    /// packets count only if `own` is true.
    fn arrivals(&self, own: bool) -> impl Iterator<Item = (Batch, f64, f64)> + Clone {
        let pairs = self.hop.station.batch(self.hop.part);
        self.hop.station.batches.iter().filter_map(move |&(batch, rate)| {
            let left = if batch == pairs && !own { rate - self.rate } else { rate };
            let counts = left > rate * 1e-9 && (!self.is_isolated || batch.queue == pairs.queue);
            counts.then(|| (batch, batch.service * self.slowdown(), left))
        })
    }

    /// Returns the delay that the other queues' turns cause before the first turn of the pair's queue.
    fn turns(&self) -> Term {
        let station = self.hop.station;
        let start = station.first_turn(self.hop.part) * station.slowdown.max(1.0);
        Term { mass: station.utilisation(), start, scale: 0.0 }
    }

    fn is_shared(&self) -> bool {
        self.arrivals(false).next().is_some()
    }

    /// Returns the delay that the random [`Self::arrivals`] cause the pair, if the share `taken` of the
    /// server is in use.
    fn backlog(&self, own: bool, taken: f64) -> Option<Term> {
        let periodic = self.arrivals(own).filter(|arrival| arrival.0.is_periodic);
        let periodic: f64 = periodic.map(|(_, service, rate)| service * rate).sum();
        let drift = 1.0 + drift_as_rate(self.hop.station) * DRIFT / (1.0 - DRIFT);
        let capacity = 1.0 - taken - periodic * drift;
        let random = |weight| {
            let random = self.arrivals(own).filter(|arrival| !arrival.0.is_periodic);
            random.map(move |(batch, service, rate)| {
                (service * if batch.is_main { weight } else { 1.0 }, rate)
            })
        };
        let plain = Term::backlog(random(1.0), capacity)?;
        let shaped = |(pace, &weight): (f64, &f64)| {
            let scale =
                Term::backlog(random(weight), capacity - (1.0 - weight) * pace * self.slowdown())?
                    .scale;
            let frame = (1.0 - weight) * self.hop.station.longest * self.slowdown();
            Some(Term { start: frame - plain.mass.ln() * scale, scale, ..plain })
        };
        let pace = self
            .hop
            .station
            .main_input
            .filter(|_| self.is_shaped && plain.mass > 0.0)
            .map(|main| main.1);
        let shaped = pace
            .into_iter()
            .flat_map(|pace| SHAPING_WEIGHTS.iter().map(move |weight| (pace, weight)))
            .map_while(shaped);
        let size = |term: &Term| term.start + 3.0 * term.scale;
        shaped
            .chain([plain])
            .min_by(|a, b| size(a).total_cmp(&size(b)))
            .map(|term| term.times(self.stretch()))
    }
}

/// Returns two bounds on the queueing delay of a pair on `path`: the end-to-end bound, and the sum of a bound for each
/// hop. The pair sends `rate` packets per second.
pub(super) fn along(path: &[Hop], rate: f64, is_poisson: bool) -> [Ladder; 2] {
    let servers: Vec<_> = path
        .iter()
        .filter(|hop| hop.station.has_queue)
        .map(|&hop| Server::new(hop, rate))
        .collect();
    let certain: f64 = path.iter().map(certain_delay).sum();
    let turns = servers.iter().filter(|server| server.is_isolated).map(Server::turns);
    let extras = path.iter().flat_map(|hop| hop.station.extras.iter().copied()).chain(turns);

    let each_hop = servers.iter().filter_map(|server| server.backlog(true, 0.0));
    let mut each_hop: Vec<_> = each_hop.chain(extras.clone()).collect();
    let by_hop = RUNGS.map(|odds| curves::union_quantile(&each_hop, odds));
    // A link that the pair has to itself and the next one also concatenate exactly: time spent before
    // the first costs only what others bring to the second meanwhile.
    if let [alone, next, ..] = &servers[..]
        && each_hop.len() > 1
        && !alone.is_shared()
        && alone.service() <= next.service()
    {
        let others = (1.0 - next.rate * next.service()) * next.stretch();
        each_hop[0] = each_hop[0].times(others.min(1.0));
        // The second link must then see the pair's burst as it left the source, not as the first has spaced it.
        let is_shaped = !next.hop.station.batch(next.hop.part).is_main;
        if let Some(backlog) = (Server { is_shaped, ..*next }).backlog(true, 0.0) {
            each_hop[1] = backlog;
        }
    }
    let mut bounds: Ladder = std::array::from_fn(|rung| {
        by_hop[rung].min(curves::union_quantile(&each_hop, RUNGS[rung]))
    });

    let splits = SPLITS.iter().filter_map(|&split| concatenate(&servers, rate, split, is_poisson));
    let guessed = splits.map(|terms| (curves::rough_quantile(&terms, ODDS[0]), terms));
    if let Some((_, mut terms)) = guessed.min_by(|a, b| a.0.total_cmp(&b.0)) {
        terms.extend(extras);
        let joint = curves::quantiles(&terms, RUNGS);
        bounds = std::array::from_fn(|rung| bounds[rung].min(joint[rung]));
    }
    [bounds, by_hop].map(|ladder| ladder.map(|bound| bound + certain))
}

/// Returns the weight, from 0 to 1, with which the drift of constant sources counts as a higher rate.
///
/// Such a source keeps to two arrival curves: one packet and a rate that is higher by its drift, or two
/// packets and its mean rate. So it keeps to any weighted mean of them.
fn drift_as_rate(station: &Station) -> f64 {
    let spare = 1.0 - station.utilisation();
    let drift = station.constant_load * station.slowdown * DRIFT / (1.0 - DRIFT);
    (SPARE_FOR_DRIFT * spare / drift).min(1.0)
}

/// Returns the seconds that any packet may have to wait for a control frame, the burst of each constant pair, and a
/// longer frame that it has caught up with.
fn certain_delay(&Hop { station, part, .. }: &Hop) -> f64 {
    let mut constants = 0.0;
    if station.has_queue && station.constant_burst > 0.0 {
        let own = if part.is_constant { part.service } else { 0.0 };
        // A source's gaps are never shorter than its own link needs.
        let is_lone_source = part.input().is_none() && station.parts.len() == 1;
        let is_spaced = is_lone_source && part.pairs == 1.0 && station.slowdown <= 1.0;
        let packets = if is_spaced { 1.0 } else { 2.0 - drift_as_rate(station) };
        constants = (station.constant_burst * packets - own) * station.slowdown;
    }
    let longer = if part.input().is_some() { station.longest - part.service } else { 0.0 };

    station.control_frame + constants / part.share + longer + station.latency + ROUNDING
}

/// Returns the latency of each server and the time for the pair's own burst. The pair is served at its `rate` plus the
/// share `split` of the spare rate at the tightest server.
fn concatenate(servers: &[Server], rate: f64, split: f64, is_poisson: bool) -> Option<Vec<Term>> {
    let most = |server: &Server| {
        let others: f64 = server.arrivals(false).map(|(_, service, rate)| service * rate).sum();
        (1.0 - others) / server.service()
    };
    let served = rate + split * (servers.iter().map(most).reduce(f64::min)? - rate);
    let latency = |server: &Server| server.backlog(false, served * server.service());
    let mut terms: Vec<_> =
        servers.iter().filter(|server| server.is_shared()).map(latency).collect::<Option<_>>()?;

    // Each packet of the burst costs some time once, and at each server what that leaves of its service
    // (Lenzini, Mingozzi and Stea's least upper delay bound). The least is at one of the kinks.
    let left = |server: &Server| if server.is_shared() { served } else { 1.0 / server.service() };
    let cost = |once: f64| {
        let rest = |server: &Server| {
            (1.0 - left(server) * once).max(0.0) * server.service() * server.stretch()
        };
        once + servers.iter().map(rest).sum::<f64>()
    };
    let each = servers.iter().map(|server| cost(1.0 / left(server))).fold(cost(0.0), f64::min);
    if is_poisson {
        terms.push(Term::backlog([(1.0, rate)].into_iter(), served)?.times(each));
    }
    Some(terms)
}
