//! Groups hosts by how near they are to each other, as the scenario says or as the links' rates and delays imply.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::unionfind::UnionFind;
use serde::Serialize;
use xorfabric_proto::settings;
use xorfabric_proto::table::{Link, PortTable};
use xorfabric_proto::{HostId, Invalid, NodeId};

use crate::topology::Topology;

/// Links are of one level until there is a gap of more than this factor in their slowness.
const GAP: f64 = 2.0;
/// The frame lengths in bytes by which a link is judged: the shortest for its latency, and a full one for its rate.
const FRAMES: [usize; 2] = [60, 1518];
const LAST_NAME: &str = "hosts";

/// One way to divide the hosts, such as by site or by rack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Level {
    /// The level's name in the scenario, or else a name made from its number.
    pub name: String,
    /// For each host, the number of its part.
    pub part_of: Vec<usize>,
}

/// The levels of a fabric, slowest first. Each divides the parts of the one before, and the last has a part for
/// each host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Levels(Vec<Level>);

impl Level {
    /// Numbers the parts in the order of their first hosts.
    fn new(name: String, labels: impl Iterator<Item = usize>) -> Self {
        let mut numbers = BTreeMap::new();
        let number = |label| {
            let next = numbers.len();
            *numbers.entry(label).or_insert(next)
        };
        Self { name, part_of: labels.map(number).collect() }
    }

    fn part_count(&self) -> usize {
        self.part_of.iter().max().map_or(0, |last| last + 1)
    }
}

impl Levels {
    /// Returns the `given` levels or, if there are none, the levels that the links imply.
    pub(crate) fn new(given: &[settings::Level], topology: &Topology) -> Result<Self, Invalid> {
        let hosts = topology.host_count();
        let mut levels = if given.is_empty() { found(topology) } else { read(given, topology)? };
        if levels.last().is_none_or(|last| last.part_count() < hosts) {
            levels.push(Level::new(LAST_NAME.into(), 0..hosts));
        }
        Ok(Self(levels))
    }

    /// Returns all levels, slowest first. There is at least one.
    pub fn all(&self) -> &[Level] {
        &self.0
    }

    /// Returns the index of the slowest level at which two different hosts are in different parts.
    pub fn between(&self, [a, b]: [HostId; 2]) -> usize {
        let parts = |level: &Level| [a, b].map(|host| level.part_of[host.index()]);
        self.0.iter().map(parts).take_while(|[a, b]| a == b).count()
    }
}

/// Returns the times that a link takes for the shortest message, and for each further packet of a long one.
fn costs(link: &Link) -> [f64; 2] {
    [link.delay + link.frame_time(FRAMES[0]), link.frame_time(FRAMES[1])]
        .map(|time| time.as_nanos().max(1) as f64)
}

/// Returns the fastest link of each host.
fn homes(topology: &Topology) -> Vec<&PortTable> {
    let mut homes: Vec<_> = topology.hosts[..topology.host_count()].iter().collect();
    for (&(host, _), adapter) in &topology.further.0 {
        let (home, other) = (&mut homes[host.position(0)], &topology.hosts[adapter.index()]);
        *home = if other.link.rate > home.link.rate { other } else { home };
    }
    homes
}

/// Returns the levels that the links imply. Routers are joined by ever slower links. Wherever the next link is much
/// slower than the last, the sets joined so far become the parts of a level.
fn found(topology: &Topology) -> Vec<Level> {
    let homes = homes(topology);
    let usual = [0, 1].map(|kind| {
        let mut all: Vec<_> = homes.iter().map(|home| costs(&home.link)[kind]).collect();
        all.sort_by(f64::total_cmp);
        all[all.len() / 2]
    });
    // Slowness is relative to the median host link, at the message size for which the ratio is worst.
    let slowness = |link| {
        let [latency, gap] = costs(link);
        (latency / usual[0]).max(gap / usual[1]).max(1.0)
    };
    let mut links = Vec::new();
    for (near, ports) in topology.routers.iter().enumerate() {
        let onward = |port: &'_ PortTable| port.peer.router().filter(|far| near < far.index());
        links.extend(
            ports.iter().filter_map(|port| Some((slowness(&port.link), near, onward(port)?))),
        );
    }
    links.sort_by(|a, b| a.0.total_cmp(&b.0));

    let (mut joined, mut last) = (UnionFind::new(topology.routers.len()), 1.0);
    let now = |joined: &UnionFind<usize>| {
        Level::new(String::new(), homes.iter().map(|home| joined.find(home.peer.position(0))))
    };
    let mut levels = Vec::new();
    for (slowness, near, far) in links {
        levels.extend((slowness > last * GAP).then(|| now(&joined)));
        joined.union(near, far.index());
        last = slowness;
    }
    levels.dedup();
    levels.retain(|level| (2..homes.len()).contains(&level.part_count()));
    levels.reverse();
    (0..).zip(levels).map(|(at, level)| Level { name: format!("level {at}"), ..level }).collect()
}

fn read(given: &[settings::Level], topology: &Topology) -> Result<Vec<Level>, Invalid> {
    let (mut levels, mut names) = (Vec::<Level>::new(), BTreeSet::new());
    let (homes, host) = (homes(topology), HostId::new);
    for (at, level) in given.iter().enumerate() {
        let key = format!("broadcast.level[{at}]");
        let name = level.name.clone().unwrap_or_else(|| format!("level {at}"));
        if name.trim().is_empty() || name.contains(char::is_control) || !names.insert(name.clone())
        {
            let cause = format!("{name:?} is empty, unprintable or taken");
            return Err(Invalid::new(format!("{key}.name"), cause, "give each level its own"));
        }

        let mut part_of = vec![None; homes.len()];
        for (part, nodes) in level.parts.iter().enumerate() {
            for (place, node) in nodes.iter().enumerate() {
                let key = format!("{key}.parts[{part}][{place}]");
                let node = crate::find_node(&key, node, homes.len(), topology.routers.len())?;
                let is_meant =
                    |&at: &usize| [NodeId::from(host(at)), homes[at].peer].contains(&node);
                for at in (0..homes.len()).filter(is_meant) {
                    if part_of[at].replace(part).is_some_and(|other| other != part) {
                        let cause = format!("{} is in two parts", host(at));
                        return Err(Invalid::new(
                            key,
                            cause,
                            "list each host, or its router, once",
                        ));
                    }
                }
            }
        }
        if let Some(at) = part_of.iter().position(Option::is_none) {
            let cause = format!("{} is in no part", host(at));
            return Err(Invalid::new(
                format!("{key}.parts"),
                cause,
                "list each host, or its router",
            ));
        }

        let level = Level::new(name, part_of.into_iter().flatten());
        let mut firsts = BTreeMap::new();
        for (at, part) in level.part_of.iter().enumerate() {
            let first = *firsts.entry(part).or_insert(at);
            if let Some(above) = levels.last().filter(|l| l.part_of[first] != l.part_of[at]) {
                let (a, b, above) = (host(first), host(at), &above.name);
                let cause = format!("{a} and {b} share a part here, but not in `{above}`");
                let remedy = "list the slowest level first; each later one divides its parts";
                return Err(Invalid::new(format!("{key}.parts"), cause, remedy));
            }
        }
        levels.push(level);
    }
    Ok(levels)
}
