//! What each algorithm's tables hold, and what the proof makes of them.

use std::collections::BTreeSet;

use xorfabric_proto::NodeId;
use xorfabric_proto::faults::Report;
use xorfabric_proto::random::Rng;
use xorfabric_proto::settings::{self, Settings};

use super::*;
use crate::testing::settings;
use crate::{Plan, proof};

const TORUS: &str = "kind='torus', dims=[8,8]";
const FAT_TREE: &str = "kind='fat-tree', k=4";
const DRAGONFLY: &str = "kind='dragonfly', routers_per_group=4, global_links=2";
/// A ring of five with a host on each router.
const RING: &str = "kind='custom', link=[{ends=['r0','r1']}, {ends=['r1','r2']}, {ends=['r2','r3']}, \
    {ends=['r3','r4']}, {ends=['r4','r0']}, {ends=['h0','r0']}, {ends=['h1','r1']}, {ends=['h2','r2']}, \
    {ends=['h3','r3']}, {ends=['h4','r4']}]";

fn with(topology: &str, algorithm: &str) -> Settings {
    let mut settings = settings(topology);
    settings.routing.algorithm = algorithm.into();
    settings
}

fn plan(topology: &str, algorithm: &str) -> Plan {
    crate::testing::plan_of(with(topology, algorithm)).unwrap()
}

fn node(name: &str) -> NodeId {
    name.parse().unwrap()
}

fn links(pairs: &[[&str; 2]]) -> Links {
    pairs.iter().map(|ends| ends.map(node).into()).collect()
}

/// Returns every path between two hosts, each hop as `node/lanes` without the escape lanes.
fn paths(plan: &Plan, from: &str, to: &str) -> Vec<String> {
    let show = |path: &crate::Path| {
        let hops = path.nodes[2..].iter().zip(&path.steps[1..]).map(|(node, step)| {
            format!("{node}/{}", step.lanes.iter().map(u8::to_string).collect::<String>())
        });
        hops.collect::<Vec<_>>().join(" ")
    };
    plan.paths(node(from), node(to), 1000).paths.iter().map(show).collect()
}

#[test]
fn dor_corrects_x_first_and_changes_lane_at_the_dateline() {
    let torus = plan("kind='torus', dims=[5,5]", "dor");
    assert_eq!(paths(&torus, "h0", "h7"), ["r1/0 r2/0 r7/0 h7/0"]);
    assert_eq!(paths(&torus, "h4", "h6"), ["r0/1 r1/1 r6/0 h6/0"]);
    assert_eq!(paths(&plan("kind='mesh', dims=[5]", "dor"), "h4", "h1"), ["r3/0 r2/0 r1/0 h1/0"]);
}

#[test]
fn dor_splits_ties_both_ways_round() {
    let ring = |size| plan(&format!("kind='torus', dims=[{size}]"), "dor");
    assert_eq!(paths(&ring(4), "h0", "h2"), ["r1/0 r2/0 h2/0", "r3/1 r2/1 h2/0"]);
    assert_eq!(paths(&ring(2), "h1", "h0"), ["r0/0 h0/0"]);
}

#[test]
fn on_a_fat_tree_each_algorithm_has_every_shortest_path_on_one_lane() {
    for algorithm in ["ecmp", "adaptive", "up-down", "shortest"] {
        let plan = plan(FAT_TREE, algorithm);
        let count = |(from, to)| plan.paths(node(from), node(to), 1).path_count;
        let pairs = [("h0", "h1"), ("h0", "h2"), ("h0", "h15"), ("h2", "h9"), ("h12", "h5")];
        assert_eq!(
            (pairs.map(count), plan.tables.common.lanes.per_class()),
            ([1, 2, 4, 4, 4], 1),
            "{algorithm}"
        );
    }
}

