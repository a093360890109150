use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use xorfabric_proto::{HostId, Invalid, NodeId};

use super::*;
use crate::testing::settings;
use crate::topology::Topology;

fn levels(topology: &str, given: &str) -> Result<Levels, Invalid> {
    let given: toml::Value = format!("[{given}]").parse().unwrap();
    let topology = Topology::new(&mut settings(topology).topology, &mut Vec::new()).unwrap();
    Levels::new(&given.try_into::<Vec<_>>().unwrap(), &topology)
}

fn parts(levels: &Levels) -> Vec<Vec<usize>> {
    levels.all().iter().map(|level| level.part_of.clone()).collect()
}

fn written(tree: &Tree) -> String {
    tree.edges.iter().map(|e| format!("{}>{}", e.from, e.to)).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_fabric_of_like_links_has_one_level_and_its_trees_are_binomial() {
    for topology in [
        "kind='torus', dims=[6]",
        "kind='torus', dims=[3], hosts_per_router=2, rate='1G', host_rate='100M'",
        "kind='leaf-spine', leaves=2, spines=2, hosts_per_router=3, rate='60M', host_rate='100M'",
    ] {
        let levels = levels(topology, "").unwrap();
        assert_eq!(parts(&levels), [[0, 1, 2, 3, 4, 5]]);
        for algorithm in &BROADCAST_ALGORITHMS[1..] {
            let tree = levels.tree(algorithm, "h4", None).unwrap();
            assert_eq!(written(&tree), "h4>h2 h4>h0 h4>h5 h0>h1 h2>h3");
        }
    }
}

#[test]
fn either_a_lower_rate_or_a_longer_delay_makes_a_level() {
    for slow in ["rate='40M'", "delay='1ms'", "rate='10G', delay='1ms'"] {
        let line = format!("kind='mesh', dims=[4], link=[{{ends=['r1','r2'], {slow}}}]");
        assert_eq!(parts(&levels(&line, "").unwrap()), [[0, 0, 1, 1], [0, 1, 2, 3]]);
        // One slow link in a ring separates no hosts.
        assert_eq!(levels(&line.replace("mesh", "torus"), "").unwrap().all().len(), 1);
    }
}

#[test]
fn a_scenario_names_parts_by_their_hosts_or_routers() {
    let torus = "kind='torus', dims=[4], hosts_per_router=2";
    let sites = "{name='site', parts=[['r0','r2'], ['r1','h6','h7']]}";
    let racks = "{parts=[['r0'],['r1'],['r2'],['r3']]}";
    let found = levels(torus, &format!("{sites}, {racks}")).unwrap();
    assert_eq!(parts(&found)[..2], [[0, 0, 1, 1, 0, 0, 1, 1], [0, 0, 1, 1, 2, 2, 3, 3]]);
    let tree = |algorithm| written(&found.tree(algorithm, "h5", Some("h0-h5,h7")).unwrap());
    assert_eq!(tree("multilevel"), "h5>h7 h5>h0 h5>h4 h0>h1 h7>h2 h2>h3");
    assert_eq!(tree("two-level"), "h5>h7 h5>h1 h5>h0 h1>h4 h7>h3 h7>h2");

    for (given, key, cause) in [
        (format!("{racks}, {sites}"), "[1].parts", "h0 and h4 share a part"),
        (format!("{sites}, {sites}"), "[1].name", "taken"),
        (sites.replace("'h7'", "'h0'"), "[0].parts[1][2]", "h0 is in two parts"),
        (sites.replace("'h7'", "'h8'"), "[0].parts[1][2]", "no node `h8`"),
        (sites.replace(",'h7'", ""), "[0].parts", "h7 is in no part"),
    ] {
        let error = levels(torus, &given).unwrap_err();
        assert!(
            error.key == format!("broadcast.level{key}") && error.cause.contains(cause),
            "{error}"
        );
    }
}

/// Returns a topology whose links are ever slower towards the top, for hosts with these `places` in a hierarchy. The
/// top's parts form a line, and all others hang from the router of the part above.
fn hierarchy(places: &[Vec<u8>]) -> String {
    let (mut routers, mut links) = (BTreeMap::new(), Vec::new());
    let mut join = |a: String, b: usize, height: usize| {
        let rate = 100_000_000_000u64 >> (3 * height);
        links.push(format!("{{ends=['{a}','r{b}'], rate={rate}}}"));
    };
    let mut tops = Vec::new();
    for (host, place) in places.iter().enumerate() {
        for depth in 1..=place.len() {
            let next = routers.len();
            if *routers.entry(&place[..depth]).or_insert(next) == next {
                match depth {
                    1 => tops.push(next),
                    _ => join(
                        format!("r{next}"),
                        routers[&place[..depth - 1]],
                        place.len() + 1 - depth,
                    ),
                }
            }
        }
        join(format!("h{host}"), routers[&place[..]], 0);
    }
    tops.windows(2).for_each(|pair| join(format!("r{}", pair[0]), pair[1], places[0].len()));
    format!("kind='custom', delay='1us', link=[{}]", links.join(","))
}

fn host(node: NodeId) -> usize {
    node.host().unwrap().index()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(400)
    })]

    #[test]
    fn each_host_gets_the_message_once_and_c_parts_exchange_one_fewer(
        (places, ranks) in (1..5usize, 1..40usize).prop_flat_map(|(depth, hosts)| (
            prop::collection::vec(prop::collection::vec(0..4u8, depth), hosts),
            prop::sample::subsequence(Vec::from_iter(0..hosts), 1..=hosts).prop_shuffle(),
        )),
        root in any::<prop::sample::Index>(),
    ) {
        let (levels, root) = (levels(&hierarchy(&places), "").unwrap(), *root.get(&ranks));
        // A host's own number makes the last level. Levels that divide nothing further are not found.
        let place = |host: usize| [&places[host][..], &[host as u8]].concat();
        let prefixes = |hosts: &[usize], depth| BTreeSet::from_iter(hosts.iter().map(|&h| place(h)[..depth].to_vec()));
        let everyone = Vec::from_iter(0..places.len());
        let divides = |&depth: &usize| prefixes(&everyone, depth).len() > prefixes(&everyone, depth - 1).len();
        let depths = Vec::from_iter((1..=place(0).len()).filter(divides));
        prop_assert_eq!(levels.all().len(), depths.len().max(1));

        let list = ranks.iter().map(|&rank| HostId::new(rank).to_string()).collect::<Vec<_>>().join(",");
        for algorithm in BROADCAST_ALGORITHMS {
            let tree = levels.tree(algorithm, &format!("h{root}"), Some(&list)).unwrap();
            let mut reached = BTreeSet::from([root]);
            for edge in &tree.edges {
                let [from, to] = [edge.from, edge.to].map(host);
                prop_assert!(reached.contains(&from) && reached.insert(to), "{}", written(&tree));
                let shared = place(from).iter().zip(place(to)).take_while(|(a, b)| *a == b).count();
                prop_assert_eq!(depths[edge.level], shared + 1);
            }
            prop_assert_eq!(reached, BTreeSet::from_iter(ranks.iter().copied()));

            let known = match algorithm { "multilevel" => depths.len(), "two-level" => 1, _ => 0 };
            for (level, &depth) in depths.iter().enumerate().take(known) {
                let parts = prefixes(&ranks, depth);
                for above in prefixes(&ranks, depth - 1) {
                    let is_here = |edge: &&Edge| edge.level == level && place(host(edge.to)).starts_with(&above);
                    let count = parts.iter().filter(|part| part.starts_with(&above)).count();
                    prop_assert_eq!(tree.edges.iter().filter(is_here).count(), count - 1);
                }
                let is_flat = tree.edges.iter().all(|edge| edge.level > 0 || edge.from == tree.root);
                prop_assert!(is_flat || depths.len() == 1);
            }
        }
    }
}
