//! Decoding paths: the ways around each link, and the room that they reserve.
//!
//! The paths around a link are the quickest ones that share no link with each other. On a torus
//! they run round the faces beside it; on a fat-tree, through sibling routers.
//!
//! The recovery lane never pauses, so its cycles are harmless. It can do without pauses because
//! each path may carry only a window, and every port on the path reserves room for all of it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use xorfabric_proto::faults::Links;
use xorfabric_proto::table::{
    DecodingPath, ENGINE_STEP, Label, PortTable, RECOVERY_WEIGHT, RouterTable, THREAD_LEAD, Tables,
};
use xorfabric_proto::wire::coding::MAX_PATHS;
use xorfabric_proto::{Bytes, PortId, Rate, RouterId, Time, build};

/// A router and the port by which a path leaves it.
type Step = (RouterId, PortId);

/// Adds the paths that an idle fabric crosses within `budget` of the link that they avoid.
pub(crate) fn add_paths(tables: &mut Tables, budget: Time) {
    let frame = tables.common.max_frame();
    let lanes = tables.common.lanes.data().iter().count() as u64;
    let handover = ENGINE_STEP + THREAD_LEAD * u64::from(tables.thread_count() > 1);
    let routers = &mut tables.routers[..];
    let links: Vec<Step> = all_links(routers).collect();

    let mut installed = Vec::new();
    for link in links {
        let mut avoided = vec![link];
        for number in 0..MAX_PATHS {
            let Some(steps) = quickest_path(routers, link, &avoided, frame, budget) else { break };
            let Some(path) = install(routers, link, number, &steps, frame, budget) else { break };
            port_mut(routers, link).paths.push(path);
            avoided.extend(&steps);
            installed.push((link, number, steps));
        }
    }

    // Only now is it known how much can be ahead of a frame on the recovery lane.
    for (link, number, steps) in installed {
        let longest_wait = |step: &Step| {
            let port = port(routers, *step);
            let ahead = port.recovery_reserve * (RECOVERY_WEIGHT * lanes + 1);
            let queueing = port.link.top_rate(frame).time_for(ahead.get());
            queueing + crossing(port, frame) + port.link.jitter + handover
        };
        let patience = steps.iter().chain([&link]).map(longest_wait).fold(budget, |sum, t| sum + t);
        port_mut(routers, link).paths[number].patience = patience;
    }
}

/// The links of an installed `path` that starts at `router`.
pub(crate) fn steps(routers: &[RouterTable], router: RouterId, path: &DecodingPath) -> Vec<Step> {
    let onward = |&(step, label): &(Step, u16)| {
        let at = port(routers, step).peer.router()?;
        match routers[at.index()].labels[usize::from(label)] {
            Label::Forward { port, label } => Some(((at, port), label)),
            _ => None,
        }
    };
    std::iter::successors(Some(((router, path.port), path.label)), onward)
        .map(|hop| hop.0)
        .collect()
}

/// The paths that take any of these `links`, by the router and port that they serve and their number.
pub(crate) fn crossing_any(tables: &Tables, links: &Links) -> Vec<(RouterId, PortId, usize)> {
    let routers = &tables.routers[..];
    let is_listed =
        |&step: &Step| links.contains(&[step.0.into(), port(routers, step).peer].into());
    let of_link = |link: Step| {
        let paths = port(routers, link).paths.iter().enumerate();
        let crossing =
            paths.filter(move |(_, path)| steps(routers, link.0, path).iter().any(is_listed));
        crossing.map(move |(number, _)| (link.0, link.1, number))
    };
    all_links(routers).flat_map(of_link).collect()
}

fn all_links(routers: &[RouterTable]) -> impl Iterator<Item = Step> {
    (0..routers.len())
        .flat_map(|r| (0..routers[r].ports.len()).map(move |p| (RouterId::new(r), PortId::new(p))))
}

fn port(routers: &[RouterTable], (router, port): Step) -> &PortTable {
    &routers[router.index()].ports[port.index()]
}

fn port_mut(routers: &mut [RouterTable], (router, port): Step) -> &mut PortTable {
    &mut routers[router.index()].ports[port.index()]
}

/// The time from the first bit of a frame of `len` bytes being sent to its last bit arriving.
fn crossing(port: &PortTable, len: usize) -> Time {
    port.link.frame_time(len) + port.link.delay
}

/// Dijkstra's search between the ends of `link`, cut off at the budget.
fn quickest_path(
    routers: &[RouterTable],
    link: Step,
    avoided: &[Step],
    frame: usize,
    budget: Time,
) -> Option<Vec<Step>> {
    let (start, end) = (link.0, port(routers, link).peer.router()?);
    let limit = crossing(port(routers, link), frame) + budget;
    let mut best: Vec<(Time, Option<Step>)> = vec![(Time::NEVER, None); routers.len()];
    best[start.index()].0 = Time::ZERO;
    let mut frontier = BinaryHeap::from([Reverse((Time::ZERO, 0, start))]);
    let mut found = 0;
    while let Some(Reverse((time, _, router))) = frontier.pop() {
        if time >= best[end.index()].0 {
            break;
        }
        let ports = &routers[router.index()].ports;
        // Ties go to the first found. Starting from the link's own port number sends the paths of
        // different links through different siblings.
        for index in (0..ports.len()).map(|i| (i + link.1.index()) % ports.len()) {
            let Some(next) = ports[index].peer.router() else { continue };
            let (step, arrival) =
                ((router, PortId::new(index)), time + crossing(&ports[index], frame));
            if arrival <= limit && arrival < best[next.index()].0 && !avoided.contains(&step) {
                best[next.index()] = (arrival, Some(step));
                found += 1;
                frontier.push(Reverse((arrival, found, next)));
            }
        }
    }
    let last = best[end.index()].1?;
    let mut steps: Vec<_> =
        std::iter::successors(Some(last), |step| best[step.0.index()].1).collect();
    steps.reverse();
    Some(steps)
}