#[test]
fn the_two_networks_together_leave_every_shortest_path() {
    for algorithm in ["odd-even", "pfnf", "adaptive"] {
        let plan = plan(TORUS, algorithm);
        // 3 hops and 2, in any order; then the same across both wrap-around links; then two ties.
        for (from, to, count) in
            [("h0", "h19", 10), ("h19", "h0", 10), ("h1", "h54", 10), ("h0", "h36", 280)]
        {
            let found = paths(&plan, from, to);
            assert_eq!(found.len(), count, "{algorithm}");
            assert!(found.iter().all(|path| !path.contains("/ ")), "{algorithm}: {found:?}");
        }
    }
}

#[test]
fn each_network_keeps_to_its_turn_model() {
    // From (1, 1) to (2, 0) is a positive hop and a negative one.
    let pfnf = plan("kind='mesh', dims=[4,4]", "pfnf");
    assert_eq!(paths(&pfnf, "h5", "h2"), ["r6/0 r2/01 h2/0", "r1/1 r2/01 h2/0"]);
    // East and then north in column 2, which only the dual allows; or in column 1.
    let odd_even = plan("kind='mesh', dims=[4,4]", "odd-even");
    assert_eq!(paths(&odd_even, "h1", "h6"), ["r2/1 r6/1 h6/0", "r5/01 r6/01 h6/0"]);
    assert_eq!(paths(&odd_even, "h0", "h5")[0], "r1/0 r5/0 h5/0");
    // North and then west in column 1, which only the dual allows.
    assert_eq!(paths(&odd_even, "h1", "h4"), ["r0/01 r4/01 h4/0", "r5/1 r4/1 h4/0"]);
}

#[test]
fn a_dragonfly_has_its_minimal_path_and_one_through_each_other_group() {
    let found = plan(DRAGONFLY, "adaptive").paths(node("h0"), node("h40"), 100);
    let groups = |path: &crate::Path| -> BTreeSet<_> {
        path.nodes.iter().filter_map(|node| Some(node.router()?.index() / 4)).collect()
    };
    let all: BTreeSet<_> = found.paths.iter().map(groups).collect();
    assert_eq!((found.path_count, all.len()), (8, 8));
    assert!(all.contains(&[0, 5].into()) && all.iter().all(|groups| groups.len() <= 3));
}

#[test]
fn a_damaged_dragonfly_keeps_its_detours_for_as_long_as_its_lanes_are_enough() {
    let all: Vec<_> = plan(DRAGONFLY, "adaptive")
        .tables
        .links()
        .map(|link| link.0.ends())
        .filter(|ends| ends[1].router().is_some())
        .collect();
    let mut with_detours = Vec::new();
    for (seed, share) in (0..).zip([0.02, 0.05, 0.1, 0.2, 0.4].repeat(8)) {
        let (mut settings, mut rng) = (with(DRAGONFLY, "adaptive"), Rng::new(seed, "dead", 0));
        let fault = |ends: &[NodeId; 2]| settings::Fault {
            link: Some(ends.map(String::from).into()),
            ..Default::default()
        };
        settings.fault = all.iter().filter(|_| rng.fraction() < share).map(fault).collect();
        let adaptive = crate::testing::plan_of(settings.clone()).unwrap();
        settings.routing.algorithm = "up-down".into();
        let apart = crate::testing::plan_of(settings).unwrap().proof.unreachable_pairs;
        assert_eq!(
            (&adaptive.proof.cycle, adaptive.proof.unreachable_pairs),
            (&None, apart),
            "{seed}"
        );
        assert!(adaptive.warnings.iter().all(|warning| !warning.contains("stands in")), "{seed}");
        let mut choices =
            adaptive.tables.routers.iter().flat_map(|router| router.routes.sets()).flatten();
        with_detours.push(choices.any(|choice| choice.weight > 1));
    }
    assert!(
        with_detours.iter().step_by(5).all(|&has| has) && with_detours.contains(&false),
        "{with_detours:?}"
    );
}

