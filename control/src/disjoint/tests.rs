//! Checks of the finished tables, which share no code with the search.

use std::collections::BTreeSet;

use petgraph::graph::DiGraph;
use xorfabric_proto::faults::{LinkId, Links, Report};
use xorfabric_proto::overlay::Overlay;
use xorfabric_proto::random::Rng;
use xorfabric_proto::settings::PathCount;
use xorfabric_proto::{HostId, NodeId, RouterId};

use crate::Plan;
use crate::testing::{plan_of, settings};

fn plan(topology: &str) -> Plan {
    let mut settings = settings(topology);
    settings.repair.paths = PathCount::All;
    plan_of(settings).unwrap()
}

/// Follows every path of the `overlays`, and returns the fewest that two routers have between them. A pair's paths must
/// share no link and take no `failed` one. `waits` gets each lane that a packet on another lane may wait for.
fn follow(
    plan: &Plan,
    overlays: &[Overlay],
    failed: &Links,
    waits: &mut BTreeSet<(u32, u32)>,
) -> usize {
    let (tables, mut fewest) = (&plan.tables, usize::MAX);
    let edges = || tables.adapters.iter().map(|port| port.peer).enumerate();
    for ((_, start), (host, end)) in edges().flat_map(|from| edges().map(move |to| (from, to))) {
        let (paths, mut taken) =
            (overlays[start.position(0)].paths.to(HostId::new(host)), BTreeSet::new());
        let paths: Vec<_> = paths.iter().filter(|path| !path.is_empty()).collect();
        for &path in &paths {
            let (mut at, mut before) = (start, None);
            for turn in path {
                let next = tables.routers[at.position(0)].ports[turn.port.index()].peer;
                let (link, channel) = (
                    LinkId::from([at, next]),
                    ((at.position(0) * 16 + turn.port.index()) * 8 + turn.lane.index()) as u32,
                );
                assert!(taken.insert(link) && !failed.contains(&link), "{start} to {end}");
                assert!(turn.lane.index() >= tables.common.parity.unwrap().first_lane);
                waits.extend(before.replace(channel).map(|before| (before, channel)));
                at = next;
            }
            assert_eq!(at, end);
        }
        fewest = if start == end { fewest } else { fewest.min(paths.len()) };
    }
    fewest
}

#[test]
fn there_are_as_many_paths_as_the_fabric_allows_and_they_cannot_deadlock_through_any_faults() {
    for (topology, count) in [
        ("kind='leaf-spine', leaves=3, spines=8", 8),
        ("kind='fat-tree', k=6", 3),
        ("kind='torus', dims=[6,5]", 4),
        ("kind='torus', dims=[3,4,3]", 6),
        ("kind='mesh', dims=[2,7]", 2),
        ("kind='dragonfly', routers_per_group=3, global_links=1", 3),
    ] {
        let (plan, mut waits) = (plan(topology), BTreeSet::new());
        let first: Vec<_> =
            plan.tables.routers.iter().map(|router| router.overlay.clone()).collect();
        assert_eq!(follow(&plan, &first, &Links::new(), &mut waits), count, "{topology}");
        let links: Vec<_> = (plan.tables.links().map(|(link, _)| link))
            .filter(|link| link.ends()[1].router().is_some())
            .collect();
        let mut rng = Rng::new(1, topology, 0);
        for faults in [1, 1, 2, 3] {
            let down: Links =
                (0..faults).map(|_| links[rng.below(links.len() as u64) as usize]).collect();
            let update = plan.update(&Report { down: down.clone(), ..Report::default() }).unwrap();
            assert_eq!(plan.tables.verify_update(&update), Ok(()));
            assert!(
                follow(&plan, &update.overlays, &down, &mut waits) + faults >= count,
                "{topology}"
            );
        }
        assert!(
            !petgraph::algo::is_cyclic_directed(&DiGraph::<(), ()>::from_edges(waits)),
            "{topology}"
        );
    }
}

#[test]
fn a_fat_trees_paths_take_one_lane_and_all_its_cores() {
    let plan = plan("kind='fat-tree', k=8");
    assert_eq!(plan.tables.common.lanes.per_class(), 2);
    let mut cores = BTreeSet::new();
    for path in
        plan.tables.routers[0].overlay.paths.sets.iter().flatten().filter(|path| path.len() == 4)
    {
        let next = |at: NodeId, turn: usize| {
            plan.tables.routers[at.position(0)].ports[path[turn].port.index()].peer
        };
        cores.insert(next(next(RouterId::new(0).into(), 0), 1));
    }
    assert_eq!(cores.len(), 16);
}
