//! The profile of the paths between each pair of hosts, which the adapters' timers follow.
//!
//! A profile describes the shortest paths of the topology without faults, whatever the routing.

use std::collections::VecDeque;

use xorfabric_proto::table::{Link, PathProfile, PathRange, PathTable, PortTable, Tables};
use xorfabric_proto::{Bytes, Time};

use crate::usual::Usual;

/// Gives each adapter its [`PathTable`]. The buffers must be in place, and a usual port holds `backlog`.
pub(crate) fn set(tables: &mut Tables, usual: &Usual, backlog: Bytes) {
    let of_usual = |link: &Link| of_link(usual, link, backlog);
    let least = PathProfile {
        base_rtt: usual.base_rtt(),
        idle_delay: usual.sum(|link| of_usual(link).idle_delay),
        loaded_delay: usual.sum(|link| of_usual(link).loaded_delay),
        is_lossy: false,
    };
    let is_uniform = tables.adapters.iter().all(|port| port.link == usual.host_link)
        && (tables.routers.iter().flat_map(|router| &router.ports))
            .all(|port| port.peer.host().is_some() || port.link == usual.router_link);
    let exceptions = if is_uniform { Vec::new() } else { exceptions(tables, usual, least) };
    let mut exceptions = exceptions.into_iter();
    for port in &mut tables.adapters {
        let exceptions = exceptions.next().unwrap_or_default();
        port.paths = PathTable { usual: least, exceptions };
    }
}

/// Returns the profile of a path of one link, at which up to `backlog` bytes are queued.
fn of_link(usual: &Usual, link: &Link, backlog: Bytes) -> PathProfile {
    // Both ends of a path must have the same profile, so the slower direction stands for both.
    let crossing = |link: Link| link.paced().longest_crossing(usual.frame);
    let idle_delay = crossing(*link).max(crossing(link.reversed()));
    PathProfile {
        base_rtt: usual.base_rtt_of(link),
        idle_delay,
        loaded_delay: idle_delay + link.slower().nominal_rate().time_for(backlog.get()),
        is_lossy: link.loss > 0.0 || link.mtu < usual.host_link.mtu,
    }
}

/// Returns the profile of one path followed by another.
fn in_series(a: PathProfile, b: PathProfile) -> PathProfile {
    PathProfile {
        base_rtt: a.base_rtt + b.base_rtt,
        idle_delay: a.idle_delay + b.idle_delay,
        loaded_delay: a.loaded_delay + b.loaded_delay,
        is_lossy: a.is_lossy || b.is_lossy,
    }
}

/// Returns the worse of each figure, except for the base RTT, which `pick` chooses.
fn combined(a: PathProfile, b: PathProfile, pick: fn(Time, Time) -> Time) -> PathProfile {
    PathProfile {
        base_rtt: pick(a.base_rtt, b.base_rtt),
        idle_delay: a.idle_delay.max(b.idle_delay),
        loaded_delay: a.loaded_delay.max(b.loaded_delay),
        is_lossy: a.is_lossy || b.is_lossy,
    }
}

/// Returns, for each adapter, the hosts to which its paths are worse than the `least` profile.
fn exceptions(tables: &Tables, usual: &Usual, least: PathProfile) -> Vec<Vec<PathRange>> {
    let of_port = |port: &PortTable| of_link(usual, &port.link, port.buffers.limit());
    let links: Vec<Vec<(usize, PathProfile)>> = (tables.routers.iter())
        .map(|router| {
            let ports = router.ports.iter();
            ports.filter_map(|port| Some((port.peer.router()?.index(), of_port(port)))).collect()
        })
        .collect();
    let ends: Vec<_> =
        tables.adapters.iter().map(|port| (port.peer.position(0), of_port(port))).collect();

    let mut all = Vec::new();
    // The hosts of one router mostly follow each other, and have the same link.
    for alike in ends.chunk_by(|a, b| a == b) {
        let (root, own_link) = alike[0];
        let to_routers = search(&links, root);
        let mut ranges: Vec<PathRange> = Vec::new();
        for (host, &(router, far_link)) in ends.iter().enumerate() {
            let Some(between) = to_routers[router] else { continue };
            let profile = in_series(in_series(own_link, between), far_link);
            let profile = combined(profile, least, Time::max);
            match ranges.last_mut() {
                Some(last) if last.hosts.end == host && last.profile == profile => {
                    last.hosts.end += 1;
                }
                _ if profile == least => {}
                _ => ranges.push(PathRange { hosts: host..host + 1, profile }),
            }
        }
        all.extend(std::iter::repeat_n(ranges, alike.len()));
    }
    all
}

/// Returns the profile of the shortest paths from the router `root` to each router.
fn search(links: &[Vec<(usize, PathProfile)>], root: usize) -> Vec<Option<PathProfile>> {
    let mut hops = vec![usize::MAX; links.len()];
    let mut profiles = vec![None; links.len()];
    hops[root] = 0;
    profiles[root] = Some(PathProfile::default());
    let mut frontier = VecDeque::from([root]);
    while let Some(at) = frontier.pop_front() {
        for &(next, link) in &links[at] {
            let onward = in_series(profiles[at].unwrap_or_default(), link);
            match profiles[next] {
                None => {
                    hops[next] = hops[at] + 1;
                    profiles[next] = Some(onward);
                    frontier.push_back(next);
                }
                Some(known) if hops[next] == hops[at] + 1 => {
                    profiles[next] = Some(combined(known, onward, Time::min));
                }
                Some(_) => {}
            }
        }
    }
    profiles
}
