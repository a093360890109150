//! The verbs and flags, and the shape of what they print.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::scenario;
use crate::support::{Ended, command, number, runs, xorfabric};

#[test]
fn a_simulated_run_repeats_byte_for_byte_and_follows_its_seed() {
    let run = |seed| {
        let noisy = "--set coding.drain=xor --set topology.loss=0.01 --set topology.link=[{ends=['r1','r2'],jitter='50us'}]";
        xorfabric(&format!(
            "run hotspot --sim --json --set duration=500ms {noisy} --set seed={seed}"
        ))
        .with_code(0)
    };
    assert_eq!(run(7).stdout, run(7).stdout);
    assert_ne!(run(7).json()["runs"][0]["traffic"], run(8).json()["runs"][0]["traffic"]);
}

#[test]
fn a_result_has_every_field() {
    let (_folder, file) = scenario(
        "duration = '10ms'\ntopology = { kind = 'mesh', dims = [1], hosts_per_router = 2 }\n\
         traffic = [{ name = 'a', from = 'h0', to = 'h1', rate = '12Mbit' }]\n",
    );
    let printed = xorfabric(&format!(
        "run {file} --sim --json --vary telemetry.int=true --set report.intervals=2"
    ))
    .with_code(0)
    .stdout;
    insta::assert_snapshot!(printed.replace(env!("CARGO_PKG_VERSION"), "VERSION"));
}

#[test]
fn varied_values_multiply_and_reach_the_scenario() {
    let all: [Value; 4] = runs(
        "hotspot --sim --set duration=310ms --vary topology.dims=[5,5],[6,4] --vary traffic.victim.rate=1M,3M",
    );
    let found = all
        .each_ref()
        .map(|run| (&run["scenario"]["topology"]["dims"], &run["scenario"]["traffic"][2]["rate"]));
    assert_eq!(
        json!(found),
        json!([[[5, 5], "1Mbit"], [[5, 5], "3Mbit"], [[6, 4], "1Mbit"], [[6, 4], "3Mbit"]])
    );
    assert_eq!(all[3]["varied"], json!({ "topology.dims": [6, 4], "traffic.victim.rate": "3M" }));
}

#[test]
fn run_prints_tables_for_people() {
    insta::assert_snapshot!(
        xorfabric("run incast --sim --strict --vary flow_control.kind=pfc,none")
            .with_code(0)
            .stdout
    );
}

#[test]
fn out_saves_what_json_prints_and_overwrites_only_when_told() {
    let folder = tempfile::tempdir().unwrap();
    let run = |flags| {
        xorfabric(&format!(
            "run hotspot --sim --json --set duration=310ms --out {}/a/b {flags}",
            folder.path().display()
        ))
    };
    let saved = || std::fs::read_to_string(folder.path().join("a/b/result.json")).unwrap();
    let first = run("").with_code(0).stdout;
    assert!(run("--set seed=2").with_code(2).stderr.contains("--force"));
    assert_eq!(saved(), first);
    assert_eq!(run("--set seed=2 --force").with_code(0).stdout, saved());
    let entries = std::fs::read_dir(folder.path().join("a/b")).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, [".xorfabric-files.json", "plots", "report.html", "result.json"]);
}

#[test]
fn check_counts_what_would_be_built() {
    let torus = xorfabric("check hotspot --json --set coding.drain=xor").with_code(0).json();
    let counts =
        ["host_count", "router_count", "link_count", "lanes", "fabric_mtu", "unreachable_pairs"];
    assert_eq!(counts.map(|key| number(&torus, key)), [25.0, 25.0, 75.0, 2.0, 1661.0, 0.0]);
    assert_eq!(
        (&torus["priorities"], &torus["recovery_priority"]),
        (&json!({ "0": [0, 1] }), &json!(7))
    );

    let fat_tree = xorfabric("check incast --json --set traffic.probe.class=5").with_code(0).json();
    assert_eq!(counts.map(|key| number(&fat_tree, key)), [16.0, 20.0, 48.0, 1.0, 1684.0, 0.0]);
    assert_eq!(
        (&fat_tree["priorities"], &fat_tree["algorithm"]),
        (&json!({ "0": [0], "5": [5] }), &json!("ecmp"))
    );
}

#[test]
fn a_printed_example_is_a_file_that_checks() {
    let list = xorfabric("examples").with_code(0).stdout;
    assert!(list.starts_with("hotspot "), "{list}");
    for name in list.lines().filter_map(|line| line.split(' ').next()) {
        let (_folder, file) = scenario(&xorfabric(&format!("examples {name}")).with_code(0).stdout);
        assert!(xorfabric(&format!("check {file}")).with_code(0).stdout.contains("impossible"));
    }
}

#[test]
fn the_daemon_serves_json_to_its_owner_and_leaves_no_socket() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("control.sock");
    let mut daemon = command(&format!("control hotspot --listen unix:{}", socket.display()))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let ready = BufReader::new(daemon.stdout.take().unwrap()).lines().next();
    let get = |path: &str| {
        let (mut stream, mut answer) = (UnixStream::connect(&socket)?, String::new());
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut answer).map(|_| answer)
    };
    let (mode, table, missing) = (
        socket.metadata().map(|m| m.permissions().mode()),
        get("/v1/tables/r2"),
        get("/v1/tables/r25"),
    );
    let [levels, tree, refused] =
        ["levels", "tree?algorithm=binomial&root=h7&hosts=h5-h8", "tree?algorithm=flat&root=r1"]
            .map(|path| get(&format!("/v1/{path}")));
    kill_process(Pid::from_child(&daemon), Signal::TERM).unwrap();
    Ended::from(daemon.wait_with_output().unwrap()).with_code(0);

    assert_eq!(
        (ready.unwrap().unwrap(), mode.unwrap() & 0o777, socket.exists()),
        ("ready".into(), 0o600, false)
    );
    let table: Value =
        serde_json::from_str(table.unwrap().split_once("\r\n\r\n").unwrap().1).unwrap();
    assert_eq!(table["ports"][0]["peer"], "h2");
    assert!(missing.unwrap().contains(" 404 "));
    assert!(levels.unwrap().contains(r#"[{"name":"hosts","part_of":[0,1,2,"#));
    assert!(
        tree.unwrap()
            .contains(r#""edges":[{"from":"h7","to":"h5","level":0},{"from":"h7","to":"h8","#)
    );
    assert!(
        refused.is_ok_and(|answer| answer.contains(" 422 ") && answer.contains("no host `r1`"))
    );
}

#[test]
fn check_counts_decoding_paths_and_the_links_that_have_none() {
    let coding = |arguments: &str| {
        xorfabric(&format!("check {arguments} --json")).with_code(0).json()["coding"].take()
    };
    assert!(coding("hotspot").is_null());
    let torus = coding("hotspot --set coding.drain=xor");
    assert!(number(&torus, "path_count") >= 200.0, "two faces beside each of 100 links: {torus}");
    assert_eq!(number(&torus, "links_without_path"), 0.0);
    assert!(
        number(&torus, "recovery_reserve_bytes").min(number(&torus, "decoder_room_bytes")) > 0.0
    );

    let (_folder, line) = scenario("coding.drain = 'xor'\n[topology]\nkind = 'mesh'\ndims = [3]");
    let line = coding(&line);
    assert_eq!(["path_count", "links_without_path"].map(|key| number(&line, key)), [0.0, 4.0]);
}
