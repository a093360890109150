//! Other tools' files, from a scenario to its result.

use crate::support::{assert_lossless, number, runs, xorfabric};
use crate::{link, scenario_with};

/// Switches 0 and 1 are not joined. Hosts 2 and 3 have a link to each, in opposite order, and 5 only to the second.
const TOPOLOGY: (&str, &str) = (
    "net.txt",
    "6 2 5\n0 1\n2 0 100Gbps 1us 0\n2 1 100Gbps 1us 0\n3 1 100Gbps 1us 0\n3 0 100Gbps 1us 0\n5 1 100Gbps 1us 0\n",
);
const LIST: (&str, &str) = ("list.txt", "2\n2 5 3 200 90000 0.0001\n5 3 3 100 700 0.0005\n");
const LISTED: &str = "duration = '1ms'\ntopology = { kind = 'file', path = 'net.txt' }\ntraffic = [{ name = 't', flows = { file = 'list.txt' } }]";

#[test]
fn a_list_runs_on_its_topology_and_comes_out_with_the_same_numbers() {
    let (folder, file) = scenario_with(LISTED, &[TOPOLOGY, LIST]);
    let check = xorfabric(&format!("check {file} --json")).with_code(0).json();
    assert_eq!(
        ["host_count", "router_count", "link_count", "traffic.t.mean_flow_bytes"]
            .map(|path| number(&check, path)),
        [3.0, 2.0, 5.0, 45_350.0]
    );

    let [run] = runs(&format!("{file} --sim --out {}", folder.path().display()));
    assert_lossless(&run);
    assert_eq!(
        run["scenario"]["inputs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|input| &input["name"])
            .collect::<Vec<_>>(),
        ["mine.toml", "net.txt", "list.txt"]
    );
    assert_eq!(
        [&link(&run, "h0", "r1")["lanes"][0]["priority"], &link(&run, "h0", "r1")["packets"]],
        [3, 62]
    );
    let hpcc = std::fs::read_to_string(folder.path().join("result.fct.txt")).unwrap();
    let lines: Vec<Vec<_>> = hpcc.lines().map(|line| line.split(' ').collect()).collect();
    assert_eq!(lines[0][..6], ["0b000201", "0b000501", "10000", "200", "90000", "100000"]);
    assert_eq!([lines[1][1], lines[1][6]], ["0b000301", lines[1][7]]);
}

#[test]
fn scaling_slows_links_and_starts_alike() {
    let (_folder, file) = scenario_with(LISTED, &[TOPOLOGY, LIST]);
    let ([fast], [slow]) = (
        runs(&format!("{file} --sim")),
        runs(&format!("{file} --sim --set scale={{rates=0.001,times=1000}} --set duration=1s")),
    );
    let [fast, slow] = [&fast, &slow].map(|run| number(run, "traffic.t.flows.completion_ns.mean"));
    assert!((slow / fast / 1000.0 - 1.0).abs() < 0.002, "{fast} {slow}");
    let said = xorfabric(&format!("check {file} --set scale.times=1000 --set topology.rate=1G"))
        .with_code(0)
        .stderr;
    assert!(
        said.contains("leaves out 2 of its 2 flows") && said.contains("topology.rate is ignored"),
        "{said}"
    );
}

#[test]
fn a_host_with_two_links_uses_both_or_the_one_that_works() {
    let (_folder, file) = scenario_with(LISTED, &[TOPOLOGY]);
    let both = format!(
        "{file} --sim --set traffic=[{{name='t',from='h0',to='h1',load=0.5,flows={{size=20000}}}},{{name='p',from='h1',to='h0',rate='1G'}}]"
    );
    let used = |keys: &str| {
        let [run] = runs(&format!("{both} {keys}"));
        assert_lossless(&run);
        ["r0", "r1"].map(|router| number(link(&run, "h0", router), "packets") > 1000.0)
    };
    assert_eq!(
        [used(""), used("--set fault=[{link=['h0','r1']}]"), used("--set fault=[{router='r0'}]")],
        [[true; 2], [true, false], [false, true]]
    );
}

#[test]
fn the_slower_link_of_a_host_counts_against_its_flow() {
    let uneven = "4 2 4\n2 3\n0 2 100G 1us 0\n1 2 100G 1us 0\n0 3 10G 1us 0\n1 3 10G 1us 0\n";
    let files = [("net.txt", uneven), ("list.txt", "0 1 3 1000000 0")];
    let (_folder, file) = scenario_with(LISTED, &files);
    let slowdown = |dead| {
        let run =
            xorfabric(&format!("run {file} --sim --json --set fault=[{{link=['h0','{dead}']}}]"))
                .with_code(0);
        assert!(!run.stderr.contains("no route"), "{}", run.stderr);
        number(&run.json()["runs"][0], "traffic.t.flows.slowdown.max")
    };
    let [fast, slow] = ["r1", "r0"].map(slowdown);
    assert!(fast < 1.001 && (9.0..10.0).contains(&slow), "{fast} {slow}");
}

#[test]
fn a_factor_that_scales_nothing_is_named() {
    let files = [("net.txt", "router 0 node 2 node 3 node 5"), LIST];
    let (_folder, file) = scenario_with(LISTED, &files);
    let said =
        xorfabric(&format!("check {file} --set scale={{rates=0.5,times=2}}")).with_code(0).stderr;
    assert!(said.contains("scale.rates has no effect") && !said.contains("scale.times"), "{said}");
}

#[test]
fn a_mistake_names_its_own_file_and_line() {
    let files = [
        TOPOLOGY,
        ("list.txt", "2\n2 5 3 200 90000 0\n\n5 4 3 100 700 0\n"),
        ("sizes.txt", "1 0.5\n2 0.4\n3 1\n"),
    ];
    let (_folder, file) = scenario_with(LISTED, &files);
    for (flags, words) in [
        ("", "list.txt:4: there is no host 4"),
        ("--set traffic.t.flows.cdf=sizes.txt", "sizes.txt:2: the probability falls"),
        ("--set topology.link=[{ends=['h2','r0']}]", "topology.link[0].ends: "),
        ("--set topology.link=[{ends=['h0','r1'],loss=2}]", "topology.link[0].loss: "),
        ("--set topology={kind='file'}", "topology.path: "),
    ] {
        let said = xorfabric(&format!("check {file} {flags}")).with_code(2).stderr;
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn without_a_duration_every_listed_flow_starts() {
    let files = [TOPOLOGY, ("list.txt", "2\n2 5 3 100 9000 2\n5 3 3 100 700 4.5\n")];
    let (_folder, file) = scenario_with(&LISTED.replace("duration = '1ms'", ""), &files);
    let [run] = runs(&format!("{file} --sim"));
    assert_eq!(run["scenario"]["duration"], "5s");
    assert_eq!(number(&run, "traffic.t.flows.finished"), 2.0);
}

#[test]
fn a_distribution_that_may_count_packets_needs_its_unit() {
    let files = [TOPOLOGY, ("sizes.txt", "505\n10 0.5\n1000 1\n")];
    let (_folder, file) = scenario_with(LISTED, &files);
    let check = |keys: &str| {
        let traffic = format!(
            "traffic=[{{name='t',from='h0',to='h1',load=0.1,flows={{cdf='sizes.txt'{keys}}}}}]"
        );
        xorfabric(&format!("check {file} --json --set {traffic}"))
    };
    assert!(check("").with_code(2).stderr.contains("flows.unit"));
    let means = [",unit='bytes'", ",unit='packets'", ",packet_bytes=1000"]
        .map(|keys| number(&check(keys).with_code(0).json(), "traffic.t.mean_flow_bytes"));
    assert_eq!(means, [505.0, 505.0 * 1460.0, 505_000.0]);
    let ignored = check(",unit='bytes',packet_bytes=1000").with_code(0).stderr;
    assert!(ignored.contains("packet_bytes has no effect"), "{ignored}");
}

#[test]
fn the_topologies_of_htsim_simai_and_booksim_have_their_nodes_and_links() {
    let tiers = "Nodes 16\nTiers 3\nPodsize 4\n\
        Tier 0\nDownlink_speed_Gbps 1\nRadix_Down 2\nRadix_Up 2\nDownlink_Latency_ns 100\n\
        Tier 1\nDownlink_speed_Gbps 1\nRadix_Down 2\nRadix_Up 2\nDownlink_Latency_ns 100\n\
        Tier 2\nDownlink_speed_Gbps 1\nRadix_Down 4\nDownlink_Latency_ns 100\n";
    let simai =
        "4 2 1 1 4 A100\n2 3\n0 2 8Gbps 1us 0\n1 2 8Gbps 1us 0\n0 3 1Gbps 1us 0\n1 3 1Gbps 1us 0\n";
    for (content, counts) in [
        (tiers, [16.0, 20.0, 48.0]),
        (simai, [2.0, 2.0, 4.0]),
        ("topology = torus;\nk = 4;\nn = 2;", [16.0, 16.0, 48.0]),
        ("topology=fattree;\nk=2;\nn=3;", [8.0, 12.0, 24.0]),
        ("topology = flatfly;\nk = 3;\nn = 2;\nc = 2;", [18.0, 9.0, 36.0]),
        ("2 0 1\n\n0 1 1Gbps 1us 0\n", [2.0, 0.0, 1.0]),
    ] {
        let (_folder, file) = scenario_with(
            "duration = '5ms'\ntopology = { kind = 'file', path = 'net' }\n\
            traffic = [{ name = 't', pattern = 'permutation', flows = { size = '9kB' } }]",
            &[("net", content)],
        );
        let check = xorfabric(&format!("check {file} --json")).with_code(0).json();
        let found = ["host_count", "router_count", "link_count"].map(|path| number(&check, path));
        assert_eq!(found, counts, "{content}");
        let [run] = runs(&format!("{file} --sim"));
        assert_eq!(number(&run, "traffic.t.flows.finished"), counts[0], "{content}");
    }
}

#[test]
fn defaults_follow_the_network_and_not_the_nvlinks_and_count_global_delays() {
    let scenario = "duration = '1us'\ntopology = { kind = 'file', path = 'net' }";
    let network = "0 3 100Gbps 1us 0\n1 3 100Gbps 1us 0\n";
    let buffer = |content: String| {
        let (_folder, file) = scenario_with(scenario, &[("net", &content)]);
        let [run] = runs(&format!("{file} --sim"));
        run["scenario"]["flow_control"]["switch_buffer"].clone()
    };
    let nvlinks = "0 2 2880Gbps 25ns 0\n1 2 2880Gbps 25ns 0\n";
    let with_gpus = buffer(format!("4 2 1 1 4 H100\n2 3\n{nvlinks}{network}"));
    assert!(with_gpus.is_string() && with_gpus == buffer(format!("4 1 2\n3\n{network}")));

    let (_folder, file) = scenario_with(
        "duration = '1us'
        topology = { kind = 'dragonfly', routers_per_group = 2, global_links = 1, rate = '100G', delay = '1us', global_delay = '1ms' }",
        &[],
    );
    let [run] = runs(&format!("{file} --sim"));
    assert!(run["scenario"]["routing"]["reaction"].as_str().unwrap().ends_with("ms"));
}