/// Gives the path its labels and its reservations. `None` if a router on it has no label left.
fn install(
    routers: &mut [RouterTable],
    link: Step,
    number: usize,
    steps: &[Step],
    frame: usize,
    budget: Time,
) -> Option<DecodingPath> {
    let direct = port(routers, link);
    let (decoder, decoder_port) = (direct.peer.router()?, direct.peer_port);
    let direct = crossing(direct, frame);
    let hops = || steps.iter().map(|&step| port(routers, step));
    let rate = hops().map(|hop| hop.link.top_rate(frame)).min().unwrap_or(Rate::UNLIMITED);
    let extra_delay = hops().fold(Time::ZERO, |sum, hop| sum + crossing(hop, frame)) - direct;
    // Enough to keep the path full until the acknowledgement of a piece that was just in time.
    let window = rate.bytes_in(budget + direct * 2);

    // Labels are handed out from the far end, since each hop must know the next one's.
    let mut add_label = |router: RouterId, entry| {
        let labels = &mut routers[router.index()].labels;
        let label = u16::try_from(labels.len()).ok()?;
        labels.push(entry);
        Some(label)
    };
    let mut label = add_label(decoder, Label::Decode { port: decoder_port, path: number as u8 })?;
    for &(router, port) in steps[1..].iter().rev() {
        label = add_label(router, Label::Forward { port, label })?;
    }

    let window = window.max(Bytes::new(2 * frame as u64));
    for &step in steps {
        // The extra frame is room for probes.
        port_mut(routers, step).recovery_reserve += window + Bytes::new(frame as u64);
    }
    port_mut(routers, (decoder, decoder_port)).decoder_allowance += window;
    Some(build!(DecodingPath { port: steps[0].1, label, window, rate, extra_delay }))
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::settings::Drain;

    use super::*;
    use crate::Plan;
    use crate::testing::settings;

    fn coded(topology: &str, budget: Option<Time>) -> Tables {
        let mut settings = settings(topology);
        (settings.coding.drain, settings.coding.budget) = (Drain::Xor, budget);
        Plan::new(settings).unwrap().tables
    }

    /// Follows the labels of each path of `link`, checks where it is decoded, and gives its steps.
    fn follow(routers: &[RouterTable], link: Step) -> Vec<Vec<Step>> {
        let direct = port(routers, link);
        let follow_one = |(number, path): (usize, &DecodingPath)| {
            let (mut steps, mut label) = (vec![(link.0, path.port)], path.label);
            loop {
                let at = port(routers, *steps.last().unwrap()).peer.router().unwrap();
                match routers[at.index()].labels[usize::from(label)] {
                    Label::Forward { port, label: next } => {
                        steps.push((at, port));
                        label = next;
                    }
                    end => {
                        let expected = Label::Decode { port: direct.peer_port, path: number as u8 };
                        assert_eq!((direct.peer, end), (at.into(), expected));
                        return steps;
                    }
                }
            }
        };
        direct.paths.iter().enumerate().map(follow_one).collect()
    }

    fn routers_around(tables: &Tables, from: usize, to: usize) -> Vec<Vec<usize>> {
        let peer = RouterId::new(to).into();
        let port = tables.routers[from].ports.iter().position(|port| port.peer == peer).unwrap();
        let paths = follow(&tables.routers, (RouterId::new(from), PortId::new(port)));
        let mut paths: Vec<Vec<_>> =
            paths.iter().map(|p| p.iter().map(|s| s.0.index()).collect()).collect();
        paths.sort();
        paths
    }

    #[test]
    fn paths_run_round_faces_and_through_siblings() {
        let torus = "kind='torus', dims=[5,5]";
        assert_eq!(
            routers_around(&coded(torus, None), 2, 7),
            [vec![2, 1, 6], vec![2, 3, 8], vec![2, 22, 17, 12]]
        );
        assert_eq!(
            routers_around(&coded(torus, Some(Time::micros(300))), 2, 7),
            [[2, 1, 6], [2, 3, 8]]
        );
        assert_eq!(routers_around(&coded("kind='fat-tree', k=4", None), 0, 8), [[0, 9, 1]]);
        assert!(routers_around(&coded("kind='mesh', dims=[3]", None), 0, 1).is_empty());
    }

    #[test]
    fn every_port_has_room_for_all_windows_that_cross_it() {
        let mut routers = coded("kind='torus', dims=[4,3,2]", None).routers;
        let mut left: Vec<Vec<i64>> = routers
            .iter_mut()
            .map(|router| router.ports.iter().map(|p| p.recovery_reserve.get() as i64).collect())
            .collect();
        for (r, router) in routers.iter().enumerate() {
            for (p, port) in router.ports.iter().enumerate() {
                assert_eq!(
                    port.paths.len(),
                    if port.peer.host().is_some() { 0 } else { MAX_PATHS }
                );
                let steps = follow(&routers, (RouterId::new(r), PortId::new(p)));
                for (path, steps) in port.paths.iter().zip(steps) {
                    steps
                        .iter()
                        .for_each(|s| left[s.0.index()][s.1.index()] -= path.window.get() as i64);
                }
            }
        }
        assert!(left.iter().flatten().all(|&bytes| bytes >= 0));
    }
}
