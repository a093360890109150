//! The fabric as a network of queues: each pair's path, and all that is offered to each link.

use std::collections::{BTreeMap, HashMap};

use xorfabric_proto::congestion::Buffers;
use xorfabric_proto::faults::Links;
use xorfabric_proto::random::{mix, reduce};
use xorfabric_proto::routes::{Choice, Role};
use xorfabric_proto::settings::FlowControlKind;
use xorfabric_proto::table::{Common, PortTable, Selection, Tables};
use xorfabric_proto::wire::credit::Credits;
use xorfabric_proto::wire::ethernet;
use xorfabric_proto::{HostId, Lane, NodeId, PortId, RouterId};

use super::curves::{SHAPING_WEIGHTS, Term};
use super::{Demand, Pair};

/// The most queues of a station that are bounded separately. With more, each one's guaranteed share is too small.
const MOST_TOLD_APART: usize = 8;

/// The name of a queue at a station. An adapter has one for each destination.
pub(super) type Queue = (Lane, Option<HostId>);

/// What the packets of one [`Part`] have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Kind {
    /// The station and lane that the packets come from, or `None` if they start here.
    pub(super) input: Option<(usize, Lane)>,
    /// The link that has spaced the packets out. That link is their input, unless the input is faster than both this
    /// station and an earlier one.
    pub(super) pacer: Option<Pacer>,
    pub(super) queue: Queue,
    pub(super) demand: usize,
    /// The number of links that the packets have crossed.
    pub(super) hops: usize,
}

/// An earlier link of a path, which has spaced packets out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Pacer {
    pub(super) station: usize,
    /// The length of the frames on the pacing link, in bytes. INT makes them longer at each router.
    len: usize,
}

/// Packets that one station treats alike.
pub(super) struct Part {
    pub(super) kind: Kind,
    /// The length of each frame, in bytes.
    pub(super) len: usize,
    /// The seconds that each frame occupies this link. `service_before` is the seconds that it occupied its pacer.
    pub(super) service: f64,
    pub(super) service_before: f64,
    /// The part's packets per second.
    pub(super) rate: f64,
    /// The number of pairs of hosts that the packets belong to.
    pub(super) pairs: f64,
    /// Whether each pair's packets were evenly spaced at their source.
    pub(super) is_constant: bool,
    /// Whether the packets are still evenly spaced, because they have waited for no others.
    pub(super) is_periodic: bool,
    /// The least share of the link that the packets' queue gets, while the other queues have their usual load.
    pub(super) share: f64,
    /// The mean wait of the packets, in seconds.
    pub(super) wait: f64,
    /// How much of `wait` is due to round robin among queues, compared with one FIFO. It may be negative.
    pub(super) round_robin_wait: f64,
    /// How much of `wait` is due to a credit window that does not cover its RTT.
    pub(super) credit_wait: f64,
    /// How much of `wait` is due to coding. It may be negative.
    pub(super) coding_wait: f64,
}

impl Part {
    pub(super) fn load(&self) -> f64 {
        self.rate * self.service
    }

    pub(super) fn input(&self) -> Option<usize> {
        Some(self.kind.input?.0)
    }

    /// Adds these `seconds`, which coding costs or saves, to the mean wait.
    pub(super) fn add_coding_wait(&mut self, seconds: f64) {
        self.wait += seconds;
        self.coding_wait += seconds;
    }

    /// Returns the station that has spaced these packets out.
    pub(super) fn pacer(&self) -> Option<usize> {
        Some(self.kind.pacer?.station)
    }
}

/// A set of parts that a tail bound treats alike.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Batch {
    pub(super) service: f64,
    pub(super) is_periodic: bool,
    /// Whether the packets arrive by the station's main input.
    pub(super) is_main: bool,
    /// The queue of the packets, or `None` if the station has too many queues to tell them apart.
    pub(super) queue: Option<Queue>,
}

