//! The hosts that take part in a broadcast, and who of them has work next.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use xorfabric_control::Tree;
use xorfabric_proto::wire::ipv4::Datagram;
use xorfabric_proto::{HostId, NodeId, Time};

use super::channel::{Job, Limits};
use super::host::{Host, News};
use super::message::Layout;
use super::packet::{Content, HEADER_LEN, Kind};
use super::route::Route;
use crate::report::units;
use crate::traffic::Map;
use crate::{Case, Error};

/// An error names no more hosts than this.
const MOST_NAMED: usize = 24;

/// The pairs of hosts that talk during a measurement: along the tree, and between the root and each receiver.
pub(super) struct Wiring {
    pub(super) root: HostId,
    edges: Vec<[HostId; 2]>,
    routes: Vec<Route>,
}

impl Wiring {
    pub(super) fn new(case: &Case, tree: &Tree) -> Result<Self, Error> {
        let host = |node: NodeId| HostId::new(node.position(0));
        let (root, mut map) = (host(tree.root), Map::new(&case.plan));
        let edges: Vec<_> = tree.edges.iter().map(|edge| [edge.from, edge.to].map(host)).collect();
        let direct = edges.iter().flat_map(|&[_, to]| [[root, to], [to, root]]);
        let (mut routes, mut lacking) = (Vec::new(), Vec::new());
        for pair in direct.chain(edges.iter().copied()).collect::<BTreeSet<_>>() {
            match Route::find(case, &mut map, pair) {
                Some(route) => routes.push(route),
                None => lacking.push(pair),
            }
        }
        match lacking.is_empty() {
            true => Ok(Self { root, edges, routes }),
            false => Err(unreachable(root, &lacking, "there is no route")
                .remedy("mend the [[fault]] or the topology, or choose the others with `--hosts`")),
        }
    }

    pub(super) fn depth(&self) -> usize {
        let mut depths = BTreeMap::from([(self.root, 0)]);
        self.edges.iter().for_each(|[from, to]| _ = depths.insert(*to, depths[from] + 1));
        depths.into_values().max().unwrap_or(0)
    }

    pub(super) fn receivers(&self) -> BTreeSet<HostId> {
        self.edges.iter().map(|edge| edge[1]).collect()
    }
}

/// Names the receivers that `pairs` of hosts which cannot talk have cut off, and one such pair.
fn unreachable(root: HostId, pairs: &[[HostId; 2]], cause: &str) -> Error {
    // A host that the root cannot reach is no fault of its children.
    let direct: Vec<_> = pairs.iter().copied().filter(|pair| pair.contains(&root)).collect();
    let pairs = if direct.is_empty() { pairs } else { &direct };
    let receiver = |&[from, to]: &[HostId; 2]| if to == root { from } else { to };
    let all: BTreeSet<_> = pairs.iter().map(receiver).collect();
    let mut names: Vec<_> = all.iter().take(MOST_NAMED).map(HostId::to_string).collect();
    names.extend((all.len() > MOST_NAMED).then(|| format!("and {} more", all.len() - MOST_NAMED)));
    let ([from, to], names) = (pairs[0], names.join(", "));
    Error::failed(format!(
        "the broadcast from {root} cannot reach {names}: {cause} from {from} to {to}"
    ))
}

/// The lateness that live timeouts allow for, unless `engine.tolerance` gives another.
const USUAL_LATENESS: Time = Time::millis(1);

pub(super) struct Group {
    pub(super) layout: Layout,
    root: HostId,
    /// Each with its deadline.
    hosts: BTreeMap<HostId, (Time, Host)>,
    /// The host of each adapter.
    owners: FxHashMap<HostId, HostId>,
    busy: BTreeSet<(Time, HostId)>,
}

