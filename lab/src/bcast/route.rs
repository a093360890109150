//! The paths between the hosts that take part in a broadcast.

use std::collections::{BTreeMap, BTreeSet};

use xorfabric_control::Tree;
use xorfabric_proto::random::Rng;
use xorfabric_proto::wire::ethernet::TAGGED_LEN;
use xorfabric_proto::{HostId, NodeId, Rate, Time};

use crate::map::Map;
use crate::{Case, Error};

/// The most hosts that an error names.
const MOST_NAMED: usize = 24;

/// The first path from one host to another in the initial tables.
pub(super) struct Route {
    pub(super) adapters: [HostId; 2],
    /// The ends of the first of the path's slowest links.
    pub(super) bottleneck: [NodeId; 2],
    /// The rate of the bottleneck link, or `None` if that is the sending host's own link.
    pub(super) rate: Option<Rate>,
    /// The RTT of a full packet over idle links.
    pub(super) base_rtt: Time,
    /// The path MTU, in IP bytes.
    mtu: usize,
}

impl Route {
    fn find(case: &Case, map: &mut Map, hosts: [HostId; 2]) -> Option<Self> {
        let tables = &case.plan.tables;
        let pair = (hosts[0].index() << 16 | hosts[1].index()) as u64;
        let adapters =
            map.adapters_between(hosts, &mut Rng::new(case.scenario.seed, "broadcast", pair));
        let path = case.plan.paths(adapters[0].into(), adapters[1].into(), 1).paths.pop()?;
        let mtu = tables.common.host_mtu;
        let mut route = Self {
            adapters,
            bottleneck: Default::default(),
            rate: None,
            base_rtt: Time::ZERO,
            mtu,
        };
        let mut slowest = None;
        for &[from, to] in path.nodes.array_windows() {
            let link = match from.host() {
                Some(adapter) => tables.adapters[adapter.index()].link,
                None => {
                    tables.routers[from.position(0)].ports.iter().find(|port| port.peer == to)?.link
                }
            };
            let rate = link.top_rate(TAGGED_LEN + mtu);
            if slowest.is_none_or(|slowest| rate < slowest) {
                route.bottleneck = [from, to];
                route.rate = slowest.replace(rate).and(Some(rate));
            }
            route.base_rtt += link.longest_crossing(TAGGED_LEN + mtu) * 2;
            route.mtu = route.mtu.min(link.mtu);
        }
        Some(route)
    }
}

/// The pairs of hosts that talk during a measurement: along the tree, and between the root and each receiver.
pub(super) struct Group {
    pub(super) root: HostId,
    /// The children of each host, in the order in which it serves them.
    pub(super) children: BTreeMap<HostId, Vec<HostId>>,
    /// Each receiver, with the number of messages between the root and it.
    pub(super) depths: BTreeMap<HostId, usize>,
    pub(super) routes: BTreeMap<[HostId; 2], Route>,
}

impl Group {
    pub(super) fn new(case: &Case, tree: &Tree) -> Result<Self, Error> {
        let host = |node: NodeId| HostId::new(node.position(0));
        let root = host(tree.root);
        let mut group = Self {
            root,
            children: BTreeMap::new(),
            depths: BTreeMap::new(),
            routes: BTreeMap::new(),
        };
        let mut pairs = BTreeSet::new();
        for [from, to] in tree.edges.iter().map(|edge| [edge.from, edge.to].map(host)) {
            group.children.entry(from).or_default().push(to);
            group.depths.insert(to, group.depths.get(&from).unwrap_or(&0) + 1);
            pairs.extend([[from, to], [root, to], [to, root]]);
        }
        let mut map = Map::new(&case.plan);
        group.routes.extend(
            pairs.iter().filter_map(|&pair| Some((pair, Route::find(case, &mut map, pair)?))),
        );
        let lacking: Vec<_> =
            pairs.into_iter().filter(|pair| !group.routes.contains_key(pair)).collect();
        if lacking.is_empty() {
            return Ok(group);
        }
        Err(group
            .unreachable(&lacking, "there is no route")
            .remedy("mend the [[fault]] or the topology, or choose the others with `--hosts`"))
    }

    /// Returns the longest IP packet that passes on all routes.
    pub(super) fn mtu(&self) -> usize {
        self.routes.values().map(|route| route.mtu).fold(usize::MAX, usize::min)
    }

    /// Returns an error for `pairs` of hosts that cannot talk. It names the receivers that are cut off, and one pair.
    pub(super) fn unreachable(&self, pairs: &[[HostId; 2]], cause: &str) -> Error {
        let root = self.root;
        // The children of a host that the root cannot reach are not to blame.
        let direct: Vec<_> = pairs.iter().copied().filter(|pair| pair.contains(&root)).collect();
        let pairs = if direct.is_empty() { pairs } else { &direct };
        let all: BTreeSet<_> =
            pairs.iter().map(|&[from, to]| if to == root { from } else { to }).collect();
        let mut names: Vec<_> = all.iter().take(MOST_NAMED).map(HostId::to_string).collect();
        names.extend(
            (all.len() > MOST_NAMED).then(|| format!("and {} more", all.len() - MOST_NAMED)),
        );
        let ([from, to], names) = (pairs[0], names.join(", "));
        Error::failed(format!(
            "the broadcast from {root} cannot reach {names}: {cause} from {from} to {to}"
        ))
    }
}