#[test]
fn every_algorithm_but_shortest_is_safe_and_connected_wherever_it_applies() {
    let mut shapes: Vec<String> = [
        "kind='fat-tree', k=2",
        "kind='fat-tree', k=6",
        "kind='leaf-spine', leaves=4, spines=3, hosts_per_router=2",
        "kind='torus', dims=[4,3,5]",
        "kind='torus', dims=[2,2,2,2]",
        "kind='torus', dims=[7]",
        "kind='dragonfly', routers_per_group=1, global_links=1",
        "kind='dragonfly', routers_per_group=1, global_links=4",
        "kind='dragonfly', routers_per_group=3, global_links=1",
        DRAGONFLY,
        RING,
    ]
    .map(String::from)
    .into();
    for (x, y) in (1..=7).flat_map(|x| (2..=7).map(move |y| (x, y))) {
        shapes.extend(["torus", "mesh"].map(|kind| format!("kind='{kind}', dims=[{x},{y}]")));
    }
    for shape in &shapes {
        let names = ALGORITHMS.iter().map(|known| known.0).filter(|&name| name != CARELESS);
        let plans: Vec<_> = names
            .chain(["auto"])
            .filter_map(|name| crate::testing::plan_of(with(shape, name)).ok())
            .collect();
        assert!(plans.len() >= 4, "{shape}");
        for Plan { proof, settings, .. } in plans {
            assert_eq!(
                (proof.cycle, proof.unreachable_pairs),
                (None, 0),
                "{shape}: {}",
                settings.routing.algorithm
            );
        }
    }
    let longest = |shape, algorithm| plan(shape, algorithm).proof.longest_path;
    assert_eq!(
        [
            longest(TORUS, "dor"),
            longest(TORUS, "pfnf"),
            longest(FAT_TREE, "ecmp"),
            longest(DRAGONFLY, "adaptive")
        ],
        [9, 9, 5, 6]
    );
}

#[test]
fn auto_picks_by_the_shape_and_the_lanes_that_are_left_whatever_the_faults() {
    let picked = |shape, has_fault: bool, classes: u8| {
        let mut settings = with(shape, "auto");
        settings.fault.extend(
            has_fault.then(|| settings::Fault { router: Some("r1".into()), ..Default::default() }),
        );
        settings.flow_control.classes = Some((0..classes).collect());
        crate::testing::plan_of(settings).unwrap().settings.routing.algorithm.clone()
    };
    for has_fault in [false, true] {
        assert_eq!(
            [TORUS, FAT_TREE, DRAGONFLY, RING].map(|shape| picked(shape, has_fault, 1)),
            ["dor", "ecmp", "adaptive", "up-down"]
        );
        assert_eq!([4, 5].map(|classes| picked(TORUS, has_fault, classes)), ["dor", "up-down"]);
    }
}

/// An algorithm whose choices are altered by a function.
struct Changed<'a>(Box<dyn Routing + 'a>, fn(&mut Choices));

impl Routing for Changed<'_> {
    fn style(&self) -> Style {
        self.0.style()
    }

    fn choices(&self, at: RouterId, to: RouterId, arrival: Arrival) -> Choices {
        let mut choices = self.0.choices(at, to, arrival);
        self.1(&mut choices);
        choices
    }
}

/// Returns whether the changed tables have a cycle, and the number of pairs that they do not connect.
fn findings(shape: &str, algorithm: &str, change: fn(&mut Choices)) -> (bool, usize) {
    let (topology, none) =
        (Topology::new(&mut settings(shape).topology, &mut Vec::new()).unwrap(), Links::new());
    let graph = Graph::new(&topology, &none);
    let changed =
        Changed(Routings::default().build(algorithm, &mut Keys::new(), &graph).unwrap(), change);
    let routes = compile(&changed, &graph);
    let cycle = proof::cycle(&topology, changed.style().lanes, &[&routes]);
    (cycle.is_some(), proof::reach(&topology, &routes, &none).unreachable_pairs)
}

