use xorfabric_proto::faults::Report;
use xorfabric_proto::settings::{Drain, Settings};

use super::*;
use crate::Plan;
use crate::testing::settings;

const TORUS: &str = "kind='torus', dims=[5,5]";

fn coded(topology: &str, change: impl FnOnce(&mut Settings)) -> Plan {
    let mut settings = settings(topology);
    settings.coding.drain = Drain::Xor;
    change(&mut settings);
    crate::testing::plan_of(settings).unwrap()
}

fn coding_of(tables: &Tables) -> Vec<Vec<PortCoding>> {
    let ports = tables.routers.iter().map(|router| &router.ports);
    ports.map(|ports| ports.iter().map(|port| port.coding.clone()).collect()).collect()
}

/// Returns the routers on each path around the span that passes these `routers`, if there is such a span.
fn around(plan: &Plan, coding: &[Vec<PortCoding>], routers: &[usize]) -> Option<Vec<Vec<usize>>> {
    let passed = |links: &[RouterPort]| -> Vec<_> {
        links.iter().map(|&exit| far_end(&plan.tables, exit).unwrap().0.index()).collect()
    };
    let exits = all_exits(&plan.tables).filter(|exit| exit.0.index() == routers[0]);
    let spans = exits.flat_map(|exit| {
        coding[routers[0]][exit.1.index()].spans.iter().map(move |span| (exit, span))
    });
    let (_, span) = { spans }.find(|(exit, span)| passed(&links(*exit, span)) == routers[1..])?;
    let mut paths: Vec<_> = span.paths.iter().map(|path| passed(&path.exits)).collect();
    paths.sort();
    Some(paths)
}

fn at_start(plan: &Plan, routers: &[usize]) -> Option<Vec<Vec<usize>>> {
    around(plan, &coding_of(&plan.tables), routers)
}

#[test]
fn paths_run_round_faces_and_through_siblings() {
    let around = |plan, routers: &[usize]| at_start(&plan, routers).unwrap();
    assert_eq!(
        around(coded(TORUS, |_| {}), &[2, 7]),
        [vec![1, 6, 7], vec![3, 8, 7], vec![22, 17, 12, 7]]
    );
    let hurried = coded(TORUS, |settings| settings.coding.budget = Some(Time::micros(300)));
    assert_eq!(around(hurried, &[2, 7]), [[1, 6, 7], [3, 8, 7]]);
    assert_eq!(around(coded("kind='fat-tree', k=4", |_| {}), &[0, 8]), [[9, 1, 8]]);
    assert!(around(coded("kind='mesh', dims=[3]", |_| {}), &[0, 1]).is_empty());
}

#[test]
fn a_decoder_is_further_on_only_where_that_shortens_the_detour() {
    let mesh = coded("kind='mesh', dims=[5,5]", |s| s.routing.algorithm = "dor".into());
    assert_eq!(at_start(&mesh, &[1, 2, 7]).unwrap()[0], [6, 7]);
    assert_eq!((at_start(&mesh, &[1, 2, 3]), at_start(&mesh, &[1, 2, 7, 12])), (None, None));

    let leaves = coded("kind='leaf-spine', leaves=3, spines=3", |_| {});
    assert_eq!(at_start(&leaves, &[0, 3, 2]).unwrap(), [[4, 2], [5, 2]]);
    let lossy = coded("kind='leaf-spine', leaves=3, spines=3, loss=0.01", |_| {});
    assert_eq!(at_start(&lossy, &[0, 3, 2]), None);
}

#[test]
fn every_link_of_every_shape_has_several_paths_whose_reservations_hold() {
    let shapes = [
        "kind='torus', dims=[4,3,2]",
        "kind='fat-tree', k=6",
        "kind='leaf-spine', leaves=12, spines=3",
        "kind='dragonfly', routers_per_group=4, global_links=2, hosts_per_router=2",
    ];
    for plan in shapes.map(|shape| coded(shape, |_| {})) {
        let ports = plan.tables.routers.iter().flat_map(|router| &router.ports);
        let mut links = ports.filter(|port| port.peer.router().is_some());
        assert!(links.all(|port| port.coding.spans[0].paths.len() >= 2));
        assert_eq!(plan.reservations().unwrap().unwrap().links_without_path, 0);
        assert_eq!(plan.tables.verify(), Ok(()));
    }
}

#[test]
fn after_a_fault_new_paths_avoid_it_and_after_its_repair_the_first_are_back() {
    let plan = coded("kind='torus', dims=[7,7]", |s| s.routing.algorithm = "dor".into());
    let down: Links = [plan.find_link("", ["r1", "r8"]).unwrap()].into();
    let update = plan.update(&Report { down, ..Default::default() }).unwrap();
    assert_eq!(plan.tables.verify_update(&update), Ok(()));
    assert!(at_start(&plan, &[2, 9]).unwrap().contains(&vec![1, 8, 9]));
    assert!(around(&plan, &update.coding, &[2, 9]).unwrap().contains(&vec![1, 0, 7, 8, 9]));
    assert!(around(&plan, &update.coding, &[0, 1, 8]).unwrap().is_empty(), "the span is cut");
    assert_eq!(plan.update(&Report::default()).unwrap().coding, coding_of(&plan.tables));
}

#[test]
fn the_audit_finds_each_kind_of_mistake() {
    let plan = coded(TORUS, |settings| settings.routing.algorithm = "dor".into());
    let routes: Vec<_> = plan.tables.routers.iter().map(|router| router.routes.clone()).collect();
    let found = |change: fn(&mut PortTable)| {
        let mut tables = plan.tables.clone();
        change(&mut tables.routers[2].ports[1]);
        audit(&tables, (&routes, &Links::new()), &coding_of(&tables)).err().unwrap_or_default()
    };
    assert_eq!(found(|_| {}), "");
    type Mistake = fn(&mut PortTable);
    let mistakes: [(Mistake, &str); 6] = [
        (|port| port.coding.recovery_reserve = port.coding.recovery_reserve / 2, "reserves"),
        (|port| port.coding.spans[0].room += Bytes::new(1), "no room at its decoder"),
        (|port| port.headroom = port.decoder_allowance, "lacks the headroom"),
        (|port| _ = port.coding.spans[0].paths[0].exits.pop(), "misses its decoder"),
        (|port| port.coding.spans[1].onward[0].1 ^= 1, "off their route"),
        (
            |port| port.coding.spans[0].paths[0].exits = vec![(RouterId::new(2), PortId::new(1))],
            "its own",
        ),
    ];
    for (change, words) in mistakes {
        assert!(found(change).contains(words), "{words}: {}", found(change));
    }
}