impl Group {
    pub(super) fn new(
        case: &Case,
        wiring: &Wiring,
        size: u64,
        piece: Option<u64>,
        is_live: bool,
    ) -> Self {
        let (scenario, root) = (&case.scenario, wiring.root);
        let mtu = wiring.routes.iter().map(|route| route.mtu).fold(usize::MAX, usize::min);
        let limits = Limits {
            buffer: case.plan.tables.common.adapter_buffer.get() as usize / mtu,
            lateness: if is_live {
                scenario.engine.tolerance.unwrap_or(USUAL_LATENESS)
            } else {
                Time::ZERO
            },
            patience: scenario.drain_timeout,
        };
        let mut group = Self {
            layout: Layout::new(size, piece, mtu - Datagram::LEN - HEADER_LEN),
            root,
            hosts: BTreeMap::new(),
            owners: FxHashMap::default(),
            busy: BTreeSet::new(),
        };
        for route in &wiring.routes {
            group.owners.extend(route.adapters.into_iter().zip(route.hosts));
            group.with(route.hosts[0], |host, _| host.outbox.open(route.clone(), limits));
        }
        for &[from, to] in &wiring.edges {
            group.with(from, |host, _| host.children.push(to));
        }
        group
    }

    /// Lets a host do `work`, and asks for its deadline.
    pub(super) fn with<R>(&mut self, id: HostId, work: impl FnOnce(&mut Host, &Layout) -> R) -> R {
        let fresh = || (Time::NEVER, Host::new(id, self.root));
        let (deadline, host) = self.hosts.entry(id).or_insert_with(fresh);
        self.busy.remove(&(*deadline, id));
        let result = work(host, &self.layout);
        *deadline = host.deadline();
        self.busy.extend((*deadline != Time::NEVER).then_some((*deadline, id)));
        result
    }

    pub(super) fn hosts(&self) -> impl Iterator<Item = &Host> + Clone {
        self.hosts.values().map(|(_, host)| host)
    }

    pub(super) fn adapters(&self) -> Vec<HostId> {
        self.owners.keys().copied().collect()
    }

    /// Never, once all that was sent has come and been acknowledged.
    pub(super) fn deadline(&self) -> Time {
        self.busy.first().map_or(Time::NEVER, |first| first.0)
    }

    /// Gives what the receiver has learnt, with the hosts at both ends.
    pub(super) fn handle_datagram(
        &mut self,
        now: Time,
        adapters: [HostId; 2],
        datagram: &[u8],
    ) -> Option<([HostId; 2], News)> {
        let [from, to] = [*self.owners.get(&adapters[0])?, *self.owners.get(&adapters[1])?];
        let handle = |host: &mut Host, layout: &Layout| {
            host.handle_datagram(now, (from, adapters), datagram, layout)
        };
        Some(([from, to], self.with(to, handle)?))
    }

    /// Lets the root ping these `receivers`.
    pub(super) fn ping(&mut self, now: Time, step: u32, receivers: &[HostId]) {
        let ping = Job::urgent(Content { kind: Kind::Ping, step, ..Content::default() }, now);
        self.with(self.root, |root, _| receivers.iter().for_each(|&to| root.outbox.push(to, ping)));
    }

    /// Lets every host acknowledge all that has come.
    pub(super) fn acknowledge(&mut self, now: Time) {
        for id in Vec::from_iter(self.hosts.keys().copied()) {
            self.with(id, |host, _| host.acknowledge(now));
        }
    }

    /// As [`Host::poll`], for the host that is due.
    pub(super) fn poll(&mut self, now: Time, datagram: &mut Vec<u8>) -> Option<([HostId; 2], f64)> {
        let &(_, id) = self.busy.first().filter(|first| first.0 <= now)?;
        self.with(id, |host, layout| host.poll(now, layout, datagram))
    }

    /// Names the receivers that have been silent for long.
    pub(super) fn blame(&self, now: Time) -> Error {
        let channels = self.hosts().flat_map(|host| host.outbox.channels());
        let waits = channels.filter_map(|c| Some((c.route.hosts, now - c.waiting_since?)));
        let longest = waits.clone().map(|wait| wait.1).max().unwrap_or_default();
        let silent: Vec<_> = waits.filter(|wait| wait.1 >= longest / 4).map(|w| w.0).collect();
        let cause = format!("after {}, nothing gets", units::time(longest.as_nanos()));
        unreachable(self.root, &silent, &cause).remedy(
            "look for a fault or a deadlock; if the fabric is only congested, raise `drain_timeout`",
        )
    }
}
