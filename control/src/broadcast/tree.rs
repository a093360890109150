//! Broadcast trees: which host sends the message to which.

use crate::topology::find_hosts;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use xorfabric_proto::{HostId, Invalid, NodeId};

use super::{Level, Levels};
use crate::find_node;

/// The names of the algorithms that build a [`Tree`].
pub const BROADCAST_ALGORITHMS: [&str; 4] = ["flat", "binomial", "two-level", "multilevel"];

/// How the first of several hosts reaches the others.
#[derive(Clone, Copy)]
enum Shape {
    /// The first host sends to each of the others.
    Flat,
    /// The number of hosts that have the message doubles with every step.
    Binomial,
}

impl Shape {
    /// Returns the `[sender, receiver]` pairs among the ranks below `count`. Each sender's pairs are in sending order.
    fn pairs(self, count: usize) -> Vec<[usize; 2]> {
        match self {
            Self::Flat => (1..count).map(|to| [0, to]).collect(),
            // The largest subtree is served first, since it has the longest way to go.
            Self::Binomial => (0..count.next_power_of_two().ilog2())
                .rev()
                .flat_map(|bit| {
                    (1 << bit..count).step_by(2 << bit).map(move |to| [to - (1 << bit), to])
                })
                .collect(),
        }
    }
}

/// One message of a broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Edge {
    /// The host that sends the message.
    pub from: NodeId,
    /// The host that receives the message.
    pub to: NodeId,
    /// The slowest level at which the two hosts are in different parts.
    pub level: usize,
}

/// The messages of one broadcast.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Tree {
    /// The host that has the message at first.
    pub root: NodeId,
    /// The messages. A host sends its messages in this order, and they are listed after the one that it receives.
    pub edges: Vec<Edge>,
}

impl Levels {
    /// Returns the tree of `algorithm` from the host called `root` to the other `hosts`, or to all
    /// hosts if that is `None`. `hosts` is a list such as `h0,h4-h7`, whose order gives the ranks. The
    /// keys of errors are the arguments' names.
    pub fn tree(&self, algorithm: &str, root: &str, hosts: Option<&str>) -> Result<Tree, Invalid> {
        let (all, last) = (self.all(), self.all().len() - 1);
        let across = (&all[0], if last > 0 { Shape::Flat } else { Shape::Binomial });
        let steps = match algorithm {
            "flat" => vec![(&all[last], Shape::Flat)],
            "binomial" => vec![(&all[last], Shape::Binomial)],
            "two-level" => vec![across, (&all[last], Shape::Binomial)],
            "multilevel" => {
                [across].into_iter().chain(all[1..].iter().map(|l| (l, Shape::Binomial))).collect()
            }
            _ => {
                let known = &BROADCAST_ALGORITHMS;
                return Err(Invalid::unknown("algorithm", "algorithm", algorithm, known));
            }
        };

        let count = all[0].part_of.len();
        let root = find_host("root", root, count)?;
        let mut ranks = match hosts {
            Some(list) => read_hosts(list, count)?,
            None => (0..count).map(HostId::new).collect(),
        };
        let Some(first) = ranks.iter().position(|&host| host == root) else {
            let cause = format!("the root, {root}, is not among them");
            return Err(Invalid::new("hosts", cause, "add it, or choose another root"));
        };
        ranks.rotate_left(first);

        let mut pairs = Vec::new();
        spread(&ranks, &steps, &mut pairs);
        let edge = |ends @ [from, to]: [HostId; 2]| Edge {
            from: from.into(),
            to: to.into(),
            level: self.between(ends),
        };
        Ok(Tree { root: root.into(), edges: pairs.into_iter().map(edge).collect() })
    }
}

/// Appends the `pairs` that take the message from the first of `ranks` to the others: to the first host of each part of
/// the first step's level, and so on within each part. The sender's own part is number 0.
fn spread(ranks: &[HostId], steps: &[(&Level, Shape)], pairs: &mut Vec<[HostId; 2]>) {
    let Some(((level, shape), lower)) = steps.split_first() else { return };
    let (mut parts, mut numbers) = (Vec::<Vec<_>>::new(), BTreeMap::new());
    for &host in ranks {
        let number = *numbers.entry(level.part_of[host.index()]).or_insert(parts.len());
        parts.resize(parts.len().max(number + 1), Vec::new());
        parts[number].push(host);
    }
    pairs.extend(shape.pairs(parts.len()).into_iter().map(|ends| ends.map(|part| parts[part][0])));
    parts.iter().for_each(|part| spread(part, lower, pairs));
}

fn find_host(key: &str, name: &str, count: usize) -> Result<HostId, Invalid> {
    Ok(HostId::new(find_node(key, name.trim(), count, 0)?.position(0)))
}

fn read_hosts(list: &str, count: usize) -> Result<Vec<HostId>, Invalid> {
    let (mut hosts, mut known) = (Vec::new(), BTreeSet::new());
    for item in list.split(',') {
        for host in find_hosts("hosts", item, count)? {
            if !known.insert(host) {
                return Err(Invalid::new(
                    "hosts",
                    format!("{host} is listed twice"),
                    "list it once",
                ));
            }
            hosts.push(host);
        }
    }
    Ok(hosts)
}
