//! Incasts, and ranges of hosts.

use std::collections::{BTreeMap, BTreeSet};

use crate::scenario;
use crate::support::{assert_lossless, number, runs, xorfabric};

const FABRIC: &str = "duration='20ms'\ntopology={kind='fat-tree',k=4,rate='10G',delay='1us'}";

#[test]
fn each_incast_draws_its_own_hosts_and_together_they_offer_the_load() {
    let (folder, file) = scenario(&format!(
        "{FABRIC}\ntraffic=[{{name='t',pattern='incast',fan_in=6,load=0.1,flows.size='20kB'}}]"
    ));
    let [run] = runs(&format!("{file} --sim --out {}", folder.path().display()));
    assert_lossless(&run);
    assert!((number(&run, "traffic.t.throughput_bps") / 16e9 - 1.0).abs() < 0.15);
    let lines = std::fs::read_to_string(folder.path().join("result.fct.txt")).unwrap();
    let mut incasts = BTreeMap::<_, BTreeSet<_>>::new();
    for fields in lines.lines().map(|line| Vec::from_iter(line.split(' '))) {
        incasts.entry((fields[5], fields[1])).or_default().insert(fields[0]);
    }
    assert!(incasts.iter().all(|((_, to), from)| from.len() == 6 && !from.contains(to)));
    assert_eq!(BTreeSet::from_iter(incasts.keys().map(|(_, to)| to)).len(), 16);
}

#[test]
fn without_a_load_there_is_one_incast_and_a_range_is_its_hosts() {
    let (_folder, file) =
        scenario(&format!("{FABRIC}\ntraffic=[{{name='t',to='h0',flows.size='20kB'}}]"));
    let [[listed], [range], [drawn]] = [
        "from=['h2','h3','h4','h9']",
        "from=['h2-h4','h9']",
        "from=['h2-h4','h9'] --set traffic.t.pattern=incast --set traffic.t.fan_in=4",
    ]
    .map(|keys| runs(&format!("{file} --sim --set traffic.t.{keys}")));
    assert_eq!(number(&listed, "traffic.t.flows.finished"), 4.0);
    assert!(listed["traffic"] == range["traffic"] && listed["traffic"] == drawn["traffic"]);
}

#[test]
fn a_bad_range_or_fan_in_says_what_to_write() {
    for (keys, remedy) in [
        ("from='h9-h2',to='h0'", "write `h2-h9`"),
        ("from='h1-h16',to='h0'", "h15"),
        ("from=['h1-h4','h3'],to='h0'", "h3 is listed twice"),
        ("pattern='incast'", "from 1 to 15"),
        ("pattern='incast',fan_in=16", "from 1 to 15"),
    ] {
        let (_folder, file) =
            scenario(&format!("{FABRIC}\ntraffic=[{{name='t',load=0.1,{keys}}}]"));
        let said = xorfabric(&format!("check {file}")).with_code(2).stderr;
        assert!(said.contains(remedy), "{keys}: {said}");
    }
}
