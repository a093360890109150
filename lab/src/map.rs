//! The shortest paths of a topology, regardless of its routing. They decide which adapter a multi-homed host uses, and
//! a flow's ideal FCT.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use xorfabric_control::Plan;
use xorfabric_proto::random::Rng;
use xorfabric_proto::table::{Link, Tables};
use xorfabric_proto::{HostId, PortId, Time};

/// How a router is reached from a tree's root: the number of hops, and the router's port toward the root.
type Step = Option<(u16, PortId)>;
type Pairs = SmallVec<[[HostId; 2]; 4]>;

pub(crate) struct Map<'a> {
    tables: &'a Tables,
    all_adapters: Vec<Vec<HostId>>,
    /// The host of each adapter.
    owners: Vec<HostId>,
    /// For each host, the adapters whose links work at the start, or all its adapters if none does.
    adapters: Vec<Vec<HostId>>,
    /// The adapters whose links lead to a scale-up switch, or straight to another host.
    scale_up: BTreeSet<HostId>,
    /// The shortest-path trees computed so far, by the index of their root router.
    trees: FxHashMap<usize, Vec<Step>>,
}

impl<'a> Map<'a> {
    pub(crate) fn new(plan: &'a Plan) -> Self {
        let (tables, mut adapters, conditions) =
            (&plan.tables, plan.adapters(), plan.tables.first_conditions());
        let works = |adapter: &HostId| {
            !conditions
                .of([(*adapter).into(), tables.adapters[adapter.index()].peer].into())
                .has_failed()
        };
        adapters.iter_mut().filter(|own| own.iter().any(works)).for_each(|own| own.retain(works));
        let all_adapters = plan.adapters();
        let mut owners = vec![HostId::default(); tables.adapters.len()];
        for own in &all_adapters {
            own.iter().for_each(|adapter| owners[adapter.index()] = own[0]);
        }
        let entries = plan.settings.topology.link.iter().filter(|entry| entry.is_scale_up);
        let relays: BTreeSet<_> = plan.relays().map(|(relay, _)| relay).collect();
        let direct =
            (0..tables.adapters.len()).filter(|&at| relays.contains(&tables.adapters[at].peer));
        let scale_up = entries
            .filter_map(|entry| {
                plan.find_link("", [&entry.ends[0], &entry.ends[1]]).ok()?.ends()[1].host()
            })
            .chain(direct.map(HostId::new))
            .collect();
        Self { tables, all_adapters, owners, adapters, scale_up, trees: FxHashMap::default() }
    }

    pub(crate) fn host_count(&self) -> usize {
        self.adapters.len()
    }

    /// Returns the paths over which a flow is striped between the hosts of these `adapters`, if all links work.
    pub(crate) fn stripes(&mut self, adapters: [HostId; 2]) -> Vec<Vec<Link>> {
        let pairs = self.disjoint_pairs(adapters, |_| true);
        pairs.into_iter().filter_map(|pair| self.links(pair)).collect()
    }

    /// Returns the adapters whose links have failed from the start.
    pub(crate) fn failed_at_start(&self) -> impl Iterator<Item = HostId> {
        let conditions = self.tables.first_conditions();
        (0..self.owners.len()).map(HostId::new).filter(move |&adapter| {
            conditions
                .of([adapter.into(), self.tables.adapters[adapter.index()].peer].into())
                .has_failed()
        })
    }

    pub(crate) fn has_further_adapters(&self) -> bool {
        self.adapters.len() < self.tables.adapters.len()
    }

    /// Returns the shortest-path tree from the router of the adapter `from`. Among paths with the fewest hops, it takes
    /// the highest bottleneck rate and then the lowest delay.
    fn tree(&mut self, from: HostId) -> &[Step] {
        let (routers, root) =
            (&self.tables.routers, self.tables.adapters[from.index()].peer.position(0));
        self.trees.entry(root).or_insert_with(|| {
            let mut best = vec![None; routers.len()];
            best[root] = Some(((0, Reverse(u64::MAX), Time::ZERO), PortId::default()));
            let mut next = VecDeque::from([root]);
            while let Some(at) = next.pop_front()
                && let Some(((hops, Reverse(rate), delay), _)) = best[at]
            {
                for (peer, port) in routers[at]
                    .ports
                    .iter()
                    .filter_map(|port| Some((port.peer.router()?.index(), port)))
                {
                    let cost = (
                        hops + 1,
                        Reverse(rate.min(port.link.rate.as_bps())),
                        delay + port.link.delay,
                    );
                    next.extend(best[peer].is_none().then_some(peer));
                    if best[peer].is_none_or(|(known, _)| cost < known) {
                        best[peer] = Some((cost, port.peer_port));
                    }
                }
            }
            best.into_iter().map(|best| best.map(|(cost, port)| (cost.0, port))).collect()
        })
    }

    fn hops(&mut self, [from, to]: [HostId; 2]) -> u16 {
        let last = self.tables.adapters[to.index()].peer.position(0);
        self.tree(from)[last].map_or(u16::MAX, |step| step.0)
    }

    /// Returns a path for each of the nearest pairs of adapters of two hosts, whether or not their links work.
    pub(crate) fn paths(&mut self, [from, to]: [HostId; 2]) -> impl Iterator<Item = Vec<Link>> {
        let pairs = pairs(&self.all_adapters[from.index()], &self.all_adapters[to.index()]);
        self.keep_nearest(pairs).into_iter().filter_map(|pair| self.links(pair))
    }