/// One direction of a link, with the queues before it.
pub(super) struct Station<'a> {
    pub(super) ends: [NodeId; 2],
    pub(super) table: &'a PortTable,
    /// The station of the other direction.
    pub(super) reverse: usize,
    pub(super) delay: f64,
    pub(super) parts: Vec<Part>,
    places: HashMap<Kind, usize>,
    /// The load that is offered to the link, as a share of its time.
    pub(super) load: f64,
    /// The batches of the station, each with its packets per second.
    pub(super) batches: Vec<(Batch, f64)>,
    pub(super) queue_count: usize,
    /// The number of queues of each lane that is in use. Only an adapter has several in a lane.
    queues_by_lane: BTreeMap<Lane, usize>,
    /// The seconds for which deficit round robin lets one lane send, not counting its last frame.
    quantum: f64,
    /// The upstream station that has spaced out most of this station's load, and how many times faster it is.
    pub(super) main_input: Option<(usize, f64)>,
    /// The seconds that it takes to send one packet of each constant pair.
    pub(super) constant_burst: f64,
    /// The longest service time, in seconds.
    pub(super) longest: f64,
    /// The shortest service time, in seconds.
    pub(super) shortest: f64,
    /// Whether some packets come from a link that is markedly slower.
    pub(super) has_slow_input: bool,
    /// The number of pairs with constant sources.
    pub(super) constant_pairs: f64,
    /// The load that the pairs with constant sources offer to the link.
    pub(super) constant_load: f64,
    /// The seconds that the longest flow-control frame occupies the link.
    pub(super) control_frame: f64,
    /// Whether a queue can form: packets arrive by more than one input, or faster than they can leave.
    pub(super) has_queue: bool,

    /// The ratio of a packet's long-run service time to its time on the wire. Scarce credit raises the
    /// ratio, and draining lowers it.
    pub(super) slowdown: f64,
    /// The chance that a packet which finds others at the station also waits for credit.
    pub(super) credit_wait_odds: f64,
    /// Whether the tail bounds rely on coding to drain the station's queue.
    pub(super) is_drained: bool,
    /// The share of the link's time that recovery packets take.
    pub(super) recovery_load: f64,
    /// The seconds by which any packet may be delayed besides its queueing. `extras` has the random
    /// delays of that kind.
    pub(super) latency: f64,
    pub(super) extras: Vec<Term>,
    /// Each downstream station that stops this one, with the mean wait that it costs packets bound for other stations.
    pub(super) holds: Vec<(usize, f64)>,
    /// Why the station is outside the model. `no_mean` says why only its means are.
    pub(super) trouble: Option<String>,
    pub(super) no_mean: Option<String>,
}

