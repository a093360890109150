//! What routers need to drain their queues: thresholds, spans, decoding paths, and the room that the paths reserve.
//!
//! The recovery lane never pauses, so its cycles are harmless. It can do without pauses because each path may carry
//! only a window, and every port on the path reserves room for all of it.

mod audit;
mod far;
mod search;
mod settings;
#[cfg(test)]
mod tests;

use self::far::HostRuns;
use xorfabric_proto::faults::Links;
use xorfabric_proto::routes::Routes;
use xorfabric_proto::spans::{
    DecodingPath, HostSet, PortCoding, RouterPort, Span, SpanEnd, SpanId,
};
use xorfabric_proto::table::{Coding, PortTable, RECOVERY_WEIGHT, Tables};
use xorfabric_proto::{Bytes, PortId, RouterId, Time};

pub use self::audit::Reservations;
pub(crate) use self::audit::audit;
use self::search::Search;
pub(crate) use self::settings::set;

/// The bytes of a small piece. Groups of small packets fill a window with many more pieces than full-size ones would.
const SMALL_PIECE: u64 = 256;

/// The spans of a fabric, with the paths that they have while all links work. Faults change neither
/// the spans nor their room, so no buffer has to grow under traffic.
#[derive(Debug, Default)]
pub(crate) struct Atlas(Vec<Vec<Vec<Span>>>);

impl Atlas {
    /// Finds the spans of a fabric that has coding on. Far spans follow the routes in `tables`.
    fn new(tables: &Tables, budget: Time) -> Self {
        let mut search = Search::new(tables);
        let runs = HostRuns::new(tables, tables.routers.iter().map(|router| &router.routes));
        let mut of_router = |router: usize| {
            let router = RouterId::new(router);
            let mut candidates = far::candidates(tables, &runs, router).into_iter();
            let of_port = |index: usize| {
                let exit = (router, PortId::new(index));
                let candidates = candidates.next().unwrap_or_default();
                if port(tables, exit).peer.router().is_none() {
                    return Vec::new();
                }
                let paths = search.around(&[exit], &[], budget);
                let near = Span { paths, ..far::bare_span(0, Vec::new()) };
                let mut spans = far::worthwhile(&mut search, exit, near, candidates, budget);
                spans.iter_mut().for_each(|span| size(tables, exit, span, budget));
                spans
            };
            (0..tables.routers[router.index()].ports.len()).map(of_port).collect()
        };
        Self((0..tables.routers.len()).map(&mut of_router).collect())
    }

    /// Returns the coding table of each router port while the `failed` links are down and `routes` are installed.
    pub(crate) fn tables(
        &self,
        tables: &Tables,
        routes: &[Routes],
        failed: &Links,
    ) -> Vec<Vec<PortCoding>> {
        let Some(settings) = tables.common.coding else { return Vec::new() };
        let (mut search, failed) = (Search::new(tables), exits_of(tables, failed));
        let has_failed = |exit: &RouterPort| failed.binary_search(exit).is_ok();
        let runs = HostRuns::new(tables, routes.iter());
        let fastest_host = tables.adapters.iter().map(|host| host.link.rate).max();
        let mut of_port = |exit: RouterPort, spans: &Vec<Span>| {
            let mut spans = spans.clone();
            for span in &mut spans {
                let links = links(exit, span);
                span.is_cut = links.len() > 1 && links.iter().any(has_failed);
                let hosts = std::mem::take(&mut span.hosts);
                if span.is_cut {
                    span.paths.clear();
                    continue;
                }
                let mut left = HostSet::default();
                let riding = runs.riding(tables, routes, (exit, span), &hosts);
                riding.filter(|(_, rides)| *rides).for_each(|(host, _)| left.insert(host));
                span.hosts = left;
                if span.paths.iter().flat_map(|path| &path.exits).any(has_failed) {
                    span.paths = search.around(&links, &failed, settings.budget);
                    fit_windows(span, tables.common.max_frame());
                }
            }
            let outruns_hosts = Some(port(tables, exit).link.rate) >= fastest_host;
            PortCoding {
                onset: onset(tables, exit, &spans, settings),
                spans,
                outruns_hosts,
                ends: Vec::new(),
                recovery_reserve: Default::default(),
            }
        };
        let mut all: Vec<Vec<_>> = (self.0.iter().enumerate())
            .map(|(router, ports)| {
                let exits = (0..).map(|port| (RouterId::new(router), PortId::new(port)));
                ports.iter().zip(exits).map(|(spans, exit)| of_port(exit, spans)).collect()
            })
            .collect();
        reserve(tables, &mut all);
        add_ends(tables, &mut all, settings.budget);
        all
    }
}

/// Returns, sorted, the ports at both ends of each of the `links` that joins two routers.
pub(crate) fn exits_of(tables: &Tables, links: &Links) -> Vec<RouterPort> {
    let is_listed =
        |&exit: &RouterPort| links.contains(&[exit.0.into(), port(tables, exit).peer].into());
    all_exits(tables).filter(is_listed).collect()
}

fn all_exits(tables: &Tables) -> impl Iterator<Item = RouterPort> {
    tables.routers.iter().enumerate().flat_map(|(router, table)| {
        (0..table.ports.len()).map(move |port| (RouterId::new(router), PortId::new(port)))
    })
}

fn port(tables: &Tables, (router, port): RouterPort) -> &PortTable {
    &tables.routers[router.index()].ports[port.index()]
}

