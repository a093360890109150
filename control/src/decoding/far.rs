//! Far spans: decoders beyond the next router.
//!
//! A coded frame takes just the ports and lanes that each of its packets would have had to take. So it adds no channel
//! dependency, and the deadlock proof of the routes holds for it too.

use std::cmp::Reverse;
use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use xorfabric_proto::routes::{Role, Routes};
use xorfabric_proto::spans::{HostSet, MAX_SPANS, RouterPort, Span};
use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::coding::{MAX_SPAN_TURNS, PORT_LIMIT};
use xorfabric_proto::{HostId, PortId, RouterId, Time};

use super::search::Search;
use super::{far_end, links, port};

/// A link, and the routing lane on it.
type LinkLane = (RouterPort, u8);

/// The hosts in runs of consecutive numbers. All hosts of a run have the same router, and the same routes up to it.
pub(super) struct HostRuns {
    runs: Vec<Range<usize>>,
    run_of_host: Vec<usize>,
}

impl HostRuns {
    pub(super) fn new<'a>(tables: &Tables, routes: impl Iterator<Item = &'a Routes>) -> Self {
        let router_of = |host: usize| tables.adapters[host].peer;
        let hosts = 0..tables.common.host_count;
        let is_first = |host| host == 0 || router_of(host) != router_of(host - 1);
        let mut starts: Vec<_> = hosts.clone().map(is_first).collect();
        for (router, routes) in routes.enumerate() {
            let row = |host| routes.row_number(HostId::new(host).into());
            for host in hosts.clone().skip(1).filter(|&host| row(host) != row(host - 1)) {
                starts[host] |= router_of(host) != RouterId::new(router).into();
            }
        }
        let (mut runs, mut run_of_host) = (Vec::<Range<usize>>::new(), Vec::new());
        for host in hosts {
            match runs.last_mut().filter(|_| !starts[host]) {
                Some(run) => run.end += 1,
                None => runs.push(host..host + 1),
            }
            run_of_host.push(runs.len() - 1);
        }
        Self { runs, run_of_host }
    }

    /// Returns each of `hosts`, and whether its packets have no choice but to follow the whole `span` that starts at
    /// `exit`.
    pub(super) fn riding(
        &self,
        tables: &Tables,
        routes: &[Routes],
        (exit, span): (RouterPort, &Span),
        hosts: &HostSet,
    ) -> impl Iterator<Item = (HostId, bool)> {
        let mut latest = (usize::MAX, false);
        hosts.iter().map(move |host| {
            let run = self.run_of_host[host.index()];
            if run != latest.0 {
                let onward = forced(tables, |at| &routes[at.index()], (exit, span.lane), host);
                latest = (run, onward.take(span.onward.len()).eq(span.onward.iter().copied()));
            }
            (host, latest.1)
        })
    }
}

/// A far span that some packets could follow.
pub(super) struct Candidate {
    lane: u8,
    onward: Onward,
    hosts: SmallVec<[Range<usize>; 1]>,
    host_count: usize,
}

/// The channels of a span after its first.
type Onward = [Option<LinkLane>; MAX_SPAN_TURNS];

/// Returns the channels that a packet to `host` must take after the channel `first`, as far as they join routers.
fn forced<'a>(
    tables: &'a Tables,
    routes: impl Fn(RouterId) -> &'a Routes,
    first: LinkLane,
    host: HostId,
) -> impl Iterator<Item = LinkLane> {
    let next = move |&(exit, lane): &LinkLane| {
        let (router, arrival) = far_end(tables, exit)?;
        let choices = routes(router).choices(host.into(), arrival, lane.into());
        let mut choices = choices.iter().filter(|choice| choice.role != Role::Spare);
        let only = choices.next().filter(|only| only.role == Role::Committed)?;
        let channel = ((router, only.port), only.lane);
        far_end(tables, channel.0).and(choices.next().is_none().then_some(channel))
    };
    std::iter::successors(Some(first), next).skip(1)
}

