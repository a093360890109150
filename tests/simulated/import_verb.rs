//! `import`: whole experiments of the ns-3 RDMA simulators.

use serde_json::Value;

use crate::scenario_with;
use crate::support::{Ended, command, finish, number};

const FILES: [(&str, &str); 2] = [
    ("net.txt", "4 1 3\n3\n0 3 100Gbps 1us 0\n1 3 100Gbps 1us 0\n2 3 100Gbps 1us 0\n"),
    ("flows.txt", "2\n1 0 3 900000 2.0001\n2 0 3 900000 2.0001\n"),
];
const PATHS: &str = "TOPOLOGY_FILE net.txt\nFLOW_FILE flows.txt\n";

/// Imports `config` in a folder that has the topology and the flows. Returns the folder too.
fn import(config: &str) -> (tempfile::TempDir, Ended) {
    let (folder, _) = scenario_with("", &[FILES[0], FILES[1], ("config.txt", config)]);
    let ended = finish(command("import config.txt").current_dir(&folder));
    (folder, ended)
}

/// Returns the run of the scenario that these `settings` give, and the warnings of the import.
fn run(settings: &str) -> (Value, String) {
    run_imported(&format!("{PATHS}{settings}"))
}

#[test]
fn an_experiment_of_conweave_runs_and_what_it_loses_is_named() {
    let (run, said) = run(
        "FLOWGEN_STOP_TIME 2.01\nCC_MODE 1\nLB_MODE 9\nENABLE_PFC 1\nENABLE_IRN 1\nBUFFER_SIZE 9\nHAS_WIN 0\n\
         CONWEAVE_TX_EXPIRY_TIME 300\nRP_TIMER 55\nNEW_KEY 1\nCNP_OUTPUT_FILE cnp.txt\n\
         KMIN_MAP 1 100000000000 100\nKMAX_MAP 1 100000000000 400\nPMAX_MAP 1 100000000000 0.2",
    );
    assert_eq!(number(&run, "traffic.flows.flows.finished"), 2.0);
    assert!(number(&run, "fabric.marked_packets") > 0.0);
    let own = &run["scenario"];
    assert_eq!(own["rate_control"]["dcqcn"]["timer"], "55us");
    assert_eq!(own["flow_control"]["switch_buffer"], "9.437184MB");
    assert_eq!(own["ecn"]["by_rate"][0]["min"], "100kB");
    for lost in ["config.txt:5: LB_MODE 9", "ENABLE_IRN 1", "NEW_KEY", "CNP_OUTPUT_FILE"] {
        assert!(said.contains(lost), "{lost}: {said}");
    }
}

#[test]
fn a_config_in_a_folder_is_imported_with_paths_from_the_working_folder() {
    let (folder, _) = import(PATHS);
    std::fs::create_dir(folder.path().join("mix")).unwrap();
    std::fs::write(folder.path().join("mix/config.txt"), format!("{PATHS}CC_MODE 7")).unwrap();
    let ended = finish(command("import mix/config.txt").current_dir(&folder)).with_code(0);
    assert!(ended.stdout.contains("path = \"net.txt\""), "{}", ended.stdout);
}

#[test]
fn rates_leave_out_the_idle_time_before_and_after_the_flows() {
    let (run, _) = run("CC_MODE 7\nHAS_WIN 0\nPACKET_PAYLOAD_SIZE 400");
    assert_eq!(number(&run, "traffic.flows.flows.finished"), 2.0);
    assert!((80e9..100e9).contains(&number(&run, "traffic.flows.throughput_bps")));
    assert_eq!(number(&run, "timeline.start_ns"), 2_000_100_000.0);
    let series = run["timeline"]["traffic"][0]["throughput_bps"].as_array().unwrap();
    assert!((80e9..100e9).contains(&series[series.len() / 2].as_f64().unwrap()));
}

#[test]
fn the_windowed_variants_keep_the_queue_shorter() {
    let queue =
        |settings| number(&run(&format!("CC_MODE 7\n{settings}")).0, "fabric.peak_queue_bytes");
    let [none, fixed, scaled] = ["HAS_WIN 0", "HAS_WIN 1", "HAS_WIN 1\nVAR_WIN 1"].map(queue);
    assert!(none > 4.0 * fixed && fixed >= scaled, "{none} {fixed} {scaled}");
}