/// Returns the router and port at the other end of the link at `exit`, or `None` if that end is a host.
fn far_end(tables: &Tables, exit: RouterPort) -> Option<RouterPort> {
    let port = port(tables, exit);
    Some((port.peer.router()?, port.peer_port))
}

/// Returns the egress port of each link of a `span` that starts at `exit`.
pub(crate) fn links(exit: RouterPort, span: &Span) -> Vec<RouterPort> {
    [exit].into_iter().chain(span.onward.iter().map(|onward| onward.0)).collect()
}

/// Returns the time from the first bit of a full frame being sent to its last bit arriving, over idle `links`.
fn crossing(tables: &Tables, links: &[RouterPort]) -> Time {
    let links = links.iter().map(|&exit| port(tables, exit).link);
    links
        .fold(Time::ZERO, |sum, link| sum + link.frame_time(tables.common.max_frame()) + link.delay)
}

/// Sets the RTT of `span`, and how many bytes and groups may be in flight on it.
fn size(tables: &Tables, exit: RouterPort, span: &mut Span, budget: Time) {
    let links = links(exit, span);
    let way_back =
        links.iter().fold(Time::ZERO, |sum, &exit| sum + port(tables, exit).link.reversed().delay);
    let rate = port(tables, exit).link.top_rate(tables.common.max_frame());
    span.rtt = crossing(tables, &links) + way_back;
    span.room = span.paths.iter().fold(Bytes::default(), |sum, path| sum + path.window);
    span.max_groups =
        (rate.bytes_in(budget + way_back * 2).get() / SMALL_PIECE).clamp(64, 4096) as usize;
}

/// Returns the depth from which draining the link at `exit` pays: the wait in such a queue is twice what the slowest
/// of the paths of its `spans` adds. It also pays where the queue is about to be paused or to overflow.
fn onset(tables: &Tables, exit: RouterPort, spans: &[Span], settings: Coding) -> Bytes {
    let port = port(tables, exit);
    let delays = spans.iter().flat_map(|span| &span.paths).map(|path| path.extra_delay);
    let rate = port.link.top_rate(tables.common.max_frame());
    let paying = settings.threshold + rate.bytes_in(delays.max().unwrap_or_default() * 2);
    paying.min(settings::limit(&tables.common, port.buffers) * 3 / 4).max(settings.threshold)
}

/// Keeps new paths within the room that their span has had from the start.
fn fit_windows(span: &mut Span, frame: usize) {
    let mut left = span.room.get();
    span.paths.retain_mut(|path| {
        path.window = path.window.min(Bytes::new(left));
        left -= path.window.get();
        path.window.get() >= frame as u64
    });
}

/// Reserves each path's window at every port on it.
fn reserve(tables: &Tables, all: &mut [Vec<PortCoding>]) {
    // The extra frame is room for probes.
    let probes = Bytes::new(tables.common.max_frame() as u64);
    for (router, port) in all_exits(tables) {
        let spans = std::mem::take(&mut all[router.index()][port.index()].spans);
        for DecodingPath { exits, window, .. } in spans.iter().flat_map(|span| &span.paths) {
            for (router, port) in exits {
                all[router.index()][port.index()].recovery_reserve += *window + probes;
            }
        }
        all[router.index()][port.index()].spans = spans;
    }
}

/// Tells each decoder of its spans. Only now is it known how much can be ahead of a frame on the
/// recovery lane, and so how long a path can take.
fn add_ends(tables: &Tables, all: &mut [Vec<PortCoding>], budget: Time) {
    let (frame, lanes) = (tables.common.max_frame(), tables.common.lanes.data().iter().count());

    // A router on the path may only have stalled, for as long as its neighbours wait for its hellos.
    let stall = tables
        .common
        .hellos
        .filter(|_| tables.common.is_multi_process())
        .map(|hellos| hellos.patience());
    let longest_wait = |all: &[Vec<PortCoding>], exit: RouterPort| {
        let (link, reserve) = (port(tables, exit).link, &all[exit.0.index()][exit.1.index()]);
        let handover = tables.handover_delay(exit.0.into(), port(tables, exit).peer);
        let ahead = reserve.recovery_reserve * (RECOVERY_WEIGHT * lanes as u64 + 1);
        link.top_rate(frame).time_for(ahead.get()) + link.longest_crossing(frame) + handover
    };
    for exit @ (router, port) in all_exits(tables) {
        let mut spans = std::mem::take(&mut all[router.index()][port.index()].spans);
        for (number, span) in spans.iter_mut().enumerate() {
            let links = links(exit, span);
            for path in &mut span.paths {
                let waits = path.exits.iter().chain(&links).map(|&exit| longest_wait(all, exit));
                path.patience = waits.chain(stall).fold(budget, |sum, wait| sum + wait);
            }
            let back: Vec<_> =
                links.iter().rev().filter_map(|&exit| far_end(tables, exit)).collect();
            let end = SpanEnd {
                id: SpanId::new(exit, number),
                back: back[1..].iter().map(|entry| entry.1).collect(),
                lanes: [span.lane, span.onward.last().map_or(span.lane, |last| last.1)],
                room: span.room,
                max_groups: span.max_groups,
                patience: span.paths.iter().map(|path| path.patience).max().unwrap_or_default(),
                is_cut: span.is_cut,
            };
            let ends = &mut all[back[0].0.index()][back[0].1.index()].ends;
            ends.insert(if number == 0 { 0 } else { ends.len() }, end);
        }
        all[router.index()][port.index()].spans = spans;
    }
}
