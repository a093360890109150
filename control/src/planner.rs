//! Proven routes for any set of failed links, and whether they can be swapped in under traffic.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use petgraph::unionfind::UnionFind;
use xorfabric_proto::faults::{Links, Report, Update};
use xorfabric_proto::mechanism::Keys;
use xorfabric_proto::routes::Routes;
use xorfabric_proto::{Invalid, Time};

use crate::proof::{self, Proof};
use crate::routing::{self, CARELESS, Graph, Layered, Routing, Routings, SAFE_ANYWHERE, Style};
use crate::topology::Topology;

/// The number of sets of failed links whose routes are cached. The proof of a table swap may need them again.
const KEPT: usize = 6;
/// The most tables that are proved together for a swap. With more, the fabric is drained instead.
const MOST_MIXED: usize = 4;

/// The routes for one set of failed links.
#[derive(Debug)]
pub(crate) struct Routed {
    pub(crate) routes: Arc<[Routes]>,
    pub(crate) proof: Proof,
    /// Whether the algorithm's own routes failed the proof, and up*/down* stands in.
    is_stand_in: bool,
}

/// What holds in all states that a scenario's faults reach.
pub(crate) struct Survey {
    /// The routes of the first state.
    pub(crate) first: Arc<Routed>,
    /// The worst findings over all states.
    pub(crate) proof: Proof,
    /// The start time of the first state whose channel dependency graph has a cycle.
    pub(crate) cycle_from: Time,
}

#[derive(Debug)]
pub(crate) struct Planner {
    pub(crate) topology: Topology,
    /// The algorithm's style, except that `reroutes` is as the scenario asks.
    pub(crate) style: Style,
    routings: Routings,
    algorithm: String,
    keys: Keys,
    /// Whether the algorithm itself can route around a fault.
    knows_faults: bool,
    /// Whether any lane is lossless. If not, no table can deadlock.
    pub(crate) pauses: bool,
    allows_deadlock: bool,
    kept: Mutex<VecDeque<(Links, Arc<Routed>)>>,
}

impl Planner {
    pub(crate) fn new(
        topology: Topology,
        routings: &Routings,
        settings: &mut xorfabric_proto::settings::Routing,
    ) -> Result<Self, Invalid> {
        let mut keys = settings.keys.remove(&settings.algorithm).unwrap_or_default();
        let own = routings
            .build(&settings.algorithm, &mut keys, &Graph::new(&topology, &Links::new()))?
            .style();
        if !keys.is_empty() {
            settings.keys.insert(settings.algorithm.clone(), keys.clone());
        }
        Ok(Self {
            topology,
            style: Style { reroutes: *settings.reroute.get_or_insert(own.reroutes), ..own },
            routings: routings.clone(),
            algorithm: settings.algorithm.clone(),
            keys,
            knows_faults: own.reroutes,
            pauses: true,
            allows_deadlock: settings.allow_deadlock,
            kept: Mutex::default(),
        })
    }

    /// Returns the routes that are installed while the `failed` links are down.
    pub(crate) fn routed(&self, failed: &Links) -> Result<Arc<Routed>, Invalid> {
        let known =
            self.kept().iter().find(|known| known.0 == *failed).map(|known| known.1.clone());
        // A state that `check` has not seen must not deadlock either, unless deadlock is allowed.
        let may_stand_in = !self.allows_deadlock || self.is_mended(failed);
        let routed = known.map_or_else(|| self.plan(failed, may_stand_in).map(Arc::new), Ok)?;
        self.keep(failed, &routed);
        Ok(routed)
    }

    /// Proves the routes of each of the `states`. A state is its start time and its failed links.
    pub(crate) fn survey(
        &self,
        states: &[(Time, Links)],
        warnings: &mut Vec<String>,
    ) -> Result<Survey, Invalid> {
        let of = |failed| self.plan(failed, self.is_mended(failed)).map(Arc::new);
        let first = of(&states[0].1)?;
        self.keep(&states[0].1, &first);
        let mut survey = Survey { first, proof: Proof::default(), cycle_from: Time::ZERO };
        for (index, (from, failed)) in states.iter().enumerate() {
            let routed = if index == 0 { survey.first.clone() } else { of(failed)? };
            if survey.proof.cycle.is_none() {
                survey.cycle_from = *from;
            }
            survey.proof.include(&routed.proof);
            if routed.is_stand_in {
                warnings.push(format!(
                    "with the faults up to {from}, `{}` could deadlock, so `{SAFE_ANYWHERE}` stands in for it",
                    self.algorithm
                ));
            }
        }
        Ok(survey)
    }

