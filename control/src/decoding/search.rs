//! The search for decoding paths: the quickest paths around a span that share no link with it or with each other. On a
//! torus they run round the faces beside the span; on a fat-tree, through sibling routers.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use xorfabric_proto::spans::{DecodingPath, RouterPort};
use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::coding::{MAX_PATHS, MAX_TURNS, PORT_LIMIT};
use xorfabric_proto::wire::ethernet;
use xorfabric_proto::{Bytes, PortId, Rate, RouterId, Time};

use super::{crossing, far_end, port};

const UNREACHED: (Time, Option<RouterPort>) = (Time::NEVER, None);

pub(super) struct Search<'a> {
    tables: &'a Tables,
    /// For each router and port, the next router and the time to it.
    links: Vec<Vec<Option<(RouterId, Time)>>>,
    /// For each router, the time to reach it and the last link of that path. Only routers in `reached` have an entry.
    best: Vec<(Time, Option<RouterPort>)>,
    reached: Vec<RouterId>,
    /// For each router at which a path has had to end, the fewest links between it and every router.
    hops_to: Vec<Vec<u8>>,
    /// The time that the quickest link takes.
    least_crossing: Time,
}

impl<'a> Search<'a> {
    pub(super) fn new(tables: &'a Tables) -> Self {
        let of_router = |router: usize| {
            let ports = 0..tables.routers[router].ports.len().min(PORT_LIMIT);
            let exits = ports.map(|port| (RouterId::new(router), PortId::new(port)));
            exits.map(|exit| Some((far_end(tables, exit)?.0, crossing(tables, &[exit])))).collect()
        };
        let links: Vec<_> = (0..tables.routers.len()).map(of_router).collect();
        let crossings = links.iter().flat_map(|own: &Vec<Option<(_, Time)>>| own.iter().flatten());
        Self {
            tables,
            best: vec![UNREACHED; links.len()],
            reached: Vec::new(),
            hops_to: vec![Vec::new(); links.len()],
            least_crossing: crossings.map(|link| link.1).min().unwrap_or_default(),
            links,
        }
    }

    /// Fills in the entry of `hops_to` for `end`.
    fn count_hops_to(&mut self, end: RouterId) {
        let hops = &mut self.hops_to[end.index()];
        if hops.is_empty() {
            hops.resize(self.links.len(), u8::MAX);
            hops[end.index()] = 0;
            let mut waiting = VecDeque::from([end]);
            while let Some(router) = waiting.pop_front() {
                let further = hops[router.index()].saturating_add(1);
                let ports = &self.tables.routers[router.index()].ports;
                for next in ports.iter().filter_map(|port| port.peer.router()) {
                    if further < hops[next.index()] {
                        hops[next.index()] = further;
                        waiting.push_back(next);
                    }
                }
            }
        }
    }

    /// Returns the decoding paths around the links of `span` that avoid the `failed` ports, which must be sorted. On an
    /// idle fabric, each path takes at most `slack` longer than the span.
    pub(super) fn around(
        &mut self,
        span: &[RouterPort],
        failed: &[RouterPort],
        slack: Time,
    ) -> Vec<DecodingPath> {
        let (tables, direct) = (self.tables, crossing(self.tables, span));
        let (frame, budget) = (tables.common.max_frame(), tables.common.coding.map(|c| c.budget));
        let (mut paths, mut taken) = (Vec::new(), span.to_vec());
        let Some((end, _)) = span.last().and_then(|&last| far_end(tables, last)) else {
            return paths;
        };
        while paths.len() < MAX_PATHS {
            let is_open =
                |exit: &RouterPort| !taken.contains(exit) && failed.binary_search(exit).is_err();
            let found = self.quickest(span[0], end, direct + slack, is_open);
            let Some(exits) = found.filter(|exits| exits.len() <= MAX_TURNS + 1) else { break };
            let rates = exits.iter().map(|&exit| port(tables, exit).link.top_rate(frame));
            let rate = rates.min().unwrap_or(Rate::UNLIMITED);
            // The window keeps the path full until the ACK arrives for a piece that was just in time.
            let window = rate.bytes_in(budget.unwrap_or_default() + direct * 2);
            taken.extend(&exits);
            paths.push(DecodingPath {
                window: window.max(Bytes::new(2 * frame as u64)),
                rate,
                frame_time: rate.time_for(ethernet::wire_len(frame)),
                extra_delay: crossing(tables, &exits) - direct,
                exits,
                patience: Time::ZERO,
            });
        }
        paths
    }

    /// Returns the quickest path from the router of `start` to `end`, if it takes at most `limit`. A search within a
    /// tight limit looks at few routers and finds the same path, so the limit is raised step by step.
    fn quickest(
        &mut self,
        start: RouterPort,
        end: RouterId,
        limit: Time,
        is_open: impl Fn(&RouterPort) -> bool,
    ) -> Option<Vec<RouterPort>> {
        self.count_hops_to(end);
        let least = self.least_crossing * self.hops_to[end.index()][start.0.index()].into();
        let mut slack = Time::ZERO;
        loop {
            let found =
                self.quickest_within(start, end, [least, limit.min(least + slack)], &is_open);
            if found.is_some() || least + slack >= limit {
                return found;
            }
            slack = (slack.max(self.least_crossing) * 2).max(Time::nanos(1));
        }
    }

    /// Does what [`Self::quickest`] does, by one run of Dijkstra's search. No path can take less than `least`.
    fn quickest_within(
        &mut self,
        start: RouterPort,
        end: RouterId,
        [least, limit]: [Time; 2],
        is_open: impl Fn(&RouterPort) -> bool,
    ) -> Option<Vec<RouterPort>> {
        let Self { links, best, reached, least_crossing, .. } = self;
        let hops = &self.hops_to[end.index()];
        let least_left = |router: RouterId| *least_crossing * hops[router.index()].into();
        reached.drain(..).for_each(|router| best[router.index()] = UNREACHED);
        reached.push(start.0);
        best[start.0.index()].0 = Time::ZERO;
        let mut frontier = BinaryHeap::from([Reverse((Time::ZERO, 0, start.0))]);
        while let Some(Reverse((time, _, router))) = frontier.pop()
            && time < best[end.index()].0
        {
            if time + least_left(router) >= best[end.index()].0 {
                continue;
            }
            let ports = &links[router.index()];
            let first = start.1.index() % ports.len();
            // Ties go to the first found. Starting from the span's own port number sends the paths of
            // different links through different siblings.
            for index in (first..ports.len()).chain(0..first) {
                let Some((next, crossing)) = ports[index] else { continue };
                let (exit, arrival) = ((router, PortId::new(index)), time + crossing);
                if arrival < best[next.index()].0
                    && arrival + least_left(next) <= limit
                    && is_open(&exit)
                {
                    best[next.index()] = (arrival, Some(exit));
                    reached.push(next);
                    frontier.push(Reverse((arrival, reached.len(), next)));
                    if next == end && arrival <= least {
                        frontier.clear();
                    }
                }
            }
        }
        let last = best[end.index()].1?;
        let mut exits: Vec<_> =
            std::iter::successors(Some(last), |exit| best[exit.0.index()].1).collect();
        exits.reverse();
        Some(exits)
    }
}