#[test]
fn a_file_from_another_system_gives_the_same_scenario() {
    let clean = format!("{PATHS}CC_MODE 3\nRATE_AI 40Mb/s\nU_TARGET 0.9\n");
    let saved =
        format!("\u{feff}# Mine\r\n\r\n{}", clean.replace('\n', " \r\n").replacen(' ', "\t", 1));
    let [clean, saved] = [clean, saved].map(|text| import(&text).1.with_code(0).stdout);
    assert!(clean == saved && clean.contains("eta = 0.9\n"), "{clean}\n{saved}");
}

#[test]
fn a_bad_line_is_refused_with_its_place_and_nothing_is_printed() {
    for (line, cause) in [
        ("U_TARGET 0,95", "config.txt:3"),
        ("RATE_AI fast", "config.txt:3"),
        ("KMIN_MAP 2 100000000000 400\nCC_MODE 1", "declares 2 pairs"),
        ("KMIN_MAP 18446744073709551615\nCC_MODE 1", "config.txt:3"),
        ("PACKET_PAYLOAD_SIZE 9223372036854775807", "config.txt:3"),
        ("PACKET_PAYLOAD_SIZE 9000", "give 1 to 8954"),
        ("LINK_DOWN 5 0 1", "no link joins 0 and 1"),
        ("FLOW_FILE gone.txt", "there is no file gone.txt"),
    ] {
        let mode = if line.contains("CC_MODE") { "" } else { "\nCC_MODE 3" };
        let ended = import(&format!("{PATHS}{line}{mode}")).1.with_code(2);
        assert!(
            ended.stderr.contains(cause) && ended.stdout.is_empty(),
            "{line}: {}",
            ended.stderr
        );
    }
}

/// Returns the run of what `import` makes of `config`, and the warnings of the import.
fn run_imported(config: &str) -> (Value, String) {
    let (folder, ended) = import(config);
    let Ended { stdout, stderr, .. } = ended.with_code(0);
    std::fs::write(folder.path().join("mine.toml"), stdout).unwrap();
    let ended = finish(command("run mine.toml --sim --json").current_dir(&folder)).with_code(0);
    (ended.json()["runs"][0].take(), stderr)
}

#[test]
fn a_configuration_of_booksim_keeps_its_routing_traffic_and_latency() {
    let (run, said) = run_imported(
        "// A small mesh.\ntopology = mesh; k = 4; n = 2;\nrouting_function = dor;\ntraffic = bitcomp;\n\
         injection_rate = 0.05;\nvc_allocator = islip;\n",
    );
    assert_eq!(run["scenario"]["routing"]["algorithm"], "dor");
    assert_eq!(run["scenario"]["traffic"][0]["pattern"], "bit-complement");
    assert!((number(&run, "traffic.all.accepted_load") - 0.05).abs() < 0.003);
    // BookSim 2 gives a mean latency of 27.03 cycles for this file.
    let cycles = number(&run, "traffic.all.latency_ns.mean") / 1e3;
    assert!((cycles / 27.03 - 1.0).abs() < 0.05, "{cycles}");
    assert!(said.contains("config.txt:6: vc_allocator = islip is not carried over"), "{said}");
}

#[test]
fn a_lab_of_containerlab_keeps_its_links_and_tells_hosts_from_routers() {
    let (run, said) = run_imported(
        "name: lab\ntopology:\n  defaults: {kind: linux}\n  nodes:\n    \
         a: {}\n    leaf: {kind: nokia_srlinux}\n    edge: {image: frrouting/frr}\n    b: {}\n  links:\n    \
         - endpoints: [a:eth1, leaf:e1]\n    - endpoints: [leaf:e2, edge:eth1]\n    - endpoints: [leaf:e3, edge:eth2]\n    \
         - endpoints: [{node: edge, interface: eth3}, {node: b, interface: eth1}]\n    - endpoints: [b:eth2, host:out]\n",
    );
    let links = run["scenario"]["topology"]["link"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(links.iter().map(|link| format!("{} {}", link["ends"], link["rate"]))),
        [r#"["h0","r0"] "100Mbit""#, r#"["r0","r1"] "200Mbit""#, r#"["r1","h1"] "100Mbit""#]
    );
    assert!(number(&run, "traffic.all.delivered") > 0.0);
    assert!(said.contains("link 5 leads out of the lab"), "{said}");
}