impl Station<'_> {
    /// Returns the seconds that a frame of `len` bytes occupies the station's link.
    pub(super) fn time_for(&self, len: usize) -> f64 {
        transmission_time(self.table, len)
    }

    /// Returns the share of the time for which the station is busy.
    pub(super) fn utilisation(&self) -> f64 {
        self.load * self.slowdown
    }

    /// Returns how many times its own service time `part` can need for each packet, while all other queues
    /// are backlogged. Lanes get equal bytes. Within a lane, an adapter's destinations get one packet each.
    pub(super) fn round(&self, part: &Part) -> f64 {
        let rivals = (self.queues_by_lane[&part.kind.queue.0] - 1) as f64;
        self.queues_by_lane.len() as f64 * (1.0 + rivals * self.longest / part.service)
    }

    /// Returns the longest time from a packet of `part` reaching an empty queue until its first turn.
    pub(super) fn first_turn(&self, part: &Part) -> f64 {
        let lanes = self.queues_by_lane.len() as f64;
        let rivals = (self.queues_by_lane[&part.kind.queue.0] - 1) as f64;
        // The destination whose packet is being sent may have the next turn too.
        let destinations = if rivals > 0.0 { (rivals + 1.0) * self.longest * lanes } else { 0.0 };
        destinations + (lanes - 1.0) * (self.quantum + self.longest)
    }

    /// Returns the factor by which later arrivals prolong a wait that is added here. A drained overload cuts that off.
    pub(super) fn persistence(&self) -> f64 {
        let busy = if self.load < 1.0 { self.load } else { self.utilisation() };
        1.0 / (1.0 - busy.min(0.99))
    }

    /// Returns the mean of `figure` over the station's packets.
    pub(super) fn mean(&self, figure: impl Fn(&Part) -> f64) -> f64 {
        let sum = |(rate, sum), part: &Part| (rate + part.rate, sum + part.rate * figure(part));
        let (rate, sum) = self.parts.iter().fold((0.0, 0.0), sum);
        sum / rate.max(f64::MIN_POSITIVE)
    }

    /// Returns the name of the station's link, such as `r2 -> r7`.
    pub(super) fn name(&self) -> String {
        format!("{} -> {}", self.ends[0], self.ends[1])
    }

    /// Returns the batch to which `part` of this station belongs.
    pub(super) fn batch(&self, part: &Part) -> Batch {
        Batch {
            service: part.service,
            is_periodic: part.is_periodic,
            is_main: self.main_input.is_some_and(|main| part.input() == Some(main.0)),
            queue: (self.queue_count <= MOST_TOLD_APART).then_some(part.kind.queue),
        }
    }

    /// Returns the backlog of all the station's random arrivals.
    pub(super) fn backlog(&self) -> Term {
        self.weighted_backlog(1.0, 0.0).filter(|_| self.has_queue).unwrap_or_default()
    }

    /// Returns [`Self::backlog`], but shorter where all packets come over one link that is hardly faster.
    pub(super) fn shaped_backlog(&self) -> Term {
        let plain = self.backlog();
        let has_one_input = self.batches.iter().all(|batch| batch.0.is_main);
        let Some((_, pace)) = self.main_input.filter(|_| has_one_input) else { return plain };
        let shaped = SHAPING_WEIGHTS.iter().map_while(|&weight| {
            self.weighted_backlog(weight, (1.0 - weight) * pace * self.slowdown)
        });
        Term { scale: shaped.map(|term| term.scale).fold(plain.scale, f64::min), ..plain }
    }

    /// Returns the backlog if each random arrival counts with this `weight`, and a share of the link is `taken`.
    fn weighted_backlog(&self, weight: f64, taken: f64) -> Option<Term> {
        let of = |is_periodic| {
            let batches =
                self.batches.iter().filter(move |batch| batch.0.is_periodic == is_periodic);
            batches.map(|(batch, rate)| (batch.service * self.slowdown * weight, *rate))
        };
        let periodic: f64 = of(true).map(|(service, rate)| service * rate).sum();
        Term::backlog(of(false), 1.0 - taken - periodic)
    }

    fn sum_up(&mut self) {
        let (mut queues, mut inputs) = (HashMap::<_, f64>::new(), HashMap::<_, f64>::new());
        for part in &self.parts {
            self.load += part.load();
            self.longest = self.longest.max(part.service);
            self.shortest = self.shortest.min(part.service);
            self.has_slow_input |= part.service_before > part.service * 1.2;
            if part.is_constant {
                self.constant_pairs += part.pairs;
                self.constant_load += part.load();
                self.constant_burst += part.pairs * part.service;
            }
            self.has_queue |= part.input() != self.parts[0].input()
                || part.input() != part.pacer()
                || part.service > part.service_before;
            *queues.entry(part.kind.queue).or_default() += part.load();
            *inputs.entry(part.pacer().filter(|_| part.input() == part.pacer())).or_default() +=
                part.load();
        }
        let is_main =
            |part: &&Part| inputs.get(&part.input()).is_some_and(|&load| load > self.load * 0.51);
        let main = self.parts.iter().filter(|part| part.input() == part.pacer()).find(is_main);
        self.main_input = main.and_then(Part::input).map(|input| {
            let parts = self.parts.iter().filter(|part| part.input() == Some(input));
            (input, parts.map(|part| part.service / part.service_before).fold(0.0, f64::max))
        });
        self.queue_count = queues.len();
        for &(lane, _) in queues.keys() {
            *self.queues_by_lane.entry(lane).or_default() += 1;
        }
        for at in 0..self.parts.len() {
            let (batch, round) = (self.batch(&self.parts[at]), self.round(&self.parts[at]));
            let part = &mut self.parts[at];
            part.share = (1.0 - self.load + queues[&part.kind.queue]).clamp(1.0 / round, 1.0);
            match self.batches.iter_mut().find(|known| known.0 == batch) {
                Some(known) => known.1 += part.rate,
                None => self.batches.push((batch, part.rate)),
            }
        }
    }
}

/// Returns the seconds that a frame of `len` bytes takes of the link at `port`.
fn transmission_time(port: &PortTable, len: usize) -> f64 {
    ethernet::wire_len(len) as f64 * 8.0 / port.link.top_rate(len).as_bps() as f64
}

/// Returns the length of a pause frame, or of a credit frame, which grows with the lossless lanes.
fn control_frame_len(common: &Common) -> usize {
    let lanes = common.lossless;
    match common.flow_control {
        FlowControlKind::Credit => ethernet::MIN_FRAME.max(
            ethernet::TAGGED_LEN
                + Credits {
                    lanes,
                    asks: false,
                    limit: Default::default(),
                    sent: Default::default(),
                }
                .payload_len(),
        ),
        _ => ethernet::MIN_FRAME,
    }
}

/// One link of a pair's path.
#[derive(Clone, Copy)]
pub(super) struct Hop<'a> {
    pub(super) index: usize,
    pub(super) station: &'a Station<'a>,
    pub(super) part: &'a Part,
    /// The share of the pair's packets that reach this link.
    pub(super) survival: f64,
}