#[test]
fn escape_lanes_count_only_if_a_waiting_packet_can_still_take_them() {
    for (shape, algorithm) in
        [(TORUS, "odd-even"), (TORUS, "pfnf"), ("kind='torus', dims=[5,5]", "pfnf")]
    {
        assert_eq!(findings(shape, algorithm, |_| {}), (false, 0));
        let without_escapes =
            |choices: &mut Choices| choices.retain(|choice| choice.role == Role::Tentative);
        assert_eq!(findings(shape, algorithm, without_escapes), (true, 0));
        let committing = |choices: &mut Choices| {
            choices
                .iter_mut()
                .filter(|c| c.role == Role::Tentative)
                .for_each(|c| c.role = Role::Committed);
        };
        assert_eq!(findings(shape, algorithm, committing), (true, 0));
    }
}

#[test]
fn routes_that_can_circle_do_not_count_as_arriving() {
    let misrouting = |choices: &mut Choices| {
        choices.iter_mut().filter(|c| c.role == Role::Spare).for_each(|c| c.role = Role::Tentative);
    };
    assert_eq!(findings(TORUS, "pfnf", misrouting), (false, 64 * 63));
}

#[test]
fn a_ring_on_one_lane_shows_its_cycle() {
    let cycle = plan(RING, "shortest").proof.cycle.unwrap();
    assert_eq!(cycle.len(), 5);
    assert!((0..5).all(|i| cycle[i].to == cycle[(i + 1) % 5].from));
}

#[test]
fn islands_are_counted() {
    let islands =
        "kind='custom', link=[{ends=['h0','r0']}, {ends=['h1','r0']}, {ends=['h2','r1']}]";
    assert_eq!(plan(islands, "auto").proof.unreachable_pairs, 4);
}

#[test]
fn a_swap_needs_a_drain_just_when_the_mixture_has_a_cycle() {
    let needs_drain = |plan: Plan, link| {
        let update = plan
            .update(&Report {
                down: links(&[link]),
                installed: vec![Links::new()],
                ..Default::default()
            })
            .unwrap();
        assert_eq!((plan.tables.verify_update(&update), update.routes.is_some()), (Ok(()), true));
        update.needs_drain
    };
    assert!(
        needs_drain(plan(TORUS, "pfnf"), ["r0", "r1"])
            && needs_drain(plan(RING, "up-down"), ["r0", "r1"])
    );
    // The new tables turn back from r8, to where the old ones lead to r8 again.
    assert!(needs_drain(plan(FAT_TREE, "ecmp"), ["r0", "r8"]));
    assert!(!needs_drain(plan(TORUS, "pfnf"), ["r0", "h0"]));
    let mut lossy = with(TORUS, "pfnf");
    lossy.flow_control.lossless = Some(Vec::new());
    assert!(!needs_drain(crate::testing::plan_of(lossy).unwrap(), ["r0", "r1"]));
}

#[test]
fn a_repair_brings_unsafe_tables_only_if_that_is_allowed() {
    for allow_deadlock in [false, true] {
        let mut line = with(RING, "shortest");
        line.fault.push(settings::Fault {
            link: Some(vec!["r0".into(), "r1".into()]),
            ..Default::default()
        });
        line.routing.allow_deadlock = allow_deadlock;
        let line = crate::testing::plan_of(line).unwrap();
        let update = line
            .update(&Report { installed: vec![line.tables.avoided.clone()], ..Default::default() })
            .unwrap();
        let expected =
            plan(RING, if allow_deadlock { "shortest" } else { "up-down" }).tables.routers;
        assert!(
            line.deadlock().is_none()
                && update.routes.unwrap().iter().eq(expected.iter().map(|r| &r.routes))
        );
    }
}

#[test]
fn no_node_is_cut_off_on_suspicion_alone() {
    let suspected = links(&[["r0", "r1"], ["r1", "r2"], ["r1", "h1"]]);
    let update = plan(RING, "up-down").update(&Report { suspected, ..Default::default() }).unwrap();
    assert_eq!((update.avoided, update.unreachable_pairs), (links(&[["r1", "r2"]]), 0));
}

#[test]
fn west_first_has_one_path_westward_and_many_eastward() {
    let mesh = plan("kind='mesh', dims=[4,4]", "west-first");
    assert_eq!([paths(&mesh, "h0", "h10").len(), paths(&mesh, "h10", "h0").len()], [6, 1]);
}
