//! The link-disjoint paths over which parity spreads a segment, between all routers that have hosts.
//!
//! The paths have lanes of their own in each class, after those of the routes. No packet goes from those lanes to the
//! routes' but to leave the fabric, and the [`search`] keeps them free of cycles whatever links have failed. So the
//! paths need no part in the proof of the routes, and new ones are safe at any time.

mod search;
#[cfg(test)]
mod tests;

use xorfabric_proto::faults::Links;
use xorfabric_proto::overlay::{DisjointPaths, MAX_DISJOINT};
use xorfabric_proto::settings::{PathCount, Repair, Segment};
use xorfabric_proto::wire::parity::MAX_TURNS;
use xorfabric_proto::{Invalid, Time};

use self::search::{Path, Search};
use crate::topology::Topology;

const KEY: &str = "repair.paths";
/// The most that the pairs of routers, times their paths, times the fabric's links may be. That takes some seconds.
const MOST_WORK: usize = 1_000_000_000;
/// A path around a fault may have this many links more than the longest without faults.
const SPARE_TURNS: usize = 2;

/// The paths of a fabric while all links work. Faults change neither the lanes nor the room for turns.
#[derive(Debug)]
pub(crate) struct Disjoint {
    /// The most pieces of a segment, which is the most paths that two routers have, up to `repair.paths`.
    pub(crate) widest: usize,
    /// The routers that have hosts.
    edges: Vec<usize>,
    /// For each of `edges`, the paths to each earlier one.
    paths: Vec<Vec<Vec<Path>>>,
    /// The lanes that the paths take in each class.
    pub(crate) lanes: usize,
    /// The most links between routers that a path may have.
    pub(crate) longest: usize,
    /// The longest that a full packet takes over an idle path.
    pub(crate) longest_delay: Time,
}

impl Disjoint {
    /// Returns the paths, if the `settings` ask for several. Fills in `segment`.
    pub(crate) fn new(
        settings: &mut Repair,
        topology: &Topology,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Self>, Invalid> {
        let most = match settings.paths {
            PathCount::All => MAX_DISJOINT,
            PathCount::Number(count @ 1..=MAX_DISJOINT) => count,
            PathCount::Number(count) => {
                let remedy = format!("give 1 to {MAX_DISJOINT}, or `all`");
                return Err(Invalid::new(KEY, format!("it cannot be {count}"), remedy));
            }
        };
        let usual = if most > 1 { Segment::Dynamic } else { Segment::Off };
        if *settings.segment.get_or_insert(usual) == Segment::Off || most == 1 {
            return Ok(None);
        }
        let mut edges: Vec<_> = topology.hosts.iter().map(|port| port.peer.position(0)).collect();
        edges.sort_unstable();
        edges.dedup();
        let mut search = Search::new(topology, &Links::new());
        let widest = edges.iter().map(|&edge| search.degree(edge)).max().unwrap_or(0).min(most);
        let affordable = MOST_WORK / (edges.len().pow(2) / 2 * (search.arc_count() / 2)).max(1);
        if widest > affordable {
            let cause = format!(
                "{} routers with hosts are too many for {widest} paths between each two",
                edges.len()
            );
            return Err(Invalid::new(KEY, cause, "give fewer paths, or choose a smaller fabric"));
        }
        let to_earlier = |(at, &edge): (usize, &usize)| {
            let between = |&other: &usize| {
                let mut paths = search.between([edge, other], most);
                search.add_equals([edge, other], &mut paths, affordable.min(MAX_DISJOINT));
                paths
            };
            edges[..at].iter().map(between).collect()
        };
        let paths: Vec<Vec<_>> = edges.iter().enumerate().map(to_earlier).collect();

        let counts = || paths.iter().flatten().map(Vec::len);
        let (fewest, found) = (counts().min().unwrap_or(0), counts().max().unwrap_or(0));
        if found < 2 {
            let cause = "no two routers with hosts are joined by two paths that share no link";
            return Err(Invalid::new(KEY, cause, "give 1, or add links"));
        } else if fewest < 2 {
            let lone = counts().filter(|&count| count < 2).count();
            warnings.push(format!("{lone} pairs of routers have no two paths that share no link, so parity does not protect their hosts' packets"));
        } else if fewest < most && settings.paths != PathCount::All {
            warnings.push(format!("{KEY} is {most}, but some routers have only {fewest} paths between them that share no link"));
        }

        let all = || paths.iter().flatten().flatten();
        let longest = all().map(Vec::len).max().unwrap_or(0) + SPARE_TURNS;
        if longest > MAX_TURNS {
            let cause = format!("a path would have more than {} links", MAX_TURNS - SPARE_TURNS);
            return Err(Invalid::new(KEY, cause, "give fewer paths, or choose a smaller fabric"));
        }
        let delay = |path| {
            let links = search
                .exits(path)
                .map(|(router, port)| topology.routers[router][port.index()].link);
            links.fold(Time::ZERO, |sum, link| sum + link.longest_crossing(link.mtu))
        };
        Ok(Some(Self {
            widest: found.min(most),
            lanes: all().map(|path| search.lanes(path)).max().unwrap_or(0),
            longest,
            longest_delay: all().map(delay).max().unwrap_or_default(),
            edges,
            paths,
        }))
    }

    /// Returns each router's paths while the `failed` links are down. The paths' lanes count from `first_lane`.
    pub(crate) fn tables(
        &self,
        topology: &Topology,
        first_lane: usize,
        failed: &Links,
    ) -> Vec<DisjointPaths> {
        let mut search = Search::new(topology, failed);
        let place = |router| self.edges.partition_point(|&edge| edge < router) as u16;
        let blank = DisjointPaths {
            set_of_host: topology.hosts.iter().map(|port| place(port.peer.position(0))).collect(),
            sets: vec![Vec::new(); self.edges.len()],
        };
        let mut all = vec![DisjointPaths::default(); topology.routers.len()];
        self.edges.iter().for_each(|&edge| all[edge] = blank.clone());
        for (at, (&edge, to_earlier)) in self.edges.iter().zip(&self.paths).enumerate() {
            for (earlier, (&other, whole)) in self.edges.iter().zip(to_earlier).enumerate() {
                for path in self.mend(&mut search, [edge, other], whole) {
                    all[edge].sets[earlier].push(search.source_route(&path, first_lane));
                    all[other].sets[at]
                        .push(search.source_route(&search.reversed(&path), first_lane));
                }
            }
        }
        all
    }

    /// Returns the paths between two routers that stand for those of the `whole` fabric. Each that works keeps its place,
    /// since segments that are open go on. A place for which there is no new path has an empty one.
    fn mend(&self, search: &mut Search, ends: [usize; 2], whole: &[Path]) -> Vec<Path> {
        let working = whole.iter().filter(|path| search.works(path)).count();
        if working == whole.len() {
            return whole.to_vec();
        }
        let mut new = search.between(ends, whole.len());
        new.retain(|path| path.len() <= self.longest && search.lanes(path) <= self.lanes);
        if new.len() <= working {
            new = whole.iter().filter(|path| search.works(path)).cloned().collect();
        }
        let mut others = new.iter().filter(|path| !whole.contains(path));
        let in_place = |old| if new.contains(old) { Some(old) } else { others.next() };
        whole.iter().map(in_place).map(|path| path.cloned().unwrap_or_default()).collect()
    }
}