impl Hop<'_> {
    /// Returns the seconds that a packet takes over the idle link. The arrival is rounded up to a whole nanosecond.
    pub(super) fn crossing(&self) -> f64 {
        (self.part.service * 1e9 - 1e-6).ceil() / 1e9 + self.station.delay
    }
}

pub(super) struct Network<'a> {
    pub(super) tables: &'a Tables,
    pub(super) demands: &'a [Demand],
    pub(super) stations: Vec<Station<'a>>,
    /// The index of the station at each node's first port.
    firsts: Vec<usize>,
    failed: &'a Links,
}

impl<'a> Network<'a> {
    pub(super) fn new(tables: &'a Tables, failed: &'a Links, demands: &'a [Demand]) -> Self {
        let first = |next: &mut usize, (_, ports): (_, &[_])| {
            Some(std::mem::replace(next, *next + ports.len()))
        };
        let firsts = tables.nodes().scan(0, first).collect();
        let mut network = Self { tables, demands, stations: Vec::new(), firsts, failed };
        for (node, table) in
            tables.nodes().flat_map(|(node, ports)| ports.iter().map(move |port| (node, port)))
        {
            let time_for = |len| transmission_time(table, len);
            network.stations.push(Station {
                ends: [node, table.peer],
                table,
                reverse: network.index(table.peer, table.peer_port),
                delay: table.link.delay.as_secs(),
                parts: Vec::new(),
                places: HashMap::new(),
                load: 0.0,
                batches: Vec::new(),
                queue_count: 0,
                queues_by_lane: BTreeMap::new(),
                quantum: time_for(tables.common.max_frame()),
                main_input: None,
                constant_burst: 0.0,
                longest: 0.0,
                shortest: f64::MAX,
                has_slow_input: false,
                constant_pairs: 0.0,
                constant_load: 0.0,
                control_frame: time_for(control_frame_len(&tables.common)),
                has_queue: false,
                slowdown: 1.0,
                credit_wait_odds: 0.0,
                is_drained: false,
                recovery_load: 0.0,
                latency: 0.0,
                extras: Vec::new(),
                holds: Vec::new(),
                trouble: None,
                no_mean: None,
            });
        }
        let mut steps = Vec::new();
        for (demand, pair) in demands
            .iter()
            .enumerate()
            .flat_map(|(at, demand)| demand.pairs.iter().map(move |pair| (at, pair)))
        {
            // A pair that has no complete route still loads the links up to where its route ends.
            steps.clear();
            _ = network
                .walk(demand, pair, |index, kind, survival| steps.push((index, kind, survival)));
            steps.iter().for_each(|&(index, kind, survival)| {
                network.offer(index, kind, pair.rate * survival)
            });
        }
        for index in 0..network.stations.len() {
            for at in 0..network.stations[index].parts.len() {
                let part = &network.stations[index].parts[at];
                network.stations[index].parts[at].is_periodic =
                    part.is_constant && network.is_undisturbed(part);
            }
            network.stations[index].sum_up();
        }
        network
    }

    /// Returns the index of the station at `port` of `node`.
    pub(super) fn index(&self, node: NodeId, port: PortId) -> usize {
        self.firsts[node.position(self.tables.routers.len())] + port.index()
    }

    /// Returns the limits of the ingress port that receives what `station` sends.
    pub(super) fn ingress(&self, station: &Station) -> Buffers {
        self.stations[station.reverse].table.buffers
    }

    /// Returns the round-trip propagation delay of the link of `station`, in seconds.
    pub(super) fn rtt(&self, station: &Station) -> f64 {
        station.delay + self.stations[station.reverse].delay
    }

    /// Returns the share of control frames that the link of `station` loses, in its worse direction.
    pub(super) fn control_loss(&self, station: &Station) -> f64 {
        let links = [station.table.link, self.stations[station.reverse].table.link];
        links.iter().filter(|link| link.loss_control).map(|link| link.loss).fold(0.0, f64::max)
    }

    /// Returns whether `part` has had each earlier link to itself.
    fn is_undisturbed(&self, part: &Part) -> bool {
        part.input().is_none_or(|input| {
            matches!(&self.stations[input].parts[..], [only] if only.pairs == 1.0 && self.is_undisturbed(only))
        })
    }

    /// Returns the length in bytes of a frame of `demand` that has passed `routers` routers.
    fn frame_len(&self, demand: usize, routers: usize) -> usize {
        let int = self.tables.common.int;
        let stamps =
            int.map(|int| int.source_len() + routers.min(int.max_hops.into()) * int.hop_len());
        ethernet::TAGGED_LEN + self.demands[demand].size + stamps.unwrap_or(0)
    }