    /// Returns the links from one adapter to another, or `None` if there is no path.
    fn links(&mut self, [from, to]: [HostId; 2]) -> Option<Vec<Link>> {
        let (tables, tree) = (self.tables, self.tree(from));
        let mut port = &tables.adapters[to.index()];
        // The tree leads back to its root, so each port on the way has the other direction of its link.
        let mut links = vec![port.link.reversed()];
        while let (1.., back) = tree[port.peer.position(0)]? {
            port = &tables.routers[port.peer.position(0)].ports[back.index()];
            links.push(port.link.reversed());
        }
        links.push(tables.adapters[from.index()].link);
        links.reverse();
        Some(links)
    }

    /// Returns an adapter of each of two hosts, drawn at random from the nearest pairs. If only an adapter whose link
    /// has failed leads there, it is that one, which may yet be repaired.
    pub(crate) fn adapters_between(
        &mut self,
        [from, to]: [HostId; 2],
        rng: &mut Rng,
    ) -> [HostId; 2] {
        let working = self.nearest(&self.adapters[from.index()].clone(), to, rng);
        if self.hops(working) < u16::MAX {
            return working;
        }
        self.nearest(&self.all_adapters[from.index()].clone(), to, rng)
    }

    /// Returns an adapter of each of two hosts, as [`Self::adapters_between`] does, but with the numbers in `pins`
    /// where those are given. A host with too few adapters counts them again from 0. A pin whose link has failed from the
    /// start is not heeded, nor is one that has no path to the other end.
    pub(crate) fn pinned_adapters(
        &mut self,
        ends: [HostId; 2],
        pins: [Option<usize>; 2],
        rng: &mut Rng,
    ) -> [HostId; 2] {
        let [from, to] = [0, 1].map(|end| {
            let (all, working) =
                (&self.all_adapters[ends[end].index()], &self.adapters[ends[end].index()]);
            let pinned =
                pins[end].map(|number| all[number % all.len()]).filter(|own| working.contains(own));
            pinned.map_or_else(|| working.clone(), |own| vec![own])
        });
        let pairs = self.keep_nearest(pairs(&from, &to));
        if self.hops(pairs[0]) < u16::MAX {
            return pairs[rng.below(pairs.len() as u64) as usize];
        }
        let from_pin = self.nearest(&from, ends[1], rng);
        if self.hops(from_pin) < u16::MAX { from_pin } else { self.adapters_between(ends, rng) }
    }

    /// Returns pairs of connected adapters, of the hosts that these two `adapters` belong to, in which no adapter comes
    /// twice and each `works`. Near pairs are preferred, and then those whose adapters have the same number.
    pub(crate) fn disjoint_pairs(
        &mut self,
        adapters: [HostId; 2],
        works: impl Fn(HostId) -> bool,
    ) -> Vec<[HostId; 2]> {
        let [from, to] =
            adapters.map(|own| self.all_adapters[self.owners[own.index()].index()].clone());
        let mut all = Vec::new();
        for (i, &from) in from.iter().enumerate().filter(|(_, own)| works(**own)) {
            for (j, &to) in to.iter().enumerate().filter(|(_, own)| works(**own)) {
                all.push((self.hops([from, to]), i != j, [from, to]));
            }
        }
        all.sort_unstable();
        let mut chosen = Vec::<[HostId; 2]>::new();
        for (hops, _, [from, to]) in all {
            if hops < u16::MAX && chosen.iter().all(|pair| pair[0] != from && pair[1] != to) {
                chosen.push([from, to]);
            }
        }
        chosen
    }

    /// Returns whether the adapter `from` is fit to send to the host `to`: it has a path there, and its host shares no
    /// scale-up switch with `to` that it would go around.
    pub(crate) fn serves(&mut self, from: HostId, to: HostId) -> bool {
        let targets = self.adapters[to.index()].clone();
        let all =
            self.keep_nearest(pairs(&self.adapters[self.owners[from.index()].index()], &targets));
        all.iter().any(|pair| pair[0] == from)
            || !self.scale_up.contains(&all[0][0])
                && targets.iter().any(|&to| self.hops([from, to]) < u16::MAX)
            || self.hops(all[0]) == u16::MAX
    }

    /// Returns an adapter of the host `to`, drawn at random from those nearest to the adapter `from`.
    pub(crate) fn nearest_adapter(&mut self, from: HostId, to: HostId, rng: &mut Rng) -> HostId {
        self.nearest(&[from], to, rng)[1]
    }

    fn nearest(&mut self, from: &[HostId], to: HostId, rng: &mut Rng) -> [HostId; 2] {
        let mut nearest = self.keep_nearest(pairs(from, &self.adapters[to.index()]));
        if self.hops(nearest[0]) == u16::MAX {
            nearest = self.keep_nearest(pairs(from, &self.all_adapters[to.index()]));
        }
        nearest[rng.below(nearest.len() as u64) as usize]
    }

    fn keep_nearest(&mut self, mut pairs: Pairs) -> Pairs {
        let least = pairs.iter().map(|&pair| self.hops(pair)).min();
        pairs.retain(|pair| Some(self.hops(*pair)) == least);
        // Hosts that share a scale-up switch or a link use it, even if their NICs share a switch too.
        let is_scale_up = |pair: &[HostId; 2]| pair.iter().all(|own| self.scale_up.contains(own));
        if pairs.iter().any(is_scale_up) {
            pairs.retain(|pair| is_scale_up(pair));
        }
        pairs
    }
}

fn pairs(from: &[HostId], to: &[HostId]) -> Pairs {
    from.iter().flat_map(|&from| to.iter().map(move |&to| [from, to])).collect()
}