    /// Returns whether up*/down* may replace routes that can deadlock. A deadlock of `shortest`, or of any tables
    /// without faults, must be reported instead.
    fn is_mended(&self, failed: &Links) -> bool {
        self.algorithm != CARELESS && !failed.is_empty()
    }

    fn kept(&self) -> MutexGuard<'_, VecDeque<(Links, Arc<Routed>)>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep(&self, failed: &Links, routed: &Arc<Routed>) {
        let mut kept = self.kept();
        kept.retain(|known| known.0 != *failed);
        kept.push_front((failed.clone(), routed.clone()));
        kept.truncate(KEPT);
    }

    fn plan(&self, failed: &Links, may_stand_in: bool) -> Result<Routed, Invalid> {
        if !self.style.reroutes && !failed.is_empty() {
            let whole = self.routed(&Links::new())?;
            let reach = proof::reach(&self.topology, &whole.routes, failed);
            let proof = Proof { cycle: whole.proof.cycle.clone(), ..reach };
            return Ok(Routed { routes: whole.routes.clone(), proof, is_stand_in: false });
        }
        let graph = Graph::new(&self.topology, failed);
        let lanes = self.style.lanes;
        let by = |algorithm: &dyn Routing, is_stand_in| {
            let routes = routing::compile_for(algorithm, &graph, lanes);
            let cycle = proof::cycle(&self.topology, lanes, &[&routes]);
            let proof = Proof { cycle, ..proof::reach(&self.topology, &routes, failed) };
            Routed { routes: routes.into(), proof, is_stand_in }
        };
        let own = if self.knows_faults || graph.is_whole() {
            by(&*self.routings.build(&self.algorithm, &mut self.keys.clone(), &graph)?, false)
        } else {
            by(&Layered::new(&graph, lanes), false)
        };
        if own.proof.cycle.is_some() && self.pauses && may_stand_in && self.style.reroutes {
            return Ok(by(&*self.routings.build(SAFE_ANYWHERE, &mut Keys::new(), &graph)?, true));
        }
        Ok(own)
    }

    /// Returns the update for `report`, without its coding tables, and the routes that the update leads to.
    pub(crate) fn update(&self, report: &Report) -> Result<(Update, Arc<Routed>), Invalid> {
        let failed =
            if self.style.reroutes { self.dispensable(report) } else { report.down.clone() };
        let new = self.routed(&failed)?;
        let mut update = Update {
            unreachable_pairs: new.proof.unreachable_pairs,
            avoided: Default::default(),
            routes: None,
            needs_drain: false,
            coding: Vec::new(),
            failed_exits: Vec::new(),
            overlays: Vec::new(),
        };
        if !self.style.reroutes {
            return Ok((update, new));
        } else if report.installed.last() != Some(&failed) {
            let earlier = report.installed.iter().filter(|&links| *links != failed);
            let earlier = earlier.map(|links| self.routed(links)).collect::<Result<Vec<_>, _>>()?;
            let all = || earlier.iter().chain([&new]);
            // Draining makes no table safe that is unsafe alone, and might never end.
            let matters = self.pauses && all().all(|routed| routed.proof.cycle.is_none());
            let union: Vec<_> = all().map(|routed| &routed.routes[..]).collect();
            update.needs_drain = matters
                && (report.installed.is_empty()
                    || union.len() > MOST_MIXED
                    || proof::cycle(&self.topology, self.style.lanes, &union).is_some());
            update.routes = Some(new.routes.to_vec());
        }
        update.avoided = failed;
        Ok((update, new))
    }

    /// Returns the links to route around: the links that are down, and the suspected links that no node depends on.
    /// Packets wait for the other suspected links, since their far end may only have stalled.
    fn dispensable(&self, report: &Report) -> Links {
        let Topology { routers, hosts, .. } = &self.topology;
        let mut parts = UnionFind::new(routers.len() + hosts.len());
        let (doubtful, sound): (Vec<_>, Vec<_>) = (self.topology.links())
            .filter(|link| !report.down.contains(link))
            .partition(|link| report.suspected.contains(link));
        let redundant = sound.into_iter().chain(doubtful).filter(|link| {
            let [a, b] = link.ends().map(|end| end.position(routers.len()));
            !parts.union(a, b) && report.suspected.contains(link)
        });
        redundant.chain(report.down.iter().copied()).collect()
    }
}