    /// Returns the time between two frames that follow each other over the link of `pacer`.
    fn spacing(&self, pacer: Pacer) -> f64 {
        self.stations[pacer.station].time_for(pacer.len)
    }

    fn offer(&mut self, index: usize, kind: Kind, rate: f64) {
        let demand = &self.demands[kind.demand];
        let len = self.frame_len(kind.demand, kind.hops);
        let service_before = kind.pacer.map_or(0.0, |pacer| self.spacing(pacer));
        let station = &mut self.stations[index];
        let at = *station.places.entry(kind).or_insert(station.parts.len());
        if at == station.parts.len() {
            station.parts.push(Part {
                kind,
                len,
                service: station.time_for(len),
                service_before,
                rate: 0.0,
                pairs: 0.0,
                is_constant: !demand.is_poisson,
                is_periodic: false,
                share: 1.0,
                wait: 0.0,
                round_robin_wait: 0.0,
                credit_wait: 0.0,
                coding_wait: 0.0,
            });
        }
        station.parts[at].rate += rate;
        station.parts[at].pairs += 1.0;
    }

    /// Replaces `path` with the path of `pair`, or returns why the pair has none.
    pub(super) fn path<'b>(
        &'b self,
        demand: usize,
        pair: &Pair,
        path: &mut Vec<Hop<'b>>,
    ) -> Result<(), String> {
        path.clear();
        self.walk(demand, pair, |index, kind, survival| {
            let station = &self.stations[index];
            path.push(Hop {
                index,
                station,
                part: &station.parts[station.places[&kind]],
                survival,
            });
        })
    }

    /// Follows the tables as a packet of `pair` would, and calls `visit` for each station.
    fn walk(
        &self,
        demand: usize,
        pair: &Pair,
        mut visit: impl FnMut(usize, Kind, f64),
    ) -> Result<(), String> {
        let Demand { class, size, .. } = self.demands[demand];
        let first_lane = self.tables.common.lanes.entry(class);
        let mut kind =
            Kind { input: None, pacer: None, queue: (first_lane, Some(pair.to)), demand, hops: 0 };
        let (mut index, mut survival) = (self.index(pair.from.into(), PortId::new(0)), 1.0);
        let rate = |index: usize| self.stations[index].table.link.rate;
        let mut slowest = Pacer { station: index, len: self.frame_len(demand, 0) };
        while kind.hops < self.tables.common.host_ttl.into() {
            let (station, lane) = (&self.stations[index], kind.queue.0);
            if self.failed.contains(&station.ends.into()) {
                break;
            } else if size > station.table.link.mtu {
                return Err(format!("its packets are too long for {}", station.name()));
            }
            visit(index, kind, survival);
            survival *= 1.0 - station.table.link.loss;
            let Some(router) = station.ends[1].router() else { return Ok(()) };
            let came = (station.table.peer_port, lane.index() - first_lane.index());
            let Some(choice) = self.choose(router, came, pair) else { break };
            let queue = (Lane::new(first_lane.index() + usize::from(choice.lane)), None);
            let next = self.index(router.into(), choice.port);
            let input = Pacer { station: index, len: self.frame_len(demand, kind.hops) };
            if rate(index) <= rate(slowest.station) {
                slowest = input;
            }
            let pacer = Some(if rate(index) > rate(next) { slowest } else { input });
            kind = Kind { input: Some((index, lane)), pacer, queue, demand, hops: kind.hops + 1 };
            index = next;
        }
        Err(format!("{} has no route to {}", pair.from, pair.to))
    }

    /// Returns the choice that a router which selects by flow hash makes while no lane is blocked.
    fn choose(
        &self,
        router: RouterId,
        (port, lane): (PortId, usize),
        pair: &Pair,
    ) -> Option<Choice> {
        let common = &self.tables.common;
        let choices =
            self.tables.routers[router.index()].routes.choices(pair.to.into(), port, lane);
        let is_fixed = common.steering.selection == Selection::Fixed;
        let hash = mix(common.salt(router), pair.flow_hash.into());
        [Role::Tentative, Role::Committed].into_iter().skip(is_fixed.into()).find_map(|role| {
            let is_open = |choice: &&Choice| {
                choice.role == role && (role == Role::Committed || choice.port != port)
            };
            let open = || choices.iter().filter(is_open);
            open().nth(reduce(hash, open().count() as u64) as usize).copied()
        })
    }
}