/// Returns the candidates of each port of `router`.
pub(super) fn candidates(
    tables: &Tables,
    runs: &HostRuns,
    router: RouterId,
) -> Vec<Vec<Candidate>> {
    let (common, table) = (&tables.common, &tables.routers[router.index()]);
    // A far group's place in the order is lost with its coded frame, and so are all its packets.
    let is_sure = |exit: RouterPort| {
        let port = port(tables, exit);
        port.link.loss == 0.0
            && port.link.mtu >= common.host_mtu
            && exit.1.max(port.peer_port).index() < PORT_LIMIT
    };
    let mut found: Vec<_> = table.ports.iter().map(|_| FxHashMap::default()).collect();
    let (mut sets, mut firsts) = (Vec::new(), Vec::new());
    for run in runs.runs.iter().filter(|_| !common.lossless.is_empty()) {
        let host = HostId::new(run.start);
        for arrival in (0..table.ports.len()).map(PortId::new) {
            let lanes = 0..common.lanes.per_class();
            sets.extend(
                lanes.filter_map(|lane| table.routes.set_number(host.into(), arrival, lane)),
            );
            sets.dedup();
        }
        let choices = sets.drain(..).flat_map(|set| &table.routes.sets()[set]);
        firsts.extend(choices.map(|choice| ((router, choice.port), choice.lane)));
        firsts.sort_unstable();
        firsts.dedup();
        for first @ (exit, lane) in firsts.drain(..).filter(|first| is_sure(first.0)) {
            let onward =
                forced(tables, |router| &tables.routers[router.index()].routes, first, host);
            let mut key = (lane, [None; MAX_SPAN_TURNS]);
            for (index, channel) in
                (0..MAX_SPAN_TURNS).zip(onward.take_while(|next| is_sure(next.0)))
            {
                key.1[index] = Some(channel);
                let candidate = found[exit.1.index()].entry(key).or_insert_with(|| Candidate {
                    lane,
                    onward: key.1,
                    hosts: SmallVec::new(),
                    host_count: 0,
                });
                candidate.host_count += run.len();
                match candidate.hosts.last_mut().filter(|last| last.end == run.start) {
                    Some(last) => last.end = run.end,
                    None => candidate.hosts.push(run.clone()),
                }
            }
        }
    }
    let in_order = |own: FxHashMap<_, Candidate>| {
        let mut own = Vec::from_iter(own.into_values());
        own.sort_unstable_by_key(|candidate| (candidate.lane, candidate.onward));
        own
    };
    found.into_iter().map(in_order).collect()
}

/// Returns a span without paths or hosts.
pub(super) fn bare_span(lane: u8, onward: Vec<LinkLane>) -> Span {
    Span {
        lane,
        onward,
        hosts: HostSet::default(),
        paths: Vec::new(),
        room: Default::default(),
        max_groups: 0,
        rtt: Time::ZERO,
        is_cut: false,
    }
}

/// Returns the number of hops by which the shortest decoding path of `span` is longer than the span.
fn detour(span: &Span) -> Option<usize> {
    span.paths.iter().map(|path| path.exits.len().saturating_sub(span.onward.len() + 1)).min()
}

/// Returns the `near` span of `exit`, and the `candidates` whose detour is shorter than that of any span which ends
/// sooner. The spans with the nearest decoders come first, and then the spans that serve the most hosts.
pub(super) fn worthwhile(
    search: &mut Search,
    exit: RouterPort,
    near: Span,
    mut candidates: Vec<Candidate>,
    budget: Time,
) -> Vec<Span> {
    // If not all candidates fit, each port of a router keeps different ones.
    let turn = exit.1.index() * (MAX_SPANS - 1) % candidates.len().max(1);
    candidates.rotate_left(turn);
    candidates
        .sort_by_cached_key(|own| (own.onward.iter().flatten().count(), Reverse(own.host_count)));
    let slack = near.paths.first().map_or(budget, |path| path.extra_delay);
    let mut spans = vec![near];
    for Candidate { lane, onward, hosts, .. } in candidates {
        if spans.len() == MAX_SPANS {
            break;
        }
        let mut span = bare_span(lane, onward.into_iter().flatten().collect());
        let is_sooner = |other: &&Span| {
            other.onward.is_empty()
                || other.lane == span.lane && span.onward.starts_with(&other.onward)
        };
        let to_beat = spans.iter().filter(is_sooner).filter_map(detour).min().unwrap_or(usize::MAX);
        if to_beat > 0 {
            span.paths = search.around(&links(exit, &span), &[], slack);
            if detour(&span).is_some_and(|own| own < to_beat) {
                hosts.into_iter().for_each(|run| span.hosts.insert_range(run));
                spans.push(span);
            }
        }
    }
    spans
}
