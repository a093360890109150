//! Topologies: which nodes there are, and the links between them.

mod custom;
mod direct;
mod dragonfly;
mod fat_tree;
mod grid;
mod leaf_spine;
mod links;
mod pattern;
mod rail;

use direct::Relays;
pub(crate) use direct::loss_of_half;
use std::collections::BTreeMap;
use std::sync::OnceLock;

pub(crate) use dragonfly::Groups;
pub(crate) use grid::Grid;
pub(crate) use links::check_link;
use links::{ends_of, link_properties};
pub use pattern::Pattern;
use xorfabric_proto::faults::LinkId;
use xorfabric_proto::settings::Topology as Settings;
use xorfabric_proto::table::PortTable;
use xorfabric_proto::{HostId, Invalid, NodeId, PortId, RouterId, did_you_mean};

// Tables take two bytes for each pair of a router and a host, and the proof visits every pair.
const MAX_ROUTERS: usize = 4096;
const MAX_HOSTS: usize = 16_384;
const MAX_PORTS: usize = 256;

/// A kind of topology: its name, the keys that shape it, and the function that builds it.
type Kind = (&'static str, &'static [&'static str], fn(&mut Settings) -> Result<Shape, Invalid>);

const KINDS: &[Kind] = &[
    ("torus", &["dims", "hosts_per_router"], grid::torus),
    ("mesh", &["dims", "hosts_per_router"], grid::mesh),
    ("fat-tree", &["k", "hosts_per_router"], fat_tree::shape),
    ("leaf-spine", &["leaves", "spines", "hosts_per_router"], leaf_spine::shape),
    (
        "dragonfly",
        &["routers_per_group", "global_links", "global_delay", "hosts_per_router"],
        dragonfly::shape,
    ),
    ("rail", &["servers", "rails", "spines", "hosts_per_router"], rail::shape),
    ("custom", &[], custom::shape),
    ("file", &["path"], custom::imported),
];

/// Returns the values of `topology.kind`.
pub fn topology_kinds() -> Vec<&'static str> {
    KINDS.iter().map(|kind| kind.0).collect()
}

/// The graph of a topology, before its links have properties.
#[derive(Default)]
struct Shape {
    routers: usize,
    hosts: usize,
    links: Vec<[NodeId; 2]>,
    grid: Option<Grid>,
    groups: Option<Groups>,
    hosts_per_pod: Option<usize>,
    further: FurtherAdapters,
    relays: Relays,
}

/// The adapter for each of a host's links after its first, keyed by the host and the router.
#[derive(Debug, Default)]
pub(crate) struct FurtherAdapters(pub(crate) BTreeMap<(NodeId, NodeId), HostId>);

impl FurtherAdapters {
    /// Returns the ends of the link between two nodes, with a host replaced by its adapter for that link.
    fn resolve(&self, [a, b]: [NodeId; 2]) -> [NodeId; 2] {
        [(a, b), (b, a)].map(|ends| self.0.get(&ends).map_or(ends.0, |&adapter| adapter.into()))
    }
}

impl Shape {
    /// Returns a shape with `routers` routers, of which the first `edges` have hosts. A shape that is too large is
    /// refused before it is built, and the error blames `key`.
    fn with_hosts(
        settings: &mut Settings,
        key: &str,
        (routers, edges): (usize, usize),
        default_hosts: usize,
    ) -> Result<Self, Invalid> {
        let each = *settings.hosts_per_router.get_or_insert(default_hosts);
        let each = at_least_one("hosts_per_router", Some(each))?;
        let hosts = edges.saturating_mul(each);
        within_limit(key, routers, MAX_ROUTERS, "routers")?;
        within_limit(
            if each == default_hosts { key } else { "hosts_per_router" },
            hosts,
            MAX_HOSTS,
            "hosts",
        )?;
        let link = |host| [HostId::new(host).into(), RouterId::new(host / each).into()];
        Ok(Self { routers, hosts, links: (0..hosts).map(link).collect(), ..Self::default() })
    }

    fn join(&mut self, a: usize, b: usize) {
        self.links.push([RouterId::new(a).into(), RouterId::new(b).into()]);
    }
}

fn at_least_one(key: &str, count: Option<usize>) -> Result<usize, Invalid> {
    let cause = match count {
        Some(count @ 1..) => return Ok(count),
        Some(_) => "it cannot be 0",
        None => "this kind of topology needs it",
    };
    Err(Invalid::new(format!("topology.{key}"), cause, format!("set `{key}` to 1 or more")))
}

fn within_limit(key: &str, count: usize, limit: usize, what: &str) -> Result<(), Invalid> {
    if count <= limit {
        return Ok(());
    }
    let cause = format!("this makes more than the limit of {limit} {what}");
    Err(Invalid::new(format!("topology.{key}"), cause, "choose a smaller topology"))
}

/// Returns the node called `name` in a fabric of `hosts` hosts and `routers` routers. An error blames
/// the setting `key`.
pub fn find_node(key: &str, name: &str, hosts: usize, routers: usize) -> Result<NodeId, Invalid> {
    let all = (0..hosts).map(|host| NodeId::from(HostId::new(host)));
    let all = all.chain((0..routers).map(|router| RouterId::new(router).into()));
    let exists =
        |node: &NodeId| node.position(0) < if node.host().is_some() { hosts } else { routers };
    name.parse().ok().filter(exists).ok_or_else(|| {
        // In `host12` or `H12`, the number is the part to trust.
        let number = name.trim_start_matches(|c: char| !c.is_ascii_digit()).parse::<usize>().ok();
        let shortened =
            name.get(..1).zip(number).map(|(letter, number)| format!("{letter}{number}"));
        let guess = did_you_mean(shortened.as_deref().unwrap_or(name), all.map(String::from));
        let hosts = format!("{guess}the hosts are h0 to h{}", hosts - 1);
        match routers {
            0 => Invalid::new(key, format!("there is no host `{name}`"), hosts),
            _ => Invalid::new(
                key,
                format!("there is no node `{name}`"),
                format!("{hosts}, and the routers r0 to r{}", routers - 1),
            ),
        }
    })
}

/// Returns the hosts that `item` names in a fabric of `count` hosts: one such as `h3`, or a range such as `h1-h60`. An
/// error blames the setting `key`.
pub fn find_hosts(key: &str, item: &str, count: usize) -> Result<Vec<HostId>, Invalid> {
    let (first, last) = item.split_once('-').unwrap_or((item, item));
    let [first, last] =
        [find_node(key, first.trim(), count, 0)?, find_node(key, last.trim(), count, 0)?];
    if first > last {
        return Err(Invalid::new(
            key,
            format!("`{item}` counts down"),
            format!("write `{last}-{first}`"),
        ));
    }
    Ok((first.position(0)..=last.position(0)).map(HostId::new).collect())
}

/// The nodes of a fabric with their ports, in whose tables only the links are filled in.
#[derive(Debug)]
pub(crate) struct Topology {
    pub(crate) routers: Vec<Vec<PortTable>>,
    pub(crate) hosts: Vec<PortTable>,
    /// The coordinates of a torus or mesh.
    pub(crate) grid: Option<Grid>,
    /// The groups of a Dragonfly.
    pub(crate) groups: Option<Groups>,
    /// The number of consecutive hosts that share a pod of a fat-tree, a leaf, or a Dragonfly group.
    pub(crate) hosts_per_pod: Option<usize>,
    /// The extra adapters of hosts with several links. They are the last entries of `hosts`.
    pub(crate) further: FurtherAdapters,
    /// The routers that stand in the middle of links between hosts. They are the last entries of `routers`.
    pub(crate) relays: Relays,
    /// Whether shortest paths are free of deadlock on one lane. Routing computes this once.
    pub(crate) has_safe_shortest_paths: OnceLock<bool>,
}

impl Topology {
    /// Builds the topology, and fills in the defaults of `settings`. Keys that only shape other
    /// kinds are cleared with a warning, so that one file can be run with several kinds.
    pub(crate) fn new(
        settings: &mut Settings,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Invalid> {
        let names = topology_kinds();
        let Some(&(kind, keys, shape)) = KINDS.iter().find(|kind| kind.0 == settings.kind) else {
            let mut error = Invalid::unknown("topology.kind", "topology", &settings.kind, &names);
            if settings.kind.is_empty() {
                error.cause = "a scenario must say what kind of topology it has".into();
            }
            return Err(error);
        };
        let unused = |key: &'static str| (!keys.contains(&key)).then_some(key);
        let cleared = [
            unused("dims").filter(|_| settings.dims.take().is_some()),
            unused("k").filter(|_| settings.k.take().is_some()),
            unused("leaves").filter(|_| settings.leaves.take().is_some()),
            unused("spines").filter(|_| settings.spines.take().is_some()),
            unused("servers").filter(|_| settings.servers.take().is_some()),
            unused("rails").filter(|_| settings.rails.take().is_some()),
            unused("routers_per_group").filter(|_| settings.routers_per_group.take().is_some()),
            unused("global_links").filter(|_| settings.global_links.take().is_some()),
            unused("global_delay").filter(|_| settings.global_delay.take().is_some()),
            unused("hosts_per_router").filter(|_| settings.hosts_per_router.take().is_some()),
            unused("path").filter(|_| settings.path.take().is_some()),
        ];
        for key in cleared.into_iter().flatten() {
            warnings.push(format!(
                "topology.{key} has no meaning for a {kind} topology and is ignored"
            ));
        }

        let shape = shape(settings)?;
        let links = link_properties(settings, &shape)?;
        let mut ports = vec![Vec::new(); shape.routers + shape.hosts];
        for (ends, link) in shape.links.iter().zip(links) {
            let at = ends.map(|end| end.position(shape.routers));
            let numbers = at.map(|node| ports[node].len());
            for (near, far, link) in [(0, 1, link), (1, 0, link.reversed())] {
                let key = keys.first().unwrap_or(&"link");
                within_limit(key, numbers[near] + 1, MAX_PORTS, "ports on a router")?;
                let peer_port = PortId::new(numbers[far]);
                ports[at[near]].push(PortTable::new(ends[far], peer_port, link));
            }
        }
        let hosts = ports.split_off(shape.routers).into_iter().flatten().collect();
        let Shape { grid, groups, hosts_per_pod, further, relays, .. } = shape;
        let has_safe_shortest_paths = OnceLock::new();
        Ok(Self {
            routers: ports,
            hosts,
            grid,
            groups,
            hosts_per_pod,
            further,
            relays,
            has_safe_shortest_paths,
        })
    }

    /// Returns the number of hosts, not counting the extra adapters of hosts with several links.
    pub(crate) fn host_count(&self) -> usize {
        self.hosts.len() - self.further.0.len()
    }

    /// Returns the host to which each adapter belongs.
    pub(crate) fn owners(&self) -> Vec<HostId> {
        let mut owners: Vec<_> = (0..self.hosts.len()).map(HostId::new).collect();
        for (&(host, _), adapter) in &self.further.0 {
            owners[adapter.index()] = HostId::new(host.position(0));
        }
        owners
    }

    pub(crate) fn router_ids(&self) -> impl Iterator<Item = RouterId> + use<> {
        (0..self.routers.len()).map(RouterId::new)
    }

    /// Returns the ports of `router` that lead to hosts.
    pub(crate) fn hosts_on(&self, router: RouterId) -> impl Iterator<Item = PortId> {
        let ports = self.routers[router.index()].iter().enumerate();
        ports.filter(|(_, port)| port.peer.host().is_some()).map(|(index, _)| PortId::new(index))
    }

    /// Returns every link, including the hosts' links.
    pub(crate) fn links(&self) -> impl Iterator<Item = LinkId> {
        self.router_ids().map(NodeId::from).zip(&self.routers).flat_map(|(node, ports)| {
            ports
                .iter()
                .filter(move |port| node < port.peer)
                .map(move |port| [node, port.peer].into())
        })
    }

    pub(crate) fn find_node(&self, key: &str, name: &str) -> Result<NodeId, Invalid> {
        find_node(key, name, self.hosts.len(), self.routers.len())
    }

    /// Returns the link between the nodes with these names. An error blames the setting `key`.
    pub(crate) fn find_link(&self, key: &str, [a, b]: [&str; 2]) -> Result<LinkId, Invalid> {
        let [a, b] =
            [self.find_node(&format!("{key}[0]"), a)?, self.find_node(&format!("{key}[1]"), b)?];
        let [a, b] = self.further.resolve(self.relays.resolve([a, b]));
        let ports = match a.router() {
            Some(router) => &self.routers[router.index()],
            None => std::slice::from_ref(&self.hosts[a.position(0)]),
        };
        let peers = || ports.iter().map(|port| port.peer);
        peers()
            .any(|peer| peer == b)
            .then(|| [a, b].into())
            .ok_or_else(|| no_link(key, [a, b], peers()))
    }

    /// Returns the routers next to `router`, each with the port that leads to it.
    pub(crate) fn neighbors(&self, router: RouterId) -> impl Iterator<Item = (PortId, RouterId)> {
        let ports = self.routers[router.index()].iter().enumerate();
        ports.filter_map(|(index, port)| Some((PortId::new(index), port.peer.router()?)))
    }
}

fn no_link(key: &str, [a, b]: [NodeId; 2], peers_of_a: impl Iterator<Item = NodeId>) -> Invalid {
    let peers: Vec<_> = peers_of_a.map(String::from).collect();
    let remedy = format!("{a} has links to {}", peers.join(", "));
    Invalid::new(key, format!("there is no link between {a} and {b}"), remedy)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{plan, settings};

    fn built(keys: &str) -> Topology {
        Topology::new(&mut settings(keys).topology, &mut Vec::new()).unwrap()
    }

    fn peers(topology: &Topology, router: usize) -> String {
        let mut peers: Vec<_> = topology.routers[router].iter().map(|port| port.peer).collect();
        peers.sort();
        peers.iter().map(NodeId::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn nodes_are_numbered_as_documented() {
        assert_eq!(peers(&built("kind='torus', dims=[5,5]"), 2), "r1 r3 r7 r22 h2");
        assert_eq!(peers(&built("kind='mesh', dims=[5,5]"), 0), "r1 r5 h0");
        assert_eq!(
            peers(&built("kind='torus', dims=[2,1,3], hosts_per_router=2"), 1),
            "r0 r3 r5 h2 h3"
        );
        let fat_tree = built("kind='fat-tree', k=4");
        assert_eq!(
            [3, 11, 19].map(|r| peers(&fat_tree, r)),
            ["r10 r11 h6 h7", "r2 r3 r18 r19", "r9 r11 r13 r15"]
        );
        let leaf_spine = built("kind='leaf-spine', leaves=3, spines=2");
        assert_eq!([2, 4].map(|r| peers(&leaf_spine, r)), ["r3 r4 h2", "r0 r1 r2"]);
        let dragonfly = built("kind='dragonfly', routers_per_group=2, global_links=2");
        assert_eq!([0, 9].map(|r| peers(&dragonfly, r)), ["r1 r3 r5 h0 h1", "r4 r6 r8 h18 h19"]);
    }

    #[test]
    fn an_entry_changes_both_directions_of_one_link() {
        let ring = built("kind='torus', dims=[3], loss=0.5, link=[{ends=['r1','r0'], rate='1G'}]");
        let links = |router: usize| {
            ring.routers[router].iter().map(|p| (p.link.rate.as_bps() / 1_000_000, p.link.loss))
        };
        assert!(links(0).eq([(100, 0.0), (1000, 0.5), (100, 0.5)]));
        assert!(links(1).eq([(100, 0.0), (1000, 0.5), (100, 0.5)]));
    }

    #[test]
    fn mistakes_name_their_key() {
        let ring = "kind='torus', dims=[4]";
        for (keys, key) in [
            ("".into(), "kind"),
            ("kind='torus'".into(), "dims"),
            ("kind='torus', dims=[4,0]".into(), "dims"),
            ("kind='torus', dims=[100000,100000,100000,100000]".into(), "dims"),
            ("kind='fat-tree', k=5".into(), "k"),
            ("kind='dragonfly', global_links=2".into(), "routers_per_group"),
            ("kind='dragonfly', routers_per_group=4, global_links=0".into(), "global_links"),
            (
                "kind='dragonfly', routers_per_group=100, global_links=100".into(),
                "routers_per_group",
            ),
            ("kind='fat-tree', k=9223372036854775806".into(), "k"),
            ("kind='leaf-spine', leaves=300, spines=2".into(), "leaves"),
            (format!("{ring}, hosts_per_router=0"), "hosts_per_router"),
            (format!("{ring}, loss=nan"), "loss"),
            (format!("{ring}, host_rate=100"), "host_rate"),
            (format!("{ring}, link=[{{ends=['r0','r2']}}]"), "link[0].ends"),
            (format!("{ring}, link=[{{ends=['r0','r9']}}]"), "link[0].ends[1]"),
            (format!("{ring}, link=[{{ends=['r0','r1']}}, {{ends=['r0','r1']}}]"), "link[1].ends"),
            (
                format!(
                    "{ring}, link=[{{ends=['r0','r1'], loss=0.1}}, {{ends=['r1','r0'], loss=0}}]"
                ),
                "link[1].loss",
            ),
            (
                format!("{ring}, link=[{{ends=['r0','r1']}}, {{ends=['r1','r0'], rate='11G'}}]"),
                "link[1].rate",
            ),
            (
                format!("{ring}, link=[{{ends=['r0','r1'], rate='100G', jitter='3ms'}}]"),
                "link[0].jitter",
            ),
            ("kind='custom'".into(), "link"),
            ("kind='custom', link=[{ends=['h0','h0']}]".into(), "link[0].ends"),
            ("kind='custom', link=[{ends=['h0','r0']}, {ends=['h0','r0']}]".into(), "link[1].ends"),
            ("kind='custom', link=[{ends=['h0','r0']}, {ends=['h2','r0']}]".into(), "link"),
        ] {
            assert_eq!(plan(&keys).unwrap_err().key, format!("topology.{key}"), "{keys}");
        }
    }
}
