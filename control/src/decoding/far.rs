//! Far spans: decoders beyond the next router.
//!
//! A coded frame takes just the ports and lanes that each of its packets would have had to take. So it adds no channel
//! dependency, and the deadlock proof of the routes holds for it too.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use xorfabric_proto::routes::{Role, Routes};
use xorfabric_proto::spans::{HostSet, MAX_SPANS, RouterPort, Span};
use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::coding::{MAX_SPAN_TURNS, PORT_LIMIT};
use xorfabric_proto::{HostId, PortId, RouterId, Time};

use super::search::Search;
use super::{far_end, links, port};

/// A link, and the routing lane on it.
type LinkLane = (RouterPort, u8);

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

/// Returns whether packets to `host` have no choice but to follow the whole `span` that starts at `exit`.
pub(super) fn rides(
    tables: &Tables,
    routes: &[Routes],
    exit: RouterPort,
    span: &Span,
    host: HostId,
) -> bool {
    let onward = forced(tables, |router| &routes[router.index()], (exit, span.lane), host);
    onward.take(span.onward.len()).eq(span.onward.iter().copied())
}

/// Returns, for each port of `router`, all far spans that any packets could follow. The spans have no paths yet.
pub(super) fn candidates(tables: &Tables, router: RouterId) -> Vec<Vec<Span>> {
    let (common, table) = (&tables.common, &tables.routers[router.index()]);
    // A far group's place in the order is lost with its coded frame, and so are all its packets.
    let is_sure = |exit: RouterPort| {
        let port = port(tables, exit);
        port.link.loss == 0.0
            && port.link.mtu >= common.host_mtu
            && exit.1.max(port.peer_port).index() < PORT_LIMIT
    };
    let mut found = vec![BTreeMap::<_, HostSet>::new(); table.ports.len()];
    let (mut sets, mut firsts) = (Vec::new(), Vec::new());
    for host in (0..common.host_count).map(HostId::new).filter(|_| !common.lossless.is_empty()) {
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
                found[exit.1.index()].entry(key).or_default().insert(host);
            }
        }
    }
    let span =
        |((lane, onward), hosts): ((u8, [Option<LinkLane>; MAX_SPAN_TURNS]), HostSet)| Span {
            lane,
            onward: onward.into_iter().flatten().collect(),
            hosts,
            paths: Vec::new(),
            room: Default::default(),
            max_groups: 0,
            rtt: Time::ZERO,
            is_cut: false,
        };
    found.into_iter().map(|spans| spans.into_iter().map(span).collect()).collect()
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
    mut candidates: Vec<Span>,
    budget: Time,
) -> Vec<Span> {
    // If not all candidates fit, each port of a router keeps different ones.
    let turn = exit.1.index() * (MAX_SPANS - 1) % candidates.len().max(1);
    candidates.rotate_left(turn);
    candidates.sort_by_cached_key(|span| (span.onward.len(), Reverse(span.hosts.iter().count())));
    let slack = near.paths.first().map_or(budget, |path| path.extra_delay);
    let mut spans = vec![near];
    for mut span in candidates {
        let is_sooner = |other: &&Span| {
            other.onward.is_empty()
                || other.lane == span.lane && span.onward.starts_with(&other.onward)
        };
        let to_beat = spans.iter().filter(is_sooner).filter_map(detour).min().unwrap_or(usize::MAX);
        if spans.len() < MAX_SPANS && to_beat > 0 {
            span.paths = search.around(&links(exit, &span), &[], slack);
            spans.extend(detour(&span).is_some_and(|own| own < to_beat).then_some(span));
        }
    }
    spans
}
