//! A topology that a file lists link by link, whatever the file's form.

use std::collections::BTreeSet;

use xorfabric_proto::settings::{Link, Topology};

use super::matrix::Tier;
use super::text::Row;
use crate::Error;

/// A host or a switch, with its number in the file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Node {
    pub(super) is_host: bool,
    pub(super) number: u64,
}

impl Node {
    pub(super) fn host(number: u64) -> Self {
        Self { is_host: true, number }
    }

    pub(super) fn router(number: u64) -> Self {
        Self { is_host: false, number }
    }

    /// Refuses a `row` that joins a node to itself.
    pub(super) fn check_ends(row: &Row, [a, b]: [Self; 2]) -> Result<(), Error> {
        match a == b {
            true => Err(
                row.refuse(format!("this joins {} to itself", a.number), "give the link two nodes")
            ),
            false => Ok(()),
        }
    }
}

/// The shape of an htsim fat-tree. Its routers are numbered tier by tier, from the hosts up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiers {
    pub(crate) pods: usize,
    pub(crate) tors_per_pod: usize,
    pub(crate) aggs_per_pod: usize,
    /// The core switches that each aggregation switch is joined to. It is 0 with two tiers.
    pub(crate) cores_per_agg: usize,
}

impl Tiers {
    /// Returns the number of switches in a `tier`.
    pub(crate) fn count(self, tier: Tier) -> usize {
        match tier {
            Tier::Tor => self.pods * self.tors_per_pod,
            Tier::Aggregation => self.pods * self.aggs_per_pod,
            Tier::Core => self.aggs_per_pod * self.cores_per_agg,
        }
    }

    /// Returns the routers at the ends of the link with the number `link` at a `switch` of a `tier`, if there is one.
    /// The link leads up, or down from the top tier.
    pub(crate) fn link(self, tier: Tier, switch: usize, link: usize) -> Option<[usize; 2]> {
        let Self { pods, tors_per_pod, aggs_per_pod, cores_per_agg } = self;
        let first_agg = self.count(Tier::Tor);
        let first_core = first_agg + self.count(Tier::Aggregation);
        match tier {
            _ if switch >= self.count(tier) => None,
            Tier::Tor => (link < aggs_per_pod)
                .then(|| [switch, first_agg + switch / tors_per_pod * aggs_per_pod + link]),
            Tier::Aggregation if cores_per_agg == 0 => {
                (link < tors_per_pod).then(|| [first_agg + switch, link])
            }
            Tier::Aggregation => (link < cores_per_agg).then(|| {
                [first_agg + switch, first_core + switch % aggs_per_pod + aggs_per_pod * link]
            }),
            Tier::Core => (link < pods).then(|| {
                [first_core + switch, first_agg + link * aggs_per_pod + switch % aggs_per_pod]
            }),
        }
    }
}

/// What a topology's file describes.
pub(crate) enum Described {
    /// One of the kinds that xorfabric builds itself, with the keys that shape it.
    Kind(Box<Topology>),
    Links(Imported),
}

/// The links that have been read from a file.
pub(crate) struct Imported {
    /// The links. Hosts and routers are each numbered from 0, in the order of the file's numbers.
    pub(crate) links: Vec<Link>,
    /// Each host's number in the file.
    pub(crate) numbers: Vec<u64>,
    /// Each router's number in the file.
    pub(super) routers: Vec<u64>,
    /// The tiers, if the file is htsim's.
    pub(crate) tiers: Option<Tiers>,
}

impl Imported {
    /// Returns our name for the node that has this `number` in an ns-3 file.
    pub(crate) fn name_of(&self, number: u64) -> Option<String> {
        let host = self.numbers.binary_search(&number).map(|index| format!("h{index}"));
        host.or(self.routers.binary_search(&number).map(|index| format!("r{index}"))).ok()
    }
}

/// The links of a file, while it is being read.
#[derive(Default)]
pub(super) struct Listing(Vec<([Node; 2], Link)>);

impl Listing {
    /// Adds a link that is the same in both directions.
    pub(super) fn add(&mut self, ends: [Node; 2], link: Link) {
        self.0.push((ends, link));
    }

    /// Adds a link with its direction from the first end, and its direction from the second.
    pub(super) fn add_directions(&mut self, [a, b]: [Node; 2], [there, back]: [Link; 2]) {
        let back = (back != there).then_some(back);
        self.add([a, b], there);
        self.0.extend(back.map(|link| ([b, a], link)));
    }

    /// Numbers the nodes. An error points at the file's `first` row.
    pub(super) fn finish(mut self, first: &Row) -> Result<Imported, Error> {
        let nodes: BTreeSet<Node> = self.0.iter().flat_map(|(ends, _)| *ends).collect();
        let [routers, numbers] = [false, true].map(|is_host| {
            Vec::from_iter(
                nodes.iter().filter(|node| node.is_host == is_host).map(|node| node.number),
            )
        });
        if numbers.is_empty() {
            return Err(first.refuse("no host has a link", "add links to hosts"));
        }
        let name = |Node { is_host, number }| {
            let (letter, all) = if is_host { ('h', &numbers) } else { ('r', &routers) };
            format!("{letter}{}", all.partition_point(|&other| other < number))
        };
        // A host's first adapter carries its TCP and its programs, so that must be one which leaves the server.
        self.0.sort_by_key(|(_, link)| link.is_scale_up);
        let links =
            self.0.into_iter().map(|(ends, link)| Link { ends: ends.map(name).into(), ..link });
        Ok(Imported { links: links.collect(), numbers, routers, tiers: None })
    }
}
